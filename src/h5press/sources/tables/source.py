"""A table row by row. Its cells may point at files."""

import bisect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from h5press.errors import DataError, FileError, is_bucket_url
from h5press.format.encode import concatenate
from h5press.format.structure import Structure
from h5press.format.table import Table
from h5press.recipe import Recipe
from h5press.sources.base import Inputs, Reading, Source, identities_of, numbered_repeats, shown_path
from h5press.sources.coordinates import refuse_coordinates
from h5press.sources.file_cells import FILE_KINDS, FileCells
from h5press.sources.inputs import Files
from h5press.sources.tables.arrow_cells import python_values, to_cells
from h5press.sources.tables.columns import MIX, TableColumns
from h5press.sources.tables.csv.reader import CsvReader
from h5press.sources.tables.frames import PandasReader, StreamReader
from h5press.sources.tables.json_lines import JsonLinesReader
from h5press.sources.tables.keys import content_identities, keys_in, numbered, spelled_alike
from h5press.sources.tables.names import find_column, stretch_columns, table_format
from h5press.sources.tables.parquet import ArrowFileReader, ParquetReader
from h5press.sources.tables.parsed import ParsedTable
from h5press.sources.tables.parts import Parts
from h5press.sources.tables.reader import TableReader
from h5press.storage.files import Array
from h5press.storage.remote.buckets import common_folder

_STRETCH = "\0stretch"
_WINDOW_ROWS = 1024
_READERS: dict[str, Callable[[Recipe], TableReader]] = {
    "csv": CsvReader,
    "jsonl": JsonLinesReader,
    "parquet": ParquetReader,
    "arrow": ArrowFileReader,
}


class _Window(NamedTuple):
    """Some rows of one batch as Python values. `first` is the row that the batch starts at."""

    rows: range
    first: int
    path: str
    columns: dict[str, Sequence[Any]]
    errors: Mapping[int, str]


