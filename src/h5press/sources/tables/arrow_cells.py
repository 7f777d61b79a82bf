"""Arrow's columns as cells, with no Python object for each, or as the Python values that give the same cells."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types
from xxhash import xxh3_64_intdigest

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.encode import encode, with_gaps
from h5press.format.types import BYTES, NULL, STR
from h5press.format.values import number_type, whole
from h5press.sources.tables.arrow_types import PYTHONS_OWN, dtype_of, is_list, is_number
from h5press.storage.files import Array

_BLOBS = {pa.string(): STR, pa.large_string(): STR, pa.binary(): BYTES, pa.large_binary(): BYTES}
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class NumberLists(Sequence[Any]):
    """Lists of numbers, end to end."""

    def __init__(self, values: Array, offsets: Array) -> None:
        self.values, self.offsets = values, offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.values[self.offsets[index] : self.offsets[index + 1]]
        start, stop, _ = index.indices(len(self))
        return NumberLists(self.values, self.offsets[start : stop + 1])

    def __iter__(self) -> Iterator[Array]:
        bounds = self.offsets.tolist()
        return map(self.values.__getitem__, map(slice, bounds, bounds[1:]))


def buffers_of(column: Any) -> tuple[Array, Array]:
    """The bytes of a column of text, and where each cell starts in them."""
    _, offsets, data = column.buffers()
    width = np.int32 if column.type in (pa.string(), pa.binary()) else np.int64
    bounds = np.frombuffer(offsets, width)[column.offset : column.offset + len(column) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0] if bounds[0] else bounds


def hash_cells(column: Any) -> Array:
    """Of a column of text."""
    cells = column.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxh3_64_intdigest, cells), np.uint64, len(cells))


def distinct(column: Any) -> tuple[list[Any], Array]:
    """The different values, in the order in which they first come, and which of them each row has."""
    coded = pc.dictionary_encode(column, null_encoding="encode")
    return list(python_values(coded.dictionary)), coded.indices.to_numpy()


def plain(column: Any, where: str) -> Any:
    """Without dictionaries, views or nanoseconds. Raises ArrowInvalid for text that is no UTF-8."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if types.is_dictionary(column.type):
        return plain(column.dictionary, where).take(column.indices)
    column = column.cast(_VIEWS[column.type]) if column.type in _VIEWS else _in_microseconds(column, where)
    if _BLOBS.get(column.type) == STR and len(column) and buffers_of(column)[0].max(initial=0) > 127:
        column.validate(full=True)
    if types.is_temporal(column.type) and not types.is_interval(column.type):
        _check_range(column, where)
    return column


def _check_range(column: Any, where: str) -> None:
    numbers = pc.min_max(column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())).as_py()
    try:
        pa.array(numbers.values(), column.type).to_pylist()
    except OverflowError:
        raise DataError(
            f"{where} has a time outside the years 1 to 9999. Store it as integers, or leave it out with `select`."
        ) from None


def _in_microseconds(column: Any, where: str) -> Any:
    """Python's times stop there."""
    kind = column.type
    if "[ns" not in str(kind):
        return column
    if types.is_nested(kind):
        raise DataError(f"{where} has times in nanoseconds inside it. Leave it out with `select`.")
    coarser = pa.duration("us") if types.is_duration(kind) else pa.time64("us")
    try:
        return column.cast(pa.timestamp("us", kind.tz) if types.is_timestamp(kind) else coarser)
    except ValueError:
        raise DataError(
            f"{where} would lose nanoseconds. Store it as integers, or leave it out with `select`."
        ) from None


def _holds_number_lists(column: Any) -> bool:
    return is_list(column.type) and is_number(column.type.value_type) and not column.flatten().null_count


def python_values(column: Any) -> Any:
    """Narrow numbers and lists of numbers keep their dtype. `OwnType` does the rest."""
    if not isinstance(column, pa.Array):
        return column
    kind = column.type
    if _holds_number_lists(column):
        lengths = column.value_lengths().drop_null().to_numpy()
        cells = NumberLists(column.flatten().to_numpy(), np.r_[0, np.cumsum(lengths, dtype=np.int64)])
    elif is_list(kind) and is_number(kind.value_type):
        dtype = dtype_of(kind.value_type)
        return [cell if cell is None or None in cell else np.array(cell, dtype) for cell in column.to_pylist()]
    elif is_number(kind) or kind in _BLOBS:
        cells = column.drop_null().to_numpy(zero_copy_only=False)
        cells = cells.tolist() if cells.dtype in (np.int64, np.float64, object) else cells
    else:
        return column.to_pylist()
    if not column.null_count:
        return cells
    values = iter(cells)
    return [next(values) if there else None for there in column.is_valid().to_pylist()]


def is_gap(cell: Any) -> bool:
    """Only pandas gives NumPy's float64, and it marks a gap with NaN."""
    return cell is None or (isinstance(cell, np.float64) and cell != cell)


def is_native(column: Any) -> bool:
    """Whether its cells are its own buffers, or nearly."""
    if not isinstance(column, pa.Array):
        return isinstance(column, np.ndarray)
    return is_number(column.type) or column.type in (*_BLOBS, pa.bool_(), pa.null()) or _holds_number_lists(column)


def to_cells(column: Any) -> Cells:
    """An object in a cell stays one value."""
    if not isinstance(column, pa.Array):
        has_objects = isinstance(column, list) and dict in set(map(type, column))
        return encode([whole(cell) if type(cell) is dict else cell for cell in column] if has_objects else column)
    kind, count = column.type, len(column)
    if column.null_count == count:
        return with_gaps(Cells(NULL, 0, np.empty(0, np.uint8), (0,)), np.zeros(count, bool))
    if column.null_count:
        return with_gaps(to_cells(column.drop_null()), column.is_valid().to_numpy(zero_copy_only=False))
    if kind in _BLOBS:
        data, bounds = buffers_of(column)
        return Cells(_BLOBS[kind], count, data, np.subtract(bounds[1:], bounds[:-1], dtype=np.int64).reshape(-1, 1))
    if is_number(kind) or kind == pa.bool_():
        values = column.to_numpy(zero_copy_only=False)
        leaf = "scalar" if kind in (*PYTHONS_OWN, pa.bool_()) else "numpy"
        return Cells(number_type(leaf, values.dtype, 0), count, values, ())
    if _holds_number_lists(column):
        values, lengths = column.flatten().to_numpy(), column.value_lengths().to_numpy()
        shapes = (int(lengths[0]),) if lengths.min() == lengths.max() else lengths.astype(np.int64).reshape(-1, 1)
        return Cells(number_type("array", values.dtype, 1), count, values, shapes)
    with suppress(pa.ArrowNotImplementedError):
        if types.is_temporal(kind) or types.is_decimal(kind):  # they are stored as text, which is made once for each
            values, codes = distinct(column)
            if (found := encode(values)).type.leaf != "nested":
                cells = to_cells(pa.array(found.blobs(), pa.large_binary()).take(codes))
                return Cells(found.type, count, cells.values, cells.shapes)
    return to_cells(python_values(column))
