"""Finds the finished work that can be kept, in the previous version and in the spool of an interrupted run.

One rule serves both: work is kept only if the fingerprints of its inputs and of the transform still match.
"""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from h5press.errors import DataError, FileError, OutputExistsError
from h5press.format.checksums import find_damage
from h5press.format.records import LEDGER
from h5press.format.table import Pack, Table
from h5press.format.types import ValueType
from h5press.packing.context import Handle
from h5press.packing.dependencies.files import hash_files, stamp_files
from h5press.packing.dependencies.rule import Rule
from h5press.packing.dependencies.uses import Journal
from h5press.packing.dispatch import ENDLESS
from h5press.packing.job import Job
from h5press.packing.pieces import Coverage, Group, Piece
from h5press.packing.preparation import source_name
from h5press.packing.split_guards import refuse_splitting_by_content
from h5press.packing.spool import Spool, Spooled
from h5press.packing.workers import IO_THREADS
from h5press.sources.base import cut_by_size, shown_path
from h5press.sources.classes import fixed_classes
from h5press.sources.packs import row_bytes
from h5press.storage.files import Array


@dataclass
class Plan:
    pieces: list[Piece] = field(default_factory=list)
    removed: int = 0
    damaged: bool = False

    def gaps(self, length: int | None) -> list[tuple[int, int]]:
        """The ranges of inputs that no piece covers."""
        covered = sorted((piece.covers.start, piece.covers.stop) for piece in self.pieces)
        starts = [0, *(stop for _, stop in covered)]
        stops = [*(start for start, _ in covered), ENDLESS if length is None else length]
        return [(start, stop) for start, stop in zip(starts, stops) if start < stop]


class _Store(NamedTuple):
    """A ledger of finished inputs, and the spooled piece that holds their rows, or None for the previous version."""

    ledger: Array
    spooled: Spooled | None


def _lookup(known: Array, wanted: Array) -> Array:
    """Where each wanted hash is among the known ones, or -1. Zero matches nothing."""
    if not len(known):
        return np.full(len(wanted), -1)
    if len(known) == len(wanted) and known.all() and np.array_equal(known, wanted):
        return np.arange(len(known))
    order = np.argsort(known, kind="stable")
    found = order[np.minimum(np.searchsorted(known[order], wanted), len(known) - 1)]
    return np.where((known[found] == wanted) & (wanted != 0), found, -1)


def _inspect(handle: Handle, contents: bool, task: tuple[Array, Array]) -> tuple[Array, Array]:
    """The stamps, or the content hashes, of some inputs."""
    source, (indices, facts) = handle.context().source, task
    found = []
    for index, seed in zip(indices.tolist(), facts.tolist()):
        paths = source.files(index)
        stamp, trusted = stamp_files(paths)
        value = hash_files(paths, stamp * trusted) if contents else stamp * trusted
        found.append(value and value ^ seed)
    return indices, np.array(found, np.uint64)


def _identify(job: Job, survey: Array, known: Array) -> Array:
    """The survey with real stamps and fingerprints, for the inputs whose keys are known. Content is read only
    where the stamp has changed."""
    if not job.source.has_files:
        return survey
    current = survey.copy()
    current["stamp"] = current["fingerprint"] = 0

    def tasks(indices: Array, size: int) -> list[tuple[Array, Array]]:
        return [
            (indices[at : at + size], survey["fingerprint"][indices[at : at + size]])
            for at in range(0, len(indices), size)
        ]

    familiar = np.flatnonzero(_lookup(known["key"], survey["key"]) >= 0)
    for task in tasks(familiar, 4096):
        job.check_cancelled()
        current["stamp"][task[0]] = _inspect(job.handle, False, task)[1]
    same = _lookup(known["stamp"], current["stamp"])
    current["fingerprint"][same >= 0] = known["fingerprint"][same[same >= 0]]
    touched = familiar[same[familiar] < 0]
    current["fingerprint"][touched] = list(map(job.touched.get, current["stamp"][touched].tolist()))
    touched = touched[current["fingerprint"][touched] == 0]
    job.progress.start("compare", len(touched), "files")
    for indices, hashes in job.workers.map(partial(_inspect, job.handle, True), tasks(touched, 256), IO_THREADS):
        current["fingerprint"][indices] = list(
            map(job.touched.remember, current["stamp"][indices].tolist(), hashes.tolist())
        )
        job.progress.advance(len(indices))
    return current


def _check_same_source(job: Job, previous: Table, ledger: Array | None, current: Array | None) -> None:
    """A source that has moved is known by its content."""
    if (previous.manifest["source"], previous.manifest["source_kind"]) == (source_name(job), job.source.kind):
        return
    if (
        ledger is not None
        and current is not None
        and (_lookup(current["fingerprint"], ledger["fingerprint"]) >= 0).mean() >= 0.5
    ):
        return
    raise OutputExistsError(
        f"{shown_path(str(job.output))} is a pack of {previous.manifest['source']}, not of {source_name(job)}. "
        "To replace it, pass --exists overwrite."
    )


