"""The columns of two packs, with their rows matched by key."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple, cast

import numpy as np

from h5press.datasets.concatenated import Concatenated
from h5press.errors import DataError, RecipeError, is_url
from h5press.format.cells import Cells
from h5press.format.opening import open_pack
from h5press.format.readable import Direct, Outline, Rows, positions
from h5press.format.schema import Column, Schema
from h5press.format.structure import LEAF, Structure
from h5press.format.table import Table
from h5press.format.value_hashes import row_digests
from h5press.sources.base import identities_of
from h5press.storage.arrays import StoredArray
from h5press.storage.files import Array
from h5press.storage.hashes import lookup
from h5press.storage.index import pack_path
from h5press.words import counted


def _keys_of(table: Table) -> list[str]:
    if (keys := table.row_keys()) is None:
        raise DataError(f"{table.path} has no keys. Pack it from a folder, or name a table's column with `key`.")
    if not table.manifest.get("rows_follow_keys", True):
        raise DataError(
            f"The rows of {table.path} have lost their keys: a `batch_transform` changed their number or order."
        )
    return keys


class Keys:
    """Those of some stored rows, in their order."""

    def __init__(self, packs: Concatenated, rows: Rows) -> None:
        self.path = packs.first.path
        keys = list(chain.from_iterable(map(_keys_of, packs.tables)))
        self._texts = keys[rows.start : rows.stop] if isinstance(rows, range) else [keys[row] for row in rows.tolist()]
        self.hashes = identities_of(self._texts)

    def __getitem__(self, position: int) -> str:
        return self._texts[position].partition("\0")[0]

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        order = np.argsort(self.hashes, kind="stable")
        return order, self.hashes[order]

    def positions_of(self, key: str) -> list[int]:
        (order, ordered), wanted = self._sorted, identities_of([key])[0]
        candidates = order[ordered.searchsorted(wanted) : ordered.searchsorted(wanted, "right")]
        return [at for at in candidates.tolist() if self[at] == key]

    def refuse_repeats(self) -> None:
        order, ordered = self._sorted
        repeats = order[1:][ordered[1:] == ordered[:-1]]
        if len(repeats):
            raise DataError(f"Several rows of {self.path} have the key {self[repeats[0]]!r}, so they cannot be joined.")

    def positions_in(self, other: Keys) -> Array:
        found = lookup(other.hashes, self.hashes)
        lacking = np.flatnonzero(found < 0)
        if len(lacking):
            raise DataError(
                f"{other.path} lacks {len(lacking):,} keys of {self.path}, such as {self[int(lacking[0])]!r}. "
                "Update it, or join them the other way round."
            )
        return found

    def require_equal(self, first: Array, second: Array, otherwise: str) -> None:
        """Both have a hash for each key."""
        odd = np.flatnonzero(first != second)
        if len(odd):
            raise DataError(
                f"{otherwise} in {counted(len(odd), 'row')}, such as {self[int(odd[0])]!r}. Update the later pack."
            )


class Pairing(NamedTuple):
    """The columns that are taken from the right, and its stored row for each of the left, or None if they are alike."""

    names: list[str]
    rows: Array | None


class _MadeFrom(NamedTuple):
    """The columns that some rows were made from, and for each row a hash of their values."""

    names: list[str]
    hashes: Array


def _made_from(packs: Concatenated, rows: Array) -> _MadeFrom | None:
    names, *others = (table.json_record("made_from") for table in packs.tables)
    if names is None or any(other != names for other in others):
        return None
    hashes = []
    for table in packs.tables:
        of_inputs = np.frombuffer(table.record("made_from_hashes") or b"", "<u8")
        hashes.append(np.repeat(of_inputs, cast(Array, table.ledger())["rows"]))
    return _MadeFrom(names, np.concatenate(hashes)[rows])


def _is_upstream(packs: Concatenated, later: Concatenated) -> bool:
    """Whether a column of that name there can be the one that `later` was made from, and not one made from it too."""
    own = {upstream["source"] for table in later.tables for upstream in table.provenance["upstream"]}
    return (
        not own
        or any(leaf.provenance["source"] in own for leaf in packs.leaves)
        or not packs.first.provenance["upstream"]
    )


def _ancestors(provenance: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for upstream in provenance["upstream"]:
        yield from (upstream, *_ancestors(upstream))


def _pack_between(later: Concatenated, other: Concatenated) -> Concatenated | None:
    """The source of `later`, if that stems from another version of `other`. Only it can tell what has changed."""
    made, theirs = later.first.provenance, other.first.provenance
    further = [found for found in list(_ancestors(made))[1:] if found["source"] == theirs["source"]]
    if not further or further[0]["digest"] == theirs["digest"] or len(later.leaves) > 1:
        return None
    source, folder = made["source"], os.path.dirname(os.path.realpath(pack_path(later.first.path)))
    try:
        return Concatenated([open_pack(source if is_url(source) else os.path.join(folder, source))])
    except FileNotFoundError:
        raise DataError(
            f"{later.first.path} stems from another version of {other.first.path}, by way of {source}, which is "
            f"not there. Put it back, or join the version {further[0]['digest'][:12]}."
        ) from None


def _refuse_stale(keys: Keys, later: Concatenated, later_rows: Array, other: Concatenated, other_rows: Array) -> None:
    """`later` may have been made from `other`, or both from one source."""
    if (made := _made_from(later, later_rows)) is None:
        return
    if middle := _pack_between(later, other):
        own = Keys(middle, range(middle.length))
        middle_rows = keys.positions_in(own)
        _refuse_stale(keys, middle, middle_rows, other, other_rows)
        return _refuse_stale(keys, later, later_rows, middle, middle_rows)
    stale = f"{later.first.path} was made from other values of {', '.join(made.names)} than {other.first.path}"
    if set(made.names) <= other.columns.keys() and _is_upstream(other, later):
        keys.require_equal(made.hashes, row_digests(other.rows, made.names, other_rows), f"{stale} has,")
    elif later.first.provenance["source"] == other.first.provenance["source"]:
        also_made = _made_from(other, other_rows)
        if also_made and also_made.names == made.names:
            keys.require_equal(made.hashes, also_made.hashes, f"{stale} was,")


def pair(left: Concatenated, left_rows: Rows, right: Concatenated, right_rows: Rows, wanted: Sequence[str]) -> Pairing:
    if left.direct is None or right.direct is None or {left.structure.kind, right.structure.kind} != {"dict"}:
        raise RecipeError("join() takes packs whose rows are dicts, and not those in the padded layout.")
    ours, theirs = Keys(left, left_rows), Keys(right, right_rows)
    ours.refuse_repeats()
    theirs.refuse_repeats()
    own, matched = positions(left_rows), positions(right_rows)[ours.positions_in(theirs)]
    for name in filter(left.columns.__contains__, wanted):
        differs = f"{ours.path} and {theirs.path} differ in {name!r}"
        if left.first.classes.get(name) != right.first.classes.get(name):
            raise DataError(f"{differs}: its classes are others. Leave it out of one with select().")
        ours.require_equal(row_digests(left.rows, [name], own), row_digests(right.rows, [name], matched), differs)
    _refuse_stale(ours, left, own, right, matched)
    _refuse_stale(ours, right, matched, left, own)
    mapping = np.zeros(left.length, np.int64)
    mapping[own] = matched
    is_alike = left.length == right.length and np.array_equal(own, matched)
    return Pairing([name for name in wanted if name not in left.columns], None if is_alike else mapping)


def _widened(left: Structure, right: Structure, added: Sequence[str]) -> Structure:
    """A nested value of the right keeps its form, if it is added whole and the left has none of that name."""
    entries, key_of = dict(zip(left.keys, left.children)), {name: at[0] for name, at in zip(right.names, right.paths)}
    for key, group in groupby(added, key_of.__getitem__):
        names, child = list(group), right.child(key)
        is_whole = key not in entries and Structure("dict", (key,), (child,)).names == names
        entries |= {key: child} if is_whole else dict.fromkeys(names, LEAF)
    return Structure("dict", tuple(entries), tuple(entries.values()))


class SideBySide(Table, Direct):
    """It has the left's rows and keys."""

    def __init__(self, left: Concatenated, right: Concatenated, pairing: Pairing) -> None:
        digest = hashlib.sha256(f"{left.digest} {right.digest} {pairing.names}".encode()).hexdigest()
        follows = all(table.manifest.get("rows_follow_keys", True) for table in left.tables)
        tokenizer = left.first.tokenizer or right.first.tokenizer
        changes = {"digest": digest, "length": left.length, "rows_follow_keys": follows, "tokenizer": tokenizer}
        super().__init__(left.first.file, left.first.manifest | changes)
        self.path, self._joined, self._mapping = left.first.path, (left, right), pairing.rows
        self._sides = cast(Direct, left.direct), cast(Direct, right.direct)
        added = {}
        for name in pairing.names:
            column = right.columns[name]
            added[name] = replace(column, length=left.length, size=column.size * left.length // right.length)
        structure = _widened(left.structure, right.structure, pairing.names)
        self.schema, self._is_right = Schema(structure, left.length, left.columns | added), set(added)
        right_classes = {name: found for name, found in right.first.classes.items() if name in added}
        self.classes = left.first.classes | right_classes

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
        found = []
        for name in names:
            side, own = self._at(name, rows)
            found += side.read([name], own)
        return found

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
