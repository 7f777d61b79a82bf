"""The numbering of class names."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

import h5py

from h5press.errors import DataError, RecipeError
from h5press.format.opening import open_pack
from h5press.recipe import Recipe


def class_name(text: object) -> str:
    """macOS spells accents in file names differently from everyone else."""
    return unicodedata.normalize("NFC", str(text).strip())


def fixed_classes(recipe: Recipe, column: str) -> list[str] | str | None:
    return recipe.classes.get(column) if isinstance(recipe.classes, dict) else recipe.classes


def number_classes(found: Collection[str], recipe: Recipe, column: str, numeric: bool = False) -> list[str]:
    """The class list: the recipe's if it has one, else the names found, sorted."""
    fixed = fixed_classes(recipe, column)
    if fixed is None:
        spellings: dict[str, str] = {}
        for name in sorted(found):
            if spellings.setdefault(name.casefold(), name) != name and len(name) > 1:
                raise DataError(
                    f"The classes {spellings[name.casefold()]!r} and {name!r} differ only in letter case. "
                    "Spell them alike or, if they are two classes, list all classes with `classes`."
                )
        by_value = numeric and all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in found)
        return sorted(sorted(found), key=int) if by_value else sorted(found)
    classes = list(map(class_name, _read_classes(fixed, column) if isinstance(fixed, str) else fixed))
    if len(set(classes)) < len(classes):
        raise RecipeError(f"`classes` lists {next(name for name in classes if classes.count(name) > 1)!r} twice.")
    if unknown := sorted(set(found) - set(classes)):
        raise DataError(f"`classes` does not list {', '.join(map(repr, unknown[:20]))}. Add them at its end.")
    return classes


def _read_classes(path: str, column: str) -> list[str]:
    if not h5py.is_hdf5(path):
        try:
            return [line for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
        except UnicodeError:
            raise RecipeError(f"{path} is not UTF-8 text. Save it as UTF-8, with one class on each line.") from None
    known = open_pack(path).classes
    if column not in known and len(known) != 1:
        raise RecipeError(f"{path} has no classes for the column {column!r}.")
    return known.get(column) or next(iter(known.values()))
