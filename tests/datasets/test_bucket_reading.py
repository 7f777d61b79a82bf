"""Reading from a bucket, against the arrays that were packed."""

import os
import pickle
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import ROOT, pack, run_json
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import h5press
from h5press import H5pressError, HDFDataset, LazyArray, WindowDataset
from h5press.datasets.loading.lanes import LaneOrder, Lanes
from h5press.datasets.loading.steps import Steps
from h5press.storage.remote import pages

DATA = ROOT / "tests" / "data" / "format-1"


def uploaded(bucket, source, name="train/", **options):
    pack(source, name, **options)
    if name.endswith("/"):
        return bucket.upload(name[:-1])
    bucket.store.put_file(name, f"{bucket.url}/{name}")
    return f"{bucket.url}/{name}"


def images(count=4000, width=3000):
    x = np.random.default_rng(0).integers(256, size=(count, width), dtype=np.uint8)
    return {"x": x, "row": np.arange(count)}


def cache_bytes():
    return sum(
        path.stat().st_size
        for path in Path(os.environ["H5PRESS_CACHE"], "h5press-fetched").rglob("*")
        if path.is_file()
    )


def in_another_process(code):
    return subprocess.check_output([sys.executable, "-c", f"import h5press\n{code}"], text=True)


@pytest.mark.parametrize("name", ["train/", "train.h5"])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"col_kwds": {"compression": "lzf"}}])
def test_every_way_of_reading_gives_the_rows(bucket, name, options):
    generator = np.random.default_rng(0)
    rows = [
        {
            "row": row,
            "x": generator.random((5, 40)),
            "tokens": generator.integers(9, size=row % 700),
            "boxes": generator.random((row % 3, 4)),
            "wide": generator.integers(256, size=20_000, dtype=np.uint8),
            "text": None if row % 7 == 0 else "é" * (row % 90),
        }
        for row in range(500)
    ]
    ds = HDFDataset(uploaded(bucket, rows, name, **options, **({"shard_size": "2MB"} if name[-1] == "/" else {})))
    seen = []
    for batch in ds.loader(64, True):
        for at, row in enumerate(batch["row"].tolist()):
            seen.append(row)
            assert batch["text"][at] == rows[row]["text"]
            for column in ("x", "wide", "tokens", "boxes"):
                np.testing.assert_array_equal(batch[column][at][: len(rows[row][column])], rows[row][column])
    assert sorted(seen) == list(range(500)) != seen
    np.testing.assert_equal([ds[row] for row in (0, 77, 499)], [rows[0], rows[77], rows[499]])
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(ds))), rows)
    stock = DataLoader(ds.select(columns=["row", "wide"]), 50, True)
    assert all((batch["wide"][3].numpy() == rows[batch["row"][3]]["wide"]).all() for batch in stock)
    stream, windows = np.concatenate([row["tokens"] for row in rows]), WindowDataset(ds.path, "tokens", 100)
    found = sorted(window for batch in windows.loader(64, True) for window in batch["input_ids"].tolist())
    assert found == sorted(stream[: len(windows) * 100].reshape(-1, 100).tolist())


def test_only_what_is_needed_is_fetched_and_only_once(bucket):
    data = images()
    url = uploaded(bucket, data, shard_size="4MB")
    bucket.moved()
    assert sorted(torch.cat([b["row"] for b in HDFDataset(url).select(columns="row").loader(256, True)])) == list(
        range(4000)
    )
    assert bucket.moved()[0] < data["x"].nbytes / 10
    loader = HDFDataset(url).loader(256, True)
    assert all((batch["x"].numpy() == data["x"][batch["row"]]).all() for batch in loader)
    assert data["x"].nbytes <= bucket.moved()[0] < 1.05 * data["x"].nbytes
    bucket.asked()
    assert len(list(loader)) == 16 and bucket.asked() == {}
    in_another_process(f"list(h5press.HDFDataset({url!r}).loader(256, True))")
    assert not [path for _, path in bucket.link.requests if "/shards/" in path]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_worker_processes_find_what_was_fetched_ahead(bucket, context):
    data = images()
    ds = HDFDataset(uploaded(bucket, data, shard_size="4MB"), transform=dict)
    bucket.moved()
    batches = list(ds.loader(128, True, num_workers=2, multiprocessing_context=context))
    assert all((batch["x"].numpy() == data["x"][batch["row"]]).all() for batch in batches) and len(batches) == 32
    assert bucket.moved()[0] < 1.1 * data["x"].nbytes


