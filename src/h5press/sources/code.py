"""Loads the user's `file.py:name` or `module:name`, and carries what it made to other processes."""

import importlib
import os
import sys
import sysconfig
import traceback
from functools import cache, lru_cache, reduce
from pathlib import Path
from typing import Any

import h5press
from h5press.errors import H5pressError, RecipeError, is_passing
from h5press.recipe import is_code, suggest

_loaded: set[str] = set()


@cache
def _library_folders() -> tuple[str, ...]:
    own = os.path.dirname(h5press.__file__)
    return tuple(os.path.realpath(folder) + os.sep for folder in (sysconfig.get_path("stdlib"), own))


@lru_cache(4096)
def is_project_file(path: str | None) -> bool:
    """Whether a module's file is the user's own code, and not part of an installed library."""
    if not path or not os.path.isabs(path) or "site-packages" in path or "dist-packages" in path:
        return False
    return not os.path.realpath(path).startswith(_library_folders())


def forget_loaded() -> None:
    """Makes the next `load` read the user's modules afresh."""
    while _loaded:
        sys.modules.pop(_loaded.pop(), None)
    importlib.invalidate_caches()


def user_traceback(error: BaseException) -> str:
    """The frames from where the user's code was entered."""
    frames = traceback.extract_tb(error.__traceback__)
    own = _library_folders()[1]
    first = next(
        (at for at, frame in enumerate(frames) if not frame.filename.startswith((own, "<frozen"))), len(frames)
    )
    return "".join(traceback.format_list(frames[first:])).rstrip()


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, H5pressError) else f"{type(error).__name__}: {error}"


def load(spec: str, folder: str) -> Any:
    """A file can import its neighbours; a module is also looked for in `folder`."""
    if not is_code(spec):
        raise RecipeError(f"{spec!r} does not name code. Write it as file.py:name or module:name.")
    where, _, name = spec.rpartition(":")
    before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    # Cached bytecode is trusted by size and whole seconds, which would hide a quick edit from the next run.
    sys.dont_write_bytecode = True
    try:
        module = _import(where, folder)
    except H5pressError:
        raise
    except Exception as error:
        if is_passing(error):
            raise
        raise RecipeError(
            f"{where} cannot be imported: {describe_error(error)}\n{user_traceback(error)}".strip()
        ) from error
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        fresh = set(sys.modules) - before
        _loaded.update(found for found in fresh if is_project_file(vars(sys.modules[found]).get("__file__")))
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        known = [found for found in vars(module) if not found.startswith("_")]
        raise RecipeError(f"{where} has no {name!r}.{suggest(name, known)}") from None


def _import(where: str, folder: str) -> Any:
    if where.endswith(".py"):
        if not os.path.isfile(where):
            raise RecipeError(f"{where} does not exist.")
        folder = os.path.dirname(where)
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.insert(0, folder)
    if not where.endswith(".py"):
        return importlib.import_module(where)
    from importlib.util import module_from_spec, spec_from_file_location

    name = Path(where).stem.replace(".", "_")
    if name in sys.stdlib_module_names:
        name = f"_h5press_user_{name}"
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != where:
        name += "_"
    if name not in sys.modules:
        spec = spec_from_file_location(name, where)
        assert spec and spec.loader
        sys.modules[name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
