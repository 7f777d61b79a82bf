"""Options of a pack, its workers and its transforms."""

import os
import random
import stat
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same, leftovers, pack

import h5press
from h5press import SKIP, H5pressError
from h5press.packing.workers import dispatch

ROWS = [
    {"x": np.full((3, 5), row, np.float32), "tokens": np.arange(row % 50), "text": "é" * (row % 4), "y": row}
    for row in range(3000)
]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"batch_size": 7, "num_workers": 0},
        {"compression": "zstd"},
        {"compression": "lz4", "num_workers": 2},
        {"compression": "gzip"},
        {"col_kwds": {"compression": "lzf", "fletcher32": True}},
        {"col_kwds": {"x": {"chunks": [7, 2, 2], "compression": "gzip", "compression_opts": 9}}},
        {"file_kwds": {"userblock_size": 1024}, "compression": "gzip"},
        {"file_kwds": {"libver": "latest"}},
        {"layout": "padded"},
        {"executor": ThreadPoolExecutor(3), "compression": "zstd"},
        {"executor": ThreadPoolExecutor(3)},
    ],
)
def test_one_content_has_one_digest(options):
    ds = pack(ROWS, **options)
    assert ds.digest == pack(ROWS, "plain.h5").digest
    assert_same(ds.__getitems__([2999, 0, 49]), [ROWS[2999], ROWS[0], ROWS[49]])
    assert h5press.verify("out.h5").ok
    assert not leftovers()
    with h5py.File("out.h5") as file:  # through HDF5's own filters
        assert_same(file["x"][()], np.stack([row["x"] for row in ROWS]))


@pytest.mark.parametrize(
    "options", [{}, {"compression": "lz4"}, {"skip_scan": True, "num_workers": 2}, {"executor": ThreadPoolExecutor(2)}]
)
def test_rows_that_span_many_pieces_and_segments(options):
    block = np.random.default_rng(0).integers(256, size=(700, 100_003), dtype=np.uint8)
    ds = pack([{"x": row, "y": np.int64(number)} for number, row in enumerate(block)], **options)
    assert ds.digest == pack({"x": block, "y": np.arange(700)}, "columns.h5", **options).digest
    assert_same(ds["x"], block)
    assert h5press.verify("out.h5").ok


def test_the_digest_sees_order_names_shapes_and_dtypes():
    variants = [
        [{"a": [1, 2]}, {"a": [3]}],
        [{"a": [3]}, {"a": [1, 2]}],
        [{"a": [1]}, {"a": [2, 3]}],
        [{"b": [1, 2]}, {"b": [3]}],
        [{"a": 0}, {"a": 0}],
        [{"a": 0}, {"a": None}],
        [{"a": 0.0}, {"a": 0.0}],
        [{"a": "x"}],
        [{"a": b"x"}],
    ]
    assert len({pack(rows).digest for rows in variants}) == len(variants)


def test_exists():
    first = h5press.pack_to_hdf([1], "out.h5").digest
    with pytest.raises(FileExistsError):
        h5press.pack_to_hdf([2], "out.h5")
    assert h5press.pack_to_hdf([2], "out.h5", exists="skip").digest == first
    assert h5press.pack_to_hdf([2], "out.h5", exists="overwrite")[0] == 2


def test_a_failure_leaves_the_old_file_and_has_the_workers_traceback():
    def explode_at_500(row):
        return 1 / (row - 500)

    pack([1])
    before = Path("out.h5").read_bytes()
    with pytest.raises(H5pressError, match=r"(?s)row 500: ZeroDivisionError.*explode_at_500.*out.h5 is unchanged"):
        pack(range(1000), transform=explode_at_500, num_workers=2)
    assert Path("out.h5").read_bytes() == before


def test_a_lossy_filter_is_caught_by_reading_back():
    with pytest.raises(H5pressError, match="does not read back"):
        pack({"x": np.random.default_rng(0).random(100)}, col_kwds={"scaleoffset": 1})


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "skip_scan": True}])
def test_each_item_is_evaluated_once(options):
    def note(row):
        with open("calls", "a") as calls:
            calls.write(f"{row}\n")
        return row

    pack(range(500), transform=note, **options)
    assert sorted(map(int, Path("calls").read_text().split())) == list(range(500))


