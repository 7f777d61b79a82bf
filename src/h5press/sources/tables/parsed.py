"""A table's files, parsed into batches. A file that the last version has a record of, unchanged, is not read."""

import json
import os
import threading
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from compression.zstd import ZstdError
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from gzip import BadGzipFile
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

import h5press
from h5press.errors import DataError, FileError
from h5press.format.records import read_record, to_json
from h5press.format.table import Table
from h5press.garbage import without_collecting
from h5press.sources.base import shown_path
from h5press.sources.inputs import Files, downloaded, local_path, stamp_files
from h5press.sources.tables.holding import Holding
from h5press.sources.tables.reader import BLOCK_BYTES, Batch, Findings, TableReader, in_order
from h5press.storage.files import Array
from h5press.storage.scratch import here

_FEWEST_THREADED_BYTES = 128 << 10  # threads that parse less only wait for each other's GIL
_parsing = threading.RLock()


@dataclass
class File:
    """`stamp` stands for its path, its status and the way that it is read. It is empty if it cannot be trusted.

    `batches` has the rows and the fingerprint of each, and `labels` the rows of each label, by class column.
    `known_from` is its first row in the previous version, if it was not read.
    """

    stamp: str
    findings: Findings = field(default_factory=dict)
    batches: list[list[int]] = field(default_factory=list)
    labels: dict[str, dict[str, int]] = field(default_factory=dict)
    known_from: int | None = None

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.batches)


class Outline(NamedTuple):
    """A batch without its columns."""

    lines: Sequence[int] | Array
    errors: Mapping[int, str]
    names: list[str]


def recorded_files(previous: Table | None) -> tuple[dict[str, File], list[str]]:
    """By their stamps, and the columns' names as the first file had them."""
    with suppress(FileError):
        if record := previous and previous.json_record("files"):
            findings = list(map(json.loads, record["findings"]))
            return {stamp: File(stamp, findings[at], *rest) for stamp, at, *rest in record["files"]}, record["names"]
    return {}, []


