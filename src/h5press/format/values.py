"""One Python value to its stored form, and back."""

import dataclasses
import datetime
import decimal
import enum
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from h5press.errors import DataError
from h5press.format import nested
from h5press.format.nested import Typed
from h5press.format.types import BYTES, EMPTY, NESTED, NULL, STR, ValueType, as_numbers
from h5press.storage.files import Array

IMMUTABLE = frozenset({int, float, str, bytes, bool, type(None), np.int64, np.int32, np.float32, np.float64, Typed})
_NOTHING = np.empty(0, np.uint8)
_DENSE_PIL_MODES = {"1", "L", "LA", "RGB", "RGBA", "I;16", "I", "F"}
_MICROSECOND = datetime.timedelta(microseconds=1)

# datetime is a subclass of date, so it comes first.
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "str": (str, str.__str__, str),
    "path": (os.PathLike, os.fsdecode, Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, lambda span: str(span // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
}


@cache
def number_type(leaf: str, dtype: np.dtype[Any], ndim: int) -> ValueType:
    if dtype.kind not in "biufcmM" or dtype.name in ("datetime64", "timedelta64"):
        raise DataError(f"an array of dtype {dtype} cannot be stored. Give each field a column of its own")
    return ValueType(leaf, dtype.name, ndim)


def stored_form(array: Array) -> Array:
    """Little-endian, with dates as integers. It copies only where it must."""
    dtype = array.dtype
    if dtype.byteorder == ">":
        array = array.astype(dtype.newbyteorder("<"))
    if dtype.char in "gG" and np.finfo(dtype).nmant == 63:  # x87 leaves six bytes of each number undefined
        array = array.copy()
        array.reshape(-1).view(np.uint8).reshape(-1, 16)[:, 10:] = 0
    return array.view(np.int64) if dtype.kind in "mM" else array


def blob(value_type: ValueType, data: bytes) -> Typed:
    return Typed(value_type, np.frombuffer(data, np.uint8))


def numbers(leaf: str, array: Array) -> Typed:
    return Typed(number_type(leaf, array.dtype, array.ndim), stored_form(array))


def whole(value: Any) -> Typed:
    """Keeps a list or dict as one value, whatever is in it."""
    return blob(NESTED, dumps(value))


def tensor_view(tensor: Any) -> Typed:
    """Shares the tensor's memory where it can."""
    try:
        return numbers("tensor", tensor.numpy())
    except TypeError, RuntimeError:
        import torch

        if tensor.dtype == torch.bfloat16 and tensor.layout == torch.strided:
            bits = tensor.detach().view(torch.uint16).numpy(force=True)
            return Typed(ValueType("tensor", "bfloat16", bits.ndim), bits)
        try:
            return numbers("tensor", tensor.numpy(force=True))
        except TypeError:
            raise DataError(f"a {tensor.layout} tensor of {tensor.dtype} cannot be stored. Convert it first") from None


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _from_list(value: list[Any]) -> Typed:
    if not value:
        return Typed(EMPTY, _NOTHING)
    first: Any = value
    for _ in range(64):
        first = first[0] if isinstance(first, list) and first else first
    if isinstance(first, int | float | complex | np.number | np.bool_):
        try:
            array = np.array(value)
        except ValueError, TypeError, RuntimeError:  # ragged
            return whole(value)
        if array.dtype.kind in "biu" or (array.dtype.kind in "fc" and _kept_integers(value, array)):
            return numbers("list", array)
    return whole(value)


def _kept_integers(value: list[Any], array: Array) -> bool:
    large = np.abs(array) >= np.float64(2**53)
    return not large.any() or not any(isinstance(item, int | np.integer) for item in np.array(value, object)[large])


def _from_pil(image: Any) -> Typed:
    if image.mode not in _DENSE_PIL_MODES:
        palette = (image.palette.mode, image.getpalette(None)) if image.palette else None
        parts = [image.mode, image.size, image.tobytes(), palette, image.info.get("transparency")]
        return blob(ValueType("nested", mode="pil"), dumps(parts))
    array = np.asarray(image)
    array = array.view(np.uint8) != 0 if image.mode == "1" else array  # Pillow's True is 255
    return Typed(ValueType("pil", array.dtype.name, array.ndim, image.mode), array)


def to_typed(value: Any) -> Typed:
    """A private copy of `value` as it will be stored. Raises DataError, with the cause, if it cannot be."""
    if type(value) is Typed:
        return value
    if is_tensor(value):
        typed = tensor_view(value)
        typed.array = typed.array.copy()
        return typed
    if isinstance(value, list):
        return _from_list(value)
    if value is None:
        return Typed(NULL, _NOTHING)
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise DataError("a masked array would lose its mask. Store .filled() and .mask as two columns")
        if value.dtype.kind in "USOT":
            return to_typed(value.tolist())
        return numbers("array", np.array(value, order="C"))
    if isinstance(value, bytes | bytearray | memoryview):
        return blob(BYTES, bytes(value))
    is_time = isinstance(value, datetime.datetime | datetime.timedelta)
    if is_time and (value != value or getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)):  # pandas's
        raise DataError(f"{value!r} does not fit Python's times. Use None for NaT, or NumPy's datetime64")
    for leaf, (kind, to_text, _) in _TEXTS.items():
        if isinstance(value, kind):
            return blob(STR._replace(leaf=leaf), to_text(value).encode("utf-8", "surrogatepass"))
    if isinstance(value, np.generic):
        return numbers("numpy", np.array(value))
    if isinstance(value, int | float | complex):
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise DataError(f"an integer of {value.bit_length()} bits does not fit in 64. Store it as text")
        return numbers("scalar", np.array(value.value if isinstance(value, enum.Enum) else value))
    if "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image):
        return _from_pil(value)
    name = type(value).__name__
    if isinstance(value, Mapping | tuple) or dataclasses.is_dataclass(value):
        raise DataError(f"it holds a {name}, where other rows hold one value. Give all rows the same structure")
    raise DataError(f"a value of type {name} cannot be stored. Convert it to numbers, text or bytes")


