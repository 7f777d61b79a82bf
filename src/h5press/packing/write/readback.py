"""Reads what was written, or is about to be copied, and compares it with the hashes from when it was made."""

from dataclasses import dataclass
from functools import partial

from h5press.errors import FileError
from h5press.format.block_hashes import BlockHashes
from h5press.format.checksums import Checksums, Segment, Tallies, read_segments
from h5press.format.damage import shard_damage
from h5press.format.folder.version import Shard
from h5press.format.runs import Runs
from h5press.format.streams import StreamReader, Streams, Stretch, in_tasks
from h5press.format.table import Pack
from h5press.packing.job import Job
from h5press.packing.scan import Scanned
from h5press.packing.workers.context import Shared
from h5press.packing.workers.pool import IO_THREADS
from h5press.packing.write.file import useful_threads
from h5press.packing.write.layout import Layout
from h5press.storage.index import REPAIR


@dataclass
class Verified:
    """`rows` are the unpublished file, or runs in the shards of the unpublished version."""

    scanned: Scanned
    rows: Pack | Runs
    digest: str
    checksums: Checksums
    tallies: Tallies
    blocks: BlockHashes


def _check_shard(shard: Shard) -> None:
    if cause := shard_damage(shard):
        shard.mark_damaged()
        raise FileError(f"{cause} {REPAIR}")


def check_sources(job: Job, layout: Layout) -> None:
    """A shard is checked before anything is copied from it, so that no damage gets a new checksum."""
    owners = layout.rows.runs[:, 0] if layout.is_copied is None else layout.rows.runs[layout.is_copied, 0]
    shards = [part for number in set(owners.tolist()) if isinstance(part := layout.rows.parts[number], Shard)]
    for _ in job.workers.map(_check_shard, shards, IO_THREADS):
        pass


def hash_stretches(work: Shared[Pack | Streams], stretches: list[Stretch]) -> tuple[int, list[Segment]]:
    source = work.get()
    reader = source if isinstance(source, Pack) else StreamReader(source)
    segments = [segment for stretch in stretches for segment in read_segments(reader, stretch)]
    return sum(stretch.stop - stretch.start for stretch in stretches), segments


def read_back(job: Job, source: Pack | Streams, stretches: list[Stretch]) -> list[Segment]:
    job.progress.start("checksum", sum(stretch.stop - stretch.start for stretch in stretches), "B")
    workers = job.file_workers if isinstance(source, Pack) else job.workers
    function, segments = partial(hash_stretches, workers.share(source)), []
    for nbytes, found in workers.map(function, in_tasks(stretches), useful_threads(stretches)):
        segments += found
        job.progress.advance(nbytes)
    return segments
