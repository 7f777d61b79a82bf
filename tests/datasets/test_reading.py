"""HDFDataset: indexing, workers, casts and several files."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, pack
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from h5press import H5pressError, HDFDataset

ROWS = [
    {"x": torch.full((2, 3), row), "y": row, "name": f"n{row}", "tokens": np.arange(row % 4, dtype=np.uint16)}
    for row in range(40)
]
DENSE = [{key: row[key] for key in ("x", "y", "name")} for row in ROWS]


@pytest.fixture(params=[None, "zstd"])
def ds(request):
    return pack(ROWS, compression=request.param)


@pytest.mark.parametrize(
    "index",
    [
        [5, 1, 5],
        [-1, 0],
        [],
        slice(None, None, -1),
        slice(3, 9),
        slice(9, 3),
        np.arange(40) % 3 == 0,
        torch.tensor([7, 2]),
        range(3),
        np.array([3], np.uint8),
    ],
    ids=str,
)
def test_rows_are_indexed_as_numpy_does(ds, index):
    for view, rows in ((ds, np.arange(40)), (ds.select(slice(None, None, -1)), np.arange(40)[::-1])):
        wanted = rows[index.numpy() if torch.is_tensor(index) else index]
        assert_same(view[index, "y"], wanted)
        assert_same(view[index, "tokens"], [ROWS[row]["tokens"] for row in wanted])
        assert view[index]["name"] == [f"n{row}" for row in wanted] and view[index]["x"].shape == (len(wanted), 2, 3)


@pytest.mark.parametrize("index", [40, -41, [0, 40], [True], [0.5], (1, 2, 3)])
def test_bad_rows_are_index_errors(ds, index):
    with pytest.raises(IndexError):
        ds[index]


def test_columns(ds):
    assert ds[np.int64(3), "name"] == ds[torch.tensor(3), "name"] == "n3"
    assert ds[3, ["name", "y"]] == {"name": "n3", "y": 3}
    assert list(ds[["y", "x"]]) == ["y", "x"] and list(ds.to_dict()) == list(ds.column_names) == list(ROWS[0])
    assert list(ds.select([4, 2, 9], ["y"]).select(slice(1, None))) == [{"y": 2}, {"y": 9}]
    with pytest.raises(KeyError, match="Did you mean 'tokens'"):
        ds["token"]
    nested = pack([{"meta": {"a": 1, "b": 2}, "c": 3}], "nested.h5")
    assert (nested[0, "meta"], nested[0, "meta/b"]) == ({"a": 1, "b": 2}, 2)


def test_a_column_that_is_not_asked_for_is_not_read():
    import h5py

    pack(ROWS).close()
    with h5py.File("out.h5", "r+") as file:
        del file["tokens"]
    ds = HDFDataset("out.h5")
    assert ds[3, "y"] == 3 and next(iter(ds.select(columns="y").loader(2)))["y"].tolist() == [0, 1]
    with pytest.raises(H5pressError, match="tokens"):
        ds[3]


def test_copies_and_threads(ds):
    ds[0]
    assert len(pickle.dumps(ds)) < 2000
    for other in (pickle.loads(pickle.dumps(ds)), copy.deepcopy(ds), HDFDataset("out.h5", open_hdf=False)):
        assert other == ds
        with ThreadPoolExecutor(4) as threads:
            assert_same(list(threads.map(other.__getitem__, list(range(40)) * 5)), ROWS * 5)
    assert ds.select(slice(0, 5)) == pack(ROWS[:5], "b.h5") != ds.select(slice(1, 6))
    assert "40 rows, x: int64 (2, 3), y: int64, name: str, tokens: uint16 (?)" in repr(ds)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers(context):
    ds = pack(DENSE, compression="lz4")
    ds[0]
    expected = list(DataLoader(DENSE, 8))
    assert_same(list(DataLoader(ds, 8, num_workers=1, multiprocessing_context=context)), expected)
    assert_same(
        list(ds.loader(8, num_workers=2 if context == "fork" else 1, multiprocessing_context=context)), expected
    )


def sort_then_collate(rows):
    rows.sort(key=lambda row: -row["y"])
    return default_collate(rows)


def pop_then_collate(rows):
    return [row.pop("name") for row in rows], default_collate(rows[1:])


@pytest.mark.parametrize("collate", [None, sort_then_collate, pop_then_collate, list])
def test_a_stock_dataloader_gives_what_a_list_of_dicts_would(collate):
    ds = pack(DENSE)
    for wrap in (
        lambda rows: rows,
        lambda rows: Subset(Subset(rows, range(39, 0, -1)), [5, 1, 30]),
        lambda rows: ConcatDataset([rows, copy.deepcopy(rows)]),
    ):
        assert_same(
            list(DataLoader(wrap(ds), 4, collate_fn=collate)),
            list(DataLoader(wrap(copy.deepcopy(DENSE)), 4, collate_fn=collate)),
        )


@pytest.mark.parametrize(
    "row",
    [
        (np.ones(2), 1.5, True, np.float16(2)),
        (torch.ones(()), "a"),
        torch.ones(2).bfloat16(),
        3,
        {"a": {"b": 1}, "c": b"x"},
    ],
    ids=str,
)
def test_default_collation_of_other_items(row):
    assert_same(next(iter(DataLoader(pack([row] * 3), 3))), default_collate([row] * 3))


def test_a_subclass_keeps_its_own_rows_in_a_dataloader():
    class Labels(HDFDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)["y"]

    pack(DENSE)
    assert next(iter(DataLoader(Labels("out.h5"), 3))).tolist() == [0, -1, -2]


def test_changing_a_row_in_place_changes_nothing_else(ds):
    ds.transform = lambda row: row["x"].add_(1)
    for _ in range(2):
        assert [batch[:, 0, 0].tolist() for batch in ds.loader(40)] == [list(range(1, 41))]
    assert ds[[0, 1]][:, 0, 0].tolist() == [1, 2] and ds[0, "y"] == 0


def test_a_relative_path_survives_chdir(ds):
    pickled = pickle.dumps(HDFDataset("out.h5"))
    ds.close()
    os.chdir("/")
    assert pickle.loads(pickled)[3, "y"] == 3


def test_reading_takes_no_lock_and_writes_nothing(ds):
    import fcntl

    before = os.stat(".").st_mtime_ns
    ds.close()
    with open("out.h5", "rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert HDFDataset("out.h5")[3, "y"] == 3
    assert os.stat(".").st_mtime_ns == before


def test_more_packs_than_descriptors():
    content = Path(pack(ROWS[:3]).path).read_bytes()
    for number in range(600):
        Path(f"part{number}.h5").write_bytes(content)
    script = "import h5press; ds = h5press.HDFDataset('part*.h5'); print(sum(b['y'].sum().item() for b in ds.select(columns='y').loader(500, True)))"
    done = subprocess.run(
        ["sh", "-c", 'ulimit -n 256; exec "$0" -c "$1"', sys.executable, script], capture_output=True, text=True
    )
    assert done.stdout == "1800\n", done.stderr


def test_several_files_read_as_one():
    pack([{"a": 1, "t": [1]}, {"a": 2, "t": [2]}], "part2.h5")
    pack([{"a": 0.5, "t": [3, 4]}], "part10.h5")
    ds = HDFDataset("part*.h5")
    assert ds[[2, 0, 2, 1], "a"].tolist() == [0.5, 1, 0.5, 2] and len(ds[[]]["t"]) == 0
    assert next(iter(ds.loader(3)))["t"].tolist() == [[1, 0], [2, 0], [3, 4]]
    pack([{"a": 1}], "part11.h5")
    with pytest.raises(H5pressError, match=r"part11\.h5 does not go with.*'t' is missing"):
        HDFDataset("part*.h5")


def test_a_file_overwritten_in_place_or_replaced_is_never_mixed(ds):
    pickled = pickle.dumps(ds)
    pack(ROWS[::-1])
    assert ds[0, "y"] == 0
    ds.close()
    pack(ROWS[::-1])
    with pytest.raises(H5pressError, match="version being read is gone"):
        pickle.loads(pickled)[0]
    fresh = HDFDataset("out.h5")
    fresh[[0]]
    Path("out.h5").write_bytes(b"")
    with pytest.raises(H5pressError, match="changed in place"):
        fresh[[0]]


def test_close(ds):
    with ds as opened:
        assert opened[1, "y"] == 1
    with pytest.raises(H5pressError, match="closed"):
        ds[1]
    assert ds.open().attrs["length"] == 40
    ds.close(remove_file=True)
    assert not os.path.exists("out.h5")


@pytest.mark.parametrize(
    ("cast", "expected"),
    [
        ("as_builtin", [[1.0], [1.0], 2, "s"]),
        ("to_torch_or_builtin", [torch.ones(1), torch.ones(1).double(), torch.tensor(2), "s"]),
        ("to_torch_src", [torch.ones(1), torch.ones(1).double(), torch.tensor(2), "s"]),
        ("to_torch_or_numpy", [torch.ones(1), torch.ones(1).double(), torch.tensor(2), np.str_("s")]),
        ("to_numpy_src", [np.ones(1, np.float32), np.ones(1), np.int64(2), np.str_("s")]),
    ],
)
def test_casts(cast, expected):
    assert_same(list(pack([(torch.ones(1), np.ones(1), 2, "s")], ds_kwds={"cast": cast})[0]), expected)


def test_keep_padding_and_added_columns(ds):
    row = HDFDataset("out.h5", keep_padding=["tokens"], return_added_columns=True)[2]
    assert (row["tokens"].tolist(), row["tokens__shape"].tolist()) == ([0, 1, 0], [2])
