"""What a version says about itself besides its rows, and whether that is news."""

import json
import os
from dataclasses import replace
from typing import Any

import numpy as np

from h5press.dependencies.uses import Uses
from h5press.format.folder.version import FOLDER_LAYOUT
from h5press.format.records import are_same_inputs, to_json
from h5press.format.table import Table
from h5press.format.values import dumps
from h5press.format.writing.metadata import new_manifest
from h5press.packing.checks.splits import splitting_of
from h5press.packing.job import Job
from h5press.packing.pieces import is_mixed
from h5press.packing.plan import preparation
from h5press.packing.provenance import as_recorded, provenance_of
from h5press.packing.scan import Scanned
from h5press.packing.write.readback import Verified
from h5press.sources.objects import qualified_name
from h5press.storage.files import Array


def is_unchanged(job: Job, scanned: Scanned) -> bool:
    """Known as soon as the scan has ended, where nothing but reused rows came of it."""
    if job.previous is None or not scanned.is_previous or job.must_be_rewritten:
        return False
    same_skips = len(scanned.covers.skipped) == len(job.previous.json_record("skipped", []))
    ledger = scanned.covers.ledger
    return (
        same_skips
        and (ledger is None or are_same_inputs(job.previous.ledger(), ledger))
        and preparation.has_same_wrapping(job)
    )


def uses_of(job: Job, scanned: Scanned) -> Uses:
    plan = scanned.plan
    if plan.survey is None or not job.pipeline.user_steps:
        return Uses()
    return replace(plan.rule.record(plan.journal, job.pipeline.watch, plan.survey["key"]), state=job.state)


def is_worth_publishing(job: Job, previous: Table, manifest: dict[str, Any], ledger: Array | None, uses: Uses) -> bool:
    """The same rows under new fingerprints are, or every later run would evaluate them again."""
    if job.must_be_rewritten:
        return True
    if previous.manifest.get("splitting") != manifest["splitting"] and manifest["splitting"]["split"]:
        return True
    if ledger is None:
        return False
    same_inputs = are_same_inputs(previous.ledger(), ledger)
    same_uses = Uses(**previous.json_record("uses", {})).without_stamps() == uses.without_stamps()
    return not (same_inputs and same_uses) or previous.manifest["rule"] != manifest["rule"]


def _identities(job: Job, scanned: Scanned) -> bytes | None:
    """What the rows hand on to a pack of this pack, for its splits. None where the keys say it, or nothing does."""
    source, counts, ledger, survey = job.source, scanned.covers.counts, scanned.covers.ledger, scanned.plan.survey
    if job.pipeline.batch_transform and counts is not None and counts.max() > 1:
        return b""
    if source.kind == "table" and scanned.plan.keys is not None:
        return None
    found = source.identities()
    if found is None and source.has_files and ledger is not None and survey is not None:
        found = ledger["fingerprint"] ^ survey["fingerprint"]
    if found is None:
        return None if ledger is None else b""
    return np.repeat(found, 1 if counts is None else counts).tobytes()


def _rows_follow_keys(job: Job, scanned: Scanned) -> bool:
    """A batch that changes the number of its rows gives all of them to its first input."""
    if not job.pipeline.batch_transform or scanned.covers.counts is None:
        return True
    made = scanned.rows_made()
    starts = job.cuts.starts(len(made))
    is_lumped = (
        (np.add.reduceat(made, starts) == made[starts]) & (made[starts] > 0) & (np.diff(starts, append=len(made)) > 1)
    )
    return not is_lumped.any()


def manifest_of(job: Job, verified: Verified) -> dict[str, Any]:
    """`mixed` has, for each column that is stored in another type than some of its values had, a row of each type."""
    scanned, schema, steps = verified.scanned, verified.rows.schema, job.pipeline.user_steps
    counts, rule = scanned.covers.counts, scanned.plan.rule.parts
    manifest = {
        **new_manifest(schema, verified.digest, job.style),
        **({"layout": FOLDER_LAYOUT, "shard_size": job.shard_size} if job.is_folder else {}),
        "source": preparation.source_name(job),
        "source_kind": job.source.kind,
        "transform": ", ".join(os.path.basename(s.spec) if s.spec else qualified_name(s.target) for s in steps),
        "commit": job.commit or "",
        "rule": rule,
        "splitting": splitting_of(job.recipe),
        "tokenizer": rule.get("the tokenizer") or job.source.tokenizer,
        "checks": as_recorded(job, job.recipe.checks),
        "compared": scanned.sifted.compared,
        "rows_follow_keys": job.source.rows_follow_keys and _rows_follow_keys(job, scanned),
        "wrapping": preparation.wrapping_of(job),
        "mixed": {
            name: [(found, index if counts is None else int(counts[:index].sum())) for found, index in seen.items()]
            for name, seen in scanned.types.seen.items()
            if is_mixed(schema.columns[name].type, seen)
        },
    }
    return dict(json.loads(to_json(manifest)))


def records_of(job: Job, scanned: Scanned, statistics: dict[str, Any], uses: Uses) -> dict[str, bytes]:
    relative, covers = preparation.path_shortener(job), scanned.covers
    records = {
        "statistics": to_json(statistics),
        "classes": to_json(job.source.classes),
        "skipped": to_json([{"where": relative(row.where), "cause": relative(row.cause)} for row in covers.skipped]),
        "info": dumps(job.source.info),
        "user_attrs": dumps(preparation.user_attrs_of(job)),
        "provenance": to_json(provenance_of(job, scanned.plan.rule.parts)),
        **job.source.records(),
    }
    if covers.ledger is not None:
        records["ledger"] = covers.ledger.tobytes()
    if len(scanned.sifted.record):
        records["dropped"] = scanned.sifted.record.tobytes()
    if scanned.plan.keys is not None:
        records["keys"] = to_json(scanned.plan.keys)
    if (identities := _identities(job, scanned)) is not None:
        records["identities"] = identities
    if uses != Uses():
        records["uses"] = to_json(vars(uses))
    return records
