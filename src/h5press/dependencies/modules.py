"""The modules that code relies on: the user's own by their source, and libraries by their versions."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from h5press.sources.code import is_project_file


@cache
def _distributions() -> Any:
    return metadata.packages_distributions()


@cache
def _library_version(package: str) -> str:
    if package in sys.stdlib_module_names:
        return ""
    try:
        return metadata.version({"PIL": "pillow", "sklearn": "scikit-learn"}.get(package, package))
    except metadata.PackageNotFoundError, ValueError:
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


def absolute_name(name: str, level: int, package: str | None) -> str:
    """Empty for a relative import that cannot work."""
    with suppress(ImportError):
        return resolve_name("." * level + name, package)
    return ""


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (base := absolute_name(node.module or "", node.level, package)):
            yield from (f"{base}.{alias.name}" for alias in node.names)


def is_own_module(name: str) -> bool:
    files = map(_module_file, _with_parents(name))
    is_own = name.partition(".")[0] not in sys.stdlib_module_names and all(not f or is_project_file(f) for f in files)
    return name == "__main__" or is_own


def describe_modules(names: Iterable[str]) -> list[tuple[str, str]]:
    """With all that the user's own import, directly or not."""
    found: dict[str, str] = {}
    waiting = [name for name in names if name != "__main__"]  # a script also holds code that packing never runs
    while waiting:
        for part in _with_parents(waiting.pop()):
            path = _module_file(part)
            if part not in found:
                found[part] = "" if "." in part or is_project_file(path) else _library_version(part)
                if path and is_project_file(path) and os.path.isfile(path):
                    source = Path(path).read_bytes()
                    found[part] = hashlib.sha256(source).hexdigest()
                    waiting += _imported_names(source, part if "__init__" in path else part.rpartition(".")[0])
            if path and not is_project_file(path):
                break
    return sorted(pair for pair in found.items() if pair[1])
