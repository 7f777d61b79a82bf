"""One schema for the rows, and which of them must be copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from h5press.format.folder.version import Shard
from h5press.format.padded import check_paddable
from h5press.format.runs import ConversionError, Runs, end_to_end
from h5press.format.streams import Streams
from h5press.packing.job import Job
from h5press.packing.scan import Scanned
from h5press.packing.source_rows import SourceRows
from h5press.packing.write.compaction import runs_to_copy
from h5press.storage.files import Array
from h5press.storage.index import Keep


@dataclass
class Layout:
    """`is_copied` says of each run whether it goes into a new shard. It is None where all rows go into one file."""

    scanned: Scanned
    rows: Runs
    streams: Streams
    is_copied: Array | None


@contextmanager
def blaming_inputs(scanned: Scanned) -> Iterator[None]:
    """Values get their column's type as they are read, so that is when one is found not to fit."""
    try:
        yield
    except ConversionError as error:
        raise scanned.types.blame(error, scanned.covers.input_of(error.row)) from None


def lay_out(job: Job, scanned: Scanned) -> Layout:
    if isinstance(given := scanned.rows, SourceRows):
        streams, rows = Streams(given, given.schema, given.profiles), end_to_end([given], given.schema)
    else:
        assert isinstance(given, Runs)
        streams, rows = Streams.of(given), given
        rows.schema = streams.schema
    if job.recipe.layout == "padded":
        check_paddable(rows.schema, job.recipe.shape_suffix)
    if not job.is_folder or job.source.volumes:
        return Layout(scanned, rows, streams, None)
    shards = [part if isinstance(part, Shard) and part.storage == job.style.storage else None for part in rows.parts]
    adoptable = [shard if shard and shard.schema.types == rows.schema.types else None for shard in shards]
    return Layout(scanned, rows, streams, runs_to_copy(rows, adoptable, job.shard_size, job.keep == Keep()))
