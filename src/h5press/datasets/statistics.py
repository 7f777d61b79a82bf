"""The mean, deviation and range of more values than fit in memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from h5press.datasets.concatenated import Concatenated
from h5press.datasets.view import View
from h5press.errors import DataError, RecipeError
from h5press.format.decode import to_rows
from h5press.format.readable import Rows
from h5press.format.schema import Column
from h5press.format.types import ENCODED_LEAVES, native_numbers
from h5press.storage.files import Array

_READ_VALUES = 1 << 21
_SLAB_VALUES = 1 << 17  # as float64, it stays in the core's cache


class Stats(NamedTuple):
    """`std` divides by the number of values, as NumPy's does."""

    mean: Any
    std: Any
    min: Any
    max: Any


def _slabs(block: Any, kept: int | None) -> Iterator[Any]:
    """Pieces of an array, which may be on disk. The axis `kept` is never cut."""
    shape, cut = block.shape, [axis for axis in range(block.ndim) if axis != kept]
    while cut[1:] and math.prod(shape) // math.prod(shape[axis] for axis in cut[:-1]) <= _SLAB_VALUES:
        cut.pop()
    if not cut:
        yield block[...]
        return
    step = max(1, _SLAB_VALUES * math.prod(shape[axis] for axis in cut) // math.prod(shape))
    steps = dict.fromkeys(cut, 1) | {cut[-1]: step}
    for corner in np.ndindex(*(-(-shape[axis] // step) for axis, step in steps.items())):
        box = {axis: slice(at * step, (at + 1) * step) for at, (axis, step) in zip(corner, steps.items())}
        yield block[tuple(box.get(axis, slice(None)) for axis in range(len(shape)))]


def _blocks(packs: Concatenated, column: Column, rows: Rows, is_flat: bool) -> Iterator[tuple[Any, int]]:
    """Each comes with the number of its leading axes that count rows."""
    step = max(1, _READ_VALUES // (8 + math.prod(column.max_shape)))
    for block in (rows[start : start + step] for start in range(0, len(rows), step)):
        if column.whole and (place := packs.rows.place_of(column.name, 0)):
            yield place[0], 0
            continue
        cells = packs.read([column.name], block)[0].without_gaps()
        if column.type.leaf in ENCODED_LEAVES:
            yield from ((value.numpy(), 0) for value in to_rows(cells))
        elif column.type.leaf == "pil":  # with the channels first, as the loader gives them
            yield from ((np.atleast_3d(value).transpose(2, 0, 1), 0) for value in cells.arrays())
        elif is_flat:
            yield cells.values, 0
        elif shape := cells.common_shape():
            yield cells.values.reshape(cells.count, *shape), 1
        else:
            yield from ((value, 0) for value in cells.arrays())


class _Totals:
    """Of the values so far, for each index along the kept axis. `squares` sums the squared distances from the mean."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(1), np.zeros(1)
        self.low, self.high = np.full(1, np.inf), np.full(1, -np.inf)

    @np.errstate(invalid="ignore")
    def add(self, lines: Array) -> None:
        """It overwrites `lines`, which has one for each index."""
        self.low, self.high = np.minimum(self.low, lines.min(axis=1)), np.maximum(self.high, lines.max(axis=1))
        own, added = lines.mean(axis=1), lines.shape[1]
        lines -= own[:, None]
        shift, count = own - self.mean, self.count + added
        self.squares = self.squares + np.einsum("ij,ij->i", lines, lines) + shift**2 * (added * self.count / count)
        # An infinite mean stays so, whereas its shift would make it NaN.
        self.mean = np.where(np.isinf(self.mean), self.mean + own, self.mean + shift * (added / count))
        self.count = count


def column_stats(view: View, name: str, rows: Rows, axis: int | None) -> Stats:
    if not isinstance(axis, int | np.integer | None):
        raise RecipeError(f"`axis` is the one axis to keep, such as 0 for channels, and not {axis!r}.")
    given = view.column(name)
    column, totals = view.packs.columns.get(name, given), _Totals()
    is_real = column.type.is_number and "complex" not in column.type.dtype and "[" not in column.type.dtype
    if name not in view.packs.columns or not (is_real or column.type.leaf in ENCODED_LEAVES):
        raise RecipeError(f"stats() needs stored real numbers, images or audio, and {name!r} holds {column.label}.")
    for block, lead in _blocks(view.packs, column, rows, axis is None):
        if not block.size:
            continue
        kept, ndim = None, block.ndim - lead
        if axis is not None:
            if not -ndim <= axis < ndim:
                raise RecipeError(f"A row of {name!r} has {ndim} axes, so there is no axis {axis}.")
            kept = lead + axis % ndim
            if totals.count and block.shape[kept] != len(totals.mean):
                sizes = f"some rows have {len(totals.mean)}, and some {block.shape[kept]}"
                raise DataError(f"Axis {axis} of {name!r} varies: {sizes}.")
        for slab in _slabs(block, kept):
            slab = native_numbers(slab, column.type.dtype)
            lines = np.array(slab[None] if kept is None else np.moveaxis(slab, kept, 0), np.float64, order="C")
            totals.add(lines.reshape(len(lines), -1))
    if not totals.count:
        raise DataError(f"The selected rows have no values in {name!r}.")
    stats = totals.mean, np.sqrt(totals.squares / totals.count), totals.low, totals.high
    return Stats(*(found.item() if axis is None else found for found in stats))
