"""Watches the pieces as they arrive, and brings them all to one type for each column."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from h5press.errors import DataError
from h5press.format.encode import CellError, convert
from h5press.format.structure import Structure
from h5press.format.types import EMPTY, MOST_VALUE_BYTES, NESTED, TypeConflictError, ValueType, unify
from h5press.packing.context import Handle
from h5press.packing.job import Job
from h5press.packing.pieces import Group, Piece
from h5press.packing.spool import Spool
from h5press.packing.stores import PieceReader
from h5press.sources.base import Source


class ColumnTypes:
    """Fails as soon as two rows cannot share a column. `first_inputs` has the first input of each type."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.structure: Structure | None = None
        self.first_inputs: dict[str, dict[ValueType, int]] = {}

    def see(self, piece: Piece) -> None:
        if piece.structure is None:
            return
        self.structure = self.structure or piece.structure
        try:
            self.structure.check_matches(piece.structure)
        except DataError as error:
            raise DataError(f"{self._source.locate(piece.covers.input_of(0))}: {error}.") from None
        for name, profile in piece.profiles.items():
            known = self.first_inputs.setdefault(name, {})
            count = len(known)
            for found, row in profile.seen.items():
                known[found] = min(piece.covers.input_of(row), known.get(found, piece.covers.stop))
            if len(known) > count:
                self.type_of(name)
            widest = min(math.prod(profile.high), profile.size) * profile.type.storage.itemsize
            if widest > MOST_VALUE_BYTES and not self._source.volumes:
                raise DataError(
                    f"{self._source.locate(piece.covers.start)}, or a later row: column {name!r} is larger than "
                    f"{MOST_VALUE_BYTES >> 30} GiB. Cut it into rows, or pack it as a volume with `arrays`."
                )

    def type_of(self, name: str) -> ValueType:
        known = self.first_inputs[name]
        try:
            return unify(known)
        except TypeConflictError as error:
            first, later = sorted(error.types, key=known.__getitem__)
            raise DataError(
                f"{self._source.locate(known[later])}: column {name!r} is {later}, but {first} in "
                f"{self._source.locate(known[first])}. Give it one kind of value, with one number of dimensions."
            ) from None

    def has_lost_detail(self, pieces: list[Piece]) -> bool:
        """Lists that an earlier run made floats cannot become the nested values that a clean pack would write."""
        nested = [name for name in self.first_inputs if self.type_of(name) == NESTED]
        profiles = [piece.profiles[name] for piece in pieces if piece.structure for name in nested]
        return any(p.type.is_number and set(p.seen) - {EMPTY} != {p.type} and p.missing < p.count for p in profiles)

    def settle(self, job: Job, spool: Spool, pieces: list[Piece]) -> list[Piece]:
        """Writes the pieces again whose stored type is not their column's. Most packs have none."""
        types = {name: self.type_of(name) for name in self.first_inputs}
        odd = [
            piece for piece in pieces if any(profile.type != types[name] for name, profile in piece.profiles.items())
        ]
        function = partial(_recode, job.handle, spool, types, self.first_inputs)
        recoded = {piece.covers.start: piece for piece in job.workers.map(function, odd)} if odd else {}
        for piece in odd:
            if piece.store == "spool":
                spool.release(piece)
                spool.remove(piece.name)
        return [recoded.get(piece.covers.start, piece) for piece in pieces]


def _recode(
    handle: Handle,
    spool: Spool,
    types: dict[str, ValueType],
    first_inputs: dict[str, dict[ValueType, int]],
    piece: Piece,
) -> Piece:
    reader, cells = PieceReader(handle, spool), {}
    for name, profile in piece.profiles.items():
        try:
            cells[name] = replace(convert(reader.cells(piece, name), types[name]), seen=profile.seen)
        except CellError as error:
            source, index = handle.context().source, piece.covers.input_of(error.row)
            causes = sorted(
                first_inputs[name].items(), key=lambda found: (found[1] == index, found[0].dtype != types[name].dtype)
            )
            raise DataError(
                f"{source.locate(index)}: column {name!r}: {error.cause}, which the column needs because "
                f"{source.locate(causes[0][1])} is {causes[0][0]}. Use one dtype for both, or text."
            ) from None
    return replace(spool.write(Group(piece.covers, piece.structure, cells)), reused=piece.reused)


def mixed_columns(pieces: list[Piece]) -> Iterator[tuple[str, list[tuple[ValueType, int]]]]:
    """For each column that is stored in another type than some of its values had: the first row of each type."""
    witnesses: dict[str, dict[ValueType, int]] = {}
    stored, first_row = {}, 0
    for piece in pieces:
        for name, profile in piece.profiles.items():
            stored[name] = profile.type
            for found, row in profile.seen.items():
                witnesses.setdefault(name, {}).setdefault(found, first_row + row)
        first_row += piece.covers.rows
    for name, found_rows in witnesses.items():
        plain = {stored[name], EMPTY} if stored[name].leaf == "list" else {stored[name]}
        if not found_rows.keys() <= plain:
            yield name, list(found_rows.items())
