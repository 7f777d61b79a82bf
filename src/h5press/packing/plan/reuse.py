"""Finds the finished work that can be kept, in the previous version and in the shards of an interrupted run.

One rule serves both: work is kept only if the fingerprints of its inputs and of the transform still match.
"""

import os
from collections.abc import Mapping
from functools import partial

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.dependencies.uses import Journal, Uses
from h5press.errors import FileError
from h5press.format.damage import find_damage, shard_damage
from h5press.format.folder.large_cells import has_large_cells
from h5press.format.folder.version import FolderPack, Shard
from h5press.format.readable import Direct
from h5press.format.records import are_bad
from h5press.format.runs import grouped
from h5press.format.table import Table
from h5press.format.types import ValueType
from h5press.packing.checkpoint import Checkpoint
from h5press.packing.checks.source import check_classes, check_same_source
from h5press.packing.checks.splits import refuse_splitting_by_content
from h5press.packing.job import Job
from h5press.packing.pieces import Coverage, Piece
from h5press.packing.plan.cuts import Cuts
from h5press.packing.plan.inputs import identify
from h5press.packing.plan.preparation import has_same_wrapping
from h5press.packing.plan.rule import Rule
from h5press.packing.workers.dispatch import ENDLESS
from h5press.storage.files import Array
from h5press.storage.hashes import lookup
from h5press.storage.remote.buckets import Status
from h5press.storage.remote.pages import pages
from h5press.storage.remote.urls import Url
from h5press.storage.threads import overlap
from h5press.words import counted

_FEWEST_SHUFFLED_ROWS = 10_000


def find_reusable(job: Job, checkpoint: Checkpoint, journal: Journal, survey: Array | None, rule: Rule) -> list[Piece]:
    rule.forget_kept()
    previous, finished = job.previous, _interrupted_work(job, checkpoint, journal, rule, survey is not None)
    try:
        before = previous.ledger() if previous else None
    except FileError:
        before = None
    ledgers = [found for found in (before, *(piece.covers.ledger for piece in finished)) if found is not None]
    current = identify(job, survey, np.concatenate(ledgers)) if survey is not None and ledgers else None
    job.handle.cache["current"] = current if before is not None and are_bad(before).any() else None
    if previous:
        check_same_source(job, previous, before, current)
        check_classes(job, previous)
        refuse_splitting_by_content(job, previous)
        finished[:0] = _previous_work(job, previous, before, current, rule, survey is not None)
    if survey is None:
        pieces = _by_position(finished, job.source.length)
    else:
        pieces = _by_fingerprint(job, finished, current) if current is not None and finished else []
    if rule.is_primed and not any(piece.covers.start == piece.starts()[0] == 0 for piece in pieces):
        job.note("Every row is evaluated, because the transform keeps something of the first row, which has changed.")
        pieces = []
    if resumed := sum(piece.covers.rows for piece in pieces if piece.table is not previous):
        job.note(f"Carrying on from {counted(resumed, 'row')} that an earlier run finished.")
    return pieces


def _without_inputs(ledger: Array, keys: list[int]) -> Array:
    ledger = ledger.copy()
    ledger["fingerprint"][np.isin(ledger["key"], np.array(keys, np.uint64))] = 0
    return ledger


def _interrupted_work(job: Job, checkpoint: Checkpoint, journal: Journal, rule: Rule, has_keys: bool) -> list[Piece]:
    is_ours = (has_keys or job.resumable) and not job.only_looks and checkpoint.has_pieces()
    uses = Journal(checkpoint.folder, checkpoint.rule, job.index).read() if is_ours else Uses()
    if is_ours and (reason := rule.change_since(uses) or (uses.primed and not has_keys and "the first row matters")):
        job.note(f"The work of an earlier run is not used, because {reason}.")
        is_ours = False
    recovered = checkpoint.recover() if is_ours else {}
    if not job.recipe.dry_run:
        checkpoint.forget(but=list(recovered))
        if job.follows_interruption:
            job.sweep()
        if not recovered:
            journal.clear()
    stale = rule.keep(uses) if recovered else []
    for covers in (piece.covers for piece in recovered.values()):
        covers.ledger = None if covers.ledger is None else _without_inputs(covers.ledger, stale)
    return list(recovered.values())


def _previous_work(
    job: Job, previous: Table, ledger: Array | None, current: Array | None, rule: Rule, has_keys: bool
) -> list[Piece]:
    uses = rule.recorded_in(previous)
    reason = "the source has no fingerprints" if not has_keys else "it has no ledger" if ledger is None else None
    reason = reason or rule.reason_against(previous) or rule.change_since(uses)
    if reason or ledger is None or current is None or not isinstance(previous, Direct):
        job.note(f"Every row is evaluated, because {reason or 'rows are not copied from the padded layout'}.")
        return []
    if _is_quicker_to_parse(job, ledger, current):
        job.note(
            "Every row is evaluated, because the table is in another order, and parsing it is quicker than sorting."
        )
        return []
    ledger = _without_inputs(ledger, rule.keep(uses))
    ends = np.cumsum(ledger["rows"])
    is_same = (
        np.array_equal(ledger["fingerprint"], current["fingerprint"])
        and has_same_wrapping(job)
        and not job.must_be_rewritten
    )
    for start, stop in () if job.only_looks else _damaged_rows(job, previous, is_same):
        ledger["fingerprint"][np.searchsorted(ends, start, "right") : np.searchsorted(ends, stop) + 1] = 0
        job.needs_repair = job.has_damaged_rows = True
    covers = Coverage(range(len(ledger)), ledger["rows"], ledger)
    mixed = previous.manifest["mixed"].items()
    seen = {name: {ValueType(*found): covers.input_of(row) for found, row in listed} for name, listed in mixed}
    return [Piece(covers, previous, seen, reused=True)]


