"""Patches of volumes that stay on disk, in the manner of PyTorch Connectomics and pytorch-3dunet."""

import bisect
import fnmatch
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from h5press.errors import DataError, RecipeError
from h5press.format.types import dtype_name_of, native_numbers
from h5press.storage.files import Array, FileRef, StrPath
from h5press.storage.lazy_array import LazyArray
from h5press.storage.locate import dataset_keys, natural_key, split_path, wild_part

Paths = StrPath | LazyArray | Sequence[StrPath | LazyArray]
_MOST_CHANNELS = 4


class _Volume:
    """An array seen as `(C, *space)`, whatever its stored order of axes."""

    def __init__(self, array: LazyArray, channel_axis: int | None, transpose: Sequence[int]) -> None:
        self._array, self._channel_axis = array, channel_axis
        self._dtype = dtype_name_of(array)
        stored = [axis for axis in range(array.ndim) if axis != channel_axis]
        self._axes = [stored[axis] for axis in transpose]
        self.shape = tuple(array.shape[axis] for axis in self._axes)

    def patch(self, corner: Sequence[int], size: Sequence[int]) -> Array:
        box = [slice(None)] * self._array.ndim
        for axis, start, length in zip(self._axes, corner, size):
            box[axis] = slice(start, start + length)
        block = native_numbers(self._array[tuple(box)], self._dtype)
        block = (
            block.transpose(self._axes)[None]
            if self._channel_axis is None
            else block.transpose(self._channel_axis, *self._axes)
        )
        if block.shape[1:] != tuple(size):
            block = np.pad(block, [(0, 0), *((0, wanted - got) for wanted, got in zip(size, block.shape[1:]))])
        return np.ascontiguousarray(block)


def _channel_axis(array: LazyArray, others: Sequence[LazyArray], dimensions: int, given: int | None) -> int | None:
    where = f"{array.file.path}{array.key}"
    if array.dtype.kind not in "biufc" or array.ndim not in (dimensions, dimensions + 1) or not array.size:
        raise DataError(f"{where} is {array.dtype} of shape {array.shape}, which gives no {dimensions}-D patches.")
    if array.ndim == dimensions:
        return None
    if given is not None:
        return range(array.ndim)[given]
    shape, labels = array.shape, str(array.attrs.get("axes", "")).upper().replace("S", "C")
    spaces = {other.shape for other in others if other.ndim == dimensions}
    if len(labels) == array.ndim and labels.count("C") == 1:
        fitting = [labels.index("C")]
    elif len(labels) == array.ndim and "T" in labels:
        fitting = []  # time is not a channel unless the user says so
    elif spaces:  # with none that fits, the shapes are reported as disagreeing
        fitting = [axis for axis in range(array.ndim) if shape[:axis] + shape[axis + 1 :] in spaces] or [0]
    else:
        fitting = [axis for axis, size in enumerate(shape) if size <= _MOST_CHANNELS]
    if len(fitting) != 1:
        raise RecipeError(
            f"{where} has shape {shape}, and it is not clear which axis holds the channels. Pass channel_axis=."
        )
    return fitting[0]


