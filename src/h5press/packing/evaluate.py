"""The scan's work in a worker: evaluate a task's inputs, and spool their rows."""

import logging
import pickle
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from h5press.errors import DataError
from h5press.format.structure import Structure
from h5press.packing.context import Context, Handle
from h5press.packing.evaluation import Evaluation
from h5press.packing.pieces import Group, Moved, Piece
from h5press.packing.pipeline import Pipeline, Task
from h5press.packing.spool import Spool, new_name
from h5press.sources.base import PIECE_BYTES, Source

_PIECE_SECONDS = 2.0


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
    spooling_seconds: float
    warnings: list[str]
    parked: Path | None = None
    sighting: Sighting = Sighting()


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


def join_groups(groups: list[Group], source: Source) -> Group:
    filled = [(group, group.structure) for group in groups if group.structure]
    for group, structure in filled[1:]:
        try:
            filled[0][1].check_matches(structure)
        except DataError as error:
            raise DataError(f"{source.locate(group.covers.input_of(0))}: {error}.") from None
    return Group.join(groups)


class _PieceWriter:
    """Joins groups into pieces, and spools them. `seconds` is the time that this took."""

    def __init__(self, spool: Spool, context: Context, place: Moved | None = None) -> None:
        self._spool, self._source, self._pipeline, self._place = spool, context.source, context.pipeline, place
        self.pieces: list[Piece] = []
        self.seconds = 0.0

    def write_all(self, groups: Iterable[Group]) -> None:
        """Whatever stops the groups, those that are finished are kept."""
        waiting, nbytes, began = list[Group](), 0, time.perf_counter()
        try:
            for group in groups:
                waiting.append(group)
                nbytes += group.nbytes
                if nbytes >= PIECE_BYTES or time.perf_counter() - began >= _PIECE_SECONDS:
                    full, waiting, nbytes, began = waiting, [], 0, time.perf_counter()
                    self._settle(is_last=False)
                    self._write(full)
        finally:
            self._settle(is_last=True)
            if waiting:
                self._write(waiting)

    def _settle(self, is_last: bool) -> None:
        if self._pipeline.user_steps:
            self._pipeline.watch.settle(is_last)

    def _write(self, groups: list[Group]) -> None:
        began = time.perf_counter()
        self.pieces.append(self._spool.write(join_groups(groups, self._source), place=self._place))
        self._place = self._place and self._place.after(self.pieces[-1])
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


def evaluate(handle: Handle, spool: Spool, task: Task) -> Result:
    context = handle.context()
    source, pipeline = context.source, context.pipeline
    with _running(pipeline) as messages:
        evaluation, writer = Evaluation(source, pipeline, task), _PieceWriter(spool, context, task.place)
        began, parked = time.perf_counter(), None
        done: list[Group] | list[Piece] = writer.pieces
        if pipeline.recipe.devices and not task.device:
            done, parked = list(evaluation.groups()), handle.folder / f"{new_name()}.parked"
            pipeline.watch.settle(is_last=True)
            parked.write_bytes(pickle.dumps(done, pickle.HIGHEST_PROTOCOL))
        else:
            writer.write_all(pipeline.finish(source, task, group, task.device) for group in evaluation.groups())
    inputs, nbytes = sum(part.covers.stop - part.covers.start for part in done), sum(part.nbytes for part in done)
    slim, sighting = Task(task.start, task.stop, fixed=task.fixed), _sighting(pipeline)
    seconds = max(writer.seconds, time.perf_counter() - began - sighting.seconds)
    found = evaluation.structure, inputs, nbytes, seconds, writer.seconds, list(messages), parked, sighting
    return Result(slim, writer.pieces, *found)


def finish_on_device(handle: Handle, spool: Spool, device: str, result: Result) -> Result:
    context = handle.context()
    source, pipeline = context.source, context.pipeline
    if result.parked is None:
        return result
    with _running(pipeline) as messages:
        groups, writer = pickle.loads(result.parked.read_bytes()), _PieceWriter(spool, context)
        writer.write_all(pipeline.finish(source, result.task, group, device) for group in groups)
    own, before = _sighting(pipeline), result.sighting
    sighting = own if own.state else before._replace(primed={**(before.primed or {}), **(own.primed or {})})
    sighting = sighting._replace(seconds=own.seconds + before.seconds)
    return result._replace(pieces=writer.pieces, warnings=[*result.warnings, *messages], sighting=sighting)
