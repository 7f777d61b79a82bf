"""A cold cache, compression, encoded images and verification."""

import gc
import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import lz4.block
import numpy as np
import psutil
import torch
import xxhash
import zstandard
from harness import Race, fact, rate, remove, seconds, sync, writing
from peers import H5pyLoop, H5pyRows
from PIL import Image
from torch.utils.data import DataLoader
from workloads import BATCH, LARGE_SIDE, PHOTO_SIZE, SMALL_SIDE, Rows, generator, images, photo, photo_folder

import h5press


def size_of(batch):
    return len(batch["label"])


def bare_reads(layout):
    size = int(np.prod(layout.shape[1:]))
    with open("cold.h5", "rb", buffering=0) as file, ThreadPoolExecutor(16) as pool:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for rows in np.random.permutation(layout.shape[0])[: 20 * BATCH].reshape(20, 16, -1).tolist():
            yield list(
                pool.map(lambda own: [os.pread(file.fileno(), size, layout.offset + r * size) for r in own], rows)
            )


def only_decompressing(codec):
    """Chunks that are in memory already, on all cores. Each result is dropped, so it stays in the core's cache."""
    with h5py.File("small.h5") as file:
        chunks = [file["image"].id.read_direct_chunk((row, 0, 0, 0))[1] for row in range(1000)]
        size = file["image"][0].nbytes

    def decompress(own):
        unzstd = zstandard.ZstdDecompressor().decompress
        for chunk in own:
            unzstd(chunk) if codec == "zstd" else lz4.block.decompress(memoryview(chunk)[16:], size)

    def speed():
        with ThreadPoolExecutor(cores := os.process_cpu_count()) as pool:
            shares = [chunks[number::cores] for number in range(cores)]
            return len(chunks) / seconds(lambda: list(pool.map(decompress, shares)))

    return speed


def cold():
    for name, count, side, batches, target in (
        ("3 KB", 300_000, SMALL_SIDE, 20, 10),
        ("150 KB", 6000, LARGE_SIDE, 4, 2.5),
    ):
        pixels = generator().integers(256, size=(count, 3, side, side), dtype=np.uint8)
        h5press.pack_to_hdf({"image": pixels, "label": np.arange(count)}, "cold.h5", exists="overwrite").close()
        read = {}

        def contender(make, who, batches=batches, read=read):
            gc.collect()
            sync("cold.h5", evict=True)
            loader, before = make(), psutil.Process().io_counters().read_bytes
            took = seconds(lambda: [None for _ in zip(range(batches), loader)])
            read[who] = psutil.Process().io_counters().read_bytes - before
            return batches * BATCH / took

        ours = partial(contender, lambda: h5press.HDFDataset("cold.h5").loader(BATCH, True), "ours")
        theirs = partial(contender, lambda: DataLoader(H5pyRows("cold.h5", ["image", "label"]), BATCH, True), "h5py")
        bare = partial(contender, partial(bare_reads, h5press.LazyArray("cold.h5/image").layout), "bare")
        race = Race(f"cold cache, {name} rows", {"h5press": ours, "h5py loop": theirs, "bare reads": bare}, repeats=5)
        yield from (race.line("h5py loop", target), race.line("bare reads", note=" on 16 threads, the limit"))
        wanted = batches * BATCH * (pixels[0].nbytes + 8)
        yield fact(
            f"cold cache, {name} rows: bytes read for each one wanted (target: 2)", f"{read['ours'] / wanted:.2f}"
        )


def checking():
    """A whole first epoch of a file from another machine, against one that was written here."""
    for name, count, side in (("3 KB", 150_000, SMALL_SIDE), ("150 KB", 4000, LARGE_SIDE)):
        pixels = generator().integers(256, size=(count, 3, side, side), dtype=np.uint8)
        h5press.pack_to_hdf({"image": pixels, "label": np.arange(count)}, "here.h5", exists="overwrite").close()

        def epoch(is_copy, count=count):
            gc.collect()
            remove("copy.h5")
            sync(path := shutil.copy("here.h5", "copy.h5") if is_copy else "here.h5", evict=True)
            return count / seconds(lambda: sum(map(size_of, h5press.HDFDataset(path).loader(BATCH, True))))

        contenders = {"h5press": partial(epoch, True), "a trusted file": partial(epoch, False)}
        yield Race(f"a cold first epoch that checks its blocks, {name} rows", contenders).line("a trusted file", 0.8)
    remove("here.h5", "copy.h5")


