"""What the readers of all formats share."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from h5press.errors import DataError
from h5press.format.types import MOST_COLUMNS
from h5press.recipe import Recipe
from h5press.sources.base import shown_path
from h5press.sources.tables.arrow_cells import python_values
from h5press.sources.tables.names import STRETCH_COLUMNS, find_column
from h5press.storage.files import Array
from h5press.storage.threads import core_count

BLOCK_BYTES = 4 << 20
_COLUMN_BYTES, _MOST_BLOCKS, _MOST_THREADS = 64 << 10, 4, 8

Findings = dict[str, Any]
"""What one file adds to its table's names and types, as JSON. With them, an unchanged file need not be read again."""


class Batch(NamedTuple):
    """Rows of one file. A column is an Arrow array where it can be, and else Python values.

    `hashes` are those of the rows' texts, if they were asked for. `errors` has the cause for each row that could not be
    parsed, by position. Its cells are placeholders.
    """

    lines: Sequence[int] | Array
    columns: dict[str, Any]
    fingerprint: int
    hashes: Array | None = None
    errors: Mapping[int, str] = {}


def block_bytes(columns: int) -> int:
    """Each column of a batch costs some Python calls, so a wide table has larger ones."""
    return min(max(BLOCK_BYTES, columns * _COLUMN_BYTES), _MOST_BLOCKS * BLOCK_BYTES)


def in_order[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, a few items ahead on threads. Arrow releases the GIL."""
    items, count = iter(items), min(core_count(), _MOST_THREADS)
    if len(first := list(islice(items, 2))) < 2:
        yield from map(function, first)
        return
    with ThreadPoolExecutor(count, "h5press-parse") as threads:
        pending: deque[Future[R]] = deque()
        for item in chain(first, items):
            pending.append(threads.submit(copy_context().run, function, item))
            if len(pending) > count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class TableReader:
    """Reads the files of one table. The types are settled only after the findings of all of them have been adopted."""

    form, unit = "a table", "line"
    is_in_memory = has_stated_files = False

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.names: list[str] = []
        self.unwanted: set[str] = set()
        self.notes: list[str] = []
        self.kinds: dict[str, str] = {}
        self.stored_classes: dict[str, list[str]] = {}
        """The names of the classes that the files' columns hold by number."""
        self.stated_kinds: dict[str, str] = {}
        self.hashes_rows = self.is_transformed = False
        self.reads_whole_rows = not recipe.select

    def state_kinds(self, kinds: Mapping[str, str]) -> None:
        """Takes what the files say of their columns as if the recipe had, unless that says otherwise."""
        given, select = self.recipe.columns or {}, self.recipe.select
        spelled = {find_column(name, select or [name]): kind for name, kind in kinds.items()}
        if new := {name: kind for name, kind in spelled.items() if name and not find_column(name, list(given))}:
            self.recipe = self.recipe.model_copy(update={"columns": new | given})
            self.stated_kinds |= new
            self.hashes_rows = True
        self.has_stated_files |= bool(kinds)

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        """`findings` are filled in by the end."""
        raise NotImplementedError

    def adopt(self, path: str, findings: Findings) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Fixes `kinds`, and which columns are `unwanted`."""

    def as_read(self, column: Any, rows: slice) -> Any:
        """Some rows of a batch's column, as the file has them."""
        return column[rows]

    def finish(self, name: str, column: Any, rows: slice) -> Any:
        """The same, in their settled type."""
        raise NotImplementedError

    def meaning(self, name: str, names: Sequence[str] = ()) -> str | None:
        meanings = self.recipe.columns or {}
        return next((meanings[given] for given in meanings if find_column(given, names or self.names) == name), None)

    def used_names(self) -> list[str]:
        recipe = self.recipe
        stretch = STRETCH_COLUMNS if "audio" in (recipe.columns or {}).values() else ()
        wanted = filter(None, [recipe.key, *(recipe.select or ()), *(recipe.columns or ()), *stretch])
        found = {find_column(given, self.names) for given in wanted}
        return [name for name in self.names if name in found or not recipe.select]

    def _adopt_names(self, path: str, names: list[str]) -> list[str]:
        """The names as the first file spells them."""
        if len(names) > MOST_COLUMNS:
            raise DataError(f"{shown_path(path)} has {len(names):,} columns. The limit is {MOST_COLUMNS:,}.")
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DataError(f"{shown_path(path)} has two columns named {twice!r}. Rename one.")
        self.names = self.names or names
        known, spelled = set(self.names), {name.casefold(): name for name in self.names}
        names = [name if name in known else spelled.get(name.casefold(), name) for name in names]
        if odd := set(names) ^ known:
            raise DataError(f"{shown_path(path)} and the files before it differ in the column {min(odd)!r}.")
        return names


def as_floats(name: str, column: Any) -> Any:
    """An integer that a float cannot hold is left, to be refused with its row."""
    if isinstance(column, pa.Array) and column.type == pa.float64():
        return column
    cells = python_values(column)
    exact = (
        type(cell) in (str, Decimal) or (isinstance(cell, int | np.integer) and abs(int(cell)) <= 2**53)
        for cell in cells
    )
    try:
        return [float(cell) if is_exact else cell for cell, is_exact in zip(cells, exact)]
    except ValueError as error:
        raise DataError(f"Column {name!r} is to be float, but not all its cells are numbers: {error}") from None
