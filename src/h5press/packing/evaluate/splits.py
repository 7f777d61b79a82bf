"""Assigns rows to splits. A row's split depends on what it is, and never on what other rows there are."""

from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import RecipeError
from h5press.format.cells import Cells
from h5press.format.decode import to_rows
from h5press.format.encode import encode
from h5press.format.padded import row_blocks
from h5press.format.readable import Readable
from h5press.packing.evaluate.steps import column_named, put_column
from h5press.packing.pieces import Group
from h5press.recipe import Recipe, suggest
from h5press.sources.base import hash_numbers, hash_texts
from h5press.sources.split_names import TRAINING
from h5press.sources.tables.names import find_column


def _as_texts(cells: Cells) -> list[str]:
    plain = [value.tolist() if hasattr(value, "tolist") else value for value in to_rows(cells)]
    return [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in plain]


def values_as_typed(cells: Cells, classes: list[str] | None) -> list[str]:
    """A class counts by its name, since its number depends on the other classes."""
    texts = _as_texts(cells)
    if not classes:
        return texts
    return [classes[int(text)] if text.isdecimal() and int(text) < len(classes) else text for text in texts]


def listed_values(recipe: Recipe) -> dict[str, str]:
    """The split of each value that the recipe names."""
    return {value: name for name, given in (recipe.split or {}).items() if isinstance(given, list) for value in given}


class Dealer:
    """Where the rows have splits already, it deals out those in training."""

    def __init__(self, recipe: Recipe) -> None:
        given = sorted((recipe.split or {}).items())
        shares = {name: share for name, share in given if isinstance(share, float) and name != "train"}
        self._column, self._listed = recipe.split_by, listed_values(recipe)
        self._names, self._edges = [*shares, "train"], np.cumsum(list(shares.values()))
        self._taken = {name.casefold() for name, _ in given} - {"train"}

    def __call__(self, group: Group, classes: dict[str, list[str]]) -> None:
        existing = find_column("split", list(group.cells))
        # With the hash that dealt them before, the rows that a new share would take are those that have gone already.
        salt = xxh3_64_intdigest(" ".join(self._names).encode()) if existing else 0
        if self._column:
            column = column_named(self._column, group, "split_by")
            texts = values_as_typed(group.cells[column], classes.get(column))
            hashes = hash_texts(texts, salt)
        else:
            assert group.covers.identities is not None
            hashes = np.repeat(hash_numbers(group.covers.identities, salt), group.covers.rows_each())
        chosen = np.array(self._names, object)[np.searchsorted(self._edges, hashes / 2.0**64, "right")].tolist()
        if self._listed:
            chosen = list(map(self._listed.get, texts, chosen))
        if existing:
            chosen = self._out_of_training(to_rows(group.cells[existing]), chosen)
        put_column(group, existing or "split", encode(chosen), existing)

    def _out_of_training(self, before: list[Any], chosen: list[str]) -> list[Any]:
        spelled = {name: str(name).strip().casefold() for name in set(before)}
        if clashing := [name for name in spelled if spelled[name] in self._taken or not isinstance(name, str | None)]:
            raise RecipeError(
                f"The rows have a column 'split' already, with the value {clashing[0]!r}. Give the new split another "
                "name, or leave that column out with `select`."
            )
        return [new if spelled[old] in TRAINING and new != "train" else old for old, new in zip(before, chosen)]


def check_listed_values(recipe: Recipe, classes: dict[str, list[str]], pack: Readable | None) -> None:
    """A mistyped one would leave its rows in training. `pack` is None if the column may have been changed since."""
    listed, wanted = listed_values(recipe), recipe.split_by or ""
    if column := find_column(wanted, list(classes)):
        found = set(classes[column])
    elif listed and pack and (column := find_column(wanted, list(pack.schema.columns))):
        blocks = row_blocks(pack.schema.columns[column])
        found = {text for rows in blocks for text in _as_texts(pack.read([column], rows)[0])}
    else:
        return
    if unknown := listed.keys() - found:
        value = min(unknown)
        raise RecipeError(f"`split` lists {value!r}, which no row has as {column!r}.{suggest(value, sorted(found))}")
