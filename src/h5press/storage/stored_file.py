"""A file that lies among the bytes of a dataset, for decoders that read only what they need."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from h5press.errors import H5pressError
from h5press.storage.arrays import StoredArray

_READ_BYTES = 32 << 10


@contextmanager
def stored_file(array: StoredArray, first: int, size: int) -> Iterator[BinaryIO]:
    raw = _StoredFile(array, first, size)
    try:
        yield io.BufferedReader(raw, _READ_BYTES)
    finally:
        if raw.failure:
            raise raw.failure


class _StoredFile(io.RawIOBase):
    """It keeps an error to itself, since libsndfile would take it for the end."""

    failure: Exception | None = None

    def __init__(self, array: StoredArray, first: int, size: int) -> None:
        self._array, self._first, self._size, self._at = array, first, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, count = self._first + self._at, max(0, min(len(buffer), self._size - self._at))
        try:
            buffer[:count] = self._array.flat(start, start + count).data if count else b""
        except (H5pressError, OSError) as error:
            self.failure = error
            return 0
        self._at += count
        return count

    def readall(self) -> bytes:
        self.readinto(rest := bytearray(max(0, self._size - self._at)))
        return bytes(rest)
