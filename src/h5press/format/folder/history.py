"""The versions of a folder pack. Publishing, pinning, rolling back and pruning each commit the next index."""

import os
import shutil
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import wraps
from pathlib import Path

from h5press.errors import FileError, LostRaceError, RecipeError
from h5press.format.folder.version import listed_shards
from h5press.format.opening import open_pack
from h5press.storage.files import FileRef, anchor_in, beside, is_being_read
from h5press.storage.index import (
    FILE_NAME,
    SHARDS,
    UNPUBLISHED,
    VERSIONS,
    DamagedIndexError,
    Entry,
    Index,
    Keep,
    index_path,
    is_folder_pack,
    is_live,
    last_number,
    names_in,
    new_name,
    read_index,
)
from h5press.storage.locks import locked
from h5press.storage.publish import create_if_absent
from h5press.storage.remote import buckets
from h5press.storage.remote.urls import Place, Url, place, remove
from h5press.storage.scratch import folder_for
from h5press.storage.threads import overlap

_MOST_RACES = 8


def foreign_entry(folder: Place) -> str | None:
    """Something that shows the folder to be no pack, and not what a first run has left of one."""
    if is_folder_pack(folder):
        return None
    for name in names_in(folder):
        if name in (VERSIONS, SHARDS) and not os.path.isfile(str(folder / name)):
            inside = names_in(folder / name)  # first, since another run may be beginning or publishing
            if inside and not (folder / VERSIONS / UNPUBLISHED).exists() and not is_folder_pack(folder):
                return f"{name}/{inside[0]}"
        elif name not in (".DS_Store", ".gitkeep", ".gitignore", "lost+found") and not name.startswith(".pack."):
            return name
    return None


def begin(folder: Place) -> None:
    if isinstance(folder, Path):
        (folder / VERSIONS).mkdir(exist_ok=True)
    (folder / VERSIONS / UNPUBLISHED).touch()


def abandon(folder: Path) -> None:
    """Undoes `begin`, unless there is work to carry on from."""
    with suppress(OSError):
        (folder / SHARDS).rmdir()
        (folder / VERSIONS / UNPUBLISHED).unlink()
        (folder / VERSIONS).rmdir()


def with_current(index: Index, entry: Entry) -> Index:
    """A version that is listed already keeps its place."""
    listed = index.versions if any(known.file == entry.file for known in index.versions) else (entry, *index.versions)
    times = {index.current: round(time.time(), 3), entry.file: None}
    return Index(index.number, entry.file, tuple(e._replace(replaced=times.get(e.file, e.replaced)) for e in listed))


def pruned(folder: Place, index: Index, keep: Keep) -> Index:
    """A reader in a bucket holds no lock, so only a pin saves its version."""
    earlier = [entry for entry in index.versions if entry.file != index.current and not entry.pinned]
    present, spares_readers = set(names_in(folder / VERSIONS) if earlier else ()), keep != Keep()

    def stays(rank: int, entry: Entry) -> bool:
        if entry.file not in present:
            return False
        if keep.covers(rank, entry.replaced or 0):
            return True
        return spares_readers and isinstance(folder, Path) and is_being_read(folder / VERSIONS / entry.file)

    latest_first = sorted(earlier, key=lambda entry: -(entry.replaced or 0))
    dropped = {entry.file for rank, entry in enumerate(latest_first) if not stays(rank, entry)}
    return index._replace(versions=tuple(entry for entry in index.versions if entry.file not in dropped))


def require_conditions(folder: Url) -> None:
    """Some stores that speak S3's protocol overwrite what is to be created only if absent."""
    probe = str(folder / ".pack.probe")
    if buckets.create(probe, b"") and buckets.create(probe, b""):
        buckets.delete(probe)
        raise RecipeError(
            f"The store of {folder} ignores the condition to create an object only if it is absent, so two runs could "
            "overwrite each other's versions. Upgrade the store, or name one file, as in train.h5."
        )


def _create(path: Place, text: str) -> bool:
    if isinstance(path, Url):  # a request that was sent again may have lost to its own first try
        return buckets.create(str(path), text.encode()) or path.read_bytes() == text.encode()
    with suppress(FileExistsError):
        create_if_absent(path, text)
        return True
    return False


