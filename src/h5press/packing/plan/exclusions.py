"""Reads the file that `exclude` names."""

import os
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from h5press.dependencies.fingerprint import fingerprint
from h5press.errors import DataError, RecipeError
from h5press.format.cells import Cells
from h5press.format.encode import encode
from h5press.format.structure import Structure
from h5press.format.types import ValueType
from h5press.format.value_hashes import digests_of
from h5press.packing.evaluate.pipeline import Pipeline
from h5press.packing.evaluate.tokenizing import Tokenizer
from h5press.packing.pieces import Coverage, Group
from h5press.recipe import Recipe
from h5press.sources.base import Reading, Source, hash_texts, identities_of, shown_path
from h5press.sources.inputs import Files
from h5press.sources.media import text_encoding
from h5press.sources.opening import open_path
from h5press.sources.packs import StoredRows
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array

_BLOCK_ROWS, _NONE = 4096, np.zeros(0, np.uint64)


class Exclusions(NamedTuple):
    """Sorted hashes of keys, and of values of the `unique` column. `types` and `classes` are those of the values."""

    keys: Array = _NONE
    values: Array = _NONE
    types: frozenset[ValueType] = frozenset()
    classes: list[str] | None = None

    @property
    def fingerprint(self) -> str:
        return xxh3_64_hexdigest(self.keys.tobytes() + b"|" + self.values.tobytes())

    def check_comparable(self, name: str, own: ValueType, classes: list[str] | None) -> None:
        """Values are compared as they are stored, so a difference here would drop no row, or the wrong ones."""
        if not len(self.values):
            return
        if any(found.is_number for found in self.types) != own.is_number:
            raise DataError(
                f"{name!r} holds numbers in only one of the rows and `exclude`. Give it a kind with `columns`."
            )
        if classes != self.classes:
            raise DataError(
                f"The rows and `exclude` do not number the classes of {name!r} alike. Pack that file with the same "
                "`columns` and `classes`, and name the pack."
            )
        for found in self.types:
            is_by_value = not own.ndim and not ("float" in own.dtype and "float" in found.dtype)
            if own.is_number and found.is_number and found.dtype != own.dtype and not is_by_value:
                raise DataError(
                    f"{name!r} is {own} in the rows, but {found} in `exclude`. Pack that file with "
                    f"`dtypes: {{{name}: {own.dtype}}}`, and name the pack."
                )


def unique_column(recipe: Recipe) -> str | None:
    """As the evaluated rows have it, in which tokens have replaced their text."""
    if recipe.tokenizer and recipe.unique and find_column(recipe.unique, [recipe.chat or recipe.text_column or "text"]):
        return "input_ids" if recipe.chat else "tokens"
    return recipe.unique


def _opened(reading: Reading, columns: dict[str, str]) -> Source:
    cleared = dict.fromkeys(("arrays", "select", "key", "root", "header", "classes", "split", "attrs"))
    recipe = reading.recipe.model_copy(update={**cleared, "source": reading.recipe.exclude, "columns": columns or None})
    return open_path(Reading(recipe, reading.scratch))


def _names(source: Source) -> list[str]:
    return list(getattr(source, "column_names", None) or Structure.of(source.item(0)).names)


def _first_among(names: list[str], *wanted: str | None) -> str | None:
    return next(filter(None, (find_column(name, names) for name in wanted if name)), None)


def _cells(source: Source, name: str, rows: range) -> Cells:
    if found := source.columns(rows.start, rows.stop):
        return encode(found[1][found[0].names.index(name)])
    return encode([source.item(row)[name] for row in rows])


def _of_keys(keys: list[str]) -> Exclusions:
    return Exclusions(np.unique(hash_texts([key.replace("\\", "/") if "." in key else key for key in keys] + keys)))


def _check_tokenizer(excluded: Source, rows: Source, pipeline: Pipeline) -> None:
    own = fingerprint(pipeline.tokenizer.description)[:16] if pipeline.tokenizer else rows.tokenizer
    if own and excluded.tokenizer and own != excluded.tokenizer:
        raise DataError(
            f"{shown_path(excluded.location)}, which `exclude` names, was made with another tokenizer than the rows. "
            "Pack them with one."
        )


def read_exclusions(reading: Reading, rows: Source, pipeline: Pipeline) -> Exclusions:
    recipe, path = reading.recipe, reading.recipe.exclude
    if path is None:
        return Exclusions()
    if path.lower().endswith(".txt"):
        try:
            lines = Files().read(path).decode(text_encoding(recipe)).splitlines()
        except UnicodeError:
            raise DataError(
                f"{shown_path(path)} is not {recipe.encoding} text. Save it so, or name its `encoding`."
            ) from None
        return _of_keys([line.strip() for line in lines if line.strip()])
    source = _opened(reading, {})
    names = _names(source)
    if name := _first_among(names, recipe.unique, unique_column(recipe)):
        if name in ("tokens", "input_ids"):
            _check_tokenizer(source, rows, pipeline)
        return _of_values(source, name, reading, pipeline)
    if isinstance(source, StoredRows) or source.kind == "folder":
        if (inputs := source.inputs()) and inputs.keys:
            return Exclusions(np.unique(identities_of(inputs.keys)))
    elif name := names[0] if len(names) == 1 else _first_among(names, recipe.key or "path", "key"):
        source = _opened(reading, {name: "text"})
        keys = [key.strip() for row in range(source.length or 0) if (key := source.item(row)[name])]
        is_named = _first_among(names, recipe.key or "path", "key")
        return _of_keys(keys if is_named else [name, *keys])  # a bare list has had its first key taken for a header
    raise RecipeError(
        f"`exclude` cannot match {os.path.basename(path)}, whose columns are {', '.join(names[:20])}. It needs the "
        "column that `unique` names, or the rows' keys."
    )


def _of_values(source: Source, name: str, reading: Reading, pipeline: Pipeline) -> Exclusions:
    recipe, found, types = reading.recipe, [_NONE], set[ValueType]()
    kind = (recipe.columns or {}).get(recipe.unique or "")
    if kind and kind not in ("class", "classes") and not isinstance(source, StoredRows):
        source = _opened(reading, {name: kind})
    for start in range(0, source.length or 0, _BLOCK_ROWS):
        rows = range(start, min(start + _BLOCK_ROWS, source.length or 0))
        cells = _cells(source, name, rows)
        if unique_column(recipe) != recipe.unique and not cells.type.is_number:
            cells = _tokens(cells, rows, recipe, pipeline)
        types.add(cells.type)
        found.append(digests_of(cells)[:, 0])
    values = np.setdiff1d(np.concatenate(found), np.zeros(1, np.uint64))
    return Exclusions(values=values, types=frozenset(types), classes=source.classes.get(name))


def _tokens(cells: Cells, rows: range, recipe: Recipe, pipeline: Pipeline) -> Cells:
    if not isinstance(pipeline.tokenizer, Tokenizer):
        raise RecipeError("With `chat`, `exclude` must name a pack that was made with the same tokenizer, or keys.")
    name = recipe.text_column or "text"
    pipeline.tokenizer(group := Group(Coverage(rows), Structure.flat([name]), {name: cells}))
    return group.cells["tokens"]
