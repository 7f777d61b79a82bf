"""The search for damage in a pack."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from h5press.errors import DataError, FileError
from h5press.format.block_hashes import SEGMENT_BYTES, hashes_of
from h5press.format.checksums import Checksums, SegmentHasher, digest_of
from h5press.format.folder.digest import recomputed_digest
from h5press.format.folder.large_cells import has_large_cells
from h5press.format.folder.version import FolderPack, Shard
from h5press.format.padded import row_blocks
from h5press.format.records import read_record, record_names
from h5press.format.schema import Column
from h5press.format.table import Pack, Table
from h5press.format.unpublished import Unpublished
from h5press.storage.index import REPAIR
from h5press.storage.remote.pages import pages
from h5press.storage.threads import overlap, spread
from h5press.storage.unchecked import is_trusted, trust

log = logging.getLogger("h5press")
_CACHED_BYTES = 512 << 10  # read and hashed while still in the core's own cache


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
    """Reads the whole pack. A damaged shard is marked, so that the next update repairs it."""
    if table.file.is_remote:  # it is the bucket that is asked about, and not the cache
        for file in (table.file.path, *(shard.path for shard in getattr(table, "shards", ()))):
            pages.forget(file)
    if not isinstance(table, FolderPack):
        return _file_damage(table)
    damage = []
    for number, shard in enumerate(table.shards):
        if cause := shard_damage(shard):
            shard.mark_damaged()
            own = np.flatnonzero(table.runs[:, 0] == number)
            damage.append(Damage(None, int(table.edges[own[0]]), int(table.edges[own[-1] + 1]), f"{cause} {REPAIR}"))
    try:
        check_records(table)
        if not damage and recomputed_digest(table) != table.digest:
            raise FileError(f"{table.file.path} is damaged: its rows do not add up to its digest.")
    except FileError as error:
        damage.append(Damage(None, 0, table.length, str(error)))
    return damage


def shard_damage(shard: Shard, unread: Collection[str] = ()) -> str | None:
    """What is wrong with it, by name. The values of the `unread` columns are passed over, if they are large in it."""
    try:
        shard.file.check()
    except FileError as error:
        return str(error).removesuffix(f" {REPAIR}")
    unread = [name for name, column in shard.schema.columns.items() if name in unread and has_large_cells(column)]
    damage = _file_damage(shard, unread)
    return f"The shard {shard.path} is damaged: {str(damage[0]).rstrip('.')}." if damage else None


def check_records(table: Table) -> None:
    for name in record_names(table.file):
        read_record(table.file, name)


def check_unless_hashed(table: Table) -> None:
    """Some packs cannot be checked block by block: padded ones, compressed ones without the record `blocks`, and those
    with filters that only h5py runs. They are read whole, once on each machine."""
    packs: Sequence[Table] = table.shards if isinstance(table, FolderPack) else [table]
    if not table.manifest or isinstance(table, Unpublished) or _is_hashed(packs[0]):
        return
    for pack in packs:
        if is_trusted(pack.file.identity, pack.path):
            continue
        log.info(f"Checking all of {pack.path}, once on this machine.")
        if damage := _file_damage(pack):
            raise FileError(f"{pack.path} is damaged: {str(damage[0]).rstrip('.')}. {REPAIR}")


def _is_hashed(table: Table) -> bool:
    if not isinstance(table, Pack):
        return False
    arrays = []
    for column in table.schema.columns.values():
        if column.size:
            with suppress(FileError):  # which is raised again if that column is read
                arrays.append(table.array(column, "values"))
    chunked = (array for array in arrays if array.layout.offset is None)
    return all(a.layout.chunks and (found := hashes_of(a.file, a.key)) and not found.size for a in chunked)


def _file_damage(table: Table, unread: Collection[str] = ()) -> list[Damage]:
    damage = _read_for_damage(table, unread)
    if not damage and not unread:
        trust(table.file.identity, table.path)
    return damage


def _read_for_damage(table: Table, unread: Collection[str]) -> list[Damage]:
    try:
        check_records(table)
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
        if role != "values" or column.name not in unread
        for number in range(-(-stream.nbytes // SEGMENT_BYTES))
    ]
    is_large = sum(c.streams[role].nbytes for c, role, number in segments if not number) > _CACHED_BYTES
    share, is_shared = (overlap, True) if table.file.is_remote else (spread, is_large)
    causes = share(lambda segment: _check_segment(table, *segment, stored), segments, is_shared)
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
    except ConnectionError:
        raise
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
    hashers, element = {role: SegmentHasher() for role in column.streams}, 0
    try:
        for rows in row_blocks(column):
            cells = table.read([column.name], rows)[0]
            for role, hasher in hashers.items():
                hasher.add(Column.stream_bytes(role, cells, rows.start, element))
            element += len(cells.values)
    except ConnectionError:
        raise
    except (OSError, DataError) as error:
        yield Damage(column.name, 0, column.length, str(error))
        return
    if {role: hasher.hashes() for role, hasher in hashers.items()} != stored[column.name]:
        yield Damage(column.name, 0, column.length, "the values fail their checksum")
