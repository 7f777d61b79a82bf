"""The bytes that a file of some rows would hold, made from their cells as they are asked for."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5press.format.cells import Cells, Profile
from h5press.format.readable import Outline, Readable
from h5press.format.schema import Column, Schema
from h5press.storage.files import Array

SPAN_BYTES = 16 << 20
_MOST_SPAN_ROWS = 1 << 20


class Span(NamedTuple):
    """Rows of one column that are read together, and the number of values before them."""

    start: int
    stop: int
    element: int


class Stretch(NamedTuple):
    """Bytes of one stream, and what they must hash to, if that is known."""

    column: str
    role: str
    start: int
    stop: int
    hash: str | None = None


def cut_by_size(sizes: Array, limit: int = SPAN_BYTES) -> list[tuple[int, int]]:
    """Ranges of consecutive entries whose sizes add up to about `limit`."""
    ends = np.cumsum(sizes, dtype=np.int64)
    edges = [0]
    while edges[-1] < len(ends):
        before = ends[edges[-1] - 1] if edges[-1] else 0
        edges.append(max(edges[-1] + 1, int(np.searchsorted(ends, before + limit, "right"))))
    return list(zip(edges, edges[1:]))


def in_tasks(stretches: list[Stretch], limit: int = SPAN_BYTES) -> list[list[Stretch]]:
    sizes = np.array([stretch.stop - stretch.start for stretch in stretches])
    return [stretches[first:last] for first, last in cut_by_size(sizes, limit)]


def windows(length: int) -> Iterator[range]:
    """Few enough rows to hold their shapes in memory."""
    return (range(start, min(start + _MOST_SPAN_ROWS, length)) for start in range(0, length, _MOST_SPAN_ROWS))


def _profiles(rows: Readable, name: str, edges: Sequence[int] | None) -> Iterator[Profile]:
    value_type = rows.schema.columns[name].type
    for window in map(range, edges, edges[1:]) if edges else windows(rows.length):
        outline, most = rows.outline(name, window), SPAN_BYTES // value_type.storage.itemsize
        if edges:
            cuts = [(0, len(window))]
        elif isinstance(outline.shapes, tuple):
            step = max(1, most // max(1, math.prod(outline.shapes)))
            cuts = [(at, min(at + step, len(window))) for at in range(0, len(window), step)]
        else:
            cuts = cut_by_size(outline.lengths(len(window)), most)
        yield from (Profile.of(value_type, b - a, *outline.part(slice(a, b))) for a, b in cuts)


class Streams:
    """`profiles` cut each column into spans. For a volume they count planes, and not rows."""

    def __init__(self, rows: Readable, schema: Schema, profiles: dict[str, list[Profile]]) -> None:
        self.rows, self.schema = rows, schema
        self.spans: dict[str, list[Span]] = {name: [] for name in profiles}
        for name, spans in self.spans.items():
            row = element = 0
            for profile in profiles[name]:
                spans.append(Span(row, row + profile.count, element))
                row, element = row + profile.count, element + profile.size

    @staticmethod
    def of(rows: Readable, edges: Sequence[int] | None = None) -> Streams:
        """Only the structure and the types come from their schema. `edges` are the rows at which to cut."""
        profiles = {name: list(_profiles(rows, name, edges)) for name in rows.schema.columns}
        return Streams(rows, Schema.of(rows.schema.structure, profiles), profiles)

    def stretches(self, column: Column, role: str, unit: int = 1) -> Iterator[tuple[Span, Stretch]]:
        """What each span owns of a stream: every `unit` of bytes that starts within it."""
        spans, size = self.spans[column.name], column.streams[role].nbytes
        edges = [min(size, -(-column.position(role, span.start, span.element) // unit) * unit) for span in spans]
        for span, start, stop in zip(spans, edges, [*edges[1:], size]):
            if start < stop:
                yield span, Stretch(column.name, role, start, stop)


class StreamReader:
    """For one thread. It keeps the span that it read last, which the next stretch usually starts in."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self.schema = streams, streams.schema
        self._last: tuple[str, Span, Cells] | None = None

    def _cells(self, column: Column, span: Span, role: str) -> Cells:
        if self._last is None or self._last[:2] != (column.name, span):
            rows = range(span.start, span.stop)
            if role != "values":
                outline: Outline = self._streams.rows.outline(column.name, rows)
                return Cells(column.type, len(rows), np.empty(0, column.type.storage), *outline)
            self._last = None  # frees its memory for the next
            self._last = column.name, span, self._streams.rows.read([column.name], rows)[0]
        return self._last[2]

    def blocks(self, column: Column, role: str, start: int, stop: int) -> Iterator[Array]:
        spans = self._streams.spans[column.name]

        def position(span: Span) -> int:
            return column.position(role, span.start, span.element)

        first = bisect.bisect_right(spans, start, key=position) - 1
        for span in spans[first : bisect.bisect_left(spans, stop, key=position)]:
            data = Column.stream_bytes(role, self._cells(column, span, role), span.start, span.element)
            yield data[max(start - position(span), 0) : stop - position(span)]

    def stream_bytes(self, column: Column, role: str, start: int, stop: int) -> Array:
        """The blocks are let go as they are joined, since a slab of a volume may be hundreds of megabytes."""
        joined, filled = np.empty(stop - start, np.uint8), 0
        for data in self.blocks(column, role, start, stop):
            if len(data) == len(joined):
                return data
            joined[filled : filled + len(data)] = data
            filled += len(data)
        return joined[:filled]

    def blocks_to_write(self, column: Column, role: str, start: int, stop: int, is_chunked: bool) -> list[Array]:
        """Chunks are cut from one block."""
        if is_chunked:
            return [self.stream_bytes(column, role, start, stop)]
        return list(self.blocks(column, role, start, stop))
