"""A folder pack is taken wherever a file is, and an update of it writes only what has changed."""

import os
import pickle
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from format_samples import ROWS, VOLUME
from helpers import Keyed, assert_same, files_in, leftovers, pack, run, run_json, save_image, update
from torch.utils.data import DataLoader

import h5press
from h5press import H5pressError, HDF5Handler, HDFDataset, LazyArray, LazyH5VolumeDataset, WindowDataset
from h5press.api.report import describe
from h5press.tasks.names import artifact_key


def rows_of(numbers, size=2000):
    return Keyed({"id": n, "x": np.full(size, n, np.int16), "text": f"row {n}"} for n in numbers)


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zstd"}, {"num_workers": 2}, {"executor": ThreadPoolExecutor(2)}]
)
def test_one_content_has_one_digest_and_merges_into_the_files(options):
    rows = [{**ROWS[number % 3], "large": np.full(300 + number, number)} for number in range(30)]
    whole, cut = pack(rows, "whole/"), pack(rows, "cut", shard_size="10kB", **options)
    assert whole.digest == cut.digest and len(files_in("cut/shards")) > 5 == 5 * len(files_in("whole/shards"))
    assert_same(list(cut), rows)
    assert_same([cut[row] for row in range(30)], rows)
    assert pack("cut", "merged.h5").digest == pack(rows).digest != cut.digest
    assert pack("merged.h5", "back/", shard_size=30_000).digest == pack("cut", "copy/").digest == cut.digest
    assert all(h5press.verify(path).ok for path in ("cut", "back", *Path("cut/shards").iterdir()))
    assert h5press.diff("cut", "out.h5").same and not leftovers("cut")


def test_what_makes_a_folder_and_what_is_refused():
    os.mkdir("empty")
    for output in ("empty", "slash/", "deep/er/"):
        assert pack([1], output).path == os.path.abspath(output) and os.path.isdir(output)
    for name in (
        "mine/notes.txt",
        "ours/shards/data.h5",
        "hidden/.env",
        "dated/versions/20240131.json",
        f"hashed/shards/{32 * 'a'}.h5",
    ):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("precious")
        with pytest.raises(H5pressError, match="holds other things"):
            pack([1], name.partition("/")[0])
        assert Path(name).read_text() == "precious" and len(os.listdir(name.partition("/")[0])) == 1
    pack([1])
    for output, options, cause in (
        ("out.h5", {"shard_size": "1MB"}, "is not a folder"),
        ("new/", {"layout": "padded"}, "padded layout is for one file"),
        ("new/", {"shard_size": "huge"}, "such as 128MB"),
        ("new/", {"shard_size": 0}, "shard_size"),
        ("new/", {"shard_size": "1,000,000"}, "such as 128MB"),
        ("new/", {"shard_size": 64}, "as in 64MB"),
        ("new/", {"keep": "6M"}, "minutes or months"),
        ("slash/@abcd", {}, "reads as a kept version"),
        ("new/", {"keep": "a while"}, "an age such as"),
        ("slash/shards/x.h5", {}, "inside the folder pack"),
        ("slash/", {"exists": "error"}, "exists"),
    ):
        with pytest.raises(H5pressError, match=cause):
            pack([1], output, **options)
    with pytest.raises(H5pressError):
        pack([], "new/")
    assert not os.path.exists("new")


@pytest.mark.parametrize("size", ["64MB", "64 mb", "64M", ".064GB", "64000000", 64_000_000, np.int64(64_000_000)])
def test_sizes_as_people_type_them(size):
    assert h5press.Recipe(output="out", shard_size=size).resolved().shard_bytes == 64_000_000


def test_a_pack_in_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    digest = pack({"x": np.arange(3)}, "~/train/").digest
    assert (
        HDFDataset("~/train").digest
        == h5press.versions("~/train")[0].digest
        == h5press.verify("~/train/").digest
        == digest
    )
    assert LazyArray("~/train/x")[2] == 2


def test_shards_are_not_read_as_if_they_were_the_dataset():
    pack(rows_of(range(9)), "train/", shard_size=9000)
    shards = sorted(Path("train/shards").iterdir())
    for attempt in (
        lambda: HDFDataset("train/shards/*.h5"),
        lambda: HDFDataset("train/**/*.h5"),
        lambda: HDFDataset(shards),
        lambda: WindowDataset("train/shards", "x", 4),
        lambda: pack("train/shards/*.h5"),
    ):
        with pytest.raises(H5pressError, match="Name the folder itself"):
            attempt()
    assert len(HDFDataset(shards[0])) == h5py.File(shards[0])["x"].shape[0]


