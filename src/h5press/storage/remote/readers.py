"""Datasets of an object."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5press.storage.files import Array, FileRef, hdf5_errors
from h5press.storage.hashes import Hashes
from h5press.storage.locate import Layout
from h5press.storage.readers import H5pyReader, Reader
from h5press.storage.remote.objects import RemoteFile
from h5press.storage.remote.pages import pages, wait_for
from h5press.storage.remote.pieces import Extent
from h5press.storage.selection import Wanted

_AHEAD_BYTES = 48 << 20


class RangedReader(Reader):
    """Of a contiguous dataset."""

    def __init__(self, file: RemoteFile, key: str, layout: Layout, hashes: Hashes | None) -> None:
        super().__init__(layout)
        self._nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.address = pages.address_of(Extent(file.path, file.tag, layout.offset or 0, self._nbytes, key, hashes))

    def _addresses(self, elements: Any) -> Any:
        return self.address + elements * self.dtype.itemsize

    def block(self, wanted: Sequence[Wanted]) -> Array:
        """As windows over the last axes, which are wanted without gaps."""
        starts, size, listed = np.zeros(1, np.int64), 1, len(wanted)
        while listed and isinstance(part := wanted[listed - 1], range) and part.step == 1:
            starts, size, listed = starts + part.start * size, size * len(part), listed - 1
            if len(part) < self.shape[listed]:
                break
        for axis in reversed(range(listed)):
            along = np.asarray(wanted[axis]) * math.prod(self.shape[axis + 1 :])
            starts = np.add.outer(along, starts).reshape(-1)
        return self.windows(starts, size).reshape([len(part) for part in wanted])

    def take(self, rows: Array) -> Array:
        return self.windows(rows * self.row_size, self.row_size).reshape(len(rows), *self.shape[1:])

    def flat(self, start: int, stop: int) -> Array:
        return pages.read(self._addresses(start), self._addresses(stop)).view(self.dtype)

    def in_passing(self, start: int, stop: int) -> Array:
        if start * self.dtype.itemsize % (_AHEAD_BYTES // 4) < (stop - start) * self.dtype.itemsize:
            first = self._addresses(np.array([start]))
            pages.request(first, np.minimum(first + _AHEAD_BYTES, self.address + self._nbytes))
        return self.flat(start, stop)

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        return pages.pieces(self._addresses(starts), self._addresses(stops))

    def windows(self, starts: Array, size: int) -> Array:
        taken = pages.take(self._addresses(starts), size * self.dtype.itemsize)
        return np.ndarray((len(starts), size), self.dtype, taken)


class FetchingH5pyReader(H5pyReader):
    """Fetches the chunks that a read touches, all at once. Listing every chunk would take a request for each 64."""

    def __init__(self, ref: FileRef, file: RemoteFile, key: str, layout: Layout) -> None:
        super().__init__(ref, key, layout, ())
        self._file = file

    def block(self, wanted: Sequence[Wanted]) -> Array:
        with hdf5_errors(self._where):
            dataset, steps = self._dataset.id, self._dataset.chunks or ()
            corners = [(np.unique(np.asarray(part) // step) * step).tolist() for part, step in zip(wanted, steps)]
            chunks = map(dataset.get_chunk_info_by_coord, itertools.product(*corners)) if steps else ()
            found = [(chunk.byte_offset, chunk.byte_offset + chunk.size) for chunk in chunks if chunk.size]
        starts, stops = np.array(found, np.uint64).clip(0, self._file.size).astype(np.int64).reshape(-1, 2).T
        wait_for(pages.request(self._file.address + starts, self._file.address + stops))
        return super().block(wanted)
