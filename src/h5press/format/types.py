"""The type of one value, and the type of a column that holds several."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from h5press.errors import DataError
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array

NUMBER_LEAVES = frozenset({"scalar", "numpy", "array", "list", "tensor", "pil"})
TEXT_LEAVES = frozenset({"str", "path", "date", "datetime", "time", "timedelta", "decimal"})
ENCODED_LEAVES = frozenset({"image", "audio"})
BLOB_LEAVES = TEXT_LEAVES | ENCODED_LEAVES | {"bytes", "nested"}
LEAVES = NUMBER_LEAVES | BLOB_LEAVES | {"null", "empty"}

BFLOAT16_TAG = "bfloat16"
"""The attribute of a uint16 dataset that holds the bits of bfloat16 numbers."""

MOST_COLUMNS = 10_000
MOST_NESTING = 32
MOST_VALUE_BYTES = 2 << 30


class ValueType(NamedTuple):
    """`leaf` says what Python object comes back. What is not numbers is stored as a string of bytes."""

    leaf: str
    dtype: str = "uint8"
    ndim: int = 1
    mode: str = ""

    @property
    def is_number(self) -> bool:
        return self.leaf in NUMBER_LEAVES

    @property
    def storage(self) -> np.dtype[Any]:
        return storage_dtype(self.dtype)

    def __str__(self) -> str:
        if self.leaf in ("scalar", "numpy"):
            return self.dtype
        if self.is_number:
            return f"{self.ndim}-d {self.dtype} {'PIL image' if self.leaf == 'pil' else self.leaf}"
        return {"empty": "empty list", "nested": "nested list", "null": "None"}.get(self.leaf, self.leaf)


NULL, EMPTY, NESTED, STR, BYTES = map(ValueType, ("null", "empty", "nested", "str", "bytes"))


@cache
def storage_dtype(name: str) -> np.dtype[Any]:
    """HDF5 has no portable bfloat16 or datetime64, so their bits are stored as integers."""
    if name == "bfloat16":
        return np.dtype("<u2")
    dtype = np.dtype(name)
    return np.dtype("<i8") if dtype.kind in "mM" else dtype.newbyteorder("<")


def as_numbers(values: Array, dtype: str) -> Array:
    """Stored values as NumPy can compute with them. bfloat16 widens to float32, which is exact."""
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.view(dtype) if "64[" in dtype else values


def dtype_name_of(array: StoredArray) -> str:
    return "bfloat16" if array.dtype == np.uint16 and BFLOAT16_TAG in array.attrs else array.dtype.name


def native_numbers(block: Array, dtype: str) -> Array:
    """A block of a dataset whose `dtype_name_of` is `dtype`, as PyTorch can take it."""
    return as_numbers(np.asarray(block, block.dtype.newbyteorder("=")), dtype)


class TypeConflictError(DataError):
    def __init__(self, first: ValueType, second: ValueType) -> None:
        super().__init__(first, second)
        self.types = first, second


_FAMILIES = {"scalar": "scalar", "numpy": "scalar", "array": "array", "list": "array", "tensor": "tensor"}
_DECODED = {"image": ValueType("tensor", "uint8", 3), "audio": ValueType("tensor", "float32", 2)}


def unify(seen: Collection[ValueType]) -> ValueType:
    """The type of a column. It depends on the set of types alone, never on how the rows were batched."""
    types = sorted(set(seen) - {NULL})
    if len(types) <= 1:
        return types[0] if types else NULL
    leaves = {found.leaf for found in types}
    if leaves <= {"pil", "nested"}:
        return NESTED
    original = {_DECODED.get(found.leaf, found): found for found in types if found != EMPTY}
    numbers = [found for found in original if found.leaf in _FAMILIES]
    for other in numbers[1:]:
        if (_FAMILIES[other.leaf], other.ndim) != (_FAMILIES[numbers[0].leaf], numbers[0].ndim):
            raise TypeConflictError(original[numbers[0]], original[other])
    if "nested" in leaves and leaves <= {"nested", "list", "empty"}:
        return NESTED
    odd = next((found for found in original if found not in numbers or (EMPTY in types and not found.ndim)), None)
    if odd is not None:
        raise TypeConflictError(original[odd], next(found for found in types if found != original[odd]))
    names = {found.dtype for found in numbers}
    if len(names) > 1:
        dtypes = [np.dtype("float32" if name == "bfloat16" else name) for name in names]
        if len({dtype.kind if dtype.kind in "mM" else "" for dtype in dtypes}) > 1:
            raise TypeConflictError(numbers[0], next(found for found in numbers if found.dtype != numbers[0].dtype))
        # NumPy would make floats of int64 and uint64. A negative value then fails the check of each cast.
        unsigned = "uint64" in names and all(dtype.kind in "biu" for dtype in dtypes)
        names = {"uint64" if unsigned else np.result_type(*dtypes).name}
    leaf = numbers[0].leaf if len({found.leaf for found in numbers}) == 1 else _FAMILIES[numbers[0].leaf]
    return ValueType(leaf, names.pop(), numbers[0].ndim)
