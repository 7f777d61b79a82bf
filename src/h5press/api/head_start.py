"""Plans while the command's own Prefect server starts, and finds the updates that need no server at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from h5press.packing import stages
from h5press.packing.chains import upstream_of
from h5press.packing.job import Job, Summary
from h5press.packing.plan.planning import inputs_left
from h5press.packing.progress import bars
from h5press.packing.workspace import open_job
from h5press.recipe import Recipe


class HeadStart(ExitStack):
    """It keeps open the first job that has work to do. That job's flow takes it over, with what its stages gave.

    After an error nothing is kept. The flow meets it again, and records, retries and notifies it like any other.
    """

    def __init__(self) -> None:
        super().__init__()
        self._built: set[str] = set()
        self._held: tuple[Recipe, Job] | None = None
        self.upstream: list[Summary] = []
        """Of the recipes that had to be run first."""

    def count_as_built(self, recipe: Recipe) -> None:
        self._built.add(os.path.realpath(recipe.file or ""))

    def is_built(self, recipe: Recipe) -> bool:
        return os.path.realpath(recipe.file or "") in self._built

    def settle(self, recipe: Recipe, on_work: Callable[[str], None]) -> Summary | None:
        """The summary, if neither it nor a recipe upstream has anything to write. `on_work` is told if one has."""
        upstream = upstream_of(recipe)
        if upstream and not self.is_built(upstream):
            if (summary := self.settle(upstream, on_work)) is None:
                return None
            self.upstream.append(summary)
        try:
            job = self.enter_context(open_job(recipe, None, bars(None)))
            _run_ahead(job, on_work)
        except Exception:
            self.close()
            return None
        if job.summary is None:
            self._held = recipe, job
            return None
        self.count_as_built(recipe)
        self.close()
        return job.summary

    def hand_over(self, recipe: Recipe) -> AbstractContextManager[Job] | None:
        if self._held is None or self._held[0].given() != recipe.given():
            return None
        (_, job), self._held = self._held, None
        return _closing(self.pop_all(), job)


@contextmanager
def _closing(stack: ExitStack, job: Job) -> Iterator[Job]:
    with stack:
        yield job


def _run_ahead(job: Job, on_work: Callable[[str], None]) -> None:
    if not (job.has_output or job.recipe.dry_run):
        on_work(f"{job.output.name}: listing the source.")
    plan = job.done_ahead["plan"] = stages.plan(job)
    if plan is None:
        return
    if (left := inputs_left(job, plan)) == 0:
        job.done_ahead["scan"] = stages.scan(job, plan)
    else:
        on_work(f"{job.output.name}: inputs to evaluate: {'all of a stream' if left is None else f'{left:,}'}.")
