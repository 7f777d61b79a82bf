"""The order of an epoch, and which of its rows each rank takes at each step.

The order does not depend on the number of ranks or workers. Every step takes the next stretch of it, so one
position says how far an epoch has come.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from h5press.datasets.lanes import LaneOrder
from h5press.errors import DataError
from h5press.storage.files import Array

_BLOCK = 1 << 16
_ROUNDS = 6
_POOL_BATCHES, _POOL_ROWS = 100, 10_000


class Permutation:
    """A shuffle of `range(length)` in constant memory: a Feistel network, applied again to what lands outside."""

    def __init__(self, length: int, seed: Sequence[int]) -> None:
        generator = np.random.default_rng(seed)
        self._length = length
        self._table = generator.permutation(length) if length <= 16 * _BLOCK else None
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


def bucket(
    order: Array,
    lengths: Array,
    batch_size: int | None,
    max_tokens: int | None,
    generator: np.random.Generator | None,
    pool_rows: int = _POOL_ROWS,
) -> tuple[Array, Array]:
    """Sorts pools of rows by length, and cuts them into batches. Returns the new order, and where each batch ends."""
    if max_tokens and len(lengths) and lengths.max() > max_tokens:
        raise DataError(f"Row {lengths.argmax()} has {lengths.max():,} values, more than max_tokens={max_tokens:,}.")
    pool_size = pool_rows if max_tokens or not batch_size else _POOL_BATCHES * batch_size
    result, sizes = np.empty_like(order), []
    for start in range(0, len(order), pool_size):
        pool = order[start : start + pool_size]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        batches, done = [], 0
        while done < len(pool):
            size = min(
                batch_size or len(pool), max_tokens // max(1, int(lengths[pool[done]])) if max_tokens else len(pool)
            )
            batches.append(pool[done : done + size])
            done += size
        if generator:
            generator.shuffle(batches)
        result[start : start + pool_size] = np.concatenate(batches)
        sizes.append(np.array(list(map(len, batches))))
    return result, np.cumsum(np.concatenate(sizes)) if sizes else np.zeros(0, np.int64)


class TokenBudget:
    """Batches of up to `max_tokens`, of which every shuffle has as many: frameworks ask for that number only once."""

    def __init__(self, lengths: Array, batch_size: int | None, max_tokens: int) -> None:
        self._bucket = partial(bucket, lengths=lengths, batch_size=batch_size, max_tokens=max_tokens)
        typical = len(self._bucket(Permutation(len(lengths), [0]).slice(0, len(lengths)), generator=None)[1])
        pools = -(-len(lengths) // _POOL_ROWS)
        self._count = min(len(lengths), typical + math.ceil(2 * math.sqrt(max(0, pools - 1))))

    def batches(self, rows: Array, generator: np.random.Generator) -> tuple[Array, Array]:
        """Larger pools give fewer batches, and one pool the fewest. What is then lacking is made up by halving some."""
        pool_rows = _POOL_ROWS
        while len((found := self._bucket(rows, generator=generator, pool_rows=pool_rows))[1]) > self._count:
            pool_rows *= 2
        order, ends = found
        while lacking := self._count - len(ends):
            sizes = np.diff(ends, prepend=0)
            largest = np.argsort(-sizes, kind="stable")[:lacking]
            ends = np.union1d(ends, ends[largest] - sizes[largest] // 2)
        return order, ends


class Steps:
    """Deals an epoch's batches to the ranks, from position `start` on.

    `ends` is a batch size, or where each batch ends. With `even`, the last batches are halved until every rank has
    as many; only where there are too few rows for that are some repeated.
    """

    def __init__(self, start: int, length: int, ends: int | Array, ranks: int, even: bool, drop_last: bool) -> None:
        edges: Any = range(start, length, ends) if isinstance(ends, int) else np.r_[start, ends[ends > start]][:-1]
        count = len(edges)
        if drop_last:
            count = ((length - start) // ends if isinstance(ends, int) else count) // ranks * ranks
            length = length if count == len(edges) else int(edges[count])
        self._head = edges[: max(0, count // ranks - 1) * ranks]
        self._tail = [*map(int, edges[len(self._head) : count]), length if count else start]
        while even and (len(self._tail) - 1) % ranks and (sizes := np.diff(self._tail)).max() > 1:
            widest = int(sizes.argmax())
            self._tail.insert(widest + 1, self._tail[widest] + int(sizes[widest] + 1) // 2)
        self._count, self._ranks, self._even = len(self._head) + len(self._tail) - 1, ranks, even

    def _edge(self, batch: int) -> int:
        return int(self._head[batch]) if batch < len(self._head) else self._tail[batch - len(self._head)]

    def count(self, rank: int) -> int:
        return len(range(0 if self._even else rank, self._count, self._ranks))

    def position_after(self, steps: int) -> int:
        return self._edge(min(steps * self._ranks, self._count))

    def _shares(self, rank: int) -> Iterator[tuple[int, int, int, int]]:
        for step in range(self.count(rank)):
            batch = (step * self._ranks + rank) % self._count
            first = batch - batch % self._ranks
            yield (
                self._edge(first),
                self._edge(min(first + self._ranks, self._count)),
                self._edge(batch),
                self._edge(batch + 1),
            )

    def batches(self, rank: int, order: Permutation | LaneOrder | Array | None) -> Iterator[Array]:
        if isinstance(order, LaneOrder) and self._ranks > 1:
            yield from order.deal(self._shares(rank))
            return
        block, first, length = np.zeros(0, np.int64), 0, self._tail[-1]
        for step in range(self.count(rank)):
            batch = (step * self._ranks + rank) % self._count
            start, stop = self._edge(batch), self._edge(batch + 1)
            if not isinstance(order, Permutation | LaneOrder):
                yield np.arange(start, stop) if order is None else order[start:stop]
                continue
            if start < first or stop > first + len(block):
                block, first = order.slice(start, max(stop, min(start + _BLOCK, length))), start
            yield block[start - first : stop - first]
