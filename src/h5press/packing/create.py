"""Stage 3: writes the HDF5 skeleton, and notes where each dataset's bytes go."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from h5press.errors import FileError, H5pressError, RecipeError
from h5press.format.records import FILE_OPTIONS
from h5press.format.schema import RESERVED, Column, Schema, Stream
from h5press.format.types import BFLOAT16_TAG
from h5press.packing.infer import Layout
from h5press.packing.job import Job, stage
from h5press.packing.lead import LEAD_OFFSET, PAGE
from h5press.packing.spool import new_name
from h5press.recipe import suggest
from h5press.sources.base import Volume
from h5press.sources.volumes import CHUNK_SIDE
from h5press.storage.codecs import Filter, filter_options, filters_of
from h5press.storage.files import read_exactly, write_exactly
from h5press.storage.publish import writing_hdf5

_ROW_CHUNK_BYTES = 8 << 10
_FEWEST_SHARING_ROWS = 4  # fewer rows compress little better together than alone
_DATASET_OPTIONS = (
    "chunks compression compression_opts shuffle fletcher32 scaleoffset maxshape fillvalue fill_time track_times "
    "track_order allow_unknown_filter"
)


class Target(NamedTuple):
    """Where a stream goes: to a byte offset, or into chunks. An empty stream has neither."""

    offset: int | None = None
    chunks: tuple[int, ...] | None = None
    filters: tuple[Filter, ...] = ()


@dataclass
class Draft:
    """The unfinished file. `filled` holds the results of the ranges that are done, so a retried fill skips them."""

    layout: Layout
    path: Path
    targets: dict[str, dict[str, Target]]
    lead: str | None
    filled: dict[int, Any] = field(default_factory=dict)

    @property
    def is_chunked(self) -> bool:
        return any(target.chunks for targets in self.targets.values() for target in targets.values())


@contextmanager
def h5py_options(option: str) -> Iterator[None]:
    try:
        yield
    except H5pressError:
        raise
    except (TypeError, ValueError) as error:
        raise RecipeError(f"h5py does not accept {option}: {error}") from None


@contextmanager
def new_file(job: Job, path: Path, **defaults: Any) -> Iterator[h5py.File]:
    options = {**FILE_OPTIONS, **defaults, **(job.recipe.file_kwds or {})}
    if options.pop("driver", None) not in (None, "sec2", "stdio"):
        raise RecipeError("`file_kwds` cannot choose a driver: a pack is one ordinary file.")
    options.pop("locking", None)
    if options.get("userblock_size") and not job.cluster:  # HDF5 wants it to be a multiple of the alignment
        options["alignment_interval"] = min(options.get("alignment_interval", 1), options["userblock_size"])
    with ExitStack() as stack:
        with h5py_options("`file_kwds`"):
            file = stack.enter_context(writing_hdf5(path, "w", **options))
        yield file


def column_options(job: Job, schema: Schema, name: str) -> dict[str, Any]:
    """The user's arguments of `create_dataset` for a column's values."""
    given, known = job.recipe.col_kwds or {}, _DATASET_OPTIONS.split()
    by_column = {key: value for key, value in given.items() if key in schema.columns and hasattr(value, "keys")}
    common = {key: value for key, value in given.items() if key not in by_column}
    options = {**common, **by_column.get(name, {})}
    for key in options:
        if key not in known:
            raise RecipeError(
                f"`col_kwds` has {key!r}: no column or h5py option.{suggest(key, [*schema.columns, *known])}"
            )
    if job.recipe.compression and "compression" not in options:
        shuffle = schema.columns[name].type.storage.itemsize > 1
        options = {**filter_options(job.recipe.compression), "shuffle": shuffle, **options}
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


def _allocate(job: Job, file: h5py.File, schema: Schema, column: Column, stream: Stream) -> tuple[h5py.Dataset, Target]:
    """The dataset has no name yet, so the order of the file's bytes need not be that of its names."""
    options = column_options(job, schema, column.name) if stream.role == "values" else {}
    if not stream.nbytes or job.recipe.layout == "padded":
        options = {}
    if any(
        options.get(key) not in (None, False)
        for key in ("chunks", "compression", "shuffle", "fletcher32", "scaleoffset", "maxshape")
    ):
        if options.get("chunks") in (None, True):
            options["chunks"] = _chunk_shape(column, stream, job.source.volumes.get(column.name))
        with h5py_options(f"`col_kwds` for {column.name!r}"):
            dataset = file.create_dataset(None, stream.shape, stream.dtype, **options)
        return dataset, Target(None, dataset.chunks, filters_of(dataset))
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py_options(f"`col_kwds` for {column.name!r}"):
        dataset = file.create_dataset(
            None, stream.shape, stream.dtype, dcpl=properties, **{**options, "fill_time": "never"}
        )
    return dataset, Target(dataset.id.get_offset() if stream.nbytes else None)


