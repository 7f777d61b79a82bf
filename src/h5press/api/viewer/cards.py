"""A row as a card: a field for each column, with text, pictures or a sound. Of a large cell only a part is read."""

import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from h5press.api.report import size_text
from h5press.api.viewer import pictures
from h5press.api.viewer.pictures import Picture
from h5press.errors import DataError
from h5press.format.arrays import LazyArray
from h5press.format.cells import Cells
from h5press.format.decode import to_rows
from h5press.format.images import Fit, decode_image, upright_size
from h5press.format.roles import role_of
from h5press.format.schema import Column
from h5press.format.table import Table
from h5press.format.types import as_numbers
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array

MOST_CHARACTERS = 10_000
_SMALL_CELL_BYTES, _PART_BYTES, _MOST_FILE_BYTES = 64 << 10, 4 << 20, 64 << 20
_MOST_NUMBERS, _MOST_TOKENS, _MOST_LISTED_CLASSES = 64, 2000, 100
_MOST_RATE = 24_000


@dataclass
class Field:
    """`is_partial` says that `text` is only the start of the value. `note` says what the value is."""

    name: str
    text: str = ""
    note: str = ""
    is_partial: bool = False
    is_tag: bool = False
    pictures: list[Picture] = field(default_factory=list)
    sound: str = ""

    def cut(self, most: int) -> str:
        return self.text[:most] + " […]" * (self.is_partial or len(self.text) > most)

    def in_short(self, most: int) -> str:
        return f"{self.cut(most)} ({self.note})" if self.text and self.note else self.cut(most) or self.note


class Card(NamedTuple):
    row: int
    fields: list[Field]


