"""Evaluates the inputs that the plan has left, and puts all rows in order."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format.folder.version import Shard
from h5press.format.readable import Readable, positions
from h5press.format.runs import Runs, end_to_end, flatten
from h5press.format.schema import Schema
from h5press.format.streams import windows
from h5press.packing.checkpoint import Hoard
from h5press.packing.checks.source import shrink_refusal
from h5press.packing.job import Job
from h5press.packing.pieces import Coverage, Piece, is_mixed
from h5press.packing.plan.planning import Plan, gaps, watching_state
from h5press.packing.sieve import NOTHING_SIFTED, Sieve, Sifted, dropped_in
from h5press.packing.source_rows import PartRows, SourceRows
from h5press.packing.types import ColumnTypes
from h5press.packing.workers.sequence import StateFoundError
from h5press.sources.base import shown_path
from h5press.storage.files import Array


@dataclass
class Scanned:
    """`covers` has all inputs. `is_previous` says that the rows are just those of the previous version, in order."""

    plan: Plan
    rows: Readable
    covers: Coverage
    types: ColumnTypes
    reused: int = 0
    is_previous: bool = False
    new_rows: int = 0
    """Those that are not the previous version's, before any were dropped."""
    evaluated: int = 0
    sifted: Sifted = field(default_factory=lambda: NOTHING_SIFTED)

    def rows_made(self) -> Array:
        """By each input, before any were dropped."""
        return self.covers.rows_each() + np.bincount(self.sifted.inputs, minlength=len(self.covers.inputs))

    def counts(self, job: Job) -> dict[str, Any]:
        listed = [{"where": found.where, "cause": found.cause} for found in self.covers.skipped]
        filtered = 0
        if job.pipeline.user_steps and self.covers.counts is not None:
            made = self.rows_made()
            lacking = len(made) - made.sum() if job.pipeline.batch_transform and made.max() > 1 else (made == 0).sum()
            filtered = max(0, int(lacking) - len(listed))
        dropped = {"filtered": filtered, "repeats": self.sifted.repeats, "excluded": self.sifted.excluded}
        return {
            "evaluated": self.evaluated,
            "reused": self.reused,
            "skipped": len(listed),
            "skipped_rows": listed,
            **dropped,
        }


def scan(job: Job, plan: Plan) -> Scanned:
    is_sifted = bool(job.recipe.unique or job.recipe.exclude)
    if job.pipeline.is_empty and not (plan.pieces or is_sifted) and (rows := _ready_rows(job)):
        job.source.prepare([(0, count := rows.length)])
        covers = Coverage(range(count), ledger=plan.survey)
        scanned = Scanned(plan, rows, covers, ColumnTypes(job.source), new_rows=count, evaluated=count)
    else:
        with watching_state(job, plan):
            scanned = _Scan(job, plan).run()
    if refusal := shrink_refusal(job, scanned.rows.length):
        raise RecipeError(refusal)
    return scanned


def _ready_rows(job: Job) -> Readable | None:
    """Those that need no evaluation, and are copied as they are."""
    if stored := job.source.stored():
        structure, table = stored
        return end_to_end([table], Schema.of_types(structure, table.schema.types))
    described = job.source.profiles()
    return described and SourceRows(job.handle, *described)


