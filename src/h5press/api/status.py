"""Whether a recipe's output is up to date. No row is evaluated, and no server is needed."""

import datetime
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from h5press.errors import H5pressError
from h5press.format.opening import open_pack
from h5press.packing.chains import chain_of
from h5press.packing.checks.declared import check_published
from h5press.packing.job import Job
from h5press.packing.plan.planning import make_plan
from h5press.packing.workspace import open_job_to_look
from h5press.recipe import Recipe
from h5press.sources.base import shown_path


@dataclass
class Status:
    """`stale_rows` counts the rows that a run would evaluate, and `age` the seconds since the last version."""

    recipe: str
    state: Literal["current", "stale", "failed", "never built"]
    reason: str = ""
    stale_rows: int = 0
    age: int | None = None
    rows: int | None = None
    bytes: int | None = None
    digest: str | None = None


def statuses(files: list[str]) -> list[Status]:
    known: dict[str | None, Status] = {}
    chains = [chain_of(Recipe(file=file)) for file in files]
    for chain in chains:
        for upstream, recipe in zip([None, *chain], chain):
            if recipe.file not in known:
                known[recipe.file] = _status(recipe, known[upstream.file] if upstream else None)
    return [known[chain[-1].file] for chain in chains]


def _status(recipe: Recipe, upstream: Status | None) -> Status:
    with open_job_to_look(recipe) as job:
        found = Status(shown_path(str(recipe.file)), "never built")
        try:
            if job.has_output:
                table = open_pack(str(job.output))
                age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(table.manifest["created"])
                facts = int(age.total_seconds()), table.length, table.stored_bytes, table.digest
                found = Status(found.recipe, "current", "", 0, *facts)
            with suppress(FileNotFoundError):
                return replace(found, state="failed", reason=job.failure_note.read_text("utf-8"))
            if found.state == "current" and upstream and upstream.state != "current":
                reason = f"{upstream.recipe} is {upstream.state}."
                return replace(found, state="stale", reason=reason, stale_rows=upstream.stale_rows)
            return _planned(job, found) if found.state == "current" else found
        except (H5pressError, FileNotFoundError) as error:
            return replace(found, state="failed", reason=f"A run would stop: {error}")


def _planned(job: Job, current: Status) -> Status:
    make_plan(job)
    assert job.summary is not None
    if not job.summary.changed:
        if job.previous:
            check_published(job, job.previous)
        return current
    reason = " ".join(note for note in job.notes if note not in job.source.notes)
    return replace(
        current, state="stale", reason=reason or "Its inputs have changed.", stale_rows=job.summary.evaluated
    )
