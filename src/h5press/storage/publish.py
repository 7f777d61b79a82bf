"""Replaces a file whole or not at all, one writer at a time, and keeps the versions that it replaces."""

import fcntl
import io
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py

from h5press.storage.files import beside, is_being_read

_thread_locks: dict[Path, threading.Lock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


@contextmanager
def locked(output: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Queues for the right to write `output`, calling `waiting` now and then.

    A POSIX lock dies with its holder and is not inherited by a fork, but it does not tell threads apart.
    """
    path = beside(output, "lock")
    thread_lock = _thread_locks.setdefault(path, threading.Lock())
    while not thread_lock.acquire(timeout=0.1):
        waiting()
    try:
        while (descriptor := _try_lock(path)) is None:
            waiting()
            time.sleep(0.1)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            os.close(descriptor)
    finally:
        thread_lock.release()


def _try_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with suppress(BlockingIOError, PermissionError, FileNotFoundError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # else the last holder has removed this one
            return descriptor
    os.close(descriptor)
    return None


class _UnbufferedFile(io.FileIO):
    def write(self, data: Any) -> int:
        """h5py takes no notice of a short count, which is how a full disk first shows."""
        remaining = whole = memoryview(data).cast("B")
        while remaining:
            remaining = remaining[super().write(remaining) :]
        return len(whole)


@contextmanager
def writing_hdf5(path: Path, mode: str, **options: Any) -> Iterator[h5py.File]:
    """Through a file object a full disk is a clean OSError; by path, h5py can crash at exit."""
    with _UnbufferedFile(path, "w+" if mode == "w" else "r+") as stream, h5py.File(stream, mode, **options) as file:
        yield file


def sync(path: Path) -> None:
    _sync_and_close(os.open(path, os.O_RDONLY))


def _sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, output: Path) -> None:
    """Makes `draft` the output, durably, with the permissions of the file that it replaces."""
    with suppress(FileNotFoundError):
        with suppress(PermissionError):
            os.chown(draft, -1, output.stat().st_gid)
        shutil.copymode(output, draft)
    sync(draft)
    os.replace(draft, output)
    sync(output.parent)


def kept_versions(output: Path) -> list[Path]:
    """The versions that `output` has replaced, newest first."""
    return sorted(beside(output, "versions").glob("*.h5"), reverse=True)


def pin_marker(version: Path) -> Path:
    return version.with_suffix(".pinned")


def kept_link(output: Path) -> Path | None:
    """The kept version that is the very file now at `output`."""
    return next((version for version in kept_versions(output) if version.samefile(output)), None)


def keep_version(output: Path) -> Path:
    """Links the file now at `output` into its versions folder, where its readers will look for it."""
    if link := kept_link(output):
        return link
    folder = beside(output, "versions")
    folder.mkdir(exist_ok=True)
    numbers = [int(version.stem) for version in kept_versions(output) if version.stem.isdigit()]
    link = folder / f"{max(numbers, default=0) + 1:06}.h5"
    os.link(output, link)
    return link


def prune_versions(output: Path, keep: int) -> None:
    unpinned = [version for version in kept_versions(output) if not pin_marker(version).exists()]
    earlier = [version for version in unpinned if not version.samefile(output)]
    for version in set(unpinned) - set(earlier[:keep]):
        # The room of one that is being read would not be freed, and the reader's next workers need its name.
        if not (keep and is_being_read(version)):
            version.unlink()
    with suppress(OSError):
        beside(output, "versions").rmdir()


class WriteBehind:
    """Syncs a file again and again while it is being written, so that little is left for the sync that publishes it.

    Removing a file waits for a sync that is under way, so such chores are done on the same thread.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "h5press-sync")
        self._syncs: list[Future[None]] = []

    def nudge(self, path: Path) -> None:
        if sum(not waiting.done() for waiting in self._syncs[-2:]) < 2:
            self._syncs.append(self._thread.submit(_sync_and_close, os.open(path, os.O_RDONLY)))

    def later(self, chore: Callable[[], None]) -> None:
        self._thread.submit(chore)

    def wait(self) -> None:
        """Linux reports a failed write to one sync only, so it must be raised from here."""
        for waiting in self._syncs:
            waiting.result()

    def close(self) -> None:
        self._thread.shutdown()
