"""A job owns the output's lock, the work folder, the workers, progress, cancellation and clean-up."""

import errno
import logging
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from h5press.errors import CancelledError, FileError, H5pressError, OutputExistsError, RecipeError
from h5press.format.folder.history import foreign_entry, sweep
from h5press.format.table import Table
from h5press.format.writing.skeleton import Style
from h5press.packing.dependencies.files import Touched
from h5press.packing.evaluate.pipeline import Pipeline
from h5press.packing.progress import Observer, Progress
from h5press.packing.workers.cluster import Cluster, open_cluster
from h5press.packing.workers.context import Handle
from h5press.packing.workers.pool import Workers
from h5press.recipe import Recipe
from h5press.sources.base import Source, shown_path
from h5press.storage.files import anchor_in, beside
from h5press.storage.index import SHARDS, VERSIONS, Index, is_folder_pack, new_name, owning_folder
from h5press.storage.locks import locked
from h5press.storage.publish import WriteBehind
from h5press.storage.threads import core_count

T = TypeVar("T")
R = TypeVar("R")
log = logging.getLogger("h5press")
_SHARD_BYTES = 128_000_000


@dataclass
class Live:
    """What `pack_to_hdf` can be given, and a recipe cannot hold."""

    source: Any = None
    transform: Any = None
    batch_transform: Any = None
    executor: Any = None


