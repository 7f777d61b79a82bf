"""A cell of pixels as pictures: an image with its row's boxes, a mask over its row's image, or slices of a volume."""

from typing import Any

import numpy as np
from PIL import Image

from h5press.api.viewer import pictures
from h5press.api.viewer.fields import Cell, Field
from h5press.format.images import Fit, decode_image


def image_field(cell: Cell, row: dict[str, Cell], side: int) -> Field | None:
    """With a `side` of 0 it has no pictures. None if the cell has no pixels."""
    kind, name = cell.column.type, cell.column.name
    is_plain = kind.is_number and kind.ndim >= 2 and "complex" not in kind.dtype and "[" not in kind.dtype
    if not cell.size or not (kind.leaf == "image" or is_plain):
        return None
    photo = next((other for other in row.values() if other.role == "image" and _is_one_picture(other)), None)
    is_over_photo = (
        cell.role == "mask" and kind.ndim <= 3 and photo is not None and cell.width_and_height == photo.width_and_height
    )
    if not (is_over_photo or _is_one_picture(cell)):
        return _slices(cell, side) if pictures.has_planes(cell.shape) else None
    found = Field(name, note="{} × {} pixels".format(*cell.width_and_height))
    if not side:
        return found
    if cell.role == "mask":
        under = pictures.as_image(_pixels(photo, side), side) if photo and is_over_photo else None
        image = pictures.with_mask(under, _pixels(cell, side), side)
    else:
        image = pictures.as_image(_pixels(cell, side), side)
        if cell is photo:
            _draw_boxes(image, image.width / cell.width_and_height[0], list(row.values()))
    found.pictures.append(pictures.picture_of(image))
    return found


def _is_one_picture(cell: Cell) -> bool:
    if not (cell.is_there and cell.size) or cell.column.whole:
        return False
    return cell.column.type.leaf == "image" or (cell.role in ("image", "mask") and pictures.is_one_image(cell.shape))


def _pixels(cell: Cell, side: int) -> Any:
    """A file is decoded no larger than it is shown."""
    if cell.column.type.leaf != "image":
        return cell.array()
    size, (mode, _, depth) = cell.width_and_height, cell.column.type.mode.partition(":")
    shorter = max(1, round(side * min(size) / max(size)))
    fit = Fit(shorter, crops=False) if shorter < min(size) else None
    return decode_image(cell.image_file(), mode, int(depth) if depth else None, fit)


def _draw_boxes(image: Image.Image, scale: float, row: list[Cell]) -> None:
    labels = next((cell for cell in row if cell.role == "labels" and cell.is_there), None)
    numbers = labels.flat(0, labels.size).astype(np.int64).tolist() if labels else []
    classes = labels.table.classes.get(labels.column.name, []) if labels else []
    for boxes in (cell for cell in row if cell.role == "boxes" and cell.is_there):
        pictures.draw_boxes(image, boxes.flat(0, boxes.size).reshape(-1, 4) * scale, numbers, classes)


def _slices(cell: Cell, side: int) -> Field:
    found = Field(cell.column.name, note=cell.form)
    if side:
        array = cell.array()
        found.pictures = pictures.pictures_of(array, side, cell.role == "mask")
        if array.shape != cell.shape:
            found.note += f". Shown from the {' × '.join(map(str, array.shape))} in its middle"
    return found
