"""Fingerprints of code and of the values that it reaches. They hold no addresses, so a new process gets the same."""

import copyreg
import datetime
import gc
import numbers
import os
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, MappingView
from functools import cached_property, partial
from itertools import pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from h5press.dependencies import handles
from h5press.dependencies.bytecode import references_of
from h5press.dependencies.modules import absolute_name, describe_modules, is_own_module
from h5press.dependencies.stateless import is_vouched_for
from h5press.format.values import is_tensor, tensor_view

_ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None), type(...)})
_SINGLE_VALUES = (str, numbers.Number, datetime.date, datetime.time, datetime.timedelta, np.generic)
_DATA = (list, dict, set, frozenset, np.ndarray, np.dtype, bytearray, datetime.tzinfo, *_SINGLE_VALUES)
_MOST_WATCHED_CACHE_ENTRIES = 16
_MOST_NAMING_VALUES = 1000
_MOST_WATCHED_VALUES = 1 << 16
_MACHINERY = ("__", "_abc")


class _Named(NamedTuple):
    """A variable or attribute of the user's own code."""

    name: str
    value: Any
    read: Callable[[], Any] | None = None


def _member(holder: dict[str, Any], key: str, prefix: str = "") -> _Named:
    return _Named(prefix + key, holder[key], partial(holder.get, key))


def _cached_values(function: Any) -> list[Any]:
    """`functools` shows them to nobody but the garbage collector. With a `maxsize`, each follows its key."""
    held = gc.get_referents(function)
    cache = next(found for found in reversed(held) if type(found) is dict and found is not vars(function))
    if function.cache_info().maxsize is None:
        return list(cache.values())
    keys = set(map(id, cache))
    return [value for key, value in pairwise(held) if id(key) in keys]


