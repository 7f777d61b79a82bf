"""Sees what a transform opens, lists, looks for and reads from the environment while it runs.

Python's audit events tell of the first two. For the others, `os.stat` and `os.environ` are wrapped during a task.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from typing import Any

from h5press.sources.code import is_project_file

Listener = Callable[[str, str], None]
"""Takes `read`, `write`, `stat`, `list` or `variable`, and a path or a name."""

listeners: dict[int, Listener] = {}
"""By thread, while it is in the user's code."""

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen"})
_BYSTANDERS = ("importlib", "_frozen_importlib", "linecache", "inspect", "logging", "prefect", "distributed", "tornado")
_ENVIRONMENT_READERS = ("os", "collections.abc", "posixpath", __name__)
_real_stat, _RealEnvironment = os.stat, type(os.environ)
_telling, _lock, _tasks = threading.local(), threading.Lock(), 0


def _is_users(scope: dict[str, Any]) -> bool:
    return scope.get("__name__") == "__main__" or is_project_file(scope.get("__file__"))


def _is_for_a_transform(kind: str, name: str, is_listening: bool) -> bool:
    """A thread that is not listening may be a transform's helper, or have nothing to do with it."""
    frame: Any = sys._getframe(2)
    while frame is not None and not _is_users(frame.f_globals):
        module = str(frame.f_globals.get("__name__"))
        if kind == "variable" and module not in _ENVIRONMENT_READERS:
            return False  # what a library reads is about how it runs
        if module.startswith(_BYSTANDERS):
            return is_listening and kind == "read" and "importlib" in module and name.endswith(".py")
        if module.startswith("h5press.packing") and module != __name__:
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
            with suppress(TypeError):
                _tell("stat", argument if os.path.isfile(argument) else None)
    else:
        _tell("read" if event == "sqlite3.connect" else "list", arguments[0] or ".")


def _stat(path: Any, **options: Any) -> os.stat_result:
    _tell("stat", None if options.get("dir_fd") else path)
    return _real_stat(path, **options)


class _Environment(_RealEnvironment):  # type: ignore[valid-type, misc]
    def __getitem__(self, name: str) -> Any:
        _tell("variable", name)
        return super().__getitem__(name)


@cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


@contextmanager
def tracing() -> Iterator[None]:
    global _tasks
    with _lock:
        _install_hook()
        _tasks += 1
        os.stat, os.environ.__class__ = _stat, _Environment
    try:
        yield
    finally:
        with _lock:
            _tasks -= 1
            if not _tasks:
                os.stat, os.environ.__class__ = _real_stat, _RealEnvironment
