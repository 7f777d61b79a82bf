"""Packing on a Dask cluster, and distributed arrays."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array
import h5py
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from helpers import assert_same, background, leftovers, pack, program, run_json

import h5press
from h5press import H5pressError
from h5press.format.writing import blocks
from h5press.packing.write.file import fill_stretches

pytestmark = pytest.mark.integration

FIELD = np.random.default_rng(0).random((120, 100, 90))


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0", memory_limit="600MB"
    ) as local:
        yield local


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        yield connected


@pytest.fixture
def fields():
    with h5py.File("fields.h5", "w") as file:
        file.create_dataset("fields/E/x", data=FIELD, chunks=(16, 25, 30), compression="gzip", compression_opts=1)
        file["fields/E/y"] = file["fields/rho"] = -FIELD
    return "fields.h5"


def test_arrays_are_split_along_distaxes_on_chunk_boundaries(fields, client):
    array = h5press.distributed.open_dset(fields, "fields/E/x", distaxes=1)
    assert array.chunks == ((120,), (25,) * 4, (90,))
    every = h5press.distributed.open(fields, "fields/E/x")
    assert every.npartitions >= 4 and all(
        size % step == 0 for sizes, step in zip(every.chunks, (16, 25, 30)) for size in sizes[:-1]
    )
    assert_same(every[5:100:7, 3].compute(), FIELD[5:100:7, 3])
    assert (
        pack({"x": array}).digest
        == pack({"x": FIELD}, "b.h5").digest
        == pack({"x": array}, "c.h5", executor=client).digest
    )


def test_a_slice_reads_only_what_it_needs(fields, monkeypatch):
    read, original = [], h5press.LazyArray.__getitem__
    monkeypatch.setattr(
        h5press.LazyArray, "__getitem__", lambda array, index: read.append(original(array, index)) or read[-1]
    )
    array = h5press.distributed.open_dset(fields, "fields/E/x")
    assert not read
    array[3:5, 7].compute(scheduler="synchronous")
    assert sum(block.size for block in read) == 2 * 90


def test_a_group_is_a_tree_that_can_be_sliced_and_loaded(fields, client):
    tree = pickle.loads(pickle.dumps(h5press.distributed.open(fields, "fields", distaxes=0)))
    assert list(tree) == ["E", "rho"] and tree["E/x"] is tree.E.x
    loaded = h5press.distributed.load(tree[10:20])
    os.remove(fields)
    assert_same(loaded.E.y.compute(), -FIELD[10:20])
    assert any(client.has_what().values())


def test_a_reduction_over_a_file_larger_than_the_workers_memory(client):
    ds = pack(
        {"x": dask.array.ones((1400, 1000, 1000), dtype=np.uint8, chunks=(20, -1, -1))},
        executor=client,
        compression="lz4",
    )
    workers = set(client.nthreads())
    assert h5press.distributed.open_dset(ds.path, "x").sum().compute() == 1400 * 10**6 > 2 * 600 * 10**6
    assert set(client.nthreads()) == workers


def test_a_worker_with_other_code_or_no_view_of_the_folder_is_an_error(client, monkeypatch):
    Path("drifting.py").write_text("def f(row): return row")
    monkeypatch.syspath_prepend(os.getcwd())
    import drifting

    Path("drifting.py").write_text("def f(row): return row + 1000")
    with pytest.raises(H5pressError, match="has other code"):
        pack(range(9), transform=drifting.f, executor=client)
    with pytest.raises(H5pressError, match=r"cannot see .*nowhere"):
        client.submit(
            h5press.packing.workers.context.check_worker,
            h5press.packing.workers.context.Handle(Path("/nowhere/.work/run")),
        ).result()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_no_two_ranges_write_one_page_and_a_range_may_run_twice(monkeypatch, compression):
    rows = [{"x": np.full(90_001 + row, row), "y": row} for row in range(90)]
    expected, pages, calls, write = pack(rows, "local.h5").digest, {}, [], blocks.write_exactly

    def is_fill(call):
        return getattr(call[0], "func", None) is fill_stretches

    def noting(descriptor, offset, data):
        for page in range(offset // 4096, (offset + len(data) - 1) // 4096 + 1) if is_fill(calls[-1]) else ():
            assert pages.setdefault(page, calls[-1][1][0]) == calls[-1][1][0]
        write(descriptor, offset, data)

    class Twice(ThreadPoolExecutor):
        def submit(self, function, task):
            def twice():
                calls.append((function, task))
                function(task)
                return function(task)

            return super().submit(twice)

    monkeypatch.setattr(blocks, "write_exactly", noting)
    assert pack(rows, executor=Twice(1), num_workers=4, compression=compression).digest == expected
    before, ranges = os.stat("out.h5").st_mtime_ns, list(filter(is_fill, calls))
    assert len(ranges) > 3 and pages
    with pytest.raises(H5pressError, match="cannot see"):  # a straggler that wakes after publishing
        ranges[0][0](ranges[0][1])
    assert os.stat("out.h5").st_mtime_ns == before and not leftovers()


def test_the_flow_on_a_local_cluster_links_the_dashboard(api, photos):
    assert run_json("pack", "photos", "out.h5", "--cluster", "local")["digest"] == pack(photos, "local.h5").digest
    assert any("Dask dashboard" in str(found["data"]) for found in api.post("/artifacts/filter", json={}).json())


@pytest.fixture
def hosts():
    """A hub with a bridge, and two hosts joined to it, each a network namespace."""
    ip, names = program("ip"), [f"h5press-{os.getpid()}-{name}" for name in ("hub", "a", "b")]
    if subprocess.run([ip, "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces need root")
    hub = f"-n {names[0]}"
    commands = [
        f"{hub} link add bridge0 type bridge",
        f"{hub} addr add 10.77.0.1/24 dev bridge0",
        f"{hub} link set bridge0 up",
        f"{hub} link set lo up",
    ]
    for number, name in enumerate(names[1:], 2):
        commands += [f"netns add {name}", f"{hub} link add port{number} type veth peer name eth0 netns {name}"]
        commands += [
            f"{hub} link set port{number} master bridge0 up",
            f"-n {name} addr add 10.77.0.{number}/24 dev eth0",
        ]
        commands += [f"-n {name} link set eth0 up", f"-n {name} link set lo up"]
    try:
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name])


COORDINATOR = """
import json, os, signal, numpy as np, psutil, h5press
from distributed import Client
from h5press.api import pack as api

