"""The folder in which a user's processes keep what they have fetched, and note what they have checked.

Any of it may be deleted at any time.
"""

import errno
import fcntl
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from h5press.errors import RecipeError

_FETCHED, _CHECKED = "h5press-fetched", "h5press-checked"
_DEFAULT_BYTES, _KEPT_SHARE = 100 * 10**9, 0.9
_MOST_ADVANCE_BYTES, _ADVANCE_SHARE, _MOST_PROCESSES = 32 << 20, 1 / 256, 16
_FILE_BYTES = 8192  # a file's last block, and its share of the folders
_NOTE_SECONDS = 30 * 24 * 3600


def in_bytes(size: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    return int(TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)(?<=[kmgti])$", "b", size.strip())))


def _root() -> Path:
    """The names below it are h5press's own, since the user may name a folder that holds other things."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "h5press")
    return Path(os.path.expanduser(os.environ.get("H5PRESS_CACHE") or usual))


def fetched_folder() -> Path:
    return _root() / _FETCHED


def checked_folder() -> Path:
    return _root() / _CHECKED


def holds(path: str) -> bool:
    return any(f"/{name}/" in f"{path}/" for name in (_FETCHED, _CHECKED))


@cache
def _stated_limit(size: str) -> int:
    try:
        return in_bytes(size)
    except ValueError:
        raise RecipeError(f"H5PRESS_CACHE_SIZE is {size!r}. It takes a size, such as 50GB.") from None


def _limit(folder: Path, used: int) -> int:
    if size := os.environ.get("H5PRESS_CACHE_SIZE"):
        return _stated_limit(size)
    return min(_DEFAULT_BYTES, (shutil.disk_usage(folder).free + used) // 2)


def _make_private(folder: Path, below: Path | str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    os.makedirs(below, exist_ok=True)


@contextmanager
def _counter(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder / ".used", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would hold it for ever
        os.close(descriptor)


def _listed_file(parent: str, name: str) -> tuple[int, int, str] | None:
    """Its last use, its counted size and its path. A draft may have been given its name since it was listed."""
    for path in (f"{parent}/{name}", f"{parent}/{name.partition('.')[0]}"):
        with suppress(FileNotFoundError):
            status = os.stat(path)
            return status.st_mtime_ns, status.st_size + _FILE_BYTES, path
    return None


def _evict(folder: Path, kept_bytes: float) -> int:
    """Deletes the files that were used longest ago, whole: a hole in a mapped file would read as zeros."""
    listed = (_listed_file(parent, name) for parent, _, names in os.walk(folder) for name in names if name != ".used")
    files = set(filter(None, listed))
    used = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if used <= kept_bytes:
            break
        used -= size
        with suppress(OSError):
            os.unlink(path)
            os.rmdir(os.path.dirname(path))
            os.rmdir(os.path.dirname(os.path.dirname(path)))
    return used


class _Room:
    """Bytes that this process has counted in advance. Taking the lock for each file would make threads queue."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._lock, self._left, self._settings = threading.Lock(), 0, ("", "")

    def take(self, size: int) -> bool:
        with self._lock:
            is_enough = self._left >= size and self._settings == _settings()
            self._left -= size * is_enough
        return is_enough

    def add(self, size: int) -> None:
        with self._lock:
            self._left, self._settings = self._left * (self._settings == _settings()) + size, _settings()


_room = _Room()


def _settings() -> tuple[str, str]:
    return os.environ.get("H5PRESS_CACHE", ""), os.environ.get("H5PRESS_CACHE_SIZE", "")


def _create(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except FileNotFoundError:
        _make_private(fetched_folder(), os.path.dirname(path))
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _create_counted(path: str, size: int) -> int:
    """The file has its full size before the lock is released, so that a count of the folder includes it."""
    folder, counted = fetched_folder(), size + _FILE_BYTES
    _make_private(folder, folder)
    with _counter(folder) as counter:
        if _room.take(counted):
            return _create(path)
        used = int.from_bytes(stored) if (stored := os.pread(counter, 8, 0)) else _evict(folder, float("inf"))
        limit = _limit(folder, used) * (1 - _ADVANCE_SHARE * _MOST_PROCESSES)
        advance = int(min(_MOST_ADVANCE_BYTES, limit * _ADVANCE_SHARE))
        if used + counted + advance > limit:
            used = _evict(folder, _KEPT_SHARE * limit - counted)
        has_room = used + counted + advance <= limit
        os.pwrite(counter, (used + (counted + advance) * has_room).to_bytes(8), 0)
        if not has_room:
            raise OSError(errno.ENOSPC, "The cache is too small")
        os.ftruncate(descriptor := _create(path), size)
        _room.add(advance)
    return descriptor


def store(path: str, data: bytes) -> None:
    """Raises OSError if the cache has no room, or cannot be written. The file's name has no dot."""
    draft = f"{path}.{os.getpid()}.{threading.get_ident()}.{time.time_ns()}"
    descriptor = _create(draft) if _room.take(len(data) + _FILE_BYTES) else _create_counted(draft, len(data))
    try:
        if os.write(descriptor, data) < len(data):
            raise OSError(errno.ENOSPC, "The disk is full")
        os.rename(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    finally:
        os.close(descriptor)


def read_note(name: str) -> bytes | None:
    with suppress(OSError), open(f"{checked_folder()}/{name[:2]}/{name}", "rb") as file:
        return file.read()
    return None


def write_note(name: str, ones: list[tuple[int, int]]) -> None:
    """Sets these ranges of its bytes to one. Now and then, old notes are deleted."""
    folder = checked_folder() / name[:2]
    with suppress(OSError):
        if not (folder / name).exists():
            _make_private(folder.parent, folder)
            for other in os.scandir(folder) if name[2] == "0" else ():
                if other.stat().st_mtime < time.time() - _NOTE_SECONDS:
                    os.unlink(other.path)
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
            for start, stop in ones:
                os.pwrite(file.fileno(), b"\1" * (stop - start), start)
