"""Python values to cells, and cells to another type without changing a value."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from h5press.errors import DataError
from h5press.format import nested
from h5press.format.cells import Cells
from h5press.format.nested import Typed
from h5press.format.types import BYTES, EMPTY, ENCODED_LEAVES, NESTED, NULL, STR, ValueType, as_numbers
from h5press.format.values import (
    as_tensor,
    dumps,
    from_typed,
    is_tensor,
    number_type,
    numbers,
    stored_form,
    tensor_view,
    to_typed,
)
from h5press.storage.files import Array

_SCALARS = {int: np.dtype(np.int64), float: np.dtype(np.float64), bool: np.dtype(bool)}
_SHAPE, _DTYPE, _TYPE, _ARRAY = map(attrgetter, ("shape", "dtype", "type", "array"))


class CellError(DataError):
    """One cell cannot be stored. Callers know which row of the source `row` is."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause

    def __str__(self) -> str:
        return self.cause


def encode(values: Any) -> Cells:
    """A list of values, or an array or tensor whose first axis is the rows.

    Values of several types are kept exactly, as nested values, until all rows of the column have been seen.
    """
    if isinstance(values, Cells):
        return values
    is_block = type(values) in (np.ndarray, np.memmap) and values.dtype.kind in "biufcmM"
    if is_block or (type(values) is not list and is_tensor(values)):
        block = tensor_view(values) if is_tensor(values) else numbers("array" if values.ndim > 1 else "numpy", values)
        flat = np.asarray(block.array, order="C").reshape(-1)
        return Cells(block.type._replace(ndim=block.array.ndim - 1), len(values), flat, block.array.shape[1:])
    values = values if isinstance(values, list) else list(values)
    kinds = set(map(type, values))
    if type(None) in kinds:
        present = np.array([value is not None for value in values])
        return _around_gaps(lambda: encode([value for value in values if value is not None]), present)
    if not values:
        return Cells(NULL, 0, np.empty(0, np.uint8), (0,))
    return (_encode_one_kind(values, kinds.pop()) if len(kinds) == 1 else None) or _encode_any(values)


def _encode_one_kind(values: list[Any], kind: type) -> Cells | None:
    """The usual columns, with no Python call for each value."""
    count = len(values)
    if kind in _SCALARS:
        try:
            return Cells(
                number_type("scalar", _SCALARS[kind], 0), count, np.fromiter(values, _SCALARS[kind], count), ()
            )
        except OverflowError:
            return None
    if kind is str:
        text = "".join(values)
        if text.isascii():
            return from_blobs(STR, values, text.encode())
        return from_blobs(STR, [value.encode("utf-8", "surrogatepass") for value in values])
    if kind is bytes:
        return from_blobs(BYTES, values)
    if kind is np.ndarray:
        dtypes = set(map(_DTYPE, values))
        if len(dtypes) == 1 and values[0].dtype.kind in "biufc":
            return _from_arrays(number_type("array", dtypes.pop(), values[0].ndim), values)
    elif issubclass(kind, np.generic) and np.dtype(kind).kind in "biufc":
        return encode(np.array(values, kind))
    return None


def from_blobs(value_type: ValueType, blobs: Sequence[Any], joined: bytes | None = None) -> Cells:
    lengths = np.fromiter(map(len, blobs), np.int64, len(blobs)).reshape(-1, 1)
    return Cells(
        value_type, len(blobs), np.frombuffer(b"".join(blobs) if joined is None else joined, np.uint8), lengths
    )


