"""What all stages of a run share: its options and paths, the workers, progress and cancellation."""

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
from typing import Any

from h5press.dependencies.files import Touched
from h5press.errors import CancelledError, FileError, RecipeError
from h5press.format.folder.history import sweep
from h5press.format.folder.version import FolderPack
from h5press.format.table import Table
from h5press.format.writing.shards import Shelf
from h5press.format.writing.skeleton import Style
from h5press.packing.checkpoint import Checkpoint, heads_in
from h5press.packing.evaluate.pipeline import Pipeline
from h5press.packing.plan.cuts import Cuts
from h5press.packing.plan.exclusions import Exclusions
from h5press.packing.progress import Observer, Progress
from h5press.packing.workers.cluster import Cluster, open_cluster
from h5press.packing.workers.context import Handle
from h5press.packing.workers.pool import Workers
from h5press.recipe import Recipe
from h5press.sources.base import Source, shown_path
from h5press.storage.files import anchor_in, beside
from h5press.storage.index import SHARDS, Index, Keep, is_folder_pack, is_live, new_name
from h5press.storage.publish import WriteBehind
from h5press.storage.remote.urls import Place, Url, real_place, remove
from h5press.storage.scratch import folder_for
from h5press.storage.threads import core_count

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
    """What a run did. `evaluated` and `reused` count rows, and `skipped` bad inputs. `source` says how
    the source was understood. `filtered`, `repeats` and `excluded` count what a transform, `unique` and `exclude`
    have dropped. `changed` says that readers get something else, and `written` that a version was published."""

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
    source: str = ""
    filtered: int = 0
    repeats: int = 0
    excluded: int = 0
    previous_bytes: int | None = None
    written: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class Job:
    """Once `summary` is set there is nothing left to do, and the remaining stages pass.

    `local` is the output, or for a URL the path at which its work is done on this machine.
    """

    def __init__(self, recipe: Recipe, live: Live | None, observers: list[Observer], stack: ExitStack) -> None:
        assert recipe.output is not None
        self.recipe, self.live, self.stack = recipe, live, stack
        self.output = output = real_place(recipe.output)
        is_folder = not output.is_one_file if isinstance(output, Url) else output.is_dir()
        self.is_folder = bool(recipe.output.endswith("/") or recipe.shard_size or is_folder)
        self.local = folder_for(str(output)) / "output" if isinstance(output, Url) else output
        self.anchor = anchor_in(self.local) if self.is_folder else self.local
        self.work = beside(self.anchor, "work")
        self.bucket = output if self.is_folder and isinstance(output, Url) else None
        """A folder pack's URL. The checkpoint is kept there, so that any machine can carry on."""
        self.head_folder: Place = self.bucket / self.work.name if self.bucket else self.work
        self.shard_folder: Place = (self.output if self.is_folder else self.work) / SHARDS
        self.keep = recipe.retention(self.is_folder)
        self.name = new_name()
        self.handle = Handle(self.work / f"run-{self.name}")
        self.progress = Progress(observers)
        self.cancelled = threading.Event()
        self.summary: Summary | None = None
        self.previous: Table | None = None
        self.replaced_bytes: int | None = None
        self.done_ahead: dict[str, Any] = {}
        """The results of the stages that ran before their flow could."""
        self.index = Index()
        """Of a folder pack, as it was when the run began."""
        self.committed: Index | None = None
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
        self.understood = ""
        self.cuts, self.exclusions = Cuts(1), Exclusions()
        self.check_functions: dict[str, Any] = {}
        self.only_looks = False
        """For `status`: a dry run that evaluates and verifies nothing."""
        self.failure_note = beside(self.local, "failed")
        self.seconds: dict[str, float] = {}
        self._warned: set[str] = set()

    @property
    def code_folder(self) -> str:
        return os.path.dirname(self.recipe.file) if self.recipe.file else os.getcwd()

    @property
    def base_folder(self) -> Path:
        """The paths that a pack records start here, so that it holds no absolute one."""
        return self.output.parent if isinstance(self.output, Path) else Path(os.path.realpath(self.code_folder))

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.shard_folder, self.handle.folder, self.index.number)

    def passing_checkpoint(self, is_on_cluster: bool) -> Checkpoint:
        """For rows that are only looked at."""
        folder = self.handle.folder
        return Checkpoint(folder, self.shelf if self.bucket and is_on_cluster else Shelf(folder, folder))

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
        workers = Workers(
            self.handle,
            self.recipe.num_workers,
            may_fork,
            self.check_cancelled,
            self.cluster,
            sends_files=bool(self.bucket),
        )
        self.stack.callback(workers.stop)
        return workers

    @cached_property
    def file_workers(self) -> Workers:
        """Those that can see a file in the work folder."""
        is_unseen = self.bucket and self.cluster
        return Workers(self.handle, core_count(), False, self.check_cancelled) if is_unseen else self.workers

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
            raise CancelledError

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
            previous_bytes=self.replaced_bytes,
            notes=self.notes,
            source=self.understood,
            seconds=self.seconds,
            **counts,
        )
        return self.summary

    def has_checkpoint(self) -> bool:
        with suppress(OSError, RecipeError):  # the bucket may be out of reach
            return not self.state and bool(heads_in(self.head_folder, self.index))
        return False

    def sweep(self) -> None:
        """Deletes the shards that neither a version nor the checkpoint needs."""
        try:
            if self.bucket:
                return self._sweep_bucket(self.bucket)
            spared = {path.stem for path in heads_in(self.work, self.index)}
            if self.is_folder:
                return sweep(self.output, spared)
            remove([path for path in self.shard_folder.glob("*") if path.name not in spared])
        except FileError:
            pass  # what is needed cannot be told until the pack has been repaired
        except (OSError, RecipeError) as error:
            self.warn([f"Files that are no longer needed could not be deleted: {error}"])

    def _sweep_bucket(self, folder: Url) -> None:
        """Only a commit shows that no earlier run can publish its files any more."""
        if self.committed:
            later = self.committed._replace(number=1 << 32)
            remove([path for path in self.head_folder.glob("*") if not is_live(path.name, later)])
            sweep(folder)

    def aftermath(self) -> str:
        """What a failure leaves behind."""
        if self.summary and self.summary.written:
            return f"The new version of {self.output.name} has been published."
        is_there = self.previous or self.index.number or (isinstance(self.output, Path) and self.has_output)
        is_new = not is_there and (isinstance(self.output, Path) or self.is_folder)
        state = f"{self.output.name} {'was not written' if is_new else 'is unchanged: the old version is whole'}."
        if not self.has_checkpoint():
            return state
        how = "If the source is unchanged, --resume (resume=True)" if self.needs_resume_option else "The next run"
        return f"{state} Finished work is kept. {how} carries on from it."


def stage[T, R](name: str) -> Callable[[Callable[[Job, T], R | None]], Callable[[Job, T | None], R | None]]:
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
        raise FileError(f"The disk is full: there is no room for {job.local} ({error.strerror}). Make room.") from error
    finally:
        job.progress.close()
        job.seconds[name] = round(time.perf_counter() - began, 4)
