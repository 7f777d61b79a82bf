"""Contiguous datasets, read from a memory map. Callers always get their own copy."""

import math
import mmap
import resource
from functools import cached_property
from typing import Any

import numpy as np

from h5press.storage import buffers
from h5press.storage.files import Array, RawFile, read_exactly
from h5press.storage.hashes import BLOCK_BITS
from h5press.storage.locate import Layout
from h5press.storage.maps import JoinedMap
from h5press.storage.readers import Reader
from h5press.storage.selection import Wanted, split_index
from h5press.storage.threads import THREADED_COPY_BYTES, idle_cores, spread
from h5press.storage.unchecked import Blocks, Unchecked, will_need

_WARM_STREAK, _WARM_INTERVAL = 8, 32


class Prefetcher:
    """On a cold cache, asks the disk for all of a batch's ranges at once instead of faulting them in one by one.

    That costs a system call a range, so it is done only while spot checks find pages missing.
    """

    def __init__(self, file: RawFile | JoinedMap) -> None:
        self._file = file
        self._warm_checks = 0
        self._cold_batches = 0

    def due(self) -> bool:
        self._warm_checks += 1
        return self._warm_checks <= _WARM_STREAK or self._warm_checks % _WARM_INTERVAL == 0

    def prepare(self, starts: Array, stops: Array) -> None:
        if not len(filled := np.flatnonzero(stops > starts)):
            return
        if not (self._is_cached(starts.item(filled[0])) and self._is_cached(stops.item(filled[-1]) - 1)):
            self._cold_batches = _WARM_STREAK
        if self._cold_batches:
            self._cold_batches -= 1
            self._warm_checks = 0
            order = np.argsort(starts)
            starts, stops = starts[order] // mmap.PAGESIZE * mmap.PAGESIZE, np.maximum.accumulate(stops[order])
            apart = np.flatnonzero(starts[1:] > stops[:-1])
            for start, stop in zip(starts[np.r_[0, apart + 1]].tolist(), stops[np.r_[apart, -1]].tolist()):
                will_need(self._file.random_map, start, stop)

    def _is_cached(self, offset: int) -> bool:
        """Whether touching it waits for no disk."""
        before = _major_faults()
        self._file.random_map[offset]
        return _major_faults() == before


def _major_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


class ContiguousReader(Reader):
    def __init__(self, file: RawFile, layout: Layout, offset: int) -> None:
        super().__init__(layout)
        self._file = file
        self._offset = offset
        self._row_bytes = self.row_size * self.dtype.itemsize
        self._is_aligned = offset % self.dtype.alignment == 0
        self._prefetcher = Prefetcher(file)

    @cached_property
    def view(self) -> Array:
        """The dataset itself, read-only."""
        return np.ndarray(self.shape, self.dtype, self._file.plain_map, self._offset)

    @cached_property
    def random_view(self) -> Array:
        """The same, for reading here and there."""
        return np.ndarray(self.shape, self.dtype, self._file.random_map, self._offset)

    @cached_property
    def _bytes(self) -> memoryview:
        size = math.prod(self.shape) * self.dtype.itemsize
        return memoryview(self._file.random_map)[self._offset : self._offset + size]

    @cached_property
    def _rows(self) -> Array:
        # As bytes, because `take` would copy the whole of an array that is not aligned.
        return np.frombuffer(self._bytes, np.uint8).reshape(self.shape[0], self._row_bytes)

    def index(self, index: Any) -> Any:
        result = self.view[index]
        return result.copy() if isinstance(result, np.ndarray) and not result.flags.writeable else result

    def take(self, rows: Array) -> Array:
        if self._prefetcher.due():
            starts = rows * self._row_bytes + self._offset
            self._prefetcher.prepare(starts, starts + self._row_bytes)
        if len(rows) * self._row_bytes < THREADED_COPY_BYTES:
            if self._is_aligned:
                return self.random_view.take(rows, 0)
            taken = self._rows.take(rows, 0)
        else:
            taken = buffers.empty((len(rows), self._row_bytes), np.dtype(np.uint8))
            source, step = self._rows, -(-len(rows) // idle_cores())

            def copy(at: int) -> None:
                own = slice(at, at + step)
                source.take(rows[own], 0, taken[own], "clip")

            spread(copy, range(0, len(rows), step))
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, taken)

    def flat(self, start: int, stop: int) -> Array:
        width, file = self.dtype.itemsize, self._file
        data = read_exactly(file.descriptor, self._offset + start * width, (stop - start) * width, file.path)
        return data.view(self.dtype)

    in_passing = flat

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        width, data = self.dtype.itemsize, self._bytes
        if width > 1:
            starts, stops = starts * width, stops * width
        if self._prefetcher.due():
            self._prefetcher.prepare(starts + self._offset, stops + self._offset)
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]

    def windows(self, starts: Array, size: int) -> Array:
        width = self.dtype.itemsize
        if self._prefetcher.due():
            self._prefetcher.prepare(starts * width + self._offset, (starts + size) * width + self._offset)
        count = len(self._bytes) // width - size + 1
        every_window: Array = np.ndarray((count, size), self.dtype, self._bytes, 0, (width, width))
        return every_window[starts]


class CheckingReader(ContiguousReader):
    """For a dataset of which some blocks have not been checked on this machine."""

    def __init__(self, file: RawFile, layout: Layout, offset: int, blocks: Blocks) -> None:
        super().__init__(file, layout, offset)
        self.blocks, self._unchecked = blocks, Unchecked(file.random_map)
        self._unchecked.add(offset, blocks)

    def _check(self, starts: Array, sizes: Array | int) -> None:
        if self._unchecked:
            starts = starts * self.dtype.itemsize + self._offset
            self._unchecked.check(starts, starts + sizes * self.dtype.itemsize)

    def check_range(self, start: int, stop: int) -> None:
        width = self.dtype.itemsize
        if self.blocks.is_checked.find(0, start * width >> BLOCK_BITS, (stop * width - 1 >> BLOCK_BITS) + 1) >= 0:
            self._check(np.array([start]), stop - start)

    def index(self, index: Any) -> Any:
        if self._unchecked:
            wanted: list[Wanted] = list(split_index(index, self.shape)[0]) or [range(1)]
            if all(map(len, wanted)):
                step = math.prod(self.shape[2:])
                first, last = (wanted[1][0], wanted[1][-1]) if wanted[1:] else (0, 0)
                self._check(np.asarray(wanted[0]) * self.row_size + first * step, int(last - first + 1) * step)
        return super().index(index)

    def take(self, rows: Array) -> Array:
        if self._unchecked:
            self._check(rows * self.row_size, self.row_size)
        return super().take(rows)

    def flat(self, start: int, stop: int) -> Array:
        self.check_range(start, stop)
        return super().flat(start, stop)

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        self._check(starts, stops - starts)
        return super().pieces(starts, stops)

    def windows(self, starts: Array, size: int) -> Array:
        self._check(starts, size)
        return super().windows(starts, size)
