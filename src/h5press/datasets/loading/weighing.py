"""Weights that come from a column."""

from collections.abc import Sequence

import numpy as np

from h5press.datasets.view import View
from h5press.errors import RecipeError
from h5press.format.decode import to_rows
from h5press.format.readable import Rows
from h5press.format.types import TEXT_LEAVES, as_numbers
from h5press.storage.files import Array


def _one_each(view: View, name: str, rows: Rows, option: str, takes_text: bool) -> Array:
    """Text is given as numbers that are equal where it is."""
    column = view.column(name)
    is_text = takes_text and column.type.leaf in TEXT_LEAVES
    if not is_text and not (column.type.is_number and view.largest_shape(name) in ((), (1,))):
        raise RecipeError(f"`{option}` needs a column with one value a row, and {name!r} holds {column.label}.")
    (cells,) = view.cells([name], rows)
    has_value = cells.mask() if is_text else cells.mask() & (cells.lengths() > 0)
    if not has_value.all():
        row = has_value.argmin()
        raise RecipeError(f"`{option}` names {name!r}, which has no value in row {row}. Leave it out with select().")
    if not is_text:
        return as_numbers(cells.values, column.type.dtype)
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in to_rows(cells)], np.int64)


def weights_in(view: View, name: str, rows: Rows) -> Array:
    return _one_each(view, name, rows, "weights", False)


def balancing(view: View, name: str, rows: Rows, part_lengths: Sequence[int]) -> Array:
    """Within each part of a mix, all classes weigh the same."""
    classes = _one_each(view, name, rows, "balance", True)
    if classes.dtype.kind == "f" and (classes != classes.round()).any():
        raise RecipeError(f"`balance` needs classes, and {name!r} holds fractions or NaN.")
    parts = np.split(classes, np.cumsum(part_lengths)[:-1])
    found = (np.unique(own, return_inverse=True, return_counts=True) for own in parts)
    return np.concatenate([1 / counts[numbers] for _, numbers, counts in found])
