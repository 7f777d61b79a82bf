"""Files that stay the same file: a picklable reference to one version, and a bounded pool of open ones."""

import atexit
import fcntl
import io
import mmap
import os
import re
import resource
import stat
import struct
import sys
import threading
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from h5press.errors import FileError, H5pressError, is_url, refuse_secret_in, refuse_url
from h5press.garbage import without_collecting
from h5press.storage.hashes import Hashes
from h5press.storage.index import (
    FILE_NAME,
    REPAIR,
    UNPUBLISHED,
    VERSIONS,
    Index,
    is_folder_pack,
    last_number,
    owning_folder,
    read_index,
)
from h5press.storage.remote.buckets import status_of
from h5press.storage.remote.objects import RemoteFile
from h5press.storage.remote.pages import pages
from h5press.storage.remote.urls import Place, Url

type Array = NDArray[Any]
type StrPath = str | os.PathLike[str]

_FLOCK = struct.Struct("hhqqi0q")


def beside(path: StrPath, role: str) -> Path:
    """The hidden companion of an output: its `work` folder, `versions` folder or `lock`."""
    path = Path(path)
    return path.with_name(f".{path.name}.{role}")


def anchor_in(folder: Path) -> Path:
    """A folder pack's companions lie inside it, beside this name, since the folder may be a mount of its own."""
    return folder / "pack"


class Identity(NamedTuple):
    """What tells one version of a file from another. Links and renames change ctime, so it stays out.

    For an object, `inode` stands for its ETag.
    """

    inode: int
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Identity:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class RawFile(io.RawIOBase):
    """Owns a descriptor, and reads it by maps or `pread`: forked readers would share an ordinary file's position."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path = descriptor, path
        self._position = 0
        weakref.finalize(self, os.close, descriptor).atexit = False

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = os.fstat(self.descriptor).st_size if whence == os.SEEK_END else self._position if whence else 0
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self.descriptor, [buffer], self._position)
        self._position += count
        return count

    def pread(self, size: int, offset: int) -> bytes:
        return os.pread(self.descriptor, size, offset)

    @cached_property
    def plain_map(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    @cached_property
    def random_map(self) -> mmap.mmap:
        """A map without read-ahead, which on a cold cache would read many times the bytes wanted."""
        mapped = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        return mapped


def forget_hdf5_objects(error: BaseException) -> None:
    """An error that is kept to the end would keep h5py's locals, which HDF5 frees after Python has gone."""
    traceback.clear_frames(error.__traceback__)


@contextmanager
def hdf5_errors(where: str) -> Iterator[None]:
    """h5py reports a damaged file with many kinds of exception, and none of them names the file."""
    try:
        # h5py holds its lock while it waits for bytes. A collection in the thread that fetches them would need it too.
        with without_collecting() if is_url(where) else nullcontext():
            yield
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        if isinstance(error, ConnectionError) or (isinstance(error, OSError) and error.errno):
            forget_hdf5_objects(error)
            raise
        if is_url(where):  # the cache may hold what was damaged on its way
            pages.forget(where.partition(": ")[0])
        if isinstance(error, H5pressError):
            raise
        forget_hdf5_objects(error)
        raise FileError(f"{where} cannot be read as HDF5: {error}") from error


class OpenFile:
    """One open version of a file, and its readers. It closes when it is dropped, and no reader is in use."""

    def __init__(self, raw: RawFile | RemoteFile) -> None:
        self.raw = raw
        self.readers: dict[tuple[str, bool], Any] = {}
        self.hashes: dict[str, Hashes] | None = None

    @cached_property
    def h5(self) -> h5py.File:
        with hdf5_errors(self.raw.path):
            return h5py.File(self.raw, "r")


def read_exactly(descriptor: int, offset: int, size: int, where: StrPath) -> Array:
    data = np.empty(size, np.uint8)
    done = 0
    while done < size:
        count = os.preadv(descriptor, [data[done:].data], offset + done)
        if not count:
            raise FileError(f"{where} is truncated: it ends before byte {offset + size:,}.")
        done += count
    return data


def write_exactly(descriptor: int, offset: int, data: Array) -> None:
    """A full disk first shows as a short count; the next call then raises."""
    remaining = data.data
    while remaining:
        count = os.pwrite(descriptor, remaining, offset)
        remaining, offset = remaining[count:], offset + count


def _ask_for_lock(descriptor: int, command: str, kind: int) -> int:
    """Linux's locks on an open file last as long as it does, and are apart from HDF5's. Returns the lock found."""
    if sys.platform == "linux":
        with suppress(OSError):  # not every file system has locks
            answer = fcntl.fcntl(descriptor, getattr(fcntl, command), _FLOCK.pack(kind, os.SEEK_SET, 0, 1, 0))
            return int(_FLOCK.unpack(answer)[0])
    return fcntl.F_UNLCK


