"""Gathers rows from many packs at once. A Python call for each pack would cost a hundred times the copying."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from h5press.format.readable import Outline
from h5press.format.schema import Column
from h5press.format.table import Pack
from h5press.storage.chunked import ChunkedReader
from h5press.storage.files import Array
from h5press.storage.memory import Memory
from h5press.storage.remote.pages import Arrival, pages, wait_for
from h5press.storage.threads import overlap, spread


class Located(NamedTuple):
    """For each row, the part that has it and its row there."""

    rows: Array
    owners: Array
    local: Array


class Gatherer:
    """One column of packs that share a memory. A pack is opened when a row of it is first asked for.

    The packs may differ in having offsets, shapes and a mask. A stream that one lacks is at address 0, and reads as
    zeros.
    """

    def __init__(self, packs: Sequence[Pack], memory: Memory, column: Column) -> None:
        self._packs, self._memory, self._column = packs, memory, column
        self._at = {role: np.zeros(len(packs), np.int64) for role in ("values", "offsets", "shapes", "present")}
        self._sizes, self._fixed_lengths = np.zeros(len(packs), np.uint64), np.zeros(len(packs), np.int64)
        self._fixed_shapes = np.zeros((len(packs), column.type.ndim), np.int64)
        self._chunked: dict[int, ChunkedReader] = {}
        self._is_ready = np.zeros(len(packs), bool)
        self._has_all = self._has_fixed = self.is_ragged = False
        self._itemsize, self._longest = column.type.storage.itemsize, math.prod(column.max_shape)
        self._is_possible = self._longest > 0

    def prepare(self, owners: Array) -> bool:
        """False if the column needs converting, or only h5py can read it."""
        if self._is_possible and not self._has_all and not (ready := self._is_ready.take(owners)).all():
            if not all(overlap(self._add, np.unique(owners[~ready]).tolist(), self._memory.is_remote)):
                self._is_possible = False  # and never True again, whatever another thread finds
            self._has_all = bool(self._is_ready.all())
        return self._is_possible

    def _add(self, number: int) -> bool:
        pack = self._packs[number]
        stored = pack.schema.columns[self._column.name]
        if stored.type != self._column.type or stored.whole:
            return False
        for role, stream in stored.streams.items():
            address = self._memory.address_of(number, pack.array(stored, role)) if stream.nbytes else 0
            if address is not None:
                self._at[role][number] = address
            elif role != "values" or not self._add_chunked(number, pack, stored):
                return False
        self._sizes[number] = stored.size
        if stored.shape is None:
            self.is_ragged = True
        else:
            self._has_fixed = True
            self._fixed_shapes[number], self._fixed_lengths[number] = stored.shape, math.prod(stored.shape)
        self._is_ready[number] = True
        return True

    def _add_chunked(self, number: int, pack: Pack, stored: Column) -> bool:
        """The addresses of its values then count from their start."""
        found = self._memory.chunk_reader(number, pack.array(stored, "values"), self._column.size * self._itemsize)
        if found:
            self._chunked[number] = found
        return bool(found)

    def _pieces(self, owners: Array, starts: Array, stops: Array) -> list[Any]:
        if not (chunked := self._chunked):
            return self._memory.pieces(starts, stops)
        if self._memory.is_remote:
            wait_for(self._request(owners, starts, stops, True))

        def piece(row: tuple[int, int, int]) -> Any:
            owner, start, stop = row
            if owner in chunked:
                return chunked[owner].piece(start, stop)
            return self._memory.pieces(np.array([start]), np.array([stop]))[0]

        is_slow = next(iter(chunked.values())).is_worth_threads
        return spread(piece, list(zip(owners.tolist(), starts.tolist(), stops.tolist())), is_slow)

    def _request(self, owners: Array, starts: Array, stops: Array, is_urgent: bool) -> set[Arrival]:
        arrivals, is_plain = set[Arrival](), stops > starts
        if self._chunked:
            for owner in self._chunked.keys() & set(owners.tolist()):
                own = owners == owner
                arrivals |= self._chunked[owner].request(starts[own], stops[own], is_urgent)
                is_plain &= ~own
        return arrivals | pages.request(starts[is_plain], stops[is_plain], is_urgent)

    def request_index(self, located: Located) -> set[Arrival]:
        """Starts fetching all that these rows have but their values."""
        arrivals, shape_bytes = set[Arrival](), 8 * self._column.type.ndim
        for role, step, width in (("offsets", 8, 16), ("shapes", shape_bytes, shape_bytes), ("present", 1, 1)):
            if self._at[role].any():
                at = self._at[role].take(located.owners)
                starts = (at + located.local * step)[at > 0]
                arrivals |= pages.request(starts, starts + width)
        return arrivals

    def request_values(self, located: Located) -> set[Arrival]:
        """Of a ragged column, this waits for the index."""
        if not self.is_ragged:
            widths = self._fixed_lengths.take(located.owners) * self._itemsize
            starts = self._at["values"].take(located.owners) + located.local * widths
        elif extents := self._extents(located):
            starts, widths = extents[0], extents[1] * self._itemsize
        else:
            return set()
        return self._request(located.owners, starts, starts + widths, False)

    def _entries(self, role: str, located: Located, step: int, width: int) -> Array:
        at = self._at[role].take(located.owners)
        addresses = at + located.local * step
        return self._memory.take(addresses * (at > 0) if self._has_fixed or role == "present" else addresses, width)

    def _extents(self, located: Located) -> tuple[Array, Array] | None:
        """Where each row's values start, and how many they are. None if a damaged index would make a wild read."""
        owners = located.owners
        bounds = self._entries("offsets", located, 8, 16).view(np.int64)
        starts: Array = bounds[::2]
        lengths: Array = bounds[1::2] - starts
        if self._has_fixed:
            fixed = self._fixed_lengths.take(owners)
            starts, lengths = starts + located.local * fixed, lengths + fixed
        furthest = np.maximum(starts.view(np.uint64), (starts + lengths).view(np.uint64))  # negative ones are huge
        if lengths.view(np.uint64).max() > self._longest or (furthest > self._sizes.take(owners)).any():
            return None
        return self._at["values"].take(owners) + starts * self._itemsize, lengths

    def block(self, located: Located) -> Array | None:
        """Of a column of one shape."""
        width = self._longest * self._itemsize
        if not self.is_ragged:
            addresses = self._at["values"].take(located.owners) + located.local * width
        elif (extents := self._extents(located)) and (extents[1] == self._longest).all():
            addresses = extents[0]
        else:
            return None
        shape = len(addresses), *self._column.max_shape
        if self._chunked:
            joined = bytearray().join(self._pieces(located.owners, addresses, addresses + width))
            return np.ndarray(shape, self._column.type.storage, joined)
        return np.ndarray(shape, self._column.type.storage, self._memory.values(addresses, width))

    def buffers(self, located: Located) -> tuple[list[Any], Array] | None:
        """Of a ragged column: each row's bytes, which the caller must copy, and the shapes."""
        if (extents := self._extents(located)) is None:
            return None
        (starts, lengths), ndim = extents, self._column.type.ndim
        shapes = lengths.reshape(-1, 1)
        if ndim > 1:
            shapes = self._entries("shapes", located, 8 * ndim, 8 * ndim).view(np.int64).reshape(-1, ndim)
            shapes += self._fixed_shapes[located.owners]
            if (shapes.view(np.uint64) > self._column.max_shape).any() or (Outline(shapes).lengths(0) != lengths).any():
                return None
        return self._pieces(located.owners, starts, starts + lengths * self._itemsize), shapes

    def present(self, located: Located) -> Array | None:
        if not self._column.missing:
            return None
        stored: Array = self._entries("present", located, 1, 1).view(bool)
        stored |= self._at["present"].take(located.owners) == 0
        return stored