def test_an_update_writes_only_what_has_changed():
    rows = rows_of(range(400))
    first = update(rows, "train/", shard_size=200_000)
    before = files_in("train/shards")
    assert not update(rows, "train/").summary.changed and files_in("train/shards") == before
    del rows[300], rows[7]
    rows[100] = {**rows[100], "text": "edited"}
    rows.insert(200, {"id": -1, "x": None, "text": "new"})
    ds = update(rows, "train/")
    after = files_in("train/shards")
    assert (ds.summary.evaluated, len(after)) == (2, len(before) + 1) and before.items() <= after.items()
    assert_same(list(ds), list(rows))
    assert ds.digest == pack(rows, "clean/").digest and pack("train", "merged.h5").digest == pack(rows).digest
    assert_same(list(HDFDataset(f"train@{first.digest[:8]}")), list(rows_of(range(400))))
    del rows[200]
    assert update(rows, "train/")["x"].shape == (398, 2000) and len(files_in("train/shards")) == len(after) + 1
    rows[0] = {**rows[0], "x": np.full(2000, 0.5, np.float32)}
    ds = update(rows, "train/", keep=0)
    assert ds.summary.evaluated == 1 and ds.digest == pack(rows, "clean/").digest and ds["x"].dtype == np.float32


def test_the_statistics_leave_removed_rows_out():
    rows = Keyed({"id": n, "x": np.full(600, n, np.float16), "y": np.arange(300 + n) - n} for n in range(40))
    rows[5]["x"][3] = rows[6]["x"][:2] = np.nan
    update(rows, "train/", shard_size=50_000)
    del rows[39], rows[5], rows[0]
    update(rows, "train/"), pack(rows)
    folder, file = ([{**c, "histogram": None} for c in describe(path)["columns"]] for path in ("train", "out.h5"))
    assert folder == file and (folder[1]["min"], folder[1]["max"], folder[1]["nans"], folder[2]["min"]) == (
        1,
        38,
        2,
        -38,
    )


def test_versions_of_arrays_share_the_shards_that_are_alike():
    block = np.arange(100_000).reshape(100, -1)
    update({"x": block}, "train/", shard_size=80_000)
    block[55] = 0
    assert_same(update({"x": block}, "train/")["x"], block)
    assert len(files_in("train/shards")) == 11


def test_many_nights_keep_the_pack_small_and_its_shards_few():
    chooser, rows = np.random.default_rng(0), rows_of(range(300))
    update(rows, "train/", shard_size=150_000)
    for night in range(40):
        for at in chooser.integers(len(rows), size=6):
            rows[at] = {**rows[at], "text": f"night {night}"}
        del rows[chooser.integers(len(rows))]
        ds = update(rows, "train/", keep=1)
        shards = [len(HDFDataset(shard.path)) for shard in ds._view.packs.first.shards]
        assert sum(shards) < 2 * len(rows) and len(shards) < 40
    assert_same(list(ds), list(rows))
    assert ds.digest == pack(rows, "clean/").digest


def test_many_short_runs_are_joined():
    rows = Keyed({"id": number} for number in range(5000))
    update(rows, "train/")
    ds = update(Keyed(rows[::-1]), "train/")
    assert ds["id"].tolist() == list(range(5000))[::-1] and len(ds._view.packs.first.runs) == 1


def test_keep_0_leaves_no_removed_row_on_the_disk():
    rows = Keyed({"id": n, "text": f"the secret of {n}."} for n in range(50))
    update(rows, "train/")
    del rows[17]

    def holders():
        return [path for path in Path("train").rglob("*.h5") if b"secret of 17." in path.read_bytes()]

    digest = update(rows, "train/").digest
    assert holders()
    ds = update(rows, "train/", keep=0)
    assert "1 of the earlier versions" in ds.summary.notes[0]
    assert ds.digest == digest and not holders() and len(h5press.versions("train")) == 1


@pytest.mark.parametrize("output", ["train/", "out.h5"])
def test_versions_are_kept_by_age(output, monkeypatch):
    digests = [update([number], output, keep="3d" if output == "out.h5" else None).digest for number in range(5)]
    assert [version.digest for version in h5press.versions(output)] == digests[::-1]
    h5press.pin(f"{output}@{digests[0][:8]}")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 15 * 86400)
    update([4], output, keep="3w").close()
    assert len(h5press.versions(output)) == 5
    update([4], output).close()
    assert [version.digest for version in h5press.versions(output)] == [digests[at] for at in (4, 3, 2, 0)]
    assert [h5press.rollback(output).digest for _ in range(3)] == [digests[at] for at in (3, 2, 0)]
    h5press.rollback(f"{output}@{digests[4][:8]}")
    h5press.pin(output, digests[0], pinned=False)
    monkeypatch.setattr(time, "time", lambda: now + 16 * 86400)
    update([4], output, keep="12h").close()
    assert len(h5press.versions(output)) == 1 and (output == "out.h5" or len(files_in("train/shards")) == 1)


