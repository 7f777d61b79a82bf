"""Streams Parquet files as batches of columns."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow
import pyarrow.parquet

from h5press.errors import DataError
from h5press.recipe import Recipe
from h5press.sources.base import shown_path
from h5press.sources.inputs import local_path
from h5press.sources.parquet_cells import from_arrow, row_texts
from h5press.sources.parquet_types import OwnType
from h5press.sources.table_files import BATCH_BYTES, BATCH_ROWS, Batch, TableReader, as_floats


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with pyarrow.parquet.ParquetFile(local_path(path), **options) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(f"{shown_path(path)} cannot be read as Parquet: {error}") from None


class ParquetReader(TableReader):
    unit = "record"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._own_types: dict[str, OwnType] = {}

    def stored_classes(self, path: str) -> dict[str, list[str]]:
        """As Hugging Face writes them."""
        with _opened(path) as file, suppress(KeyError, ValueError, AttributeError):
            schema = file.schema_arrow
            features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
            return {
                name: list(map(str, feature["names"]))
                for name, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
                if name in schema.names and pyarrow.types.is_integer(schema.field(name).type)
            }
        return {}

    def batches(self, path: str) -> Iterator[tuple[Batch, list[str]]]:
        with _opened(path) as file:
            names, done = self._adopt_names(path, file.schema_arrow.names), 0
            size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
            count = max(1, min(BATCH_ROWS, BATCH_BYTES * file.metadata.num_rows // max(1, size)))
            stored = dict(zip(names, file.schema_arrow.names))
            used = [name for name in self.names if self.is_used(name)]
            read = self.names if self.reads_whole_rows or not used else used
            for batch in file.iter_batches(count, columns=[stored[name] for name in read]):
                columns = {}
                for name in used:
                    where = f"{shown_path(path)}, column {name!r}"
                    columns[name] = from_arrow(batch[stored[name]], where)
                    self._own_types.setdefault(name, OwnType()).see(batch[stored[name]], where)
                whole = [columns[name] if name in columns else _left_out(batch[stored[name]]) for name in read]
                yield Batch(path, range(done + 1, done + len(batch) + 1), columns, {}), row_texts(whole)
                done += len(batch)

    def settle(self) -> None:
        self.kinds = {name: repr(found) for name, found in self._own_types.items()}

    def finish(self, name: str, cells: Sequence[Any]) -> Sequence[Any]:
        meaning = self.meaning(name)
        if meaning == "text":
            return list(map(_as_text, cells))
        return as_floats(name, cells) if meaning == "float" else self._own_types[name].restore(cells)


def _left_out(column: Any) -> Any:
    """It only tells rows apart, so it need not be something that a pack can hold."""
    with suppress(DataError):
        row_texts([cells := from_arrow(column, "")])
        return cells
    is_time = pyarrow.types.is_temporal(column.type)
    return list(map(str, column.cast(pyarrow.int64()).to_pylist())) if is_time else [""] * len(column)


def _as_text(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return None if cell is None else str(cell.tolist() if getattr(cell, "ndim", 0) else cell)
