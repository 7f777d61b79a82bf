"""Any HDF5 dataset, or a column of a folder pack, as a lazy array."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from h5press.errors import RecipeError
from h5press.format.block_hashes import hashes_of
from h5press.format.folder.version import FolderPack, Shard, is_version
from h5press.format.opening import open_table
from h5press.format.readable import Readable, Rows
from h5press.format.schema import Column
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array, FileRef, OpenFile, StrPath
from h5press.storage.locate import Layout, dataset_keys, only_key, split_path
from h5press.storage.readers import Reader
from h5press.storage.selection import Wanted, as_slice
from h5press.storage.threads import overlap


def _array_columns(pack: FolderPack) -> dict[str, Column]:
    return {column.path: column for column in pack.schema.columns.values() if column.shape is not None}


def _no_such_array(pack: FolderPack, key: str) -> RecipeError:
    known = ", ".join(_array_columns(pack)) or "none"
    return RecipeError(f"{pack.path} has no column {key!r} whose rows have one shape. It has: {known}.")


def array_keys(file: FileRef, group: str = "/") -> list[str]:
    """Every array below a group, relative to it. That is the empty name, if it is an array itself."""
    if not is_version(file):
        return dataset_keys(file, group)
    pack, folder = cast(FolderPack, open_table(file)), f"{group.strip('/')}/".lstrip("/")
    keys = [path[len(folder) :] for path in _array_columns(pack) if f"{path}/".startswith(folder)]
    if folder and not keys:
        raise _no_such_array(pack, group)
    return keys


class _RunsReader(Reader):
    def __init__(self, pack: FolderPack, column: Column, layout: Layout) -> None:
        super().__init__(layout)
        self.pack, self.column = pack, column

    def block(self, wanted: Sequence[Wanted]) -> Array:
        name, (rows, *others) = self.column.name, wanted
        box = [as_slice(part) if isinstance(part, range) else slice(part[0], part[-1] + 1) for part in others]
        block = np.empty([len(part) for part in wanted], self.dtype)
        rows = rows if isinstance(rows, range) and rows.step == 1 else np.asarray(rows)

        def read(visit: tuple[Readable, slice | Array, Rows]) -> None:
            part, place, local = visit
            stored = part.schema.columns[name]
            if stored.shape is None:
                found = part.read([name], local)[0].values.reshape(-1, *self.shape[1:])[(slice(None), *box)]
            else:
                array = cast(Shard, part).array(stored, "values")
                found = array[(as_slice(local) if isinstance(local, range) else local, *box)]
            for axis, listed in enumerate(others, 1):
                found = found if isinstance(listed, range) else found.take(listed - listed[0], axis)
            block[place] = found

        overlap(read, list(self.pack.visits(rows)), self.pack.is_remote)
        return block


class LazyArray(StoredArray):
    """An HDF5 dataset with NumPy indexing, which reads only what is asked for.

    Name it as `LazyArray("vol.h5", "main")` or `LazyArray("vol.h5/main")`; with no key, it is the file's only
    dataset. In a folder pack, the key is a column whose rows have one shape. It is safe to pickle, to fork and to share
    between threads, and stays on the version that it opened. `version`, or `vol.h5@DIGEST/main`, names a kept version
    of a pack.
    """

    def __init__(self, path: StrPath | FileRef, key: str | None = None, *, version: str | None = None) -> None:
        if not isinstance(path, FileRef):
            file, inside = split_path(path, key is None)
            path, key = FileRef.to(file, version), "/".join(filter(None, (inside, key))) or None
        key = only_key(path, array_keys(path)) if key is None else key
        self._version, self._is_in_runs, self.hashes_of = path, False, hashes_of
        if not is_version(path):
            super().__init__(path, key)
            return
        pack = cast(FolderPack, open_table(path))
        if (column := _array_columns(pack).get(key.strip("/"))) is None:
            raise _no_such_array(pack, key)
        if len(pack.runs) == 1 and not pack.has_removed_rows:
            super().__init__(pack.shards[0].file, column.path)
            return
        stream, self._is_in_runs = column.streams["values"], True
        self.file, self.key, self.layout = path, f"/{column.path}", Layout(stream.shape, stream.dtype)
        self._lenders, self._lenders_version = (), ""
        self._runs = _RunsReader(pack, column, self.layout)

    @cached_property
    def _runs(self) -> _RunsReader:
        pack = cast(FolderPack, open_table(self.file))
        return _RunsReader(pack, _array_columns(pack)[self.key[1:]], self.layout)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runs"}

    def reader(self, opened: OpenFile) -> Reader:
        return self._runs if self._is_in_runs else super().reader(opened)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return None if self._is_in_runs else super().chunks

    @property
    def attrs(self) -> dict[str, Any]:
        if not self._is_in_runs:
            return super().attrs
        shard = self._runs.pack.shards[0]
        return shard.array(shard.schema.columns[self._runs.column.name], "values").attrs
