"""Saves finished rows as shards, so that a run that is interrupted can carry on from them."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from h5press.format.damage import shard_damage
from h5press.format.folder.version import Shard
from h5press.format.records import LEDGER
from h5press.format.runs import end_to_end
from h5press.format.schema import Schema
from h5press.format.types import ValueType
from h5press.format.values import dumps, loads
from h5press.format.writing.shards import Shelf, write_shard
from h5press.format.writing.skeleton import Style
from h5press.packing.pieces import Coverage, Piece, Seen, Skipped
from h5press.storage.index import Index, is_live, name_under
from h5press.storage.remote.urls import Place, Url, remove
from h5press.storage.scratch import here
from h5press.storage.threads import overlap

SAVE_SECONDS = 2.0
MOST_HELD_BYTES = 128_000_000


def heads_in(folder: Place, index: Index) -> list[Place]:
    """Each has its shard's name as its stem."""
    return sorted((path for path in folder.glob("*.head") if is_live(path.name, index)), key=str)


@dataclass(frozen=True)
class Checkpoint:
    """A head in `folder` says which inputs a shard on the `shelf` stands for, and by which `rule` they were evaluated.

    Nothing is synced: after a crash, whatever fails its checksum is done again. A shard of `fit_bytes` or more is
    written as a folder pack would keep it, and any other in the quickest way.
    """

    folder: Place
    shelf: Shelf
    index: Index = field(default_factory=Index)
    rule: str = ""
    most_bytes: int = MOST_HELD_BYTES
    fit_bytes: float = float("inf")

    def save(self, pieces: Sequence[Piece], style: Style) -> Piece:
        """Pieces in memory, whose columns have the same types."""
        covers, tables = Coverage.join([piece.covers for piece in pieces]), [p.table for p in pieces if p.table]
        seen: Seen = {}
        for piece in reversed(pieces):
            seen |= {name: seen.get(name, {}) | types for name, types in piece.seen.items()}
        shard = None
        if tables:
            schema = Schema.of_types(tables[0].schema.structure, tables[0].schema.types)
            rows = end_to_end(tables, schema) if tables[1:] else tables[0]
            is_fit = sum(piece.nbytes for piece in pieces) >= self.fit_bytes
            edges = np.cumsum([0, *(table.length for table in tables)]).tolist()
            shard = write_shard(self.shelf, rows, style if is_fit else Style(), edges)
        inputs = (covers.start, covers.stop) if isinstance(covers.inputs, range) else covers.inputs
        ledger = None if covers.ledger is None else covers.ledger.view(np.uint8)
        described = json.dumps([shard and shard.to_json(), {name: list(types.items()) for name, types in seen.items()}])
        head = dumps([self.rule, inputs, covers.counts, ledger, covers.skipped, described])
        folder = here(self.folder) if isinstance(self.folder, Path) else self.folder
        (folder / f"{shard.name if shard else name_under(self.index.number)}.head").write_bytes(
            xxh3_128_digest(head) + head
        )
        return Piece(covers, shard, seen)

    def _heads(self) -> Iterator[tuple[Place, Coverage, Shard | None, Seen]]:
        """Those that are whole, and were made by this rule."""
        paths = heads_in(self.folder, self.index)
        for path, stored in zip(paths, overlap(_read_head, paths, isinstance(self.folder, Url))):
            if xxh3_128_digest(stored[16:]) == stored[:16] and (fields := loads(stored[16:]))[0] == self.rule:
                _, inputs, counts, ledger, skipped, described = fields
                shard, seen = json.loads(described)
                covers = Coverage(
                    range(*inputs) if isinstance(inputs, tuple) else inputs,
                    counts,
                    None if ledger is None else ledger.view(LEDGER),
                    [Skipped(*found) for found in skipped],
                )
                types = {name: {ValueType(*found): at for found, at in listed} for name, listed in seen.items()}
                yield path, covers, shard and Shard(str(self.shelf.folder), **shard), types

    def has_pieces(self) -> bool:
        return any(self._heads())

    def recover(self) -> dict[Place, Piece]:
        """By their heads. A shard in a bucket was stored whole before its head was."""
        listed = self.shelf.folder.listing() if isinstance(self.shelf.folder, Url) else None

        def is_whole(shard: Shard) -> bool:
            return not shard_damage(shard) if listed is None else shard.is_as_listed(listed)

        return {
            path: Piece(covers, shard, seen, reused=True)
            for path, covers, shard, seen in self._heads()
            if not shard or is_whole(shard)
        }

    def forget(self, but: Sequence[Place] = ()) -> None:
        """The shards themselves go when the job sweeps, since a published version may have adopted them."""
        remove(list(set(heads_in(self.folder, self.index)).difference(but)))


def _read_head(path: Place) -> bytes:
    with suppress(FileNotFoundError):  # another run has removed it
        return path.read_bytes()
    return b""


class Hoard:
    """Holds pieces in memory until there are enough for a shard, or it is time to save them."""

    def __init__(self, checkpoint: Checkpoint, style: Style) -> None:
        self._checkpoint, self._style = checkpoint, style
        self.saved: list[Piece] = []
        self.held: list[Piece] = []
        self._saved_at = time.monotonic()

    def add(self, piece: Piece) -> None:
        if self.held and not self._has_room_for(piece):
            self.save()
        self.held.append(piece)
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def _has_room_for(self, piece: Piece) -> bool:
        """Inputs without keys are known by their positions, so they are saved in unbroken ranges."""
        if piece.covers.ledger is None and piece.covers.start != self.held[-1].covers.stop:
            return False
        first = next((held.table for held in self.held if held.table), None)
        if first and piece.table and first.schema.types != piece.table.schema.types:
            return False
        return sum(held.nbytes for held in self.held) + piece.nbytes <= self._checkpoint.most_bytes

    def save(self) -> None:
        if self.held:
            self.saved.append(self._checkpoint.save(self.held, self._style))
        self.held, self._saved_at = [], time.monotonic()
