"""Ties a job to the flow run that it is part of: logs, progress, cancellation and missed runs."""

import contextvars
import datetime
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext
from prefect.states import Cancelled

from h5press.api.head_start import HeadStart
from h5press.flows.cancelling import cancellable
from h5press.flows.server import announce_run
from h5press.packing.chains import upstream_of
from h5press.packing.job import Job, Summary
from h5press.packing.progress import LogLines, bars
from h5press.packing.workspace import open_job
from h5press.recipe import Recipe

log = logging.getLogger("h5press")
_head_start = contextvars.ContextVar[HeadStart | None]("head start", default=None)
_watched = contextvars.ContextVar[tuple[UUID, threading.Event] | None]("watched", default=None)


def carrying_on(head_start: HeadStart) -> AbstractContextManager[Any]:
    """Within it, flows take over what has been done, and a recipe that several others build on is run once."""
    return _head_start.set(head_start)


def build_upstream(recipe: Recipe, build: Callable[[Recipe], Summary]) -> None:
    ahead, upstream = _head_start.get() or HeadStart(), upstream_of(recipe)
    ahead.count_as_built(recipe)
    if upstream and not ahead.is_built(upstream):
        ahead.upstream.append(build(upstream))


class _RunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(RuntimeError):  # from a thread outside the run
            get_run_logger().log(record.levelno, "%s", record.getMessage())


@contextmanager
def _logging_to_run() -> Iterator[None]:
    handler, level, propagate = _RunLog(), log.level, log.propagate
    if not any(isinstance(known, _RunLog) for known in log.handlers):  # as in a subflow
        log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def watched_run() -> Iterator[threading.Event]:
    """Logs to the flow run, and gives what is set when that is cancelled. A second call in one run adds nothing."""
    run, watched = _current_run(), _watched.get()
    if watched and watched[0] == run.id:
        yield watched[1]
        return
    announce_run(str(run.id))
    with _logging_to_run(), cancellable(run.id) as cancelled, _watched.set((run.id, cancelled)):
        yield cancelled


def _current_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return context.flow_run


def _drop_missed_runs(run: FlowRun) -> None:
    """This run sees all that the scheduled runs which are overdue would have seen."""
    if run.deployment_id is None or not run.auto_scheduled:
        return
    overdue: Any = {
        "deployment_id": {"any_": [run.deployment_id]},
        "state": {"type": {"any_": [StateType.SCHEDULED]}},
        "expected_start_time": {"before_": datetime.datetime.now(datetime.UTC)},
        "tags": {"all_": ["auto-scheduled"]},
    }
    with get_client(sync_client=True) as client:
        while missed := client.read_flow_runs(flow_run_filter=filters.FlowRunFilter(**overdue)):
            for other in missed:
                state: Any = Cancelled(name="Skipped", message="It was overdue, and another run has covered it.")
                client.set_flow_run_state(other.id, state, force=True)


@contextmanager
def flow_job(recipe: Recipe) -> Iterator[Job]:
    """Inside a flow: holds the output's lock, and gives the job that the tasks of `h5press.tasks` take."""
    _drop_missed_runs(_current_run())
    ahead = _head_start.get()
    with (
        watched_run() as cancelled,
        (ahead and ahead.hand_over(recipe)) or open_job(recipe, None, bars(None), cancelled) as job,
    ):
        job.cancelled = cancelled
        job.progress.observers.append(LogLines())
        for note in job.notes:  # of the stages that ran ahead
            log.info(note)
        yield job
