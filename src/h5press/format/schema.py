"""What a pack's columns are, and which HDF5 datasets hold each of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from h5press.errors import NewerFormatError
from h5press.format.cells import Cells, Profile
from h5press.format.structure import Structure
from h5press.format.types import BLOB_LEAVES, LEAVES, NULL, ValueType
from h5press.storage.files import Array

FORMAT_VERSION = 1
RESERVED = "_h5press"
_INDEX = np.dtype("<i8")


class Stream(NamedTuple):
    """One dataset of a column. `role` is values, offsets, shapes or present."""

    role: str
    path: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Column:
    """`shape` is each row's, or None where it varies. A `whole` column is one row, stored without the row axis."""

    name: str
    path: str
    type: ValueType
    length: int
    size: int
    shape: tuple[int, ...] | None
    max_shape: tuple[int, ...]
    missing: int = 0
    whole: bool = False

    @staticmethod
    def of(name: str, path: str, value_type: ValueType, length: int, profiles: Sequence[Profile]) -> Column:
        shaped = [profile for profile in profiles if profile.missing < profile.count] or profiles
        low = tuple(map(min, zip(*(profile.low for profile in shaped))))
        high = tuple(map(max, zip(*(profile.high for profile in shaped))))
        missing = sum(profile.missing for profile in profiles)
        varies = value_type.leaf in BLOB_LEAVES or low != high or (missing and value_type.ndim and value_type != NULL)
        size = sum(profile.size for profile in profiles)
        return Column(name, path, value_type, length, size, None if varies else high, high, missing)

    @cached_property
    def streams(self) -> dict[str, Stream]:
        rows, dtype = self.length, self.type.storage
        if self.shape is not None:
            found = [Stream("values", self.path, dtype, self.shape if self.whole else (rows, *self.shape))]
        else:
            found = [
                Stream("values", f"{self.path}/values", dtype, (self.size,)),
                Stream("offsets", f"{self.path}/offsets", _INDEX, (rows + 1,)),
            ]
            if self.type.ndim > 1:
                found.append(Stream("shapes", f"{self.path}/shapes", _INDEX, (rows, self.type.ndim)))
        if self.missing:
            found.append(Stream("present", f"{RESERVED}/present/{self.path}", np.dtype(bool), (rows,)))
        return {stream.role: stream for stream in found}

    def position(self, role: str, row: int, element: int) -> int:
        """Where in a stream the bytes of a row start, given how many values come before it."""
        if role == "values":
            return element * self.type.storage.itemsize
        if role == "offsets":
            return 8 * (row + 1) if row else 0  # each row owns its end; the first also owns the leading zero
        return row * (1 if role == "present" else 8 * self.type.ndim)

    @staticmethod
    def stream_bytes(role: str, cells: Cells, row: int, element: int) -> Array:
        if role == "offsets":
            data = (cells.offsets() + element)[1 if row else 0 :]
        else:
            data = cells.values if role == "values" else cells.mask() if role == "present" else cells.shape_table()
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)

    @property
    def logical_type(self) -> str:
        """For the digest. Numbers are numbers, whether they came as a tensor, an array, a list or a scalar."""
        kind = self.type.dtype if self.type.is_number else self.type.leaf
        shape = ["?"] * self.type.ndim if self.shape is None else list(map(str, self.shape))
        mode = f" {self.type.mode}" if self.type.mode else ""
        return f"{kind}[{','.join(shape)}]{mode}"

    @property
    def label(self) -> str:
        """For people."""
        shape = ", ".join(["?"] * self.type.ndim if self.shape is None else map(str, self.shape))
        return f"{self.type.dtype}{f' ({shape})' if shape else ''}" if self.type.is_number else self.type.leaf

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": "whole" if self.whole else "ragged" if self.shape is None else "fixed",
            **self.type._asdict(),
            "max_shape": list(self.max_shape),
            "size": self.size,
            "missing": self.missing,
            "datasets": {role: f"/{stream.path}" for role, stream in self.streams.items()},
        }


@dataclass(frozen=True)
class Schema:
    structure: Structure
    length: int
    columns: dict[str, Column]

    @staticmethod
    def of(structure: Structure, profiles: Mapping[str, Sequence[Profile]]) -> Schema:
        """From profiles of one type for each column, which together cover the rows."""
        length = sum(profile.count for profile in profiles[structure.names[0]])
        columns = {
            name: Column.of(name, path, profiles[name][0].type, length, profiles[name])
            for name, path in zip(structure.names, structure.hdf5_paths)
        }
        return Schema(structure, length, columns)

    @staticmethod
    def of_types(structure: Structure, types: Mapping[str, ValueType]) -> Schema:
        """For rows whose shapes and gaps are not known yet, so it allows for any."""
        paths = zip(structure.names, structure.hdf5_paths)
        return Schema(structure, 0, {name: Column(name, path, types[name], 0, 0, None, (), 1) for name, path in paths})

    @property
    def types(self) -> dict[str, ValueType]:
        return {name: column.type for name, column in self.columns.items()}

    @cached_property
    def nbytes(self) -> int:
        return sum(stream.nbytes for column in self.columns.values() for stream in column.streams.values())

    def to_json(self) -> dict[str, Any]:
        columns = [column.to_json() for column in self.columns.values()]
        return {"length": self.length, "structure": self.structure.to_json(), "columns": columns}

    @staticmethod
    def from_json(stored: dict[str, Any], where: str) -> Schema:
        structure, length = Structure.from_json(stored["structure"]), stored["length"]
        columns = {}
        for path, found in zip(structure.hdf5_paths, stored["columns"]):
            name, kind, shape = found["name"], found["kind"], tuple(found["max_shape"])
            if kind not in ("fixed", "ragged", "whole") or found["leaf"] not in LEAVES:
                raise NewerFormatError(
                    f"{where}: column {name!r} is of an unknown kind ({kind} {found['leaf']}). Upgrade h5press."
                )
            value_type = ValueType(found["leaf"], found["dtype"], found["ndim"], found["mode"])
            row_shape = None if kind == "ragged" else shape
            columns[name] = Column(
                name, path, value_type, length, found["size"], row_shape, shape, found["missing"], kind == "whole"
            )
        return Schema(structure, length, columns)
