"""Reads the files of a source, which may be objects in a bucket or members of an archive."""

import hashlib
import io
import os
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_64_intdigest

from h5press.errors import DataError, is_bucket_url, is_machine_fault
from h5press.format.types import MOST_VALUE_BYTES
from h5press.sources.archives import Member
from h5press.storage.index import new_name
from h5press.storage.remote.buckets import MOST_REQUESTS, Status, download, fetch_whole, list_objects, status_of

_MOST_AHEAD, _MOST_AHEAD_BYTES, _MOST_BEHIND = 4 * MOST_REQUESTS, 96 << 20, 4
_COARSEST_CLOCK_NS = 2_000_000_000
_copies: ContextVar[dict[str, str] | None] = ContextVar("copies", default=None)


def _check_size(size: int) -> None:
    if size > MOST_VALUE_BYTES:
        raise DataError(f"the file is larger than {MOST_VALUE_BYTES >> 30} GiB. Pack a volume with `arrays`")


class Files:
    """`listed` has each object as it was when it was listed, by URL. `prefixes` are those that were listed."""

    def __init__(self) -> None:
        self.listed: dict[str, Status] = {}
        self.members: dict[str, Member] = {}
        self._prefixes: tuple[str, ...] = ()
        self._ahead: dict[int, _ReadAhead] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ahead": {}}

    def list_below(self, prefix: str) -> None:
        if not f"{prefix}/".startswith(self._prefixes):
            self.listed |= list_objects(prefix)
            self._prefixes += (f"{prefix}/",)

    def status(self, url: str) -> Status:
        if url not in self.listed:
            if url.startswith(self._prefixes):
                raise FileNotFoundError(2, "No such object", url)
            self.listed[url] = status_of(url)
        return self.listed[url]

    def member(self, path: str) -> Member | None:
        return self.members.get(path if is_bucket_url(path) else os.path.normpath(path)) if self.members else None

    def is_on_disk(self, path: str) -> bool:
        return not is_bucket_url(path) and not self.member(path)

    def copy(self, path: str, target: str) -> None:
        if member := self.member(path):
            Path(target).write_bytes(member.read())
        else:
            download(path, target)

    @contextmanager
    def on_disk(self, path: str) -> Iterator[str]:
        """For a library that needs a path."""
        if self.is_on_disk(path):
            yield path
            return
        with tempfile.NamedTemporaryFile(
            suffix=".nii.gz" if path.lower().endswith(".nii.gz") else Path(path).suffix
        ) as copy:
            Path(copy.name).write_bytes(self.read(path))
            yield copy.name

    def exists(self, path: str) -> bool:
        if self.member(path):
            return True
        with suppress(FileNotFoundError):
            return bool(self.status(path)) if is_bucket_url(path) else os.path.exists(path)
        return False

    def open(self, path: str) -> BinaryIO:
        if member := self.member(path):
            _check_size(member.size)
            return io.BytesIO(member.read())
        if not is_bucket_url(path):
            return open(path, "rb", buffering=0)
        ahead = self._ahead.get(threading.get_ident())
        return io.BytesIO(ahead.get(path) if ahead else self.fetch(path))

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            _check_size(file.seek(0, io.SEEK_END))
            file.seek(0)
            return file.read()

    def fetch(self, url: str) -> bytes:
        """If the object is no longer the one that was listed, its entry changes, as a file's status would."""
        _check_size((listed := self.status(url)).size)
        data = fetch_whole(url, listed.size)
        is_proven = hashlib.md5(data, usedforsecurity=False).hexdigest() == listed.etag  # as most of S3's ETags are
        if not is_proven and status_of(url) != listed:
            self.listed[url] = Status(len(data), f"changed while it was fetched, {os.urandom(8).hex()}")
        return data

    @contextmanager
    def reading_ahead(self, paths: Iterable[str]) -> Iterator[None]:
        """Within it, this thread will read these in order. Objects are then fetched many at a time."""
        if not self.listed:
            yield
            return
        threads = ThreadPoolExecutor(MOST_REQUESTS, "h5press-fetch")
        urls, reader = [path for path in paths if path in self.listed], threading.get_ident()
        ahead = self._ahead[reader] = _ReadAhead(self, iter(urls), threads)
        try:
            yield
        finally:
            if self._ahead.get(reader) is ahead:  # an abandoned generator is closed late, and on any thread
                del self._ahead[reader]
            threads.shutdown(wait=False, cancel_futures=True)