def _shape_table(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | Array | None:
    """As `Cells.shapes` takes them. None if they differ in their number of dimensions."""
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    if len(set(map(len, shapes))) > 1:
        return None
    return np.fromiter(chain.from_iterable(shapes), np.int64).reshape(len(shapes), -1)


def _from_arrays(value_type: ValueType, arrays: list[Array]) -> Cells | None:
    table = _shape_table(list(map(_SHAPE, arrays)))
    if table is None:
        return None
    values = np.concatenate(arrays, axis=0 if value_type.ndim == 1 else None)
    return Cells(value_type, len(arrays), stored_form(values), table)


def _encode_any(values: Sequence[Any]) -> Cells:
    typed: list[Typed] = []
    try:
        for value in values:
            typed.append(to_typed(value))
    except DataError as error:
        raise CellError(len(typed), str(error)) from None
    types = list(map(_TYPE, typed))
    if types.count(types[0]) == len(types) and (cells := _from_arrays(types[0], list(map(_ARRAY, typed)))):
        return cells
    cells = from_blobs(NESTED, list(map(_as_nested, typed)))
    cells.seen = {found: types.index(found) for found in dict.fromkeys(types)}
    return cells


def _as_nested(typed: Typed) -> bytes:
    if typed.type == NESTED:
        return typed.array.tobytes()
    if typed.type.leaf in ("list", "empty") or (typed.type.leaf == "scalar" and typed.array.dtype.kind != "c"):
        return dumps(typed.array.tolist())
    return dumps(typed)


def with_gaps(cells: Cells, present: Array) -> Cells:
    """Spreads `cells` over the rows where `present` is true."""
    rows = np.flatnonzero(present)
    seen = cells.seen and {found: int(rows[row]) for found, row in cells.seen.items()}
    if cells.type.ndim == 0:
        values = np.zeros(len(present), cells.values.dtype)
        values[rows] = cells.values
        return Cells(cells.type, len(present), values, (), present, seen)
    shapes = np.zeros((len(present), cells.type.ndim), np.int64)
    shapes[rows] = cells.shapes
    return Cells(cells.type, len(present), cells.values, shapes, present, seen)


def _around_gaps(make: Callable[[], Cells], present: Array) -> Cells:
    """`make` sees only the rows that are present, so its errors count only those."""
    try:
        return with_gaps(make(), present)
    except CellError as error:
        raise CellError(int(np.flatnonzero(present)[error.row]), error.cause) from None


def concatenate(parts: Sequence[Cells]) -> Cells:
    """Parts of any types, end to end. Like `encode`, it leaves the choice of a common type for later."""
    if len(parts) == 1:
        return parts[0]
    seen: dict[ValueType, int] = {}
    start = 0
    for part in parts:
        for found, row in part.types_seen().items():
            seen.setdefault(found, start + row)
        start += part.count
    stored = {part.type for part in parts} - {NULL} or {NULL}
    target = stored.pop() if len(stored) == 1 else NESTED
    joined = Cells.join([convert(part, target) for part in parts])
    joined.seen = seen
    return joined


def convert(cells: Cells, target: ValueType, rounding: bool = False) -> Cells:
    """The same values as `target`, a type that `unify` gave. Raises CellError if one of them would change."""
    if cells.type == target:
        return cells
    if cells.present is not None:
        return _around_gaps(lambda: convert(cells.without_gaps(), target, rounding), cells.present)
    if not cells.count or (cells.type == EMPTY and target != NESTED):
        return Cells(target, cells.count, np.empty(0, target.storage), (0,) * target.ndim)
    if target == NESTED:
        return from_blobs(NESTED, [_as_nested(Typed(cells.type, array)) for array in cells.arrays()])
    if cells.type.is_number:
        return Cells(target, cells.count, _cast(cells, target.dtype, rounding), cells.shapes)
    if cells.type.leaf in ENCODED_LEAVES:
        values = [from_typed(Typed(cells.type, array)) for array in cells.arrays()]
    else:
        values = [nested.loads(data, lambda typed: typed) for data in cells.blobs()]
    return _convert_mixed(values, target, rounding)


def _convert_mixed(values: list[Any], target: ValueType, rounding: bool) -> Cells:
    """Converts the values of each type together, then puts them back in their order."""
    typed = list(map(to_typed, values))
    rows_by_type: dict[ValueType, list[int]] = {}
    for row, value in enumerate(typed):
        rows_by_type.setdefault(value.type, []).append(row)
    parts = []
    for rows in rows_by_type.values():
        try:
            parts.append(convert(_encode_any([typed[row] for row in rows]), target, rounding))
        except CellError as error:
            raise CellError(rows[error.row], error.cause) from None
    return Cells.join(parts).take(np.argsort(np.concatenate(list(rows_by_type.values()))))


def _cast(cells: Cells, dtype: str, rounding: bool) -> Array:
    if cells.type.dtype == dtype:
        return cells.values
    before = as_numbers(cells.values, cells.type.dtype)
    source = before.real if before.dtype.kind == "c" and "complex" not in dtype else before
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            stored = tensor_view(as_tensor(source.astype(np.float32), "").bfloat16()).array
        else:
            stored = stored_form(source.astype(dtype))
        after = as_numbers(stored, dtype)
        if rounding and after.dtype.kind in "fc":
            changed = np.isfinite(before) & ~np.isfinite(after) | (source.imag != before.imag)
        else:
            # Both tests are needed: the first compares large integers as floats, the second lets signs wrap around.
            back = (after if before.dtype.kind in "cmM" else after.real).astype(before.dtype)
            changed = ((after != before) | (back != before)) & ((before == before) | (after == after))
    if changed.any():
        position = int(changed.argmax())
        uniform = isinstance(cells.shapes, tuple)
        row = (
            position // math.prod(cells.shapes) if uniform else np.searchsorted(cells.offsets(), position, "right") - 1
        )
        raise CellError(int(row), f"{before[position]} cannot be stored as {dtype}")
    return stored
