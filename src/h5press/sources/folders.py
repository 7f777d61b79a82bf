"""Folders of images, audio, text or `.npy` files: flat, by class, or by split and class."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from h5press.errors import DataError
from h5press.format import audio, images
from h5press.recipe import Recipe
from h5press.sources.base import Inputs, hash_texts, shown_path
from h5press.sources.classes import class_name, number_classes
from h5press.sources.media import MediaSource, read_file

_KINDS = {
    **dict.fromkeys(images.SUFFIXES, "image"),
    **dict.fromkeys(audio.SUFFIXES, "audio"),
    ".txt": "text",
    ".npy": "npy",
}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_README = {"readme", "readme.txt", "readme.md", "readme.rst"}


def walk(root: str, folder: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder below `root` with its files, by name. It follows links, and leaves out hidden files and litter."""
    here = os.path.realpath(os.path.join(root, folder))
    if here in above:
        return
    with os.scandir(here) as listing:
        entries = [entry for entry in listing if entry.name[0] != "." and entry.name.lower() not in _LITTER]
    folders = {entry.name for entry in entries if entry.is_dir()}
    yield folder, sorted(entry.name for entry in entries if entry.name not in folders)
    for name in sorted(folders):
        yield from walk(root, f"{folder}{name}/", (*above, here))


def list_files(root: str, output: str | None) -> list[str]:
    own = output and os.path.relpath(os.path.realpath(output), os.path.realpath(root))
    paths = (folder + name for folder, names in walk(root) for name in names if name.lower() not in _README)
    return [path for path in paths if path != own]


def suffix_of(path: str) -> str:
    return path[path.rfind(".") :].lower()


class Folder(MediaSource):
    kind = "folder"
    has_files = True

    def __init__(self, root: str, paths: list[str], recipe: Recipe, location: str | None = None) -> None:
        by_kind = defaultdict(list)
        for path in paths:
            by_kind[_KINDS.get(suffix_of(path))].append(path)
        self._kind = _main_kind(by_kind, recipe)
        super().__init__(location or root, recipe, {self._kind})
        self._root, self._paths = root, by_kind[self._kind]
        if not self._paths:
            found = f"It has {len(paths):,} other files, such as {paths[0]}." if paths else "It has no files at all."
            raise DataError(f"{shown_path(root)} holds no images, audio, text, arrays or tables. {found}")
        self._places = self._read_layout()
        self._paths = [path for path in self._paths if _folder_of(path) in self._places]
        self.length = len(self._paths)
        if self.length < len(paths):
            packed = set(self._paths)
            example = next(path for path in paths if path not in packed)
            self.notes.append(f"Left out {len(paths) - self.length:,} other files, such as {example}.")

    def _read_layout(self) -> dict[str, dict[str, Any]]:
        """The label and split of each folder that is packed."""
        parts = {folder: folder.split("/")[:-1] for folder in set(map(_folder_of, self._paths))}
        tops = {names[0] for names in parts.values() if names}
        splits = {top for top in tops if top.lower() in _SPLITS}
        if splits != tops and len({names[0] for names in parts.values() if names[1:] and names[0] in splits}) > 1:
            raise DataError(
                f"{shown_path(self._root)} has the splits {', '.join(sorted(splits))}, and beside them "
                f"{min(tops - splits)!r}, which is neither a split nor a class. Move it away, or into a split."
            )
        depth = int(bool(tops) and splits == tops)
        # A file that lies beside class folders or splits belongs to none of them.
        parents = {tuple(names[:level]) for names in parts.values() for level in range(min(len(names), depth + 1))}
        parts = {folder: names for folder, names in parts.items() if tuple(names) not in parents}
        labels = {folder: class_name(names[depth]) for folder, names in parts.items() if len(names) > depth}
        places: dict[str, dict[str, Any]] = {folder: {} for folder in parts}
        if labels:
            self.classes["label"] = number_classes(set(labels.values()), self.recipe, "label")
            numbers = {name: number for number, name in enumerate(self.classes["label"])}
        for folder, place in places.items():
            if labels:
                place["label"] = numbers[labels[folder]] if folder in labels else None
            place["path"] = None
            if depth:
                place["split"] = parts[folder][0].lower()
        return places

    def loaded(self, index: int) -> dict[str, Any]:
        path = self._paths[index]
        value, rate = self.load(self._kind, read_file(f"{self._root}/{path}"))
        row = {"array" if self._kind == "npy" else self._kind: value, **({"sample_rate": rate} if rate else {})}
        return {**row, **self._places[_folder_of(path)], "path": path}

    def locate(self, index: int) -> str:
        return f"{shown_path(f'{self._root}/{self._paths[index]}')} (row {index})"

    def inputs(self) -> Inputs:
        facts = {folder: repr(place) for folder, place in self._places.items()}
        return Inputs(self._paths, hash_texts([facts[_folder_of(path)] for path in self._paths]))

    def files(self, index: int) -> list[str]:
        return [f"{self._root}/{self._paths[index]}"]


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
