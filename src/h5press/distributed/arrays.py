"""Opens datasets and groups as Dask arrays. Gathering, mapping and reducing them is Dask's own work."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from h5press.errors import FileError, RecipeError, missing_extra
from h5press.format.arrays import LazyArray, array_keys
from h5press.storage.arrays import ArraysByName, StoredArray
from h5press.storage.files import FileRef, StrPath
from h5press.storage.threads import core_count

try:
    import dask
    import dask.array
    import distributed
except ImportError:
    raise missing_extra("h5press.distributed", "dask") from None

Axes = Literal["all"] | int | Sequence[int]
_LARGEST_PART, _SMALLEST_PART = 32 << 20, 1 << 20


def _client() -> Any:
    try:
        return distributed.get_client()
    except ValueError:
        return None


def _part_shape(array: StoredArray, distaxes: Axes) -> tuple[int, ...]:
    """Halves the longest of `distaxes` until the parts are small enough, and enough for the workers."""
    try:
        every = range(array.ndim)
        axes = every if isinstance(distaxes, str) and distaxes == "all" else [every[a] for a in np.ravel(distaxes)]
    except IndexError, TypeError:
        raise RecipeError(f"distaxes={distaxes!r} does not name axes of {array.key}, of shape {array.shape}.") from None
    client, steps = _client(), array.chunks or (1,) * array.ndim
    threads = max(1, sum(client.nthreads().values()) if client else core_count())
    limit = max(_SMALLEST_PART, min(_LARGEST_PART, array.size * array.dtype.itemsize // (2 * threads)))
    part = list(array.shape)
    while math.prod(part) * array.dtype.itemsize > limit:
        divisible = [axis for axis in axes if part[axis] > steps[axis]]
        if not divisible:
            break
        axis = max(divisible, key=part.__getitem__)
        part[axis] = -(-part[axis] // (2 * steps[axis])) * steps[axis]
    return tuple(max(1, size) for size in part)


def _as_dask(array: StoredArray, distaxes: Axes) -> Any:
    part = _part_shape(array, distaxes)
    name = f"h5press-{dask.base.tokenize(array, part)}"
    meta = np.empty((0,) * array.ndim, array.dtype)
    return dask.array.from_array(array, part, name, meta=meta, inline_array=True)


def open_dset(filename: StrPath, dataset_path: str, distaxes: Axes = "all", *, version: str | None = None) -> Any:
    """A lazy Dask array, split along `distaxes` only, and only on the boundaries of the file's chunks."""
    return _as_dask(LazyArray(filename, dataset_path, version=version), distaxes)


class ArrayTree(Mapping[str, Any]):
    """The arrays of a group: `fields["E/x"]`, `fields.E.x`, or `fields[10:20]` to slice every one but the scalars."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self.leaves = dict(leaves)  # a dataset that cannot be opened has its error here

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(path.partition("/")[0] for path in self.leaves))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            sliced = {path: array[index] for path, array in self.leaves.items() if getattr(array, "ndim", 0)}
            return ArrayTree(self.leaves | sliced)
        path = index.strip("/")
        if isinstance(self.leaves.get(path), FileError):
            raise self.leaves[path]
        if path in self.leaves:
            return self.leaves[path]
        folder = f"{path}/"
        below = {key.removeprefix(folder): array for key, array in self.leaves.items() if key.startswith(folder)}
        if not below:
            raise KeyError(f"there is no {index!r} among {', '.join(self.leaves)}")
        return ArrayTree(below)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("leaves", ()) and ("leaves" not in vars(self) or name not in list(self)):
            raise AttributeError(name)
        return self[name]

    def __repr__(self) -> str:
        return f"ArrayTree({', '.join(self.leaves)})"


def open(filename: StrPath, datapath: str, distaxes: Axes = "all", *, version: str | None = None) -> Any:
    """As `open_dset` for a dataset. For a group, an `ArrayTree` of all the datasets below it."""
    file = FileRef.to(filename, version)
    keys = array_keys(file, datapath)
    if keys == [""]:
        return _as_dask(LazyArray(file, datapath), distaxes)
    arrays = ArraysByName(partial(LazyArray, file), datapath, keys)
    leaves = {key: _as_dask(array, distaxes if array.ndim else "all") for key, array in arrays.readable.items()}
    return ArrayTree(leaves | {key: FileError(cause) for key, cause in arrays.failures.items()})


def load(array_or_tree: Any) -> Any:
    """Reads an array or a tree into the workers' memory, in parallel, and waits until it is there."""
    is_tree = isinstance(array_or_tree, ArrayTree)
    loaded = dask.base.persist(*(map(array_or_tree.get, array_or_tree.leaves) if is_tree else [array_or_tree]))
    if _client():
        for future in distributed.wait(loaded).done:
            if future.status == "error":
                future.result()
    return ArrayTree(dict(zip(array_or_tree.leaves, loaded))) if is_tree else loaded[0]
