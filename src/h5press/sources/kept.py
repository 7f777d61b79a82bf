"""Shows a transform decoded images and audio, and keeps the files' own bytes where it passes them on untouched."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.format.nested import Typed
from h5press.format.structure import Structure
from h5press.format.types import MOST_NESTING
from h5press.format.values import as_tensor, from_typed
from h5press.sources.copies import own_copy


class Kept(NamedTuple):
    """A file's own bytes, and what they decode to if a transform is to see that."""

    encoded: Typed
    decoded: Any


def transform_keeping_bytes(structure: Structure, leaves: Sequence[Any], transform: Callable[[Any], Any]) -> Any:
    kept = {}

    def shown(value: Any) -> Any:
        if type(value) is Kept:
            pixels = np.ascontiguousarray(value.decoded)
            tensor = as_tensor(pixels, "")
            kept[id(tensor)] = (tensor, pixels, xxh3_64_intdigest(pixels.data), value.encoded)
            return tensor
        if type(value) is Typed:
            return from_typed(Typed(value.type, np.ascontiguousarray(value.array)))
        return own_copy(value)  # a table's cells are cached

    def stored(value: Any, depth: int = 0) -> Any:
        if id(value) in kept:
            _, pixels, before, encoded = kept[id(value)]
            same_view = value.shape == pixels.shape and value.is_contiguous() and value.data_ptr() == pixels.ctypes.data
            return encoded if same_view and xxh3_64_intdigest(pixels.data) == before else value
        if depth >= MOST_NESTING:
            return value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {name: stored(item, depth + 1) for name, item in value.items()}
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(stored(item, depth + 1) for item in value)
        return value

    result = transform(structure.build(list(map(shown, leaves))))
    if not kept:
        return result
    return map(stored, result) if isinstance(result, Iterator) else stored(result)
