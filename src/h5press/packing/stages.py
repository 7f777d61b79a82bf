"""The stages of a pack, in order. Each takes what the one before it gave, and gives None once nothing is left to do."""

import copy
from dataclasses import dataclass

from h5press.format.checksums import collect, collect_blocks, digest_of
from h5press.format.folder.digest import folder_digest, small_stretches
from h5press.format.runs import Runs
from h5press.format.streams import Stretch
from h5press.format.table import Pack
from h5press.packing import publish
from h5press.packing import scan as scanning
from h5press.packing.checks.declared import check_published
from h5press.packing.checks.draft import Checked, check_draft
from h5press.packing.job import Job, Summary, stage, timed
from h5press.packing.plan.planning import Plan, make_plan
from h5press.packing.records import is_unchanged
from h5press.packing.scan import Scanned
from h5press.packing.write.file import Skeleton, create_file, fill_file
from h5press.packing.write.folder import adopt_as_shard, fill_shards
from h5press.packing.write.layout import Layout, blaming_inputs, lay_out
from h5press.packing.write.readback import Verified, check_sources, read_back
from h5press.storage.files import Array, FileRef

__all__ = ["Checked", "Draft", "Filled", "Layout", "Plan", "Scanned", "Verified"]


@dataclass
class Draft:
    layout: Layout
    skeleton: Skeleton | None


@dataclass
class Filled:
    """`rows` are the new file, with `receipts` for all its bytes, or else runs in shards."""

    layout: Layout
    rows: Pack | Runs
    receipts: list[Stretch]


def plan(job: Job) -> Plan | None:
    """Lists the source, and finds the finished rows that can be kept."""
    with timed(job, "plan"):
        return make_plan(job)


@stage("scan")
def scan(job: Job, planned: Plan) -> Scanned | None:
    """Evaluates the other inputs, and saves their rows as shards."""
    if planned.is_spent:  # this is a second try, which carries on from the shards of the first
        job.save_work()
        planned = make_plan(job) or planned
    planned.is_spent = True
    scanned = scanning.scan(job, planned)
    if not is_unchanged(job, scanned):
        return scanned
    _leave_as_it_is(job, scanned, job.previous.ledger() if job.previous else None)
    return None


@stage("infer")
def infer(job: Job, scanned: Scanned) -> Layout:
    """Finds the schema, and the runs that must be copied."""
    with blaming_inputs(scanned):
        return lay_out(job, scanned)


@stage("create")
def create(job: Job, layout: Layout) -> Draft:
    """Writes the skeleton of one file. That of a shard is left to the worker which fills it."""
    return Draft(layout, create_file(job, layout) if layout.is_copied is None else None)


@stage("fill")
def fill(job: Job, draft: Draft) -> Filled:
    """Copies the runs, in parallel."""
    layout, skeleton = draft.layout, draft.skeleton
    if not (skeleton and skeleton.filled):
        check_sources(job, layout)
    with blaming_inputs(layout.scanned):
        if skeleton is None:
            return Filled(layout, fill_shards(job, layout), [])
        receipts = fill_file(job, layout, skeleton)
    return Filled(layout, Pack(FileRef.to(skeleton.path), {}, layout.rows.schema), receipts)


@stage("checksum")
def checksum(job: Job, filled: Filled) -> Verified:
    """Reads a new file back, and computes the digest. New shards were read back by their writers."""
    scanned, rows, schema = filled.layout.scanned, filled.rows, filled.rows.schema
    if isinstance(rows, Pack):
        segments = read_back(job, rows, filled.receipts)
        (checksums, tallies), blocks = collect(schema, segments), collect_blocks(segments)
        if not job.is_folder:
            return Verified(scanned, rows, digest_of(schema, checksums), checksums, tallies, blocks)
        rows = adopt_as_shard(job, rows, checksums, blocks)
    else:
        streams = copy.copy(filled.layout.streams)
        streams.rows = rows
        segments = read_back(job, streams, small_stretches(schema))
    digest, tallies = folder_digest(rows, segments)
    return Verified(scanned, rows, digest, {}, tallies, {})


@stage("check")
def check(job: Job, verified: Verified) -> Checked | None:
    """Runs the guards and the recipe's checks on the unpublished version."""
    checked = check_draft(job, verified)
    if checked is None:
        _leave_as_it_is(job, verified.scanned, None)
    return checked


def attributes(job: Job, checked: Checked | None) -> Summary:
    """Writes the metadata, and publishes the version."""
    with timed(job, "attributes"):
        if checked is not None:
            rows, scanned = checked.verified.rows, checked.verified.scanned
            size = (
                publish.publish_file(job, checked, rows)
                if isinstance(rows, Pack)
                else publish.publish_folder(job, checked, rows)
            )
            job.touched.save(scanned.covers.ledger)
            outcome = {"changed": checked.changed, "written": True, **scanned.counts(job)}
            job.finish(rows.length, checked.verified.digest, size, **outcome)
    assert job.summary is not None
    return job.summary


def _leave_as_it_is(job: Job, scanned: Scanned, published: Array | None) -> None:
    assert job.previous is not None
    check_published(job, job.previous)
    publish.prune(job, has_left_files=not scanned.is_previous)
    job.touched.save(published)
    job.finish(job.previous.length, job.previous.digest, job.previous.stored_bytes, **scanned.counts(job))
