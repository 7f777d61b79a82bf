"""The stages as Prefect tasks."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled

from h5press.api import verify as verification
from h5press.api.report import printable, summary_line
from h5press.errors import CancelledError, FileError, is_passing
from h5press.packing import stages
from h5press.packing.job import Job, Summary
from h5press.recipe import Recipe
from h5press.tasks.artifacts import announce_version, link_dashboard, publish_report

RETRY_DELAYS = [2.0, 15.0, 60.0]
log = logging.getLogger("h5press")


class Sealed[T]:
    """A stage's result. Prefect draws an edge for the object, and does not walk through all that is inside."""

    def __init__(self, result: T | None) -> None:
        self.result = result

    @property
    def dataset(self) -> Any:
        return getattr(self.result, "dataset", None)


def _is_worth_retrying(_task: Any, _run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, BaseException) and is_passing(state.data)


class _Stage[**P, T](Task[P, T]):
    """A task ends as Cancelled only by returning that state, and its caller must then stop too."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if isinstance(result, State) and not kwargs.get("return_state"):
            raise CancelledError
        return result


def _stage[**P, T](function: Callable[P, T]) -> Task[P, T]:
    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            if args and isinstance(job := args[0], Job) and function.__name__ in job.done_ahead:
                return Sealed(job.done_ahead.pop(function.__name__))
            return function(*args, **kwargs)
        except CancelledError, KeyboardInterrupt:
            return Cancelled()

    return _Stage(
        run,
        task_run_name=function.__name__,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_is_worth_retrying,
    )


@_stage
def plan(job: Job) -> Sealed[stages.Plan]:
    """Lists the source, and finds the finished rows that can be kept."""
    return Sealed(stages.plan(job))


@_stage
def scan(job: Job, plan: Sealed[stages.Plan]) -> Sealed[stages.Scanned]:
    """Evaluates the other inputs, and drops what `unique` and `exclude` ask to."""
    link_dashboard(job)
    return Sealed(stages.scan(job, plan.result))


@_stage
def infer(job: Job, scanned: Sealed[stages.Scanned]) -> Sealed[stages.Layout]:
    """Finds the schema."""
    return Sealed(stages.infer(job, scanned.result))


@_stage
def create(job: Job, layout: Sealed[stages.Layout]) -> Sealed[stages.Draft]:
    """Writes the skeleton of the file."""
    return Sealed(stages.create(job, layout.result))


@_stage
def fill(job: Job, draft: Sealed[stages.Draft]) -> Sealed[stages.Filled]:
    """Copies the rows."""
    return Sealed(stages.fill(job, draft.result))


@_stage
def checksum(job: Job, filled: Sealed[stages.Filled]) -> Sealed[stages.Verified]:
    """Reads them back, and computes the digest."""
    return Sealed(stages.checksum(job, filled.result))


@_stage
def check(job: Job, verified: Sealed[stages.Verified]) -> Sealed[stages.Checked]:
    """Runs the checks. What it returns has the unpublished version as `dataset`, or None if nothing has changed."""
    return Sealed(stages.check(job, verified.result))


@_stage
def attributes(job: Job, checked: Sealed[stages.Checked]) -> Summary:
    """Publishes the version, with its report and its event, and returns the summary."""
    summary = job.summary or stages.attributes(job, checked.result)
    if checked.result and summary.changed:
        announce_version(job, summary)
    log.info(summary_line(summary.to_json()))
    publish_report(job, summary)
    return summary


@_stage
def verify(recipe: Recipe) -> verification.Verification:
    result = verification.verify(str(recipe.resolved().output))
    if not result.ok:
        raise FileError(str(result))
    log.info(printable(str(result)))
    return result