def _check_classes(job: Job, previous: Table) -> None:
    for name, before in previous.classes.items():
        after = before if fixed_classes(job.recipe, name) else job.source.classes.get(name, before)
        for number, (old, new) in enumerate(zip(before, after)):
            if old != new:
                kept = [*before, *(found for found in after if found not in before)]
                others = job.recipe.classes if isinstance(job.recipe.classes, dict) else {}
                line = json.dumps({**others, name: kept} if len(job.source.classes) > 1 else kept, ensure_ascii=False)
                raise DataError(
                    f"The classes have changed, so {name} {number} would mean {new!r} instead of {old!r}, which would "
                    f"spoil trained models. To keep the numbering, add to the recipe (or pass as --classes):\n"
                    f"classes: {line}\nTo renumber, pass --exists overwrite."
                )


def _without_inputs(ledger: Array, keys: list[int]) -> Array:
    ledger = ledger.copy()
    ledger["fingerprint"][np.isin(ledger["key"], np.array(keys, np.uint64))] = 0
    return ledger


def _interrupted_work(job: Job, spool: Spool, rule: Rule, has_keys: bool) -> tuple[list[Spooled], list[int]]:
    """The pieces to carry on from, and the keys of the inputs in them whose own files have changed."""
    journal, is_dry = Journal(spool.folder, spool.rule), job.recipe.dry_run
    uses, is_ours = journal.read(), (has_keys or job.resumable) and spool.has_pieces()
    if is_ours and (reason := rule.change_since(uses) or (uses.primed and not has_keys and "the first row matters")):
        job.note(f"The work of an earlier run is not used, because {reason}.")
        is_ours = False
    spooled = list((spool if is_ours else replace(spool, rule="")).recover(discard=not is_dry))
    if not spooled and not is_dry:
        journal.clear()
    return spooled, rule.keep(uses) if spooled else []


def _without_damaged(job: Job, plan: Plan, ledger: Array) -> Array:
    assert job.previous is not None
    ledger, ends = ledger.copy(), np.cumsum(ledger["rows"])
    for damage in find_damage(job.previous):
        job.note(f"The previous file is damaged ({damage}). Those rows are evaluated again.")
        ledger["fingerprint"][(ends > damage.start) & (ends - ledger["rows"] < damage.stop)] = 0
        plan.damaged = True
    return ledger


def plan_reuse(job: Job, spool: Spool, survey: Array | None, rule: Rule) -> Plan:
    plan, previous = Plan(), job.previous
    rule.forget_kept()
    spooled, stale = _interrupted_work(job, spool, rule, survey is not None)
    try:
        before = previous.ledger() if previous else None
    except FileError:
        before = None
    stores = [_Store(before, None)] if before is not None else []
    ledgers = ((found.piece.covers.ledger, found) for found in spooled)
    stores += [_Store(_without_inputs(ledger, stale), found) for ledger, found in ledgers if ledger is not None]
    known = np.concatenate([np.empty(0, LEDGER), *(store.ledger for store in stores)])
    current = _identify(job, survey, known) if survey is not None and stores else None
    if previous:
        _check_same_source(job, previous, before, current)
        _check_classes(job, previous)
        refuse_splitting_by_content(job, previous)
        uses = rule.recorded_in(previous)
        reason = "the source has no fingerprints" if survey is None else "it has no ledger" if before is None else None
        reason = reason or rule.reason_against(previous) or rule.change_since(uses)
        if reason or not isinstance(previous, Pack):
            job.note(f"Every row is evaluated, because {reason or 'rows are not copied from the padded layout'}.")
            stores = [store for store in stores if store.spooled]
        elif before is not None:
            stores[0] = _Store(_without_inputs(_without_damaged(job, plan, before), rule.keep(uses)), None)
        if before is not None and survey is not None:
            plan.removed = int((_lookup(survey["key"], before["key"]) < 0).sum())
    if survey is None:
        plan.pieces = _by_position(spooled, job.source.length)
    elif current is not None and stores:
        plan.pieces = _by_fingerprint(job, spool, stores, current)
    if rule.is_primed and not any(piece.covers.start == piece.first_row == 0 for piece in plan.pieces):
        job.note("Every row is evaluated, because the transform keeps something of the first row, which has changed.")
        plan.pieces = []
    if resumed := sum(piece.covers.rows for piece in plan.pieces if piece.store == "spool"):
        job.note(f"Carrying on from {resumed:,} rows that an earlier run finished.")
    return plan


def _by_position(spooled: list[Spooled], length: int | None) -> list[Piece]:
    pieces: list[Piece] = []
    for piece in sorted((found.piece for found in spooled), key=lambda p: (p.covers.start, -p.covers.stop)):
        if (not pieces or piece.covers.start >= pieces[-1].covers.stop) and piece.covers.stop <= (length or ENDLESS):
            pieces.append(replace(piece, reused=True))
    return pieces