def _check_space(job: Job, layout: Layout) -> None:
    """Spooled pieces make room as they are filled. How well a compressed file will pack is not known."""
    total = sum(stream.nbytes for column in layout.schema.columns.values() for stream in column.streams.values())
    spooled = [piece.nbytes for piece in layout.scanned.pieces if piece.store == "spool"]
    needed, free = total - sum(spooled) + max(spooled, default=0), shutil.disk_usage(job.work).free
    if needed > free and not (job.recipe.compression or job.recipe.col_kwds):
        raise FileError(
            f"The disk is full: {job.output.name} needs {needed / 1e6:,.1f} MB more, and {job.output.parent} has "
            f"{free / 1e6:,.1f} MB free. Make room."
        )


def _lead_column(layout: Layout) -> Column | None:
    """The column that the scan has moved, if all that it moved has ended up where it belongs."""
    name = next((piece.moved.column for piece in layout.scanned.pieces if piece.moved), None)
    if name is None:
        return None
    column = layout.schema.columns[name]
    moved = [(part.piece.moved, part.span(column, "values")[0]) for part in layout.parts[name] if part.piece.moved]
    return column if all(place == (name, LEAD_OFFSET + start) for place, start in moved) else None


def _build_around(lead: Path, skeleton: Path, datasets: list[tuple[int, int]]) -> Path:
    """Makes the lead file the draft. It keeps its dataset, and gets all that the skeleton has between datasets."""
    with skeleton.open("rb", buffering=0) as source, lead.open("r+b", buffering=0) as target:
        size = source.seek(0, os.SEEK_END)
        edges = [0, *chain.from_iterable(sorted(datasets)), size]
        target.truncate(dict(datasets)[LEAD_OFFSET])
        target.truncate(size)
        for start, stop in zip(edges[::2], edges[1::2]):
            write_exactly(target.fileno(), start, read_exactly(source.fileno(), start, stop - start, skeleton))
    skeleton.unlink()
    return lead


@stage("create")
def create(job: Job, layout: Layout) -> Draft:
    _check_space(job, layout)
    schema, path = layout.schema, job.spool_folder / f"draft-{new_name()}.h5"
    # On a cluster even a tiny dataset gets pages of its own, since hosts must not write the same page.
    with new_file(job, path, alignment_threshold=1 if job.cluster else PAGE, alignment_interval=PAGE) as file:
        lead = _lead_column(layout)
        first = {(lead.name, "values"): _allocate(job, file, schema, lead, lead.streams["values"])} if lead else {}
        file.create_group(RESERVED, track_order=True)
        targets: dict[str, dict[str, Target]] = {name: {} for name in schema.columns}
        for name, column in schema.columns.items():
            for role, stream in column.streams.items():
                dataset, targets[name][role] = first.get((name, role)) or _allocate(job, file, schema, column, stream)
                _link(file, stream.path, dataset)
                if role == "values" and column.type.dtype == "bfloat16":
                    dataset.attrs[BFLOAT16_TAG] = True
        for name, attrs in job.source.attrs.items():
            for key, value in attrs.items() if name in schema.columns and job.pipeline.is_empty else ():
                if key not in ("DIMENSION_LIST", "REFERENCE_LIST", "CLASS"):  # these point into the other file
                    with suppress(TypeError):
                        file[schema.columns[name].path].attrs[key] = value
    if lead and targets[lead.name]["values"].offset == LEAD_OFFSET:
        datasets = [
            (offset, offset + stream.nbytes)
            for name, column in schema.columns.items()
            for role, stream in column.streams.items()
            if (offset := targets[name][role].offset)
        ]
        path = _build_around(layout.scanned.spool.lead, path, datasets)
    places: dict[str, dict[str, int]] = {}
    for name, parts in layout.parts.items():
        for part in parts:
            if part.piece.name:
                start = part.span(schema.columns[name], "values")[0]
                places.setdefault(part.piece.name, {})[name] = (targets[name]["values"].offset or 0) + start
    layout.scanned.spool.note_places(path, places)
    return Draft(layout, path, targets, lead.name if lead and path == layout.scanned.spool.lead else None)
