"""Runs of rows in several parts, as one table: a folder pack, a glob of packs, or the rows of a pack being made."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from h5press.errors import DataError, is_url
from h5press.format.cells import Cells
from h5press.format.encode import CellError, convert
from h5press.format.gather import Gatherer, Located
from h5press.format.readable import Direct, Outline, Readable, Rows, positions
from h5press.format.schema import Column, Schema
from h5press.format.table import Pack
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array, pool_capacity
from h5press.storage.hashes import expand
from h5press.storage.maps import JoinedMap
from h5press.storage.memory import Memory, shared_map
from h5press.storage.remote.pages import Arrival, arrived
from h5press.storage.threads import overlap, spread

_LOOKUP_BITS = 18
_LONG_RUN = 64  # shorter ones are quicker to gather than to read one by one
_THREADED_BYTES = 12 << 10  # from each part, on average


class ConversionError(DataError):
    """A cell cannot be given its column's type. `row` counts from the start of the runs."""

    def __init__(self, message: str, column: str, row: int, cause: str) -> None:
        super().__init__(message, column, row, cause)
        self.column, self.row, self.cause = column, row, cause

    def __str__(self) -> str:
        return str(self.args[0])


def whole_runs(parts: Sequence[Readable]) -> Array:
    """The parts, end to end."""
    return np.array([(number, 0, part.length) for number, part in enumerate(parts)], np.int64).reshape(-1, 3)


