"""The keys of a table's rows, and the labels in its class columns. Splits and seeds depend on them."""

import ast
import os
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from h5press.errors import DataError
from h5press.format.nested import Typed
from h5press.format.values import dumps, from_typed
from h5press.sources.base import hash_numbers
from h5press.sources.classes import class_name
from h5press.sources.tables.arrow_cells import distinct, is_gap, python_values
from h5press.storage.files import Array

_ODD_SPELLINGS = ("\\", "//", "./", "/\n", ".\n", " \n", "\n ", "\n\n")


def _in_hex(hashes: Array) -> list[str]:
    return hashes.astype(">u8").tobytes().hex(" ", 8).split()


def content_identities(hashes: Array) -> Array:
    """A row without a key has the hash of its text as one."""
    return hash_numbers(hashes, in_hex=True)


def numbered(hashes: Array, identities: Array) -> Array:
    """The hashes of those keys, with their repeats numbered as by `numbered_repeats`."""
    ordered = np.sort(hashes)
    repeated = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    keys, seen = identities.copy(), Counter[str]()
    for row, key in zip(repeated.tolist(), _in_hex(hashes[repeated])):
        seen[key] += 1
        if seen[key] > 1:
            keys[row] = xxh3_64_intdigest(f"{key}\0{seen[key]}".encode())
    return keys


def keys_in(column: Any, hashes: Array) -> list[str]:
    cells = python_values(column)
    keys = cells if type(cells) is list and set(map(type, cells)) == {str} else list(map(_key_text, cells))
    return keys if all(keys) else [key or hashed for key, hashed in zip(keys, _in_hex(hashes))]


def spelled_alike(paths: list[str]) -> list[str]:
    """A file that is named in several ways has one key. Any other keeps its spelling, and so its split."""
    text = "\n".join(["", *paths, ""])
    if text.isascii() and "".join(paths).isprintable() and not any(map(text.__contains__, _ODD_SPELLINGS)):
        return paths
    plain = {
        path: os.path.normpath(unicodedata.normalize("NFC", path.strip()).replace("\\", "/")) for path in set(paths)
    }
    spellings = Counter(plain.values())
    return [plain[path] if spellings[plain[path]] > 1 else path for path in paths]


def _key_text(key: Any) -> str:
    if isinstance(key, dict) and key.keys() == {"bytes", "path"}:
        key = key["bytes"] or key["path"]
    if isinstance(key, bytes | list | dict | np.ndarray):
        return xxh3_64_hexdigest(key if isinstance(key, bytes) else dumps(key))
    if isinstance(key, float | np.floating):
        return "" if key != key else _label(float(key))
    return "" if key is None else str(key)


def labels_in(column: Any) -> tuple[list[str], Array]:
    """The label of each different cell, and which of them each row has."""
    with suppress(pa.ArrowNotImplementedError):
        if isinstance(column, pa.Array) and column.type != pa.null():
            cells, codes = distinct(column)
            return list(map(_label, cells)), codes
    places: dict[Any, int] = {}
    try:
        codes = np.array([places.setdefault(cell, len(places)) for cell in python_values(column)])
    except TypeError:
        raise DataError(
            "A class must be one name or number, not a list. For several, use the kind `classes`."
        ) from None
    return list(map(_label, places)), codes


def several_labels_in(column: Any) -> tuple[list[str], Array, Array]:
    """As `labels_in`, for the labels of all rows end to end, with the number that each row has."""
    rows = list(map(listed_labels, python_values(column)))
    labels, codes = labels_in([label for row in rows for label in row])
    return labels, codes.astype(np.int64), np.array(list(map(len, rows)), np.int64)


def listed_labels(cell: Any) -> list[Any]:
    """A list, or text such as `cat; dog` or `['cat', 'dog']`."""
    cell = from_typed(cell) if type(cell) is Typed else cell
    if not isinstance(cell, str):
        listed = cell.tolist() if hasattr(cell, "tolist") else cell
        return [label for label in (listed if isinstance(listed, list | tuple) else [listed]) if not is_gap(label)]
    if cell.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return listed_labels(ast.literal_eval(cell.strip()))
    separator = next((mark for mark in ";|" if mark in cell), ",")
    return [label for label in cell.split(separator) if label.strip()]


def _label(cell: Any) -> str:
    if is_gap(cell):
        return ""
    return class_name(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
