"""Counts the rows whose content is in more than one split."""

import numpy as np

from h5press.format.readable import Readable, Rows, positions
from h5press.format.value_hashes import row_digests, value_digests
from h5press.packing.plan.exclusions import unique_column
from h5press.recipe import Recipe
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array
from h5press.storage.hashes import scrambled


def _in_several(hashes: Array, sides: Array) -> Array:
    ordered = hashes[order := np.argsort(hashes)]
    heads, sides = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]]), sides[order]
    is_shared = np.minimum.reduceat(sides, heads) != np.maximum.reduceat(sides, heads)
    return np.sort(order[np.repeat(is_shared, np.diff(heads, append=len(order)))])


def rows_in_several_splits(rows: Readable, split: str, recipe: Recipe) -> Array:
    """Content is all columns but those that only name a row. Each is read for the rows that are still in doubt."""
    columns, naming = rows.schema.columns, {split, recipe.key, "path", "key", "id", "image_id", "audio_filepath"}
    names = [name for name in columns if name not in naming and not name.endswith("_path")]
    if not names or find_column(unique_column(recipe) or "", names):
        return np.zeros(0, np.int64)
    doubtful: Rows = range(rows.length)
    sides, hashes = value_digests(rows, split, doubtful)[0], np.zeros(rows.length, np.uint64)
    costs = {name: columns[name].streams["values"].nbytes + 8 * rows.length * columns[name].type.ndim for name in names}
    for name in sorted(names, key=costs.__getitem__):
        hashes = scrambled(hashes) + row_digests(rows, [name], doubtful)
        kept = _in_several(hashes, sides)
        doubtful, hashes, sides = positions(doubtful)[kept], hashes[kept], sides[kept]
        if not len(kept):
            break
    return positions(doubtful)
