"""ds.loader(): padding, order, ranks and resuming."""

import ast
import contextlib
import json
import os
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, assert_same, pack, run_json, update
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from h5press import H5pressError, HDFDataset, WindowDataset
from h5press.datasets.loading.order import Order, Permutation
from h5press.datasets.loading.steps import Steps

ROWS = [{"id": row, "tokens": np.arange(1, 2 + row * 7 % 40, dtype=np.uint16)} for row in range(1003)]


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


@pytest.mark.parametrize("transform", [None, dict])
def test_padding_and_lengths(transform):
    rows = [
        {
            "ids": np.arange(n, dtype=np.uint16),
            "labels": torch.ones(n).long(),
            "mel": torch.ones(2, n).bfloat16(),
            "n": None if n else 1,
        }
        for n in (2, 0)
    ]
    ds = pack(rows, ds_kwds={"transform": transform})
    assert_same(
        next(iter(ds.loader(2, pad={"ids": -1, "labels": -100, "mel": 0.5}))),
        {
            "ids": torch.tensor([[0, 1], [-1, -1]]),
            "labels": torch.tensor([[1, 1], [-100, -100]]),
            "mel": torch.tensor([[[1, 1]] * 2, [[0.5, 0.5]] * 2]).bfloat16(),
            "n": [None, 1],
            "ids_lengths": torch.tensor([2, 0]),
            "labels_lengths": torch.tensor([2, 0]),
            "mel_lengths": torch.tensor([[2, 2], [2, 0]]),
        },
    )
    assert [batch["ids"].shape for batch in ds.loader(1)] == [(1, 2), (1, 0)]


def test_tuples_get_their_lengths_at_the_end_unless_named():
    assert_same(
        next(iter(pack([([1, 2], 0), ([3], 1)]).loader(2))),
        (torch.tensor([[1, 2], [3, 0]]), torch.tensor([0, 1]), torch.tensor([2, 1])),
    )
    pack(ROWS)
    tokens, lengths = next(
        iter(HDFDataset("out.h5", as_tuple=("tokens", "tokens_lengths")).loader(2, pad={"tokens": 9}))
    )
    assert (tokens[0].tolist(), lengths.tolist()) == ([1] + [9] * 7, [1, 8])


def test_each_epoch_is_a_new_shuffle_that_the_seed_repeats():
    ds = pack(ROWS)
    loader = ds.loader(100, True, seed=1)
    first, second = ids(loader), ids(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(1003)) and len(loader) == 11
    loader.set_epoch(1)
    assert ids(loader) == second and ids(ds.loader(7, True, seed=1, num_workers=2)) == first
    torch.manual_seed(0)
    drawn = ids(ds.loader(100, True))
    torch.manual_seed(0)
    assert ids(ds.loader(100, True)) == drawn != ids(ds.loader(100, True))
    assert len(ids(ds.loader(100, drop_last=True))) == 1000
    assert ids(ds.select([5, 3, 8]).loader(2)) == [5, 3, 8] and not list(ds.select([]).loader(2, True))


@pytest.mark.parametrize(
    "options", [{"batch_size": 10}, {"batch_size": 10, "bucket": "tokens"}, {"max_tokens": 200}], ids=str
)
def test_resuming_repeats_and_loses_no_row(options):
    ds = pack(ROWS)
    loader, seen = ds.loader(shuffle=True, num_workers=2, **options), []
    for _, batch in zip(range(17), loader):
        seen += batch["id"].tolist()
    resumed = ds.loader(shuffle=True, **options)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(0)
    assert sorted(seen + ids(resumed)) == sorted(ids(resumed)) == list(range(1003))
    with pytest.raises(H5pressError, match=f"version='{ds.digest[:12]}'"):
        pack(ROWS[::-1]).loader(shuffle=True, **options).load_state_dict(loader.state_dict())


