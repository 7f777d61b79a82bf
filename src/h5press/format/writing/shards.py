"""Writes a shard from start to end, in one process."""

import io
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py

from h5press.format.block_hashes import BlockHashes, blocks_record
from h5press.format.checksums import BlockHasher, Checksums, SegmentHasher, digest_of, unlike_written
from h5press.format.damage import shard_damage
from h5press.format.folder.large_cells import CellSummaries, has_large_cells
from h5press.format.folder.version import Shard
from h5press.format.readable import Readable, measured_shapes
from h5press.format.records import to_json
from h5press.format.schema import Schema
from h5press.format.streams import StreamReader, Streams
from h5press.format.writing.blocks import add_cuts, write_blocks
from h5press.format.writing.metadata import new_manifest, size_records, write_metadata
from h5press.format.writing.skeleton import Style, Targets, allocate, new_file
from h5press.storage.files import Array
from h5press.storage.hashes import BLOCK_BYTES
from h5press.storage.index import name_under
from h5press.storage.publish import start_writing_out
from h5press.storage.remote.buckets import upload
from h5press.storage.remote.urls import Place
from h5press.storage.scratch import here

_MOST_HEADERS, _EARLY_BYTES = 8, 1 << 20


class Shelf(NamedTuple):
    """Where shards are kept. For a bucket each is written in `scratch` first. `number` is the run's index's."""

    folder: Place
    scratch: Path
    number: int = 0

    def new_path(self) -> Path:
        return here(self.folder if isinstance(self.folder, Path) else self.scratch) / f"{name_under(self.number)}.h5"

    def keep(self, path: Path, schema: Schema, digest: str, storage: str) -> Shard:
        shard = Shard.written(path, schema, digest, storage)
        if isinstance(self.folder, Path):
            return shard
        try:
            status = upload(str(path), str(self.folder / path.name))
        finally:
            os.unlink(path)
        kept = Shard(str(self.folder), **shard.to_json())
        kept.schema, kept.stamp = schema, status.tag
        return kept


def write_shard(shelf: Shelf, rows: Readable, style: Style, edges: Sequence[int] | None = None) -> Shard:
    """A shard with a `storage` is for keeping, so it is read back. Any other is checked when it is copied."""
    streams, path = Streams.of(rows, edges), shelf.new_path()
    schema, reader = streams.schema, StreamReader(streams)
    checksums: Checksums = {name: {} for name in schema.columns}
    block_hashes: BlockHashes = {}
    large = {name: CellSummaries(rows, c) for name, c in schema.columns.items() if style.storage and has_large_cells(c)}
    with new_file(path, style.recipe) as file, path.open("r+b", buffering=0) as raw:
        targets = allocate(file, schema, style, is_shard=True)
        for (name, role), target in targets.items():
            column, hasher, block_hasher = schema.columns[name], SegmentHasher(), BlockHasher()
            for _, stretch in streams.stretches(column, role, target.unit()):
                blocks = reader.blocks_to_write(column, role, stretch.start, stretch.stop, target.offset is None)
                chunks = io.BytesIO()
                for data in blocks:
                    hasher.add(data)
                    if style.storage and target.offset is not None:
                        block_hasher.add(data)
                    if role == "values" and name in large:
                        large[name].add(data)
                cuts = write_blocks(raw.fileno(), target, stretch.start, blocks, chunks)
                chunks.seek(0)
                add_cuts(file, chunks, cuts)
                if style.storage and isinstance(shelf.folder, Path) and stretch.stop - stretch.start > _EARLY_BYTES:
                    start_writing_out(raw.fileno())
            checksums[name][role], block_hashes[name, role] = hasher.hashes(), block_hasher.numbers()
        others = {}
        if style.storage:
            others = size_records(schema, partial(measured_shapes, rows))
            others["blocks"] = blocks_record(file, schema, block_hashes)
        digest = describe_shard(file, schema, style, checksums, {n: found.found for n, found in large.items()}, others)
    written = Shard.written(path, schema, digest, style.storage).to_json()
    if style.storage and (cause := shard_damage(Shard(str(path.parent), **written))):
        raise unlike_written(cause)
    shard = shelf.keep(path, schema, digest, style.storage)
    shard.headers = _header_places(targets)
    return shard


def _header_places(targets: Targets) -> list[int]:
    """HDF5 puts what it writes next behind the dataset that it has allocated last."""
    ends = {end // BLOCK_BYTES: end for t in targets.values() if t.offset and (end := t.offset + t.stream.nbytes)}
    return [end for block, end in ends.items() if block][-_MOST_HEADERS:]


def describe_shard(
    file: h5py.File,
    schema: Schema,
    style: Style,
    checksums: Checksums,
    large: Mapping[str, Array],
    others: Mapping[str, bytes],
) -> str:
    """Writes its metadata, and returns its digest. `large` has the summaries of large cells, by column."""
    digest = digest_of(schema, checksums)
    records = {"checksums": to_json(checksums), "classes": to_json(style.classes), **others}
    records |= {f"cells.{at}": large[name].tobytes() for at, name in enumerate(schema.columns) if name in large}
    write_metadata(file, new_manifest(schema, digest, style), records)
    return digest
