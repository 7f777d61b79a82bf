"""The protocol of a source."""

import enum
import os
from binascii import hexlify
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import is_url
from h5press.format.cells import Cells, Profile
from h5press.format.structure import Structure
from h5press.format.table import Table
from h5press.format.writing.skeleton import Volume
from h5press.recipe import Recipe
from h5press.sources.copies import own_copy
from h5press.sources.inputs import Files
from h5press.storage.files import Array

_HASHED_AT_ONCE = 1 << 13


class _Skip(enum.Enum):
    SKIP = "SKIP"

    def __repr__(self) -> str:
        return "h5press.SKIP"


SKIP = _Skip.SKIP
"""Returned by a transform to drop a row."""


def hash_texts(texts: Sequence[str], seed: int = 0) -> Array:
    encoded = map(str.encode, texts, repeat("utf-8"), repeat("surrogatepass"))
    return _hash_each(encoded, len(texts), seed)


def _hash_each(items: Iterable[bytes], count: int, seed: int) -> Array:
    found = map(xxh3_64_intdigest, items, repeat(seed)) if seed else map(xxh3_64_intdigest, items)
    return np.fromiter(found, np.uint64, count)


def hash_numbers(numbers: Array, seed: int = 0, in_hex: bool = False) -> Array:
    """Each as its eight bytes from the highest, or as their sixteen hexadecimal digits."""
    hashes = np.empty(len(numbers), np.uint64)
    for at in range(0, len(numbers), _HASHED_AT_ONCE):
        data = numbers[at : at + _HASHED_AT_ONCE].astype(">u8").tobytes()
        each = (np.frombuffer(hexlify(data), "V16") if in_hex else np.frombuffer(data, "V8")).tolist()
        hashes[at : at + len(each)] = _hash_each(each, len(each), seed)
    return hashes


def numbered_repeats(keys: list[str]) -> list[str]:
    """Makes keys unique. A repeat ends in a NUL and its number, which no real key does."""
    if len(set(keys)) == len(keys):
        return keys
    seen: Counter[str] = Counter()
    unique = []
    for key in keys:
        seen[key] += 1
        unique.append(key if seen[key] == 1 else f"{key}\0{seen[key]}")
    return unique


def numbered_hashes(hashes: Array) -> Array:
    """Makes hashes unique, by adding to each repeat its number."""
    ordered = hashes[order := np.argsort(hashes, kind="stable")]
    unique = np.empty_like(hashes)
    unique[order] = ordered + (np.arange(len(hashes)) - ordered.searchsorted(ordered)).astype(np.uint64)
    return unique


def identities_of(keys: Sequence[str]) -> Array:
    """The repeats of a key are the same thing."""
    return hash_texts([key.rpartition("\0")[0] if "\0" in key else key for key in keys])


class Inputs(NamedTuple):
    """A stable, unique key for each input, and a hash of all that its rows depend on, other than its files.

    Inputs that are known only by their content have `hashes` in place of keys.
    """

    keys: list[str] | None
    facts: Array
    hashes: Array | None = None
    are_keys_positions: bool = False


class Reading(NamedTuple):
    """What opening a source needs to know of the job. `has_costly_rows` is for transforms and tokenizers."""

    recipe: Recipe
    scratch: Path
    previous: Table | None = None
    has_costly_rows: bool = False
    is_transformed: bool = False


