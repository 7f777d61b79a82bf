"""Watches the pieces as they arrive, and chooses one type for each column."""

import math

from h5press.errors import DataError
from h5press.format.runs import ConversionError
from h5press.format.structure import Structure
from h5press.format.types import EMPTY, MOST_VALUE_BYTES, NESTED, NULL, TypeConflictError, ValueType, unify
from h5press.packing.evaluate.pipeline import Fixed
from h5press.packing.pieces import Piece, Seen
from h5press.sources.base import Source


class ColumnTypes:
    """Fails as soon as two rows cannot share a column. `seen` has the first input of each type."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._structure: Structure | None = None
        self.seen: Seen = {}

    def see(self, piece: Piece) -> None:
        if piece.structure is None or piece.table is None:
            return
        self._structure = self._structure or piece.structure
        try:
            self._structure.check_matches(piece.structure)
        except DataError as error:
            raise DataError(f"{self._source.locate(piece.covers.input_of(0))}: {error}.") from None
        for name, column in piece.table.schema.columns.items():
            known = self.seen.setdefault(name, {})
            count = len(known)
            for found, index in piece.seen[name].items():
                known[found] = min(index, known.get(found, index))
            if len(known) > count:
                self.type_of(name)
            if min(math.prod(column.max_shape), column.size) * column.type.storage.itemsize > MOST_VALUE_BYTES:
                raise DataError(
                    f"{self._source.locate(piece.covers.start)}, or a later row: column {name!r} is larger than "
                    f"{MOST_VALUE_BYTES >> 30} GiB. Cut it into rows, or pack it as a volume with `arrays`."
                )

    def type_of(self, name: str) -> ValueType:
        known = self.seen[name]
        try:
            return unify(known)
        except TypeConflictError as error:
            first, later = sorted(error.types, key=known.__getitem__)
            raise DataError(
                f"{self._source.locate(known[later])}: column {name!r} is {later}, but {first} in "
                f"{self._source.locate(known[first])}. Give it one kind of value, with one number of dimensions."
            ) from None

    def has_lost_detail(self, piece: Piece) -> bool:
        """Lists that an earlier run made floats cannot become the nested values that a clean pack would write."""
        columns = piece.table.schema.types.items() if piece.table else ()
        return any(
            stored.is_number and piece.seen[name].keys() - {EMPTY, stored} and self.type_of(name) == NESTED
            for name, stored in columns
        )

    def fixed(self, pieces: list[Piece]) -> dict[str, Fixed]:
        """What `skip_scan` holds later rows to."""
        found = {}
        for name, types in self.seen.items():
            profiles = [piece.table.profile(name, piece.rows()) for piece in pieces if piece.table]
            present = [profile for profile in profiles if profile.type != NULL]
            shapes = {shape for profile in present for shape in (profile.low, profile.high)}
            is_dense = len(shapes) == 1 and all(profile.type.is_number for profile in present)
            found[name] = Fixed(frozenset(types), shapes.pop() if is_dense else None, any(p.missing for p in profiles))
        return found

    def blame(self, error: ConversionError, index: int) -> DataError:
        """For a value of that input which its column's type cannot hold."""
        name, wanted = error.column, self.type_of(error.column).dtype
        cause, witness = min(self.seen[name].items(), key=lambda found: (found[1] == index, found[0].dtype != wanted))
        return DataError(
            f"{self._source.locate(index)}: column {name!r}: {error.cause}, which the column needs because "
            f"{self._source.locate(witness)} is {cause}. Use one dtype for both, or text."
        )
