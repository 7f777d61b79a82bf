"""The hashes that stored bytes are checked against before they are used."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

from h5press.errors import FileError

BLOCK_BITS = 16
BLOCK_BYTES = 1 << BLOCK_BITS


def short_hash(data: Any) -> int:
    """The low half of XXH3-128, so that the checksums of segments can stand in for those of blocks."""
    return xxh3_128_intdigest(data) & (1 << 64) - 1


def hash_blocks(data: bytes | memoryview, size: int = BLOCK_BYTES) -> list[int]:
    view = memoryview(data)
    return [short_hash(view[at : at + size]) for at in range(0, len(view), size)]


def expand(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """The ranges that start there, end to end."""
    found: NDArray[Any] = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return found


def touched(starts: NDArray[Any], stops: NDArray[Any], size: int = BLOCK_BYTES) -> NDArray[Any]:
    """The blocks that these ranges of bytes lie in, with repeats."""
    first = starts // size
    return expand(first, ((stops - 1) // size - first + 1) * (stops > starts))


def stretches(numbers: NDArray[Any]) -> list[tuple[int, int]]:
    """Ascending numbers as ranges."""
    if not len(numbers):
        return []
    breaks = np.flatnonzero(np.diff(numbers) != 1)
    return list(zip(numbers[np.r_[0, breaks + 1]].tolist(), (numbers[np.r_[breaks, -1]] + 1).tolist()))


class DamagedBlockError(FileError):
    def __init__(self, where: str, what: str = "") -> None:
        advice = "Run h5press verify on the pack, and then pack it again to repair it."
        super().__init__(f"{where} is damaged: {what} its checksum. {advice}" if what else where)


class Hashes(NamedTuple):
    """Of one dataset. If it is contiguous, `values` has one for every `size` bytes. If it is chunked, they are
    each chunk's offset, size, filter mask and hash, and `size` is 0."""

    values: NDArray[Any]
    size: int

    def fit(self, nbytes: int, is_contiguous: bool) -> bool:
        return len(self.values) == -(-nbytes // self.size) and is_contiguous if self.size else not is_contiguous

    def check(self, start: int, data: bytes | memoryview, where: str) -> None:
        """`data` are whole blocks, from byte `start` of the dataset."""
        found = hash_blocks(data, self.size)
        for at, (one, other) in enumerate(zip(found, self.values[start // self.size :][: len(found)].tolist())):
            if one != other:
                raise DamagedBlockError(where, f"the block at byte {start + at * self.size:,} fails")


def scrambled(numbers: NDArray[Any]) -> NDArray[Any]:
    """Other numbers, one for one, in which each bit depends on all. Packs record them, so it must not change."""
    mixed = numbers + np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        mixed ^= mixed >> 32
        mixed *= np.uint64(0xD6E8FEB86659FD93)
    result: NDArray[Any] = mixed ^ mixed >> 32
    return result


def lookup(known: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """Where each wanted hash first is among the known ones, or -1. Zero matches nothing."""
    if not len(known):
        return np.full(len(wanted), -1)
    if len(known) == len(wanted) and known.all() and np.array_equal(known, wanted):
        return np.arange(len(known))
    order, asked = np.argsort(known), np.argsort(wanted)  # a search in order stays in the cache
    ordered = known[order]
    heads = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    found = np.empty(len(wanted), np.int64)
    firsts, nearest = np.minimum.reduceat(order, heads), np.searchsorted(ordered[heads][:-1], wanted[asked])
    found[asked] = firsts[nearest]
    return np.where((known[found] == wanted) & (wanted != 0), found, -1)
