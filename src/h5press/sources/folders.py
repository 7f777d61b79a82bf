"""Folders of images, audio, text or `.npy` files: flat, by class, or by split and class."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format import audio_containers, images
from h5press.recipe import Recipe
from h5press.sources.base import Inputs, hash_texts, numbered_repeats, shown_path
from h5press.sources.classes import listed_classes, number_classes
from h5press.sources.folder_layout import Layout
from h5press.sources.folder_metadata import Metadata, is_metadata
from h5press.sources.inputs import Files
from h5press.sources.media import MediaSource
from h5press.sources.tables.names import stretch_columns
from h5press.storage.files import Array
from h5press.storage.index import VERSIONS, is_folder_pack

_KINDS = {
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


class Folder(MediaSource):
    kind = "folder"
    has_files = True

    def __init__(self, root: str, paths: list[str], recipe: Recipe, location: str, scratch: Path, store: Files) -> None:
        by_kind = defaultdict(list)
        for path in paths:
            by_kind[_KINDS.get(suffix_of(path))].append(path)
        self._kind = _main_kind(by_kind, recipe)
        super().__init__(location, recipe, {self._kind}, store)
        self._root, self._paths = root, by_kind.pop(self._kind, [])
        self._column = "array" if self._kind == "npy" else self._kind
        if not self._paths:
            found = f"It has {len(paths):,} other files, such as {paths[0]}." if paths else "It has no files at all."
            raise DataError(f"{shown_path(root)} holds no images, audio, text, arrays or tables. {found}")
        if recipe.key not in (None, "path"):
            raise RecipeError(f"A folder's rows have one `key`, which is path. For {recipe.key!r}, use `split_by`.")
        tables = [path for path in by_kind[None] if is_metadata(f"{root}/{path}", store)]
        self.metadata = Metadata(root, tables, self._column, recipe, scratch, store) if tables else None
        self._stretch_columns = stretch_columns(self.metadata.names) if self.metadata and self._kind == "audio" else []
        self._places = self._read_layout({_folder_of(path) for others in by_kind.values() for path in others})
        if left_out := len(paths) - len(self._paths) - len(tables):
            used = {*self._paths, *tables}
            example = next(path for path in paths if path not in used)
            self.notes.append(f"Left out {left_out:,} other files, such as {example}.")
        if self.metadata:
            self._paths = self.metadata.join(self._paths)
            self.classes |= self.metadata.table.classes
            self.notes += self.metadata.table.notes
        self.length = len(self._paths)

    def _read_layout(self, other_folders: set[str]) -> dict[str, dict[str, Any]]:
        """The label and split of each folder, whose files alone stay. The metadata's own columns come first."""
        names, stated = defaultdict(list), self.metadata.names if self.metadata else []
        for path in self._paths:
            cut = path.rfind("/") + 1
            names[path[:cut]].append(path[cut:])
        listed = set(listed_classes(self.recipe, "label") or ())
        places = Layout(shown_path(self._root), names, other_folders, listed).places
        places = {folder: place for folder, place in places.items() if folder in names}
        if len(places) < len(names):
            self._paths = [path for path in self._paths if _folder_of(path) in places]
        labels = {place.label for place in places.values() if place.label is not None and "label" not in stated}
        if labels:
            self.classes["label"] = number_classes(labels, self.recipe, "label")
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(self.classes.get("label", ()))}
        has_splits = any(place.split for place in places.values()) and "split" not in stated
        return {
            folder: {
                **({"label": numbers.get(label)} if labels else {}),
                "path": None,
                **({"split": split} if has_splits else {}),
            }
            for folder, (split, label) in places.items()
        }

    def loaded(self, index: int) -> dict[str, Any]:
        path = self._paths[index]
        rate: int | None
        cells = self.metadata.cells(index) if self.metadata else {}
        stretch = [cells[name] for name in self._stretch_columns]
        if any(seconds is not None for seconds in stretch):
            value, rate = self.load_stretch(f"{self._root}/{path}", *stretch)
        else:
            value, rate = self.load(self._kind, self.store.read(f"{self._root}/{path}"))
        row = {self._column: value, **({"sample_rate": rate} if rate else {})}
        row = {**row, **self._places[_folder_of(path)], "path": path}
        return {**row, **cells, **row} if cells else row

    def locate(self, index: int) -> str:
        return f"{shown_path(f'{self._root}/{self._paths[index]}')} (row {index})"

    def inputs(self) -> Inputs:
        places = dict(zip(self._places, hash_texts(list(map(repr, self._places.values()))).tolist()))
        facts = np.array([places[_folder_of(path)] for path in self._paths], np.uint64)
        if self.metadata:
            return Inputs(numbered_repeats(self._paths), facts + self.metadata.facts())
        return Inputs(self._paths, facts)

    def identities(self) -> Array | None:
        return hash_texts(self._paths) if self.recipe.key else None

    def files(self, index: int) -> list[str]:
        return [f"{self._root}/{self._paths[index]}"]

    def settings(self) -> Any:
        return super().settings(), self.metadata and self.metadata.table.settings()


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _main_kind(by_kind: dict[str | None, list[str]], recipe: Recipe) -> str:
    """Text files beside images or audio are annotations, and an image among audio is a cover."""
    if recipe.tokenizer and by_kind["text"]:
        return "text"
    most = max(("audio", "image", "npy"), key=lambda kind: len(by_kind[kind]))
    return most if by_kind[most] else "text"


def holds_media(paths: list[str]) -> bool:
    return any(_KINDS.get(suffix_of(path), "text") != "text" for path in paths)
