"""The spool, which holds the evaluated pieces and is the checkpoint."""

import json
import mmap
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from h5press.format.cells import Cells, Profile
from h5press.format.records import LEDGER
from h5press.format.structure import Structure
from h5press.format.values import dumps, loads
from h5press.packing.pieces import Coverage, Group, Moved, Piece, Skipped
from h5press.storage.files import Array, write_exactly


class Spooled(NamedTuple):
    """A spooled piece as its head describes it. `offsets` has only the columns that are in the piece's own file.

    `indexes` has the shapes and the mask of each column whose profile does not give them.
    """

    piece: Piece
    rule: str
    offsets: dict[str, int]
    hashes: dict[str, str]
    indexes: dict[str, list[Any]]


def new_name() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Spool:
    """The checkpoint. A piece is a file of values, and a head that describes them and holds their hashes.

    Nothing is synced: after a crash, whatever fails its hash is done again. The values are removed as soon as they
    are in the draft, and are restored from there if that draft is never published. The largest column comes last, so
    that it can be cut off once it has been moved to the lead file, which usually becomes the draft.
    """

    folder: Path
    rule: str

    def _path(self, name: str, part: str) -> Path:
        return self.folder / f"{name}.{part}"

    @property
    def lead(self) -> Path:
        return self._path("lead", "h5")

    def write(self, group: Group, place: Moved | None = None) -> Piece:
        """With a `place`, that column goes straight to the lead file."""
        spooled = self.describe(group, new_name())
        blocks = {name: cells.values.view(np.uint8) for name, cells in group.cells.items()}
        if place and place.column in blocks:
            self._write_lead(spooled.piece, place, blocks.pop(place.column))
        self._write_values(spooled.piece.name, [(spooled.offsets[name], data) for name, data in blocks.items()])
        self.write_head(spooled)
        return spooled.piece

    def describe(self, group: Group, name: str) -> Spooled:
        profiles = {column: cells.profile() for column, cells in group.cells.items()}
        piece, offset = Piece(group.covers, group.structure, profiles, "spool", name), 0
        spooled = Spooled(piece, self.rule, {}, {}, {})
        for column, cells in sorted(group.cells.items(), key=lambda found: found[1].values.nbytes):
            spooled.offsets[column], spooled.hashes[column] = offset, _hash(cells)
            offset += _aligned(cells.values.nbytes)
            if cells.present is not None or not isinstance(cells.shapes, tuple):
                spooled.indexes[column] = [cells.shapes, cells.present]
        return spooled

    def write_head(self, spooled: Spooled) -> None:
        piece, rule, offsets, hashes, indexes = spooled
        covers, profiles = piece.covers, {name: profile.to_json() for name, profile in piece.profiles.items()}
        described = json.dumps([piece.structure and [piece.structure.to_json()], profiles, offsets, hashes])
        ledger = None if covers.ledger is None else covers.ledger.view(np.uint8)
        head = dumps([rule, covers.start, covers.stop, covers.counts, ledger, covers.skipped, described, indexes])
        self._path(piece.name, "head").write_bytes(xxh3_128_digest(head) + head)

    def _write_lead(self, piece: Piece, place: Moved, data: Array) -> None:
        self.lead.touch()
        with self.lead.open("r+b", buffering=0) as file:
            write_exactly(file.fileno(), place.offset, data)
        self._path(piece.name, "moved").write_text(json.dumps(place))
        piece.moved = place

    def _write_values(self, name: str, blocks: list[tuple[int, Array]]) -> None:
        with self._path(name, "values").open("wb", buffering=0) as file:
            for offset, data in blocks:
                write_exactly(file.fileno(), offset, data)

    def head(self, name: str) -> Spooled:
        """Raises ValueError for a head that was cut short."""
        stored = self._path(name, "head").read_bytes()
        if xxh3_128_digest(stored[16:]) != stored[:16]:
            raise ValueError(f"the spool file {name}.head is damaged")
        rule, start, stop, counts, ledger, skipped, described, indexes = loads(stored[16:])
        structure, listed, offsets, hashes = json.loads(described)
        covers = Coverage(
            start, stop, counts, None if ledger is None else ledger.view(LEDGER), [Skipped(*s) for s in skipped]
        )
        profiles = {column: Profile.from_json(fields) for column, fields in listed.items()}
        piece = Piece(covers, structure and Structure.from_json(structure[0]), profiles, "spool", name)
        with suppress(FileNotFoundError):
            piece.moved = Moved(*json.loads(self._path(name, "moved").read_bytes()))
            del offsets[piece.moved.column]
        return Spooled(piece, rule, offsets, hashes, indexes)

    def read(self, spooled: Spooled) -> dict[str, Cells]:
        """The values are mapped, so only those that are used are read."""
        piece, found = spooled.piece, {}
        own = _mapped(self._path(piece.name, "values"), 0, _own_size(spooled))
        for name, profile in piece.profiles.items():
            if piece.moved and name == piece.moved.column:
                data = _mapped(self.lead, piece.moved.offset, piece.moved.offset + profile.nbytes)
            else:
                data = own[spooled.offsets[name] :][: profile.nbytes]
            shapes, present = spooled.indexes.get(name, (profile.high, None))
            values = data.view(profile.type.storage)
            found[name] = Cells(profile.type, profile.count, values, shapes, present, profile.seen)
        return found

    def move(self, piece: Piece, place: Moved) -> int:
        """Copies a column to the lead file. Returns the size to which the piece's own file can then be shortened."""
        spooled = self.head(piece.name)
        start = spooled.offsets.pop(place.column)
        data = _mapped(self._path(piece.name, "values"), start, start + piece.profiles[place.column].nbytes)
        self._write_lead(piece, place, data)
        return _own_size(spooled)

    def shorten(self, piece: Piece, size: int) -> None:
        os.truncate(self._path(piece.name, "values"), size)

    def release(self, piece: Piece, draft: Path | None = None) -> None:
        """Frees the values, once they are in `draft`."""
        if piece.moved and draft != self.lead:
            self._path(piece.name, "moved").unlink(missing_ok=True)
            _punch_hole(self.lead, piece.moved.offset, piece.moved.after(piece).offset)
        self._path(piece.name, "values").unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        for part in ("head", "values", "moved"):
            self._path(name, part).unlink(missing_ok=True)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.head"))

    def has_pieces(self) -> bool:
        """Whether any was made by this rule."""
        for name in self.names():
            with suppress(ValueError, KeyError, TypeError):
                if self.head(name).rule == self.rule:
                    return True
        return False

    def note_places(self, draft: Path, places: dict[str, dict[str, int]]) -> None:
        """Where in the draft each piece's values go, by piece and column."""
        draft.with_suffix(".places").write_text(json.dumps(places))

    def recover(self, discard: bool) -> Iterator[Spooled]:
        """The pieces of earlier runs that are whole and were made by the same rule. `discard` removes the others."""
        places: dict[str, tuple[Path, dict[str, int]]] = {}
        for path in self.folder.glob("*.places"):
            try:
                places |= {name: (path.with_suffix(".h5"), at) for name, at in json.loads(path.read_text()).items()}
            except ValueError:
                continue  # cut short, so nothing was filled
        kept = set()
        for name in self.names():
            try:
                spooled = self.head(name)
                if spooled.rule != self.rule:
                    continue
                if not self._is_whole(spooled):
                    self._restore(spooled, *places[name])
                    if not self._is_whole(spooled):
                        continue
            except (ValueError, KeyError, TypeError, FileNotFoundError):  # damaged, or of another release
                continue
            kept |= {name, self.lead.stem} if spooled.piece.moved else {name}
            yield spooled
        for path in self.folder.iterdir() if discard else ():
            if (path.stem not in kept and path.suffix != ".uses") or path.suffix == ".places":
                path.unlink(missing_ok=True)

    def _is_whole(self, spooled: Spooled) -> bool:
        try:
            cells = self.read(spooled)
        except (FileNotFoundError, ValueError):
            return False
        return all(_hash(cells[name]) == expected for name, expected in spooled.hashes.items())

    def _restore(self, spooled: Spooled, draft: Path, places: dict[str, int]) -> None:
        sizes = spooled.piece.sizes
        blocks = [(at, np.fromfile(draft, np.uint8, sizes[n], offset=places[n])) for n, at in spooled.offsets.items()]
        self._write_values(spooled.piece.name, blocks)


def _hash(cells: Cells) -> str:
    return xxh3_128_hexdigest(cells.values.view(np.uint8).data)


def _own_size(spooled: Spooled) -> int:
    sizes = spooled.piece.sizes
    return max([offset + sizes[name] for name, offset in spooled.offsets.items() if sizes[name]], default=0)


def _punch_hole(path: Path, start: int, stop: int) -> None:
    """Gives the whole pages of a range back to the file system, where it can do that."""
    start, stop = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, stop // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop and hasattr(mmap, "MADV_REMOVE"):
        with suppress(OSError), path.open("r+b") as file, mmap.mmap(file.fileno(), stop - start, offset=start) as pages:
            pages.madvise(mmap.MADV_REMOVE)


def _mapped(path: Path, start: int, stop: int) -> Array:
    """Raises ValueError if the file is too short."""
    if start == stop:
        return np.empty(0, np.uint8)
    first = start - start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb", buffering=0) as file:
        mapped = mmap.mmap(file.fileno(), stop - first, access=mmap.ACCESS_READ, offset=first)
    return np.frombuffer(mapped, np.uint8, offset=start - first)


def _aligned(size: int) -> int:
    return -(-size // 16) * 16