class TableSource(FileCells):
    kind = "table"

    def __init__(
        self, location: str, files: dict[str, dict[str, Any]], store: Files, reading: Reading, frame: Any = None
    ) -> None:
        """`files` has each path, with the columns that the path itself stands for. A `frame` has one made-up path."""
        super().__init__(location, recipe := reading.recipe, set(), store)
        self._is_frame = frame is not None
        self._take_kinds(reading)
        previous = None if self.has_files else reading.previous
        try:
            self._read(files, reading._replace(previous=previous), frame)
        except DataError:
            if frame is not None or all(file.known_from is None for file in self._parsed.files.values()):
                raise
            self._read(files, reading._replace(previous=None), frame)  # in full, so that an error names its line
        self.recipe = recipe = self._parsed.reader.recipe  # with the kinds that the files themselves state
        self._take_kinds(reading)
        self.form, self.is_from_arrow = self._parsed.reader.form, self._parsed.reader.unit == "record"
        self.splits = list(dict.fromkeys(str(found["split"]) for found in files.values() if "split" in found))
        self.length, self.classes = self._parsed.starts[-1], self._columns.classes
        self.notes = self._parsed.reader.notes + self._columns.notes
        self.declare({name: kind for name, kind in self._columns.meanings.items() if name in self._columns.sources})
        self.allows_gaps = self._parsed.reader.has_stated_files
        self._stretch_columns = stretch_columns(self._columns.names) if "audio" in self.kinds else []
        self._window: _Window | None = None
        self._held: tuple[int, dict[str, Any]] = -1, {}
        self._keys = self._read_keys(self._key_column, previous) if self._key_column else None
        if self.has_files and (is_bucket_url(recipe.root or location) or self._names_urls()):
            self._list_objects()
        if recipe.size or recipe.max_size:
            refuse_coordinates({n: c for n, c in self._window_at(0).columns.items() if n not in self._columns.meanings})

    def _take_kinds(self, reading: Reading) -> None:
        recipe, self.kinds = self.recipe, set((self.recipe.columns or {}).values())
        file_columns = [name for name, kind in (recipe.columns or {}).items() if kind in FILE_KINDS]
        self.has_files, self.is_plain_data = bool(file_columns), not file_columns
        self._key_column = recipe.key or next(iter(file_columns), None)
        self._needs_keys = bool(self._key_column or recipe.split or recipe.seed is not None or reading.has_costly_rows)

    def _read(self, files: dict[str, dict[str, Any]], reading: Reading, frame: Any) -> None:
        recipe, where = self.recipe, shown_path(self.location)
        reader = _reader_for(self.location, files, recipe) if frame is None else _frame_reader(frame, recipe)
        self._parsed = ParsedTable(reader, files, reading.scratch, self.store)
        reader.hashes_rows = bool(self._key_column) or (self._needs_keys and frame is None)
        reader.reads_whole_rows |= bool(recipe.split) and not (self._key_column or recipe.split_by)
        reader.is_transformed = reading.is_transformed
        self._parsed.parse(reading.previous, frame is None)
        if not self._parsed.paths:
            raise DataError(f"{where} has no rows.")
        self._columns = TableColumns(self._parsed, files, where)

    def _read_keys(self, column: str, previous: Table | None) -> list[str]:
        parsed, keys, before = self._parsed, list[str](), list[str]()
        with suppress(FileError):
            if previous and not self.has_files and any(file.known_from is not None for file in parsed.files.values()):
                before = previous.json_record("keys", [])
        for path, file in parsed.files.items():
            known = [] if file.known_from is None else before[file.known_from : file.known_from + file.rows]
            if len(known) == file.rows and "\0" not in "".join(known):  # which numbers a repeat
                keys += known
                continue
            done = 0
            for number in parsed.numbers[path]:
                start, done = done, done + int(parsed.counts[number])
                spelled = find_column(column, parsed.outline(number).names) or column  # files may differ in case
                keys += keys_in(self._columns.as_read(number, spelled), parsed.hashes(path)[start:done])
        return numbered_repeats(spelled_alike(keys) if self._columns.meanings.get(column) in FILE_KINDS else keys)

    def _names_urls(self) -> bool:
        numbers = range(len(self._parsed.paths))
        columns = (python_values(self._columns.as_read(at, name)) for name in self.file_columns for at in numbers)
        return any("://" in "\n".join([cell for cell in cells if type(cell) is str]) for cells in columns)

    def _list_objects(self) -> None:
        """One listing for each bucket, of the folder that has all the objects which the rows name there."""
        by_bucket: dict[str, list[str]] = defaultdict(list)
        for url in filter(is_bucket_url, chain.from_iterable(map(self.files, range(self.length or 0)))):
            by_bucket["/".join(url.split("/")[:3])].append(url)
        if not self.store.members:
            for urls in by_bucket.values():
                self.store.list_below(common_folder(urls))

    @property
    def column_names(self) -> list[str]:
        return list(self._columns.sources)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_identities"}
        return {**kept, "_keys": None, "_window": None, "_held": (-1, {})}

    def in_parts(self) -> Source:
        if self._needs_keys or self._parsed.has_errors or "boxes" in self.kinds:
            return self
        parts = Parts(self, self._columns)
        return parts if parts.is_regular() else self

    def _hashes(self, path: str) -> Array:
        """Where no keys are needed, a row is known by its batch and its place there."""
        if self._parsed.reader.hashes_rows:
            return self._parsed.hashes(path)
        batches = self._parsed.files[path].batches
        places = (np.arange(rows, dtype=np.uint64) * MIX + np.uint64(fingerprint) for rows, fingerprint in batches)
        return np.concatenate([np.empty(0, np.uint64), *places])

    def facts(self) -> Array:
        return np.concatenate([self._columns.row_facts(path, self._hashes(path)) for path in self._parsed.files])

    @cached_property
    def _identities(self) -> Array:
        return content_identities(np.concatenate(list(map(self._hashes, self._parsed.files))))

    def identities(self) -> Array | None:
        if self._keys is not None:
            return identities_of(self._keys)
        return self._identities if self._parsed.reader.hashes_rows else None

    def content(self, index: int) -> Any:
        return self.item(index)

    def inputs(self) -> Inputs | None:
        if self._keys is not None:
            return Inputs(self._keys, self.facts())
        if self._is_frame and self._needs_keys:
            return None
        hashes = np.concatenate(list(map(self._hashes, self._parsed.files)))
        return Inputs(None, self.facts(), numbered(hashes, self._identities) if self._needs_keys else hashes)

    def settings(self) -> Any:
        return (
            super().settings(),
            self._parsed.reader.kinds,
            list(self._columns.sources.items()),
            *self._parsed.reader.stated_kinds.items(),
        )

    def records(self) -> dict[str, bytes]:
        return {} if self.has_files else self._parsed.records()

    def prepare(self, ranges: Sequence[tuple[int, int]]) -> bool:
        numbers = (range(self._batch_of(start), self._batch_of(stop - 1) + 1) for start, stop in ranges)
        return self._parsed.read_after_all(chain.from_iterable(numbers))

    def _batch_of(self, index: int) -> int:
        return bisect.bisect_right(self._parsed.starts, index) - 1

    def _held_columns(self, number: int) -> dict[str, Any]:
        """Those of the last batch stay at hand, since they may come from a file."""
        held = self._held
        if held[0] != number:
            wanted = [*self._columns.sources.values(), *self._stretch_columns]
            held = self._held = number, {source: self._parsed.column(number, source) for source in wanted}
        return held[1]

    def _finished(self, number: int, rows: slice) -> dict[str, Any]:
        held, columns = self._held_columns(number), self._columns
        return {name: columns.finished(number, name, held[source], rows) for name, source in columns.sources.items()}

    def _window_at(self, index: int) -> _Window:
        window, parsed = self._window, self._parsed
        if window is None or index not in window.rows:
            number = self._batch_of(index)
            first, stop = parsed.starts[number : number + 2]
            start = index - (index - first) % _WINDOW_ROWS
            rows = slice(start - first, min(start + _WINDOW_ROWS, stop) - first)
            columns = {name: python_values(column) for name, column in self._finished(number, rows).items()}
            if self._stretch_columns:
                held = self._held_columns(number)
                found = (self._columns.converted(number, name, held[name], rows) for name in self._stretch_columns)
                columns[_STRETCH] = list(zip(*map(python_values, found)))
            errors = parsed.outline(number).errors if parsed.has_errors else {}
            window = self._window = _Window(
                range(start, first + rows.stop), first, parsed.paths[number], columns, errors
            )
        return window

    def columns(self, start: int, stop: int) -> tuple[Structure, list[Any]] | None:
        if self.has_files or "boxes" in self.kinds:
            return None
        parsed, parts = self._parsed, []
        for number in range(self._batch_of(start), self._batch_of(stop - 1) + 1):
            if parsed.has_errors and parsed.outline(number).errors:
                return None
            first = parsed.starts[number]
            rows = slice(max(0, start - first), stop - first)
            try:
                parts.append(list(map(to_cells, self._finished(number, rows).values())))
            except DataError:
                return None  # reading row by row names the culprit
        found = list(map(concatenate, zip(*parts)))
        if len(parts) == 1:
            for cells in found:
                cells.values = cells.values.copy()  # a transform may write into them
        return Structure.flat(self.column_names), found

    def loaded(self, index: int) -> dict[str, Any]:
        window = self._window_at(index)
        if index - window.first in window.errors:
            raise DataError(window.errors[index - window.first])
        position = index - window.rows.start
        row = {name: window.columns[name][position] for name in self._columns.sources}
        stretch = window.columns[_STRETCH][position] if self._stretch_columns else None
        return self.load_row(row, os.path.dirname(window.path), stretch)

    def path_named(self, index: int, column: str) -> str | None:
        window = self._window_at(index)
        if index - window.first in window.errors and not self._is_frame:
            raise DataError(f"{self.locate(index)}: {window.errors[index - window.first]}.")
        return self.path_in(window.columns[column][index - window.rows.start], os.path.dirname(window.path))

    def files(self, index: int) -> list[str]:
        if not self.file_columns:
            return []
        window, named = self._window_at(index), (name for name in self.meanings if name in self.file_columns)
        cells = {name: window.columns[name][index - window.rows.start] for name in named}
        return self.files_in(cells, os.path.dirname(window.path))

    def locate(self, index: int) -> str:
        parsed, number = self._parsed, self._batch_of(index)
        if self._is_frame:
            return super().locate(index)
        line = parsed.outline(number).lines[index - parsed.starts[number]]
        return f"{shown_path(parsed.paths[number])}, {parsed.reader.unit} {line} (row {index})"


def _reader_for(location: str, paths: Iterable[str], recipe: Recipe) -> TableReader:
    formats = set(map(table_format, paths))
    if len(formats) > 1:
        raise DataError(f"{shown_path(location)} mixes {' and '.join(sorted(map(str, formats)))} files. Use a glob.")
    return _READERS[str(formats.pop())](recipe)


def _frame_reader(frame: Any, recipe: Recipe) -> TableReader:
    if isinstance(frame, TableReader):
        return frame
    return (PandasReader if hasattr(frame, "iloc") else StreamReader)(recipe, frame)
