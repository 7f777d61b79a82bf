"""Several packs or files of rows as one table."""

import hashlib
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, cast

from h5press.errors import DataError
from h5press.format.readable import Direct, Readable
from h5press.format.runs import Runs, end_to_end, flatten, whole_runs
from h5press.format.schema import Column, Schema
from h5press.format.structure import Structure
from h5press.format.table import Table
from h5press.format.types import NULL, TypeConflictError, unify
from h5press.format.values import dumps


def combined_digest(digests: Sequence[str | None]) -> str | None:
    if None in digests:
        return None
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(map(str, digests)).encode()).hexdigest()


def check_alike(tables: Sequence[Table], read: Container[str] | None = None) -> None:
    """The same number must mean the same in all of them, or in the columns that are `read`."""

    def classes(table: Table) -> dict[str, list[str]]:
        if read is None:
            return table.classes
        stored = table.schema.columns
        return {name: found for name, found in table.classes.items() if name in read or name not in stored}

    tokenized = [table for table in tables if table.tokenizer]
    if others := [table.path for table in tokenized if table.tokenizer != tokenized[0].tokenizer]:
        raise DataError(f"{others[0]} was made with another tokenizer than {tokenized[0].path}. Pack them with one.")
    if others := [table.path for table in tables[1:] if classes(table) != classes(tables[0])]:
        raise DataError(
            f"{others[0]} numbers its classes differently from {tables[0].path}. Pack them with one `classes` list."
        )


def _check_structures(tables: Sequence[Table]) -> None:
    for table in tables[1:]:
        try:
            tables[0].schema.structure.check_matches(table.schema.structure)
        except DataError as error:
            raise DataError(f"{table.path} does not go with {tables[0].path}: {error}.") from None


def _same(first: Any, other: Any) -> bool:
    with suppress(DataError):
        return dumps(first) == dumps(other)
    return first is other


class Concatenated:
    """With a `structure`, it has only those columns, and the tables may differ in their others."""

    def __init__(self, tables: Sequence[Table], structure: Structure | None = None) -> None:
        self.tables, self.first = tables, tables[0]
        self.leaves = [leaf for table in tables for leaf in table.leaves]
        self.structure = structure or self.first.schema.structure
        self.length = sum(table.length for table in tables)
        self.digest = combined_digest([table.digest for table in tables])
        if structure is None:
            _check_structures(tables)
        check_alike(tables, structure.names if structure else None)
        self.rows: Readable = self.first
        if tables[1:]:
            schema = Schema(self.structure, self.length, {name: self._merge(name) for name in self.structure.names})
            self.rows = Runs(*flatten(tables, whole_runs(tables)), schema)
        self.columns, self.read = self.rows.schema.columns, self.rows.read
        self.decoded_shapes = cache(self.rows.decoded_shapes)
        is_direct = isinstance(self.rows, Direct) and all(isinstance(table, Direct) for table in tables)
        self.direct = cast(Direct, self.rows) if is_direct else None

    @cached_property
    def is_remote(self) -> bool:
        return any(table.file.is_remote for table in self.leaves)

    @property
    def row_bytes(self) -> float:
        return sum(table.schema.nbytes for table in self.tables) / max(1, self.length)

    @cached_property
    def runs(self) -> Runs:
        return self.rows if isinstance(self.rows, Runs) else end_to_end([self.rows], self.rows.schema)

    @property
    def attrs(self) -> dict[str, Any]:
        """Those that all the files have alike, with the length and the digest of the whole."""
        first, *others = (table.attrs for table in self.tables)
        whole = {"length": self.length, "digest": self.digest} if others else {}
        shared = (name for name in first if all(name in other and _same(first[name], other[name]) for other in others))
        return {name: first[name] for name in shared} | {name: whole[name] for name in whole if name in first}

    def value_record(self, name: str) -> Any:
        first = self.first.value_record(name)
        for table in self.tables[1:]:
            if not _same(first, table.value_record(name)):
                raise DataError(f"{table.path} and {self.first.path} differ in `{name}`. Open each by itself.")
        return first

    def _merge(self, name: str) -> Column:
        columns = [table.schema.columns[name] for table in self.tables]
        try:
            merged = unify({column.type for column in columns})
        except TypeConflictError as error:
            paths = {column.type: table.path for column, table in zip(columns, self.tables)}
            raise DataError(f"Column {name!r} is {' and '.join(f'{t} in {paths[t]}' for t in error.types)}.") from None
        shapes = {column.shape for column in columns if column.type != NULL}
        largest = tuple(map(max, zip(*(column.max_shape for column in columns if column.type.ndim == merged.ndim))))
        missing = sum(column.missing for column in columns)
        shape = shapes.pop() if len(shapes) == 1 and not (missing and merged.ndim) else None
        size = sum(column.size for column in columns)
        return Column(name, columns[0].path, merged, self.length, size, shape, largest, missing)