def test_ten_times_the_cache_streams_through_it_and_it_may_be_deleted(bucket, monkeypatch):
    data = images(2000, 20_000)
    url = uploaded(bucket, data, shard_size="8MB")
    monkeypatch.setenv("H5PRESS_CACHE_SIZE", "4MB")
    mine = Path(os.environ["H5PRESS_CACHE"], "mine.txt")
    mine.write_text("not h5press's")
    bucket.moved()
    for batch in HDFDataset(url).loader(50, True):
        assert (batch["x"].numpy() == data["x"][batch["row"]]).all()
    assert 0 < cache_bytes() <= 4e6 and mine.exists() and bucket.moved()[0] < 1.1 * data["x"].nbytes
    monkeypatch.setattr(pages, "HELD_BYTES", 2 << 20)
    for batch in islice(HDFDataset(uploaded(bucket, data, "other.h5")).loader(50, True, num_workers=2), 8):
        shutil.rmtree(os.environ["H5PRESS_CACHE"], ignore_errors=True)
        assert (batch["x"].numpy() == data["x"][batch["row"]]).all()


def test_a_damaged_or_unusable_cache_gives_no_wrong_value(bucket, monkeypatch):
    data = images(500)
    code = f"print(int(h5press.HDFDataset({uploaded(bucket, data)!r})['x'].sum()))"
    assert int(in_another_process(code)) == data["x"].sum()
    for path in Path(os.environ["H5PRESS_CACHE"], "h5press-fetched").glob("*/*/*"):
        path.write_bytes(bytes(path.stat().st_size))
    assert int(in_another_process(code)) == data["x"].sum()
    monkeypatch.setenv("H5PRESS_CACHE", "/dev/null/cache")
    assert int(in_another_process(code)) == data["x"].sum()


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_faults_are_tried_again_and_bytes_that_were_damaged_on_their_way_too(bucket, compression):
    data = images(1000)
    ds, faults = HDFDataset(uploaded(bucket, data, compression=compression)), iter([503, "cut", 500, "flip"])
    ds[0]
    bucket.link.fault = lambda method, path: next(faults, None) if method == "GET" else None
    assert all((batch["x"].numpy() == data["x"][batch["row"]]).all() for batch in ds.loader(100))
    assert next(faults, None) is None


