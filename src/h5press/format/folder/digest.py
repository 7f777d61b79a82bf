"""A folder pack's digest. It is a file's, except that large cells enter it by their hashes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np

from h5press.format.block_hashes import SEGMENT_BYTES
from h5press.format.checksums import Segment, SegmentHasher, Tallies, collect, digest_of, read_segments
from h5press.format.folder.large_cells import has_large_cells, summaries_in, summary_dtype
from h5press.format.runs import Runs
from h5press.format.schema import Column, Schema
from h5press.format.statistics import Tally, has_range, tally
from h5press.format.streams import StreamReader, Streams, Stretch, windows
from h5press.format.table import Pack
from h5press.storage.files import Array
from h5press.storage.threads import overlap, spread

_STRETCH_BYTES = 16 * SEGMENT_BYTES
_SAMPLED_ROWS, _MOST_SAMPLED_BYTES = 24, 32 << 20


def small_stretches(schema: Schema) -> list[Stretch]:
    """What must be read: all but the values of large cells."""
    return [
        Stretch(column.name, role, start, min(start + _STRETCH_BYTES, stream.nbytes))
        for column in schema.columns.values()
        for role, stream in column.streams.items()
        if role != "values" or not (column.whole or has_large_cells(column))
        for start in range(0, stream.nbytes, _STRETCH_BYTES)
    ]


def folder_digest(rows: Runs, segments: Iterable[Segment]) -> tuple[str, Tallies]:
    """`segments` are those of the small stretches, at least."""
    checksums, tallies = collect(rows.schema, segments)
    for name, column in rows.schema.columns.items():
        if column.whole:
            checksums[name] = cast(Pack, rows.parts[0]).json_record("checksums")[name]
        elif has_large_cells(column):
            checksums[name]["values"], of_cells = _from_summaries(rows, column)
            tallies[name] = tallies[name] or of_cells
    return digest_of(rows.schema, checksums, b"h5press folder 1"), tallies


def recomputed_digest(rows: Runs) -> str:
    streams = Streams.of(rows)
    found = spread(lambda stretch: read_segments(StreamReader(streams), stretch), small_stretches(rows.schema))
    return folder_digest(rows, (segment for segments in found for segment in segments))[0]


def _from_summaries(rows: Runs, column: Column) -> tuple[list[str], list[Tally]]:
    hasher, tallies = SegmentHasher(), list[Tally]()
    for window in windows(rows.length):
        found = np.empty(len(window), summary_dtype(column))
        visits = list(rows.by_part(window))
        own = overlap(lambda visit: summaries_in(cast(Pack, visit[0]), column.name)[visit[2]], visits, rows.is_remote)
        for (_, place, _), summaries in zip(visits, own):
            found[place] = summaries
        hasher.add(found["hash"].copy().view(np.uint8))
        if has_range(column):
            plain = float if found["low"].dtype.kind == "f" else int
            low, high = plain(np.fmin.reduce(found["low"])), plain(np.fmax.reduce(found["high"]))
            tallies.append(
                Tally(low, high, int(found["nans"].sum()), np.empty(0) if tallies else _sample(rows, column))
            )
    return hasher.hashes(), tallies


def _sample(rows: Runs, column: Column) -> Array:
    """For the histogram, from a few rows."""
    count = min(_SAMPLED_ROWS, rows.length, _MOST_SAMPLED_BYTES * rows.length // column.streams["values"].nbytes)
    chosen = np.linspace(0, rows.length - 1, count).astype(np.int64).tolist()
    parts = overlap(lambda row: rows.read([column.name], range(row, row + 1))[0].values, chosen, rows.is_remote)
    sampled = replace(column, size=sum(map(len, parts)))
    return np.concatenate([np.empty(0), *(found.sample for part in parts if (found := tally(part, sampled)))])