class Walk:
    """Hashes a value, and all that it reaches. Each part is also counted under the variable that holds it.

    What `@stateless` vouches for is hashed last, and under no variable. Without `whole`, which is for
    telling quickly whether something has changed in this process, it is left out.
    """

    def __init__(self, value: Any, whole: bool = True) -> None:
        self.unreadable: dict[str, str] = {}
        """The variables that hold something which cannot be hashed, with its type."""
        self.streams: dict[str, str] = {}
        """The variables that hold something whose every use changes it, with its type."""
        self.holding_objects: set[str] = set()
        self.holding_one_value: set[str] = set()
        self.cached: list[tuple[str, Any]] = []
        """The containers that small caches hold, each under its cache's name."""
        self.texts: set[str] = set()
        """What could be the name of a file or of an environment variable."""
        self.code_folders: set[str] = set()
        self.has_cache = False
        self._is_whole, self._hasher = whole, xxh3_128()
        self._by_variable: dict[str, Any] = defaultdict(xxh3_128)
        self._modules: dict[str, bool] = {}
        self._visited: dict[int, tuple[str, int, Any]] = {}
        self._counts: dict[str, int] = defaultdict(int)
        self._scopes: dict[str, dict[str, Any]] = {}
        self._attributes: set[str] = set()
        self._members: set[tuple[str, str]] = set()
        self._assigned: set[str] = set()
        self._plain: list[_Named] = []
        self._looks_up_names = False
        self._vouched: list[tuple[str, Any]] | None = []
        self._add_all([("the transform", value)])
        self.variables = {name: hasher.hexdigest() for name, hasher in self._by_variable.items()}
        vouched, self._vouched = self._vouched or [], None
        self.unvouched = self.unreadable | self.streams
        """The variables that may hold state which cannot be seen."""
        self.has_cache |= bool(vouched)
        self._add_all(vouched[::-1] if whole else [])

    @property
    def own_digest(self) -> str:
        """Without the modules."""
        return self._hasher.hexdigest()

    @cached_property
    def digest(self) -> str:
        self._hasher.update(f"{describe_modules(self._modules)!a};".encode())
        return self._hasher.hexdigest()

    @property
    def flags(self) -> list[tuple[Callable[[], Any], Any]]:
        """How to read each plain variable that the code assigns to, and what it holds now."""
        assigned = (named for named in self._plain if named.name.rpartition(".")[2] in self._assigned)
        return [(named.read, named.value) for named in assigned if named.read]

    def _text(self, name: str, value: Any) -> None:
        data = xxh3_128(value).digest() if type(value) is bytes and len(value) > 4096 else f"{value!a};".encode()
        self._hasher.update(data)
        self._by_variable[name].update(data)

    def _is_own(self, module: str) -> bool:
        if module not in self._modules:
            self._modules[module] = is_own_module(module)
        return self._modules[module]

    def _add_all(self, waiting: list[tuple[str, Any]]) -> None:
        while waiting or (waiting := self._new_members()):
            name, value = waiting.pop()
            try:
                waiting += self._add(name, value)
            except Exception:  # an object can do anything when it is looked at
                self.unreadable.setdefault(name, type(value).__name__)

    def _new_members(self) -> list[tuple[str, Any]]:
        """What runs is a helper module as it is in memory. Any member that the code names may be taken from it."""
        names = self._attributes | self.texts if self._looks_up_names else self._attributes
        found = {(module, name) for module, scope in self._scopes.items() for name in names if name in scope}
        new = sorted(pair for pair in found - self._members if pair[1][:2] != "__")
        self._members |= found
        return [("the modules", _member(self._scopes[module], name, f"{module}.")) for module, name in new]

    def _note_module(self, name: str, module: Any) -> bool:
        if self._is_own(name) and module is not None:
            self._scopes[name] = vars(module)
        return self._is_own(name)

    def _note_cached(self, name: str, values: list[Any]) -> None:
        """A cache may fill as rows pass. But what it holds at the start is an input, and must not change."""
        self.has_cache = True
        if len(values) <= _MOST_WATCHED_CACHE_ENTRIES and self._vouched is not None:
            self.cached += [(name, value) for value in values if isinstance(value, list | dict | set)]
        if self._vouched is not None and values:
            self._vouched.append((name, tuple(values)))

    def _add(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Returns its parts, the last one first."""
        kind = type(value)
        if kind is _Named:
            self._text(name, value.name)
            if type(value.value) in _ATOMS:
                self._plain.append(value)
            if isinstance(value.value, _SINGLE_VALUES) and not isinstance(value.value, bool):
                self.holding_one_value.add(value.name)
            return [value[:2]]
        if kind in _ATOMS or issubclass(kind, PurePath):
            self._text(name, plain := value if kind in _ATOMS else str(value))
            self._note_texts([plain])
        elif kind is tuple and len(value) > 64 and _ATOMS.issuperset(map(type, value)):
            self._text(name, value)
            self._note_texts(value if len(value) <= _MOST_NAMING_VALUES else ())
        elif kind is tuple:
            self._text(name, len(value))
            return [(name, item) for item in reversed(value)]
        elif id(value) in self._visited:
            self._text(name, self._visited[id(value)][:2])
        elif self._vouched is not None and is_vouched_for(value):
            self._vouched.append((name, value))
        else:
            self._counts[name] += 1
            self._visited[id(value)] = name, self._counts[name], value
            self._text(name, kind.__name__)
            return [(name, self._parts(name, value))]
        return []

    def _note_texts(self, values: Any) -> None:
        self.texts.update(value for value in values if type(value) is str and 1 < len(value) < 4096)

    def _parts(self, name: str, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, types.MappingProxyType):
            return tuple(value.items()) if len(value) <= 64 else (tuple(value), tuple(value.values()))
        if kind is list or isinstance(value, MappingView):
            return tuple(value)
        if kind in (set, frozenset):
            is_plain = _ATOMS.issuperset(map(type, value))
            self._note_texts(value if len(value) <= _MOST_NAMING_VALUES else ())
            return tuple(sorted(map(ascii, value)) if is_plain else sorted(value, key=_order_in_set))
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._array_parts(value)
        if is_tensor(value):
            return self._tensor_parts(value)
        if not issubclass(value if isinstance(value, type) else kind, _DATA):
            self.holding_objects.add(name)
        if (parts := self._code_parts(value)) is not None:
            return parts
        return self._object_parts(name, value)

    def _array_parts(self, array: Any) -> Any:
        """A file that is mapped for reading can be of any size, and is told by its name."""
        mapped = array
        while isinstance(mapped.base, np.ndarray):
            mapped = mapped.base
        if isinstance(mapped, np.memmap) and mapped.filename and mapped.mode == "r":
            place = mapped.offset + array.ctypes.data - mapped.ctypes.data, array.strides, array.shape
            return os.fspath(mapped.filename), str(array.dtype), place
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data if array.nbytes else b""
        return str(array.dtype), array.shape, xxh3_128(data).digest()

    def _tensor_parts(self, tensor: Any) -> Any:
        if tensor.is_quantized:
            return (tensor.dequantize(),)
        if not str(tensor.layout).endswith("strided"):
            sparse = tensor.to_sparse().coalesce()
            return tuple(tensor.shape), sparse.indices(), sparse.values()
        if not self._is_whole and tensor.numel() > _MOST_WATCHED_VALUES:  # PyTorch counts the writes to it
            sample = tensor.detach().reshape(-1)[:: tensor.numel() // 1000]
            return tuple(tensor.shape), tensor.is_inference() or tensor._version, sample
        return str(tensor.dtype), *self._array_parts(tensor_view(tensor).array)

    def _code_parts(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return value.__name__, self._note_module(value.__name__, value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            if not self._is_own(value.__module__):
                return (value.__qualname__,)
            members = sorted(vars(value).items())
            kept = ((key, member) for key, member in members if callable(member) or not key.startswith(_MACHINERY))
            fields = vars(value).get("__pydantic_fields__", {}).items()
            defaults = tuple((key, field.default, field.default_factory) for key, field in fields)
            return value.__qualname__, value.__bases__, defaults, *(_Named(f"{value.__name__}.{k}", v) for k, v in kept)
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, property | cached_property):
            return (value.fget if isinstance(value, property) else value.func,)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if type(value) is partial:
            return value.func, value.args, *(_Named(*pair) for pair in value.keywords.items())
        if isinstance(value, weakref.ref):
            return (value(),)
        if hasattr(type(value), "cache_info") and hasattr(value, "__wrapped__"):
            is_wanted = self._is_whole or value.cache_info().currsize <= _MOST_WATCHED_CACHE_ENTRIES
            is_own = type(value).__module__ == "functools" and self._is_own(value.__module__ or "__main__")
            self._note_cached(f"{value.__name__}()", _cached_values(value) if is_wanted and is_own else [])
            return (value.__wrapped__,)
        return None

    def _function_parts(self, function: types.FunctionType) -> Any:
        code, scope, cells = function.__code__, function.__globals__, []
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            try:
                cells.append(_Named(name, cell.cell_contents, partial(getattr, cell, "cell_contents", None)))
            except ValueError:
                cells.append(_Named(name, None))
        if hasattr(function, "registry") and hasattr(function, "dispatch"):  # singledispatch, whose cells are caches
            return (function.registry,)
        if not self._is_own(scope.get("__name__") or "__main__"):
            return function.__qualname__, *cells  # a library's decorator may wrap the user's code
        read = references_of(code)
        self._attributes.update(read.attributes)
        self._assigned.update(read.assigned)
        self._looks_up_names |= not {"getattr", "globals", "vars"}.isdisjoint(read.variables)
        if "globals" in read.variables:
            self._scopes[scope.get("__name__") or "__main__"] = scope
        self.code_folders.add(os.path.dirname(scope.get("__file__") or ""))
        imported = [(absolute_name(name, level, scope.get("__package__")), part) for name, level, part in read.imports]
        for base, member in imported:
            if base:
                self._is_own(f"{base}.{member}" if member else base)
                self._note_module(base, sys.modules.get(base))
        used = [_member(scope, name) for name in read.variables if name in scope]
        defaults = [*zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])]
        defaults += (function.__kwdefaults__ or {}).items()
        attributes = (_Named(f"{function.__name__}.{key}", found) for key, found in vars(function).items())
        return code, *(_Named(*pair) for pair in defaults), *cells, *used, *attributes

    def _object_parts(self, name: str, value: Any) -> Any:
        kind = type(value)
        if (handle := handles.describe(value)) is not None:
            if handle.is_stream:
                self.streams.setdefault(name, kind.__name__)
            if handle.is_unreadable:
                self.unreadable.setdefault(name, kind.__name__)
            return handle.parts
        try:  # as pickle sees it, less the order of sets and the identity of strings
            reduce: Any = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            reduced = None
        is_own = self._is_own(kind.__module__)
        if isinstance(reduced, str):
            return reduced, self._is_own(getattr(value, "__module__", None) or "builtins")
        parts = [tuple(part) if isinstance(part, Iterator) else part for part in reduced or ()]
        if is_own and hasattr(value, "__dict__") and (reduced or kind.__mro__[-2].__module__ == kind.__module__):
            # What __getstate__ leaves out is there all the same.
            cached = [key for key in vars(value) if isinstance(getattr(kind, key, None), cached_property)]
            for key in cached:
                self._note_cached(f"{kind.__name__}.{key}", [vars(value)[key]])
            held = (_member(vars(value), key, f"{kind.__name__}.") for key in vars(value) if key not in cached)
            slots = parts[2][1] if len(parts) > 2 and type(parts[2]) is tuple else None
            return kind, *parts[:2], slots, *parts[3:], *held
        if reduced is None:
            (self.streams if isinstance(value, Iterator) else self.unreadable).setdefault(name, kind.__name__)
        return kind, *parts


def _order_in_set(value: Any) -> str:
    return ascii(value) if type(value) in _ATOMS else Walk(value).own_digest


def fingerprint(value: Any) -> str:
    return Walk(value).digest
