"""What the readers share: the files that they look at, and the table that they give."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_intdigest

from h5press.errors import DataError, is_machine_fault
from h5press.recipe import Recipe
from h5press.sources.base import Reading, hash_texts, shown_path
from h5press.sources.file_cells import joined
from h5press.sources.inputs import Files
from h5press.sources.listing import KINDS, suffix_of
from h5press.sources.media import text_encoding
from h5press.sources.scans import is_nifti
from h5press.sources.split_names import as_splits, is_plainly_a_split, split_word
from h5press.sources.tables.parquet import ArrowReader
from h5press.sources.tables.reader import Batch, Findings
from h5press.sources.tables.source import TableSource

BAD = "\0bad"
"""The key under which a row has the reason why it cannot be packed."""
_BATCH_ROWS, _HEAD_BYTES = 4096, 1 << 20
_TAKEN = {"image", "audio", "array", "path", "key", "file_name"}


@dataclass
class Tree:
    """Files, by their paths from `root`."""

    root: str
    paths: list[str]
    store: Files
    reading: Reading

    @cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self.paths:
            found[suffix_of(path)].append(path)
        return found

    def ending(self, *suffixes: str) -> list[str]:
        return [path for suffix in suffixes for path in self._by_suffix.get(suffix, ())]

    def of_kind(self, kind: str) -> list[str]:
        """In the order of the listing."""
        suffixes = {suffix for suffix in self._by_suffix if KINDS.get(suffix) == kind}
        if len(suffixes) > 1:
            return [path for path in self.paths if suffix_of(path) in suffixes]
        return self.ending(*suffixes)

    def full(self, path: str) -> str:
        return joined(self.root, path) or ""

    def has(self, path: str) -> bool:
        return bool(full := self.full(path)) and self.store.exists(full)

    def head(self, path: str) -> bytes:
        """Its first bytes, to tell what it is. UTF-16 looks like ASCII there."""
        try:
            with self.store.open(self.full(path)) as file:
                return file.read(_HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
        except (OSError, DataError) as error:
            if is_machine_fault(error):
                raise
            return b""

    def text(self, path: str) -> str:
        ((_, text),) = self.texts([path])
        if isinstance(text, DataError):
            raise DataError(f"{shown_path(self.root)}/{text}.")
        return text

    def texts(self, paths: Sequence[str]) -> Iterator[tuple[str, str | DataError]]:
        """An error is given and not raised, since it may spoil only one row."""
        recipe = self.reading.recipe
        with self.store.reading_ahead(map(self.full, paths)):
            for path in paths:
                try:
                    yield path, self.store.read(self.full(path)).decode(text_encoding(recipe))
                except UnicodeError:
                    yield path, DataError(f"{path} is not {recipe.encoding} text. Name its encoding with `encoding`")
                except DataError as error:
                    yield path, DataError(f"{path}: {error}")


@dataclass
class Listed:
    """`rows` have plain values, with paths from `root` in the columns of files, and None where they lack a key.

    `kinds` are as in `columns`, and `classes` has the names of what is given by number.
    """

    form: str
    root: str
    rows: list[dict[str, Any]]
    kinds: dict[str, str]
    classes: dict[str, list[str]] = field(default_factory=dict)
    key: str = "path"
    notes: list[str] = field(default_factory=list)


def left_out(paths: Sequence[str], what: str) -> list[str]:
    return [f"Left out {len(paths):,} {what}, such as {paths[0]}."] if paths else []


def add_splits(rows: list[dict[str, Any]], names: Sequence[str | None]) -> None:
    """`names` has, for each row, the name of the folder or file that may be its split."""
    known = [name for name in dict.fromkeys(names) if name]
    splits = as_splits(known) or {name: split_word(name) or "" for name in known}
    for row, name in zip(rows, names) if splits else ():
        row["split"] = splits.get(name or "") or None


def split_folder(path: str) -> str | None:
    return next((name for name in path.split("/")[:-1] if is_plainly_a_split(name)), None)


def add_fields(row: dict[str, Any], path: str, text: str | DataError, name: str = "") -> None:
    """The content of a row's own `.txt` or `.json` file. The fields of a JSON object become columns."""
    if isinstance(text, DataError):
        row[BAD] = str(text)
    elif suffix_of(path) != ".json":
        if (name := name or "text") in row:
            row[f"json_{name}"] = row[name]
        row[name] = text.strip()
    else:
        try:
            found = json.loads(text)
        except (ValueError, RecursionError) as error:
            row[BAD] = f"{path} is not valid JSON: {error}"
            return
        for key, value in found.items() if isinstance(found, dict) and not name else [(name or "json", found)]:
            row[f"json_{key}" if key in _TAKEN or key in row else key] = value


class _ListedReader(ArrowReader):
    unit = "row"

    def __init__(self, recipe: Recipe, listed: Listed) -> None:
        super().__init__(recipe)
        self._rows, self.form, self.notes, self.stored_classes = listed.rows, listed.form, listed.notes, listed.classes
        self.state_kinds(listed.kinds)

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        rows, self._rows = self._rows, []
        self._adopt_names(path, [name for name in _keys_of(rows) if name != BAD])
        for start in range(0, len(rows), _BATCH_ROWS):
            own = rows[start : start + _BATCH_ROWS]
            columns = {name: [row.get(name) for row in own] for name in self.used_names()}
            errors = {at: row[BAD] for at, row in enumerate(own) if BAD in row}
            hashes = hash_texts([repr((cells, errors.get(at))) for at, cells in enumerate(zip(*columns.values()))])
            yield Batch(range(start, start + len(own)), columns, xxh3_64_intdigest(hashes.data), hashes, errors)

    def adopt(self, path: str, findings: Findings) -> None:
        pass


def _keys_of(rows: Iterable[dict[str, Any]]) -> dict[str, None]:
    return {name: None for keys in dict.fromkeys(map(tuple, rows)) for name in keys}


class ListedSource(TableSource):
    def __init__(self, location: str, listed: Listed, store: Files, reading: Reading) -> None:
        if not listed.rows:
            raise DataError(f"{shown_path(location)} was read as {listed.form}, and has no rows.")
        changes = {"root": listed.root, "key": reading.recipe.key or listed.key}
        reader = _ListedReader(reading.recipe.model_copy(update=changes), listed)
        self.has_scans = is_nifti(str(listed.rows[0].get("image")))
        self._names = [row.get(listed.key) for row in listed.rows]
        super().__init__(location, {"the table": {}}, store, reading._replace(recipe=reader.recipe), reader)
        self.splits = [split for split in dict.fromkeys(row.get("split") for row in listed.rows) if type(split) is str]

    def locate(self, index: int) -> str:
        return f"{shown_path(self.location)}, {self._names[index]} (row {index})"

    def where_paths_start(self) -> str:
        return ""
