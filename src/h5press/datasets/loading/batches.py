"""Whole batches from a view, without building rows where no transform needs them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from h5press.datasets.loading.collate import (
    Batched,
    assemble,
    collate_cells,
    collate_fields,
    collate_values,
    is_tensor_like,
    pad_buffers,
    widen,
)
from h5press.datasets.loading.cropping import Cropper, Cut
from h5press.datasets.loading.flattening import IGNORED, flattened
from h5press.datasets.loading.requests import BatchRequest
from h5press.datasets.view import Read, View
from h5press.errors import DataError, RecipeError
from h5press.format.decode import THREADED_BYTES, to_rows
from h5press.format.direct import batch_getter
from h5press.format.foreign import ForeignTable
from h5press.format.readable import Direct
from h5press.format.runs import Runs
from h5press.format.schema import Column
from h5press.format.structure import Structure
from h5press.format.table import Pack
from h5press.format.types import BYTES, ENCODED_LEAVES, NESTED, STR, ValueType
from h5press.storage.chunked import THREADED_CHUNK_BYTES
from h5press.storage.files import Array

_LABELS = "labels"


class Collation(NamedTuple):
    """What a loader was asked to do to its batches. `packed` names the tokens of batches of `max_tokens`."""

    pad: Mapping[str, Any]
    cuts: Mapping[str, Cut]
    is_random: bool
    packed: str | None
    max_tokens: int | None


class Batches:
    """All batches of a dataset have one structure: which columns get lengths depends on the schema and on `pad`."""

    def __init__(self, view: View, selection: range | Array | None) -> None:
        self._kept_padding = view.options.keep_padding if not view.options.transform else ()
        self._rows_view = view
        self._view = view = View(view.packs, view.options._replace(keep_padding=())) if self._kept_padding else view
        self._columns = columns = [_as_selected(view, view.column(name), selection) for name in view.names]
        self._varying = {column.name for column in columns if column.shape is None and column.type.is_number}
        # These are copied from the file straight into the padded batch.
        self._padded = {
            c.name for c in columns if view.direct and c.shape is None and _is_dense(c) and c.type.ndim == 1
        }
        tables = [table for table in view.packs.tables if isinstance(table, ForeignTable)]
        are_foreign = len(tables) == len(view.packs.tables)
        nested = (column.name for column in columns if column.type == NESTED and are_foreign)
        self._compound = {name for name in nested if all(table.is_compound(name) for table in tables)}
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
    def suits_threads(self) -> bool:
        """Whether a batch needs none of the user's code, and is only copied, or decoded outside the GIL."""
        view = self._rows_view
        tables = (table.parts[0] if isinstance(table, Runs) else table for table in view.packs.leaves)
        return view.is_plain and all(
            isinstance(table, Pack) and _leaves_the_gil_free(table, column, view.column(column.name).type)
            for table in tables
            for column in filter(None, map(table.schema.columns.get, view.names))
        )

    def collation(
        self, pad: Mapping[str, Any], crop: Mapping[str, int], shuffle: bool, packed: str | None, max_tokens: int | None
    ) -> Collation:
        view = self._view
        for name in () if view.has_row_transform else pad:
            view.column(name)
        for name in (name for name in crop if view.column(name).name not in view.stored_names):
            raise RecipeError(f"`crop` names {name!r}, which is not among the dataset's columns.")
        for name in crop.keys() & set(self._kept_padding):
            raise RecipeError(f"`crop` and `keep_padding` cannot both name {name!r}.")
        cuts = {name: Cut.of(view.packs, view.column(name), size) for name, size in crop.items()}
        if packed and _LABELS in view.names and not view.has_row_transform:
            tokens, labels = (self.lengths(name, cuts) for name in (self.tokens(packed), self.tokens(_LABELS)))
            if cuts.get(packed) != cuts.get(_LABELS) or (tokens != labels).any():
                raise RecipeError(f"For packed=True, {_LABELS!r} must be as long as {packed!r}, and cropped alike.")
        return Collation(dict(pad), cuts, shuffle, packed, max_tokens)

    def tokens(self, name: str | None) -> str:
        """The column to pack."""
        are_tokens = (c for c in self._columns if _is_dense(c) and c.type.ndim == 1 and "int" in c.type.dtype)
        known = [column.name for column in are_tokens]
        usual = [found for found in known if found in ("input_ids", "tokens")] or [n for n in known if n != _LABELS]
        if name is None and (len(usual) == 1 or "input_ids" in usual):
            return min(usual)
        if name is None or name not in known:
            wanted = f"{name!r} to be" if name else "one column that is"
            raise RecipeError(
                f"packed=True needs {wanted} a list of integers in every row. These are: "
                f"{', '.join(known) or 'none'}. Choose columns with select(), or name one with bucket=."
            )
        return name

    def lengths(self, name: str | None, cuts: Mapping[str, Cut]) -> Array:
        """Each row's size along the axes that vary, from the stored index alone.

        Padding can bring any row up to the largest on each axis, so all but one count at their largest.
        """
        measure = self._view.packs.decoded_shapes
        encoded = (column.name for column in self._columns if column.type.leaf in ENCODED_LEAVES and name is None)
        varying = self._varying or {found for found in encoded if np.ptp(measure(found), axis=0).any()}
        varying = varying - {_LABELS} if varying == {"input_ids", _LABELS} else varying
        if name is None and len(varying) != 1:
            raise RecipeError(f"Name the column to measure, with bucket=. These vary: {sorted(varying) or 'none'}.")
        shapes = measure(name := self._view.column(name or min(varying)).name)
        if not shapes.size:
            raise RecipeError(f"Column {name!r} has no length to group rows by.")
        low, high = shapes.min(axis=0), shapes.max(axis=0)
        axis = int((high - low).argmax()) if (high > low).any() else -1
        if name in cuts:
            shapes = cuts[name].applied(shapes)
            high = np.where(high > low, shapes.max(axis=0), high)
            low = np.where(np.arange(len(low)) == cuts[name].axis, 0, low)
        return np.asarray(shapes[:, axis] * np.delete(np.where(high > low, high, 1), axis).prod())

    def as_default_collate(self, rows: Array) -> Any:
        structure, columns = self._view.structure, [values for values, _ in self._from_cells(rows, {}, None)]
        return columns if structure.kind == "tuple" else structure.build(columns)

    def padded(self, rows: Array) -> Any:
        """For a plain view: what `collated` makes of these rows' items."""
        return assemble(self._view.structure, self._from_cells(rows, {}, None), bool(self._view.options.as_tuple))

    def collated(self, items: list[Any]) -> Any:
        return assemble(*self._from_items(items, {}), bool(self._view.options.as_tuple))

    def batch(self, request: BatchRequest, rows: Array) -> Any:
        view, (pad, cuts, is_random, packed, max_tokens), cropper = self._view, request.collation, None
        if cuts:
            cropper = Cropper(view.packs, cuts, request.fractions() if is_random else np.full(len(rows), 0.5 - 1e-12))
        if request.as_list:
            return self._rows_view.items(rows, cropper and cropper.read)
        if packed:
            return self._packed(rows, packed, max_tokens, cropper and cropper.read)
        if (
            view.is_plain
            and not cuts
            and (table := view.direct)
            and all(getters := view.short_cuts(batch_getter, table))
        ):
            located = table.locate(rows)
            batch = view.structure.build([get(located) for get in getters])
            table.vouch(located)
            return batch
        structure, columns = (
            (view.structure, self._from_cells(rows, pad, cropper))
            if view.is_plain
            else self._from_items(view.items(rows, cropper and cropper.read), pad)
        )
        for position, column in enumerate(self._columns if self._kept_padding else ()):
            values, lengths = columns[position]
            if column.name in self._kept_padding and lengths is not None:
                columns[position] = widen(values, view.largest_shape(column.name), _fill(pad, column)), lengths
        return assemble(structure, columns, exact=bool(view.options.as_tuple))

    def _packed(self, rows: Array, name: str, max_tokens: int, read: Read | None) -> dict[str, Any]:
        view = self._view
        if view.is_plain:
            found = view.cells([name, *[_LABELS] * (_LABELS in view.names)], rows, read)
            return flattened(found[0].values, found[-1].values, found[0].offsets())
        items = view.items(rows, read)
        structure = Structure.of(items[0])
        names = view.names if structure.names == view.structure.names else structure.names
        columns = dict(zip(names, zip(*map(structure.flatten, items))))
        if (tokens := columns.get("input_ids") or columns.get(name)) is None:
            raise DataError(f"For packed=True, the transform must give 'input_ids' or {name!r}.")
        labels, lengths = columns.get(_LABELS, tokens), list(map(len, tokens))
        if sum(lengths) > max_tokens or lengths != list(map(len, labels)):
            raise DataError("For packed=True, a transform must not make rows longer, nor labels of another length.")
        return flattened(np.concatenate(tokens), np.concatenate(labels), np.cumsum([0, *lengths]))

    def _from_cells(self, rows: Array, pad: Mapping[str, Any], cropper: Cropper | None) -> list[Batched]:
        if (table := self._view.direct) is None or cropper:
            return [self._column(column, rows, pad, cropper and cropper.read) for column in self._columns]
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

    def _column(self, column: Column, rows: Array, pad: Mapping[str, Any], read: Read | None = None) -> Batched:
        view, fill = self._view, _fill(pad, column)
        if column.name in self._compound:
            visits = list(view.packs.runs.by_part(rows))
            found = [cast(ForeignTable, part).fields(column.name, local) for part, _, local in visits]
            return collate_fields(found, np.concatenate([np.arange(len(rows))[place] for _, place, _ in visits])), None
        (cells,) = view.cells([column.name], rows, read)
        return (to_rows(cells), None) if column.missing else collate_cells(cells, column.shape is None, fill)

    def _from_items(self, items: list[Any], pad: Mapping[str, Any]) -> tuple[Structure, list[Batched]]:
        """After a transform, a leaf stands for the stored column that had its name, or its place in the tuple."""
        view, structure = self._view, Structure.of(items[0])
        stored = dict(zip(view.structure.names, self._columns))
        if structure.kind != "dict" and structure.names != view.structure.names:
            stored = {}
        names = [stored[leaf].name if leaf in stored else leaf for leaf in structure.names]
        if view.has_row_transform and (unknown := pad.keys() - set(names)):
            raise RecipeError(f"`pad` names {min(unknown)!r}, but the transform gives: {', '.join(names)}.")
        columns: list[Batched] = []
        for leaf, name, values in zip(structure.names, names, map(list, zip(*map(structure.flatten, items)))):
            column = stored.get(leaf)
            is_encoded = column is not None and column.type.leaf in ENCODED_LEAVES and structure.kind == "dict"
            varies = name in pad or name in self._varying or is_encoded
            stays_listed = (
                column is not None and column.missing and not (view.has_row_transform or name in view.column_transforms)
            )
            fill = pad.get(name, IGNORED if _is_labels(name) and _are_integers(values) else 0)
            columns.append((values, None) if stays_listed else collate_values(values, varies, fill))
            if columns[-1][1] is not None and not varies and not view.options.as_tuple:
                raise DataError(f"After the transform, {name!r} varies in shape. To pad it, pass pad={{{name!r}: 0}}.")
        lengths = dict(zip(names, (found for _, found in columns)))
        for position, name in enumerate(names):  # a transform may have cut the rows that these measure
            if not view.has_row_transform and (found := lengths.get(view.lengths_of.get(name, ""))) is not None:
                columns[position] = found, None
        return structure, columns