@pytest.mark.parametrize(
    "options", [{}, {"compression": "lz4"}, {"col_kwds": {"compression": "lzf"}}, {"layout": "padded"}]
)
def test_a_damaged_object_is_never_read_as_values(bucket, options):
    url = uploaded(bucket, images(500), "train.h5", **options)
    stored = bytearray(Path("train.h5").read_bytes())
    stored[len(stored) // 2] ^= 4
    bucket.store.pipe_file(url, bytes(stored))
    with pytest.raises(H5pressError, match=r"train\.h5.*damaged"):
        HDFDataset(url)["x"]


def test_released_packs_are_read_from_a_bucket(bucket):
    shutil.copytree(DATA, "data")
    url = bucket.upload("data")
    names = [path.name for path in DATA.iterdir() if path.suffix == ".h5" or (path / "versions").is_dir()]
    assert len(names) > 1
    for name in names:
        assert HDFDataset(f"{url}/{name}").select(slice(None)) == HDFDataset(DATA / name).select(slice(None))
        assert h5press.verify(f"{url}/{name}").ok


def test_a_state_resumes_on_a_url_or_a_local_copy_without_what_came_before(bucket, monkeypatch):
    data = images(600, 200_000)
    url = uploaded(bucket, data, shard_size="40MB")
    monkeypatch.setattr(h5press.datasets.loading.lanes, "MOST_LANES", 8)
    loader = HDFDataset(url).select(columns="row").loader(20, True, seed=1)
    batches = iter(loader)
    list(islice(batches, 24))
    state, rest = loader.state_dict(), torch.cat([batch["row"] for batch in batches]).tolist()
    bucket.moved()
    for path in (url, "train"):
        resumed = HDFDataset(path).loader(30, True)
        resumed.load_state_dict(state)
        assert torch.cat([batch["row"] for batch in resumed]).tolist() == rest
    assert bucket.moved()[0] < 0.3 * data["x"].nbytes


@given(st.integers(1, 3000), st.integers(1, 10**6), st.integers(1, 9), st.integers(1, 40), st.integers(0, 2999))
def test_any_number_of_ranks_takes_the_same_rows_at_each_step(length, row_bytes, ranks, batch, start):
    order, start = LaneOrder(length, Lanes.of(length, row_bytes), [length]), start % length
    whole = order.slice(0, length)
    assert sorted(whole) == list(range(length))
    steps = Steps(start, length, batch, ranks, even=False, drop_last=False)
    dealt = [[rows for _, rows in steps.batches(rank, order)] for rank in range(ranks)]
    for step in range(len(dealt[0])):
        taken = np.concatenate([own[step] for own in dealt if step < len(own)])
        assert sorted(taken) == sorted(whole[steps.position_after(step) : steps.position_after(step + 1)])


@pytest.mark.parametrize(("ranks", "batch"), [(4, 64), (3, 50), (7, 32), (16, 4)])
def test_ranks_own_their_blocks_and_batches_are_mixed(ranks, batch):
    length = 400_000
    order = LaneOrder(length, Lanes.of(length, 3000), [0])
    steps = Steps(0, length, batch, ranks, even=True, drop_last=False)
    fetched = sum(
        len(order.widener()(np.concatenate([rows for _, rows in steps.batches(rank, order)]))) for rank in range(ranks)
    )
    assert fetched < 1.15 * length
    classes = [len(set(rows // 800)) for rows in order.slice(0, 256 * 1000).reshape(-1, 256)]
    assert np.mean(classes) > 0.9 * 500 * (1 - (1 - 1 / 500) ** 256)


def test_other_peoples_files_are_fetched_by_the_chunk(bucket):
    volume = np.random.default_rng(0).integers(999, size=(128, 256, 256), dtype=np.uint16)
    with h5py.File("v.h5", "w") as file:
        file.create_dataset("a/zipped", data=volume, chunks=(32, 32, 32), compression="gzip")
        file["plain"], file["names"] = volume, ["a", "b"]
        file["link"] = h5py.ExternalLink(os.path.abspath("local.h5"), "/x")
    with h5py.File("local.h5", "w") as file:
        file["x"] = [1]
    bucket.store.put_file("v.h5", url := f"{bucket.url}/v.h5")
    bucket.moved()
    assert {found["name"] for found in run_json("show", url)["datasets"]} == {"/a/zipped", "/plain", "/names", "/link"}
    for key in ("a/zipped", "plain"):
        for index in (
            np.s_[40:50, 60:70, 90:99],
            np.s_[[5, 3], 7],
            np.s_[9, ::-50, [1, 200]],
            np.s_[1, 2, 3],
            np.s_[4:6],
        ):
            if key == "plain" or index == np.s_[40:50, 60:70, 90:99]:
                np.testing.assert_array_equal(LazyArray(f"{url}/{key}")[index], volume[index], strict=True)
    assert bucket.moved()[0] < os.path.getsize("v.h5") / 6
    crop = h5press.LazyH5VolumeDataset(f"{url}/a/zipped", patch_size=(128, 256, 256))[0]["image"]
    np.testing.assert_array_equal(crop[0], volume)
    with pytest.raises(H5pressError, match="missing"):
        LazyArray(url, "link")


def test_a_glob_of_packs(bucket):
    for number in (10, 2):
        uploaded(bucket, {"x": np.array([number])}, f"part{number}.h5")
    uploaded(bucket, {"x": np.array([3])}, "part3/")
    assert HDFDataset(f"{bucket.url}/part*")["x"].tolist() == [2, 3, 10]
    with pytest.raises(H5pressError, match="Name the folder itself"):
        HDFDataset(f"{bucket.url}/part3/shards/*.h5")


def test_public_packs_are_read_over_the_web(bucket):
    name = bucket.url.rpartition("/")[2]
    for count in range(10, 16):
        digest = pack(images(count), f"s3://public/{name}", exists="update").digest
    pack(images(9), f"s3://public/{name}.h5")
    web, faults = f"{os.environ['AWS_ENDPOINT_URL']}/public/{name}", iter([503, "cut"])
    bucket.link.fault = lambda method, path: next(faults, None) if method == "GET" else None
    assert HDFDataset(web).digest == digest and (HDFDataset(web)["x"] == images(15)["x"]).all()
    assert len(HDFDataset(f"{web}.h5")) == 9 and h5press.verify(web).ok and len(h5press.versions(web)) == 6
    with pytest.raises(FileNotFoundError, match="not public"):
        HDFDataset(f"{web}x")


def test_mistakes_are_clear(bucket, monkeypatch):
    url = uploaded(bucket, images(5))
    with pytest.raises(FileNotFoundError, match="No such file or pack"):
        HDFDataset(f"{url}x")
    with pytest.raises(H5pressError, match="s3://absent does not exist"):
        HDFDataset("s3://absent/train")
    with pytest.raises(H5pressError, match="password") as refusal:
        HDFDataset("https://me:sesame@127.0.0.1:1/train")
    assert "sesame" not in str(refusal.value)
    monkeypatch.setenv("H5PRESS_CACHE_SIZE", "lots")
    with pytest.raises(H5pressError, match="H5PRESS_CACHE_SIZE"):
        HDFDataset(url)[0]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    shown = subprocess.run(["h5press", "show", url], capture_output=True, text=True)
    assert shown.returncode == 1 and "is refused" in shown.stderr and "Traceback" not in shown.stderr
