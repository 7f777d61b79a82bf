"""Lists of tensors saved as `/<key>/data_<i>`, as language-model pipelines keep their token sequences."""

import math
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from h5press.datasets.concatenated import check_alike
from h5press.errors import DataError, FileError, refuse_url
from h5press.format.opening import open_table
from h5press.format.padded import row_blocks
from h5press.format.records import is_pack
from h5press.format.table import Table
from h5press.format.types import BFLOAT16_TAG, storage_dtype
from h5press.format.values import as_tensor, tensor_view
from h5press.storage.arrays import StoredArray, open_arrays
from h5press.storage.files import Array, FileRef, RawFile, StrPath, hdf5_errors
from h5press.storage.index import is_folder_pack
from h5press.storage.locate import Versions, expand_paths, natural_key, open_files, refuse_shards
from h5press.storage.publish import publish, writing_hdf5

_MEMBER = re.compile(r"data_([0-9]+)")
_ALIGNMENT = 16


def _packs_below(root: str) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        packs = [name for name in folders if name[0] != "." and is_folder_pack(os.path.join(folder, name))]
        folders[:] = [name for name in folders if name[0] != "." and name not in packs]
        paths = [os.path.join(folder, name) for name in names if name[0] != "."]
        files = [p for p in paths if os.path.isfile(p) and (p.lower().endswith((".h5", ".hdf5")) or h5py.is_hdf5(p))]
        refuse_shards(files)
        yield from (*files, *(os.path.join(folder, name) for name in packs))


def hdf5_files(paths: StrPath | Sequence[StrPath], version: Versions = None) -> list[FileRef]:
    """Files, globs, and the HDF5 files and folder packs below folders, in natural order."""
    files = []
    for path in expand_paths(paths):
        if not os.path.isdir(path) or is_folder_pack(path):
            files.append(path)
            continue
        if not (found := list(_packs_below(path))):
            raise FileError(f"{path} holds no HDF5 files.")
        files += sorted(found, key=natural_key)
    refs = open_files(files, version)
    check_alike([open_table(ref) for ref in refs if is_pack(ref)] if refs[1:] else [])
    return refs


def members(file: FileRef) -> dict[str, list[str]]:
    """The names of each group's tensors, in numeric order."""

    def visit(group: h5py.Group, key: str) -> Iterator[tuple[str, list[str]]]:
        raw: list[bytes] = []
        group.id.links.iterate(raw.append)
        names = [name.decode() for name in raw]
        numbered = {int(found[1]): found[0] for found in map(_MEMBER.fullmatch, names) if found}
        if key and (numbered or not names):
            yield key, [numbered[number] for number in sorted(numbered)]
        others = set(names).difference(numbered.values() if key else ()) if key.count("/") < 32 else set()
        for name in group if others else ():
            if name in others and isinstance(child := group.get(name), h5py.Group):
                yield from visit(child, f"{key}/{name}" if key else name)

    with hdf5_errors(file.path):
        found = dict(visit(file.check().h5, ""))
        if not found and len(file.open().h5):
            raise DataError(f"{file.path} is no pack, and has no groups of data_0, data_1 and so on.")
    return found


def member_arrays(file: FileRef, key: str, names: list[str]) -> list[StoredArray]:
    return list(open_arrays(file, (f"{key}/{name}" for name in names)))


def _number_columns(table: Table) -> list[str]:
    return [name for name, column in table.schema.columns.items() if column.type.is_number and not column.missing]


