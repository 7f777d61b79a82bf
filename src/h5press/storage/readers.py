"""What every way of reading a dataset offers, and the plain way: through h5py."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from h5press.errors import FileError
from h5press.storage.borrowed import Lender
from h5press.storage.codecs import filters_of
from h5press.storage.files import Array, FileRef, hdf5_errors
from h5press.storage.locate import Layout, resolve
from h5press.storage.selection import Wanted, as_slice, split_index


class Reader:
    """Reads one dataset of one open file. Subclasses give `block`, and replace the rest where they are faster."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.shape, self.dtype = layout.shape, layout.dtype
        self.row_size = int(np.prod(self.shape[1:], dtype=np.int64))

    def block(self, wanted: Sequence[Wanted]) -> Array:
        raise NotImplementedError

    def index(self, index: Any) -> Any:
        wanted, rest = split_index(index, self.shape)
        sizes = [len(positions) for positions in wanted]
        result = (self.block(wanted) if all(sizes) else np.empty(sizes, self.dtype))[rest]
        return result.copy() if isinstance(result, np.ndarray) and min(result.strides, default=0) < 0 else result

    def take(self, rows: Array) -> Array:
        """Whole rows, by positions that are known to be in bounds."""
        return np.asarray(self.index(rows))

    def flat(self, start: int, stop: int) -> Array:
        """A copy of elements `start:stop`, counted in C order."""
        if start == stop:
            return np.empty(0, self.dtype)
        # Read the smallest box that holds them: the axes above the first one that differs are fixed.
        first, last = np.unravel_index(start, self.shape), np.unravel_index(stop - 1, self.shape)
        axis = next((axis for axis in range(len(first)) if first[axis] != last[axis]), len(first) - 1)
        box = [range(low, high + 1) for low, high in zip(first[: axis + 1], last)]
        skipped = start % int(np.prod(self.shape[axis + 1 :], dtype=np.int64))
        return self.block([*box, *map(range, self.shape[axis + 1 :])]).reshape(-1)[skipped : skipped + stop - start]

    def in_passing(self, start: int, stop: int) -> Array:
        """As `flat`, for a caller that goes through all of the dataset in order, and checks it itself."""
        return self.flat(start, stop)

    def pieces(self, starts: Array, stops: Array) -> list[Any]:
        """The bytes of several flat ranges, as buffers that the caller must copy."""
        return [self.flat(start, stop).view(np.uint8).data for start, stop in zip(starts.tolist(), stops.tolist())]

    def join(self, starts: Array, stops: Array) -> Array:
        """Several flat ranges, end to end in a new array."""
        return np.frombuffer(bytearray().join(self.pieces(starts, stops)), self.dtype)

    def windows(self, starts: Array, size: int) -> Array:
        """Flat ranges of one size, as the rows of a new array."""
        return self.join(starts, starts + size).reshape(-1, size)


class H5pyReader(Reader):
    """For whatever the direct readers do not know. It refuses where h5py would invent values."""

    def __init__(self, ref: FileRef, key: str, layout: Layout, lenders: Sequence[Lender]) -> None:
        super().__init__(layout)
        self._where = f"{ref.path}: {key!r}"
        self._lenders = lenders
        with hdf5_errors(self._where):
            dataset = resolve(ref, key)[1]
            self._filters = filters_of(dataset)
            if self._filters or dataset.is_virtual:
                import hdf5plugin  # noqa: F401  (importing registers its filters)
        self._dataset = dataset

    def close(self) -> None:
        self._dataset.id.close()

    def block(self, wanted: Sequence[Wanted]) -> Array:
        dataset = self._dataset
        for lender in self._lenders:
            lender.check(wanted, self._where)
        # h5py takes one list of positions at most, and none for the axes of an array datatype.
        listed = next((axis for axis in range(dataset.ndim) if not isinstance(wanted[axis], range)), None)
        box = [
            as_slice(part) if isinstance(part, range) else part if axis == listed else slice(part[0], part[-1] + 1)
            for axis, part in enumerate(wanted[: dataset.ndim])
        ]
        with hdf5_errors(self._where):
            try:
                block = np.asarray(dataset[tuple(box) or ...])
            except OSError:
                for step in self._filters:
                    if not h5py.h5z.filter_avail(step.code):
                        name = f"{step.name or 'unnamed'!r} (id {step.code})"
                        raise FileError(
                            f"{self._where} needs the HDF5 filter {name}, which is not installed."
                        ) from None
                raise
        for axis, part in enumerate(wanted):
            if axis >= dataset.ndim:
                block = block.take(np.asarray(part), axis)
            elif not isinstance(part, range) and axis != listed:
                block = block.take(part - part[0], axis)
        return block
