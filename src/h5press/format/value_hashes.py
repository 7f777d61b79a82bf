"""Hashes that tell whether two cells hold the same value, wherever each is stored.

Packs record them, so they must not change. A folder pack's large cells are not read, since their shards have them.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from xxhash import xxh3_128_digest

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.encode import convert
from h5press.format.folder.large_cells import has_large_cells, summary_dtype
from h5press.format.readable import Readable, Rows, positions
from h5press.format.runs import Runs
from h5press.format.streams import windows
from h5press.format.table import Pack
from h5press.format.types import ValueType, as_numbers
from h5press.storage.files import Array
from h5press.storage.hashes import scrambled

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 16 << 20, 1 << 18


def _with_shapes(digests: Array, shapes: tuple[int, ...] | Array, present: Array | None) -> Array:
    for sizes in np.broadcast_to(shapes, (len(digests), np.shape(shapes)[-1])).T[1:]:
        digests[:, 0] = scrambled(digests[:, 0] + sizes.astype(np.uint64))
    if present is not None:
        digests[~present] = 0
    return digests


def digests_of(cells: Cells) -> Array:
    """Two numbers for each cell, which are zeros for None. A single number counts by its value, whatever its dtype."""
    if cells.type.ndim or cells.values.dtype.kind not in "biuf" or cells.values.itemsize > 8:
        data, bounds = cells.values.tobytes(), (cells.offsets() * cells.values.itemsize).tolist()
        joined = bytearray().join([xxh3_128_digest(data[start:stop]) for start, stop in zip(bounds, bounds[1:])])
        return _with_shapes(np.frombuffer(joined, "<u8").reshape(-1, 2), cells.shapes, cells.present)
    numbers, digests = as_numbers(cells.values, cells.type.dtype), np.ones((cells.count, 2), np.uint64)
    with np.errstate(invalid="ignore"):
        digests[:, 0] = whole = numbers.astype(np.int64)
    if numbers.dtype.kind == "f" and (is_fraction := whole != numbers).any():
        digests[is_fraction, 0], digests[is_fraction, 1] = numbers[is_fraction].astype(np.float64).view(np.uint64), 2
    digests[:, 0] = scrambled(digests[:, 0])
    return _with_shapes(digests, (), cells.present)


def _of_part(part: Readable, name: str, wanted: ValueType, rows: Array) -> Array:
    column = part.schema.columns[name]
    is_large = column.type == wanted and has_large_cells(column)
    if is_large and isinstance(part, Pack) and (record := part.column_record("cells", name)):
        stored = np.frombuffer(record, summary_dtype(column))["hash"][rows]
        return _with_shapes(stored.view("<u8").reshape(-1, 2), *part.outline(name, rows))
    found, nbytes = [], column.size * column.type.storage.itemsize
    step = max(1, min(_MOST_BLOCK_ROWS, _BLOCK_BYTES * column.length // max(1, nbytes)))
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        (cells,) = part.read([name], range(block[0], block[-1] + 1) if (np.diff(block) == 1).all() else block)
        with suppress(DataError):  # which is reported with its row once the rows are copied
            cells = convert(cells, wanted)
        found.append(digests_of(cells))
    return np.concatenate(found)


def value_digests(table: Readable, name: str, rows: Rows, out: Array | None = None) -> Array:
    """As `digests_of`, with the first numbers of all rows before the second."""
    found, wanted = np.empty((2, len(rows)), np.uint64) if out is None else out, table.schema.columns[name].type
    for window in windows(len(rows)):
        own, target = rows[window.start : window.stop], found[:, window.start : window.stop]
        parts = table.by_part(own) if isinstance(table, Runs) else [(table, slice(None), positions(own))]
        for part, place, local in parts:
            target[:, place] = _of_part(part, name, wanted, local).T
    return found


def row_digests(table: Readable, names: Sequence[str], rows: Rows) -> Array:
    """One number for the cells of each row."""
    hashes = np.zeros(len(rows), np.uint64)
    for name in sorted(names):
        first, second = value_digests(table, name, rows)
        hashes = scrambled(scrambled(hashes + first) + second)
    return hashes
