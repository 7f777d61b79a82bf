"""The last look at a version before it is published."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import h5press
from h5press.errors import FileError, RecipeError
from h5press.format.damage import find_damage
from h5press.format.statistics import summarise
from h5press.format.table import Table
from h5press.format.unpublished import Unpublished
from h5press.packing.checks.declared import check_unpublished
from h5press.packing.checks.overlap import rows_in_several_splits
from h5press.packing.checks.splits import SplitGuard
from h5press.packing.evaluate.splits import check_listed_values
from h5press.packing.job import Job
from h5press.packing.records import is_worth_publishing, manifest_of, records_of, uses_of
from h5press.packing.scan import Scanned
from h5press.packing.write.readback import Verified
from h5press.sources.split_names import TRAINING
from h5press.sources.tables.names import find_column

_CONTENT = ("digest", "structure", "columns", "wrapping")


@dataclass
class Checked:
    verified: Verified
    manifest: dict[str, Any]
    records: dict[str, bytes]
    changed: bool
    table: Table

    @property
    def dataset(self) -> Any:
        """The unpublished version, as an `HDFDataset`."""
        return h5press.HDFDataset.of_table(self.table)


def check_draft(job: Job, verified: Verified) -> Checked | None:
    """None if the previous version is as good."""
    scanned, rows, previous, classes = verified.scanned, verified.rows, job.previous, job.source.classes
    manifest, uses, ledger = manifest_of(job, verified), uses_of(job, scanned), scanned.covers.ledger
    changed = True
    if previous is not None:
        differs = any(previous.manifest[name] != manifest[name] for name in _CONTENT)
        changed = differs or job.needs_repair or (not scanned.reused and bool(find_damage(previous)))
        if not changed and not is_worth_publishing(job, previous, manifest, ledger, uses):
            return None
        if not job.has_damaged_rows:
            with suppress(FileError):  # damage to the previous version must not stop its repair
                SplitGuard(job, previous, rows, ledger).check()
    statistics = {
        name: summarise(rows, column, verified.tallies[name], classes.get(name))
        for name, column in rows.schema.columns.items()
    }
    check_listed_values(job.recipe, classes, None if job.pipeline.batch_transform else rows)
    split = find_column("split", list(statistics))
    split_counts = statistics[split].get("counts", {}) if split else {}
    _note_surprises(job, split_counts, statistics.get("sample_rate", {}))

    def locate(row: int) -> str:
        return f"row {row:,}" if job.source.row_counts is not None else job.source.locate(scanned.covers.input_of(row))

    if split and len(split_counts) > 1 and not _is_split_by_whole_content(job, scanned):
        shared = rows_in_several_splits(rows, split, job.recipe)
        statistics[split]["shared"] = len(shared)
        if len(shared):
            job.note(f"{len(shared):,} rows have content that is in more than one split, such as {locate(shared[0])}.")
    records = records_of(job, scanned, statistics, uses)
    draft = Unpublished(rows, manifest, records, str(job.output))
    check_unpublished(job, draft, locate, scanned.new_rows)
    return Checked(verified, manifest, records, changed, draft)


def _is_split_by_whole_content(job: Job, scanned: Scanned) -> bool:
    """Then no content can be on two sides."""
    if job.pipeline.user_steps or job.recipe.select or job.source.splits:
        return False
    return job.pipeline.splits_by_identity and scanned.plan.keys is None


def _note_surprises(job: Job, counts: dict[str, int], rates: dict[str, Any]) -> None:
    """`counts` has the rows of each split, and `rates` the statistics of the sample rates."""
    wanted = (job.recipe.split or {}).keys()
    if wanted and counts and not {name.strip().casefold() for name in counts} & {*TRAINING, *map(str.casefold, wanted)}:
        raise RecipeError(
            "The rows have a column 'split' already, and none is in `train`, from which `split` would take its shares. "
            "Drop `split`, or leave that column out with `select`."
        )
    for name in wanted - counts.keys() - {"train"}:
        advice = f" List its values, as in `split: {{{name}: [a, b]}}`." if job.recipe.split_by else ""
        job.note(f"No row fell into the split {name!r}: there are too few rows, or values of `split_by`.{advice}")
    if rates.get("min") != rates.get("max"):
        job.note(f"The clips have rates from {rates['min']:,} to {rates['max']:,} Hz. `sample_rate` makes them one.")
