"""Interruption is an ordinary event: real kills, lost workers, a full disk and queued runs."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import is_gone, leftovers, pack, save_image, status_in_child, update, wait_for

import h5press
from h5press import H5pressError
from h5press.packing import publish, stages
from h5press.packing.job import Live
from h5press.packing.workspace import open_job

SCRIPT = """
import json, os, signal, sys, time, h5press
from h5press.api import pack as api

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
sys.delay = float(os.getenv("DELAY", 0))  # where it is no input of the transform
def slow(row):
    time.sleep(sys.delay)
    return row
recipe = h5press.Recipe(**{"source": "photos", "output": "out.h5", "num_workers": 2, **json.loads(sys.argv[1])})
print(json.dumps(api.run_stages(recipe, api.Live(transform=slow)).to_json()))
"""


def start(options=None, **environment):
    command = [sys.executable, "-c", SCRIPT, json.dumps(options or {})]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


@pytest.fixture
def arrays():
    """Named like the other tests' source, but its files need no PyTorch."""
    Path("photos").mkdir()
    for number in range(40):
        np.save(f"photos/{number}.npy", np.full(2000 + number, number))


@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"shard_size": "100kB", "keep": 0}])
@pytest.mark.parametrize("stage", ["infer", "create", "fill", "checksum", "check", "attributes", "publish"])
def test_a_kill_between_stages_loses_no_work(arrays, stage, options):
    def rebuild():
        with update("photos", transform=dict, num_workers=2, **options) as ds:
            return ds.summary

    def be_killed():
        steps = [(publish, "publish"), (publish.history, "commit")] if stage == "publish" else [(stages, stage)]
        for home, name in steps:
            setattr(home, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        rebuild()

    old = rebuild().digest
    for number in range(5):
        np.save(f"photos/{number}.npy", [-number])
    assert status_in_child(be_killed) == -signal.SIGKILL
    assert h5press.verify("out.h5").digest == old and h5press.verify("out.h5").ok
    np.save("photos/1.npy", [77])
    summary = rebuild()
    assert (summary.evaluated, summary.digest) == (1, pack("photos", "clean", **options).digest)
    assert not leftovers() and not leftovers("out.h5")
    if "shard_size" in options:
        assert sum(path.stat().st_size for path in Path("out.h5").rglob("*.h5")) == summary.bytes


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent_and_their_work_is_kept(arrays, number):
    process = start(DELAY="0.1")
    wait_for(lambda: len(list(Path(".out.h5.work").glob("*.head"))) > 2)
    workers = psutil.Process(process.pid).children()
    process.send_signal(number)
    process.communicate()
    wait_for(lambda: all(map(is_gone, workers)), 60)
    assert len(workers) == 2 and not Path("out.h5").exists()
    summary = finish(start({"exists": "skip"}))
    assert summary["reused"] > 0 and summary["digest"] == pack("photos", "clean.h5").digest


def test_a_lost_worker_is_replaced(arrays):
    process = start(DELAY="0.05")
    wait_for(lambda: list(Path(".out.h5.work").glob("*.head")))
    psutil.Process(process.pid).children()[0].kill()
    assert finish(process)["digest"] == pack("photos", "clean.h5").digest


@pytest.mark.parametrize("skip_scan", [False, True])
def test_a_row_that_kills_workers_is_named(skip_scan):
    def deadly(row):
        return os.kill(os.getpid(), signal.SIGKILL) if row == 321 else row

    with pytest.raises(H5pressError, match="row 321 kills every worker"):
        pack(range(500), transform=deadly, num_workers=2, skip_scan=skip_scan, max_errors=0 if skip_scan else 5)


@pytest.mark.parametrize("kind", ["list", "stream", "skip_scan"])
def test_a_source_without_fingerprints_resumes_only_when_asked(kind, monkeypatch):
    def attempt(**options):
        rows = [None if str(row) == os.getenv("BAD") else row for row in range(1000)]
        return pack(
            iter(rows) if kind == "stream" else rows,
            transform=lambda row: row + 0,
            num_workers=0,
            skip_scan=kind == "skip_scan",
            **options,
        )

    for resume, least in ((True, 400), (False, 0)):
        monkeypatch.setenv("BAD", "700")
        with pytest.raises(H5pressError, match="--resume"):
            attempt()
        monkeypatch.delenv("BAD")
        ds = attempt(resume=resume)
        assert ds[:].tolist() == list(range(1000)) and least <= ds.summary.reused <= 700 * resume


def test_a_damaged_checkpoint_is_done_again(photos):
    (photos / "dog/bad.png").write_text("no")
    with pytest.raises(H5pressError):
        update(photos)
    for number, head in enumerate(sorted(Path(".out.h5.work").glob("*.head"))):
        path = head if number % 2 else head.parent / "shards" / head.stem
        path.write_bytes(b"\1" * path.stat().st_size)
    save_image(photos / "dog/bad.png", 0)
    ds = update(photos)
    assert (ds.summary.reused, ds.digest) == (0, pack(photos, "clean.h5").digest)


@pytest.mark.parametrize(("output", "work"), [("out.h5", ".out.h5.work"), ("out/", "out/.pack.work")])
def test_two_runs_on_one_output_queue(arrays, output, work):
    first = start({"output": output}, DELAY="0.1")
    wait_for(Path(work).exists)
    second = start({"output": output})
    assert (finish(first)["evaluated"], finish(second)["evaluated"]) == (40, 0) and not leftovers()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def edit_photos_and_leave(room, filler):
    for number in range(8):
        np.save(f"photos/{number}.npy", np.random.default_rng([room, number]).integers(2**62, size=2000))
    filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free - room))


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_disk_that_fills_at_any_point(arrays, small_disk, compression):
    output, filler = small_disk / "out.h5", small_disk / "filler"
    options, failures = {"num_workers": 0, "compression": compression, "keep": 0}, 0
    for room in range(0, 1_000_000, 40_000):
        update("photos", output, **options).close()
        old = output.read_bytes()
        edit_photos_and_leave(room, filler)
        try:
            update("photos", output, **options).close()
        except H5pressError as error:
            assert "disk is full" in str(error) and output.read_bytes() == old
            failures += 1
        filler.unlink()
        assert update("photos", output, **options).digest == pack("photos", "clean.h5").digest
    assert 5 < failures < 25


