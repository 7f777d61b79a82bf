"""Writes a shard from start to end, in one process."""

import io
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import h5py

from h5press.format.checksums import Checksums, SegmentHasher, digest_of, unlike_written
from h5press.format.damage import shard_damage
from h5press.format.folder.large_cells import CellSummaries, has_large_cells
from h5press.format.folder.version import Shard
from h5press.format.readable import Readable, measured_shapes
from h5press.format.records import to_json
from h5press.format.schema import Schema
from h5press.format.streams import StreamReader, Streams
from h5press.format.writing.blocks import add_cuts, write_blocks
from h5press.format.writing.metadata import new_manifest, size_records, write_metadata
from h5press.format.writing.skeleton import Style, allocate, new_file
from h5press.storage.files import Array
from h5press.storage.index import new_name


def write_shard(folder: Path, rows: Readable, style: Style, edges: Sequence[int] | None = None) -> Shard:
    """A shard with a `storage` is for keeping, so it is read back. Any other is checked when it is copied."""
    streams, path = Streams.of(rows, edges), folder / f"{new_name()}.h5"
    schema, reader = streams.schema, StreamReader(streams)
    checksums: Checksums = {name: {} for name in schema.columns}
    large = {name: CellSummaries(rows, c) for name, c in schema.columns.items() if style.storage and has_large_cells(c)}
    with new_file(path, style.recipe) as file, path.open("r+b", buffering=0) as raw:
        for (name, role), target in allocate(file, schema, style, is_shard=True).items():
            column, hasher = schema.columns[name], SegmentHasher()
            for _, stretch in streams.stretches(column, role, target.unit()):
                blocks = reader.blocks_to_write(column, role, stretch.start, stretch.stop, target.offset is None)
                chunks = io.BytesIO()
                for data in blocks:
                    hasher.add(data)
                    if role == "values" and name in large:
                        large[name].add(data)
                cuts = write_blocks(raw.fileno(), target, stretch.start, blocks, chunks)
                chunks.seek(0)
                add_cuts(file, chunks, cuts)
            checksums[name][role] = hasher.hashes()
        sizes = size_records(schema, partial(measured_shapes, rows)) if style.storage else {}
        digest = describe_shard(file, schema, style, checksums, {n: found.found for n, found in large.items()}, sizes)
    shard = Shard.written(path, schema, digest, style.storage)
    if style.storage and (cause := shard_damage(Shard(str(folder), **shard.to_json()))):
        raise unlike_written(cause)
    return shard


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