def test_transforms_run_in_the_workers_without_gradients():
    layer = torch.nn.Linear(1, 1)
    ds = pack(
        range(300), transform=lambda _: (os.getpid(), torch.is_grad_enabled(), layer(torch.ones(1))), num_workers=2
    )
    assert os.getpid() not in ds["0"] and not ds["1"].any()


def draws(_):
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()


def test_workers_draw_their_own_numbers_unless_seeded():
    ds = pack(range(400), transform=draws, num_workers=2)
    assert all(len(set(column)) == 400 for column in ds[:])
    state = torch.get_rng_state()
    digests = {pack(range(400), transform=draws, num_workers=workers, seed=1).digest for workers in (0, 2)}
    assert len(digests) == 1 and pack(range(400), transform=draws, seed=2).digest not in digests
    assert torch.equal(state, torch.get_rng_state())


def test_a_datasets_own_generator_is_not_repeated_by_each_worker():
    class Noisy:
        def __init__(self):
            self.generator = np.random.default_rng()

        def __len__(self):
            return 400

        def __getitem__(self, row):
            threading.Event().wait(0.001)
            return self.generator.random()

    assert len(set(pack(Noisy(), num_workers=2)[:])) == 400
    assert pack(Noisy(), num_workers=2, seed=1).digest == pack(Noisy(), num_workers=0, seed=1).digest


def test_forked_workers_do_not_share_a_file_position():
    np.arange(40_000).tofile("numbers")

    class Seeking:
        def __len__(self):
            return 40_000

        def __getitem__(self, row):
            file.seek(8 * row)
            return int.from_bytes(file.read(8), "little")

    with open("numbers", "rb", buffering=0) as file:
        assert_same(pack(Seeking(), num_workers=2)[:], np.arange(40_000))


def test_a_script_with_no_main_guard_on_the_paths_that_macos_takes():
    Path("script.py").write_text(
        "import os, sys, h5press, torch, h5press.packing.workers.pool\n"
        "for name in 'sched_getaffinity posix_fadvise copy_file_range'.split(): vars(os).pop(name, None)\n"
        "import fcntl, mmap; del fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK, mmap.MADV_REMOVE\n"
        "sys.platform = 'darwin'\n"
        "print('ran', flush=True)\n"
        "ds = h5press.pack_to_hdf(range(99), 'out.h5', lambda row: (2 * row, os.getpid()), num_workers=2)\n"
        "assert ds[[98, 1], '0'].tolist() == [196, 2] and os.getpid() not in ds['1']\n"
        "for last in range(4):\n"
        "    rows = [torch.ones(2**19).half(), *[torch.ones(2**19) * last] * 5][last % 2 :]\n"
        "    ds = h5press.pack_to_hdf(iter(rows), 'large.h5', exists='update', keep=1)\n"
        "    assert ds[-1].equal(rows[-1]) and h5press.verify('large.h5').ok\n"
    )
    assert (
        subprocess.run([sys.executable, "script.py"], check=True, stdout=subprocess.PIPE, text=True).stdout == "ran\n"
    )


def test_workers_warnings_reach_the_log(caplog):
    pack(range(9), transform=lambda row: warnings.warn("mind the gap", stacklevel=1) or row, num_workers=1)
    assert caplog.text.count("mind the gap") == 1


def test_permissions_are_ordinary_and_survive_replacement():
    mask = os.umask(0o022)
    try:
        pack([1])
    finally:
        os.umask(mask)
    assert stat.S_IMODE(os.stat("out.h5").st_mode) == 0o644
    os.chmod("out.h5", 0o640)
    os.symlink("out.h5", "link.h5")
    pack([2], "link.h5")
    assert stat.S_IMODE(os.stat("out.h5").st_mode) == 0o640 and h5press.HDFDataset("out.h5")[0] == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_may_drop_a_row_or_yield_several(workers):
    def several(row):
        yield from [row] * (row % 3)

    assert pack(range(6), transform=several, num_workers=workers)[:].tolist() == [1, 2, 2, 4, 5, 5]
    ds = pack(iter(range(6)), transform=lambda row: row if row % 2 else SKIP, num_workers=workers)
    assert (ds[:].tolist(), ds.summary.skipped) == ([1, 3, 5], 0)
    with pytest.raises(H5pressError, match=r"returned None.*SKIP"):
        pack(range(6), transform=lambda row: None)


