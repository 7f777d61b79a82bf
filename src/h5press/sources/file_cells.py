"""Loads a row's cells as `columns` declares them: files by their paths or bytes, and boxes with their image."""

import os
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from h5press.errors import DataError, is_bucket_url, refuse_secret_in
from h5press.format.types import MOST_VALUE_BYTES
from h5press.format.values import whole
from h5press.sources.base import shown_path
from h5press.sources.boxes import placed_boxes
from h5press.sources.listing import files_below
from h5press.sources.media import MediaSource
from h5press.sources.scans import is_nifti, is_zarr, load_scan

FILE_KINDS = ("image", "mask", "audio", "npy", "bytes", "dataset")
"""The last is for the datasets of HDF5 files, and no recipe names it."""
_ARRAY_KINDS = ("image", "mask", "npy")


class FileCells(MediaSource):
    """Subclasses call `declare`. Relative paths start at `root`, or else at the `folder` that each call is given."""

    has_scans = False
    """Whether a cell with no file stands for a volume, and so needs the columns that go beside one."""

    def declare(self, meanings: Mapping[str, str]) -> None:
        """`meanings` has the kinds of the columns that are packed."""
        self.meanings, self.kinds = meanings, self.kinds | set(meanings.values())
        loaded = (name for name, kind in meanings.items() if kind in FILE_KINDS)
        self.file_columns = sorted(loaded, key=lambda name: meanings[name] == "mask")  # which needs its image
        self.audio_columns = [name for name in self.file_columns if meanings[name] == "audio"]
        self.with_paths = {name for name in self.file_columns if meanings[name] == "bytes"}
        """The columns whose paths are kept beside them."""
        self.allows_gaps = False

    def path_in(self, cell: Any, folder: str) -> str | None:
        """Hugging Face holds a file as {bytes, path}."""
        if isinstance(cell, dict):
            cell = None if cell.get("bytes") else cell.get("path")
        cell = os.fspath(cell) if isinstance(cell, os.PathLike) else cell
        if not isinstance(cell, str) or not cell.strip() or "\0" in cell:
            return None
        root, typed = self.recipe.root or folder, cell.strip().replace("\\", "/")
        if typed == cell and cell.isascii():
            return joined(root, cell)
        spellings = (typed, cell, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed))
        paths = list(dict.fromkeys(filter(None, (joined(root, spelling) for spelling in spellings))))
        return next(filter(self.store.exists, paths), paths[0]) if paths[1:] else next(iter(paths), None)

    def files_in(self, cells: Mapping[str, Any], folder: str) -> list[str]:
        paths = dict.fromkeys(filter(None, (self.path_in(cell, folder) for cell in cells.values())))
        return [file for path in paths for file in (self._inside(path) if is_zarr(path) else None) or [path]]

    def _inside(self, folder: str) -> list[str]:
        return [f"{folder.rstrip('/')}/{name}" for name in files_below(folder.rstrip("/"), self.store, True)]

    def load_row(self, row: Mapping[str, Any], folder: str, stretch: Any = None) -> dict[str, Any]:
        """`stretch` has the offset and the duration of its audio."""
        photos: list[bytes] = []
        found = {name: self._load_cell(name, row[name], folder, photos, stretch) for name in self.file_columns}
        for name, kind in self.meanings.items():
            if kind == "boxes":
                found |= self._load_boxes(name, row, photos)
        loaded: dict[str, Any] = {}
        for name, cell in row.items():
            loaded[name], beside = found.get(name) or (self.plain_cell(cell), {})
            for suffix, value in beside.items():
                is_alone = suffix == "sample_rate" and len(self.audio_columns) == 1 and suffix not in row
                if (full := suffix if is_alone else f"{name}_{suffix}") not in row:
                    loaded[full] = value
        return loaded

    def plain_cell(self, cell: Any) -> Any:
        return whole(cell) if type(cell) is dict else cell

    def _load_boxes(
        self, name: str, row: Mapping[str, Any], photos: list[bytes]
    ) -> dict[str, tuple[Any, dict[str, Any]]]:
        try:
            boxes, kept = placed_boxes(row[name], photos[0] if photos else None, self.fit)
        except DataError as error:
            raise DataError(f"column {name!r}: {error}") from None
        found: dict[str, tuple[Any, dict[str, Any]]] = {name: (boxes, {})}
        for other, cell in row.items() if not kept.all() else ():
            if other == name or not isinstance(cell, list | np.ndarray) or getattr(cell, "shape", None) == ():
                continue
            if len(cell) == len(kept) and (other == "labels" or self.meanings.get(other) == "classes"):
                found[other] = np.asarray(cell)[kept], {}
            elif len(cell) == len(kept) or other == "labels":
                raise DataError(
                    f"`size` crops a box away, and {other!r} would no longer line up with the boxes. Use `max_size`, "
                    "or leave that column out"
                )
        return found

    def _load_cell(
        self, name: str, cell: Any, folder: str, photos: list[bytes], stretch: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The value, and what goes beside it, by the ending of its name. An image is added to `photos`."""
        kind, path = self.meanings[name], self.path_in(cell, folder)
        data: Any = cell.get("bytes") if isinstance(cell, dict) else cell
        named = cell.get("path") if isinstance(cell, dict) else os.fspath(cell) if path else None
        beside: dict[str, Any] = {"path": named} if name in self.with_paths else {}
        if path is None and not isinstance(data, bytes | bytearray):
            if cell is None and self.allows_gaps:
                gaps = ["sample_rate"] if kind == "audio" else ["spacing", "affine", "attrs", "path"] * self.has_scans
                return None, beside | dict.fromkeys(gaps)
            raise DataError(f"column {name!r} names no file: it holds {cell!r:.60}")
        try:
            if path and kind in _ARRAY_KINDS and (is_nifti(path) or is_zarr(path)):
                return self._load_scan(path, named)
            rate: int | None
            if kind == "audio" and stretch and stretch != (None, None):
                value, rate = self.load_stretch(path or bytes(data), *stretch)
            else:
                data = bytes(data) if path is None else self.store.read(path)
                photos += [data] * (kind == "image")
                value, rate = self.load(kind, data, photos)
            return value, ({"sample_rate": rate} if rate else {}) | beside
        except FileNotFoundError, IsADirectoryError, NotADirectoryError:
            raise DataError(f"column {name!r}: there is no file {path}{self.where_paths_start()}") from None
        except DataError as error:
            raise DataError(f"column {name!r}, {shown_path(path) if path else 'embedded file'}: {error}") from None

    def where_paths_start(self) -> str:
        return f". Paths start at {'`root`' if self.recipe.root else "the table's folder; `root` names another"}"

    def _load_scan(self, path: str, named: Any) -> tuple[Any, dict[str, Any]]:
        if self.recipe.size or self.recipe.max_size:
            raise DataError("`size` and `max_size` do not resize volumes. Do that in a transform")
        array, attrs = load_scan(path, [] if is_nifti(path) else self._inside(path), self.store, MOST_VALUE_BYTES)
        geometry = {name: attrs.pop(name, None) for name in ("spacing", "affine")}
        return array, {**geometry, "attrs": whole(attrs), "path": named}


def joined(root: str, cell: str) -> str | None:
    """None for a URL without a key, and for a path that leaves its bucket: it must not name a local file."""
    if is_bucket_url(cell):
        refuse_secret_in(cell)
        return cell if all(cell.split("/")[2:]) and cell.count("/") > 2 else None
    if not is_bucket_url(root):
        return os.path.join(root, cell)
    scheme, _, bucket, *folders = root.split("/")
    key = os.path.normpath(os.path.join("", *folders, cell))
    return None if key.split("/")[0] in ("", ".", "..") else f"{scheme}//{bucket}/{key}"
