"""Local worker processes: how they start, and how they end with their parent."""

import fcntl
import gc
import multiprocessing
import os
import secrets
import signal
import stat
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, cast

from threadpoolctl import ThreadpoolController, threadpool_limits

from h5press.dependencies.tracing import THREAD_LIMITS
from h5press.sources.seeding import seed_everything

_OMP_PAUSE_SOFT = 1


def can_fork() -> bool:
    torch = sys.modules.get("torch")
    if sys.platform != "linux" or (torch and torch.cuda.is_initialized()):
        return False
    return all(hasattr(runtime, "omp_pause_resource_all") or "torch" in path for path, runtime in _gnu_openmp().items())


def _gnu_openmp() -> dict[str, Any]:
    """A forked child would wait for ever for the threads that these libraries had started in its parent."""
    return {found.filepath: found.dynlib for found in ThreadpoolController().select(prefix="libgomp").lib_controllers}


def _stop_openmp_threads() -> None:
    for runtime in _gnu_openmp().values():
        with suppress(AttributeError):
            runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def loky_context() -> Any:
    """It also makes "loky" a start method of `multiprocessing`, and gives its processes the `kill` that they lack."""
    from loky.backend import get_context, popen_loky_posix

    popen_loky_posix.Popen.kill = _kill
    return get_context("loky")


def _kill(popen: Any) -> None:
    if popen.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(popen.pid, signal.SIGKILL)


class _RecordingContext:
    """A multiprocessing context that remembers its processes, which the executor offers no way to kill."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.processes: list[Any] = []

    def Process(self, *args: Any, **options: Any) -> Any:
        self.processes.append(self._context.Process(*args, **options))
        return self.processes[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class ProcessPool(ProcessPoolExecutor):
    """Forked, or started through loky, which does not run the user's `__main__` again."""

    def __init__(self, count: int, fork: bool, threads_each: int = 1) -> None:
        if fork:
            _stop_openmp_threads()
        self._recorder = _RecordingContext(multiprocessing.get_context("fork") if fork else loky_context())
        super().__init__(count, cast(Any, self._recorder), _start_worker, (os.getpid(), fork, threads_each))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads; ours are idle, as DataLoader's are
            for _ in range(count):
                self.submit(_warm_up)

    def kill(self) -> None:
        for process in self._recorder.processes:
            if process.is_alive():
                process.kill()
        self.shutdown(cancel_futures=True)


def _warm_up() -> None:
    import h5press.packing.evaluate.task  # noqa: F401


def _start_worker(parent: int, forked: bool, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, args=(parent,), daemon=True).start()
    if forked:
        gc.freeze()  # a collection would touch, and so copy, every object of the parent
        _reopen_files()
    seed_everything(secrets.randbits(64))
    for name in THREAD_LIMITS:
        os.environ[name] = str(threads)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)  # a forked child would wait forever for its parent's threads
    threadpool_limits(threads)


def exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _reopen_files() -> None:
    """Forked processes share the position in each open file, so a dataset that seeks and reads would mix up rows."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
                own = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)
