"""Which rows each rank takes at each step. Every step takes the next stretch of the order, so one position says how
far an epoch has come."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from h5press.datasets.loading.order import Order
from h5press.format.readable import Rows
from h5press.storage.files import Array

_ROWS_AT_ONCE, _DEALT_AT_ONCE = 1 << 16, 1 << 14

type Step = tuple[Rows, Array]
"""A batch's positions in the order, and its rows."""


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

    def _numbers(self, rank: int) -> Iterator[int]:
        return ((step * self._ranks + rank) % self._count for step in range(self.count(rank)))

    def batches(self, rank: int, order: Order) -> Iterator[Step]:
        if order.has_lanes and self._ranks > 1:
            yield from self._by_lane(rank, order)
            return
        block, first, length = np.zeros(0, np.int64), 0, self._tail[-1]
        for batch in self._numbers(rank):
            start, stop = self._edge(batch), self._edge(batch + 1)
            if start < first or stop > first + len(block):
                block, first = order.slice(start, max(stop, min(start + _ROWS_AT_ONCE, length))), start
            yield range(start, stop), block[start - first : stop - first]

    def _by_lane(self, rank: int, order: Order) -> Iterator[Step]:
        waiting, count = list[Array](), 0
        for step, batch in enumerate(self._numbers(rank), 1):
            lead = batch - batch % self._ranks
            first, last = self._edge(lead), self._edge(min(lead + self._ranks, self._count))
            own = order.by_lane(first, last)[self._edge(batch) - first : self._edge(batch + 1) - first]
            waiting.append(own + np.int64(first))
            count += len(own)
            if count >= _DEALT_AT_ONCE or step == self.count(rank):
                rows, done = order.at(np.concatenate(waiting)), 0
                for positions in waiting:
                    yield positions, rows[done : done + len(positions)]
                    done += len(positions)
                waiting, count = [], 0
