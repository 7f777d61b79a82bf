"""Evaluates a task's inputs into groups of rows."""

import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from h5press.dependencies.files import hash_files
from h5press.dependencies.watch import SEVERAL
from h5press.errors import DataError, RecipeError, is_machine_fault
from h5press.format.cells import Cells
from h5press.format.encode import CellError, encode
from h5press.format.records import LEDGER
from h5press.format.structure import Structure
from h5press.format.types import MOST_COLUMNS
from h5press.format.values import IMMUTABLE, freeze
from h5press.packing.evaluate.content import content_hash
from h5press.packing.evaluate.pipeline import Pipeline, Task, bad_row
from h5press.packing.evaluate.usual_rows import Odd, UsualRows
from h5press.packing.pieces import Coverage, Group, Skipped, ranges_of
from h5press.sources import code
from h5press.sources.base import SKIP, Source
from h5press.sources.inputs import stamp_files
from h5press.storage.buffers import keep_freed_memory
from h5press.storage.scratch import here

_GROUP_BYTES, _COLUMN_BYTES, _GROUP_SECONDS = 1 << 20, 4 << 10, 0.25
_MOST_ITEMS, _MOST_COLUMN_ROWS = 1024, 32768


class _StreamEndError(Exception):
    pass


class _MismatchError(DataError):
    """A row is unlike the others. Which of them is at fault is a matter of order, so it is never skipped."""


def next_item(items: Iterator[Any], pipeline: Pipeline, index: int) -> Any:
    """A generator that has raised is finished, so its error cannot be skipped."""
    if pipeline.recipe.seed is not None:
        pipeline.seed("stream", index)
    try:
        return next(items)
    except StopIteration:
        raise _StreamEndError from None
    except Exception as error:
        if is_machine_fault(error):
            raise
        raise _MismatchError(f"{code.describe_error(error)}\n{code.user_traceback(error)}".rstrip()) from error


def stream_items(items: Iterator[Any], pipeline: Pipeline, source: Source, indices: Iterable[int]) -> Iterator[Any]:
    """For the job's own process, which hands the items on or passes over them."""
    for index in indices:
        try:
            item = next_item(items, pipeline, index)
        except _StreamEndError:
            return
        except _MismatchError as error:
            raise bad_row(source.locate(index), error) from error
        yield item