client, killed = Client("tcp://10.77.0.1:8786", timeout=90), {}
client.wait_for_workers(2)

class Killer:
    def update(self, stage, done, total, unit, seconds):
        if done > total / 4 and stage not in killed:
            client.wait_for_workers(2)
            killed[stage] = list(client.run(os.getpid).values())[len(killed) % 2]
            os.kill(killed[stage], signal.SIGKILL)
    def close(self): pass

def row(number):
    return {"x": np.random.default_rng(number).random(12_000 + number), "text": str(number)}

api.bars = lambda _: [Killer()]
before = psutil.net_io_counters(pernic=True)["bridge0"].bytes_recv
remote = api.run_stages(h5press.Recipe(output="remote.h5"), api.Live(range(2000), row, executor=client))
received = psutil.net_io_counters(pernic=True)["bridge0"].bytes_recv - before
api.bars = lambda _: []
local = api.run_stages(h5press.Recipe(output="local.h5", num_workers=0), api.Live(range(2000), row))
print(json.dumps([remote.digest == local.digest, list(killed), received / remote.bytes]))
"""


def test_hosts_in_separate_namespaces_with_a_worker_killed_in_each_stage(hosts):
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            background([*hosts[0], "dask", "scheduler", "--host", "10.77.0.1", "--no-dashboard"], "scheduler.log")
        )
        for number, host in enumerate(hosts[1:], 2):
            command = [
                *host,
                "dask",
                "worker",
                "tcp://10.77.0.1:8786",
                "--host",
                f"10.77.0.{number}",
                "--nthreads",
                "1",
                "--no-dashboard",
            ]
            stack.enter_context(background(command, f"worker{number}.log"))
        same, killed, share_through_hub = json.loads(
            subprocess.check_output([*hosts[0], sys.executable, "-c", COORDINATOR])
        )
    assert same and killed == ["scan", "fill", "checksum"] and share_through_hub < 0.02
    assert h5press.verify("remote.h5").ok


def test_a_local_worker_that_is_slow_to_end_is_killed():
    def linger(row):
        import atexit
        import time

        atexit.register(time.sleep, 600)
        return os.getpid()

    workers = set(pack(range(4), transform=linger, cluster="local", num_workers=1)[:].tolist())
    assert os.getpid() not in workers and not any(map(psutil.pid_exists, workers))
