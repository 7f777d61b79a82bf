"""Pieces, which are ranges of rows with a way to their bytes, and the spool that holds the evaluated ones."""

import json
import mmap
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from h5press.format.cells import Cells, Profile
from h5press.format.encode import concatenate
from h5press.format.records import LEDGER
from h5press.format.structure import Structure
from h5press.format.values import dumps, loads
from h5press.storage.files import Array, write_exactly


class Skipped(NamedTuple):
    input: int
    where: str
    cause: str


@dataclass
class Coverage:
    """Which inputs some rows came from. `counts` is None where each gave one row, `ledger` where they have no keys."""

    start: int
    stop: int
    counts: Array | None = None
    ledger: Array | None = None
    skipped: list[Skipped] = field(default_factory=list)

    def rows_each(self) -> Array:
        return np.ones(self.stop - self.start, np.int64) if self.counts is None else self.counts

    @property
    def rows(self) -> int:
        return self.stop - self.start if self.counts is None else int(self.counts.sum())

    def input_of(self, row: int) -> int:
        return self.start + (row if self.counts is None else int(np.searchsorted(np.cumsum(self.counts), row, "right")))

    @staticmethod
    def join(parts: Sequence["Coverage"]) -> "Coverage":
        counts = np.concatenate([p.rows_each() for p in parts]) if any(p.counts is not None for p in parts) else None
        ledgers = [part.ledger for part in parts if part.ledger is not None]
        skipped = [found for part in parts for found in part.skipped]
        return Coverage(parts[0].start, parts[-1].stop, counts, np.concatenate(ledgers) if ledgers else None, skipped)


@dataclass
class Group:
    """Evaluated rows in memory. It has no structure if its inputs gave no rows."""

    covers: Coverage
    structure: Structure | None
    cells: dict[str, Cells]

    @property
    def nbytes(self) -> int:
        return sum(cells.values.nbytes + 8 * cells.count for cells in self.cells.values())

    @staticmethod
    def join(groups: Sequence["Group"]) -> "Group":
        filled = [group for group in groups if group.structure]
        cells = {
            name: concatenate([group.cells[name] for group in filled]) for name in (filled[0].cells if filled else ())
        }
        return Group(Coverage.join([group.covers for group in groups]), filled[0].structure if filled else None, cells)


@dataclass
class Piece:
    """`store` says where the bytes are: in the spool, in the previous version from `first_row` on, in the source
    from `first_row` on, or nowhere yet, because the rows will be evaluated as they are filled."""

    covers: Coverage
    structure: Structure | None
    profiles: dict[str, Profile]
    store: Literal["spool", "previous", "source", "unevaluated"]
    name: str = ""
    first_row: int = 0
    reused: bool = False

    @property
    def nbytes(self) -> int:
        return sum(profile.nbytes + profile.count for profile in self.profiles.values())


class Spooled(NamedTuple):
    """A spooled piece as its head describes it. Each column is `[profile, shapes, present, offset, hash]`."""

    piece: Piece
    rule: str
    columns: dict[str, list[Any]]


def new_name() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Spool:
    """The checkpoint. A piece is a file of values, and a head that describes them and holds their hashes.

    Nothing is synced: after a crash, whatever fails its hash is done again. The values are removed as soon as they
    are in the draft, and `restore` brings them back from there if that draft is never published.
    """

    folder: Path
    rule: str

    def _path(self, name: str, part: str) -> Path:
        return self.folder / f"{name}.{part}"

    def write(self, group: Group, name: str | None = None, values: bool = True) -> Piece:
        name = name or new_name()
        columns, offset = dict[str, list[Any]](), 0
        profiles = {column: cells.profile() for column, cells in group.cells.items()}
        for column, cells in group.cells.items():
            hashed = xxh3_128_hexdigest(cells.values.view(np.uint8).data)
            columns[column] = [profiles[column].to_json(), cells.shapes, cells.present, offset, hashed]
            offset += _aligned(cells.values.nbytes)
        if values:
            self._write_values(name, [(columns[c][3], cells.values.view(np.uint8)) for c, cells in group.cells.items()])
        covers = group.covers
        ledger = None if covers.ledger is None else covers.ledger.view(np.uint8)
        structure = group.structure and [group.structure.to_json()]
        head = dumps(
            [
                self.rule,
                covers.start,
                covers.stop,
                covers.counts,
                ledger,
                covers.skipped,
                structure,
                list(columns.items()),
            ]
        )
        self._path(name, "head").write_bytes(xxh3_128_digest(head) + head)
        return Piece(covers, group.structure, profiles, "spool", name)

    def _write_values(self, name: str, blocks: list[tuple[int, Array]]) -> None:
        with self._path(name, "values").open("wb", buffering=0) as file:
            for offset, data in blocks:
                write_exactly(file.fileno(), offset, data)

    def head(self, name: str) -> Spooled:
        """Raises ValueError for a head that was cut short."""
        stored = self._path(name, "head").read_bytes()
        if xxh3_128_digest(stored[16:]) != stored[:16]:
            raise ValueError(f"the spool file {name}.head is damaged")
        rule, start, stop, counts, ledger, skipped, structure, listed = loads(stored[16:])
        covers = Coverage(
            start, stop, counts, None if ledger is None else ledger.view(LEDGER), [Skipped(*s) for s in skipped]
        )
        profiles = {column: Profile.from_json(fields[0]) for column, fields in listed}
        piece = Piece(covers, structure and Structure.from_json(structure[0]), profiles, "spool", name)
        return Spooled(piece, rule, dict(listed))

    def read(self, spooled: Spooled) -> dict[str, Cells]:
        """The values are mapped, so only those that are used are read."""
        with self._path(spooled.piece.name, "values").open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"", np.uint8)
        found = {}
        for name, (_, shapes, present, offset, _) in spooled.columns.items():
            profile = spooled.piece.profiles[name]
            values = data[offset : offset + profile.nbytes].view(profile.type.storage)
            found[name] = Cells(profile.type, profile.count, values, shapes, present, profile.seen)
        return found

    def release(self, piece: Piece) -> None:
        self._path(piece.name, "values").unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        for part in ("head", "values"):
            self._path(name, part).unlink(missing_ok=True)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.head"))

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
            except (ValueError, KeyError, FileNotFoundError):
                continue
            kept.add(name)
            yield spooled
        for path in self.folder.iterdir() if discard else ():
            if path.stem not in kept:
                path.unlink(missing_ok=True)

    def _is_whole(self, spooled: Spooled) -> bool:
        try:
            cells = self.read(spooled)
        except (FileNotFoundError, ValueError):
            return False
        return all(xxh3_128_hexdigest(cells[n].values.view(np.uint8).data) == c[4] for n, c in spooled.columns.items())

    def _restore(self, spooled: Spooled, draft: Path, places: dict[str, int]) -> None:
        sizes = {name: profile.nbytes for name, profile in spooled.piece.profiles.items()}
        blocks = [(c[3], np.fromfile(draft, np.uint8, sizes[n], offset=places[n])) for n, c in spooled.columns.items()]
        self._write_values(spooled.piece.name, blocks)


def _aligned(size: int) -> int:
    return -(-size // 16) * 16
