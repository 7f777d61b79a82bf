"""Many files in one memory map, so that one NumPy index gathers from all of them."""

import ctypes
import fcntl
import mmap
import os
import sys
import termios
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from h5press.errors import FileError
from h5press.storage import buffers
from h5press.storage.files import Array, FileRef, Identity, RawFile
from h5press.storage.remote.pieces import libc
from h5press.storage.threads import THREADED_COPY_BYTES, spread
from h5press.storage.unchecked import Unchecked

_MOST_MAPPED_FILES = 16_000  # a process may have about 65,000 maps
_MAP_FIXED, _IN_MODIFY, _NO_EVENTS = 0x10, 0x2, bytes(4)
_STEP_BYTES = 256 << 10
_LOOK_SECONDS = 1.0


class JoinedMap:
    """Each file has its place from the start, and is mapped there when it is added. The first page reads as zeros.

    Python's own maps each hold a descriptor, and cannot be placed. These hold none, and keep the reader's lock.
    """

    def __init__(self, sizes: Array) -> None:
        self.starts = np.cumsum(np.r_[1, -(-sizes // mmap.PAGESIZE)]) * mmap.PAGESIZE
        self.random_map = mmap.mmap(-1, int(self.starts[-1]), mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.bytes = np.frombuffer(self.random_map, np.uint8)
        self.unchecked = Unchecked(self.random_map)
        self._files: dict[int, FileRef] = {}
        self._windows: dict[int, Array] = {}
        self._looked_at = time.monotonic()
        self._events: int = libc.inotify_init1(os.O_CLOEXEC) if sys.platform == "linux" else -1
        self._is_watched = self._events >= 0
        if self._is_watched:
            weakref.finalize(self, os.close, self._events).atexit = False

    @staticmethod
    def of(sizes: Sequence[int]) -> JoinedMap | None:
        """None for a single file, which has its own map, and beyond the limits on maps or on the address space."""
        with suppress(OSError):
            return JoinedMap(np.array(sizes)) if 1 < len(sizes) <= _MOST_MAPPED_FILES else None
        return None

    def add(self, number: int, file: FileRef) -> None:
        if number in self._files:
            return
        opened, start, size = file.open(), int(self.starts[number]), file.identity.size
        assert isinstance(opened.raw, RawFile)
        address, descriptor = self.bytes.ctypes.data + start, opened.raw.descriptor
        if libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.path)
        self.random_map.madvise(mmap.MADV_RANDOM, start, size)
        if self._is_watched and libc.inotify_add_watch(self._events, b"/proc/self/fd/%d" % descriptor, _IN_MODIFY) < 0:
            self._is_watched = False
        self._files[number] = file
        file.check()

    def check(self, numbers: Array) -> None:
        """Makes sure that nobody has written into these files.

        A look at each would cost more than the batch, so Linux is asked to tell of writes. It does not know of those
        by another host, so all files are also looked at now and then.
        """
        if (now := time.monotonic()) > self._looked_at + _LOOK_SECONDS:
            suspects = list(self._files)
        elif self._is_watched and fcntl.ioctl(self._events, termios.FIONREAD, _NO_EVENTS) == _NO_EVENTS:
            return
        else:
            suspects, now = np.unique(numbers).tolist(), self._looked_at
        for file in filter(None, map(self._files.get, suspects)):
            with suppress(FileNotFoundError):  # one that was replaced or removed stays mapped as it was
                found = Identity.of(os.stat(file.path))
                if found.inode == file.identity.inode and found != file.identity:
                    raise FileError(f"{file.path} was changed in place after it was opened. Open it again.")
        self._looked_at = now

    def read(self, number: int, size: int, offset: int) -> bytes:
        """As `os.pread` on one of the files."""
        start = self.starts.item(number) + offset
        if size > 2 * mmap.PAGESIZE:  # or a cold disk would be asked for one page at a time
            self.random_map.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)
        return self.random_map[start : start + size]

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        """Each range as a buffer, which the caller must copy."""
        if self.unchecked:
            self.unchecked.check(starts, stops)
        data = self.bytes.data
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]

    def take(self, addresses: Array, width: int) -> Array:
        """`width` bytes from each address, end to end, as a one-dimensional array."""
        if self.unchecked:
            self.unchecked.check(addresses, addresses + width)
        if (windows := self._windows.get(width)) is None:
            count = len(self.bytes) - width + 1
            windows = self._windows[width] = np.ndarray(count, f"V{width}", self.random_map, strides=(1,))
        if len(addresses) * width < THREADED_COPY_BYTES:
            return windows[addresses]
        taken, step = buffers.empty((len(addresses), width), np.dtype(np.uint8)), max(1, _STEP_BYTES // width)
        memory, starts = self.bytes, addresses.tolist()

        def copy(at: int) -> None:
            if step == 1:
                taken[at] = memory[starts[at] : starts[at] + width]
            else:
                taken[at : at + step] = windows[addresses[at : at + step], None].view(np.uint8)

        spread(copy, range(0, len(addresses), step))
        return taken.reshape(-1)
