"""Checks the blocks of local files before their first use, unless this machine wrote or has checked them."""

import mmap
import socket
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from h5press.errors import is_url
from h5press.storage import cache
from h5press.storage.files import Array, Identity
from h5press.storage.hashes import BLOCK_BITS, BLOCK_BYTES, Hashes, stretches, touched

_SMALL_BYTES = 4 << 20  # checked whole at its first use, so that batches need not look again
_ADVISED_BYTES = 128 << 10  # Linux cuts one request to the device's read-ahead size


def _note_name(identity: Identity, part: object) -> str:
    return xxh3_128_hexdigest(ascii((socket.gethostname(), *identity, part)).encode())


def trust(identity: Identity, path: str) -> None:
    """For a file that has been written and read back, or verified. On a disk it stays trusted when it is moved."""
    cache.write_note(_note_name(identity, is_url(path) and path), [])


def is_trusted(identity: Identity, path: str) -> bool:
    return cache.read_note(_note_name(identity, is_url(path) and path)) is not None


def will_need(memory: mmap.mmap, start: int, stop: int) -> None:
    for position in range(start - start % mmap.PAGESIZE, stop, _ADVISED_BYTES):
        memory.madvise(mmap.MADV_WILLNEED, position, min(stop - position, _ADVISED_BYTES))


class Blocks:
    """Of one contiguous dataset. `is_checked` has a byte for each, and is shared with other processes by a note."""

    def __init__(self, identity: Identity, offset: int, size: int, hashes: Hashes, where: str) -> None:
        self.size, self._hashes, self._where, self._note = size, hashes, where, _note_name(identity, offset)
        count = -(-size // BLOCK_BYTES)
        self.is_checked = bytearray((cache.read_note(self._note) or b"")[:count].ljust(count, b"\0"))

    @property
    def is_done(self) -> bool:
        return 0 not in self.is_checked

    def ranges(self, blocks: Array) -> list[tuple[int, int]]:
        """The bytes to read for those of these blocks that need checking."""
        blocks = np.arange(len(self.is_checked)) if self.size <= _SMALL_BYTES else blocks
        step = self._hashes.size
        due = np.unique(blocks[np.frombuffer(self.is_checked, np.uint8).take(blocks) == 0] * BLOCK_BYTES // step)
        return [(first * step, min(stop * step, self.size)) for first, stop in stretches(due)]

    def check(self, ranges: list[tuple[int, int]], data: memoryview) -> None:
        done = [(start >> BLOCK_BITS, -(-stop // BLOCK_BYTES)) for start, stop in ranges]
        for (start, stop), (first, end) in zip(ranges, done):
            self._hashes.check(start, data[start:stop], self._where)
            self.is_checked[first:end] = b"\1" * (end - first)
        if done:
            cache.write_note(self._note, done)


class Unchecked:
    """The datasets in one map that have blocks to check. It is false while there are none."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._datasets: list[tuple[int, Blocks]] = []
        self._table: tuple[Any, ...] | None = None
        self._done = 0

    def __bool__(self) -> bool:
        return len(self._datasets) > self._done

    def add(self, address: int, blocks: Blocks | None) -> None:
        if blocks is not None and not blocks.is_done:
            self._datasets.append((address, blocks))

    def _tabled(self) -> tuple[Any, ...]:
        """The blocks of all datasets in one array, so that a batch is looked up in one step."""
        datasets, table = self._datasets, self._table
        if table is None or len(table[0]) != len(datasets):
            datasets = sorted(datasets, key=lambda pair: pair[0])
            starts, sizes = np.array([(address, blocks.size) for address, blocks in datasets]).T
            firsts = np.cumsum([0, *(len(blocks.is_checked) for _, blocks in datasets)])
            is_checked = np.frombuffer(bytearray().join(blocks.is_checked for _, blocks in datasets), bool)
            table = self._table = datasets, starts, starts + sizes, firsts, is_checked
        return table

    def check(self, starts: Array, stops: Array) -> None:
        """Raises unless these ranges of the map are as they were written. Each lies within one dataset."""
        datasets, lows, highs, firsts, is_checked = self._tabled()
        owners = lows.searchsorted(starts, "right") - 1
        inside = (owners >= 0) & (starts < highs.take(owners))
        shifts = (firsts.take(owners) * BLOCK_BYTES - lows.take(owners))[inside]
        blocks = touched(starts[inside] + shifts, stops[inside] + shifts)
        if not len(blocks := np.unique(blocks[~is_checked.take(blocks)])):
            return
        owners, due = firsts.searchsorted(blocks, "right") - 1, []
        for own in np.split(np.arange(len(blocks)), np.flatnonzero(np.diff(owners)) + 1):
            number = owners.item(own[0])
            address, dataset = datasets[number]
            due.append((number, address, dataset, dataset.ranges(blocks[own] - firsts[number])))
            for start, stop in due[-1][-1]:
                will_need(self._memory, address + start, address + stop)
        for number, address, dataset, ranges in due:
            dataset.check(ranges, memoryview(self._memory)[address : address + dataset.size])
            if dataset.size <= _SMALL_BYTES:
                is_checked[firsts[number] : firsts[number + 1]] = True
        is_checked[blocks] = True
        if is_checked.all():
            self._done = len(datasets)
