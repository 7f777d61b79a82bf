"""Fingerprints of code and of files. They hold no addresses or hash seeds, so a new process computes the same ones."""

import ast
import dis
import hashlib
import os
import sys
import time
import types
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128

from h5press.errors import is_machine_fault
from h5press.format.values import is_tensor, to_typed
from h5press.sources.code import is_project_file
from h5press.sources.folders import list_files

_ATOMS = (str, bytes, int, float, complex, bool, type(None), type(...))
_COARSEST_CLOCK_NS = 2_000_000_000


def stamp_files(seed: int, paths: Sequence[str]) -> tuple[int, bool]:
    """A hash of the files' size, mtime and ctime, and whether they are old enough for it to be trusted.

    A file that has only just been written can be written again within the same tick of the file system's clock.
    """
    try:
        statuses = [(found.st_size, found.st_mtime_ns, found.st_ctime_ns) for found in map(os.stat, paths)]
    except OSError as error:
        if is_machine_fault(error):
            raise
        return 0, False
    newest = max([status[2] for status in statuses], default=0)
    tick = _COARSEST_CLOCK_NS if newest % 1_000_000 == 0 else 20_000_000
    return xxh3_64_intdigest(repr(statuses).encode(), seed), time.time_ns() - newest > tick


def hash_files(seed: int, paths: Sequence[str]) -> int:
    """0, which matches nothing, if a file cannot be read."""
    hasher = xxh3_64(seed=seed)
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                while block := file.read(1 << 18):
                    hasher.update(block)
                hasher.update(file.tell().to_bytes(8))
    except OSError as error:
        if is_machine_fault(error):
            raise
        return 0
    return hasher.intdigest()


def hash_dependency(path: str) -> list[tuple[str, int]]:
    os.stat(path)  # a mistyped path would never change
    names = list_files(path, None) if os.path.isdir(path) else [""]
    return [(name, hash_files(0, [os.path.join(path, name) if name else path])) for name in names]


@cache
def _distributions() -> Any:
    return metadata.packages_distributions()


@cache
def _library_version(package: str) -> str:
    if package in sys.stdlib_module_names:
        return ""
    try:
        return metadata.version({"PIL": "pillow", "sklearn": "scikit-learn"}.get(package, package))
    except (metadata.PackageNotFoundError, ValueError):
        return ",".join(map(metadata.version, sorted(_distributions().get(package, ()))))


def _module_file(name: str) -> str | None:
    """Without importing it: the answer must not depend on what has run so far."""
    if (module := sys.modules.get(name)) is not None:
        return vars(module).get("__file__")
    path, spec = None, None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, path)
        if spec is None:
            return None
        path = list(getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations) or ())
    return spec.origin if spec else None


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


class _Walk:
    """Hashes a value, the code that it reaches, the project's modules that this code imports, and library versions."""

    def __init__(self) -> None:
        self.hasher = xxh3_128()
        self.modules: dict[str, str] = {}
        self._visited: dict[int, tuple[int, Any]] = {}

    def text(self, value: Any) -> None:
        self.hasher.update(f"{value!a};".encode())

    def module(self, name: str) -> bool:
        """Notes a module, and says whether it is the user's own."""
        if name == "__main__":
            return True  # a script or notebook also holds code that has nothing to do with packing
        for part in _with_parents(name):
            path = _module_file(part)
            is_own = not path or is_project_file(path)
            if part not in self.modules:
                self.modules[part] = "" if "." in part or is_project_file(path) else _library_version(part)
                if path and is_project_file(path) and os.path.isfile(path):
                    source = Path(path).read_bytes()
                    self.modules[part] = hashlib.sha256(source).hexdigest()
                    for imported in _imported_names(source, part if "__init__" in path else part.rpartition(".")[0]):
                        self.module(imported)
            if not is_own:
                break
        return is_own and name.partition(".")[0] not in sys.stdlib_module_names

    def add(self, value: Any, depth: int = 0) -> None:
        if type(value) in _ATOMS or isinstance(value, os.PathLike):
            return self.text(value)
        if isinstance(value, tuple) and depth < 100:
            self.text(len(value))
            for item in value:
                self.add(item, depth + 1)
            return None
        if id(value) in self._visited or depth >= 100:
            return self.text(self._visited.get(id(value), (-1,))[0])
        self._visited[id(value)] = len(self._visited), value
        self.text(type(value).__name__)
        self.add(self._parts(value), depth + 1)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return value.__name__, self.module(value.__name__)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            own = self.module(value.__module__)
            members = {
                k: v for k, v in vars(value).items() if own and (callable(v) or not k.startswith(("__", "_abc")))
            }
            return value.__qualname__, value.__bases__ if own else (), tuple(sorted(members.items()))
        if isinstance(value, staticmethod | classmethod | property):
            return value.fget if isinstance(value, property) else value.__func__
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, set | frozenset):
            return tuple(sorted(map(fingerprint, value)))
        if type(value) in (list, dict):
            return tuple(value.items() if isinstance(value, dict) else value)
        try:
            if is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
                typed = to_typed(value)
                return typed.type.dtype, typed.array.shape, xxh3_128(typed.array.reshape(-1).data).digest()
            # As pickle sees it, less the order of sets and the identity of strings.
            reduced = value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return (
                    reduced,
                    self.module(getattr(value, "__module__", None) or "builtins"),
                    getattr(value, "__wrapped__", 0),
                )
            return type(value), *(tuple(part) if isinstance(part, Iterator) else part for part in reduced)
        except Exception:
            return (type(value),)  # a lock or an open file: the spot checks are the guard here

    def _function_parts(self, function: types.FunctionType) -> Any:
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:
                cells.append(None)
        if not self.module(function.__globals__.get("__name__") or "__main__"):
            return function.__qualname__, tuple(filter(callable, cells))  # a library's decorator may wrap user code
        instructions = [step for code in _nested_code(function.__code__) for step in dis.get_instructions(code)]
        base = ""
        for step in instructions:
            base = step.argval if step.opname == "IMPORT_NAME" else base
            if base and step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                self.module(base if step.opname == "IMPORT_NAME" else f"{base}.{step.argval}")
        names = sorted({step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        used = [
            (name, function.__globals__[name]) for name in names if name in function.__globals__ and name[:2] != "__"
        ]
        # What runs is a helper module as it is in memory, which may differ from its file.
        attributes = sorted({step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD")})
        modules = [found for found in (*cells, *(found for _, found in used)) if isinstance(found, types.ModuleType)]
        for module in modules:  # it grows, with the submodules that are found
            own = {name: vars(module)[name] for name in attributes if name in vars(module) and name[:2] != "__"}
            if self.module(module.__name__):
                used += own.items()
                modules += [
                    found for found in own.values() if isinstance(found, types.ModuleType) and found not in modules
                ]
        return function.__code__, function.__defaults__, function.__kwdefaults__, tuple(cells), tuple(used)


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def fingerprint(value: Any) -> str:
    walk = _Walk()
    walk.add(value)
    walk.text(sorted(found for found in walk.modules.items() if found[1]))
    return walk.hasher.hexdigest()
