"""Several datasets behind one loader, in fixed shares."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from h5press.datasets.concatenated import Concatenated
from h5press.datasets.loading.loader import SOURCE, Loader, refuse_own_items
from h5press.datasets.loading.ordering import Part, checked_weights
from h5press.datasets.rows import HDFDataset
from h5press.datasets.transforms import ByPart
from h5press.datasets.windowed import Windowed
from h5press.errors import DataError, RecipeError
from h5press.format.readable import positions
from h5press.format.structure import Structure


class Mix:
    """It has no rows of its own, since which of them come depends on the epoch."""

    def __init__(self, whole: HDFDataset | Windowed) -> None:
        self._whole = whole

    def __len__(self) -> int:
        return len(self._whole)

    def __getitem__(self, index: Any) -> NoReturn:
        raise RecipeError("A mix is read with its loader(), which keeps the shares and carries on across epochs.")

    def loader(self, batch_size: int | None = None, shuffle: bool = False, **options: Any) -> Loader:
        return self._whole.loader(batch_size, shuffle, **options)


def mix(datasets: Iterable[HDFDataset | Windowed], weights: Any = None) -> Mix:
    """Interleaves datasets of rows, or of windows. Read the result with `loader()`, which has the parts' options.

    `weights` give each part's share of the rows, and default to their lengths. An epoch is as long as the parts
    together. Batches also have `source`: the place in the list of the dataset that each row is from.
    """
    given: list[Any] = [] if isinstance(datasets, HDFDataset | Windowed | Mapping | str) else list(datasets)
    kind = HDFDataset if given and isinstance(given[0], HDFDataset) else Windowed
    if not given or not all(isinstance(dataset, kind) for dataset in given):
        raise RecipeError("mix() takes a list of HDFDatasets, or one of WindowDatasets, or one of StepDatasets.")
    shares = checked_weights(list(map(len, given)) if weights is None else weights, len(given), "dataset")
    for number, dataset in enumerate(given):
        refuse_own_items(dataset, kind)
        if shares[number] and not len(dataset):
            raise DataError(f"Dataset {number} has no rows, so its share cannot be drawn.")
    shares = shares / shares.max()
    parts = [dataset._part(share) for dataset, share in zip(given, (shares / shares.sum()).tolist())]
    return Mix(_joined_rows(given, parts) if kind is HDFDataset else given[0]._joined(given, parts))


def _joined_rows(datasets: Sequence[HDFDataset], parts: list[Part]) -> HDFDataset:
    """One dataset over all their files, so that a batch is gathered in one step."""
    views = [dataset._view for dataset in datasets]
    first, options = views[0], views[0].options
    for number, view in enumerate(views):
        is_positional = "dict" not in (view.structure.kind, first.structure.kind)
        if (view.names != first.names) if is_positional else set(view.names) != set(first.names):
            raise DataError(
                f"Dataset {number} has the columns {view.names}, and dataset 0 has {first.names}. "
                "Choose those that they share with select()."
            )
        for name in ("cast", "keep_padding", "as_tuple", "decode", "added_columns"):
            if getattr(view.options, name) != getattr(options, name):
                raise RecipeError(f"Datasets 0 and {number} differ in `{name}`. Open them alike.")
    if SOURCE in first.names and not options.as_tuple:
        raise DataError(f"A mix adds {SOURCE!r} to its batches, and that is a column. Leave it out with select().")
    whole, edges = copy.copy(datasets[0]), np.cumsum([0, *(view.packs.length for view in views)])
    whole._files = [file for dataset in datasets for file in dataset._files]
    whole._held = [file for dataset in datasets for file in dataset._held]
    whole._mixed = _shared_structure(datasets), parts, list(map(copy.copy, datasets))
    if any(dataset._rows is not None for dataset in datasets):
        selected = (positions(dataset._stored_rows(range(len(dataset)))) for dataset in datasets)
        whole._rows = np.concatenate([rows + edge for rows, edge in zip(selected, edges)])
    transforms = [dataset.transform for dataset in datasets]
    is_shared = all(transform is transforms[0] for transform in transforms)
    transform = transforms[0] if is_shared else ByPart(transforms, edges[1:].tolist())
    whole._options = options._replace(transform=transform, columns=options.columns or tuple(first.names))
    return whole.open()


def _shared_structure(datasets: Sequence[HDFDataset]) -> Structure:
    """The stored columns that all of them have, so that `weights` or `balance` can name one that is not selected."""
    first, *others = (dataset._view.packs for dataset in datasets)

    def is_alike_in(other: Concatenated, name: str) -> bool:
        has_type = name in other.columns and other.columns[name].type == first.columns[name].type
        return has_type and other.first.classes.get(name) == first.first.classes.get(name)

    read = datasets[0]._view.stored_names
    shared = [name for name in first.columns if name in read or all(is_alike_in(other, name) for other in others)]
    return first.structure if shared == first.structure.names else first.structure.flat_like(shared)
