"""Writes torchwrench's layout: one dataset a column, padded to the largest row, beside a dataset of shapes."""

import json
import math
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.foreign import padded_name
from h5press.format.readable import Readable
from h5press.format.schema import RESERVED, Column, Schema
from h5press.format.types import BYTES, TEXT_LEAVES
from h5press.storage.files import Array

_BLOCK_BYTES = 16 << 20


def pad(cells: Cells, shape: tuple[int, ...], fill: Any = 0) -> Array:
    """The rows as one block, each in the first corner of `shape`."""
    if cells.common_shape() == shape:
        return cells.values.reshape(cells.count, *shape)
    block = filled((cells.count, *shape), cells.values.dtype, fill)
    for target, row in zip(block, cells.arrays()):
        target[tuple(map(slice, row.shape))] = row
    return block


def filled(shape: tuple[int, ...], dtype: np.dtype[Any], fill: Any) -> Array:
    return np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)


def row_blocks(column: Column) -> Iterator[range]:
    step = max(1, _BLOCK_BYTES // max(64, math.prod(column.max_shape) * column.type.storage.itemsize))
    return (range(start, min(start + step, column.length)) for start in range(0, column.length, step))


def check_paddable(schema: Schema, shape_suffix: str) -> None:
    for name, column in schema.columns.items():
        storable = column.type.is_number or column.type.leaf in TEXT_LEAVES or column.type == BYTES
        if column.missing or column.whole or not storable:
            held = "None" if column.missing else "a whole volume" if column.whole else f"{column.type} values"
            raise DataError(f"Column {name!r} holds {held}, which the padded layout cannot. Drop layout='padded'.")
        if name + shape_suffix in schema.columns or name + "_shape" in schema.columns:
            raise DataError(
                f"A column is named like the shapes of column {name!r}. Rename it, or drop layout='padded'."
            )


def write_padded(
    table: Readable, file: h5py.File, options: dict[str, dict[str, Any]], suffix: str, encoding: str, vlen: bool
) -> None:
    schema = table.schema
    added, source_dtypes = [RESERVED], {}
    for name, column in schema.columns.items():
        key, is_text = padded_name(column), column.type.leaf in TEXT_LEAVES
        if column.type.is_number:
            source_dtypes[key] = str(column.type.storage)
            dataset = file.create_dataset(key, (schema.length, *column.max_shape), source_dtypes[key], **options[name])
            for rows in row_blocks(column):
                dataset[rows.start : rows.stop] = pad(table.read([name], rows)[0], column.max_shape)
            if column.shape is None:
                added.append(key + suffix)
                file.create_dataset(key + suffix, data=table.shapes(name).astype(np.int32))
            continue
        blocks = row_blocks(column)
        width = max(len(text) for rows in blocks for text in _strings(table, column, rows, encoding, vlen)) or 1
        source_dtypes[key] = f"<U{width}" if is_text else f"|S{width}"
        dtype = h5py.string_dtype() if vlen and is_text else np.dtype(f"S{width}")
        dataset = file.create_dataset(key, (schema.length,), dtype, **options[name])
        for rows in row_blocks(column):
            dataset[rows.start : rows.stop] = np.array(_strings(table, column, rows, encoding, vlen), dtype)
    file.create_dataset(RESERVED, (schema.length, 0), np.uint8)
    file.attrs.update(
        added_columns=added,
        encoding=encoding,
        item_type="tuple" if "tuple" in schema.structure.kind else "dict",
        shape_suffix=suffix,
        src_np_dtypes=json.dumps(source_dtypes),
        store_str_as_vlen=vlen,
    )


def _strings(table: Readable, column: Column, rows: range, encoding: str, vlen: bool) -> list[bytes]:
    strings = table.read([column.name], rows)[0].blobs()
    for row, data in zip(rows, list(strings)):
        try:
            if column.type != BYTES:
                data = strings[row - rows.start] = data.decode().encode(encoding)
            if data.endswith(b"\0") or (vlen and column.type != BYTES and b"\0" in data):
                raise ValueError("HDF5 strings lose NUL characters")
        except ValueError as error:
            raise DataError(f"Row {row}, column {column.name!r}: {error}. Drop layout='padded'.") from None
    return strings