def is_being_read(path: Path) -> bool:
    with suppress(PermissionError), path.open("rb") as file:
        return _ask_for_lock(file.fileno(), "F_OFD_GETLK", fcntl.F_WRLCK) != fcntl.F_UNLCK
    return False


class FileRef:
    """One version of a file. It pickles as its path and identity, and opens that version or raises."""

    def __init__(self, path: str, identity: Identity) -> None:
        self.path = path
        self.identity = identity
        self.named = path  # before links were followed: the files that it names lie beside that
        self.is_remote = is_url(path)
        self.headers: Sequence[int] = ()
        self._open: OpenFile | None = None

    @staticmethod
    def to(path: StrPath, version: str | None = None) -> FileRef:
        """The version that is at `path` now, or the kept one whose digest starts with `version`, or follows an @.

        For a folder pack, that is the file which describes the version.
        """
        path, version = without_version(path) if version is None else (without_version(path)[0], version)
        if is_url(path):
            return _version_at(path, version)
        if is_folder_pack(path):
            return _version_in(Path(os.path.realpath(path)), version)
        if not os.path.exists(path):
            refuse_url(path)
        if version is not None:
            return _version_of(FileRef.to(path), version)
        named = os.path.abspath(path)
        folder, name = os.path.split(named)
        # A version's shards lie beside its name, also where each file is a link into a store of blobs.
        is_version = FILE_NAME.fullmatch(name) and os.path.basename(folder) == VERSIONS
        path = os.path.join(os.path.realpath(folder), name) if is_version else os.path.realpath(path)
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            if os.path.exists(os.path.join(path, VERSIONS, UNPUBLISHED)):
                raise FileError(f"{path} has no version yet. Wait for the run that is packing it, or run it again.")
            raise FileError(f"{path} is no file, and no folder pack. Name an HDF5 file or a pack.")
        return shared_ref(path, Identity.of(status), named)

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_ref, (self.path, self.identity, self.named)

    def open(self) -> OpenFile:
        opened = self._open
        if opened is None:
            opened = self._open = self._find()
            _admit(self)
        return opened

    def check(self) -> OpenFile:
        """Opens the file, and makes sure that nobody has written into it.

        Before a read, that keeps it off a map that has been cut short. After it, that vouches for what was read.
        """
        opened = self.open()
        if type(raw := opened.raw) is not RawFile:
            return opened  # an object is checked as it is fetched
        status = os.fstat(raw.descriptor)
        if status.st_mtime_ns != self.identity.mtime_ns or status.st_size != self.identity.size:
            raise FileError(f"{self.path} was changed in place after it was opened. Open it again.")
        return opened

    def _candidates(self) -> Iterator[str]:
        yield self.path
        yield from map(str, beside(self.path, "versions").glob("*.[hr]*"))  # kept (.h5), or held for readers (.read)
        yield self.path  # a rollback may have moved it back meanwhile

    def _find(self) -> OpenFile:
        if self.is_remote:
            return OpenFile(RemoteFile(self.path, self.identity.inode, self.identity.size, self.headers))
        for candidate in self._candidates():
            with suppress(FileNotFoundError):
                raw = RawFile(os.open(candidate, os.O_RDONLY), self.path)
                if Identity.of(os.fstat(raw.descriptor)) == self.identity:
                    _ask_for_lock(raw.descriptor, "F_OFD_SETLK", fcntl.F_RDLCK)
                    return OpenFile(raw)
        raise FileError(
            f"{self.path} was replaced or removed after it was opened, and the version being read is gone. "
            "Open it again. To protect a long run from rebuilds, pin its version first: h5press versions FILE --pin"
        )


def is_file_or_pack(path: str) -> bool:
    return os.path.isfile(path) or is_folder_pack(path)


def without_version(path: StrPath) -> tuple[str, str | None]:
    """The two parts of `FILE@DIGEST`."""
    path = os.path.expanduser(path)
    file, _, digest = path.rpartition("@")
    if is_url(path):
        refuse_secret_in(path)
        return (file, digest.rstrip("/")) if re.fullmatch("[0-9a-fA-F]{4,64}/?", digest) else (path, None)
    is_versioned = digest.isalnum() and is_file_or_pack(file) and not os.path.exists(path)
    return (file, digest) if is_versioned else (path, None)


