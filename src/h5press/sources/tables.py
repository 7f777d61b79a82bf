"""Tables, whose cells may point at files. They are parsed once, into a scratch file that workers read by batch."""

import bisect
import gc
import os
import pickle
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest
from zstandard import ZstdError

from h5press.errors import DataError, RecipeError, is_bucket_url, refuse_secret_in
from h5press.format.structure import Structure
from h5press.format.values import dumps, whole
from h5press.recipe import Recipe, suggest
from h5press.sources.base import Inputs, hash_texts, identities_of, numbered_repeats, shown_path
from h5press.sources.classes import class_name, number_labels
from h5press.sources.coordinates import refuse_coordinates
from h5press.sources.inputs import Files, downloaded
from h5press.sources.media import MediaSource
from h5press.sources.table_files import (
    Batch,
    CsvReader,
    JsonLinesReader,
    TableReader,
    find_column,
    stretch_columns,
    table_format,
)
from h5press.storage.files import Array
from h5press.storage.remote.buckets import common_folder
from h5press.storage.scratch import here

_FILE_KINDS = ("image", "mask", "audio", "npy")
_STRETCH = "\0stretch"


class TableSource(MediaSource):
    kind = "table"

    def __init__(
        self, location: str, files: dict[str, dict[str, Any]], recipe: Recipe, scratch: Path, store: Files
    ) -> None:
        """`files` has each path, with the columns that the path itself stands for."""
        self._meanings: dict[str, str] = dict(recipe.columns or {})
        super().__init__(location, recipe, set(self._meanings.values()), store)
        self._reader = _reader_for(location, files, recipe)
        self._file_columns = [name for name, kind in self._meanings.items() if kind in _FILE_KINDS]
        self.has_files = bool(self._file_columns)
        self._key_column = recipe.key or next(iter(self._file_columns), None)
        self._reader.reads_whole_rows |= bool(recipe.split) and not (self._key_column or recipe.split_by)
        self._names_urls = False
        self._staged = scratch / "table"
        self._starts, self._positions = [0], list[int]()
        self._cached: tuple[range, Batch] | None = None
        with downloaded(files, scratch):
            stored_classes = self._stored_classes(list(files))
            keys, facts, labels = self._stage(files)
        self.length, self.notes = self._starts[-1], self._reader.notes
        if not self.length:
            raise DataError(f"{shown_path(location)} has no rows.")
        self._settle_columns(list(next(iter(files.values()))))
        self._numbers: dict[str, dict[str, int]] = {}
        for name, found in labels.items():
            self.classes[name], numbers = number_labels(set(found) - {""}, recipe, name, stored_classes.get(name))
            self._numbers[name] = numbers
            for label in sorted(set(found) - {"", *numbers}):
                count = found.count(label)
                self.notes.append(f"{count:,} rows have {label} as {name!r}, which means no class. They get None.")
            facts = facts * np.uint64(1_000_003) + np.array([numbers.get(label, -1) + 1 for label in found], np.uint64)
        keys = _spelled_alike(keys) if self._meanings.get(self._key_column or "") in _FILE_KINDS else keys
        self._inputs: Inputs | None = Inputs(numbered_repeats(keys), facts)
        if self.has_files and (self._names_urls or is_bucket_url(recipe.root or location)):
            self._list_objects()
        if recipe.size:
            refuse_coordinates({n: cells for n, cells in self._batch(0)[0].columns.items() if n not in self._meanings})

    def _list_objects(self) -> None:
        """One listing for each bucket, of the folder that has all the objects which the rows name there."""
        by_bucket: dict[str, list[str]] = defaultdict(list)
        for url in filter(is_bucket_url, chain.from_iterable(map(self.files, range(self.length or 0)))):
            by_bucket["/".join(url.split("/")[:3])].append(url)
        for urls in by_bucket.values():
            self.store.list_below(common_folder(urls))

    def _stored_classes(self, paths: list[str]) -> dict[str, list[str]]:
        """A column whose classes the files name is a class column, unless the recipe says otherwise."""
        first, *others = map(self._reader.stored_classes, paths)
        if odd := [path for path, found in zip(paths[1:], others) if found != first]:
            raise DataError(f"{shown_path(odd[0])} names its classes unlike {shown_path(paths[0])}. Pack them apart.")
        stored = {}
        for name, classes in first.items():
            spelled = find_column(name, list(self._meanings)) or find_column(name, self.recipe.select or [name])
            if spelled and self._meanings.setdefault(spelled, "class") == "class":
                stored[spelled] = classes
        return stored

    def _stage(self, files: dict[str, dict[str, Any]]) -> tuple[list[str], Array, dict[str, list[str]]]:
        keys: list[str] = []
        facts = [np.empty(0, np.uint64)]
        labels: dict[str, list[str]] = {name: [] for name, kind in self._meanings.items() if kind == "class"}
        with self._staged.open("wb") as staged, _without_collecting():
            for path, from_path in files.items():
                try:
                    for batch, contents in self._reader.batches(path):
                        for name, value in from_path.items():
                            if find_column(name, [*self._reader.names, *batch.columns]) is None:
                                batch.columns[name] = [value] * len(contents)
                        self._positions.append(staged.tell())
                        self._starts.append(self._starts[-1] + len(contents))
                        pickle.dump(batch, staged, pickle.HIGHEST_PROTOCOL)
                        hashes = hash_texts(contents)
                        facts.append(hashes + hash_texts([repr(from_path)]) if from_path else hashes)
                        keys += _keys_of(batch, self._key_column, hashes)
                        for cells in (_cells_of(batch, name) for name in self._file_columns):
                            self._names_urls |= any("://" in cell for cell in cells if type(cell) is str)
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

    def _settle_columns(self, from_paths: list[str]) -> None:
        """Maps each column of the pack to the file's. A column that the recipe names takes the recipe's spelling."""
        recipe, where = self.recipe, shown_path(self.location)
        self._reader.settle()
        names = self._reader.names + [name for name in from_paths if find_column(name, self._reader.names) is None]
        spelling = {}
        for wanted in filter(None, [recipe.key, *(recipe.select or ()), *self._meanings]):
            found = find_column(wanted, names)
            if found is None:
                raise RecipeError(f"{where} has no column {wanted!r}.{suggest(wanted, names)}")
            spelling[found] = wanted
        chosen = [find_column(name, names) or name for name in recipe.select or names]
        self._sources = {spelling.get(name, name): name for name in chosen}
        self._file_columns = [name for name in self._file_columns if name in self._sources]
        self._stretch_columns = stretch_columns(names) if "audio" in self.kinds else []

    @property
    def column_names(self) -> list[str]:
        return list(self._sources)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inputs": None, "_cached": None}

    def identities(self) -> Array | None:
        return identities_of(self._inputs.keys) if self._inputs else None

    def inputs(self) -> Inputs | None:
        return self._inputs

    def settings(self) -> Any:
        return super().settings(), self._reader.kinds, self._sources

    def _batch(self, index: int) -> tuple[Batch, int]:
        """The batch that holds a row, with its cells converted, and the row's position in it."""
        cached = self._cached
        if cached is None or index not in cached[0]:
            number = bisect.bisect_right(self._starts, index) - 1
            with here(self._staged).open("rb") as staged:
                staged.seek(self._positions[number])
                batch: Batch = pickle.load(staged)
            columns = {name: self._finish(name, batch) for name in self._sources}
            if self._stretch_columns:
                columns[_STRETCH] = list(zip(*(self._converted(name, batch) for name in self._stretch_columns)))
            cached = self._cached = range(*self._starts[number : number + 2]), batch._replace(columns=columns)
        return cached[1], index - cached[0].start

    def _converted(self, source: str, batch: Batch) -> Sequence[Any]:
        cells = batch.columns.get(source, [None] * len(batch.lines))
        return self._reader.finish(source, cells) if source in self._reader.names else cells

    def _finish(self, name: str, batch: Batch) -> Sequence[Any]:
        cells = self._converted(self._sources[name], batch)
        return _map_labels(cells, self._numbers[name].get) if name in self._numbers else cells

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
        row = {name: batch.columns[name][position] for name in self._sources}
        stretch = batch.columns[_STRETCH][position] if self._stretch_columns else None
        photos: list[bytes] = []
        files = {}
        for name in sorted(self._file_columns, key=lambda name: self._meanings[name] == "mask"):
            files[name] = self._load_cell(name, row[name], batch.path, photos, stretch)
        loaded: dict[str, Any] = {}
        for name, cell in row.items():
            loaded[name], rate = files.get(name) or (whole(cell) if type(cell) is dict else cell, None)
            if rate:
                shared = list(self._meanings.values()).count("audio") > 1 or "sample_rate" in row
                loaded[f"{name}_sample_rate" if shared else "sample_rate"] = rate
        return loaded

    def _load_cell(self, name: str, cell: Any, table: str, photos: list[bytes], stretch: Any) -> tuple[Any, int | None]:
        """An image is added to `photos`, for the row's masks."""
        kind, path = self._meanings[name], self._path_in(cell, table)
        data: Any = cell.get("bytes") if isinstance(cell, dict) else cell
        if path is None and not isinstance(data, bytes):
            raise DataError(f"column {name!r} names no file: it holds {cell!r:.60}")
        try:
            if kind == "audio" and stretch and stretch != (None, None):
                return self.load_stretch(path or data, *stretch)
            data = data if path is None else self.store.read(path)
            photos += [data] * (kind == "image")
            return self.load(kind, data, photos)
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
            return _joined(root, cell)
        spellings = (typed, cell, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed))
        paths = list(dict.fromkeys(filter(None, (_joined(root, spelling) for spelling in spellings))))
        return next(filter(self.store.exists, paths), paths[0]) if paths[1:] else next(iter(paths), None)

    def path_named(self, index: int, column: str) -> str | None:
        batch, position = self._batch(index)
        if position in batch.errors:
            raise DataError(f"{self.locate(index)}: {batch.errors[position]}.")
        return self._path_in(batch.columns[column][position], batch.path)

    def files(self, index: int) -> list[str]:
        batch, position = self._batch(index)
        paths = (self._path_in(batch.columns[name][position], batch.path) for name in self._file_columns)
        return [path for path in paths if path]

    def locate(self, index: int) -> str:
        batch, position = self._batch(index)
        return f"{shown_path(batch.path)}, {self._reader.unit} {batch.lines[position]} (row {index})"


