"""Which row is at each position of an epoch. No order depends on the number of ranks or workers."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from h5press.storage.files import Array

MOST_LANES = 512
_MOST_LISTED_ROWS, _ROUNDS = 1 << 20, 6
_BACKWARDS = np.array([int(f"{lane:09b}"[::-1], 2) for lane in range(MOST_LANES)], np.int16)

type Widener = Callable[[Array], Array]


def sorted_by_lane(turns: Array) -> Array:
    """By the lanes' numbers read backwards, so that any step gives each rank, of any number of them, nearly the same
    lanes."""
    return np.argsort(_BACKWARDS.take(turns % MOST_LANES), kind="stable").astype(np.int32)


@lru_cache(1024)
def _sorted_stretch(phase: int, count: int) -> Array:
    return sorted_by_lane(phase + np.arange(count))


class Order:
    """The rows as they are stored. Subclasses give another `slice`."""

    has_lanes = False
    """Whether it goes through blocks of a bucket, each of which one rank should fetch."""

    def slice(self, start: int, stop: int) -> Array:
        return np.arange(start, stop)

    def at(self, positions: Array) -> Array:
        first = int(positions.min())
        rows: Array = self.slice(first, int(positions.max()) + 1).take(positions - first)
        return rows

    def by_lane(self, start: int, stop: int) -> Array:
        """Sorts a step's positions, counted from `start`, for dealing them to the ranks."""
        return _sorted_stretch(start % MOST_LANES, stop - start)

    def widener(self) -> Widener | None:
        """From rows to all those of their blocks, which it gives once each."""
        return None


class Listed(Order):
    def __init__(self, rows: Array) -> None:
        self._rows = rows

    def slice(self, start: int, stop: int) -> Array:
        return self._rows[start:stop]


class Permutation(Order):
    """A shuffle of `range(length)` in constant memory: a Feistel network, applied again to what lands outside."""

    def __init__(self, length: int, seed: Sequence[int]) -> None:
        generator = np.random.default_rng(seed)
        self._length = length
        self._table = generator.permutation(length) if length <= _MOST_LISTED_ROWS else None
        self._keys = generator.integers(2**32, size=_ROUNDS, dtype=np.uint32)
        bits = (length - 1).bit_length()
        self._low_bits, self._high_bits = bits // 2, bits - bits // 2

    def slice(self, start: int, stop: int) -> Array:
        if self._table is not None:
            return self._table[start:stop]
        rows = self._scramble(np.arange(start, stop))
        outside = np.flatnonzero(rows >= self._length)
        while len(outside):
            rows[outside] = again = self._scramble(rows[outside])
            outside = outside[again >= self._length]
        return rows

    def _scramble(self, values: Array) -> Array:
        halves = [(values >> self._low_bits).astype(np.uint32), (values & (1 << self._low_bits) - 1).astype(np.uint32)]
        for key, side in zip(self._keys, itertools.cycle((0, 1))):
            mixed = (halves[1 - side] ^ key) * np.uint32(0x9E3779B1)
            mixed ^= mixed >> 15
            mixed *= np.uint32(0x85EBCA6B)
            halves[side] ^= mixed >> 32 - (self._low_bits if side else self._high_bits)
        return halves[0].astype(np.int64) << self._low_bits | halves[1]


class Weights:
    """Draws as many rows as there are. Their weights are laid end to end and cut into that many equal stretches, and
    one point is drawn in each. So a row comes about as often as it is due, which separate draws would not ensure."""

    def __init__(self, weights: Array) -> None:
        ends = np.cumsum(weights / weights.max())
        ends = ends / ends[-1] * len(ends)
        self._whole = ends.astype(np.int64)
        self._rest = (ends - self._whole).astype(np.float32)

    def draw(self, seed: Sequence[int]) -> Order:
        generator, count = np.random.default_rng(seed), len(self._whole)
        points_before = self._whole + (generator.random(count + 1, np.float32).take(self._whole) < self._rest)
        rows = np.cumsum(np.bincount(points_before, minlength=count + 1)[:count])
        generator.shuffle(rows)
        return Listed(rows)
