"""Creates a pack's HDF5 datasets, allocated and unfilled, and notes where each one's bytes go."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from h5press.errors import H5pressError, RecipeError
from h5press.format.records import FILE_OPTIONS
from h5press.format.schema import RESERVED, Column, Schema, Stream
from h5press.format.types import BFLOAT16_TAG
from h5press.recipe import Recipe, suggest
from h5press.storage.codecs import Filter, filter_options, filters_of
from h5press.storage.publish import writing_hdf5

PAGE = 4096
CHUNK_SIDE = 32
_ROW_CHUNK_BYTES = 8 << 10
_FEWEST_SHARING_ROWS = 4  # fewer rows compress little better together than alone
_NEEDING_CHUNKS = ("chunks", "compression", "shuffle", "fletcher32", "scaleoffset", "maxshape")
_DATASET_OPTIONS = (
    "chunks compression compression_opts shuffle fletcher32 scaleoffset maxshape fillvalue fill_time track_times "
    "track_order allow_unknown_filter"
)


class Volume(NamedTuple):
    """An array that is stored as it is. `depth` planes along `axis` make a span, and a layer of chunks."""

    shape: tuple[int, ...]
    axis: int
    depth: int


class Style(NamedTuple):
    """How a file is stored, and what it says besides its rows. `storage` is a fingerprint of the former."""

    recipe: Recipe = Recipe()
    storage: str = ""
    volumes: Mapping[str, Volume] = {}
    attrs: Mapping[str, Mapping[str, Any]] = {}
    classes: Mapping[str, list[str]] = {}


class Target(NamedTuple):
    """Where a stream goes: to a byte offset, or into chunks. An empty stream has neither."""

    stream: Stream
    offset: int | None = None
    chunks: tuple[int, ...] | None = None
    filters: tuple[Filter, ...] = ()
    volume: Volume | None = None

    def unit(self, is_shared: bool = False) -> int:
        """The bytes that one writer must own together: a layer of chunks, or a page if hosts share the file."""
        if self.chunks is None:
            return PAGE if is_shared else 1
        return 1 if self.volume else self.chunks[0] * math.prod(self.stream.shape[1:]) * self.stream.dtype.itemsize


Targets = dict[tuple[str, str], Target]
"""By column and role."""


@contextmanager
def h5py_options(option: str) -> Iterator[None]:
    try:
        yield
    except H5pressError:
        raise
    except (TypeError, ValueError) as error:
        raise RecipeError(f"h5py does not accept {option}: {error}") from None


@contextmanager
def new_file(path: Path, recipe: Recipe, is_shared: bool = False) -> Iterator[h5py.File]:
    """Hosts that share a file must not write the same page, so there even a tiny dataset gets pages of its own."""
    aligned = {"alignment_threshold": 1 if is_shared else PAGE, "alignment_interval": PAGE}
    options = {**FILE_OPTIONS, **aligned, **(recipe.file_kwds or {})}
    if options.pop("driver", None) not in (None, "sec2", "stdio"):
        raise RecipeError("`file_kwds` cannot choose a driver: a pack is one ordinary file.")
    options.pop("locking", None)
    if options.get("userblock_size") and not is_shared:  # HDF5 wants it to be a multiple of the alignment
        options["alignment_interval"] = min(options.get("alignment_interval", 1), options["userblock_size"])
    with ExitStack() as stack:
        with h5py_options("`file_kwds`"):
            file = stack.enter_context(writing_hdf5(path, "w", **options))
        yield file


def column_options(recipe: Recipe, schema: Schema, name: str) -> dict[str, Any]:
    """The user's arguments of `create_dataset` for a column's values."""
    given, known = recipe.col_kwds or {}, _DATASET_OPTIONS.split()
    by_column = {key: value for key, value in given.items() if key in schema.columns and hasattr(value, "keys")}
    common = {key: value for key, value in given.items() if key not in by_column}
    options = {**common, **by_column.get(name, {})}
    for key in options:
        if key not in known:
            raise RecipeError(
                f"`col_kwds` has {key!r}: no column or h5py option.{suggest(key, [*schema.columns, *known])}"
            )
    if recipe.compression and "compression" not in options:
        shuffle = schema.columns[name].type.storage.itemsize > 1
        options = {**filter_options(recipe.compression), "shuffle": shuffle, **options}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}


def _chunk_shape(column: Column, stream: Stream, volume: Volume | None) -> tuple[int, ...]:
    """Small enough that a random row or crop decodes little else."""
    if volume:
        side = CHUNK_SIDE if len(volume.shape) > 2 else 256
        return (1,) * volume.axis + (volume.depth, *(min(size, side) for size in volume.shape[volume.axis + 1 :]))
    width = stream.dtype.itemsize
    if column.shape is None:
        quarter_row = min(column.size // column.length // 4, (1 << 20) // width)
        return (min(column.size, max(_ROW_CHUNK_BYTES // width, quarter_row)),)
    rows = _ROW_CHUNK_BYTES // (math.prod(column.shape) * width)
    return (min(column.length, rows if rows >= _FEWEST_SHARING_ROWS else 1), *column.shape)


def _link(file: h5py.File, path: str, dataset: h5py.Dataset) -> None:
    group, (*folders, name) = file, path.split("/")
    for folder in folders:
        group = group[folder] if folder in group else group.create_group(folder, track_order=True)
    group[name] = dataset


def _allocate(
    file: h5py.File, style: Style, schema: Schema, column: Column, stream: Stream, is_shard: bool
) -> tuple[h5py.Dataset, Target]:
    options = column_options(style.recipe, schema, column.name) if stream.role == "values" else {}
    if not stream.nbytes or style.recipe.layout == "padded":
        options = {}
    if is_shard and (options.pop("maxshape", None) or isinstance(options.get("chunks"), tuple)):
        # The user means the whole column. A shard's part of it may be smaller, or have one shape where that has many.
        chunks = options.get("chunks")
        fits = isinstance(chunks, tuple) and len(chunks) == len(stream.shape)
        options["chunks"] = tuple(map(min, options["chunks"], stream.shape)) if fits else True
    if any(options.get(key) not in (None, False) for key in _NEEDING_CHUNKS):
        if options.get("chunks") in (None, True):
            options["chunks"] = _chunk_shape(column, stream, style.volumes.get(column.name))
        with h5py_options(f"`col_kwds` for {column.name!r}"):
            dataset = file.create_dataset(None, stream.shape, stream.dtype, **options)
        return dataset, Target(stream, None, dataset.chunks, filters_of(dataset), style.volumes.get(column.name))
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py_options(f"`col_kwds` for {column.name!r}"):
        dataset = file.create_dataset(
            None, stream.shape, stream.dtype, dcpl=properties, **{**options, "fill_time": "never"}
        )
    return dataset, Target(stream, dataset.id.get_offset() if stream.nbytes else None)


def allocate(file: h5py.File, schema: Schema, style: Style, is_shard: bool = False) -> Targets:
    file.create_group(RESERVED, track_order=True)
    targets = {}
    for name, column in schema.columns.items():
        for role, stream in column.streams.items():
            dataset, targets[name, role] = _allocate(file, style, schema, column, stream, is_shard)
            _link(file, stream.path, dataset)
            if role == "values" and column.type.dtype == "bfloat16":
                dataset.attrs[BFLOAT16_TAG] = True
        for key, value in style.attrs.get(name, {}).items():
            if key not in ("DIMENSION_LIST", "REFERENCE_LIST", "CLASS"):  # these point into the other file
                with suppress(TypeError):
                    file[column.path].attrs[key] = value
    return targets