def test_max_errors_is_a_count_or_a_share():
    def picky(row):
        return 1 / (row % 10)

    for limit in (10, 0.1, "10%"):
        ds = pack(range(100), transform=picky, max_errors=limit)
        assert (len(ds), ds.summary.skipped) == (90, 10)
    assert ds.summary.skipped_rows[1] == {
        "where": "row 10",
        "cause": "ZeroDivisionError: division by zero",
    }
    for limit in (9, 0.09):
        with pytest.raises(H5pressError, match="more than max_errors"):
            pack(iter(range(100)), transform=picky, max_errors=limit)


@pytest.mark.parametrize(
    "fault", [OSError(28, "No space left on device"), RuntimeError("CUDA error: lost"), MemoryError()]
)
def test_a_machines_fault_is_never_a_bad_row(fault):
    def failing(row):
        if row == 5:
            raise fault
        return row

    with pytest.raises(type(fault)):
        pack(range(10), transform=failing, max_errors=9)


class Embedder:
    def __init__(self, width, device="cpu"):
        with open("built", "a") as built:
            built.write(f"{os.getpid()} {device}\n")
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(15, width))

    def __call__(self, batch):
        assert not torch.is_grad_enabled()
        size = len(batch["y"])
        return {"embedding": self.model(torch.from_numpy(batch["x"])), "y": batch["y"], "batch": [size] * size}


def test_batch_transform_builds_its_model_once_for_each_device():
    options = {"batch_transform": Embedder, "transform_args": {"width": 4}, "batch_size": 32}
    ds = pack(ROWS, devices=["cpu:0", "cpu:1"], num_workers=1, **options)
    built = [line.split() for line in Path("built").read_text().splitlines()]
    assert (
        len({pid for pid, _ in built} - {str(os.getpid())}) == len({device for _, device in built}) == len(built) == 2
    )
    assert ds["batch"].tolist() == [32] * 2976 + [24] * 24 and ds["y"].tolist() == list(range(3000))
    assert_same(
        ds[:32, "embedding"], Embedder(4).model(torch.from_numpy(np.stack([r["x"] for r in ROWS[:32]]))).detach()
    )
    assert pack(ROWS, "b.h5", num_workers=0, **options).digest == ds.digest


def test_all_devices_share_a_slow_models_work_on_rows_that_cost_nothing_to_read(monkeypatch):
    monkeypatch.setattr(dispatch, "CHECK_SPACING", 0)  # or a pause of the machine could make the tasks longer
    Path("slow.py").write_text(
        "import time\ndef model(batch, device):\n    time.sleep(0.1)\n    return {'on': [device] * len(batch['x'])}"
    )
    ds = pack(
        {"x": np.arange(32)}, batch_transform="slow.py:model", batch_size=2, devices=["a", "b", "c"], num_workers=1
    )
    assert set(ds["on"]) == {"a", "b", "c"}


def test_batch_transform_may_change_the_number_of_rows():
    ds = pack({"x": np.arange(10)}, batch_transform=lambda batch: {"x": batch["x"][batch["x"] > 4]}, batch_size=4)
    assert ds["x"].tolist() == [5, 6, 7, 8, 9]
    with pytest.raises(H5pressError, match=r"starts at row 0.*one length"):
        pack({"x": np.arange(10)}, batch_transform=lambda batch: {"x": batch["x"], "y": [1]})


