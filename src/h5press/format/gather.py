"""Gathers rows from many packs at once. A Python call for each pack would cost a hundred times the copying."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5press.format.readable import Outline
from h5press.format.schema import Column
from h5press.format.table import Pack
from h5press.storage.chunked import ChunkedReader
from h5press.storage.contiguous import Prefetcher
from h5press.storage.files import Array
from h5press.storage.maps import JoinedMap
from h5press.storage.threads import spread


class Located(NamedTuple):
    """For each row, the part that has it and its row there."""

    rows: Array
    owners: Array
    local: Array


class Gatherer:
    """One column of packs that share a map. A pack is opened when a row of it is first asked for.

    The packs may differ in having offsets, shapes and a mask. A stream that one lacks is at address 0, and reads as
    zeros.
    """

    def __init__(self, packs: Sequence[Pack], memory: JoinedMap, column: Column) -> None:
        self._packs, self._memory, self._column, self._prefetcher = packs, memory, column, Prefetcher(memory)
        self._at = {role: np.zeros(len(packs), np.int64) for role in ("values", "offsets", "shapes", "present")}
        self._sizes, self._fixed_lengths = np.zeros(len(packs), np.uint64), np.zeros(len(packs), np.int64)
        self._fixed_shapes = np.zeros((len(packs), column.type.ndim), np.int64)
        self._chunked: dict[int, ChunkedReader] = {}
        self._is_ready = np.zeros(len(packs), bool)
        self._has_all = self._has_fixed = self._has_ragged = False
        self._itemsize, self._longest = column.type.storage.itemsize, math.prod(column.max_shape)
        self._is_possible = self._longest > 0

    def prepare(self, owners: Array) -> bool:
        """False if the column needs converting, or only h5py can read it."""
        if self._is_possible and not self._has_all and not (ready := self._is_ready.take(owners)).all():
            if not all(map(self._add, np.unique(owners[~ready]).tolist())):
                self._is_possible = False  # and never True again, whatever another thread finds
            self._has_all = bool(self._is_ready.all())
        return self._is_possible

    def _add(self, number: int) -> bool:
        pack = self._packs[number]
        stored = pack.schema.columns[self._column.name]
        if stored.type != self._column.type or stored.whole:
            return False
        for role, stream in stored.streams.items():
            offset = pack.array(stored, role).layout.offset if stream.nbytes else 0
            if offset is not None:
                self._at[role][number] = self._memory.starts[number] + offset
            elif role != "values" or not self._add_chunked(number, pack, stored):
                return False
        self._memory.add(number, pack.file)
        self._sizes[number] = stored.size
        if stored.shape is None:
            self._has_ragged = True
        else:
            self._has_fixed = True
            self._fixed_shapes[number], self._fixed_lengths[number] = stored.shape, math.prod(stored.shape)
        self._is_ready[number] = True
        return True

    def _add_chunked(self, number: int, pack: Pack, stored: Column) -> bool:
        """The addresses of its values then count from their start."""
        reader, whole = pack.array(stored, "values").reader(pack.file.open()), self._column.size * self._itemsize
        found = isinstance(reader, ChunkedReader) and reader.reading_by(partial(self._memory.read, number), whole)
        if found:
            self._chunked[number] = found
        return bool(found)

    def _pieces(self, owners: Array, starts: Array, stops: Array) -> list[Any]:
        data, chunked = self._memory.bytes.data, self._chunked
        if not chunked:
            if self._prefetcher.due():
                self._prefetcher.prepare(starts, stops)
            return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]

        def piece(row: tuple[int, int, int]) -> Any:
            owner, start, stop = row
            return chunked[owner].piece(start, stop) if owner in chunked else data[start:stop]

        is_slow = next(iter(chunked.values())).is_worth_threads
        return spread(piece, list(zip(owners.tolist(), starts.tolist(), stops.tolist())), is_slow)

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
        sizes, unsigned = self._sizes.take(owners), lengths.view(np.uint64)
        if (
            unsigned.max() > self._longest
            or (np.maximum(starts.view(np.uint64), (starts + lengths).view(np.uint64)) > sizes).any()
        ):
            return None
        return self._at["values"].take(owners) + starts * self._itemsize, lengths

    def block(self, located: Located) -> Array | None:
        """Of a column of one shape."""
        width = self._longest * self._itemsize
        if not self._has_ragged:
            addresses = self._at["values"].take(located.owners) + located.local * width
        elif (extents := self._extents(located)) and (extents[1] == self._longest).all():
            addresses = extents[0]
        else:
            return None
        shape = len(addresses), *self._column.max_shape
        if self._chunked:
            joined = bytearray().join(self._pieces(located.owners, addresses, addresses + width))
            return np.ndarray(shape, self._column.type.storage, joined)
        if self._prefetcher.due():
            self._prefetcher.prepare(addresses, addresses + width)
        return np.ndarray(shape, self._column.type.storage, self._memory.take(addresses, width))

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
