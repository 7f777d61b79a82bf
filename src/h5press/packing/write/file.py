"""Writes all rows as one file. Workers copy them straight to their offsets, with no HDF5 lock."""

import io
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from h5press.errors import FileError, is_passing
from h5press.format.folder.version import Shard
from h5press.format.streams import SPAN_BYTES, StreamReader, Streams, Stretch, in_tasks
from h5press.format.writing.blocks import Cut, add_cuts, write_blocks
from h5press.format.writing.skeleton import Targets, allocate, new_file
from h5press.packing.job import Job
from h5press.packing.workers.context import Shared
from h5press.packing.workers.pool import IO_THREADS
from h5press.packing.write.layout import Layout
from h5press.storage.index import new_name
from h5press.storage.publish import writing_hdf5

_THREADED_STRETCH_BYTES = 32 << 10


class Copied(NamedTuple):
    """`receipts` are a task's stretches, with their hashes."""

    number: int
    receipts: list[Stretch]
    chunk_file: Path | None
    cuts: list[Cut]


@dataclass
class Skeleton:
    """The unfinished file. `filled` has the tasks that are done, so that a fill that is tried again skips them."""

    path: Path
    targets: Targets
    is_short_of_room: bool
    filled: dict[int, Copied] = field(default_factory=dict)


def useful_threads(stretches: list[Stretch]) -> int:
    """Threads that get small stretches only wait for each other's GIL."""
    return IO_THREADS if sum(s.stop - s.start for s in stretches) > _THREADED_STRETCH_BYTES * len(stretches) else 1


def _work_shards(job: Job, layout: Layout) -> dict[int, Shard]:
    parts = enumerate(layout.rows.parts)
    return {at: part for at, part in parts if isinstance(part, Shard) and Path(part.path).parent == job.shard_folder}


def create_file(job: Job, layout: Layout) -> Skeleton:
    """How well a compressed file will pack is not known, so it is not refused for lack of room."""
    schema, free = layout.rows.schema, shutil.disk_usage(job.work).free
    spare = [shard.nbytes for shard in _work_shards(job, layout).values()]
    needed = schema.nbytes - sum(spare) + max(spare, default=0)
    if needed > free and not (job.recipe.compression or job.recipe.col_kwds):
        raise FileError(
            f"The disk is full: {job.output.name} needs {needed / 1e6:,.1f} MB more, and {job.local.parent} has "
            f"{free / 1e6:,.1f} MB free. Make room."
        )
    path = job.handle.folder / f"{new_name()}.h5"
    with new_file(path, job.recipe, job.file_workers.is_cluster) as file:
        return Skeleton(path, allocate(file, schema, job.style), 1.1 * schema.nbytes > free)


def fill_stretches(
    work: Shared[tuple[Streams, Targets]], path: Path, is_shared: bool, task: tuple[int, list[Stretch]]
) -> Copied:
    """With `is_shared`, other hosts write to the file too."""
    (streams, targets), (number, stretches) = work.get(), task
    reader, receipts, cuts, chunks = StreamReader(streams), [], [], io.BytesIO()
    with path.open("r+b", buffering=0) as file:
        for stretch in stretches:
            name, role, start, stop, _ = stretch
            target, hasher = targets[name, role], xxh3_128()
            blocks = reader.blocks_to_write(streams.schema.columns[name], role, start, stop, target.offset is None)
            for data in blocks:
                hasher.update(data.data)
            receipts.append(stretch._replace(hash=hasher.hexdigest()))
            if is_shared:
                path.stat()  # a straggler stops here once the file has been published
            cuts += write_blocks(file.fileno(), target, start, blocks, chunks)
        if is_shared:
            os.fsync(file.fileno())
    chunk_file = path.with_name(f"{new_name()}.chunks") if cuts else None
    if chunk_file:
        chunk_file.write_bytes(chunks.getvalue())
    return Copied(number, receipts, chunk_file, cuts)


def fill_file(job: Job, layout: Layout, skeleton: Skeleton) -> list[Stretch]:
    """Returns the receipts. The tasks go in the order of the rows, so that shards can be given up as they pass."""
    streams, is_shared, first_rows = layout.streams, job.file_workers.is_cluster, {}
    for (name, role), target in skeleton.targets.items():
        for span, stretch in streams.stretches(streams.schema.columns[name], role, target.unit(is_shared)):
            first_rows[stretch] = span.start
    stretches, total = sorted(first_rows, key=first_rows.__getitem__), streams.schema.nbytes
    tasks = in_tasks(stretches, max(1 << 20, min(SPAN_BYTES, total // (2 * max(1, job.file_workers.count)))))
    sizes = [sum(stretch.stop - stretch.start for stretch in task) for task in tasks]
    job.progress.start("fill", total, "B")
    job.progress.advance(sum(sizes[number] for number in skeleton.filled))
    function = partial(fill_stretches, job.file_workers.share((streams, skeleton.targets)), skeleton.path, is_shared)
    todo, done = [task for task in enumerate(tasks) if task[0] not in skeleton.filled], 0
    passing = _last_uses(job, layout) if skeleton.is_short_of_room else []
    for result in job.file_workers.map(function, todo, useful_threads(stretches)):
        skeleton.filled[result.number] = result
        if job.recipe.layout != "padded":  # for which this file is not what is published
            job.write_behind.nudge(skeleton.path)
        job.progress.advance(sizes[result.number])
        while done in skeleton.filled:
            done += 1
        while passing and (done == len(tasks) or passing[-1][0] <= first_rows[tasks[done][0]]):
            _give_up(passing.pop()[1])
    results = [skeleton.filled[number] for number in range(len(tasks))]
    if any(result.cuts for result in results):
        _add_chunks(job, skeleton.path, results)
    return [receipt for result in results for receipt in result.receipts]


def _last_uses(job: Job, layout: Layout) -> list[tuple[int, str]]:
    """The row after which each shard of the checkpoint is no longer needed, from the last."""
    ends = np.zeros(len(layout.rows.parts), np.int64)
    np.maximum.at(ends, layout.rows.runs[:, 0], layout.rows.edges[1:])
    return sorted(((int(ends[at]), shard.path) for at, shard in _work_shards(job, layout).items()), reverse=True)


def _give_up(path: str) -> None:
    """Where the disk cannot hold the rows twice, the checkpoint makes room for the file."""
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        os.unlink(path)
        file.truncate(0)  # since it may still be open


def _add_chunks(job: Job, path: Path, results: list[Copied]) -> None:
    try:
        with writing_hdf5(path, "r+") as file:
            for result in results:
                job.check_cancelled()
                if result.chunk_file:
                    with result.chunk_file.open("rb") as stored:
                        add_cuts(file, stored, result.cuts)
                    result.chunk_file.unlink()
    except OSError as error:
        if is_passing(error):  # the file's own structures may be half written, so this stage cannot be repeated
            raise FileError(f"{job.output.name} could not be written: {error}") from error
        raise
