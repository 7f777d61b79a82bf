"""A table's text, decompressed to its very end, and with no line too long to hold."""

import gzip
import io
from collections.abc import Generator
from functools import partial
from typing import Any

import zstandard

from h5press.errors import DataError
from h5press.sources.base import shown_path
from h5press.sources.inputs import local_path

MOST_LINE_BYTES = 128 << 20
_BLOCK_BYTES = 1 << 16
_ZSTD_BLOCK_BYTES = 2 << 10  # which can stand for 64 MiB, and the decompressor takes no limit


def _zstd_blocks(path: str) -> Generator[bytes, None, None]:
    """The library's own reader takes the end of the file for the end of a frame."""
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
    with open(local_path(path), "rb") as file:
        for data in iter(partial(file.read, _ZSTD_BLOCK_BYTES), b""):
            while data:
                frame = frame or decompressor.decompressobj()
                yield frame.decompress(data)
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it is cut short")


def _plain_blocks(path: str) -> Generator[bytes, None, None]:
    with (gzip.open if path.lower().endswith(".gz") else open)(local_path(path), "rb") as file:
        yield from iter(partial(file.read, _BLOCK_BYTES), b"")


class _Bytes(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path = path
        self._blocks = (_zstd_blocks if path.lower().endswith(".zst") else _plain_blocks)(path)
        self._waiting = memoryview(b"")
        self._line_bytes = self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._waiting = self._waiting or memoryview(next(filter(None, self._blocks), b""))
        data, self._waiting = bytes(self._waiting[: len(buffer)]), self._waiting[len(buffer) :]
        self._line_bytes = 0 if b"\n" in data or b"\r" in data else self._line_bytes + len(data)
        if self._line_bytes > MOST_LINE_BYTES:
            raise DataError(
                f"{shown_path(self._path)} has a line of more than {MOST_LINE_BYTES >> 20} MiB, which is the limit. "
                "Put each row on a line of its own, and large values in files that the rows name."
            )
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)

    def close(self) -> None:
        self._blocks.close()
        super().close()


class TableText(io.TextIOWrapper):
    """`source.count` is the number of bytes that have been read."""

    def __init__(self, path: str, encoding: str) -> None:
        self.source = _Bytes(path)
        super().__init__(io.BufferedReader(self.source, _BLOCK_BYTES), encoding, newline="")