class _Scan:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._job, self._plan, self._source, self._dispatcher = job, plan, job.source, plan.dispatcher

    def run(self) -> Scanned:
        self._evaluate(self._plan.pieces)
        scanned, recipe = self._in_order(), self._job.recipe
        if not (recipe.unique or recipe.exclude or (self._is_reused().any() and len(dropped_in(self._job.previous)))):
            return scanned
        while len(
            (
                sieve := Sieve(self._job, cast(Runs, scanned.rows), scanned.covers, self._plan.keys, self._is_reused())
            ).returning
        ):
            self._evaluate(self._pieces_without(sieve.returning))
            scanned = self._in_order()
        count = scanned.rows.length
        scanned.rows, scanned.covers, scanned.sifted = sieve.apply()
        scanned.is_previous &= scanned.rows.length == count
        if scanned.covers.ledger is not None and self._has_dropped_a_witness(scanned):
            scanned.covers.ledger["fingerprint"] = 0
        return scanned

    def _has_dropped_a_witness(self, scanned: Scanned) -> bool:
        """A row that decided its column's type. Later runs could not tell that from the rest, so they reuse nothing."""
        for name, seen in self._types.seen.items():
            if np.isin(list(seen.values()), scanned.sifted.inputs).any():
                wanted, kept = (
                    self._types.type_of(name),
                    (scanned.rows.profile(name, rows) for rows in windows(scanned.rows.length)),
                )
                if is_mixed(wanted, seen) or not any(wanted in profile.seen for profile in kept):
                    return True
        return False

    def _is_from_previous(self, piece: Piece) -> bool:
        return piece.reused and (piece.table is None or piece.table is self._job.previous)

    def _is_reused(self) -> Array:
        found = np.zeros(sum(len(piece.covers.inputs) for piece in self._pieces()), bool)
        for piece in filter(self._is_from_previous, self._pieces()):
            found[positions(piece.covers.inputs)] = True
        return found

    def _pieces_without(self, inputs: Array) -> list[Piece]:
        """Nor the others of their batches."""
        batches, kept = self._job.cuts.of_each(self._source.length or 0), list[Piece | None]()
        for piece in self._pieces():
            entries = np.flatnonzero(~np.isin(batches[positions(piece.covers.inputs)], batches[inputs]))
            is_whole = len(entries) == len(piece.covers.inputs)
            kept += [piece] if is_whole else [piece.part(entries, piece.covers.take(entries))] if len(entries) else []
        return list(filter(None, kept))

    def _in_order(self) -> Scanned:
        pieces = sorted(self._pieces(), key=lambda piece: piece.covers.start)
        covers = _all_inputs(pieces)
        self._check_errors(len(covers.inputs))
        filled = [piece for piece in pieces if piece.table]
        if not filled:
            cause = "Every row was dropped or bad" if pieces else f"{shown_path(self._source.location)} is empty"
            example = "".join(f"\n  {found.where}: {found.cause}" for found in covers.skipped[:1])
            raise DataError(f"{cause}: there is nothing to pack.{example}")
        tables, runs = [piece.table for piece in filled if piece.table], _runs_in_order(filled)
        structure = filled[runs[0, 0]].structure
        assert structure is not None
        schema = Schema.of_types(structure, {name: self._types.type_of(name) for name in structure.names})
        rows = Runs(*flatten(tables, runs), schema)
        is_in_place = rows.length == tables[0].length and np.array_equal(runs[:, 1], np.cumsum(runs[:, 2]) - runs[:, 2])
        is_previous = tables == [self._job.previous] and is_in_place
        reused = sum(piece.covers.rows for piece in pieces if piece.reused)
        new_rows = rows.length - sum(piece.covers.rows for piece in filter(self._is_from_previous, pieces))
        return Scanned(self._plan, rows, covers, self._types, reused, is_previous, new_rows, rows.length - reused)

    def _pieces(self) -> list[Piece]:
        return self._hoard.saved + self._hoard.held

    def _evaluate(self, kept: list[Piece]) -> None:
        job, dispatcher = self._job, self._dispatcher
        self._hoard, self._types = Hoard(self._plan.checkpoint, job.style), ColumnTypes(self._source)
        self._skipped = self._synced = 0
        job.save_work = self._hoard.save
        for piece in kept:
            self._accept(piece)
        dispatcher.structure = None
        left = gaps(kept, self._source.length)
        if self._source.prepare(left):
            job.workers.start_afresh()
        if self._source.row_counts is not None:
            return self._take_parts(left, self._source.row_counts)
        dispatcher.todo.extend(left)
        job.progress.start("scan", self._source.length and sum(b - a for a, b in dispatcher.todo), "rows")
        if dispatcher.state:
            job.note(
                f"Rows are evaluated in one process, in order, and are not reused, because {dispatcher.state}. "
                "If that is only a cache, mark the transform with @h5press.stateless."
            )
        try:
            if job.recipe.skip_scan and dispatcher.fixed is None:
                while dispatcher.todo and sum(piece.covers.rows for piece in self._pieces()) < job.recipe.batch_size:
                    self._collect(job.recipe.batch_size)
                dispatcher.fixed = self._types.fixed(self._pieces())
            self._collect(None)
        except StateFoundError as found:
            self._hoard.save()
            return self._evaluate([part for piece in self._pieces() if (part := _before(piece, found.position))])
        if self._source.length and any(piece.reused and self._types.has_lost_detail(piece) for piece in kept):
            job.note("Every row is evaluated, because a column of lists has become nested.")
            return self._evaluate([])
        return None

    def _take_parts(self, ranges: list[tuple[int, int]], counts: Array) -> None:
        """They are not saved, since parsing them again costs no more than reading them back would."""
        job, survey = self._job, self._plan.survey
        assert survey is not None
        job.progress.start("scan", sum(int(counts[start:stop].sum()) for start, stop in ranges), "rows")
        for index in (index for found in ranges for index in range(*found)):
            (structure, profiles), ledger = self._source.part_profiles(index), survey[index : index + 1].copy()
            ledger["rows"] = counts[index]
            seen = {name: dict.fromkeys(profile.seen, index) for name, profile in profiles.items()}
            rows = PartRows(job.handle, index, structure, profiles)
            self._accept(Piece(Coverage(range(index, index + 1), counts[index : index + 1], ledger), rows, seen))
            job.progress.advance(rows.length)

    def _collect(self, most_inputs: int | None) -> None:
        for result in self._dispatcher.run(self._plan.checkpoint, most_inputs):
            self._job.warn(result.warnings)
            self._job.progress.advance(result.inputs)
            for piece in result.pieces:
                self._accept(piece)

    def _accept(self, piece: Piece) -> None:
        job, hoard = self._job, self._hoard
        (hoard.saved.append if piece.is_saved else hoard.add)(piece)
        for saved in hoard.saved[self._synced :]:
            if isinstance(saved.table, Shard) and saved.table.storage:
                job.write_behind.add(saved.table.path)
        self._synced = len(hoard.saved)
        self._types.see(piece)
        self._skipped += len(piece.covers.skipped)
        job.warn([f"Skipped {found.where}: {found.cause}" for found in piece.covers.skipped])
        if piece.covers.skipped:
            self._check_errors(self._source.length)

    def _check_errors(self, inputs: int | None) -> None:
        limit = self._job.recipe.max_errors
        if (limit >= 1 or inputs or not limit) and self._skipped > (limit if limit >= 1 else limit * (inputs or 0)):
            skipped = sorted(found for piece in self._pieces() for found in piece.covers.skipped)
            listed = "".join(f"\n  {found.where}: {found.cause}" for found in skipped[:5])
            raise DataError(
                f"{self._skipped:,} bad rows are more than max_errors={limit:g} allows. Among them:{listed}"
            )