def test_a_folder_on_a_disk_that_fills_at_any_point(arrays, small_disk):
    output, filler, failures = f"{small_disk}/out/", small_disk / "filler", 0
    options = {"num_workers": 0, "shard_size": "200kB", "keep": 0}
    for room in range(0, 900_000, 45_000):
        old = update("photos", output, **options).digest
        edit_photos_and_leave(room, filler)
        try:
            update("photos", output, **options).close()
        except H5pressError as error:
            assert "disk is full" in str(error) and h5press.verify(output).digest == old and h5press.verify(output).ok
            failures += 1
        filler.unlink()
        assert update("photos", output, **options).digest == pack("photos", "clean/").digest
    assert 2 < failures < 20


def test_a_file_is_packed_on_a_disk_that_cannot_hold_its_rows_twice(small_disk, monkeypatch):
    monkeypatch.setattr("h5press.format.streams.SPAN_BYTES", 100_000)
    monkeypatch.setattr("h5press.packing.checkpoint.SAVE_SECONDS", 0)
    monkeypatch.setattr("h5press.packing.workers.dispatch.SPAN_BYTES", 200_000)
    rows = [np.full(12_500, number) for number in range(24)]
    assert pack(rows, small_disk / "out.h5", num_workers=0).digest == pack(rows).digest


def test_cancelling_takes_no_longer_than_a_moment_although_a_row_does():
    with (
        pytest.raises(H5pressError, match="cancelled"),
        open_job(h5press.Recipe(output="out.h5", num_workers=1), Live([600], time.sleep)) as job,
    ):
        signal.signal(signal.SIGUSR1, lambda *_: job.cancelled.set())
        with subprocess.Popen(["sh", "-c", f"sleep 1; kill -USR1 {os.getpid()}"]):
            stages.scan(job, stages.plan(job))


def test_a_failed_stage_leaves_no_task_running_for_its_retry():
    def stalls(row):
        if row == 1:
            Path("pid").write_text(str(os.getpid()))
            time.sleep(600)
        if row > 1 and wait_for(lambda: Path("pid").exists() and Path("pid").read_text()):
            raise OSError(errno.EIO, "the mount is failing")
        return row

    with open_job(h5press.Recipe(output="out.h5", num_workers=2), Live(range(99), stalls)) as job:
        with pytest.raises(OSError, match="failing"):
            stages.scan(job, stages.plan(job))
        assert not psutil.pid_exists(int(Path("pid").read_text()))
