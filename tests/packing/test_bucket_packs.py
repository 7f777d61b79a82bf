"""Packs that are written to a bucket. The server is a real one, and the oracle a local pack or a plain list."""

import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import background, pack, run, run_json, save_image, update

import h5press
from h5press import H5pressError, HDFDataset
from h5press.format.opening import open_pack
from h5press.storage.remote.pages import pages


def rows_of(count, shift=0):
    return [{"x": np.full(600, row + shift, np.int32), "name": f"row {row + shift}"} for row in range(count)]


def write_rows(path, numbers):
    Path(path).write_text(
        "".join(json.dumps({"id": number, "text": f"text {number} " * 150}) + "\n" for number in numbers)
    )


def elsewhere(tmp_path, name):
    """The environment of another machine."""
    (tmp_path / name).mkdir(exist_ok=True)
    return os.environ | {"TMPDIR": str(tmp_path / name), "H5PRESS_CACHE": str(tmp_path / name)}


def needed_shards(url):
    return {f"shards/{shard.name}" for version in h5press.versions(url) for shard in open_pack(version.path).shards}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "compression": "zstd"}])
def test_a_folder_pack_in_a_bucket_is_the_local_one(bucket, options):
    url = f"{bucket.url}/tr ain+ü[1]=%20&x"
    ds = pack(rows_of(300), url, shard_size="100KB", **options)
    assert ds.digest == pack(rows_of(300), "local/").digest and ds.path == url
    assert [(row["x"][-1], row["name"]) for row in ds] == [(row, f"row {row}") for row in range(300)]
    assert h5press.verify(url).ok and not any(h5press.diff(url, "local").to_json().get("changed") or ())
    names = bucket.names(url)
    assert {name for name in names if name.startswith("shards/")} == needed_shards(url)
    assert [name for name in names if name[0] == "." or "/." in name] == [".pack.probe"]
    assert not [path for path in Path(os.environ["TMPDIR"]).rglob("*") if path.is_file()]
    with h5py.File(bucket.store.open(f"{url}/{min(needed_shards(url))}")) as shard:
        assert shard["x"].shape[1] == 600
    assert pack(url, "merged.h5").digest == pack(rows_of(300), "straight.h5").digest
    with pytest.raises(FileExistsError):
        pack(rows_of(3), url, exists="error")
    ds.close(remove_file=True)
    assert bucket.names(url) == []


def test_versions_pins_rollback_and_pruning(bucket):
    url, digests = f"{bucket.url}/train", []
    for night in range(5):
        write_rows("t.jsonl", range(night * 10, 100 + night * 10))
        ds = update("t.jsonl", url, keep=1, shard_size="30KB", key="id")
        assert ds["id"].tolist() == list(range(night * 10, 100 + night * 10))
        assert ds.summary.evaluated == (10 if night else 100)
        digests.append(ds.digest)
        if night == 0:
            h5press.pin(url)
        if night == 1:
            reader = pickle.dumps(HDFDataset(url, open_hdf=False))
    assert [version.digest for version in h5press.versions(url)] == [digests[4], digests[3], digests[0]]
    assert {name for name in bucket.names(url) if name.startswith("shards/")} == needed_shards(url)
    assert HDFDataset(f"{url}@{digests[0][:8]}")["id"].tolist() == list(range(100))
    with pytest.raises(H5pressError, match="has no version"):
        HDFDataset(url, version=digests[1])
    script = "import pickle, sys; pickle.loads(sys.stdin.buffer.read())[0]"
    environment = os.environ | {"H5PRESS_CACHE": "empty"}
    pruned = subprocess.run([sys.executable, "-c", script], input=reader, env=environment, capture_output=True)
    assert b"has been pruned" in pruned.stderr
    assert h5press.rollback(url).digest == digests[3] == HDFDataset(url).digest
    assert update("t.jsonl", url, keep=1, key="id").digest == digests[4]


def test_an_update_moves_what_changed(bucket, monkeypatch):
    for number in range(200):
        save_image(Path(f"photos/{number % 2}/{number}.png"), number)
    source, url = bucket.upload("photos"), f"{bucket.url}/train"
    size = pack(source, url, size=224).summary.bytes
    bucket.asked(), bucket.moved()
    assert not update(source, url, size=224).summary.changed
    assert not [path for method, path in bucket.link.requests if method == "GET" and ".png" in path]
    assert bucket.moved()[1] == 0
    save_image(Path("photos/0/0.png"), 999)
    bucket.store.put_file("photos/0/0.png", f"{source}/0/0.png")
    assert update(source, url, size=224).digest == pack("photos", "local/", size=224).digest
    assert bucket.moved()[1] < size / 50


