"""The type of a column of text cells. A cell is converted only where nothing is lost, and a doubt is an error."""

import datetime
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from h5press.errors import DataError

MISSING = frozenset({"", "NA", "N/A", "n/a", "na", "null", "NULL", "None", "#N/A", "<NA>", "\\N"})
_INTEGER = r"(?:-|\+(?![0-9]{7}))?(?:0|[1-9][0-9]*)"  # 007 is an id, and +420123456789 a phone number
_EXPONENT = r"(?:[eE][-+]?(?:[0-2]?[0-9]{1,2}|30[0-8]))?"
_FLOAT = rf"(?:{_INTEGER}(?:\.[0-9]*)?|[-+]?\.[0-9]+){_EXPONENT}|[-+]?(?i:inf|infinity|nan)"
_FORMATTED = r"[-−(]?(?:[1-9]\d{0,2}(?:[,.'\xa0\u202f]\d{3})+(?:[.,]\d+)?|(?!0\d)\d+(?:[.．]\d+)?)[-)]?"
_FLOAT_OR_FORMATTED = rf"(?!\+){_FLOAT}|{_FORMATTED}"
_DATE = r"(?=.*[0-9]{4})[0-9A-Za-z]{1,4}[-/. ][0-9A-Za-z]{1,3},?[-/. ][0-9]{1,4}"
_DATE_FORMATS = "%Y-%m-%d|%Y/%m/%d|%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%d-%m-%Y|%m-%d-%Y|%d %b %Y|%d-%b-%Y|%b %d, %Y"
_PATTERNS = {
    "bool": r"(?i:true|false)",
    "int": _INTEGER,
    "float": _FLOAT,
    "decimal comma": rf"{_INTEGER}(?:,[0-9]+)?{_EXPONENT}",
    **dict.fromkeys(_DATE_FORMATS.split("|"), _DATE),
    "formatted": _FLOAT_OR_FORMATTED,
    "formatted, decimal comma": rf"[-−(]?(?!0\d)\d+,\d+[-)]?|{_FLOAT_OR_FORMATTED}",  # the usual cell first
}
_PLAIN_FORMS = {"formatted": "float", "formatted, decimal comma": "decimal comma"}
_ALL_LINES = {kind: re.compile(rf"(?:(?:{pattern})\n)*+") for kind, pattern in _PATTERNS.items()}
_FILE_NAME = r".*\.(?i:jpe?g|png|tiff?|bmp|webp|gif|wav|flac|ogg|mp3|npy|txt)"
_VALUE = re.compile("|".join((_FLOAT, _FILE_NAME, _DATE, r"[-+]?[0-9]+(,[0-9]+)?", _PATTERNS["bool"])))
_NUMBERS = ("int", "float", "decimal comma")
_NUMBER = re.compile(_FLOAT)
SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\Wa-z]+(?:/0)?[!?]|#{3,}|#NV|#N/D|#GETTING_DATA|Err:[0-9]{3}")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_value(cell: str) -> bool:
    """Whether a cell looks like data, and not like the name of a column."""
    return bool(_VALUE.fullmatch(cell.strip()))


def are_values(stripped: Iterable[str]) -> bool:
    return all(map(_VALUE.fullmatch, stripped))


