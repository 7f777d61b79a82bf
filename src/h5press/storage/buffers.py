"""Large arrays from recycled memory. Fresh pages must be zeroed by the kernel, which costs more than filling them."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5press.storage.threads import THREADED_COPY_BYTES, spread

type Array = NDArray[Any]

_SMALLEST, _LARGEST = 16 << 20, 128 << 20  # malloc recycles what is smaller
_spare: deque[Array] = deque(maxlen=3)


@cache
def keep_freed_memory() -> None:
    """glibc gives memory back to the kernel once twice its largest freed block is unused, counting blocks to 32 MiB."""
    np.empty(31 << 20, np.uint8)


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`. The memory is used again only when the array, and every view or tensor of it, is gone."""
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(shape, dtype)
    memory = None
    with suppress(IndexError):
        for _ in range(len(_spare)):
            if len(spare := _spare.popleft()) == size:
                memory = spare
                break
            _spare.append(spare)
    memory = np.empty(size, np.uint8) if memory is None else memory
    lease = np.frombuffer(memory.data, dtype)  # by way of a memoryview, so that views refer to the lease
    weakref.finalize(lease, _spare.append, memory).atexit = False
    return lease.reshape(shape)


def joined_rows(rows: Sequence[Any], width: int) -> Array:
    """Large buffers of one size, end to end. They are copied outside the GIL."""
    joined = empty((len(rows), width), np.dtype(np.uint8))

    def copy(at: int) -> None:
        joined[at] = np.frombuffer(rows[at], np.uint8)

    spread(copy, range(len(rows)), joined.nbytes >= THREADED_COPY_BYTES)
    return joined.reshape(-1)
