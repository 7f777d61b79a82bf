"""Finds the title, the header and the rows of a CSV file as people save it."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO

from h5press.errors import DataError
from h5press.format.types import MOST_COLUMNS
from h5press.sources.tables.csv.dialect import SELDOM_QUOTED, filled, find_delimiter, quoting_strays, too_wide
from h5press.sources.tables.csv.types import MISSING, SPREADSHEET_ERROR, are_values, is_number, is_value
from h5press.sources.tables.text import MOST_LINE_BYTES

_SAMPLE_LINES = 200
_MOST_TITLE_LINES = 20
_SAMPLE_CHARACTERS = 16 << 20
_DIGITS = re.compile("[0-9]+")

csv.field_size_limit(MOST_LINE_BYTES // 2)  # `csv` holds four bytes for each character


def _first_lines(file: IO[str]) -> Iterator[str]:
    size = 0
    for line in itertools.islice(file, _SAMPLE_LINES):
        yield line
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            return


def _is_one_series(cells: set[str]) -> bool:
    """Such as the ids a1, a2 and a3."""
    forms = (_DIGITS.sub("0", cell) for cell in cells)
    return len(cells) > 2 and all(map(next(forms).__eq__, forms))


def _are_numbers(record: list[str]) -> bool:
    return all(is_number(cell) for cell in record if cell.strip())


def _is_gap(cell: str) -> bool:
    return cell in MISSING or cell == "?" or bool(SPREADSHEET_ERROR.fullmatch(cell))


def _names_over_values(first: list[str], rest: list[list[str]]) -> list[bool]:
    """For each column of numbers, dates or files below `first`: whether its first cell is unlike the others."""
    evidence, rows = [], [row for row in rest if len(row) == len(first) and row != first]
    for cell, *cells in zip(first, *rows):
        below = set(map(str.strip, cells)) - MISSING - {"?"}
        if "#" in (text := "".join(below)) or "Err:" in text:
            below = set(itertools.filterfalse(_is_gap, below))
        if not _is_gap(cell.strip()) and below and are_values(below):
            evidence.append(not is_value(cell))
        elif _is_one_series({cell.strip(), *below}) or (cell.startswith('"') and " " in cell):
            evidence.append(False)
    return evidence


def _could_be_numbered_columns(rows: list[list[str]]) -> bool:
    """Years, or the 0, 1, 2 and so on that pandas writes. In a narrow table of whole numbers, those are data."""
    names = [cell.strip() for cell in rows[0][not rows[0][0].strip() :]]
    if len(names) < 2 or not all(re.fullmatch("[0-9]{1,4}", name) for name in names):
        return False
    first, below = int(names[0]), [cell.strip() for row in rows[1:] for cell in row]
    if list(map(int, names)) != list(range(first, first + len(names))) or below[:1] == [str(first + len(names))]:
        return False
    stands_out = len(names) >= 10 or len(names) < len(rows[0]) or not all(cell.lstrip("-").isdigit() for cell in below)
    return first > 1800 or (first == 0 and stands_out)


class Head:
    """What the first lines of a file show. With `header` given, nothing else about the rows is questioned.

    `names` has "" for a column with no name. `lines` are those that come before the data.
    """

    def __init__(self, file: IO[str], where: str, usual: str, header: bool | None) -> None:
        self._where, self._header = where, header
        lines = list(_first_lines(file))
        if lines and lines[0].startswith("```"):
            raise DataError(f"{where}, line 1, is a Markdown code fence (```). Remove the fences.")
        as_read = list(lines)
        if stated := lines and re.fullmatch(r"sep=(.)\s*", lines[0]):
            lines[0], usual = "\n", stated[1]
        self.delimiter, self._width = find_delimiter(lines, usual)
        for suspect in self.delimiter if self._width > 1 else self.delimiter + ",;\t|":
            if (wide := too_wide(lines if suspect == self.delimiter else lines[:1], suspect)) is not None:
                raise DataError(f"{where}, line {wide + 1}, has more columns than the limit of {MOST_COLUMNS:,}.")
        reader = csv.reader(self._repaired(lines), delimiter=self.delimiter, skipinitialspace=True)
        sample = [(reader.line_num, record) for record in reader if any(map(str.strip, record))]
        if not sample:
            raise DataError(f"{where} is empty.")
        self.titles = 0 if header is False else self._count_titles(sample)
        line, rows = sample[self.titles][0], [record for _, record in sample[self.titles :]]
        evidence = _names_over_values(rows[0], rows[1:])
        has_header = (any(evidence) or not evidence) if header is None else header
        if header is None:
            self._refuse_doubtful_header(line, rows, evidence)
        self.names = [cell.strip() for cell in rows[0]] if has_header else [f"column{n}" for n in range(self._width)]
        self.repeated = rows[0] if has_header and any(evidence) else None  # files joined end to end
        is_spaced_out = has_header and self._width > 1 and f"{self.delimiter} " in lines[line - 1]
        self.is_spaced = is_spaced_out or self.delimiter == " "
        self.lines = as_read[: line if has_header else bool(stated)]
        self.empty_rows = 0

    def _repaired(self, lines: Iterable[str]) -> Iterable[str]:
        return quoting_strays(lines, self.delimiter, self._width) if self.delimiter in SELDOM_QUOTED else lines

    def _count_titles(self, sample: list[tuple[int, list[str]]]) -> int:
        rows, width = [record for _, record in sample], self._width
        used = max(map(filled, rows))
        count = next((n for n, row in enumerate(rows) if len(row) == width and (2 * filled(row) > used or used < 2)), 0)
        if not count:
            return 0
        evidence = _names_over_values(rows[count], rows[count + 1 :])
        if len(rows[0]) == width and not any(evidence) and _are_numbers(rows[0]):
            return 0  # some are missing
        is_set_apart = sample[count][0] > sample[count - 1][0] + 1
        if count <= _MOST_TITLE_LINES and (self._header or any(evidence) or (is_set_apart and not evidence)):
            return count
        raise DataError(
            f"{self._where}: line {sample[0][0]} has {filled(rows[0])} values, and most lines have {width}. If it is "
            "a title, remove it or pass header=true. If it is data, pass header=false. If it names the only column, "
            f"put quotes around text that contains {self.delimiter!r}."
        )

    def _refuse_doubtful_header(self, line: int, rows: list[list[str]], evidence: list[bool]) -> None:
        first = rows[0]
        numbers = [int(cell) for cell in first if re.fullmatch(r"\s*[0-9]{1,4}\s*", cell)]
        counts_up = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        like_names = evidence and not any(evidence) and counts_up and (numbers[0] == 0 or numbers[0] > 1800)
        if _are_numbers(first):
            like_names = _could_be_numbered_columns(rows)
        like_data = not evidence and any(
            cell and [cell] == row[at : at + 1] for at, cell in enumerate(first) for row in rows[1:]
        )
        if like_names or like_data:
            raise DataError(
                f"{self._where}: line {line} could be column names or data. Pass header=true or header=false."
            )
        if len(rows) > 3 and not any(map(is_value, rows[1])):
            names_groups = filled(first) < len(first) or len(set(first)) < len(first)
            if sum(_names_over_values(rows[1], rows[2:])) >= (1 if names_groups or filled(rows[1]) == 1 else 2):
                raise DataError(
                    f"{self._where}: line {line} and the next both look like column names or units. Keep one or, "
                    "if the second is data, pass header=true."
                )

    def records(self, lines: Iterable[str], first: int) -> Iterator[tuple[int, list[str]]]:
        """Each row of data, after the number of its line."""
        reader = csv.reader(
            self._repaired(lines), delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True
        )
        done, repeated = 0, self.repeated
        try:
            for record in reader:
                if record and (record[0].strip() or filled(record)):
                    if record != repeated:
                        yield first + done, record
                elif len(record) == self._width:
                    self.empty_rows += 1
                done = reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{self._where}, line {first + done}: a quote is not closed, or text follows it ({error}). "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None

    def refuse_total(self, line: int, last_row: list[str]) -> None:
        label, *rest = [cell.strip() for cell in last_row if cell.strip()] or [""]
        if (
            self._header is None
            and re.fullmatch(r"(Grand )?(Total|TOTAL)s?:?", label)
            and rest
            and all(map(is_value, rest))
        ):
            raise DataError(
                f"{self._where}, line {line}, looks like a total. Remove it or, if it is data, pass header=true."
            )
