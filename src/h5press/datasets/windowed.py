"""What windows of tokens and of time steps share: each is a stretch of one size on a tape."""

import copy
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from h5press.datasets.concatenated import check_alike, combined_digest
from h5press.datasets.loading.content import Content
from h5press.datasets.loading.loader import Feed, Loader, has_own_items, refuse_own_items
from h5press.datasets.loading.ordering import Part
from h5press.datasets.loading.requests import BatchRequest, Reply
from h5press.datasets.tape import Tape
from h5press.datasets.torch_internals import Collated, is_usual_default_collate, waiting_collate_fn
from h5press.errors import DataError, RecipeError
from h5press.format.folder.version import FolderPack
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.storage.files import Array, FileRef
from h5press.storage.remote.pages import Arrival
from h5press.storage.selection import listed_rows

SERIES = np.dtype([("count", np.int64), ("start", np.int64), ("stride", np.int64), ("run", np.int64)])
"""Some windows at equal distances on the tape."""


class Windowed(Dataset[dict[str, torch.Tensor]]):
    """Subclasses give `_batch`, and `_form`, in which the parts of a mix must agree."""

    _form: str
    _mixed: list[Part] | None = None

    def _set_up(
        self, files: Sequence[FileRef], names: Sequence[str], tape: Tape, series: Array, size: int, selection: str
    ) -> None:
        """`size` counts the values of a window."""
        tables = [open_table(file) if is_pack(file) else None for file in files]
        self._versions = [table for table in tables if isinstance(table, FolderPack)]  # held from pruning
        digests = [table.digest if table else None for table in tables]
        self.digest = combined_digest(digests)
        self._files, self._content = files, Content(files, digests, names, [p for a in tape.arrays for p in a.files])
        self._tape, self._series, self._size, self._selection = tape, series, size, selection
        self._firsts = np.r_[0, np.cumsum(series["count"])]

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _places(self, windows: Array) -> tuple[Array, Array]:
        """The series of each window, and where on the tape it starts."""
        if len(self._series) == 1:
            _, start, stride, _ = self._series.item()
            return self._series, windows * stride + start
        numbers = self._firsts[1:].searchsorted(windows, "right")
        series = self._series.take(numbers)
        return series, (windows - self._firsts.take(numbers)) * series["stride"] + series["start"]

    def _batch(self, windows: Array, has_boundaries: bool = False) -> dict[str, Any]:
        raise NotImplementedError

    def _items(self, windows: Array) -> list[dict[str, Any]]:
        batch = self._batch(windows)
        return [dict(zip(batch, values)) for values in zip(*batch.values())]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is BatchRequest:
            return Reply(self._items(index.rows) if index.as_list else self._batch(index.rows, True), index)
        return self._items(np.array([range(len(self))[operator.index(index)]]))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if has_own_items(self, Windowed):
            return [self[index] for index in indices]
        windows = listed_rows(indices, len(self))
        is_unseen = is_usual_default_collate(waiting_collate_fn())
        return [Collated(self._batch(windows))] if is_unseen else self._items(windows)

    def _fetch(self, windows: Array) -> set[Arrival]:
        return self._tape.fetch(self._places(windows)[1], self._size)

    def _part(self, share: float | None = None) -> Part:
        widths = [array.dtype.itemsize for array in self._tape.arrays if array.file.is_remote]
        return Part(len(self), max(widths) * int(self._series["stride"].max()) if widths else None, share)

    def _joined(self, datasets: Sequence[Self], parts: list[Part]) -> Self:
        """A mix's parts as one dataset."""
        for number, other in enumerate(datasets):
            if other._form != self._form:
                raise DataError(f"Dataset {number} has {other._form}, and dataset 0 has {self._form}.")
        files = [file for dataset in datasets for file in dataset._files]
        check_alike([open_table(file) for file in files if is_pack(file)], read=())
        series = [dataset._series.copy() for dataset in datasets]
        for own, before in zip(series[1:], np.cumsum([dataset._tape.size for dataset in datasets])):
            own["start"] += before
        whole, names = copy.copy(self), [name for dataset in datasets for name in dataset._content.parts]
        tape, selection = Tape([d._tape.stretches for d in datasets]), "; ".join(d._selection for d in datasets)
        whole._set_up(files, names, tape, np.concatenate(series), self._size, selection)
        whole._mixed = parts
        return whole

    def loader(self, batch_size: int | None = None, shuffle: bool = False, **options: Any) -> Loader:
        """A DataLoader that shuffles any number of windows in constant memory. The options are those of `Loader`."""
        refuse_own_items(self, Windowed)
        if isinstance(options.get("weights"), str):
            raise RecipeError("Windows have no columns, so `weights` must be an array with a number for each.")
        parts = self._mixed or [self._part()]
        fetch = self._fetch if any(part.remote_bytes for part in parts) else None
        suits_threads = all(array.layout.offset is not None for array in self._tape.arrays)
        feed = Feed(self._content, self._selection, parts, fetch=fetch, suits_threads=suits_threads)
        return Loader(self, feed, batch_size, shuffle, **options)
