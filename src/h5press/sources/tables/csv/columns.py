"""Finds and converts the types of whole columns of text. `ColumnType` decides, from a few cells that stand for all."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from h5press.sources.tables.arrow_cells import buffers_of, distinct
from h5press.sources.tables.csv.types import MISSING, ColumnType, convert_cells
from h5press.storage.files import Array

_PLAIN_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?"
_EXACT_BELOW = 1e15
_FIRST_CELLS = 16


class Numbers(NamedTuple):
    """Cells that are all plain numbers or missing. `texts` are kept unless the numbers give them back.

    `samples` are the rows whose cells show all that matters of the others.
    """

    values: Any
    texts: Any
    samples: list[int]

    @property
    def type(self) -> Any:
        return self.values.type

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + (0 if self.texts is None else self.texts.nbytes))


def _has_leading_zeros(data: Array, bounds: Array) -> bool:
    """As in 007, and in -0, which an integer cannot hold."""
    starts, stops = bounds[:-1], bounds[1:]
    is_negative = (first := data.take(starts, mode="clip")) == ord("-")
    if is_negative.any():
        first = data.take(starts := starts + is_negative, mode="clip")
    rows = np.flatnonzero((first == ord("0")) & (starts < stops))
    after = starts.take(rows) + 1
    is_last = after == stops.take(rows)
    return bool(np.where(is_last, is_negative.take(rows), data.take(after, mode="clip") - np.uint8(48) < 10).any())


def plain_numbers(texts: Any, delimiter: str) -> Numbers | None:
    if (first := texts[0].as_py()) not in MISSING and not re.fullmatch(_PLAIN_NUMBER, first):
        return None
    (data, bounds), cells = buffers_of(texts), texts
    has_letters = (data - np.uint8(ord("-"))).max(initial=0) > ord("9") - ord("-")
    if has_letters or (bounds[1:] == bounds[:-1]).any():
        cells = pc.if_else(pc.is_in(texts, pa.array(MISSING)), None, texts)
        if cells.null_count == len(cells):
            return Numbers(pa.nulls(len(cells), pa.int64()), texts, [])
        data, bounds = buffers_of(cells)
        has_letters = (data - np.uint8(ord("-"))).max(initial=0) > ord("9") - ord("-")
    if (has_letters and pc.match_substring_regex(cells, f"^{_PLAIN_NUMBER}$").false_count) or _has_leading_zeros(
        data, bounds
    ):
        return None
    marks = [found for mark in b".eE"[: 3 if has_letters else 1] if (found := data == mark).any()]
    if marks and delimiter == ";":  # where every cell may show whether the mark is for thousands
        return None
    with suppress(pa.ArrowInvalid):
        values = cells.cast(pa.float64() if marks else pa.int64())
        numbers = (values.fill_null(0) if values.null_count else values).to_numpy()
        extremes = [int(numbers.argmin()), int(numbers.argmax())]
        if not marks or np.abs(numbers[extremes]).max() < _EXACT_BELOW:
            marked = [int(bounds.searchsorted(found.argmax(), "right")) - 1 for found in marks]
            samples = sorted(
                {pc.index(values.is_valid(), True).as_py() if values.null_count else 0, *extremes, *marked}
            )
            return Numbers(values, texts if marks or values.null_count else None, samples)
    return None


def texts_of(column: Any, rows: slice) -> Any:
    if not isinstance(column, Numbers):
        return column[rows]
    return column.values[rows].cast(pa.string()) if column.texts is None else column.texts[rows]


def see(found: ColumnType, column: Any, where: str, lines: Sequence[int] | Array) -> None:
    if found.is_text:
        return
    if isinstance(column, Numbers):
        source = column.values if column.texts is None else column.texts
        cells = [str(source[row].as_py()) for row in column.samples]
        return found.see(cells, where, [lines[row] for row in column.samples])
    found.see(column[:_FIRST_CELLS].to_pylist(), where, list(lines[:_FIRST_CELLS]))
    if not found.is_text and len(column) > _FIRST_CELLS:
        cells, codes = distinct(column)
        first_rows = np.maximum.accumulate(codes).searchsorted(np.arange(len(cells)))
        found.see(cells, where, [lines[row] for row in first_rows.tolist()])


def converted(column: Any, rows: slice, kind: str) -> Any:
    if isinstance(column, Numbers) and kind in ("int", "float", "decimal comma"):
        values = column.values[rows]
        return values if kind == "int" or values.type == pa.float64() else values.cast(pa.float64())
    texts = texts_of(column, rows)
    if kind == "text":
        return texts
    cells, codes = distinct(texts)
    values = convert_cells(cells, kind)
    try:
        return pa.array(values).take(codes)
    except OverflowError:  # beyond int64
        return list(map(values.__getitem__, codes.tolist()))
