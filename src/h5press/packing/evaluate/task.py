"""The scan's work in a worker: evaluate a task's inputs, and save their rows."""

import logging
import pickle
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from h5press.errors import DataError
from h5press.format.streams import SPAN_BYTES
from h5press.format.structure import Structure
from h5press.packing.checkpoint import SAVE_SECONDS, Checkpoint, Hoard
from h5press.packing.evaluate.pipeline import Pipeline, Task
from h5press.packing.evaluate.rows import Evaluation
from h5press.packing.pieces import Group, Piece
from h5press.packing.workers.context import Context, Handle
from h5press.sources.base import Source
from h5press.storage.index import new_name

_COLUMN_BYTES = 128 << 10  # a worker writes larger groups as they are, since joining them would only copy them


class Sighting(NamedTuple):
    """What the process that ran a task has seen of the transforms' state, and how long a look at it takes."""

    state: str = ""
    primed: dict[str, str] | None = None
    is_at_home: bool = True
    seconds: float = 0.0


class Result(NamedTuple):
    """`structure` is that of the rows before any step on columns. `parked` holds rows that wait for a device."""

    task: Task
    pieces: list[Piece]
    structure: Structure | None
    inputs: int
    nbytes: int
    seconds: float
    storing_seconds: float
    warnings: list[str]
    parked: Path | None = None
    sighting: Sighting = Sighting()
    device_seconds: float = 0.0


class _Collector(logging.Handler):
    def __init__(self, messages: dict[str, None]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._messages) < 20 and not record.name.startswith(("h5press", "distributed", "prefect")):
            self._messages[f"{record.name}: {record.getMessage()}"] = None


@contextmanager
def collecting_warnings() -> Iterator[dict[str, None]]:
    """A worker has no log of its own, so its warnings travel with its result."""
    messages: dict[str, None] = {}
    collector = _Collector(messages)

    def collect(message: Warning | str, category: type[Warning], *_: object) -> None:
        if len(messages) < 20:
            messages[f"{category.__name__}: {message}"] = None

    logging.root.addHandler(collector)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = collect  # type: ignore[assignment]
            yield messages
    finally:
        logging.root.removeHandler(collector)


def _join_groups(groups: list[Group], source: Source) -> Group:
    filled = [(group, group.structure) for group in groups if group.structure]
    for group, structure in filled[1:]:
        try:
            filled[0][1].check_matches(structure)
        except DataError as error:
            raise DataError(f"{source.locate(group.covers.input_of(0))}: {error}.") from None
    return Group.join(groups)


class _PieceMaker:
    """Joins groups into pieces. `seconds` is the time that this took, with saving them."""

    def __init__(self, checkpoint: Checkpoint, context: Context) -> None:
        self._source, self._pipeline = context.source, context.pipeline
        self._hoard, self._most_bytes = Hoard(checkpoint, context.style), min(SPAN_BYTES, checkpoint.most_bytes // 4)
        self.seconds = 0.0

    @property
    def pieces(self) -> list[Piece]:
        return self._hoard.saved + self._hoard.held

    def take(self, groups: Iterable[Group], may_hold: bool = False) -> None:
        """Whatever stops the groups, those that are finished are saved. With `may_hold`, the last ones of a task that
        ends well stay in memory, for the job's process to join with those of its next."""
        waiting, nbytes, began, is_held = list[Group](), 0, time.perf_counter(), False
        try:
            for group in groups:
                waiting.append(group)
                nbytes += group.nbytes
                is_large = not self._pipeline.is_at_home and nbytes >= _COLUMN_BYTES * max(1, len(group.cells))
                if is_large or nbytes >= self._most_bytes or time.perf_counter() - began >= SAVE_SECONDS:
                    full, waiting, nbytes, began = waiting, [], 0, time.perf_counter()
                    self._add(full, is_last=False, saves=False)
            is_held = may_hold
        finally:
            self._add(waiting, is_last=True, saves=not is_held)

    def _add(self, groups: list[Group], is_last: bool, saves: bool) -> None:
        if self._pipeline.user_steps:
            self._pipeline.watch.settle(is_last)
        began = time.perf_counter()
        if groups:
            self._hoard.add(Piece.of(_join_groups(groups, self._source)))
        if saves:
            self._hoard.save()
        self.seconds += time.perf_counter() - began


def _sighting(pipeline: Pipeline) -> Sighting:
    if not pipeline.user_steps:
        return Sighting()
    return Sighting(pipeline.watch.state, pipeline.watch.primed, pipeline.is_at_home, pipeline.watch.seconds)


@contextmanager
def _running(pipeline: Pipeline) -> Iterator[dict[str, None]]:
    """In a worker, a row may fail only because the state is not what one process would have. It is done again."""
    with collecting_warnings() as messages, pipeline.running():
        try:
            yield messages
        except DataError:
            if pipeline.is_at_home or not _sighting(pipeline).state:
                raise


def evaluate(handle: Handle, checkpoint: Checkpoint, may_hold: bool, task: Task) -> Result:
    context = handle.context()
    source, pipeline = context.source, context.pipeline
    with _running(pipeline) as messages:
        evaluation, maker = Evaluation(source, pipeline, task), _PieceMaker(checkpoint, context)
        began, parked, groups = time.perf_counter(), None, list[Group]()
        if pipeline.recipe.devices and not task.device:
            groups, parked = list(evaluation.groups()), handle.folder / f"{new_name()}.parked"
            pipeline.watch.settle(is_last=True)
            parked.write_bytes(pickle.dumps(groups, pickle.HIGHEST_PROTOCOL))
        else:
            finished = (pipeline.finish(source, task, group, task.device) for group in evaluation.groups())
            maker.take(finished, may_hold and pipeline.is_at_home)
    done: list[Group | Piece] = [*groups, *maker.pieces]
    inputs, nbytes = sum(len(part.covers.inputs) for part in done), sum(part.nbytes for part in done)
    slim, sighting = Task(task.inputs, fixed=task.fixed), _sighting(pipeline)
    seconds = max(maker.seconds, time.perf_counter() - began - sighting.seconds)
    found = evaluation.structure, inputs, nbytes, seconds, maker.seconds, list(messages), parked, sighting
    return Result(slim, maker.pieces, *found)


def finish_on_device(handle: Handle, checkpoint: Checkpoint, device: str, result: Result) -> Result:
    context = handle.context()
    source, pipeline = context.source, context.pipeline
    if result.parked is None:
        return result
    began = time.perf_counter()
    with _running(pipeline) as messages:
        groups, maker = pickle.loads(result.parked.read_bytes()), _PieceMaker(checkpoint, context)
        maker.take(pipeline.finish(source, result.task, group, device) for group in groups)
    own, before = _sighting(pipeline), result.sighting
    sighting = own if own.state else before._replace(primed={**(before.primed or {}), **(own.primed or {})})
    sighting = sighting._replace(seconds=own.seconds + before.seconds)
    seconds, warned = time.perf_counter() - began - own.seconds, [*result.warnings, *messages]
    return result._replace(pieces=maker.pieces, warnings=warned, sighting=sighting, device_seconds=seconds)
