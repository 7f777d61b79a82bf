"""A hash and a range of each large cell, kept in its shard so that an update need not read the cell again."""

from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from h5press.format.block_hashes import SEGMENT_BYTES
from h5press.format.readable import Readable
from h5press.format.schema import Column
from h5press.format.statistics import has_range
from h5press.format.table import Pack
from h5press.format.types import as_numbers
from h5press.storage.files import Array

LARGE_CELL_BYTES = 1024


def has_large_cells(column: Column) -> bool:
    return not column.whole and column.streams["values"].nbytes >= LARGE_CELL_BYTES * column.length


def summary_dtype(column: Column) -> np.dtype[np.void]:
    number = "<f4" if column.type.dtype in ("float16", "bfloat16") else column.type.storage
    ranges = [("low", number), ("high", number), ("nans", "<i8")] if has_range(column) else []
    return np.dtype([("hash", "V16"), *ranges])


def _empty_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """A lowest and a highest that any value replaces."""
    if dtype.kind == "f":
        return np.nan, np.nan
    return (1, 0) if dtype.kind == "b" else (np.iinfo(dtype).max, np.iinfo(dtype).min)


class CellSummaries:
    """Takes a column's values in order, in blocks of any size. `found` is whole after the last."""

    def __init__(self, rows: Readable, column: Column) -> None:
        lengths = rows.outline(column.name, range(column.length)).lengths(column.length)
        self._edges, self._column = np.r_[0, np.cumsum(lengths)], column
        self._hasher, self._done, self._position = xxh3_128(), 0, 0
        self.found = np.zeros(column.length, summary_dtype(column))
        self.found["hash"] = np.void(self._hasher.digest())
        if has_range(column):
            self.found["low"], self.found["high"] = _empty_range(self.found["low"].dtype)

    def add(self, data: Array) -> None:
        values, first = data.view(self._column.type.storage), self._done
        self._position += len(values)
        self._done = int(np.searchsorted(self._edges, self._position, "right")) - 1
        cuts = np.clip(self._edges[first : self._done + 2] - (self._position - len(values)), 0, len(values))
        bounds = (cuts * values.itemsize).tolist()
        parts, ended = list(map(data.data.__getitem__, map(slice, bounds, bounds[1:]))), self._done - first
        digests = list(map(xxh3_128_digest, parts[1:ended]))
        if ended:  # the first may have begun in an earlier block
            self._hasher.update(parts[0])
            digests.insert(0, self._hasher.digest())
            self._hasher.reset()
        for begun in parts[ended:]:
            self._hasher.update(begun)
        self.found["hash"][first : self._done] = np.frombuffer(b"".join(digests), "V16")
        if has_range(self._column) and len(filled := np.flatnonzero(np.diff(cuts))):
            numbers = as_numbers(values, self._column.type.dtype).astype(self.found["low"].dtype, copy=False)
            cells, starts = first + filled, cuts[filled]
            for name, extreme in (("low", np.fmin), ("high", np.fmax)):
                known: Array = self.found[name]
                own: Array = extreme.reduceat(numbers, starts)
                known[cells] = extreme(known.take(cells), own)
            if numbers.dtype.kind == "f" and np.isnan(numbers.min()):
                self.found["nans"][cells] += np.add.reduceat(np.isnan(numbers), starts, dtype=np.int64)


def summaries_in(pack: Pack, name: str) -> Array:
    """A shard whose own cells are small has no record of them, and they are read."""
    column = pack.schema.columns[name]
    if record := pack.column_record("cells", name):
        return np.frombuffer(record, summary_dtype(column))
    summaries, size = CellSummaries(pack, column), column.streams["values"].nbytes
    for start in range(0, size, SEGMENT_BYTES):
        summaries.add(pack.stream_bytes(column, "values", start, min(start + SEGMENT_BYTES, size)))
    return summaries.found
