"""What differs between two packs: their columns, and their rows by key."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from h5press.api.report import size_text
from h5press.format.cell_hashes import MIX, cell_hashes, common_types
from h5press.format.opening import open_table
from h5press.format.table import Table
from h5press.format.types import ValueType
from h5press.sources.base import numbered_hashes
from h5press.storage.files import Array, FileRef, StrPath


@dataclass
class Difference:
    """`added`, `removed` and `changed` hold keys, or row numbers where a file has no keys.

    The rows of a table without keys are matched by their values, so an edited one is removed and added.
    `provenance` says what differs in how the two were made, which does not count for `same`.
    """

    schema: list[str]
    added: list[Any]
    removed: list[Any]
    changed: list[Any]
    reordered: bool
    provenance: list[str] = field(default_factory=list)

    @property
    def same(self) -> bool:
        return not (self.schema or self.added or self.removed or self.changed or self.reordered)

    def lines(self, most: int = 10) -> list[str]:
        found = list(self.schema)
        for name, keys in (("added", self.added), ("removed", self.removed), ("changed", self.changed)):
            if keys:
                listed = ", ".join(str(key).replace("\0", " #") for key in keys[:most])
                found.append(f"{len(keys):,} {name}: {listed}{', ...' * (len(keys) > most)}")
        found += ["The rows are in another order."] * self.reordered
        return [*(found or ["No difference in the rows." if self.provenance else "No difference."]), *self.provenance]

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "same": self.same}


def diff(a: StrPath, b: StrPath) -> Difference:
    """Compares two packs, reading both. `FILE@DIGEST` names a kept version."""
    return compare(open_table(FileRef.to(a)), open_table(FileRef.to(b)))


def compare(before: Table, after: Table, by_fingerprint: bool = False) -> Difference:
    """`by_fingerprint` compares the inputs in place of the rows, which reads next to nothing."""
    difference = _compare_rows(before, after, by_fingerprint)
    if before.manifest and after.manifest:
        difference.provenance = list(_provenance_changes(before.provenance, after.provenance))
        old, new = (size_text(table.stored_bytes) for table in (before, after))
        if difference.same and difference.provenance and old != new:
            difference.provenance.append(f"The size went from {old} to {new}.")
    return difference


def _provenance_changes(old: dict[str, Any], new: dict[str, Any], where: str = "") -> Iterator[str]:
    for name in ("source", "commit", "tokenizer", *["digest"] * bool(where)):
        if old[name] != new[name]:
            yield f"The {name}{where} went from {old[name] or None} to {new[name] or None}."
    if old.get("code", new.get("code")) != new.get("code", old.get("code")):
        yield f"The transform's code{where} has changed."
    for name in {**old["options"], **new["options"]} if "code" in old and "code" in new else ():
        if (before := old["options"].get(name)) != (after := new["options"].get(name)):
            yield f"`{name}`{where} went from {before} to {after}."
    for earlier, later in zip(old["upstream"], new["upstream"]):
        yield from _provenance_changes(earlier, later, f" of {new['source']}")


def _compare_rows(before: Table, after: Table, by_fingerprint: bool) -> Difference:
    keyed = before.has_keys and after.has_keys
    types = {} if by_fingerprint and keyed else common_types(before, after)
    if not keyed and all(table.manifest.get("source_kind") == "table" for table in (before, after)):
        return _by_content(before, after, types)
    old, new = (_hashes(table, types, keyed, by_fingerprint) for table in (before, after))
    return Difference(
        _schema_changes(before, after),
        [key for key in new if key not in old],
        [key for key in old if key not in new],
        [key for key, value in new.items() if old.get(key, value) != value],
        [key for key in old if key in new] != [key for key in new if key in old],
    )


def _by_content(before: Table, after: Table, types: dict[str, ValueType | None]) -> Difference:
    old, new = (numbered_hashes(_row_hashes(table, types)) for table in (before, after))
    is_kept, is_known = np.isin(old, new), np.isin(new, old)
    added, removed = np.flatnonzero(~is_known).tolist(), np.flatnonzero(~is_kept).tolist()
    return Difference(_schema_changes(before, after), added, removed, [], (old[is_kept] != new[is_known]).any().item())


def _schema_changes(before: Table, after: Table) -> list[str]:
    old, new = ({name: column.label for name, column in table.schema.columns.items()} for table in (before, after))
    changes = [f"Column {name!r} was removed." for name in old if name not in new]
    changes += [f"Column {name!r} was added: {label}." for name, label in new.items() if name not in old]
    changes += [
        f"Column {name!r} went from {old[name]} to {label}."
        for name, label in new.items()
        if old.get(name, label) != label
    ]
    for name, classes in after.classes.items():
        if (earlier := before.classes.get(name, classes)) != classes:
            added = ", ".join(found for found in classes if found not in earlier)
            changes.append(f"The classes of {name!r} have changed{f'; new: {added}' if added else ''}.")
    return changes


def _row_hashes(table: Table, types: dict[str, ValueType | None]) -> Array:
    hashes = np.ones(table.schema.length, np.uint64)
    for name, common in types.items():
        hashes = hashes * MIX + cell_hashes(table, name, common)
    return hashes


def _hashes(table: Table, types: dict[str, ValueType | None], keyed: bool, by_fingerprint: bool) -> dict[Any, Any]:
    ledger = table.ledger() if keyed else None
    if ledger is None:
        return dict(enumerate(_row_hashes(table, types).tolist()))
    keys, counts = table.json_record("keys"), ledger["rows"].tolist()
    if by_fingerprint:
        return {key: value for key, value, count in zip(keys, ledger["fingerprint"].tolist(), counts) if count}
    data, ends = _row_hashes(table, types).tobytes(), np.cumsum(counts).tolist()
    return {key: data[8 * (end - count) : 8 * end] for key, end, count in zip(keys, ends, counts) if count}
