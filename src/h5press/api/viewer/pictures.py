"""Draws images with their masks and boxes, and slices of volumes."""

import base64
import colorsys
import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from h5press.storage.files import Array

_MOST_PLANE_BYTES, _MOST_CHUNK_BYTES, _PAGE_BYTES = 8 << 20, 128 << 20, 4096
_MOST_CHANNELS, _MOST_BOXES, _MASK_OPACITY = 4, 100, 128
_FEWEST_PIXELS = 8


class Picture(NamedTuple):
    """`address` is a `data:` address."""

    address: str
    caption: str = ""


def data_address(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def colour_of(number: int) -> tuple[int, int, int]:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 1))
    return red, green, blue


_PALETTE = np.array([colour_of(number) for number in range(256)], np.uint8)


def has_planes(shape: Sequence[int]) -> bool:
    return sum(size >= _FEWEST_PIXELS for size in shape) >= 2


def is_one_image(shape: Sequence[int]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) <= _MOST_CHANNELS)


def has_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] <= _MOST_CHANNELS and shape[2] < shape[0]


def _as_bytes(values: Array) -> Array:
    """Bytes, and shares of 1, stay as they are. Measurements are stretched, and are gray if they are all alike."""
    if values.dtype == np.uint8:
        return values
    numbers = values.astype(np.float32)
    finite = numbers[np.isfinite(numbers)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    if values.dtype.kind in "fb" and low >= 0 and 0.1 < high <= 1:
        low, high = 0, 1
    scaled = (numbers - low) / (high - low) if high > low else np.full(values.shape, 0.5)
    stretched: Array = np.rint(np.nan_to_num(scaled).clip(0, 1) * 255).astype(np.uint8)
    return stretched


def _channels_first(values: Array) -> Array:
    return values.transpose(2, 0, 1) if has_channels_last(values.shape) else values.reshape(-1, *values.shape[-2:])


def _fitted(size: tuple[int, int], side: int) -> tuple[int, int]:
    scale = side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def as_image(values: Array, side: int) -> Image.Image:
    """Whole, with `side` pixels along its longer side."""
    pixels = _channels_first(values).transpose(1, 2, 0)
    step = max(1, max(pixels.shape[:2]) // (2 * side))
    pixels = _as_bytes(pixels[::step, ::step, :3] if pixels.shape[2] >= 3 else pixels[::step, ::step, 0])
    image = Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB")
    how = Image.Resampling.NEAREST if side >= 2 * max(image.size) else Image.Resampling.BILINEAR
    return image.resize(_fitted(image.size, side), how)


def _one_plane(masks: Array) -> Array:
    """Several masks are numbered from 1, or from 0 if they cover every pixel, as one-hot classes do."""
    if (masks == masks[0]).all():
        return np.asarray(masks[0])
    is_covered = masks.any(axis=0)
    return np.where(is_covered, (masks != 0).argmax(axis=0) + (not is_covered.all()), 0)


def with_mask(image: Image.Image | None, mask: Array, side: int) -> Image.Image:
    """Each value has its colour, and 0 none."""
    mask = _one_plane(_channels_first(mask))
    width, height = image.size if image else _fitted((mask.shape[1], mask.shape[0]), side)
    rows, columns = (np.arange(count) * size // count for count, size in zip((height, width), mask.shape))
    numbers = np.rint(np.nan_to_num(mask[rows][:, columns].astype(np.float64), posinf=0, neginf=0)).astype(np.int64)
    opacity = Image.fromarray((numbers != 0) * np.uint8(_MASK_OPACITY if image else 255))
    under = image or Image.new("RGB", (width, height), "#333")
    return Image.composite(Image.fromarray(_PALETTE[numbers % 256]), under, opacity)


def draw_boxes(image: Image.Image, boxes: Array, labels: Sequence[int], classes: Sequence[str]) -> None:
    """`boxes` are in the pixels of `image`."""
    canvas = ImageDraw.Draw(image)
    for number, (x1, y1, x2, y2) in enumerate(np.nan_to_num(boxes[:_MOST_BOXES]).clip(-1, 1e4).tolist()):
        label = labels[number] if number < len(labels) else -1
        corners = min(x1, x2), min(y1, y2), min(max(x1, x2), image.width - 1), min(max(y1, y2), image.height - 1)
        if corners[0] <= corners[2] and corners[1] <= corners[3]:
            canvas.rectangle(corners, outline=colour_of(label + 1), width=2)
        if 0 <= label < len(classes) and (name := classes[label][:24]).isascii() and name.isprintable():
            canvas.rectangle(canvas.textbbox((corners[0] + 2, corners[1]), name), colour_of(label + 1))
            canvas.text((corners[0] + 2, corners[1]), name, "black")


def picture_of(image: Image.Image, caption: str = "") -> Picture:
    buffer, is_photo = io.BytesIO(), image.getcolors(64) is None
    image.save(buffer, "JPEG" if is_photo else "PNG", quality=85)
    return Picture(data_address("image/jpeg" if is_photo else "image/png", buffer.getvalue()), caption)


def pictures_of(array: Any, side: int, is_mask: bool = False) -> list[Picture]:
    """One image, or three slices through the middle of a volume, which may be a dataset that is read in part."""
    shape = array.shape
    chunks = getattr(getattr(array, "layout", None), "chunks", None)
    if chunks and math.prod(chunks) * array.dtype.itemsize > _MOST_CHUNK_BYTES:
        return []
    axes = list(range(len(shape)))
    if is_one_image(shape):
        planes = [axes]
    else:
        axes = axes[:-1] if len(axes) > 3 and shape[-1] <= _MOST_CHANNELS else axes
        planes = [[axis for axis in axes[-3:] if axis != across] for across in axes[-3:]]
    pictures = []
    for plane in planes:
        window = _window(array, plane, chunks, side)
        values = np.asarray(array[tuple(p.start if n not in plane else p for n, p in enumerate(window))])
        index = (
            f"{p.start}" if n not in plane else ":" if p.stop - p.start == shape[n] else f"{p.start}:{p.stop}"
            for n, p in enumerate(window)
        )
        caption = f"[{', '.join(index)}]"
        image = with_mask(None, values, side) if is_mask else as_image(values, side)
        pictures.append(picture_of(image, caption if caption.strip("[:, ]") else ""))
    return pictures


def _window(array: Any, plane: Sequence[int], chunks: Sequence[int] | None, side: int) -> list[slice]:
    """The middle of a plane, which is halved until it touches few enough chunks, or pages of the disk."""
    shape, width = array.shape, array.dtype.itemsize
    units = chunks or (*[1] * (len(shape) - 1), min(shape[-1], _PAGE_BYTES // width))
    extents = [size if axis in plane else 1 for axis, size in enumerate(shape)]
    while True:
        steps = [max(1, max(extents) // (2 * side)) if size > _MOST_CHANNELS else 1 for size in extents]
        touched = [-(-extent // max(unit, step)) for extent, unit, step in zip(extents, units, steps)]
        is_cheap = math.prod(touched) * math.prod(units) * width <= _MOST_PLANE_BYTES * (1 if chunks else 8)
        if is_cheap or max(touched) == 1 or isinstance(array, np.ndarray):
            break
        longest = max(plane, key=lambda axis: (touched[axis] > 1, extents[axis]))
        extents[longest] = (extents[longest] + 1) // 2
    starts = [size // 2 - extent // 2 for size, extent in zip(shape, extents)]
    return [slice(start, start + extent, step) for start, extent, step in zip(starts, extents, steps)]
