"""Stage 4: workers copy the pieces straight to their offsets, with no HDF5 lock and no data through the parent."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from h5press.errors import FileError, is_passing
from h5press.format.schema import Column
from h5press.packing.chunks import Cut, add_cuts, cut_block, layer_bytes
from h5press.packing.context import Handle
from h5press.packing.create import Draft, Target
from h5press.packing.infer import Part
from h5press.packing.job import Job, stage
from h5press.packing.lead import PAGE
from h5press.packing.pieces import Piece
from h5press.packing.pipeline import Task
from h5press.packing.spool import Spool, new_name
from h5press.packing.stores import PieceReader
from h5press.sources.base import PIECE_BYTES, Volume, cut_by_size
from h5press.storage.files import Array, write_exactly
from h5press.storage.publish import writing_hdf5

_MOST_PIECES = 12  # each holds two descriptors while its range is filled


class Receipt(NamedTuple):
    """What some bytes of a stream must hash to."""

    start: int
    stop: int
    hash: str


Receipts = dict[tuple[str, str], list[Receipt]]


class Destination(NamedTuple):
    """With `shared`, other hosts write to the file too, so each range is cut at page boundaries and synced.

    `lead` is the column whose moved pieces are in the file already.
    """

    path: Path
    columns: dict[str, Column]
    targets: dict[str, dict[str, Target]]
    volumes: dict[str, Volume]
    shared: bool
    lead: str | None

    def unit(self, name: str, role: str) -> int:
        """A range owns each unit of a stream that starts inside it."""
        chunks = self.targets[name][role].chunks
        if chunks is None:
            return PAGE if self.shared else 1
        return 1 if name in self.volumes else layer_bytes(self.columns[name].streams[role], chunks)

    def owned(self, name: str, role: str, parts: list[Part]) -> tuple[int, int]:
        column, unit = self.columns[name], self.unit(name, role)
        start, stop = parts[0].span(column, role)[0], parts[-1].span(column, role)[1]
        return -(-start // unit) * unit, min(-(-stop // unit) * unit, column.streams[role].nbytes)


class Range(NamedTuple):
    """Consecutive pieces, by column. `tails` has the later parts whose first bytes complete the last unit."""

    number: int
    parts: dict[str, list[Part]]
    tails: dict[str, list[Part]]
    model: Task
    trace: Path | None = None


class Filled(NamedTuple):
    number: int
    receipts: Receipts
    chunk_file: Path | None
    cuts: list[Cut]
    warnings: list[str]


@dataclass
class Full:
    draft: Draft
    receipts: list[Receipts]


class _RangeWriter:
    """Writes one range's streams: to the draft, or as chunks to a buffer for the one writer of chunks."""

    def __init__(self, destination: Destination, reader: PieceReader, descriptor: int) -> None:
        self._destination, self._reader, self._descriptor = destination, reader, descriptor
        self.receipts: Receipts = {}
        self.cuts: list[Cut] = []
        self.chunk_bytes = io.BytesIO()

    def write_column(self, name: str, parts: list[Part], tails: list[Part]) -> None:
        column = self._destination.columns[name]
        loaded = [(part, self._reader.cells(part.piece, name)) for part in (*parts, *tails)]
        for role in column.streams:
            start, stop = self._destination.owned(name, role, parts)
            receipts, owned = self.receipts.setdefault((name, role), []), []
            for part, cells in loaded:
                (first, last), data = part.span(column, role), Column.stream_bytes(role, cells, part.row, part.element)
                if len(receipts) < len(parts):
                    known = self._reader.known_hash(part.piece, name) if role == "values" else None
                    receipts.append(Receipt(first, last, known or xxh3_128_hexdigest(data.data)))
                is_there = role == "values" and name == self._destination.lead and part.piece.moved
                if max(first, start) < min(last, stop) and not is_there:
                    owned.append((max(first, start), data[max(start - first, 0) : stop - first]))
            self._write_stream(column, role, owned)

    def _write_stream(self, column: Column, role: str, blocks: list[tuple[int, Array]]) -> None:
        destination = self._destination
        target, volume = destination.targets[column.name][role], destination.volumes.get(column.name)
        if target.offset is None and len(blocks) > 1 and not volume:
            blocks = [(blocks[0][0], np.concatenate([data for _, data in blocks]))]
        for position, data in blocks:
            if target.offset is None:
                self.cuts.append(cut_block(data, position, column.streams[role], target, volume, self.chunk_bytes))
                continue
            if destination.shared:
                os.stat(destination.path)  # a straggler stops here once the draft has been published
            write_exactly(self._descriptor, target.offset + position, data)


