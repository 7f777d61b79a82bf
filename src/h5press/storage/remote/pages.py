"""One address space for all that this process reads from objects, so that one NumPy index gathers from any of them.

Each extent has its addresses from the start, and a table says which piece holds each block. A reader takes hold of
the pieces that it copies from, so dropping one from the table never harms a read.
"""

import bisect
import ctypes
import itertools
import os
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5press.storage import buffers
from h5press.storage.hashes import BLOCK_BITS, BLOCK_BYTES, stretches, touched
from h5press.storage.remote.buckets import MOST_CONNECTIONS
from h5press.storage.remote.pieces import ZONE_BLOCKS, Extent, Piece, bring, discard

type Array = NDArray[Any]

HELD_BYTES = 450 << 20
"""Room for the blocks that a shuffle has in play, and for those that are fetched ahead."""
_MOST_PIECES = 20_000  # a process may have about 65,000 maps
_REQUEST_BLOCKS = 32
_MOST_GATHERED_BYTES = 16 << 10
_turns = itertools.count()
_NEVER = 1 << 62
_ZEROS = memoryview(bytes(BLOCK_BYTES))


class _Held(NamedTuple):
    """`first` is a block of the address space."""

    first: int
    piece: Piece


type Arrival = Future[list[_Held]]


@cache
def _all_memory(width: int) -> Array:
    """At index i, the `width` bytes at the address i + 1 of this process."""
    memory: Any = (ctypes.c_ubyte * (1 << 49)).from_address(1)
    return np.ndarray(1 << 48, f"V{width}", memory, strides=(1,))


