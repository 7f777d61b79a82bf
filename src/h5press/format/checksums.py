"""Segment hashes, the digest that they add up to, and the search for damage."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from h5press.errors import DataError, FileError
from h5press.format.padded import row_blocks
from h5press.format.records import read_record, record_names
from h5press.format.schema import Column, Schema
from h5press.format.table import Pack, Table
from h5press.storage.threads import spread

SEGMENT_BYTES = 4 << 20
_ROLES = ("present", "offsets", "shapes", "values")
_CACHED_BYTES = 512 << 10  # read and hashed while still in the core's own cache

Checksums = dict[str, dict[str, list[str]]]
"""The hash of each segment, by column and stream."""


def digest_of(schema: Schema, checksums: Checksums) -> str:
    digest = hashlib.sha256(b"h5press 1" + schema.length.to_bytes(8, "little"))
    for name in sorted(schema.columns):
        parts = [name.encode("utf-8", "surrogatepass"), schema.columns[name].logical_type.encode()]
        parts += [bytes.fromhex("".join(checksums[name].get(role, ()))) for role in _ROLES]
        for part in parts:
            digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()


class Damage(NamedTuple):
    """Rows `start` up to `stop` of a column may be wrong. With no column, the metadata is."""

    column: str | None
    start: int
    stop: int
    cause: str

    def __str__(self) -> str:
        rows = f"column {self.column!r}, rows {self.start:,} to {self.stop - 1:,}: " if self.column is not None else ""
        return rows + self.cause


def find_damage(table: Table) -> list[Damage]:
    """Reads the whole file."""
    try:
        for name in record_names(table.file):
            read_record(table.file, name)
        stored = table.json_record("checksums")
        if stored is None or digest_of(table.schema, stored) != table.digest:
            raise FileError("the checksums do not add up to the digest")
    except FileError as error:
        return [Damage(None, 0, table.schema.length, str(error))]
    if not isinstance(table, Pack):
        return [found for column in table.schema.columns.values() for found in _check_padded(table, column, stored)]
    segments = [
        (column, role, number)
        for column in table.schema.columns.values()
        for role, stream in column.streams.items()
        for number in range(-(-stream.nbytes // SEGMENT_BYTES))
    ]
    causes = spread(lambda segment: _check_segment(table, *segment, stored), segments)
    bad = [(*segment, cause) for segment, cause in zip(segments, causes) if cause]
    unindexed = {column.name for column, role, _, _ in bad if role == "offsets"}
    return _merged(
        [Damage(c.name, *_rows_of(table, c, role, n, c.name in unindexed), cause) for c, role, n, cause in bad]
    )


def _check_segment(pack: Pack, column: Column, role: str, number: int, stored: Checksums) -> str | None:
    start = number * SEGMENT_BYTES
    stop, hasher = min(start + SEGMENT_BYTES, column.streams[role].nbytes), xxh3_128()
    try:
        step = _CACHED_BYTES if pack.array(column, role).layout.offset is not None else SEGMENT_BYTES
        for position in range(start, stop, step):
            hasher.update(pack.stream_bytes(column, role, position, min(position + step, stop)).data)
    except OSError as error:
        return str(error)
    return None if hasher.hexdigest() == stored[column.name][role][number] else f"the {role} fail their checksum"


def _rows_of(pack: Pack, column: Column, role: str, number: int, unindexed: bool) -> tuple[int, int]:
    stream = column.streams[role]
    start, stop = (edge * SEGMENT_BYTES // stream.dtype.itemsize for edge in (number, number + 1))
    if column.whole or (role == "values" and unindexed):
        return 0, column.length
    if role == "values" and column.shape is None:
        offsets = pack.array(column, "offsets")[:]
        start, stop = int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, stop))
    else:
        size = math.prod(stream.shape[1:])
        start, stop = start // size - (role == "offsets"), -(-stop // size)
    return max(start, 0), min(stop, column.length)


def _merged(damage: list[Damage]) -> list[Damage]:
    merged: list[Damage] = []
    for found in damage:
        last = merged[-1] if merged else None
        if last and (last.column, last.cause) == (found.column, found.cause) and found.start <= last.stop:
            merged[-1] = last._replace(stop=found.stop)
        else:
            merged.append(found)
    return merged


def _check_padded(table: Table, column: Column, stored: Checksums) -> Iterator[Damage]:
    """The checksums cover the unpadded streams, which here exist only as the rows are read in order."""
    pending = {role: bytearray() for role in column.streams}
    hashes: dict[str, list[str]] = {role: [] for role in column.streams}
    element = 0
    try:
        for rows in row_blocks(column):
            cells = table.read([column.name], rows)[0]
            for role, buffer in pending.items():
                buffer += Column.stream_bytes(role, cells, rows.start, element).data
                while len(buffer) >= SEGMENT_BYTES or (buffer and rows.stop == column.length):
                    hashes[role].append(xxh3_128_hexdigest(buffer[:SEGMENT_BYTES]))
                    del buffer[:SEGMENT_BYTES]
            element += len(cells.values)
    except (OSError, DataError) as error:
        yield Damage(column.name, 0, column.length, str(error))
        return
    if hashes != stored[column.name]:
        yield Damage(column.name, 0, column.length, "the values fail their checksum")
