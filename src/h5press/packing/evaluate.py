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
from h5press.packing.context import Handle
from h5press.packing.evaluation import Evaluation
from h5press.packing.pieces import Group, Moved, Piece
from h5press.packing.pipeline import Task
from h5press.packing.spool import Spool, new_name
from h5press.sources.base import PIECE_BYTES, Source

_PIECE_SECONDS = 2.0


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

    def __init__(self, spool: Spool, source: Source, place: Moved | None = None) -> None:
        self._spool, self._source, self._place = spool, source, place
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
                    self._write(full)
        finally:
            if waiting:
                self._write(waiting)

    def _write(self, groups: list[Group]) -> None:
        began = time.perf_counter()
        self.pieces.append(self._spool.write(join_groups(groups, self._source), place=self._place))
        self._place = self._place and self._place.after(self.pieces[-1])
        self.seconds += time.perf_counter() - began


def evaluate(handle: Handle, spool: Spool, task: Task) -> Result:
    context = handle.context()
    source, pipeline = context.source, context.pipeline
    with collecting_warnings() as messages, pipeline.running():
        evaluation, writer = Evaluation(source, pipeline, task), _PieceWriter(spool, source, task.place)
        began, parked = time.perf_counter(), None
        done: list[Group] | list[Piece] = writer.pieces
        if pipeline.recipe.devices:
            done, parked = list(evaluation.groups()), handle.folder / f"{new_name()}.parked"
            parked.write_bytes(pickle.dumps(done, pickle.HIGHEST_PROTOCOL))
        else:
            writer.write_all(pipeline.finish(source, task, group) for group in evaluation.groups())
    inputs, nbytes = sum(part.covers.stop - part.covers.start for part in done), sum(part.nbytes for part in done)
    slim, seconds = Task(task.start, task.stop, fixed=task.fixed), time.perf_counter() - began
    return Result(
        slim, writer.pieces, evaluation.structure, inputs, nbytes, seconds, writer.seconds, list(messages), parked
    )


def finish_on_device(handle: Handle, spool: Spool, device: str, result: Result) -> Result:
    context = handle.context()
    source, pipeline = context.source, context.pipeline
    assert result.parked is not None
    with collecting_warnings() as messages, pipeline.running():
        groups, writer = pickle.loads(result.parked.read_bytes()), _PieceWriter(spool, source)
        writer.write_all(pipeline.finish(source, result.task, group, device) for group in groups)
    return result._replace(pieces=writer.pieces, warnings=[*result.warnings, *messages])
