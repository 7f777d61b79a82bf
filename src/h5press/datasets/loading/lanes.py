"""A shuffle of blocks and then of rows, for data that is fetched a block at a time."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from h5press.datasets.loading.order import MOST_LANES, Order, Widener
from h5press.storage.files import Array
from h5press.storage.hashes import expand

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 700_000, 1 << 16


class Lanes(NamedTuple):
    """How many blocks are in play at once, and the rows of a block. Both come from the content alone."""

    number: int
    block_rows: int

    @staticmethod
    def of(rows: int, row_bytes: float) -> Lanes:
        """A lane has half a block or more, since the edges of a block may be fetched twice."""
        block_rows = max(1, min(_MOST_BLOCK_ROWS, int(_BLOCK_BYTES / max(1, row_bytes))))
        most = min(MOST_LANES, rows, 2 * rows // block_rows)
        return Lanes(1 << max(0, most.bit_length() - 1), block_rows)


@cache
def _primes() -> Array:
    """Each is larger than any block, so a step of its size visits every row of a block once."""
    candidates = np.arange(2 * _MOST_BLOCK_ROWS + 1, 2 * _MOST_BLOCK_ROWS + 8192, 2)
    found: Array = candidates[(candidates[:, None] % np.arange(3, math.isqrt(candidates[-1]) + 1, 2)).all(axis=1)]
    return found


class LaneOrder(Order):
    """The order takes one row from each lane in turn. A lane goes through its own blocks, one after the other, and
    through each block in steps of a random size.

    The lanes' first blocks are cut short at random, so that they do not all need a new one at the same time. All
    blocks are then laid over the rows in a shuffled order.
    """

    has_lanes = True

    def __init__(self, length: int, lanes: Lanes, seed: Sequence[int]) -> None:
        generator, (count, self._size) = np.random.default_rng(seed), lanes
        lengths = (length + count - 1 - np.arange(count)) // count
        if 2 * lengths[0] <= 3 * self._size:
            self._size, self._skipped = max(1, int(lengths[0])), np.zeros(count, np.int64)
        else:
            self._skipped = generator.integers(self._size, size=count)
        self._count, self._turns = count, int(lengths[0] + self._size - 1) // self._size + 1
        edges = np.arange(self._turns + 1) * self._size - self._skipped[:, None]
        self._sizes = np.diff(edges.clip(0, lengths[:, None])).reshape(-1)
        self._laid = generator.permutation(len(self._sizes))
        laid_sizes: Array = self._sizes[self._laid]
        self._ends: Array = np.cumsum(laid_sizes)
        self._starts, laid_starts = np.empty_like(self._ends), self._ends - laid_sizes
        self._starts[self._laid] = laid_starts
        self._steps = generator.choice(_primes(), len(self._sizes)).astype(np.int32)
        self._shifts = generator.integers(_MOST_BLOCK_ROWS, size=len(self._sizes), dtype=np.int32)

    def at(self, positions: Array) -> Array:
        lanes = positions & self._count - 1
        along = (positions >> self._count.bit_length() - 1) + self._skipped.take(lanes)
        blocks = lanes * self._turns + along // self._size
        inside = (along + self._shifts.take(blocks)) * self._steps.take(blocks) % self._sizes.take(blocks)
        rows: Array = self._starts.take(blocks) + inside
        return rows

    def slice(self, start: int, stop: int) -> Array:
        return self.at(np.arange(start, stop))

    def widener(self) -> Widener:
        is_seen = np.zeros(len(self._sizes), bool)

        def widen(rows: Array) -> Array:
            places = self._ends.searchsorted(np.sort(rows), "right")
            places = np.unique(places[~is_seen.take(places)])
            is_seen[places] = True
            blocks = self._laid[places]
            return expand(self._starts[blocks], self._sizes[blocks])

        return widen
