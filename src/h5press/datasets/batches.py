"""Whole batches from a view, without building rows where no transform needs them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from h5press.datasets.collate import Batched, assemble, collate_cells, collate_rows, is_tensor_like, pad_buffers
from h5press.datasets.view import View
from h5press.errors import RecipeError
from h5press.format.decode import to_rows
from h5press.format.schema import Column
from h5press.format.table import Pack, Rows
from h5press.format.values import as_tensor
from h5press.storage.files import Array


class Batches:
    def __init__(self, view: View, selection: range | Array | None) -> None:
        self._view = view
        self._columns = columns = [_as_selected(view, view.column(name), selection) for name in view.names]
        self._varying = {column.name for column in columns if column.shape is None and column.type.is_number}
        table = view.shards.first
        self._pack = table if len(view.shards.tables) == 1 and isinstance(table, Pack) else None
        # These are copied from the file straight into the padded batch.
        self._direct = {
            column.name
            for column in columns
            if self._pack and column.name in self._varying and _is_dense(column) and column.type.ndim == 1
        }
        self._gathered = [name for name in view.names if name not in self._direct]
        text_is_listed = view.structure.kind == "dict"  # in a tuple, default_collate gives a tuple of strings
        self.can_imitate_default_collate = (
            view.is_plain
            and view.options.cast == "none"
            and (view.structure.kind == "leaf" or (view.structure.is_flat and view.structure.kind != "namedtuple"))
            and all(
                _stacks_unchanged(c) or (text_is_listed and c.type.leaf == "str" and not c.missing) for c in columns
            )
        )

    def check_pad(self, pad: Mapping[str, Any]) -> None:
        for name in pad if self._view.row_transform is None else ():
            self._view.column(name)

    def lengths(self, name: str | None) -> Array:
        """Each row's size along the axes that vary, from the stored index alone."""
        if name is None and len(self._varying) != 1:
            raise RecipeError(
                f"Name the column to measure, with bucket=. These vary: {sorted(self._varying) or 'none'}."
            )
        shapes = self._view.shards.shapes(self._view.column(name or min(self._varying)).name)
        varies = shapes.min(axis=0) != shapes.max(axis=0)
        return np.asarray(shapes[:, varies if varies.any() else slice(-1, None)].prod(axis=1))

    def as_default_collate(self, rows: Rows) -> Any:
        view = self._view
        columns = [
            as_tensor(cells.values.reshape(cells.count, *column.max_shape), cells.type.dtype)
            if cells.type.is_number
            else to_rows(cells)
            for column, cells in zip(self._columns, view.shards.read(view.names, rows))
        ]
        return columns if view.structure.kind == "tuple" else view.structure.build(columns)

    def batch(self, rows: Any, pad: Mapping[str, Any], collate_fn: Callable[[list[Any]], Any] | None) -> Any:
        view, exact = self._view, bool(self._view.options.as_tuple)
        if collate_fn is not None:
            return collate_fn(view.items(rows))
        if not view.is_plain:
            if exact and view.row_transform is None:  # in a tuple, columns go by position
                pad = {str(at): pad[name] for at, name in enumerate(view.names) if name in pad}
            return assemble(*collate_rows(view.items(rows), self._varying, pad), exact)
        gathered = dict(zip(self._gathered, view.shards.read(self._gathered, rows)))
        columns: list[Batched] = []
        for column in self._columns:
            name, fill = column.name, pad.get(column.name, 0)
            if name not in gathered:
                assert self._pack is not None
                buffers, shapes = self._pack.row_buffers(name, rows)
                if padded := pad_buffers(buffers, shapes[:, 0], column.type, fill):
                    columns.append(padded)
                    continue
                gathered[name] = view.shards.read([name], rows)[0]
            cells = gathered[name]
            columns.append(
                (to_rows(cells), None) if column.missing else collate_cells(cells, column.shape is None, fill)
            )
        return assemble(view.structure, columns, exact)


def _as_selected(view: View, column: Column, selection: range | Array | None) -> Column:
    """Labels that only the test split lacks are still a tensor in the training split."""
    if column.missing and column.shape == () and selection is not None:
        present = view.shards.read([column.name], range(column.length))[0].mask()
        return replace(column, missing=int(np.count_nonzero(~present[np.asarray(selection, np.int64)])))
    return column


def _is_dense(column: Column) -> bool:
    return is_tensor_like(column.type) and not column.missing and column.type.leaf != "pil"


def _stacks_unchanged(column: Column) -> bool:
    """Python scalars collate to these three dtypes, whatever they are stored as."""
    keeps_dtype = column.type.leaf != "scalar" or column.type.dtype in ("int64", "float64", "bool")
    return _is_dense(column) and column.shape is not None and keeps_dtype and column.type[:2] != ("numpy", "uint64")