def _empty(path: Place) -> None:
    if isinstance(path, Url):
        return path.touch()
    (empty := path.with_name(f".{new_name()}.incoming")).touch()
    empty.replace(path)  # a backup may have a hard link to the full one


def commit(folder: Place, index: Index) -> Index:
    """`index` has the number of the one that it follows. That one is emptied and stays, so that no slow writer can
    take its number."""
    following, is_sound = index._replace(number=index.number + 1), False
    with suppress(DamagedIndexError):
        is_sound = read_index(folder).number == index.number
    if not _create(index_path(folder, following.number), following.to_text()):
        raise lost_race(folder)
    with suppress(OSError):
        if is_sound and index.number:
            _empty(index_path(folder, index.number))
    return following


def lost_race(folder: Place) -> LostRaceError:
    return LostRaceError(f"Another run has changed {folder} meanwhile, so this one has changed nothing. Run it again.")


def until_it_wins[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Of two writers that race, the loser starts again from what the winner has published."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        for _ in range(_MOST_RACES):
            with suppress(LostRaceError):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return run


def rebuilt_index(folder: Place) -> Index:
    """From the versions that can be read. Which of them were pinned is lost with the index, so all of them are."""
    paths = [folder / VERSIONS / name for name in filter(FILE_NAME.fullmatch, names_in(folder / VERSIONS))]
    index = Index(last_number(folder))
    for path in sorted(paths, key=lambda path: path.stat().st_mtime if isinstance(path, Path) else path.name):
        with suppress(FileError):
            index = with_current(index, Entry(path.name, str(open_pack(str(path)).digest), pinned=True))
    return index


def sweep(folder: Place, spared: Collection[str] = ()) -> None:
    """Deletes the files that no version needs.

    On a disk it is called under the writer's lock, so none is another run's. In a bucket, the files of a run that may
    still publish are known by their names. Raises FileError, and deletes nothing, if the index or the current version
    is damaged.
    """
    versions, shards = names_in(folder / VERSIONS), names_in(folder / SHARDS)
    index, is_remote = read_index(folder), isinstance(folder, Url)  # after the listings, so that it covers them
    listed = [entry.file for entry in index.current_first()]
    if is_remote:
        versions, shards = ([name for name in names if not is_live(name, index)] for names in (versions, shards))
    unneeded = {name for name in shards if FILE_NAME.fullmatch(name.replace(".damaged", ".h5"))}.difference(spared)

    def spare_shards(file: str) -> None:
        for shard in listed_shards(FileRef.to(str(folder / VERSIONS / file))):
            unneeded.difference_update((shard.name, shard.name.replace(".h5", ".damaged")))

    def spare_if_readable(file: str) -> None:
        with suppress(*() if is_remote else (FileError, FileNotFoundError)):
            spare_shards(file)

    if listed:
        FileRef.to(str(folder))  # until a damaged version is replaced, its shards may be all that is left
        spare_shards(listed[0])
    overlap(spare_if_readable, listed[1:] if unneeded else [], is_remote)
    unlisted = [
        name
        for name in versions
        if (FILE_NAME.fullmatch(name) and name not in listed)
        or name.endswith(".incoming")
        or (listed and name == UNPUBLISHED)
    ]
    remove([folder / VERSIONS / name for name in unlisted])
    remove([folder / SHARDS / name for name in unneeded])


def remove_folder_pack(path: str) -> None:
    """Leaves whatever else the user has put there."""
    folder = place(path)
    with locked(anchor := anchor_in(folder_for(path) if isinstance(folder, Url) else folder)):
        if any(entry.pinned for entry in read_index(folder).versions):
            raise FileError(f"{path} has a pinned version, so it is not removed. Unpin that first.")
        if isinstance(folder, Url):
            ours = (f"{VERSIONS}/", f"{SHARDS}/", ".pack.")
            return remove([folder / name for name in folder.listing() if name.startswith(ours)])
        for name in (VERSIONS, SHARDS):
            shutil.rmtree(os.path.join(path, name))
        beside(anchor, "stamps").unlink(missing_ok=True)
    with suppress(OSError):
        os.rmdir(path)
