"""A shuffle of blocks and then of rows, for data that is fetched a block at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from h5press.storage.files import Array
from h5press.storage.hashes import expand

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 700_000, 1 << 16
_MOST_LANES = 512
_ROWS_AT_ONCE = 1 << 14


class Lanes(NamedTuple):
    """How many blocks are in play at once, and the rows of a block. Both come from the content alone."""

    number: int
    block_rows: int

    @staticmethod
    def of(rows: int, row_bytes: float) -> Lanes:
        """A lane has half a block or more, since the edges of a block may be fetched twice."""
        block_rows = max(1, min(_MOST_BLOCK_ROWS, int(_BLOCK_BYTES / max(1, row_bytes))))
        most = min(_MOST_LANES, rows, 2 * rows // block_rows)
        return Lanes(1 << max(0, most.bit_length() - 1), block_rows)


@cache
def _primes() -> Array:
    """Each is larger than any block, so a step of its size visits every row of a block once."""
    candidates = np.arange(2 * _MOST_BLOCK_ROWS + 1, 2 * _MOST_BLOCK_ROWS + 8192, 2)
    found: Array = candidates[(candidates[:, None] % np.arange(3, math.isqrt(candidates[-1]) + 1, 2)).all(axis=1)]
    return found


@lru_cache(1024)
def _by_lane(lanes: int, phase: int, count: int) -> Array:
    """Sorts a step's positions by their lanes' numbers read backwards, so that any step gives each rank, of any number
    of them, nearly the same lanes."""
    lane, bits = (phase + np.arange(count)) % lanes, lanes.bit_length() - 1
    backwards = sum((((lane >> bit) & 1) << (bits - 1 - bit) for bit in range(bits)), np.zeros_like(lane))
    return np.argsort(backwards, kind="stable").astype(np.int32)


class LaneOrder:
    """The order takes one row from each lane in turn. A lane goes through its own blocks, one after the other, and
    through each block in steps of a random size.

    The lanes' first blocks are cut short at random, so that they do not all need a new one at the same time. All
    blocks are then laid over the rows in a shuffled order.
    """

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
        self._ends = np.cumsum(self._sizes[self._laid])
        self._starts = np.empty_like(self._ends)
        self._starts[self._laid] = self._ends - self._sizes[self._laid]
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

    def deal(self, shares: Iterable[tuple[int, int, int, int]]) -> Iterator[Array]:
        """The rows of a rank's batches. Each is given by where its step starts and stops, and where it does."""
        waiting, count = list[Array](), 0
        for first, last, start, stop in shares:
            waiting.append(
                _by_lane(self._count, first % self._count, last - first)[start - first : stop - first] + np.int64(first)
            )
            if (count := count + stop - start) >= _ROWS_AT_ONCE:
                yield from self._rows_of(waiting)
                waiting, count = [], 0
        yield from self._rows_of(waiting) if waiting else ()

    def _rows_of(self, batches: list[Array]) -> Iterator[Array]:
        rows, done = self.at(np.concatenate(batches)), 0
        for batch in batches:
            yield rows[done : (done := done + len(batch))]

    def widener(self) -> Callable[[Array], Array]:
        """From rows to all those of their blocks, which it gives once each."""
        is_seen = np.zeros(len(self._sizes), bool)

        def widen(rows: Array) -> Array:
            places = self._ends.searchsorted(np.sort(rows), "right")
            places = np.unique(places[~is_seen.take(places)])
            is_seen[places] = True
            return expand(self._starts[blocks := self._laid[places]], self._sizes[blocks])

        return widen
