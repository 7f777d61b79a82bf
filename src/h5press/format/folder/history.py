"""The versions of a folder pack. Publishing, pinning, rolling back and pruning each commit the next index."""

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from h5press.errors import FileError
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
    last_number,
    names_in,
    new_name,
    read_index,
)
from h5press.storage.locks import locked
from h5press.storage.publish import create_if_absent


def foreign_entry(folder: Path) -> str | None:
    """Something that shows the folder to be no pack, and not what a first run has left of one."""
    if is_folder_pack(folder):
        return None
    is_begun = (folder / VERSIONS / UNPUBLISHED).exists()
    for name in names_in(folder):
        if name in (VERSIONS, SHARDS) and (folder / name).is_dir():
            if not is_begun and (inside := names_in(folder / name)):
                return f"{name}/{inside[0]}"
        elif name not in (".DS_Store", ".gitkeep", ".gitignore", "lost+found") and not name.startswith(".pack."):
            return name
    return None


def begin(folder: Path) -> None:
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


def pruned(folder: Path, index: Index, keep: Keep) -> Index:
    earlier = [entry for entry in index.versions if entry.file != index.current and not entry.pinned]
    dropped = {
        entry.file
        for rank, entry in enumerate(sorted(earlier, key=lambda entry: -(entry.replaced or 0)))
        if not (path := folder / VERSIONS / entry.file).exists()
        or not (keep.covers(rank, entry.replaced or 0) or (keep != Keep() and is_being_read(path)))
    }
    return index._replace(versions=tuple(entry for entry in index.versions if entry.file not in dropped))


def commit(folder: Path, index: Index) -> Index:
    """`index` has the number of the one that it follows. That one is emptied and stays, so that no slow writer can
    take its number."""
    following, is_sound = index._replace(number=index.number + 1), False
    with suppress(DamagedIndexError):
        is_sound = read_index(folder).number == index.number
    try:
        create_if_absent(index_path(folder, following.number), following.to_text())
    except FileExistsError:
        raise FileError(
            f"Another run has changed {folder} meanwhile, so this one has changed nothing. Run it again."
        ) from None
    with suppress(OSError):
        if is_sound and index.number:
            (empty := folder / VERSIONS / f".{new_name()}.incoming").touch()
            empty.replace(index_path(folder, index.number))  # a backup may have a hard link to the full one
    return following


def rebuilt_index(folder: Path) -> Index:
    """From the versions that can be read. Which of them were pinned is lost with the index, so all of them are."""
    paths = [folder / VERSIONS / name for name in filter(FILE_NAME.fullmatch, names_in(folder / VERSIONS))]
    index = Index(last_number(folder))
    for path in sorted(paths, key=os.path.getmtime):
        with suppress(FileError):
            index = with_current(index, Entry(path.name, str(open_pack(path).digest), pinned=True))
    return index


def sweep(folder: Path, spared: Collection[str] = ()) -> None:
    """Deletes the files that no version needs. It is called under the writer's lock, so none is another run's.

    Raises FileError, and deletes nothing, if the index or the current version is damaged.
    """
    index = read_index(folder)
    listed = [entry.file for entry in index.current_first()]
    if listed:
        listed_shards(FileRef.to(folder))  # until a damaged version is replaced, its shards may be all that is left
    for name in names_in(folder / VERSIONS):
        if (
            (FILE_NAME.fullmatch(name) and name not in listed)
            or name.endswith(".incoming")
            or (listed and name == UNPUBLISHED)
        ):
            (folder / VERSIONS / name).unlink()
    unneeded = {name for name in names_in(folder / SHARDS) if FILE_NAME.fullmatch(name.replace(".damaged", ".h5"))}
    unneeded.difference_update(spared)
    for file in listed:
        if unneeded:
            with suppress(FileError, FileNotFoundError):  # nothing can be read of that version
                for shard in listed_shards(FileRef.to(folder / VERSIONS / file)):
                    unneeded -= {shard.name, shard.name.replace(".h5", ".damaged")}
    for name in unneeded:
        (folder / SHARDS / name).unlink(missing_ok=True)


def remove_folder_pack(path: str) -> None:
    """Leaves whatever else the user has put there."""
    with locked(anchor := anchor_in(Path(path))):
        if any(entry.pinned for entry in read_index(Path(path)).versions):
            raise FileError(f"{path} has a pinned version, so it is not removed. Unpin that first.")
        for name in (VERSIONS, SHARDS):
            shutil.rmtree(os.path.join(path, name))
        beside(anchor, "stamps").unlink(missing_ok=True)
    with suppress(OSError):
        os.rmdir(path)
