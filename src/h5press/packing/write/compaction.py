"""Decides which runs of a folder pack stay in their shards, and cuts the others into new ones."""

from collections.abc import Iterator

import numpy as np

from h5press.format.folder.version import Shard
from h5press.format.runs import Runs
from h5press.format.streams import cut_by_size, windows
from h5press.storage.files import Array

SMALL_SHARE = 1 / 8
"""A shard with less than this share of `shard_size` is small. Small ones are merged once there are `_MANY_SMALL`."""
_MANY_SMALL = 8
_SPARSE_SHARE, _MOST_SPARSE_AT_ONCE, _DEAD_SHARE = 0.6, 4, 0.52  # of a shard's bytes that are still in use
_STRETCH_RUNS, _SHORT_RUN_BYTES = 1024, 1024


def _row_sizes(rows: Runs) -> Iterator[tuple[range, Array]]:
    """The bytes that each row takes in all streams."""
    for window in windows(rows.length):
        constant, sizes = 0, np.zeros(len(window), np.int64)
        for name, column in rows.schema.columns.items():
            streams = column.streams.items()
            constant += sum(
                s.nbytes // column.length for role, s in streams if role != "values" or column.shape is not None
            )
            if column.shape is None:
                sizes += rows.outline(name, window).lengths(len(window)) * column.type.storage.itemsize
        yield window, sizes + constant


def _run_sizes(rows: Runs) -> Array:
    before, total = np.zeros(len(rows.edges), np.int64), 0
    for window, sizes in _row_sizes(rows):
        ends = total + np.cumsum(sizes)
        inside = slice(*np.searchsorted(rows.edges, [window.start, window.stop], "right"))
        before[inside], total = ends[rows.edges[inside] - window.start - 1], ends[-1]
    return np.diff(before)


def runs_to_copy(rows: Runs, adoptable: list[Shard | None], shard_size: int, purges: bool) -> Array:
    """`adoptable` has each part that may stay. With `purges`, no shard stays that holds a removed row."""
    owners, counts, sizes = rows.runs[:, 0], rows.runs[:, 2], _run_sizes(rows)
    stored = np.array([(shard.nbytes, shard.length) if shard else (1, 1) for shard in adoptable])
    goes = np.array([shard is None for shard in adoptable]) | ((stored[:, 0] > 2 * shard_size) & (stored[:, 1] > 1))
    copied: Array = goes[owners]
    for start in range(0, len(sizes) - _STRETCH_RUNS + 1, _STRETCH_RUNS):
        if sizes[start : start + _STRETCH_RUNS].mean() < _SHORT_RUN_BYTES:
            copied[start : start + _STRETCH_RUNS] = True
    live_bytes, live_rows = (np.bincount(owners, found * ~copied, len(goes)) for found in (sizes, counts))
    stored_bytes, stored_rows = np.maximum(stored[:, 0], 1), stored[:, 1]
    share_of_bytes, share_of_rows = live_bytes / stored_bytes, live_rows / stored_rows
    share, is_all_live = np.minimum(share_of_bytes, share_of_rows), live_rows == stored_rows
    share[is_all_live] = 1
    goes |= share < (1 if purges else _DEAD_SHARE)
    sparse = np.flatnonzero(~goes & (share < _SPARSE_SHARE))
    goes[sparse[np.argsort(share[sparse])[:_MOST_SPARSE_AT_ONCE]]] = True
    small = ~goes & (live_bytes < shard_size * SMALL_SHARE)
    copied |= (goes | small if small.sum() >= _MANY_SMALL else goes)[owners]
    return copied


def cut_into_shards(rows: Runs, shard_size: int, workers: int) -> list[range]:
    """They are smaller, but not small, where that gives more workers one."""
    nbytes = 1.02 * rows.schema.nbytes * rows.length / rows.schema.length  # with room for uneven rows
    if (count := min(workers, nbytes // (1.1 * SMALL_SHARE * shard_size))) > 1:
        shard_size = min(shard_size, int(nbytes / count))
    edges, held = [0], 0
    for window, sizes in _row_sizes(rows):
        sizes = np.r_[held, sizes]  # the rows of the unfinished shard come first, as one
        cuts = cut_by_size(sizes, shard_size)
        edges += [window.start + start - 1 for start, _ in cuts[1:] if window.start + start - 1 > edges[-1]]
        held = int(sizes[cuts[-1][0] :].sum())
    return list(map(range, edges, [*edges[1:], rows.length])) if rows.length else []
