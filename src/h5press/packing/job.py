"""What all stages of a run share: its options and paths, the workers, progress and cancellation."""

import errno
import logging
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from h5press.dependencies.files import Touched
from h5press.errors import CancelledError, FileError
from h5press.format.folder.history import sweep
from h5press.format.folder.version import FolderPack
from h5press.format.table import Table
from h5press.format.writing.skeleton import Style
from h5press.packing.checkpoint import heads_in
from h5press.packing.evaluate.pipeline import Pipeline
from h5press.packing.progress import Observer, Progress
from h5press.packing.workers.cluster import Cluster, open_cluster
from h5press.packing.workers.context import Handle
from h5press.packing.workers.pool import Workers
from h5press.recipe import Recipe
from h5press.sources.base import Source, shown_path
from h5press.storage.files import anchor_in, beside
from h5press.storage.index import SHARDS, Index, Keep, is_folder_pack, new_name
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
        self.needs_repair = self.has_damaged_rows = False
        self.save_work: Callable[[], None] = lambda: None
        """Saves the finished rows that are still in memory."""
        self.follows_interruption = False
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
    def must_be_rewritten(self) -> bool:
        """Even if its rows are the same."""
        is_purged = self.keep == Keep() and isinstance(self.previous, FolderPack) and self.previous.has_removed_rows
        return self.needs_repair or is_purged

    @property
    def has_output(self) -> bool:
        return is_folder_pack(self.output) if self.is_folder else self.output.exists()

    @property
    def shard_size(self) -> int:
        """It stays as it was last given."""
        return int(
            self.recipe.shard_bytes or (self.previous and self.previous.manifest.get("shard_size")) or _SHARD_BYTES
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
        return not self.state and bool(heads_in(self.work))

    def sweep(self) -> None:
        """Deletes the shards that neither a version nor the checkpoint needs."""
        spared = {path.stem for path in heads_in(self.work)}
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
