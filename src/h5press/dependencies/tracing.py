"""Sees what a transform opens, lists, looks for and reads from the environment while it runs.

Python's audit events tell of the first two. For the others, `os.environ` and the likes of `os.stat` are wrapped
during a task.
"""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from typing import Any
from urllib.parse import unquote, urlsplit

from h5press.sources.code import is_project_file

Listener = Callable[[str, str], None]
"""Takes `read`, `write`, `stat`, `list` or `variable`, and a path or a name."""

listeners: dict[int, Listener] = {}
"""By thread, while it is in the user's code."""

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
"""Set in each worker, so they are no inputs."""

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen"})
_BYSTANDERS = (
    *("importlib", "_frozen_importlib", "linecache", "inspect", "logging", "prefect", "distributed", "tornado"),
    *("botocore", "aiobotocore", "google.auth", "azure.identity"),  # credentials are no input
)
_ENVIRONMENT_READERS = ("os", "collections.abc", "posixpath", __name__)
_REAL = {name: getattr(os, name) for name in ("stat", "lstat", "access")}
_RealEnvironment = type(os.environ)
_telling, _lock, _tasks = threading.local(), threading.Lock(), 0


def _is_users(scope: dict[str, Any]) -> bool:
    return scope.get("__name__") == "__main__" or is_project_file(scope.get("__file__"))


def _is_for_a_transform(kind: str, name: str, is_listening: bool) -> bool:
    """A thread that is not listening may be a transform's helper, or have nothing to do with it."""
    frame: Any = sys._getframe(2)
    while frame is not None and not _is_users(frame.f_globals):
        module = str(frame.f_globals.get("__name__"))
        if kind == "variable" and module not in _ENVIRONMENT_READERS and not module.startswith("pydantic_settings"):
            return False  # what a library reads is about how it runs
        if module.startswith(_BYSTANDERS):
            return is_listening and kind == "read" and "importlib" in module and name.endswith(".py")
        if module.startswith(("h5press.packing", "h5press.dependencies")) and module != __name__:
            return is_listening
        frame = frame.f_back
    return True


def _tell(kind: str, name: Any) -> None:
    if not listeners or getattr(_telling, "is_busy", False) or not isinstance(name, str | bytes | os.PathLike):
        return
    _telling.is_busy = True
    try:
        name, own = os.fsdecode(name), listeners.get(threading.get_ident())
        with suppress(ValueError):
            name = source_from_cache(name) if name.endswith(".pyc") else name
        if "\0" not in name and _is_for_a_transform(kind, name, own is not None):
            for listener in [own] if own else list(listeners.values()):
                listener(kind, name)
    finally:
        _telling.is_busy = False


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not listeners or event not in _EVENTS:
        return
    if event == "open":
        flags = arguments[2]
        reads = flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL)
        _tell("read" if reads else "write", arguments[0])
    elif event == "subprocess.Popen":
        for argument in arguments[1] if isinstance(arguments[1], list | tuple) else ():
            with suppress(TypeError):  # a shell is given the whole command as one
                for word in {os.fsdecode(argument), *re.findall(r"[^\s'\"<>|;&=()]+", os.fsdecode(argument))}:
                    _tell("stat", word if os.path.isfile(word) else None)
    elif event == "sqlite3.connect":
        is_uri = isinstance(arguments[0], str) and arguments[0].startswith("file:")
        _tell("read", unquote(urlsplit(arguments[0]).path) if is_uri else arguments[0])
    else:
        _tell("list", arguments[0] or ".")


def _telling_of(real: Callable[..., Any]) -> Callable[..., Any]:
    def look(path: Any, *arguments: Any, **options: Any) -> Any:
        _tell("stat", None if options.get("dir_fd") else path)
        return real(path, *arguments, **options)

    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([look] * (real in able))  # shutil asks these
    return look


class _Environment(_RealEnvironment):  # type: ignore[valid-type, misc]
    def __getitem__(self, name: str) -> Any:
        _tell("variable", name)
        return super().__getitem__(name)


@cache
def _install_hook() -> dict[str, Any]:
    sys.addaudithook(_audit)
    return {name: _telling_of(real) for name, real in _REAL.items()}


@contextmanager
def tracing() -> Iterator[None]:
    global _tasks
    with _lock:
        _tasks += 1
        vars(os).update(_install_hook())
        os.environ.__class__ = _Environment
    try:
        yield
    finally:
        with _lock:
            _tasks -= 1
            if not _tasks:
                vars(os).update(_REAL)
                os.environ.__class__ = _RealEnvironment
