"""What a job does to its rows: the transforms, their random numbers, and the steps on whole columns."""

import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.dependencies.tracing import tracing
from h5press.dependencies.uses import Journal
from h5press.dependencies.watch import Watch
from h5press.errors import DataError, RecipeError, is_machine_fault
from h5press.format.cells import Cells
from h5press.format.encode import CellError
from h5press.format.readable import Rows
from h5press.format.structure import Structure
from h5press.format.types import ValueType
from h5press.packing.evaluate import steps
from h5press.packing.evaluate.batching import Batcher
from h5press.packing.evaluate.chat import Chat
from h5press.packing.evaluate.splits import Dealer
from h5press.packing.evaluate.tokenizing import Tokenizer
from h5press.packing.pieces import Group
from h5press.recipe import Recipe
from h5press.sources import code
from h5press.sources.base import Source
from h5press.sources.seeding import find_generators, keeping_random_state, seed_everything, seed_generators
from h5press.storage.files import Array

_seeded = threading.RLock()  # the generators are global, and a Dask worker has several threads


class Fixed(NamedTuple):
    """What `skip_scan` has learnt of a column from the first rows."""

    types: frozenset[ValueType]
    shape: tuple[int, ...] | None
    nullable: bool


class Task(NamedTuple):
    """Some inputs, in order. `ledger` has their keys, and their facts in place of fingerprints.

    `items` holds them if the source is a stream. `trace` is a file in which to note each input before it is evaluated.
    `identities` decide the splits, if the source knows them. `device` has the batches finished in the same process,
    and not parked for one. `batch_stops` are where the batches end, if their keys decide that.
    """

    inputs: Rows
    ledger: Array | None = None
    structure: Structure | None = None
    fixed: dict[str, Fixed] | None = None
    items: Iterator[Any] | list[bytes] | None = None
    trace: Path | None = None
    identities: Array | None = None
    device: str | None = None
    batch_stops: Array | None = None


class Pipeline:
    def __init__(self, recipe: Recipe, transform: Any, batch_transform: Any, folder: str) -> None:
        self.recipe = recipe
        self.transform = None if transform is None else steps.UserStep(transform, folder, recipe.seed or 0)
        self.batch_transform = (
            None if batch_transform is None else steps.UserStep(batch_transform, folder, recipe.seed or 0)
        )
        self.user_steps = [step for step in (self.transform, self.batch_transform) if step]
        steps.share_arguments(recipe.transform_args or {}, self.user_steps)
        self.tokenizer = (Chat if recipe.chat else Tokenizer)(recipe.tokenizer, recipe) if recipe.tokenizer else None
        self.chat = self.tokenizer if isinstance(self.tokenizer, Chat) else None
        self.dtypes = {name: steps.dtype_name(dtype) for name, dtype in (recipe.dtypes or {}).items()}
        self._dealer = Dealer(recipe)
        self._batcher = Batcher(recipe.batch_size, recipe.split_by if recipe.split else None)
        self.watching: tuple[Journal, str, bool] | None = None
        """What makes the `watch` of each process."""
        self._home = self._process = socket.gethostname(), os.getpid()
        self._generators: dict[Any, list[Any]] = {}
        if recipe.devices and not self.batch_transform:
            raise RecipeError("`devices` is for `batch_transform`, and there is none.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "watch"}

    @cached_property
    def watch(self) -> Watch:
        assert self.watching is not None
        return Watch(*self.watching)

    @property
    def is_at_home(self) -> bool:
        return self._home == (socket.gethostname(), os.getpid())

    @property
    def splits_by_identity(self) -> bool:
        return bool(self.recipe.split) and not self.recipe.split_by

    @property
    def is_empty(self) -> bool:
        return not (self.user_steps or self.tokenizer or self.recipe.split or self.dtypes)

    @property
    def unit(self) -> int:
        """The most inputs that are evaluated together."""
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
            if self.user_steps:
                stack.enter_context(tracing())
            if torch := sys.modules.get("torch"):
                stack.enter_context(torch.no_grad())
                if not self.batch_transform and torch.get_num_threads() > 1:
                    stack.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(1)
            yield

    def finish(self, source: Source, task: Task, group: Group, device: str | None = None) -> Group:
        """Everything after the row transform."""
        covers, recipe = group.covers, self.recipe
        try:
            if group.structure and isinstance(self.tokenizer, Tokenizer):
                self.tokenizer(group)
            if group.structure and recipe.split:
                self._dealer(group, source.classes)
            covers.identities = None
            if group.structure and self.batch_transform:
                with _blaming(f"`batch_transform` failed on the batch that starts at {source.locate(covers.start)}"):
                    lacks_splits = self._transform_batches(group, self.batch_transform, device)
                if lacks_splits and recipe.split and recipe.split_by:
                    self._dealer(group, source.classes)
                elif lacks_splits and recipe.split:
                    raise RecipeError("`batch_transform` must return a dict, to take the column 'split'.")
            if group.structure:
                steps.cast_columns(group, self.dtypes, source.audio_columns)
            for name, fixed in (task.fixed or {}).items():
                if name in group.cells:
                    _check_fixed(name, group.cells[name], fixed)
        except CellError as error:
            raise DataError(f"{source.locate(covers.input_of(error.row))}: {error.cause}.") from None
        if covers.ledger is not None:
            covers.ledger["rows"] = covers.rows_each()
        return group

    def _transform_batches(self, group: Group, step: steps.UserStep, device: str | None) -> bool:
        covers, watch = group.covers, self.watch
        keys = list(covers.inputs) if covers.ledger is None else covers.ledger["key"].tolist()
        function = watch.build(partial(step.build, device))
        watched = watch.watched("batch", function)
        self.adopt_generators("batch", function)

        def call(batch: Any) -> Any:
            return watched(batch, keys)

        reseed = partial(self.seed, "batch", keys[0])
        reseed()
        return self._batcher(group, call, lambda: not (watch.state or watch.primed), reseed)


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_machine_fault(error) or isinstance(error, RecipeError):
            raise
        raise bad_row(where, error) from error


def bad_row(where: str, error: Exception) -> DataError:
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
