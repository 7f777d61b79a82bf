"""How stored cells become the items that a dataset gives: selection, padding, casts and transforms."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from h5press.datasets.casting import Cast, cast_column
from h5press.datasets.concatenated import Concatenated
from h5press.datasets.transforms import ByPart, Transform, of_items
from h5press.errors import DataError, RecipeError
from h5press.format.cells import Cells
from h5press.format.decode import to_pil, to_rows
from h5press.format.direct import value_getter
from h5press.format.encode import encode, with_gaps
from h5press.format.padded import pad, row_blocks
from h5press.format.readable import Direct, Readable, Rows
from h5press.format.roles import is_image
from h5press.format.runs import Runs
from h5press.format.schema import Column
from h5press.format.structure import Structure
from h5press.format.table import Pack
from h5press.format.types import BYTES, ENCODED_LEAVES, ValueType
from h5press.recipe import suggest
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array

type Read = Callable[[Sequence[str], Rows], list[Cells]]


class ViewOptions(NamedTuple):
    columns: tuple[str, ...] | None = None
    transform: Transform | ByPart = None
    cast: Cast = "none"
    keep_padding: tuple[str, ...] = ()
    as_tuple: Sequence[str] | None = None
    decode: str = "tensor"
    added_columns: bool = False


class UnknownKeyError(RecipeError, KeyError):
    __str__ = Exception.__str__


class View:
    """`names` are the columns of an item, in order. A column of shapes or lengths is derived from its owner."""

    def __init__(self, packs: Concatenated, options: ViewOptions) -> None:
        self.packs, self.options = packs, options
        self.column_transforms: Mapping[str, Any] = options.transform if isinstance(options.transform, Mapping) else {}
        varying = [name for name, column in packs.columns.items() if column.shape is None and column.type.is_number]
        self._shapes_of: dict[str, str] = {}
        if options.added_columns:
            suffix = packs.first.attrs.get("shape_suffix", "__shape")
            self._shapes_of = {name + suffix: name for name in varying}
        self.lengths_of = {f"{name}_lengths": name for name in varying if f"{name}_lengths" not in packs.columns}
        self.names = list(options.columns or [*packs.columns, *self._shapes_of])
        self.structure = packs.structure
        if options.as_tuple:
            self.names = list(options.as_tuple)
            self.structure = Structure.flat(list(map(str, range(len(self.names)))), "tuple")
        elif self.names != list(packs.columns):
            self.structure = packs.structure.flat_like(self.names)
        for name in (*self.names, *options.keep_padding, *self.column_transforms):
            self.column(name)
        self._row_transforms = self._of_items(options.transform)
        self.has_row_transform = bool(self._row_transforms)
        self._measured: dict[str, tuple[int, ...]] = {}
        self._is_derived = bool(options.keep_padding) or any(name not in packs.columns for name in self.names)
        self.direct = None if self._is_derived else packs.direct
        self._gives_stored_values = options.cast == "none" and options.decode == "tensor" and not self.column_transforms
        self._short_cuts: weakref.WeakKeyDictionary[Any, dict[Any, list[Any]]] = weakref.WeakKeyDictionary()
        self.is_plain = not (self._is_derived or options.transform or options.decode == "pil")

    def _of_items(self, transform: Transform | ByPart) -> list[Callable[[Any], Any]]:
        if transform is None or isinstance(transform, Mapping):
            return []
        given = transform.transforms if isinstance(transform, ByPart) else [transform]
        return [of_items(found, self.structure, list(map(self.column, self.names))) for found in given]

    def _transformed(self, items: list[Any], rows: Rows) -> list[Any]:
        if not isinstance(by_part := self.options.transform, ByPart):
            return list(map(self._row_transforms[0], items)) if self._row_transforms else items
        return [self._row_transforms[bisect_right(by_part.ends, row)](item) for row, item in zip(rows, items)]

    def column(self, name: str) -> Column:
        if not isinstance(name, str):
            raise UnknownKeyError(f"A column is given by its name, and not as {name!r:.60}.")
        columns = self.packs.columns
        if name in columns:
            return replace(columns[name], type=BYTES) if self._gives_files(columns[name].type) else columns[name]
        owner = self._shapes_of.get(name) or self.lengths_of.get(name)
        if owner is None:
            advice = suggest(name, list(columns))
            raise UnknownKeyError(f"{self.packs.first.path} has no column {name!r}.{advice}")
        shape = () if name in self.lengths_of and columns[owner].type.ndim == 1 else (columns[owner].type.ndim,)
        value_type = ValueType("array" if shape else "scalar", "int64", len(shape))
        return replace(columns[owner], name=name, type=value_type, shape=shape, max_shape=shape, missing=0)

    def _gives_files(self, value_type: ValueType) -> bool:
        return self.options.decode == "bytes" and value_type.leaf in ENCODED_LEAVES

    @cached_property
    def largest_row(self) -> int:
        columns = map(self.column, self.names)
        return 1 + sum(int(np.prod(column.max_shape)) * column.type.storage.itemsize for column in columns)

    def leaves(self, name: Any) -> list[str]:
        """The column of that name, or the columns of the nested dict of that name."""
        below = [leaf for leaf in self.packs.columns if leaf.startswith(f"{name}/")]
        return below if below and name not in self.packs.columns else [self.column(str(name)).name]

    def _owner(self, name: str) -> str:
        return name if name in self.packs.columns else self._shapes_of.get(name) or self.lengths_of[name]

    @property
    def stored_names(self) -> list[str]:
        """The columns that are read for an item."""
        return list(dict.fromkeys(map(self._owner, self.names)))

    def cells(self, names: Sequence[str], rows: Rows, read: Read | None = None) -> list[Cells]:
        """`read` stands in for reading whole cells."""
        read = read or self.packs.read
        if not self._is_derived and all(map(self.packs.columns.__contains__, names)):
            found = read(names, rows)
        else:
            owners = list(map(self._owner, names))
            unique = list(dict.fromkeys(owners))
            stored = dict(zip(unique, read(unique, rows)))
            found = [self._derive(name, owner, stored[owner]) for name, owner in zip(names, owners)]
        return [replace(cells, type=BYTES) if self._gives_files(cells.type) else cells for cells in found]

    def _derive(self, name: str, owner: str, cells: Cells) -> Cells:
        column = self.column(name)
        if name != owner:
            return Cells(column.type, cells.count, cells.shape_table().flatten(), column.max_shape)
        if name not in self.options.keep_padding or column.shape is not None or not column.type.is_number:
            return cells
        padded = replace(encode(pad(cells.without_gaps(), self.largest_shape(name))), type=cells.type)
        return padded if cells.present is None else with_gaps(padded, cells.present)

    def largest_shape(self, name: str) -> tuple[int, ...]:
        """Another program's variable-length column does not state it."""
        column = self.column(name)
        if len(column.max_shape) == column.type.ndim:
            return column.max_shape
        if name not in self._measured:
            self._measured[name] = tuple(self.packs.rows.shapes(name).max(axis=0).tolist())
        return self._measured[name]

    def _values(self, names: Sequence[str], rows: Rows, stacked: bool, read: Read | None = None) -> list[Any]:
        options, found = self.options, []
        for name, cells in zip(names, self.cells(names, rows, read)):
            transform = self.column_transforms.get(name)
            if options.decode == "pil" and is_image(self.column(name)):
                values = to_pil(cells)
            elif stacked and not transform:
                column = self.column(name)
                regular = not column.missing and (column.shape is not None or name in options.keep_padding)
                values = cast_column(cells, options.cast, regular)
            else:
                values = cast_column(cells, options.cast, False)
            if transform:
                values = list(map(transform, values))
                values = _stack(values) if stacked else values
            found.append(values)
        return found

    def stored(self, name: str, rows: Rows) -> list[Any]:
        return to_rows(self.packs.read([name], rows)[0])

    def items(self, rows: Rows, read: Read | None = None) -> list[Any]:
        columns = self._values(self.names, rows, False, read)
        return self._transformed(self.structure.build_rows(columns, len(rows)), rows)

    def short_cuts(self, make: Callable[[Any, Column], Any], table: Direct) -> list[Any]:
        """What `make` gives for each column. It lasts as long as the open file, which is checked on every call."""
        opened = table.check()
        made = self._short_cuts.get(opened) or self._short_cuts.setdefault(opened, {})
        if make not in made:
            columns = [table.schema.columns[name] for name in self.names]
            made[make] = [make(table, c) if c.type == self.packs.columns[c.name].type else None for c in columns]
        return made[make]

    def item(self, row: int, columns: Any) -> Any:
        structure, names = (self.structure, self.names) if columns is None else self._chosen(columns)
        pack: Readable | None = self.direct
        pack, local = pack.holder(row) if isinstance(pack, Runs) and pack.has_few_parts else (pack, row)
        is_plain = columns is None and self._gives_stored_values
        if is_plain and isinstance(pack, Pack) and all(getters := self.short_cuts(value_getter, pack)):
            item = structure.build([get(local) for get in getters])
            pack.file.check()
        else:
            item = structure.build([values[0] for values in self._values(names, range(row, row + 1), False)])
        return self._transformed([item], range(row, row + 1))[0] if self.has_row_transform and columns is None else item

    def columns(self, rows: Rows, columns: Any) -> Any:
        if columns is None and self.has_row_transform and len(rows):
            items = self.items(rows)
            structure = Structure.of(items[0])
            return structure.build([_stack(list(values)) for values in zip(*map(structure.flatten, items))])
        structure, names = (self.structure, self.names) if columns is None else self._chosen(columns)
        return structure.build(self._values(names, rows, True))

    def _chosen(self, columns: Any) -> tuple[Structure, list[str]]:
        if isinstance(columns, str | int):
            names, whole = self.leaves(columns), self.packs.structure
            if names == [str(columns)]:
                return Structure(), names
            subtree = whole
            for key in whole.paths[whole.names.index(names[0])][: str(columns).count("/") + 1]:
                subtree = subtree.child(key)
            return (subtree if len(subtree.paths) == len(names) else Structure.flat(names)), names
        keys = self.names[columns] if isinstance(columns, slice) else list(columns)
        chosen = list(map(self._chosen, keys))
        return Structure("dict", tuple(keys), tuple(s for s, _ in chosen)), [n for _, names in chosen for n in names]

    def rows_of_split(self, wanted: tuple[str, ...]) -> Array:
        name = find_column("split", list(self.packs.columns))
        if name is None:
            raise DataError(f"{self.packs.first.path} has no column 'split'. Pack it with `split`, as in val=0.05.")
        spellings, found, matches = {split.casefold() for split in wanted}, set(), []
        for rows in row_blocks(self.packs.columns[name]):
            values = self.stored(name, rows)
            verdicts = {value: str(value).strip().casefold() in spellings for value in set(values)}
            matches.append(np.fromiter(map(verdicts.__getitem__, values), bool, len(values)))
            found |= {str(value).strip().casefold() for value in verdicts}
        if absent := spellings - found:
            known = ", ".join(sorted(found)[:20])
            raise DataError(f"{self.packs.first.path} has no rows in the split {min(absent)!r}. It has: {known}.")
        return np.flatnonzero(np.concatenate(matches))

    def equals(self, rows: Rows, other: View, other_rows: Rows) -> bool:
        pairs = zip(self.cells(self.names, rows), other.cells(self.names, other_rows))
        return all(
            a.equals(b) and (a.type.leaf == b.type.leaf or (a.type.is_number and b.type.is_number)) for a, b in pairs
        )


def _stack(values: list[Any]) -> Any:
    """One block, where the values are numbers of one kind and shape."""
    if len({(type(value), getattr(value, "shape", ()), getattr(value, "dtype", None)) for value in values}) != 1:
        return values
    if isinstance(values[0], torch.Tensor):
        return torch.stack(values)
    return np.array(values) if isinstance(values[0], np.ndarray | np.number | int | float) else values