class ColumnType:
    """Narrows down what a column can be, as all its cells pass by."""

    def __init__(self, delimiter: str = ";") -> None:
        self._kinds = [kind for kind in _PATTERNS if "decimal comma" not in kind or delimiter == ";"]
        self._largest, self._negative = 0, False
        self._marks_thousands = delimiter == ";"  # until a number shows that its mark is a decimal one
        self._example = self._failed_formula = ""
        self.has_values = False

    @property
    def is_text(self) -> bool:
        return not self._kinds

    def state(self) -> list[Any]:
        """As JSON, without the places that messages name."""
        facts = self._kinds, self._largest, self._negative, self._marks_thousands, self.has_values
        return [*facts, self._failed_formula and "A cell"]

    @staticmethod
    def of(state: list[Any]) -> ColumnType:
        own = ColumnType()
        own._kinds, own._largest, own._negative, own._marks_thousands, own.has_values, own._failed_formula = state
        return own

    def merge(self, other: ColumnType) -> None:
        """Takes in another file's. Whole numbers say nothing of marks, whatever that file's separator is."""
        self._failed_formula = self._failed_formula or other._failed_formula
        if other.has_values:
            is_whole, likeliest = "int" in other._kinds, self._kinds[:1]
            self._kinds = [kind for kind in self._kinds if kind in other._kinds or (is_whole and kind in _NUMBERS)]
            self._example = other._example if self._kinds[:1] != likeliest and other._example else self._example
            self._largest, self._negative = max(self._largest, other._largest), self._negative or other._negative
            self._marks_thousands &= is_whole or other._marks_thousands
            self.has_values = True

    def see(self, cells: Sequence[str], where: str, lines: Sequence[int]) -> None:
        values = set(map(str.strip, cells)) - MISSING if self._kinds else None
        if not values:
            return
        text, likeliest = "\n".join(values) + "\n", self._kinds[0]
        if ("#" in text or "Err:" in text) and (failed := set(filter(SPREADSHEET_ERROR.fullmatch, values))):
            at = next(at for at, cell in enumerate(cells) if cell.strip() in failed)
            self._failed_formula = self._failed_formula or f"{where}, line {lines[at]}: {cells[at]!r:.40}"
            self.see(["" if cell.strip() in failed else cell for cell in cells], where, lines)
            return
        self.has_values = True
        if text.count("\n") > len(values):
            self._kinds = []
        self._kinds = [kind for kind in self._kinds if _ALL_LINES[kind].fullmatch(text) and _are_dates(kind, values)]
        if self._kinds and self._kinds[0] != likeliest:
            usual = re.compile(_PATTERNS[_PLAIN_FORMS.get(self._kinds[0], "int")])
            odd = (at for at, cell in enumerate(cells) if cell.strip() in values and not usual.fullmatch(cell.strip()))
            self._example = next((f"{where}, line {lines[at]}: {cells[at]!r:.40}" for at in odd), self._example)
        if self._kinds and self._kinds[0] in _NUMBERS:
            self._negative |= "-" in text
            long = re.findall(r"^[-+]?([0-9]{16,})$", text, re.M) if max(map(len, values)) > 15 else ()
            self._largest = max([self._largest, *(int(digits[:30]) for digits in long)])
            if self._marks_thousands:
                self._marks_thousands = not re.search(
                    r"[,.](?![0-9]{3}\n)|^[-+]?0?[,.]|[0-9]{4}[,.]|[a-zE]", text, re.M
                )

    def settle(self, name: str, meaning: str | None) -> str:
        """What would lose digits, and dates whose order nothing settles, stay text."""
        kind = self._kinds[0] if self._kinds and self.has_values else "text"
        if meaning not in (None, "float"):
            return "text"
        as_text = f"keep the column as text with columns: {{{name}: text}}"
        if self._failed_formula and kind != "text":
            raise DataError(
                f"{self._failed_formula}, in column {name!r}, is a formula that failed. Mend or empty it, or {as_text}"
            )
        if kind in _PLAIN_FORMS:
            raise DataError(
                f"{self._example}, in column {name!r}, is a formatted number. Save plain ones, or {as_text}"
            )
        if meaning and kind not in _NUMBERS:
            raise DataError(f"Column {name!r} is to be float, but not all its cells are numbers.")
        if kind in _NUMBERS[1:] and self._marks_thousands and not meaning:
            raise DataError(
                f"{self._example}, in column {name!r}, could have a mark for decimals or thousands. If decimals, pass "
                f"columns: {{{name}: float}}. If thousands, save the numbers without it, or {as_text}"
            )
        kind = "float" if meaning and kind == "int" else kind
        limit = 2**53 if kind != "int" else 2**63 - 1 if self._negative else 2**64 - 1
        return "text" if self._largest > limit or ("%" in kind and sum("%" in k for k in self._kinds) > 1) else kind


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
    if kind in ("int", "float"):
        try:
            return list(map(_CONVERT[kind], cells))
        except ValueError:
            pass  # some are missing
    convert = _CONVERT.get(kind) or (lambda cell: datetime.datetime.strptime(cell.strip(), kind).date())
    known = {cell: None if cell.strip() in MISSING else convert(cell) for cell in set(cells)}
    return [known[cell] for cell in cells]