def test_one_file_is_built_here_and_uploaded(bucket):
    url = f"{bucket.url}/train.h5"
    write_rows("t.jsonl", range(50))
    first = pack("t.jsonl", url, key="id")
    assert bucket.names(bucket.url) == ["train.h5"] and first.digest == pack("t.jsonl", "local.h5").digest
    write_rows("t.jsonl", range(60))
    ds = update("t.jsonl", url, key="id")
    assert (ds.summary.reused, ds["id"].tolist()) == (50, list(range(60)))
    assert [version.rows for version in h5press.versions(url)] == [60]
    with pytest.raises(H5pressError, match="keeps no versions"):
        h5press.pin(url)
    pages.forget(url)
    with pytest.raises(H5pressError, match="was replaced"):
        first["text"]


def test_volumes_go_from_a_bucket_to_a_bucket(bucket):
    volume = np.random.default_rng(0).integers(9, size=(40, 70, 90), dtype=np.uint8)
    with h5py.File("v.h5", "w") as file:
        file.create_dataset("raw", data=volume, chunks=(8, 32, 32), compression="gzip")
    bucket.store.put_file("v.h5", f"{bucket.url}/v.h5")
    pack(None, f"{bucket.url}/packed", arrays={"raw": f"{bucket.url}/v.h5/raw"}, compression="zstd")
    np.testing.assert_array_equal(h5press.LazyArray(f"{bucket.url}/packed/raw")[3:30, 5, ::2], volume[3:30, 5, ::2])


def test_what_is_not_a_pack_is_never_taken_over(bucket):
    bucket.store.pipe_file(f"{bucket.url}/train/notes.txt", b"mine")
    with pytest.raises(H5pressError, match=r"holds other things, such as notes\.txt"):
        pack(rows_of(2), f"{bucket.url}/train", exists="overwrite")
    assert bucket.names(bucket.url) == ["train/notes.txt"]
    with pytest.raises(H5pressError, match="s3://absent does not exist"):
        pack(rows_of(2), "s3://absent/train")
    with pytest.raises(H5pressError, match="cannot be used here"):
        pack(rows_of(2), "https://127.0.0.1:1/train")


def test_a_store_that_ignores_the_condition_is_refused(bucket):
    bucket.link.fault = lambda method, path: "unconditional" if method == "PUT" else None
    with pytest.raises(H5pressError, match="ignores the condition"):
        pack(rows_of(2), f"{bucket.url}/train")
    assert bucket.names(bucket.url) == []


def test_faults_on_the_way_change_nothing(bucket):
    faults, lost = iter([503, None, None, 500, None, None, None] * 8), []

    def fault(method, path):
        if method == "PUT" and path.endswith(".json") and not lost:
            lost.append(path)
            return "lost reply"
        return next(faults, None)

    bucket.link.fault = fault
    ds = pack(rows_of(100), f"{bucket.url}/train", shard_size="100KB")
    assert lost and ds.summary.changed and ds.digest == pack(rows_of(100), "local/").digest
    assert len(h5press.versions(f"{bucket.url}/train")) == 1


