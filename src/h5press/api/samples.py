"""A few rows of a pack as things to look at: thumbnails, waveforms and text."""

import base64
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from h5press.errors import H5pressError
from h5press.format.arrays import LazyArray
from h5press.format.audio import decode_audio
from h5press.format.images import Fit, decode_image
from h5press.format.schema import Column
from h5press.format.table import Table
from h5press.format.types import as_numbers
from h5press.storage.files import Array

_SIDE, _MOST_COLUMNS, _MOST_VALUES = 96, 8, 64 << 20


class Sample(NamedTuple):
    """It has a `picture`, as a `data:` address, or else `text`."""

    caption: str
    picture: str = ""
    text: str = ""


def samples(table: Table, count: int) -> Iterator[tuple[str, list[Sample]]]:
    """Rows spread evenly over the file, for each column that has something to show."""
    rows = np.unique(np.linspace(0, table.schema.length - 1, count).astype(np.int64))
    captions, shown = [f"row {row}" for row in rows], 0
    for name, classes in list(table.classes.items())[:1]:
        if name in table.schema.columns and table.schema.columns[name].label == "int64":
            labels = table.read([name], rows)[0]
            named = zip(captions, labels.values.tolist(), labels.mask())
            captions = [
                f"{text}: {classes[n]}" if there and 0 <= n < len(classes) else text for text, n, there in named
            ]
    for name, column in table.schema.columns.items():
        if shown < _MOST_COLUMNS and (column.type.ndim or not column.type.is_number):
            found = [
                sample for row, text in zip(rows.tolist(), captions) if (sample := _sample(table, column, row, text))
            ]
            shown += bool(found)
            yield from [(name, found)] * bool(found)


def _sample(table: Table, column: Column, row: int, caption: str) -> Sample | None:
    if column.whole and column.type.ndim >= 2:
        volume = LazyArray(table.file, column.path)
        middle = tuple(size // 2 for size in volume.shape[:-2])
        return Sample(
            "middle plane",
            _thumbnail(volume[(*middle, *(slice(None, None, size // 512 + 1) for size in volume.shape[-2:]))]),
        )
    if column.size > _MOST_VALUES * column.length:
        return None
    cells, leaf = table.read([column.name], range(row, row + 1))[0], column.type.leaf
    if not cells.values.size:
        return None
    try:
        if leaf == "str":
            return Sample(caption, text=cells.values[:1200].tobytes().decode(errors="ignore")[:300])
        if leaf == "image":
            mode = "mask" if column.type.mode == "mask" else "native"
            return Sample(caption, _thumbnail(decode_image(cells.values.tobytes(), mode, size=Fit(_SIDE))))
        if leaf == "audio":
            return Sample(caption, _waveform(decode_audio(cells.values.tobytes(), mono=True)[0][0]))
    except H5pressError:
        return None
    if (
        not column.type.is_number
        or (values := as_numbers(cells.arrays()[0], column.type.dtype)).dtype.kind not in "biuf"
    ):
        return None
    if values.ndim == 2 and values.dtype.kind == "f" and values.shape[0] <= 8 and values.shape[1] >= 256:
        return Sample(caption, _waveform(values[0]))
    if values.ndim in (2, 3) and sorted(values.shape)[-2] >= 8:
        return Sample(caption, _thumbnail(values))
    return Sample(caption, text=np.array2string(values.reshape(-1), 200, 3, threshold=12, edgeitems=6))


def _thumbnail(values: Array) -> str:
    if values.ndim == 3 and values.shape[-1] > 4:
        values = values.transpose(1, 2, 0) if len(values) <= 4 else values[len(values) // 2]
    if values.ndim == 3:
        values = values[..., :3] if values.shape[-1] >= 3 else values[..., 0]
    if values.dtype != np.uint8 or (values.ndim == 2 and values.max() < 64):  # masks and measurements need stretching
        finite = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        values = ((finite - finite.min()) / (np.ptp(finite) or 1) * 255).astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(values))
    scale = _SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return _data_address(image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR))


def _waveform(sound: Array) -> str:
    width, height = 2 * _SIDE, _SIDE // 2
    sound = np.nan_to_num(np.asarray(sound if len(sound) else [0], np.float32), posinf=0, neginf=0)
    peaks = np.maximum.reduceat(np.abs(sound), np.arange(width) * len(sound) // width)
    inked = np.abs(np.linspace(-1, 1, height))[:, None] <= np.maximum(peaks / (peaks.max() or 1), 0.03)
    return _data_address(Image.fromarray(np.where(inked[..., None], (59, 110, 165), (244, 246, 248)).astype(np.uint8)))


def _data_address(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
