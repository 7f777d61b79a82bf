"""Windows over a stream of tokens, for next-token prediction."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch

from h5press.datasets.concatenated import Concatenated
from h5press.datasets.loading.flattening import boundaries, position_ids
from h5press.datasets.loading.ordering import Part
from h5press.datasets.tape import Stretches, Tape
from h5press.datasets.tensor_groups import hdf5_files, member_arrays, members
from h5press.datasets.view import View, ViewOptions
from h5press.datasets.windowed import SERIES, Windowed
from h5press.errors import DataError, RecipeError
from h5press.format.folder.version import FolderPack
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.format.table import Pack
from h5press.recipe import suggest
from h5press.storage.files import Array, FileRef, StrPath
from h5press.storage.hashes import expand
from h5press.storage.locate import Versions


def _tokens_in(file: FileRef, name: str, split: str | None, documents: bool) -> tuple[Stretches, Array]:
    """With `documents`, also the length of each."""
    table = open_table(file) if is_pack(file) else None
    known: dict[str, Any] = table.schema.columns if table else members(file)
    if name not in known or (split and not table):
        path, missing = (table or file).path, "split" if name in known else name
        raise RecipeError(f"{path} has no column {missing!r}.{suggest(missing, list(known))}")
    if table is None:
        found = Stretches.of_arrays(member_arrays(file, name, known[name]))
        for array in found.arrays:
            if array.size and array.dtype.kind not in "iub":
                raise DataError(f"{array.file.path}{array.key} holds {array.dtype}, and tokens must be integers.")
        return found, found.spans[:, 2]
    column, is_ours = table.schema.columns[name], isinstance(table, Pack | FolderPack)
    has_placeholders = column.missing and column.shape == ()
    if not is_ours or not column.type.is_number or "int" not in column.type.dtype or has_placeholders:
        held = column.label if is_ours else "padded rows"
        raise DataError(f"{table.path}: column {name!r} holds {held}, not tokens. Pack text with `tokenizer`.")
    rows = View(Concatenated([table]), ViewOptions()).rows_of_split((split,)) if split else None
    measured, lengths = range(table.length) if rows is None else rows, np.zeros(0, np.int64)
    if documents and len(measured):
        lengths = table.outline(name, measured).lengths(len(measured))
    return Stretches.of_column(table, name, rows), lengths


class WindowDataset(Windowed):
    """`input_ids` and `target_ids`, one token later, over a column's rows end to end, or those of one `split`.

    `path` is a pack or a file of tensor groups, or a list, glob or folder of them. `stride` defaults to `window_size`.
    `documents` adds `position_ids`, which restart at each row, and the rows' boundaries to the batches of `loader()`.
    `version` is as in `HDFDataset`.
    """

    def __init__(
        self,
        path: StrPath | Sequence[StrPath],
        column: str,
        window_size: int,
        stride: int | None = None,
        *,
        split: str | None = None,
        documents: bool = False,
        version: Versions = None,
    ) -> None:
        self.window_size, self.stride, self.split = window_size, window_size if stride is None else stride, split
        if not all(isinstance(count, Integral) and count >= 1 for count in (self.window_size, self.stride)):
            raise RecipeError("`window_size` and `stride` must be whole numbers of at least 1.")
        files = hdf5_files(path, version)
        found, lengths = zip(*(_tokens_in(file, column, split, documents) for file in files))
        tape = Tape(found)
        self.token_count = tape.size
        if self.token_count <= window_size:
            raise DataError(f"{column!r} has {self.token_count:,} tokens, too few for one window of {window_size:,}.")
        self._document_ends = np.cumsum(np.concatenate([own[own > 0] for own in lengths])) if documents else None
        self._form = f"windows of {window_size:,} tokens{' with documents' * documents}"
        series = np.array([((tape.size - window_size - 1) // self.stride + 1, 0, self.stride, 0)], SERIES)
        selection = f"{split or 'all'}: {window_size} every {self.stride}"
        self._set_up(files, [column], tape, series, window_size + 1, selection)

    def _joined(self, datasets: Sequence[Self], parts: list[Part]) -> Self:
        whole, before = super()._joined(datasets, parts), np.cumsum([0, *(found.token_count for found in datasets)])
        if self._document_ends is not None:
            whole._document_ends = np.concatenate([d._document_ends + at for d, at in zip(datasets, before)])
        return whole

    def _edges(self, starts: Array, ends: Array) -> Array:
        """Where the windows and their documents begin, once the windows lie end to end."""
        size, first = self.window_size, ends.searchsorted(starts, "right")
        counts, heads = ends.searchsorted(starts + size) - first, np.arange(len(starts) + 1) * size
        return np.sort(np.concatenate([heads, ends[expand(first, counts)] + np.repeat(heads[:-1] - starts, counts)]))

    def _batch(self, windows: Array, has_boundaries: bool = False) -> dict[str, Any]:
        starts = self._places(windows)[1]
        tokens = self._tape.windows(starts, self._size)
        inputs, targets = tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)
        batch = {"input_ids": torch.from_numpy(inputs), "target_ids": torch.from_numpy(targets)}
        if self._document_ends is None:
            return batch
        edges = self._edges(starts, self._document_ends)
        batch["position_ids"] = torch.from_numpy(position_ids(edges).reshape(inputs.shape))
        return batch | boundaries(edges) if has_boundaries else batch
