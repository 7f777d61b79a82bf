"""Whole batches from a view, without building rows where no transform needs them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from h5press.datasets.collate import (
    Batched,
    assemble,
    collate_cells,
    collate_values,
    is_tensor_like,
    pad_buffers,
    widen,
)
from h5press.datasets.view import View
from h5press.errors import DataError, RecipeError
from h5press.format.decode import to_rows
from h5press.format.direct import batch_getter
from h5press.format.readable import Direct
from h5press.format.runs import Runs
from h5press.format.schema import Column
from h5press.format.structure import Structure
from h5press.format.table import Pack
from h5press.format.types import BYTES, ENCODED_LEAVES, STR
from h5press.storage.files import Array

_LABELS, _IGNORED = "labels", -100  # which PyTorch's losses pass over, whereas 0 is a token or a class


class Batches:
    """All batches of a dataset have one structure: which columns get lengths depends on the schema and on `pad`."""

    def __init__(self, view: View, selection: range | Array | None) -> None:
        self._kept_padding = view.options.keep_padding if not view.options.transform else ()
        self._rows_view = view
        self._view = view = View(view.joined, view.options._replace(keep_padding=())) if self._kept_padding else view
        self._columns = columns = [_as_selected(view, view.column(name), selection) for name in view.names]
        self._varying = {column.name for column in columns if column.shape is None and column.type.is_number}
        # These are copied from the file straight into the padded batch.
        self._padded = {
            c.name for c in columns if view.direct and c.shape is None and _is_dense(c) and c.type.ndim == 1
        }
        text_is_listed = view.structure.kind == "dict"  # in a tuple, default_collate gives a tuple of strings
        self.can_imitate_default_collate = (
            self._rows_view.is_plain
            and view.options.cast == "none"
            and (view.structure.kind == "leaf" or (view.structure.is_flat and view.structure.kind != "namedtuple"))
            and all(
                _stacks_unchanged(c) or (text_is_listed and c.type.leaf == "str" and not c.missing) for c in columns
            )
        )

    @property
    def only_copies(self) -> bool:
        """Whether a batch needs no decoding, and none of the user's code."""
        view = self._rows_view
        tables = (table.parts[0] if isinstance(table, Runs) else table for table in view.joined.tables)
        return view.is_plain and all(
            isinstance(table, Pack)
            and (column.type.is_number or column.type in (STR, BYTES))
            and table.array(column, "values").layout.offset is not None
            for table in tables
            for column in map(table.schema.columns.__getitem__, view.names)
        )

    def check_pad(self, pad: Mapping[str, Any]) -> None:
        for name in pad if self._view.row_transform is None else ():
            self._view.column(name)

    def lengths(self, name: str | None) -> Array:
        """Each row's size along the axes that vary, from the stored index alone.

        Padding can bring any row up to the largest on each axis, so all but one count at their largest.
        """
        measure = self._view.joined.rows.decoded_shapes
        encoded = (column.name for column in self._columns if column.type.leaf in ENCODED_LEAVES and name is None)
        varying = self._varying or {found for found in encoded if np.ptp(measure(found), axis=0).any()}
        if name is None and len(varying) != 1:
            raise RecipeError(f"Name the column to measure, with bucket=. These vary: {sorted(varying) or 'none'}.")
        shapes = measure(self._view.column(name or min(varying)).name)
        if not shapes.size:
            raise RecipeError(f"Column {name!r} has no length to group rows by.")
        low, high = shapes.min(axis=0), shapes.max(axis=0)
        axis = int((high - low).argmax()) if (high > low).any() else -1
        return np.asarray(shapes[:, axis] * np.delete(np.where(high > low, high, 1), axis).prod())

    def as_default_collate(self, rows: Array) -> Any:
        structure, columns = self._view.structure, [values for values, _ in self._from_cells(rows, {})]
        return columns if structure.kind == "tuple" else structure.build(columns)

    def batch(self, rows: Any, pad: Mapping[str, Any], as_list: bool) -> Any:
        view = self._view
        if as_list:
            return self._rows_view.items(rows)
        if view.is_plain and (table := view.direct) and all(getters := view.short_cuts(batch_getter, table)):
            located = table.locate(rows)
            batch = view.structure.build([get(located) for get in getters])
            table.vouch(located)
            return batch
        structure, columns = (
            (view.structure, self._from_cells(rows, pad)) if view.is_plain else self._from_rows(rows, pad)
        )
        for position, column in enumerate(self._columns if self._kept_padding else ()):
            values, lengths = columns[position]
            if column.name in self._kept_padding and lengths is not None:
                columns[position] = widen(values, view.largest_shape(column.name), _fill(pad, column)), lengths
        return assemble(structure, columns, exact=bool(view.options.as_tuple))

    def _from_cells(self, rows: Array, pad: Mapping[str, Any]) -> list[Batched]:
        if (table := self._view.direct) is None:
            return [self._column(column, rows, pad) for column in self._columns]
        getters, located = self._view.short_cuts(batch_getter, table), table.locate(rows)
        columns = [
            (get(located), None)
            if get
            else self._padded_column(table, column, located, pad) or self._column(column, rows, pad)
            for get, column in zip(getters, self._columns)
        ]
        table.vouch(located)
        return columns

    def _padded_column(self, table: Direct, column: Column, located: Any, pad: Mapping[str, Any]) -> Batched | None:
        if column.name not in self._padded:
            return None
        buffers, shapes = table.row_buffers(column.name, located)
        return pad_buffers(buffers, shapes[:, 0], column.type, _fill(pad, column))

    def _column(self, column: Column, rows: Array, pad: Mapping[str, Any]) -> Batched:
        view, fill = self._view, _fill(pad, column)
        cells = view.joined.read([column.name], rows)[0]
        return (to_rows(cells), None) if column.missing else collate_cells(cells, column.shape is None, fill)

    def _from_rows(self, rows: Array, pad: Mapping[str, Any]) -> tuple[Structure, list[Batched]]:
        """After a transform, a leaf stands for the stored column that had its name, or its place in the tuple."""
        view, items = self._view, self._view.items(rows)
        structure = Structure.of(items[0])
        stored = dict(zip(view.structure.names, self._columns))
        if structure.kind != "dict" and structure.names != view.structure.names:
            stored = {}
        names = [stored[leaf].name if leaf in stored else leaf for leaf in structure.names]
        if view.row_transform is not None and (unknown := pad.keys() - set(names)):
            raise RecipeError(f"`pad` names {min(unknown)!r}, but the transform gives: {', '.join(names)}.")
        columns: list[Batched] = []
        for leaf, name, values in zip(structure.names, names, map(list, zip(*map(structure.flatten, items)))):
            column = stored.get(leaf)
            is_encoded = column is not None and column.type.leaf in ENCODED_LEAVES and structure.kind == "dict"
            varies = name in pad or name in self._varying or is_encoded
            stays_listed = (
                column is not None and column.missing and not (view.row_transform or name in view.column_transforms)
            )
            fill = pad.get(name, _IGNORED if _is_labels(name) and _are_integers(values) else 0)
            columns.append((values, None) if stays_listed else collate_values(values, varies, fill))
            if columns[-1][1] is not None and not varies and not view.options.as_tuple:
                raise DataError(f"After the transform, {name!r} varies in shape. To pad it, pass pad={{{name!r}: 0}}.")
        lengths = dict(zip(names, (found for _, found in columns)))
        for position, name in enumerate(names):  # a transform may have cut the rows that these measure
            if view.row_transform is None and (found := lengths.get(view.lengths_of.get(name, ""))) is not None:
                columns[position] = found, None
        return structure, columns


