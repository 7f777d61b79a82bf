"""Python rows, some of whose values `columns` declares to be files, boxes or classes."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.recipe import Recipe, suggest
from h5press.sources.base import Inputs, Source, hash_texts
from h5press.sources.classes import listed_classes, number_labels
from h5press.sources.file_cells import FileCells
from h5press.sources.inputs import Files
from h5press.sources.media import as_stored, as_transformed
from h5press.sources.tables.keys import labels_in, listed_labels
from h5press.storage.files import Array


class Declared(FileCells):
    """Relative paths start at `root`, or at the working directory."""

    def __init__(self, rows: Source, recipe: Recipe) -> None:
        super().__init__(rows.location, recipe, set(), Files())
        self._rows, self._folder, self.dataset = rows, os.getcwd(), getattr(rows, "dataset", None)
        self.length, self.info, self.form, self.splits = rows.length, rows.info, rows.form, rows.splits
        self.origin, self.factory, self.classes = None, rows.factory, dict(rows.classes)
        self.declare(dict(recipe.columns or {}))
        first = self._checked(rows.item(0)) if rows.length else None
        self.with_paths = {
            name for name in self.file_columns if not first or not isinstance(first[name], bytes | bytearray)
        }
        self.allows_gaps, self._inputs = True, rows.inputs()
        self.has_files = bool(self.with_paths and self._inputs)
        self._numbers: dict[str, dict[str, int]] = {}
        if names := [name for name, kind in self.meanings.items() if kind in ("class", "classes")]:
            self._number_classes(names)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inputs": None}

    def _checked(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            raise RecipeError(f"`columns` needs rows that are dicts, and {self.location} gives a {type(row).__name__}.")
        for name in self.meanings.keys() - row.keys():
            raise RecipeError(f"`columns` names {name!r}, which the rows lack.{suggest(name, list(map(str, row)))}")
        return dict(row)

    def _labels(self, name: str, cell: Any) -> list[str]:
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        labels, codes = labels_in(listed_labels(cell) if self.meanings[name] == "classes" else [cell])
        return [labels[code] for code in codes.tolist()]

    def _number_classes(self, names: list[str]) -> None:
        """Without `classes`, all rows are read once to find them."""
        found = {name: set(listed_classes(self.recipe, name) or ()) for name in names}
        if unlisted := [name for name in names if not found[name]]:
            if self.length is None:
                raise RecipeError(
                    f"{self.location} is read only once, so list the classes of {unlisted[0]!r} with `classes`."
                )
            for row in map(self._checked, map(self._rows.item, range(self.length))):
                for name in unlisted:
                    found[name].update(self._labels(name, row[name]))
        for name in names:
            stored = self.classes.get(name)
            found[name] = set(map(str, range(len(stored)))) if stored else found[name] - {""}
            self.classes[name], self._numbers[name] = number_labels(found[name], self.recipe, name, stored)

    def _numbered(self, name: str, cell: Any) -> Any:
        labels, numbers = self._labels(name, cell), self._numbers[name]
        for label in labels:
            if label not in numbers and label not in ("", "-1", "nan", "NA"):
                raise DataError(f"column {name!r} holds {label!r}, which `classes` does not list")
        if self.meanings[name] == "class":
            return numbers.get(labels[0])
        return np.array([numbers[label] for label in labels if label in numbers], np.int64)

    def plain_cell(self, cell: Any) -> Any:
        return cell

    def _loaded(self, item: Any) -> dict[str, Any]:
        row = self._checked(item)
        for name, kind in self.meanings.items():
            if name in self._numbers:
                row[name] = self._numbered(name, row[name])
            elif kind in ("text", "float") and row[name] is not None:
                row[name] = str(row[name]) if kind == "text" else float(row[name])
        return self.load_row(row, self._folder)

    def loaded(self, index: int) -> dict[str, Any]:
        return self._loaded(self._rows.item(index))

    def stream(self) -> Iterator[Any]:
        return self._rows.stream()

    def streamed(self, item: Any, transform: Callable[[Any], Any] | None) -> Any:
        return as_transformed(self._loaded(item), transform) if transform else as_stored(self._loaded(item))

    def where_paths_start(self) -> str:
        return f". Paths start at {'`root`' if self.recipe.root else 'the working directory; `root` names another'}"

    def inputs(self) -> Inputs | None:
        found = self._inputs
        return found and found._replace(facts=found.facts + hash_texts([repr(self._numbers)]))

    def identities(self) -> Array | None:
        return self._rows.identities()

    def content(self, index: int) -> Any:
        return self._rows.item(index)

    def files(self, index: int) -> list[str]:
        row = self._checked(self._rows.item(index)) if self.has_files else {}
        return self.files_in({name: row[name] for name in self.file_columns if row}, self._folder)

    def settings(self) -> Any:
        return super().settings(), self._rows.settings()
