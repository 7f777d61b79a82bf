"""Assigns rows to splits. A row's split depends on its own key or value alone, so not on what other rows there are."""

from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import RecipeError
from h5press.format.cells import Cells
from h5press.format.decode import to_rows
from h5press.format.encode import from_blobs
from h5press.format.padded import row_blocks
from h5press.format.table import Pack
from h5press.format.types import STR
from h5press.packing.pieces import Group
from h5press.packing.steps import column_named, put_column
from h5press.recipe import Recipe, suggest
from h5press.sources.table_files import find_column
from h5press.storage.files import Array


def _as_texts(cells: Cells) -> list[str]:
    plain = [value.tolist() if hasattr(value, "tolist") else value for value in to_rows(cells)]
    return [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in plain]


def _as_typed(texts: list[str], classes: list[str] | None) -> list[str]:
    """A recipe calls a class by its name, and not by its number."""
    names = {str(number): name for number, name in enumerate(classes or ())}
    return [names.get(text, text) for text in texts]


def _listed(recipe: Recipe) -> dict[str, str]:
    """The split of each value that the recipe names."""
    return {value: name for name, given in (recipe.split or {}).items() if isinstance(given, list) for value in given}


def assign_splits(recipe: Recipe, classes: dict[str, list[str]], keys: Array, group: Group) -> None:
    shares: dict[str, Any] = {n: share for n, share in sorted((recipe.split or {}).items()) if isinstance(share, float)}
    shares.pop("train", None)
    if recipe.split_by:
        column = column_named(recipe.split_by, group, "split_by")
        texts = _as_texts(group.cells[column])
        hashed = [text.encode("utf-8", "surrogatepass") for text in texts]
    else:
        hashed = [key.to_bytes(8) for key in np.repeat(keys, group.covers.rows_each()).tolist()]
    points, names = np.array(list(map(xxh3_64_intdigest, hashed)), np.uint64) / 2.0**64, [*shares, "train"]
    chosen = [names[number] for number in np.searchsorted(np.cumsum(list(shares.values())), points, "right").tolist()]
    if listed := _listed(recipe):
        chosen = list(map(listed.get, _as_typed(texts, classes.get(column)), chosen))
    put_column(group, "split", from_blobs(STR, list(map(str.encode, chosen))))


def check_listed_values(recipe: Recipe, classes: dict[str, list[str]], pack: Pack | None) -> None:
    """A mistyped one would leave its rows in training. `pack` is None if the column may have been changed since."""
    listed, wanted = _listed(recipe), recipe.split_by or ""
    if column := find_column(wanted, list(classes)):
        found = set(classes[column])
    elif listed and pack and (column := find_column(wanted, list(pack.schema.columns))):
        blocks = row_blocks(pack.schema.columns[column])
        found = {text for rows in blocks for text in _as_texts(pack.read([column], rows)[0])}
    else:
        return
    for value in sorted(listed.keys() - found):
        raise RecipeError(f"`split` lists {value!r}, which no row has as {column!r}.{suggest(value, sorted(found))}")
