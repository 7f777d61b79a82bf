"""Runs `batch_transform` on a group, keeps each row in its split, and finds out whether it keeps its place."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format.cells import Cells
from h5press.format.decode import to_column, to_rows
from h5press.format.encode import CellError, concatenate, encode
from h5press.format.structure import Structure
from h5press.format.types import as_numbers
from h5press.packing.evaluate.steps import put_column
from h5press.packing.pieces import Group
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array

_FEWEST_TRIED_ROWS, _LEAST_CONTRAST = 4, 20


class _Output(NamedTuple):
    structure: Structure
    columns: list[Cells]
    given: Array

    @property
    def rows(self) -> int:
        return self.columns[0].count


class Batcher:
    """A transform that leaves the column `split` out may reorder or drop rows, so it gets one split at a time.

    The first call in a process shows whether it does. Where rows have keys, one more call shows whether it reorders
    them. `is_stateless` says that such calls change nothing, and `reseed` makes a call's random numbers come again.
    """

    def __init__(self, batch_size: int, split_by: str | None) -> None:
        self._batch_size, self._split_by = batch_size, split_by
        self._leaves_split_out: bool | None = None
        self._reorders: bool | None = None

    def __call__(
        self, group: Group, function: Callable[[Any], Any], is_stateless: Callable[[], bool], reseed: Callable[[], None]
    ) -> bool:
        """Returns whether the rows must be dealt to their splits again, by `split_by`."""
        count, column = group.covers.rows, find_column("split", list(group.cells))
        sides = to_rows(group.cells[column]) if column else []
        outputs: list[_Output] = []
        for start in range(0, count, self._batch_size):
            rows = np.arange(start, min(start + self._batch_size, count))
            texts = np.array(list(map(str, sides[start : start + len(rows)])))
            parts = [rows[texts == side] for side in dict.fromkeys(texts.tolist())]
            if not self._leaves_split_out:
                whole = _call(group, function, rows, outputs)
                names = whole.structure.names
                tells_sides = find_column("split", names) or (self._split_by and self._split_by in names)
                self._leaves_split_out = bool(column) and whole.structure.kind == "dict" and not tells_sides
                if not self._leaves_split_out or len(parts) < 2:
                    outputs.append(whole)
                    continue
                if not is_stateless():
                    raise RecipeError("`batch_transform` keeps state, so it must pass the column 'split' on.")
                reseed()
            for part in parts:
                outputs.append(_call(group, function, part, outputs))
        structure, is_one_each = outputs[0].structure, all(output.rows == len(output.given) for output in outputs)
        largest, has_keys = max(outputs, key=lambda output: output.rows), group.covers.ledger is not None
        can_tell = has_keys and is_one_each and largest.rows >= _FEWEST_TRIED_ROWS
        if self._reorders is None and can_tell and is_stateless():
            self._reorders = _reorders(group, function, largest)
        filled = [output for output in outputs if output.rows]
        columns = list(map(concatenate, zip(*(output.columns for output in filled))))
        origins = np.concatenate([o.given if is_one_each else o.given[:1].repeat(o.rows) for o in outputs])
        if is_one_each and (np.diff(origins) < 0).any():
            columns, origins = [_in_order(cells, np.argsort(origins)) for cells in columns], np.sort(origins)
        group.structure, group.cells = structure if filled else None, dict(zip(structure.names, columns))
        if len(origins) != count or self._reorders:  # no telling which input a row came from: the first stands for all
            group.covers.counts = np.zeros(len(group.covers.inputs), np.int64)
            group.covers.counts[0] = len(origins)
        if column and filled and self._leaves_split_out:
            put_column(group, column, encode([sides[row] for row in origins.tolist()]))
        return bool(column and filled) and find_column("split", list(group.cells)) is None


def _call(group: Group, function: Callable[[Any], Any], rows: Array, earlier: list[_Output]) -> _Output:
    assert group.structure is not None
    parts = [cells.take(rows) for cells in group.cells.values()]
    result = function(group.structure.build([to_column(part, part.common_shape() is not None) for part in parts]))
    structure = earlier[0].structure if earlier else Structure.of(result)
    columns = structure.flatten(result)
    lengths = {
        len(c) if hasattr(c, "__len__") and getattr(c, "ndim", 1) > 0 and type(c) is not str else -1 for c in columns
    }
    if len(lengths) != 1 or -1 in lengths:
        raise DataError("it must return columns of one length, each a list, an array or a tensor")
    return _Output(structure, list(map(_encode_result, structure.names, columns)), rows)


def _encode_result(name: str, column: Any) -> Cells:
    try:
        cells = encode(column)
    except CellError as error:
        raise DataError(f"row {error.row} of its result, column {name!r}: {error.cause}") from None
    cells.values = cells.values.copy()  # a model may write every result into one buffer
    return cells


def _reorders(group: Group, function: Callable[[Any], Any], first: _Output) -> bool:
    """Whether the rows, moved on by one place, give the same results at other places than they should.

    Floats may differ a little with the place in a batch. Random results are not the same ones, and so prove nothing.
    """
    with suppress(Exception):  # it may insist on the source's order
        again = _call(group, function, np.roll(first.given, 1), [first])
        expected, found = np.roll(_signatures(first), 1), _signatures(again)
        in_place, anywhere = np.abs(found - expected).max(), np.abs(np.sort(found) - np.sort(expected)).max()
        return bool(in_place > _LEAST_CONTRAST * anywhere)
    return False


def _signatures(output: _Output) -> Array:
    """A number for each row, which is close for rows that are close."""
    found, generator = np.zeros(output.rows), np.random.default_rng(0)
    for cells in output.columns:
        weights = generator.standard_normal(cells.lengths().max())
        for row, values in enumerate(cells.arrays()):
            values = as_numbers(values, cells.type.dtype).reshape(-1)
            numbers = values.view(np.int64) if values.dtype.kind in "mM" else values.real
            found[row] += np.nan_to_num(numbers.astype(np.float64), posinf=1, neginf=-1) @ weights[: len(values)]
    return found


def _in_order(cells: Cells, order: Array) -> Cells:
    ordered, places = cells.take(order), np.argsort(order)
    ordered.seen = cells.seen and {found: int(places[row]) for found, row in cells.seen.items()}
    return ordered
