"""The files below a folder, and what kind each is."""

import os
from collections.abc import Iterator
from itertools import filterfalse

from h5press.errors import is_bucket_url
from h5press.format import audio_containers, images
from h5press.sources.inputs import Files
from h5press.storage.index import VERSIONS, is_folder_pack

KINDS = {
    **dict.fromkeys(images.SUFFIXES, "image"),
    **dict.fromkeys(audio_containers.SUFFIXES, "audio"),
    ".txt": "text",
    ".npy": "npy",
}
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_README = {"readme", "readme.txt", "readme.md", "readme.rst"}


def walk(root: str, folder: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder below `root` with its files. It follows links, and leaves out hidden files, litter and packs."""
    here = os.path.realpath(os.path.join(root, folder))
    if here in above:
        return
    with os.scandir(here) as listing:
        is_folder = {name: e.is_dir() for e in listing if (name := e.name)[0] != "." and name.lower() not in _LITTER}
    if is_folder.get(VERSIONS) and is_folder_pack(here):
        return
    yield folder, sorted(filterfalse(is_folder.get, is_folder))
    for name in sorted(filter(is_folder.get, is_folder)):
        yield from walk(root, f"{folder}{name}/", (*above, here))


def list_files(root: str, output: str | None) -> list[str]:
    own = output and os.path.relpath(os.path.realpath(output), os.path.realpath(root))
    folders = ((folder, names) for folder, names in walk(root) if not (own and folder.startswith(f"{own}/")))
    paths = [folder + name for folder, names in folders for name in names if name.lower() not in _README]
    return [path for path in paths if path != own]


def as_listed_locally(paths: list[str]) -> list[str]:
    """The keys below a prefix, as `list_files` would give them if they were a folder's files."""
    split = sorted((path.split("/") for path in paths), key=lambda parts: (parts[:-1], parts[-1]))
    shown = (parts for parts in split if not any(part[0] == "." or part.lower() in _LITTER for part in parts))
    return ["/".join(parts) for parts in shown if parts[-1].lower() not in _README]


def suffix_of(path: str) -> str:
    return path[path.rfind(".") :].lower()


def files_below(folder: str, store: Files, with_hidden: bool = False) -> list[str]:
    """On a disk, in a bucket or in an archive. They are relative to it."""
    if is_bucket_url(folder) and not store.members:
        store.list_below(folder)
    if not os.path.isdir(folder):
        prefix = f"{folder if is_bucket_url(folder) else os.path.normpath(folder)}/"
        found = [path[len(prefix) :] for path in store.members or store.listed if path.startswith(prefix)]
        return sorted(found) if with_hidden else as_listed_locally(found)
    if not with_hidden:
        return list_files(folder, None)
    return sorted(os.path.relpath(os.path.join(at, name), folder) for at, _, names in os.walk(folder) for name in names)


def folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def stem_of(path: str) -> str:
    """With its folders."""
    return path[: -len(".nii.gz")] if path.lower().endswith(".nii.gz") else path[: path.rfind(".")]


def holds_media(paths: list[str]) -> bool:
    return any(KINDS.get(suffix_of(path), "text") != "text" for path in paths)
