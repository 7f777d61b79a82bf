"""Arrays on disk, opened lazily: `.npy`, `.npz`, TIFF stacks, folders of slices and HDF5 datasets."""

import copy
import logging
import math
import os
import re
import shutil
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np

from h5press.errors import DataError, H5pressError
from h5press.sources.base import shown_path
from h5press.sources.inputs import Files
from h5press.storage.files import Array
from h5press.storage.locate import natural_key

_NANOMETRES = {"pm": 1e-3, "å": 0.1, "nm": 1, "µm": 1e3, "mm": 1e6, "cm": 1e7, "m": 1e9, "in": 2.54e7, "inch": 2.54e7}


class _Complaints(logging.Handler):
    """tifffile logs that a stack is cut short, and then reads the part that is there."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.thread, self.messages = threading.get_ident(), list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread and re.search(
            "page offset|corrupt|failed to reshape|missing", record.getMessage()
        ):
            self.messages.append(re.sub("<.*?> ", "", record.getMessage()))


@contextmanager
def _reading(path: str) -> Iterator[None]:
    log, complaints = logging.getLogger("tifffile"), _Complaints()
    log.addHandler(complaints)
    try:
        yield
    except H5pressError:
        raise
    except (ValueError, EOFError, IndexError, RuntimeError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise DataError(f"{shown_path(path)} cannot be read: {error}") from None
    finally:
        log.removeHandler(complaints)
    if complaints.messages:
        raise DataError(f"{shown_path(path)} is truncated or damaged: {complaints.messages[0]}")


class DiskArray:
    """Takes an index of integers and then one slice, which is all that packing needs."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.attrs: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        raise NotImplementedError


class RawArray(DiskArray):
    """Bytes at an offset. It is mapped anew for each read, so the pages read do not add up in this process."""

    def __init__(self, path: str, offset: int, shape: tuple[int, ...], dtype: Any, order: Literal["C", "F"]) -> None:
        super().__init__(shape, np.dtype(dtype))
        self._path, self._offset, self._order, self._field = path, offset, order, ""
        self._stored = shape, self.dtype
        if offset + math.prod(shape) * self.dtype.itemsize > os.path.getsize(path):
            raise DataError(f"{shown_path(path)} is truncated.")

    def __getitem__(self, index: Any) -> Array:
        shape, dtype = self._stored
        array = (
            np.memmap(self._path, dtype, "r", self._offset, shape, self._order)
            if all(shape)
            else np.empty(shape, dtype)
        )
        return np.asarray((array[self._field] if self._field else array)[index])

    def fields(self) -> dict[str, RawArray]:
        """A record array's fields, as arrays of their own."""

        fields = {name: copy.copy(self) for name in self.dtype.names or ()}
        for name, field in fields.items():
            field._field, field.dtype, field.shape = name, self.dtype[name].base, self.shape + self.dtype[name].shape
        return fields


def open_npy(path: str, offset: int = 0) -> RawArray:
    with _reading(path), open(path, "rb") as file:
        file.seek(offset)
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            raise DataError(f"{shown_path(path)} holds pickled objects, which could run code. Load it in Python.")
        return RawArray(path, file.tell(), shape, dtype, "F" if fortran else "C")