@pytest.mark.parametrize("harm", ["flipped", "truncated", "missing", "index"])
def test_damage_is_named_and_repaired(bucket, harm):
    url = f"{bucket.url}/train"
    write_rows("t.jsonl", range(300))
    digest = pack("t.jsonl", url, shard_size="150KB").digest
    name = (
        "versions/00000001.json"
        if harm == "index"
        else max(needed_shards(url), key=lambda n: bucket.store.size(f"{url}/{n}"))
    )
    data = bytearray(bucket.store.cat_file(f"{url}/{name}"))
    data[len(data) // 2] ^= 1
    bucket.store.pipe_file(f"{url}/{name}", bytes(data[: len(data) // 2] if harm == "truncated" else data))
    if harm == "missing":
        bucket.store.rm_file(f"{url}/{name}")
    assert name in str(h5press.verify(url))
    with pytest.raises(H5pressError, match=name):
        list(HDFDataset(url).loader(32))
    assert update("t.jsonl", url).digest == digest and h5press.verify(url).ok


def test_a_killed_run_resumes_on_another_machine(bucket, tmp_path):
    url = f"{bucket.url}/train"
    write_rows("t.jsonl", range(2000))
    Path("slow.py").write_text("import sys, time\ndef step(row):\n    time.sleep(sys.delay)\n    return row\n")
    script = (
        "import sys, h5press; sys.delay = float(sys.argv[1])\n"  # where it is no input of the transform
        f"print(h5press.pack_to_hdf('t.jsonl', {url!r}, 'slow.py:step', num_workers=0).summary.reused)"
    )
    with subprocess.Popen([sys.executable, "-c", script, "0.03"], env=elsewhere(tmp_path, "first")) as first:
        while len(heads := [Path(name) for name in bucket.names(url) if name.endswith(".head")]) < 2:
            assert first.poll() is None
            time.sleep(0.05)
        first.send_signal(signal.SIGKILL)
    with pytest.raises(H5pressError, match="has no version yet"):
        HDFDataset(url)
    shards = [h5py.File(io.BytesIO(bucket.store.cat_file(f"{url}/shards/{head.stem}"))) for head in heads]
    reused = int(subprocess.check_output([sys.executable, "-c", script, "0"], env=elsewhere(tmp_path, "second")))
    assert 0 < sum(len(shard["id"]) for shard in shards) <= reused < 2000
    assert HDFDataset(url).digest == pack("t.jsonl", "local/").digest
    assert {name for name in bucket.names(url) if not name.startswith("versions/")} == {
        ".pack.probe",
        *needed_shards(url),
    }


def test_racing_writers_each_publish_a_whole_version(bucket, tmp_path):
    url, meeting, waited = f"{bucket.url}/train", threading.Barrier(3), []

    def fault(method, path):
        if method == "PUT" and path.endswith("00000001.json") and len(waited) < 3:
            waited.append(path)
            meeting.wait(120)

    def write(number):
        script = (
            "import h5press, numpy\n"
            f"h5press.pack_to_hdf({{'x': numpy.full((99, 500), {number})}}, {url!r}, exists='update', shard_size='99KB')"
        )
        return subprocess.run([sys.executable, "-c", script], env=elsewhere(tmp_path, f"host{number}")).returncode

    bucket.link.fault = fault
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(write, range(3))) == [0, 0, 0]
    versions = h5press.versions(url)
    assert sorted(np.unique(HDFDataset(version.path)["x"]).item() for version in versions) == [0, 1, 2]
    assert all(h5press.verify(version.path).ok for version in versions)
    assert {name for name in bucket.names(url) if name.startswith("shards/")} == needed_shards(url)


def test_a_pin_does_not_cost_a_running_pack_its_work(bucket, tmp_path):
    url, pinned = f"{bucket.url}/train", []
    write_rows("t.jsonl", range(50))
    pack("t.jsonl", url, key="id")

    def fault(method, path):
        if method == "PUT" and path.endswith("00000002.json") and not pinned:
            pinned.append(path)
            subprocess.run(["h5press", "versions", url, "--pin"], env=elsewhere(tmp_path, "other"), check=True)

    bucket.link.fault = fault
    write_rows("t.jsonl", range(100))
    ds = update("t.jsonl", url, key="id", num_workers=2)
    assert (ds.summary.evaluated, len(ds)) == (0, 100)
    assert [(version.rows, version.pinned) for version in h5press.versions(url)] == [(100, False), (50, True)]


def test_a_run_that_finds_the_same_rows_leaves_no_files(bucket):
    url = f"{bucket.url}/train"
    pack(rows_of(200), url, shard_size="100KB")
    assert not update(rows_of(200), url).summary.changed
    assert {name for name in bucket.names(url) if name.startswith((".pack.work", "shards/"))} == needed_shards(url)


def test_dask_workers_need_no_shared_disk(bucket, tmp_path):
    from distributed import Client, LocalCluster

    hide = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$TMPDIR" && mount -t tmpfs none data && exec "$@"', "-"]
    os.mkdir("data")
    if not shutil.which("unshare") or subprocess.run([*hide, "true"]).returncode:
        pytest.skip("this user cannot hide a folder from a process")
    write_rows("data/t.jsonl", range(300))
    url, options = (
        f"{bucket.url}/train",
        {"shard_size": "100KB", "transform": lambda row: {"n": len(row["text"]), **row}},
    )
    with (
        LocalCluster(n_workers=0, dashboard_address=None, host="127.0.0.1", scheduler_port=0) as cluster,
        Client(cluster) as client,
    ):
        worker = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--nworkers",
            "2",
            "--nthreads",
            "1",
            "--no-dashboard",
        ]
        with background([*hide, *worker], tmp_path / "log"):
            client.wait_for_workers(2, 120)
            assert not any(client.run(os.listdir, "data").values())
            pack("data/t.jsonl", url, executor=client, **options)
            write_rows("data/t.jsonl", range(310))
            ds = update("data/t.jsonl", url, executor=client, **options)
    assert ds.summary.evaluated == 10 and ds.digest == pack("data/t.jsonl", "local/", **options).digest
    assert {name for name in bucket.names(url) if name.startswith("shards/")} == needed_shards(url)


def test_the_command_and_the_flow(bucket, api, photos):
    source, url = bucket.upload("photos"), f"{bucket.url}/train"
    assert run_json("pack", source, url, "--dry-run")["evaluated"] == 12 and bucket.names(url) == []
    digest = run_json("pack", source, url)["digest"]
    assert digest == pack(photos, "local/").digest == run_json("show", url)["digest"]
    assert run_json("verify", url)["ok"] and len(run_json("versions", url)) == 1
    run("show", url, "--html", "page.html")
    assert "data:image" in Path("page.html").read_text()
