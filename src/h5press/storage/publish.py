"""Replaces a file whole or not at all, and keeps the versions that it replaces."""

import ctypes
import errno
import io
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py

from h5press.errors import is_url
from h5press.storage.files import beside, forget_hdf5_objects, is_being_read, kept_versions
from h5press.storage.index import Keep, new_name

NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS)
_SYNC_FILE_RANGE_WRITE = 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class _UnbufferedFile(io.FileIO):
    """It keeps its first error to itself: h5py would go on calling it with that error set, and raise another."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        """h5py takes no notice of a short count, which is how a full disk first shows."""
        remaining = whole = memoryview(data).cast("B")
        with self._keeping_failure():
            while remaining and not self.failure:
                remaining = remaining[super().write(remaining) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._keeping_failure():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error


@contextmanager
def writing_hdf5(path: Path, mode: str, **options: Any) -> Iterator[h5py.File]:
    """Through a file object a full disk is a clean OSError; by path, h5py can crash at exit."""
    with _UnbufferedFile(path, "w+" if mode == "w" else "r+") as stream:
        try:
            with h5py.File(stream, mode, **options) as file:
                yield file
        except Exception as error:
            forget_hdf5_objects(error)
            if not stream.failure:
                raise
        if stream.failure:
            raise stream.failure


def sync(path: Path) -> None:
    try:
        _sync_and_close(os.open(path, os.O_RDONLY))
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not path.is_dir():  # CIFS cannot sync a folder
            raise


def _sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _where_possible() -> Iterator[None]:
    """There may be no file to take permissions from, or the mount may decide who can read."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EPERM, errno.EACCES, *_UNSUPPORTED):
            raise


def publish(draft: Path, output: Path) -> None:
    """Makes `draft` the output, durably, with the permissions of the file that it replaces."""
    with _where_possible():
        os.chown(draft, -1, output.stat().st_gid)
    with _where_possible():
        shutil.copymode(output, draft)
    sync(draft)
    os.replace(draft, output)
    sync(output.parent)


def start_writing_out(descriptor: int) -> None:
    """So that a later sync has little left to wait for. The pages stay cached."""
    if sys.platform == "linux":
        ctypes.CDLL(None).sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def make_read_only(path: Path) -> None:
    with _where_possible():
        path.chmod(path.stat().st_mode & ~0o222)


def create_if_absent(path: Path, text: str) -> None:
    """The file appears whole and durably, or FileExistsError is raised."""
    draft = path.with_name(f".{new_name()}.incoming")
    try:
        draft.write_text(text)
        sync(draft)
        try:
            os.link(draft, path)
        except OSError as error:
            if error.errno not in NO_LINKS:
                raise
            if path.exists():  # the writer's lock is all that guards this step here
                raise FileExistsError(path) from None
            draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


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


def hold_for_readers(output: Path) -> None:
    """As `keep_version`, but the link lasts only while the file is being read, and is not listed as a version."""
    if output.exists() and is_being_read(output) and not kept_link(output):
        beside(output, "versions").mkdir(exist_ok=True)
        with suppress(FileExistsError):
            os.link(output, beside(output, "versions") / f"{output.stat().st_ino}.read")


def prunable_versions(output: Path, keep: Keep | None) -> list[Path]:
    """With `keep` None, only what was held for readers. A file's ctime is when it lost the output's name."""
    unpinned = [version for version in kept_versions(output) if keep is not None and not pin_marker(version).exists()]
    earlier = enumerate(version for version in unpinned if not version.samefile(output))
    kept = {version for rank, version in earlier if keep and keep.covers(rank, version.stat().st_ctime)}
    others = {*unpinned, *beside(output, "versions").glob("*.read")} - kept
    # The room of one that is being read would not be freed, and the reader's next workers need its name.
    return [version for version in others if keep == Keep() or not is_being_read(version)]


def prune_versions(output: Path, keep: Keep | None) -> None:
    for version in prunable_versions(output, keep):
        version.unlink()
    with suppress(OSError):
        beside(output, "versions").rmdir()


class WriteBehind:
    """Syncs files while others are being written, so that little is left for the sync that publishes them."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "h5press-sync")
        self._syncs: list[Future[None]] = []

    def add(self, path: str | Path) -> None:
        if not is_url(path):
            self._syncs.append(self._thread.submit(sync, Path(path)))

    def nudge(self, path: Path) -> None:
        """For a file that is still growing."""
        if sum(not waiting.done() for waiting in self._syncs[-2:]) < 2:
            self.add(path)

    def wait(self) -> None:
        """Linux reports a failed write to one sync only, so it must be raised from here."""
        for waiting in self._syncs:
            waiting.result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
