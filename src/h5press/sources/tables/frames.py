"""Tables in memory: pandas, and anything with Arrow's stream interface, such as Polars and DuckDB."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from h5press.errors import DataError
from h5press.format.values import dumps
from h5press.recipe import Recipe
from h5press.sources.objects import from_pandas
from h5press.sources.tables.arrow_cells import plain
from h5press.sources.tables.parquet import ArrowReader, Hasher, in_blocks, rows_each
from h5press.sources.tables.reader import Batch, Findings, in_order
from h5press.sources.tables.row_texts import row_hashes


class StreamReader(ArrowReader):
    """A frame is read once, by the process that runs the job."""

    def __init__(self, recipe: Recipe, frame: Any) -> None:
        super().__init__(recipe)
        self._frame = frame
        self.is_in_memory = hasattr(frame, "slice") or hasattr(frame, "iloc")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_frame": None}

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        try:
            stream = pa.RecordBatchReader.from_stream(self._frame)
            yield from self._batches(path, stream.schema, findings, partial(in_blocks, stream))
        except pa.ArrowException as error:
            raise DataError(f"{path} cannot be read as a table: {error}") from None


class PandasReader(StreamReader):
    """Only its text goes through Arrow, which would take NaN for a missing value, and refuse many objects."""

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        self._adopt_names(path, list(self._frame.columns))
        columns, count = {name: _column_of(self._frame[name]) for name in self.used_names()}, len(self._frame)
        step = rows_each(count, sum(getattr(c, "nbytes", 64 * count) for c in columns.values()), len(columns))

        def batch(start: int) -> Batch:
            own = {name: column[start : start + step] for name, column in columns.items()}
            own |= {name: plain(c, path) for name, c in own.items() if isinstance(c, pa.Array | pa.ChunkedArray)}
            hashes = row_hashes(list(own.values())) if self.hashes_rows else None
            return Batch(range(start, min(start + step, count)), own, _fingerprint(own), hashes)

        yield from in_order(batch, range(0, count, step))

    def adopt(self, path: str, findings: Findings) -> None:
        pass


def _column_of(series: Any) -> Any:
    from pandas.api.types import infer_dtype

    if infer_dtype(getattr(series.dtype, "categories", series)) == "string":
        with suppress(pa.ArrowException, UnicodeError):
            return pa.array(series, from_pandas=True)
    return from_pandas(series)


def _fingerprint(columns: dict[str, Any]) -> int:
    hasher = Hasher()
    for name, column in columns.items():
        hasher.write(ascii((name, type(column).__name__, getattr(column, "dtype", ""), len(column))).encode())
        if isinstance(column, pa.Array):
            hasher.add_arrow({name: column})
        elif isinstance(column, np.ndarray):
            hasher.write(np.ascontiguousarray(column).view(np.uint8))
        else:
            try:
                hasher.write(dumps(column))
            except DataError:  # it is named with its row later
                return secrets.randbits(64)
    return hasher.hash.intdigest()
