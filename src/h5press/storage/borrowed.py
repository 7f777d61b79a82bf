"""The other files that hold the data of a virtual or externally stored dataset."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from h5press.errors import FileError
from h5press.storage.files import FileRef, Identity
from h5press.storage.locate import find_relative, resolve
from h5press.storage.selection import Wanted

_MOST_LEVELS = 16


class Lender(NamedTuple):
    """A file that fills `boxes` of a dataset, or all of it. `identity` is None if the data was not there."""

    boxes: Any
    name: str
    path: str | None
    identity: Identity | None

    def check(self, wanted: Sequence[Wanted], where: str) -> None:
        """HDF5 would give fill values for what is missing, and mix the versions of what has been replaced."""
        if self.boxes is not None and not any(_touches(wanted, low, high) for low, high in self.boxes):
            return
        now = _identity(self.path)
        if self.identity is None or now is None:
            raise FileError(f"{where} takes this data from {self.name}, which is missing or cut short.")
        if now != self.identity:
            raise FileError(f"{where} takes this data from {self.name}, which has changed since. Open it again.")


def _identity(path: str | None, least_size: int = 0) -> Identity | None:
    found = Identity.of(os.stat(path)) if path and os.path.isfile(path) else None
    return found if found and found.size >= least_size else None


def _touches(wanted: Sequence[Wanted], low: Sequence[int], high: Sequence[int]) -> bool:
    return all(np.searchsorted(part, a) < np.searchsorted(part, b, "right") for part, a, b in zip(wanted, low, high))


def lenders_of(ref: FileRef, dataset: h5py.Dataset, depth: int = 0) -> Iterator[Lender]:
    needed = dataset.nbytes if dataset.external else 0
    for name, offset, size in dataset.external or ():
        if needed > 0:
            yield Lender(None, name, name, _identity(name, offset + min(size, needed)))
        needed -= size
    if depth > _MOST_LEVELS:
        raise FileError(f"{ref.path}: {dataset.name!r} is a virtual dataset that contains itself.")
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if "%b" in source.file_name + source.dset_name:
            continue  # a numbered series: HDF5 ends the dataset at the first one that is missing
        path = ref.path if source.file_name == "." else find_relative(ref, source.file_name)
        boxes = _boxes(source.vspace, dataset.shape)
        try:
            owner = ref if source.file_name == "." else path and FileRef.to(path)
            deeper = list(lenders_of(*resolve(owner, source.dset_name), depth + 1)) if owner else []
        except FileError:
            path, deeper = None, []
        if source.file_name != "." or path is None:  # the dataset's own file is held open
            label = f"{source.file_name} ({source.dset_name})"
            yield Lender(boxes, label, path and os.path.abspath(path), _identity(path))
        yield from (inner._replace(boxes=boxes) for inner in deeper)


def _boxes(space: Any, shape: tuple[int, ...]) -> Any:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None
    space = space.copy()
    space.select_hyperslab((0,) * len(shape), (1,) * len(shape), None, shape, h5py.h5s.SELECT_AND)  # may be unlimited
    return space.get_select_hyper_blocklist() if space.get_select_npoints() else []
