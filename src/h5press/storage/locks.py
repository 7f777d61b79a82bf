"""One writer at a time for each output."""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from h5press.storage.files import beside

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 5, 300
_thread_locks: dict[Path, threading.Lock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


@contextmanager
def locked(output: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Queues for the right to write `output`, calling `waiting` now and then.

    A POSIX lock dies with its holder and is not inherited by a fork, but it does not tell threads apart.
    """
    path = beside(output, "lock")
    thread_lock = _thread_locks.setdefault(path, threading.Lock())
    with ExitStack() as held:
        while not thread_lock.acquire(timeout=0.1):
            waiting()
        held.callback(thread_lock.release)
        while not _try_lock(path, held):
            waiting()
            time.sleep(0.1)
        held.callback(path.unlink, missing_ok=True)
        yield


def _try_lock(path: Path, held: ExitStack) -> bool:
    with ExitStack() as opened:
        path.parent.mkdir(parents=True, exist_ok=True)  # the last holder removes a folder that it made for nothing
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        opened.callback(os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return False  # the last holder has removed this one
        except BlockingIOError, PermissionError, FileNotFoundError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return _try_claim(path.with_suffix(".claim"), held)
        held.push(opened.pop_all())
        return True


def _try_claim(path: Path, held: ExitStack) -> bool:
    """For a file system without locks: a file that only one can create, which its holder keeps touching."""
    try:
        with path.open("x") as file:
            file.write(f"{socket.gethostname()} {os.getpid()}")
    except FileExistsError:
        with suppress(FileNotFoundError):
            if _is_abandoned(path):
                path.unlink()
        return False
    released = threading.Event()

    def keep_touching() -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=keep_touching, daemon=True).start()
    held.callback(path.unlink, missing_ok=True)
    held.callback(released.set)
    return True


def _is_abandoned(claim: Path) -> bool:
    host, _, process = claim.read_text().rpartition(" ")
    if host == socket.gethostname():
        try:
            os.kill(int(process), 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return time.time() - claim.stat().st_mtime > _SILENCE_SECONDS