class LazyH5VolumeDataset(Dataset[dict[str, Any]]):
    """Dicts of `(C, D, H, W)` arrays, or `(C, H, W)` for a 2-D `patch_size`, all cut from the same place.

    Each path is a dataset, as in `vol.h5/raw`, or several, as in `vol.h5/raw_*`. The keys are `image`, and those of
    `label`, `label_aux` and `mask` that have paths. In `train` mode there are `iter_num` random crops, which depend
    only on `seed`, the epoch and the index; each is tried up to `max_attempts` times until the share of non-zero labels
    reaches `foreground_threshold`. In `val` and `test` mode a grid with `stride` covers every voxel, and items also
    have `volume` and `position`. `transpose_axes` reorders the spatial axes first. A volume smaller than the patch is
    padded with zeros at its end.
    """

    def __init__(
        self,
        image_paths: Paths,
        label_paths: Paths | None = None,
        label_aux_paths: Paths | None = None,
        mask_paths: Paths | None = None,
        patch_size: Sequence[int] = (112, 112, 112),
        iter_num: int = 500,
        transforms: Callable[[dict[str, Any]], Any] | None = None,
        mode: str = "train",
        max_attempts: int = 10,
        foreground_threshold: float = 0.0,
        transpose_axes: Sequence[int] | None = None,
        seed: int = 0,
        *,
        stride: int | Sequence[int] | None = None,
        channel_axis: int | None = None,
    ) -> None:
        if isinstance(patch_size, int):
            raise RecipeError(f"`patch_size` needs a size for each axis, as in {(patch_size,) * 3}.")
        self.patch_size, dimensions = tuple(patch_size), len(patch_size)
        strides = (stride,) * dimensions if isinstance(stride, int) else tuple(stride or patch_size)
        transpose = list(transpose_axes or range(dimensions))
        if mode not in ("train", "val", "test"):
            raise RecipeError(f"`mode` is train, val or test, not {mode!r}.")
        if len(strides) != dimensions or not all(0 < step <= size for step, size in zip(strides, patch_size)):
            raise RecipeError(
                f"stride {strides} must be from 1 up to patch_size {self.patch_size}, to cover every voxel."
            )
        if sorted(transpose) != list(range(dimensions)):
            raise RecipeError(f"transpose_axes {transpose} is not an order of the {dimensions} spatial axes.")
        if foreground_threshold and label_paths is None:
            raise RecipeError("`foreground_threshold` needs `label_paths`.")
        if not 0 <= foreground_threshold <= 1:
            raise RecipeError(f"`foreground_threshold` is a share from 0 to 1, not {foreground_threshold}.")
        arrays = _paired({"image": image_paths, "label": label_paths, "label_aux": label_aux_paths, "mask": mask_paths})
        self._volumes: list[dict[str, _Volume]] = []
        for together in zip(*arrays.values()):
            axes = [_channel_axis(array, together, dimensions, channel_axis) for array in together]
            self._volumes.append({name: _Volume(a, axis, transpose) for name, a, axis in zip(arrays, together, axes)})
            if len({volume.shape for volume in self._volumes[-1].values()}) > 1:
                raise DataError(
                    f"The shapes disagree: {', '.join(f'{a.file.path}{a.key} is {a.shape}' for a in together)}."
                )
        self.shapes = [volumes["image"].shape for volumes in self._volumes]
        self._weights = np.cumsum([math.prod(shape) for shape in self.shapes])
        self._grids = [list(map(_grid_starts, shape, patch_size, strides)) for shape in self.shapes]
        self._grid_ends = np.cumsum([math.prod(map(len, grid)) for grid in self._grids]).tolist()
        self.iter_num, self.transforms, self.mode, self.seed = iter_num, transforms, mode, seed
        self.max_attempts, self.foreground_threshold = max(1, max_attempts), foreground_threshold
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # so persistent workers see it
        self._next_epoch = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)
        self._next_epoch = epoch

    def loader(self, batch_size: int = 1, **options: Any) -> DataLoader[Any]:
        """A stock DataLoader, but each pass is a new epoch, unless the dataset's `set_epoch` says which."""
        return _EpochLoader(self, batch_size, **options)

    def __len__(self) -> int:
        return self.iter_num if self.mode == "train" else int(self._grid_ends[-1])

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[operator.index(index)]
        number, corner, known = self._random_place(index) if self.mode == "train" else self._grid_place(index)
        volumes = self._volumes[number].items()
        item = {
            name: known[name] if name in known else volume.patch(corner, self.patch_size) for name, volume in volumes
        }
        return (self.transforms or dict)(item | known)

    def _random_place(self, index: int) -> tuple[int, list[int], dict[str, Any]]:
        """If no attempt has enough foreground, the best one is taken."""
        generator = np.random.default_rng([self.seed, int(self._epoch), index])
        best, most = (0, list[int](), dict[str, Any]()), -1.0
        for _ in range(self.max_attempts):
            number = int(np.searchsorted(self._weights, generator.integers(self._weights[-1]), "right"))
            corner = generator.integers(np.maximum(np.subtract(self.shapes[number], self.patch_size), 0) + 1).tolist()
            if not self.foreground_threshold:
                return number, corner, {}
            label = self._volumes[number]["label"].patch(corner, self.patch_size)
            share = float(np.count_nonzero(label[0] if len(label) == 1 else label.any(axis=0)) / label[0].size)
            if share > most:
                best, most = (number, corner, {"label": label}), share
            if share >= self.foreground_threshold:
                break
        return best

    def _grid_place(self, index: int) -> tuple[int, list[int], dict[str, Any]]:
        number = bisect.bisect_right(self._grid_ends, index)
        grid, within = self._grids[number], index - (self._grid_ends[number - 1] if number else 0)
        corner = [starts[at] for starts, at in zip(grid, np.unravel_index(within, list(map(len, grid))))]
        return number, corner, {"volume": number, "position": np.array(corner)}


def _open_all(paths: Paths) -> tuple[list[LazyArray], list[str]]:
    """The arrays, and what the stars in their names stand for."""
    arrays, parts = [], []
    for path in [paths] if isinstance(paths, str | os.PathLike | LazyArray) else paths:
        file, key = ("", None) if isinstance(path, LazyArray) else split_path(path)
        names = fnmatch.filter(dataset_keys(FileRef.to(file)), key) if key and "*" in key else []
        for part, name in sorted(((wild_part(key or "", n), n) for n in names), key=lambda pair: natural_key(pair[0])):
            parts.append(part)
            arrays.append(LazyArray(file, name))
        if not names:
            arrays.append(path if isinstance(path, LazyArray) else LazyArray(path))
    return arrays, parts


def _paired(given: dict[str, Paths | None]) -> dict[str, list[LazyArray]]:
    opened = {name: _open_all(paths) for name, paths in given.items() if paths is not None}
    matched = [set(parts) for _, parts in opened.values() if parts]
    if matched and (alone := set.union(*matched) - set.intersection(*matched)):
        raise DataError(f"Some volumes have no partner: {', '.join(sorted(alone, key=natural_key)[:8])}.")
    if len({tuple(parts) for _, parts in opened.values() if parts}) > 1:
        raise DataError("The lists of paths give their volumes in different orders. Put them in one order.")
    arrays = {name: found for name, (found, _) in opened.items()}
    if len({len(found) for found in arrays.values()}) > 1 or not arrays["image"]:
        counts = ", ".join(f"{len(found)} {name}_paths" for name, found in arrays.items())
        raise RecipeError(f"There are {counts}. Each list needs one path for each volume.")
    return arrays


class _EpochLoader(DataLoader[Any]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        crops: Any = self.dataset
        crops.set_epoch(crops._next_epoch)
        crops._next_epoch += 1
        return super().__iter__()


def _grid_starts(length: int, size: int, stride: int) -> list[int]:
    """The last patch is moved back to end at the edge."""
    last = max(0, length - size)
    return [*range(0, last, stride), last]
