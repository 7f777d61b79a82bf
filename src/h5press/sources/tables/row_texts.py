"""A text for each row of Arrow's columns, which changes when its content does."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from h5press.format.nested import PLAIN
from h5press.format.values import dumps
from h5press.sources.base import hash_texts
from h5press.sources.tables.arrow_cells import NumberLists, hash_cells, python_values
from h5press.storage.files import Array

_PLAIN_TYPES = (pa.int64(), pa.float64(), pa.bool_(), pa.string(), pa.large_string())
_IS_ESCAPED = r"[^ !#-\[\]-~]"
_FIXED_FLOATS = 1e-4, 1e10  # both Python and Arrow write those between without an exponent


def row_hashes(columns: list[Any]) -> Array:
    """Of the rows' texts. Arrow writes them where all columns are plain values."""
    if not columns or not all(isinstance(c, pa.Array) and c.type in _PLAIN_TYPES for c in columns):
        return hash_texts(row_texts(list(map(python_values, columns))))
    rows = pc.binary_join_element_wise(*map(_fields, columns), _text(","))
    return hash_cells(_between("[", rows, "]"))


def _text(text: str) -> Any:
    return pa.scalar(text, pa.large_string())


def _between(before: str, texts: Any, after: str) -> Any:
    return pc.binary_join_element_wise(_text(before), texts, _text(after), _text(""))


def _fields(column: Any) -> Any:
    """Python writes the cells that Arrow would write otherwise."""
    texts, is_odd = column.cast(pa.large_string()), None
    if column.type == pa.float64():
        sizes = np.abs(column.fill_null(1).to_numpy())
        is_odd = pa.array(~(((sizes >= _FIXED_FLOATS[0]) & (sizes < _FIXED_FLOATS[1])) | (sizes == 0)))
        texts = pc.if_else(pc.equal(pc.floor(column), column), _between("", texts, ".0"), texts)
    elif column.type in (pa.string(), pa.large_string()):
        is_odd, texts = pc.match_substring_regex(texts, _IS_ESCAPED).fill_null(False), _between('"', texts, '"')
    if is_odd is not None and is_odd.true_count:
        written = _listed(python_values(column.filter(is_odd)))
        texts = pc.replace_with_mask(texts, is_odd, pa.array(written, pa.large_string()))
    return texts.fill_null("null")


def _listed(cells: list[Any]) -> list[str]:
    listed = json.dumps(cells, ensure_ascii=False, separators=("\n", ""))[1:-1]
    return listed.encode("utf-8", "surrogatepass").decode("latin-1").split("\n")


def row_texts(columns: list[Any]) -> list[str]:
    """Each row as a nested value. Splits and seeds depend on these texts, so they must never change."""
    return _texts_by_column(columns) or [dumps(list(row)).decode("latin-1") for row in zip(*columns)]


def _texts_by_column(columns: list[Any]) -> list[str] | None:
    """The same texts, with no Python call for each cell. None if a column is not plain values or numbers."""
    fields: list[list[str]] = []
    tails: list[list[str]] = []
    at: Any = 0
    for cells in columns:
        if isinstance(cells, list):
            if not PLAIN.issuperset(map(type, cells)):
                return None
            fields.append(_listed(cells))
            continue
        if not (is_lists := isinstance(cells, NumberLists)) and cells.dtype.kind not in "iuf":
            return None
        values, offsets = (cells.values, cells.offsets) if is_lists else (cells, np.arange(len(cells) + 1))
        lengths, bounds = np.diff(offsets), (offsets * values.itemsize).tolist()
        head = f'{{"$":"{"array" if is_lists else "numpy"}","dtype":"{values.dtype.name}","mode":"","shape":['
        places = list(zip(lengths.tolist(), np.broadcast_to(at, len(cells)).tolist()))
        known = {(size, start): f'{head}{size if is_lists else ""}],"at":{start}}}' for size, start in set(places)}
        fields.append(list(map(known.__getitem__, places)))
        data = values.tobytes().decode("latin-1")
        tails.append([data[start:stop] for start, stop in zip(bounds, bounds[1:])])
        at = at + lengths * values.itemsize
    rows = map(",".join, zip(*fields))
    if not tails:
        return [f"[{row}]" for row in rows]
    return [f"[{row}]\0{tail}" if tail else f"[{row}]" for row, tail in zip(rows, map("".join, zip(*tails)))]
