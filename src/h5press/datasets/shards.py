"""Several files of rows as one table."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.encode import CellError, convert
from h5press.format.schema import Column
from h5press.format.table import Rows, Table
from h5press.format.types import NULL, TypeConflictError, unify
from h5press.format.values import dumps
from h5press.storage.files import Array


def combined_digest(digests: Sequence[str | None]) -> str | None:
    if None in digests or len(digests) == 1:
        return None if None in digests else digests[0]
    return hashlib.sha256("".join(map(str, digests)).encode()).hexdigest()


def check_alike(tables: Sequence[Table]) -> None:
    """The same number must mean the same in all of them."""
    tokenized = [table for table in tables if table.tokenizer]
    for table in (table for table in tokenized if table.tokenizer != tokenized[0].tokenizer):
        raise DataError(
            f"{table.file.path} was made with another tokenizer than {tokenized[0].file.path}. Pack them with one."
        )
    for table in (table for table in tables[1:] if table.classes != tables[0].classes):
        raise DataError(
            f"{table.file.path} numbers its classes differently from {tables[0].file.path}. "
            "Pack them with one `classes` list."
        )


def _same(first: Any, other: Any) -> bool:
    with suppress(DataError):
        return dumps(first) == dumps(other)
    return first is other


class Shards:
    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables, self.first = tables, tables[0]
        self.structure = self.first.schema.structure
        self._edges = np.cumsum([0, *(table.schema.length for table in tables)])
        self.length = int(self._edges[-1])
        self.digest = combined_digest([table.digest for table in tables])
        for table in tables[1:]:
            try:
                self.structure.check_matches(table.schema.structure)
            except DataError as error:
                raise DataError(f"{table.file.path} does not go with {self.first.file.path}: {error}.") from None
        check_alike(tables)
        single = len(tables) == 1
        self.columns = (
            self.first.schema.columns if single else {name: self._merge(name) for name in self.structure.names}
        )

    @property
    def attrs(self) -> dict[str, Any]:
        """Those that all the files have alike, with the length and the digest of the whole."""
        first, *others = (table.attrs for table in self.tables)
        whole = {"length": self.length, "digest": self.digest} if others else {}
        shared = (name for name in first if all(name in other and _same(first[name], other[name]) for other in others))
        return {name: first[name] for name in shared} | {name: whole[name] for name in whole if name in first}

    def value_record(self, name: str) -> Any:
        first = self.first.value_record(name)
        for table in (table for table in self.tables[1:] if not _same(first, table.value_record(name))):
            raise DataError(f"{table.file.path} and {self.first.file.path} differ in `{name}`. Open each by itself.")
        return first

    def _merge(self, name: str) -> Column:
        columns = [table.schema.columns[name] for table in self.tables]
        try:
            merged = unify({column.type for column in columns})
        except TypeConflictError as error:
            paths = {column.type: table.file.path for column, table in zip(columns, self.tables)}
            raise DataError(f"Column {name!r} is {' and '.join(f'{t} in {paths[t]}' for t in error.types)}.") from None
        shapes = {column.shape for column in columns if column.type != NULL}
        largest = tuple(map(max, zip(*(column.max_shape for column in columns if column.type.ndim == merged.ndim))))
        missing = sum(column.missing for column in columns)
        shape = shapes.pop() if len(shapes) == 1 and not (missing and merged.ndim) else None
        return replace(columns[0], type=merged, length=self.length, shape=shape, max_shape=largest, missing=missing)

    def read(self, names: Sequence[str], rows: Rows) -> list[Cells]:
        if len(self.tables) == 1:
            return self.first.read(names, rows)
        rows = np.asarray(rows, np.int64)
        owners = np.searchsorted(self._edges, rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        numbers, starts = np.unique(owners[order], return_index=True)
        wanted = list(zip(numbers.tolist(), np.split(rows[order], starts[1:]))) or [(0, rows)]
        parts = [self._read_one(number, names, mine - self._edges[number]) for number, mine in wanted]
        joined = list(map(Cells.join, zip(*parts)))
        return joined if len(parts) == 1 else [cells.take(np.argsort(order)) for cells in joined]

    def _read_one(self, number: int, names: Sequence[str], rows: Array) -> list[Cells]:
        table = self.tables[number]
        try:
            return [convert(cells, self.columns[name].type) for name, cells in zip(names, table.read(names, rows))]
        except CellError as error:
            raise DataError(f"{table.file.path}, row {rows[error.row]}: {error.cause}, as other files need.") from None

    def shapes(self, name: str, decoded: bool = False) -> Array:
        parts = [(table.decoded_shapes if decoded else table.shapes)(name) for table in self.tables]
        ndim = max(self.columns[name].type.ndim, *(part.shape[1] for part in parts))
        return np.concatenate(
            [part if part.shape[1] == ndim else np.zeros((len(part), ndim), np.int64) for part in parts]
        )
