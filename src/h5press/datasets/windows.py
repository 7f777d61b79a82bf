"""Windows over a stream of tokens, for next-token prediction."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import Dataset

from h5press.datasets.content import Content
from h5press.datasets.fetching import Remote
from h5press.datasets.joined import Joined, combined_digest
from h5press.datasets.loader import Loader, has_own_items, refuse_own_items
from h5press.datasets.requests import BatchRequest, Reply
from h5press.datasets.tensor_groups import hdf5_files, member_arrays, members
from h5press.datasets.torch_internals import Collated, goes_straight_to_default_collate
from h5press.datasets.view import View, ViewOptions
from h5press.errors import DataError, RecipeError
from h5press.format.damage import check_unless_hashed
from h5press.format.folder.version import FolderPack
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.format.runs import flatten, grouped, whole_runs
from h5press.format.table import Pack, Table
from h5press.recipe import suggest
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array, FileRef, StrPath
from h5press.storage.hashes import expand
from h5press.storage.joined_arrays import JoinedArrays
from h5press.storage.locate import Versions
from h5press.storage.remote.pages import Arrival
from h5press.storage.selection import listed_rows
from h5press.storage.threads import overlap


class _Tokens(NamedTuple):
    """`stretches` has, in order, the number of an array and where its wanted tokens start and stop."""

    arrays: list[StoredArray]
    stretches: Array
    table: Table | None = None


def _tokens_in(file: FileRef, name: str, split: str | None) -> _Tokens:
    table = open_table(file) if is_pack(file) else None
    known: dict[str, Any] = table.schema.columns if table else members(file)
    if name not in known or (split and not table):
        missing = "split" if name in known else name
        raise RecipeError(
            f"{table.path if table else file.path} has no column {missing!r}.{suggest(missing, list(known))}"
        )
    if table is None:
        arrays = member_arrays(file, name, known[name])
        return _Tokens(
            arrays, np.array([(at, 0, array.size) for at, array in enumerate(arrays)], np.int64).reshape(-1, 3)
        )
    column, is_ours = table.schema.columns[name], isinstance(table, Pack | FolderPack)
    has_placeholders = column.missing and column.shape == ()
    if not is_ours or not column.type.is_number or "int" not in column.type.dtype or has_placeholders:
        held = column.label if is_ours else "padded rows"
        raise DataError(f"{table.path}: column {name!r} holds {held}, not tokens. Pack text with `tokenizer`.")
    check_unless_hashed(table)
    wanted = whole_runs([table])
    if split:
        rows = View(Joined([table]), ViewOptions()).rows_of_split((split,))
        wanted = np.c_[np.zeros_like(rows), rows, np.ones_like(rows)]
    parts, runs = flatten([table], wanted)
    packs = cast(list[Pack], parts)
    found = np.c_[runs[:, :2], runs[:, 1] + runs[:, 2]]

    def locate(visit: tuple[Pack, Array]) -> StoredArray:
        pack, own = visit
        array = pack.array(pack.schema.columns[name], "values")
        found[own, 1:] = pack.offsets_at(name, found[own, 1:].reshape(-1)).reshape(-1, 2)
        return array

    return _Tokens(overlap(locate, list(zip(packs, grouped(runs[:, 0]))), file.is_remote), found, table)


class WindowDataset(Dataset[dict[str, torch.Tensor]]):
    """`input_ids` and `target_ids`, one token later, over a column's rows end to end, or those of one `split`.

    `path` is a pack or a file of tensor groups, or a list, glob or folder of them. `stride` defaults to `window_size`.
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
        version: Versions = None,
    ) -> None:
        self.window_size, self.stride, self.split = window_size, window_size if stride is None else stride, split
        if min(self.window_size, self.stride) < 1:
            raise RecipeError("`window_size` and `stride` must be at least 1.")
        files = hdf5_files(path, version)
        found = [_tokens_in(file, column, split) for file in files]
        self._versions = [tokens.table for tokens in found if isinstance(tokens.table, FolderPack)]  # held from pruning
        digests = [tokens.table.digest if tokens.table else None for tokens in found]
        self.digest = combined_digest(digests)
        arrays = [array for tokens in found for array in tokens.arrays]
        self._content = Content(files, digests, [column], [path for array in arrays for path in array.files])
        for array in arrays:
            if array.size and array.dtype.kind not in "iub":
                raise DataError(f"{array.file.path}{array.key} holds {array.dtype}, and tokens must be integers.")
        # Each stretch has its array, where it starts there, and where it starts in the stream.
        firsts = np.cumsum([0, *(len(tokens.arrays) for tokens in found)])
        wanted = np.concatenate([tokens.stretches + np.array([at, 0, 0]) for at, tokens in zip(firsts, found)])
        owners, self._starts, stops = wanted[wanted[:, 1] < wanted[:, 2]].T.copy()
        used, self._owners = np.unique(owners, return_inverse=True)
        self._arrays = JoinedArrays([arrays[number] for number in used])
        self._only_copies = all(arrays[number].layout.offset is not None for number in used)
        remote = [arrays[number].dtype.itemsize for number in used if arrays[number].file.is_remote]
        self._remote_bytes = max(remote, default=0) * self.stride
        self._edges = np.r_[0, np.cumsum(stops - self._starts)]
        self.token_count = int(self._edges[-1])
        if self.token_count <= window_size:
            raise DataError(f"{column!r} has {self.token_count:,} tokens, too few for one window of {window_size:,}.")

    def __len__(self) -> int:
        return (self.token_count - self.window_size - 1) // self.stride + 1

    def _tokens(self, windows: Array) -> Array:
        positions, size = windows * self.stride, self.window_size + 1
        if len(self._starts) == 1:
            return self._arrays.windows(self._owners, positions + self._starts[0], size)
        stretches = np.searchsorted(self._edges, positions, "right") - 1
        owners, starts = self._owners[stretches], positions - self._edges[stretches] + self._starts[stretches]
        inside = positions + size <= self._edges[stretches + 1]
        if inside.all():
            return self._arrays.windows(owners, starts, size)
        tokens = np.empty((len(positions), size), np.int64)
        if inside.any():
            tokens[inside] = self._arrays.windows(owners[inside], starts[inside], size)
        for row in np.flatnonzero(~inside).tolist():
            stretch, done = int(stretches[row]), 0
            while done < size:
                position = int(positions[row]) + done
                first = position - int(self._edges[stretch] - self._starts[stretch])
                count = min(size - done, int(self._edges[stretch + 1]) - position)
                tokens[row, done : done + count] = self._arrays.flat(self._owners[stretch], first, first + count)
                stretch, done = stretch + 1, done + count
        return tokens

    def _fetch(self, windows: Array) -> set[Arrival]:
        """Each window is cut where its stretches end."""
        starts, stops = windows * self.stride, windows * self.stride + self.window_size + 1
        first = self._edges.searchsorted(starts, "right") - 1
        at = expand(first, counts := self._edges.searchsorted(stops) - first)
        low, high = (np.repeat(found, counts).clip(self._edges[at], self._edges[at + 1]) for found in (starts, stops))
        shifts = self._starts[at] - self._edges[at]
        return self._arrays.fetch(self._owners[at], low + shifts, high + shifts)

    def _batch(self, windows: Array) -> dict[str, torch.Tensor]:
        tokens = self._tokens(windows)
        inputs, targets = tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)
        return {"input_ids": torch.from_numpy(inputs), "target_ids": torch.from_numpy(targets)}

    def _items(self, windows: Array) -> list[dict[str, torch.Tensor]]:
        batch = self._batch(windows)
        return [dict(zip(batch, pair)) for pair in zip(*batch.values())]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is BatchRequest:
            return Reply(self._items(index.rows) if index.as_list else self._batch(index.rows), index)
        return self._items(np.array([range(len(self))[operator.index(index)]]))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if has_own_items(self, WindowDataset):
            return [self[index] for index in indices]
        windows = listed_rows(indices, len(self))
        return [Collated(self._batch(windows))] if goes_straight_to_default_collate() else self._items(windows)

    def loader(self, batch_size: int | None = None, shuffle: bool = False, **options: Any) -> Loader:
        """A DataLoader that shuffles any number of windows in constant memory. The options are those of `Loader`."""
        refuse_own_items(self, WindowDataset)
        return Loader(
            self,
            self._content,
            f"{self.split or 'all'}: {self.window_size} every {self.stride}",
            batch_size,
            shuffle,
            only_copies=self._only_copies,
            remote=Remote(self._remote_bytes, self._fetch) if self._remote_bytes else None,
            **options,
        )