class _Cell:
    """`cells` is the whole of it, if that has been read."""

    def __init__(self, table: Table, column: Column, row: int, cells: Cells | None) -> None:
        self.table, self.column, self.row, self.role, self._cells = table, column, row, role_of(column), cells
        shapes, present = (cells.shapes, cells.present) if cells else table.outline(column.name, range(row, row + 1))
        self.shape: tuple[int, ...] = shapes if isinstance(shapes, tuple) else tuple(shapes[0].tolist())
        self.is_there = column.type.leaf != "null" and (present is None or bool(present[0]))
        self.size = math.prod(self.shape)

    @property
    def cells(self) -> Cells:
        self._cells = self._cells or self.table.read([self.column.name], range(self.row, self.row + 1))[0]
        return self._cells

    def flat(self, start: int, stop: int) -> Array:
        stop = min(stop, self.size)
        place = None if self._cells or stop - start == self.size else self.table.place_of(self.column.name, self.row)
        values = place[0].flat(place[1] + start, place[1] + stop) if place else self.cells.values[start:stop]
        return as_numbers(values, self.column.type.dtype)

    def array(self) -> Any:
        """The cell, or a slab from the middle of a large one."""
        if self.column.whole:
            return LazyArray(self.table.file, self.column.path)
        most, shape, start = 8 * _PART_BYTES // self.column.type.storage.itemsize, list(self.shape), 0
        for axis in range(len(shape) - 1):
            if math.prod(shape) > most:
                step = math.prod(shape[axis + 1 :])
                kept = max(1, most // step)
                start, shape[axis] = start + (shape[axis] - kept) // 2 * step, kept
        return self.flat(start, start + math.prod(shape)).reshape(shape)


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
            cells = {c.name: _Cell(self.table, c, rows[position], own.get(c.name)) for c in columns}
            return Card(rows[position], [self._field(cell, cells) for cell in cells.values()])

        return list(map(card, range(len(rows))))

    @cached_property
    def _tokenizer(self) -> Any:
        from h5press.api.viewer.tokens import tokenizer_at_hand

        return tokenizer_at_hand(self.table) if self.table.manifest else None

    def _field(self, cell: _Cell, row: dict[str, _Cell]) -> Field:
        name, kind = cell.column.name, cell.column.type
        if not cell.is_there:
            return Field(name, note="None")
        try:
            if cell.role == "audio" and (sound := self._sound(cell, row)):
                return sound
            has_pixels = kind.leaf == "image" or (kind.is_number and kind.ndim >= 2 and "complex" not in kind.dtype)
            if has_pixels and (drawn := self._drawn(cell, row)):
                return drawn
            return self._numbers(cell) if kind.is_number else _text(cell)
        except DataError as error:
            return Field(name, note=f"{kind.leaf}, which cannot be shown: {error}")

    def _numbers(self, cell: _Cell) -> Field:
        name, kind, classes = cell.column.name, cell.column.type, self.table.classes.get(cell.column.name)
        if classes and "int" in kind.dtype and kind.ndim <= 1:
            numbers = cell.flat(0, _MOST_LISTED_CLASSES).tolist()
            text = ", ".join(classes[number] if 0 <= number < len(classes) else str(number) for number in numbers)
            return Field(name, text, "" if numbers else "no classes", cell.size > len(numbers), not kind.ndim)
        if not kind.ndim:
            return Field(name, str(cell.flat(0, 1)[0]))
        is_tokens = cell.role == "tokens" or (name == "labels" and "input_ids" in self.names and "int" in kind.dtype)
        note = f"{cell.size:,} tokens" if is_tokens else f"{kind.dtype}, {' × '.join(map(str, cell.shape))}"
        if is_tokens and kind.ndim == 1 and self._tokenizer:
            tokens = cell.flat(0, _MOST_TOKENS)
            known = tokens[(tokens >= 0) & (tokens < 1 << 32)].tolist()
            note += f", of which {len(known):,} count" * (len(known) < len(tokens) == cell.size)
            return Field(name, self._tokenizer.decode(known, skip_special_tokens=False), note, cell.size > len(tokens))
        values = cell.flat(0, _MOST_NUMBERS)
        texts = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values.tolist()]
        width = cell.shape[-1] if kind.ndim > 1 and cell.size else _MOST_NUMBERS
        lines = (", ".join(texts[start : start + width]) for start in range(0, len(texts), width))
        return Field(name, "\n".join(lines), note, cell.size > len(values))

    def _pixels(self, cell: _Cell) -> tuple[Any, tuple[int, int]]:
        """Perhaps fewer than it has, with its true width and height."""
        if cell.column.type.leaf != "image":
            pixels = cell.array()
            height, width = cell.shape[1:3] if len(cell.shape) == 3 and cell.shape[0] <= 4 else cell.shape[:2]
            return pixels, (width, height)
        if cell.size > _MOST_FILE_BYTES:
            raise DataError(f"it has {size_text(cell.size)}")
        data = cell.flat(0, cell.size).tobytes()
        height, width, _ = upright_size(data)
        shorter = max(1, round(self.side * min(height, width) / max(height, width)))
        fit = Fit(shorter, crops=False) if shorter < min(height, width) else None
        mode, _, depth = cell.column.type.mode.partition(":")
        return decode_image(data, mode, int(depth) if depth else None, fit) if self.side else None, (width, height)

    def _drawn(self, cell: _Cell, row: dict[str, _Cell]) -> Field | None:
        name, kind = cell.column.name, cell.column.type
        is_picture = kind.leaf == "image" or (cell.role in ("image", "mask") and pictures.is_one_image(cell.shape))
        if not cell.size or not (is_picture or pictures.has_planes(cell.shape)) or "[" in kind.dtype:
            return None
        if not is_picture or cell.column.whole:
            note = f"{kind.dtype}, {' × '.join(map(str, cell.shape))}"
            if not self.side:
                return Field(name, note=note)
            array = cell.array()
            note += f". Shown from the {' × '.join(map(str, array.shape))} in its middle" * (array.shape != cell.shape)
            return Field(name, note=note, pictures=pictures.pictures_of(array, self.side, cell.role == "mask"))
        pixels, (width, height) = self._pixels(cell)
        found = Field(name, note=f"{width} × {height} pixels")
        if not self.side:
            return found
        if cell.role == "mask":
            photo = next((other for other in row.values() if other.role == "image" and _is_picture(other)), None)
            under = photo and self._pixels(photo)
            image = pictures.as_image(under[0], self.side) if under and under[1] == (width, height) else None
            return replace(found, pictures=[pictures.picture_of(pictures.with_mask(image, pixels, self.side))])
        image = pictures.as_image(pixels, self.side)
        if cell is next(other for other in row.values() if other.role == "image"):
            labels = next((other for other in row.values() if other.role == "labels" and other.is_there), None)
            numbers = labels.flat(0, labels.size).astype(np.int64).tolist() if labels else []
            classes = self.table.classes.get(labels.column.name, []) if labels else []
            for boxes in (other for other in row.values() if other.role == "boxes" and other.is_there):
                corners = boxes.flat(0, boxes.size).reshape(-1, 4) * (image.width / width)
                pictures.draw_boxes(image, corners, numbers, classes)
        return replace(found, pictures=[pictures.picture_of(image)])

    def _sound(self, cell: _Cell, row: dict[str, _Cell]) -> Field | None:
        """None for numbers whose rate is not known."""
        from h5press.format.audio import audio_shape, decode_start

        name = cell.column.name
        if cell.column.type.leaf == "audio":
            data = cell.flat(0, _PART_BYTES).tobytes()
            sound, rate = decode_start(data, self.seconds)
            is_whole = len(data) == cell.size
            channels, frames = audio_shape(data) if is_whole else self.table.decoded_shapes(name)[cell.row].tolist()
        else:
            stated = row.get(f"{name}_sample_rate") or row.get(find_column("sample_rate", list(row)) or "")
            if not (stated and stated.is_there and stated.column.type.is_number and stated.size == 1):
                return None
            (channels, frames), rate = (1, *cell.shape)[-2:], int(np.nan_to_num(stated.flat(0, 1)[0]))
            if not (1000 <= rate <= 768_000 and cell.size):
                return None
            kept = min(frames, int(self.seconds * rate))
            sound = np.array([cell.flat(n * frames, n * frames + kept) for n in range(channels)], np.float32)
            sound /= 32768 if "int" in cell.column.type.dtype else 1
        seconds = frames / rate
        duration = f"{seconds:.3g} s" if seconds < 60 else f"{int(seconds // 60)} min {int(seconds % 60)} s"
        note = f"{duration}, {rate:,} Hz, {'mono' if channels == 1 else f'{channels} channels'}"
        if not sound.size:
            return Field(name, note=note)
        note += f". The first {self.seconds:.0f} s play" * (sound.shape[1] < frames and seconds > self.seconds)
        return Field(name, note=note, sound=_playable(sound, rate))