class Source:
    """Ordered inputs, each of which gives a row. It is made once, then pickled for the workers.

    Only `item` and `length`, or `stream`, are required. The other methods let a pack be faster or incremental.
    """

    kind = "python"
    has_files = False
    is_transformed = False
    """Whether the rows will be asked for through `transformed`."""
    tracks_rows = False
    """Whether updates need a fingerprint of each row, even if the rows have no keys."""
    is_plain_data = False
    """Whether no code but h5press's own makes its rows."""
    length: int | None = None
    row_counts: Array | None = None
    """For a source whose inputs are parts of many rows. `part_profiles` and `part_cells` then stand in for `item`."""
    origin: tuple[str, str, int] | None = None
    """For a source that a recipe names as code: what builds it again."""
    factory: Any = None
    form = "Python rows"
    """What it was taken for, for the summary."""
    is_from_arrow = False
    rows_follow_keys = True
    """False for a pack whose rows a `batch_transform` has parted from their keys."""
    splits: Sequence[str] = ()
    audio_columns: Sequence[str] = ()

    def __init__(self, location: str) -> None:
        self.location = location
        self.store = Files()
        self.info: Any = None
        self.user_attrs: Any = None
        self.classes: dict[str, list[str]] = {}
        self.notes: list[str] = []
        self.tokenizer: str | None = None  # the fingerprint of the one that made the source's tokens
        self.upstream: list[dict[str, Any]] = []  # the provenance of the packs that it reads
        self.volumes: dict[str, Volume] = {}
        self.attrs: dict[str, dict[str, Any]] = {}

    def item(self, index: int) -> Any:
        raise NotImplementedError

    def stream(self) -> Iterator[Any]:
        """The items of a source that has no length."""
        raise NotImplementedError

    def transformed(self, index: int, transform: Callable[[Any], Any]) -> Any:
        return transform(own_copy(self.item(index)))

    def streamed(self, item: Any, transform: Callable[[Any], Any] | None) -> Any:
        """The row for an item of `stream`."""
        return transform(own_copy(item)) if transform else item

    @property
    def understood(self) -> str:
        """As in "YOLO, 3 classes, splits train and val"."""
        counts = [f"{len(names):,} class{'es' * (len(names) != 1)}" for names in self.classes.values()]
        counts = [f"{count} of {name}" for count, name in zip(counts, self.classes)] if counts[1:] else counts
        *others, last = self.splits or [""]
        splits = f"splits {', '.join(others)} and {last}" if others else last and f"split {last}"
        return ", ".join(filter(None, [self.form[:1].upper() + self.form[1:], *counts, splits]))

    def locate(self, index: int) -> str:
        """Where a user finds this input."""
        return f"row {index}"

    def columns(self, start: int, stop: int) -> tuple[Structure, list[Any]] | None:
        """Several rows at once, as a list or an array for each column. None to have them read one by one."""
        return None

    def stored(self) -> tuple[Structure, Table] | None:
        """The pack that has these columns of all the rows, ready to be copied."""
        return None

    def profiles(self) -> tuple[Structure, dict[str, list[Profile]]] | None:
        """Each column in consecutive parts, if their shapes are known in advance. `cells` then reads them."""
        return None

    def cells(self, name: str, start: int, stop: int) -> Cells:
        raise NotImplementedError

    def in_parts(self) -> Source:
        """The same rows, for a job that stores them as they are."""
        return self

    def part_profiles(self, index: int) -> tuple[Structure, dict[str, Profile]]:
        raise NotImplementedError

    def part_cells(self, index: int, name: str) -> Cells:
        raise NotImplementedError

    def prepare(self, ranges: Sequence[tuple[int, int]]) -> bool:
        """These inputs are about to be evaluated. True if workers that have a copy of the source need a new one."""
        return False

    def records(self) -> dict[str, bytes]:
        """What it wants to find in the pack at the next update."""
        return {}

    def inputs(self) -> Inputs | None:
        """None if there is no telling whether an input has changed."""
        return None

    def identities(self) -> Array | None:
        """A hash of what each input is, which decides its split. None if that is its content, or its files'."""
        return None

    def content(self, index: int) -> Any:
        """What an input holds, where that is more than its item shows. Else None."""
        return None

    def files(self, index: int) -> Sequence[str]:
        """The files or objects that an input is made from. `store` reads them."""
        return ()

    def settings(self) -> Any:
        """What all rows depend on, beyond the recipe: code, library versions, inferred types."""
        return None


def shown_path(path: str) -> str:
    """Shorter, where the path is below the working directory."""
    relative = path if is_url(path) else os.path.relpath(path)
    return path if relative.startswith("..") else relative
