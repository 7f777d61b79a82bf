"""Windows over a stream of tokens, for next-token prediction."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from h5press.datasets.loader import BatchRequest, Loader
from h5press.datasets.shards import combined_digest
from h5press.datasets.tensor_groups import hdf5_files, member_arrays, members
from h5press.datasets.torch_internals import Collated, goes_straight_to_default_collate
from h5press.errors import DataError, RecipeError
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.format.table import Pack
from h5press.recipe import suggest
from h5press.storage.files import Array, FileRef, StrPath
from h5press.storage.lazy_array import LazyArray
from h5press.storage.selection import in_bounds


def _segments(file: FileRef, name: str) -> tuple[list[LazyArray], str | None]:
    """The arrays that hold a column's tokens, and the file's digest."""
    table = open_table(file) if is_pack(file) else None
    known: dict[str, Any] = table.schema.columns if table else members(file)
    if name not in known:
        raise RecipeError(f"{file.path} has no column {name!r}.{suggest(name, list(known))}")
    if table is None:
        return member_arrays(file, name, known[name]), None
    column = table.schema.columns[name]
    if (
        not isinstance(table, Pack)
        or not column.type.is_number
        or "int" not in column.type.dtype
        or (column.missing and column.shape == ())
    ):
        found = column.label if isinstance(table, Pack) else "padded rows"
        raise DataError(f"{file.path}: column {name!r} holds {found}, not tokens. Pack text with `tokenizer`.")
    return [table.array(column, "values")], table.digest


class WindowDataset(Dataset[dict[str, torch.Tensor]]):
    """`input_ids` and `target_ids`, one token later, over a column's rows end to end.

    `path` is a pack or a file of tensor groups, or a list, glob or folder of them. `stride` defaults to `window_size`.
    """

    def __init__(
        self, path: StrPath | Sequence[StrPath], column: str, window_size: int, stride: int | None = None
    ) -> None:
        self.window_size, self.stride = window_size, window_size if stride is None else stride
        if min(self.window_size, self.stride) < 1:
            raise RecipeError("`window_size` and `stride` must be at least 1.")
        found = [_segments(file, column) for file in hdf5_files(path)]
        self.digest = combined_digest([digest for _, digest in found])
        self._arrays = [array for arrays, _ in found for array in arrays if array.size]
        for array in self._arrays:
            if array.dtype.kind not in "iub":
                raise DataError(f"{array.file.path}{array.key} holds {array.dtype}, and tokens must be integers.")
        self._edges = np.cumsum([0, *(array.size for array in self._arrays)])
        self.token_count = int(self._edges[-1])
        if self.token_count <= window_size:
            raise DataError(f"{column!r} has {self.token_count:,} tokens, too few for one window of {window_size:,}.")

    def __len__(self) -> int:
        return (self.token_count - self.window_size - 1) // self.stride + 1

    def _tokens(self, windows: Array) -> Array:
        starts, size = windows * self.stride, self.window_size + 1
        if len(self._arrays) == 1:
            return self._within(0, starts)
        owners = np.searchsorted(self._edges, starts, "right") - 1
        inside = starts + size <= self._edges[owners + 1]
        tokens = np.empty((len(starts), size), np.int64)
        for owner in np.unique(owners[inside]).tolist():
            mine = inside & (owners == owner)
            tokens[mine] = self._within(owner, starts[mine] - self._edges[owner])
        for row in np.flatnonzero(~inside).tolist():
            owner, done = int(owners[row]), 0
            while done < size:
                array, first = self._arrays[owner], int(starts[row] + done - self._edges[owner])
                count = min(size - done, array.size - first)
                tokens[row, done : done + count] = array.flat(first, first + count)
                owner, done = owner + 1, done + count
        return tokens

    def _within(self, owner: int, starts: Array) -> Array:
        array = self._arrays[owner]
        opened = array.file.check()
        return array.reader(opened).windows(starts, self.window_size + 1)

    def _batch(self, windows: Array) -> dict[str, torch.Tensor]:
        tokens = self._tokens(windows)
        inputs, targets = tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)
        return {"input_ids": torch.from_numpy(inputs), "target_ids": torch.from_numpy(targets)}

    def _items(self, windows: Array) -> list[dict[str, torch.Tensor]]:
        batch = self._batch(windows)
        return [dict(zip(batch, pair)) for pair in zip(*batch.values())]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is BatchRequest:
            return index.collate_fn(self._items(index.rows)) if index.collate_fn else self._batch(index.rows)
        return self._items(np.array([range(len(self))[operator.index(index)]]))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not WindowDataset.__getitem__:  # a subclass has its own idea of an item
            return [self[index] for index in indices]
        windows = in_bounds(np.asarray(indices), len(self))
        return [Collated(self._batch(windows))] if goes_straight_to_default_collate() else self._items(windows)

    def loader(self, batch_size: int | None = None, shuffle: bool = False, **options: Any) -> Loader:
        """A DataLoader that shuffles any number of windows in constant memory. The options are those of `Loader`."""
        content = self.digest or f"{self.token_count} tokens"
        return Loader(
            self, content, f"windows of {self.window_size} every {self.stride}", batch_size, shuffle, **options
        )