def compressed():
    for name, count, side in (("3 KB", 100_000, SMALL_SIDE), ("150 KB", 2000, LARGE_SIDE)):
        items = [{**row, "image": row["image"] >> 5} for row in images(count, side)]
        for codec in ("gzip", "zstd", "lz4"):
            h5press.pack_to_hdf(items, "small.h5", compression=codec, exists="overwrite")
            ds, plain = h5press.HDFDataset("small.h5"), H5pyRows("small.h5", ["image", "label"])
            contenders = {
                "h5press": partial(rate, partial(ds.loader, BATCH, True), size_of),
                "h5py loop": partial(rate, partial(DataLoader, plain, BATCH, True), size_of),
            }
            contenders["workers"] = partial(rate, partial(ds.loader, BATCH, True, num_workers=2), size_of, 1)
            has_limit = side == LARGE_SIDE and codec != "gzip"
            contenders |= {"only decompressing": only_decompressing(codec)} if has_limit else {}
            race = Race(f"loader(), {name} rows, {codec}", contenders, repeats=5)
            yield race.line("h5py loop", 3)
            yield from [race.line("only decompressing", note=", the limit")] if has_limit else []
            if codec == "zstd":
                yield race.line(
                    "h5press", 1, "workers", f"loader(num_workers=2), {name} rows, zstd", " without workers"
                )
            del ds, plain, contenders
    pictures = [
        np.array(Image.open(io.BytesIO(photo(number, (LARGE_SIDE,) * 2)))).transpose(2, 0, 1).copy()
        for number in range(20)
    ]
    for name, chosen in (
        ("photographs", [{"image": picture} for picture in pictures] * 15),
        ("3-bit noise", items[:300]),
    ):
        contenders = {
            "h5press": writing(300, "a.h5", partial(h5press.pack_to_hdf, Rows(chosen), compression="gzip")),
            "h5py loop": writing(
                300, "b.h5", partial(H5pyLoop.write, chosen, compression="gzip", chunks=(1, 3, LARGE_SIDE, LARGE_SIDE))
            ),
        }
        yield Race(f"pack {name} with gzip, level 4", contenders).line("h5py loop", 2)


def encoded():
    paths = photo_folder("jpegs", 2000, PHOTO_SIZE)
    ds = h5press.pack_to_hdf("jpegs", "jpegs.h5")

    class Files(Rows):
        def __getitem__(self, index):
            return {
                "image": torch.from_numpy(np.array(Image.open(self.items[index]).convert("RGB"))).permute(2, 0, 1),
                "label": 0,
            }

    def loader(dataset):
        return partial(rate, lambda: DataLoader(dataset, 32, True, num_workers=2), size_of, 1)

    contenders = {"h5press": loader(ds), "Pillow on the files": loader(Files(paths))}
    contenders["threads"] = partial(rate, lambda: ds.loader(32, True), size_of, 1)
    contenders["workers"] = partial(rate, lambda: ds.loader(32, True, num_workers=2), size_of, 1)
    race = Race("JPEGs decoded on reading, stock DataLoader, 2 workers", contenders)
    yield race.line("Pillow on the files", 1.5)
    yield race.line("Pillow on the files", 1.5, "threads", "JPEGs decoded on reading, loader()", ", 2 workers")
    yield race.line("threads", 1, "workers", "JPEGs decoded on reading, loader(num_workers=2)", ", without workers")


def verification():
    size, block, cores = os.path.getsize("cold.h5"), bytes(np.ones(1 << 28, np.uint8)), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    contenders = {
        "h5press": lambda: size / 1e9 / seconds(h5press.verify, "cold.h5"),
        "bare xxh3": lambda: len(block) / 1e9 / seconds(xxhash.xxh3_128_digest, block),
        "2 GB/s": lambda: 2,
    }
    race = Race("verify, one core", contenders, "GB/s", warm_up=True)
    os.sched_setaffinity(0, cores)
    yield race.line("2 GB/s", 1)
    yield race.line("bare xxh3")


def run():
    for part in (cold, verification, checking, compressed, encoded):
        yield from part()
    remove("cold.h5", "small.h5", "jpegs")
