"""The quick way through rows that are all like the one before: a flat dict or tuple, with arrays of one dtype."""

import sys
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from h5press.format.cells import Cells
from h5press.format.encode import shape_table
from h5press.format.nested import Typed
from h5press.format.structure import Structure
from h5press.format.types import ValueType
from h5press.format.values import IMMUTABLE, freeze

_UNCHANGING = ("scalar", "numpy", "str", "bytes")


class Odd(NamedTuple):
    """An input that needs the general way. It has been evaluated, and gave `item` or raised `error`."""

    item: Any
    error: Exception | None = None


class UsualRows:
    """An array is copied as bytes, which costs a third of making an array. Scalars and text need no copy, and any
    other value in their columns ends in a type error."""

    def __init__(self, structure: Structure, types: list[ValueType]) -> None:
        self._types, self._width = types, len(types)
        self._container = dict if structure.kind == "dict" else tuple
        keys = structure.keys
        self._pick: Any = (
            tuple if structure.kind != "dict" else itemgetter(*keys) if keys[1:] else lambda row: (row[keys[0]],)
        )
        dense = [
            at
            for at, found in enumerate(types)
            if found.leaf in ("array", "tensor") and found.dtype == found.storage.name
        ]
        self._dense = [at for at in dense if types[at].storage.char not in "gG"]
        self._others = [
            at - self._width
            for at, found in enumerate(types)
            if at not in self._dense and found.leaf not in _UNCHANGING
        ]

    @staticmethod
    def like(structure: Structure | None, cells: dict[str, Cells]) -> "UsualRows | None":
        if structure is None or not structure.is_flat or structure.kind == "namedtuple":
            return None
        return UsualRows(structure, [column.type for column in cells.values()])

    def read(self, produce: Callable[[int], Any], start: int, stop: int) -> tuple[list[Any], Odd | None]:
        """Each column of the rows up to `stop` or the first odd one, as cells or as a list of values."""
        container, width, pick, others, tensor = self._container, self._width, self._pick, self._others, _tensor_class()
        dense: list[tuple[int, Any, Any, list[Any]]] = [
            (
                at - width,
                tensor if self._types[at].leaf == "tensor" else np.ndarray,
                np.dtype(self._types[at].dtype),
                list[Any](),
            )
            for at in self._dense
        ]
        values: list[Any] = []
        odd, count = None, 0
        ndarray: Any = np.ndarray
        for index in range(start, stop):
            try:
                item = produce(index)
            except Exception as error:
                odd = Odd(None, error)
                break
            try:
                if type(item) is not container or len(item) != width:
                    raise TypeError
                values += pick(item)
                for position, kind, dtype, shapes in dense:
                    value: Any = values[position]
                    if type(value) is not kind:
                        raise TypeError
                    if kind is not ndarray:
                        value = value.numpy()
                    if value.dtype is not dtype and value.dtype != dtype:
                        raise TypeError
                    shapes.append(value.shape)
                    values[position] = value.tobytes()
                for position in others:
                    if type(values[position]) not in IMMUTABLE:
                        values[position] = freeze(values[position])
            except (TypeError, KeyError, ValueError, RuntimeError):
                odd = Odd(item)
                break
            count += 1
        columns: list[Any] = [values[at : count * width : width] for at in range(width)]
        for at, (_, _, dtype, shapes) in zip(self._dense, dense) if count else ():
            columns[at] = self._as_cells(self._types[at], dtype, columns[at], shapes[:count])
        return columns, odd

    @staticmethod
    def _as_cells(value_type: ValueType, dtype: Any, blobs: list[bytes], shapes: list[tuple[int, ...]]) -> Any:
        table = shape_table(shapes)
        if table is not None and len(shapes[0]) == value_type.ndim:
            return Cells(value_type, len(blobs), np.frombuffer(b"".join(blobs), dtype), table)
        arrays = (np.frombuffer(blob, dtype).reshape(shape) for blob, shape in zip(blobs, shapes))
        return [Typed(value_type._replace(ndim=array.ndim), array) for array in arrays]


def _tensor_class() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", None)
