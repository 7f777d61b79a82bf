"""Training from a real S3 server and packing into it, behind a link with 30 ms to the first byte and 80 MB/s for each
connection. It needs `weed`, of SeaweedFS."""

import contextlib
import importlib
import io
import os
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import s3fs
from harness import Line, Race, fact, files_of, rate, remove, seconds
from streaming_peers import MODULES, PEERS, WINDOW, FetchingToDisk, H5press, OnlyFetching, url_of
from workloads import BATCH, SEED, generator, photo_folder

import h5press
from h5press.storage.remote import buckets

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from s3_link import KEY, SECRET, s3_server

CLASSES, MOST_SECONDS = 500, 12
LIMITS = {"only fetching": OnlyFetching, "only fetching as many pieces, to files": FetchingToDisk}


def serve(connection):
    """In a process of its own, so that the link shares no GIL with what is timed."""
    with s3_server(shutil.which("weed"), 0.03) as (link, environment):
        connection.send((link.port, environment))
        while connection.recv():
            connection.send((len(link.requests), *link.moved))
            link.requests.clear()
            link.moved = [0, 0]


class Server:
    def __init__(self, connection):
        self._connection = connection
        port, environment = connection.recv()
        endpoint = environment["AWS_ENDPOINT_URL"]
        os.environ |= {**environment, "AWS_ENDPOINT": endpoint, "S3_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}
        os.environ |= {"AWS_REGION": "us-east-1", "H5PRESS_CACHE": "cache", "LANCE_IO_THREADS": "64"}
        self.store = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}")
        self.store.mkdir("public")

    def upload(self, folder):
        self.store.put([str(path) for path in files_of(folder)], [url_of(p) for p in files_of(folder)], batch_size=4)

    def traffic(self):
        """Requests, bytes down and bytes up, since the last look."""
        self._connection.send(True)
        return self._connection.recv()


@contextlib.contextmanager
def running_server():
    ours, theirs = get_context("fork").Pipe()
    process, before = get_context("fork").Process(target=serve, args=(theirs,)), dict(os.environ)
    process.start()
    try:
        yield Server(ours)
    finally:
        ours.send(False)
        process.join()
        os.environ.clear()
        os.environ |= before
        buckets._file_system.cache_clear()


def _started(module, function, *arguments):
    import multiprocessing

    multiprocessing.set_start_method("fork", force=True)
    importlib.import_module(module)
    h5press.HDFDataset, h5press.WindowDataset  # noqa: B018  (imports are not timed)
    return function(*arguments)


def fresh(function, *arguments, module="s3fs", keeps_cache=False):
    """In a new process, with an empty cache."""
    if not keeps_cache:
        remove("cache")
    os.sync()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_started, module, function, *arguments).result()


def first_epoch(peer, folder, is_tokens, workers):
    """Rows a second, seconds to the first batch, classes in a batch, and memory added. A slow one is cut short."""
    began, count, first, classes, imports = time.perf_counter(), 0, None, [], peak_memory()
    for labels in peer.batches(folder, is_tokens, workers):
        first, count = first or time.perf_counter() - began, count + len(labels)
        classes.append(len(np.unique(labels.numpy())))
        if time.perf_counter() - began > MOST_SECONDS:
            break
    return count / (time.perf_counter() - began), first, statistics.mean(classes), peak_memory() - imports


def peak_memory():
    return next(int(line.split()[1]) / 1e3 for line in open("/proc/self/status") if line.startswith("VmHWM"))


