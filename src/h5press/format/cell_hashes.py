"""A hash of each cell, to match the rows of two packs."""

from contextlib import suppress

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import DataError
from h5press.format.encode import convert
from h5press.format.padded import row_blocks
from h5press.format.readable import Readable
from h5press.format.types import ValueType, unify
from h5press.storage.files import Array

MIX = np.uint64(0x9E3779B97F4A7C15)


def common_types(before: Readable, after: Readable) -> dict[str, ValueType | None]:
    """A column that was merely widened has not changed in every row."""
    types: dict[str, ValueType | None] = {}
    for name in before.schema.columns.keys() & after.schema.columns.keys():
        try:
            types[name] = unify({table.schema.columns[name].type for table in (before, after)})
        except DataError:
            types[name] = None
    return dict(sorted(types.items()))


def cell_hashes(table: Readable, name: str, common: ValueType | None) -> Array:
    hashes = np.empty(table.schema.length, np.uint64)
    for rows in row_blocks(table.schema.columns[name]):
        cells = table.read([name], rows)[0]
        with suppress(DataError):  # it then differs, which is true
            cells = convert(cells, common or cells.type)
        data, bounds = cells.values.view(np.uint8).data, (cells.offsets() * cells.values.itemsize).tolist()
        mixed = np.array([xxh3_64_intdigest(data[a:b]) for a, b in zip(bounds, bounds[1:])], np.uint64)
        for sizes in (*cells.shape_table().T, cells.mask()):
            mixed = mixed * MIX + sizes.astype(np.uint64)
        hashes[rows.start : rows.stop] = mixed
    return hashes