def test_buckets_and_token_budgets_waste_little():
    ds, total = pack(ROWS), sum(len(row["tokens"]) for row in ROWS)
    assert sum(batch["tokens"].numel() for batch in ds.loader(16, True, bucket="tokens")) < 1.05 * total
    sizes = [batch["tokens"].numel() for batch in ds.loader(shuffle=True, max_tokens=256)]
    assert max(sizes) <= 256 and sum(sizes) < 1.05 * total and np.mean(sizes) > 220
    with pytest.raises(H5pressError, match="more than max_tokens"):
        list(ds.loader(max_tokens=10))


@settings(max_examples=300)
@given(
    st.integers(0, 60),
    st.integers(0, 60),
    st.integers(1, 9),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_steps_cover_the_epoch(start, rows, size, ranks, even, drop_last, listed):
    length = start + rows
    listed &= not drop_last
    steps = Steps(start, length, np.unique(np.r_[size:length:size, length]) if listed else size, ranks, even, drop_last)
    taken = [[batch.tolist() for _, batch in steps.batches(rank, Order())] for rank in range(ranks)]
    flat = sorted(row for batches in taken for batch in batches for row in batch)
    assert all(0 < len(batch) <= size for batches in taken for batch in batches)
    assert not (even or drop_last) or len(set(map(len, taken))) == 1
    wanted = list(range(start, length - (rows % (size * ranks) if drop_last else 0)))
    can_be_even = size > 2 and rows >= 2 * ranks
    assert (flat if can_be_even or not even else sorted(set(flat))) == wanted
    for step in range(len(taken[0])):
        so_far = {row for batches in taken for batch in batches[: step + 1] for row in batch}
        assert so_far == set(range(start, steps.position_after(step + 1)))


def test_the_constant_memory_shuffle_is_a_well_mixed_permutation():
    length = 1_100_003
    rows = Permutation(length, (0, 0)).slice(0, length)
    assert_same(np.sort(rows), np.arange(length))
    assert (
        abs(np.corrcoef(rows, np.arange(length))[0, 1]) < 0.005 and abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.005
    )
    far = Permutation(10**12, (0, 1)).slice(10**11, 10**11 + 10_000)
    assert len(set(far)) == 10_000 and 0.48 < far.mean() / 10**12 < 0.52


RANK_SCRIPT = """
import json, sys, torch, torch.distributed as dist, h5press
early = h5press.HDFDataset("out.h5").loader(10)
dist.init_process_group("gloo")
rank, found = dist.get_rank(), {}
torch.manual_seed(rank)
try:
    next(iter(early))
except h5press.H5pressError as error:
    found["early"] = str(error)
ds = h5press.HDFDataset("out.h5")
found["ordered"] = [batch["id"].tolist() for batch in ds.loader(100)]
found["shuffled"] = [batch["id"].tolist() for batch in ds.loader(167, True)]
found["windows"] = len(list(h5press.WindowDataset("out.h5", "tokens", 8).loader(64, True)))
loader = ds.loader(10, True)
found["before"] = [batch["id"].tolist() for _, batch in zip(range(9), loader)]
found["state"] = loader.state_dict()
try:
    h5press.HDFDataset("other.h5" if rank else "out.h5").loader(10)
except h5press.H5pressError as error:
    found["error"] = str(error)
json.dump(found, open(f"rank{rank}.json", "w"))
dist.destroy_process_group()
"""


def test_real_ranks_shard_the_rows_and_resume_with_another_number():
    ds = pack(ROWS)
    pack(ROWS[::-1], "other.h5")
    Path("ranks.py").write_text(RANK_SCRIPT)
    subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=3",
            "ranks.py",
        ],
        check=True,
    )
    ranks = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(3)]

    def rows(name):
        return [row for rank in ranks for batch in rank[name] for row in batch]

    assert sorted(rows("ordered")) == sorted(rows("shuffled")) == list(range(1003))
    assert len({(len(rank["shuffled"]), rank["windows"]) for rank in ranks}) == 1
    assert all("opened different versions" in rank["error"] and rank["state"] == ranks[0]["state"] for rank in ranks)
    assert all("before the process group" in rank["early"] for rank in ranks)
    alone = ds.loader(32, True)
    alone.load_state_dict(ranks[0]["state"])
    assert sorted(rows("before") + ids(alone)) == list(range(1003))


