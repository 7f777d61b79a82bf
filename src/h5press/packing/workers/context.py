"""What a worker needs to know of a job. It travels once, through a file; each task carries only a handle."""

import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

import h5press
from h5press.dependencies.fingerprint import fingerprint
from h5press.errors import H5pressError, RecipeError
from h5press.format.writing.skeleton import Style
from h5press.packing.evaluate.pipeline import Pipeline
from h5press.sources import code
from h5press.sources.base import Source
from h5press.sources.programs import pickle_source
from h5press.storage.index import new_name
from h5press.storage.scratch import here, stand_in_for

_local: dict[Path, dict[str, Any]] = {}
_visiting: dict[Path, dict[str, Any]] = {}
_loading = threading.RLock()


@dataclass
class Context:
    source: Source
    pipeline: Pipeline

    @cached_property
    def style(self) -> Style:
        source, recipe = self.source, self.pipeline.recipe
        storage = fingerprint([recipe.compression, recipe.file_kwds, recipe.col_kwds])[:16]
        return Style(recipe, storage, source.volumes, source.attrs if self.pipeline.is_empty else {}, source.classes)

    def code(self) -> str:
        return fingerprint([type(self.source), self.source.settings(), [s.target for s in self.pipeline.user_steps]])


@dataclass(frozen=True)
class Handle:
    """`folder` belongs to one run. Threads and forked workers find the live context, and others load a copy."""

    folder: Path

    def open(self) -> None:
        _local[self.folder] = {}

    def close(self) -> None:
        _local.pop(self.folder, None)

    @property
    def cache(self) -> dict[str, Any]:
        """For what this process keeps between the run's tasks. A long-lived worker keeps that of two runs."""
        if self.folder in _local:
            return _local[self.folder]
        with _loading:
            if self.folder not in _visiting:
                if not here(self.folder).is_dir():
                    raise RecipeError(
                        f"A worker on {socket.gethostname()} cannot see {self.folder.parent.parent}. "
                        "Every worker needs the output's folder, at the same path, unless the output is a folder pack "
                        "in a bucket."
                    )
                for older in list(_visiting)[:-1]:
                    del _visiting[older]
            return _visiting.setdefault(self.folder, {})

    def export(self, compare_code: bool) -> None:
        context = self.context()
        try:
            payload = pickle_source(context.source), cloudpickle.dumps(context.pipeline)
        except Exception as error:
            raise RecipeError(
                f"The dataset or transform cannot be pickled for the workers ({code.describe_error(error)}). "
                "Open files and connections on first use, or pass num_workers=0."
            ) from error
        expected = context.code() if compare_code else None
        header = h5press.__version__, [os.path.abspath(path) for path in sys.path], context.source.origin, expected
        (self.folder / "context").write_bytes(pickle.dumps((*header, *payload)))

    def shared_names(self) -> list[str]:
        """The files that tasks read. Those that they write have a suffix."""
        return [path.name for path in self.folder.iterdir() if not path.suffix]

    def context(self) -> Context:
        cache = self.cache
        if "context" not in cache:
            with _loading:
                if "context" not in cache:
                    cache["context"] = self._load()
        return cache["context"]  # type: ignore[no-any-return]

    def _load(self) -> Context:
        version, search_path, origin, expected, source, pipeline = pickle.loads(
            here(self.folder / "context").read_bytes()
        )
        other_code = f"A worker on {socket.gethostname()} has other code than the process that runs the job"
        advice = (
            "Install the same code and libraries on every worker, and restart those that have imported an older one."
        )
        if version != h5press.__version__:
            raise RecipeError(f"{other_code}: h5press {h5press.__version__}, not {version}. {advice}")
        sys.path += [path for path in search_path if path not in sys.path]
        code.forget_loaded()
        try:
            if origin:
                code.load(*origin[:2])
            context = Context(pickle.loads(source), pickle.loads(pipeline))
        except (ImportError, AttributeError) as error:
            if isinstance(error, H5pressError):
                raise
            raise RecipeError(f"{other_code}: {code.describe_error(error)}. {advice}") from error
        if expected is not None and context.code() != expected:
            raise RecipeError(f"{other_code}: the transform, or a library that it uses, differs. {advice}")
        return context


class Shared[T]:
    """A large value that all tasks of a stage need. It reaches a cluster's workers once, through a file."""

    def __init__(self, handle: Handle, value: T, is_remote: bool) -> None:
        self._handle, self._name = handle, new_name()
        handle.cache[self._name] = value
        if is_remote:
            (handle.folder / self._name).write_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def get(self) -> T:
        cache = self._handle.cache
        with _loading:
            if self._name not in cache:
                cache[self._name] = pickle.loads(here(self._handle.folder / self._name).read_bytes())
        value: T = cache[self._name]
        return value


def check_worker(handle: Handle) -> None:
    handle.context()


class Lacks(NamedTuple):
    names: list[str]


def visit[T](handle: Handle, files: dict[str, bytes | None], function: Callable[..., T], *arguments: Any) -> T | Lacks:
    """Runs a task on a worker that may share no disk with the job. Each file is sent once the worker has asked."""
    with _loading:
        stand_in_for(handle.folder)
        lacking = {name: data for name, data in files.items() if not here(handle.folder / name).exists()}
        if None in lacking.values():
            return Lacks(list(lacking))
        for name, data in lacking.items():
            here(handle.folder / name).write_bytes(data or b"")
    return function(*arguments)
