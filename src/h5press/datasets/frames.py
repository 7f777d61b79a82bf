"""Detector frames that are spread over many datasets and files, in the manner of Wire-Cell."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from h5press.datasets.torch_internals import wanting_gradient
from h5press.errors import DataError, RecipeError
from h5press.format.arrays import LazyArray
from h5press.format.folder.version import FolderPack
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.format.table import Pack
from h5press.format.types import dtype_name_of, native_numbers
from h5press.storage import buffers
from h5press.storage.files import FileRef, StrPath, without_version
from h5press.storage.locate import Versions, dataset_keys, expand_paths, natural_key, open_files

SampleId = tuple[Any, Any]


class ReMatcher:
    """Maps a file name and a dataset's path to `(file id, sample id, layer index)`, or None.

    Each pattern is matched from the start and has one group, the id. `file_re` is tried on the file's name and then
    on its whole path. A layer's pattern is tried on the dataset's path with its leading slash, and then without.
    """

    def __init__(self, file_re: str, layer_relist: Sequence[str]) -> None:
        layers = [layer_relist] if isinstance(layer_relist, str) else layer_relist
        self._file, self._layers = re.compile(file_re), list(map(re.compile, layers))
        for pattern in (self._file, *self._layers):
            if pattern.groups != 1:
                raise RecipeError(f"The pattern {pattern.pattern!r} has {pattern.groups} groups. It needs one: the id.")

    def __len__(self) -> int:
        return len(self._layers)

    def __call__(self, file_name: StrPath, path: str) -> tuple[str, str, int] | None:
        file = self._file.match(os.path.basename(file_name)) or self._file.match(os.fspath(file_name))
        if file is None:
            return None
        for layer, pattern in enumerate(self._layers):
            if sample := pattern.match("/" + path.lstrip("/")) or pattern.match(path.lstrip("/")):
                return file[1], sample[1], layer
        return None

    def __repr__(self) -> str:
        return f"ReMatcher({self._file.pattern!r}, {[pattern.pattern for pattern in self._layers]})"


@dataclass
class Domain:
    """One kind of frame. `crop` is the window to read of each stored layer: two slices, or two (start, stop)."""

    matcher: Any
    transform: Callable[[torch.Tensor], torch.Tensor] | None = None
    cache: bool = False
    grad: bool = False
    name: str = ""
    crop: Sequence[slice | Sequence[int]] | None = None


class _Layer(NamedTuple):
    """A dataset, or one row of a pack's column."""

    file: FileRef
    key: str
    row: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.file.path}/{self.key}{list(self.row) or ''}"


def _layers_in(file: FileRef) -> Iterator[tuple[str, _Layer]]:
    """Each layer with the path that is matched. In a pack that is `/<row>/<column>`."""
    table = open_table(file) if is_pack(file) else None
    if not isinstance(table, Pack | FolderPack):
        yield from ((f"/{key}", _Layer(file, key)) for key in dataset_keys(file))
        return
    for name, column in table.schema.columns.items():
        for row in range(column.length if column.shape is not None and not column.whole else 0):
            yield f"/{row}/{name}", _Layer(file, column.path, (row,))


def _in_order(ids: Iterable[SampleId]) -> list[SampleId]:
    return sorted(ids, key=lambda found: [natural_key(str(part)) for part in found])


def _listed(ids: Iterable[SampleId]) -> str:
    ordered = _in_order(ids)
    return ", ".join(f"sample {sample} of file {file}" for file, sample in ordered[:8]) + ", ..." * (len(ordered) > 8)


