"""Finds the separator and the header of a CSV file as people save it, and the type of each column."""

import csv
import datetime
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from h5press.errors import DataError

_SAMPLE_LINES = 200
_MOST_TITLE_LINES = 20
_MISSING = frozenset({"", "NA", "N/A", "n/a", "na", "null", "NULL", "None", "#N/A", "<NA>", "\\N"})
_INTEGER = r"[-+]?(?:0|[1-9][0-9]*)"  # no leading zeros: 007 is an id
_FLOAT = rf"(?:{_INTEGER}(?:\.[0-9]*)?|[-+]?\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?|[-+]?(?i:inf|infinity|nan)"
_FILE_NAME = r".*\.(?i:jpe?g|png|tiff?|bmp|webp|gif|wav|flac|ogg|mp3|npy|txt)"
_DATE_FORMATS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
)
_DATE = r"(?=.*[0-9]{4})[0-9A-Za-z]{1,4}[-/. ][0-9A-Za-z]{1,3},?[-/. ][0-9]{1,4}"
_PATTERNS = {
    "bool": r"(?i:true|false)",
    "int": _INTEGER,
    "float": _FLOAT,
    "decimal comma": rf"{_INTEGER}(?:,[0-9]+)?(?:[eE][-+]?[0-9]{{1,3}})?",
    **dict.fromkeys(_DATE_FORMATS, _DATE),
}
_ALL_LINES = {kind: re.compile(rf"(?:(?:{pattern})\n)*+") for kind, pattern in _PATTERNS.items()}

csv.field_size_limit(2**31 - 1)


class Head(NamedTuple):
    """`names` has "" for a column with no name. `records` gives each data row after its line number."""

    names: list[str]
    delimiter: str
    skipped_lines: int
    records: Iterator[tuple[int, list[str]]]


def _parse(lines: Any, delimiter: str, spaced: bool = True, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=strict)


def _filled(record: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in record)


def _find_delimiter(lines: list[str], usual: str) -> tuple[str, int]:
    """The delimiter that gives the most lines one width, and that width."""
    best = (0, usual, 1)
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        widths = Counter(len(record) for record in _parse(lines, delimiter) if _filled(record))
        width, count = max(widths.items(), key=lambda found: found[::-1], default=(1, 0))
        if width > 1 and count > best[0]:
            best = (count, delimiter, width)
    return best[1:]


def _is_value(cell: str) -> bool:
    return bool(re.fullmatch("|".join((_FLOAT, _FILE_NAME, _DATE, r"[-+]?[0-9]+(,[0-9]+)?", _PATTERNS["bool"])), cell))


def _is_header(first: list[str], rest: list[list[str]]) -> bool | None:
    """Whether the first row is unlike the others. None if all is text, and nothing tells."""
    evidence = []
    for position, cell in enumerate(cell.strip() for cell in first):
        below = [row[position].strip() for row in rest if len(row) == len(first)]
        below = [value for value in below if value not in _MISSING]
        if cell not in _MISSING and below and all(map(_is_value, below)):
            evidence.append(not _is_value(cell))
        elif cell and cell in below and first not in rest:
            evidence.append(False)
    return any(evidence) if evidence else None


def read_head(file: IO[str], where: str, usual: str, header: bool | None) -> Head:
    lines = list(itertools.islice(file, _SAMPLE_LINES))
    if lines and lines[0].startswith("```"):
        raise DataError(f"{where}, line 1, is a Markdown code fence (```). Remove the fences.")
    if lines and (stated := re.fullmatch(r"sep=(.)\s*", lines[0])):
        lines[0], usual = "\n", stated[1]
    delimiter, width = _find_delimiter(lines, usual)
    reader = _parse(lines, delimiter)
    sample = [(reader.line_num, record) for record in reader if _filled(record)]
    if not sample:
        raise DataError(f"{where} is empty.")
    rows = [record for _, record in sample]
    used = max(_filled(row) for row in rows)
    titles = next((at for at, row in enumerate(rows) if len(row) == width and (2 * _filled(row) > used or used < 2)), 0)
    if header is False:
        titles = 0
    first = rows[titles]
    verdict = _is_header(first, rows[titles + 1 :]) if header is None else header
    set_apart = titles and sample[titles][0] > sample[titles - 1][0] + 1
    if titles > _MOST_TITLE_LINES or (titles and not (verdict or (verdict is None and set_apart))):
        raise DataError(
            f"{where}: line {sample[0][0]} has {_filled(rows[0])} values, and most lines have {width}. "
            "If it is a title, remove it or pass header=true. If it is data, pass header=false. "
            f"If it names the only column, put quotes around text that contains {delimiter!r}."
        )
    if header is None:
        _refuse_doubtful_header(where, sample[titles][0], rows[titles:], verdict)
    has_header = verdict is not False
    start = sample[titles][0] if has_header else 0
    spaced = width > 1 and f"{delimiter} " in lines[sample[titles][0] - 1] and has_header
    names = [cell.strip() for cell in first] if has_header else [f"column{at}" for at in range(width)]
    records = _records(
        itertools.chain(lines[start:], file), where, delimiter, spaced, start, first if has_header else None
    )
    return Head(names, delimiter, titles, records)


