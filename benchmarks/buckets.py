"""Packing from a real S3 server, behind a link with 30 ms to the first byte. It needs `weed`, of SeaweedFS."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import s3fs
from harness import Race, fact, remove, seconds, writing
from workloads import photo_folder

import h5press
from h5press.storage.buckets import MOST_REQUESTS, fetch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from s3_link import KEY, SECRET, s3_server


def only_fetch(urls):
    with ThreadPoolExecutor(MOST_REQUESTS) as threads:
        return sum(map(len, threads.map(fetch, urls)))


def serve(connection):
    """In a process of its own, so that the link shares no GIL with what is timed."""
    with s3_server(shutil.which("weed"), 0.03) as (link, environment):
        connection.send((link.port, environment))
        while connection.recv():
            connection.send(len(link.requests))
            link.requests.clear()


def run(count=5000):
    if not shutil.which("weed"):
        yield fact("packing from a bucket", "not measured: `weed` is not installed")
        return
    ours, theirs = get_context("fork").Pipe()
    server = get_context("fork").Process(target=serve, args=(theirs,))
    server.start()
    try:
        port, environment = ours.recv()
        os.environ |= environment
        store = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}")
        store.mkdir("data")
        objects = {f"s3://data/{path}": path.read_bytes() for path in photo_folder("photos", count, (160, 120))}
        store.pipe(objects, batch_size=16)

        def pool():
            with get_context("fork").Pool(os.cpu_count()) as workers:
                shares = [list(objects)[at :: os.cpu_count()] for at in range(os.cpu_count())]
                return count / seconds(workers.map, only_fetch, shares)

        packing = partial(h5press.pack_to_hdf, "s3://data/photos", exists="update")
        contenders = {"h5press": writing(count, "train/", packing), "a pool that only fetches": pool}
        yield Race(f"pack {count:,} small JPEGs from a bucket", contenders).line("a pool that only fetches")
        for case, changed in (("nothing", []), ("1%", list(objects)[::100])):
            store.pipe({url: objects[url] + b"changed" for url in changed})
            ours.send(True), ours.recv()
            spent = seconds(packing, "train/")
            ours.send(True)
            yield fact(f"update them, {case} changed", f"{spent:.1f} s, {ours.recv():,} requests")
        remove("photos", "train")
    finally:
        ours.send(False)
        server.join()