@dataclass
class Summary:
    """What a run did. `evaluated` and `reused` count rows, and `skipped` bad inputs."""

    path: str
    rows: int
    digest: str | None
    evaluated: int = 0
    reused: int = 0
    skipped: int = 0
    changed: bool = False
    dry_run: bool = False
    bytes: int = 0
    previous_digest: str | None = None
    notes: list[str] = field(default_factory=list)
    skipped_rows: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class Job:
    """Once `summary` is set there is nothing left to do, and the remaining stages pass."""

    def __init__(self, recipe: Recipe, live: Live | None, observers: list[Observer], stack: ExitStack) -> None:
        assert recipe.output is not None
        self.recipe, self.live, self.stack = recipe, live, stack
        self.output = Path(os.path.realpath(recipe.output))
        self.is_folder = bool(recipe.output.endswith("/") or recipe.shard_size or self.output.is_dir())
        self.anchor = anchor_in(self.output) if self.is_folder else self.output
        self.work = beside(self.anchor, "work")
        self.shard_folder = (self.output if self.is_folder else self.work) / SHARDS
        self.keep = recipe.retention(self.is_folder)
        self.name = new_name()
        self.handle = Handle(self.work / f"run-{self.name}")
        self.progress = Progress(observers)
        self.cancelled = threading.Event()
        self.summary: Summary | None = None
        self.previous: Table | None = None
        self.index = Index()
        """Of a folder pack, as it was when the run began."""
        self.needs_repair = False
        self.save_work: Callable[[], None] = lambda: None
        """Saves the finished rows that are still in memory."""
        self.resumable = recipe.resume
        self.needs_resume_option = False
        self.state = ""
        """Why the transforms' rows depend on each other, if they do. Such work cannot be carried on from."""
        self.touched = Touched(self.anchor)
        self.notes: list[str] = []
        self.seconds: dict[str, float] = {}
        self._warned: set[str] = set()

    @property
    def code_folder(self) -> str:
        return os.path.dirname(self.recipe.file) if self.recipe.file else os.getcwd()

    @property
    def source(self) -> Source:
        return self.handle.context().source

    @property
    def pipeline(self) -> Pipeline:
        return self.handle.context().pipeline

    @property
    def style(self) -> Style:
        return self.handle.context().style

    @property
    def has_output(self) -> bool:
        return is_folder_pack(self.output) if self.is_folder else self.output.exists()

    @property
    def shard_size(self) -> int:
        """It stays as it was last given."""
        return int(
            self.recipe.shard_size or (self.previous and self.previous.manifest.get("shard_size")) or _SHARD_BYTES
        )

    @cached_property
    def cluster(self) -> Cluster | None:
        return self.stack.enter_context(open_cluster(self.recipe, self.live and self.live.executor))

    @cached_property
    def workers(self) -> Workers:
        # A flow's process has threads, and a fork would copy the locks that they hold.
        may_fork = self.live is not None and not self.recipe.devices
        workers = Workers(self.handle, self.recipe.num_workers, may_fork, self.check_cancelled, self.cluster)
        self.stack.callback(workers.stop)
        return workers

    @cached_property
    def device_workers(self) -> list[tuple[str, Workers]]:
        devices = self.recipe.devices or []
        threads = max(1, core_count() // len(devices))
        found = [(name, Workers(self.handle, 1, False, self.check_cancelled, threads_each=threads)) for name in devices]
        for _, workers in found:
            self.stack.callback(workers.stop)
        return found

    @cached_property
    def write_behind(self) -> WriteBehind:
        return self.stack.enter_context(closing(WriteBehind()))

    @cached_property
    def commit(self) -> str | None:
        """The git commit of the recipe's checkout."""
        if not (self.recipe.file or self.recipe.expect_commit) or not shutil.which("git"):
            return None
        # In a container the checkout is often another user's. This command runs nothing that it configures.
        command = ["git", "-c", "safe.directory=*", "rev-parse", "HEAD"]
        found = subprocess.run(command, cwd=self.code_folder, capture_output=True, text=True)
        return found.stdout.strip() if found.returncode == 0 else None

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError("The run was cancelled.")

    def wait_in_queue(self) -> None:
        self.warn([f"Waiting for another run that is writing {shown_path(str(self.output))}."])
        self.check_cancelled()

    def note(self, message: str) -> None:
        """For the log and the summary."""
        if message not in self.notes:
            self.notes.append(message)
            log.info(message)

    def warn(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._warned and len(self._warned) < 100:
                self._warned.add(message)
                log.warning(message)

    def finish(self, rows: int, digest: str | None, size: int, **counts: Any) -> Summary:
        before = self.previous.digest if self.previous else None
        self.summary = Summary(
            str(self.output),
            rows,
            digest,
            bytes=size,
            previous_digest=before,
            notes=self.notes,
            seconds=self.seconds,
            **counts,
        )
        return self.summary

    def has_checkpoint(self) -> bool:
        return not self.state and any(self.work.glob("*.head"))

    def sweep(self) -> None:
        """Deletes the shards that neither a version nor the checkpoint needs."""
        spared = {path.stem for path in self.work.glob("*.head")}
        try:
            if self.is_folder:
                return sweep(self.output, spared)
            for path in self.shard_folder.glob("*"):
                if path.name not in spared:
                    path.unlink()
        except FileError:
            pass  # what is needed cannot be told until the pack has been repaired
        except OSError as error:
            self.warn([f"Files that are no longer needed could not be deleted: {error}"])

    def aftermath(self) -> str:
        """What a failure leaves behind."""
        state = f"{self.output.name} is unchanged." if self.has_output else f"{self.output.name} was not written."
        if not self.has_checkpoint():
            return state
        how = "with --resume (resume=True), if the source is unchanged," if self.needs_resume_option else "again"
        return f"{state} Finished work is kept: run {how} to carry on."


def stage(name: str) -> Callable[[Callable[[Job, T], R | None]], Callable[[Job, T | None], R | None]]:
    """Times a stage that follows another. It passes if the stage before it had nothing to hand on."""

    def decorate(function: Callable[[Job, T], R | None]) -> Callable[[Job, T | None], R | None]:
        @wraps(function)
        def run(job: Job, given: T | None) -> R | None:
            with timed(job, name):
                return None if given is None else function(job, given)

        return run

    return decorate


@contextmanager
def timed(job: Job, name: str) -> Iterator[None]:
    job.check_cancelled()
    began = time.perf_counter()
    try:
        yield
    except Exception as error:
        if "workers" in vars(job):
            job.workers.stop()  # a task that is still running would write into the file of a retry
        if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise FileError(
            f"The disk is full: there is no room for {job.output} ({error.strerror}). Make room."
        ) from error
    finally:
        job.progress.close()
        job.seconds[name] = round(time.perf_counter() - began, 4)


@contextmanager
def open_job(
    recipe: Recipe,
    live: Live | None = None,
    observers: list[Observer] | None = None,
    cancelled: threading.Event | None = None,
) -> Iterator[Job]:
    with ExitStack() as stack:
        job = Job(recipe.resolved(), live, observers or [], stack)
        job.cancelled = cancelled or job.cancelled
        _check_output(job)
        if job.is_folder and not job.output.exists():
            stack.callback(_remove_if_empty, job.output)
        stack.enter_context(locked(job.anchor, job.wait_in_queue))
        _check_output(job)
        stack.callback(_clean_up, job)
        _prepare_folders(job)
        try:
            yield job
        except BaseException as error:
            with suppress(OSError):
                job.save_work()
            if isinstance(error, H5pressError):
                error.args = (f"{error}\n{job.aftermath()}",)
            else:
                error.add_note(job.aftermath())
            raise


def _check_output(job: Job) -> None:
    shown, expected = shown_path(str(job.output)), job.recipe.expect_commit
    if job.output.exists() and not (job.output.is_dir() if job.is_folder else job.output.is_file()):
        wanted = "a folder, which a folder pack needs" if job.is_folder else "a file"
        raise RecipeError(f"The output {shown} is not {wanted}. Name another output.")
    if job.is_folder and (other := foreign_entry(job.output)):
        raise RecipeError(
            f"The output {shown} is a folder that holds other things, such as {other}. Name a new folder or a file in "
            f"it, as in {os.path.join(shown, 'train/')} or {os.path.join(shown, 'train.h5')}."
        )
    if owner := owning_folder(job.output):
        raise RecipeError(f"The output {shown} is inside the folder pack {shown_path(str(owner))}. Name another.")
    if job.is_folder and job.recipe.layout == "padded":
        raise RecipeError("The padded layout is for one file. Name a file as the output, or drop layout='padded'.")
    if job.output.suffix.lower() in (".yaml", ".yml"):
        raise RecipeError(f"The output {shown} is named like a recipe. Pack one recipe at a time, into an .h5 file.")
    if job.has_output and job.recipe.exists == "error":
        raise OutputExistsError(f"{shown} exists. Pass exists='update', 'overwrite' or 'skip'.")
    if expected and not (job.commit or "").startswith(expected.lower()):
        found = f"is at commit {job.commit}" if job.commit else "is not a git checkout"
        raise RecipeError(f"{job.code_folder} {found}, but commit {expected} was expected. Update the checkout.")


def _prepare_folders(job: Job) -> None:
    # The work folder may hold the data, so it is private, unless a cluster's workers may be other users.
    shared = job.recipe.cluster or (job.live and job.live.executor)
    job.work.mkdir(0o777 if shared else 0o700, exist_ok=True)
    for earlier in job.work.glob("run-*"):
        shutil.rmtree(earlier, ignore_errors=True)
    for folder in (job.shard_folder, *[job.output / VERSIONS] * job.is_folder):
        folder.mkdir(exist_ok=True)
    job.handle.folder.mkdir()
    job.handle.open()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _clean_up(job: Job) -> None:
    job.handle.close()
    job.previous, job.save_work = None, lambda: None
    shutil.rmtree(job.handle.folder, ignore_errors=True)
    if (job.summary is not None and not job.summary.dry_run) or not job.has_checkpoint():
        for _ in range(3):  # a straggler may write one more file while the folder is being emptied
            with suppress(OSError):
                shutil.rmtree(job.work)
    if not job.recipe.dry_run:
        job.sweep()
    if job.is_folder and not job.has_output:
        _remove_if_empty(job.shard_folder)
        _remove_if_empty(job.output / VERSIONS)
