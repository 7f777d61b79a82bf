"""The order of a mix: its parts take turns by their shares, and each carries on where the last epoch left it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from h5press.datasets.loading.order import Order, Widener, sorted_by_lane
from h5press.storage.files import Array


class Walk:
    """Goes through a part again and again. `order_of` gives the order of each round."""

    def __init__(self, length: int, order_of: Callable[[int], Order]) -> None:
        self.length, self._order_of = length, order_of
        self._round, self._order = -1, Order()
        self.widen: Widener | None = None

    def _stretches(self, start: int, stop: int) -> Iterator[Array]:
        while start < stop:
            number, first = divmod(start, self.length)
            if number != self._round:
                self._round, self._order = number, self._order_of(number)
                self.widen = self._order.widener()
            count = min(stop - start, self.length - first)
            yield self._order.slice(first, first + count)
            start += count

    def slice(self, start: int, stop: int) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *self._stretches(start, stop)])


class Mixture(Order):
    """A part's k-th row is due at the time (k + 1/2) / share, and rows come as they are due.

    So no part is ever more than a few rows from its share, and any stretch can be worked out by itself.
    """

    def __init__(self, walks: Sequence[Walk], shares: Array, epoch: int, has_lanes: bool) -> None:
        self._walks, self._shares, self.has_lanes = walks, shares, has_lanes
        self._edges = np.cumsum([0, *(walk.length for walk in walks)])
        self._before = epoch * int(self._edges[-1])

    def _turns(self, start: int, stop: int) -> tuple[list[range], Array]:
        """The turns that each part takes, and how to interleave them once they lie end to end."""
        start, stop, margin = start + self._before, stop + self._before, len(self._walks)
        low, high = (np.ceil(max(0, time) * self._shares - 0.5).astype(int) for time in (start - margin, stop + margin))
        due = np.concatenate([(np.arange(a, b) + 0.5) / share for a, b, share in zip(low, high, self._shares)])
        chosen = np.argsort(due, kind="stable")[start - low.sum() : stop - low.sum()]
        is_chosen = np.zeros(len(due), bool)
        is_chosen[chosen] = True
        turns = []
        for first, own in zip(low.tolist(), np.split(is_chosen, np.cumsum(high - low)[:-1])):
            first += int(own.argmax()) if len(own) else 0
            turns.append(range(first, first + np.count_nonzero(own)))
        return turns, np.cumsum(is_chosen).take(chosen) - 1

    def slice(self, start: int, stop: int) -> Array:
        turns, interleaving = self._turns(start, stop)
        rows = [walk.slice(own.start, own.stop) + edge for walk, own, edge in zip(self._walks, turns, self._edges)]
        return np.concatenate(rows).take(interleaving)

    def by_lane(self, start: int, stop: int) -> Array:
        turns, interleaving = self._turns(start, stop)
        within = [np.arange(own.start, own.stop) % max(1, walk.length) for walk, own in zip(self._walks, turns)]
        return sorted_by_lane(np.concatenate(within).take(interleaving))

    def widener(self) -> Widener | None:
        def widen(rows: Array) -> Array:
            wider = [rows[:0]]
            for walk, low, high in zip(self._walks, self._edges, self._edges[1:]):
                if widen_part := walk.widen:
                    wider.append(widen_part(rows[(low <= rows) & (rows < high)] - low) + low)
            return np.concatenate(wider)

        return widen if self.has_lanes else None
