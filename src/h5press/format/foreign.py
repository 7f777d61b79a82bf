"""Tables that are not in h5press's layout: torchwrench's padded files, and any group of equal-length datasets."""

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import h5py
import numpy as np

from h5press.errors import DataError, FileError
from h5press.format.cells import Cells
from h5press.format.encode import convert, encode
from h5press.format.nested import Typed
from h5press.format.readable import Outline, Rows
from h5press.format.schema import RESERVED, Column, Schema
from h5press.format.structure import Structure
from h5press.format.table import Table
from h5press.format.types import BYTES, EMPTY, NESTED, STR
from h5press.format.values import number_type, whole
from h5press.storage.arrays import ArraysByName, StoredArray
from h5press.storage.files import Array, FileRef, hdf5_errors
from h5press.storage.locate import dataset_keys, natural_key, resolve

_JSON_ATTRIBUTES = ("info", "user_attrs", "file_kwds", "load_as_complex", "src_np_dtypes")


class UnevenError(DataError):
    """The datasets of a group do not have one length."""


class ForeignTable(Table):
    """`shape_columns` maps each padded column to the column that has its true shapes."""

    def __init__(self, file: FileRef, key: str, manifest: dict[str, Any], only: Sequence[str] | None = None) -> None:
        super().__init__(file, manifest)
        with hdf5_errors(file.path):
            node = resolve(file, key)[1]
            self._attrs = _plain_attributes(node)
            folder, names = (key, dataset_keys(file, key)) if isinstance(node, h5py.Group) else _split_key(key)
        stated = self._attrs.get("shape_suffix")
        suffixes = [stated] if stated else ["__shape", "_shape"] if "item_type" in self._attrs else ["__shape"]
        self.shape_columns = {name: name + end for end in suffixes for name in names if name + end in names}
        names = [name for name in names if not only or name in only or name in map(self.shape_columns.get, only)]
        names = [name for name in names if name != RESERVED]
        self._arrays = ArraysByName(partial(StoredArray, file), folder, names)
        self._encoding = str(self._attrs.get("encoding", "utf-8"))
        length = self._common_length(f"{file.path}{key if key != '/' else ''}")
        if manifest:  # our own padded layout: the schema knows what each value was
            self.schema = Schema.from_json(manifest, file.path)
            self._keys = {name: padded_name(column) for name, column in self.schema.columns.items()}
        else:
            added = {*self.shape_columns.values(), *map(str, self._attrs.get("added_columns", ()))}
            shown = [name for name in names if name not in added]
            is_tuple = self._attrs.get("item_type") == "tuple"
            structure = Structure.flat(sorted(shown, key=natural_key), "tuple") if is_tuple else Structure.flat(shown)
            self.schema = Schema(structure, length, {name: self._describe(name) for name in structure.names})
            self._keys = {name: name for name in shown}

    @property
    def arrays(self) -> ArraysByName:
        return self._arrays

    def _common_length(self, where: str) -> int:
        lengths = {name: array.shape[0] if array.ndim else None for name, array in self._arrays.readable.items()}
        found = set(lengths.values())
        if not found and self._arrays.failures:
            raise FileError(next(iter(self._arrays.failures.values())))
        if len(found) != 1 or None in found:
            listed = ", ".join(f"{name} {self._arrays[name].shape}" for name in list(lengths)[:12]) or "no datasets"
            raise UnevenError(
                f"{where} is not a table of datasets with one length. It holds: {listed}. "
                "Name a group, as in file.h5/train, or read one dataset with LazyArray."
            )
        return found.pop() or 0

    def _describe(self, name: str) -> Column:
        if name not in self._arrays.readable:
            return Column(name, name, NESTED, 0, 0, None, ())
        array = self._arrays[name]
        dtype, shape = array.dtype, array.shape[1:]
        if self._attrs.get("load_as_complex", {}).get(name):
            dtype, shape = np.result_type(dtype, np.complex64), shape[:-1]
        value_type = NESTED
        if dtype.kind in "biufc":
            value_type = number_type("array" if shape else "numpy", dtype, len(shape))
        elif h5py.check_string_dtype(dtype):
            value_type = NESTED if shape else BYTES if self._held_bytes(name) else STR
        elif (element := h5py.check_vlen_dtype(dtype)) is not None and not shape and element.kind in "biufc":
            value_type = number_type("array", element, 1)
        elif not array.size:
            value_type = EMPTY
        regular = dtype.kind in "biufc" and name not in self.shape_columns
        return Column(name, name, value_type, len(array), array.size, shape if regular else None, shape)

    def _held_bytes(self, name: str) -> bool:
        return "S" in self._attrs.get("src_np_dtypes", {}).get(name, "")

    @property
    def attrs(self) -> dict[str, Any]:
        return {**self._attrs, **(super().attrs if self.manifest else {})}

    def value_record(self, name: str) -> Any:
        return super().value_record(name) if self.manifest else self._attrs.get(name)

    def outline(self, name: str, rows: Rows) -> Outline:
        if (key := self.shape_columns.get(self._keys[name])) is None:
            return super().outline(name, rows)
        return Outline(self._block(key, rows).astype(np.int64).reshape(len(rows), -1 if len(rows) else 0))

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        return [self._read(self.schema.columns[name], self._keys[name], rows) for name in names]

    def place_of(self, name: str, row: int) -> tuple[StoredArray, int] | None:
        shape, array = self.schema.columns[name].shape, self._arrays[self._keys[name]]
        return (array, row * math.prod(shape)) if shape == array.shape[1:] else None

    def is_compound(self, name: str) -> bool:
        array = self._arrays.readable.get(self._keys[name])
        return array is not None and bool(array.dtype.names) and name not in self.shape_columns

    def fields(self, name: str, rows: Rows) -> dict[str, Any]:
        """Of a compound column. Numbers come as one array for each field, and anything else as a list."""

        def split(block: Array) -> Any:
            if block.dtype.names:
                return {field: split(block[field]) for field in block.dtype.names}
            if block.dtype.kind in "biufc":
                return np.array(block, block.dtype.newbyteorder("="))
            return [self._plain(value, False) for value in block]

        return dict(split(self._block(self._keys[name], rows)))

    def _block(self, key: str, rows: Rows) -> Array:
        array = self._arrays[key]
        block = array[rows.start : rows.stop] if isinstance(rows, range) else array.read(lambda found: found.take(rows))
        return np.asarray(block if block.dtype.isnative else block.astype(block.dtype.newbyteorder("=")))

    def _read(self, column: Column, key: str, rows: Rows) -> Cells:
        block = self._block(key, rows)
        if self._attrs.get("load_as_complex", {}).get(key):
            block = block[..., 0] + 1j * block[..., 1]
        if column.shape is not None:
            return Cells(column.type, len(block), block.reshape(-1), column.shape)
        values: list[Any] = list(block)
        if key in self.shape_columns:
            shapes = self._block(self.shape_columns[key], rows).reshape(len(block), -1 if len(block) else 0)
            if shapes.size and (shapes.min() < 0 or (shapes > block.shape[1 : 1 + shapes.shape[1]]).any()):
                raise DataError(f"{self.file.path}: {self.shape_columns[key]!r} has shapes that do not fit {key!r}.")
            values = [value[tuple(map(slice, shape))] for value, shape in zip(values, shapes.tolist())]
        if column.type.is_number:
            values = [Typed(column.type, np.asarray(value, column.type.storage)) for value in values]
        else:
            keep_bytes = column.type == BYTES or self._held_bytes(key)
            values = [self._plain(value, keep_bytes) for value in values]
            values = list(map(whole, values)) if column.type == NESTED else values
        cells = encode(values)
        if cells.type == STR:
            cells.type = column.type  # dates and paths are text in the file
        return convert(cells, column.type)

    def _plain(self, value: Any, keep_bytes: bool) -> Any:
        """Strings as text, and compound values as dicts."""
        if isinstance(value, bytes):
            return bytes(value) if keep_bytes else value.decode(self._encoding, "surrogateescape")
        if isinstance(value, np.void):
            names = value.dtype.names
            return {name: self._plain(value[name], keep_bytes) for name in names} if names else value.tobytes()
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
            return [self._plain(item, keep_bytes) for item in value] if math.prod(value.shape) else []
        return value


def padded_name(column: Column) -> str:
    """The padded layout has no groups."""
    return column.path.replace("/", "%|")


def _split_key(key: str) -> tuple[str, list[str]]:
    folder, _, name = key.rpartition("/")
    return folder, [name]


def _plain_attributes(node: Any) -> dict[str, Any]:
    attrs = dict(node.attrs)
    if "item_type" in attrs:  # torchwrench and torchoutil keep these as JSON
        for name in _JSON_ATTRIBUTES:
            if isinstance(attrs.get(name), str):
                attrs[name] = None if attrs[name] == "None" else json.loads(attrs[name])
    return attrs
