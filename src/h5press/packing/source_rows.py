"""Rows that are copied straight from a source whose shapes are known in advance, such as arrays or a plain table."""

import math
from collections.abc import Sequence

from h5press.errors import DataError
from h5press.format.cells import Cells, Profile
from h5press.format.readable import Outline, Readable, Rows
from h5press.format.schema import Column, Schema
from h5press.format.structure import Structure
from h5press.format.types import ValueType
from h5press.packing.workers.context import Handle
from h5press.sources.base import Source


class SourceRows(Readable):
    """They are read by ranges. For volumes those count planes, as `profiles` do."""

    def __init__(self, handle: Handle, structure: Structure, profiles: dict[str, list[Profile]]) -> None:
        self._handle, self.profiles, source = handle, profiles, handle.context().source
        self.schema = _volume_schema(source, structure, profiles) if source.volumes else Schema.of(structure, profiles)

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        source, found = self._handle.context().source, []
        for name in names:
            cells, model = source.cells(name, int(rows[0]), int(rows[-1]) + 1), self.profiles[name][0]
            if (cells.count, cells.common_shape(), cells.type.dtype) != (len(rows), model.high, model.type.dtype):
                raise DataError(
                    f"From {source.locate(int(rows[0]))} on, column {name!r} does not have the shape or dtype that "
                    "the source stated."
                )
            found.append(cells)
        return found


def _volume_schema(source: Source, structure: Structure, profiles: dict[str, list[Profile]]) -> Schema:
    columns, whole = {}, len({volume.shape[0] for volume in source.volumes.values()}) > 1
    for name, path in zip(structure.names, structure.hdf5_paths):
        full = source.volumes[name].shape
        length, shape = (1, full) if whole else (full[0], full[1:])
        value_type = ValueType("array" if shape else "numpy", profiles[name][0].type.dtype, len(shape))
        columns[name] = Column(name, path, value_type, length, math.prod(full), shape, shape, whole=whole)
    return Schema(structure, source.length or 0, columns)


class PartRows(Readable):
    """One input of a source that has its rows ready, part by part."""

    def __init__(self, handle: Handle, index: int, structure: Structure, profiles: dict[str, Profile]) -> None:
        self._handle, self._index = handle, index
        self.schema = Schema.of(structure, {name: [profile] for name, profile in profiles.items()})

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        found = (self._handle.context().source.part_cells(self._index, name) for name in names)
        return [cells.slice(rows) if isinstance(rows, range) else cells.take(rows) for cells in found]

    def outline(self, name: str, rows: Rows) -> Outline:
        cells = self._handle.context().source.part_cells(self._index, name)
        return Outline(cells.shapes, cells.present).part(
            slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        )
