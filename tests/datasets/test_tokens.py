"""HDF5Handler and WindowDataset."""

import os

import h5py
import numpy as np
import psutil
import pytest
import torch
from helpers import assert_same, pack
from torch.utils.data import DataLoader

from h5press import H5pressError, HDF5Handler, WindowDataset

GROUP = {
    "ids": [torch.arange(number) for number in range(12)],
    "a/b": [torch.ones(2, 3).T.bfloat16(), torch.tensor(True), torch.ones(1, dtype=torch.uint16)],
    "a/b/c": [torch.ones(1)],
    "none": [],
}


def test_save_and_load_keep_numeric_order_and_sort_files():
    path = HDF5Handler.save("out", "part10", GROUP)
    assert path == "out/part10.h5" and os.listdir("out") == ["part10.h5"]
    assert_same(HDF5Handler.load(path, share_memory=False), GROUP)
    with h5py.File("out/part2.hdf5", "w") as file:
        file.create_dataset("ids/data_0", data=np.array([7], ">i2"), compression="gzip")
    loaded = HDF5Handler.load("out")
    assert_same(loaded["ids"], [torch.tensor([7], dtype=torch.int16), *GROUP["ids"]])
    assert loaded["ids"][0].is_shared() and HDF5Handler.get_metadata("out") == {
        "ids": 13,
        "a/b": 3,
        "a/b/c": 1,
        "none": 0,
    }
    with pytest.raises(FileNotFoundError):
        HDF5Handler.load("nowhere")


def test_a_failed_save_leaves_the_old_file():
    HDF5Handler.save(".", "a", GROUP)
    with pytest.raises(TypeError):
        HDF5Handler.save(".", "a", {"ids": [torch.ones(1), "text"]})
    assert HDF5Handler.get_metadata("a.h5")["ids"] == 12 and os.listdir() == ["a.h5"]


def test_many_shared_tensors_take_few_descriptors():
    pack({"ids": np.arange(100_000).reshape(-1, 1), "text": ["x"] * 100_000})
    before = psutil.Process().num_fds()
    loaded = HDF5Handler.load("out.h5")
    assert psutil.Process().num_fds() < before + 5 and loaded["ids"][-1].tolist() == [99_999]
    assert HDF5Handler.get_metadata("out.h5") == {"ids": 100_000}


@pytest.mark.parametrize("stride", [None, 1, 7])
@pytest.mark.parametrize("kind", ["pack", "compressed", "packs", "groups"])
def test_windows_run_over_the_rows_end_to_end(kind, stride):
    rows = np.split(np.arange(200, dtype=np.int32), [3, 3, 4, 50, 52, 120])
    for number, part in enumerate([rows] if kind in ("pack", "compressed") else [rows[:4], rows[4:]]):
        if kind == "groups":
            HDF5Handler.save("data", str(number), {"tokens": part})
        else:
            pack({"tokens": part}, f"data/{number}.h5", compression="zstd" if kind == "compressed" else None)
    ds = WindowDataset("data", "tokens", 10, stride)
    inputs = torch.arange(0, 190, stride or 10)[:, None] + torch.arange(10)
    expected = {"input_ids": inputs, "target_ids": inputs + 1}
    for batches in (ds.loader(999), DataLoader(ds, 999), DataLoader(list(ds), 999)):
        assert_same(list(batches), [expected])
    shuffled = torch.cat([batch["input_ids"][:, 0] for batch in ds.loader(4, True, num_workers=1)]).tolist()
    assert shuffled != sorted(shuffled) == inputs[:, 0].tolist()


def test_windows_need_enough_tokens():
    pack({"tokens": [[1, 2]], "text": ["a"]})
    for column, message in (("tokens", "too few"), ("text", "not tokens"), ("token", "Did you mean")):
        with pytest.raises(H5pressError, match=message):
            WindowDataset("out.h5", column, 2)


def test_windows_of_one_split():
    pack({"tokens": np.split(np.arange(60), [7, 30, 31, 40]), "split": ["train", "val", "train", "train", "val"]})
    wanted = [*range(7), *range(30, 40)]
    ds = WindowDataset("out.h5", "tokens", 3, 1, split="train")
    assert next(iter(ds.loader(99)))["input_ids"].tolist() == [wanted[at : at + 3] for at in range(14)]


def test_a_member_that_links_to_another_file_is_read_from_there():
    HDF5Handler.save(".", "other", {"x": [torch.tensor([1]), torch.tensor([2])]})
    HDF5Handler.save(".", "own", {"x": [torch.tensor([7])]})
    with h5py.File("own.h5", "r+") as file:
        file["x/data_1"] = h5py.ExternalLink("other.h5", "x/data_0")
    assert [tensor.item() for tensor in HDF5Handler.load("own.h5")["x"]] == [7, 1]
