"""Values with no regular shape: JSON, then a NUL and the bytes of whatever JSON cannot hold."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from h5press.errors import DataError
from h5press.format.types import MOST_NESTING, ValueType, as_numbers
from h5press.storage.files import Array

PLAIN = frozenset({str, int, float, bool, type(None)})
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Typed:
    """A value as it will be stored: a type, and an array that nobody else can change."""

    __slots__ = ("array", "type")

    def __init__(self, value_type: ValueType, array: Array) -> None:
        self.type = value_type
        self.array = array


def dumps(value: Any, to_typed: Callable[[Any], Typed]) -> bytes:
    tail = bytearray()

    def plain(node: Any, depth: int) -> Any:
        if type(node) in PLAIN:
            return node
        if depth > MOST_NESTING:
            raise DataError(f"it is nested more than {MOST_NESTING} levels deep")
        if isinstance(node, list):
            return node if PLAIN.issuperset(map(type, node)) else [plain(item, depth + 1) for item in node]
        if isinstance(node, tuple):
            return {"$": "tuple", "items": [plain(item, depth + 1) for item in node]}
        if isinstance(node, Mapping):
            if all(type(key) is str and key != "$" for key in node):
                return {key: plain(item, depth + 1) for key, item in node.items()}
            return {"$": "dict", "items": [[plain(k, depth + 1), plain(v, depth + 1)] for k, v in node.items()]}
        typed, at = to_typed(node), len(tail)
        tail.extend(typed.array.tobytes())
        return {
            "$": typed.type.leaf,
            "dtype": typed.type.dtype,
            "mode": typed.type.mode,
            "shape": typed.array.shape,
            "at": at,
        }

    text = _to_json(plain(value, 0)).encode("utf-8", "surrogatepass")
    return text + b"\0" + tail if tail else text


def loads(data: bytes, from_typed: Callable[[Typed], Any]) -> Any:
    text, _, tail = data.partition(b"\0")

    def restore(node: dict[str, Any]) -> Any:
        tag = node.get("$")
        if tag is None:
            return node
        if tag in ("tuple", "dict"):
            return tuple(node["items"]) if tag == "tuple" else dict(node["items"])
        value_type = ValueType(tag, node["dtype"], len(node["shape"]), node["mode"])
        array = np.frombuffer(tail, value_type.storage, math.prod(node["shape"]), node["at"])
        return from_typed(Typed(value_type, array.reshape(node["shape"]).copy()))

    return json.loads(text.decode("utf-8", "surrogatepass"), object_hook=restore if b'"$"' in text else None)


def has_nan(data: bytes) -> bool:
    """Whether any number in it is NaN. Most values are seen to have none without being parsed."""

    def search(node: Any) -> bool:
        if isinstance(node, Typed):
            return node.type.is_number and bool(np.isnan(as_numbers(node.array, node.type.dtype)).any())
        if isinstance(node, list | tuple | dict):
            return any(map(search, node.values() if isinstance(node, dict) else node))
        return isinstance(node, float) and math.isnan(node)

    return (b"NaN" in data or b"\0" in data) and search(loads(data, lambda typed: typed))
