"""Live Python objects: datasets with indexing, iterables, and mappings of columns."""

import dataclasses
import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format.cells import Cells, Profile
from h5press.format.encode import encode
from h5press.format.streams import SPAN_BYTES
from h5press.format.structure import Structure
from h5press.format.values import dumps, is_tensor
from h5press.sources.base import Inputs, Source, hash_texts
from h5press.sources.split_names import is_plainly_a_split
from h5press.storage.files import Array


def qualified_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}".removeprefix("builtins.")


class Indexed(Source):
    """Anything with `len` and indexing. With `row_key(i)` and `row_fingerprint(i)`, it can be updated."""

    def __init__(self, dataset: Any, location: str) -> None:
        super().__init__(location)
        self.dataset = dataset
        self.length = len(dataset)

    @property
    def item(self) -> Callable[[int], Any]:
        """The dataset's own method, which saves a Python call for each row."""
        return self.dataset.__getitem__  # type: ignore[no-any-return]

    def columns(self, start: int, stop: int) -> tuple[Structure, list[Any]] | None:
        """A list holds all its items at once, so none can overwrite another and they need no copies."""
        if type(self.dataset) not in (list, tuple):
            return None
        items = self.dataset[start:stop]
        try:
            structure = Structure.of(items[0])
            if not structure.is_flat or len(set(map(type, items))) > 1 or type(items[0]) not in (dict, tuple):
                return None
            if set(map(len, items)) != {len(structure.keys)}:
                return None
            keys = structure.keys if structure.kind == "dict" else range(len(structure.keys))
            return structure, [list(map(itemgetter(key), items)) for key in keys]
        except KeyError, DataError:
            return None  # reading row by row names the culprit

    @cached_property
    def _keys(self) -> list[str]:
        return list(map(str, map(getattr(self.dataset, "row_key", int), range(len(self.dataset)))))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_keys"}

    def identities(self) -> Array | None:
        return hash_texts(self._keys) if hasattr(self.dataset, "row_key") else None

    def inputs(self) -> Inputs | None:
        if not hasattr(self.dataset, "row_fingerprint"):
            return None
        indices, keys = range(len(self.dataset)), self._keys
        if len(set(keys)) < len(keys):
            raise DataError(f"{self.location}: row_key gives the same key for several rows. Keys must be unique.")
        facts = hash_texts([dumps(self.dataset.row_fingerprint(index)).hex() for index in indices])
        return Inputs(keys, facts, are_keys_positions=not hasattr(self.dataset, "row_key"))

    def settings(self) -> Any:
        """Its code and the functions that it holds. Its other state is what the row fingerprints are for."""
        held = getattr(self.dataset, "__dict__", {})
        return type(self.dataset), {name: found for name, value in held.items() if (found := _functions_in(value))}


class Streamed(Source):
    """Read once, by the process that runs the job."""

    def __init__(self, items: Iterable[Any], location: str) -> None:
        super().__init__(location)
        self._items: Iterable[Any] | None = items

    def stream(self) -> Iterator[Any]:
        items, self._items = self._items, None
        if items is None:
            raise DataError(f"{self.location} can be read only once. Run the pack again with resume=True (--resume).")
        return iter(items)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_items": None}