def freeze(value: Any) -> Any:
    """A copy that is safe from a source that refills one buffer for every item."""
    return value.copy() if type(value) is np.ndarray and value.dtype.kind in "biufc" else to_typed(value)


def as_tensor(array: Array, dtype: str) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor


def from_bytes(value_type: ValueType, data: bytes) -> Any:
    leaf = value_type.leaf
    if leaf in _TEXTS:
        return _TEXTS[leaf][2](data.decode("utf-8", "surrogatepass"))
    if leaf == "image":
        from h5press.format.images import decode_kept

        return as_tensor(decode_kept(data, value_type.mode), "")
    if leaf == "audio":
        from h5press.format.audio import decode_audio

        return as_tensor(decode_audio(data)[0], "")
    if leaf != "nested":
        return data
    if value_type.mode != "pil":
        return loads(data)
    from PIL import Image

    mode, size, pixels, palette, transparency = loads(data)
    image = Image.frombytes(mode, size, pixels)
    if palette:
        image.putpalette(palette[1], palette[0])
    if transparency is not None:
        image.info["transparency"] = transparency
    return image


def from_typed(typed: Typed) -> Any:
    leaf, dtype, array = typed.type.leaf, typed.type.dtype, typed.array
    if leaf in ("null", "empty"):
        return None if leaf == "null" else []
    if not typed.type.is_number:
        return from_bytes(typed.type, array.tobytes())
    if leaf == "tensor":
        return as_tensor(array, dtype)
    if leaf == "pil":
        from PIL import Image

        return Image.fromarray(array)
    array = as_numbers(array, dtype)
    return array.item() if leaf == "scalar" else array[()] if leaf == "numpy" else array


def dumps(value: Any) -> bytes:
    return nested.dumps(value, to_typed)


def loads(data: bytes) -> Any:
    return nested.loads(data, from_typed)
