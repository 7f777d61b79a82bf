"""The files inside tar and zip archives. A member's name is only ever a key, and never a path that is written."""

import gzip
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from h5press.errors import DataError
from h5press.storage.files import Identity, read_exactly
from h5press.storage.index import new_name

_SUFFIX = re.compile(r"(?i)\.(tar|tar\.gz|tgz|zip)$")
_MOST_EXPANSION, _ANY_EXPANSION_BYTES = 200, 256 << 20
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, NotImplementedError)


def is_archive(path: str) -> bool:
    return bool(_SUFFIX.search(path))


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(f"{what} is cut short or damaged ({str(error).splitlines()[0]}). Get it again") from None


def _check_expansion(where: str, size: int, stored: int) -> None:
    if size > max(_ANY_EXPANSION_BYTES, _MOST_EXPANSION * stored):
        raise DataError(
            f"{where} expands to over {_ANY_EXPANSION_BYTES >> 20} MiB, and over {_MOST_EXPANSION} times its size, "
            "which is the limit. If you trust it, unpack it and pack the folder."
        )


@lru_cache(16)
def _zip(path: str, _identity: Identity, _process: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


class Archive(NamedTuple):
    """`path` is a plain tar or a zip on this disk. `stamp` is that of the file or object that it came from."""

    path: str
    identity: Identity
    is_zip: bool
    stamp: tuple[int, bool]


class Member(NamedTuple):
    """`place` is an offset in a tar, and a number in a zip."""

    archive: Archive
    place: int
    size: int

    def read(self) -> bytes:
        path, identity, is_zip, _ = self.archive
        with _reading("its archive"), open(path, "rb", buffering=0) as file:
            if is_zip:
                opened = _zip(path, identity, os.getpid())
                data = opened.read(opened.filelist[self.place])
            else:
                data = read_exactly(file.fileno(), self.place, self.size, path).tobytes()
            if Identity.of(os.fstat(file.fileno())) != identity:
                raise DataError("its archive has changed since the run began. Run the pack again")
        return data


def _expanded(path: str, where: str, scratch: Path) -> str:
    """Gzip can only be read from its start, and workers need members from anywhere."""
    plain = scratch / f"{new_name()}.tar"
    with open(path, "rb") as stored, gzip.open(stored) as packed, plain.open("wb") as target:
        while block := packed.read(1 << 20):
            target.write(block)
            _check_expansion(where, target.tell(), stored.tell())
    return str(plain)


def _key(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _in_tar(archive: Archive, where: str) -> dict[str, Member]:
    members, links = dict[str, Member](), {}
    with open(archive.path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for entry in tar:
            if entry.issparse():
                raise DataError(f"{where} holds the sparse file {entry.name}. Unpack it, and pack the folder.")
            if entry.isreg():
                members[_key(entry.name)] = Member(archive, entry.offset_data, entry.size)
            elif entry.islnk() or entry.issym():
                folder = posixpath.dirname(entry.name) if entry.issym() else ""
                links[_key(entry.name)] = _key(posixpath.join(folder, entry.linkname))
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops there without a word
            raise EOFError(f"it has no end after {len(members):,} files")
        while block := file.read(1 << 20):
            if block.strip(b"\0"):
                raise DataError(
                    f"{where} goes on after its end, as archives joined with cat do. Pack them with a glob."
                )
    for name, target in links.items():
        if target not in members:
            raise DataError(f"{where}: {name} is a link to no file inside it. Make the archive with tar -h.")
        members[name] = members[target]
    return members


def _in_zip(archive: Archive, where: str) -> dict[str, Member]:
    entries = _zip(archive.path, archive.identity, os.getpid()).filelist
    _check_expansion(where, sum(entry.file_size for entry in entries), archive.identity.size)
    if any(entry.flag_bits & 1 for entry in entries):
        raise DataError(f"{where} needs a password. Unpack it, and pack the folder.")
    files = ((number, entry) for number, entry in enumerate(entries) if not entry.is_dir())
    return {_key(_zip_name(entry)): Member(archive, number, entry.file_size) for number, entry in files}


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without saying so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def list_members(path: str, where: str, stamp: tuple[int, bool], scratch: Path) -> dict[str, Member]:
    """By name, in the archive's order. `path` is on this disk, and `where` names it."""
    with open(path, "rb") as file:
        is_zip, is_gzip = where.lower().endswith(".zip"), file.read(2) == b"\x1f\x8b"
    with _reading(where):
        path = _expanded(path, where, scratch) if is_gzip else path
        archive = Archive(path, Identity.of(os.stat(path)), is_zip, stamp)
        return _in_zip(archive, where) if is_zip else _in_tar(archive, where)
