"""Patches of volumes that stay on disk, in the manner of PyTorch Connectomics and pytorch-3dunet."""

import bisect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from h5press.datasets.epochs import Epochs
from h5press.datasets.loading.content import Content
from h5press.datasets.loading.loader import Feed, Loader
from h5press.datasets.loading.ordering import Part
from h5press.datasets.loading.requests import BatchRequest
from h5press.datasets.torch_internals import is_in_a_loader
from h5press.datasets.volume_arrays import Paths, Volume, find_channel_axis, paired
from h5press.errors import DataError, RecipeError
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.storage.locate import Versions


class LazyH5VolumeDataset(Dataset[dict[str, Any]]):
    """Dicts of `(C, D, H, W)` arrays, or `(C, H, W)` for a 2-D `patch_size`, all cut from the same place.

    Each path is a dataset, as in `vol.h5/raw`, or several, as in `vol.h5/raw_*`. A column of a pack of rows gives a
    volume for each row. The keys are `image`, and those of `label`, `label_aux` and `mask` that have paths.

    In `train` mode there are `iter_num` random crops, which are new in each epoch and on each rank. `seed` repeats
    them, and is by default that of `torch.manual_seed`. Each is tried up to `max_attempts` times until the share of
    non-zero labels reaches `foreground_threshold`. In `val` and `test` mode a grid with `stride` covers every voxel,
    and items also have `volume` and `position`. `transpose_axes` reorders the spatial axes first. A volume smaller than
    the patch is padded with zeros at its end. `version` is as in `HDFDataset`.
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
        seed: int | None = None,
        *,
        stride: int | Sequence[int] | None = None,
        channel_axis: int | None = None,
        version: Versions = None,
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
        given = {"image": image_paths, "label": label_paths, "label_aux": label_aux_paths, "mask": mask_paths}
        arrays, files = paired({k: v for k, v in given.items() if v is not None}, version, dimensions, channel_axis)
        read = [stored.array for found in arrays.values() for stored in found]
        digests = [open_table(file).digest if is_pack(file) else None for file in files]
        self._content = Content(files, digests, (a.key for a in read), [path for a in read for path in a.files])
        self._volumes: list[dict[str, Volume]] = []
        for together in zip(*arrays.values()):
            axes = [find_channel_axis(stored, together, dimensions, channel_axis) for stored in together]
            self._volumes.append({name: Volume(s, axis, transpose) for name, s, axis in zip(arrays, together, axes)})
            if len({volume.shape for volume in self._volumes[-1].values()}) > 1:
                raise DataError(f"The shapes disagree: {', '.join(f'{s} is {s.shape}' for s in together)}.")
        self.shapes = [volumes["image"].shape for volumes in self._volumes]
        self._weights = np.cumsum([math.prod(shape) for shape in self.shapes])
        self._grids = [list(map(_grid_starts, shape, patch_size, strides)) for shape in self.shapes]
        self._grid_ends = np.cumsum([math.prod(map(len, grid)) for grid in self._grids]).tolist()
        self.iter_num, self.transforms, self.mode = iter_num, transforms, mode
        self.max_attempts, self.foreground_threshold = max(1, max_attempts), foreground_threshold
        self._epochs = Epochs(torch.initial_seed() % 2**62 if seed is None else seed, iter_num)
        self._next_epoch = 0

    @property
    def seed(self) -> int:
        return self._epochs.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._epochs.seed = seed

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next pass is. Without it, each is the one after the last."""
        self._epochs.set_epoch(epoch)
        self._next_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Where a stock DataLoader has come to. torchdata's `StatefulDataLoader` saves and loads it by itself."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epochs.load_state_dict(state)

    def loader(self, batch_size: int = 1, shuffle: bool = False, **options: Any) -> Loader:
        """It deals the crops to the ranks, and can resume. The options are those of `Loader`."""
        selection = f"{self.mode}: {self.patch_size}"
        options = {"seed": self.seed, **options, "collate_fn": options.get("collate_fn") or default_collate}
        feed = Feed(self._content, selection, [Part(len(self))], even=self.mode == "train")
        return _CropLoader(_Batched(self), feed, batch_size, shuffle, **options)

    def __len__(self) -> int:
        return self.iter_num if self.mode == "train" else int(self._grid_ends[-1])

    def __getitem__(self, index: int) -> Any:
        position = range(len(self))[operator.index(index)]
        if self.mode == "train":
            draw = index.draw if isinstance(index, _Drawn) else self._epochs.draw(position, is_in_a_loader())
            number, corner, known = self._random_place(draw)
        else:
            number, corner, known = self._grid_place(position)
        volumes = self._volumes[number].items()
        item = {
            name: known[name] if name in known else volume.patch(corner, self.patch_size) for name, volume in volumes
        }
        return (self.transforms or dict)(item | known)

    def _random_place(self, draw: list[int]) -> tuple[int, list[int], dict[str, Any]]:
        """If no attempt has enough foreground, the best one is taken."""
        generator = np.random.default_rng(draw)
        best, most = (0, list[int](), dict[str, Any]()), -1.0
        for _ in range(self.max_attempts):
            number = int(np.searchsorted(self._weights, generator.integers(self._weights[-1]), "right"))
            spare = np.subtract(self.shapes[number], self.patch_size)
            places = np.maximum(spare, 0) + 1
            corner = generator.integers(places).tolist()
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


class _Drawn(int):
    """An index with the seed of its crop, which passes through a subclass's own `__getitem__`."""

    draw: list[int]


class _Batched(Dataset[Any]):
    def __init__(self, crops: LazyH5VolumeDataset) -> None:
        self.crops = crops

    def __len__(self) -> int:
        return len(self.crops)

    def set_epoch(self, epoch: int) -> None:
        self.crops.set_epoch(epoch)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not BatchRequest:
            return self.crops[index]
        indices = list(map(_Drawn, index.rows.tolist()))
        for drawn, position in zip(indices, index.positions):
            drawn.draw = [index.seed, index.epoch, int(position)]
        return index.answer(self.crops.transforms or self.crops, lambda: [self.crops[drawn] for drawn in indices])


class _CropLoader(Loader):
    """It takes its epoch from the dataset, unless it has been told one itself since."""

    dataset: _Batched
    _followed: int | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        crops = self.dataset.crops
        if crops._next_epoch != (self._followed or 0):
            self.set_epoch(crops._next_epoch)
        for batch in super().__iter__():
            crops._next_epoch = self._followed = self.epoch + 1
            yield batch

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._followed = self.dataset.crops._next_epoch


def _grid_starts(length: int, size: int, stride: int) -> list[int]:
    """The last patch is moved back to end at the edge."""
    last = max(0, length - size)
    return [*range(0, last, stride), last]
