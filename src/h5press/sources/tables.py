"""Tables, whose cells may point at files. They are parsed once, into a scratch file that workers read by batch."""

import bisect
import gc
import os
import pickle
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import numpy as np
from zstandard import ZstdError

from h5press.errors import DataError, RecipeError
from h5press.format.structure import Structure
from h5press.format.values import whole
from h5press.recipe import Recipe, suggest
from h5press.sources.base import Inputs, hash_texts, shown_path
from h5press.sources.classes import class_name, number_classes
from h5press.sources.media import MediaSource, read_file
from h5press.sources.table_files import READERS, Batch, find_column, table_format
from h5press.storage.files import Array

_FILE_KINDS = ("image", "mask", "audio", "npy")


class TableSource(MediaSource):
    kind = "table"

    def __init__(self, location: str, paths: list[str], recipe: Recipe, scratch: Path) -> None:
        self._meanings: dict[str, str] = dict(recipe.columns or {})
        super().__init__(location, recipe, set(self._meanings.values()))
        formats = set(map(table_format, paths))
        if len(formats) > 1:
            raise DataError(
                f"{shown_path(location)} mixes {' and '.join(sorted(map(str, formats)))} files. Use a glob."
            )
        self._reader = READERS[formats.pop()](recipe)
        self._file_columns = [name for name, kind in self._meanings.items() if kind in _FILE_KINDS]
        self.has_files = bool(self._file_columns)
        self._staged = scratch / "table"
        self._starts, self._positions = [0], list[int]()
        self._cached: tuple[range, Batch] | None = None
        keys, facts, labels = self._stage(paths)
        self.length, self.notes = self._starts[-1], self._reader.notes
        if not self.length:
            raise DataError(f"{shown_path(location)} has no rows.")
        self._settle_columns()
        self._numbers: dict[str, dict[str, int]] = {}
        for name, found in labels.items():
            classes = self.classes[name] = number_classes(set(found) - {""}, recipe, name, numeric=True)
            numbers = self._numbers[name] = {label: number for number, label in enumerate(classes)}
            facts = facts * np.uint64(1_000_003) + np.array([numbers.get(label, -1) + 1 for label in found], np.uint64)
        self._inputs: Inputs | None = Inputs(_numbered_repeats(keys), facts)

    def _stage(self, paths: list[str]) -> tuple[list[str], Array, dict[str, list[str]]]:
        keys: list[str] = []
        facts = [np.empty(0, np.uint64)]
        labels: dict[str, list[str]] = {name: [] for name, kind in self._meanings.items() if kind == "class"}
        key_column = self.recipe.key or next(iter(self._file_columns), None)
        with self._staged.open("wb") as staged, _without_collecting():
            for path in paths:
                try:
                    for batch, contents in self._reader.batches(path):
                        self._positions.append(staged.tell())
                        self._starts.append(self._starts[-1] + len(contents))
                        pickle.dump(batch, staged, pickle.HIGHEST_PROTOCOL)
                        facts.append(hash_texts(contents))
                        keys += _keys_of(batch, key_column, facts[-1])
                        for name, found in labels.items():
                            found += _map_labels(_cells_of(batch, name), str)
                except UnicodeError as error:
                    raise DataError(
                        f"{shown_path(path)} is not {self.recipe.encoding} text ({error}). "
                        "Name its encoding, as in encoding=cp1252 or encoding=utf-16."
                    ) from None
                except (EOFError, zlib.error, BadGzipFile, ZstdError) as error:
                    raise DataError(f"{shown_path(path)} cannot be decompressed: {error}") from None
        return keys, np.concatenate(facts), labels

    def _settle_columns(self) -> None:
        """Maps each column of the pack to the file's. A column that the recipe names takes the recipe's spelling."""
        recipe, where = self.recipe, shown_path(self.location)
        self._reader.settle()
        spelling = {}
        for wanted in filter(None, [recipe.key, *(recipe.select or ()), *self._meanings]):
            found = find_column(wanted, self._reader.names)
            if found is None:
                raise RecipeError(f"{where} has no column {wanted!r}.{suggest(wanted, self._reader.names)}")
            spelling[found] = wanted
        chosen = [find_column(name, self._reader.names) or name for name in recipe.select or self._reader.names]
        self._sources = {spelling.get(name, name): name for name in chosen}
        self._file_columns = [name for name in self._file_columns if name in self._sources]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inputs": None, "_cached": None}

    def inputs(self) -> Inputs | None:
        return self._inputs

    def settings(self) -> Any:
        return super().settings(), self._reader.kinds, self._sources

    def _batch(self, index: int) -> tuple[Batch, int]:
        """The batch that holds a row, with its cells converted, and the row's position in it."""
        cached = self._cached
        if cached is None or index not in cached[0]:
            number = bisect.bisect_right(self._starts, index) - 1
            with self._staged.open("rb") as staged:
                staged.seek(self._positions[number])
                batch: Batch = pickle.load(staged)
            columns = {name: self._finish(name, batch) for name in self._sources}
            cached = self._cached = range(*self._starts[number : number + 2]), batch._replace(columns=columns)
        return cached[1], index - cached[0].start

    def _finish(self, name: str, batch: Batch) -> Sequence[Any]:
        source = self._sources[name]
        cells = self._reader.finish(source, batch.columns.get(source, [None] * len(batch.lines)))
        if name in self._numbers:
            return _map_labels(cells, self._numbers[name].get)
        return cells

    def columns(self, start: int, stop: int) -> tuple[Structure, list[Any]] | None:
        if self.has_files:
            return None
        columns: list[list[Any]] = [[] for _ in self._sources]
        while start < stop:
            batch, first = self._batch(start)
            if batch.errors:
                return None
            for column, cells in zip(columns, batch.columns.values()):
                column.extend(cells[first : first + stop - start])
            start += len(batch.lines) - first
        has_objects = any(dict in set(map(type, column)) for column in columns)
        return None if has_objects else (Structure.flat(list(self._sources)), columns)

    def loaded(self, index: int) -> dict[str, Any]:
        batch, position = self._batch(index)
        if position in batch.errors:
            raise DataError(batch.errors[position])
        row: dict[str, Any] = {}
        for name, cells in batch.columns.items():
            cell = cells[position]
            if name not in self._file_columns:
                row[name] = whole(cell) if type(cell) is dict else cell
                continue
            row[name], rate = self._load_cell(name, cell, batch.path)
            if self._meanings[name] == "audio":
                shared = list(self._meanings.values()).count("audio") > 1 or "sample_rate" in batch.columns
                row[f"{name}_sample_rate" if shared else "sample_rate"] = rate
        return row

    def _load_cell(self, name: str, cell: Any, table: str) -> tuple[Any, int | None]:
        path = self._path_in(cell, table)
        data: Any = cell.get("bytes") if isinstance(cell, dict) else cell
        if path is None and not isinstance(data, bytes):
            raise DataError(f"column {name!r} names no file: it holds {cell!r:.60}")
        try:
            return self.load(self._meanings[name], data if path is None else read_file(path))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            start = "`root`" if self.recipe.root else "the table's folder; `root` names another"
            raise DataError(f"column {name!r}: there is no file {path}. Paths start at {start}") from None
        except DataError as error:
            raise DataError(f"column {name!r}, {shown_path(path) if path else 'embedded file'}: {error}") from None

    def _path_in(self, cell: Any, table: str) -> str | None:
        """Hugging Face's Parquet files hold a file as {bytes, path}."""
        if isinstance(cell, dict):
            cell = None if cell.get("bytes") else cell.get("path")
        if not isinstance(cell, str) or not cell.strip() or "\0" in cell:
            return None
        root, typed = self.recipe.root or os.path.dirname(table), cell.strip().replace("\\", "/")
        if typed == cell and cell.isascii():
            return os.path.join(root, cell)
        spellings = (typed, cell, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed))
        paths = [os.path.join(root, spelling) for spelling in spellings]
        return next(filter(os.path.exists, paths), paths[0])

    def files(self, index: int) -> list[str]:
        batch, position = self._batch(index)
        paths = (self._path_in(batch.columns[name][position], batch.path) for name in self._file_columns)
        return [path for path in paths if path]

    def locate(self, index: int) -> str:
        batch, position = self._batch(index)
        return f"{shown_path(batch.path)}, {self._reader.unit} {batch.lines[position]} (row {index})"


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Parsing makes no cycles, but enough lists to have all of the program's objects searched again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _keys_of(batch: Batch, column: str | None, facts: Array) -> list[str]:
    """A row without a key is known by the hash of its content."""
    hashes = facts.astype(">u8").tobytes().hex(" ", 8).split()
    if column is None:
        return hashes
    given = zip(_cells_of(batch, column), hashes)
    return [str(key) if isinstance(key, (str, int, np.integer)) else hashed for key, hashed in given]


def _cells_of(batch: Batch, wanted: str) -> Sequence[Any]:
    name = find_column(wanted, list(batch.columns))
    return [None] * len(batch.lines) if name is None else batch.columns[name]


def _map_labels(cells: Sequence[Any], function: Callable[[str], Any]) -> list[Any]:
    try:
        known = {cell: function(_label(cell)) for cell in set(cells)}
    except TypeError:
        raise DataError("A class must be one name or number, not a list. Encode several with a transform.") from None
    return list(map(known.__getitem__, cells))


def _label(cell: Any) -> str:
    return "" if cell is None else class_name(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _numbered_repeats(keys: list[str]) -> list[str]:
    """Makes keys unique. A repeat ends in a NUL and its number, which no real key does."""
    if len(set(keys)) == len(keys):
        return keys
    seen: Counter[str] = Counter()
    unique = []
    for key in keys:
        seen[key] += 1
        unique.append(key if seen[key] == 1 else f"{key}\0{seen[key]}")
    return unique
