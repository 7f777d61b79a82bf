"""A dataset of an HDF5 file as a lazy, picklable array."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from h5press.errors import FileError
from h5press.storage.borrowed import lenders_of
from h5press.storage.chunked import ChunkedReader, DoubtfulChunksError
from h5press.storage.contiguous import CheckingReader, ContiguousReader
from h5press.storage.files import Array, FileRef, OpenFile, hdf5_errors
from h5press.storage.hashes import Hashes
from h5press.storage.locate import PlainFinder, layout_of, resolve
from h5press.storage.readers import H5pyReader, Reader
from h5press.storage.remote.objects import RemoteFile
from h5press.storage.remote.readers import FetchingH5pyReader, RangedReader
from h5press.storage.unchecked import Blocks, is_trusted


class StoredArray:
    """It has NumPy's indexing, and reads only what is asked for."""

    hashes_of: Callable[[FileRef, str], Hashes | None] | None = None
    """For a dataset of a pack: what its bytes are checked against."""

    def __init__(self, path: FileRef, key: str) -> None:
        with hdf5_errors(f"{path.path}: {key!r}"):
            self.file, dataset = resolve(path, key)
            self.layout = layout_of(self.file, dataset)
            self.key: str = dataset.name
            self._lenders = tuple(lenders_of(self.file, dataset))
        self._lenders_version = "".join(str(lender.identity) for lender in self._lenders)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        with hdf5_errors(self.file.path):
            stored = resolve(self.file, self.key)[1].chunks
        return None if stored is None else (*stored, *self.shape[len(stored) :])

    @property
    def attrs(self) -> dict[str, Any]:
        self.file.check()
        with hdf5_errors(self.file.path):
            return dict(resolve(self.file, self.key)[1].attrs)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self[...][index]
        return self.read(lambda reader: reader.index(index))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("reading a StoredArray always makes a copy")
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.file.path!r}, {self.key!r}, shape={self.shape}, dtype={self.dtype})"

    def flat(self, start: int, stop: int) -> Array:
        """Elements `start:stop`, counted in C order."""
        return self.read(lambda reader: reader.flat(start, stop))

    def read[T](self, how: Callable[[Reader], T]) -> T:
        found = how(self.reader(self.file.check()))
        self.file.check()
        return found

    @property
    def files(self) -> list[str]:
        """Those that hold its data."""
        return [self.file.path, *(lender.path for lender in self._lenders if lender.path)]

    def reader(self, opened: OpenFile) -> Reader:
        """The fastest reader for this dataset."""
        version, reader = opened.readers.get(name := (self.key, self.hashes_of is None), (None, None))
        if version != self._lenders_version:
            if isinstance(reader, H5pyReader):
                reader.close()  # or HDF5 would keep its sources as they were
            _, reader = opened.readers[name] = self._lenders_version, self._new_reader(opened)
        return reader  # type: ignore[no-any-return]

    def _new_reader(self, opened: OpenFile) -> Reader:
        layout, file, raw = self.layout, self.file, opened.raw
        needs_checking = self.hashes_of and (file.is_remote or not is_trusted(file.identity, file.path))
        hashes = self.hashes_of(file, self.key) if self.hashes_of and needs_checking else None
        if hashes is not None and not hashes.fit(self.size * self.dtype.itemsize, layout.offset is not None):
            hashes = None  # it has been stored in another way since, by a tool such as h5repack
        if layout.offset is not None:
            if isinstance(raw, RemoteFile):
                return RangedReader(raw, self.key, layout, hashes)
            where, size = f"{file.path}: {self.key!r}", self.size * self.dtype.itemsize
            if hashes is None or (blocks := Blocks(file.identity, layout.offset, size, hashes, where)).is_done:
                return ContiguousReader(raw, layout, layout.offset)
            return CheckingReader(raw, layout, layout.offset, blocks)
        if layout.chunks is not None and (hashes is not None or not file.is_remote):
            with hdf5_errors(f"{file.path}: {self.key!r}"), suppress(DoubtfulChunksError):
                return ChunkedReader(file, opened.h5[self.key], layout, hashes)
        if isinstance(raw, RemoteFile):
            return FetchingH5pyReader(file, raw, self.key, layout)
        return H5pyReader(file, self.key, layout, self._lenders)

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return self.file.path, tuple(self.file.identity), self.key, self._lenders_version


def open_arrays(file: FileRef, keys: Iterable[str]) -> Iterator[StoredArray]:
    """As `StoredArray(file, key)` for each key, but quicker."""
    finder = PlainFinder(file)
    for key in keys:
        with hdf5_errors(file.path) if file.is_remote else nullcontext():
            layout = finder.layout(key)
        if layout is None:
            yield StoredArray(file, key)
            continue
        array = StoredArray.__new__(StoredArray)
        array.file, array.key, array.layout = file, f"/{key.strip('/')}", layout
        array._lenders, array._lenders_version = (), ""
        yield array


class ArraysByName:
    """The datasets of a group. One that cannot be opened, such as a dangling link, fails only when it is asked for."""

    def __init__(self, open_array: Callable[[str], StoredArray], group: str, names: list[str]) -> None:
        self.readable: dict[str, StoredArray] = {}
        self.failures: dict[str, str] = {}
        for name in names:
            try:
                self.readable[name] = open_array(f"{group}/{name}")
            except FileError as error:
                self.failures[name] = str(error)

    def __getitem__(self, name: str) -> StoredArray:
        if name in self.failures:
            raise FileError(self.failures[name])
        return self.readable[name]
