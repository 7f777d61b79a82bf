"""Stage 2: merges the pieces' descriptions into one schema, and gives each piece its place. It does no I/O."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from h5press.format.padded import check_paddable
from h5press.format.schema import Column, Schema
from h5press.format.types import ValueType
from h5press.packing.job import Job, stage
from h5press.packing.pieces import Piece
from h5press.packing.scan import Scanned
from h5press.packing.workers import IO_THREADS
from h5press.sources.base import Volume

_THREADED_PART_BYTES = 32 << 10


class Part(NamedTuple):
    """One column of one piece, with the number of rows and of values that come before it."""

    piece: Piece
    row: int
    element: int

    def span(self, column: Column, role: str) -> tuple[int, int]:
        """Its bytes in one of the column's streams."""
        profile = self.piece.profiles[column.name]
        end = column.position(role, self.row + profile.count, self.element + profile.size)
        return column.position(role, self.row, self.element), end


@dataclass
class Layout:
    scanned: Scanned
    schema: Schema
    parts: dict[str, list[Part]]

    @property
    def useful_threads(self) -> int:
        """For copying or hashing the parts. Threads that get small ones only wait for each other's GIL."""
        nbytes = sum(piece.nbytes for piece in self.scanned.pieces)
        return IO_THREADS if nbytes > _THREADED_PART_BYTES * sum(map(len, self.parts.values())) else 1


@stage("infer")
def infer(job: Job, scanned: Scanned) -> Layout:
    structure = next(piece.structure for piece in scanned.pieces if piece.structure)
    parts: dict[str, list[Part]] = {name: [] for name in structure.names}
    ends = dict.fromkeys(parts, (0, 0))
    for piece in scanned.pieces:
        for name, profile in piece.profiles.items():
            row, element = ends[name]
            parts[name].append(Part(piece, row, element))
            ends[name] = row + profile.count, element + profile.size
    volumes = job.source.volumes
    length = job.source.length or 0 if volumes else ends[structure.names[0]][0]
    columns = {}
    for name, path in zip(structure.names, structure.hdf5_paths):
        profiles = [part.piece.profiles[name] for part in parts[name]]
        if volumes:
            whole = len({volume.shape[0] for volume in volumes.values()}) > 1
            columns[name] = _volume_column(name, path, profiles[0].type.dtype, volumes[name], whole)
        else:
            columns[name] = Column.of(name, path, profiles[0].type, length, profiles)
    schema = Schema(structure, length, columns)
    if job.recipe.layout == "padded":
        check_paddable(schema, job.recipe.shape_suffix)
    return Layout(scanned, schema, parts)


def _volume_column(name: str, path: str, dtype: str, volume: Volume, whole: bool) -> Column:
    length, shape = (1, volume.shape) if whole else (volume.shape[0], volume.shape[1:])
    value_type = ValueType("array" if shape else "numpy", dtype, len(shape))
    return Column(name, path, value_type, length, math.prod(volume.shape), shape, shape, whole=whole)
