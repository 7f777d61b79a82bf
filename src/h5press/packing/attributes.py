"""Stage 6: writes the metadata, reopens the file as a reader would, and publishes it."""

import datetime
import errno
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import h5press
from h5press.errors import DataError, FileError, RecipeError
from h5press.format.checksums import find_damage
from h5press.format.opening import open_pack
from h5press.format.padded import write_padded
from h5press.format.records import VERSION_ATTRIBUTE, read_record, to_json, write_record
from h5press.format.schema import FORMAT_VERSION
from h5press.format.statistics import summarise
from h5press.format.table import Pack, Table
from h5press.format.types import ENCODED_LEAVES
from h5press.format.values import dumps
from h5press.packing import preparation
from h5press.packing.checksum import Verified
from h5press.packing.column_types import mixed_columns
from h5press.packing.create import column_options, h5py_options, new_file
from h5press.packing.dependencies.uses import Journal, Uses
from h5press.packing.job import Job, Summary, timed
from h5press.packing.scan import Scanned
from h5press.packing.split_guards import SplitGuard, splitting_of
from h5press.packing.splits import check_listed_values
from h5press.sources.objects import qualified_name
from h5press.sources.split_names import TRAINING
from h5press.sources.table_files import find_column
from h5press.storage.files import Array, FileRef
from h5press.storage.publish import hold_for_readers, keep_version, prune_versions, publish, writing_hdf5

_NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS)


def write_attributes(job: Job, verified: Verified | None) -> Summary:
    with timed(job, "attributes"):
        if verified is None:
            assert job.summary is not None
            return job.summary
        scanned, schema = verified.draft.layout.scanned, verified.draft.layout.schema
        manifest, previous = json.loads(to_json(_manifest(job, verified))), job.previous
        same = ("digest", "structure", "columns", "wrapping")
        changed = previous is None or any(previous.manifest[name] != manifest[name] for name in same)
        if previous is not None and not changed and (scanned.previous_damaged or find_damage(previous)):
            changed = True
        # The same rows under new fingerprints are published too, or every later run would evaluate them again.
        ledger, uses = scanned.ledger(), _uses(job, scanned)
        if changed or previous is None or _has_new_fingerprints(previous, manifest, ledger, uses):
            if previous is not None and not scanned.previous_damaged:
                with suppress(FileError):  # damage to the previous version must not stop its repair
                    SplitGuard(job, previous, _drafted(verified), ledger).check()
            path = _complete(job, verified, manifest, _records(job, verified, manifest, ledger, uses))
            job.write_behind.wait()
            job.check_cancelled()
            _publish(job, path)
            job.touched.save(ledger)
        else:
            job.touched.save(None)
        return job.finish(schema.length, verified.digest, changed=changed, **scanned.counts(schema.length))


def _drafted(verified: Verified) -> Pack:
    return Pack(FileRef.to(verified.draft.path), {}, verified.draft.layout.schema)


def _uses(job: Job, scanned: Scanned) -> Uses:
    if scanned.survey is None or not job.pipeline.user_steps:
        return Uses()
    journal = Journal(scanned.spool.folder, scanned.spool.rule)
    return replace(scanned.rule.record(journal, job.pipeline.watch, scanned.survey["key"]), state=job.state)


def _has_new_fingerprints(previous: Table, manifest: dict[str, Any], ledger: Array | None, uses: Uses) -> bool:
    if previous.manifest.get("splitting") != manifest["splitting"] and manifest["splitting"]["split"]:
        return True
    if ledger is None:
        return False
    before = previous.ledger()
    same_inputs = before is not None and np.array_equal(before["fingerprint"], ledger["fingerprint"])
    same_uses = Uses(**previous.json_record("uses", {})).without_stamps() == uses.without_stamps()
    return not (same_inputs and same_uses) or previous.manifest["rule"] != manifest["rule"]


def _identities(job: Job, scanned: Scanned, ledger: Array | None) -> bytes | None:
    """What the rows hand on to a pack of this pack, for its splits. None where the keys say it, or nothing does."""
    source, pieces = job.source, scanned.pieces
    if job.pipeline.batch_transform and any(piece.covers.rows_each().max(initial=0) > 1 for piece in pieces):
        return b""
    if source.kind == "table":
        return None
    found = source.identities()
    if found is None and source.has_files and ledger is not None and scanned.survey is not None:
        found = ledger["fingerprint"] ^ scanned.survey["fingerprint"]
    if found is None:
        return None if ledger is None else b""
    return np.repeat(found, np.concatenate([piece.covers.rows_each() for piece in pieces])).tobytes()


def _manifest(job: Job, verified: Verified) -> dict[str, Any]:
    layout = verified.draft.layout
    steps = [
        os.path.basename(step.spec) if step.spec else qualified_name(step.target) for step in job.pipeline.user_steps
    ]
    return {
        "format": FORMAT_VERSION,
        "digest": verified.digest,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "source": preparation.source_name(job),
        "source_kind": job.source.kind,
        "transform": ", ".join(steps),
        "commit": job.commit or "",
        "writer": f"h5press {h5press.__version__}",
        "compression": job.recipe.compression or "",
        "layout": job.recipe.layout,
        "volumes": bool(job.source.volumes),
        **layout.schema.to_json(),
        "rule": layout.scanned.rule.parts,
        "splitting": splitting_of(job.recipe),
        "tokenizer": layout.scanned.rule.parts.get("the tokenizer") or job.source.tokenizer,
        "wrapping": preparation.wrapping_of(job),
        "mixed": dict(mixed_columns(layout.scanned.pieces)),
    }