def test_a_transform_leaves_every_batch_with_one_structure():
    pack([(np.arange(1 + row % 3), row or None) for row in range(5)])
    assert [(len(b), type(b[1])) for b in HDFDataset("out.h5", {"0": np.negative}).loader(2)] == [(3, list)] * 3
    pack(ROWS[:2])
    renamed = HDFDataset("out.h5", lambda row: {"ids": row["tokens"]})
    for options, message in (({}, "pass pad={'ids': 0}"), ({"pad": {"tokens": 1}}, "the transform gives: ids")):
        with pytest.raises(H5pressError, match=message):
            list(renamed.loader(2, **options))
    assert [list(batch) for batch in renamed.loader(1, pad={"ids": 0})] == [["ids", "ids_lengths"]] * 2
    assert next(iter(HDFDataset("out.h5", tuple, as_tuple=["tokens"]).loader(2, pad={"tokens": 9})))[0][0, 1] == 9


def test_lengths_are_those_of_the_data():
    pack(ROWS)
    cut = HDFDataset("out.h5", {"tokens": lambda tokens: tokens[:3]}, as_tuple=("tokens", "tokens_lengths"))
    assert next(iter(cut.loader(2)))[1].tolist() == [1, 3]
    batch = next(iter(HDFDataset("out.h5", keep_padding=["tokens"]).loader(2, pad={"tokens": -1})))
    assert (batch["tokens"][0].tolist(), batch["tokens_lengths"].tolist()) == ([1] + [-1] * 39, [1, 8])


def test_the_token_budget_holds_where_two_axes_vary():
    ds = pack([{"x": np.ones((10, 2) if row % 2 else (2, 10))} for row in range(50)])
    assert max(batch["x"].numel() for batch in ds.loader(max_tokens=300)) <= 300


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_workers_give_the_same_batches_as_threads_or_processes(compression):
    rows = [{**row, "text": "é", "wide": torch.ones(3000), "half": torch.ones(2).bfloat16()} for row in ROWS]
    ds = pack(rows, compression=compression)
    expected, found = list(ds.loader(100, True, seed=1)), []
    for batch in ds.loader(100, True, seed=1, num_workers=2):
        found.append(batch)
        assert batch["wide"].is_shared() == (compression == "lz4" and len(batch["id"]) == 100)
        assert not batch["id"].is_shared() and batch["id"].numpy().flags.writeable
    assert_same(found, expected)


def test_the_users_code_runs_in_worker_processes():
    def worker(_):
        return torch.utils.data.get_worker_info().id

    ds = pack(ROWS[:4])
    assert list(ds.loader(2, num_workers=2, collate_fn=worker, multiprocessing_context="fork")) == [0, 1]
    assert torch.cat(
        list(HDFDataset("out.h5", worker).loader(2, num_workers=2, multiprocessing_context="fork"))
    ).tolist() == [0, 0, 1, 1]


def test_an_error_on_a_thread_reaches_the_loop():
    loader = pack(ROWS).loader(10, num_workers=2)
    with open("out.h5", "ab") as file:
        file.write(b"more")
    with pytest.raises(H5pressError, match="changed in place"):
        list(loader)


def test_a_framework_can_name_the_epoch_through_the_sampler_after_iter():
    loader = pack(ROWS).loader(100, True, seed=1)
    epochs = [ids(loader) for _ in range(3)]
    resumed = pickle.loads(pickle.dumps(loader))
    batches = iter(resumed)
    resumed.sampler.set_epoch(1)
    assert [ids(batches), ids(resumed)] == epochs[1:]


def test_a_loader_that_is_rebuilt_without_its_sampler_says_so():
    loader = pack(ROWS).loader(100, True)
    with pytest.raises(H5pressError, match="prepare"):
        list(torch.utils.data.DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn))


@pytest.mark.parametrize(("base", "arguments"), [(HDFDataset, ()), (WindowDataset, ("tokens", 4))])
def test_the_loader_never_skips_a_subclasss_items(base, arguments):
    pack(ROWS)
    with pytest.raises(H5pressError, match="skip your __getitem__"):
        type("Own", (base,), {"__getitem__": lambda self, index: 0})("out.h5", *arguments).loader()


