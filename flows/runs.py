"""Ties a job to the flow run that it is part of: logs, progress, cancellation and missed runs."""

import contextvars
import datetime
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from prefect import get_client, get_run_logger
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound
from prefect.states import Cancelled

from h5press.errors import CancelledError
from h5press.flows.server import announce_run
from h5press.packing.chains import upstream_of
from h5press.packing.job import Job
from h5press.packing.progress import bars
from h5press.packing.workspace import open_job
from h5press.recipe import Recipe
from h5press.tasks.progress import ProgressArtifacts

log = logging.getLogger("h5press")
_POLL_SECONDS = 1.5
_built = contextvars.ContextVar[set[str] | None]("built", default=None)


@contextmanager
def building_each_once() -> Iterator[None]:
    """Within it, a recipe that several others build on is run for the first of them only."""
    token = _built.set(set())
    try:
        yield
    finally:
        _built.reset(token)


def upstream_to_build(recipe: Recipe) -> Recipe | None:
    built, upstream = _built.get(), upstream_of(recipe)
    if built is None:
        return upstream
    is_built = upstream and upstream.file and os.path.realpath(upstream.file) in built
    built.add(os.path.realpath(recipe.file or ""))
    return None if is_built else upstream


class _RunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(RuntimeError):  # from a thread outside the run
            get_run_logger().log(record.levelno, "%s", record.getMessage())


@contextmanager
def _logging_to_run() -> Iterator[None]:
    handler, level, propagate = _RunLog(), log.level, log.propagate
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
def _watching_for_cancel(run: FlowRun) -> Iterator[threading.Event]:
    """Prefect stops a cancelled run only if a runner or a worker started it."""
    cancelled, finished = threading.Event(), threading.Event()

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
                if client.read_flow_run(run.id).state_type in (StateType.CANCELLING, StateType.CANCELLED):
                    cancelled.set()

    threading.Thread(target=contextvars.copy_context().run, args=(watch,), daemon=True).start()
    try:
        yield cancelled
    except CancelledError as error:
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(run.id, Cancelled(message=str(error)), force=True)
        raise Abort(str(error)) from error  # after any other exception, Prefect would make the run Failed
    finally:
        finished.set()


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
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    run = context.flow_run
    announce_run(str(run.id))
    _drop_missed_runs(run)
    with (
        _logging_to_run(),
        _watching_for_cancel(run) as cancelled,
        open_job(recipe, None, [*bars(None), ProgressArtifacts()], cancelled) as job,
    ):
        yield job
