"""A folder pack's index: a numbered series of small files, of which the last lists the versions."""

import bisect
import json
import os
import re
import time
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from h5press.errors import FileError, NewerFormatError, is_url
from h5press.storage.remote.urls import Place, Url, place

INDEX_FORMAT = 1
VERSIONS, SHARDS = "versions", "shards"
FIRST_INDEX = "00000001.json"
UNPUBLISHED = ".unpublished"
"""Lies in `versions` until the first is published, and says that the files of the folder are a first run's."""
REPAIR = "Run the pack again to repair it."
INDEX_NAME, FILE_NAME = re.compile(r"[0-9]{8,}\.json"), re.compile(r"[0-9a-f]{32}\.h5")


class DamagedIndexError(FileError):
    pass


class Entry(NamedTuple):
    """A version's file, and when it stopped being the current one, in seconds since 1970."""

    file: str
    digest: str
    replaced: float | None = None
    pinned: bool = False


class Index(NamedTuple):
    """`versions` are in the order of their first publication, from the newest.

    `swept` is the number of the last index that a pack's run committed. What earlier runs have left may be deleted.
    """

    number: int = 0
    current: str = ""
    versions: tuple[Entry, ...] = ()
    swept: int = 0

    def current_first(self) -> list[Entry]:
        return sorted(self.versions, key=lambda entry: entry.file != self.current)

    def to_text(self) -> str:
        listed = [entry._asdict() for entry in self.versions]
        fields = {"format": INDEX_FORMAT, "current": self.current, "versions": listed, "swept": self.swept}
        return json.dumps({**fields, "xxh3": _checksum(fields)}, indent=1)


class Keep(NamedTuple):
    """An earlier version stays if it is among the last `versions`, or was current within the last `seconds`."""

    versions: int = 0
    seconds: float = 0.0

    def covers(self, rank: int, replaced: float) -> bool:
        return rank < self.versions or max(0, time.time() - replaced) < self.seconds


def new_name() -> str:
    return uuid.uuid4().hex


def name_under(number: int) -> str:
    """For a file of a run that began under this index."""
    return f"{number:08x}{new_name()[8:]}"


def is_live(name: str, index: Index) -> bool:
    """Whether the run that made this file may still publish. A pin or a rollback makes it plan again, and no more."""
    return bool(re.match("[0-9a-f]{32}", name)) and index.swept <= int(name[:8], 16) <= index.number


def _checksum(fields: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(fields, separators=(",", ":")).encode())


def index_path(folder: Place, number: int) -> Place:
    return folder / VERSIONS / f"{number:08}.json"


def names_in(folder: Place) -> list[str]:
    if isinstance(folder, Url):
        return list(dict.fromkeys(name.partition("/")[0] for name in folder.listing()))
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def last_number(folder: Place) -> int:
    """0 if there is no index."""
    if isinstance(folder, Url) and not folder.can_be_listed:
        beyond = next(1 << power for power in range(64) if not index_path(folder, 1 << power).exists())
        numbers = range(beyond // 2 + 1, beyond)  # none is ever freed, so they have no gaps
        return beyond // 2 + bisect.bisect(numbers, False, key=lambda number: not index_path(folder, number).exists())
    names = filter(INDEX_NAME.fullmatch, names_in(folder / VERSIONS))
    return max((int(name.removesuffix(".json")) for name in names), default=0)


def is_folder_pack(path: str | os.PathLike[str] | Url) -> bool:
    """Also one that has lost its indexes, or its versions. A name such as 20240131.json shows nothing by itself."""
    if isinstance(folder := place(path), Url) and not folder.can_be_listed:
        return index_path(folder, 1).exists()
    names = names_in(folder / VERSIONS)
    return FIRST_INDEX in names or (UNPUBLISHED not in names and any(map(FILE_NAME.fullmatch, names)))


def owning_folder(path: str | Place) -> Place | None:
    """The folder pack that a file is a shard or a version of. For a URL the names alone tell, with no request."""
    file = place(path)
    if file.parent.name not in (VERSIONS, SHARDS):
        return None
    is_owned = FILE_NAME.fullmatch(file.name) if is_url(path) else is_folder_pack(file.parent.parent)
    return file.parent.parent if is_owned else None


def pack_path(file: str) -> str:
    """What the user has named: a folder pack is opened as the file of one of its versions."""
    folder = os.path.basename(os.path.dirname(file)) == VERSIONS and owning_folder(file)
    return str(folder or file)


def read_index(folder: Place) -> Index:
    """An empty one if nothing has been published."""
    while number := last_number(folder):
        path = index_path(folder, number)
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("xxh3") != _checksum(fields):
                raise ValueError
        except ValueError, KeyError, TypeError, AttributeError:
            if last_number(folder) != number:
                continue  # a writer has emptied it, after publishing the next
            raise DamagedIndexError(f"{path} is damaged. {REPAIR}") from None
        if fields["format"] != INDEX_FORMAT:
            raise NewerFormatError(
                f"{path} has format version {fields['format']}, and this h5press reads version {INDEX_FORMAT}. "
                "Upgrade h5press."
            )
        versions = tuple(Entry(**entry) for entry in fields["versions"])
        if not all(FILE_NAME.fullmatch(entry.file) for entry in versions):
            raise DamagedIndexError(f"{path} names a file outside the pack.")
        return Index(number, fields["current"], versions, fields.get("swept", 0))
    if is_folder_pack(folder):
        raise DamagedIndexError(f"{folder / VERSIONS} has lost its index, a file such as {FIRST_INDEX}. {REPAIR}")
    return Index()