def _runs(origins: Array, owners: Array) -> list[tuple[int, int]]:
    """The ranges of inputs that are consecutive entries of one store."""
    breaks = np.flatnonzero((np.diff(origins) != 1) | (np.diff(owners) != 0)) + 1
    edges = np.r_[0, breaks, len(origins)]
    found = origins[edges[:-1]] >= 0
    return list(zip(edges[:-1][found].tolist(), edges[1:][found].tolist()))


def _by_fingerprint(job: Job, spool: Spool, stores: list[_Store], current: Array) -> list[Piece]:
    edges = np.cumsum([0, *(len(store.ledger) for store in stores)])
    origins = _lookup(np.concatenate([store.ledger["fingerprint"] for store in stores]), current["fingerprint"])
    owners = np.searchsorted(edges, origins, "right") - 1
    unit, pieces = job.pipeline.unit, list[Piece]()
    previous = _Previous(job, stores[0].ledger) if stores[0].spooled is None else None
    for start, stop in _runs(origins, owners):
        store = stores[owners[start]]
        shift = int(origins[start] - edges[owners[start]]) - start
        if unit > 1:  # only whole batches that were batches before
            both_end = stop == len(current) and stop + shift == len(store.ledger)
            start, stop = -(-start // unit) * unit, stop if both_end else stop // unit * unit
            if shift % unit or start >= stop:
                continue
        ledger = current[start:stop].copy()
        ledger["rows"] = store.ledger["rows"][start + shift : stop + shift]
        if store.spooled:
            pieces += _from_spool(job, spool, store.spooled, _coverage(start, ledger), start + shift)
        elif previous:
            pieces += previous.pieces(start, ledger, start + shift)
    if previous and not previous.keeps_its_types():
        job.note("Every row is evaluated, because a row that decided a column's dtype is gone.")
        return [piece for piece in pieces if piece.store == "spool"]
    return pieces


def _coverage(start: int, ledger: Array) -> Coverage:
    counts = ledger["rows"]
    return Coverage(start, start + len(ledger), None if (counts == 1).all() else counts.copy(), ledger)


def _from_spool(job: Job, spool: Spool, spooled: Spooled, covers: Coverage, first: int) -> list[Piece]:
    piece = spooled.piece
    if covers.stop - covers.start == piece.covers.stop - piece.covers.start or job.recipe.dry_run:
        return [replace(piece, covers=covers, reused=True)]
    if any(set(profile.seen) - {profile.type} for profile in piece.profiles.values()):
        return []  # which of its mixed types a part of it has is no longer known
    rows = int(piece.covers.rows_each()[:first].sum()) + np.arange(covers.rows)
    cells = {name: part.take(rows) for name, part in spool.read(spooled).items() if covers.rows}
    return [replace(spool.write(Group(covers, piece.structure if cells else None, cells)), reused=True)]


class _Previous:
    """Describes rows of the previous version as pieces.

    A column that mixes types is stored in one, and its schema names a row of each. While those rows stay, a clean
    pack would choose the same type.
    """

    def __init__(self, job: Job, ledger: Array) -> None:
        assert isinstance(job.previous, Pack)
        self._pack, self._unit = job.previous, job.pipeline.unit
        self._first_rows = np.r_[0, np.cumsum(ledger["rows"])]
        self._mixed = {
            name: {ValueType(*found): row for found, row in listed}
            for name, listed in self._pack.manifest["mixed"].items()
        }
        self._unseen = {(name, row) for name, rows in self._mixed.items() for row in rows.values()}
        try:
            self._bytes = np.r_[0, np.cumsum(row_bytes(self._pack, list(self._pack.schema.columns)))][self._first_rows]
        except FileError:  # a damaged index
            self._bytes = self._first_rows * (self._pack.file.identity.size // self._pack.schema.length + 1)

    def keeps_its_types(self) -> bool:
        return not self._unseen

    def pieces(self, start: int, ledger: Array, first: int) -> list[Piece]:
        edges = np.r_[0 : len(ledger) : self._unit, len(ledger)]
        cuts = [(int(edges[a]), int(edges[b])) for a, b in cut_by_size(np.diff(self._bytes[first + edges]))]
        return [self._piece(_coverage(start + a, ledger[a:b]), int(self._first_rows[first + a])) for a, b in cuts]

    def _piece(self, covers: Coverage, first_row: int) -> Piece:
        rows, schema = range(first_row, first_row + covers.rows), self._pack.schema
        profiles = {name: self._pack.profile(name, rows) for name in schema.columns if rows}
        for name, witnesses in self._mixed.items() if rows else ():
            profiles[name].seen = {found: row - first_row for found, row in witnesses.items() if row in rows}
            self._unseen -= {(name, row) for row in witnesses.values() if row in rows}
        return Piece(covers, schema.structure if rows else None, profiles, "previous", first_row=first_row, reused=True)
