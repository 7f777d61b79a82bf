"""Watches the transforms in one process: what they use, and whether they change as rows pass."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import GeneratorType
from typing import Any

from h5press.dependencies.fingerprint import Walk
from h5press.dependencies.tracing import THREAD_LIMITS, listeners
from h5press.dependencies.uses import (
    ABSENT,
    MOST_HASHED_BYTES,
    Journal,
    Mark,
    Uses,
    mark_file,
    mark_folder,
    mark_variable,
)
from h5press.sources.code import is_project_file
from h5press.storage import cache
from h5press.storage.files import beside

SEVERAL: tuple[type, ...] = (GeneratorType, map, filter, type(iter([])))
"""What a transform returns to give several rows."""

_MOST_HASHED_UNOPENED_BYTES = 16 << 20
CHECK_SPACING = 20
"""How many times longer than a look at the state the work between two looks should be."""


def is_no_input(path: str, output: str) -> bool:
    """Libraries count by their versions."""
    is_ours = path == output or path.startswith((str(beside(output, "")), f"{output}/")) or cache.holds(path)
    is_the_systems = path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")
    return is_ours or is_the_systems or not is_project_file(path)


def describe_state(name: str, what: str = "") -> str:
    return f"`{name}` holds a {what}" if what else f"`{name}` changes as rows pass"


class _State:
    """Of one transform. What its first call loads is not state, unless that could be taken from the first row."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._variables = Walk(function, whole=False).variables
        self._cached: dict[int, tuple[Any, str]] = {}
        self.flags: list[tuple[Callable[[], Any], Any]] = []
        self.calls = self.checked_calls = 0
        self.primed: dict[str, str] = {}
        self.has_loaded = False

    def has_flipped(self) -> bool:
        """A flag may be set and cleared again between two checks, so it is looked at after each call."""
        return any(type(now := read()) is not type(was) or (now is not was and now != was) for read, was in self.flags)

    def check(self, has_read_files: bool) -> str:
        walk, is_first = Walk(self._function, whole=False), not self.checked_calls
        changed = [name for name, value in walk.variables.items() if self._variables.get(name) != value]
        filled = [name for name in changed if name in self._variables and name in walk.holding_one_value]
        self._variables, self.flags, self.checked_calls = walk.variables, walk.flags, self.calls
        before, self._cached = self._cached, {id(v): (v, Walk(v, whole=False).own_digest) for _, v in walk.cached}
        for name, value in walk.cached:
            if id(value) in before and before[id(value)][1] != self._cached[id(value)][1]:
                return describe_state(name)
        for name, what in walk.streams.items():
            return describe_state(name, what)
        if not is_first:
            return describe_state(changed[0]) if changed else ""
        self.has_loaded = bool(changed)
        is_loaded = has_read_files or walk.holding_objects.intersection(changed)
        self.primed = {name: walk.variables[name] for name in (filled if is_loaded else changed)}
        return ""