def fill_range(handle: Handle, spool: Spool, destination: Destination, task: Range) -> Filled:
    reader, first = PieceReader(handle, spool), next(iter(task.parts.values()))[0].piece
    if first.store == "unevaluated":
        reader.evaluate(first, task.model._replace(start=first.covers.start, stop=first.covers.stop, trace=task.trace))
    with open(destination.path, "r+b", buffering=0) as file:
        writer = _RangeWriter(destination, reader, file.fileno())
        for name, parts in task.parts.items():
            writer.write_column(name, parts, task.tails.get(name, []))
        if destination.shared:
            os.fsync(file.fileno())
    chunk_file = handle.folder / f"{new_name()}.chunks" if writer.cuts else None
    if chunk_file:
        chunk_file.write_bytes(writer.chunk_bytes.getbuffer())
    return Filled(task.number, writer.receipts, chunk_file, writer.cuts, reader.warnings)


def _cut_ranges(pieces: list[Piece], workers: int) -> list[list[Piece]]:
    limit = max(1 << 20, min(PIECE_BYTES, sum(piece.nbytes for piece in pieces) // (2 * workers)))
    sizes = [limit + 1 if p.store == "unevaluated" else max(p.nbytes, limit // _MOST_PIECES) for p in pieces]
    return [pieces[start:stop] for start, stop in cut_by_size(np.array(sizes), limit)]


def _ranges(draft: Draft, destination: Destination, groups: list[list[Piece]]) -> Iterator[Range]:
    every, used = draft.layout.parts, dict.fromkeys(draft.layout.parts, 0)
    for number, pieces in enumerate(groups):
        parts, tails = {}, {}
        for name in dict.fromkeys(name for piece in pieces for name in piece.profiles):
            column, first = destination.columns[name], used[name]
            end = used[name] = first + sum(name in piece.profiles for piece in pieces)
            parts[name] = every[name][first:end]
            for role in column.streams:
                start, stop = destination.owned(name, role, parts[name])
                while start < stop and every[name][end - 1].span(column, role)[1] < stop:
                    end += 1
            if end > used[name]:
                tails[name] = every[name][used[name] : end]
        if number not in draft.filled:
            yield Range(number, parts, tails, draft.layout.scanned.model)


@stage("fill")
def fill(job: Job, draft: Draft) -> Full:
    layout, spool = draft.layout, draft.layout.scanned.spool
    destination = Destination(
        draft.path, layout.schema.columns, draft.targets, job.source.volumes, job.cluster is not None, draft.lead
    )
    groups = _cut_ranges([piece for piece in layout.scanned.pieces if piece.profiles], max(1, job.workers.count))
    sizes = [sum(piece.nbytes for piece in pieces) for pieces in groups]
    evaluates = any(piece.store == "unevaluated" for piece in layout.scanned.pieces)
    job.progress.start("fill", sum(sizes), "B")
    job.progress.advance(sum(sizes[number] for number in draft.filled))
    function, released = partial(fill_range, job.handle, spool, destination), 0
    for result in job.workers.map(
        function, _ranges(draft, destination, groups), 0 if evaluates else layout.useful_threads
    ):
        draft.filled[result.number] = result
        if job.recipe.layout != "padded":  # whose draft is not what is published
            job.write_behind.nudge(draft.path)
        job.warn(result.warnings)
        job.progress.advance(sizes[result.number])
        # Only earlier ranges borrow from a piece. Compressed values cannot be restored from the draft.
        while released in draft.filled and not draft.is_chunked:
            for piece in groups[released]:
                if piece.store == "spool":
                    job.write_behind.later(partial(spool.release, piece, draft.path))
            released += 1
    results = [draft.filled[number] for number in range(len(groups))]
    if draft.is_chunked:
        _add_chunks(job, draft, results)
    return Full(draft, [result.receipts for result in results])


def _add_chunks(job: Job, draft: Draft, results: list[Filled]) -> None:
    try:
        with writing_hdf5(draft.path, "r+") as file:
            for result in results:
                job.check_cancelled()
                if result.chunk_file:
                    add_cuts(file, result.chunk_file, result.cuts)
    except OSError as error:
        if is_passing(error):  # the draft's own structures may be half written, so this stage cannot be repeated
            raise FileError(f"{job.output.name} could not be written: {error}") from error
        raise
