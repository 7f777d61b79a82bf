"""Arrow columns as the cells of a table, and a text for each row that changes when its content does."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

from h5press.errors import DataError
from h5press.format.nested import PLAIN
from h5press.format.values import dumps
from h5press.sources.parquet_types import dtype_of, is_list, is_number
from h5press.storage.files import Array


class NumberLists(Sequence[Any]):
    """Lists of numbers, end to end. They pickle as two arrays, not as one for each row."""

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


def from_arrow(column: Any, where: str) -> Any:
    """Python values, except that narrow numbers and lists of numbers keep their dtype. `OwnType` does the rest."""
    kind = column.type
    if is_list(kind) and is_number(kind.value_type):
        if (flat := column.flatten()).null_count:
            dtype = dtype_of(kind.value_type)
            return [cell if cell is None or None in cell else np.array(cell, dtype) for cell in column.to_pylist()]
        lengths = column.value_lengths().drop_null().to_numpy()
        cells = NumberLists(flat.to_numpy(), np.r_[0, np.cumsum(lengths, dtype=np.int64)])
    elif is_number(kind) or types.is_string(kind) or types.is_large_string(kind):
        cells = column.drop_null().to_numpy(zero_copy_only=False)
        cells = cells.tolist() if cells.dtype in (np.int64, np.float64, object) else cells
    else:
        return _in_microseconds(column, where).to_pylist()
    if not column.null_count:
        return cells
    values = iter(cells)
    return [next(values) if there else None for there in column.is_valid().to_pylist()]


def _in_microseconds(column: Any, where: str) -> Any:
    """Python's times stop there."""
    kind = column.type
    if "[ns" not in str(kind):
        return column
    if types.is_nested(kind):
        raise DataError(f"{where} has times in nanoseconds inside it. Leave it out with `select`.")
    coarser = pyarrow.duration("us") if types.is_duration(kind) else pyarrow.time64("us")
    try:
        return column.cast(pyarrow.timestamp("us", kind.tz) if types.is_timestamp(kind) else coarser)
    except ValueError:
        raise DataError(
            f"{where} would lose nanoseconds. Store it as integers, or leave it out with `select`."
        ) from None


def row_texts(columns: list[Any]) -> list[str]:
    """Each row as a nested value. Splits and seeds depend on these texts, so they must never change."""
    return _texts_by_column(columns) or [dumps(list(row)).decode("latin-1") for row in zip(*columns)]


def _texts_by_column(columns: list[Any]) -> list[str] | None:
    """The same texts, with no Python call for each cell. None if a column is not plain values or numbers."""
    fields: list[list[str]] = []
    tails: list[list[str]] = []
    at: Any = 0
    for cells in columns:
        if isinstance(cells, list):
            if not PLAIN.issuperset(map(type, cells)):
                return None
            listed = json.dumps(cells, ensure_ascii=False, separators=("\n", ""))[1:-1]
            fields.append(listed.encode("utf-8", "surrogatepass").decode("latin-1").split("\n"))
            continue
        is_lists = isinstance(cells, NumberLists)
        values, offsets = (cells.values, cells.offsets) if is_lists else (cells, np.arange(len(cells) + 1))
        lengths, bounds = np.diff(offsets), (offsets * values.itemsize).tolist()
        head = f'{{"$":"{"array" if is_lists else "numpy"}","dtype":"{values.dtype.name}","mode":"","shape":['
        places = list(zip(lengths.tolist(), np.broadcast_to(at, len(cells)).tolist()))
        known = {(size, start): f'{head}{size if is_lists else ""}],"at":{start}}}' for size, start in set(places)}
        fields.append(list(map(known.__getitem__, places)))
        data = values.tobytes().decode("latin-1")
        tails.append([data[start:stop] for start, stop in zip(bounds, bounds[1:])])
        at = at + lengths * values.itemsize
    rows = map(",".join, zip(*fields))
    if not tails:
        return [f"[{row}]" for row in rows]
    return [f"[{row}]\0{tail}" if tail else f"[{row}]" for row, tail in zip(rows, map("".join, zip(*tails)))]