class Watch:
    """`state` says why the transforms' rows depend on each other, once that has been seen."""

    def __init__(self, journal: Journal, output: str, has_keys: bool) -> None:
        """Without keys no row is ever reused in an update, so files are not hashed."""
        self._journal, self._output, self._has_keys = journal, output, has_keys
        self._checked_at = 0.0
        self._lock = threading.RLock()
        self._states: dict[str, _State] = {}
        self._marks: dict[str, Mark] = {}
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._written: set[str] = set()
        self._unwritten = Uses()
        self.uses = Uses()
        """All that this process has seen, but for the files of single rows."""
        self.state = ""
        self.seconds = 0.0

    @property
    def has_been_called(self) -> bool:
        return any(state.calls for state in self._states.values())

    @property
    def has_loaded(self) -> bool:
        return any(state.has_loaded for state in self._states.values())

    @property
    def primed(self) -> dict[str, str]:
        return {name: value for state in self._states.values() for name, value in state.primed.items()}

    def build(self, build: Callable[[], Any]) -> Any:
        opened: list[str] = []
        listeners[threading.get_ident()] = self._listener(opened)
        try:
            return build()
        finally:
            del listeners[threading.get_ident()]
            self._attribute(opened, None, ())

    def watched(self, step: str, function: Any) -> Callable[[Any, Sequence[int]], Any]:
        """The function of a row or batch, and of the keys of the inputs that it is made of."""
        with self._lock:
            state = self._states[step] = self._states.get(step) or _State(function)
        opened: list[str] = []
        thread, listener = threading.get_ident(), self._listener(opened)

        def call(given: Any, keys: Sequence[int]) -> Any:
            cells = given.copy() if type(given) is dict else given
            listeners[thread] = listener
            try:
                result = function(given)
            except BaseException:
                finish(cells, keys, failed=True)
                raise
            finally:
                del listeners[thread]
            if type(result) in SEVERAL:
                return lazily(result, cells, keys)
            if opened or self._by_name or state.calls < 2 or (state.flags and not self.state and state.has_flipped()):
                finish(cells, keys)
            else:
                state.calls += 1
            return result

        def lazily(rows: Iterator[Any], cells: Any, keys: Sequence[int]) -> Iterator[Any]:
            try:
                listeners[thread] = listener
                for row in rows:
                    del listeners[thread]
                    yield row
                    listeners[thread] = listener
            finally:
                listeners.pop(thread, None)
                finish(cells, keys)

        def finish(cells: Any, keys: Sequence[int], failed: bool = False) -> None:
            """A file that a failed call did not find is why it failed, and no input of the other rows."""
            state.calls += not failed or state.calls > 0
            has_read_files = bool(opened)
            self._attribute([path for path in opened if not failed or self._marks[path] != ABSENT], cells, keys)
            opened.clear()
            if state.calls <= 2 or state.has_flipped():
                self._check(state, has_read_files)

        return call

    def _listener(self, opened: list[str]) -> Callable[[str, str], None]:
        def listen(kind: str, name: str) -> None:
            if kind == "variable":
                if name not in self.uses.variables and name not in (*THREAD_LIMITS, "TOKENIZERS_PARALLELISM"):
                    self._note(Uses(variables={name: mark_variable(name, os.environ.get(name))}))
                return
            path = os.path.abspath(name)
            if path in self._written or is_no_input(path, self._output):
                return
            if kind == "list":
                if path not in self.uses.folders:
                    self._note(Uses(folders={path: mark_folder(path, self._output)}))
            elif kind == "write":
                if self._marks.get(path, ABSENT) == ABSENT:
                    self._written.add(path)
                    self._note(Uses(written={path: True}))
            else:
                most = self._has_keys * (MOST_HASHED_BYTES if kind == "read" else _MOST_HASHED_UNOPENED_BYTES)
                if path not in self._marks or (kind == "read" and self._has_keys and not self._marks[path][1]):
                    self._marks[path] = mark_file(path, most)
                opened.append(path)

        return listen

    def _note(self, uses: Uses) -> None:
        with self._lock:
            self._unwritten.add(uses)
            self.uses.add(Uses(uses.files, {}, uses.folders, uses.variables))

    def _attribute(self, opened: list[str], cells: Any, keys: Sequence[int]) -> None:
        """A file that a row's cells name is that row's input, also if a cache has saved it from being opened."""
        opened = [path for path in opened if self._is_input(path)]
        for path in opened if keys else ():
            self._by_name[os.path.basename(path)].add(path)
        own = {}
        for text in _texts_in(cells) if keys else ():
            for path in self._by_name.get(text.rpartition("/")[2], ()):
                if path == os.path.abspath(text) or path.endswith(f"/{os.path.normpath(text)}"):
                    own[path] = self._marks[path]
        shared = {path: self._marks[path] for path in opened if path not in own and path not in self.uses.files}
        for path in opened:
            if path not in own and keys:
                self._by_name[os.path.basename(path)].discard(path)
        by_key = dict.fromkeys(map(str, keys), own) if own and self._has_keys else {}
        if by_key or shared:
            self._note(Uses(shared, by_key))

    def _is_input(self, path: str) -> bool:
        """Not a folder, and not a file that the call made, or removed when it was done."""
        return not os.path.exists(path) if self._marks[path] == ABSENT else os.path.exists(path)

    def _check(self, state: _State, has_read_files: bool = False) -> None:
        if self.state or state.calls == state.checked_calls:
            return
        began = time.perf_counter()
        with self._lock:
            self.state = self.state or state.check(has_read_files)
        self._checked_at = time.perf_counter()
        self.seconds = self._checked_at - began

    def settle(self, is_last: bool) -> None:
        """Before rows are saved. Within a task, the state is looked at only as often as that costs little."""
        if is_last or time.perf_counter() - self._checked_at > CHECK_SPACING * self.seconds:
            for state in list(self._states.values()):
                self._check(state)
        with self._lock:
            uses, self._unwritten = self._unwritten, Uses()
            uses.state, uses.primed = self.state, bool(self.primed)
            self._journal.write(uses)

    def not_used_again(self, earlier: Uses) -> Uses:
        """What an earlier run in this process loaded may still be in memory, and is then not opened again."""
        files = {path: mark for path, mark in earlier.files.items() if path not in self._marks and os.path.exists(path)}
        variables = {name: value for name, value in earlier.variables.items() if name not in self.uses.variables}
        return Uses(files, variables=variables, primed=earlier.primed)


def _texts_in(cells: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(cells, str | os.PathLike):
        if len(text := os.fsdecode(cells)) < 4096 and "\0" not in text:
            yield text.strip()
    elif isinstance(cells, Mapping | list | tuple) and depth < 4:
        is_numbers = isinstance(cells, list) and cells[:1] and isinstance(cells[0], int | float)
        for value in cells.values() if isinstance(cells, Mapping) else () if is_numbers else cells:
            yield from _texts_in(value, depth + 1)
