"""The containers of an item (dicts, tuples, or none), and the columns at their leaves."""

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from operator import itemgetter
from typing import Any
from urllib.parse import quote

from h5press.errors import DataError
from h5press.format.types import MOST_COLUMNS, MOST_NESTING

BARE_COLUMN = "value"


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A stand-in for the user's class, which the file does not name. It pickles without being importable."""
    reduce: Callable[[Any], Any] = lambda row: (_rebuild_named_tuple, (name, fields, tuple(row)))  # noqa: E731
    return type(name, (namedtuple(name, fields, rename=True),), {"__slots__": (), "__reduce__": reduce})


def _rebuild_named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_tuple(name, fields)(*values)


def _as_mapping(item: Any) -> Mapping[Any, Any] | None:
    if isinstance(item, Mapping):
        return item
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return None


def escape(key: Any) -> str:
    """A key as one HDF5 name. Different keys get different names, and none gets a reserved one."""
    if not isinstance(key, str):
        return f"%#{key}"
    if key in ("", ".", "..", "_h5press"):
        return f"%-{key}"
    return "".join(c if c.isprintable() and c not in "%/" else quote(c, "", errors="surrogatepass") for c in key)


@dataclasses.dataclass(frozen=True)
class Structure:
    """`kind` is leaf, dict, tuple or namedtuple."""

    kind: str = "leaf"
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    class_name: str = ""

    @classmethod
    def of(cls, item: Any, depth: int = 0) -> Structure:
        mapping = _as_mapping(item)
        if mapping is None and not isinstance(item, tuple):
            return LEAF
        if depth >= MOST_NESTING:
            raise DataError(f"the item is nested more than {MOST_NESTING} levels deep")
        if len(mapping or item or ()) > MOST_COLUMNS:
            raise DataError(f"the item has more than {MOST_COLUMNS:,} columns. Put the numbers in one array")
        children = tuple(cls.of(child, depth + 1) for child in (item if mapping is None else mapping.values()))
        if mapping is not None:
            for key in mapping:
                if not isinstance(key, str | int):
                    raise DataError(f"the key {key!r} is a {type(key).__name__}. Keys must be text or integers")
            return cls("dict", tuple(mapping), children)
        if hasattr(item, "_fields"):
            return cls("namedtuple", tuple(item._fields), children, type(item).__name__)
        return cls("tuple", tuple(map(str, range(len(item)))), children)

    @classmethod
    def flat(cls, names: Sequence[str], kind: str = "dict") -> Structure:
        return cls(kind, tuple(names), (LEAF,) * len(names))

    def flat_like(self, names: Sequence[str]) -> Structure:
        """Of some of its columns: a tuple if this is one, and else a dict."""
        return Structure.flat(names, "tuple" if "tuple" in self.kind else "dict")

    @classmethod
    def from_json(cls, node: Any) -> Structure:
        if node is None:
            return LEAF
        return cls(node["kind"], tuple(node["keys"]), tuple(map(cls.from_json, node["children"])), node.get("name", ""))

    def to_json(self) -> Any:
        if self.kind == "leaf":
            return None
        node = {"kind": self.kind, "keys": self.keys, "children": [child.to_json() for child in self.children]}
        return {**node, "name": self.class_name} if self.class_name else node

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self.kind, self.keys, self.children, self.class_name)

    @cached_property
    def paths(self) -> list[tuple[Any, ...]]:
        """The keys that lead to each column."""
        if self.kind == "leaf":
            return [()]
        return [(key, *path) for key, child in zip(self.keys, self.children) for path in child.paths]

    @cached_property
    def hdf5_paths(self) -> list[str]:
        return ["/".join(map(escape, path)) or BARE_COLUMN for path in self.paths]

    @cached_property
    def names(self) -> list[str]:
        """Each column's keys, joined by slashes; escaped, if two columns would get one name."""
        plain = ["/".join(map(str, path)) if path else BARE_COLUMN for path in self.paths]
        return plain if len(set(plain)) == len(plain) else self.hdf5_paths

    @cached_property
    def is_flat(self) -> bool:
        return self.kind != "leaf" and all(child.kind == "leaf" for child in self.children)

    @cached_property
    def flatten(self) -> Callable[[Any], Sequence[Any]]:
        """A function that gives an item's leaves in column order, or raises DataError."""
        count = len(self.keys)
        if not self.is_flat or count < 2:
            return lambda item: list(self._leaves(item, ""))
        usual, pick = (dict, itemgetter(*self.keys)) if self.kind == "dict" else (tuple, tuple)

        def flatten(item: Any) -> Sequence[Any]:
            if type(item) is usual and len(item) == count:
                try:
                    return pick(item)
                except KeyError:
                    pass
            return list(self._leaves(item, ""))

        return flatten

    def _leaves(self, item: Any, prefix: str) -> Iterator[Any]:
        if self.kind == "leaf":
            yield item
            return
        what = f"column {prefix[:-1]!r}" if prefix else "the item"
        mapping = _as_mapping(item)
        if self.kind != "dict" and isinstance(item, tuple):
            if len(item) != len(self.keys):
                raise DataError(
                    f"{what} is a tuple of {len(item)} values, but of {len(self.keys)} in other rows. "
                    "Use a list where the length varies"
                )
            mapping = dict(zip(self.keys, item))
        elif self.kind != "dict" or mapping is None:
            raise DataError(f"{what} is a {type(item).__name__}, but a {self.kind} in other rows")
        advice = "Every row needs the same keys; use None where there is no value"
        for key in self.keys:
            if key not in mapping:
                raise DataError(f"the key {prefix + str(key)!r} is missing, but other rows have it. {advice}")
        if len(mapping) > len(self.keys):
            new = next(key for key in mapping if key not in self.keys)
            raise DataError(f"the key {prefix + str(new)!r} is new: other rows do not have it. {advice}")
        for key, child in zip(self.keys, self.children):
            yield from child._leaves(mapping[key], f"{prefix}{key}/")

    def check_matches(self, other: Structure) -> None:
        """Raises DataError unless `other` has the same containers. The order of a dict's keys may differ."""
        if other != self:
            for name, leaf in zip(self.names, self.flatten(other.build([None] * len(other.paths)))):
                if leaf is not None:
                    raise DataError(f"column {name!r} is a {type(leaf).__name__}, but one value in other rows")

    def build(self, leaves: Sequence[Any]) -> Any:
        """One item, or one batch, from its leaves."""
        if self.kind == "dict" and self.is_flat:
            return dict(zip(self.keys, leaves))
        return self.build_rows([[leaf] for leaf in leaves], 1)[0]

    def build_rows(self, columns: Sequence[Sequence[Any]], count: int) -> list[Any]:
        return self._rows(iter(columns), count)

    def _rows(self, columns: Iterator[Sequence[Any]], count: int) -> list[Any]:
        if self.kind == "leaf":
            return list(next(columns))
        parts = [child._rows(columns, count) for child in self.children]
        if self.kind == "dict":
            rows: list[Any] = [{} for _ in range(count)]
            for key, part in zip(self.keys, parts):  # quicker than dict(zip()) for each row
                for row, value in zip(rows, part):
                    row[key] = value
            return rows
        rows = list(zip(*parts)) if parts else [()] * count
        return rows if self.kind == "tuple" else list(map(_named_tuple(self.class_name, self.keys)._make, rows))

    def child(self, key: Any) -> Structure:
        return self.children[self.keys.index(key)]


LEAF = Structure()