def test_the_length_is_a_whole_epoch_after_a_resume():
    ds = pack(ROWS)
    loader = ds.loader(100, True)
    list(zip(range(4), loader))
    resumed = ds.loader(100, True)
    resumed.load_state_dict(loader.state_dict())
    assert (len(resumed), len(list(resumed)), len(resumed), len(list(resumed))) == (11, 7, 11, 11)


def test_every_epoch_has_as_many_batches_of_a_token_budget():
    lengths = np.random.default_rng(0).pareto(1.5, 45_000).clip(0, 200).astype(int) + 1
    loader = pack([{"id": row, "x": np.ones(size, bool)} for row, size in enumerate(lengths)]).loader(
        shuffle=True, max_tokens=300
    )
    length = len(loader)
    for _ in range(6):
        batches = list(loader)
        assert len(batches) == length and sorted(ids(batches)) == list(range(45_000))
        assert max(batch["x"].numel() for batch in batches) <= 300


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, row):
        return [random.random(), np.random.random(), torch.rand(()).item(), self.generator.random()]


def with_more_noise(rows):
    return [[*row, random.random()] for row in rows]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_seed_repeats_the_random_numbers_of_transforms_and_leaves_the_callers(shuffle):
    pack(ROWS[:40])

    def make(**options):
        return HDFDataset("out.h5", Noise()).loader(8, shuffle, collate_fn=with_more_noise, **options)

    loader, state = make(seed=1), torch.get_rng_state()
    first, second = list(loader), list(loader)
    assert state.equal(torch.get_rng_state()) and len(np.unique([first, second])) == 400
    assert list(make(seed=1, num_workers=2)) == first != list(make(seed=2))
    resumed = make(seed=1)
    resumed.load_state_dict({**loader.state_dict(), "epoch": 1, "position": 16})
    assert list(resumed) == second[2:]


@pytest.mark.parametrize("transform", [None, dict, {"labels": np.ndarray.tolist}], ids=["plain", "row", "lists"])
def test_integer_labels_are_padded_with_what_losses_ignore(transform):
    pack([{"labels": np.ones(n, np.uint16), "input_ids": np.ones(n, np.uint16)} for n in (1, 2)])
    ds = HDFDataset("out.h5", transform)
    batch = next(iter(ds.loader(2)))
    assert (batch["labels"].tolist(), batch["input_ids"].tolist()) == ([[1, -100], [1, 1]], [[1, 0], [1, 1]])
    assert next(iter(ds.loader(2, pad={"labels": 0})))["labels"][0, 1] == 0
    assert next(iter(pack([{"labels": np.ones(n)} for n in (1, 2)]).loader(2)))["labels"][0, 1] == 0


@pytest.mark.parametrize("kind", ["flac", "mp3", "jpg", "png", "tif", "webp"])
def test_stored_files_are_measured_as_they_are_decoded(kind):
    Path("files").mkdir()
    exif, sizes = Image.Exif(), range(100, 1300, 100)
    exif[0x0112] = 6
    for size in sizes:
        if kind in ("flac", "mp3"):
            soundfile.write(f"files/{size}.{kind}", np.zeros(size * 10), 8000)
        else:
            Image.new("RGB", (8, size * 10)).save(f"files/{size}.{kind}", exif=exif)
    ds = pack("files")
    name, lengths = ds.column_names[0], run_json("show", "out.h5")["columns"][0]["lengths"]
    assert (lengths["min"], lengths["max"]) == (1000, 12_000)
    batches = [batch[name] for batch in ds.loader(max_tokens=24_000)]
    assert max(len(batch) * batch.shape[-1] for batch in batches) <= 24_000 and len(batches) == 5


def test_a_released_packs_files_are_measured_too():
    ds = HDFDataset(ROOT / "tests/data/format-1/media.h5")
    for name in re.findall(r"(\w+): (?:image|audio)", repr(ds)):
        longest = max(value.shape[-1] for value in ds[name])
        assert list(ds.loader(max_tokens=longest * 10**4, bucket=name))
        with pytest.raises(H5pressError, match=r"has [\d,]+ values"):
            list(ds.loader(max_tokens=1, bucket=name))


