"""Finds volumes, pairs them with their labels, and reads patches of them."""

import fnmatch
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format.arrays import LazyArray, array_keys
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.format.types import dtype_name_of, native_numbers
from h5press.storage.files import Array, FileRef, StrPath
from h5press.storage.index import pack_path
from h5press.storage.locate import (
    Versions,
    natural_key,
    open_files,
    refuse_other_than_paths,
    split_path,
    wild_part,
)

Paths = StrPath | LazyArray | Sequence[StrPath | LazyArray]
_MOST_CHANNELS = 4


class Stored(NamedTuple):
    """A dataset, or one row of it."""

    array: LazyArray
    row: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    axes: str

    def __str__(self) -> str:
        return f"{pack_path(self.array.file.path)}{self.array.key}{list(self.row) or ''}"


class Volume:
    """An array seen as `(C, *space)`, whatever its stored order of axes."""

    def __init__(self, stored: Stored, channel_axis: int | None, transpose: Sequence[int]) -> None:
        self._stored, self._channel_axis = stored, channel_axis
        spatial = [axis for axis in range(len(stored.shape)) if axis != channel_axis]
        self._axes = [spatial[axis] for axis in transpose]
        self.shape = tuple(stored.shape[axis] for axis in self._axes)

    def patch(self, corner: Sequence[int], size: Sequence[int]) -> Array:
        box = [slice(None)] * len(self._stored.shape)
        for axis, start, length in zip(self._axes, corner, size):
            box[axis] = slice(start, start + length)
        block = native_numbers(self._stored.array[(*self._stored.row, *box)], self._stored.dtype)
        if self._channel_axis is None:
            block = block.transpose(self._axes)[None]
        else:
            block = block.transpose(self._channel_axis, *self._axes)
        if block.shape[1:] != tuple(size):
            block = np.pad(block, [(0, 0), *((0, wanted - got) for wanted, got in zip(size, block.shape[1:]))])
        return np.ascontiguousarray(block)


def find_channel_axis(stored: Stored, others: Sequence[Stored], dimensions: int, given: int | None) -> int | None:
    shape, ndim, labels = stored.shape, len(stored.shape), stored.axes.replace("S", "C")
    if stored.array.dtype.kind not in "biufc" or ndim not in (dimensions, dimensions + 1) or not all(shape):
        raise DataError(f"{stored} is {stored.dtype} of shape {shape}, which gives no {dimensions}-D patches.")
    if ndim == dimensions:
        return None
    if given is not None:
        return range(ndim)[given]
    spaces = {other.shape for other in others if len(other.shape) == dimensions}
    if len(labels) == ndim and labels.count("C") == 1:
        fitting = [labels.index("C")]
    elif len(labels) == ndim and "T" in labels:
        fitting = []  # time is not a channel unless the user says so
    elif spaces:  # with none that fits, the shapes are reported as disagreeing
        fitting = [axis for axis in range(ndim) if shape[:axis] + shape[axis + 1 :] in spaces] or [0]
    else:
        fitting = [axis for axis, size in enumerate(shape) if size <= _MOST_CHANNELS]
    if len(fitting) != 1:
        raise RecipeError(
            f"{stored} has shape {shape}, and it is not clear which axis holds the channels. Pass channel_axis=."
        )
    return fitting[0]


def _volumes_in(array: LazyArray, dimensions: int, channel_axis: int | None) -> list[Stored]:
    """The first axis of a pack of rows is no channel, unless the user or the data says so."""
    whole = Stored(array, (), array.shape, dtype_name_of(array), str(array.attrs.get("axes", "")).upper())
    is_rows = is_pack(array.file) and not open_table(array.file).manifest["volumes"] and array.ndim > dimensions
    if not is_rows or (array.ndim == dimensions + 1 and (channel_axis is not None or "C" in whole.axes)):
        return [whole]
    return [whole._replace(row=(row,), shape=array.shape[1:], axes=whole.axes[1:]) for row in range(len(array))]


def _listed(paths: Paths) -> list[StrPath | LazyArray]:
    refuse_other_than_paths(paths)
    return [paths] if isinstance(paths, str | os.PathLike | LazyArray) else list(paths)


def _open_all(paths: Paths, files: dict[str, FileRef]) -> tuple[list[LazyArray], list[str]]:
    """The arrays, and what the stars in their names stand for."""
    arrays, parts = [], []
    for path in _listed(paths):
        if isinstance(path, LazyArray):
            arrays.append(path)
            continue
        file, key = split_path(path)
        names = fnmatch.filter(array_keys(files[file]), key) if key and "*" in key else []
        for part, name in sorted(((wild_part(key or "", n), n) for n in names), key=lambda pair: natural_key(pair[0])):
            parts.append(part)
            arrays.append(LazyArray(files[file], name))
        if not names:
            arrays.append(LazyArray(files[file], key))
    return arrays, parts


def paired(
    given: dict[str, Paths], version: Versions, dimensions: int, channel_axis: int | None
) -> tuple[dict[str, list[Stored]], list[FileRef]]:
    """The volumes of each kind, in one order, and their files, in the order in which they are first named."""
    named = [path for paths in given.values() for path in _listed(paths) if not isinstance(path, LazyArray)]
    names = list(dict.fromkeys(split_path(path)[0] for path in named))
    files = dict(zip(names, open_files(names, version)))
    opened = {name: _open_all(paths, files) for name, paths in given.items()}
    matched = [set(parts) for _, parts in opened.values() if parts]
    if matched and (alone := set.union(*matched) - set.intersection(*matched)):
        raise DataError(f"Some volumes have no partner: {', '.join(sorted(alone, key=natural_key)[:8])}.")
    if len({tuple(parts) for _, parts in opened.values() if parts}) > 1:
        raise DataError("The lists of paths give their volumes in different orders. Put them in one order.")
    arrays = {
        name: [stored for array in found for stored in _volumes_in(array, dimensions, channel_axis)]
        for name, (found, _) in opened.items()
    }
    if len({len(found) for found in arrays.values()}) > 1 or not arrays["image"]:
        counts = ", ".join(f"{len(found)} {name}_paths" for name, found in arrays.items())
        raise RecipeError(f"There are {counts}. Each list needs one path for each volume.")
    handed = (path.file for paths in given.values() for path in _listed(paths) if isinstance(path, LazyArray))
    return arrays, list(dict.fromkeys([*files.values(), *handed]))
