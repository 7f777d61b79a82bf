"""Writes the new shards of a folder pack. Each is created, filled and read back by one worker."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from h5press.format.block_hashes import BlockHashes, blocks_record
from h5press.format.checksums import Checksums
from h5press.format.damage import shard_damage
from h5press.format.folder.large_cells import has_large_cells, summaries_in
from h5press.format.folder.version import FolderPack, Shard
from h5press.format.runs import Runs, end_to_end, flatten
from h5press.format.table import Pack
from h5press.format.writing.shards import Shelf, describe_shard, write_shard
from h5press.packing.job import Job
from h5press.packing.source_rows import SourceRows
from h5press.packing.workers.context import Handle, Shared
from h5press.packing.workers.pool import IO_THREADS
from h5press.packing.write.compaction import cut_into_shards
from h5press.packing.write.layout import Layout
from h5press.storage.files import Array, Identity
from h5press.storage.publish import writing_hdf5
from h5press.storage.unchecked import trust


def copy_to_shard(
    handle: Handle, shelf: Shelf, work: Shared[tuple[Runs, Array | None]], rows: range
) -> tuple[int, Shard]:
    copied, source_edges = work.get()
    edges = None  # a source's own parts are read whole, since it may compute each of them anew
    if source_edges is not None:
        edges = np.unique(np.clip(source_edges - rows.start, 0, len(rows))).tolist()
    own = Runs([copied], np.array([[0, rows.start, len(rows)]]), copied.schema)
    return rows.start, write_shard(shelf, own, handle.context().style, edges)


def fill_shards(job: Job, layout: Layout) -> Runs:
    """Returns the rows in the shards that they will stay in."""
    rows, is_copied = layout.rows, layout.is_copied
    counts = rows.runs[is_copied, 2]
    if not len(counts):
        return rows
    copied = Runs([rows], np.c_[np.zeros_like(counts), rows.edges[:-1][is_copied], counts], rows.schema)
    spans = next(iter(layout.streams.spans.values()))
    edges = np.array([0, *(span.stop for span in spans)]) if isinstance(layout.scanned.rows, SourceRows) else None
    function, written = partial(copy_to_shard, job.handle, job.shelf, job.workers.share((copied, edges))), {}
    twin_of = _twin_finder(job)
    job.progress.start("fill", copied.length, "rows")
    ranges = cut_into_shards(copied, job.shard_size, job.workers.count)
    for start, shard in job.workers.map(function, ranges, IO_THREADS):
        written[start] = twin_of(shard)
        job.write_behind.add(written[start].path)
        job.progress.advance(shard.length)
    shards, runs = [written[start] for start in sorted(written)], rows.runs.copy()
    runs[is_copied, 0], runs[is_copied, 1] = len(rows.parts), np.cumsum(counts) - counts
    return Runs(*flatten([*rows.parts, end_to_end(shards, rows.schema)], runs), rows.schema)


def _twin_finder(job: Job) -> Callable[[Shard], Shard]:
    """A source without fingerprints is copied in full, but its versions can still share the shards that are alike."""
    earlier = job.previous.shards if isinstance(job.previous, FolderPack) and not job.source.attrs else []
    alike = {(old.digest, old.storage): old for old in earlier}

    def twin_of(new: Shard) -> Shard:
        old = alike.get((new.digest, new.storage))
        return old if old and not shard_damage(old) and old.schema == new.schema else new

    return twin_of


def adopt_as_shard(job: Job, file: Pack, checksums: Checksums, blocks: BlockHashes) -> Runs:
    """Volumes are written as one file is, whatever their size."""
    schema, path = file.schema, job.shelf.new_path()
    large = {name: summaries_in(file, name) for name, column in schema.columns.items() if has_large_cells(column)}
    with writing_hdf5(Path(file.path), "r+", libver=("v108", "latest")) as opened:
        others = {"blocks": blocks_record(opened, schema, blocks)}
        digest = describe_shard(opened, schema, job.style, checksums, large, others)
    job.write_behind.wait()
    os.replace(file.path, path)
    trust(Identity.of(path.stat()), str(path))
    shard = job.shelf.keep(path, schema, digest, job.style.storage)
    return end_to_end([_twin_finder(job)(shard)], schema)
