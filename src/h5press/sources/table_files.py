"""Streams CSV and JSON Lines files as batches of columns."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from h5press.errors import DataError
from h5press.format.nested import PLAIN
from h5press.format.types import MOST_COLUMNS, MOST_NESTING
from h5press.recipe import Recipe
from h5press.sources.base import shown_path
from h5press.sources.csv_files import CsvFile
from h5press.sources.csv_types import ColumnType, convert_cells
from h5press.sources.media import text_encoding
from h5press.sources.text_streams import TableText

T = TypeVar("T")
_FORMATS = {"csv": "csv", "tsv": "csv", "parquet": "parquet", "pq": "parquet"}
_FORMATS |= dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl")
_SUFFIX = re.compile(rf"\.({'|'.join(_FORMATS)})(\.gz|\.zst)?$", re.I)
BATCH_ROWS, BATCH_BYTES = 4096, 8 << 20
_STRETCH_COLUMNS = ("offset", "duration")
_TOO_DEEP = f"it is nested more than {MOST_NESTING} levels deep"


class Batch(NamedTuple):
    """`errors` has the cause for each row that could not be parsed, by position. Its cells are placeholders."""

    path: str
    lines: Sequence[int]
    columns: dict[str, Sequence[Any]]
    errors: dict[int, str]


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """A name as the user typed it, in whatever letter case the file has it."""
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().casefold() == wanted.strip().casefold()), None)


def stretch_columns(names: Sequence[str]) -> list[str]:
    """Those that say which part of a recording a row holds: both, or none."""
    found = [column for name in _STRETCH_COLUMNS if (column := find_column(name, names))]
    return found if len(found) == len(_STRETCH_COLUMNS) else []


def without_table_suffix(path: str) -> str:
    return _SUFFIX.sub("", path)


def table_format(path: str) -> str | None:
    found = _SUFFIX.search(path)
    return found and _FORMATS[found[1].lower()]


def _batched(rows: Iterable[tuple[int, T]], file: TableText) -> Iterator[tuple[Sequence[int], list[T]]]:
    rows, source = iter(rows), file.source
    while True:
        batch, limit = [], source.count + BATCH_BYTES // 8  # as Python values, text takes several times the room
        for row in islice(rows, BATCH_ROWS):
            batch.append(row)
            if source.count > limit:
                break
        if not batch:
            return
        lines, values = zip(*batch)
        yield lines, list(values)


class TableReader:
    """Reads the files of one table. The types are settled only after `batches` has passed over all of them."""

    unit = "line"

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.names: list[str] = []
        self.notes: list[str] = []
        self.kinds: dict[str, str] = {}
        self.reads_whole_rows = not recipe.select

    def batches(self, path: str) -> Iterator[tuple[Batch, list[str]]]:
        """Each batch, with a text for each row that changes when its content does."""
        raise NotImplementedError

    def stored_classes(self, path: str) -> dict[str, list[str]]:
        """The names of the classes that a file's columns hold by number."""
        return {}

    def settle(self) -> None:
        """Fixes `names` and `kinds`."""

    def meaning(self, name: str) -> str | None:
        meanings = self.recipe.columns or {}
        return next((meanings[wanted] for wanted in meanings if find_column(wanted, self.names) == name), None)

    def is_used(self, name: str) -> bool:
        recipe = self.recipe
        stretch = _STRETCH_COLUMNS if "audio" in (recipe.columns or {}).values() else ()
        wanted = filter(None, [recipe.key, *(recipe.select or ()), *(recipe.columns or ()), *stretch])
        return not recipe.select or any(find_column(given, self.names) == name for given in wanted)

    def finish(self, name: str, cells: Sequence[Any]) -> Sequence[Any]:
        return cells

    def _adopt_names(self, path: str, names: list[str]) -> list[str]:
        """The names as the first file spells them."""
        if len(names) > MOST_COLUMNS:
            raise DataError(f"{shown_path(path)} has {len(names):,} columns. The limit is {MOST_COLUMNS:,}.")
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DataError(f"{shown_path(path)} has two columns named {twice!r}. Rename one.")
        self.names = self.names or names
        spelled = {name.casefold(): name for name in self.names}
        names = [name if name in self.names else spelled.get(name.casefold(), name) for name in names]
        if odd := set(names) ^ set(self.names):
            raise DataError(f"{shown_path(path)} and the files before it differ in the column {min(odd)!r}.")
        return names


class CsvReader(TableReader):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._types: dict[str, ColumnType] = {}
        self._unnamed: set[str] = set()

    def batches(self, path: str) -> Iterator[tuple[Batch, list[str]]]:
        with TableText(path, text_encoding(self.recipe)) as file:
            where = shown_path(path)
            head = CsvFile(file, where, "\t" if ".tsv" in path.lower() else ",", self.recipe.header)
            names = self._adopt_names(path, [name or f"column{at}" for at, name in enumerate(head.names)])
            self._unnamed |= {name for name, given in zip(names, head.names) if not given}
            for lines, rows in _batched(head.records(), file):
                errors = {}
                if set(map(len, rows)) != {len(names)}:
                    for position, row in enumerate(rows):
                        if len(row) < len(names) or "".join(row[len(names) :]).strip():
                            errors[position] = f"it has {len(row)} cells, and the table has {len(names)} columns"
                        rows[position] = [""] * len(names) if position in errors else row[: len(names)]
                columns: dict[str, Sequence[Any]] = dict(zip(names, zip(*rows)))
                for name, cells in columns.items():
                    self._types.setdefault(name, ColumnType(head.delimiter)).see(cells, where, lines)
                ordered = rows if names == self.names else zip(*(columns[name] for name in self.names))
                yield Batch(path, lines, columns, errors), list(map("\x1f\0".join, ordered))
        left_out = {"lines above the header": head.titles, "empty rows": head.empty_rows}
        self.notes += [f"{where}: left out {count:,} {what}." for what, count in left_out.items() if count]

    def settle(self) -> None:
        self.names = [name for name in self.names if name not in self._unnamed or self._types[name].has_values]
        self.kinds = {
            name: self._types[name].settle(name, self.meaning(name)) for name in self.names if self.is_used(name)
        }

    def finish(self, name: str, cells: Sequence[Any]) -> Sequence[Any]:
        return convert_cells(cells, self.kinds[name])


