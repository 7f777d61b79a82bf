"""Flat ranges of many arrays, read in one step where the arrays allow it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from h5press.storage.arrays import StoredArray
from h5press.storage.chunked import ChunkedReader
from h5press.storage.files import Array
from h5press.storage.memory import Memory, shared_map
from h5press.storage.remote.pages import Arrival, pages
from h5press.storage.threads import overlap


def _common(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """NumPy would make floats of signed and unsigned integers."""
    if len(dtypes) != 1 and all(dtype.kind in "biu" for dtype in dtypes):
        return np.dtype(np.int64)
    return np.result_type(*dtypes)


def _windows_of(array: StoredArray, starts: Array, size: int) -> Array:
    return array.read(lambda reader: reader.windows(starts, size))


class JoinedArrays:
    """`owners` are positions among the arrays, and `starts` count elements from the start of each."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        self._arrays = arrays
        self.dtype = _common({array.dtype.newbyteorder("=") for array in arrays})

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedArrays, (self._arrays,)

    @cached_property
    def _mapped(self) -> tuple[Memory, Array, Array] | None:
        """With each array's file and address."""
        numbers = {file: number for number, file in enumerate(dict.fromkeys(array.file for array in self._arrays))}
        if any(array.layout.offset is None for array in self._arrays) or len({a.dtype for a in self._arrays}) > 1:
            return None
        local = shared_map([file.path for file in numbers], [file.identity.size for file in numbers])
        if local is None and not all(file.is_remote for file in numbers):
            return None
        memory, files = Memory(local), [numbers[array.file] for array in self._arrays]
        addresses = overlap(lambda pair: memory.address_of(*pair), list(zip(files, self._arrays)), memory.is_remote)
        return memory, np.array(files), np.array(addresses)

    def fetch(self, owners: Array, starts: Array, stops: Array) -> set[Arrival]:
        """Starts bringing these ranges from a bucket."""
        if self._mapped and self._mapped[0].is_remote:
            addresses, width = self._mapped[2][owners], self._arrays[0].dtype.itemsize
            return pages.request(addresses + starts * width, addresses + stops * width, is_urgent=False)
        arrivals = set()
        for owner in np.unique(owners).tolist():
            array, own = self._arrays[owner], owners == owner
            if isinstance(reader := array.reader(array.file.open()), ChunkedReader):
                arrivals |= reader.request(starts[own] * array.dtype.itemsize, stops[own] * array.dtype.itemsize, False)
        return arrivals

    def windows(self, owners: Array, starts: Array, size: int) -> Array:
        """Ranges of one size, as the rows of a new array."""
        if len(self._arrays) == 1:
            return _windows_of(self._arrays[0], starts, size)
        if self._mapped is None:
            found = np.empty((len(starts), size), self.dtype)
            for owner in np.unique(owners).tolist():
                own = owners == owner
                found[own] = _windows_of(self._arrays[owner], starts[own], size)
            return found
        (memory, files, addresses), dtype = self._mapped, self._arrays[0].dtype
        touched, addresses, width = files[owners], addresses[owners] + starts * dtype.itemsize, size * dtype.itemsize
        memory.check(touched)
        found = np.ndarray((len(starts), size), dtype, memory.values(addresses, width))
        memory.check(touched)
        return found

    def flat(self, owner: int, start: int, stop: int) -> Array:
        if self._mapped is None:
            return self._arrays[owner].flat(start, stop)
        (memory, files, addresses), dtype = self._mapped, self._arrays[owner].dtype
        edges = addresses[owner] + np.array([[start], [stop]]) * dtype.itemsize
        memory.check(files[owner : owner + 1])
        found = np.frombuffer(bytearray(memory.pieces(*edges)[0]), dtype)
        memory.check(files[owner : owner + 1])
        return found
