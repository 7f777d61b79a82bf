"""Cells back to Python values."""

from functools import partial
from typing import Any

import numpy as np

from h5press.errors import FileError
from h5press.format.cells import Cells
from h5press.format.nested import Typed
from h5press.format.types import BLOB_LEAVES, ENCODED_LEAVES, as_numbers
from h5press.format.values import as_tensor, from_bytes, from_typed
from h5press.storage.threads import spread

THREADED_BYTES = 4096  # smaller images decode in less time than handing over the GIL takes


def _decodes_slowly(cells: Cells) -> bool:
    return cells.type.leaf in ENCODED_LEAVES and len(cells.values) > THREADED_BYTES * cells.count


def to_rows(cells: Cells) -> list[Any]:
    """Each row's value, as it went in."""
    if cells.present is not None:
        values = iter(to_rows(cells.without_gaps()))
        return [next(values) if there else None for there in cells.present.tolist()]
    leaf, dtype = cells.type.leaf, cells.type.dtype
    if leaf in BLOB_LEAVES:
        try:
            return _from_blobs(cells)
        except (ValueError, KeyError, TypeError, ArithmeticError, RecursionError) as error:
            raise FileError(f"a stored {cells.type} is damaged ({error}). Run h5press verify on the file.") from error
    if leaf in ("scalar", "numpy"):
        numbers = as_numbers(cells.values, dtype)
        return numbers.tolist() if leaf == "scalar" else list(numbers)
    if leaf == "tensor" and isinstance(cells.shapes, tuple):
        return list(to_block(cells).unbind())
    if leaf in ("array", "list") and dtype == cells.values.dtype:
        return cells.arrays()
    return [from_typed(Typed(cells.type, array)) for array in cells.arrays()]


def _from_blobs(cells: Cells) -> list[Any]:
    if cells.type.leaf == "str":
        text = str(cells.values.data, "utf-8", "surrogatepass")
        if len(text) < len(cells.values):
            return [data.decode("utf-8", "surrogatepass") for data in cells.blobs()]
        bounds = cells.offsets().tolist()  # ASCII: positions in bytes are positions in the text
        return [text[start:stop] for start, stop in zip(bounds, bounds[1:])]
    return spread(partial(from_bytes, cells.type), cells.blobs(), _decodes_slowly(cells))


def to_block(cells: Cells) -> Any:
    """Numbers of one shape as one array or tensor, whose first axis is the rows."""
    block = cells.values.reshape(cells.count, *cells.common_shape() or ())
    return as_tensor(block, cells.type.dtype) if cells.type.leaf == "tensor" else as_numbers(block, cells.type.dtype)


def to_column(cells: Cells, stacked: bool) -> Any:
    """One block if `stacked` and the values are plain numbers; otherwise a list."""
    if stacked and cells.type.is_number and cells.type.leaf != "pil" and cells.present is None:
        return to_block(cells)
    return to_rows(cells)


def to_pil(cells: Cells) -> list[Any]:
    """Images, encoded or as (C, H, W) numbers, as PIL images."""
    from h5press.format.images import as_pil, kept_as_pil

    if cells.type.leaf == "image":
        is_slow = _decodes_slowly(cells)
        return spread(lambda data: kept_as_pil(data, cells.type.mode) if data else None, cells.blobs(), is_slow)
    return [None if image is None else as_pil(np.asarray(image)) for image in to_rows(cells)]