def _is_labels(name: str) -> bool:
    return name.rpartition("/")[2] == _LABELS


def _fill(pad: Mapping[str, Any], column: Column) -> Any:
    return pad.get(column.name, _IGNORED if _is_labels(column.name) and "int" in column.type.dtype else 0)


def _are_integers(values: list[Any]) -> bool:
    """An empty list has no dtype."""
    first = next((value for value in values if not isinstance(value, list) or value), None)
    return "int" in str(
        getattr(first, "dtype", None) or np.asarray(first[:1] if isinstance(first, list) else 0.0).dtype
    )


def _as_selected(view: View, column: Column, selection: range | Array | None) -> Column:
    """Labels that only the test split lacks are still a tensor in the training split."""
    if column.missing and column.shape == () and selection is not None:
        present = view.joined.read([column.name], range(column.length))[0].mask()
        return replace(column, missing=int(np.count_nonzero(~present[np.asarray(selection, np.int64)])))
    return column


def _is_dense(column: Column) -> bool:
    return is_tensor_like(column.type) and not column.missing and column.type.leaf != "pil"


def _stacks_unchanged(column: Column) -> bool:
    """Python scalars collate to these three dtypes, whatever they are stored as."""
    keeps_dtype = column.type.leaf != "scalar" or column.type.dtype in ("int64", "float64", "bool")
    return _is_dense(column) and column.shape is not None and keeps_dtype and column.type[:2] != ("numpy", "uint64")
