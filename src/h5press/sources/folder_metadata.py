"""More columns for a folder's files, from a `metadata.csv` or `metadata.jsonl` beside them, as Hugging Face has it."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.recipe import Recipe
from h5press.sources.base import Reading, shown_path
from h5press.sources.inputs import Files
from h5press.storage.files import Array

_FILE_NAME = "file_name"


def is_metadata(path: str, store: Files) -> bool:
    if not path.lower().endswith(("/metadata.csv", "/metadata.jsonl")):
        return False
    with store.open(path) as file:
        return bool(re.search(rb"\bfile_name\b", file.read(1 << 20).lower().replace(b"\0", b"")))


class Metadata:
    """`names` are the columns that it adds."""

    def __init__(
        self, root: str, tables: list[str], media_column: str, recipe: Recipe, scratch: Path, store: Files
    ) -> None:
        from h5press.sources.tables.source import TableSource

        changes = {"columns": {**(recipe.columns or {}), _FILE_NAME: "text"}, "key": None, "select": None, "root": None}
        files: dict[str, dict[str, Any]] = {f"{root}/{path}": {} for path in tables}
        reading = Reading(recipe.model_copy(update=changes), scratch, has_costly_rows=True, is_transformed=True)
        self.table = TableSource(next(iter(files)), files, store, reading)
        self.names = [name for name in self.table.column_names if name != _FILE_NAME]
        self._root, self._lines = root, list[int | None]()
        where = shown_path(self.table.location)
        if self.table.has_files:
            raise RecipeError(f"To load more files for each row, pack {where} itself, with `columns`.")
        if clash := {media_column, "path"}.intersection(self.names):
            raise DataError(f"{where} has a column {min(clash)!r}, as the files have. Rename it.")

    def join(self, paths: list[str]) -> list[str]:
        """Each row's file. There is a row for each line, and for each file that no line names."""
        lines: dict[str, list[int | None]] = {path: [] for path in paths}
        for line in range(self.table.length or 0):
            path = os.path.normpath(self.table.path_named(line, _FILE_NAME) or "").removeprefix(
                f"{os.path.normpath(self._root)}/"
            )
            if path not in lines:
                raise DataError(f"{self.table.locate(line)}: there is no file {path} to pack. Mend or remove the line.")
            lines[path].append(line)
        if unnamed := [path for path, found in lines.items() if not found]:
            self.table.notes.append(f"The metadata lacks {len(unnamed):,} files, such as {unnamed[0]}. They get None.")
        self._lines = [line for found in lines.values() for line in found or [None]]
        return [path for path, found in lines.items() for _ in found or [None]]

    def cells(self, row: int) -> dict[str, Any]:
        line = self._lines[row]
        found = {} if line is None else self.table.loaded(line)
        return {name: found.get(name) for name in self.names}

    def facts(self) -> Array:
        facts = self.table.facts()
        return np.array([0 if line is None else facts[line] for line in self._lines], np.uint64)
