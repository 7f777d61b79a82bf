"""An object as a file that h5py can read."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5press.storage.hashes import BLOCK_BYTES
from h5press.storage.remote.pages import pages, wait_for
from h5press.storage.remote.pieces import Extent

_HEADER_BYTES = 8192


class RemoteFile(io.RawIOBase):
    """Its two ends and its `headers` are fetched at once. h5py would fetch them in turn, under a lock for all files."""

    def __init__(self, url: str, tag: int, size: int, headers: Sequence[int]) -> None:
        self.path, self.tag, self.size = url, tag, size
        self.address, self._position = pages.address_of(Extent(url, tag, 0, size)), 0
        ranges = [(0, 1), (size - BLOCK_BYTES // 2, size), *((at, at + _HEADER_BYTES) for at in headers)]
        wait_for(pages.request(*(self.address + np.array(ranges).clip(0, size).T)))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self.size if whence == os.SEEK_END else self._position if whence else 0)
        return self._position

    def pread(self, size: int, offset: int) -> bytes:
        start, stop = (self.address + min(edge, self.size) for edge in (offset, offset + size))
        return b"".join(pages.parts([start], [stop])[0])

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.pread(len(target), self._position)
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
