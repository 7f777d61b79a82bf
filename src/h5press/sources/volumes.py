"""Arrays that are each stored whole, as a plain dataset, a slab at a time."""

import math
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format.cells import Cells, Profile
from h5press.format.encode import encode
from h5press.format.structure import Structure
from h5press.format.values import number_type
from h5press.format.writing.skeleton import CHUNK_SIDE, Volume
from h5press.sources.base import Source

_SLAB_BYTES = 64 << 20


class Volumes(Source):
    """With equal first axes they read as rows; otherwise as one row that holds them all."""

    kind, form = "arrays", "volumes"

    def __init__(self, arrays: dict[str, Any], location: str) -> None:
        super().__init__(location)
        self._arrays = arrays
        for name, array in arrays.items():
            if array.dtype.kind not in "biufc" or not array.shape or not all(array.shape):
                raise DataError(f"{name!r} is {array.dtype} of shape {array.shape}, not a volume of numbers.")
            self.attrs[name] = dict(array.attrs)
            axis = _depth_axis(array.shape, str(self.attrs[name].get("axes", "")))
            planes = _SLAB_BYTES // (math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize)
            wanted = CHUNK_SIDE if len(array.shape) > 2 else 256 if len(array.shape) == 2 else 1 << 18
            self.volumes[name] = Volume(tuple(array.shape), axis, max(1, min(wanted, planes, array.shape[axis])))
        firsts = {array.shape[0] for array in arrays.values()}
        self.length = firsts.pop() if len(firsts) == 1 else 1

    def item(self, index: int) -> Any:
        raise RecipeError("`arrays` stores volumes as they are, so it takes no transform, dtypes or split.")

    def profiles(self) -> tuple[Structure, dict[str, list[Profile]]]:
        """They count planes: positions on the depth axis and all axes before it."""
        found = {}
        for name, (shape, axis, depth) in self.volumes.items():
            plane = number_type("array", self._arrays[name].dtype, len(shape) - axis - 1)
            counts = [min(depth, shape[axis] - start) for start in range(0, shape[axis], depth)] * math.prod(
                shape[:axis]
            )
            found[name] = [Profile.of(plane, count, shape[axis + 1 :]) for count in counts]
        return Structure.flat(list(self.volumes)), found

    def cells(self, name: str, start: int, stop: int) -> Cells:
        shape, axis, _ = self.volumes[name]
        *stack, first = map(int, np.unravel_index(start, shape[: axis + 1]))
        cells = encode(np.asarray(self._arrays[name][(*stack, slice(first, first + stop - start))]))
        cells.type = cells.type._replace(leaf="array")
        return cells


def _depth_axis(shape: tuple[int, ...], axes: str) -> int:
    """Only speed depends on this guess: it decides how the array is cut into slabs and chunks."""
    if len(axes) == len(shape) and "Z" in axes.upper():
        return axes.upper().index("Z")
    channels_last = len(shape) > 3 and shape[-1] <= 4
    return max(0, len(shape) - 3 - channels_last)
