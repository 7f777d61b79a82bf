"""Stops an update from another source, or one that would renumber classes or lose many rows."""

import json

import numpy as np

from h5press.errors import DataError, OutputExistsError
from h5press.format.table import Table
from h5press.packing.job import Job
from h5press.packing.plan.preparation import source_name
from h5press.sources.base import shown_path
from h5press.sources.classes import fixed_classes
from h5press.storage.files import Array
from h5press.words import counted


def check_same_source(job: Job, previous: Table, ledger: Array | None, current: Array | None) -> None:
    """A source that has moved is known by its content."""
    if (previous.manifest["source"], previous.manifest["source_kind"]) == (source_name(job), job.source.kind):
        return
    if (
        ledger is not None
        and current is not None
        and (np.isin(ledger["fingerprint"], current["fingerprint"]) & (ledger["fingerprint"] != 0)).mean() >= 0.5
    ):
        return
    raise OutputExistsError(
        f"{shown_path(str(job.output))} is a pack of {previous.manifest['source']}, not of {source_name(job)}. "
        "To replace it, pass --exists overwrite."
    )


def check_classes(job: Job, previous: Table) -> None:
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


def shrink_refusal(job: Job, rows: int) -> str | None:
    before = job.previous.length if job.previous else 0
    if before - rows <= job.recipe.max_shrink * before + 1e-9:
        return None
    return (
        f"The pack would shrink from {counted(before, 'row')} to {rows:,}. Is the source whole, and mounted? "
        f"If the loss is intended, pass max_shrink={np.ceil(100 * (1 - rows / before)) / 100:g} (--max-shrink)."
    )