def _is_quicker_to_parse(job: Job, ledger: Array, current: Array) -> bool:
    """Whether a plain table's rows have mostly lost their neighbours. A sample tells."""
    is_costly = job.source.has_files or job.pipeline.user_steps or job.pipeline.tokenizer
    if job.source.kind != "table" or is_costly or len(current) < _FEWEST_SHUFFLED_ROWS:
        return False
    pairs = np.random.default_rng(0).integers(len(current) - 1, size=(256, 1)) + np.arange(2)
    first, second = lookup(ledger["fingerprint"], current["fingerprint"][pairs.reshape(-1)]).reshape(-1, 2).T
    return bool(((first >= 0) & (second >= 0) & (second != first + 1)).mean() > 0.25)


def _damaged_rows(job: Job, previous: Table, is_same: bool) -> list[tuple[int, int]]:
    """All of a file is read. Of a trusted shard, only what the next digest needs is, if anything has changed."""
    if not isinstance(previous, FolderPack):
        damage = find_damage(previous)
        for found in damage:
            job.note(f"The previous file is damaged ({found}). Those rows are evaluated again.")
        return [(found.start, found.stop) for found in damage]
    large, damaged = {name for name, column in previous.schema.columns.items() if has_large_cells(column)}, []
    listed = job.shard_folder.listing() if isinstance(job.shard_folder, Url) else None
    causes = overlap(partial(_shard_damage, job, listed, large, is_same), previous.shards, listed is not None)
    for number, cause in enumerate(causes):
        if cause:
            job.note(f"{cause} Its rows are evaluated again. Earlier versions that use it stay damaged.")
            damaged.append(number)
    runs = np.flatnonzero(np.isin(previous.runs[:, 0], damaged))
    return list(zip(previous.edges[runs].tolist(), previous.edges[runs + 1].tolist()))


def _look_at(shard: Shard, listed: Mapping[str, Status] | None) -> tuple[int, int, bool]:
    """Its size and stamp as they are now, and whether it has been marked as damaged."""
    if listed is None:
        status = os.stat(shard.path)
        return status.st_size, status.st_mtime_ns, shard.damage_marker.exists()
    if shard.name not in listed:
        raise FileNotFoundError
    return listed[shard.name].size, listed[shard.name].tag, shard.damage_marker.name in listed


def _shard_damage(
    job: Job, listed: Mapping[str, Status] | None, large: set[str], is_same: bool, shard: Shard
) -> str | None:
    """A shard is trusted if it looks as it did when it was last found whole. A copy of the pack is read once."""
    job.check_cancelled()
    try:
        size, stamp, is_marked = _look_at(shard, listed)
    except FileNotFoundError:
        return f"The shard {shard.path} is missing."
    key = xxh3_64_intdigest(f"{shard.name} {stamp}".encode())
    is_trusted = size == shard.stored_bytes and (stamp == shard.stamp or job.touched.get(key)) and not is_marked
    if listed is not None and not is_trusted:
        pages.forget(shard.path)
    cause = None if is_trusted and is_same else shard_damage(shard, large if is_trusted else ())
    if cause is None and not is_trusted and not job.recipe.dry_run:
        job.touched.remember(key, 1)
        shard.damage_marker.unlink(missing_ok=True)
    shard.stamp = stamp
    return cause


def _by_position(finished: list[Piece], length: int | None) -> list[Piece]:
    pieces: list[Piece] = []
    for piece in sorted(finished, key=lambda piece: (piece.covers.start, -piece.covers.stop)):
        if (not pieces or piece.covers.start >= pieces[-1].covers.stop) and piece.covers.stop <= (length or ENDLESS):
            pieces.append(piece)
    return pieces


def _in_whole_batches(origins: Array, edges: Array, cuts: Cuts) -> Array:
    """Which inputs are in a batch that was a batch before. `edges` are where the finished pieces' entries start.

    Where keys decide the cuts, those of its batch are part of an input's fingerprint.
    """
    numbers, owners = np.arange(len(origins)), np.searchsorted(edges, origins, "right") - 1
    starts, batches, unit = cuts.starts(len(origins)), cuts.of_each(len(origins)), cuts.size
    heads = starts[batches]
    fits = (origins >= 0) & (origins - origins[heads] == numbers - heads) & (owners == owners[heads])
    if cuts.edges is None:
        fits &= (origins - edges[owners]) % unit == numbers % unit
        fits[-1] &= len(origins) % unit == 0 or origins[-1] + 1 == edges[owners[-1] + 1]
    whole: Array = np.logical_and.reduceat(fits, starts)[batches]
    return whole


def _by_fingerprint(job: Job, finished: list[Piece], current: Array) -> list[Piece]:
    ledgers = [piece.covers.ledger for piece in finished if piece.covers.ledger is not None]
    edges, known = np.cumsum([0, *map(len, ledgers)]), np.concatenate(ledgers)
    origins, unit = lookup(known["fingerprint"], current["fingerprint"]), job.pipeline.unit
    inputs = np.flatnonzero(origins >= 0 if unit == 1 else _in_whole_batches(origins, edges, job.cuts))
    owners, pieces = np.searchsorted(edges, origins[inputs], "right") - 1, []
    for places in grouped(owners):
        owner, own = owners[places[0]], inputs[places]
        ledger = current[own]
        counts = ledger["rows"] = known["rows"].take(origins.take(own))
        covers = Coverage(own, None if (counts == 1).all() else counts, ledger)
        if piece := finished[owner].part(origins[own] - edges[owner], covers):
            pieces.append(piece)
        elif finished[owner].table is job.previous:
            job.note("Every row is evaluated, because a row that decided a column's dtype is gone.")
    return pieces
