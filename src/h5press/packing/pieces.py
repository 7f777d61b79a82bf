"""Pieces, which are ranges of rows with a way to their bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from h5press.format.cells import Cells, Profile
from h5press.format.encode import concatenate
from h5press.format.structure import Structure
from h5press.storage.files import Array


class Skipped(NamedTuple):
    input: int
    where: str
    cause: str


@dataclass
class Coverage:
    """Which inputs some rows came from. `counts` is None where each gave one row, `ledger` where they have no keys.

    `identities` decide the inputs' splits, and are there only until that is done.
    """

    start: int
    stop: int
    counts: Array | None = None
    ledger: Array | None = None
    skipped: list[Skipped] = field(default_factory=list)
    identities: Array | None = None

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


class Moved(NamedTuple):
    """The values of one column of a spooled piece are at this offset of the spool's lead file."""

    column: str
    offset: int

    def after(self, piece: "Piece") -> "Moved":
        profile = piece.profiles.get(self.column)
        return Moved(self.column, self.offset + (profile.nbytes if profile else 0))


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
    moved: Moved | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each column's values."""
        return {name: profile.nbytes for name, profile in self.profiles.items()}

    @property
    def nbytes(self) -> int:
        return sum(profile.nbytes + profile.count for profile in self.profiles.values())
