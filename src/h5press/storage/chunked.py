"""Chunked datasets, read by byte offset: only the chunks touched, decoded outside the GIL."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from functools import partial
from typing import Any

import h5py
import numpy as np

from h5press.errors import FileError
from h5press.storage import buffers
from h5press.storage.codecs import DECODE_ERRORS, decode_chunk
from h5press.storage.files import Array, FileRef
from h5press.storage.hashes import DamagedBlockError, Hashes, short_hash, touched
from h5press.storage.locate import Layout
from h5press.storage.readers import Reader
from h5press.storage.remote.objects import RemoteFile
from h5press.storage.remote.pages import Arrival, pages, wait_for
from h5press.storage.selection import Wanted
from h5press.storage.threads import spread

CACHE_BYTES = 128 << 20
# Below this size, handing the GIL back and forth costs more than a second thread gains.
THREADED_CHUNK_BYTES = 12 << 10


class ChunkCache:
    """Decoded chunks of all datasets; the oldest go first. It has no lock, so a fork cannot inherit one held."""

    def __init__(self) -> None:
        self.chunks: OrderedDict[tuple[int, int], Any] = OrderedDict()
        self.size = 0

    def add(self, key: tuple[int, int], chunk: Any) -> None:
        if self.chunks.setdefault(key, chunk) is chunk:
            self.size += len(chunk) + 256
        with suppress(KeyError):
            while self.size > CACHE_BYTES:
                freed = len(self.chunks.popitem(last=False)[1]) + 256
                self.size -= freed


cache = ChunkCache()
_serial_numbers = itertools.count()


class DoubtfulChunksError(Exception):
    """The chunks may not lie as they seem to, so they are left to h5py."""


class ChunkedReader(Reader):
    """With `hashes`, each chunk is checked as it is read."""

    def __init__(self, ref: FileRef, dataset: h5py.Dataset, layout: Layout, hashes: Hashes | None) -> None:
        super().__init__(layout)
        file, chunks = ref.open().raw, layout.chunks or ()
        self._read: Callable[[int, int], bytes] = file.pread
        self._remote = file if isinstance(file, RemoteFile) else None
        self._where = f"{file.path}: {dataset.name!r}"
        self._serial = next(_serial_numbers)
        self._chunks = chunks
        self._grid = tuple(-(-size // step) for size, step in zip(self.shape, chunks))
        self._chunk_bytes = math.prod(chunks) * self.dtype.itemsize
        self.is_worth_threads = bool(layout.filters) and self._chunk_bytes >= THREADED_CHUNK_BYTES
        # Random rows of a much larger dataset would seldom be found in the cache again.
        self._fits = math.prod(self.shape) * self.dtype.itemsize <= CACHE_BYTES
        self._whole_rows = chunks[1:] == self.shape[1:]
        # h5py reads zeros where the file says that chunks are never filled.
        properties = dataset.id.get_create_plist()
        is_undefined = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
        self._fill = 0 if is_undefined or properties.get_fill_time() == h5py.h5d.FILL_TIME_NEVER else dataset.fillvalue
        recorded = None if hashes is None else hashes.values.reshape(-1, 4)
        if recorded is not None and ref.identity.inode and self._has_moved(dataset, recorded):
            if self._remote:
                raise DoubtfulChunksError
            recorded = None
        self._hashes = None if recorded is None else recorded[:, 3]
        # On a disk, HDF5's own index is used, so that damage to it is found. In a bucket it takes too many requests.
        self._places = (
            recorded[:, :3].view("<i8")
            if recorded is not None and self._remote
            else self._list_chunks(dataset, ref.identity.size)
        )

    def _has_moved(self, dataset: h5py.Dataset, recorded: Array) -> bool:
        """As after h5repack. Damage would not change both ends. A shard in a bucket is not asked."""
        corners = (0,) * len(self._grid), tuple((size - 1) * step for size, step in zip(self._grid, self._chunks))
        found = [(chunk.byte_offset, chunk.size) for chunk in map(dataset.id.get_chunk_info_by_coord, corners)]
        is_elsewhere = (one != tuple(other) for one, other in zip(found, recorded[[0, -1], :2].tolist()))
        return len(recorded) != math.prod(self._grid) or all(is_elsewhere)

    def _list_chunks(self, dataset: h5py.Dataset, file_size: int) -> Array:
        """Offset, stored size and filter mask of each chunk. The size is 0 for one that was never written."""
        places = np.zeros((math.prod(self._grid), 3), np.int64)
        found: list[int] = []
        dataset.id.chunk_iter(lambda c: found.extend((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset)))
        if not found:
            return places
        table = np.array(found, np.uint64).astype(np.int64).reshape(-1, 3 + len(self.shape))
        offset, size, _, *corner = table[0].tolist()
        if block := dataset.file.userblock_size:  # whether offsets count it depends on the HDF5 version
            stored = dataset.id.read_direct_chunk(tuple(corner))[1]
            table[:, 0] += 0 if self._read(size, offset) == stored else block
        if table.min() < 0 or table[:, :2].max() > file_size or table[:, :2].sum(axis=1).max() > file_size:
            raise FileError(f"{self._where} has chunks outside the file, which is truncated or damaged.")
        # A file may be set to leave the chunks at its edges unfiltered, and h5py has no way to ask.
        seems_unfiltered = (table[:, 1] == self._chunk_bytes) & (table[:, 3:] + self._chunks > self.shape).any(axis=1)
        if self.layout.filters and seems_unfiltered.any():
            raise DoubtfulChunksError
        table = table[(table[:, 3:] < self.shape).all(axis=1)]
        places[np.ravel_multi_index(tuple((table[:, 3:] // self._chunks).T), self._grid)] = table[:, :3]
        return places

    @property
    def complete(self) -> bool:
        return bool(self._places[:, 1].all())

    def reading_by(self, read: Callable[[int, int], bytes], whole_bytes: int) -> ChunkedReader | None:
        """A reader for `piece` that holds no descriptor, as one part of a dataset of `whole_bytes`."""
        reader = shallow_copy(self)
        reader._read, reader._fits = read, whole_bytes <= CACHE_BYTES
        return reader if self._whole_rows else None

    def request(self, starts: Array, stops: Array, is_urgent: bool) -> set[Arrival]:
        """Starts fetching the chunks of these ranges of bytes."""
        return self._request(touched(starts, stops, self._chunk_bytes), is_urgent)

    def _request(self, numbers: Any, is_urgent: bool = True) -> set[Arrival]:
        if self._remote is None:
            return set()
        offsets, sizes = self._places[np.asarray(numbers, np.int64), :2].T
        return pages.request(self._remote.address + offsets, self._remote.address + offsets + sizes, is_urgent)

    def _fetch(self, numbers: Iterable[int]) -> None:
        if self._remote:
            wait_for(self._request(list(numbers)))

    def piece(self, start: int, stop: int) -> Any:
        """Bytes `start:stop`, as a buffer."""
        return _piece(start, stop, self._chunk_bytes, lambda number: memoryview(self._chunk(number, self._fits)))

    def _chunk(self, number: int, keep: bool = True) -> Any:
        key = (self._serial, number)
        chunk = cache.chunks.get(key)
        if chunk is None:
            offset, size, skipped = self._places[number].tolist()
            if not size:
                return np.full(self._chunks, self._fill, self.dtype).tobytes()
            stored = self._read(size, offset)
            if self._hashes is not None and short_hash(stored) != self._hashes.item(number):
                if self._remote:  # perhaps it was damaged only on its way here
                    pages.forget(self._remote.path)
                if short_hash(stored := self._read(size, offset)) != self._hashes.item(number):
                    raise DamagedBlockError(self._where, f"chunk {number} fails")
            try:
                chunk = decode_chunk(stored, self.layout.filters, skipped, self._chunk_bytes, self.dtype.itemsize)
            except DECODE_ERRORS as error:
                raise FileError(f"{self._where}: chunk {number} is damaged ({error}).") from error
            if keep and self.layout.filters:
                cache.add(key, chunk)
        return chunk

    def block(self, wanted: Sequence[Wanted]) -> Array:
        result = buffers.empty([len(positions) for positions in wanted], self.dtype)
        strides = [math.prod(self._grid[axis + 1 :]) for axis in range(len(wanted))]
        overlaps = list(itertools.product(*map(_overlaps, wanted, self._chunks, strides)))
        self._fetch(sum(number for number, _, _ in overlap) for overlap in overlaps)
        only_slices = all(isinstance(positions, range) for positions in wanted)
        keep = result.nbytes < CACHE_BYTES // 4  # a large read would only push out what small ones use again

        def copy(overlap: tuple[tuple[int, Any, slice], ...]) -> None:
            numbers, inside, target = zip(*overlap)
            chunk: Array = np.ndarray(self._chunks, self.dtype, self._chunk(sum(numbers), keep))
            if only_slices:
                result[target] = chunk[inside]
                return
            for axis, positions in enumerate(inside):
                chunk = chunk[(slice(None),) * axis + (positions,)]
            result[target] = chunk

        spread(copy, overlaps, self.is_worth_threads)
        return result

    def take(self, rows: Array) -> Array:
        if not self._whole_rows or not len(rows):
            return super().take(rows)
        self._fetch(rows if self._chunks[0] == 1 else ())
        if self._chunks[0] == 1 and self._chunk_bytes < THREADED_CHUNK_BYTES:
            joined = bytearray().join([self._chunk(row, self._fits) for row in rows.tolist()])
            return np.ndarray((len(rows), *self.shape[1:]), self.dtype, joined)
        if self._chunks[0] == 1:  # each chunk is a row, and is copied while it is still in the core's cache
            result = buffers.empty((len(rows), self._chunk_bytes), np.dtype(np.uint8))

            def copy(position: int) -> None:
                result[position].data[:] = self._chunk(int(rows[position]), self._fits)

            spread(copy, range(len(rows)), self.is_worth_threads)
            return np.ndarray((len(rows), *self.shape[1:]), self.dtype, result)
        return self.windows(rows * self.row_size, self.row_size).reshape(len(rows), *self.shape[1:])

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        if not self._whole_rows:
            return super().pieces(starts, stops)
        size = self._chunk_bytes
        ranges = list(zip((starts * self.dtype.itemsize).tolist(), (stops * self.dtype.itemsize).tolist()))
        numbers = list({n for start, stop in ranges if stop > start for n in range(start // size, -(-stop // size))})
        self._fetch(numbers)
        chunks = {
            n: memoryview(chunk)
            for n, chunk in zip(
                numbers,
                spread(partial(self._chunk, keep=self._fits or len(ranges) == 1), numbers, self.is_worth_threads),
            )
        }
        return [_piece(start, stop, size, chunks.__getitem__) for start, stop in ranges]


def _piece(start: int, stop: int, size: int, chunk: Callable[[int], memoryview]) -> Any:
    """Bytes `start:stop` of chunks of `size` bytes that lie end to end."""
    first, skipped = divmod(start, size)
    if 0 < stop - start <= size - skipped:
        return chunk(first)[skipped : skipped + stop - start]
    touched = range(first, -(-stop // size)) if stop > start else ()
    return b"".join([chunk(n)[max(start - n * size, 0) : stop - n * size] for n in touched])


def _overlaps(positions: Wanted, step: int, stride: int) -> list[tuple[int, Any, slice]]:
    """For each chunk touched on one axis: its share of the chunk number, the positions in it, and where they go."""
    found = []
    done = 0
    while done < len(positions):
        first = int(positions[done])
        origin = first // step * step
        inside: Any
        if isinstance(positions, range):
            count = min(len(positions) - done, len(range(first, origin + step, positions.step)))
            inside = slice(first - origin, positions[done + count - 1] - origin + 1, positions.step)
        else:
            count = int(np.searchsorted(positions, origin + step)) - done
            inside = positions[done : done + count] - origin
        found.append((first // step * stride, inside, slice(done, done + count)))
        done += count
    return found
