"""The columns of two packs, with their rows matched by key."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from h5press.datasets.joined import Joined
from h5press.errors import DataError, RecipeError
from h5press.format.cells import Cells
from h5press.format.readable import Direct, Outline, Rows, positions
from h5press.format.schema import Column, Schema
from h5press.format.structure import Structure
from h5press.format.table import Table
from h5press.format.value_hashes import row_digests
from h5press.sources.base import identities_of
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array
from h5press.storage.hashes import lookup


class Keys:
    """Those of some stored rows, in their order."""

    def __init__(self, joined: Joined, rows: Rows) -> None:
        self.path, every = joined.first.path, list[str]()
        for table in joined.tables:
            if (keys := table.row_keys()) is None:
                raise DataError(
                    f"{table.path} has no keys. Pack it from a folder, or name a table's column with `key`."
                )
            if not table.manifest.get("rows_follow_keys", True):
                raise DataError(
                    f"The rows of {table.path} have lost their keys: its `batch_transform` changed their number or order."
                )
            every += keys
        self._texts = (
            every[rows.start : rows.stop] if isinstance(rows, range) else [every[row] for row in rows.tolist()]
        )
        self.hashes = identities_of(self._texts)

    def __getitem__(self, position: int) -> str:
        return self._texts[position].partition("\0")[0]

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        return (order := np.argsort(self.hashes, kind="stable")), self.hashes[order]

    def positions_of(self, key: str) -> list[int]:
        (order, ordered), wanted = self._sorted, identities_of([key])[0]
        return [
            at
            for at in order[ordered.searchsorted(wanted) : ordered.searchsorted(wanted, "right")].tolist()
            if self[at] == key
        ]

    def refuse_repeats(self) -> None:
        order, ordered = self._sorted
        for at in order[1:][ordered[1:] == ordered[:-1]][:1]:
            raise DataError(f"Several rows of {self.path} have the key {self[at]!r}, so they cannot be joined.")


class Pairing(NamedTuple):
    """The columns that are taken from the right, and its stored row for each of the left, or None if they are alike."""

    names: list[str]
    rows: Array | None


def _made_from(joined: Joined, rows: Array) -> tuple[list[str], Array] | None:
    """The columns that its rows were made from, and a hash of their values."""
    found = [
        (table.json_record("made_from"), table.record("made_from_hashes"), table.ledger()) for table in joined.tables
    ]
    if any(names is None or names != found[0][0] for names, *_ in found):
        return None
    hashes = [
        np.repeat(np.frombuffer(record or b"", "<u8"), cast(Array, ledger)["rows"]) for _, record, ledger in found
    ]
    return found[0][0], np.concatenate(hashes)[rows]


def _is_upstream(joined: Joined, later: Joined) -> bool:
    """Whether a column of that name there can be the one that `later` was made from, and not one made from it too."""
    own = {upstream["source"] for table in later.tables for upstream in table.provenance["upstream"]}
    return (
        not own
        or any(leaf.provenance["source"] in own for leaf in joined.leaves)
        or not joined.first.provenance["upstream"]
    )


def pair(left: Joined, left_rows: Rows, right: Joined, right_rows: Rows, wanted: Sequence[str]) -> Pairing:
    if left.direct is None or right.direct is None or {left.structure.kind, right.structure.kind} != {"dict"}:
        raise RecipeError("join() takes packs whose rows are dicts, and not those in the padded layout.")
    ours, theirs = Keys(left, left_rows), Keys(right, right_rows)
    ours.refuse_repeats()
    theirs.refuse_repeats()
    if len(lacking := np.flatnonzero((found := lookup(theirs.hashes, ours.hashes)) < 0)):
        raise DataError(
            f"{theirs.path} lacks {len(lacking):,} keys of {ours.path}, such as {ours[int(lacking[0])]!r}. "
            "Update it, or join them the other way round."
        )
    own, matched = positions(left_rows), positions(right_rows)[found]

    def require(first: Array, second: Array, what: str) -> None:
        if len(odd := np.flatnonzero(first != second)):
            raise DataError(f"{what} in {len(odd):,} rows, such as {ours[int(odd[0])]!r}. Update the later pack.")

    for name in (name for name in wanted if name in left.columns):
        differs = f"{ours.path} and {theirs.path} differ in {name!r}"
        if left.first.classes.get(name) != right.first.classes.get(name):
            raise DataError(f"{differs}: its classes are others. Leave it out of one with select().")
        require(row_digests(left.rows, [name], own), row_digests(right.rows, [name], matched), differs)
    sides = [(left, own, _made_from(left, own)), (right, matched, _made_from(right, matched))]
    for (later, _, made), (other, rows, other_made) in (sides, sides[::-1]):
        if made is None:
            continue
        stale = f"{later.first.path} was made from other values of {', '.join(made[0])} than {other.first.path} has,"
        if set(made[0]) <= other.columns.keys() and _is_upstream(other, later):
            require(made[1], row_digests(other.rows, made[0], rows), stale)
        elif (
            other_made
            and other_made[0] == made[0]
            and later.first.provenance["source"] == other.first.provenance["source"]
        ):
            require(made[1], other_made[1], stale.replace(" has,", " was,"))
    mapping = np.zeros(left.length, np.int64)
    mapping[own] = matched
    is_alike = left.length == right.length and np.array_equal(own, matched)
    return Pairing([name for name in wanted if name not in left.columns], None if is_alike else mapping)


class SideBySide(Table, Direct):
    """It has the left's rows and keys."""

    def __init__(self, left: Joined, right: Joined, pairing: Pairing) -> None:
        digest = hashlib.sha256(f"{left.digest} {right.digest} {pairing.names}".encode()).hexdigest()
        follows = all(table.manifest.get("rows_follow_keys", True) for table in left.tables)
        tokenizer = left.first.tokenizer or right.first.tokenizer
        changes = {"digest": digest, "length": left.length, "rows_follow_keys": follows, "tokenizer": tokenizer}
        super().__init__(left.first.file, left.first.manifest | changes)
        self.path, self._joined, self._mapping = left.first.path, (left, right), pairing.rows
        self._sides = cast(Direct, left.direct), cast(Direct, right.direct)
        added = {
            name: replace(
                right.columns[name], length=left.length, size=right.columns[name].size * left.length // right.length
            )
            for name in pairing.names
        }
        nested = left.structure
        structure = Structure("dict", (*nested.keys, *added), nested.children + (Structure(),) * len(added))
        self.schema, self._is_right = Schema(structure, left.length, left.columns | added), set(added)
        self.classes = left.first.classes | {
            name: found for name, found in right.first.classes.items() if name in added
        }

    @property
    def leaves(self) -> list[Table]:
        return [*self._joined[0].leaves, *self._joined[1].leaves]

    def record(self, name: str) -> bytes | None:
        return None if name.startswith("made_from") else self._joined[0].first.record(name)

    def row_keys(self) -> list[str] | None:
        return [key for table in self._joined[0].tables for key in table.row_keys() or ()]

    def _at(self, name: str, rows: Any) -> tuple[Direct, Any]:
        if name not in self._is_right:
            return self._sides[0], rows
        return self._sides[1], rows if self._mapping is None else self._mapping[positions(rows)]

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        return [side.read([name], own)[0] for name in names for side, own in [self._at(name, rows)]]

    def outline(self, name: str, rows: Rows) -> Outline:
        side, own = self._at(name, rows)
        return side.outline(name, own)

    def place_of(self, name: str, row: int) -> tuple[StoredArray, int] | None:
        side, own = self._at(name, range(row, row + 1))
        return side.place_of(name, int(own[0]))

    def decoded_shapes(self, name: str) -> Array:
        side, own = self._at(name, range(self.length))
        return side.decoded_shapes(name)[positions(own)]

    def check(self) -> SideBySide:
        return self

    def locate(self, rows: Array) -> tuple[Any, Any]:
        left, right = self._sides
        return left.locate(rows), right.locate(rows if self._mapping is None else self._mapping.take(rows))

    def taker(self, column: Column) -> Callable[[Any], Array]:
        number = int(column.name in self._is_right)
        side, own = self._sides[number], self._sides[number].schema.columns[column.name]
        return lambda located: side.taker(own)(located[number])

    def row_buffers(self, name: str, located: Any) -> tuple[list[Any], Array]:
        number = int(name in self._is_right)
        return self._sides[number].row_buffers(name, located[number])

    def vouch(self, located: Any) -> None:
        self._sides[0].vouch(located[0])
        self._sides[1].vouch(located[1])
