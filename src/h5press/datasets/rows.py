"""A pack, or any HDF5 table, as a PyTorch Dataset."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from torch.utils.data import Dataset
from xxhash import xxh3_64_hexdigest

from h5press.datasets.casting import CASTS, Cast
from h5press.datasets.concatenated import Concatenated
from h5press.datasets.loading.batches import Batches
from h5press.datasets.loading.content import Content
from h5press.datasets.loading.cropping import has_large_rows
from h5press.datasets.loading.grouping import Grouping
from h5press.datasets.loading.loader import Feed, Loader, has_own_items, refuse_own_items
from h5press.datasets.loading.ordering import Part
from h5press.datasets.loading.requests import BatchRequest
from h5press.datasets.loading.weighing import balancing, weights_in
from h5press.datasets.side_by_side import Keys, Pairing, SideBySide, pair
from h5press.datasets.statistics import Stats, column_stats
from h5press.datasets.torch_internals import Collated, is_usual_default_collate, waiting_collate_fn
from h5press.datasets.torchwrench import TorchwrenchMembers
from h5press.datasets.view import UnknownKeyError, View, ViewOptions
from h5press.errors import DataError, FileError, RecipeError
from h5press.format.damage import check_unless_hashed
from h5press.format.folder.history import remove_folder_pack
from h5press.format.foreign import ForeignTable
from h5press.format.opening import open_table
from h5press.format.readable import Rows
from h5press.format.readable import positions as as_array
from h5press.format.structure import Structure
from h5press.format.table import Table
from h5press.format.types import ENCODED_LEAVES
from h5press.sources.base import Source
from h5press.sources.packs import StoredRows
from h5press.storage.files import Array, FileRef, StrPath, shared_ref
from h5press.storage.index import pack_path
from h5press.storage.locate import Versions, expand_paths, open_files, split_path
from h5press.storage.remote.pages import Arrival
from h5press.storage.remote.urls import place
from h5press.storage.selection import in_bounds, listed_rows
from h5press.words import counted

_BLOCK_ROWS, _BLOCK_BYTES = 256, 16 << 20


class HDFDataset(TorchwrenchMembers, Dataset[Any]):
    """The rows of a pack, of a torchwrench file, or of any HDF5 group of equal-length datasets.

    `path` may be a file, a folder pack, a list of them or a glob, and may name a group, as in `data.h5/train`.
    `transform` is a function of a row, or a dict of functions by column. `split` keeps the rows with that value in the
    column `split`.
    `as_tuple` names the columns to give as a tuple. `decode="pil"` gives images as PIL images, and `decode="bytes"`
    gives images and audio as the bytes of their files. `version` is the digest of a kept version, or its first
    characters, or a list with one for each file; `FILE@DIGEST` says the same.
    The dataset stays on the version that it opened.
    """

    summary: Any = None
    """What the run did, on the dataset that `pack_to_hdf` returns."""
    _mixed: tuple[Structure, list[Part], Sequence[HDFDataset]] | None = None
    """The columns and the parts, where this is the dataset behind a mix."""
    _beside: tuple[HDFDataset, HDFDataset, Pairing] | None = None
    _given: Table | None = None

    def __init__(
        self,
        path: StrPath | Iterable[StrPath],
        transform: Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None = None,
        cast: Cast = "none",
        keep_padding: Iterable[str] = (),
        open_hdf: bool = True,
        *,
        split: str | Iterable[str] | None = None,
        as_tuple: Sequence[str] | None = None,
        decode: Literal["tensor", "pil", "bytes"] = "tensor",
        version: Versions = None,
        return_added_columns: bool = False,
    ) -> None:
        if cast not in CASTS or decode not in ("tensor", "pil", "bytes"):
            raise RecipeError(f"`cast` is one of {', '.join(CASTS)}, and `decode` is tensor, pil or bytes.")
        files = [split_path(found, may_name_column=False) for found in expand_paths(path)]
        if not files:
            raise RecipeError("HDFDataset needs at least one file.")
        self._held = open_files([file for file, _ in files], version)
        self._files = [(ref.path, ref.identity, key) for ref, (_, key) in zip(self._held, files)]
        self._options = ViewOptions(
            None, transform, cast, _names(keep_padding), as_tuple and _names(as_tuple), decode, return_added_columns
        )
        self._rows: range | Array | None = None
        self._closed = False
        for table in self._view.packs.tables if any(ref.is_remote for ref in self._held) else ():
            check_unless_hashed(table)
        if decode == "bytes" and not any(c.type.leaf in ENCODED_LEAVES for c in self._view.packs.columns.values()):
            raise RecipeError(f'{self.path} keeps no image or audio files, so decode="bytes" has none to give.')
        if split is not None:
            self._rows = self._view.rows_of_split(_names(split))
        if open_hdf:
            self.open()

    @cached_property
    def _view(self) -> View:
        if self._closed:
            raise FileError(f"{self.path} has been closed. Call open() to read it again.")
        return View(Concatenated(self._tables(), self._mixed and self._mixed[0]), self._options)

    def _tables(self) -> list[Table]:
        if self._mixed:
            return [table for dataset in self._mixed[2] for table in dataset._tables()]
        if self._beside:
            left, right, pairing = self._beside
            return [SideBySide(Concatenated(left._tables()), Concatenated(right._tables()), pairing)]
        if self._given:
            return [self._given]
        return [open_table(shared_ref(path, identity), key) for path, identity, key in self._files]

    @classmethod
    def of_table(cls, table: Table) -> Self:
        """For a check, whose version has no name yet."""
        dataset = cls.__new__(cls)
        dataset._given, dataset._held, dataset._files = table, [], [(table.path, table.file.identity, None)]
        dataset._options, dataset._rows, dataset._closed = ViewOptions(), None, False
        return dataset

    @cached_property
    def _batches(self) -> Batches:
        return Batches(self._view, self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_view", "_batches", "_keys")}

    def open(self, ignore_if_opened: bool = False) -> Self:
        self._closed = False
        len(self._view.names)
        return self

    def close(self, ignore_if_closed: bool = False, remove_file: bool = False) -> None:
        """Closing twice is no error, as opening twice is none."""
        self._closed, self._held = True, []
        vars(self).pop("_view", None)
        vars(self).pop("_batches", None)
        for file, identity, _ in self._files if remove_file else ():
            path = pack_path(file)
            with suppress(FileNotFoundError):
                if (current := FileRef.to(path)).identity == identity and current.path == file:  # never a later version
                    remove_folder_pack(path) if path != file else place(path).unlink()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def path(self) -> str:
        """The file or folder, or the first of several."""
        return pack_path(self._files[0][0])

    @property
    def transform(self) -> Any:
        return self._options.transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._change(transform=transform)

    def _change(self, **options: Any) -> None:
        view = View(self._view.packs, self._options._replace(**options))
        self._options, self._view = view.options, view
        vars(self).pop("_batches", None)

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self._view.names)

    @property
    def digest(self) -> str | None:
        """Of the files' content, whatever is selected from it. None for a file that h5press did not write."""
        return self._view.packs.digest

    @property
    def attrs(self) -> dict[str, Any]:
        return self._view.packs.attrs

    @property
    def info(self) -> Any:
        found = self._view.packs.value_record("info")
        return {} if found is None else found

    @property
    def user_attrs(self) -> Any:
        return self._view.packs.value_record("user_attrs")

    def _class_column(self) -> str | None:
        """A transform may have dropped class columns, or renamed the only one."""
        known = list(self._view.packs.first.classes)
        kept = [name for name in known if name in self._view.packs.columns] or known[: len(known) == 1]
        return "label" if "label" in kept else next(iter(kept), None)

    @property
    def classes(self) -> list[str] | None:
        """The class names, by number: those of `label`, or of the first class column."""
        return self.classes_by_column.get(self._class_column() or "")

    @property
    def classes_by_column(self) -> dict[str, list[str]]:
        return copy.deepcopy(self._view.packs.first.classes)

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes or ())}

    @property
    def targets(self) -> list[Any]:
        """Each row's class number, as in torchvision's ImageFolder."""
        name = self._class_column()
        if name is None or name not in self._view.packs.columns:
            raise AttributeError(f"{self.path} has no column of classes")
        return self._view.stored(name, self._all_rows)

    def __len__(self) -> int:
        return self._view.packs.length if self._rows is None else len(self._rows)

    def _positions(self, index: Any) -> range | Array:
        if isinstance(index, slice) or index is Ellipsis or index is None:
            return range(len(self))[index if isinstance(index, slice) else slice(None)]
        positions = np.asarray(index.cpu() if hasattr(index, "cpu") else index)
        if positions.ndim != 1:
            raise IndexError(f"rows are an integer, a slice, a mask or a list, not {index!r:.60}")
        if positions.dtype != bool:
            return in_bounds(positions, len(self))
        if len(positions) != len(self):
            raise IndexError(f"a mask of {len(positions)} values does not fit {len(self)} rows")
        return np.flatnonzero(positions)

    def _through_selection(self, positions: range | Array) -> range | Array:
        rows = self._rows
        if rows is None:
            return positions
        if isinstance(positions, range):
            return (
                rows[positions.start : None if positions.stop < 0 else positions.stop : positions.step]
                if positions
                else range(0)
            )
        return positions * rows.step + rows.start if isinstance(rows, range) else rows[positions]

    def _stored_rows(self, positions: range | Array) -> Rows:
        rows = self._through_selection(positions)
        if isinstance(rows, range) and (rows.step != 1 or not rows):
            return np.arange(rows.start, rows.stop, rows.step)
        return rows

    def __getitem__(self, index: Any) -> Any:
        """`ds[row]` is an item. `ds[rows]` has the item's structure, with a column at each leaf.

        `ds[column]` and `ds[rows, columns]` read only those columns, and skip a transform of whole rows.
        """
        view, columns = self._view, None
        if type(index) is BatchRequest:
            read = partial(self._batches.batch, index, np.asarray(self._through_selection(index.rows)))
            return index.answer(self.transform, read)
        if isinstance(index, str) or (isinstance(index, list | tuple) and index and isinstance(index[0], str)):
            index, columns = slice(None), index
        elif isinstance(index, tuple):
            if len(index) != 2:
                raise IndexError("an index is rows, columns, or both: ds[rows, columns]")
            index, columns = index
        if type(index) is not int and (getattr(index, "ndim", 0) > 0 or not hasattr(index, "__index__")):
            return view.columns(self._stored_rows(self._positions(index)), columns)
        row, length = operator.index(index), len(self)
        if not -length <= row < length:
            raise IndexError(f"row {row} is out of range for {length} rows")
        row = row % length if self._rows is None else int(self._rows[row])
        return view.item(row, columns)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if has_own_items(self, HDFDataset):
            return [self[index] for index in indices]
        view, rows = self._view, listed_rows(indices, len(self))
        rows = np.asarray(self._through_selection(rows))
        collate_fn = waiting_collate_fn()
        if self._batches.can_imitate_default_collate and is_usual_default_collate(collate_fn):
            return [Collated(self._batches.as_default_collate(rows))]
        if view.is_plain and collate_fn == self.collate and type(self).collate is HDFDataset.collate:
            return [Collated(self._batches.padded(rows))]
        return view.items(rows)

    def collate(self, items: list[Any]) -> Any:
        """A `collate_fn` for a stock DataLoader. It pads as `loader()` does, and gives the same batches."""
        return items[0].batch if type(items[0]) is Collated else self._batches.collated(items)

    @property
    def _all_rows(self) -> Rows:
        return self._stored_rows(range(len(self)))

    def __iter__(self) -> Iterator[Any]:
        is_own = has_own_items(self, HDFDataset)
        for block in self._blocks(_BLOCK_ROWS):
            yield from map(self.__getitem__, block) if is_own else self._view.items(self._stored_rows(block))

    def _blocks(self, most_rows: int) -> Iterator[range]:
        size = max(1, min(most_rows, _BLOCK_BYTES // self._view.largest_row))
        return (range(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def select(self, rows: Any = None, columns: str | Sequence[str] | None = None) -> Self:
        """A dataset of some rows or columns. Nothing is read or copied."""
        chosen = copy.copy(self)
        chosen._view = self._view
        if rows is not None:
            picked = self._through_selection(self._positions([rows] if isinstance(rows, int | np.integer) else rows))
            chosen._rows = picked if isinstance(picked, range) else picked.copy()
        if columns is not None:
            names = tuple(name for found in _names(columns) for name in self._view.leaves(found))
            chosen._change(**{"as_tuple" if self._options.as_tuple else "columns": names})
        return chosen

    def join(self, other: HDFDataset) -> Self:
        """These rows, with the columns of `other` too, matched by key. Nothing is copied.

        It is an error if a key repeats, if `other` lacks one, if a column that both have differs, or if the rows of one
        were made from other values than the other has.
        """
        if not isinstance(other, HDFDataset) or other.transform:
            raise RecipeError("join() takes an HDFDataset without a transform. Set `transform` on what it returns.")
        left, right = self._view, other._view
        own, theirs = self._all_rows, other._all_rows
        pairing, both = pair(left.packs, own, right.packs, theirs, right.stored_names), copy.copy(self)
        both._beside = copy.copy(self), copy.copy(other), pairing
        if self._options.columns:
            both._options = self._options._replace(columns=tuple(dict.fromkeys([*left.names, *right.names])))
        return both.open()

    @cached_property
    def _keys(self) -> Keys:
        return Keys(self._view.packs, self._all_rows)

    def index_of(self, key: Any) -> int:
        """The row that has this key, such as a file's path in its folder. It raises KeyError if none has."""
        found = self._keys.positions_of(text := os.fspath(key) if isinstance(key, os.PathLike) else str(key))
        if not found:
            raise UnknownKeyError(f"No row of {self.path} has the key {text!r}.")
        if found[1:]:
            raise DataError(f"The rows {found[0]} and {found[1]} of {self.path} both have the key {text!r}.")
        return found[0]

    @property
    def provenance(self) -> Any:
        """How it was made: `options`, `commit`, `tokenizer`, and the same of each pack `upstream`, with their digests.

        A dataset of several packs gives a list, and a file that is no pack None.
        """
        found = [table.provenance if table.manifest else None for table in self._view.packs.leaves]
        return found if found[1:] else found[0]

    def to_dict(self, raw: bool = False) -> dict[str, Any]:
        """Every column, whole."""
        if raw:
            return {name: self.get_item(None, name, raw=True) for name in self.column_names}
        return dict(self[list(self.column_names)])

    def to_arrow(self) -> Any:
        """The plain columns as a `pyarrow.Table`, as they are stored: numbers, lists of numbers, text, bytes and dates.

        Images, audio, nested values and arrays of several axes are left out, and no transform is applied. Times
        that have a zone are given in UTC.
        """
        from h5press.datasets.arrow import is_plain, to_table

        packs = self._view.packs
        columns = [packs.columns[name] for name in self.column_names if name in packs.columns]
        if not any(map(is_plain, columns)):
            raise RecipeError(f"None of these columns of {self.path} is plain numbers or text, so there is no table.")
        return to_table(packs.rows, filter(is_plain, columns), self._all_rows)

    def stats(self, column: str, axis: int | None = None) -> Stats:
        """The `mean`, `std`, `min` and `max` of a column in the selected rows, in float64, before any transform.

        With `axis`, they are arrays with a value for each index along that axis of a row, such as each channel.
        """
        return column_stats(self._view, column, self._all_rows, axis)

    def loader(
        self,
        batch_size: int | None = None,
        shuffle: bool = False,
        *,
        pad: Mapping[str, float] | None = None,
        bucket: str | None = None,
        max_tokens: int | None = None,
        packed: bool = False,
        crop: Mapping[str, int] | None = None,
        weights: Any = None,
        balance: str | None = None,
        **options: Any,
    ) -> Loader:
        """A DataLoader on the fastest path. Numbers come as tensors, and other values as lists.

        Varying shapes are padded, and come with `column_lengths`. The padding is `pad[column]`, else -100 for
        integers named `labels`, else zero. `bucket` names a column by whose length rows are grouped, and `max_tokens`
        sizes each batch to that many padded values. With `packed`, rows lie end to end instead. `crop` gives a stretch
        of each row, as in `{"audio": 48000}`. `weights` is an array or a column, and `balance` names a column whose
        classes are drawn equally often. The other options are those of `Loader`.
        """
        refuse_own_items(self, HDFDataset)
        if packed and (not max_tokens or batch_size or pad):
            raise RecipeError(
                "packed=True fills batches of `max_tokens`, so it needs that, and no `batch_size` or `pad`."
            )
        if balance is not None and weights is not None:
            raise RecipeError("`balance` sets the weights, so it cannot go with `weights`.")
        if crop is not None and not isinstance(crop, Mapping):
            raise RecipeError('`crop` names its columns, as in crop={"audio": 48000}.')
        view, batches, grouping = self._view, self._batches, None
        for table in view.packs.leaves:
            check_unless_hashed(table)
        measured = batches.tokens(bucket) if packed else bucket
        collation = batches.collation(pad or {}, crop or {}, shuffle, measured if packed else None, max_tokens)
        parts, rows = self._mixed[1] if self._mixed else [self._part()], self._all_rows
        if bucket is not None or max_tokens is not None:
            lengths = batches.lengths(measured, collation.cuts)
            grouping = Grouping(lengths if self._rows is None else lengths[as_array(rows)], max_tokens, packed)
        if balance is not None:
            weights = balancing(view, balance, rows, [part.length for part in parts])
        elif isinstance(weights, str):
            weights = weights_in(view, weights, rows)
        whole = [n for n in view.stored_names if n not in collation.cuts or not has_large_rows(view.column(n))]
        feed = Feed(
            self._content(),
            "" if self._rows is None else xxh3_64_hexdigest(as_array(rows).astype(np.int64).data),
            parts,
            collation,
            grouping,
            fetch=partial(self._fetch, whole) if view.packs.is_remote else None,
            suits_threads=bool(options.get("num_workers")) and batches.suits_threads,
            exact=bool(self._options.as_tuple) and not packed,
        )
        return Loader(self, feed, batch_size, shuffle, weights=weights, **options)

    def _part(self, share: float | None = None) -> Part:
        return Part(len(self), self._view.packs.row_bytes if self._view.packs.is_remote else None, share)

    def _content(self) -> Content:
        tables = self._view.packs.leaves
        foreign = (table for table in tables if isinstance(table, ForeignTable))
        borrowed = [path for table in foreign for array in table.arrays.readable.values() for path in array.files]
        groups = ("/" + (key or "").strip("/") for _, _, key in self._files)
        return Content([table.file for table in tables], [table.digest for table in tables], groups, borrowed)

    def _fetch(self, names: Sequence[str], wanted: Array) -> list[Arrival]:
        return self._view.packs.runs.fetch(names, np.asarray(self._through_selection(wanted)))

    def as_source(self) -> Source | None:
        """Lets `pack_to_hdf` copy cells as they are stored, where reading would not change them."""
        view = self._view
        if (
            len(view.packs.leaves) > 1
            or self._options._replace(columns=None) != ViewOptions()
            or type(self) is not HDFDataset
        ):
            return None
        return StoredRows(
            view.packs.first, view.names, None if self._rows is None else np.asarray(self._rows, np.int64)
        )

    def __eq__(self, other: object) -> bool:
        """Whether both hold the same values under the same names. Transforms are not compared."""
        if not isinstance(other, HDFDataset):
            return NotImplemented
        if len(self) != len(other) or set(self.column_names) != set(other.column_names):
            return False
        if self.digest and self.digest == other.digest and self._rows is None and other._rows is None:
            return True
        blocks = self._blocks(len(self))
        return all(self._view.equals(self._stored_rows(rows), other._view, other._stored_rows(rows)) for rows in blocks)

    def __hash__(self) -> int:
        return hash((len(self), frozenset(self.column_names)))

    def __repr__(self) -> str:
        files = repr(os.path.basename(self.path)) + f" and {len(self._files) - 1} more" * (len(self._files) > 1)
        if self._closed:
            return f"HDFDataset({files}, closed)"
        columns = [f"{name}: {self._view.column(name).label}" for name in self.column_names]
        shown = ", ".join(columns[:12]) + ", ..." * (len(columns) > 12)
        return f"HDFDataset({files}, {counted(len(self), 'row')}, {shown})"


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
