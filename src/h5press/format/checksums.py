"""Segment hashes, and the digest that they add up to."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from h5press.errors import FileError
from h5press.format.block_hashes import SEGMENT_BYTES, BlockHashes
from h5press.format.schema import Column, Schema
from h5press.format.statistics import Tally, has_range, tally
from h5press.format.streams import StreamReader, Stretch
from h5press.format.table import Pack
from h5press.storage.files import Array
from h5press.storage.hashes import BLOCK_BYTES, hash_blocks

_ROLES = ("present", "offsets", "shapes", "values")

Checksums = dict[str, dict[str, list[str]]]
"""The hash of each segment, by column and stream."""
Tallies = dict[str, list[Tally]]


def digest_of(schema: Schema, checksums: Checksums, form: bytes = b"h5press 1") -> str:
    digest = hashlib.sha256(form + schema.length.to_bytes(8, "little"))
    for name in sorted(schema.columns):
        parts = [name.encode("utf-8", "surrogatepass"), schema.columns[name].logical_type.encode()]
        parts += [bytes.fromhex("".join(checksums[name].get(role, ()))) for role in _ROLES]
        for part in parts:
            digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()


class SegmentHasher:
    """For a stream whose bytes come in order, in blocks of any size."""

    def __init__(self, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._hasher, self._size, self._most = xxh3_128(), 0, segment_bytes
        self._whole: list[str] = []

    def add(self, data: Array) -> None:
        while len(data):
            head, data = data[: self._most - self._size], data[self._most - self._size :]
            self._hasher.update(head.data)
            self._size = (self._size + len(head)) % self._most
            if not self._size:
                self._whole.append(self._hasher.hexdigest())
                self._hasher.reset()

    def hashes(self) -> list[str]:
        return [*self._whole, self._hasher.hexdigest()] if self._size else self._whole


class BlockHasher(SegmentHasher):
    def __init__(self) -> None:
        super().__init__(BLOCK_BYTES)

    def numbers(self) -> list[int]:
        return [int(found[16:], 16) for found in self.hashes()]


class Segment(NamedTuple):
    column: str
    role: str
    start: int
    hash: str
    tally: Tally | None
    blocks: list[int]


def read_segments(source: Pack | StreamReader, stretch: Stretch) -> list[Segment]:
    """Hashes each segment that starts within the stretch, in the same pass that compares the stretch with its hash."""
    (name, role, start, stop, expected), column = stretch, source.schema.columns[stretch.column]
    hasher, segments = xxh3_128(), []
    for edge in range(start // SEGMENT_BYTES * SEGMENT_BYTES, stop, SEGMENT_BYTES):
        is_own, first = edge >= start, max(edge, start)
        end = min(edge + SEGMENT_BYTES, column.streams[role].nbytes if is_own else stop)
        data = source.stream_bytes(column, role, first, end)
        if expected:
            hasher.update(data[: stop - first].data)
        if is_own:
            counted = _tally(source, column, edge, data) if role == "values" and has_range(column) else None
            blocks = hash_blocks(data.data) if isinstance(source, Pack) else []
            segments.append(Segment(name, role, edge, xxh3_128_hexdigest(data.data), counted, blocks))
    if expected and hasher.hexdigest() != expected:
        raise unlike_written(f"column {name!r}, bytes {start:,} to {stop:,} of its {role}")
    return segments


def unlike_written(where: str) -> FileError:
    return FileError(
        f"The pack does not read back as it was written ({where}). Suspect the disk, or a lossy filter in `col_kwds`."
    )


def _tally(source: Pack | StreamReader, column: Column, start: int, data: Array) -> Tally | None:
    values = data.view(column.type.storage)
    if column.missing and column.shape is not None:  # the zeros that stand in for None are not values
        row = start // values.itemsize
        values = values[source.stream_bytes(column, "present", row, row + len(values)).view(bool)]
    return tally(values, column)


def collect(schema: Schema, segments: Iterable[Segment]) -> tuple[Checksums, Tallies]:
    checksums: Checksums = {name: {role: [] for role in column.streams} for name, column in schema.columns.items()}
    tallies: Tallies = {name: [] for name in schema.columns}
    for segment in sorted(segments, key=lambda segment: segment.start):
        checksums[segment.column][segment.role].append(segment.hash)
        if segment.tally:
            tallies[segment.column].append(segment.tally)
    return checksums, tallies


def collect_blocks(segments: Iterable[Segment]) -> BlockHashes:
    blocks: BlockHashes = {}
    for segment in sorted(segments, key=lambda segment: segment.start):
        blocks.setdefault((segment.column, segment.role), []).extend(segment.blocks)
    return blocks
