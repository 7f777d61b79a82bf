"""Runs a stage's tasks: in this process, on threads, on worker processes, or on someone else's executor."""

import logging
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, cast

from h5press.errors import DataError, WorkerLostError
from h5press.packing.workers.cluster import Cluster
from h5press.packing.workers.context import Handle, Lacks, Shared, check_worker, visit
from h5press.packing.workers.processes import ProcessPool, can_fork
from h5press.storage.threads import core_count

log = logging.getLogger("h5press")

IO_THREADS = 8
_DONE: Any = object()


class Workers:
    """With `wanted="auto"`, processes start only once `expect` has been told of enough work to pay for them."""

    def __init__(
        self,
        handle: Handle,
        wanted: int | str,
        may_fork: bool,
        check_cancelled: Callable[[], None],
        cluster: Cluster | None = None,
        threads_each: int = 1,
        sends_files: bool = False,
    ) -> None:
        """With `sends_files`, a cluster's workers need not see the run's folder."""
        self._sends_files = sends_files and cluster is not None
        self._handle, self._may_fork, self._check_cancelled = handle, may_fork, check_cancelled
        self._cluster, self._threads_each = cluster, threads_each
        self._undecided = wanted == "auto" and cluster is None
        self.count = cluster.size if cluster else core_count() if wanted == "auto" else int(wanted)
        self._in_processes = not self._undecided and self.count > 0
        self._pool: ProcessPool | None = None
        self._exported = False

    @property
    def is_cluster(self) -> bool:
        return self._cluster is not None

    @property
    def inline(self) -> bool:
        """Whether the user's code now runs in this process."""
        return not self._in_processes

    def share[T](self, value: T) -> Shared[T]:
        """For tasks that run on threads or on the cluster."""
        return Shared(self._handle, value, self._cluster is not None)

    def expect(self, seconds: float, storing: float) -> None:
        """Tells how long the remaining work would take in this process, and what share of that is storing the rows.

        With workers that takes about three times as long, since each task writes a shard of its own.
        """
        start_up = 0.03 if self._forks else 2.0 if "torch" in sys.modules else 0.4
        if self._undecided and seconds * (1 - (1 + 2 * storing) / self.count) > start_up:
            self._undecided = False
            try:
                self._export()
            except ValueError as error:
                log.warning("Packing in one process. %s", error)
            else:
                self._in_processes = True

    @cached_property
    def _forks(self) -> bool:
        return self._may_fork and self._cluster is None and can_fork()

    def _export(self) -> None:
        if not self._exported and not self._forks:
            self._handle.export(compare_code=self._cluster is not None)
            self._exported = True
            if self._cluster:
                self._cluster.run_everywhere(partial(self._sent(check_worker, None), self._handle))

    def _sent[T, R](self, function: Callable[[T], R], lacking: Collection[str] | None = ()) -> Callable[[T], R | Lacks]:
        """With the files that a worker is `lacking`, or for None with all."""
        if not self._sends_files:
            return function
        folder, names = self._handle.folder, self._handle.shared_names()
        files = {name: (folder / name).read_bytes() if lacking is None or name in lacking else None for name in names}
        return partial(visit, self._handle, files, function)

    def _executor(self) -> Executor | None:
        if self._cluster:
            self._export()
            return self._cluster.executor
        if self._in_processes and self._pool is None:
            self._export()
            self._pool = ProcessPool(self.count, self._forks, self._threads_each)
        return self._pool

    def map[T, R](self, function: Callable[[T], R], tasks: Iterable[T], most_threads: int = 0) -> Iterator[R]:
        """Results come as they are ready. `tasks` is drawn on only as workers fall free, so it can adapt to them.

        With `most_threads`, the work needs no process of its own, and on one machine it runs on threads.
        """
        remaining, pending = iter(tasks), dict[Future[R | Lacks], T]()
        with ExitStack() as stack:
            threads = None
            if most_threads and self._cluster is None and self.count:
                threads = ThreadPoolExecutor(min(self.count, most_threads), "h5press-io")
                stack.callback(threads.shutdown, cancel_futures=True)
            stack.callback(lambda: [future.cancel() for future in pending])
            while True:
                self._check_cancelled()
                executor, lost = threads or self._executor(), list[T]()
                if executor is None:
                    if (task := next(remaining, _DONE)) is _DONE:
                        return
                    yield function(task)
                    continue
                while not lost and len(pending) < 2 * self.count and (task := next(remaining, _DONE)) is not _DONE:
                    try:
                        pending[executor.submit(self._sent(function), task)] = task
                    except BrokenExecutor:
                        lost.append(task)
                if not pending and not lost:
                    return
                done = wait(pending, 0.2, FIRST_COMPLETED).done
                if self._pool and (lost or any(_is_loss(future.exception()) for future in done)):
                    self.stop()  # one death breaks the whole pool, which settles every future
                    done = set(pending)
                for future in done:
                    task = pending.pop(future)
                    if future.cancelled() or _is_loss(future.exception()):
                        lost.append(task)
                    elif isinstance(result := future.result(), Lacks):
                        pending[executor.submit(self._sent(function, result.names), task)] = task
                    else:
                        yield result
                if lost:
                    log.warning("A worker was lost. Its work is done again.")
                for task in lost:
                    yield self._run_alone(function, task)

    def _run_alone[T, R](self, function: Callable[[T], R], task: Any) -> R:
        """Repeats a task whose worker died, noting each row, to tell bad luck from a row that kills workers."""
        trace = self._handle.folder / f"{id(task)}.trace"
        task = task._replace(trace=trace) if hasattr(task, "trace") else task
        culprits: list[str] = []
        for _ in range(5):
            executor = self._executor()
            assert executor is not None
            try:
                future = executor.submit(self._sent(function, None), task)
                while not wait([future], 0.2).done:
                    self._check_cancelled()
                return cast(R, future.result())
            except Exception as error:
                if not _is_loss(error):
                    raise
            self.stop()
            culprits.append(trace.read_text() if trace.exists() else "")
            trace.unlink(missing_ok=True)
            if culprits[-1] and culprits.count(culprits[-1]) > 1:
                raise DataError(
                    f"{culprits[-1]} kills every worker that evaluates it: it crashes native code, or uses up the "
                    "memory. Repair or remove it."
                )
        raise WorkerLostError("Workers keep dying. Look for a lack of memory, and try fewer with num_workers.")

    def start_afresh(self) -> None:
        """Workers that start after this get the job as it is now."""
        self.stop()
        self._exported = False

    def stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.kill()


def _is_loss(error: BaseException | None) -> bool:
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"  # the latter is Dask's
