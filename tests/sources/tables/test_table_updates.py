"""What an update of a table reads, evaluates and stores."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import pack, update

import h5press
from h5press.sources import inputs
from h5press.sources.tables import holding, reader
from h5press.sources.tables.parsed import ParsedTable


@pytest.fixture(autouse=True)
def trusts_new_files(monkeypatch):
    monkeypatch.setattr(inputs, "time", SimpleNamespace(time_ns=lambda: 2**63))


@pytest.fixture
def parsed():
    """The names of the files that have been parsed since the last look."""
    with patch.object(ParsedTable, "_parse", autospec=True, side_effect=ParsedTable._parse) as spy:

        def look():
            names = [os.path.basename(call.args[1]) for call in spy.call_args_list]
            spy.reset_mock()
            return names

        yield look


def rows_of(numbers):
    return [{"n": n, "text": f"row {n}", "kind": "abc"[int(n) % 3]} for n in numbers]


def write(name, rows):
    path = Path("data", name)
    path.parent.mkdir(exist_ok=True)
    time.sleep(0.01)  # a tick of the file system's clock
    if path.suffix == ".parquet":
        return pq.write_table(pa.Table.from_pylist(rows), path)
    as_csv = [",".join(map(str, cells)) for cells in (rows[0], *(row.values() for row in rows))]
    return path.write_text("\n".join(as_csv if path.suffix == ".csv" else map(json.dumps, rows)) + "\n")


def shout(row):
    return {**row, "text": row["text"].upper()}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("output", ["out.h5", "out/"])
@pytest.mark.parametrize(
    "options", [{}, {"columns": {"kind": "class"}}, {"key": "n"}, {"split": {"val": 0.3}, "max_shrink": 1}], ids=str
)
def test_unchanged_files_are_not_read(suffix, output, options, parsed):
    for number in range(6):
        write(f"{number}.{suffix}", rows_of(range(10 * number, 10 * number + 10)))
    update("data", output, **options)
    assert len(parsed()) == 6
    assert not update("data", output, **options).summary.changed and parsed() == []
    os.remove(f"data/0.{suffix}")
    write(f"3.{suffix}", rows_of(range(100, 112)))
    ds = update("data", output, **options)
    assert parsed() == [f"3.{suffix}"] and (ds.summary.evaluated, ds.summary.reused) == (12, 40)
    assert ds["n"].tolist() == [*range(10, 30), *range(100, 112), *range(40, 60)]
    assert ds.digest == pack("data", f"clean{output}", **options).digest


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("output", ["out.h5", "out/"])
def test_one_file_changes_the_type_of_all_and_back(suffix, output):
    for number in range(5):
        write(f"{number}.{suffix}", rows_of([number] * 3))
    first = update("data", output).digest
    write(f"9.{suffix}", rows_of([0.5]))
    ds = update("data", output)
    assert ds["n"].dtype == np.float64 and ds.digest == pack("data", f"clean{output}").digest
    os.remove(f"data/9.{suffix}")
    assert update("data", output).digest == first


def test_a_new_class_leaves_no_stale_number():
    write("0.csv", rows_of([0, 1]))
    update("data", columns={"kind": "class"})
    ds = update("data", columns={"kind": "class"}, classes=["a", "b", "z"])
    assert ds.targets == [0, 1]
    write("1.csv", rows_of([2]))
    assert update("data", columns={"kind": "class"}, classes=["a", "b", "z", "c"]).targets == [0, 1, 3]


def test_only_the_row_groups_that_changed_are_written():
    numbers = np.random.default_rng(0).random(400_000)
    pq.write_table(pa.table({"x": numbers}), "t.parquet", row_group_size=50_000)
    update("t.parquet", "out/")
    numbers[120_000] = 7
    pq.write_table(pa.table({"x": numbers}), "t.parquet", row_group_size=50_000)
    ds = update("t.parquet", "out/")
    assert ds.summary.evaluated == 50_000 and np.array_equal(ds["x"], numbers)


@pytest.mark.parametrize("workers", [0, 2])
def test_appended_lines_alone_are_transformed(workers):
    write("0.jsonl", rows_of(range(50)))
    write("1.jsonl", rows_of(range(50, 90)))
    update("data", "out/", shout, num_workers=workers)
    write("1.jsonl", rows_of([*range(50, 95), 50]))
    ds = update("data", "out/", shout, num_workers=workers)
    assert ds.summary.evaluated == 6 and list(ds) == list(map(shout, rows_of([*range(95), 50])))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("transform", [None, shout])
def test_a_table_too_large_to_hold(suffix, transform, monkeypatch):
    monkeypatch.setattr(holding, "HELD_BYTES", 3000)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1000)
    write(f"t.{suffix}", rows := rows_of(range(2000)))
    assert list(pack("data", "out/", transform, num_workers=2)) == list(map(transform or dict, rows))


def test_a_plain_table_stores_little_but_its_values():
    numbers = np.random.default_rng(0).random((4, 200_000))
    pq.write_table(pa.table(dict(zip("abcd", numbers))), "t.parquet")
    pack("t.parquet")
    assert os.path.getsize("out.h5") < 1.02 * numbers.nbytes


def test_rows_without_keys_are_compared_by_their_values():
    write("t.csv", rows_of([1, 2, 2, 3, 4]))
    pack("data", "a.h5")
    write("t.csv", rows_of([0, 1, 2, 3, 4, 4]))
    pack("data", "b.h5")
    found = h5press.diff("a.h5", "b.h5")
    assert (found.added, found.removed, found.changed) == ([0, 5], [2], [])


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_files_that_are_parsed_side_by_side_keep_their_order(suffix, monkeypatch):
    monkeypatch.setattr("h5press.sources.tables.parsed._FEWEST_THREADED_BYTES", 0)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 300)
    for number in range(20):
        write(f"{number}.{suffix}", rows_of(range(number * number, (number + 1) ** 2)))
    assert list(pack("data")) == rows_of(range(400))
    Path(f"data/7.{suffix}").write_bytes(b"\xff" * 9)
    with pytest.raises(h5press.H5pressError, match=rf"data/7\.{suffix}"):
        pack("data")


def test_a_new_partition_changes_how_the_others_are_spelled():
    for name in ("p=01", "p=02", "p=q"):
        Path("data", name).mkdir(parents=True)
        write(f"{name}/a.csv", rows_of([1]))
        ds = update("data", columns={"p": "class"}, classes=["1", "2", "01", "02", "q"])
    assert ds.targets == [2, 3, 4]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("options", [{}, {"transform": shout, "seed": 1}, {"key": "n"}], ids=["plain", "seed", "key"])
def test_a_new_first_file_has_another_order_of_columns(suffix, options):
    write(f"1.{suffix}", rows_of(range(9)))
    update("data", **options)
    write(f"0.{suffix}", [dict(reversed(row.items())) for row in rows_of([20])])
    ds = update("data", **options)
    assert ds.digest == pack("data", "clean.h5", **options).digest and len(ds) == 10
    assert not update("data", **options).summary.changed


def test_another_order_of_columns_moves_no_row_unnoticed():
    write("1.csv", rows_of(range(40)))
    update("data", split={"val": 0.5})
    write("0.csv", [dict(reversed(row.items())) for row in rows_of([50])])
    with pytest.raises(h5press.H5pressError, match="another split"):
        update("data", split={"val": 0.5})


def test_keys_that_differ_in_case_give_no_classes():
    write("0.jsonl", [{"a": 1, "b": 1, "kind": "x"}])
    write("1.jsonl", [{"a": 1, "b": 1, "Kind": "y"}])
    assert pack("data", columns={"kind": "class"}).classes == ["x"]
