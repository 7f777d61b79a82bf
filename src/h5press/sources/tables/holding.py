"""Holds a table's parsed columns until they are packed: in memory while they are few, and else in a scratch file."""

import os
import pickle
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from h5press.storage.files import read_exactly, write_exactly
from h5press.storage.index import new_name
from h5press.storage.scratch import here

HELD_BYTES = 320 << 20
_ALIGNMENT = 64
_lock = threading.RLock()


class _Pickled(bytes):
    """Python's values take several times the room."""


class _Stored(NamedTuple):
    """A pickle and its buffers, which lie at these ranges of a file."""

    path: Path
    ranges: list[tuple[int, int]]


class Holding:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._held_bytes = scratch, 0
        self._held: dict[Hashable, Any] = {}
        self._stored: dict[Hashable, _Stored] = {}
        self._file: tuple[int, Path, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads all from the file, and has a file of its own for what it adds."""
        for key in self._held.keys() - self._stored.keys():
            self._store(key, self._held[key])
        return {**vars(self), "_held": {}, "_held_bytes": 0, "_file": None}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held or key in self._stored

    def put(self, key: Hashable, value: Any, is_in_memory: bool = False) -> None:
        """What `is_in_memory` anyway costs nothing to hold."""
        if not is_in_memory and not hasattr(value, "nbytes"):
            value = _Pickled(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        size = 0 if is_in_memory else len(value) if isinstance(value, _Pickled) else value.nbytes
        if self._held_bytes + size > HELD_BYTES:
            return self._store(key, value)
        self._held[key] = value
        self._held_bytes += size

    def _store(self, key: Hashable, value: Any) -> None:
        if isinstance(value, pa.Array) and value.get_total_buffer_size() > 2 * value.nbytes:
            value = pa.concat_arrays([value])  # a slice would take all that it is cut from with it
        buffers: list[pickle.PickleBuffer] = []
        head = value if isinstance(value, _Pickled) else pickle.dumps(value, 5, buffer_callback=buffers.append)
        parts, ranges = [np.frombuffer(part, np.uint8) for part in (memoryview(head), *(b.raw() for b in buffers))], []
        with _lock:
            process, path, end = self._file or (0, Path(), 0)
            if process != os.getpid():
                path, end = self._scratch / new_name(), 0
            for part in parts:
                ranges.append((end, end + len(part)))
                end += -(-len(part) // _ALIGNMENT) * _ALIGNMENT
            self._file = os.getpid(), path, end
        with open(os.open(here(path), os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
            for (start, _), part in zip(ranges, parts):
                write_exactly(file.fileno(), start, part)
        self._stored[key] = _Stored(path, [span if span[1] > span[0] else ranges[0][:1] * 2 for span in ranges])

    def get(self, key: Hashable) -> Any:
        if key in self._held:
            value = self._held[key]
            return pickle.loads(value) if isinstance(value, _Pickled) else value
        path, ranges = self._stored[key]
        first, last = ranges[0][0], max(stop for _, stop in ranges)
        with here(path).open("rb", buffering=0) as file:
            data = read_exactly(file.fileno(), first, last - first, path).data
        head, *buffers = (data[start - first : stop - first] for start, stop in ranges)
        return pickle.loads(head, buffers=buffers)
