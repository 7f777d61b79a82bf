"""Flat ranges of many arrays, read in one step where the arrays allow it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from h5press.storage.arrays import StoredArray
from h5press.storage.contiguous import Prefetcher
from h5press.storage.files import Array
from h5press.storage.maps import JoinedMap


class JoinedArrays:
    """`owners` are positions among the arrays, and `starts` count elements from the start of each."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        self._arrays = arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedArrays, (self._arrays,)

    @cached_property
    def _mapped(self) -> tuple[JoinedMap, Prefetcher, Array, Array] | None:
        """With each array's file and address."""
        numbers = {file: number for number, file in enumerate(dict.fromkeys(array.file for array in self._arrays))}
        offsets = [array.layout.offset for array in self._arrays]
        if None in offsets or len({array.dtype for array in self._arrays}) > 1:
            return None
        if (memory := JoinedMap.of([file.identity.size for file in numbers])) is None:
            return None
        for file, number in numbers.items():
            memory.add(number, file)
        files = np.array([numbers[array.file] for array in self._arrays])
        return memory, Prefetcher(memory), files, memory.starts[files] + np.array(offsets)

    def windows(self, owners: Array, starts: Array, size: int) -> Array:
        """Ranges of one size, as the rows of a new array."""
        if len(self._arrays) == 1:
            return self._arrays[0].read(lambda reader: reader.windows(starts, size))
        if self._mapped is None:
            found = np.empty((len(starts), size), np.int64)
            for owner in np.unique(owners).tolist():
                own = owners == owner
                found[own] = JoinedArrays([self._arrays[owner]]).windows(owners[own], starts[own], size)
            return found
        (memory, prefetcher, files, addresses), dtype = self._mapped, self._arrays[0].dtype
        touched, addresses, width = files[owners], addresses[owners] + starts * dtype.itemsize, size * dtype.itemsize
        memory.check(touched)
        if prefetcher.due():
            prefetcher.prepare(addresses, addresses + width)
        found = np.ndarray((len(starts), size), dtype, memory.take(addresses, width))
        memory.check(touched)
        return found

    def flat(self, owner: int, start: int, stop: int) -> Array:
        if self._mapped is None:
            return self._arrays[owner].flat(start, stop)
        (memory, _, files, addresses), dtype = self._mapped, self._arrays[owner].dtype
        memory.check(files[owner : owner + 1])
        found: Array = np.frombuffer(
            memory.random_map, dtype, stop - start, addresses[owner] + start * dtype.itemsize
        ).copy()
        memory.check(files[owner : owner + 1])
        return found