def test_a_reader_stays_on_its_version_through_ten_updates():
    ds = update(rows_of(range(40)), "train/", shard_size=20_000)
    windows, array = WindowDataset("train", "x", 2000), LazyArray("train", "id")
    for number in range(1, 11):
        update(rows_of(range(100 * number, 100 * number + 40)), "train/", keep=1).close()
        loader = DataLoader(ds, 20, num_workers=1, multiprocessing_context="spawn" if number == 10 else "fork")
        assert [batch["id"].tolist() for batch in loader] == [list(range(20)), list(range(20, 40))]
    ds.close()
    del loader
    update(rows_of(range(40, 80)), "train/", keep=1)
    assert windows[38]["input_ids"][0] == 38 and array[39] == 39
    del windows, array
    update(rows_of(range(80, 120)), "train/", keep=1)
    assert len(h5press.versions("train")) == 2


def test_every_reader_follows_the_runs():
    def row(n):
        return {"id": n, "image": np.full((8, 9), n, np.float32), "tokens": np.arange(n % 5) + n, "split": "ab"[n % 2]}

    rows = Keyed(map(row, range(60)))
    update(rows, "out/", shard_size=4000)
    rows[10:12], rows[40:41] = [], [row(77), row(78)]
    update(rows, "out/"), pack(rows)
    for split in (None, "b"):
        assert_same(*(list(WindowDataset(path, "tokens", 7, split=split)) for path in ("out", "out.h5")))
    assert_same(*(HDF5Handler.load(path) for path in ("out", "out.h5")))
    assert HDF5Handler.get_metadata(".")["id"] == 2 * 59
    expected, array = np.array([row["image"] for row in rows]), pickle.loads(pickle.dumps(LazyArray("out/image")))
    for index in (7, np.s_[5:50:3, 2:, [0, 8]], [58, 0, 38, 38], np.s_[..., -1]):
        assert_same(array[index], expected[index])
    assert_same(h5press.distributed.open("out", "/").image.compute(), expected)
    assert_same(
        *(
            [crop["image"] for crop in LazyH5VolumeDataset(f"{p}/image", patch_size=(4, 4), seed=0)]
            for p in ("out", "out.h5")
        )
    )
    frames = h5press.Single(h5press.Domain(h5press.ReMatcher(r"(out)$", [r"/(\d+)/image"])), ["out"])
    assert [int(frames[at][0, 0, 0]) for at in range(len(frames))] == [row["id"] for row in rows]
    assert HDFDataset(["out", "out.h5", "ou?"])["id"].tolist() == [row["id"] for row in rows] * 3
    with pytest.raises(H5pressError, match="no column 'tokens' whose rows have one shape"):
        LazyArray("out", "tokens")


@pytest.mark.parametrize("label", [VOLUME, VOLUME[0]], ids=["as rows", "whole"])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_volumes_get_one_shard(label, compression):
    raw = np.tile(VOLUME, (1, 4, 4, 4))
    np.save("raw.npy", raw), np.save("label.npy", label)
    options = {"arrays": {"raw": "raw.npy", "label": "label.npy"}, "compression": compression}
    ds = update(None, "vol/", shard_size="100B", **options)
    assert len(files_in("vol/shards")) == 1 and h5press.verify("vol").ok
    assert_same([LazyArray("vol/raw")[...], LazyArray("vol", "label")[...]], [raw, label])
    assert pack("vol", "merged.h5").digest == pack(None, **options).digest
    assert not update(None, "vol/", **options).summary.changed and pack("merged.h5", "back/").digest == ds.digest


def test_encoded_images_are_measured_and_a_pack_inside_its_source_is_no_input(photos):
    update(photos, "photos/packed/", shard_size=1000)
    save_image(photos / "cat/new.png", 0, (30, 7))
    ds, file = update(photos, "photos/packed/"), pack(photos)
    assert ds.summary.evaluated == 1 and ds.summary.notes == [] and ds.classes == ["cat", "dog"]
    assert_same(*(list(found.loader(4, bucket="image")) for found in (ds, file)))
    ds.close(remove_file=True)
    assert sorted(os.listdir(photos)) == ["cat", "dog"]


