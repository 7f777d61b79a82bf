"""Finished rows, and the inputs that they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from h5press.format.cells import Cells
from h5press.format.encode import concatenate
from h5press.format.readable import InMemory, Readable, Rows, positions
from h5press.format.structure import Structure
from h5press.format.types import EMPTY, ValueType
from h5press.storage.files import Array
from h5press.storage.hashes import expand, stretches

Seen = dict[str, dict[ValueType, int]]
"""For each column, the types that its values had, each with an input that gave one."""

_LOOKED_AT_ROWS = 1 << 16


class Skipped(NamedTuple):
    input: int
    where: str
    cause: str


def ranges_of(inputs: Rows) -> list[tuple[int, int]]:
    return [(inputs.start, inputs.stop)] if isinstance(inputs, range) else stretches(inputs)


def join_inputs(parts: Sequence[Rows]) -> Rows:
    if all(isinstance(part, range) for part in parts) and all(a[-1] + 1 == b[0] for a, b in zip(parts, parts[1:])):
        return range(parts[0][0], parts[-1][-1] + 1)
    return np.concatenate(list(map(positions, parts)))


@dataclass
class Coverage:
    """Some inputs, in order. `counts` is None where each gave one row, and `ledger` where they have no keys.

    `identities` decide the inputs' splits, and are there only until that is done.
    """

    inputs: Rows
    counts: Array | None = None
    ledger: Array | None = None
    skipped: list[Skipped] = field(default_factory=list)
    identities: Array | None = None

    @property
    def start(self) -> int:
        return int(self.inputs[0])

    @property
    def stop(self) -> int:
        return int(self.inputs[-1]) + 1

    @property
    def rows(self) -> int:
        return len(self.inputs) if self.counts is None else int(self.counts.sum())

    def rows_each(self) -> Array:
        return np.ones(len(self.inputs), np.int64) if self.counts is None else self.counts

    def input_of(self, row: int) -> int:
        entry = row if self.counts is None else int(np.searchsorted(np.cumsum(self.counts), row, "right"))
        return int(self.inputs[entry])

    def take(self, entries: Array) -> Coverage:
        counts, ledger = (None if found is None else found[entries] for found in (self.counts, self.ledger))
        return Coverage(positions(self.inputs)[entries], counts, ledger, self.skipped)

    @staticmethod
    def join(parts: Sequence[Coverage]) -> Coverage:
        counts = np.concatenate([p.rows_each() for p in parts]) if any(p.counts is not None for p in parts) else None
        ledgers = [part.ledger for part in parts if part.ledger is not None]
        skipped = [found for part in parts for found in part.skipped]
        inputs = join_inputs([part.inputs for part in parts])
        return Coverage(inputs, counts, np.concatenate(ledgers) if ledgers else None, skipped)


@dataclass
class Group:
    """Rows that are being evaluated. It has no structure if its inputs gave no rows."""

    covers: Coverage
    structure: Structure | None
    cells: dict[str, Cells]

    @property
    def nbytes(self) -> int:
        return sum(cells.nbytes for cells in self.cells.values())

    @staticmethod
    def join(groups: Sequence[Group]) -> Group:
        filled = [group for group in groups if group.structure]
        cells = {
            name: concatenate([group.cells[name] for group in filled]) for name in (filled[0].cells if filled else ())
        }
        return Group(Coverage.join([group.covers for group in groups]), filled[0].structure if filled else None, cells)


def is_mixed(stored: ValueType, seen: dict[ValueType, int]) -> bool:
    """Whether a column is stored in another type than some of its values had."""
    return not seen.keys() <= ({stored, EMPTY} if stored.leaf == "list" else {stored})


@dataclass
class Piece:
    """`table` has the rows of the inputs, unless they gave none. Without `first_rows`, it has no others."""

    covers: Coverage
    table: Readable | None
    seen: Seen
    first_rows: Array | None = None
    reused: bool = False
    is_saved: bool = True

    def __post_init__(self) -> None:
        self.structure = self.table.schema.structure if self.table else None

    @staticmethod
    def of(group: Group) -> Piece:
        if group.structure is None:
            return Piece(group.covers, None, {}, is_saved=False)
        table, input_of = InMemory(group.structure, group.cells), group.covers.input_of
        seen = {name: {found: input_of(row) for found, row in p.seen.items()} for name, p in table.profiles.items()}
        return Piece(group.covers, table, seen, is_saved=False)

    @property
    def nbytes(self) -> int:
        return self.table.schema.nbytes if self.table else 0

    def starts(self) -> Array:
        """Where in the table each input's rows start."""
        counts = self.covers.rows_each()
        return np.cumsum(counts) - counts if self.first_rows is None else self.first_rows

    def rows(self) -> Rows:
        return range(self.covers.rows) if self.first_rows is None else expand(self.first_rows, self.covers.rows_each())

    def runs(self) -> Array:
        """For each run of its rows: the first input, the first row in the table, and the number of rows."""
        if self.first_rows is None and isinstance(self.covers.inputs, range):
            return np.array([[self.covers.start, 0, self.covers.rows]])
        inputs, starts, counts = positions(self.covers.inputs), self.starts(), self.covers.rows_each()
        heads = np.flatnonzero(np.r_[True, (np.diff(inputs) != 1) | (np.diff(starts) != counts[:-1])])
        found: Array = np.c_[inputs[heads], starts[heads], np.add.reduceat(counts, heads)]
        return found

    def part(self, entries: Array, covers: Coverage) -> Piece | None:
        """Some of its inputs, which are now those of `covers`.

        None if one is left out that decided a column's type, since a clean pack might then choose another.
        """
        if self.table is None or not covers.rows:
            return Piece(covers, None, {}, reused=self.reused)
        part = Piece(covers, self.table, {}, self.starts()[entries], self.reused)
        for name, column in self.table.schema.columns.items():
            if is_mixed(column.type, seen := self.seen.get(name, {})):
                old = positions(self.covers.inputs)[entries]
                if not np.isin(list(seen.values()), old).all():
                    return None
                part.seen[name] = {found: int(covers.inputs[int((old == at).argmax())]) for found, at in seen.items()}
            elif column.missing or column.type.leaf == "list":
                part.seen[name] = part._look_for_a_value(self.table, name)
            else:
                part.seen[name] = {column.type: covers.input_of(0)}
        return part

    def _look_for_a_value(self, table: Readable, name: str) -> dict[ValueType, int]:
        """Rows that are all None, or all empty lists, do not have their column's type."""
        rows, seen = self.rows(), dict[ValueType, int]()
        for start in range(0, len(rows), _LOOKED_AT_ROWS):
            for found, row in table.profile(name, rows[start : start + _LOOKED_AT_ROWS]).seen.items():
                seen.setdefault(found, self.covers.input_of(start + row))
            if table.schema.columns[name].type in seen:
                break
        return seen
