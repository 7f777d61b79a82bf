"""The values of many datasets, or of a column's rows, as if they lay end to end."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from h5press.format.damage import check_unless_hashed
from h5press.format.runs import flatten, grouped, whole_runs
from h5press.format.table import Pack, Table
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array
from h5press.storage.hashes import expand
from h5press.storage.joined_arrays import JoinedArrays
from h5press.storage.remote.pages import Arrival
from h5press.storage.threads import overlap


class Stretches(NamedTuple):
    """`spans` has, in order, the number of an array and where its wanted values start and stop."""

    arrays: Sequence[StoredArray]
    spans: Array

    @staticmethod
    def of_arrays(arrays: Sequence[StoredArray]) -> Stretches:
        spans = [(number, 0, array.size) for number, array in enumerate(arrays)]
        return Stretches(arrays, np.array(spans, np.int64).reshape(-1, 3))

    @staticmethod
    def of_column(table: Table, name: str, rows: Array | None = None) -> Stretches:
        """Of a pack, in a file or a folder."""
        check_unless_hashed(table)
        wanted = whole_runs([table]) if rows is None else np.c_[np.zeros_like(rows), rows, np.ones_like(rows)]
        parts, runs = flatten([table], wanted)
        spans = np.c_[runs[:, :2], runs[:, 1] + runs[:, 2]]

        def locate(visit: tuple[Pack, Array]) -> StoredArray:
            pack, own = visit
            array = pack.array(pack.schema.columns[name], "values")
            spans[own, 1:] = pack.offsets_at(name, spans[own, 1:].reshape(-1)).reshape(-1, 2)
            return array

        visits = list(zip(cast(list[Pack], parts), grouped(runs[:, 0])))
        return Stretches(overlap(locate, visits, table.file.is_remote), spans)


class Tape:
    def __init__(self, found: Sequence[Stretches]) -> None:
        arrays = [array for own in found for array in own.arrays]
        firsts = np.cumsum([0, *(len(own.arrays) for own in found)])
        spans = np.concatenate([own.spans + np.array([first, 0, 0]) for first, own in zip(firsts, found)])
        # Each stretch has its array, where it starts there, and where it starts on the tape.
        owners, self._starts, stops = spans[spans[:, 1] < spans[:, 2]].T.copy()
        used, self._owners = np.unique(owners, return_inverse=True)
        self.arrays = [arrays[number] for number in used]
        self._joined, self._edges = JoinedArrays(self.arrays), np.r_[0, np.cumsum(stops - self._starts)]
        self.size = int(self._edges[-1])

    @property
    def stretches(self) -> Stretches:
        return Stretches(self.arrays, np.c_[self._owners, self._starts, self._starts + np.diff(self._edges)])

    def windows(self, positions: Array, size: int) -> Array:
        if len(self._starts) == 1:
            return self._joined.windows(self._owners, positions + self._starts[0], size)
        stretches = self._edges.searchsorted(positions, "right") - 1
        owners, starts = self._owners[stretches], positions - self._edges[stretches] + self._starts[stretches]
        inside = positions + size <= self._edges[stretches + 1]
        if inside.all():
            return self._joined.windows(owners, starts, size)
        values = np.empty((len(positions), size), self._joined.dtype)
        if inside.any():
            values[inside] = self._joined.windows(owners[inside], starts[inside], size)
        pieces = map(self._joined.flat, *(found.tolist() for found in self._pieces(positions[~inside], size)))
        values[~inside] = np.concatenate(list(pieces)).reshape(-1, size)
        return values

    def _pieces(self, positions: Array, size: int) -> tuple[Array, Array, Array]:
        """The windows, cut where their stretches end: the array of each piece, and where it starts and stops there."""
        first = self._edges.searchsorted(positions, "right") - 1
        counts = self._edges.searchsorted(positions + size) - first
        at = expand(first, counts)
        starts, shifts = np.repeat(positions, counts), self._starts[at] - self._edges[at]
        low, high = (found.clip(self._edges[at], self._edges[at + 1]) for found in (starts, starts + size))
        return self._owners[at], low + shifts, high + shifts

    def fetch(self, positions: Array, size: int) -> set[Arrival]:
        return self._joined.fetch(*self._pieces(positions, size))