def grouped(numbers: Array) -> list[Array]:
    """The positions of each number that occurs, from the lowest."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(numbers) else []


def flatten(parts: Sequence[Readable], runs: Array) -> tuple[list[Readable], Array]:
    """The same rows as the fewest runs, in parts that are used, and are not runs themselves."""
    leaves: list[Readable] = []
    inner = []
    for part in parts:
        own, own_runs = flatten(part.parts, part.runs) if isinstance(part, Runs) else ([part], whole_runs([part]))
        inner.append(own_runs + np.array([len(leaves), 0, 0]))
        leaves += own
    runs, table = runs[runs[:, 2] > 0], np.concatenate(inner)
    if not len(runs):
        return [], runs
    edges = np.r_[0, np.cumsum(table[:, 2])]
    starts = np.cumsum([0, *(part.length for part in parts)])[runs[:, 0]] + runs[:, 1]
    first, stops = np.searchsorted(edges, starts, "right") - 1, starts + runs[:, 2]
    crossed = np.searchsorted(edges, stops) - first
    at = expand(first, crossed)
    run_starts, run_stops = np.repeat(starts, crossed), np.repeat(stops, crossed)
    low, high = np.maximum(run_starts, edges[at]), np.minimum(run_stops, edges[1:][at])
    counts = high - low
    owners, firsts = table[at, 0], table[at, 1] + low - edges[at]
    heads = np.flatnonzero(np.r_[True, (owners[1:] != owners[:-1]) | (firsts[1:] != (firsts + counts)[:-1])])
    is_used = np.bincount(owners, minlength=len(leaves)) > 0
    merged = np.c_[(np.cumsum(is_used) - 1)[owners[heads]], firsts[heads], np.add.reduceat(counts, heads)]
    return [leaf for leaf, used in zip(leaves, is_used) if used], merged


class Runs(Direct):
    """`runs` has a part's number, its first row and a number of rows, for each. Cells are converted to the schema."""

    def __init__(self, parts: Sequence[Readable], runs: Array, schema: Schema) -> None:
        self.parts, self.runs, self.schema = parts, runs, schema
        self.edges = np.r_[0, np.cumsum(runs[:, 2])]
        self._owners, self._shifts = runs[:, 0].copy(), runs[:, 1] - self.edges[:-1]
        self._gatherers: dict[str, Gatherer] = {}
        self._is_mapped = False
        self.has_few_parts = len(parts) <= pool_capacity() // 2
        """Whether all of them can stay open."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, (self.parts, self.runs, self.schema)

    @property
    def length(self) -> int:
        return int(self.edges[-1])

    @cached_property
    def _lookup(self) -> tuple[int, Array]:
        """The run of every 2**n-th row. A binary search for each row would take longer than copying a small one."""
        bits = max(0, self.length.bit_length() - _LOOKUP_BITS)
        return bits, np.searchsorted(self.edges, np.arange(0, self.length, 1 << bits), "right") - 1

    def locate(self, rows: Array) -> Located:
        bits, lookup = self._lookup
        runs = lookup.take(rows >> bits if bits else rows)
        if bits and len(later := (rows >= self.edges[1:].take(runs)).nonzero()[0]):
            runs[later] = self.edges.searchsorted(rows[later], "right") - 1
        located = Located(rows, self._owners.take(runs), rows + self._shifts.take(runs))
        self.vouch(located)
        return located

    def holder(self, row: int) -> tuple[Readable, int]:
        run = self.edges.searchsorted(row, "right") - 1
        return self.parts[self._owners.item(run)], row + self._shifts.item(run)

    def place_of(self, name: str, row: int) -> tuple[StoredArray, int] | None:
        part, local = self.holder(row)
        return part.place_of(name, local) if part.schema.columns[name].type == self.schema.columns[name].type else None

    def check(self) -> Runs:
        return self

    def vouch(self, located: Located) -> None:
        if self._is_mapped and self._map:
            self._map.check(located.owners)

    @cached_property
    def _packs(self) -> list[Pack] | None:
        packs = [part for part in self.parts if isinstance(part, Pack)]
        return packs if len(packs) == len(self.parts) else None

    @cached_property
    def _map(self) -> JoinedMap | None:
        packs = self._packs
        return shared_map([pack.path for pack in packs], [pack.stored_bytes for pack in packs]) if packs else None

    @cached_property
    def is_remote(self) -> bool:
        return any(is_url(part.path) for part in self.parts)

    def _gatherer(self, column: Column, located: Located) -> Gatherer | None:
        if (gatherer := self._gatherers.get(column.name)) is None:
            if not self._packs or not (self._map or all(is_url(part.path) for part in self.parts)):
                return None
            made, self._is_mapped = Gatherer(self._packs, Memory(self._map), column), True
            gatherer = self._gatherers.setdefault(column.name, made)
        return gatherer if len(located.rows) and gatherer.prepare(located.owners) else None

    def fetch(self, names: Sequence[str], rows: Array) -> list[Arrival]:
        """Starts bringing these columns of the rows from a bucket."""
        located = self.locate(rows)
        found = {name: self._gatherer(self.schema.columns[name], located) for name in names}
        gatherers = sorted(filter(None, found.values()), key=lambda gatherer: gatherer.is_ragged)
        arrivals = [arrival for gatherer in gatherers for arrival in gatherer.request_index(located)]
        arrivals += [arrival for gatherer in gatherers for arrival in gatherer.request_values(located)]
        for name, gatherer in found.items():
            if gatherer is None:
                self._read_parts(self.schema.columns[name], rows)
                arrivals.append(arrived())
        return arrivals

    def taker(self, column: Column) -> Callable[[Located], Array]:
        return partial(self._take, column)

    def _take(self, column: Column, located: Located) -> Array:
        gatherer = self._gatherer(column, located)
        if gatherer and (block := gatherer.block(located)) is not None:
            return block
        return self._read_parts(column, located.rows).values.reshape(len(located.rows), *column.max_shape)

    def row_buffers(self, name: str, located: Located) -> tuple[list[Any], Array]:
        column = self.schema.columns[name]
        gatherer = self._gatherer(column, located)
        if gatherer and (found := gatherer.buffers(located)):
            return found
        cells = self._read_parts(column, located.rows)
        return list(cells.blobs()), cells.shape_table()

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        columns = [self.schema.columns[name] for name in names]
        if self._long_runs(rows):
            return [self._read_parts(column, rows) for column in columns]
        located = self.locate(positions(rows))
        found = [self._gather(column, located) or self._read_parts(column, located.rows) for column in columns]
        self.vouch(located)
        return found

    def _gather(self, column: Column, located: Located) -> Cells | None:
        if (gatherer := self._gatherer(column, located)) is None:
            return None
        count, present = len(located.rows), gatherer.present(located)
        if column.shape is not None:
            block = gatherer.block(located)
            return None if block is None else Cells(column.type, count, block.reshape(-1), column.shape, present)
        if (found := gatherer.buffers(located)) is None:
            return None
        buffers, shapes = found
        return Cells(column.type, count, np.frombuffer(bytearray().join(buffers), column.type.storage), shapes, present)

    def _long_runs(self, rows: Rows) -> range:
        """The runs of a range, unless they are many and short."""
        if not isinstance(rows, range) or not rows:
            return range(0)
        runs = range(self.edges.searchsorted(rows.start, "right") - 1, self.edges.searchsorted(rows.stop))
        is_worth_opening = self.has_few_parts or len(rows) >= _LONG_RUN
        if not is_worth_opening or len(runs) > max(4, len(rows) // _LONG_RUN):
            return range(0)
        # Rows in memory have no stored offsets, so each visit costs as much as their whole part.
        visits = Counter(self._owners[runs.start : runs.stop].tolist())
        return runs if all(count <= 4 or isinstance(self.parts[n], Pack) for n, count in visits.items()) else range(0)

    def visits(self, rows: Rows) -> Iterator[tuple[Readable, slice | Array, Rows]]:
        """Each part to read, where its rows go among those asked for, and which of its own they are."""
        if isinstance(rows, range) and (runs := self._long_runs(rows)):
            for run in runs:
                start, stop = max(rows.start, self.edges.item(run)), min(rows.stop, self.edges.item(run + 1))
                place, shift = slice(start - rows.start, stop - rows.start), self._shifts.item(run)
                yield self.parts[self._owners.item(run)], place, range(start + shift, stop + shift)
            return
        _, owners, local = self.locate(positions(rows))
        for own in grouped(owners):
            yield self.parts[owners.item(own[0])], own, local[own]

    def _read_parts(self, column: Column, rows: Rows) -> Cells:
        visits = list(self.visits(rows))
        is_slow = len(rows) * column.size * column.type.storage.itemsize > _THREADED_BYTES * len(visits) * self.length
        share, is_shared = (overlap, True) if self.is_remote else (spread, is_slow)
        found = share(lambda visit: self._converted(column, rows, *visit), visits, is_shared)
        shapes = column.shape or (0,) * column.type.ndim
        cells = Cells.join(found or [Cells(column.type, 0, np.empty(0, column.type.storage), shapes)])
        if visits[1:] and not isinstance(visits[0][1], slice):
            places = np.concatenate([cast(Array, place) for _, place, _ in visits])
            cells = cells if (places[1:] > places[:-1]).all() else cells.take(np.argsort(places))
        shapes_now = cells.shapes if column.shape is None else column.shape
        return Cells(column.type, cells.count, cells.values, shapes_now, cells.present if column.missing else None)

    def _converted(self, column: Column, rows: Rows, part: Readable, place: slice | Array, local: Rows) -> Cells:
        try:
            return convert(part.read([column.name], local)[0], column.type)
        except CellError as error:
            message = f"{part.path}, row {local[error.row]}: {error.cause}, as other files need."
            raise ConversionError(message, column.name, int(positions(rows)[place][error.row]), error.cause) from None

    def outline(self, name: str, rows: Rows) -> Outline:
        column = self.schema.columns[name]
        if column.shape is not None and not column.missing:
            return Outline(column.shape)

        def of_part(visit: tuple[Readable, slice | Array, Rows]) -> tuple[slice | Array, Outline]:
            (part, place, local), stored = visit, visit[0].schema.columns[name].type
            if stored == column.type or (stored.is_number and column.type.is_number) or not column.type.ndim:
                return place, part.outline(name, local)
            cells = self._converted(column, rows, *visit)
            return place, Outline(cells.shapes, cells.present)

        found = overlap(of_part, list(self.visits(rows)), self.is_remote)
        alike = {one.shapes if isinstance(one.shapes, tuple) else None for _, one in found}
        shape = () if not column.type.ndim else alike.pop() if len(alike) == 1 else None
        shapes = np.empty((len(rows) * (shape is None), column.type.ndim), np.int64)
        present = np.ones(len(rows), bool) if any(one.present is not None for _, one in found) else None
        for place, one in found:
            if shape is None:
                shapes[place] = one.shapes
            if present is not None and one.present is not None:
                present[place] = one.present
        return Outline(shapes if shape is None else shape, present)

    def decoded_shapes(self, name: str) -> Array:
        visits = list(self.by_part(range(self.length)))
        found = overlap(lambda visit: (visit[1], visit[0].decoded_shapes(name)[visit[2]]), visits, self.is_remote)
        ndim = max(self.schema.columns[name].type.ndim, *(shapes.shape[1] for _, shapes in found))
        joined = np.zeros((self.length, ndim), np.int64)
        for place, shapes in found:
            if shapes.shape[1] == ndim:  # else all of them are None
                joined[place] = shapes
        return joined

    def by_part(self, rows: Rows) -> Iterator[tuple[Readable, slice | Array, Array]]:
        """As `visits`, with each part once."""
        return ((part, place, positions(local)) for part, place, local in self.visits(positions(rows)))


def end_to_end(parts: Sequence[Readable], schema: Schema) -> Runs:
    return Runs(parts, whole_runs(parts), schema)
