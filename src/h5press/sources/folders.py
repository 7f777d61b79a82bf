"""Folders of images, audio, text or `.npy` files: flat, by class, or by split and class."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.recipe import Recipe
from h5press.sources.base import Inputs, Reading, hash_texts, numbered_repeats, shown_path
from h5press.sources.classes import listed_classes, number_classes
from h5press.sources.folder_layout import Layout
from h5press.sources.folder_metadata import Metadata, is_metadata, metadata_table, sidecar_table, sidecars_of
from h5press.sources.inputs import Files
from h5press.sources.listing import KINDS, folder_of, suffix_of
from h5press.sources.media import MediaSource
from h5press.sources.tables.names import stretch_columns
from h5press.storage.files import Array

_PLURALS = {"image": "images", "audio": "audio files", "text": "texts", "npy": "arrays"}


class Folder(MediaSource):
    kind = "folder"
    has_files = True

    def __init__(self, root: str, paths: list[str], recipe: Recipe, location: str, scratch: Path, store: Files) -> None:
        by_kind = defaultdict(list)
        for path in paths:
            by_kind[KINDS.get(suffix_of(path))].append(path)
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
        self.audio_columns = ["audio"] * (self._kind == "audio")
        beside = [] if tables or self._kind == "text" else sidecars_of(self._paths, by_kind["text"] + by_kind[None])
        open_table = sidecar_table if beside else metadata_table
        tables = tables or beside
        table = open_table(root, tables, self._paths, Reading(recipe, scratch), store) if tables else None
        self.metadata = table and Metadata(root, table, self._column)
        self._stretch_columns = stretch_columns(self.metadata.names) if self.metadata and self._kind == "audio" else []
        self._places = self._read_layout({folder_of(path) for others in by_kind.values() for path in others})
        if left_out := len(paths) - len(self._paths) - len(tables):
            used = {*self._paths, *tables}
            example = next(path for path in paths if path not in used)
            self.notes.append(f"Left out {left_out:,} other files, such as {example}.")
        if self.metadata:
            self._paths = self.metadata.join(self._paths)
            self.classes |= self.metadata.table.classes
            self.notes += self.metadata.table.notes
        self.length, self.form = len(self._paths), f"a folder of {_PLURALS[self._kind]}"
        self.form += " with text or JSON beside them" if beside else " with metadata" if tables else ""
        self.splits = list(dict.fromkeys(place["split"] for place in self._places.values() if place.get("split")))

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
            self._paths = [path for path in self._paths if folder_of(path) in places]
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
        row = {**row, **self._places[folder_of(path)], "path": path}
        return {**row, **cells, **row} if cells else row

    def locate(self, index: int) -> str:
        return f"{shown_path(f'{self._root}/{self._paths[index]}')} (row {index})"

    def inputs(self) -> Inputs:
        places = dict(zip(self._places, hash_texts(list(map(repr, self._places.values()))).tolist()))
        facts = np.array([places[folder_of(path)] for path in self._paths], np.uint64)
        if self.metadata:
            return Inputs(numbered_repeats(self._paths), facts + self.metadata.facts())
        return Inputs(self._paths, facts)

    def identities(self) -> Array | None:
        return hash_texts(self._paths) if self.recipe.key else None

    def files(self, index: int) -> list[str]:
        return [f"{self._root}/{self._paths[index]}"]

    def settings(self) -> Any:
        return super().settings(), self.metadata and self.metadata.table.settings()


def _main_kind(by_kind: dict[str | None, list[str]], recipe: Recipe) -> str:
    """Text files beside images or audio describe them, and an image among audio is a cover."""
    if recipe.tokenizer and by_kind["text"]:
        return "text"
    most = max(("audio", "image", "npy"), key=lambda kind: len(by_kind[kind]))
    return most if by_kind[most] else "text"
