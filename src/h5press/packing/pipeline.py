"""Evaluates a range of inputs into groups of rows. This is the only place where the user's code runs."""

import os
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import DataError, RecipeError, is_machine_fault
from h5press.format.cells import Cells
from h5press.format.encode import CellError, encode
from h5press.format.records import LEDGER
from h5press.format.structure import Structure
from h5press.format.types import MOST_COLUMNS, ValueType
from h5press.format.values import IMMUTABLE, freeze
from h5press.packing import steps
from h5press.packing.fingerprint import hash_files, stamp_files
from h5press.packing.pieces import Coverage, Group, Skipped
from h5press.recipe import Recipe
from h5press.sources import code
from h5press.sources.base import SKIP, Source
from h5press.sources.seeding import find_generators, keeping_random_state, seed_everything, seed_generators
from h5press.storage.files import Array

_GROUP_BYTES, _GROUP_SECONDS = 4 << 20, 0.25
_MOST_ITEMS, _MOST_COLUMN_ROWS = 512, 32768
_SEVERAL: tuple[type, ...] = (GeneratorType, map, filter, type(iter([])))
_seeded = threading.RLock()  # the generators are global, and a Dask worker has several threads


class Fixed(NamedTuple):
    """What `skip_scan` has learnt of a column from the first rows."""

    types: frozenset[ValueType]
    shape: tuple[int, ...] | None
    nullable: bool


class Task(NamedTuple):
    """Inputs `start:stop`. `ledger` has their keys, and their facts in place of fingerprints.

    `items` holds them if the source is a stream. `trace` is a file in which to note each input before it is evaluated.
    """

    start: int
    stop: int
    ledger: Array | None = None
    structure: Structure | None = None
    fixed: dict[str, Fixed] | None = None
    items: Iterator[Any] | list[bytes] | None = None
    trace: Path | None = None


class _StreamEndError(Exception):
    pass


class _MismatchError(DataError):
    """A row is unlike the others. Which of them is at fault is a matter of order, so it is never skipped."""


class Pipeline:
    def __init__(self, recipe: Recipe, transform: Any, batch_transform: Any, folder: str) -> None:
        self.recipe = recipe
        self.transform = None if transform is None else steps.UserStep(transform, folder, recipe.seed or 0)
        self.batch_transform = (
            None if batch_transform is None else steps.UserStep(batch_transform, folder, recipe.seed or 0)
        )
        self.user_steps = [step for step in (self.transform, self.batch_transform) if step]
        steps.share_arguments(recipe.transform_args or {}, self.user_steps)
        self.tokenizer = steps.Tokenizer(recipe.tokenizer, recipe) if recipe.tokenizer else None
        self.dtypes = {name: steps.dtype_name(dtype) for name, dtype in (recipe.dtypes or {}).items()}
        self._home = self._process = socket.gethostname(), os.getpid()
        self._generators: dict[Any, list[Any]] = {}
        if recipe.devices and not self.batch_transform:
            raise RecipeError("`devices` is for `batch_transform`, and there is none.")

    @property
    def is_empty(self) -> bool:
        return not (self.user_steps or self.tokenizer or self.recipe.split or self.dtypes)

    @property
    def unit(self) -> int:
        """A model's output for a row can depend on the rest of its batch, so batches are always the same inputs."""
        return self.recipe.batch_size if self.batch_transform else 1

    def seed(self, step: str, key: int) -> None:
        if self.recipe.seed is not None:
            seed = xxh3_64_intdigest(f"{self.recipe.seed} {step} {key}".encode())
            seed_everything(seed)
            seed_generators(seed, self._generators.get((self._process, step), ()))

    def adopt_generators(self, step: str, *holders: Any) -> None:
        """Once in each process. A worker's copies get seeds of their own, unless `seed` will seed them row by row."""
        self._process = socket.gethostname(), os.getpid()
        if (self._process, step) not in self._generators:
            found = self._generators[self._process, step] = find_generators(holders)
            if self._process != self._home:
                seed_generators(secrets.randbits(63), found)

    @contextmanager
    def running(self) -> Iterator[None]:
        """No gradients; and one thread for rows, as in a worker, since the thread count can change a float."""
        with ExitStack() as stack:
            if self.recipe.seed is not None:
                stack.enter_context(_seeded)
                stack.enter_context(keeping_random_state())
            if torch := sys.modules.get("torch"):
                stack.enter_context(torch.no_grad())
                if not self.batch_transform and torch.get_num_threads() > 1:
                    stack.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(1)
            yield

    def finish(self, source: Source, task: Task, group: Group, device: str | None = None) -> Group:
        """Everything after the row transform."""
        covers, recipe = group.covers, self.recipe
        keys = np.arange(covers.start, covers.stop) if covers.ledger is None else covers.ledger["key"]
        try:
            if group.structure and self.tokenizer:
                self.tokenizer(group)
            if group.structure and recipe.split:
                steps.assign_splits(group, keys, recipe.split, recipe.split_by)
            if group.structure and self.batch_transform:
                function = self.batch_transform.build(device)
                self.adopt_generators("batch", function)
                self.seed("batch", int(keys[0]))
                with _blaming(f"`batch_transform` failed on the batch that starts at {source.locate(covers.start)}"):
                    steps.transform_batches(group, function, recipe)
            if group.structure:
                steps.cast_columns(group, self.dtypes)
            for name, fixed in (task.fixed or {}).items():
                if name in group.cells:
                    _check_fixed(name, group.cells[name], fixed)
        except CellError as error:
            raise DataError(f"{source.locate(covers.input_of(error.row))}: {error.cause}.") from None
        if covers.ledger is not None:
            covers.ledger["rows"] = covers.rows_each()
        return group


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_machine_fault(error) or isinstance(error, RecipeError):
            raise
        raise _bad_row(where, error) from error


