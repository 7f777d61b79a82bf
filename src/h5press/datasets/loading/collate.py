"""Batches for the loader: numbers become tensors, and varying shapes are padded and come with their lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from h5press.datasets.casting import torch_can_hold
from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.decode import to_rows
from h5press.format.encode import convert, encode
from h5press.format.padded import filled
from h5press.format.structure import Structure
from h5press.format.types import ENCODED_LEAVES, ValueType, unify
from h5press.format.values import as_tensor, is_tensor, tensor_view
from h5press.storage.files import Array

Batched = tuple[Any, Any]
"""A column of a batch, and its rows' lengths if it was padded."""


def is_tensor_like(value_type: ValueType) -> bool:
    return value_type.is_number and torch_can_hold(value_type.dtype)


def _padding(value_type: ValueType, fill: Any) -> tuple[str, Any]:
    """The dtype of the padded batch, and the fill as stored. -100 among uint16 tokens makes them int64."""
    if not fill:
        return value_type.dtype, 0
    if value_type.dtype == "bfloat16":
        return "bfloat16", tensor_view(torch.tensor(fill, dtype=torch.bfloat16)).array
    dtype = value_type.storage
    if dtype.kind in "biu" and not float(fill).is_integer():
        raise DataError(f"A column of {dtype} cannot be padded with {fill}.")
    if dtype.kind in "biu" and not np.can_cast(np.min_scalar_type(int(fill)), dtype):
        in_range = fill == 1 if dtype.kind == "b" else np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
        return (dtype.name if in_range else "int64"), fill
    return dtype.name, fill


def pad_buffers(buffers: list[Any], lengths: Array, value_type: ValueType, fill: Any) -> Batched | None:
    """Pads 1-D rows in one pass over the output. None if the fill needs another dtype."""
    dtype, fill = _padding(value_type, fill)
    if dtype != value_type.dtype:
        return None
    storage, longest = value_type.storage, int(lengths.max())
    filler = filled((longest,), storage, fill).view(np.uint8).data
    parts = buffers * 2
    parts[::2] = buffers
    parts[1::2] = [filler[used:] for used in (lengths * storage.itemsize).tolist()]
    block = np.frombuffer(bytearray().join(parts), storage).reshape(len(lengths), longest)
    return as_tensor(block, dtype), torch.from_numpy(lengths)


def _pad_arrays(arrays: Sequence[Array], shapes: Array, value_type: ValueType, fill: Any) -> Batched:
    dtype, fill = _padding(value_type, fill)
    shape, storage = (len(arrays), *shapes.max(axis=0).tolist()), value_type._replace(dtype=dtype).storage
    block = np.empty(shape, storage) if (shapes == shapes[0]).all() else filled(shape, storage, fill)
    for target, array in zip(block, arrays):
        target[tuple(map(slice, array.shape))] = array
    return as_tensor(block, dtype), torch.from_numpy(np.array(shapes[:, 0] if value_type.ndim == 1 else shapes))


def collate_cells(cells: Cells, varies: bool, fill: Any) -> Batched:
    """A column with None in it stays a list in every batch; the caller sees to that."""
    if cells.type.leaf in ENCODED_LEAVES:
        return collate_values(to_rows(cells), True, fill)
    if not is_tensor_like(cells.type):
        return to_rows(cells), None
    if cells.type.leaf == "pil":  # (H, W, C) to (C, H, W)
        return collate_values([np.atleast_3d(image).transpose(2, 0, 1) for image in cells.arrays()], varies, fill)
    if not varies and isinstance(cells.shapes, tuple):
        return as_tensor(cells.values.reshape(cells.count, *cells.shapes), cells.type.dtype), None
    return _pad_arrays(cells.arrays(), cells.shape_table(), cells.type, fill)


def collate_values(values: list[Any], varies: bool, fill: Any) -> Batched:
    if {type(value) for value in values} == {torch.Tensor, np.ndarray}:  # from parts of a mix with their own transforms
        values = list(map(torch.as_tensor, values))
    if all(map(is_tensor, values)) and len({(value.dtype, value.ndim) for value in values}) == 1:
        if len({value.shape for value in values}) == 1 and not (varies and fill and values[0].ndim):
            shapes = (
                torch.tensor(values[0].shape).repeat(len(values), 1).squeeze(1) if varies and values[0].ndim else None
            )
            return torch.stack(values), shapes
        typed = list(map(tensor_view, values))
        arrays = [value.array for value in typed]
        return _pad_arrays(arrays, np.array([array.shape for array in arrays], np.int64), typed[0].type, fill)
    try:
        cells = encode(values)
        cells = convert(cells, unify(cells.types_seen()))
    except DataError:
        return values, None
    if cells.present is not None or not is_tensor_like(cells.type):
        return values, None
    return collate_cells(cells, bool(cells.type.ndim) and (varies or not isinstance(cells.shapes, tuple)), fill)


def collate_fields(parts: list[Any], places: Array) -> Any:
    """The fields of a compound column, as read from several files. `places` say where their rows go."""
    if isinstance(parts[0], dict):
        if any(not isinstance(part, dict) or part.keys() != parts[0].keys() for part in parts):
            raise DataError(f"The files differ in the fields of a compound column. The first has {[*parts[0]]}.")
        return {field: collate_fields([part[field] for part in parts], places) for field in parts[0]}
    if isinstance(parts[0], np.ndarray) and torch_can_hold(parts[0].dtype.name):
        return torch.from_numpy(np.concatenate(parts)[places.argsort()] if parts[1:] else parts[0])
    values = [value for part in parts for value in part]
    return [values[at] for at in places.argsort().tolist()]


def assemble(structure: Structure, columns: Sequence[Batched], exact: bool) -> Any:
    """Lengths go beside their column as `name_lengths`, or at the end of a tuple. `exact` leaves them out."""
    batch = structure.build([values for values, _ in columns])
    padded = [(name, lengths) for name, (_, lengths) in zip(structure.names, columns) if lengths is not None]
    if exact or not padded:
        return batch
    if structure.kind == "dict":
        return {**batch, **{f"{name}_lengths": lengths for name, lengths in padded if f"{name}_lengths" not in batch}}
    return *(batch if structure.kind != "leaf" else [batch]), *(lengths for _, lengths in padded)


def widen(batch: torch.Tensor, shape: tuple[int, ...], fill: Any) -> torch.Tensor:
    wide = batch.new_full((len(batch), *shape), fill)
    wide[tuple(map(slice, batch.shape))] = batch
    return wide
