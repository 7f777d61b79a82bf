"""Splits any NumPy index into what to read on each axis, and what is left to do in memory."""

import operator
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from h5press.storage.files import Array

type Wanted = range | Array
"""Positions on one axis, ascending and without repeats."""


def as_slice(positions: range) -> slice:
    return slice(positions.start, positions.stop, positions.step)


def in_bounds(positions: Array, size: int) -> Array:
    """Integer positions as int64, with negative ones counted from the end."""
    if not positions.size:
        return positions.astype(np.int64)
    if positions.dtype.kind not in "iu":
        raise IndexError(f"an index must hold integers or booleans, not {positions.dtype}")
    low, high = int(positions.min()), int(positions.max())
    if low < -size or high >= size:
        raise IndexError(f"index {high if high >= size else low} is out of bounds for size {size}")
    positions = positions.astype(np.int64, copy=False)
    return np.where(positions < 0, positions + size, positions) if low < 0 else positions


def listed_rows(indices: Sequence[Any], size: int) -> Array:
    """`in_bounds` for a sampler's list, in a third of the time."""
    with suppress(struct.error):
        rows = np.frombuffer(struct.pack(f"{len(indices)}Q", *indices), np.uint64)
        if len(rows) and rows.item(rows.argmax()) < size:
            return rows.view(np.int64)
    return in_bounds(np.asarray(indices), size)


def _normalise(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    return np.asarray(part)


def _axes_used(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return int(part.ndim) if isinstance(part, np.ndarray) and part.dtype == bool else 1


def split_index(index: Any, shape: tuple[int, ...]) -> tuple[list[Wanted], tuple[Any, ...]]:
    """Returns `(wanted, rest)` such that `array[np.ix_(*wanted)][rest]` equals `array[index]`."""
    parts = [_normalise(part) for part in (index if isinstance(index, tuple) else (index,))]
    unnamed = len(shape) - sum(map(_axes_used, parts))
    if unnamed < 0:
        raise IndexError(f"too many indices for an array of {len(shape)} dimensions")
    if sum(part is Ellipsis for part in parts) > 1:
        raise IndexError("an index can only have a single ellipsis")
    wanted: list[Wanted] = []
    rest: list[Any] = []

    def pick(positions: Array) -> None:
        positions = in_bounds(positions, shape[len(wanted)])
        if positions.ndim == 0:
            wanted.append(range(operator.index(positions), operator.index(positions) + 1))
            rest.append(0)
        else:
            unique, inverse = np.unique(positions, return_inverse=True)
            wanted.append(unique)
            rest.append(inverse.reshape(positions.shape))

    for part in parts:
        axis = len(wanted)
        if not _axes_used(part):
            wanted += map(range, shape[axis : axis + unnamed * (part is Ellipsis)])
            rest.append(part)
        elif isinstance(part, slice):
            positions = range(shape[axis])[part]
            direction = -1 if positions.step < 0 else 1
            wanted.append(positions[::direction] or range(0))
            rest.append(slice(None, None, direction))
        elif part.dtype == bool:
            if part.shape != shape[axis : axis + part.ndim]:
                raise IndexError(f"a mask of shape {part.shape} does not fit an array of shape {shape}")
            for found in part.nonzero():
                pick(found)
        else:
            pick(part)
    return [*wanted, *map(range, shape[len(wanted) :])], tuple(rest)
