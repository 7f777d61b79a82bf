"""A pack's plain columns as an Arrow table."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.decode import to_rows
from h5press.format.readable import Readable, Rows
from h5press.format.schema import Column
from h5press.format.types import TEXT_LEAVES, as_numbers

_AS_STORED = {"str": pa.large_string(), "path": pa.large_string(), "bytes": pa.large_binary()}
_TIMES = {"date": pa.date32(), "time": pa.time64("us"), "datetime": pa.timestamp("us"), "timedelta": pa.duration("us")}


def is_plain(column: Column) -> bool:
    found = column.type
    if found.is_number:
        return found.ndim <= 1 and "complex" not in found.dtype and found.dtype != "float128"
    return found.leaf in TEXT_LEAVES or found.leaf in ("bytes", "null")


def _array(column: Column, cells: Cells) -> Any:
    leaf, count = column.type.leaf, cells.count
    if not column.type.is_number and leaf not in _AS_STORED:
        values = to_rows(cells)
        is_zoned = {value.tzinfo is not None for value in values if value is not None and hasattr(value, "tzinfo")}
        if is_zoned <= {False} or (leaf == "datetime" and is_zoned == {True}):
            return pa.array(values, pa.timestamp("us", "UTC") if True in is_zoned else _TIMES.get(leaf))
        leaf = "str"  # Arrow would drop their zones, or take local times for UTC
    is_missing = None if cells.present is None else ~cells.present
    if leaf in _AS_STORED:
        valid = None if cells.present is None else pa.py_buffer(np.packbits(cells.present, bitorder="little"))
        buffers = [valid, pa.py_buffer(cells.offsets()), pa.py_buffer(np.ascontiguousarray(cells.values))]
        array = pa.Array.from_buffers(_AS_STORED[leaf], count, buffers)
        array.validate(full=True)
        return array
    numbers = as_numbers(cells.values, column.type.dtype)
    if not column.type.ndim:
        return pa.array(numbers, mask=is_missing)
    if column.shape and column.shape[0]:
        return pa.FixedSizeListArray.from_arrays(pa.array(numbers), column.shape[0])
    mask = None if is_missing is None else pa.array(is_missing)
    return pa.LargeListArray.from_arrays(cells.offsets(), pa.array(numbers), mask=mask)


def to_table(table: Readable, columns: Iterable[Column], rows: Rows) -> Any:
    arrays = {}
    for column in columns:
        try:
            arrays[column.name] = _array(column, table.read([column.name], rows)[0])
        except pa.ArrowException as error:
            raise DataError(
                f"Arrow cannot hold the column {column.name!r} ({error}). Leave it out with select()."
            ) from None
    return pa.table(arrays)
