"""Parquet files, and anything else that comes as Arrow's batches."""

import base64
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64

from h5press.errors import DataError
from h5press.recipe import Recipe
from h5press.sources.base import shown_path
from h5press.sources.inputs import local_path
from h5press.sources.tables.arrow_cells import is_gap, plain, python_values
from h5press.sources.tables.arrow_types import OwnType, is_uneven
from h5press.sources.tables.features import class_names, features_in, file_hashes, media_kinds
from h5press.sources.tables.reader import Batch, Findings, TableReader, as_floats, block_bytes, in_order
from h5press.sources.tables.row_texts import row_hashes, row_texts

MOST_BATCH_ROWS = 1 << 18
_END_OF_STREAM = b"\xff" * 4 + bytes(4)
_PROBED_ROWS, _UNPROBED_ROWS = 16, 1024


class Hasher(io.RawIOBase):
    """A file that keeps only a hash of what is written to it."""

    def __init__(self) -> None:
        self.hash = xxh3_64()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return len(data)

    def add_arrow(self, columns: dict[str, Any]) -> None:
        """Arrow's own format has just the rows of a slice, and their types."""
        batch = pa.record_batch(columns)
        with pa.ipc.new_stream(pa.PythonFile(self, "w"), batch.schema) as writer:
            writer.write_batch(batch)


class ArrowReader(TableReader):
    unit = "record"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._own_types: dict[str, OwnType] = {}
        self._first_path: str | None = None

    def _batches(self, path: str, schema: Any, findings: Findings, read: Any) -> Iterator[Batch]:
        """`read` gives the batches of the columns that it is given the names of."""
        self.state_kinds(media_kinds(features := features_in(schema)))
        self.form = "a Hugging Face dataset" if features else self.form
        stored, used = dict(zip(self._adopt_names(path, schema.names), schema.names)), self.used_names()
        where = shown_path(path)
        wanted = self.names if (self.reads_whole_rows and self.hashes_rows) or not used else used

        def prepare(batch: Any) -> tuple[Batch, list[str]]:
            columns = {name: plain(batch[stored[name]], f"{where}, column {name!r}") for name in used}
            hasher, hashes = Hasher(), None
            hasher.add_arrow(columns)
            if self.hashes_rows:
                hashed = {n: file_hashes(columns[n]) if n in self.stated_kinds else columns[n] for n in used}
                hashes = row_hashes([hashed[n] if n in hashed else _left_out(batch[stored[n]]) for n in wanted])
            prepared = Batch(range(len(batch)), columns, hasher.hash.intdigest(), hashes)
            return prepared, [name for name in used if is_uneven(columns[name])]

        done, uneven = 0, set[str]()
        for batch, names in in_order(prepare, filter(len, read([stored[name] for name in wanted]))):
            yield batch._replace(lines=range(done + 1, (done := done + len(batch.lines)) + 1))
            uneven.update(names)
        encoded = base64.b64encode(schema.remove_metadata().serialize()).decode()
        findings |= {
            "schema": encoded,
            "uneven": sorted(uneven),
            "classes": class_names(features),
            "has_rows": done > 0,
        }

    def adopt(self, path: str, findings: Findings) -> None:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(findings["schema"])))
        types = dict(zip(self._adopt_names(path, schema.names), schema.types))
        if self._first_path is None:
            self._first_path, self.stored_classes = path, findings["classes"]
        if findings["classes"] != self.stored_classes:
            first = shown_path(self._first_path)
            raise DataError(f"{shown_path(path)} names its classes unlike {first}. Pack them apart.")
        where = shown_path(path)
        for name in self.used_names() if findings["has_rows"] else ():
            own = self._own_types.setdefault(name, OwnType())
            own.see(types[name], name in findings["uneven"], f"{where}, column {name!r}")

    def settle(self) -> None:
        self.kinds = {name: repr(found) for name, found in self._own_types.items()}

    def finish(self, name: str, column: Any, rows: slice) -> Any:
        meaning, own, column = self.meaning(name), self._own_types.get(name), column[rows]
        if meaning == "text":
            is_text = getattr(column, "type", None) in (pa.string(), pa.large_string())
            return column if is_text else list(map(_as_text, python_values(column)))
        if meaning == "float":
            return as_floats(name, column)
        return own.restore(python_values(column)) if own and own.needs_restoring else column


class ArrowFileReader(ArrowReader):
    """Arrow's stream format, as Hugging Face saves it, or its file format."""

    form = "an Arrow table"

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        try:
            with pa.OSFile(local_path(path)) as file:
                is_file_format, _ = file.read(6) == b"ARROW1", file.seek(0)
                opened = pa.ipc.open_file(file) if is_file_format else pa.ipc.open_stream(file)
                stored = map(opened.get_batch, range(opened.num_record_batches)) if is_file_format else opened
                yield from self._batches(path, opened.schema, findings, partial(in_blocks, stored))
                if not is_file_format and file.read_at(8, file.size() - 8) != _END_OF_STREAM:
                    raise pa.ArrowInvalid("it is cut short")
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(f"{shown_path(path)} cannot be read as Arrow: {error}") from None


def rows_each(rows: int, nbytes: int, columns: int) -> int:
    """A power of two, so that batches stay as they are when rows are added."""
    return min(MOST_BATCH_ROWS, 1 << (2 * block_bytes(columns) * rows // max(1, nbytes)).bit_length() >> 1) or 1


def in_blocks(batches: Iterable[Any], names: list[str]) -> Iterator[Any]:
    for batch in (batch.select(names) for batch in batches):
        step = rows_each(len(batch), batch.nbytes, len(names))
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


class ParquetReader(ArrowReader):
    form = "a Parquet table"

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        with _opened(path) as file:
            yield from self._batches(path, file.schema_arrow, findings, partial(_read, file))


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with ParquetFile(local_path(path), **options) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(f"{shown_path(path)} cannot be read as Parquet: {error}") from None


def _read(file: Any, names: list[str]) -> Iterator[Any]:
    """A batch ends with its row group, so that it stays the same when others change. Tiny groups are joined."""
    groups, rows, size, block = list[int](), 0, 0, block_bytes(len(names))
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        groups, rows, size = [*groups, number], rows + group.num_rows, size + group.total_byte_size
        if size < block // 16 and number + 1 < file.num_row_groups:
            continue
        row_bytes = size / max(1, rows)
        if rows > _UNPROBED_ROWS:  # a long text that repeats is stored once
            probe = next(file.iter_batches(_PROBED_ROWS, groups, names))
            row_bytes = max(row_bytes, probe.nbytes / len(probe))
        count = -(-rows // (1 + int(max(rows * row_bytes / (2 * block), rows / MOST_BATCH_ROWS))))
        yield from file.iter_batches(max(1, count), groups, names)
        groups, rows, size = [], 0, 0


def _left_out(column: Any) -> Any:
    """It only tells rows apart, so it need not be something that a pack can hold."""
    with suppress(DataError):
        row_texts([cells := python_values(plain(column, ""))])
        return cells
    is_time = pa.types.is_temporal(column.type)
    return list(map(str, column.cast(pa.int64()).to_pylist())) if is_time else [""] * len(column)


def _as_text(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return None if is_gap(cell) else str(cell.tolist() if getattr(cell, "ndim", 0) else cell)