def _all_inputs(pieces: list[Piece]) -> Coverage:
    covers = Coverage.join([piece.covers for piece in pieces]) if pieces else Coverage(range(0))
    if not isinstance(covers.inputs, range):
        covers = covers.take(np.argsort(covers.inputs, kind="stable"))
    if pieces and (covers.start, covers.stop) != (0, len(covers.inputs)):
        raise DataError("The source has fewer rows than an interrupted run found in it. Run the pack without --resume.")
    return Coverage(range(len(covers.inputs)), covers.counts, covers.ledger, sorted(covers.skipped))


def _runs_in_order(pieces: list[Piece]) -> Array:
    """Each is a piece's number, a first row in its table, and a number of rows."""
    by_piece = [piece.runs() for piece in pieces]
    runs = np.concatenate(by_piece)
    order = np.argsort(runs[:, 0], kind="stable")
    runs[:, 0] = np.repeat(np.arange(len(pieces)), list(map(len, by_piece)))
    ordered: Array = runs.take(order, axis=0)
    return ordered.compress(ordered[:, 2] > 0, axis=0)


def _before(piece: Piece, position: int) -> Piece | None:
    if piece.covers.stop <= position:
        return piece
    entries = np.flatnonzero(positions(piece.covers.inputs) < position)
    return piece.part(entries, piece.covers.take(entries)) if len(entries) and piece.covers.ledger is not None else None
