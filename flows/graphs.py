"""The graphs. A flow's body names its tasks and nothing else."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from prefect import Flow, runtime

from h5press.api.verify import Verification
from h5press.errors import CancelledError
from h5press.flows.cancelling import Stopped
from h5press.flows.notifications import notify_failure, print_outcome, print_served, run_name, tidy_after_crash
from h5press.flows.prefect_internals import outlive_leases
from h5press.flows.runs import build_upstream, flow_job, watched_run
from h5press.flows.server import connected
from h5press.format.folder.history import until_it_wins
from h5press.packing.job import Summary
from h5press.recipe import Recipe
from h5press.tasks import stages

_NO_RECIPE = Recipe()  # if a parameter were required, Prefect's "Quick run" would open a form


class _SelfServingFlow[**P, R](Flow[P, R]):
    """With no server configured, Prefect's own temporary one would lose the run's tasks when the process exits."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with connected():
            try:
                return super().__call__(*args, **kwargs)
            except Stopped as stop:
                raise (KeyboardInterrupt if stop.is_interrupt else CancelledError)(str(stop)) from None


def _flow[**P, R](function: Callable[P, R]) -> Flow[P, R]:
    @wraps(function)
    def watched(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with watched_run():
                return function(*args, **kwargs)
        except Stopped as stop:  # no hook is called for it
            print_served(runtime.flow_run.flow_name or "", runtime.flow_run.parameters, f"Cancelled: {stop}")
            raise

    return _SelfServingFlow(
        watched,
        name=f"h5press-{function.__name__}",
        flow_run_name=run_name,
        persist_result=False,
        on_completion=[print_outcome],
        on_failure=[print_outcome, notify_failure],
        on_crashed=[tidy_after_crash, print_outcome, notify_failure],
    )


@_flow
@until_it_wins
def pack(recipe: Recipe = _NO_RECIPE) -> Summary:
    """Packs a dataset into a verified HDF5 file or a folder of them, or brings that pack up to date."""
    build_upstream(recipe, pack)
    with flow_job(recipe) as job:
        plan = stages.plan(job)
        scanned = stages.scan(job, plan)
        layout = stages.infer(job, scanned)
        draft = stages.create(job, layout)
        filled = stages.fill(job, draft)
        verified = stages.checksum(job, filled)
        checked = stages.check(job, verified)
        return stages.attributes(job, checked)


@_flow
def verify(recipe: Recipe = _NO_RECIPE) -> Verification:
    """Recomputes the checksums of a recipe's output, and fails if it is damaged."""
    return stages.verify(recipe)


outlive_leases([pack.name, verify.name])
