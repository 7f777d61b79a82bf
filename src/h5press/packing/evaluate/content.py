"""A hash of what an input holds. Splits depend on it, so it must never change."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import DataError, RecipeError
from h5press.format.types import MOST_NESTING
from h5press.format.values import is_tensor, to_typed

_AS_THEY_ARE = frozenset({str, int, bytes, type(None)})


def content_hash(item: Any) -> int:
    """The same for a tensor and an array, for 1 and 1.0, for integers of any width, and for any order of keys."""
    return xxh3_64_intdigest(ascii(_plain(item, 0)).encode())


def _plain(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return xxh3_64_intdigest(value) if kind is bytes else value
    if kind in (float, bool):
        return int(value) if float(value).is_integer() else value
    if depth > MOST_NESTING:
        raise _unknown(value)
    if kind is dict or isinstance(value, Mapping):
        pairs = [(str(key), item if type(item) is str else _plain(item, depth + 1)) for key, item in value.items()]
        return sorted(pairs, key=lambda pair: pair[0])
    if isinstance(value, np.generic) or ((is_tensor(value) or kind is np.ndarray) and not value.ndim):
        return _plain(value.item(), depth + 1)
    if isinstance(value, set | frozenset):
        return sorted(ascii(_plain(item, depth + 1)) for item in value)
    if isinstance(value, os.PathLike | enum.Enum):
        return _plain(os.fspath(value) if isinstance(value, os.PathLike) else value.value, depth + 1)
    if dataclasses.is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth)
    try:
        typed = None if isinstance(value, tuple) else to_typed(value)
    except DataError:
        typed = None
    if typed is not None and (typed.type.leaf != "nested" or not isinstance(value, list)):
        return typed.array.shape, xxh3_64_intdigest(_narrowest(typed.array).tobytes())
    if isinstance(value, list | tuple) or hasattr(value, "tolist"):
        return [_plain(item, depth + 1) for item in (value.tolist() if hasattr(value, "tolist") else value)]
    if not getattr(value, "__dict__", None):
        raise _unknown(value)
    return _plain(vars(value), depth + 1)


def _narrowest(array: Any) -> Any:
    if array.dtype.kind not in "iu" or array.itemsize == 1 or not array.size:
        return array
    return array.astype(np.result_type(np.min_scalar_type(array.min()), np.min_scalar_type(array.max())))


def _unknown(value: Any) -> RecipeError:
    return RecipeError(
        f"Rows with no key are split by their content, and that of a {type(value).__name__} cannot be told. "
        "Pass `split_by`, or give the dataset a method row_key(index)."
    )
