"""Tells columns of boxes and points, which resizing an image would leave stale."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from h5press.errors import RecipeError
from h5press.format.nested import Typed
from h5press.format.values import from_typed
from h5press.sources.split_names import words_of

_NAMES = re.compile(
    r"(?i)(^|[^a-z])(b?box(es)?|bndbox|rects?|rois?|keypoints?|landmarks?|polygons?|[xy]_?(min|max|center))($|[^a-z])"
)
_PARTNERS = {"x": "y", "left": "top", "cx": "cy"}
_SAMPLE_ROWS = 200


def _positions_among(names: Iterable[Any]) -> set[str]:
    """Such as `x1` beside `y1`, and `nose_x` beside `nose_y`."""
    words = {tuple(words_of(str(name))): str(name) for name in names}
    partners = {own: tuple(_PARTNERS.get(word, word) for word in own) for own in words}
    return {words[own] for own, partner in partners.items() if partner != own and partner in words}


def _holds_coordinates(name: str, cell: Any, depth: int = 0) -> bool:
    cell = from_typed(cell) if type(cell) is Typed else cell.tolist() if isinstance(cell, np.ndarray) else cell
    if name.lower() == "points" and isinstance(cell, list):
        return True
    if _NAMES.search("_".join(words_of(name))) and (
        not isinstance(cell, str) or re.fullmatch(r"[\s\d.,;()\[\]-]+", cell)
    ):
        return not isinstance(cell, bool | None)
    if isinstance(cell, dict) and depth < 3:
        return bool(_positions_among(cell)) or any(_holds_coordinates(str(k), v, depth + 1) for k, v in cell.items())
    if isinstance(cell, list) and cell and depth < 3:
        is_boxes = all(isinstance(item, list) and len(item) == 4 and type(item[0]) in (int, float) for item in cell)
        return is_boxes or _holds_coordinates("", cell[0], depth + 1)
    return False


def refuse_coordinates(columns: Mapping[str, Sequence[Any]]) -> None:
    positions = _positions_among(columns)
    for name, cells in columns.items():
        if name in positions or any(_holds_coordinates(name, c) for c in cells[:_SAMPLE_ROWS]):
            raise RecipeError(
                f"`size` and `max_size` resize the images, so the coordinates in {name!r} would not fit. If they "
                "are x1, y1, x2, y2, give them the kind `boxes`. Else resize both in a transform, or leave them out."
            )
