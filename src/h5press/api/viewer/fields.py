"""One cell as it is read, which for a large one is only a part, and as it is shown."""

import io
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO

from h5press.api.report import size_text
from h5press.api.viewer.pictures import Picture, has_channels_last
from h5press.errors import DataError
from h5press.format.arrays import LazyArray
from h5press.format.cells import Cells
from h5press.format.images import upright_size
from h5press.format.roles import role_of
from h5press.format.schema import Column
from h5press.format.table import Table
from h5press.format.types import as_numbers
from h5press.storage.files import Array
from h5press.storage.stored_file import stored_file

_SLAB_BYTES, _MOST_IMAGE_BYTES = 32 << 20, 64 << 20


@dataclass
class Field:
    """`is_partial` says that `text` is only the start of the value. `note` says what the value is."""

    name: str
    text: str = ""
    note: str = ""
    is_partial: bool = False
    is_tag: bool = False
    pictures: list[Picture] = field(default_factory=list)
    sound: str = ""

    def cut(self, most: int) -> str:
        return self.text[:most] + " […]" * (self.is_partial or len(self.text) > most)

    def in_short(self, most: int) -> str:
        return f"{self.cut(most)} ({self.note})" if self.text and self.note else self.cut(most) or self.note


class Cell:
    """`cells` is the whole of it, if that has been read."""

    def __init__(self, table: Table, column: Column, row: int, cells: Cells | None) -> None:
        self.table, self.column, self.row, self.role, self._cells = table, column, row, role_of(column), cells
        shapes, present = (cells.shapes, cells.present) if cells else table.outline(column.name, range(row, row + 1))
        self.shape: tuple[int, ...] = shapes if isinstance(shapes, tuple) else tuple(shapes[0].tolist())
        self.is_there = column.type.leaf != "null" and (present is None or bool(present[0]))
        self.size = math.prod(self.shape)

    @property
    def cells(self) -> Cells:
        self._cells = self._cells or self.table.read([self.column.name], range(self.row, self.row + 1))[0]
        return self._cells

    def flat(self, start: int, stop: int) -> Array:
        stop = min(stop, self.size)
        place = None if self._cells or stop - start == self.size else self.table.place_of(self.column.name, self.row)
        values = place[0].flat(place[1] + start, place[1] + stop) if place else self.cells.values[start:stop]
        return as_numbers(values, self.column.type.dtype)

    @property
    def form(self) -> str:
        return f"{self.column.type.dtype}, {' × '.join(map(str, self.shape))}"

    def image_file(self) -> bytes:
        if self.size > _MOST_IMAGE_BYTES:
            raise DataError(f"it has {size_text(self.size)}")
        return self.cells.values.tobytes()

    @cached_property
    def width_and_height(self) -> tuple[int, int]:
        if self.column.type.leaf == "image":
            height, width, _ = upright_size(self.image_file())
        else:
            height, width = self.shape[:2] if has_channels_last(self.shape) else self.shape[-2:]
        return width, height

    def file(self) -> AbstractContextManager[BinaryIO]:
        place = None if self._cells else self.table.place_of(self.column.name, self.row)
        return stored_file(*place, self.size) if place else nullcontext(io.BytesIO(self.cells.values.data))

    def array(self) -> Any:
        """The cell, or a slab from the middle of a large one."""
        if self.column.whole:
            return LazyArray(self.table.file, self.column.path)
        most, shape, start = _SLAB_BYTES // self.column.type.storage.itemsize, list(self.shape), 0
        for axis in range(len(shape) - 1):
            if math.prod(shape) > most:
                step = math.prod(shape[axis + 1 :])
                kept = max(1, most // step)
                start, shape[axis] = start + (shape[axis] - kept) // 2 * step, kept
        return self.flat(start, start + math.prod(shape)).reshape(shape)
