"""Cuts an order into batches by the lengths of its rows: rows of like length, or as many as fill a batch."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from h5press.errors import DataError
from h5press.storage.files import Array

_POOL_BATCHES, _POOL_ROWS = 100, 10_000
_WAITING_ROWS, _WAITING_BATCHES, _MOST_PACKING_EFFORT = 64, 3, 64


class Grouping(NamedTuple):
    lengths: Array
    max_tokens: int | None
    is_packed: bool
    keeps_shares: bool = False

    def check(self) -> None:
        if self.max_tokens and len(self.lengths) and (longest := self.lengths.max()) > self.max_tokens:
            raise DataError(
                f"Row {self.lengths.argmax()} has {longest:,} values, more than max_tokens={self.max_tokens:,}. "
                "Raise that, leave such rows out with select(), or cut them with crop=."
            )

    def cut(
        self, rows: Array, batch_size: int | None, generator: np.random.Generator | None, count: int | None = None
    ) -> tuple[Array, Array]:
        """The rows in their new order, and where each batch ends. It aims for `count` batches: more effort gives fewer,
        and what is then lacking is made up by halving some."""
        effort = 1
        while True:
            if self.is_packed:
                batches = _WAITING_BATCHES * effort if self.keeps_shares else math.inf
                order, ends = _packed(rows, self.lengths, self.max_tokens or 0, _WAITING_ROWS * effort, batches)
            else:
                order, ends = _bucketed(rows, self.lengths, batch_size, self.max_tokens, generator, _POOL_ROWS * effort)
            can_do_better = effort < _MOST_PACKING_EFFORT if self.is_packed else _POOL_ROWS * effort < len(rows)
            if not (count and len(ends) > count and can_do_better):
                break
            effort *= 2
        while (lacking := min(count or 0, len(order)) - len(ends)) > 0:
            sizes = np.diff(ends, prepend=0)
            largest = np.argsort(-sizes, kind="stable")[:lacking]
            ends = np.union1d(ends, ends[largest] - sizes[largest] // 2)
        return order, ends

    def enough_batches(self, rows: Array, batch_size: int | None, is_sample: bool) -> int:
        """For any shuffle of these rows, or if they are a sample, for any other like it."""
        order, ends = self.cut(rows, batch_size, None)
        if not len(ends):
            return 0
        sizes = self.lengths[order]
        if self.is_packed:
            fills = np.diff(np.cumsum(sizes)[ends - 1], prepend=0) / (self.max_tokens or 1)
            needed = len(ends) - 1 + fills[-1] + (4 * fills[:-1].std() * math.sqrt(len(ends)) if ends[1:].size else 0)
        else:
            needed = len(ends) + 2 * math.sqrt((len(rows) - 1) // _POOL_ROWS)
        if is_sample and sizes.any():
            deviation = max(sizes.std(), self.lengths.std())  # a sample may lack the rare long rows
            needed *= 1 + 5 * deviation * math.sqrt(len(sizes)) / sizes.sum()
        return math.ceil(float(needed))


def _bucketed(
    order: Array,
    lengths: Array,
    batch_size: int | None,
    max_tokens: int | None,
    generator: np.random.Generator | None,
    pool_rows: int,
) -> tuple[Array, Array]:
    """Sorts pools of rows by length, and cuts them into batches."""
    pool_size = pool_rows if max_tokens or not batch_size else _POOL_BATCHES * batch_size
    result, sizes = np.empty_like(order), []
    for start in range(0, len(order), pool_size):
        pool = order[start : start + pool_size]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        batches, done = [], 0
        while done < len(pool):
            fitting = max_tokens // max(1, lengths.item(pool.item(done))) if max_tokens else len(pool)
            size = min(fitting, batch_size or len(pool))
            batches.append(pool[done : done + size])
            done += size
        if generator:
            generator.shuffle(batches)
        result[start : start + pool_size] = np.concatenate(batches)
        sizes.append(np.array(list(map(len, batches))))
    return result, np.cumsum(np.concatenate(sizes)) if sizes else np.zeros(0, np.int64)


def _packed(
    order: Array, lengths: Array, max_tokens: int, waiting_rows: int, waiting_batches: float
) -> tuple[Array, Array]:
    """A few rows wait aside. A batch takes the one that has waited longest, then rows as they come, and last the
    waiting ones that best fill what is left. So rows stay near their places, and a mix keeps its shares."""
    order = order[lengths[order] > 0]
    if not (count := len(order)):
        return order, order
    totals, batch_of = np.r_[0, np.cumsum(lengths[order], dtype=np.int64)].data, np.full(count, -1)
    kept_free = int(np.quantile(lengths[order], 0.1))  # or the gap would often be too small for any row
    by_length, by_age = list[int](), OrderedDict[int, None]()  # a row is its length * count + its position
    at, waiting, stops, placed = 0, 0, list[int](), batch_of.data
    while at < count or by_age:
        while at < count and len(by_age) < waiting_rows and waiting < waiting_batches * max_tokens:
            insort(by_length, row := (totals[at + 1] - totals[at]) * count + at)
            by_age[row], at, waiting = None, at + 1, waiting + row // count
        length, position = divmod(by_length.pop(bisect_left(by_length, by_age.popitem(last=False)[0])), count)
        placed[position], full = len(stops), totals[at] + max_tokens - length
        at = max(at, bisect_right(totals, full - kept_free, at, min(count, at + max_tokens) + 1) - 1)
        free = full - totals[at]
        while fitting := bisect_left(by_length, (free + 1) * count):
            del by_age[row := by_length.pop(fitting - 1)]
            placed[row % count], free = len(stops), free - row // count
        stops.append(at)
        waiting -= length + full - totals[at] - free
    batch_of = np.where(batch_of < 0, np.repeat(np.arange(len(stops)), np.diff(stops, prepend=0)), batch_of)
    return order[np.argsort(batch_of, kind="stable")], np.cumsum(np.bincount(batch_of))