def _leaves_the_gil_free(pack: Pack, column: Column, given_as: ValueType) -> bool:
    if given_as.leaf in ENCODED_LEAVES:
        return column.size > THREADED_BYTES * column.length
    array = pack.array(column, "values")
    chunk_bytes = math.prod(array.layout.chunks or [0]) * array.dtype.itemsize
    is_light = array.layout.offset is not None or chunk_bytes >= THREADED_CHUNK_BYTES or not column.type.ndim
    return is_light and (given_as.is_number or given_as in (STR, BYTES))


def _is_labels(name: str) -> bool:
    return name.rpartition("/")[2] == _LABELS


def _fill(pad: Mapping[str, Any], column: Column) -> Any:
    return pad.get(column.name, IGNORED if _is_labels(column.name) and "int" in column.type.dtype else 0)


def _are_integers(values: list[Any]) -> bool:
    """An empty list has no dtype."""
    first = next((value for value in values if not isinstance(value, list) or value), None)
    return "int" in str(
        getattr(first, "dtype", None) or np.asarray(first[:1] if isinstance(first, list) else 0.0).dtype
    )


def _as_selected(view: View, column: Column, selection: range | Array | None) -> Column:
    """Labels that only the test split lacks are still a tensor in the training split."""
    if column.missing and column.shape == () and selection is not None:
        present = view.packs.read([column.name], range(column.length))[0].mask()
        return replace(column, missing=int(np.count_nonzero(~present[np.asarray(selection, np.int64)])))
    return column


def _is_dense(column: Column) -> bool:
    return is_tensor_like(column.type) and not column.missing and column.type.leaf != "pil"


def _stacks_unchanged(column: Column) -> bool:
    """Python scalars collate to these three dtypes, whatever they are stored as."""
    keeps_dtype = column.type.leaf != "scalar" or column.type.dtype in ("int64", "float64", "bool")
    return _is_dense(column) and column.shape is not None and keeps_dtype and column.type[:2] != ("numpy", "uint64")
