"""Each way of training from a bucket. `write` fills a local folder, and `batches` reads its copy in the bucket.

A batch is given as its labels. Rows are sorted by class, and tokens are read as windows of 1,024.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader
from workloads import BATCH

import h5press
from h5press.datasets.loading.handover import on_threads

WINDOW = 1024


def url_of(folder):
    return f"s3://public/{folder}"


def as_rows(x, labels):
    """The peers other than LitData have no windows, so each window is stored as a row."""
    return x.reshape(len(labels), -1)


class H5press:
    workers = (0,)

    @staticmethod
    def write(x, labels, folder):
        columns = {"tokens": x.reshape(-1, 64 * WINDOW)} if x.ndim == 1 else {"x": x, "label": labels}
        h5press.pack_to_hdf(columns, f"{folder}/").close()

    @staticmethod
    def loader(path, is_tokens):
        ds = h5press.WindowDataset(path, "tokens", WINDOW) if is_tokens else h5press.HDFDataset(path)
        return ds.loader(BATCH, True)

    @staticmethod
    def labels(loader):
        return (batch["label"] if "label" in batch else batch["input_ids"][:, 0] for batch in loader)

    @staticmethod
    def batches(folder, is_tokens, _):
        return H5press.labels(H5press.loader(url_of(folder), is_tokens))


class LitData:
    workers = (2, 4)

    @staticmethod
    def write(x, labels, folder):
        from litdata.streaming import Cache, TokensLoader

        os.mkdir(folder)
        cache = Cache(folder, chunk_bytes="32MB", item_loader=TokensLoader() if x.ndim == 1 else None)
        items = torch.from_numpy(x).split(64 * WINDOW) if x.ndim == 1 else zip(map(bytes, x), labels.tolist())
        for index, item in enumerate(items):
            cache[index] = item
        cache.done()
        cache.merge()

    @staticmethod
    def batches(folder, is_tokens, workers):
        from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
        from litdata.streaming import downloader

        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"
        options = {"item_loader": TokensLoader(WINDOW + 1)} if is_tokens else {}
        ds = StreamingDataset(url_of(folder), cache_dir="cache", shuffle=True, max_pre_download=8, **options)
        loader = StreamingDataLoader(
            ds, batch_size=BATCH, num_workers=workers, collate_fn=None if is_tokens else joined
        )
        return (batch[:, :-1].long()[:, 0] if is_tokens else batch[1] for batch in loader)


def joined(rows):
    """From pairs of bytes and a label."""
    x = torch.frombuffer(bytearray().join(row[0] for row in rows), dtype=torch.uint8)
    return x.reshape(len(rows), -1), torch.tensor([int(row[1]) for row in rows])


class Lance:
    workers = (8,)

    @staticmethod
    def write(x, labels, folder):
        import lance
        import pyarrow as pa

        rows = as_rows(x, labels)
        column = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
        lance.write_dataset(pa.table({"x": column, "label": labels}), folder, max_bytes_per_file=128 << 20)

    @staticmethod
    def batches(folder, _, threads):
        import lance

        ds = lance.dataset(url_of(folder))

        def take(rows):
            table = ds.take(rows)
            torch.from_numpy(table["x"].combine_chunks().flatten().to_numpy())
            return torch.from_numpy(table["label"].to_numpy())

        order = np.random.default_rng(0).permutation(ds.count_rows())
        return on_threads(take, np.split(order, range(BATCH, len(order), BATCH)), threads, threads)


class WebDataset:
    workers = (4, 8)

    @staticmethod
    def write(x, labels, folder):
        import webdataset

        os.mkdir(folder)
        with webdataset.ShardWriter(f"{folder}/%04d.tar", maxsize=32e6, verbose=0) as writer:
            for index, (row, label) in enumerate(zip(as_rows(x, labels), labels.tolist())):
                writer.write({"__key__": str(index), "bin": row.tobytes(), "cls": label})

    @staticmethod
    def batches(folder, _, workers):
        import webdataset

        urls = [f"{os.environ['AWS_ENDPOINT_URL']}/public/{path}" for path in sorted(Path(folder).iterdir())]
        ds = webdataset.WebDataset(urls, shardshuffle=len(urls), empty_check=False).shuffle(1000).to_tuple("bin", "cls")
        return (batch[1] for batch in DataLoader(ds.batched(BATCH, joined), None, num_workers=workers))


def joined_dicts(rows):
    return joined([(row["x"], row["label"]) for row in rows])


class MosaicStreaming:
    workers = (2,)

    @staticmethod
    def write(x, labels, folder):
        from streaming import MDSWriter

        with MDSWriter(out=folder, columns={"x": "bytes", "label": "int"}, size_limit=32 << 20) as writer:
            for row, label in zip(as_rows(x, labels), labels.tolist()):
                writer.write({"x": row.tobytes(), "label": label})

    @staticmethod
    def batches(folder, _, workers):
        from streaming import StreamingDataset
        from streaming.base.util import clean_stale_shared_memory

        clean_stale_shared_memory()
        ds = StreamingDataset(
            remote=url_of(folder),
            local="cache",
            shuffle=True,
            batch_size=BATCH,
            shuffle_block_size=40 * BATCH,
            num_canonical_nodes=4,
            predownload=16 * BATCH,
        )
        return (batch[1] for batch in DataLoader(ds, BATCH, num_workers=workers, collate_fn=joined_dicts))


class OnlyFetching:
    """The limit without mixing: h5press's shards are fetched in pieces of 1 MB, and thrown away."""

    workers = (0,)
    keeps = False

    @classmethod
    def batches(cls, folder, *_):
        from h5press.storage.remote.buckets import MOST_CONNECTIONS, fetch, list_objects

        def piece(at):
            data = fetch(at[0], at[1], at[1] + size)
            if cls.keeps:
                Path("cache", f"{Path(at[0]).name}{at[1]}").write_bytes(data)

        os.makedirs("cache")
        size = int(os.environ["BENCH_PIECE_BYTES"]) if cls.keeps else 1_000_000
        shards = list_objects(f"{url_of(folder)}/shards").items()
        with ThreadPoolExecutor(MOST_CONNECTIONS) as threads:
            list(threads.map(piece, [(url, at) for url, status in shards for at in range(0, status.size, size)]))
        yield torch.zeros(int(os.environ["BENCH_ROWS"]))


class FetchingToDisk(OnlyFetching):
    """The limit of mixing and caching: as many pieces as h5press has fetched, each written to a file."""

    keeps = True


PEERS = {"LitData": LitData, "Lance": Lance, "WebDataset": WebDataset, "MosaicML Streaming": MosaicStreaming}
MODULES = {"LitData": "litdata", "Lance": "lance", "WebDataset": "webdataset", "MosaicML Streaming": "streaming"}
