"""Reads a stretch of each row, and as little else as it can."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5press.datasets.concatenated import Concatenated
from h5press.errors import RecipeError
from h5press.format.cells import Cells
from h5press.format.schema import Column
from h5press.format.types import ValueType
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array
from h5press.storage.stored_file import stored_file
from h5press.storage.threads import overlap, spread

_LARGE_ROW_BYTES = 256 << 10  # smaller rows are quicker to read whole, all at once
_SOUND = ValueType("tensor", "float32", 2)


class Cut(NamedTuple):
    axis: int
    size: int

    @staticmethod
    def of(packs: Concatenated, column: Column, size: Any) -> Cut:
        if not isinstance(size, int | np.integer) or size < 1:
            raise RecipeError(f"`crop` needs a whole number of at least 1 for {column.name!r}, not {size!r}.")
        if column.type.leaf == "audio":
            return Cut(1, int(size))
        if not (column.type.is_number and column.type.ndim) or column.type.leaf == "pil":
            raise RecipeError(f"`crop` is for audio and arrays, and {column.name!r} holds {column.label}.")
        if column.type.ndim == 1:
            return Cut(0, int(size))
        shapes = np.array([column.shape]) if column.shape is not None else packs.rows.shapes(column.name)
        shapes = shapes[shapes.any(axis=1)] if shapes.any() else shapes
        varies = np.ptp(shapes, axis=0) > 0
        axes = np.flatnonzero((varies | ~varies.any()) & (shapes.max(axis=0) > size)).tolist()
        if axes[1:]:
            raise RecipeError(
                f"`crop` cannot tell which axis of {column.name!r} is meant: {axes} are all longer than {size}. "
                "Cut it in a transform."
            )
        return Cut(axes[0], int(size)) if axes else Cut(0, int(shapes[:, 0].max()))

    def applied(self, shapes: Array) -> Array:
        cut = np.array(shapes)
        cut[:, self.axis] = shapes[:, self.axis].clip(max=self.size)
        return cut


def has_large_rows(column: Column) -> bool:
    return column.size * column.type.storage.itemsize >= _LARGE_ROW_BYTES * column.length


class Cropper(NamedTuple):
    """For one batch. `fractions` say how far along each row its stretch lies, alike in all columns."""

    packs: Concatenated
    cuts: Mapping[str, Cut]
    fractions: Array

    def read(self, names: Sequence[str], rows: Any) -> list[Cells]:
        whole = iter(self.packs.read([name for name in names if name not in self.cuts], rows))
        return [self._cells(self.packs.columns[name], rows) if name in self.cuts else next(whole) for name in names]

    def _cells(self, column: Column, rows: Array) -> Cells:
        name, cut, table, is_audio = column.name, self.cuts[column.name], self.packs.rows, column.type.leaf == "audio"
        places: list[Any] = [None]
        if has_large_rows(column):
            places = overlap(lambda row: table.place_of(name, row), rows.tolist(), self.packs.is_remote)
        if None in places:
            (cells,) = table.read([name], rows)
            stored, present, places = cells.shape_table(), cells.present, cells.arrays()
        else:
            found, present = table.outline(name, rows)
            stored = np.broadcast_to(found, (len(rows), column.type.ndim))
        shapes = self.packs.decoded_shapes(name)[rows] if is_audio else stored
        starts = (self.fractions * ((shapes[:, cut.axis] - cut.size).clip(0) + 1)).astype(np.int64)
        work = list(zip(places, stored.tolist(), shapes.tolist(), starts.tolist()))
        read = _sound if is_audio else _numbers
        share, is_shared = (overlap, True) if self.packs.is_remote else (spread, is_audio)
        stretches = share(lambda row: read(cut, *row), work, is_shared)
        kind, kept = _SOUND if is_audio else column.type, cut.applied(shapes)
        values = np.concatenate(stretches, axis=None, dtype=kind.storage)
        return Cells(kind, len(rows), values, kept if column.shape is None else tuple(kept[0].tolist()), present)


def _numbers(cut: Cut, place: Any, shape: list[int], _: list[int], start: int) -> Array:
    length = shape[cut.axis]
    stop = min(start + cut.size, length)
    if isinstance(place, np.ndarray):
        return place[(slice(None),) * cut.axis + (slice(start, stop),)]
    array: StoredArray = place[0]
    step = math.prod(shape[cut.axis + 1 :])
    lines = place[1] + np.arange(math.prod(shape[: cut.axis])) * length * step
    return array.read(lambda reader: reader.join(lines + start * step, lines + stop * step))


def _sound(cut: Cut, place: Any, stored: list[int], shape: list[int], start: int) -> Array:
    from h5press.format.audio import decode_frames

    if not stored[0]:
        return np.empty(0, np.float32)
    wanted = range(start, min(start + cut.size, shape[1]))
    if isinstance(place, np.ndarray):
        return decode_frames(io.BytesIO(place.data), wanted, shape[1])
    with stored_file(place[0], place[1], stored[0]) as file:
        return decode_frames(file, wanted, shape[1])
