"""The report and some rows as one HTML page, which needs no server and runs no script."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import batched, chain
from typing import Any

import jinja2

from h5press.api.report import sections
from h5press.api.viewer.cards import Card, CardMaker
from h5press.api.viewer.choosing import MOST_ROWS, typical_rows
from h5press.api.viewer.fields import Field
from h5press.api.viewer.pictures import has_planes, pictures_of
from h5press.errors import H5pressError
from h5press.format.arrays import LazyArray
from h5press.format.opening import open_pack
from h5press.format.roles import role_of
from h5press.format.table import Table
from h5press.storage.files import StrPath
from h5press.storage.threads import core_count, spread

_HEAD = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
_POLICY = "content=\"default-src 'none'; img-src data:;"
_CARD_BYTES, _SECONDS = 8_000_000, 1.0
_USUAL_ROWS, _FEWEST_ROWS, _MOST_COLUMNS, _MOST_FIELDS, _MOST_ARRAYS = 24, 4, 1000, 10_000, 24
_MASK_WORDS = ("mask", "label", "seg")
_SIDE, _MOST_SOUND_SECONDS, _SOUND_BYTES_A_SECOND = 320, 30, 64_000


def is_page(path: StrPath) -> bool:
    """Whether `as_html` wrote this file."""
    with open(path, "rb") as file:
        head = file.read(256).decode(errors="replace")
    return head.startswith(_HEAD) and _POLICY in head


def as_html(report: dict[str, Any], table: Table | None = None, rows: list[int] | None = None) -> str:
    """With `rows`, of `table`, the page shows those and not typical ones."""
    path, cards, left_out = report["path"], list[Card](), ""
    arrays = [found["name"] for found in report.get("datasets", ()) if has_planes(found.get("shape") or ())]
    if table is None and "columns" in report:
        table = open_pack(path)
    if table is not None and rows is None and table.manifest.get("volumes"):  # its rows are only the planes of those
        arrays = [column.path for column in table.schema.columns.values()]
    elif table is not None:
        arrays = []
        cards, left_out = _cards(table, rows)
    histograms = [
        (f"{column['name']}: {what}", column[key])
        for column in report.get("columns", ())[:50]
        for key, what in (("histogram", "values"), ("length_histogram", f"lengths, in {column['length_unit']}"))
        if key in column and not (key == "histogram" and "counts" in column)
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((files("h5press.api.viewer") / "page.html").read_text("utf-8"))
    return template.render(
        title=os.path.basename(os.path.normpath(path)),
        sections=sections(report),
        histograms=histograms,
        cards=cards,
        left_out=left_out,
        arrays=list(_arrays(path, arrays)),
    )


def _cards(table: Table, chosen: list[int] | None) -> tuple[list[Card], str]:
    """As many as fit the page. Typical rows also end when the time is up, and chosen ones do not."""
    names = list(table.schema.columns)[:_MOST_COLUMNS]
    rows = typical_rows(table, _USUAL_ROWS) if chosen is None else chosen
    wanted = rows[: min(MOST_ROWS, _MOST_FIELDS // len(names))]
    sounds = len(wanted) * sum(role_of(table.schema.columns[name]) == "audio" for name in names)
    seconds = min(_MOST_SOUND_SECONDS, max(1, _CARD_BYTES // _SOUND_BYTES_A_SECOND // max(1, sounds)))
    cards, size, deadline = list[Card](), 0, time.monotonic() + _SECONDS
    for card in _made_in_turn(CardMaker(table, names, _SIDE, seconds), wanted):
        size += sum(map(_bytes_on_page, card.fields))
        if size > _CARD_BYTES:
            break
        cards.append(card)
        if chosen is None and len(cards) >= _FEWEST_ROWS and time.monotonic() > deadline:
            break
    notes = []
    if len(cards) < len(rows):
        notes.append(f"{len(rows) - len(cards):,} more rows are left out. --rows and --where choose others.")
    if len(names) < len(table.schema.columns):
        notes.append(f"Only the first {len(names):,} columns are shown.")
    if chosen is None:
        cards.sort(key=lambda card: ([field.text for field in card.fields if field.is_tag], card.row))
    return cards, " ".join(notes) if rows else "No row matches."


def _made_in_turn(maker: CardMaker, rows: list[int]) -> Iterator[Card]:
    """The first alone, since it loads what all need, and then two at a time on each core."""
    yield from maker.cards(rows[:1])
    for pairs in batched(batched(rows[1:], 2, strict=False), core_count(), strict=False):
        yield from chain.from_iterable(spread(maker.cards, pairs))


def _bytes_on_page(field: Field) -> int:
    """At most: the text is there twice if it is cut, and each character may be escaped."""
    text = f"{field.name}{field.note}{field.text}{field.text[:300]}"
    escaped = len(text.encode(errors="backslashreplace")) + 4 * sum(map(text.count, "<>&\"'"))
    return 150 + escaped + len(field.sound) + sum(len(picture.address) + 100 for picture in field.pictures)


def _arrays(path: str, names: list[str]) -> Iterator[Field]:
    """Datasets that are images or volumes."""
    deadline = time.monotonic() + _SECONDS
    for name in names[:_MOST_ARRAYS]:
        with suppress(H5pressError):
            array = LazyArray(path, name)
            if array.dtype.kind in "biuf" and has_planes(array.shape) and time.monotonic() < deadline:
                note = f"{array.dtype}, {' × '.join(map(str, array.shape))}"
                is_mask = array.dtype.kind != "f" and any(word in name.lower() for word in _MASK_WORDS)
                yield Field(name, note=note, pictures=pictures_of(array, _SIDE, is_mask))