def _is_array(value: Any) -> bool:
    return is_tensor(value) or (isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape"))


def from_pandas(series: Any) -> Any:
    """`to_numpy` would make floats of integers with gaps, and NaN of missing text."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return series.to_numpy()
    return [None if gap else value for value, gap in zip(series.astype(object), series.isna())]


def _functions_in(value: Any) -> list[Any]:
    """A short list or dict may be a chain of transforms. A long one is data."""
    held = list(value.values()) if isinstance(value, dict) and len(value) <= 100 else value
    if isinstance(held, list | tuple):
        return [item for item in held if callable(item)] if len(held) <= 100 else []
    return [value] if callable(value) else []


class Columns(Source):
    """Columns of one length: lists, tensors, or arrays of any library that slices like NumPy."""

    form = "columns of one length"

    def __init__(self, structure: Structure, leaves: list[Any], location: str) -> None:
        super().__init__(location)
        self._structure = structure
        self._leaves = dict(zip(structure.names, leaves))
        lengths = {}
        for name, leaf in self._leaves.items():
            if isinstance(leaf, str | bytes) or not hasattr(leaf, "__len__") or getattr(leaf, "shape", None) == ():
                raise DataError(f"{location}: column {name!r} is a single value, not one for each row. Leave it out.")
            lengths[name] = len(leaf)
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name!r} has {length:,}" for name, length in list(lengths.items())[:12])
            raise DataError(f"{location}: the columns differ in length: {listed}. For whole volumes, use `arrays`.")
        self.length = next(iter(lengths.values()), 0)

    @classmethod
    def of(cls, columns: Any, location: str) -> Columns:
        def outline(node: Any) -> Any:
            return {key: outline(child) for key, child in node.items()} if isinstance(node, Mapping) else None

        structure = Structure.of(outline(columns))
        leaves = [from_pandas(leaf) if hasattr(leaf, "iloc") else leaf for leaf in structure.flatten(columns)]
        return cls(structure, leaves, location)

    @staticmethod
    def _slice(leaf: Any, start: int, stop: int) -> Any:
        if not _is_array(leaf) and not isinstance(leaf, list | tuple | range):
            return None
        part = leaf[start:stop]
        return np.asanyarray(part) if _is_array(part) and not is_tensor(part) else part

    def item(self, index: int) -> Any:
        leaves = self._leaves.values()
        return self._structure.build(
            [self._slice(leaf, index, index + 1)[0] if _is_array(leaf) else leaf[index] for leaf in leaves]
        )

    def columns(self, start: int, stop: int) -> tuple[Structure, list[Any]] | None:
        parts = [self._slice(leaf, start, stop) for leaf in self._leaves.values()]
        plain = all(part is not None and not isinstance(part[0], Mapping | tuple) for part in parts)
        return (self._structure, parts) if plain else None

    def profiles(self) -> tuple[Structure, dict[str, list[Profile]]] | None:
        leaves, length = self._leaves, self.length or 0
        if not all(_is_array(leaf) and (is_tensor(leaf) or leaf.dtype.kind in "biufcmM") for leaf in leaves.values()):
            return None
        if any(np.ma.isMaskedArray(leaf) for leaf in leaves.values()):
            return None
        types = {name: self.cells(name, 0, 0).type for name in leaves}
        row_bytes = sum(math.prod(leaves[name].shape[1:]) * found.storage.itemsize for name, found in types.items())
        edges = [*range(0, length, max(1, SPAN_BYTES // max(1, row_bytes))), length]
        if lazy := [leaf for leaf in leaves.values() if hasattr(leaf, "__dask_graph__")]:
            edges = [0, *np.unique(np.cumsum(lazy[0].chunks[0])).tolist()]  # so that each chunk is computed once
        counts = [b - a for a, b in zip(edges, edges[1:]) if b > a]
        shapes = {name: tuple(leaf.shape[1:]) for name, leaf in leaves.items()}
        return self._structure, {
            name: [Profile.of(types[name], count, shapes[name]) for count in counts] for name in leaves
        }

    def cells(self, name: str, start: int, stop: int) -> Cells:
        return encode(self._slice(self._leaves[name], start, stop))


class BySplit(Source):
    """A dataset for each split, one after the other, as in Hugging Face's `DatasetDict`."""

    def __init__(self, datasets: Mapping[Any, Any], location: str) -> None:
        super().__init__(location)
        self._parts = [
            (str(name), _as_rows(from_object(rows, f"{location}[{name!r}]"))) for name, rows in datasets.items()
        ]
        self.splits = [name for name, _ in self._parts]
        self._ends = list(accumulate(part.length or 0 for _, part in self._parts))
        self.length = None if any(part.length is None for _, part in self._parts) else self._ends[-1]

    @staticmethod
    def fits(datasets: Any) -> bool:
        if not isinstance(datasets, Mapping) or not datasets:
            return False
        is_named_so = len(datasets) > 1 and all(is_plainly_a_split(str(name)) for name in datasets)
        return is_named_so or type(datasets).__name__.endswith("DatasetDict")

    def _with_split(self, row: Any, split: str) -> Any:
        if not isinstance(row, Mapping) or row.get("split", split) != split:
            raise RecipeError(
                f"{self.location} holds splits, so its rows must be dicts, to take a column 'split'. Pack each split "
                "by itself or, if they are columns, rename them."
            )
        return {**row, "split": split}

    def item(self, index: int) -> Any:
        number = bisect_right(self._ends, index)
        split, part = self._parts[number]
        return self._with_split(part.item(index - self._ends[number] + (part.length or 0)), split)

    def stream(self) -> Iterator[Any]:
        for split, part in self._parts:
            for row in part.stream() if part.length is None else map(part.item, range(part.length)):
                yield self._with_split(row, split)


class Frame(Source):
    """A table in memory, which is opened as a table's files are, once the recipe is known."""

    def __init__(self, table: Any, location: str) -> None:
        super().__init__(location)
        self.table = table

    @staticmethod
    def fits(table: Any) -> bool:
        """A pandas frame with dicts or tuples in it gives columns for their fields, which no table does."""
        if hasattr(table, "iloc"):
            is_named = hasattr(table, "columns") and len(table) and set(map(type, table.columns)) == {str}
            objects = (column for _, column in table.items() if column.dtype == object) if is_named else ()
            kinds = {kind for column in objects for kind in set(map(type, column.to_numpy()))}
            return bool(is_named) and not any(
                issubclass(k, Mapping | tuple) or dataclasses.is_dataclass(k) for k in kinds
            )
        is_one_column = hasattr(table, "dtype") or hasattr(table, "chunks")
        return hasattr(type(table), "__arrow_c_stream__") and not is_one_column and not hasattr(table, "features")


def _as_rows(source: Source) -> Source:
    if not isinstance(source, Frame):
        return source
    import pyarrow

    table = source.table
    return Columns.of(
        dict(table.items()) if hasattr(table, "iloc") else pyarrow.table(table).to_pydict(), source.location
    )


def _from_hugging_face(dataset: Any, location: str) -> Source | None:
    """One with images or audio is read as a table, which keeps their files' bytes."""
    library = sys.modules.get("datasets")
    has_splits = isinstance(dataset, getattr(library, "DatasetDict", ())) and bool(dataset)
    if not has_splits and not isinstance(dataset, getattr(library, "Dataset", ())):
        return None
    from h5press.sources.formats.hugging_face import as_stream, holds_files, stated_classes

    parts = dataset if has_splits else {"": dataset}
    source: Source
    if all(map(holds_files, parts.values())):
        source = Frame(as_stream(parts, has_splits), location)
    else:
        source = BySplit(dataset, location) if has_splits else Indexed(dataset, location)
        source.classes, source.is_from_arrow = stated_classes(parts), True
    source.form, source.splits = "a Hugging Face dataset", list(map(str, parts)) * has_splits
    return source


def from_object(dataset: Any, location: str) -> Source:
    data = sys.modules.get("torch.utils.data")
    if hasattr(dataset, "as_source") and (own := dataset.as_source()) is not None:
        return own  # type: ignore[no-any-return]
    source: Source
    if (own := _from_hugging_face(dataset, location)) is not None:
        source = own
    elif BySplit.fits(dataset):
        source = BySplit(dataset, location)
    elif hasattr(dataset, "iloc") and hasattr(dataset, "columns"):
        if not dataset.columns.is_unique:
            raise DataError(f"{location} has two columns named {dataset.columns[dataset.columns.duplicated()][0]!r}.")
        source = Frame(dataset, location) if Frame.fits(dataset) else Columns.of(dict(dataset.items()), location)
    elif Frame.fits(dataset):
        source = Frame(dataset, location)
    elif isinstance(dataset, Mapping) or _is_array(dataset):
        source = Columns.of(dataset, location)
    elif data and type(dataset) is data.TensorDataset:
        source = Columns(Structure.of(dataset.tensors), list(dataset.tensors), location)
    elif data and isinstance(dataset, data.IterableDataset):
        source = Streamed(dataset, location)
    elif hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        source = Indexed(dataset, location)
    elif isinstance(dataset, Iterable) and not isinstance(dataset, set | frozenset):
        source = Streamed(dataset, location)
    else:
        raise RecipeError(
            f"{location} is a {type(dataset).__name__}, which has no ordered rows. "
            "Pack something with len and indexing, an iterable, or a mapping of columns."
            + " Of a Lance dataset, pack scanner().to_reader()."
            * hasattr(dataset, "scanner")
        )
    info = getattr(dataset, "info", None)
    source.info = None if callable(info) else _storable(info)
    return source


def _storable(info: Any) -> Any:
    """A dataset's `info` is a courtesy, so what cannot be stored is kept as text and does not stop the pack."""
    try:
        dumps(info)
    except DataError:
        if dataclasses.is_dataclass(info):
            info = {field.name: getattr(info, field.name) for field in dataclasses.fields(info)}
        return {str(key): _storable(value) for key, value in info.items()} if isinstance(info, Mapping) else str(info)
    return info