def _is_picture(cell: _Cell) -> bool:
    return cell.is_there and cell.size > 0 and (cell.column.type.leaf == "image" or pictures.is_one_image(cell.shape))


def _largest_bytes(column: Column) -> int:
    return math.prod(column.max_shape) * column.type.storage.itemsize


def _playable(sound: Array, rate: int) -> str:
    import soundfile
    import soxr

    mono, buffer = np.nan_to_num(sound.mean(axis=0)), io.BytesIO()
    if rate > _MOST_RATE:
        mono, rate = soxr.resample(mono, rate, _MOST_RATE, "LQ"), _MOST_RATE
    soundfile.write(buffer, mono.clip(-1, 1), rate, "PCM_16", format="WAV")
    return pictures.data_address("audio/wav", buffer.getvalue())


def _text(cell: _Cell) -> Field:
    name, leaf = cell.column.name, cell.column.type.leaf
    if leaf == "bytes":
        return Field(name, cell.flat(0, 32).tobytes().hex(" "), size_text(cell.size), cell.size > 32)
    if leaf == "str":
        data = cell.flat(0, 4 * MOST_CHARACTERS).tobytes()
        text, is_partial = data.decode(errors="ignore"), len(data) < cell.size
    elif cell.size > _PART_BYTES:
        return Field(name, note=f"{cell.column.type}, {size_text(cell.size)}")
    else:
        (value,), is_partial = to_rows(cell.cells), False
        text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True) if leaf == "nested" else str(value)
    is_partial |= len(text) > MOST_CHARACTERS
    note = size_text(cell.size) if is_partial else "" if text else "empty"
    return Field(name, text[:MOST_CHARACTERS], note, is_partial, name.strip().casefold() == "split" and len(text) < 40)
