"""The folder in which a user's processes keep what they have fetched, and note what they have checked.

Any of it may be deleted at any time, so nothing here raises.
"""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from h5press.errors import RecipeError

_FETCHED, _CHECKED = "h5press-fetched", "h5press-checked"
_DEFAULT_BYTES, _KEPT_SHARE = 100 * 10**9, 0.85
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


def _make_private(folder: Path, below: Path) -> None:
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


def _evict(folder: Path, kept_bytes: float) -> int:
    """Deletes the files that were used longest ago, whole: a hole in a mapped file would read as zeros."""
    files = []
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names if name != ".used"):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                files.append((status.st_mtime_ns, status.st_size + _FILE_BYTES, path))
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


def store(path: Path, data: bytes | memoryview) -> bool:
    """False if there is no room. The file has its full size before the lock is released, so that others count it."""
    folder, draft, size = fetched_folder(), path.with_name(f".{uuid.uuid4().hex}"), len(data) + _FILE_BYTES
    try:
        _make_private(folder, folder)
        with _counter(folder) as counter:
            counted = os.pread(counter, 8, 0)
            used = int.from_bytes(counted) if counted else _evict(folder, float("inf"))
            if used + size > _limit(folder, used):
                used = _evict(folder, _KEPT_SHARE * _limit(folder, used) - size)
            has_room = used + size <= _limit(folder, used)
            os.pwrite(counter, (used + size * has_room).to_bytes(8), 0)
            if not has_room:
                return False
            os.makedirs(path.parent, exist_ok=True)
            file = draft.open("wb")
            file.truncate(len(data))
        with file:
            file.write(data)
        draft.rename(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        return False
    return True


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
