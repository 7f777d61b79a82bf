"""Reads CSV files: plain blocks with Arrow, on threads, and all else with Python's `csv`."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from h5press.recipe import Recipe
from h5press.sources.base import hash_texts, shown_path
from h5press.sources.media import text_encoding
from h5press.sources.tables.arrow_cells import hash_cells
from h5press.sources.tables.csv.blocks import last_row_end, parse_plain, regular_quotes
from h5press.sources.tables.csv.columns import converted, plain_numbers, see, texts_of
from h5press.sources.tables.csv.head import Head
from h5press.sources.tables.csv.types import ColumnType
from h5press.sources.tables.reader import Batch, Findings, TableReader, block_bytes, in_order
from h5press.sources.tables.text import Lines, blocks_of_rows, open_text
from h5press.words import counted

_BETWEEN_CELLS = "\x1f\0"
"""In the text of a row, on whose hash splits and seeds depend."""


class _File:
    """`names` are in the file's order, and `last` is its last row so far, with that row's line."""

    def __init__(self, reader: CsvReader, path: str, head: Head, names: list[str]) -> None:
        self._reader, self._path, self._head, self._names = reader, path, head, names
        used, self._ordered = set(reader.used_names()), [names.index(name) for name in reader.names]
        self.kept = [(at, name) for at, name in enumerate(names) if name in used or not head.names[at]]
        self._texts = {name for name in used if reader.meaning(name) not in (None, "float")}
        self._seed = xxh3_64_intdigest(ascii((names, head.delimiter)).encode())
        self.last: tuple[int, list[str]] = 0, []

    def batches(self) -> Iterator[Batch]:
        head, done, encoding = self._head, len(self._head.lines), text_encoding(self._reader.recipe)
        if encoding == "utf-8-sig" and head.delimiter.isascii() and not head.is_spaced:
            skipped = len("".join(head.lines).encode())
            blocks = blocks_of_rows(self._path, skipped, block_bytes(len(self._names)), last_row_end)
            for found in in_order(self._parse, blocks):
                if found is None:
                    break
                if isinstance(found, bytes):
                    yield from self._careful(lines := Lines.of(found, done))
                    done = lines.number
                    continue
                batch, line_count, last_row = found
                first, is_dense = done + 1, isinstance(batch.lines, range)
                own = range(first, first + line_count) if is_dense else np.add(batch.lines, first)
                done, self.last = done + line_count, (own[-1], last_row)
                yield batch._replace(lines=own)
            else:
                return
        with open_text(self._path, encoding) as file:
            yield from self._careful(Lines(islice(file, done, None), done))

    def _parse(self, block: bytes | None) -> tuple[Batch, int, list[str]] | bytes | None:
        """The block itself if it needs care, and None if all that follows does."""
        if block is None or (quotes := regular_quotes(block, self._head.delimiter)) is None:
            return None
        if (found := parse_plain(block, quotes, self._head)) is None:
            return block
        hashes = None
        if self._reader.hashes_rows:
            hashes = hash_cells(
                pc.binary_join_element_wise(*(found.columns[at] for at in self._ordered), _BETWEEN_CELLS)
            )
        columns = self._typed({name: found.columns[at] for at, name in self.kept})
        batch = Batch(found.lines, columns, xxh3_64_intdigest(block, self._seed), hashes)
        return batch, found.line_count, [column[-1].as_py() for column in found.columns]

    def _typed(self, columns: dict[str, Any]) -> dict[str, Any]:
        delimiter = self._head.delimiter
        return {name: (name not in self._texts and plain_numbers(c, delimiter)) or c for name, c in columns.items()}

    def _careful(self, lines: Lines) -> Iterator[Batch]:
        width = len(self._names)
        for numbers, rows in lines.batched(self._head.records(lines, lines.number + 1)):
            errors, self.last = {}, (numbers[-1], rows[-1])
            if set(map(len, rows)) != {width}:
                for position, row in enumerate(rows):
                    if len(row) < width or "".join(row[width:]).strip():
                        errors[position] = (
                            f"it has {counted(len(row), 'cell')}, and the table has {counted(width, 'column')}"
                        )
                    rows[position] = [""] * width if position in errors else row[:width]
            cells: list[Sequence[str]] = list(zip(*rows))
            hashes = hash_texts(list(map(_BETWEEN_CELLS.join, zip(*(cells[at] for at in self._ordered)))))
            columns = self._typed({name: pa.array(cells[at], pa.string()) for at, name in self.kept})
            fingerprint = xxh3_64_intdigest(hashes.tobytes() + ascii(self._reader.names).encode())
            yield Batch(numbers, columns, fingerprint, hashes, errors)


class CsvReader(TableReader):
    form = "a CSV table"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._types: dict[str, ColumnType] = {}
        self._just_read: dict[str, dict[str, ColumnType]] = {}
        self._unnamed: set[str] = set()

    def _names_in(self, path: str, given: list[str]) -> list[str]:
        return self._adopt_names(path, [name or f"column{at}" for at, name in enumerate(given)])

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        where = shown_path(path)
        with open_text(path, text_encoding(self.recipe)) as text:
            head = Head(text, where, "\t" if ".tsv" in path.lower() else ",", self.recipe.header)
        file = _File(self, path, head, self._names_in(path, head.names))
        types = {name: ColumnType(head.delimiter) for _, name in file.kept}
        for batch in file.batches():
            for name, column in batch.columns.items():
                see(types[name], column, where, batch.lines)
            yield batch
        head.refuse_total(*file.last)
        self._just_read[path] = types
        findings["names"], findings["types"] = head.names, [[at, types[name].state()] for at, name in file.kept]
        findings["left out"] = {"lines above the header": head.titles, "empty rows": head.empty_rows}

    def adopt(self, path: str, findings: Findings) -> None:
        names, types = self._names_in(path, findings["names"]), self._just_read.pop(path, None)
        self._unnamed |= {name for name, given in zip(names, findings["names"]) if not given}
        for at, state in findings["types"]:
            found = types[names[at]] if types else ColumnType.of(state)
            self._types.setdefault(names[at], ColumnType()).merge(found)
        left_out = findings["left out"].items()
        self.notes += [f"{shown_path(path)}: left out {count:,} {what}." for what, count in left_out if count]

    def settle(self) -> None:
        self.unwanted = {name for name in self._unnamed if not self._types[name].has_values}
        used = (name for name in self.used_names() if name not in self.unwanted)
        self.kinds = {name: self._types[name].settle(name, self.meaning(name)) for name in used}

    def as_read(self, column: Any, rows: slice) -> Any:
        return texts_of(column, rows)

    def finish(self, name: str, column: Any, rows: slice) -> Any:
        return converted(column, rows, self.kinds[name])