def _bad_row(where: str, error: Exception) -> DataError:
    if isinstance(error, DataError):
        return DataError(f"{where}: {str(error).rstrip('.')}.")
    return DataError(f"{where}: {code.describe_error(error)}\n{code.user_traceback(error)}".rstrip())


def _check_fixed(name: str, cells: Cells, fixed: Fixed) -> None:
    advice = "Drop skip_scan to let rows vary"
    for found, row in cells.types_seen().items():
        if found not in fixed.types:
            expected = " or ".join(sorted(map(str, fixed.types))) or "None"
            raise CellError(row, f"column {name!r} is {found}, but the first rows have {expected}. {advice}")
    if not fixed.nullable and not cells.mask().all():
        raise CellError(int(cells.mask().argmin()), f"column {name!r} is None, but not in the first rows. {advice}")
    if fixed.shape is not None and cells.common_shape() != fixed.shape and cells.type in fixed.types:
        shapes = cells.shape_table()
        for row in np.flatnonzero((shapes != fixed.shape).any(axis=1) & cells.mask())[:1].tolist():
            shape = tuple(shapes[row].tolist())
            raise CellError(row, f"column {name!r} has shape {shape}, but the first rows have {fixed.shape}. {advice}")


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
            raise _bad_row(source.locate(index), error) from error
        yield item


