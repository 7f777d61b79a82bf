"""NIfTI files and Zarr arrays, with their geometry. They need the extra `science`."""

import gzip
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError, is_machine_fault, missing_extra
from h5press.sources.array_files import DiskArray
from h5press.sources.base import shown_path
from h5press.sources.inputs import Files
from h5press.storage.files import Array
from h5press.storage.index import new_name

_UNITS = {"micrometer": "µm", "micron": "µm", "nanometer": "nm", "millimeter": "mm", "meter": "m"}


def is_nifti(path: str) -> bool:
    return path.lower().endswith((".nii", ".nii.gz"))


def is_zarr(path: str) -> bool:
    return bool(re.search(r"(?i)\.zarr(/[^.]*)?$", path)) or any(
        os.path.isfile(os.path.join(path, name)) for name in ("zarr.json", ".zarray", ".zgroup") if "." not in path[-6:]
    )


def _library(name: str, what: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise missing_extra(what, "science") from None


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """Neither library has a common class for its errors."""
    try:
        yield
    except Exception as error:
        if is_machine_fault(error) or isinstance(error, DataError | RecipeError | FileNotFoundError):
            raise
        raise DataError(f"{shown_path(path)} cannot be read: {str(error).partition(chr(10))[0]}") from None


class Scan(DiskArray):
    def __init__(self, path: str, array: Any, dtype: Any, attrs: dict[str, Any]) -> None:
        super().__init__(tuple(array.shape), np.dtype(dtype).newbyteorder("="))
        self._path, self._array, self.attrs = path, array, attrs

    def __getitem__(self, index: Any) -> Array:
        with _reading(self._path):
            return np.ascontiguousarray(self._array[index], self.dtype)


def _nifti(path: str, shown: str) -> Scan:
    """The axes are the file's own, as nibabel gives them. Scaled values are floats."""
    nibabel = _library("nibabel", "NIfTI")
    with _reading(shown):
        image = nibabel.load(path, mmap=False)
        if image.get_data_dtype().names:
            raise DataError(f"{shown_path(shown)} holds colours or records, and not plain numbers")
        dtype = np.asarray(image.dataobj[(slice(1),) * image.ndim]).dtype
        attrs = {"spacing": list(map(float, image.header.get_zooms()[:3])), "affine": np.array(image.affine)}
        unit = image.header.get_xyzt_units()[0]
    return Scan(
        shown, image.dataobj, dtype, attrs | ({} if unit == "unknown" else {"spacing_unit": _UNITS.get(unit, unit)})
    )


def _zarr(path: Any, shown: str) -> Scan:
    zarr = _library("zarr", "Zarr")
    with _reading(shown):
        try:
            node = zarr.open(path, mode="r")
        except FileNotFoundError, zarr.errors.NodeNotFoundError:
            raise DataError(f"there is no Zarr array or group at {shown_path(shown)}") from None
        attrs = dict(node.attrs)
        if not isinstance(node, zarr.Array):
            if pyramids := attrs.get("ome", attrs).get("multiscales"):
                node, attrs = node[pyramids[0]["datasets"][0]["path"]], attrs | _geometry(pyramids[0])
            elif len(names := sorted(node.keys())) == 1 and isinstance(node[names[0]], zarr.Array):
                node = node[names[0]]
            else:
                raise DataError(f"{shown_path(shown)} holds {', '.join(names[:20])}. Name one, as in x.zarr/NAME")
        return Scan(shown, node, node.dtype, {**node.attrs, **attrs})


def _geometry(pyramid: dict[str, Any]) -> dict[str, Any]:
    """Of an OME-Zarr image's full resolution, along its axes of space."""
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.get("axes", "tczyx")]
    scale, shift = np.ones(len(axes)), np.zeros(len(axes))
    steps = [
        *pyramid["datasets"][0].get("coordinateTransformations", ()),
        *pyramid.get("coordinateTransformations", ()),
    ]
    for step in steps:
        scale, shift = scale * step.get("scale", 1), shift * step.get("scale", 1) + step.get("translation", 0)
    space = [
        at for at, axis in enumerate(axes) if axis.get("type") == "space" or axis["name"].lower() in ("x", "y", "z")
    ]
    found: dict[str, Any] = {"axes": "".join(axis["name"][0] for axis in axes).upper()}
    if steps:
        affine = np.diag([*scale[space], 1])
        affine[:-1, -1] = shift[space]
        found |= {"spacing": scale[space].tolist(), "affine": affine}
    units = [_UNITS.get(unit := axes[at].get("unit", ""), unit) for at in space]
    return found | ({"spacing_unit": units[0] if len(set(units)) == 1 else units} if any(units) else {})


def open_scan(path: str, scratch: Path) -> Scan:
    """For reading in slabs. A compressed NIfTI file is unpacked into `scratch`, or each slab would read it all."""
    store, local = Files(), path
    if not is_nifti(path):
        scan = _zarr(path, path)
        scan.attrs = {name: _as_attribute(value) for name, value in scan.attrs.items()}
        return scan
    if not store.is_on_disk(path):
        store.copy(path, local := str(scratch / f"{new_name()}.nii"))
    if path.lower().endswith(".gz"):
        try:
            with gzip.open(local) as packed, open(local := str(scratch / f"{new_name()}.nii"), "wb") as plain:
                shutil.copyfileobj(packed, plain, 1 << 20)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{shown_path(path)} cannot be read: {error}") from None
    return _nifti(local, path)


def _as_attribute(value: Any) -> Any:
    """HDF5 has no nested attributes."""
    items = value if isinstance(value, list) else [value]
    is_plain = {type(item) for item in items} <= {int, float} or all(type(item) is str for item in items)
    return value if is_plain or isinstance(value, np.ndarray | bool) else json.dumps(value)


def load_scan(path: str, members: list[str], store: Files, most_bytes: int) -> tuple[Array, dict[str, Any]]:
    """Whole, for a table's cell. `members` are the files of a Zarr array."""

    def whole(scan: Scan) -> tuple[Array, dict[str, Any]]:
        if np.prod(scan.shape, dtype=float) * scan.dtype.itemsize > most_bytes:
            raise DataError(f"it is larger than {most_bytes >> 30} GiB. Pack it with `arrays`")
        return scan[...], scan.attrs

    if is_nifti(path):
        with store.on_disk(path) as local:
            return whole(_nifti(local, path))
    if not members or store.is_on_disk(members[0]):
        return whole(_zarr(path, path))
    buffer = _library("zarr", "Zarr").core.buffer.cpu.Buffer.from_bytes
    return whole(_zarr({name[len(path) :].lstrip("/"): buffer(store.read(name)) for name in members}, path))
