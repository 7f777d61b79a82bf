"""Tables in memory as sources, and packs as Arrow tables."""

import datetime
import decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, pack, update

import h5press
from h5press import H5pressError

TABLE = pa.table(
    {
        "id": [2**53 + 1, None, 3],
        "small": pa.array([1, 2, 3], pa.int8()),
        "x": [0.5, None, -1.0],
        "text": ["Zoë", None, ""],
        "blob": [b"\xff", b"", None],
        "ok": [True, None, False],
        "day": [datetime.date(2020, 1, 2), None, datetime.date(1969, 1, 1)],
        "when": [datetime.datetime(2020, 1, 2, 3, 4, 5, 6)] * 3,
        "price": [decimal.Decimal("1.50"), decimal.Decimal("2.25"), None],
        "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "tokens": pa.array([[1], None, []], pa.list_(pa.int32())),
    }
)
FRAMES = {
    "Arrow": lambda table: table,
    "batches": lambda table: pa.RecordBatchReader.from_batches(table.schema, table.to_batches(2)),
    "Polars": pl.from_arrow,
    "DuckDB": lambda table: duckdb.connect().from_arrow(table),
}


@pytest.mark.parametrize("make", FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize("output", ["out.h5", "out/"])
def test_a_frame_gives_what_its_parquet_file_would(make, output):
    pq.write_table(TABLE, "t.parquet")
    ds = pack(make(TABLE), output)
    assert ds.digest == pack("t.parquet", f"file{output}").digest
    assert ds.to_arrow().to_pylist() == TABLE.to_pylist()


def test_pandas_keeps_what_arrow_would_change():
    columns = {"x": [np.nan, 1.0], "kind": pd.Categorical(["b", None]), "odd": [[1, "a"], []], "n": np.uint8([1, 2])}
    expected = [
        {"x": np.float64("nan"), "kind": "b", "odd": [1, "a"], "n": np.uint8(1)},
        {"x": np.float64(1), "kind": None, "odd": [], "n": np.uint8(2)},
    ]
    assert_same(list(pack(pd.DataFrame(columns, index=[7, 5]))), expected)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_takes_the_options_of_a_table(make):
    def frame(count):
        return make({"id": list(range(count)), "kind": ["dog", "cat"] * (count // 2), "other": [0.5] * count})

    options = {"columns": {"kind": "class"}, "select": ["id", "kind"], "key": "id", "split": {"val": 0.5}}
    before = list(update(frame(40), transform=dict, num_workers=2, **options))
    ds = update(frame(44), transform=dict, num_workers=2, **options)
    assert (ds.summary.evaluated, ds.classes, ds.column_names) == (4, ["cat", "dog"], ("id", "kind", "split"))
    assert list(ds)[:40] == before and ds[0]["kind"] == 1


def test_a_frame_that_was_edited_in_place_is_noticed():
    frame = pd.DataFrame({"n": range(9), "text": list("abcdefghi")})
    update(frame)
    assert not update(frame).summary.changed
    for column, value in (("n", -1), ("text", "z")):
        frame.loc[4, column] = value
        assert update(frame)[4, column] == value


def test_a_bad_value_in_a_frame_is_named():
    with pytest.raises(H5pressError, match=r"row 1.*'x'"):
        pack(pd.DataFrame({"x": [1, "a"]}))
    with pytest.raises(H5pressError, match="no rows"):
        pack(TABLE[:0])


def test_others_query_a_pack(photos):
    ds = pack(photos)
    table = ds.to_arrow()
    assert table.column_names == ["label", "path"]
    assert duckdb.sql('select label, count(*) from "table" group by 1 order by 1').fetchall() == [(0, 6), (1, 6)]
    assert pl.from_arrow(table)["path"].to_list() == table.to_pandas()["path"].tolist() == ds["path"]
    assert ds.select(rows=[7, 0], columns=["label"]).to_arrow().to_pydict() == {"label": [1, 0]}
    assert len(h5press.HDFDataset(["out.h5", "out.h5"]).to_arrow()) == 24
    with pytest.raises(H5pressError, match="None of these columns"):
        ds.select(columns=["image"]).to_arrow()


def test_columns_that_are_declared():
    assert pack(pd.DataFrame({"t": [np.nan, 1.5]}), columns={"t": "text"})["t"] == [None, "1.5"]
    assert pack(TABLE, columns={"price": "float"})["price"] == [1.5, 2.25, None]
    with pytest.raises(H5pressError, match="named by text"):
        pack(pd.DataFrame([[1, 2]]), select="0")


def test_a_date_that_python_cannot_hold():
    with pytest.raises(H5pressError, match="'day' has a time outside"):
        pack(duckdb.sql("select 'infinity'::date as day"))


def test_times_keep_their_type_and_their_instant():
    times = pd.to_datetime(["2020-01-01", "2020-07-01"]).tz_localize("Europe/Prague")
    ds = pack(pa.table({"when": times, "day": [datetime.date(2020, 1, 2), None]}))
    assert ds.to_arrow()["when"].to_pylist() == times.tolist()
    assert ds.select(rows=[1]).to_arrow().schema.types == [pa.timestamp("us", "UTC"), pa.date32()]