LOCAL = Files()


def stamp_files(paths: Sequence[str], store: Files = LOCAL) -> tuple[int, bool]:
    """A hash of the files' size, mtime and ctime, and whether they are old enough for it to be trusted.

    A file that has only just been written can be written again within the same tick of the file system's clock.
    An object counts by its size and ETag.
    """
    stamp, newest = 1, 0
    try:
        for path in paths:
            if member := store.member(path):
                stamp = xxh3_64_intdigest(b"%d %d" % (member.archive.stamp[0], member.place), stamp)
                newest = newest if member.archive.stamp[1] else time.time_ns() + _COARSEST_CLOCK_NS
                continue
            if is_bucket_url(path):
                stamp = xxh3_64_intdigest(repr(store.status(path)).encode(), stamp)
                continue
            found = os.stat(path)
            changed = found.st_ctime_ns
            stamp = xxh3_64_intdigest(b"%d %d %d" % (found.st_size, found.st_mtime_ns, changed), stamp)
            newest = changed if changed > newest else newest
    except OSError as error:
        if is_machine_fault(error):
            raise
        return 0, False
    return stamp, time.time_ns() - newest > (20_000_000 if newest % 1_000_000 else _COARSEST_CLOCK_NS)


class _ReadAhead:
    """It also keeps the last few objects, since a row is hashed and then loaded, and several may share a file."""

    def __init__(self, files: Files, urls: Iterator[str], threads: ThreadPoolExecutor) -> None:
        self._files, self._urls, self._threads = files, urls, threads
        self._ahead: OrderedDict[str, tuple[Future[bytes], int]] = OrderedDict()
        self._behind: OrderedDict[str, Future[bytes]] = OrderedDict()
        self._nbytes = 0

    def get(self, url: str) -> bytes:
        while (
            len(self._ahead) < _MOST_AHEAD and self._nbytes < _MOST_AHEAD_BYTES and (wanted := next(self._urls, None))
        ):
            if wanted not in self._ahead and wanted not in self._behind:
                self._ahead[wanted] = self._threads.submit(self._files.fetch, wanted), self._files.listed[wanted].size
                self._nbytes += self._ahead[wanted][1]
        while url in self._ahead:  # those before it belong to its own row, or are not needed after all
            passed, (future, size) = self._ahead.popitem(last=False)
            self._behind[passed], self._nbytes = future, self._nbytes - size
        found = self._behind[url] = self._behind.get(url) or self._threads.submit(self._files.fetch, url)
        self._behind.move_to_end(url)
        while len(self._behind) > _MOST_BEHIND:
            self._behind.popitem(last=False)
        return found.result()


@contextmanager
def downloaded(paths: Iterable[str], scratch: Path, store: Files) -> Iterator[None]:
    """Within it, `local_path` gives a copy of each of these that is not on disk. Tables are read more than once."""
    copies = {url: str(scratch / f"{new_name()}.table") for url in paths if not store.is_on_disk(url)}
    token = _copies.set(copies)
    try:
        with ThreadPoolExecutor(MOST_REQUESTS, "h5press-fetch") as threads:
            list(threads.map(store.copy, copies, copies.values()))
        yield
    finally:
        _copies.reset(token)
        for path in copies.values():
            Path(path).unlink(missing_ok=True)


def local_path(path: str) -> str:
    return (_copies.get() or {}).get(path, path)
