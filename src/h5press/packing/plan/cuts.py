"""Which inputs `batch_transform` gets together. A model's output for a row can depend on the rest of its batch, so an
update must cut where a clean pack would."""

from typing import NamedTuple

import numpy as np

from h5press.storage.files import Array
from h5press.storage.hashes import expand, scrambled


def _window_minima(values: Array, width: int) -> Array:
    """Of each stretch of that width."""
    covered = 1
    while covered < width:
        step = min(covered, width - covered)
        values, covered = np.minimum(values[:-step], values[step:]), covered + step
    return values


class Cuts(NamedTuple):
    """`edges` are where the batches start, and where the last stops. Without them, a batch starts every `size`."""

    size: int
    edges: Array | None = None

    @staticmethod
    def by_key(keys: Array, size: int) -> Cuts:
        """A batch starts at each key whose hash is the lowest within `size` inputs on both sides, and every `size`
        after it. So an inserted row moves only the cuts up to the next such key. Batches are about four fifths full."""
        inner = keys[size:-size]
        anchors = np.flatnonzero(inner == _window_minima(keys, 2 * size + 1)) + size if len(inner) else np.zeros(0, int)
        starts = np.r_[0, anchors]
        counts = -(-np.diff(starts, append=len(keys)) // size)
        return Cuts(size, np.r_[np.repeat(starts, counts) + size * expand(0 * counts, counts), len(keys)])

    def around(self, index: int) -> range:
        """The batch of that input. Without `edges`, the last may be shorter."""
        if self.edges is None:
            return range(start := index - index % self.size, start + self.size)
        after = min(int(self.edges.searchsorted(index, "right")), len(self.edges) - 1)
        return range(self.edges[after - 1], self.edges[after])

    def starts(self, count: int) -> Array:
        return np.arange(0, count, self.size) if self.edges is None else self.edges[:-1]

    def of_each(self, count: int) -> Array:
        """The number of each input's batch."""
        return np.repeat(np.arange(len(starts := self.starts(count))), np.diff(starts, append=count))

    def company(self, keys: Array) -> Array:
        """For each input, a hash of the keys of its batch."""
        found: Array = scrambled(np.add.reduceat(scrambled(keys), self.starts(len(keys))))[self.of_each(len(keys))]
        return found