def test_splits_are_stable_as_the_data_grows():
    rows = [{"speaker": f"s{row // 3}"} for row in range(6000)]
    small = pack(rows[3000:], split={"val": 0.1, "test": 0.2}, split_by="speaker")["split"]
    large = pack(rows, split={"test": 0.2, "val": 0.1}, split_by="speaker")["split"]
    assert large[3000:] == small and large[::3] == large[1::3]
    assert 0.08 < large.count("val") / 6000 < 0.12 and 0.17 < large.count("test") / 6000 < 0.23
    assert len(h5press.HDFDataset("out.h5", split=["val", "test"])) == 6000 - large.count("train")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compresion": "zstd"}, "Did you mean 'compression'"),
        ({"size": 3}, "`size` is for images"),
        ({"col_kwds": {"tokns": {"compression": "gzip"}}}, "Did you mean 'tokens'"),
        ({"dtypes": {"text": "int8"}}, "holds str values"),
        ({"transform_args": {"a": 1}}, "no transform takes"),
        ({"user_attrs": object()}, "`user_attrs` cannot be kept"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, message):
    with pytest.raises(H5pressError, match=message):
        pack(ROWS[:3], **options)


def test_progress_is_shown_on_request(capsys):
    pack(range(8), transform=lambda row: threading.Event().wait(0.1), num_workers=0, verbose=True)
    assert "scan: 100%" in capsys.readouterr().err


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.layer = {"generator": np.random.default_rng(0)}, torch.nn.Linear(1, 1)

    def forward(self, row):
        threading.Event().wait(0.001)
        return self.state["generator"].random(), self.layer.bias


@pytest.mark.parametrize("transform", [Jitter, Jitter().forward, torch.nn.Sequential(torch.nn.Sequential(Jitter()))])
def test_generators_and_models_inside_a_transform(transform):
    ds = pack(range(200), transform=transform, num_workers=2)
    assert len(set(ds["0"])) == 200 and len(ds["1"].unique()) == 1
    assert len({pack(range(200), transform=transform, num_workers=workers, seed=1).digest for workers in (0, 2)}) == 1


def test_splits_follow_rows_that_a_batch_transform_reorders():
    options = {"split": {"val": 0.5, "tiny": 1e-9}, "split_by": "i"}
    ds = pack({"i": np.arange(32)}, batch_transform=lambda batch: {"i": batch["i"][::-1]}, **options)
    assert ds["split"][::-1] == pack({"i": np.arange(32)}, "b.h5", **options)["split"]
    assert "No row fell into the split 'tiny'" in ds.summary.notes[0]


@pytest.mark.parametrize("wrap", [list, iter, torch.utils.data.StackDataset], ids=["list", "stream", "dataset"])
def test_a_transform_that_works_in_place_leaves_the_callers_rows(wrap):
    def make():
        return [{"n": row, "x": np.ones(2), "t": torch.ones(2), "tags": [["a"]]} for row in range(9)]

    def halve(item):
        row = item[0] if isinstance(item, tuple) else item
        for name in ("n", "x", "t"):
            row[name] /= 2
        row["tags"][0].append("b")
        return row

    rows = make()
    assert pack(wrap(rows), transform=halve)[8]["n"] == 4
    assert_same(rows, make())


def test_a_pack_holds_no_absolute_path_of_a_skipped_row(photos, tmp_path, monkeypatch):
    (photos / "cat/bad.png").write_text("no")
    Path("list.csv").write_text("file\nphotos/cat/00.png\nphotos/gone.png\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for source, name, options in (
        (photos, "cat/bad", {}),
        (tmp_path / "list.csv", "gone", {"columns": {"file": "image"}}),
    ):
        stored = Path(pack(source, max_errors=1, **options).path).read_bytes()
        assert f"../photos/{name}.png".encode() in stored and bytes(tmp_path) not in stored


def test_an_item_may_have_shared_and_cyclic_parts():
    vocabulary, root = dict.fromkeys(range(999)), {"children": []}
    root["children"] += [{"parent": root, "words": vocabulary} for _ in range(3)]
    assert pack(root["children"], transform=lambda node: len(node["parent"]["children"][2]["words"]))[2] == 999


def test_workers_can_use_openmp_after_their_parent_has():
    script = """
import numpy as np, h5press
from sklearn.cluster import KMeans
points = np.random.default_rng(0).random((2000, 8))
model = KMeans(4, n_init=1).fit(points)
ds = h5press.pack_to_hdf(range(9), "out.h5", lambda row: model.predict(points), num_workers=2)
assert (ds[8] == model.labels_).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
