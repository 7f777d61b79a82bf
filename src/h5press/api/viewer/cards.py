"""A row as a card: a field for each column, with text, pictures or a sound."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from h5press.api.report import size_text
from h5press.api.viewer.fields import Cell, Field
from h5press.api.viewer.images import image_field
from h5press.api.viewer.sounds import sound_field
from h5press.errors import DataError
from h5press.format.decode import to_rows
from h5press.format.schema import Column
from h5press.format.table import Table

MOST_CHARACTERS = 10_000
_SMALL_CELL_BYTES, _MOST_VALUE_BYTES = 64 << 10, 4 << 20
_MOST_NUMBERS, _MOST_TOKENS, _MOST_LISTED_CLASSES = 64, 2000, 100


class Card(NamedTuple):
    row: int
    fields: list[Field]


@dataclass
class CardMaker:
    """Pictures have `side` pixels along their longer side, and sounds last `seconds`. Either may be 0, for none."""

    table: Table
    names: Sequence[str]
    side: int = 0
    seconds: float = 0

    def cards(self, rows: Sequence[int]) -> list[Card]:
        columns = [self.table.schema.columns[name] for name in self.names]
        small = [c.name for c in columns if _largest_bytes(c) <= _SMALL_CELL_BYTES]
        read = dict(zip(small, self.table.read(small, np.array(rows, np.int64)))) if rows else {}

        def card(position: int) -> Card:
            own = {name: cells.slice(range(position, position + 1)) for name, cells in read.items()}
            cells = {c.name: Cell(self.table, c, rows[position], own.get(c.name)) for c in columns}
            return Card(rows[position], [self._field(cell, cells) for cell in cells.values()])

        return list(map(card, range(len(rows))))

    @cached_property
    def _tokenizer(self) -> Any:
        from h5press.api.viewer.tokens import tokenizer_at_hand

        return tokenizer_at_hand(self.table) if self.table.manifest else None

    def _field(self, cell: Cell, row: dict[str, Cell]) -> Field:
        name, kind = cell.column.name, cell.column.type
        if not cell.is_there:
            return Field(name, note="None")
        try:
            found = sound_field(cell, row, self.seconds) if cell.role == "audio" else image_field(cell, row, self.side)
            return found or (self._numbers(cell) if kind.is_number else _text(cell))
        except DataError as error:
            return Field(name, note=f"{kind.leaf}, which cannot be shown: {error}")

    def _numbers(self, cell: Cell) -> Field:
        name, kind, classes = cell.column.name, cell.column.type, self.table.classes.get(cell.column.name)
        if classes and "int" in kind.dtype and kind.ndim <= 1:
            numbers = cell.flat(0, _MOST_LISTED_CLASSES).tolist()
            text = ", ".join(classes[number] if 0 <= number < len(classes) else str(number) for number in numbers)
            return Field(name, text, "" if numbers else "no classes", cell.size > len(numbers), not kind.ndim)
        if not kind.ndim:
            return Field(name, str(cell.flat(0, 1)[0]))
        is_tokens = cell.role == "tokens" or (name == "labels" and "input_ids" in self.names and "int" in kind.dtype)
        note = f"{cell.size:,} tokens" if is_tokens else cell.form
        if is_tokens and kind.ndim == 1 and self._tokenizer:
            tokens = cell.flat(0, _MOST_TOKENS)
            known = tokens[(tokens >= 0) & (tokens < 1 << 32)].tolist()
            if len(known) < len(tokens) == cell.size:  # as among labels
                note += f", of which {len(known):,} count"
            return Field(name, self._tokenizer.decode(known, skip_special_tokens=False), note, cell.size > len(tokens))
        values = cell.flat(0, _MOST_NUMBERS)
        texts = list(map(str, values))
        width = cell.shape[-1] if kind.ndim > 1 and cell.size else _MOST_NUMBERS
        lines = (", ".join(texts[start : start + width]) for start in range(0, len(texts), width))
        return Field(name, "\n".join(lines), note, cell.size > len(values))


def _largest_bytes(column: Column) -> int:
    return math.prod(column.max_shape) * column.type.storage.itemsize


def _text(cell: Cell) -> Field:
    name, leaf = cell.column.name, cell.column.type.leaf
    if leaf == "bytes":
        return Field(name, cell.flat(0, 32).tobytes().hex(" "), size_text(cell.size), cell.size > 32)
    if leaf == "str":
        data = cell.flat(0, 4 * MOST_CHARACTERS).tobytes()
        text, is_partial = data.decode(errors="ignore"), len(data) < cell.size
    elif cell.size > _MOST_VALUE_BYTES:
        return Field(name, note=f"{cell.column.type}, {size_text(cell.size)}")
    else:
        (value,), is_partial = to_rows(cell.cells), False
        text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True) if leaf == "nested" else str(value)
    is_partial |= len(text) > MOST_CHARACTERS
    note = size_text(cell.size) if is_partial else "" if text else "empty"
    return Field(name, text[:MOST_CHARACTERS], note, is_partial, name.strip().casefold() == "split" and len(text) < 40)
