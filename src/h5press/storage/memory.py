"""The datasets of many files at addresses in one memory, whether the files are on a disk or in a bucket."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from h5press.errors import is_url
from h5press.storage.arrays import StoredArray
from h5press.storage.chunked import ChunkedReader
from h5press.storage.contiguous import CheckingReader, Prefetcher
from h5press.storage.files import Array
from h5press.storage.maps import JoinedMap
from h5press.storage.remote.pages import pages
from h5press.storage.remote.readers import RangedReader


class Memory:
    """For one column, or one stream of tokens. Files are known by their numbers, and address 0 reads as zeros."""

    def __init__(self, local: JoinedMap | None) -> None:
        self.is_remote, self._local, self._source = local is None, local, local or pages
        self._prefetcher = local and Prefetcher(local)
        self.take = self._source.take
        """Without asking the disk ahead, which is not worth it for an index."""

    def address_of(self, number: int, array: StoredArray) -> int | None:
        """None unless it is contiguous."""
        if array.layout.offset is None:
            return None
        reader = array.reader(array.file.open())
        if self._local is None:
            assert isinstance(reader, RangedReader)
            return reader.address
        self._local.add(number, array.file)
        address: int = self._local.starts.item(number) + array.layout.offset
        self._local.unchecked.add(address, reader.blocks if isinstance(reader, CheckingReader) else None)
        return address

    def chunk_reader(self, number: int, array: StoredArray, whole_bytes: int) -> ChunkedReader | None:
        """One that holds no descriptor, for a part of a dataset of `whole_bytes`."""
        if not isinstance(reader := array.reader(array.file.open()), ChunkedReader):
            return None
        if self._local is None:
            return reader.reading_by(array.file.open().raw.pread, whole_bytes)
        self._local.add(number, array.file)
        return reader.reading_by(partial(self._local.read, number), whole_bytes)

    def values(self, addresses: Array, width: int) -> Array:
        if self._prefetcher and self._prefetcher.due():
            self._prefetcher.prepare(addresses, addresses + width)
        return self.take(addresses, width)

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        if self._prefetcher and self._prefetcher.due():
            self._prefetcher.prepare(starts, stops)
        return self._source.pieces(starts, stops)

    def check(self, numbers: Array) -> None:
        if self._local:
            self._local.check(numbers)


def shared_map(paths: Sequence[str], sizes: Sequence[int]) -> JoinedMap | None:
    """None for objects, which need none."""
    return None if any(map(is_url, paths)) else JoinedMap.of(sizes)
