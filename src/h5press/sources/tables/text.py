"""A table's text, decompressed to its very end, and with no line too long to hold."""

import codecs
import gzip
import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from compression import zstd
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from h5press.errors import DataError
from h5press.sources.base import shown_path
from h5press.sources.inputs import local_path
from h5press.storage.files import Array

MOST_LINE_BYTES = 128 << 20
_BLOCK_BYTES, _MOST_UNCUT_BYTES = 1 << 16, 32 << 20
_CAREFUL_ROWS, _CAREFUL_CHARACTERS = 4096, 1 << 20  # as Python values, text takes several times the room
_ANY_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}


def _blocks(path: str, size: int) -> Generator[bytes]:
    openers: dict[str, Any] = {"gz": gzip.open, "zst": partial(zstd.open, options=_ANY_WINDOW)}
    with openers.get(path.lower().rpartition(".")[2], open)(local_path(path), "rb") as file:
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
    def of(block: bytes, before: int) -> Lines:
        return Lines(io.TextIOWrapper(io.BytesIO(block), "utf-8", newline=""), before)

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number += 1
            self._characters += len(line)
            yield line

    def batched[T](self, rows: Iterable[tuple[int, T]]) -> Iterator[tuple[Sequence[int], list[T]]]:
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