def open_npz(path: str, scratch: Path) -> dict[str, RawArray]:
    """A compressed member cannot be read by row, so it is unpacked into `scratch` first."""
    arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        for number, member in enumerate(archive.infolist()):
            name = member.filename.removesuffix(".npy")
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset + 26)
                arrays[name] = open_npy(path, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
                continue
            unpacked = scratch / f"{zlib.crc32(os.fsencode(path))}-{number}.npy"
            with archive.open(member) as packed, unpacked.open("wb") as target:
                shutil.copyfileobj(packed, target, 1 << 20)
            arrays[name] = open_npy(str(unpacked))
    return arrays


class _Planes(DiskArray):
    """An array whose last axes are images that are read one at a time."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], plane_ndim: int) -> None:
        super().__init__(shape, dtype)
        self._leading = shape[: len(shape) - plane_ndim]

    def _read(self, numbers: list[int]) -> Array:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Array:
        index = index if isinstance(index, tuple) else (index,)
        count = len(self._leading)
        numbers = np.arange(math.prod(self._leading)).reshape(self._leading)[(*index[:count], ...)]
        shape = (*numbers.shape, *self.shape[count:])
        block = self._read(numbers.reshape(-1).tolist()).reshape(shape) if numbers.size else np.empty(shape, self.dtype)
        return np.asarray(block[index[count:]])


class _TiffStack(_Planes):
    def __init__(self, path: str, series: Any) -> None:
        super().__init__(series.shape, series.dtype, len(series.keyframe.shape))
        self._path = path

    def _read(self, numbers: list[int]) -> Array:
        import tifffile

        with _reading(self._path):
            return np.asarray(tifffile.imread(self._path, key=numbers, series=0, maxworkers=1))


def open_tiff(path: str) -> DiskArray:
    import tifffile

    with _reading(path), tifffile.TiffFile(path) as tiff:
        if len({series.shape for series in tiff.series}) > 1 or (len(tiff.series) > 1 and tiff.series[0].ndim > 2):
            shapes = ", ".join(str(series.shape) for series in tiff.series[:5])
            raise DataError(f"{shown_path(path)} is not one stack: it holds images of shapes {shapes}.")
        series = tiff.series[0]
        array: DiskArray
        if len(tiff.series) > 1:  # slices that were appended one by one
            array = _TiffPages(path, (len(tiff.series), *series.shape), series.dtype, 2)
        elif series.dataoffset is not None:
            array = RawArray(path, series.dataoffset, series.shape, series.dtype.newbyteorder(tiff.byteorder), "C")
        else:
            array = _TiffStack(path, series)
        array.attrs = {**_tiff_spacing(tiff), **({"axes": series.axes} if len(tiff.series) == 1 else {})}
    return array


class _TiffPages(_Planes):
    def __init__(self, path: str, shape: tuple[int, ...], dtype: np.dtype[Any], plane_ndim: int) -> None:
        super().__init__(shape, dtype, plane_ndim)
        self._path = path

    def _read(self, numbers: list[int]) -> Array:
        import tifffile

        with _reading(self._path), tifffile.TiffFile(self._path) as tiff:
            return np.stack([tiff.pages[number].asarray() for number in numbers])


def _tiff_spacing(tiff: Any) -> dict[str, Any]:
    """Voxel size as (z, y, x), from OME or ImageJ metadata."""
    if tiff.ome_metadata:
        pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")
        found = {} if pixels is None else pixels.attrib
        if "PhysicalSizeX" in found:
            stated = [axis if f"PhysicalSize{axis}" in found else "X" for axis in "ZYX"]
            units = [found.get(f"PhysicalSize{axis}Unit", "µm") for axis in stated]
            return _in_one_unit([float(found.get(f"PhysicalSize{axis}", 1)) for axis in "ZYX"], units)
    imagej, resolution = tiff.imagej_metadata or {}, tiff.pages.first.resolution
    if all(resolution) and ("spacing" in imagej or "unit" in imagej):
        units = [str(imagej.get(f"{axis}unit", imagej.get("unit", ""))) for axis in "zyx"]
        return _in_one_unit([float(imagej.get("spacing", 1)), 1 / resolution[1], 1 / resolution[0]], units)
    return {}


def _in_one_unit(sizes: list[float], units: list[str]) -> dict[str, Any]:
    """That of x. Units that cannot be converted are given for each axis."""
    if len(set(units)) == 1:
        return {"spacing": sizes, "spacing_unit": units[-1]}
    scales = [_NANOMETRES.get(re.sub(r"^(u|μ|\\u00b5)m$|^microns?$", "µm", unit.lower()), 0) for unit in units]
    if not all(scales):
        return {"spacing": sizes, "spacing_unit": units}
    return {"spacing": [size * scale / scales[-1] for size, scale in zip(sizes, scales)], "spacing_unit": units[-1]}


class SliceFolder(_Planes):
    """One image for each plane, in natural order: `z2` comes before `z10`."""

    def __init__(self, folder: str, names: list[str]) -> None:
        if not names:
            raise DataError(f"{shown_path(folder)} holds no image slices.")
        self._paths = [os.path.join(folder, name) for name in sorted(names, key=natural_key)]
        first = self._read_slice(self._paths[0])
        if first.ndim > 3 or (first.ndim == 3 and first.shape[2] > 4):
            raise DataError(
                f"{shown_path(self._paths[0])} is a stack of shape {first.shape}, not a slice. "
                f"For a volume from each stack, give a glob, as in {Path(folder).name}/*.tif."
            )
        _check_numbering(self._paths)
        super().__init__((len(names), *first.shape), first.dtype, first.ndim)
        if is_tiff(self._paths[0]):
            self.attrs = {name: value for name, value in open_tiff(self._paths[0]).attrs.items() if name != "axes"}

    @staticmethod
    def _read_slice(path: str) -> Array:
        from h5press.format.images import decode_image

        if is_tiff(path):
            return open_tiff(path)[:]
        try:
            pixels = decode_image(Files().read(path), "mask")
        except DataError as error:
            raise DataError(f"{shown_path(path)}: {error}.") from None
        return pixels if pixels.ndim == 2 else pixels.transpose(1, 2, 0)

    def _read(self, numbers: list[int]) -> Array:
        planes = [self._read_slice(self._paths[number]) for number in numbers]
        for number, plane in zip(numbers, planes):
            if (plane.shape, plane.dtype.name) != (self.shape[1:], self.dtype.name):
                raise DataError(
                    f"{shown_path(self._paths[number])} is {plane.dtype} {plane.shape}, "
                    f"but the first slice is {self.dtype} {self.shape[1:]}."
                )
        return np.stack(planes)


def _check_numbering(paths: list[str]) -> None:
    """A missing slice would shift all later ones, and a second channel would be stacked between them."""
    numbers = [list(map(int, re.findall("[0-9]+", os.path.basename(path)))) for path in paths]
    counter = next((column for column in zip(*numbers) if len(set(column)) > 1), ())
    steps = np.diff(counter).tolist()
    smallest = min(steps, default=0)
    for position, step in enumerate(steps):
        if step <= 0 or step > smallest > 0:
            raise DataError(
                f"{shown_path(paths[position])} is followed by {os.path.basename(paths[position + 1])}. Slices must be "
                "numbered in even steps, with none missing and one file for each."
            )


def is_tiff(path: str) -> bool:
    return path.lower().endswith((".tif", ".tiff", ".btf"))