def _joined(root: str, cell: str) -> str | None:
    """None for a URL without a key, and for a path that leaves its bucket: it must not name a local file."""
    if is_bucket_url(cell):
        refuse_secret_in(cell)
        return cell if all(cell.split("/")[2:]) and cell.count("/") > 2 else None
    if not is_bucket_url(root):
        return os.path.join(root, cell)
    scheme, _, bucket, *folders = root.split("/")
    key = os.path.normpath(os.path.join("", *folders, cell))
    return None if key.split("/")[0] in ("", ".", "..") else f"{scheme}//{bucket}/{key}"


def _reader_for(location: str, paths: Iterable[str], recipe: Recipe) -> TableReader:
    formats = set(map(table_format, paths))
    if len(formats) > 1:
        raise DataError(f"{shown_path(location)} mixes {' and '.join(sorted(map(str, formats)))} files. Use a glob.")
    if formats == {"parquet"}:
        from h5press.sources.parquet_files import ParquetReader

        return ParquetReader(recipe)
    return (CsvReader if formats == {"csv"} else JsonLinesReader)(recipe)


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
    return [(key if type(key) is str else _key_text(key)) or hashed for key, hashed in given]


def _spelled_alike(paths: list[str]) -> list[str]:
    """A file that is named in several ways has one key. Any other keeps its spelling, and so its split."""
    plain = {
        path: os.path.normpath(unicodedata.normalize("NFC", path.strip()).replace("\\", "/")) for path in set(paths)
    }
    spellings = Counter(plain.values())
    return [plain[path] if spellings[plain[path]] > 1 else path for path in paths]


def _key_text(key: Any) -> str:
    if isinstance(key, dict) and key.keys() == {"bytes", "path"}:
        key = key["bytes"] or key["path"]
    if isinstance(key, bytes | list | dict | np.ndarray):
        return xxh3_64_hexdigest(key if isinstance(key, bytes) else dumps(key))
    if isinstance(key, float | np.floating):
        return "" if key != key else _label(float(key))
    return "" if key is None else str(key)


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