class ParsedTable:
    """Batches are numbered through all files. `paths` has the file of each, and `starts` its first row."""

    def __init__(self, reader: TableReader, from_paths: dict[str, dict[str, Any]], scratch: Path, store: Files) -> None:
        self.reader, self._from_paths, self._scratch, self._store = reader, from_paths, scratch, store
        self.holding = Holding(scratch)
        self.files: dict[str, File] = {}
        self.numbers: dict[str, range] = {}
        self.paths: list[str] = []
        self.has_errors = False
        self._hashes: dict[str, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hashes": {}}

    def parse(self, previous: Table | None, are_files: bool) -> None:
        (known, names), hashes = recorded_files(previous), b""
        if previous and known and self.reader.hashes_rows:
            with suppress(FileError):
                hashes = read_record(previous.file, "row_hashes") or b""
            known = known if hashes else {}
        stamps = {path: self._stamp(path, self._store) if are_files else "" for path in self._from_paths}
        unread = {path: File(stamp) for path, stamp in stamps.items() if stamp not in known}
        with self._reading(unread, self._scratch) as begun:
            for path, stamp in stamps.items():
                file = known.get(stamp) or self._parse(path, unread[path], next(begun), len(self.paths))
                self.files[path] = file
                if hashes and file.known_from is not None:
                    self._hashes[path] = np.frombuffer(hashes, "<u8", file.rows, 8 * file.known_from)
                self.reader.adopt(path, file.findings)
                self.numbers[path] = range(len(self.paths), len(self.paths) + len(file.batches))
                self.paths += [path] * len(file.batches)
        self._names = list(self.reader.names)
        if names != self._names and len(unread) < len(stamps):
            raise DataError("The files that were not read have their hashes from another order of columns.")
        batches = np.array([found for file in self.files.values() for found in file.batches], np.uint64).reshape(-1, 2)
        self.counts, self.fingerprints = batches[:, 0].astype(np.int64), batches[:, 1]
        self.starts: list[int] = [0, *np.cumsum(self.counts).tolist()]

    def _stamp(self, path: str, store: Files) -> str:
        reader, (status, is_trusted) = self.reader, stamp_files([path], store)
        if not is_trusted:
            return ""
        options = [getattr(reader.recipe, name) for name in ("select", "columns", "key", "header", "encoding")]
        way = h5press.__version__, pa.__version__, reader.hashes_rows, reader.reads_whole_rows, reader.is_transformed
        return xxh3_64_hexdigest(ascii((path, self._from_paths[path], status, options, way)).encode())

    @contextmanager
    def _reading(self, files: dict[str, File], scratch: Path) -> Iterator[Iterator[Iterator[Batch]]]:
        # Parsing makes no cycles, but enough lists to have all of the program's objects searched again and again.
        with downloaded(files, scratch, self._store), without_collecting(), closing(self._begun(files)) as begun:
            yield begun

    def _begun(self, files: dict[str, File]) -> Generator[Iterator[Batch]]:
        """The batches of each. A file of one block has nothing to parse side by side, so several such files are.

        The first goes alone, since it may fix the columns' names.
        """

        def begin(path: str) -> Iterator[Batch]:
            batches = self.reader.batches(path, files[path].findings)
            if not _FEWEST_THREADED_BYTES < os.path.getsize(local_path(path)) <= BLOCK_BYTES:
                return batches
            with _explaining(path, self.reader.recipe.encoding):
                return chain(list(islice(batches, 2)), batches)

        yield from (self.reader.batches(path, file.findings) for path, file in islice(files.items(), 1))
        yield from in_order(begin, islice(files, 1, None))

    def _parse(self, path: str, file: File, batches: Iterator[Batch], first: int) -> File:
        hashes = [np.empty(0, np.uint64)]
        with _explaining(path, self.reader.recipe.encoding):
            for number, batch in enumerate(batches, first):
                self._hold(number, batch)
                file.batches.append([len(batch.lines), batch.fingerprint])
                hashes += [batch.hashes] if self.reader.hashes_rows and batch.hashes is not None else []
                if batch.errors:
                    self.has_errors, file.stamp = True, ""
        self._hashes[path] = np.concatenate(hashes)
        if file.stamp and self._stamp(path, Files()) != file.stamp:
            file.stamp = ""
        return file

    def _hold(self, number: int, batch: Batch) -> None:
        for name, column in batch.columns.items():
            self.holding.put((number, name), column, self.reader.is_in_memory)
        self.holding.put(number, Outline(batch.lines, batch.errors, list(batch.columns)))

    def is_read(self, number: int) -> bool:
        return number in self.holding

    def read_after_all(self, numbers: Iterable[int]) -> bool:
        """Parses the files of those batches that have not been read, and tells if there were any."""
        with _parsing:
            paths = (self.paths[number] for number in numbers if not self.is_read(number))
            unread = {path: File(self.files[path].stamp) for path in dict.fromkeys(paths)}
            with self._reading(unread, here(self._scratch)) as begun:
                for (path, file), batches in zip(unread.items(), begun):
                    known, found = self.files[path], self._parse(path, file, batches, self.numbers[path].start)
                    if found.stamp != known.stamp or found.batches != known.batches:
                        raise DataError(f"{shown_path(path)} has changed during the run. Run the pack again.")
        return bool(unread)

    def outline(self, number: int) -> Outline:
        if not self.is_read(number):
            self.read_after_all([number])
        outline: Outline = self.holding.get(number)
        return outline

    def column(self, number: int, name: str) -> Any:
        """None if the batch has no such column."""
        if not self.is_read(number):
            self.read_after_all([number])
        return self.holding.get((number, name)) if (number, name) in self.holding else None

    def hashes(self, path: str) -> Array:
        return self._hashes[path]

    def records(self) -> dict[str, bytes]:
        """What lets the next run leave the unchanged files unread."""
        findings: dict[str, int] = {}
        listed = []
        for path, file in self.files.items():
            if file.stamp:
                at = findings.setdefault(json.dumps(file.findings), len(findings))
                listed.append([file.stamp, at, file.batches, file.labels, self.starts[self.numbers[path].start]])
        if not listed:
            return {}
        records = {"files": to_json({"names": self._names, "findings": list(findings), "files": listed})}
        if self.reader.hashes_rows:
            records["row_hashes"] = b"".join(self._hashes[path].data for path in self.files)
        return records


@contextmanager
def _explaining(path: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise DataError(
            f"{shown_path(path)} is not {encoding} text ({error}). "
            "Name its encoding, as in encoding=cp1252 or encoding=utf-16."
        ) from None
    except (EOFError, zlib.error, BadGzipFile, ZstdError) as error:
        raise DataError(f"{shown_path(path)} cannot be decompressed: {error}") from None