class Evaluation:
    """One task's way from inputs to groups. `structure` is that of the rows as the row transform leaves them."""

    def __init__(self, source: Source, pipeline: Pipeline, task: Task) -> None:
        keep_freed_memory()
        self._source, self._pipeline, self._task = source, pipeline, task
        self.structure = task.structure
        self._items = map(pickle.loads, task.items) if isinstance(task.items, list) else task.items
        self._transform = pipeline.watch.build(pipeline.transform.build) if pipeline.transform else None
        pipeline.adopt_generators("row", getattr(source, "dataset", None), self._transform)
        self._ledger = None if task.ledger is None else np.array(task.ledger, LEDGER)
        self._identities = task.identities
        self._finds_identities = pipeline.splits_by_identity and task.identities is None
        if self._finds_identities:
            self._identities = np.zeros(len(task.inputs), np.uint64)
        self._origin = 0
        """An input's index less this is its place in the task."""
        self._size = pipeline.unit
        self._failure: Exception | None = None
        self._produce = self._producer()
        self._usual: UsualRows | None = None
        self._odd: Odd | None = None
        # Skipping bad rows needs each value checked as it comes.
        self._expects_usual = pipeline.unit == 1 and not pipeline.recipe.max_errors and not source.has_files

    def groups(self) -> Iterator[Group]:
        """On a bad row, the rows before it come first."""
        done = 0
        with self._source.store.reading_ahead(
            path for index in self._task.inputs for path in self._source.files(index)
        ):
            for start, stop in ranges_of(self._task.inputs):
                self._origin, done = start - done, done + stop - start
                yield from self._groups_in(start, stop)

    def _groups_in(self, start: int, end: int) -> Iterator[Group]:
        """Groups start small, and grow while they stay small and quick."""
        unit, stops = self._pipeline.unit, self._task.batch_stops
        while start < end:
            began, stop = time.perf_counter(), min(start + self._size, end)
            stop = stop if stops is None else int(stops[stops.searchsorted(start, "right")])
            group, most = self._read_columns(start, stop), _MOST_COLUMN_ROWS
            if group is None:
                group, most = self._read_usual(start, stop) or self._read_items(start, stop), _MOST_ITEMS
                if self._expects_usual and self._usual is None and group.structure:
                    self._usual = UsualRows.like(group.structure, group.cells)
            nbytes, count = group.nbytes, len(group.covers.inputs)
            if count and not (self._failure and unit > 1):
                yield group
            if self._failure:
                raise self._failure
            if start + count < stop and self._odd is None:
                return
            if unit == 1:
                most_bytes = max(_GROUP_BYTES, _COLUMN_BYTES * len(group.cells))
                growth = min(8, most_bytes / (nbytes or 1), _GROUP_SECONDS / (time.perf_counter() - began))
                self._size = max(1, min(most, int((stop - start) * growth)))
            start += count

    def _coverage(self, start: int, stop: int) -> Coverage:
        own = slice(start - self._origin, stop - self._origin)
        ledger, identities = (None if found is None else found[own] for found in (self._ledger, self._identities))
        return Coverage(range(start, stop), ledger=ledger, identities=identities)

    def _identify(self, index: int, item: Any) -> None:
        assert self._identities is not None
        content = self._source.content(index)
        self._identities[index - self._origin] = content_hash(item if content is None else content)

    def _read_columns(self, start: int, stop: int) -> Group | None:
        if self._transform or self._items or self._task.trace or self._pipeline.chat:
            return None
        found = self._source.columns(start, stop)
        if found is None or found[0] != (self.structure or found[0]):
            return None
        try:
            cells = list(map(encode, found[1]))
        except DataError:
            return None  # reading row by row names the culprit, and can skip it
        self.structure = found[0]
        if self._finds_identities:
            listed = [[None] * c.count if isinstance(c, Cells) else c for c in found[1]]  # those have `content`
            for index, item in enumerate(self.structure.build_rows(listed, stop - start), start):
                self._identify(index, item)
        return Group(self._coverage(start, stop), self.structure, dict(zip(self.structure.names, cells)))

    def _read_usual(self, start: int, stop: int) -> Group | None:
        """After one odd row, the rest of the task takes the general way."""
        if self._usual is None:
            return None
        count, columns, self._odd = self._usual.read(self._produce, start, stop)
        if self._odd:
            self._usual, self._expects_usual = None, False
        covers = self._coverage(start, start + count)
        return Group(covers, self.structure, self._encode(columns, covers)) if count else None

    def _take_odd(self, odd: Odd) -> Any:
        self._odd = None
        if odd.error:
            raise odd.error
        return odd.item

    def _producer(self) -> Callable[[int], Any]:
        """From an input's index to what the transform makes of it. Each layer is added only where it is needed."""
        source, items, task, pipeline = self._source, self._items, self._task, self._pipeline
        keys = task.inputs if self._ledger is None else self._ledger["key"].tolist()
        transform = self._transform and pipeline.watch.watched("row", self._transform)
        identifies = self._finds_identities and not source.has_files

        def seed(index: int) -> None:
            pipeline.seed("row", keys[index - self._origin])

        def apply(index: int, item: Any) -> Any:
            if identifies:
                self._identify(index, item)
            return transform(item, (keys[index - self._origin],)) if transform else item

        def streamed(index: int) -> Any:
            assert items is not None
            item = next_item(items, pipeline, index)
            if identifies:
                self._identify(index, item)
            if transform is None:
                return source.streamed(item, None)
            seed(index)
            return source.streamed(item, lambda row: transform(row, (keys[index - self._origin],)))

        produce: Callable[[int], Any] = streamed
        if transform and not items:
            produce = lambda index: source.transformed(index, partial(apply, index))  # noqa: E731
        elif not items:
            produce = (lambda index: apply(index, source.item(index))) if identifies else source.item
        if chat := pipeline.chat:
            conversation = produce
            produce = lambda index: chat(conversation(index), source.is_from_arrow)  # noqa: E731
        if pipeline.recipe.seed is None and task.trace is None:
            return produce

        def watched(index: int) -> Any:
            if task.trace:
                here(task.trace).write_text(source.locate(index))
            seed(index)
            return produce(index)

        return watched

    def _read_items(self, start: int, stop: int) -> Group:
        values: list[Any] = []
        counts: dict[int, int] = {}
        skipped = []
        produce = self._with_fingerprint if self._source.has_files else self._produce
        add_row, pending = self._add_row, start
        for index in range(start, stop):
            before = len(values)
            try:
                result = produce(index) if self._odd is None else self._take_odd(self._odd)
                if type(result) in SEVERAL:
                    counts[index] = sum(add_row(values, row) for row in result)
                elif not add_row(values, result):
                    counts[index] = 0
            except _StreamEndError:
                break
            except Exception as error:
                del values[before:]
                where = self._source.locate(index)
                if is_machine_fault(error) or isinstance(error, RecipeError):
                    self._failure = error
                    break
                if not self._pipeline.recipe.max_errors or isinstance(error, _MismatchError):
                    advice = "" if isinstance(error, _MismatchError) else "\nTo skip bad rows, set `max_errors`."
                    self._failure = DataError(f"{bad_row(where, error)}{advice}")
                    self._failure.__cause__ = error
                    break
                counts[index] = 0
                skipped.append(Skipped(index, where, code.describe_error(error)))
                if self._ledger is not None:  # so that the next run tries it again
                    self._ledger["fingerprint"][index - self._origin] = 0
            pending = index + 1
        covers = self._coverage(start, pending)
        covers.skipped = skipped
        if counts:
            covers.counts = covers.rows_each()
            covers.counts[np.array(list(counts)) - start] = list(counts.values())
        if not values or self.structure is None:
            return Group(covers, None, {})
        width = len(self.structure.names)
        return Group(covers, self.structure, self._encode([values[at::width] for at in range(width)], covers))

    def _with_fingerprint(self, index: int) -> Any:
        """A file that changes while it is read gets no fingerprint, so the next run reads it again."""
        assert self._ledger is not None
        position, paths = index - self._origin, self._source.files(index)
        key, _, facts, _ = self._ledger[position].item()
        stamp, settled = stamp_files(paths, store := self._source.store)
        content = hash_files(paths, stamp if settled else 0, store)
        if self._finds_identities and self._identities is not None:
            self._identities[position] = content
        self._ledger["stamp"][position] = (stamp ^ facts) * settled
        result = self._produce(index)
        is_known = bool(content) and stamp_files(paths, store)[0] == stamp
        self._ledger[position] = (key, (stamp ^ facts) * (settled and is_known), (content ^ facts) * is_known, 1)
        return result

    def _add_row(self, values: list[Any], row: Any) -> bool:
        if row is SKIP:
            return False
        structure = self.structure or self._first_structure(row)
        try:
            leaves = structure.flatten(row)
        except DataError as error:
            raise _MismatchError(str(error)) from None
        try:
            values += [leaf if type(leaf) in IMMUTABLE else freeze(leaf) for leaf in leaves]
        except DataError:
            for name, leaf in zip(structure.names, leaves):
                try:
                    freeze(leaf)
                except DataError as error:
                    raise DataError(f"column {name!r}: {error}") from None
            raise
        self.structure = structure
        return True

    def _first_structure(self, row: Any) -> Structure:
        if row is None and self._transform:
            raise _MismatchError("the transform returned None. Return the row, or h5press.SKIP to drop it")
        structure = Structure.of(row)
        if not 0 < len(structure.paths) <= MOST_COLUMNS:
            raise DataError(f"the item has {len(structure.paths):,} columns, and needs from 1 to {MOST_COLUMNS:,}")
        return structure

    def _encode(self, columns: list[Any], covers: Coverage) -> dict[str, Cells]:
        assert self.structure is not None
        cells = {}
        for name, column in zip(self.structure.names, columns):
            try:
                cells[name] = encode(column)
            except CellError as error:
                where = self._source.locate(covers.input_of(error.row))
                raise DataError(f"{where}: column {name!r}: {error.cause}.") from None
        return cells