class Pages:
    """Addresses in the first block read as zeros. Slot 0 stands for no piece, and slot 1 has the zeros."""

    def __init__(self) -> None:
        self._addresses: dict[tuple[str, str], int] = {}
        self._firsts, self._extents = list[int](), list[tuple[Extent, str]]()
        self._end, self._slot_of = 1, np.zeros(1 << 12, np.int32)
        self._stops, self._shifts = np.zeros((2, _MOST_PIECES + 2), np.int64)
        self._data = np.empty(_MOST_PIECES + 2, object)
        self._free = list(range(_MOST_PIECES + 1, 0, -1))
        self._last_uses = np.full(_MOST_PIECES + 2, _NEVER)
        self._held_bytes = self._clock = 0
        self._zeros = _Held(0, Piece(0, _ZEROS, None))
        self._fill(self._free.pop(), self._zeros)
        self._begin_process()
        os.register_at_fork(
            before=lambda: self._lock.acquire(),
            after_in_parent=lambda: self._lock.release(),
            after_in_child=self._begin_process,
        )

    def _begin_process(self) -> None:
        self._lock = threading.RLock()
        self._coming: dict[int, Arrival] = {}
        self._requests: queue.PriorityQueue[tuple[bool, int, Arrival, int, int]] = queue.PriorityQueue()
        self._threads = self._waiting = 0

    def address_of(self, extent: Extent) -> int:
        key = extent.url, extent.name
        with self._lock:
            if key not in self._addresses:
                self._addresses[key] = self._end << BLOCK_BITS
                self._firsts.append(self._end)
                self._extents.append((extent, key[1]))
                self._end += extent.size // BLOCK_BYTES + 2  # with a gap, so that no stretch joins two extents
                if self._end > len(self._slot_of):
                    self._slot_of, smaller = np.zeros(2 * self._end, np.int32), self._slot_of
                    self._slot_of[: len(smaller)] = smaller
            return self._addresses[key]

    def forget(self, url: str) -> None:
        """What is read of it next comes from the store."""
        with self._lock:
            discard(url)
            for slot in self._used_slots().tolist():
                if self._extent_at(self._data[slot].first)[1].url == url:
                    self._drop(slot)

    def _used_slots(self) -> Array:
        return np.flatnonzero(self._last_uses[2:] < _NEVER) + 2

    def _look_up(self, addresses: Array) -> Array:
        """Their slots, which count as used."""
        slots: Array = self._slot_of.take(addresses >> BLOCK_BITS)
        self._last_uses[slots] = self._clock
        return slots

    def _extent_at(self, block: int) -> tuple[int, Extent, str]:
        number = bisect.bisect_right(self._firsts, block) - 1
        return self._firsts[number], *self._extents[number]

    def request(self, starts: Array, stops: Array, is_urgent: bool = True) -> set[Arrival]:
        """Starts bringing what is missing of these ranges. What is not urgent waits its turn."""
        with self._lock:
            is_missing = stops > self._stops.take(self._look_up(starts))
            if not is_missing.any():
                return set()
            return self._request(np.unique(touched(starts[is_missing], stops[is_missing])), is_urgent)

    def _request(self, blocks: Array, is_urgent: bool = True) -> set[Arrival]:
        missing = blocks[self._look_up(blocks << BLOCK_BITS) == 0].tolist()
        for start, stop in stretches(np.array([block for block in missing if block not in self._coming])):
            origin, extent, _ = self._extent_at(start)
            step = max(1, extent.hashes.size // BLOCK_BYTES if extent.hashes else 1)
            while start < stop:
                if step > 1:  # a file that has only the checksums of its segments
                    start -= (start - origin) % step
                    end = start + min(step, origin - (-extent.size // BLOCK_BYTES) - start)
                else:
                    end = min(stop, start + _REQUEST_BLOCKS, start + ZONE_BLOCKS - (start - origin) % ZONE_BLOCKS)
                if start not in self._coming:
                    self._send(start, end, is_urgent)
                start = end
        return {self._coming[block] for block in missing}

    def _send(self, start: int, stop: int, is_urgent: bool) -> None:
        """The threads are daemons, so that a program can end without waiting for what was fetched ahead."""
        arrival: Arrival = Future()
        self._coming |= dict.fromkeys(range(start, stop), arrival)
        self._requests.put((not is_urgent, next(_turns), arrival, start, stop))
        self._waiting += 1
        if self._threads < min(self._waiting, MOST_CONNECTIONS):
            self._threads += 1
            threading.Thread(target=self._serve, name="h5press-fetch", daemon=True).start()

    def _serve(self) -> None:
        buffers.keep_freed_memory()
        while True:
            self._bring(*self._requests.get())

    def _bring(self, is_ahead: bool, _turn: int, arrival: Arrival, start: int, stop: int) -> None:
        found, failure = [], None
        try:
            origin, extent, name = self._extent_at(start)
            found = [
                _Held(origin + piece.first, piece)
                for piece in bring(extent, name, start - origin, stop - origin, not is_ahead)
            ]
        except Exception as error:
            failure = error
        with self._lock:
            for held in found:
                self._hold(held)
            for block in range(start, stop):
                self._coming.pop(block, None)
            self._waiting -= 1
        arrival.set_exception(failure) if failure else arrival.set_result(found)

    def _hold(self, held: _Held) -> None:
        """While a dataset is coming over the network, little is held, since a map keeps an evicted file on the disk.
        Once it is cached, all of it stays mapped."""
        while self._held_bytes > HELD_BYTES or not self._free:
            slot = int(self._last_uses[2:].argmin()) + 2
            path = self._data[slot].piece.path
            if self._free and not held.piece.was_fetched and path and os.path.exists(path):
                break
            self._drop(slot)
        if not self._slots_in(held).all():
            self._clock += 1
            slot = self._free.pop()
            self._last_uses[slot] = self._clock
            self._held_bytes += len(held.piece.data)
            self._fill(slot, held)

    def _slots_in(self, held: _Held) -> Array:
        return self._slot_of[held.first : held.first + held.piece.stop - held.piece.first]

    def _fill(self, slot: int, held: _Held) -> None:
        start, data = held.first << BLOCK_BITS, held.piece.data
        self._stops[slot], self._shifts[slot] = start + len(data), held.piece.address - 1 - start
        self._data[slot] = held
        self._slots_in(held)[:] = slot

    def _drop(self, slot: int) -> None:
        held = self._data[slot]
        slots = self._slots_in(held)
        slots[slots == slot] = 0
        self._data[slot], self._last_uses[slot] = None, _NEVER
        self._held_bytes -= len(held.piece.data)
        self._free.append(slot)

    def _holders(self, blocks: list[int]) -> dict[int, _Held]:
        with self._lock:
            slots = list(map(self._slot_of.item, blocks))
            self._last_uses.put(slots, self._clock)
            found = dict(zip(blocks, map(self._data.item, slots)))
            if all(slots):
                return found
            arrivals = self._request(np.array(blocks))
        for arrival in arrivals:
            for held in arrival.result():
                found |= dict.fromkeys(range(held.first, held.first + held.piece.stop - held.piece.first), held)
        return found

    def parts(self, starts: list[int], stops: list[int]) -> list[list[memoryview]]:
        """Each range as the buffers that it lies in. Whatever is missing is waited for."""
        ranges = list(zip(starts, stops))
        blocks = {n for a, b in ranges if b > a for n in range(a >> BLOCK_BITS, ((b - 1) >> BLOCK_BITS) + 1)}
        holders, found = self._holders(sorted(blocks)), list[list[memoryview]]()
        for start, stop in ranges:
            found.append([])
            while start < stop:
                first, piece = holders[start >> BLOCK_BITS]
                found[-1].append(part := piece.data[start - (first << BLOCK_BITS) : stop - (first << BLOCK_BITS)])
                start += len(part) or 1 << 62  # a range that runs past its extent comes out short
        return found

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        """Each range as one buffer, which the caller must copy."""
        with self._lock:
            slots = self._look_up(starts)
            is_split, holders = stops > self._stops.take(slots), self._data.take(slots)
        split = is_split.nonzero()[0]
        for at in split.tolist():
            holders[at] = self._zeros
        found: list[Any] = [
            piece.data[start - (first << BLOCK_BITS) : stop - (first << BLOCK_BITS)]
            for (first, piece), start, stop in zip(holders.tolist(), starts.tolist(), stops.tolist())
        ]
        if len(split):
            for at, parts in zip(split.tolist(), self.parts(starts[split].tolist(), stops[split].tolist())):
                found[at] = b"".join(parts)
        return found

    def read(self, start: int, stop: int) -> Array:
        return np.frombuffer(bytearray().join(self.parts([start], [stop])[0]), np.uint8)

    def take(self, addresses: Array, width: int) -> Array:
        """`width` bytes from each address, end to end, as a one-dimensional array."""
        if width > _MOST_GATHERED_BYTES:
            return buffers.joined_rows(self.pieces(addresses, addresses + width), width)
        with self._lock:
            slots = self._look_up(addresses)
            holders, actual = self._data.take(slots), addresses + self._shifts.take(slots)
            split = (addresses > self._stops.take(slots) - width).nonzero()[0]
        actual[split] = self._shifts.item(1)
        taken: Array = _all_memory(width)[actual]
        del holders  # which kept the memory mapped
        if len(split):
            starts = addresses[split].tolist()
            for at, parts in zip(split.tolist(), self.parts(starts, [start + width for start in starts])):
                taken[at] = b"".join(parts)
        return taken


def arrived() -> Arrival:
    """For what was fetched in another way."""
    arrival: Arrival = Future()
    arrival.set_result([])
    return arrival


def wait_for(arrivals: Iterable[Arrival]) -> None:
    for arrival in arrivals:
        arrival.result()


pages = Pages()