class Evaluation:
    """One task's way from inputs to groups. `structure` is that of the rows as the row transform leaves them."""

    def __init__(self, source: Source, pipeline: Pipeline, task: Task) -> None:
        self._source, self._pipeline, self._task = source, pipeline, task
        self.structure = task.structure
        self._items = map(pickle.loads, task.items) if isinstance(task.items, list) else task.items
        self._transform = pipeline.transform.build() if pipeline.transform else None
        pipeline.adopt_generators("row", getattr(source, "dataset", None), self._transform)
        self._ledger = None if task.ledger is None else np.array(task.ledger, LEDGER)
        self._failure: Exception | None = None
        self._produce = self._producer()

    def groups(self) -> Iterator[Group]:
        """Groups start small, and grow while they stay small and quick. On a bad row, the rows before it come first."""
        start, unit = self._task.start, self._pipeline.unit
        size = unit
        while start < self._task.stop:
            began, stop = time.perf_counter(), min(start + size, self._task.stop)
            group, most = self._read_columns(start, stop), _MOST_COLUMN_ROWS
            if group is None:
                group, most = self._read_items(start, stop), _MOST_ITEMS
            nbytes = group.nbytes
            if group.covers.stop > start and not (self._failure and unit > 1):
                yield group
            if self._failure:
                raise self._failure
            if group.covers.stop < stop:
                return
            if unit == 1:
                growth = min(8, _GROUP_BYTES / (nbytes or 1), _GROUP_SECONDS / (time.perf_counter() - began))
                size = max(1, min(most, int(size * growth)))
            start = stop

    def _coverage(self, start: int, stop: int) -> Coverage:
        first = self._task.start
        return Coverage(
            start, stop, ledger=None if self._ledger is None else self._ledger[start - first : stop - first]
        )

    def _read_columns(self, start: int, stop: int) -> Group | None:
        if self._transform or self._items or self._task.trace:
            return None
        found = self._source.columns(start, stop)
        if found is None or found[0] != (self.structure or found[0]):
            return None
        try:
            cells = list(map(encode, found[1]))
        except DataError:
            return None  # reading row by row names the culprit, and can skip it
        self.structure = found[0]
        return Group(self._coverage(start, stop), self.structure, dict(zip(self.structure.names, cells)))

    def _producer(self) -> Callable[[int], Any]:
        """From an input's index to what the transform makes of it. Each layer is added only where it is needed."""
        source, transform, items, task, pipeline = (
            self._source,
            self._transform,
            self._items,
            self._task,
            self._pipeline,
        )
        ledger = self._ledger

        def seed(index: int) -> None:
            pipeline.seed("row", index if ledger is None else int(ledger["key"][index - task.start]))

        def streamed(index: int) -> Any:
            assert items is not None
            item = next_item(items, pipeline, index)
            if transform is None:
                return item
            seed(index)
            return transform(item)

        produce = (
            streamed if items else (lambda index: source.transformed(index, transform)) if transform else source.item
        )
        if pipeline.recipe.seed is None and task.trace is None:
            return produce

        def watched(index: int) -> Any:
            if task.trace:
                task.trace.write_text(source.locate(index))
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
                result = produce(index)
                if type(result) in _SEVERAL:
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
                    self._failure = _bad_row(where, error)
                    self._failure.__cause__ = error
                    break
                counts[index] = 0
                skipped.append(Skipped(index, where, code.describe_error(error)))
                if self._ledger is not None:  # so that the next run tries it again
                    self._ledger[["stamp", "fingerprint"]][index - self._task.start] = (0, 0)
            pending = index + 1
        covers = self._coverage(start, pending)
        covers.skipped = skipped
        if counts:
            covers.counts = covers.rows_each()
            covers.counts[np.array(list(counts)) - start] = list(counts.values())
        return Group(covers, self.structure if values else None, self._encode(values, covers) if values else {})

    def _with_fingerprint(self, index: int) -> Any:
        """A file that changes while it is read gets no fingerprint, so the next run reads it again."""
        assert self._ledger is not None
        position, paths = index - self._task.start, self._source.files(index)
        key, _, facts, _ = self._ledger[position].item()
        stamp, settled = stamp_files(facts, paths)
        content = hash_files(facts, paths)
        result = self._produce(index)
        unchanged = stamp_files(facts, paths)[0] == stamp
        self._ledger[position] = (key, stamp if settled and unchanged else 0, content if unchanged else 0, 1)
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

    def _encode(self, values: list[Any], covers: Coverage) -> dict[str, Cells]:
        assert self.structure is not None
        names, cells = self.structure.names, {}
        for position, name in enumerate(names):
            try:
                cells[name] = encode(values[position :: len(names)])
            except CellError as error:
                where = self._source.locate(covers.input_of(error.row))
                raise DataError(f"{where}: column {name!r}: {error.cause}.") from None
        return cells
