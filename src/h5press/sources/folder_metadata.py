"""More columns for a folder's files, from a `metadata.csv` or `metadata.jsonl` beside them, as Hugging Face has it, or
from a `.txt` or `.json` file named after each."""

import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.sources.base import Reading, shown_path
from h5press.sources.inputs import Files
from h5press.sources.listing import stem_of, suffix_of
from h5press.storage.files import Array
from h5press.words import counted

if TYPE_CHECKING:
    from h5press.sources.tables.source import TableSource

_FILE_NAME = "file_name"


def is_metadata(path: str, store: Files) -> bool:
    if not path.lower().endswith(("/metadata.csv", "/metadata.jsonl")):
        return False
    with store.open(path) as file:
        return bool(re.search(rb"\bfile_name\b", file.read(1 << 20).lower().replace(b"\0", b"")))


def metadata_table(root: str, tables: list[str], _: list[str], reading: Reading, store: Files) -> TableSource:
    from h5press.sources.tables.source import TableSource

    files: dict[str, dict[str, Any]] = {f"{root}/{path}": {} for path in tables}
    return TableSource(next(iter(files)), files, store, _for_metadata(reading))


def _for_metadata(reading: Reading) -> Reading:
    columns = {**(reading.recipe.columns or {}), _FILE_NAME: "text"}
    recipe = reading.recipe.model_copy(update={"columns": columns, "key": None, "select": None, "root": None})
    return Reading(recipe, reading.scratch, has_costly_rows=True, is_transformed=True)


def sidecars_of(media: list[str], others: list[str]) -> list[str]:
    """None unless at least half of the files have one."""
    texts = [path for path in others if suffix_of(path) in (".txt", ".json")]
    stems = set(map(stem_of, media)) if 2 * len(texts) >= len(media) else set()
    found = [path for path in texts if stem_of(path) in stems]
    return found if 2 * len(set(map(stem_of, found))) >= len(stems) else []


def sidecar_table(root: str, sidecars: list[str], media: list[str], reading: Reading, store: Files) -> TableSource:
    from h5press.sources.formats.listed import Listed, ListedSource, Tree, add_fields

    by_stem: dict[str, dict[str, Any]] = {}
    for path, text in Tree(root, [], store, reading).texts(sidecars):
        add_fields(by_stem.setdefault(stem_of(path), {}), path, text)
    rows = [{_FILE_NAME: path, **by_stem[stem_of(path)]} for path in media if stem_of(path) in by_stem]
    return ListedSource(root, Listed("", root, rows, {}, key=_FILE_NAME), store, _for_metadata(reading))


class Metadata:
    """`names` are the columns that it adds."""

    def __init__(self, root: str, table: TableSource, media_column: str) -> None:
        self.table = table
        self.names = [name for name in self.table.column_names if name != _FILE_NAME]
        self._root, self._lines = root, list[int | None]()
        where = shown_path(self.table.location)
        if self.table.has_files:
            raise RecipeError(f"To load more files for each row, pack {where} itself, with `columns`.")
        if "boxes" in self.table.kinds:
            raise RecipeError(f"For `boxes`, pack {where} itself, with {_FILE_NAME}=image among its `columns`.")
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
            self.table.notes.append(
                f"The metadata lacks {counted(len(unnamed), 'file')}, such as {unnamed[0]}. They get None."
            )
        self._lines = [line for found in lines.values() for line in found or [None]]
        return [path for path, found in lines.items() for _ in found or [None]]

    def cells(self, row: int) -> dict[str, Any]:
        line = self._lines[row]
        found = {} if line is None else self.table.loaded(line)
        return {name: found.get(name) for name in self.names}

    def facts(self) -> Array:
        facts = self.table.facts()
        return np.array([0 if line is None else facts[line] for line in self._lines], np.uint64)