@pytest.mark.parametrize("kind", ["table", "windows", "linked"])
def test_a_state_does_not_resume_on_plain_files_that_were_written_again(kind):
    def make(first):
        with h5py.File("values.h5", "w") as file:
            file["t/data_0"] = np.r_[first, np.arange(99)]
        if kind == "linked" and not os.path.exists("link.h5"):
            with h5py.File("link.h5", "w") as file:
                file["x"] = h5py.ExternalLink("values.h5", "t/data_0")
        ds = (
            WindowDataset("values.h5", "t", 4)
            if kind == "windows"
            else HDFDataset("link.h5" if kind == "linked" else "values.h5")
        )
        return ds.loader(4)

    state = make(0).state_dict()
    os.remove("values.h5")
    with pytest.raises(H5pressError, match="has been written since"):
        make(1).load_state_dict(state)
    os.remove("values.h5")
    if kind != "linked":
        make(0).load_state_dict(state)


@pytest.mark.parametrize("paths", ["a.h5", ["a.h5", "b.h5"], "?.h5"])
@pytest.mark.parametrize("reader", [HDFDataset, lambda paths, **options: WindowDataset(paths, "tokens", 4, **options)])
def test_the_advice_for_a_resume_after_an_update_works(reader, paths):
    for name in ("a.h5", "b.h5"):
        update(ROWS[: 50 + len(list(Path().glob("*.h5")))], name)
    loader = reader(paths).loader(8, True)
    state, expected = json.loads(json.dumps(loader.state_dict())), list(loader)
    for name in ("a.h5", "b.h5"):
        update(ROWS[60:120], name)
    with pytest.raises(H5pressError) as raised:
        reader(paths).loader(8, True).load_state_dict(state)
    version = ast.literal_eval(str(raised.value).partition("version=")[2].rstrip("."))
    named = [f"{name}@{digest}" for name, digest in zip(["a.h5", "b.h5"], [version] if paths == "a.h5" else version)]
    for ds in (reader(paths, version=version), reader(named)):
        resumed = ds.loader(8, True)
        resumed.load_state_dict(state)
        assert_same(list(resumed), expected)


def test_loaders_with_no_seed_do_not_repeat_each_others_numbers():
    ds = HDFDataset(pack([{"n": 1}] * 2).path, lambda row: {"n": torch.rand(())})
    assert len({number for _ in range(3) for number in next(iter(ds.loader(2)))["n"].tolist()}) == 6


def test_a_state_does_not_resume_on_another_part_of_the_file():
    with h5py.File("plain.h5", "w") as file:
        file["train/n"], file["test/n"] = np.arange(9), np.arange(9)
    with pytest.raises(H5pressError, match=r"saved on .*/train"):
        HDFDataset("plain.h5/test").loader().load_state_dict(HDFDataset("plain.h5/train").loader().state_dict())
    pack({"a": np.arange(9), "b": np.arange(9)})
    one, other = (WindowDataset("out.h5", column, 2).loader() for column in "ab")
    with pytest.raises(H5pressError, match=r"saved on .*'a'"):
        other.load_state_dict(one.state_dict())


def test_threads_pin_for_the_device_of_the_training_loop(monkeypatch):
    devices = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda n: contextlib.nullcontext(devices.append(n)))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: -tensor)
    batches = pack([{"x": row} for row in range(6)]).loader(2, num_workers=2, pin_memory=True)
    assert [batch["x"].tolist() for batch in batches] == [[0, -1], [-2, -3], [-4, -5]] and devices == [3] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "timeout": 60}])
def test_batches_are_pinned(options):
    ds = pack([{"x": np.full(50_000 + row % 3, row), "text": "a"} for row in range(400)])
    for batch, expected in zip(ds.loader(16, pin_memory=True, **options), ds.loader(16), strict=True):
        assert batch["x"].is_pinned() and batch["x_lengths"].is_pinned() and batch["text"] == expected["text"]
        assert torch.equal(batch["x"].cuda(non_blocking=True).cpu(), expected["x"])