def _refuse_doubtful_header(where: str, line: int, rows: list[list[str]], verdict: bool | None) -> None:
    numbers = [int(cell) for cell in rows[0] if re.fullmatch(r"\s*[0-9]{1,4}\s*", cell)]
    counts_up = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    if verdict is False and counts_up and (numbers[0] == 0 or numbers[0] > 1800):
        raise DataError(f"{where}: line {line} could be column names or data. Pass header=true or header=false.")
    names_groups = _filled(rows[0]) < len(rows[0]) or len(set(rows[0])) < len(rows[0])
    if names_groups and len(rows) > 3 and not any(map(_is_value, rows[1])) and _is_header(rows[1], rows[2:]):
        raise DataError(
            f"{where}: line {line} and the next both look like column names. Keep one, or pass header=true."
        )


def _records(
    lines: Iterator[str], where: str, delimiter: str, spaced: bool, line: int, header: list[str] | None
) -> Iterator[tuple[int, list[str]]]:
    reader = _parse(lines, delimiter, spaced, strict=True)
    repeated = header if header and len(header) > 1 else None  # files joined end to end
    done = 0
    try:
        for record in reader:
            if record and record != repeated and (record[0].strip() or _filled(record)):
                yield line + done + 1, record
            done = reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{where}, line {line + done + 1}: a quote is not closed, or text follows it ({error}). "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


class ColumnType:
    """Narrows down what a column of text can be, as all its cells pass by."""

    def __init__(self, delimiter: str) -> None:
        self._kinds = [kind for kind in _PATTERNS if kind != "decimal comma" or delimiter == ";"]
        self._largest, self._negative = 0, False
        self._like_thousands = True
        self.has_values = False

    def see(self, cells: Sequence[str]) -> None:
        if not self._kinds:
            return
        values = set(map(str.strip, cells)) - _MISSING
        if not values:
            return
        self.has_values = True
        text = "\n".join(values) + "\n"
        if text.count("\n") > len(values):
            self._kinds = []
        self._kinds = [kind for kind in self._kinds if _ALL_LINES[kind].fullmatch(text) and _are_dates(kind, values)]
        if self._kinds and self._kinds[0] in ("int", "float", "decimal comma"):
            self._negative |= "-" in text
            long = re.findall(r"^[-+]?([0-9]{16,})$", text, re.M) if max(map(len, values)) > 15 else ()
            self._largest = max([self._largest, *(int(digits[:30]) for digits in long)])
            self._like_thousands &= not re.search(r",(?![0-9]{3}\n)|^[-+]?0,|[0-9]{4},", text, re.M)

    def settle(self, where: str, name: str) -> str:
        """What would lose digits, and dates whose order nothing settles, stay text."""
        kind = self._kinds[0] if self._kinds and self.has_values else "text"
        if kind == "decimal comma" and self._like_thousands:
            raise DataError(
                f"{where}, column {name!r}: a comma could mark decimals or thousands. Save the numbers without "
                f"commas, or keep them as text with columns: {{{name}: text}}"
            )
        limit = 2**53 if kind != "int" else 2**63 - 1 if self._negative else 2**64 - 1
        return "text" if self._largest > limit or ("%" in kind and len(self._kinds) > 1) else kind


def _are_dates(kind: str, values: set[str]) -> bool:
    try:
        return "%" not in kind or all(datetime.datetime.strptime(value, kind) for value in values)
    except ValueError:
        return False


_CONVERT: dict[str, Callable[[str], Any]] = {
    "bool": lambda cell: cell.strip().lower() == "true",
    "int": int,
    "float": float,
    "decimal comma": lambda cell: float(cell.replace(",", ".")),
}


def convert_cells(cells: Sequence[str], kind: str) -> list[Any]:
    if kind == "text":
        return list(cells)
    if kind in ("int", "float"):
        try:
            return list(map(_CONVERT[kind], cells))
        except ValueError:
            pass  # some are missing
    convert = _CONVERT.get(kind) or (lambda cell: datetime.datetime.strptime(cell.strip(), kind).date())
    known = {cell: None if cell.strip() in _MISSING else convert(cell) for cell in set(cells)}
    return [known[cell] for cell in cells]
