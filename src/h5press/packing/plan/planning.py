"""The plan: the finished rows to keep, and the inputs to evaluate. A dry run stops here."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from h5press.dependencies.fingerprint import fingerprint
from h5press.dependencies.uses import Journal
from h5press.errors import DataError, FileError
from h5press.format.folder.history import pruned
from h5press.format.opening import open_table
from h5press.format.records import are_bad
from h5press.packing.checkpoint import MOST_HELD_BYTES, Checkpoint
from h5press.packing.checks.source import shrink_refusal
from h5press.packing.job import Job
from h5press.packing.pieces import Piece, ranges_of
from h5press.packing.plan import preparation
from h5press.packing.plan.reuse import find_reusable
from h5press.packing.plan.rule import Rule
from h5press.packing.plan.spot_checks import first_difference
from h5press.packing.workers.dispatch import ENDLESS, Dispatcher
from h5press.packing.write.compaction import SMALL_SHARE
from h5press.storage.files import Array, FileRef
from h5press.storage.hashes import lookup
from h5press.storage.index import Keep
from h5press.storage.publish import prunable_versions
from h5press.words import counted


@dataclass
class Plan:
    """`survey` is a ledger of the inputs as they are now. It is None if they have no fingerprints."""

    pieces: list[Piece]
    rule: Rule
    keys: list[str] | None
    survey: Array | None
    checkpoint: Checkpoint
    journal: Journal
    dispatcher: Dispatcher
    is_spent: bool = False


def gaps(pieces: list[Piece], length: int | None) -> list[tuple[int, int]]:
    """The ranges of inputs that no piece covers."""
    covered = sorted(found for piece in pieces for found in ranges_of(piece.covers.inputs))
    starts = [0, *(stop for _, stop in covered)]
    stops = [*(start for start, _ in covered), ENDLESS if length is None else length]
    return [(start, stop) for start, stop in zip(starts, stops) if start < stop]


def inputs_left(job: Job, plan: Plan) -> int | None:
    """0 also if only those are left that were bad before. None for a stream."""
    if job.source.length is None:
        return None
    left = sum(stop - start for start, stop in gaps(plan.pieces, job.source.length))
    return 0 if left and _are_known_bad(job, plan) else left


def _are_known_bad(job: Job, plan: Plan) -> bool:
    """Whether the inputs are all as in the previous version, which skipped some of them."""
    with suppress(FileError):
        before, current = job.previous.ledger() if job.previous else None, job.handle.cache.get("current")
        if before is None or current is None or plan.survey is None or not plan.pieces:
            return False
        if np.array_equal(plan.survey["key"], before["key"]) and (is_bad := are_bad(before)).any():
            same_files, same_rows = (before[name] == current[name] for name in ("stamp", "fingerprint"))
            return bool(np.all(np.where(is_bad, same_files, same_rows)))
    return False


@contextmanager
def watching_state(job: Job, plan: Plan) -> Iterator[None]:
    """Around whatever calls the transforms."""
    try:
        yield
    finally:
        if job.pipeline.user_steps:
            job.state = plan.dispatcher.state or job.pipeline.watch.state
            plan.rule.remember(job.pipeline.watch)


def make_plan(job: Job) -> Plan | None:
    """None if there is nothing to write."""
    if job.recipe.exists == "skip" and job.has_output:
        table = open_table(FileRef.to(str(job.output)))
        job.note("The output exists, so it is left as it is.")
        job.finish(table.length, table.digest, table.stored_bytes, dry_run=job.recipe.dry_run)
        return None
    if "context" not in job.handle.cache:
        preparation.open_previous(job)
        job.replaced_bytes = _size_of_output(job)
        preparation.open_source(job)
    plan = _empty_plan(job)
    with watching_state(job, plan):
        plan.pieces = find_reusable(job, plan.checkpoint, plan.journal, plan.survey, plan.rule)
        job.resumable = True
        if plan.pieces and plan.survey is not None and not job.only_looks:
            _spot_check(job, plan)
    _note_pruning(job)
    if job.recipe.dry_run:
        _report(job, plan)
        return None
    if not plan.pieces:
        plan.rule.forget_kept()
    plan.journal.write(plan.rule.named())
    return plan


def _size_of_output(job: Job) -> int | None:
    with suppress(FileError, FileNotFoundError):
        return (job.previous or open_table(FileRef.to(str(job.output)))).stored_bytes if job.has_output else None
    return None


def _empty_plan(job: Job) -> Plan:
    inputs, cache = job.source.inputs(), job.handle.cache
    survey, job.cuts = preparation.survey_of(job, inputs)
    # A stage that is tried again must find its own pieces, whatever the transform has done since.
    rule = cache["rule"] = cache.get("rule") or Rule(job.source, job.pipeline, job.local, job.base_folder, job.touched)
    if job.state:
        raise DataError(f"The scan cannot be tried again, because {job.state}. Run the pack again.")
    by_position = survey is None and (preparation.source_name(job), job.source.length)
    sizes = (min(job.shard_size, MOST_HELD_BYTES), job.shard_size * SMALL_SHARE) if job.is_folder else ()
    checkpoint = Checkpoint(job.head_folder, job.shelf, job.index, fingerprint([rule.parts, by_position]), *sizes)
    journal = Journal(job.handle.folder if job.recipe.dry_run else job.head_folder, checkpoint.rule, job.index)
    job.pipeline.watching = journal, str(job.local), survey is not None
    job.needs_resume_option = survey is None
    return Plan([], rule, inputs and inputs.keys, survey, checkpoint, journal, Dispatcher(job, survey, rule.state))


def _spot_check(job: Job, plan: Plan) -> None:
    """A table or an unchanged folder with no transform needs none: only h5press's own code has run on it."""
    if job.source.is_plain_data and not job.pipeline.user_steps:
        return
    candidates = [piece for piece in plan.pieces if piece.table is job.previous or not job.recipe.dry_run]
    if job.source.kind == "folder" and job.pipeline.is_empty and not gaps(plan.pieces, job.source.length):
        return
    reason = None
    if candidates and (where := first_difference(job, plan.dispatcher, candidates)):
        reason = (
            f"{where} now gives another result. If the transform is random, pass `seed`. If native code reads "
            "files for it, list them in `depends_on`"
        )
    if reason := reason or plan.rule.news(plan.journal):
        job.note(f"Every row is evaluated, because {reason}.")
        if not job.recipe.dry_run:
            plan.checkpoint.forget()
        plan.pieces = []


