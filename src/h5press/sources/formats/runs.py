"""A folder of HDF5 files, one for each run of a simulation or an experiment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from h5press.errors import DataError, FileError, RecipeError, is_machine_fault
from h5press.format.arrays import LazyArray, array_keys
from h5press.format.records import is_pack
from h5press.format.types import MOST_VALUE_BYTES, dtype_name_of, native_numbers
from h5press.recipe import suggest
from h5press.sources.base import shown_path
from h5press.sources.formats.listed import BAD, Listed, ListedSource, Tree, add_splits, split_folder
from h5press.storage.files import FileRef, hdf5_errors
from h5press.storage.locate import natural_key
from h5press.storage.threads import overlap

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nxs")


def _plain(value: Any) -> Any:
    if isinstance(value, h5py.Reference):
        raise DataError("it holds a reference to an object, which a cell cannot")
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return None if type(value) is h5py.Empty else value


@contextmanager
def _opened(tree: Tree, path: str) -> Iterator[FileRef]:
    """An object is not fetched whole just to list it."""
    if not tree.store.member(full := tree.full(path)):
        yield FileRef.to(full)
        return
    with tree.store.on_disk(full) as local:
        yield FileRef.to(local)


def _attributes(tree: Tree, path: str, names: list[str], datasets: list[str]) -> dict[str, Any]:
    """`u/units` is an attribute of the dataset or group `u`. `datasets` are those that `columns` gives a kind."""
    found = {}
    try:
        with _opened(tree, path) as file, hdf5_errors(path):
            for name in names:
                owner, _, key = name.rpartition("/")
                node = file.check().h5.get(owner or "/")
                if node is None or key not in node.attrs:
                    return {BAD: f"it has no attribute {name!r}.{suggest(key, list(node.attrs) if node else [])}"[:-1]}
                found[name] = _plain(node.attrs[key])
            found |= {name: _plain(_value(file, name)) for name in datasets}
    except (FileError, DataError) as error:
        if is_machine_fault(error):
            raise
        return {BAD: str(error).rstrip(".")}
    return found


def _datasets(tree: Tree, paths: list[str]) -> list[str]:
    """Those of the first file that can be read."""
    for path in paths:
        try:
            with _opened(tree, path) as file:
                if is_pack(file):
                    raise RecipeError(
                        f"{shown_path(tree.full(path))} is a pack. To join packs, pack an HDFDataset of them."
                    )
                return array_keys(file)
        except FileError as error:
            if is_machine_fault(error) or path == paths[-1]:
                raise
    return []


class RunFiles(ListedSource):
    has_attributes = True

    def __init__(self, location: str, tree: Tree) -> None:
        recipe, paths = tree.reading.recipe, sorted(tree.ending(*SUFFIXES), key=natural_key)
        known, attrs = _datasets(tree, paths), recipe.attrs or []
        self._expected = None if recipe.select else set(known)
        rows: list[dict[str, Any]] = [{"path": path} for path in paths]
        add_splits(rows, list(map(split_folder, paths)))
        chosen = [name.strip("/") for name in recipe.select or known if name not in rows[0] and name not in attrs]
        for name in chosen:
            if name not in known:
                raise RecipeError(f"{shown_path(tree.full(paths[0]))} has no dataset {name!r}.{suggest(name, known)}")
        if twice := set(chosen) & set(attrs) if recipe.select else {*known, *attrs} & rows[0].keys():
            raise RecipeError(
                f"{shown_path(location)} would have two columns {min(twice)!r}. Name the datasets with `select`."
            )
        declared = [name for name in chosen if name in (recipe.columns or ())]
        stated: list[dict[str, Any]] = [{}] * len(paths)
        if attrs or declared:
            stated = overlap(lambda path: _attributes(tree, path, attrs, declared), paths, bool(tree.store.listed))
        rows = [
            dict.fromkeys(chosen, row["path"]) | dict.fromkeys(attrs + declared) | own | row
            for row, own in zip(rows, stated)
        ]
        chosen = [name for name in chosen if name not in declared]
        if not chosen:
            raise RecipeError("`columns` gives every dataset a kind. Leave at least one as it is.")
        listed = Listed("HDF5 files, a row for each", tree.root, rows, dict.fromkeys(chosen, "dataset"))
        super().__init__(
            location, listed, tree.store, tree.reading._replace(recipe=recipe.model_copy(update={"select": None}))
        )

    def settings(self) -> Any:
        return super().settings(), sorted(self._expected or ())

    def load_row(self, row: Any, folder: str, stretch: Any = None) -> dict[str, Any]:
        path = self.path_in(row["path"], folder) or ""
        try:
            with self.store.on_disk(path) as local:
                file = FileRef.to(local)
                if self._expected and (odd := set(array_keys(file)) ^ self._expected):
                    raise DataError(
                        f"it and the first file differ in the dataset {min(odd)!r}. Name them with `select`"
                    )
                return {name: _value(file, name) if name in self.file_columns else cell for name, cell in row.items()}
        except (FileError, RecipeError) as error:
            if is_machine_fault(error):
                raise
            raise DataError(str(error).replace(local, shown_path(path)).rstrip(".")) from None


def _value(file: FileRef, name: str) -> Any:
    array = LazyArray(file, name)
    if set(array.files) != {file.path}:
        raise DataError(
            f"{name!r} lies in another file, whose changes would not be noticed. Leave it out with `select`"
        )
    if array.size * array.dtype.itemsize > MOST_VALUE_BYTES:
        raise DataError(f"{name!r} is larger than {MOST_VALUE_BYTES >> 30} GiB. Pack it with `arrays`")
    if array.dtype.kind in "biufc":
        return native_numbers(array[...], dtype_name_of(array))[()]
    if array.dtype.names:
        raise DataError(f"{name!r} has fields, which a cell cannot hold. Leave it out with `select`")
    return _plain(array[()])
