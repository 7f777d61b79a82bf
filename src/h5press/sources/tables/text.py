"""A table's text, decompressed to its very end, and with no line too long to hold."""

import codecs
import gzip
import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import zstandard

from h5press.errors import DataError
from h5press.sources.base import shown_path
from h5press.sources.inputs import local_path
from h5press.storage.files import Array

T = TypeVar("T")
MOST_LINE_BYTES = 128 << 20
_BLOCK_BYTES, _MOST_UNCUT_BYTES = 1 << 16, 32 << 20
_CAREFUL_ROWS, _CAREFUL_CHARACTERS = 4096, 1 << 20  # as Python values, text takes several times the room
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


def _blocks(path: str, size: int) -> Generator[bytes, None, None]:
    """Of about that size, or larger."""
    if path.lower().endswith(".zst"):
        waiting, count = list[bytes](), 0
        for data in _zstd_blocks(path):
            waiting.append(data)
            if (count := count + len(data)) >= size:
                yield b"".join(waiting)
                waiting, count = [], 0
        yield b"".join(waiting)
        return
    with (gzip.open if path.lower().endswith(".gz") else open)(local_path(path), "rb") as file:
        yield from iter(partial(file.read, size), b"")


def blocks_of_rows(path: str, skipped: int, size: int, last_end: Callable[[bytes], int]) -> Iterator[bytes | None]:
    """Of UTF-8 text, after its mark and `skipped` bytes. `last_end` finds where a block's last whole row ends.

    Each block ends in a line feed. If no row's end can be found, None comes last.
    """
    rest = b""
    for number, data in enumerate(_blocks(path, size)):
        skipped += len(codecs.BOM_UTF8) * (not number and data.startswith(codecs.BOM_UTF8))
        data, skipped = rest + data[skipped:], max(0, skipped - len(data))
        if end := last_end(data):
            yield data[:end]
        if len(rest := data[end:]) > _MOST_UNCUT_BYTES:
            break
    if rest:
        yield rest + b"\n" if len(rest) <= _MOST_UNCUT_BYTES and last_end(rest + b"\n") > len(rest) else None


def has_lone_returns(block: bytes) -> bool:
    """Such a one ends a line too."""
    data = np.frombuffer(block, np.uint8)
    return b"\r" in block and bool((data.take(np.flatnonzero(data == ord("\r")) + 1) != ord("\n")).any())


def line_feeds(block: bytes) -> Array:
    return np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))


class Lines:
    """It counts the lines and the characters that have been taken."""

    def __init__(self, lines: Iterable[str], before: int) -> None:
        self._lines, self.number, self._characters = lines, before, 0

    @staticmethod
    def of(block: bytes, before: int) -> "Lines":
        return Lines(io.TextIOWrapper(io.BytesIO(block), "utf-8", newline=""), before)

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number += 1
            self._characters += len(line)
            yield line

    def batched(self, rows: Iterable[tuple[int, T]]) -> Iterator[tuple[Sequence[int], list[T]]]:
        """`rows` are made of these lines, and each comes after the number of its first."""
        rows = iter(rows)
        while True:
            batch, limit = [], self._characters + _CAREFUL_CHARACTERS
            for row in islice(rows, _CAREFUL_ROWS):
                batch.append(row)
                if self._characters > limit:
                    break
            if not batch:
                return
            lines, values = zip(*batch)
            yield lines, list(values)


class _Bytes(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path = path
        self._blocks = _blocks(path, _BLOCK_BYTES)
        self._waiting = memoryview(b"")
        self._line_bytes = 0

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
        return len(data)

    def close(self) -> None:
        self._blocks.close()
        super().close()


def open_text(path: str, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BufferedReader(_Bytes(path), _BLOCK_BYTES), encoding, newline="")
