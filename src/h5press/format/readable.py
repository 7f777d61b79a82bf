"""Rows that can be read column by column, wherever they are: in a file, in many, or in memory."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5press.errors import FileError
from h5press.format.cells import Cells, Profile
from h5press.format.schema import Column, Schema
from h5press.format.structure import Structure
from h5press.format.types import ENCODED_LEAVES
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array

Rows = range | Array
"""A range with a step of 1, or positions. Either is known to be in bounds."""


def positions(rows: Rows) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


class Outline(NamedTuple):
    """Cells without their values."""

    shapes: tuple[int, ...] | Array
    present: Array | None = None

    def lengths(self, count: int) -> Array:
        if isinstance(self.shapes, tuple):
            return np.full(count, math.prod(self.shapes), np.int64)
        return self.shapes[:, 0] if self.shapes.shape[1] == 1 else self.shapes.prod(axis=1)

    def part(self, rows: slice | Array) -> Outline:
        shapes = self.shapes if isinstance(self.shapes, tuple) else self.shapes[rows]
        return Outline(shapes, None if self.present is None else self.present[rows])


class Readable:
    """Subclasses give `schema` and `read`, and replace the rest where they are faster. `path` is for messages."""

    schema: Schema
    path = ""

    @property
    def length(self) -> int:
        return self.schema.length

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        raise NotImplementedError

    def outline(self, name: str, rows: Rows) -> Outline:
        column = self.schema.columns[name]
        if column.shape is not None and not column.missing:
            return Outline(column.shape)
        (cells,) = self.read([name], rows)
        return Outline(cells.shapes, cells.present)

    def place_of(self, name: str, row: int) -> tuple[StoredArray, int] | None:
        """The dataset that has a row's values as they are read, and the element at which they start."""
        return None

    def profile(self, name: str, rows: Rows) -> Profile:
        return Profile.of(self.schema.columns[name].type, len(rows), *self.outline(name, rows))

    def shapes(self, name: str) -> Array:
        """The shape of every row of a column."""
        shapes = np.asarray(self.outline(name, range(self.length)).shapes, np.int64)
        return np.broadcast_to(shapes, (self.length, shapes.shape[-1]))

    def decoded_shapes(self, name: str) -> Array:
        """As `shapes`, but for images and audio those that they have when they are read."""
        column = self.schema.columns[name]
        return measured_shapes(self, column) if column.type.leaf in ENCODED_LEAVES else self.shapes(name)

    def damaged(self, column: Column, cause: str) -> FileError:
        return FileError(f"{self.path}, column {column.name!r}, is damaged: {cause}. Run h5press verify on it.")


def measured_shapes(rows: Readable, column: Column) -> Array:
    """From the headers of a column's images or audio."""
    from h5press.format.audio import audio_shape
    from h5press.format.images import image_shape

    measure = audio_shape if column.type.leaf == "audio" else partial(image_shape, tag=column.type.mode)
    step, shapes = max(1, (4 << 20) // max(1, *column.max_shape)), list[tuple[int, ...]]()
    for start in range(0, column.length, step):
        files = rows.read([column.name], range(start, min(start + step, column.length)))[0].blobs()
        shapes += [measure(data) if data else () for data in files]
    ndim = max(map(len, shapes))
    return np.array([shape or (0,) * ndim for shape in shapes], "<i8")


class Direct(Readable):
    """Also gives batches without making cells. They are located once, read column by column, and then vouched for."""

    def check(self) -> Any:
        """Gives an object that lives as long as the functions of `taker` can be used."""
        raise NotImplementedError

    def locate(self, rows: Array) -> Any:
        raise NotImplementedError

    def taker(self, column: Column) -> Callable[[Any], Array]:
        """From located rows to one block of a column of one shape."""
        raise NotImplementedError

    def row_buffers(self, name: str, located: Any) -> tuple[list[Any], Array]:
        """The bytes and shapes of a ragged column's rows, for a caller that copies them to places of its own."""
        raise NotImplementedError

    def vouch(self, located: Any) -> None:
        """Raises if what was read may have been written into meanwhile."""
        raise NotImplementedError


class InMemory(Readable):
    def __init__(self, structure: Structure, cells: dict[str, Cells]) -> None:
        self._cells = cells
        self.profiles = {name: column.profile() for name, column in cells.items()}
        self.schema = Schema.of(structure, {name: [profile] for name, profile in self.profiles.items()})

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        found = map(self._cells.__getitem__, names)
        return [cells.slice(rows) if isinstance(rows, range) else cells.take(rows) for cells in found]

    def outline(self, name: str, rows: Rows) -> Outline:
        whole = Outline(self._cells[name].shapes, self._cells[name].present)
        return whole.part(slice(rows.start, rows.stop) if isinstance(rows, range) else rows)
