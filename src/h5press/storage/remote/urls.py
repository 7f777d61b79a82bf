"""A URL with the methods of `Path` that a folder pack needs, so that one code serves a disk and a bucket."""

import fnmatch
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from h5press.errors import is_bucket_url, is_url
from h5press.storage.remote import buckets


@dataclass(frozen=True, order=True)
class Url:
    """It is no `os.PathLike`, so that it cannot be taken for a local path."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self.text}/{name}")

    @property
    def parent(self) -> Url:
        return Url(self.text.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def can_be_listed(self) -> bool:
        return is_bucket_url(self.text)

    @property
    def is_one_file(self) -> bool:
        """As an output."""
        return self.suffix.lower() in (".h5", ".hdf5")

    def with_suffix(self, suffix: str) -> Url:
        return self.parent / f"{self.stem}{suffix}"

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(buckets.status_of(self.text))
        return False

    def listing(self) -> dict[str, buckets.Status]:
        """All that is below it, by relative name."""
        found = buckets.list_objects(self.text).items()
        return {url[len(self.text) + 1 :]: status for url, status in found if url.startswith(f"{self.text}/")}

    def glob(self, pattern: str) -> list[Url]:
        return [self / name for name in fnmatch.filter(self.listing(), pattern)]

    def read_bytes(self) -> bytes:
        return buckets.fetch(self.text)

    def write_bytes(self, data: bytes) -> None:
        buckets.write(self.text, data)

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self, missing_ok: bool = True) -> None:
        buckets.delete(self.text)


type Place = Path | Url


def place(path: str | os.PathLike[str] | Url) -> Place:
    return Url(str(path).rstrip("/")) if isinstance(path, Url) or is_url(path) else Path(path)


def real_place(path: str | os.PathLike[str]) -> Place:
    """Absolute, and with links followed."""
    return place(path if is_url(path) else os.path.realpath(path))


def remove(places: list[Place]) -> None:
    if urls := [str(found) for found in places if isinstance(found, Url)]:
        buckets.delete(*urls)
    for found in places:
        if isinstance(found, Path):
            found.unlink(missing_ok=True)


def expand_url(pattern: str, inside_folders: str) -> list[str]:
    """The objects that match, and the folders that match and hold the object `inside_folders`."""
    wild = re.search(r"[*?[]", pattern)
    if not wild or not is_bucket_url(pattern):
        return []
    root = pattern[: wild.start()].rpartition("/")[0]
    names = [name.removesuffix(f"/{inside_folders}") for name in Url(root).listing()]
    wanted = pattern[len(root) + 1 :].rstrip("/")
    return [] if wanted in names else buckets.matching(wanted, root, names)
