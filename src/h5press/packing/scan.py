"""Stage 1: turns the source into pieces, evaluating only what cannot be reused or described in advance."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format.cells import Profile
from h5press.format.opening import open_table
from h5press.format.types import NULL
from h5press.packing import preparation
from h5press.packing.column_types import ColumnTypes
from h5press.packing.dependencies.rule import Rule
from h5press.packing.dependencies.uses import Journal
from h5press.packing.dispatch import Dispatcher
from h5press.packing.fingerprint import fingerprint
from h5press.packing.job import Job, timed
from h5press.packing.lead import Lead
from h5press.packing.pieces import Coverage, Piece, Skipped
from h5press.packing.pipeline import Fixed, Task
from h5press.packing.reuse import Plan, plan_reuse
from h5press.packing.sequence import StateFoundError
from h5press.packing.spool import Spool, new_name
from h5press.packing.spot_checks import first_difference
from h5press.sources.base import PIECE_BYTES, shown_path
from h5press.storage.files import Array, FileRef

_UNEVALUATED_SECONDS = 2.0


@dataclass
class Scanned:
    """The pieces, in order. `model` is the task from which those of the unevaluated ones are made."""

    spool: Spool
    pieces: list[Piece]
    rule: Rule
    keys: list[str] | None
    model: Task
    previous_damaged: bool
    survey: Array | None

    @property
    def skipped(self) -> list[Skipped]:
        return [found for piece in self.pieces for found in piece.covers.skipped]

    def ledger(self) -> Array | None:
        ledgers = [piece.covers.ledger for piece in self.pieces if piece.covers.ledger is not None]
        return np.concatenate(ledgers) if self.keys is not None else None

    def counts(self, rows: int) -> dict[str, Any]:
        reused, skipped = sum(piece.covers.rows for piece in self.pieces if piece.reused), self.skipped
        listed = [{"where": found.where, "cause": found.cause} for found in skipped]
        return {"evaluated": rows - reused, "reused": reused, "skipped": len(skipped), "skipped_rows": listed}


def scan(job: Job) -> Scanned | None:
    """None if there is nothing to write."""
    with timed(job, "scan"):
        if job.recipe.exists == "skip" and job.output.exists():
            table = open_table(FileRef.to(job.output))
            job.note("The output exists, so it is left as it is.")
            job.finish(table.schema.length, table.digest, dry_run=job.recipe.dry_run)
            return None
        if "context" not in job.handle.cache:
            preparation.open_previous(job)
            preparation.open_source(job)
        return _Scan(job).run()


class _Scan:
    def __init__(self, job: Job) -> None:
        self._job, self._source = job, job.source
        self._inputs = job.source.inputs()
        self._survey = None if self._inputs is None else preparation.survey_of(self._inputs)
        cache = job.handle.cache  # a retried scan must find its own pieces, whatever the transform has done since
        self._rule = cache["rule"] = cache.get("rule") or Rule(job.source, job.pipeline, job.output, job.touched)
        if job.state:
            raise DataError(f"The scan cannot be tried again, because {job.state}. Run the pack again.")
        by_position = self._survey is None and (preparation.source_name(job), job.source.length)
        self._spool = Spool(job.spool_folder, fingerprint([self._rule.parts, by_position]))
        self._journal = Journal(job.handle.folder if job.recipe.dry_run else job.spool_folder, self._spool.rule)
        job.pipeline.watching = self._journal, str(job.output), self._survey is not None
        self._dispatcher = Dispatcher(job, self._survey, self._rule.state)
        self._types = ColumnTypes(job.source)
        self._pieces: list[Piece] = []
        self._skipped = 0
        job.needs_resume_option = self._survey is None

    def run(self) -> Scanned | None:
        try:
            return self._scan()
        finally:
            if self._job.pipeline.user_steps:
                self._job.state = self._dispatcher.state or self._job.pipeline.watch.state
                self._rule.remember(self._job.pipeline.watch)

    def _scan(self) -> Scanned | None:
        job, source = self._job, self._source
        plan = plan_reuse(job, self._spool, self._survey, self._rule)
        job.resumable = True
        if plan.pieces and self._survey is not None:
            self._spot_check(plan)
        if job.recipe.dry_run:
            self._report_plan(plan)
            return None
        if not plan.pieces:
            self._rule.forget_kept()
        self._journal.write(self._rule.named())
        if job.pipeline.is_empty and (described := source.spans()):
            structure, spans = described
            self._pieces = [Piece(Coverage(a, b), structure, found, "source", first_row=a) for a, b, found in spans]
        else:
            self._evaluate(plan)
        scanned = Scanned(
            self._spool,
            self._pieces,
            self._rule,
            self._inputs and self._inputs.keys,
            Task(0, 0, None, self._dispatcher.structure, self._dispatcher.fixed),
            plan.damaged,
            self._survey,
        )
        rows = source.length or 0 if source.volumes else sum(piece.covers.rows for piece in self._pieces)
        self._check_totals(scanned, rows)
        if self._is_unchanged(scanned):
            assert job.previous is not None
            job.touched.save(job.previous.ledger())
            job.finish(rows, job.previous.digest, **scanned.counts(rows))
            return None
        return scanned

    def _spot_check(self, plan: Plan) -> None:
        job = self._job
        candidates = [piece for piece in plan.pieces if piece.store == "previous" or not job.recipe.dry_run]
        reason = None
        if candidates and (where := first_difference(job, self._dispatcher, self._spool, candidates)):
            reason = (
                f"{where} now gives another result. If the transform is random, pass `seed`. If native code reads "
                "files for it, list them in `depends_on`"
            )
        if reason := reason or self._rule.news(self._journal):
            job.note(f"Every row is evaluated, because {reason}.")
            for name in self._spool.names() if not job.recipe.dry_run else ():
                self._spool.remove(name)
            plan.pieces = []

    def _report_plan(self, plan: Plan) -> None:
        job, length = self._job, self._source.length
        reused = sum(piece.covers.rows for piece in plan.pieces)
        todo = sum(stop - start for start, stop in plan.gaps(length)) if length else 0
        if not job.previous:
            job.note("The output would be replaced." if job.output.exists() else "The output does not exist yet.")
        if length is None:
            job.note("The source is a stream, so its rows cannot be counted without reading it.")
        elif plan.removed or (todo and reused):
            job.note(f"{todo:,} inputs are new, changed or were bad, and {plan.removed:,} are gone.")
        if length and (refusal := self._shrink_refusal(reused + todo)):
            job.note(f"The run may stop: {refusal}")
        same = (
            job.previous
            and not todo
            and not plan.removed
            and preparation.wrapping_of(job) == job.previous.manifest["wrapping"]
        )
        job.finish(reused + todo, None, evaluated=todo, reused=reused, changed=not same, dry_run=True)

    def _evaluate(self, plan: Plan) -> None:
        job, dispatcher = self._job, self._dispatcher
        self._pieces, self._types, self._skipped = [], ColumnTypes(self._source), 0
        self._lead = dispatcher.lead = Lead(job, self._spool, plan.pieces)
        for piece in plan.pieces:
            self._accept(piece)
        dispatcher.structure = None
        dispatcher.todo.extend(plan.gaps(self._source.length))
        job.progress.start("scan", self._source.length and sum(b - a for a, b in dispatcher.todo), "rows")
        if dispatcher.state:
            job.note(
                f"Rows are evaluated in one process, in order, and are not reused, because {dispatcher.state}. "
                "If that is only a cache, mark the transform with @h5press.stateless."
            )
        try:
            if job.recipe.skip_scan and dispatcher.fixed is None:
                while dispatcher.todo and sum(piece.covers.rows for piece in self._pieces) < job.recipe.batch_size:
                    self._collect(job.recipe.batch_size)
                self._fix_schema()
            self._collect(None)
        except StateFoundError as found:
            return self._evaluate(Plan([piece for piece in self._pieces if piece.covers.stop <= found.position]))
        self._pieces.sort(key=lambda piece: piece.covers.start)
        if (
            any(piece.reused for piece in plan.pieces)
            and self._source.length
            and self._types.has_lost_detail(self._pieces)
        ):
            job.note("Every row is evaluated, because a column of lists has become nested.")
            return self._evaluate(Plan())
        self._pieces = self._types.settle(job, self._spool, self._pieces)
        return None

    def _collect(self, most_inputs: int | None) -> None:
        for result in self._dispatcher.run(self._spool, most_inputs):
            self._job.warn(result.warnings)
            self._job.progress.advance(result.inputs)
            for piece in result.pieces:
                self._accept(piece)

    def _accept(self, piece: Piece) -> None:
        self._types.see(piece)
        self._pieces.append(piece)
        self._skipped += len(piece.covers.skipped)
        self._job.warn([f"Skipped {found.where}: {found.cause}" for found in piece.covers.skipped])
        if piece.covers.skipped:
            self._check_errors(self._source.length)
        self._lead.add(piece)

    def _check_errors(self, inputs: int | None) -> None:
        limit = self._job.recipe.max_errors
        if (limit >= 1 or inputs or not limit) and self._skipped > (limit if limit >= 1 else limit * (inputs or 0)):
            skipped = sorted(found for piece in self._pieces for found in piece.covers.skipped)
            listed = "".join(f"\n  {found.where}: {found.cause}" for found in skipped[:5])
            raise DataError(
                f"{self._skipped:,} bad rows are more than max_errors={limit:g} allows. Among them:{listed}"
            )

    def _fix_schema(self) -> None:
        """Holds later rows to the first ones. Where that fixes every size, they need no spool."""
        job, dispatcher, fixed = self._job, self._dispatcher, {}
        filled = [piece for piece in self._pieces if piece.structure]
        regular: dict[str, Profile] = {}
        for name, types in self._types.first_inputs.items():
            profiles = [piece.profiles[name] for piece in filled]
            present = [profile for profile in profiles if profile.type != NULL]
            shapes = {shape for profile in present for shape in (profile.low, profile.high)}
            is_dense = len(shapes) == 1 and all(profile.type.is_number for profile in present)
            fixed[name] = Fixed(frozenset(types), shapes.pop() if is_dense else None, any(p.missing for p in profiles))
            if is_dense and len(types) == 1 and not fixed[name].nullable:
                regular[name] = present[0]
        dispatcher.fixed = fixed
        while dispatcher.todo and not dispatcher.knows_the_cost:
            self._collect(dispatcher.task_size)
        recipe = job.recipe
        in_place = not (recipe.compression or recipe.col_kwds or recipe.max_errors or recipe.devices or job.cluster)
        in_place = in_place and not job.pipeline.user_steps  # which must be watched in order
        one_each = all(piece.covers.counts is None for piece in self._pieces)
        if not (
            filled
            and in_place
            and one_each
            and regular.keys() == fixed.keys()
            and self._source.length
            and self._survey is None
        ):
            return
        row_bytes = sum(profile.nbytes // profile.count for profile in regular.values())
        left = sum(stop - start for start, stop in dispatcher.todo)
        fair_share = -(-left // (4 * max(1, job.workers.count)))
        size = min(
            PIECE_BYTES // (row_bytes or 1), int(_UNEVALUATED_SECONDS / (dispatcher.seconds_each or 0.1)), fair_share
        )
        size = max(1, size // job.pipeline.unit) * job.pipeline.unit
        while dispatcher.todo:
            first, end = dispatcher.todo.popleft()
            for covers in (Coverage(start, min(start + size, end)) for start in range(first, end, size)):
                found = {name: Profile.of(model.type, covers.rows, model.high) for name, model in regular.items()}
                self._pieces.append(Piece(covers, self._types.structure, found, "unevaluated", new_name()))

    def _check_totals(self, scanned: Scanned, rows: int) -> None:
        self._check_errors(self._pieces[-1].covers.stop if self._pieces else 0)
        if not rows:
            cause = "Every row was dropped or bad" if self._pieces else f"{shown_path(self._source.location)} is empty"
            example = "".join(f"\n  {found.where}: {found.cause}" for found in scanned.skipped[:1])
            raise DataError(f"{cause}: there is nothing to pack.{example}")
        if refusal := self._shrink_refusal(rows):
            raise RecipeError(refusal)

    def _shrink_refusal(self, rows: int) -> str | None:
        job = self._job
        before = job.previous.schema.length if job.previous else 0
        if before - rows <= job.recipe.max_shrink * before + 1e-9:
            return None
        return (
            f"The pack would shrink from {before:,} rows to {rows:,}. Is the source whole, and mounted? "
            f"If the loss is intended, pass max_shrink={np.ceil(100 * (1 - rows / before)) / 100:g} (--max-shrink)."
        )

    def _is_unchanged(self, scanned: Scanned) -> bool:
        previous, position = self._job.previous, 0
        for piece in scanned.pieces:
            if piece.structure and (piece.store != "previous" or piece.first_row != position):
                return False
            position += piece.covers.rows
        if previous is None or position != previous.schema.length or scanned.previous_damaged:
            return False
        same_skips = len(scanned.skipped) == len(previous.json_record("skipped", []))
        return same_skips and previous.manifest["wrapping"] == preparation.wrapping_of(self._job)
