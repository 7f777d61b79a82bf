"""The `cast` option of HDFDataset, with the meanings that torchwrench gives it."""

from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from h5press.format.cells import Cells
from h5press.format.decode import to_column
from h5press.format.values import is_tensor

Cast = Literal["none", "as_builtin", "to_torch_or_builtin", "to_torch_or_numpy", "to_numpy_src", "to_torch_src"]
CASTS = get_args(Cast)


def torch_can_hold(dtype: str) -> bool:
    return "[" not in dtype and dtype not in ("float128", "complex256")


def cast_column(cells: Cells, cast: Cast, stacked: bool) -> Any:
    """A list with each row's value or, if `stacked`, one block where the values allow it."""
    if cast == "none":
        return to_column(cells, stacked)
    if cells.type.is_number:
        as_tensors = cast.startswith("to_torch") and torch_can_hold(cells.type.dtype)
        leaf = "tensor" if as_tensors else "array" if cells.type.ndim else "numpy"
        column = to_column(replace(cells, type=cells.type._replace(leaf=leaf)), stacked)
        return _cast_value(column, cast) if cast == "as_builtin" else column
    return [_cast_value(value, cast) for value in to_column(cells, False)]


def _cast_value(value: Any, cast: Cast) -> Any:
    if cast == "as_builtin":
        if isinstance(value, list):
            return [_cast_value(item, cast) for item in value]
        return value.tolist() if is_tensor(value) or isinstance(value, np.ndarray | np.generic) else value
    if cast == "to_numpy_src" and is_tensor(value):
        return value.numpy()
    if cast in ("to_numpy_src", "to_torch_or_numpy") and isinstance(value, str | bytes):
        return np.str_(value) if isinstance(value, str) else np.bytes_(value)
    return value
