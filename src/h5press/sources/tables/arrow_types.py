"""Gives nested cells back the dtype and shape that their Arrow type states."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

from h5press.errors import DataError
from h5press.format.values import whole
from h5press.storage.files import Array

PYTHONS_OWN = (pyarrow.int64(), pyarrow.float64())


def is_number(kind: Any) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))


def is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


@cache
def dtype_of(kind: Any) -> Any:
    return pyarrow.array([], kind).to_numpy().dtype


def _storage_of(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pyarrow.BaseExtensionType) else kind


def _sizes_and_leaf(kind: Any) -> tuple[list[int], Any]:
    """The size of each level of lists, or 0 where it is free, and what the innermost hold."""
    sizes, kind = [], _storage_of(kind)
    while is_list(kind):
        sizes.append(kind.list_size if types.is_fixed_size_list(kind) else 0)
        kind = _storage_of(kind.value_type)
    return sizes, kind


def is_uneven(column: Any) -> bool:
    """Whether it holds lists of numbers, of which one is no block, or has a number missing."""
    sizes, leaf = _sizes_and_leaf(column.type)
    if not (sizes and is_number(leaf)):
        return False
    column = getattr(column, "storage", column).drop_null()
    rows = np.arange(len(column))
    while is_list((column := getattr(column, "storage", column)).type) and not column.null_count:
        lengths = column.value_lengths().to_numpy()
        if np.diff(lengths)[np.diff(rows) == 0].any():
            return True
        column = column.flatten()
        rows = rows if is_number(column.type) else np.repeat(rows, lengths)
    return bool(column.null_count)


class OwnType:
    """Of one column. If one row of its lists is uneven, all are kept as nested values, whatever batch they are in."""

    def __init__(self) -> None:
        self._kind: Any = None
        self._is_rectangular = True

    def __repr__(self) -> str:
        return f"{self._kind}, {'rectangular' if self._is_rectangular else 'uneven'}"

    def see(self, kind: Any, has_uneven_rows: bool, where: str) -> None:
        sizes, leaf = _sizes_and_leaf(kind)
        self._is_rectangular &= not has_uneven_rows
        if self._kind is None or types.is_null(_sizes_and_leaf(self._kind)[1]):
            self._kind = kind
        is_block = len(sizes) > 1 or isinstance(kind, pyarrow.FixedShapeTensorType)
        same_shape = getattr(kind, "shape", None) == getattr(self._kind, "shape", None)
        if is_block and is_number(leaf) and not (leaf == _sizes_and_leaf(self._kind)[1] and same_shape):
            raise DataError(f"{where} is {kind}, but {self._kind} in the files before it. Save them alike.")

    @property
    def needs_restoring(self) -> bool:
        is_vector = is_list(self._kind) and is_number(self._kind.value_type) and self._is_rectangular
        return bool(types.is_nested(_storage_of(self._kind))) and not is_vector

    def restore(self, cells: Sequence[Any]) -> Sequence[Any]:
        kind = self._kind
        sizes, leaf = _sizes_and_leaf(kind)
        if not is_number(leaf):
            return [_narrowed(cell, kind) for cell in cells]
        if not self._is_rectangular:
            return [None if cell is None else whole(_narrowed(cell, kind)) for cell in cells]
        return [None if cell is None else _shaped(np.array(cell, dtype_of(leaf)), kind, sizes) for cell in cells]


def _shaped(array: Array, kind: Any, sizes: list[int]) -> Array:
    if isinstance(kind, pyarrow.FixedShapeTensorType):
        return array.reshape(kind.shape).transpose(kind.permutation or range(len(kind.shape)))
    return array.reshape(*array.shape, *sizes[array.ndim :])


def _narrowed(value: Any, kind: Any) -> Any:
    """Python's own numbers stand for int64 and float64."""
    kind = _storage_of(kind)
    if value is None:
        return None
    if types.is_struct(kind) and isinstance(value, dict):
        known = {field.name: field.type for field in kind}
        return {name: _narrowed(item, known[name]) if name in known else item for name, item in value.items()}
    is_listed = is_list(kind) and isinstance(value, list | np.ndarray)
    leaf = kind.value_type if is_listed else kind
    if is_number(leaf) and leaf not in PYTHONS_OWN and not (isinstance(value, list) and None in value):
        narrow = np.array(value).astype(dtype_of(leaf))
        return narrow[()] if np.array_equal(narrow, value, equal_nan=True) else value  # another file may be wider
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [_narrowed(item, leaf) for item in value] if is_listed else value
