"""Writes a version's metadata, reopens it as a reader would, and makes it the current one."""

import json
from pathlib import Path
from typing import cast

from h5press.errors import DataError, FileError
from h5press.format.block_hashes import blocks_record
from h5press.format.damage import find_damage
from h5press.format.folder import history
from h5press.format.folder.version import Shard, version_records
from h5press.format.opening import open_pack
from h5press.format.padded import write_padded
from h5press.format.records import FILE_OPTIONS, read_record, to_json
from h5press.format.runs import Runs
from h5press.format.schema import RESERVED
from h5press.format.table import Pack, Table
from h5press.format.writing.metadata import size_records, write_metadata
from h5press.format.writing.skeleton import column_options, h5py_options, new_file
from h5press.packing.checks.draft import Checked
from h5press.packing.job import Job
from h5press.packing.plan import preparation
from h5press.storage.index import SHARDS, VERSIONS, Entry, Index, last_number, read_index
from h5press.storage.publish import (
    NO_LINKS,
    hold_for_readers,
    keep_version,
    make_read_only,
    prune_versions,
    publish,
    sync,
    writing_hdf5,
)
from h5press.storage.remote.buckets import upload
from h5press.storage.remote.urls import Url
from h5press.storage.unchecked import trust


def _reopen(job: Job, path: Path, records: dict[str, bytes]) -> Table:
    table = open_pack(path)
    if any(read_record(table.file, name) != data for name, data in records.items()):
        raise FileError(f"The metadata of {job.output.name} does not read back as it was written. Suspect the disk.")
    job.write_behind.wait()
    job.check_cancelled()
    return table


def publish_file(job: Job, checked: Checked, draft: Pack) -> int:
    """Returns its size."""
    sizes = size_records(draft.schema, lambda column: draft.decoded_shapes(column.name))
    records = {"checksums": to_json(checked.verified.checksums), **checked.records, **sizes}
    path = _pad(job, draft) if job.recipe.layout == "padded" else Path(draft.path)
    with writing_hdf5(path, "r+", libver=("v108", "latest" if job.recipe.file_kwds else "v108")) as file:
        if job.recipe.layout != "padded":
            records["blocks"] = blocks_record(file, draft.schema, checked.verified.blocks)
        write_metadata(file, checked.manifest, records)
    table = _reopen(job, path, records)
    trust(table.file.identity, str(path))
    if isinstance(table, Pack):
        for column in table.schema.columns.values():
            for role in column.streams:
                table.array(column, role)
    elif damage := find_damage(table):
        raise DataError(f"The padded layout does not give back what went in: {damage[0]}. Drop layout='padded'.")
    size = table.stored_bytes
    del table  # or it would count as a reader
    if isinstance(job.output, Url):
        upload(str(path), str(job.output))
        return size
    try:
        if any(job.keep):
            (keep_version if job.previous else hold_for_readers)(job.output)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        job.note("The previous version is not kept, because this file system has no hard links.")
    publish(path, job.output)
    prune(job)
    return size


def _pad(job: Job, draft: Pack) -> Path:
    recipe, schema, path = job.recipe, draft.schema, job.handle.folder / "padded.h5"
    options = {name: column_options(recipe, schema, name) for name in schema.columns}
    with new_file(path, recipe) as file, h5py_options("`col_kwds`"):
        write_padded(draft, file, options, recipe.shape_suffix, recipe.encoding, recipe.store_str_as_vlen)
        for name, value in (("info", job.source.info or {}), ("user_attrs", preparation.user_attrs_of(job))):
            file.attrs[name] = json.dumps(value, default=str, skipkeys=True)  # where torchwrench looks for them
    return path


def publish_folder(job: Job, checked: Checked, rows: Runs) -> int:
    """Returns the version's size. Its file is named after the run, so a second try knows if the first has won."""
    name, shards = f"{job.index.number:08x}{job.name[8:]}.h5", cast(list[Shard], rows.parts)
    path = (job.handle.folder if job.bucket else job.local / VERSIONS) / name
    if last_number(job.output) == job.index.number or read_index(job.output).current != name:
        records = {**checked.records, **version_records(rows, shards)}
        path.unlink(missing_ok=True)
        with writing_hdf5(path, "w", **FILE_OPTIONS) as file:
            file.create_group(RESERVED, track_order=True)
            write_metadata(file, checked.manifest, records)
        _reopen(job, path, records)
        if job.bucket:
            upload(str(path), str(job.bucket / VERSIONS / name))
        else:
            _make_lasting(job, path, shards)
        index = history.with_current(job.index, Entry(name, checked.verified.digest))
        _commit(job, history.pruned(job.output, index, job.keep))
    return path.stat().st_size + sum(shard.stored_bytes for shard in shards)


def _make_lasting(job: Job, version: Path, shards: list[Shard]) -> None:
    published = {shard.name for shard in getattr(job.previous, "shards", ())}
    for new in (version, *(Path(shard.path) for shard in shards if shard.name not in published)):
        make_read_only(new)
        sync(new)
    sync(job.local / SHARDS)
    sync(job.local)
    if not job.index.number:
        sync(job.local.parent)


def _commit(job: Job, index: Index) -> None:
    job.committed = history.commit(job.output, index._replace(swept=index.number + 1) if job.bucket else index)


def prune(job: Job, has_left_files: bool = False) -> None:
    """Also when nothing is published, since versions grow old. A folder's files go when the job sweeps."""
    if not job.is_folder:
        if isinstance(job.output, Path):
            prune_versions(job.output, job.keep if job.previous else None)
    elif (index := history.pruned(job.output, job.index, job.keep)) != job.index or (job.bucket and has_left_files):
        _commit(job, index)
