"""Some rows of one column, as flat arrays. Everything between a source and a reader passes in this form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from h5press.errors import FileError
from h5press.format.types import EMPTY, ValueType
from h5press.storage.files import Array


@dataclass(slots=True)
class Cells:
    """`shapes` is one shape for all rows, or an array with a shape for each.

    A missing scalar is a zero in `values`; any other missing value has a shape of zeros.
    `seen` has the first row of each type that the values had, where that is not just `type`.
    """

    type: ValueType
    count: int
    values: Array
    shapes: tuple[int, ...] | Array
    present: Array | None = None
    seen: dict[ValueType, int] | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + 8 * self.count

    def shape_table(self) -> Array:
        if isinstance(self.shapes, tuple):
            return np.tile(np.array(self.shapes, np.int64), (self.count, 1))
        return self.shapes

    def lengths(self) -> Array:
        if isinstance(self.shapes, tuple):
            return np.full(self.count, math.prod(self.shapes), np.int64)
        return self.shapes[:, 0] if self.type.ndim == 1 else self.shapes.prod(axis=1)

    def offsets(self) -> Array:
        offsets = np.zeros(self.count + 1, np.int64)
        np.cumsum(self.lengths(), out=offsets[1:])
        return offsets

    def mask(self) -> Array:
        return np.ones(self.count, bool) if self.present is None else self.present

    def common_shape(self) -> tuple[int, ...] | None:
        if isinstance(self.shapes, tuple):
            return self.shapes
        return tuple(self.shapes[0].tolist()) if self.count and (self.shapes == self.shapes[0]).all() else None

    def arrays(self) -> list[Array]:
        """A view of each row."""
        if isinstance(self.shapes, tuple):
            block = self.values.reshape(self.count, *self.shapes)
            return list(block) if self.shapes else [block[row, ...] for row in range(self.count)]
        values, bounds = self.values, self.offsets().tolist()
        rows = [values[start:stop] for start, stop in zip(bounds, bounds[1:])]
        return rows if self.type.ndim == 1 else [row.reshape(s) for row, s in zip(rows, self.shapes.tolist())]

    def blobs(self) -> list[bytes]:
        data, bounds = self.values.tobytes(), (self.offsets() * self.values.itemsize).tolist()
        return [data[start:stop] for start, stop in zip(bounds, bounds[1:])]

    def types_seen(self) -> dict[ValueType, int]:
        if self.seen is not None:
            return self.seen
        if self.present is None:
            return {self.type: 0} if self.count else {}
        return {self.type: int(self.present.argmax())} if self.present.any() else {}

    def equals(self, other: Cells) -> bool:
        """Bit for bit, so that NaN equals NaN."""
        same_layout = np.array_equal(self.mask(), other.mask()) and np.array_equal(
            self.shape_table(), other.shape_table()
        )
        return same_layout and self.type.dtype == other.type.dtype and self.values.tobytes() == other.values.tobytes()

    def without_gaps(self) -> Cells:
        """The rows that are present."""
        mask = self.mask()
        if self.type.ndim == 0:
            return Cells(self.type, int(mask.sum()), self.values[mask], ())
        shapes = self.shape_table()
        if shapes[~mask].any():
            raise FileError("A missing value has a size, so the file is damaged. Run h5press verify on it.")
        return Cells(self.type, int(mask.sum()), self.values, shapes[mask])

    def slice(self, rows: range) -> Cells:
        """The values are not copied."""
        first, last = rows.start, rows.stop
        present = None if self.present is None else self.present[first:last]
        if isinstance(self.shapes, tuple):
            size = math.prod(self.shapes)
            return Cells(self.type, len(rows), self.values[first * size : last * size], self.shapes, present)
        lengths = self.lengths()
        values = self.values[lengths[:first].sum() : len(self.values) - lengths[last:].sum()]
        return Cells(self.type, len(rows), values, self.shapes[first:last], present)

    def take(self, rows: Array) -> Cells:
        present = None if self.present is None else self.present[rows]
        if isinstance(self.shapes, tuple):
            values = self.values.reshape(self.count, math.prod(self.shapes))[rows].reshape(-1)
            return Cells(self.type, len(rows), values, self.shapes, present)
        offsets = self.offsets()
        starts, stops = offsets[rows], offsets[rows + 1]
        if len(rows) > 1 and (is_apart := starts[1:] != stops[:-1]).sum() < len(rows) // 2:  # neighbours go as one
            starts, stops = starts[np.r_[True, is_apart]], stops[np.r_[is_apart, True]]
        parts = [self.values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]
        return Cells(self.type, len(rows), np.concatenate(parts or [self.values[:0]]), self.shapes[rows], present)

    @staticmethod
    def join(parts: Sequence[Cells]) -> Cells:
        """Parts of one type, end to end."""
        first = parts[0]
        if len(parts) == 1:
            return first
        uniform = all(isinstance(part.shapes, tuple) for part in parts) and len({part.shapes for part in parts}) == 1
        return Cells(
            first.type,
            sum(part.count for part in parts),
            np.concatenate([part.values for part in parts]),
            first.shapes if uniform else np.concatenate([part.shape_table() for part in parts]),
            None if all(part.present is None for part in parts) else np.concatenate([part.mask() for part in parts]),
        )

    def profile(self) -> Profile:
        return Profile.of(self.type, self.count, self.shapes, self.present, self.seen)


@dataclass(slots=True)
class Profile:
    """What the schema needs to know of some cells. `low` and `high` bound the shapes of the values present."""

    type: ValueType
    count: int
    size: int
    missing: int
    low: tuple[int, ...]
    high: tuple[int, ...]
    seen: dict[ValueType, int] = field(default_factory=dict)

    @staticmethod
    def of(
        value_type: ValueType,
        count: int,
        shapes: tuple[int, ...] | Array,
        present: Array | None = None,
        seen: dict[ValueType, int] | None = None,
    ) -> Profile:
        missing = 0 if present is None else count - int(np.count_nonzero(present))
        if isinstance(shapes, tuple):
            size, low, high = count * math.prod(shapes), shapes, shapes
        else:
            size = int((shapes if shapes.shape[1] == 1 else shapes.prod(axis=1)).sum())
            shapes = shapes[present] if 0 < missing < count else shapes
            low, high = tuple(shapes.min(axis=0).tolist()), tuple(shapes.max(axis=0).tolist())
        if seen is None:
            # Rows copied from a file get the type that a clean pack of just these rows would see.
            found = EMPTY if value_type.leaf == "list" and not high[0] else value_type
            seen = {} if missing == count else {found: 0 if present is None else int(present.argmax())}
        return Profile(value_type, count, size, missing, low, high, seen)

    @property
    def nbytes(self) -> int:
        return self.size * self.type.storage.itemsize
