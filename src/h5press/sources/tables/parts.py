"""A plain table, whose inputs are whole batches. Parsing one again costs less than a key for each of its rows would."""

from collections.abc import Sequence
from typing import Any

from h5press.errors import DataError
from h5press.format.cells import Cells, Profile
from h5press.format.structure import Structure
from h5press.format.types import NULL
from h5press.sources.base import Inputs, Source, hash_texts
from h5press.sources.tables.arrow_cells import is_native, to_cells
from h5press.sources.tables.columns import TableColumns
from h5press.sources.tables.reader import in_order


class Parts(Source):
    is_plain_data = True

    def __init__(self, rows: Source, columns: TableColumns) -> None:
        """`rows` is the same table, row by row."""
        super().__init__(rows.location)
        self._rows, self._columns, self._parsed = rows, columns, columns.parsed
        self.kind, self.classes, self.notes = rows.kind, rows.classes, rows.notes
        self.form, self.splits = rows.form, rows.splits
        self.row_counts, self.length = self._parsed.counts, len(self._parsed.counts)
        self._structure = Structure.flat(list(columns.sources))
        self._own_names = dict(zip(self._structure.names, columns.sources))
        self._profiles: dict[int, dict[str, Profile]] = {}

    def is_regular(self) -> bool:
        """Whether all values of each column have one type. Otherwise an error may have to name a row."""
        try:
            self._describe([number for number in range(len(self._parsed.counts)) if self._parsed.is_read(number)])
        except DataError:
            return False
        seen = (
            {found for own in self._profiles.values() for found in own[name].seen} for name in self._structure.names
        )
        return all(len(types - {NULL}) <= 1 for types in seen)

    def _describe(self, numbers: list[int]) -> None:
        def describe(number: int) -> dict[str, Profile]:
            return {name: self.part_cells(number, name).profile() for name in self._structure.names}

        self._profiles |= zip(numbers, in_order(describe, numbers))

    def prepare(self, ranges: Sequence[tuple[int, int]]) -> bool:
        numbers = [number for found in ranges for number in range(*found) if number not in self._profiles]
        self._parsed.read_after_all(numbers)
        self._describe(numbers)
        return bool(numbers)

    def part_profiles(self, index: int) -> tuple[Structure, dict[str, Profile]]:
        return self._structure, self._profiles[index]

    def part_cells(self, index: int, name: str) -> Cells:
        """Those that took work to make are kept."""
        holding, key = self._parsed.holding, (index, name, "cells")
        if key in holding:
            cells: Cells = holding.get(key)
            return cells
        own = self._own_names[name]
        held = self._parsed.column(index, self._columns.sources[own])
        column = self._columns.finished(index, own, held)
        cells = to_cells(column)
        if not is_native(column) or getattr(column, "type", None) != getattr(held, "type", None):
            holding.put(key, cells)
        return cells

    def inputs(self) -> Inputs:
        paths = self._parsed.paths
        by_file = {path: self._columns.file_facts(path) for path in self._parsed.files}
        return Inputs(None, hash_texts(list(map(by_file.__getitem__, paths))), self._parsed.fingerprints)

    def settings(self) -> Any:
        return self._rows.settings(), "in parts"

    def records(self) -> dict[str, bytes]:
        return self._parsed.records()

    def locate(self, index: int) -> str:
        return f"{self._rows.locate(self._parsed.starts[index])}, or a later one"