def kept_versions(output: Path) -> list[Path]:
    """The versions that `output` has replaced, newest first."""
    return sorted(beside(output, "versions").glob("*.h5"), reverse=True)


def pick_version(digests: Sequence[str | None], wanted: str, path: object) -> int:
    """The position of the first digest that starts with `wanted`."""
    for position, digest in enumerate(digests):
        if len(wanted) >= 4 and (digest or "").startswith(wanted.lower()):
            return position
    listed = ", ".join(dict.fromkeys(digest[:12] for digest in digests if digest)) or "none"
    raise FileError(f"{path} has no version {wanted!r} (give four or more characters). It has: {listed}.")


def _version_of(current: FileRef, digest: str) -> FileRef:
    found = []
    for kept in [Path(current.path), *kept_versions(Path(current.path))]:
        with suppress(OSError), hdf5_errors(current.path):  # damaged, or pruned just now
            ref = shared_ref(current.path, Identity.of(kept.stat()))
            found.append((ref, ref.open().h5.attrs.get("digest")))
    return found[pick_version([known for _, known in found], digest, current.path)][0]


def _version_at(url: str, digest: str | None) -> FileRef:
    """A name that ends like an HDF5 file's is tried as one first, and any other as a folder pack."""
    named = Url(url.rstrip("/"))
    for is_file in (True, False) if named.is_one_file and url[-1] != "/" else (False, True):
        if not is_file and (index := read_index(named)).number:
            return _version_in(named, digest, index)
        with suppress(FileNotFoundError):
            if is_file:
                status = status_of(named.text)
                ref = shared_ref(named.text, Identity(0 if owning_folder(named) else status.tag, status.size, 0))
                if digest is not None:
                    with hdf5_errors(url):
                        pick_version([ref.open().h5.attrs.get("digest")], digest, url)
                return ref
    if (named / VERSIONS / UNPUBLISHED).exists():
        raise FileError(f"{url} has no version yet. Wait for the run that is packing it, or run it again.")
    raise FileNotFoundError(2, "No such file or pack" + ", or it is not public" * (not named.can_be_listed), url)


def _version_in(folder: Place, digest: str | None, index: Index | None = None) -> FileRef:
    index = index or read_index(folder)
    entries = index.current_first()
    entry = entries[0 if digest is None else pick_version([entry.digest for entry in entries], digest, folder)]
    path = folder / VERSIONS / entry.file
    try:
        ref = FileRef.to(str(path))
        with hdf5_errors(ref.path):
            if ref.open().h5.attrs.get("digest") != entry.digest:
                raise FileError(f"{path} is not the version that the index names")
    except (FileNotFoundError, FileError) as error:
        if last_number(folder) != index.number:
            return _version_in(folder, digest)  # it was pruned just now
        cause = error if isinstance(error, FileError) else f"{path} is missing"
        raise FileError(f"{cause}. {REPAIR}") from None
    return ref


_refs: weakref.WeakValueDictionary[tuple[str, Identity], FileRef] = weakref.WeakValueDictionary()
_pool: OrderedDict[tuple[str, Identity], weakref.ref[FileRef]] = OrderedDict()
_pool_lock = threading.RLock()


def shared_ref(path: str, identity: Identity, named: str | None = None) -> FileRef:
    """All readers of one version share one reference, and so one descriptor."""
    ref = _refs.setdefault((path, identity), FileRef(path, identity))
    if named and named != path:
        ref.named = named
    return ref


def pool_capacity() -> int:
    """An open file holds up to three descriptors: its own, and one for each map."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 512 if allowed == resource.RLIM_INFINITY else min(512, max(4, allowed // 8))


def _admit(ref: FileRef) -> None:
    capacity = pool_capacity()
    with _pool_lock:
        _pool[ref.path, ref.identity] = weakref.ref(ref)
        _pool.move_to_end((ref.path, ref.identity))
        if len(_pool) > capacity:
            for key in [key for key, held in _pool.items() if held() is None]:
                del _pool[key]
        _shrink_pool(capacity)


def close_files_below(folder: Place) -> None:
    """The room of a deleted file is freed only once it is closed. One that is still wanted is opened again."""
    with _pool_lock:
        for key in [key for key in _pool if key[0].startswith(f"{folder}/")]:
            if (ref := _pool.pop(key)()) is not None:
                ref._open = None


@atexit.register  # HDF5 must not call a Python file object once the interpreter is gone
def _shrink_pool(capacity: int = 0) -> None:
    while len(_pool) > capacity:
        oldest = _pool.popitem(last=False)[1]()
        if oldest is not None:
            oldest._open = None


def _renew_lock() -> None:
    global _pool_lock
    _pool_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
