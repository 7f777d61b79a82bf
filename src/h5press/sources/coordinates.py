"""Tells columns of boxes and points, which resizing an image would leave stale."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from h5press.errors import RecipeError
from h5press.format.nested import Typed
from h5press.format.values import from_typed

_NAMES = re.compile(
    r"(?i)(^|[^a-z])(b?box(es)?|bndbox|rects?|rois?|keypoints?|landmarks?|polygons?|[xy]_?(min|max|center))($|[^a-z])"
)
_CORNERS = {"x1", "y1", "x2", "y2"}
_SAMPLE_ROWS = 200


def _holds_coordinates(name: str, cell: Any, depth: int = 0) -> bool:
    cell = from_typed(cell) if type(cell) is Typed else cell.tolist() if isinstance(cell, np.ndarray) else cell
    if _NAMES.search(name) and (not isinstance(cell, str) or re.fullmatch(r"[\s\d.,;()\[\]-]+", cell)):
        return not isinstance(cell, bool | None)
    if isinstance(cell, dict) and depth < 3:
        return cell.keys() >= _CORNERS or any(_holds_coordinates(str(k), v, depth + 1) for k, v in cell.items())
    if isinstance(cell, list) and cell and depth < 3:
        is_boxes = all(isinstance(item, list) and len(item) == 4 and type(item[0]) in (int, float) for item in cell)
        return is_boxes or _holds_coordinates("", cell[0], depth + 1)
    return False


def refuse_coordinates(columns: Mapping[str, Sequence[Any]]) -> None:
    has_corners = {name.lower() for name in columns} >= _CORNERS
    for name, cells in columns.items():
        if (has_corners and name.lower() in _CORNERS) or any(_holds_coordinates(name, c) for c in cells[:_SAMPLE_ROWS]):
            raise RecipeError(
                f"`size` crops and scales the images, and the coordinates in {name!r} would no longer fit them. Drop "
                "`size`, and resize both in a transform; or leave that column out, or give it a kind with `columns`."
            )
