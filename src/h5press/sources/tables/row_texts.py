"""A text for each row of Arrow's columns, which changes when its content does."""

import json
from typing import Any

import numpy as np

from h5press.format.nested import PLAIN
from h5press.format.values import dumps
from h5press.sources.tables.arrow_cells import NumberLists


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
            listed = json.dumps(cells, ensure_ascii=False, separators=("\n", ""))[1:-1]
            fields.append(listed.encode("utf-8", "surrogatepass").decode("latin-1").split("\n"))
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
