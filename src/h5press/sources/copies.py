"""A row of its own for a transform, which may work in place."""

import io
import pickle
import sys
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np

from h5press.format.values import IMMUTABLE, is_tensor
from h5press.sources.seeding import is_generator

_MOST_COPIED_READ_ONLY_BYTES = 64 << 20
_CONTAINERS = (dict, list, tuple)


def own_copy(item: Any, depth: int = 0) -> Any:
    """Plain containers are walked here, for speed. Anything else, and any cycle, is left to pickle."""
    kind = type(item)
    if kind in IMMUTABLE:
        return item
    if kind in _CONTAINERS and depth < 3:
        values = item.values() if kind is dict else item
        if IMMUTABLE.issuperset(map(type, values)):
            return kind(item)
        copies = [value if type(value) in IMMUTABLE else own_copy(value, depth + 1) for value in values]
        return dict(zip(item, copies)) if kind is dict else kind(copies)
    if kind is MappingProxyType and not depth:
        return MappingProxyType(own_copy(dict(item)))
    if (numbers := _copy_of_numbers(item)) is not None:
        return numbers
    stream = io.BytesIO()
    writer = _Writer(stream)
    writer.dump(item)
    reader = _Reader(io.BytesIO(stream.getvalue()))
    reader.passed = writer.passed
    return reader.load()


def _copy_of_numbers(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy("K") if value.flags.writeable or value.nbytes <= _MOST_COPIED_READ_ONLY_BYTES else value
    return value.clone() if is_tensor(value) else None


def _copy_of_unloaded_image(value: Any) -> Any:
    """It is opened again where that gives the same, since loading would keep the pixels of every row in memory."""
    files = sys.modules.get("PIL.ImageFile")
    if not files or not isinstance(value, files.ImageFile) or not value.tile:
        return None
    file = io.BytesIO(value.fp.getvalue()) if isinstance(value.fp, io.BytesIO) else value.filename
    again = file and sys.modules["PIL.Image"].open(file)
    return again if again and (again.tile, again.tell()) == (value.tile, value.tell()) else None


def _is_handle(value: Any) -> bool:
    """Code, random generators and open files are not the row's data."""
    if callable(value) or isinstance(value, ModuleType | frozenset) or is_generator(value):
        return True
    try:
        value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except Exception:
        return True
    return False


class _Writer(pickle.Pickler):
    """Arrays and handles go past the stream: pickle would copy all the memory behind a view of a tensor."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.passed: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in IMMUTABLE or type(value) in _CONTAINERS:
            return None
        copy = _copy_of_unloaded_image(value) or _copy_of_numbers(value)
        if copy is None and not _is_handle(value):
            return None
        self.passed.append(value if copy is None else copy)
        return len(self.passed) - 1


class _Reader(pickle.Unpickler):
    passed: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.passed[number]