def _objects_in(texts: list[str]) -> Sequence[dict[str, Any]] | None:
    """None unless each text is one JSON object. It takes half the time of `json.loads`."""
    try:
        rows, ends = zip(*map(json.JSONDecoder().raw_decode, texts))
    except (ValueError, RecursionError):
        return None
    return rows if ends == tuple(map(len, texts)) and set(map(type, rows)) == {dict} else None


class JsonLinesReader(TableReader):
    """A key that a line lacks is None there. An object inside a line stays one value."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._types: dict[str, set[type]] = {}

    def batches(self, path: str) -> Iterator[tuple[Batch, list[str]]]:
        earlier, own = set(self._types), set[str]()
        with TableText(path, text_encoding(self.recipe)) as file:
            filled = ((number, line) for number, line in enumerate(map(str.strip, file), 1) if line)
            for lines, texts in _batched(filled, file):
                errors: dict[int, str] = {}
                rows = list(_objects_in(texts) or (self._parse(text, at, errors) for at, text in enumerate(texts)))
                columns = self._columns_of(path, rows)
                types = {name: set(map(type, cells)) for name, cells in columns.items()}
                nested = [columns[name] for name, found in types.items() if not found.isdisjoint((dict, list))]
                for at in _too_deep(nested, texts):
                    rows[at], errors[at] = {}, _TOO_DEEP
                columns = self._columns_of(path, rows) if errors else columns
                for name, cells in columns.items():
                    self._types.setdefault(name, set()).update(types[name])
                    if self._is_text(name) and not types[name] <= {str, type(None)}:
                        columns[name] = [_as_typed(cell, text, name) for cell, text in zip(cells, texts)]
                own |= columns.keys()
                yield Batch(path, lines, columns, errors), texts
        if earlier and own and 2 * len(earlier & own) <= min(len(earlier), len(own)):
            raise DataError(
                f"{shown_path(path)} has other keys than the files before it, such as {min(own - earlier)!r}, so they "
                "are not one table. Name the files of one with a glob."
            )

    def _columns_of(self, path: str, rows: list[dict[str, Any]]) -> dict[str, Sequence[Any]]:
        names = {name: None for keys in dict.fromkeys(map(tuple, rows)) for name in keys}
        if len(names.keys() | self._types.keys()) > MOST_COLUMNS:
            raise DataError(f"{shown_path(path)} has more than {MOST_COLUMNS:,} different keys.")
        return {name: list(map(dict.get, rows, repeat(name))) for name in names}

    def _is_text(self, name: str) -> bool:
        meanings = (self.recipe.columns or {}).items()
        return any(kind == "text" and find_column(wanted, [name]) for wanted, kind in meanings)

    @staticmethod
    def _parse(text: str, position: int, errors: dict[int, str]) -> dict[str, Any]:
        try:
            row = json.loads(text)
            if isinstance(row, dict):
                return row
            cause = f"it is a JSON {type(row).__name__}"
        except RecursionError:
            errors[position] = _TOO_DEEP
            return {}
        except ValueError as error:
            cause = f"it is not valid JSON ({str(error).replace(': line 1 ', ': ').partition(' (char ')[0]})"
        errors[position] = f"{cause}. JSON Lines has one {{...}} object on each line, and nothing else"
        return {}

    def settle(self) -> None:
        self.names = list(self._types)
        mixed = {name for name, types in self._types.items() if types - {type(None)} == {int, float}}
        self.kinds = {name: self.meaning(name) or ("float" if name in mixed else "json") for name in self.names}

    def finish(self, name: str, cells: Sequence[Any]) -> Sequence[Any]:
        return as_floats(name, cells) if self.kinds[name] == "float" else cells


def _too_deep(columns: list[Sequence[Any]], texts: list[str]) -> Iterator[int]:
    for at, text in enumerate(texts if columns else ()):
        level = [cells[at] for cells in columns] if text.count("[") + text.count("{") > MOST_NESTING else []
        for _ in range(MOST_NESTING + 1 if level else 0):
            parts = (node.values() if type(node) is dict else node for node in level if type(node) in (dict, list))
            level = [node for part in parts if not PLAIN.issuperset(map(type, part)) for node in part]
        if level:
            yield at


def _as_typed(cell: Any, line: str, name: str) -> str | None:
    """1.10 is not 1.1."""
    if type(cell) is float:
        cell = json.loads(line, parse_float=str, parse_constant=str)[name]
    return cell if cell is None or type(cell) is str else json.dumps(cell, ensure_ascii=False)


def as_floats(name: str, cells: Sequence[Any]) -> list[Any]:
    """An integer that a float cannot hold is left, to be refused with its row."""
    exact = (type(cell) is str or (isinstance(cell, int | np.integer) and abs(int(cell)) <= 2**53) for cell in cells)
    try:
        return [float(cell) if is_exact else cell for cell, is_exact in zip(cells, exact)]
    except ValueError as error:
        raise DataError(f"Column {name!r} is to be float, but not all its cells are numbers: {error}") from None