def resumed(folder, is_tokens):
    state = H5press.loader(url_of(folder), is_tokens).state_dict()
    return {**state, "position": state["rows"] // 2}


def first_batch_after(state, folder, is_tokens):
    began, loader = time.perf_counter(), H5press.loader(url_of(folder), is_tokens)
    loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - began


def one_rank(folder, is_tokens, rank):
    import torch.distributed

    os.environ["H5PRESS_CACHE"] = f"cache/{rank}"
    torch.distributed.init_process_group("gloo", f"file://{os.path.abspath('ranks')}", rank=rank, world_size=4)
    return sum(map(len, H5press.labels(H5press.loader(url_of(folder), is_tokens))))


def only_first_rows(folder, width):
    """The limit of a first batch: the shards are listed, and a request is sent for the blocks of each row."""
    began, random = time.perf_counter(), generator()
    shards = [(url, status.size) for url, status in buckets.list_objects(f"{url_of(folder)}/shards").items()]
    places = [(url, int(random.integers(size - width))) for url, size in (shards * BATCH)[:BATCH]]
    with ThreadPoolExecutor(buckets.MOST_CONNECTIONS) as threads:
        for wanted in ([(url, 0, 1 << 16) for url, _ in shards], [(u, at, at + width + (1 << 16)) for u, at in places]):
            list(threads.map(buckets.fetch, *zip(*wanted)))
    return time.perf_counter() - began


def cached_epochs(folder, is_tokens):
    """Against the local folder: the first epoch of a process, and later ones."""
    loaders = {"h5press": H5press.loader(url_of(folder), is_tokens), "local": H5press.loader(folder, is_tokens)}
    firsts = [seconds(sum, map(len, H5press.labels(loader))) for loader in loaders.values()]
    contenders = {name: partial(rate, partial(H5press.labels, loader), budget=1) for name, loader in loaders.items()}
    return firsts[1] / firsts[0], Race("a cached epoch", contenders, repeats=5)


def reading(server, case, x, count, peers=PEERS):
    labels, is_tokens, results = np.arange(count) * CLASSES // count, x.ndim == 1, {}
    os.environ["BENCH_ROWS"] = str(count)
    for name, peer in {"h5press": H5press, **peers}.items():
        peer.write(x, labels, peer.__name__)
        server.upload(peer.__name__)
        if name in ("Lance", "LitData", "MosaicML Streaming"):
            remove(peer.__name__)

    def contender(name, peer, folder, workers):
        server.traffic()
        found = fresh(first_epoch, peer, folder, is_tokens, workers, module=MODULES.get(name, "s3fs"))
        requests, fetched, _ = server.traffic()
        results.setdefault(name, []).append((*found, fetched))
        if peer is H5press:
            os.environ["BENCH_PIECE_BYTES"] = str(fetched // requests)
        return found[0]

    contenders = {"h5press": partial(contender, "h5press", H5press, "H5press", 0)}
    for name, limit in LIMITS.items():
        contenders[name] = partial(contender, name, limit, "H5press", 0)
    for name, peer in peers.items():
        speeds = {
            workers: contender(name, peer, peer.__name__, workers) for workers in peer.workers[1:] and peer.workers
        }
        print(name, speeds, file=sys.stderr)
        results.pop(name, None)
        contenders[name] = partial(
            contender, name, peer, peer.__name__, max(peer.workers, key=lambda n: speeds.get(n, 0))
        )
    race = Race(f"first epoch, {case}", contenders, once=peers)
    medians = {name: np.median(found, axis=0) for name, found in results.items()}
    for name in sorted(peers, key=race.median, reverse=True):
        is_best, (_, first, classes, *_) = name == race.best(peers), medians[name]
        facts = f": first batch in {first:.1f} s" + f", {classes:.0f} classes in a batch" * (not is_tokens)
        line = race.line(name, 2.5 if is_best else None, note=facts)
        yield line if first < MOST_SECONDS else line._replace(ratios=[0])  # one batch gives no rate
    yield from (race.line(name, note=", the limit") for name in LIMITS)
    _, first, classes, memory, fetched = medians["h5press"]
    after = fresh(first_batch_after, fresh(resumed, "H5press", is_tokens), "H5press", is_tokens)
    yield fact(f"{case}: first batch (target: 1 s), and after a resume (2 s)", f"{first:.2f} s, {after:.2f} s")
    if not is_tokens:
        bare = statistics.median(fresh(only_first_rows, "H5press", x.nbytes // count) for _ in range(3))
        yield fact("the limit of that: only the requests for its shards' headers and its rows", f"{bare:.2f} s")
        full = statistics.mean(len(set(generator(n).choice(labels, BATCH, False))) for n in range(200))
        yield Line(f"{case}: classes in a batch", f"{classes:.0f}", "a full shuffle", [float(classes / full)], 0.8)
    remove("cache", "ranks")
    server.traffic()
    with ProcessPoolExecutor(4, get_context("spawn")) as ranks:
        list(ranks.map(partial(one_rank, "H5press", is_tokens), range(4)))
    shares = f"{fetched / x.nbytes:.2f}, {server.traffic()[1] / x.nbytes:.2f}"
    yield fact(f"{case}: bytes fetched for each one wanted (target: 1.1), and by four ranks (1.3)", shares)
    yield fact(f"{case}: peak memory beyond the imports, with mapped files (target: 1 GB)", f"{memory:.0f} MB")
    fresh(first_epoch, H5press, "H5press", is_tokens, 0)
    first, race = fresh(cached_epochs, "H5press", is_tokens, keeps_cache=True)
    yield race.line("local", 0.7, case=f"cached epoch, {case}", note=" folder pack")
    yield Line("the first of a process, which hashes the cache", "", "local folder pack", [first])
    for folder in ("H5press", *(peer.__name__ for peer in peers.values())):
        server.store.rm(url_of(folder), recursive=True)
        remove(folder)


def rows(count, width):
    count, width = count + 1000 * SEED, width + width * SEED // 30
    return np.frombuffer(generator().bytes(count * width), np.uint8).reshape(count, width), count


def small_rows(peers=PEERS):
    with running_server() as server:
        yield from reading(server, "3 KB rows", *rows(200_000, 3000), peers)


def large_rows(peers=PEERS):
    with running_server() as server:
        yield from reading(server, "100 KB rows", *rows(20_000, 100_000), peers)


def windows(peers=PEERS):
    count = 64 * (2400 + 100 * SEED)
    with running_server() as server:
        tokens = generator().integers(100_000, size=count * WINDOW, dtype=np.int32)
        yield from reading(server, "token windows", tokens, count, peers)


def only_fetch(objects):
    with ThreadPoolExecutor(buckets.MOST_REQUESTS) as threads:
        return sum(map(len, threads.map(buckets.fetch_whole, *zip(*objects))))


def with_litdata(urls, output):
    """`optimize` with its own downloaders, which fetch each input before the function gets it."""
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"
    os.environ |= {
        f"DATA_OPTIMIZER_{name}_FOLDER": os.path.abspath(f"cache/{name}") for name in ("CACHE", "DATA_CACHE")
    }
    os.environ |= {"LITDATA_OPTIMIZE_DOWNLOAD_CONCURRENCY": "64", "LITDATA_OPTIMIZE_DOWNLOAD_BATCH": "256"}
    options = {"num_workers": 2, "start_method": "fork", "reorder_files": False, "verbose": False}
    return seconds(
        partial(
            litdata.optimize, checked_photo, urls, output, input_dir=url_of("photos"), chunk_bytes="64MB", **options
        )
    )


def checked_photo(path):
    from PIL import Image

    data = Path(path).read_bytes()
    Image.open(io.BytesIO(data)).verify()
    return {"image": data, "label": Path(path).parent.name}


def timed_pack(output):
    return seconds(partial(h5press.pack_to_hdf, url_of("photos"), output, exists="update"))


def timed_pool():
    def list_and_fetch():
        objects = [(url, status.size) for url, status in buckets.list_objects(url_of("photos")).items()]
        workers.map(only_fetch, [objects[at :: os.cpu_count()] for at in range(os.cpu_count())])

    with get_context("fork").Pool(os.cpu_count()) as workers:
        return seconds(list_and_fetch)


def packing(count=20_000):
    with running_server() as server:
        objects = {url_of(path): path.read_bytes() for path in photo_folder("photos", count, (160, 120))}
        server.store.pipe(objects, batch_size=16)
        urls, numbers = list(objects), iter(range(99))
        contenders = {
            "h5press": lambda: count / fresh(timed_pack, url_of(f"train{next(numbers)}")),
            "LitData": lambda: count / fresh(with_litdata, urls, url_of(f"lit{next(numbers)}"), module="litdata"),
            "a pool that only lists and fetches": lambda: count / fresh(timed_pool),
        }
        race = Race(f"pack {count:,} small JPEGs from a bucket to a bucket", contenders, once=["LitData"])
        yield from (race.line("LitData", 2), race.line("a pool that only lists and fetches", note=", the limit"))
        size = server.store.du(url_of("train0"))
        for case, changed in (("nothing", []), ("1%", urls[::100])):
            server.store.pipe({url: objects[url] + b"changed" for url in changed})
            server.traffic()
            fresh(buckets.list_objects, url_of("photos"))
            listing = sum(server.traffic()[1:])
            spent, (requests, *moved) = fresh(timed_pack, url_of("train0")), server.traffic()
            shares = f"{(sum(moved) - listing) / size:.1%} of the pack, and {listing / size:.1%} for the listing"
            yield fact(
                f"update them with an empty cache, {case} changed (target: 5%)",
                f"{spent:.1f} s, {requests:,} requests, {shares}",
            )
        remove("photos")


def run():
    if not shutil.which("weed"):
        yield fact("buckets", "not measured: `weed` is not installed")
        return
    for part in (small_rows, large_rows, windows, packing):
        yield from part()
