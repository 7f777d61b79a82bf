"""The record `blocks`, which lets a reader check what it reads without reading much more."""

import json
import math

import h5py
import numpy as np

from h5press.format.records import is_pack, read_record
from h5press.format.schema import Schema
from h5press.storage.files import Array, FileRef
from h5press.storage.hashes import BLOCK_BYTES, Hashes, short_hash

SEGMENT_BYTES = 4 << 20

BlockHashes = dict[tuple[str, str], list[int]]
"""By column and role."""


def _chunk_table(dataset: h5py.Dataset) -> Array:
    grid = [-(-size // step) for size, step in zip(dataset.shape, dataset.chunks)]
    table, chunks = np.zeros((math.prod(grid), 4), "<u8"), list[h5py.h5d.StoreInfo]()
    dataset.id.chunk_iter(chunks.append)
    corners = np.array([chunk.chunk_offset for chunk in chunks]) // dataset.chunks
    table[np.ravel_multi_index(tuple(corners.T), grid)] = [
        (offset, size, mask, short_hash(dataset.id.read_direct_chunk(corner)[1]))
        for corner, mask, offset, size in chunks
    ]
    return table.reshape(-1)


def blocks_record(file: h5py.File, schema: Schema, hashes: BlockHashes) -> bytes:
    """For each stream, whether it is chunked and how many numbers it has, and then all the numbers."""
    file.flush()
    heads, tables = [], []
    for name, column in schema.columns.items():
        for role, stream in column.streams.items():
            is_chunked = role == "values" and stream.nbytes and file[stream.path].chunks
            if not is_chunked:
                tables.append(np.array(hashes.get((name, role), ()), "<u8"))
            else:  # with a user block, HDF5's releases disagree on the offsets
                is_plain = not file.userblock_size and None not in file[stream.path].maxshape[1:]
                tables.append(_chunk_table(file[stream.path]) if is_plain else np.empty(0, "<u8"))
            heads += [bool(is_chunked), len(tables[-1])]
    return np.concatenate([np.array(heads, "<u8"), *tables]).tobytes()


def _read_hashes(file: FileRef) -> dict[str, Hashes]:
    """A file without the record has the checksums of its segments."""
    manifest = json.loads((read_record(file, "schema") if is_pack(file) else None) or b"{}")
    if manifest.get("layout") in (None, "padded"):
        return {}
    streams = [(column["name"], *pair) for column in manifest["columns"] for pair in column["datasets"].items()]
    if (record := read_record(file, "blocks")) is None:
        stored = json.loads(read_record(file, "checksums") or b"{}")
        halves = ((path, [int(found[16:], 16) for found in stored[name].get(role, ())]) for name, role, path in streams)
        return {path: Hashes(np.array(values, "<u8"), SEGMENT_BYTES) for path, values in halves}
    numbers = np.frombuffer(record, "<u8")
    heads = numbers[: 2 * len(streams)].reshape(-1, 2).astype(np.int64)
    tables = np.split(numbers[2 * len(streams) :], np.cumsum(heads[:-1, 1]))
    return {
        path: Hashes(table, 0 if is_chunked else BLOCK_BYTES)
        for (_, _, path), is_chunked, table in zip(streams, heads[:, 0], tables)
        if len(table)
    }


def hashes_of(file: FileRef, key: str) -> Hashes | None:
    opened = file.open()
    if opened.hashes is None:
        opened.hashes = _read_hashes(file)
    return opened.hashes.get(key)
