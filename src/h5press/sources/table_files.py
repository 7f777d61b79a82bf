"""Streams CSV, JSON Lines and Parquet files as batches of columns."""

import gzip
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import IO, Any, NamedTuple, TypeVar

import zstandard

from h5press.errors import DataError
from h5press.format.types import MOST_COLUMNS
from h5press.recipe import Recipe
from h5press.sources.base import shown_path
from h5press.sources.csv_files import CsvFile
from h5press.sources.csv_types import ColumnType, convert_cells
from h5press.sources.media import text_encoding

T = TypeVar("T")
_SUFFIX = re.compile(r"\.(csv|tsv|jsonl|ndjson|parquet|pq)(\.gz|\.zst)?$", re.I)
_BATCH_ROWS, _BATCH_BYTES = 4096, 8 << 20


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


def table_format(path: str) -> str | None:
    found = _SUFFIX.search(path)
    return found and {"tsv": "csv", "ndjson": "jsonl", "pq": "parquet"}.get(found[1].lower(), found[1].lower())


def _open_text(path: str, encoding: str) -> IO[str]:
    opener: Any = {".gz": gzip.open, "zst": zstandard.open}.get(path[-3:].lower(), open)
    return opener(path, "rt", encoding=encoding, newline="")  # type: ignore[no-any-return]


def _batched(rows: Iterable[tuple[int, T]], size_of: Any) -> Iterator[tuple[tuple[int, ...], list[T]]]:
    """Batches start small, and grow while they stay small in bytes."""
    rows, count = iter(rows), 16
    while batch := list(islice(rows, count)):
        lines, values = zip(*batch)
        yield lines, list(values)
        row_bytes = max(1, *map(size_of, values[:: max(1, len(values) // 16)]))
        count = max(1, min(2 * count, _BATCH_ROWS, _BATCH_BYTES // row_bytes))


class TableReader:
    """Reads the files of one table. The types are settled only after `batches` has passed over all of them."""

    unit = "line"

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.names: list[str] = []
        self.notes: list[str] = []
        self.kinds: dict[str, str] = {}

    def batches(self, path: str) -> Iterator[tuple[Batch, list[str]]]:
        """Each batch, with a text for each row that changes when its content does."""
        raise NotImplementedError

    def settle(self) -> None:
        """Fixes `names` and `kinds`."""

    def meaning(self, name: str) -> str | None:
        meanings = self.recipe.columns or {}
        return next((meanings[wanted] for wanted in meanings if find_column(wanted, self.names) == name), None)

    def is_used(self, name: str) -> bool:
        recipe = self.recipe
        wanted = filter(None, [recipe.key, *(recipe.select or ()), *(recipe.columns or ())])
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
        with _open_text(path, text_encoding(self.recipe)) as file:
            where = shown_path(path)
            head = CsvFile(file, where, "\t" if ".tsv" in path.lower() else ",", self.recipe.header)
            names = self._adopt_names(path, [name or f"column{at}" for at, name in enumerate(head.names)])
            self._unnamed |= {name for name, given in zip(names, head.names) if not given}
            for lines, rows in _batched(head.records(), lambda row: sum(map(len, row)) + 50 * len(row)):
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
        with _open_text(path, text_encoding(self.recipe)) as file:
            filled = ((number, line) for number, line in enumerate(map(str.strip, file), 1) if line)
            for lines, texts in _batched(filled, len):
                errors: dict[int, str] = {}
                rows = _objects_in(texts) or [self._parse(text, at, errors) for at, text in enumerate(texts)]
                names = {name: None for keys in dict.fromkeys(map(tuple, rows)) for name in keys}
                if len(names.keys() | self._types.keys()) > MOST_COLUMNS:
                    raise DataError(f"{shown_path(path)} has more than {MOST_COLUMNS:,} different keys.")
                columns: dict[str, Sequence[Any]] = {name: list(map(dict.get, rows, repeat(name))) for name in names}
                for name, cells in columns.items():
                    self._types.setdefault(name, set()).update(map(type, cells))
                yield Batch(path, lines, columns, errors), texts

    @staticmethod
    def _parse(text: str, position: int, errors: dict[int, str]) -> dict[str, Any]:
        try:
            row = json.loads(text)
            if isinstance(row, dict):
                return row
            cause = f"it is a JSON {type(row).__name__}"
        except (ValueError, RecursionError) as error:
            cause = f"it is not valid JSON ({str(error).replace(': line 1 ', ': ').partition(' (char ')[0]})"
        errors[position] = f"{cause}. JSON Lines has one {{...}} object on each line, and nothing else"
        return {}

    def settle(self) -> None:
        self.names = list(self._types)
        mixed = {name for name, types in self._types.items() if types - {type(None)} == {int, float}}
        self.kinds = {name: self.meaning(name) or ("float" if name in mixed else "json") for name in self.names}

    def finish(self, name: str, cells: Sequence[Any]) -> Sequence[Any]:
        if self.kinds[name] == "float":
            return [float(cell) if type(cell) is int and abs(cell) <= 2**53 else cell for cell in cells]
        return cells


class ParquetReader(TableReader):
    unit = "record"

    def batches(self, path: str) -> Iterator[tuple[Batch, list[str]]]:
        import pyarrow.parquet

        from h5press.sources.parquet_cells import from_arrow, row_texts

        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                names, done = self._adopt_names(path, file.schema_arrow.names), 0
                size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
                count = max(1, min(_BATCH_ROWS, _BATCH_BYTES * file.metadata.num_rows // max(1, size)))
                used = {stored: name for stored, name in zip(file.schema_arrow.names, names) if self.is_used(name)}
                for batch in file.iter_batches(count, columns=list(used) or None):
                    columns: dict[str, Sequence[Any]] = {
                        name: from_arrow(batch[stored], f"{shown_path(path)}, column {name!r}")
                        for stored, name in used.items()
                    }
                    facts = row_texts([columns[name] for name in self.names if name in columns])
                    yield Batch(path, range(done + 1, done + len(batch) + 1), columns, {}), facts
                    done += len(batch)
        except pyarrow.ArrowException as error:
            raise DataError(f"{shown_path(path)} cannot be read as Parquet: {error}") from None


READERS: dict[str | None, type[TableReader]] = {"csv": CsvReader, "jsonl": JsonLinesReader, "parquet": ParquetReader}