def test_no_shard_is_opened_until_it_is_read_and_few_descriptors_suffice():
    pack({"x": np.arange(3000), "text": list(map(str, range(3000)))}, "train/", shard_size="200B", keep=0)
    script = """
import os, h5press
ds = h5press.HDFDataset("train")
def held():
    return open("/proc/self/maps").read().count("/shards/") + sum("/shards/" in os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
assert not held() and len(ds) == 3000 and repr(ds)
rows = [pair for batch in ds.loader(256, True) for pair in zip(batch["x"].tolist(), batch["text"])]
assert sorted(rows) == [(n, str(n)) for n in range(3000)] and held() > 250
"""
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))  # noqa: E731
    subprocess.run([sys.executable, "-c", script], check=True, preexec_fn=limit)


def test_a_program_that_still_holds_a_version_ends_cleanly():
    pack([1], "train/")
    script = "import ctypes, h5press; ctypes.pythonapi.Py_IncRef(ctypes.py_object(h5press.HDFDataset('train')))"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_copies_made_of_links_are_read_and_left_alone():
    update(rows_of(range(30)), "train/", shard_size=20_000)
    shutil.copytree("train", "backup", copy_function=os.link)
    os.mkdir("blobs")
    shutil.copytree(
        "train", "snapshot", copy_function=lambda a, b: os.symlink(os.path.abspath(shutil.copy(a, "blobs")), b)
    )
    update(rows_of(range(100, 130)), "train/", keep=0)
    for copy in ("backup", "snapshot"):
        assert HDFDataset(copy)[[29, 0]]["id"].tolist() == [29, 0] and h5press.verify(copy).ok


def test_a_pack_is_no_input_of_a_source_around_it():
    Path("data").mkdir()
    Path("data/a.json").write_text('{"x": 1}\n{"x": 2}\n')
    for source in ("data/**/*.json", "data/**/*.json", "data/**/*", "data"):
        assert pack(source, "data/out/")["x"].tolist() == pack(source, "data/other/")["x"].tolist() == [1, 2]


def test_chunks_that_suit_the_whole_column_suit_its_shards():
    rows, options = (
        Keyed({"id": n, "x": np.arange(n % 9 + 1)} for n in range(99)),
        {"col_kwds": {"x": {"chunks": [64]}}},
    )
    update(rows, "train/", **options)
    rows.append({"id": 99, "x": np.arange(3)})
    assert_same(list(update(rows, "train/", **options)), list(rows))


def test_volumes_are_published_on_a_slow_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.1))
    np.save("raw.npy", np.ones((100, 300, 300), np.uint8))
    assert pack(None, "vol/", arrays={"raw": "raw.npy"}).summary.changed and h5press.verify("vol").ok


def test_a_pinned_version_is_not_removed_with_its_pack():
    ds = pack([1], "train/")
    h5press.pin("train")
    with pytest.raises(H5pressError, match="pinned"):
        ds.close(remove_file=True)
    assert h5press.verify("train").ok


def test_a_copy_of_the_folder_is_a_pack_of_its_own():
    rows = rows_of(range(30))
    digest = update(rows, "train/", shard_size=20_000).digest
    shutil.copytree("train", "copy", copy_function=shutil.copyfile)
    shutil.rmtree("train")
    assert (update(rows, "copy").summary.evaluated, HDFDataset("copy").digest) == (0, digest)


def test_the_commands_and_the_flows(api, photos):
    first = run_json("pack", "photos", "train/", "--size", "8", "--keep", "30d")
    save_image(photos / "cat/new.png", 50)
    Path("recipe.yaml").write_text("source: photos\noutput: train/\nsize: 8\nshard_size: 1MiB")
    assert run_json("pack", "recipe.yaml", "--dry-run")["evaluated"] == 1
    second = run_json("pack", "recipe.yaml", "--cluster", "local")
    assert (second["evaluated"], second["digest"]) == (1, pack(photos, "clean/", size=8).digest)
    assert "1 added: cat/new.png" in run("diff", f"train@{first['digest'][:6]}", "train/").stdout
    assert (
        "shards" in run("show", "train/", "--html", "page.html").stdout
        and "data:image" in Path("page.html").read_text()
    )
    assert run_json("verify", "train")["ok"] and len(run_json("versions", "train", "--pin")) == 2
    assert run_json("rollback", "train/")["digest"] == first["digest"] == run_json("show", "train")["digest"]
    assert run_json("pack", "train/", "train.h5")["rows"] == 12
    reports = [
        found["data"]
        for found in api.post(
            "/artifacts/filter", json={"artifacts": {"key": {"any_": [artifact_key("train", "report")]}}}
        ).json()
    ]
    assert any("1 added" in report for report in reports)
