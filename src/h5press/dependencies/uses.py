"""The files and environment variables that a transform has used, and whether they are still as they were."""

import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from h5press.dependencies.files import Touched, hash_files
from h5press.sources.base import shown_path
from h5press.sources.inputs import stamp_files
from h5press.storage.index import Index, is_live, name_under
from h5press.storage.remote.urls import Place, Url, remove
from h5press.storage.scratch import here

Mark = list[int]
"""A file's stamp and the hash of its content. Either is 0 where it is not known, and 0 matches nothing."""

ABSENT: Mark = [1, 1]
MOST_HASHED_BYTES = 1 << 30


def mark_file(path: str, most_hashed: int = MOST_HASHED_BYTES) -> Mark:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return ABSENT
    if not stat.S_ISREG(status.st_mode):
        return ABSENT
    stamp, is_trusted = stamp_files([path])
    return [stamp * is_trusted, hash_files([path]) if status.st_size <= most_hashed or not is_trusted else 0]


def mark_folder(path: str, output: str) -> int:
    """A hash of the names in it, other than hidden ones and the pack's own."""
    with suppress(OSError):
        names = sorted(name for name in os.listdir(path) if name[0] != "." and os.path.join(path, name) != output)
        return xxh3_64_intdigest(os.fsencode("/".join(names)))
    return 1


def mark_variable(name: str, value: str | None) -> str:
    """Slow to compute, since it is kept in the pack and the value may be a password."""
    if value is None:
        return ""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), 20_000, 6).hex()


def _same_file(mark: Mark, other: Mark) -> bool:
    return any(mine == theirs != 0 for mine, theirs in zip(mark, other))


@dataclass
class Uses:
    """`files` are inputs of every row. `own` has, by the hash of an input's key, those that its cells name.

    `written` are those that it wrote without having read them, such as a log, and are no inputs.
    `state` says why rows depend on each other, and `primed` that they depend on the first.
    """

    files: dict[str, Mark] = field(default_factory=dict)
    own: dict[str, dict[str, Mark]] = field(default_factory=dict)
    folders: dict[str, int] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    written: dict[str, bool] = field(default_factory=dict)
    state: str = ""
    primed: bool = False

    @staticmethod
    def named_by(texts: Iterable[str], folders: Iterable[str], is_ours: Callable[[str], bool]) -> Uses:
        """What code and arguments name. A relative path may start at the working directory, or beside the code."""
        uses = Uses()
        for text in sorted(texts):
            if text in os.environ and re.fullmatch(r"[A-Za-z]\w+", text):
                uses.variables[text] = mark_variable(text, os.environ[text])
            for path in {os.path.join(folder, os.path.expanduser(text)) for folder in folders if "\0" not in text}:
                if os.path.isfile(path) and not is_ours(path := os.path.abspath(path)):
                    uses.files[path] = [0, 0]
        return uses

    def add(self, other: Uses) -> None:
        """What two processes saw differently has changed during the run, and will count as changed in the next."""
        for path, mark in other.files.items():
            known = self.files.setdefault(path, mark)
            self.files[path] = mark if known == mark or _same_file(known, mark) else [0, 0]
        for path, names in other.folders.items():
            self.folders[path] = names if self.folders.get(path, names) == names else 0
        for name, value in other.variables.items():
            self.variables[name] = value if self.variables.get(name, value) == value else "?"
        for key, files in other.own.items():
            self.own[key] = files | self.own.get(key, {})
        self.written |= other.written
        self.state, self.primed = self.state or other.state, self.primed or other.primed

    def change(self, touched: Touched, output: str) -> str | None:
        """Why no row that was made with these can be kept."""
        if self.state:
            return self.state
        for name, value in self.variables.items():
            if mark_variable(name, os.environ.get(name)) != value:
                return f"the environment variable {name} has changed"
        read = ((path, mark) for path, mark in self.files.items() if path not in self.written)
        changed = (path for path, mark in read if not _is_as_marked(path, mark, touched))
        changed_folders = (path for path, names in self.folders.items() if mark_folder(path, output) != names)
        path = next(changed, None) or next(changed_folders, None)
        return path and f"{shown_path(path)}, which the transform reads, has changed"

    def news(self, earlier: Uses) -> str | None:
        """Why rows that were made with `earlier` may have been made of something else."""
        for path in sorted(self.files.keys() - earlier.files.keys() - earlier.written.keys()):
            if self.files[path] != ABSENT and path not in self.written:
                return f"the transform now uses {shown_path(path)}"
        for name in sorted(self.variables.keys() - earlier.variables.keys()):
            if self.variables[name]:
                return f"the environment variable {name} has been set"
        return None

    def drop_stale_inputs(self, touched: Touched) -> list[int]:
        """The keys of the inputs whose own files have changed. They are forgotten here."""
        stale = [
            key for key, files in self.own.items() if not all(_is_as_marked(*pair, touched) for pair in files.items())
        ]
        for key in stale:
            del self.own[key]
        return list(map(int, stale))

    def with_paths(self, convert: Callable[[str], str]) -> Uses:
        def converted(by_path: dict[str, Any]) -> dict[str, Any]:
            return {convert(path): value for path, value in sorted(by_path.items())}

        own = {key: converted(files) for key, files in self.own.items()}
        paths = converted(self.files), own, converted(self.folders)
        return Uses(*paths, self.variables, converted(self.written), self.state, self.primed)

    def without_stamps(self) -> Any:
        """For comparing."""
        marked = {"": self.files, **self.own}.items()
        contents = {key: {path: mark[1] or mark[0] for path, mark in files.items()} for key, files in marked}
        return contents, self.folders, self.variables, self.written, self.state, self.primed


def _is_as_marked(path: str, mark: Mark, touched: Touched) -> bool:
    if mark == ABSENT:
        return not os.path.exists(path)
    return stamp_files([path]) == (mark[0], True) or (bool(mark[1]) and touched.content(path) == mark[1])


class Journal:
    """What the processes of a run have used. Each writes its part before the rows, so a resumed run has it too."""

    def __init__(self, folder: Place, rule: str, index: Index) -> None:
        self._folder, self._rule, self._index = folder, rule, index
        self._ignored: set[Place] = set()

    def write(self, uses: Uses) -> None:
        if uses != Uses():
            name = f"{name_under(self._index.number)}-{self._rule}-{time.time_ns():020}.uses"
            folder = here(self._folder) if isinstance(self._folder, Path) else self._folder
            (folder / name).write_bytes(json.dumps(vars(uses)).encode())

    def read(self) -> Uses:
        uses, found = Uses(), set[Place](self._folder.glob(f"*-{self._rule}-*.uses")) - self._ignored
        for path in sorted(found, key=lambda path: path.name.rpartition("-")[2]):
            with suppress(ValueError):  # cut short, so its rows were not written
                if is_live(path.name, self._index):
                    uses.add(Uses(**json.loads(path.read_bytes())))
        return uses

    def clear(self) -> None:
        """In a bucket, what is there may belong to a run that is still going."""
        if isinstance(self._folder, Url):
            self._ignored.update(self._folder.glob("*.uses"))
        else:
            remove(list(self._folder.glob("*.uses")))
