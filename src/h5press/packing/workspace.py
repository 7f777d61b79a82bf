"""Around a job: checks the output, queues for its lock, makes the work folder, and cleans up."""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from h5press.errors import CancelledError, FileError, H5pressError, LostRaceError, OutputExistsError, RecipeError
from h5press.format.folder import history
from h5press.packing.chains import ready_to_run
from h5press.packing.job import Job, Live
from h5press.packing.progress import Observer
from h5press.packing.workers.context import Handle
from h5press.recipe import Recipe
from h5press.sources.base import shown_path
from h5press.storage.files import close_files_below, without_version
from h5press.storage.index import last_number, owning_folder
from h5press.storage.locks import locked
from h5press.storage.remote.urls import Url


@contextmanager
def open_job(
    recipe: Recipe,
    live: Live | None = None,
    observers: list[Observer] | None = None,
    cancelled: threading.Event | None = None,
) -> Iterator[Job]:
    with ExitStack() as stack:
        job = Job(ready_to_run(recipe), live, observers or [], stack)
        job.cancelled = cancelled or job.cancelled
        if isinstance(job.output, Url):
            stack.callback(_remove_if_empty, job.local.parent)
        else:
            _check_output(job)
        if job.is_folder and not job.local.exists():
            stack.callback(_remove_if_empty, job.local)
        stack.enter_context(locked(job.anchor, job.wait_in_queue))
        _check_output(job)
        stack.callback(_clean_up, job)
        _prepare_folders(job)
        try:
            yield job
        except BaseException as error:
            with suppress(OSError, RecipeError):
                job.save_work()
            if isinstance(error, FileError | FileNotFoundError) and _has_been_overtaken(job):
                raise _loss(job) from error
            if isinstance(error, H5pressError):
                error.args = (f"{error}\n{job.aftermath()}",)
            else:
                error.add_note(job.aftermath())
            if job.recipe.file and not job.recipe.dry_run and not isinstance(error, CancelledError | KeyboardInterrupt):
                with suppress(OSError):
                    job.failure_note.write_text(str(error) or type(error).__name__, "utf-8", "backslashreplace")
            raise
        if not job.recipe.dry_run:
            job.failure_note.unlink(missing_ok=True)


@contextmanager
def open_job_to_look(recipe: Recipe) -> Iterator[Job]:
    """It waits for no run, and writes nothing beside the output."""
    changes = {"dry_run": True, "exists": "update", "num_workers": 0, "cluster": None}
    with ExitStack() as stack:
        job = Job(ready_to_run(recipe).model_copy(update=changes), None, [], stack)
        job.only_looks, job.handle = True, Handle(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        job.handle.open()
        stack.callback(job.handle.close)
        yield job


def _has_been_overtaken(job: Job) -> bool:
    """The winner of a race deletes the loser's files."""
    return job.bucket is not None and "context" in job.handle.cache and last_number(job.bucket) != job.index.number


def _loss(job: Job) -> FileError:
    """An iterator that has been read from cannot start again."""
    lost: LostRaceError = history.lost_race(job.output)
    return FileError(str(lost)) if job.live and job.live.source is not None and job.source.length is None else lost


def _check_output(job: Job) -> None:
    shown, expected = shown_path(str(job.output)), job.recipe.expect_commit
    if (
        isinstance(job.output, Path)
        and job.output.exists()
        and not (job.output.is_dir() if job.is_folder else job.output.is_file())
    ):
        wanted = "a folder, which a folder pack needs" if job.is_folder else "a file"
        raise RecipeError(f"The output {shown} is not {wanted}. Name another output.")
    if job.is_folder and (other := history.foreign_entry(job.output)):
        raise RecipeError(
            f"The output {shown} is a folder that holds other things, such as {other}. Name a new folder or a file in "
            f"it, as in {os.path.join(shown, 'train/')} or {os.path.join(shown, 'train.h5')}."
        )
    if re.fullmatch("[0-9a-f]{4,64}", without_version(str(job.output))[1] or ""):
        raise RecipeError(f"The output {shown} reads as a kept version of another pack. Name another output.")
    if owner := owning_folder(job.output):
        raise RecipeError(f"The output {shown} is inside the folder pack {shown_path(str(owner))}. Name another.")
    if job.is_folder and job.recipe.layout == "padded":
        raise RecipeError("The padded layout is for one file. Name a file as the output, or drop layout='padded'.")
    if job.output.suffix.lower() in (".yaml", ".yml"):
        raise RecipeError(f"The output {shown} is named like a recipe. Name an .h5 file, or a folder.")
    if job.recipe.exists == "error" and job.has_output:
        raise OutputExistsError(f"{shown} exists. Pass exists='update', 'overwrite' or 'skip'.")
    if expected and not (job.commit or "").startswith(expected.lower()):
        found = f"is at commit {job.commit}" if job.commit else "is not a git checkout"
        raise RecipeError(f"{job.code_folder} {found}, but commit {expected} was expected. Update the checkout.")


def _prepare_folders(job: Job) -> None:
    # The work folder may hold the data, so it is private, unless a cluster's workers may be other users.
    shared = job.recipe.cluster or (job.live and job.live.executor)
    job.follows_interruption = job.work.exists()
    job.work.mkdir(0o777 if shared else 0o700, exist_ok=True)
    for earlier in job.work.glob("run-*"):
        shutil.rmtree(earlier, ignore_errors=True)
    if isinstance(job.shard_folder, Path):
        job.shard_folder.mkdir(exist_ok=True)
    if job.bucket and not job.recipe.dry_run:
        history.require_conditions(job.bucket)
    if job.is_folder and not (job.bucket and job.recipe.dry_run) and not job.has_output:
        history.begin(job.output)
    job.handle.folder.mkdir()
    job.handle.open()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _clean_up(job: Job) -> None:
    job.handle.close()
    job.previous, job.save_work = None, lambda: None
    for folder in (job.work, job.shard_folder):  # an error that is kept would keep its frames' files open
        close_files_below(folder)
    shutil.rmtree(job.handle.folder, ignore_errors=True)
    is_done = job.summary is not None and not job.summary.dry_run
    if is_done or job.bucket or not job.has_checkpoint():
        for _ in range(3):  # a straggler may write one more file while the folder is being emptied
            with suppress(OSError):
                shutil.rmtree(job.work)
    if not job.recipe.dry_run:
        job.sweep()
    if job.is_folder and not job.bucket and not job.has_output:
        history.abandon(job.local)
