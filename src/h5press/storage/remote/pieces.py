"""Brings stretches of an object to this machine: from the cache, or else from the store, checked."""

import ctypes
import math
import mmap
import os
import re
import shutil
import time
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_hexdigest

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
    def has_block_hashes(self) -> bool:
        return self.hashes is not None and self.hashes.size == BLOCK_BYTES

    @property
    def name(self) -> str:
        """Bytes that were fetched unchecked are never taken for checked ones."""
        known = b"" if self.hashes is None else self.hashes.values.tobytes()
        return xxh3_64_hexdigest(repr(self[1:4]).encode() + known)


class Piece(NamedTuple):
    """Whole blocks of an extent, from the block `first`. Without a `path`, it is in memory alone."""

    first: int
    data: memoryview
    path: str | None
    was_fetched: bool = False

    @property
    def stop(self) -> int:
        return self.first - (-len(self.data) // BLOCK_BYTES)

    @property
    def address(self) -> int:
        return int(np.frombuffer(self.data, np.uint8).ctypes.data)


class _Name(NamedTuple):
    """Of a file in the cache: its blocks, and a hash where the pack has none for them."""

    first: int
    stop: int
    own_hash: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


_NAME = re.compile("([0-9]+)-([0-9]+)-([0-9]+)")
_LISTING_SECONDS, _MOST_LISTINGS = 5.0, 4096
_listings: dict[str, tuple[float, list[_Name]]] = {}


def _folder_of(url: str) -> str:
    return f"{cache.fetched_folder()}/{xxh3_128_hexdigest(url.encode(errors='surrogatepass'))}"


def discard(url: str) -> None:
    shutil.rmtree(_folder_of(url), ignore_errors=True)


def _mapped(descriptor: int, size: int) -> memoryview:
    """Python's own map would hold a descriptor."""
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * (1 << 32)).from_address(address)  # ctypes keeps a type for each length for ever
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")[:size].toreadonly()


def _listing(folder: str, is_urgent: bool) -> list[_Name]:
    """A listing gives up the GIL for each name, so fetching ahead makes do with a recent one."""
    listed_at, names = _listings.get(folder, (-math.inf, []))
    if is_urgent or time.monotonic() > listed_at + _LISTING_SECONDS:
        if len(_listings) > _MOST_LISTINGS:
            _listings.clear()
        names = []
        with suppress(OSError):
            found = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
            names = [_Name(int(name[1]), int(name[2]), int(name[3])) for name in found]
        _listings[folder] = time.monotonic(), names
    return names


def _opened(path: str, block: int | None) -> memoryview:
    """All of it, mapped, or a copy of one block."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if block is not None:
            return memoryview(os.pread(descriptor, BLOCK_BYTES, block * BLOCK_BYTES))
        return _mapped(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def _cached(extent: Extent, folder: str, names: list[_Name], first: int, stop: int) -> list[Piece]:
    """Each is checked again, so nothing need be synced. Of a neighbour, only the block that it shares is taken."""
    found = []
    for name in [name for name in names if name.first < stop and name.stop > first]:
        with suppress(OSError):
            path, start = f"{folder}/{name}", max(name.first, first)
            if extent.has_block_hashes and min(name.stop, stop) - start == 1:
                piece = Piece(start, _opened(path, start - name.first), path)
            else:
                piece = Piece(name.first, _opened(path, None), path)
            if _is_whole(extent, piece, name.own_hash):
                found.append(piece)
                os.utime(path)
            else:
                os.unlink(path)
    return sorted(found, key=lambda piece: piece.first)


def _own_hash(extent: Extent, data: bytes | memoryview) -> int:
    return 0 if extent.has_block_hashes else xxh3_64_intdigest(data)


def _is_whole(extent: Extent, piece: Piece, own_hash: int) -> bool:
    if extent.hashes and extent.has_block_hashes:
        try:
            extent.hashes.check(piece.first * BLOCK_BYTES, piece.data, "")
        except DamagedBlockError:
            return False
    return len(piece.data) > 0 and _own_hash(extent, piece.data) == own_hash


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


def _fetched(extent: Extent, folder: str, first: int, stop: int) -> Piece:
    step = extent.hashes.size if extent.hashes else BLOCK_BYTES
    start, end = first * BLOCK_BYTES // step * step, min(-(-stop * BLOCK_BYTES // step) * step, extent.size)
    try:
        data = _fetch(extent, start, end)
    except DamagedBlockError:  # perhaps only on its way here
        data = _fetch(extent, start, end)
    name = _Name(start // BLOCK_BYTES, -(-end // BLOCK_BYTES), _own_hash(extent, data))
    with suppress(OSError):
        cache.store(f"{folder}/{name}", data)
        _listings.get(folder, (0, []))[1].append(name)
    return Piece(name.first, memoryview(data), None, True)


def bring(extent: Extent, name: str, first: int, stop: int, is_urgent: bool) -> list[Piece]:
    """Pieces that cover these blocks of one zone. `name` is the extent's."""
    folder = f"{_folder_of(extent.url)}/{name}-{first // ZONE_BLOCKS}"
    pieces = _cached(extent, folder, _listing(folder, is_urgent), first, stop)
    for start, end in [(piece.first, piece.stop) for piece in pieces] + [(stop, stop)]:
        if first < start:
            pieces.append(_fetched(extent, folder, first, start))
        first = max(first, end)
    return pieces
