"""The rows of one file, read column by column."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np

from h5press.format.block_hashes import hashes_of
from h5press.format.cells import Cells
from h5press.format.readable import Direct, Outline, Readable, Rows
from h5press.format.records import LEDGER, read_record, record_names
from h5press.format.schema import Column, Schema
from h5press.format.types import ENCODED_LEAVES
from h5press.format.values import loads
from h5press.storage.arrays import StoredArray, open_arrays
from h5press.storage.chunked import ChunkedReader
from h5press.storage.files import Array, FileRef, OpenFile
from h5press.storage.readers import Reader


class Table(Readable):
    """Rows that a file holds or describes. `manifest` is empty for a file that is not a pack."""

    def __init__(self, file: FileRef, manifest: dict[str, Any]) -> None:
        self.file, self.path = file, file.path
        self.manifest = manifest

    @property
    def stored_bytes(self) -> int:
        return self.file.identity.size

    @property
    def digest(self) -> str | None:
        return self.manifest.get("digest")

    @property
    def attrs(self) -> dict[str, Any]:
        shown = ("format", "digest", "length", "created", "source", "transform", "commit", "compression", "layout")
        return {name: self.manifest[name] for name in shown}

    def record(self, name: str) -> bytes | None:
        return read_record(self.file, name) if self.manifest else None

    def json_record(self, name: str, default: Any = None) -> Any:
        data = self.record(name)
        return default if data is None else json.loads(data)

    def value_record(self, name: str) -> Any:
        """`info` or `user_attrs`."""
        return loads(self.record(name) or b"null")

    def ledger(self) -> Array | None:
        data = self.record("ledger")
        return None if data is None else np.frombuffer(data, LEDGER)

    @property
    def has_keys(self) -> bool:
        return bool(self.manifest) and "keys" in record_names(self.file)

    @property
    def tokenizer(self) -> str | None:
        """The fingerprint of the tokenizer that made its tokens."""
        found: str | None = self.manifest.get("tokenizer") or self.manifest.get("rule", {}).get("the tokenizer")
        return found

    @property
    def leaves(self) -> list[Table]:
        """The tables of single files or folders that it is made of."""
        return [self]

    def row_keys(self) -> list[str] | None:
        """The key of each row's input. A key that several inputs have is numbered from its second on."""
        ledger, keys = self.ledger(), self.json_record("keys")
        if ledger is None or keys is None:
            return None
        counts = ledger["rows"]
        return list(keys if (counts == 1).all() else chain.from_iterable(map(repeat, keys, counts.tolist())))

    @property
    def provenance(self) -> dict[str, Any]:
        """A pack of 0.1.0 has only what its manifest says."""
        stated = {name: self.manifest[name] for name in ("digest", "created", "source", "transform", "commit")}
        return {
            **stated,
            "options": {},
            "tokenizer": self.tokenizer,
            "upstream": [],
            **self.json_record("provenance", {}),
        }

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """The class names of each label column."""
        return dict(self.json_record("classes", {}))


