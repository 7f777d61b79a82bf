"""The members of torchwrench's `HDFDataset`, so that a program moves over by changing its import."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from h5press.datasets.view import View
from h5press.format.foreign import ForeignTable
from h5press.storage.arrays import StoredArray

if TYPE_CHECKING:
    from h5press.datasets.rows import HDFDataset


class TorchwrenchMembers:
    """A pack that is not padded is described as torchwrench would have stored it."""

    @property
    def _rows_of(self) -> HDFDataset:
        return cast("HDFDataset", self)

    def _with_added_columns(self, **options: Any) -> View:
        view = self._rows_of._view
        return View(view.packs, view.options._replace(added_columns=True, **options))

    def _stored(self, name: str) -> StoredArray | None:
        """The dataset of that name, where the rows are those of one padded file."""
        tables = self._rows_of._view.packs.tables
        is_padded = len(tables) == 1 and isinstance(tables[0], ForeignTable) and self._rows_of._rows is None
        return cast(ForeignTable, tables[0]).arrays.readable.get(name) if is_padded else None

    @property
    def added_columns(self) -> list[str]:
        return [name for name in self.all_columns if name not in self._rows_of._view.packs.columns]

    @property
    def all_columns(self) -> list[str]:
        table, names = self._rows_of._view.packs.first, self._with_added_columns().names
        is_torchwrenchs = isinstance(table, ForeignTable) and not table.manifest and not self._rows_of._options.columns
        return list(cast(ForeignTable, table).arrays.readable) if is_torchwrenchs else names

    @property
    def item_type(self) -> str:
        return "tuple" if "tuple" in self._rows_of._view.structure.kind else "dict"

    @property
    def keep_padding(self) -> list[str]:
        return list(self._rows_of._options.keep_padding)

    @keep_padding.setter
    def keep_padding(self, names: Iterable[str]) -> None:
        self._rows_of._change(keep_padding=tuple(names))

    @property
    def num_columns(self) -> int:
        return len(self._rows_of.column_names)

    @property
    def num_rows(self) -> int:
        return len(self._rows_of)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    def keys(self) -> tuple[str, ...]:
        return self._rows_of.column_names

    def is_open(self) -> bool:
        return "_view" in vars(self)

    def is_closed(self) -> bool:
        return not self.is_open()

    def get_attrs(self) -> dict[str, Any]:
        return self._rows_of.attrs

    def get_hdf_fpath(self) -> Path:
        return Path(self._rows_of.path)

    def get_hdf_keys(self) -> tuple[str, ...]:
        return tuple(self.all_columns)

    def get_column_shape(self, column_name: str) -> tuple[int, ...]:
        if (stored := self._stored(column_name)) is not None:
            return stored.shape
        view = self._with_added_columns()
        return self.num_rows, *(view.largest_shape(column_name) if view.column(column_name).type.is_number else ())

    def get_columns_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.get_column_shape(name) for name in self.keys()}

    def get_column_dtype(self, column_name: str) -> np.dtype[Any]:
        if (stored := self._stored(column_name)) is not None:
            return stored.dtype
        found = self._with_added_columns().column(column_name).type
        return found.storage if found.is_number else np.dtype(object)

    def get_item(self, index: Any, column: str | Iterable[str] | None = None, raw: bool = False) -> Any:
        """`ds[index, column]`. None stands for all, and `raw` gives one column as it is stored, with its padding."""
        rows, index = self._rows_of, slice(None) if index is None else index
        if not isinstance(column, str):
            names = list(self.keys() if column is None else column)
            if set(names) == set(self.keys()) and np.ndim(index) == 0 and not isinstance(index, slice):
                return rows[index]
            found = {name: self.get_item(index, name) for name in names}
            return tuple(found.values()) if self.item_type == "tuple" else found
        if (stored := self._stored(column)) is not None and (raw or column in self.added_columns):
            return stored[index.numpy() if hasattr(index, "numpy") else index]
        if raw or column not in rows._view.packs.columns:
            rows = rows.select()
            rows._change(added_columns=True, **({"keep_padding": (column,), "cast": "to_numpy_src"} if raw else {}))
        return rows[index, column]

    at = get_items_indices = get_items_mask = get_items_none = get_items_slice = get_item
