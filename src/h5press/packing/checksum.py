"""Stage 5: reads the file back, compares it with the pieces' hashes, and computes the checksums and the digest."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from h5press.errors import FileError
from h5press.format.checksums import SEGMENT_BYTES, Checksums, digest_of
from h5press.format.schema import Column, Schema
from h5press.format.statistics import Tally, has_range, tally
from h5press.format.table import Pack
from h5press.packing.context import Handle
from h5press.packing.create import Draft
from h5press.packing.fill import Full, Receipt, Receipts
from h5press.packing.job import Job, stage
from h5press.storage.files import Array, FileRef


class Segment(NamedTuple):
    column: str
    role: str
    start: int
    hash: str
    tally: Tally | None


@dataclass
class Verified:
    draft: Draft
    checksums: Checksums
    digest: str
    tallies: dict[str, list[Tally]]


def check_range(handle: Handle, path: Path, schema: Schema, receipts: Receipts) -> tuple[int, list[Segment]]:
    """Hashes each segment that starts within the range, in the same pass that checks the receipts."""
    cache = handle.cache
    pack = cache.get("draft") or cache.setdefault("draft", Pack(FileRef.to(path), {}, schema))
    segments = []
    for (name, role), expected in receipts.items():
        segments += _check_stream(pack, schema.columns[name], role, expected)
    return sum(found[-1].stop - found[0].start for found in receipts.values()), segments


def _check_stream(pack: Pack, column: Column, role: str, receipts: list[Receipt]) -> list[Segment]:
    start, stop, size = receipts[0].start, receipts[-1].stop, column.streams[role].nbytes
    hashers, segments = [xxh3_128() for _ in receipts], []
    for edge in range(start // SEGMENT_BYTES * SEGMENT_BYTES, stop if start < stop else 0, SEGMENT_BYTES):
        owned = edge >= start
        first, last = max(edge, start), min(edge + SEGMENT_BYTES, size if owned else stop)
        data = pack.stream_bytes(column, role, first, last)
        for receipt, hasher in zip(receipts, hashers):
            if receipt.stop > first:
                hasher.update(data[max(receipt.start - first, 0) : receipt.stop - first].data)
        if owned:
            segments.append(
                Segment(column.name, role, edge, xxh3_128_hexdigest(data.data), _tally(pack, column, role, edge, data))
            )
    for receipt, hasher in zip(receipts, hashers):
        if hasher.hexdigest() != receipt.hash:
            raise FileError(
                f"Column {column.name!r} does not read back as it was written (bytes {receipt.start:,} to "
                f"{receipt.stop:,} of its {role}). Suspect the disk, or a lossy filter in `col_kwds`."
            )
    return segments


def _tally(pack: Pack, column: Column, role: str, start: int, data: Array) -> Tally | None:
    if role != "values" or not has_range(column):
        return None
    values = data.view(column.type.storage)
    if column.missing and column.shape is not None:  # the zeros that stand in for None are not values
        row = start // values.itemsize
        values = values[pack.stream_bytes(column, "present", row, row + len(values)).view(bool)]
    return tally(values, column)


@stage("checksum")
def checksum(job: Job, full: Full) -> Verified:
    draft, schema = full.draft, full.draft.layout.schema
    job.progress.start("checksum", sum(s.nbytes for c in schema.columns.values() for s in c.streams.values()), "B")
    segments = []
    try:
        function = partial(check_range, job.handle, draft.path, schema)
        for nbytes, found in job.workers.map(function, full.receipts, draft.layout.useful_threads):
            segments += found
            job.progress.advance(nbytes)
    finally:
        job.handle.cache.pop("draft", None)
    checksums: Checksums = {name: {role: [] for role in column.streams} for name, column in schema.columns.items()}
    tallies: dict[str, list[Tally]] = {name: [] for name in schema.columns}
    for segment in sorted(segments, key=lambda segment: segment.start):
        checksums[segment.column][segment.role].append(segment.hash)
        if segment.tally:
            tallies[segment.column].append(segment.tally)
    return Verified(draft, checksums, digest_of(schema, checksums), tallies)
