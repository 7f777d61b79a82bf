"""The quick way through rows that are all like the one before: a flat dict or tuple, with arrays of one dtype."""

import sys
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from h5press.format.cells import Cells
from h5press.format.structure import Structure
from h5press.format.types import ValueType
from h5press.format.values import IMMUTABLE, freeze

_UNCHANGING = ("scalar", "numpy", "str")  # not bytes, which may come as a buffer that is filled again


class Odd(NamedTuple):
    """An input that needs the general way. It has been evaluated, and gave `item` or raised `error`."""

    item: Any
    error: Exception | None = None


class _Arrays:
    """A column of arrays or tensors. Each is copied as bytes, which costs a third of making an array."""

    def __init__(self, value_type: ValueType) -> None:
        self._type, self._dtype = value_type, np.dtype(value_type.dtype)
        self._class: Any = sys.modules["torch"].Tensor if value_type.leaf == "tensor" else np.ndarray
        self.ready_dtype = self._dtype if self._class is np.ndarray else None
        self.sizes: list[int] = []  # the shapes, end to end, where the blobs do not give them
        self.blobs: list[bytes] = []

    def as_array(self, value: Any) -> Any:
        if type(value) is not self._class:
            raise TypeError
        array = value.numpy() if self._type.leaf == "tensor" else value
        if array.dtype != self._dtype or array.ndim != self._type.ndim:
            raise TypeError
        return array

    def first(self, count: int) -> Cells:
        ndim, blobs = self._type.ndim, self.blobs[:count]
        sizes, unit = (list(map(len, blobs)), self._dtype.itemsize) if ndim == 1 else (self.sizes[: count * ndim], 1)
        values = np.frombuffer(b"".join(blobs), self._dtype)
        if sizes == sizes[:ndim] * count:
            return Cells(self._type, count, values, tuple(size // unit for size in sizes[:ndim]))
        return Cells(self._type, count, values, np.fromiter(sizes, np.int64, len(sizes)).reshape(count, ndim) // unit)


def _is_dense(value_type: ValueType) -> bool:
    storage = value_type.storage
    known_class = value_type.leaf == "array" or (value_type.leaf == "tensor" and "torch" in sys.modules)
    return known_class and value_type.dtype == storage.name and storage.char not in "gG"


class UsualRows:
    """Scalars and text need no copy, and any other value in their columns ends in a type error."""

    def __init__(self, structure: Structure, types: list[ValueType]) -> None:
        self._container = dict if structure.kind == "dict" else tuple
        keys = self._keys = structure.keys if structure.kind == "dict" else tuple(range(len(types)))
        self._dense = {at: found for at, found in enumerate(types) if _is_dense(found)}
        self._plain = plain = [at for at in range(len(types)) if at not in self._dense]
        self._pick: Any = itemgetter(*(keys[at] for at in plain)) if plain else None
        self._others = [place - len(plain) for place, at in enumerate(plain) if types[at].leaf not in _UNCHANGING]

    @staticmethod
    def like(structure: Structure | None, cells: dict[str, Cells]) -> UsualRows | None:
        if structure is None or not structure.is_flat or structure.kind == "namedtuple":
            return None
        return UsualRows(structure, [column.type for column in cells.values()])

    def read(self, produce: Callable[[int], Any], start: int, stop: int) -> tuple[int, list[Any], Odd | None]:
        """The number of rows up to `stop` or the first odd one, and each column, as cells or as a list of values."""
        container, width, pick, others = self._container, len(self._keys), self._pick, self._others
        arrays = {at: _Arrays(found) for at, found in self._dense.items()}
        dense = [(self._keys[at], a.ready_dtype, self._dense[at].ndim, a.sizes, a.blobs, a) for at, a in arrays.items()]
        values: list[Any] = []
        plain, ndarray = len(self._plain), np.ndarray
        add = values.append if plain == 1 else values.extend  # of one key, `pick` gives the value itself
        odd = None
        for index in range(start, stop):
            try:
                item = produce(index)
            except Exception as error:
                odd = Odd(None, error)
                break
            try:
                if type(item) is not container or len(item) != width:
                    raise TypeError
                for key, dtype, ndim, sizes, blobs, column in dense:
                    value = item[key]
                    if type(value) is not ndarray or value.dtype is not dtype or value.ndim != ndim:
                        value = column.as_array(value)
                    if ndim > 1:
                        sizes += value.shape
                    blobs.append(value.tobytes())
                if plain:
                    add(pick(item))
                    if others:
                        _freeze_last(values, others)
            except TypeError, KeyError, ValueError, RuntimeError:
                odd = Odd(item)
                break
        count = (index if odd else stop) - start
        if not count:
            return 0, [], odd
        columns: dict[int, Any] = {at: values[place : count * plain : plain] for place, at in enumerate(self._plain)}
        return count, [arrays[at].first(count) if at in arrays else columns[at] for at in range(width)], odd


def _freeze_last(values: list[Any], positions: list[int]) -> None:
    for position in positions:
        if type(values[position]) not in IMMUTABLE:
            values[position] = freeze(values[position])
