"""Finds the separator, the header and the rows of a CSV file as people save it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from h5press.errors import DataError
from h5press.sources.csv_types import MISSING, is_value

_SAMPLE_LINES = 200
_MOST_TITLE_LINES = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')

csv.field_size_limit(2**31 - 1)


def _filled(record: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in record)


def _find_delimiter(lines: list[str], usual: str) -> tuple[str, int]:
    """The delimiter that gives the most lines one width, and that width."""
    best = (0, usual, 1)
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        widths = Counter(len(record) for record in records if _filled(record))
        width, count = max(widths.items(), key=lambda found: found[::-1], default=(1, 0))
        if width > 1 and count > best[0] and (usual != "\t" or best[1] != "\t" or not best[0]):
            best = (count, delimiter, width)
    return best[1:]


def _names_over_values(first: list[str], rest: list[list[str]]) -> list[bool]:
    """For each column of numbers, dates or files below `first`: whether its first cell is unlike the others."""
    evidence = []
    for position, cell in enumerate(first):
        below = {row[position].strip() for row in rest if len(row) == len(first) and row != first} - MISSING
        if cell.strip() not in MISSING and below and all(map(is_value, below)):
            evidence.append(not is_value(cell))
    return evidence


def _quoting_raw_tabs(lines: Iterable[str], width: int) -> Iterator[str]:
    """Many tab-separated files are never quoted, so a stray quote in a whole line is just a character."""
    inside_quotes = False
    for line, following in itertools.pairwise(itertools.chain(lines, ["\t" * (width - 1)])):
        if '"' in line:
            cells = line.rstrip("\r\n").split("\t")
            strays = [cell for cell in cells if cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell)]
            runs_on = (
                strays == cells[-1:] and _QUOTED_CELL.fullmatch(cells[-1] + '"') and following.count("\t") != width - 1
            )
            if strays and len(cells) == width and not inside_quotes and not runs_on:
                line = "\t".join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"
            elif strays or inside_quotes:
                inside_quotes ^= line.count('"') % 2 == 1
        yield line


class CsvFile:
    """`names` has "" for a column with no name. With `header` given, nothing else about the rows is questioned."""

    def __init__(self, file: IO[str], where: str, usual: str, header: bool | None) -> None:
        self._where, self._header = where, header
        lines = list(itertools.islice(file, _SAMPLE_LINES))
        if lines and lines[0].startswith("```"):
            raise DataError(f"{where}, line 1, is a Markdown code fence (```). Remove the fences.")
        if lines and (stated := re.fullmatch(r"sep=(.)\s*", lines[0])):
            lines[0], usual = "\n", stated[1]
        self.delimiter, self._width = _find_delimiter(lines, usual)
        reader = csv.reader(self._repaired(lines), delimiter=self.delimiter, skipinitialspace=True)
        sample = [(reader.line_num, record) for record in reader if _filled(record)]
        if not sample:
            raise DataError(f"{where} is empty.")
        self.titles = 0 if header is False else self._count_titles(sample)
        line, rows = sample[self.titles][0], [record for _, record in sample[self.titles :]]
        evidence = _names_over_values(rows[0], rows[1:])
        has_header = (any(evidence) or not evidence) if header is None else header
        if header is None:
            self._refuse_doubtful_header(line, rows, evidence)
        self.names = [cell.strip() for cell in rows[0]] if has_header else [f"column{n}" for n in range(self._width)]
        self._repeated = rows[0] if has_header and any(evidence) else None  # files joined end to end
        self._spaced = has_header and self._width > 1 and f"{self.delimiter} " in lines[line - 1]
        self._start = line if has_header else 0
        self._lines = itertools.chain(lines[self._start :], file)
        self.empty_rows = 0

    def _repaired(self, lines: Iterable[str]) -> Iterable[str]:
        return _quoting_raw_tabs(lines, self._width) if self.delimiter == "\t" else lines

    def _count_titles(self, sample: list[tuple[int, list[str]]]) -> int:
        rows, width = [record for _, record in sample], self._width
        used = max(map(_filled, rows))
        count = next(
            (n for n, row in enumerate(rows) if len(row) == width and (2 * _filled(row) > used or used < 2)), 0
        )
        if not count:
            return 0
        evidence = _names_over_values(rows[count], rows[count + 1 :])
        is_set_apart = sample[count][0] > sample[count - 1][0] + 1
        if count <= _MOST_TITLE_LINES and (self._header or any(evidence) or (is_set_apart and not evidence)):
            return count
        raise DataError(
            f"{self._where}: line {sample[0][0]} has {_filled(rows[0])} values, and most lines have {width}. If it is "
            "a title, remove it or pass header=true. If it is data, pass header=false. If it names the only column, "
            f"put quotes around text that contains {self.delimiter!r}."
        )

    def _refuse_doubtful_header(self, line: int, rows: list[list[str]], evidence: list[bool]) -> None:
        first = rows[0]
        numbers = [int(cell) for cell in first if re.fullmatch(r"\s*[0-9]{1,4}\s*", cell)]
        counts_up = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        like_names = evidence and not any(evidence) and counts_up and (numbers[0] == 0 or numbers[0] > 1800)
        like_data = not evidence and any(
            cell and [cell] == row[at : at + 1] for at, cell in enumerate(first) for row in rows[1:]
        )
        if like_names or like_data:
            raise DataError(
                f"{self._where}: line {line} could be column names or data. Pass header=true or header=false."
            )
        if len(rows) > 3 and not any(map(is_value, rows[1])):
            names_groups = _filled(first) < len(first) or len(set(first)) < len(first)
            if sum(_names_over_values(rows[1], rows[2:])) >= (1 if names_groups else 2):
                raise DataError(
                    f"{self._where}: line {line} and the next both look like column names or units. Keep one or, "
                    "if the second is data, pass header=true."
                )

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row of data, after the number of its line."""
        reader = csv.reader(
            self._repaired(self._lines), delimiter=self.delimiter, skipinitialspace=self._spaced, strict=True
        )
        first, repeated = self._start + 1, self._repeated
        done, last = 0, (0, [""])
        try:
            for record in reader:
                if record and (record[0].strip() or _filled(record)):
                    if record != repeated:
                        yield (last := (first + done, record))
                elif len(record) == self._width:
                    self.empty_rows += 1
                done = reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{self._where}, line {first + done}: a quote is not closed, or text follows it ({error}). "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None
        label, *rest = [cell.strip() for cell in last[1] if cell.strip()] or [""]
        if (
            self._header is None
            and re.fullmatch(r"(Grand )?(Total|TOTAL)s?:?", label)
            and rest
            and all(map(is_value, rest))
        ):
            raise DataError(
                f"{self._where}, line {last[0]}, looks like a total. Remove it or, if it is data, pass header=true."
            )
