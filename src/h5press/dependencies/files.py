"""Tells whether files have changed: by their status and, where that differs, by their content."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from h5press.errors import DataError, is_machine_fault
from h5press.sources.inputs import LOCAL, Files, stamp_files
from h5press.storage.files import Array, beside


def hash_files(paths: Sequence[str], trusted_stamp: int = 0, store: Files = LOCAL) -> int:
    """0, which matches nothing, if a file cannot be read. With a stamp, many rows of one file hash it once."""
    return (_hash_once if trusted_stamp else _hash_once.__wrapped__)(tuple(paths), trusted_stamp, weakref.ref(store))


@lru_cache(1024)
def _hash_once(paths: tuple[str, ...], _stamp: int, held: weakref.ref[Files]) -> int:
    hasher, store = xxh3_64(), held() or LOCAL
    try:
        for path in paths:
            with store.open(path) as file:
                while block := file.read(1 << 18):
                    hasher.update(block)
                hasher.update(file.tell().to_bytes(8))
    except (OSError, DataError) as error:
        if is_machine_fault(error):
            raise
        return 0
    return hasher.intdigest()


class Touched:
    """The content of files whose stamps the pack does not have, kept beside it so that each is hashed only once."""

    def __init__(self, output: Path) -> None:
        self._path = beside(output, "stamps")
        self._earlier: dict[int, int] = {}
        self._current: dict[int, int] = {}
        with suppress(OSError, ValueError):
            self._earlier = dict(np.fromfile(self._path, "<u8").reshape(-1, 2).tolist())

    def get(self, stamp: int) -> int:
        """0 if it is not known."""
        return self.remember(stamp, self._earlier.get(stamp, 0))

    def remember(self, stamp: int, content: int) -> int:
        if stamp and content:
            self._current[stamp] = content
        return content

    def content(self, path: str) -> int:
        stamp, is_trusted = stamp_files([path])
        stamp = xxh3_64_intdigest(os.fsencode(path), stamp) if is_trusted else 0
        return self.get(stamp) or self.remember(stamp, hash_files([path]))

    def save(self, published: Array | None) -> None:
        """It only saves time, so failing to write it is no failure."""
        pairs = np.array(list(self._current.items()), "<u8").reshape(-1, 2)
        if len(pairs) and published is not None:
            pairs = pairs[~np.isin(pairs[:, 0], published["stamp"])]
        with suppress(OSError):
            if not len(pairs):
                self._path.unlink()
            elif self._current != self._earlier:
                pairs.tofile(self._path)