def _note_pruning(job: Job) -> None:
    """A stricter `keep` than before deletes versions even where no row has changed."""
    if job.recipe.keep is None or job.previous is None:
        return
    if job.is_folder:
        count = len(job.index.versions) - len(pruned(job.output, job.index, job.keep).versions)
    elif isinstance(output := job.output, Path):
        count = sum(v.suffix == ".h5" and not v.samefile(output) for v in prunable_versions(output, job.keep))
    else:
        return job.note("A bucket keeps no earlier versions of one file, whatever `keep` says. A folder pack does.")
    if count:
        job.note(f"`keep` no longer covers {count:,} of the earlier versions, so the update deletes them.")
    if job.keep == Keep() and any(entry.pinned for entry in job.index.versions):
        job.note("Pinned versions stay, with any removed rows that they hold.")


def _report(job: Job, plan: Plan) -> None:
    length, previous, removed, counts = job.source.length, job.previous, 0, job.source.row_counts
    is_in_order = False
    with suppress(FileError):
        if previous and plan.survey is not None and (before := previous.ledger()) is not None:
            is_gone = lookup(plan.survey["key"], before["key"]) < 0
            removed = int((is_gone if counts is None else before["rows"][is_gone]).sum())
            is_in_order = np.array_equal(plan.survey["key"], before["key"])
    reused = sum(piece.covers.rows for piece in plan.pieces)
    left = gaps(plan.pieces, length) if length else []
    todo = sum(stop - start if counts is None else int(counts[start:stop].sum()) for start, stop in left)
    if not previous:
        job.note("The output would be replaced." if job.has_output else "The output does not exist yet.")
    if length is None:
        job.note("The source is a stream, so its rows cannot be counted without reading it.")
    elif removed or (todo and reused):
        job.note(
            f"It has {counted(todo, 'input')} to evaluate (new, changed or bad before), and {removed:,} to remove."
        )
    if length and (refusal := shrink_refusal(job, reused + todo)):
        job.note(f"The run may stop: {refusal}")
    if previous and not (todo or removed or is_in_order):
        job.note("The rows are in another order.")
    if previous and not preparation.has_same_wrapping(job):
        job.note("The classes, the rows to drop, the attributes or the way of storing have changed.")
    has_news = (todo and not _are_known_bad(job, plan)) or not is_in_order or job.must_be_rewritten
    is_same = previous and not has_news and preparation.has_same_wrapping(job)
    size = previous.stored_bytes if previous else 0
    job.finish(reused + todo, None, size, evaluated=todo, reused=reused, changed=not is_same, dry_run=True)
