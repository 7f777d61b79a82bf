"""Which rows to show."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, zip_longest

import numpy as np

from h5press.errors import RecipeError
from h5press.format.cells import Cells
from h5press.format.decode import to_rows
from h5press.format.padded import row_blocks
from h5press.format.readable import Rows, positions
from h5press.format.table import Table
from h5press.format.types import TEXT_LEAVES, as_numbers
from h5press.recipe import suggest
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array

MOST_ROWS, _USUAL_ROWS = 200, 20


def typical_rows(table: Table, count: int) -> list[int]:
    """One of each class and split, as noted while packing, and then rows from all over, until there are `count`."""
    noted = (facts.get("examples", ()) for facts in table.json_record("statistics", {}).values())
    rows = dict.fromkeys(row for row in chain.from_iterable(zip_longest(*noted)) if row is not None)
    for wanted in (count - len(rows), count):  # the second time for those that were taken already
        spread = np.linspace(0, table.length - 1, max(0, wanted)).astype(np.int64).tolist()
        rows |= dict.fromkeys([row for row in dict.fromkeys(spread) if row not in rows][: max(0, count - len(rows))])
    return list(rows)


def chosen_rows(table: Table, span: str | None, conditions: Sequence[str]) -> list[int]:
    """`span` counts among the rows that meet all the conditions."""
    wanted = _span(span, table.length, counts_matches=bool(conditions))
    if len(wanted) > MOST_ROWS:
        raise RecipeError(f"--rows takes up to {MOST_ROWS} rows at once, as in {wanted.start}:{wanted.start + 20}.")
    if not conditions:
        return list(wanted)
    tests = [_test(table, condition) for condition in conditions]
    found: list[int] = []
    passed = 0
    widest = max((table.schema.columns[name] for name, _ in tests), key=lambda column: sum(column.max_shape))
    for block in row_blocks(widest):
        rows: Rows = block
        for name, meets in tests:
            rows = positions(rows)[meets(table.read([name], rows)[0])] if len(rows) else rows
        found += positions(rows)[max(0, wanted.start - passed) : wanted.stop - passed].tolist()
        if (passed := passed + len(rows)) >= wanted.stop:
            break
    return found


def _span(text: str | None, length: int, counts_matches: bool) -> range:
    if not (found := re.fullmatch(r"(-?[0-9]+)?(:(-?[0-9]+)?)?", re.sub(r"[\s_,]", "", text or ":"))):
        raise RecipeError(f"--rows takes a row or a range of rows, as in 100:120, and not {text!r}.")
    start, stop = int(found[1] or 0), int(found[3]) if found[3] else None
    if counts_matches and min(start, stop or 0) < 0:
        raise RecipeError("With --where, --rows counts the matches from the first, so it cannot be negative.")
    rows = range(length)[start:stop]
    rows = rows if stop is not None else rows[: _USUAL_ROWS if found[2] else 1]
    if not rows and not counts_matches:
        raise RecipeError(f"--rows {text} names no row. There are {length:,}, counted from 0.")
    return rows


def _test(table: Table, condition: str) -> tuple[str, Callable[[Cells], Array]]:
    typed, equals, value = (part.strip() for part in condition.partition("="))
    if not equals:
        raise RecipeError(f"--where takes COLUMN=VALUE, as in label=cat, and not {condition!r}.")
    if (name := find_column(typed, list(table.schema.columns))) is None:
        raise RecipeError(f"{table.path} has no column {typed!r}.{suggest(typed, list(table.schema.columns))}")
    kind, classes = table.schema.columns[name].type, table.classes.get(name)
    if value == "None" and table.schema.columns[name].missing:
        return name, lambda cells: ~cells.mask()
    if kind.leaf in TEXT_LEAVES:
        return name, lambda cells: _equal_texts(cells, value.casefold())
    if not kind.is_number or kind.ndim > bool(classes):
        raise RecipeError(f"--where compares classes, numbers and text, and {name!r} holds {kind} values.")
    if classes and (known := find_column(value, classes)) is not None:
        number: object = classes.index(known)
    elif any(map(str.isdecimal, classes or ())) or (number := _number(value, kind.dtype)) is None:
        hint = f"has no class {value!r}.{suggest(value, classes)}" if classes else f"holds {kind}, and not {value!r}."
        raise RecipeError(f"The column {name!r} {hint}")
    return name, lambda cells: _holding(cells, number)


def _number(text: str, dtype: str) -> object:
    if "[" in dtype:
        parsers: list[Callable[[str], object]] = [np.datetime64]
    else:
        parsers = [int, float, lambda word: ["false", "true"].index(word.lower())]
    for parse in parsers:
        with suppress(ValueError):
            return parse(text)
    return None


def _equal_texts(cells: Cells, wanted: str) -> Array:
    """A time also matches by its start, such as its day."""
    texts = (None if text is None else str(text).strip().casefold() for text in to_rows(cells))
    if cells.type.leaf == "datetime":
        return np.array([text is not None and text.startswith(wanted.replace("t", " ")) for text in texts], bool)
    return np.array([text == wanted for text in texts], bool)


def _holding(cells: Cells, number: object) -> Array:
    values, found = as_numbers(cells.values, cells.type.dtype), np.zeros(cells.count, bool)
    if isinstance(number, np.datetime64):
        values = values.astype(number.dtype)
    places = np.flatnonzero(values == number if number == number else values != values)
    found[cells.offsets().searchsorted(places, "right") - 1] = True
    found &= cells.mask()
    return found
