"""Before anything is evaluated: open the source, and look at the existing output."""

import os
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from h5press.dependencies.fingerprint import fingerprint
from h5press.errors import DataError, FileError, NewerFormatError, OutputExistsError, RecipeError
from h5press.format.damage import check_records
from h5press.format.folder.history import rebuilt_index
from h5press.format.opening import open_pack
from h5press.format.records import LEDGER
from h5press.format.values import dumps
from h5press.packing.evaluate.pipeline import Pipeline
from h5press.packing.job import Job, Live
from h5press.packing.plan.cuts import Cuts
from h5press.packing.plan.exclusions import read_exclusions
from h5press.packing.workers.context import Context
from h5press.recipe import is_code
from h5press.sources import code
from h5press.sources.base import Inputs, Reading, Source, hash_texts, numbered_hashes, shown_path
from h5press.sources.objects import Frame, from_object, qualified_name
from h5press.sources.opening import open_frame, open_path, refuse_ignored_options
from h5press.sources.programs import from_code
from h5press.storage.files import Array
from h5press.storage.index import VERSIONS, DamagedIndexError, read_index
from h5press.storage.remote.urls import real_place

_LAYOUT_OPTIONS = "compression layout shape_suffix encoding store_str_as_vlen file_kwds col_kwds".split()  # noqa: SIM905


def _open_previous_version(job: Job) -> None:
    """If the current one cannot be read, the latest that can stands in for it."""
    try:
        job.index = read_index(job.output)
    except DamagedIndexError:
        job.note("The index is damaged, so it is made again from the versions that are there. All of them are pinned.")
        job.index, job.needs_repair = rebuilt_index(job.output), True
    for entry in job.index.current_first() if job.recipe.exists == "update" else ():
        try:
            previous = open_pack(str(job.output / VERSIONS / entry.file))
            check_records(previous)
            if previous.digest == entry.digest:
                job.previous = previous
                return
        except NewerFormatError:
            raise
        except FileError, FileNotFoundError:
            pass
        job.note(f"Version {entry.digest[:12]} is damaged or missing, so its rows are not reused.")
        job.needs_repair = True


def open_previous(job: Job) -> None:
    if job.is_folder:
        _open_previous_version(job)
    elif job.recipe.exists == "update" and job.output.exists():
        try:
            job.previous = open_pack(str(job.output))
        except FileError as error:
            is_hdf5 = job.output.suffix.lower() in (".h5", ".hdf5", ".hdf") or h5py.is_hdf5(job.local)
            advice = "To replace it, pass --exists overwrite." if is_hdf5 else "Name another output, such as train.h5."
            raise OutputExistsError(f"{error}\n{advice}") from None


def open_source(job: Job) -> None:
    recipe, live = job.recipe, job.live or Live()
    if job.live is None or recipe.transform or recipe.batch_transform or is_code(recipe.source or ""):
        code.forget_loaded()
    try:
        dumps(recipe.user_attrs)
    except DataError as error:
        raise DataError(f"`user_attrs` cannot be kept: {error}.") from None
    transform = recipe.transform if live.transform is None else live.transform
    batch_transform = recipe.batch_transform if live.batch_transform is None else live.batch_transform
    for check in recipe.checks or ():
        if isinstance(check, str):
            job.check_functions[check] = None if job.only_looks else code.load(check, job.code_folder)
    pipeline = Pipeline(recipe, transform, batch_transform, job.code_folder)
    is_transformed = pipeline.transform is not None
    reading = Reading(
        recipe, job.handle.folder, job.previous, bool(pipeline.user_steps or pipeline.tokenizer), is_transformed
    )
    if live.source is not None:
        source = from_object(live.source, qualified_name(live.source))
    elif recipe.source and is_code(recipe.source):
        source = from_code(recipe.source, job.code_folder, recipe.seed or 0)
    else:
        source = open_path(reading)
    source = open_frame(source, reading) if isinstance(source, Frame) else source
    if recipe.columns and source.kind == "python" and not hasattr(source, "column_names"):
        from h5press.sources.declared import Declared

        source = Declared(source, recipe)
    if source.kind != "hdf5" and recipe.source and real_place(recipe.source) == job.output:
        raise RecipeError(f"{shown_path(source.location)} is the source. Name another output, such as train.h5.")
    refuse_ignored_options(source, recipe)
    source = source.in_parts() if pipeline.is_empty and not recipe.skip_scan else source
    is_step_of_chain = bool(recipe.file and source.upstream)  # which must know when it is current
    source.is_transformed, source.tracks_rows = is_transformed, reading.has_costly_rows or is_step_of_chain
    if source.volumes and not pipeline.is_empty:
        source.item(0)  # which explains why it cannot
    if source.length == 0:
        raise DataError(f"{shown_path(source.location)} is empty: there is nothing to pack.")
    job.exclusions = read_exclusions(reading, source, pipeline)
    job.understood = source.understood
    for note in source.notes:
        job.note(note)
    job.handle.cache["context"] = Context(source, pipeline)


def survey_of(job: Job, inputs: Inputs | None) -> tuple[Array | None, Cuts]:
    """A ledger of the inputs as they are now. Until their files are looked at, stamp and fingerprint hold the facts."""
    cuts = Cuts(job.pipeline.unit)
    if inputs is None:
        return None, cuts
    survey, facts = np.ones(len(inputs.facts), LEDGER), inputs.facts
    survey["key"] = inputs.hashes if inputs.keys is None else hash_texts(inputs.keys)
    if inputs.keys is None and (job.recipe.unique or job.recipe.exclude):  # a block that repeats keeps other rows
        survey["key"] = numbered_hashes(survey["key"])
    if cuts.size > 1 and inputs.keys is not None and not inputs.are_keys_positions:
        cuts = Cuts.by_key(survey["key"], cuts.size)
        facts = facts + cuts.company(survey["key"])
    survey["stamp"] = survey["fingerprint"] = (survey["key"] * np.uint64(0x9E3779B97F4A7C15) + facts) | np.uint64(1)
    return survey, cuts


def source_name(job: Job) -> str:
    """Relative to the output, so that the pack holds no absolute path and the two can move together."""
    location = job.source.location
    return os.path.relpath(os.path.realpath(location), job.base_folder) if os.path.isabs(location) else location


def path_shortener(job: Job) -> Callable[[str], str]:
    """Makes a message about an input fit to be kept in a pack that others will get."""
    relative = {
        folder + os.sep: os.path.relpath(os.path.realpath(folder), job.base_folder)
        for folder in (job.recipe.root, os.path.dirname(job.source.location))
        if folder and os.path.isabs(folder) and folder != os.sep
    }

    def shorten(message: str) -> str:
        for folder, short in relative.items():
            message = message.replace(folder, "" if short == "." else short + os.sep)
        return message

    return shorten


def user_attrs_of(job: Job) -> Any:
    return job.source.user_attrs if job.recipe.user_attrs is None else job.recipe.user_attrs


def has_same_wrapping(job: Job) -> bool:
    return job.previous is not None and job.previous.manifest["wrapping"] == wrapping_of(job)


def wrapping_of(job: Job) -> str:
    """A fingerprint of what the pack holds besides its rows."""
    source: Source = job.source
    options = [getattr(job.recipe, name) for name in _LAYOUT_OPTIONS] + [job.shard_size] * job.is_folder
    options += [job.recipe.unique, job.exclusions.fingerprint] * bool(job.recipe.unique or job.recipe.exclude)
    return fingerprint([options, dumps(user_attrs_of(job)), dumps(source.info), source.classes, source.attrs])[:16]
