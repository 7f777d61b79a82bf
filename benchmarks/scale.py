"""Ten times the rows, many columns, memory, and a cluster's coordinator."""

import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import psutil
from harness import Race, fact, rate, remove, seconds, writing
from peers import H5pyRows, HuggingFace
from torch.utils.data import DataLoader
from workloads import BATCH, Rows, generator

import h5press


class Generated:
    def __init__(self, length, size):
        self.length, self.block = length, np.ones(size, np.uint8)

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return {"x": self.block, "label": row, "text": str(row)}


def peak_growth(job):
    """The most that this process or a worker holds beyond what was there before the job, in MB."""
    me, peak, done = psutil.Process(), [0], threading.Event()
    before = me.memory_info().rss

    def watch():
        while not done.wait(0.02):
            for process in (me, *me.children()):
                try:
                    peak[0] = max(peak[0], process.memory_info().rss - before)
                except psutil.Error:
                    continue

    threading.Thread(target=watch, daemon=True).start()
    job()
    done.set()
    return peak[0] / 1e6


def in_fresh_process(job):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(peak_growth, job).result()


def pack_and_remove(source, **options):
    h5press.pack_to_hdf(source, "large.h5", **options).close(remove_file=True)


def memory():
    sizes = [
        in_fresh_process(partial(pack_and_remove, Generated(count, 150_000), num_workers=2))
        for count in (6_667, 66_667)
    ]
    yield fact("memory a process, packing 1 GB and 10 GB (target: 500 MB)", "{:.0f} MB and {:.0f} MB".format(*sizes))
    np.lib.format.open_memmap("volume.npy", "w+", np.uint8, (2500, 2000, 2000))
    size = in_fresh_process(partial(pack_and_remove, None, arrays={"raw": "volume.npy"}, compression="lz4"))
    yield fact("memory, packing a volume of 10 GB", f"{size:.0f} MB")
    remove("volume.npy")


def many_rows():
    def packing(count):
        return writing(1, f"{count}.h5", partial(h5press.pack_to_hdf, Generated(count, 16)))

    race = Race(
        "pack 10 million rows", {"h5press": packing(10**7), "1 million": packing(10**6), "1,000": packing(1000)}, "s"
    )
    yield race.line("1 million", round(1 / 11, 3))
    yield fact("pack 1,000 rows", race.shown("1,000"))
    opening = sorted(seconds(h5press.HDFDataset, "10000000.h5") for _ in range(5))[2]
    ds = h5press.HDFDataset("10000000.h5")
    yield fact(
        "open 10 million rows, and its pickle (target: 10 ms, 10 KB)",
        f"{1000 * opening:.1f} ms, {len(pickle.dumps(ds))} B",
    )
    loaders = {
        name: h5press.HDFDataset(f"{count}.h5").loader(BATCH, True)
        for name, count in (("h5press", 10**7), ("1,000 rows", 1000))
    }
    speeds = {
        name: partial(rate, partial(iter, loader), lambda batch: len(batch["text"])) for name, loader in loaders.items()
    }
    yield Race("loader(), 10 million rows", speeds, warm_up=True).line("1,000 rows")
    private = []
    for step, _ in enumerate(ds.loader(4096, True, num_workers=1, timeout=600)):  # a timeout needs a process
        if step in (100, 2400):
            worker = max(psutil.Process().children(), key=psutil.Process.create_time)
            private.append((worker.memory_info().rss - worker.memory_info().shared) / 1e6)
    yield fact("a worker's growth over an epoch of 10 million rows", f"{private[1] - private[0]:.1f} MB")


def many_columns():
    names = [f"c{number}" for number in range(500)]
    rows = Rows([dict(zip(names, values)) for values in generator().random((10_000, 500)).tolist()])
    contenders = {
        "h5press": writing(10_000, "wide.h5", partial(h5press.pack_to_hdf, rows)),
        "Hugging Face": writing(10_000, "wide", partial(HuggingFace.write, rows)),
    }
    yield Race("pack 500 columns", contenders).line("Hugging Face", 2)
    ds, plain = h5press.HDFDataset("wide.h5"), H5pyRows("wide.h5", names)
    contenders = {
        "h5press": partial(rate, lambda: ds.loader(BATCH, True), lambda batch: len(batch["c0"])),
        "h5py loop": partial(rate, lambda: DataLoader(plain, 16, True), lambda batch: len(batch["c0"])),
    }
    yield Race("loader(), 500 columns", contenders).line("h5py loop", 20)


def coordinator(ranges=10_000):
    """Each range is one row of one page, so that nearly all the time is the coordinator's and the scheduler's."""
    from distributed import Client, LocalCluster

    from h5press.packing.write import file, readback
    from h5press.sources import objects

    def one_each(stretches, *_):
        return [[stretch] for stretch in stretches]

    with (
        patch.object(objects, "SPAN_BYTES", 1),
        patch.object(file, "in_tasks", one_each),
        patch.object(readback, "in_tasks", one_each),
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, scheduler_port=0) as cluster,
        Client(cluster) as client,
    ):
        began = time.process_time()
        h5press.pack_to_hdf(
            {"x": np.zeros((ranges, 4096), np.uint8)}, "ranges.h5", executor=client, num_workers=32, exists="overwrite"
        )
        spent = time.process_time() - began
    yield fact(
        f"Dask: coordinator and scheduler, for each of {ranges:,} ranges filled and checked",
        f"{1000 * spent / ranges:.1f} ms",
    )


def run():
    for part in (many_rows, many_columns, memory, coordinator):
        yield from part()