class Single(Dataset[torch.Tensor]):
    """The samples of one domain. L layers of shape `(A, B)` become one `(L, B, A)` tensor, then the transform."""

    def __init__(
        self,
        domain: Domain,
        paths: StrPath | Iterable[StrPath] = (),
        dtype: torch.dtype = torch.float32,
        *,
        version: Versions = None,
    ) -> None:
        self.domain, self.dtype = domain, dtype
        self._window = tuple(part if isinstance(part, slice) else slice(*part) for part in domain.crop or ())
        self.ids: list[SampleId] = []
        self._samples: dict[SampleId, dict[int, _Layer]] = {}
        self._arrays: dict[tuple[FileRef, str], LazyArray] = {}
        self._cache: dict[SampleId, torch.Tensor] = {}
        self.append(paths, version=version)

    def append(self, paths: StrPath | Iterable[StrPath], *, version: Versions = None) -> None:
        """Adds files. If they cannot be used, the dataset is left as it was."""
        files, name = expand_paths(paths), f"Domain {self.domain.name!r}" if self.domain.name else "The domain"
        samples, examples = {found: dict(layers) for found, layers in self._samples.items()}, list[str]()
        for (file, _), ref in zip(map(without_version, files), open_files(files, version)):
            for path, layer in _layers_in(ref):
                examples += [f"{file} {path}"][: 8 - len(examples)]
                if (match := self.domain.matcher(file, path)) is not None:
                    known = samples.setdefault((match[0], match[1]), {}).setdefault(match[2], layer)
                    if known is not layer:
                        raise DataError(
                            f"{name} has layer {match[2]} of {_listed([match[:2]])} twice: {known} and {layer}."
                        )
        if files and samples == self._samples:
            raise DataError(
                f"{name} finds no match for {self.domain.matcher!r}. Among the datasets: {', '.join(examples)}."
            )
        for found, layers in samples.items():
            if absent := set(range(len(self.domain.matcher))) - layers.keys():
                there = ", ".join(map(str, layers.values()))
                raise DataError(f"{name} lacks layer {min(absent)} of {_listed([found])}. It has: {there}.")
        if self.domain.cache:
            self._cache |= {found: self._load(layers) for found, layers in samples.items() if found not in self._cache}
        self._samples, self.ids = samples, _in_order(samples)

    def _load(self, layers: dict[int, _Layer]) -> torch.Tensor:
        frame, shapes = None, set()
        for number, layer in layers.items():
            if (array := self._arrays.get(layer[:2])) is None:
                array = self._arrays[layer[:2]] = LazyArray(layer.file, layer.key)
            shapes.add(array.shape[len(layer.row) :])
            if len(shapes) > 1 or array.ndim - len(layer.row) != 2:
                raise DataError(f"{layer} has shape {array.shape}. A sample's layers must be 2-D, and of one shape.")
            block = array[(*layer.row, *self._window)]
            if not block.size:
                raise DataError(f"The crop {self.domain.crop} leaves nothing of {layer}, of shape {array.shape}.")
            if frame is None:
                in_bytes = len(layers), block.shape[1], block.shape[0] * self.dtype.itemsize
                frame = torch.from_numpy(buffers.empty(in_bytes, np.dtype(np.uint8))).view(self.dtype)
            frame[number].copy_(torch.from_numpy(native_numbers(block, dtype_name_of(array))).T)
        assert frame is not None
        return self.domain.transform(frame) if self.domain.transform else frame

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> torch.Tensor:
        found = self.ids[operator.index(index)]
        frame = self._cache[found].clone() if found in self._cache else self._load(self._samples[found])
        return wanting_gradient(frame) if self.domain.grad else frame


class Multi(Dataset[tuple[torch.Tensor, ...]]):
    """Tuples with one frame from each `Single`, paired by id."""

    def __init__(self, *singles: Single) -> None:
        if not singles:
            raise RecipeError("Multi needs at least one Single.")
        self.singles = singles
        self._paired: list[int] = []
        self._check_pairs()

    def _check_pairs(self) -> None:
        """Again whenever a Single has grown."""
        counts = list(map(len, self.singles))
        if counts != self._paired:
            everywhere = set.intersection(*(set(single.ids) for single in self.singles))
            alone = [
                (single.domain.name or number, set(single.ids) - everywhere)
                for number, single in enumerate(self.singles)
            ]
            if found := [f"domain {name!r} has {_listed(ids)}" for name, ids in alone if ids]:
                raise DataError(f"Some samples have no partner: {'; '.join(found)}.")
            self._paired = counts

    def __len__(self) -> int:
        self._check_pairs()
        return len(self.singles[0])

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        self._check_pairs()
        return tuple(single[index] for single in self.singles)
