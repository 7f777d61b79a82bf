"""Boxes as x1, y1, x2, y2 in the pixels of their image, as that is read: upright, and resized."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from h5press.errors import DataError
from h5press.format.images import Fit, upright_size
from h5press.format.nested import Typed
from h5press.format.values import from_typed
from h5press.storage.files import Array


class Drawn(NamedTuple):
    """Boxes from a format that says on an image of which size they were drawn. Shares are (1, 1), and 0 is unknown."""

    corners: list[float]
    width: float
    height: float


def _corners(cell: Any) -> Array:
    cell = from_typed(cell) if type(cell) is Typed else cell
    try:
        listed = json.loads(cell.strip() or "[]") if isinstance(cell, str) else [] if cell is None else cell
        boxes = np.array(listed, np.float64)
    except ValueError, TypeError, RecursionError:
        boxes = np.zeros(1)
    if (boxes.size and boxes.shape != (4,) and boxes.shape[1:] != (4,)) or not np.isfinite(boxes).all():
        raise DataError(f"boxes are lists of four numbers, as in [[x1, y1, x2, y2]], and not {cell!r:.60}")
    return boxes.reshape(-1, 4)


def _turned(boxes: Array, turn: int, height: int, width: int) -> Array:
    """As `upright` turns the pixels. The size is the upright one."""
    x1, y1, x2, y2 = (boxes[:, [1, 0, 3, 2]] if turn >= 5 else boxes).T
    x1, x2 = (width - x2, width - x1) if turn in (2, 3, 6, 7) else (x1, x2)
    y1, y2 = (height - y2, height - y1) if turn in (3, 4, 7, 8) else (y1, y2)
    return np.stack([x1, y1, x2, y2], axis=1)


def placed_boxes(cell: Any, photo: bytes | None, fit_of: Callable[[int, int], Fit | None]) -> tuple[Array, Array]:
    """The boxes, and which of the given ones they are: one that `size` crops away is dropped."""
    given = np.reshape(cell.corners, (-1, 4)) if type(cell) is Drawn else _corners(cell)
    for box in given[~(given[:, 2:] >= given[:, :2]).all(axis=1)][:1]:
        raise DataError(f"the box {box.tolist()} ends before it starts. Boxes are x1, y1, x2, y2")
    stated, kept = (cell.height, cell.width) if type(cell) is Drawn and cell.width else None, np.ones(len(given), bool)
    if photo is None:
        if stated == (1, 1):
            raise DataError("these boxes are shares of their image, so select that too")
        return given.astype(np.float32), kept
    height, width, turn = upright_size(photo)
    if stated == (1, 1):
        boxes = given * [width, height, width, height]
    elif stated in (None, (width, height) if turn >= 5 else (height, width)):
        boxes = _turned(given, turn, height, width) if turn != 1 else given
    elif stated == (height, width):
        boxes = given
    else:
        raise DataError(f"the boxes are for an image of {cell.width} x {cell.height}, and this is {width} x {height}")
    size = np.array([width, height])
    for box in given[
        ((boxes[:, :2] >= size) & (boxes[:, 2:] > size) | (boxes[:, 2:] <= 0) & (boxes[:, :2] < 0)).any(axis=1)
    ][:1]:
        raise DataError(f"the box {box.tolist()} lies outside its image of {width} x {height}")
    if fit := fit_of(height, width):
        window, resized = np.full(2, size.min()) if fit.crops else size, np.array(fit.shape(width, height))
        boxes, size = (boxes - np.tile((size - window) / 2, 2)) * np.tile(resized / window, 2), resized
        kept = ((boxes[:, :2] < size) & (boxes[:, 2:] > 0)).all(axis=1) | (not fit.crops)
    return boxes[kept].clip(0, np.tile(size, 2)).astype(np.float32), kept