def _note_surprises(job: Job, statistics: dict[str, dict[str, Any]]) -> None:
    counts = statistics.get(find_column("split", list(statistics)) or "", {}).get("counts", {})
    wanted = (job.recipe.split or {}).keys()
    if wanted and counts and not {name.strip().casefold() for name in counts} & {*TRAINING, *map(str.casefold, wanted)}:
        raise RecipeError(
            "The rows have a column 'split' already, and none is in `train`, from which `split` would take its shares. "
            "Drop `split`, or leave that column out with `select`."
        )
    for name in wanted - counts.keys() - {"train"}:
        advice = f" List its values, as in `split: {{{name}: [a, b]}}`." if job.recipe.split_by else ""
        job.note(f"No row fell into the split {name!r}: there are too few rows, or values of `split_by`.{advice}")
    rates = statistics.get("sample_rate", {})
    if rates.get("min") != rates.get("max"):
        job.note(f"The clips have rates from {rates['min']:,} to {rates['max']:,} Hz. `sample_rate` makes them one.")


def _records(
    job: Job, verified: Verified, manifest: dict[str, Any], ledger: Array | None, uses: Uses
) -> dict[str, bytes]:
    layout, source = verified.draft.layout, job.source
    pack, scanned = _drafted(verified), layout.scanned
    statistics = {
        name: summarise(pack, column, verified.tallies[name], source.classes.get(name))
        for name, column in layout.schema.columns.items()
    }
    check_listed_values(job.recipe, source.classes, None if job.pipeline.batch_transform else pack)
    _note_surprises(job, statistics)
    relative = preparation.path_shortener(job)
    records = {
        "schema": to_json(manifest),
        "checksums": to_json(verified.checksums),
        "statistics": to_json(statistics),
        "classes": to_json(source.classes),
        "skipped": to_json([{"where": relative(row.where), "cause": relative(row.cause)} for row in scanned.skipped]),
        "info": dumps(source.info),
        "user_attrs": dumps(preparation.user_attrs_of(job)),
    }
    if ledger is not None:
        records.update(ledger=ledger.tobytes(), keys=to_json(scanned.keys))
    if (identities := _identities(job, scanned, ledger)) is not None:
        records["identities"] = identities
    if uses != Uses():
        records["uses"] = to_json(vars(uses))
    for number, column in enumerate(layout.schema.columns.values()):
        if column.type.leaf in ENCODED_LEAVES:
            records[f"sizes.{number}"] = pack.decoded_shapes(column.name).tobytes()
    return records


def _complete(job: Job, verified: Verified, manifest: dict[str, Any], records: dict[str, bytes]) -> Path:
    is_padded = job.recipe.layout == "padded"
    path = _pad(job, verified) if is_padded else verified.draft.path
    with writing_hdf5(path, "r+", libver=("v108", "latest" if job.recipe.file_kwds else "v108")) as file:
        for name, data in records.items():
            write_record(file, name, data)
        file.attrs["length"] = manifest["length"]
        for name in ("digest", "created", "source", "transform", "commit"):
            file.attrs[name] = manifest[name].encode(errors="replace").decode()
        file.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
    table = open_pack(path)
    if isinstance(table, Pack):
        for column in table.schema.columns.values():
            for role in column.streams:
                table.array(column, role)
    elif damage := find_damage(table):
        raise DataError(f"The padded layout does not give back what went in: {damage[0]}. Drop layout='padded'.")
    if any(read_record(table.file, name) != data for name, data in records.items()):
        raise FileError(f"The metadata of {job.output.name} does not read back as it was written. Suspect the disk.")
    return path


def _pad(job: Job, verified: Verified) -> Path:
    recipe, schema, path = job.recipe, verified.draft.layout.schema, job.handle.folder / "padded.h5"
    options = {name: column_options(job, schema, name) for name in schema.columns}
    with new_file(job, path) as file, h5py_options("`col_kwds`"):
        ragged = _drafted(verified)
        write_padded(ragged, file, options, recipe.shape_suffix, recipe.encoding, recipe.store_str_as_vlen)
        for name, value in (("info", job.source.info or {}), ("user_attrs", preparation.user_attrs_of(job))):
            file.attrs[name] = json.dumps(value, default=str, skipkeys=True)  # where torchwrench looks for them
    return path


def _publish(job: Job, path: Path) -> None:
    is_update = job.previous is not None
    try:
        if is_update and job.recipe.keep:
            keep_version(job.output)
        elif job.recipe.keep:
            hold_for_readers(job.output)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        job.note("The previous version is not kept, because this file system has no hard links.")
    publish(path, job.output)
    prune_versions(job.output, job.recipe.keep if is_update else None)