class HDF5Handler:
    """Saves and loads `{key: [tensors]}`. `load` and `get_metadata` also read the numeric columns of packs."""

    @staticmethod
    def save(
        output_dir: StrPath, file_name: str, tensor_group: Mapping[str, Sequence[Any]], extension: str = ".h5"
    ) -> str:
        """Replaces the file whole or not at all, and returns its path."""
        refuse_url(output_dir)
        path = Path(output_dir) / (file_name if file_name.endswith(extension) else file_name + extension)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with writing_hdf5(draft, "w", track_order=True) as file:
                for key, tensors in tensor_group.items():
                    if not isinstance(key, str) or any(
                        part in ("", ".") or _MEMBER.fullmatch(part) for part in key.split("/")
                    ):
                        raise DataError(f"{key!r} cannot name a group of tensors.")
                    group = file.require_group(key)
                    for number, tensor in enumerate(tensors):
                        typed = tensor_view(torch.as_tensor(tensor))
                        dataset = group.create_dataset(f"data_{number}", data=typed.array)
                        if typed.type.dtype == "bfloat16":
                            dataset.attrs[BFLOAT16_TAG] = True
            publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        return str(path)

    @staticmethod
    def load(
        file_or_folder: StrPath,
        share_memory: bool = True,
        device: str | torch.device | None = None,
        *,
        version: Versions = None,
    ) -> dict[str, list[torch.Tensor]]:
        """The tensors are views of one block, so that sharing any number of them takes one descriptor."""
        wanted: dict[str, list[tuple[StoredArray | Array, str]]] = defaultdict(list)
        files = hdf5_files(file_or_folder, version)
        for file in files:
            for key, arrays in _arrays_in(file):
                wanted[key] += arrays
        total = sum(_aligned(array) for arrays in wanted.values() for array, _ in arrays)
        block = torch.empty(total, dtype=torch.uint8, device="cpu")
        on_cpu = device is None or torch.device(device).type == "cpu"
        memory = (block.share_memory_() if share_memory and on_cpu and total else block).numpy()
        position, places = 0, []
        for array, _ in (pair for arrays in wanted.values() for pair in arrays):
            _copy(array, memory[position : position + array.size * array.dtype.itemsize])
            places.append(position // array.dtype.itemsize)
            position += _aligned(array)
        for file in files:
            file.check()
        block, starts = block.to(device), iter(places)
        names = {dtype for arrays in wanted.values() for _, dtype in arrays}
        typed = {name: block.view(as_tensor(np.empty(1, storage_dtype(name)), name).dtype) for name in names}
        return {
            key: [typed[dtype].as_strided(array.shape, _strides(array.shape), next(starts)) for array, dtype in arrays]
            for key, arrays in wanted.items()
        }

    @staticmethod
    def get_metadata(path: StrPath, *, version: Versions = None) -> dict[str, int]:
        """The number of tensors under each key. No tensor is read."""
        counts: dict[str, int] = defaultdict(int)
        for file in hdf5_files(path, version):
            table = open_table(file) if is_pack(file) else None
            found = (
                dict.fromkeys(_number_columns(table), table.schema.length)
                if table
                else {k: len(v) for k, v in members(file).items()}
            )
            for key, count in found.items():
                counts[key] += count
        return dict(counts)


def _arrays_in(file: FileRef) -> Iterator[tuple[str, list[tuple[Any, str]]]]:
    """Each key's arrays, with the names of their dtypes."""
    if is_pack(file):
        table = open_table(file)
        for name in _number_columns(table):
            for rows in row_blocks(table.schema.columns[name]):
                cells = table.read([name], rows)[0]
                yield name, [(array, cells.type.dtype) for array in cells.arrays()]
        return
    for key, names in members(file).items():
        arrays = member_arrays(file, key, names)
        dtypes = {dtype: dtype.name for dtype in {array.dtype for array in arrays}}
        if odd := [dtype for dtype in dtypes if dtype.kind not in "biufc"]:
            raise DataError(f"{file.path}: {key!r} holds {odd[0]} values, which a tensor cannot.")
        tagged = (dtypes[array.dtype] == "uint16" and BFLOAT16_TAG in array.attrs for array in arrays)
        yield (
            key,
            [(array, "bfloat16" if is_tagged else dtypes[array.dtype]) for array, is_tagged in zip(arrays, tagged)],
        )


def _aligned(array: StoredArray | Array) -> int:
    return -(-array.size * array.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _copy(array: StoredArray | Array, target: Array) -> None:
    if isinstance(array, StoredArray) and array.layout.offset is not None and array.dtype.isnative:
        raw = array.file.open().raw
        if isinstance(raw, RawFile) and os.preadv(raw.descriptor, [target.data], array.layout.offset) == len(target):
            return
    target.view(array.dtype.newbyteorder("="))[:] = np.asarray(array).reshape(-1)
