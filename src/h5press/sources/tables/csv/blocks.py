"""Lets Arrow parse a block of a CSV file, where it is shown that the careful parser would give the same."""

import codecs
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from h5press.sources.tables.csv.dialect import SELDOM_QUOTED
from h5press.sources.tables.csv.head import Head
from h5press.sources.tables.text import has_lone_returns, line_feeds
from h5press.storage.files import Array

_QUOTE = ord('"')
_LAST_SPACE = 0x3000


class Plain(NamedTuple):
    """`lines` are those on which the rows start, counted from 0."""

    columns: list[Any]
    lines: range | Array
    line_count: int


def last_row_end(data: bytes) -> int:
    """If the quotes are regular, a line feed ends a row where an even number of them comes before it."""
    end = data.rfind(b"\n") + 1
    if data.find(b'"', 0, end) < 0:
        return end
    quotes = np.count_nonzero(np.frombuffer(data, np.uint8, end) == _QUOTE)
    while quotes % 2:
        end, later = data.rfind(b"\n", 0, data.rfind(b'"', 0, end)) + 1, end
        quotes -= data.count(b'"', end, later)
    return end


def regular_quotes(block: bytes, delimiter: str) -> Array | None:
    """Where they are. None unless each opens a cell, closes one or is doubled, for then its end is in doubt."""
    if b'"' not in block:
        return np.empty(0, np.int64)
    data, is_edge = np.frombuffer(block, np.uint8), np.zeros(256, bool)
    quotes, is_edge[list(f'{delimiter}"\r\n'.encode())] = np.flatnonzero(data == _QUOTE), True
    is_regular = is_edge.take(data.take(quotes[::2] - 1)).all() and is_edge.take(data.take(quotes[1::2] + 1)).all()
    if not is_regular or delimiter not in SELDOM_QUOTED:
        return quotes if is_regular else None
    breaks = np.flatnonzero((data == ord(delimiter)) | (data == ord("\n")) | (data == ord("\r")))
    return None if (quotes.searchsorted(breaks) % 2).any() else quotes  # it might be a stray one


@cache
def _spaces() -> str:
    return "".join(filter(str.isspace, map(chr, range(_LAST_SPACE + 1))))


def _has_blank_row(columns: list[Any]) -> bool:
    rows = None
    for column in columns:
        lengths = pc.binary_length(pc.utf8_ltrim(column if rows is None else column.take(rows), _spaces())).to_numpy()
        rows = np.flatnonzero(lengths == 0) if rows is None else rows[lengths == 0]
        if not len(rows):
            return False
    return True


def parse_plain(block: bytes, quotes: Array, head: Head) -> Plain | None:
    """None if it has rows that are blank, of another width or a header, or anything else that takes care."""
    if block.startswith(codecs.BOM_UTF8) or has_lone_returns(block):
        return None
    names = list(map(str, range(len(head.names))))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=head.delimiter, newlines_in_values=len(quotes) > 0),
            pyarrow.csv.ConvertOptions(check_utf8=not block.isascii(), column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    if not len(table) or _has_blank_row(columns) or (head.repeated and _has_row(columns, head.repeated)):
        return None
    line_count = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    lines = range(line_count) if line_count == len(table) else _row_lines(block, quotes)
    return Plain(columns, lines, int(line_count)) if len(lines) == len(table) else None


def _has_row(columns: list[Any], row: list[str]) -> bool:
    found = pc.equal(columns[0], row[0])
    for column, cell in zip(columns[1:], row[1:]) if found.true_count else ():
        found = pc.and_(found, pc.equal(column, cell))
    return bool(found.true_count)


def _row_lines(block: bytes, quotes: Array) -> Array:
    """Where cells have line breaks, or lines are empty."""
    feeds = line_feeds(block)
    lines = np.r_[0, np.flatnonzero(quotes.searchsorted(feeds) % 2 == 0)[:-1] + 1]
    first = np.frombuffer(block, np.uint8).take(np.r_[0, feeds + 1].take(lines))
    filled: Array = lines[(first != ord("\n")) & (first != ord("\r"))]
    return filled
