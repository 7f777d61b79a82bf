"""Brings stretches of an object to this machine: from the cache, or else from the store, checked."""

import ctypes
import mmap
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from h5press.errors import FileError
from h5press.storage import cache
from h5press.storage.hashes import BLOCK_BYTES, DamagedBlockError, Hashes
from h5press.storage.remote import buckets

ZONE_BLOCKS = 1024
"""No piece crosses a multiple of this, and each such zone has its own folder, so that a listing stays short."""

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.mmap.restype = ctypes.c_void_p
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Extent(NamedTuple):
    """Bytes of an object. `tag` stands for its ETag, and is 0 for a file of a folder pack, which never changes."""

    url: str
    tag: int
    offset: int
    size: int
    key: str = ""
    hashes: Hashes | None = None

    @property
    def name(self) -> str:
        """Bytes that were fetched unchecked are never taken for checked ones."""
        known = b"" if self.hashes is None else self.hashes.values.tobytes()
        return xxh3_64_hexdigest(repr(self[1:4]).encode() + known)


class Piece(NamedTuple):
    """Whole blocks of an extent, from the block `first`. Without a `path`, it is in memory alone."""

    first: int
    data: memoryview
    path: Path | None
    was_fetched: bool = False

    @property
    def stop(self) -> int:
        return self.first - (-len(self.data) // BLOCK_BYTES)

    @property
    def address(self) -> int:
        return int(np.frombuffer(self.data, np.uint8).ctypes.data)


def _folder_of(url: str) -> Path:
    return cache.fetched_folder() / xxh3_128_hexdigest(url.encode(errors="surrogatepass"))


def discard(url: str) -> None:
    shutil.rmtree(_folder_of(url), ignore_errors=True)


def _mapped(path: Path) -> memoryview:
    """Python's own map would hold a descriptor."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    memory = (ctypes.c_ubyte * (1 << 32)).from_address(address)  # ctypes keeps a type for each length for ever
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")[:size].toreadonly()


def _cached(folder: Path, first: int, stop: int) -> list[Piece]:
    """A file's name has its blocks and its hash, so nothing need be synced: a damaged one is found out here."""
    found = []
    with suppress(OSError):
        for name in (name for name in os.listdir(folder) if name[0] != "."):
            with suppress(OSError, ValueError):
                start, end, expected = name.split("-")
                if int(start) < stop and int(end) > first:
                    if xxh3_64_hexdigest(data := _mapped(folder / name)) != expected:
                        os.unlink(folder / name)
                        continue
                    found.append(Piece(int(start), data, folder / name))
                    os.utime(folder / name)
    return sorted(found, key=lambda piece: piece.first)


def _fetch(extent: Extent, start: int, stop: int) -> bytes:
    url, tag, offset, _, key, hashes = extent
    try:
        data = buckets.fetch(url, offset + start, offset + stop)
    except FileNotFoundError:
        raise FileError(
            f"{url} is missing. If its version has been pruned, open the pack again, and pin a version that a long "
            "run reads: h5press versions URL --pin. Otherwise run the pack again to repair it."
        ) from None
    except ConnectionError:
        _check_object(url, tag, offset + stop)  # a range beyond its end is an error too
        raise
    try:
        if len(data) != stop - start:
            _check_object(url, tag, offset + stop)
            raise ConnectionError(f"{url} cannot be fetched: {len(data):,} bytes came, of {stop - start:,}.")
        if hashes is not None:
            hashes.check(start, data, f"{url}: {key!r}")
        elif tag:
            _check_object(url, tag, 0)
    except DamagedBlockError:
        _check_object(url, tag, 0)
        raise
    return data


def _check_object(url: str, tag: int, least_size: int) -> None:
    status = buckets.status_of(url)
    if tag and status.tag != tag:
        raise FileError(f"{url} was replaced after it was opened, and the version being read is gone. Open it again.")
    if status.size < least_size:
        raise FileError(f"{url} is truncated: it ends before byte {least_size:,}. Run the pack again to repair it.")


def _fetched(extent: Extent, folder: Path, first: int, stop: int) -> Piece:
    step = extent.hashes.size if extent.hashes else BLOCK_BYTES
    start, end = first * BLOCK_BYTES // step * step, min(-(-stop * BLOCK_BYTES // step) * step, extent.size)
    try:
        data = _fetch(extent, start, end)
    except DamagedBlockError:  # perhaps only on its way here
        data = _fetch(extent, start, end)
    path = folder / f"{start // BLOCK_BYTES}-{-(-end // BLOCK_BYTES)}-{xxh3_64_hexdigest(data)}"
    with suppress(OSError):
        if cache.store(path, data):
            return Piece(start // BLOCK_BYTES, _mapped(path), path, True)
    return Piece(start // BLOCK_BYTES, memoryview(data), None, True)


def bring(extent: Extent, name: str, first: int, stop: int) -> list[Piece]:
    """Pieces that cover these blocks of one zone. `name` is the extent's."""
    folder = _folder_of(extent.url) / f"{name}-{first // ZONE_BLOCKS}"
    pieces = _cached(folder, first, stop)
    for start, end in [(piece.first, piece.stop) for piece in pieces] + [(stop, stop)]:
        if first < start:
            pieces.append(_fetched(extent, folder, first, start))
        first = max(first, end)
    return pieces
