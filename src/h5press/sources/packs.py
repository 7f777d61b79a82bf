"""Stored rows: a pack to recompress, subset or update, or someone else's table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from h5press.errors import FileError, RecipeError
from h5press.format.damage import find_damage, shard_damage
from h5press.format.decode import to_rows
from h5press.format.folder.version import FolderPack
from h5press.format.nested import Typed
from h5press.format.readable import Direct, Rows
from h5press.format.records import to_json
from h5press.format.structure import Structure
from h5press.format.table import Table
from h5press.format.types import ENCODED_LEAVES
from h5press.format.value_hashes import row_digests
from h5press.recipe import suggest
from h5press.sources.base import Inputs, Source, identities_of, numbered_hashes, numbered_repeats, shown_path
from h5press.sources.kept import Kept, transform_keeping_bytes
from h5press.storage.files import Array


def row_identities(table: Table) -> Array | None:
    """A hash for each row of the key or the file that it came from. An empty record says that there was none."""
    if (recorded := table.record("identities")) is not None:
        return np.frombuffer(recorded, "<u8") if recorded else None
    ledger = table.ledger()
    return None if ledger is None else np.repeat(identities_of(table.json_record("keys")), ledger["rows"])


class StoredRows(Source):
    """Copies cells as they are stored, so encoded images stay encoded."""

    kind = "hdf5"

    def __init__(self, table: Table, names: Sequence[str] | None = None, rows: Array | None = None) -> None:
        super().__init__(table.path)
        for name in names or ():
            if name not in table.schema.columns:
                known = suggest(name, list(table.schema.columns))
                raise RecipeError(f"{shown_path(self.location)} has no column {name!r}.{known}")
        self._table, self._rows = table, rows
        self._names = list(names or table.schema.columns)
        whole_items = self._names == list(table.schema.columns)
        self._structure = table.schema.structure if whole_items else Structure.flat(self._names)
        self.length = table.schema.length if rows is None else len(rows)
        self.info, self.user_attrs = table.value_record("info"), table.value_record("user_attrs")
        self.tokenizer, self.form = table.tokenizer, "a pack" if table.manifest else "an HDF5 table"
        self.upstream = [table.provenance] if table.manifest else []
        self.rows_follow_keys = table.manifest.get("rows_follow_keys", True)
        self._hashes: Array | None = None
        self.classes = {name: classes for name, classes in table.classes.items() if name in self._names}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hashes": None}

    def inputs(self) -> Inputs | None:
        """Only the selected columns count. Rows that have no keys, and are only copied, are not worth hashing."""
        table, keys = self._table, self._table.row_keys()
        if not (table.manifest and (keys or self.tracks_rows)):
            return None
        self._hashes = row_digests(table, self._names, range(table.length) if self._rows is None else self._rows)
        if keys is None:
            return Inputs(None, self._hashes, numbered_hashes(self._hashes))
        keys = keys if self._rows is None else list(map(keys.__getitem__, self._rows.tolist()))
        plain = [key.partition("\0")[0] for key in keys] if "\0" in "".join(keys) else keys
        return Inputs(numbered_repeats(plain), self._hashes)

    def settings(self) -> Any:
        return self._structure.to_json(), [self._table.schema.types[name] for name in self._names]

    def records(self) -> dict[str, bytes]:
        """For `join`, which makes sure that the rows were made from the values that they are put beside."""
        if self._hashes is None:
            return {}
        return {"made_from": to_json(self._names), "made_from_hashes": self._hashes.tobytes()}

    def prepare(self, ranges: Sequence[tuple[int, int]]) -> bool:
        """What is about to be read is verified: of a folder pack, only the shards that have those rows."""
        table, shards = self._table, None
        if not (table.manifest and ranges):
            return False
        if isinstance(table, FolderPack) and self._rows is None and ranges != [(0, self.length)]:
            wanted = (range(table.edges.searchsorted(a, "right") - 1, table.edges.searchsorted(b)) for a, b in ranges)
            shards = [table.shards[number] for number in {table.runs[run, 0] for runs in wanted for run in runs}]
        causes = find_damage(table) if shards is None else map(shard_damage, shards)
        if cause := next(filter(None, causes), None):
            raise FileError(f"{shown_path(self.location)} is damaged, so it is not copied: {cause}")
        return False

    def identities(self) -> Array | None:
        found = row_identities(self._table)
        return found if found is None or self._rows is None else found[self._rows]

    def content(self, index: int) -> Any:
        """All of the row, whatever is selected from it."""
        names = list(self._table.schema.columns) if self._table.manifest else self._names
        cells = zip(names, self._table.read(names, self._range(index, index + 1)))
        return {name: one.values if one.type.leaf in ENCODED_LEAVES else to_rows(one)[0] for name, one in cells}

    def _range(self, start: int, stop: int) -> Rows:
        return range(start, stop) if self._rows is None else self._rows[start:stop]

    def item(self, index: int) -> Any:
        cells = self._table.read(self._names, self._range(index, index + 1))
        return self._structure.build([to_rows(column)[0] for column in cells])

    def transformed(self, index: int, transform: Callable[[Any], Any]) -> Any:
        leaves = []
        for cells in self._table.read(self._names, self._range(index, index + 1)):
            (value,) = to_rows(cells)
            is_file = cells.type.leaf in ENCODED_LEAVES and value is not None
            leaves.append(Kept(Typed(cells.type, cells.values), value.numpy()) if is_file else value)
        return transform_keeping_bytes(self._structure, leaves, transform)

    def columns(self, start: int, stop: int) -> tuple[Structure, list[Any]]:
        return self._structure, list(self._table.read(self._names, self._range(start, stop)))

    def stored(self) -> tuple[Structure, Table] | None:
        return (self._structure, self._table) if isinstance(self._table, Direct) and self._rows is None else None
