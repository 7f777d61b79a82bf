"""The numbering of class names."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path

import h5py

from h5press.errors import DataError, RecipeError
from h5press.format.opening import open_pack
from h5press.recipe import Recipe
from h5press.sources.tables.csv.types import MISSING
from h5press.storage.files import without_version

UNLABELLED = "-1"


def class_name(text: object) -> str:
    """macOS spells accents in file names differently from everyone else."""
    return unicodedata.normalize("NFC", str(text).strip())


def fixed_classes(recipe: Recipe, column: str) -> list[str] | str | None:
    return recipe.classes.get(column) if isinstance(recipe.classes, dict) else recipe.classes


def listed_classes(recipe: Recipe, column: str) -> list[str] | None:
    fixed = fixed_classes(recipe, column)
    names = _read_classes(fixed, column) if isinstance(fixed, str) else fixed
    return None if names is None else list(map(class_name, names))


def number_labels(
    found: set[str], recipe: Recipe, column: str, stored: list[str] | None
) -> tuple[list[str], dict[str, int]]:
    """A table's classes, and the number for each label. `stored` has the file's own names for 0, 1 and so on."""
    listed = listed_classes(recipe, column)
    if stored is not None:
        numbers = {str(number): number for number in range(len(stored))}
        if odd := found - numbers.keys() - {UNLABELLED}:
            raise DataError(f"Column {column!r} holds {min(odd)}, but its file names only {len(stored):,} classes.")
        if listed is None or not (isinstance(recipe.classes, dict) or column in (recipe.columns or ())):
            return stored, numbers
        names = {
            label: label if label in listed else class_name(stored[numbers[label]]) for label in found - {UNLABELLED}
        }
    else:
        names = _as_whole_numbers(found) if listed is None or not found <= set(listed) else {n: n for n in found}
        is_a_class = UNLABELLED in listed if listed is not None else not _means_no_class(set(names.values()))
        names = {label: name for label, name in names.items() if name != UNLABELLED or is_a_class}
    classes = number_classes(set(names.values()), recipe, column)
    places = {name: number for number, name in enumerate(classes)}
    return classes, {label: places[name] for label, name in names.items()}


def _as_whole_numbers(found: set[str]) -> dict[str, str]:
    """Among numbers, NA is no class, and pandas writes 1 as 1.0 where a column has such gaps."""
    present = found - MISSING - {"nan", "NaN"}
    if present and all(re.fullmatch(r"-?[0-9]+(\.0+)?", label) for label in present):
        return {label: label.partition(".")[0] for label in present}
    return {label: label for label in found}


def _means_no_class(found: set[str]) -> bool:
    """-1 is a class where it is the opposite of 1, or a step on a scale of negative numbers."""
    return found != {UNLABELLED, "1"} and not any(re.fullmatch("-[0-9.]+", label) for label in found - {UNLABELLED})


def number_classes(found: Collection[str], recipe: Recipe, column: str) -> list[str]:
    """The class list: the recipe's if it has one, else the names found, sorted."""
    classes = listed_classes(recipe, column)
    if classes is None:
        spellings: dict[str, str] = {}
        for name in sorted(found):
            if spellings.setdefault(name.casefold(), name) != name and len(name) > 1:
                raise DataError(
                    f"The classes {spellings[name.casefold()]!r} and {name!r} differ only in letter case. "
                    "Spell them alike or, if they are two classes, list all classes with `classes`."
                )
        by_value = all(re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", name) for name in found)
        return sorted(sorted(found), key=Decimal) if by_value else sorted(found)
    if len(set(classes)) < len(classes):
        raise RecipeError(f"`classes` lists {next(name for name in classes if classes.count(name) > 1)!r} twice.")
    if unknown := sorted(set(found) - set(classes)):
        raise DataError(f"`classes` does not list {', '.join(map(repr, unknown[:20]))}. Add them at its end.")
    return classes


def _read_classes(path: str, column: str) -> list[str]:
    if not h5py.is_hdf5(without_version(path)[0]):
        try:
            return [line for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
        except UnicodeError:
            raise RecipeError(f"{path} is not UTF-8 text. Save it as UTF-8, with one class on each line.") from None
    known = open_pack(path).classes
    if column not in known and len(known) != 1:
        raise RecipeError(f"{path} has no classes for the column {column!r}.")
    return known.get(column) or next(iter(known.values()))