class Pack(Table, Direct):
    """A file in h5press's own layout. A dataset is located only when its column is first read."""

    def __init__(self, file: FileRef, manifest: dict[str, Any], schema: Schema | None = None) -> None:
        super().__init__(file, manifest)
        self.schema = schema or Schema.from_json(manifest, file.path)
        self._arrays: dict[str, StoredArray] = {}
        self._decoded_shapes: dict[str, Array] = {}

    def array(self, column: Column, role: str) -> StoredArray:
        stream = column.streams[role]
        array = self._arrays.get(stream.path)
        if array is None:
            (array,) = open_arrays(self.file, [stream.path])
            if (array.shape, array.dtype, array.file) != (stream.shape, stream.dtype, self.file):
                raise self.damaged(column, f"/{stream.path} does not match the schema")
            array.hashes_of = hashes_of if self.manifest else None
            reader = array.reader(self.file.open())
            if isinstance(reader, ChunkedReader) and not reader.complete:
                raise self.damaged(column, "some chunks are missing")
            self._arrays[stream.path] = array
        return array

    def _reader(self, opened: OpenFile, column: Column, role: str) -> Reader:
        return self.array(column, role).reader(opened)

    def stream_bytes(self, column: Column, role: str, start: int, stop: int) -> Array:
        width, opened = column.streams[role].dtype.itemsize, self.file.open()
        return self._reader(opened, column, role).in_passing(start // width, stop // width).view(np.uint8)

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        opened = self.file.check()
        read = self._read_range if isinstance(rows, range) else self._gather
        cells = [read(opened, self.schema.columns[name], rows) for name in names]  # type: ignore[arg-type]
        self.file.check()
        return cells

    def _gather(self, opened: OpenFile, column: Column, rows: Array) -> Cells:
        if column.whole:
            return self._read_range(opened, column, range(1)).take(rows)
        present = self._reader(opened, column, "present").take(rows) if column.missing else None
        values = self._reader(opened, column, "values")
        if column.shape is not None:
            return Cells(column.type, len(rows), values.take(rows).reshape(-1), column.shape, present)
        starts, stops, shapes = self._locate(opened, column, rows)
        return Cells(column.type, len(rows), values.join(starts, stops), shapes, present)

    def check(self) -> OpenFile:
        return self.file.check()

    def locate(self, rows: Array) -> Array:
        return rows

    def vouch(self, located: Any) -> None:
        self.file.check()

    def taker(self, column: Column) -> Callable[[Array], Array]:
        return self._reader(self.file.open(), column, "values").take

    def row_buffers(self, name: str, rows: Array) -> tuple[list[Any], Array]:
        opened, column = self.file.open(), self.schema.columns[name]
        starts, stops, shapes = self._locate(opened, column, rows)
        return self._reader(opened, column, "values").pieces(starts, stops), shapes

    def _locate(self, opened: OpenFile, column: Column, rows: Array) -> tuple[Array, Array, Array]:
        bounds = self._reader(opened, column, "offsets").take(np.concatenate((rows, rows + 1)))
        starts, stops = bounds[: len(rows)], bounds[len(rows) :]
        shapes = self._reader(opened, column, "shapes").take(rows) if column.type.ndim > 1 else None
        return starts, stops, self._checked_shapes(column, bounds, stops - starts, shapes)

    def _checked_shapes(self, column: Column, bounds: Array, lengths: Array, shapes: Array | None) -> Array:
        """A damaged index must not become a wild read or allocation. As unsigned numbers, negative ones are huge."""
        if len(lengths) and (
            bounds.view(np.uint64).max() > column.size or lengths.view(np.uint64).max() > math.prod(column.max_shape)
        ):
            raise self.damaged(column, "its offsets are out of order")
        if shapes is None:
            return lengths.reshape(-1, 1)
        if (shapes.view(np.uint64) > column.max_shape).any() or (shapes.prod(axis=1) != lengths).any():
            raise self.damaged(column, "its shapes do not match its offsets")
        return shapes

    def _index_range(self, opened: OpenFile, column: Column, rows: range) -> tuple[int, int, Any, Array | None]:
        """Where the rows' values start and stop, their shapes, and which are present."""
        present = self._reader(opened, column, "present").flat(rows.start, rows.stop) if column.missing else None
        if column.shape is not None:
            size = math.prod(column.shape)
            return rows.start * size, rows.stop * size, column.shape, present
        ndim, bounds = column.type.ndim, self._reader(opened, column, "offsets").flat(rows.start, rows.stop + 1)
        shapes = None
        if ndim > 1:
            shapes = self._reader(opened, column, "shapes").flat(rows.start * ndim, rows.stop * ndim).reshape(-1, ndim)
        shapes = self._checked_shapes(column, bounds, bounds[1:] - bounds[:-1], shapes)
        return int(bounds[0]), int(bounds[-1]), shapes, present

    def _read_range(self, opened: OpenFile, column: Column, rows: range) -> Cells:
        start, stop, shapes, present = self._index_range(opened, column, rows)
        return Cells(column.type, len(rows), self._reader(opened, column, "values").flat(start, stop), shapes, present)

    def outline(self, name: str, rows: Rows) -> Outline:
        column = self.schema.columns[name]
        if column.shape is not None and not column.missing:
            return Outline(column.shape)
        opened = self.file.check()
        if isinstance(rows, range):
            found = Outline(*self._index_range(opened, column, rows)[2:])
        else:
            present = self._reader(opened, column, "present").take(rows) if column.missing else None
            found = Outline(self._locate(opened, column, rows)[2] if column.shape is None else column.shape, present)
        self.file.check()
        return found

    def offsets_at(self, name: str, rows: Array) -> Array:
        """How many values come before each of these rows. One past the last row may be among them."""
        column = self.schema.columns[name]
        if column.shape is not None:
            return rows * math.prod(column.shape)
        if np.isin(rows, (0, column.length)).all():
            return np.where(rows, column.size, 0)
        offsets = self.array(column, "offsets").read(lambda reader: reader.take(rows))
        if offsets.view(np.uint64).max() > column.size:
            raise self.damaged(column, "its offsets are out of order")
        return offsets

    def place_of(self, name: str, row: int) -> tuple[StoredArray, int]:
        column = self.schema.columns[name]
        return self.array(column, "values"), self._index_range(self.file.check(), column, range(row, row + 1))[0]

    def column_record(self, kind: str, name: str) -> bytes | None:
        return self.record(f"{kind}.{list(self.schema.columns).index(name)}")

    def decoded_shapes(self, name: str) -> Array:
        if self.schema.columns[name].type.leaf not in ENCODED_LEAVES:
            return self.shapes(name)
        if name not in self._decoded_shapes:
            record = self.column_record("sizes", name)
            found = np.frombuffer(record, "<i8") if record else super().decoded_shapes(name)
            self._decoded_shapes[name] = found.reshape(self.length, -1)
        return self._decoded_shapes[name]
