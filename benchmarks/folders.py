"""Folder packs: updates night after night, reading from many shards, and packing."""

import hashlib
import os
import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import xxhash
from harness import Line, Race, all_memory, fact, files_of, mapped, rate, remove, seconds, writing
from scale import Generated, in_fresh_process, pack_and_remove
from workloads import BATCH, LARGE_SIDE, SMALL_SIDE, WORKLOADS, Rows, generator, photo, photo_folder

import h5press


def reading_speed(path):
    loader = h5press.HDFDataset(path).loader(BATCH, True)
    for _ in loader:  # maps every shard, and brings it into the cache
        pass
    return partial(rate, partial(iter, loader), lambda batch: len(batch["label"]))


class Album:
    """Photos that change by 1% each night. It works out their pack's digest from docs/format.md, without h5press."""

    def __init__(self, count):
        self.pictures, self.random = [photo(number, (640, 480)) for number in range(20)], generator(7)
        paths = photo_folder("photos", count, (640, 480))
        self.shown, self.made = {path: int(path.stem) % 20 for path in paths}, count
        self.hashes = {}

    def change(self):
        paths = list(self.shown)
        for step, at in enumerate(self.random.choice(len(paths), len(paths) // 100, replace=False)):
            path, self.made = paths[at], self.made + 1
            if step % 3 == 0:
                path.unlink()
                del self.shown[path]
                continue
            path = path if step % 3 == 1 else path.with_stem(f"{path.stem[:6]}-{self.made}")
            self.shown[path] = (self.shown.get(path, 0) + int(self.random.integers(1, 20))) % 20
            path.write_bytes(self.pictures[self.shown[path]] + self.made.to_bytes(4))
        os.sync()

    def learn_pixels(self, ds):
        for row in range(0, len(ds), 37):
            item = ds[row]
            self.hashes[self.shown[Path("photos", item["path"])]] = xxhash.xxh3_128_digest(item["image"].numpy())

    def digest(self):
        paths = sorted(self.shown, key=str)
        names = [str(path).removeprefix("photos/").encode() for path in paths]
        labels, offsets = np.array([int(path.parent.name[5:]) for path in paths]), np.cumsum([0, *map(len, names)])
        total = hashlib.sha256(b"h5press folder 1" + len(paths).to_bytes(8, "little"))
        for name, logical, index, values in (
            (b"image", b"uint8[3,224,224]", b"", b"".join(self.hashes[self.shown[path]] for path in paths)),
            (b"label", b"int64[]", b"", labels.tobytes()),
            (b"path", b"str[?]", offsets.tobytes(), b"".join(names)),
        ):
            hashed = [data and xxhash.xxh3_128_digest(data) for data in (b"", index, b"", values)]  # each under 4 MiB
            for part in (name, logical, *hashed):
                total.update(len(part).to_bytes(8, "little") + part)
        return total.hexdigest()


def nights(count=200):
    def update(output="train/"):
        before, began = set(files_of(output)), time.perf_counter()
        with h5press.pack_to_hdf("photos", output, size=224, exists="update", keep=1) as ds:
            spent = time.perf_counter() - began
            return ds.summary, spent, sum(file.stat().st_size for file in set(files_of(output)) - before)

    album = Album(20_000)
    os.sync()
    first, full, _ = update()
    album.learn_pixels(h5press.HDFDataset("train"))
    assert first.digest == album.digest()
    times, written, sizes, speeds, clean_speed = [], [], [], [], None
    for night in range(1, count + 1):
        album.change()
        summary, spent, nbytes = update()
        assert summary.digest == album.digest(), f"night {night}"
        clean_bytes = first.bytes * summary.rows / first.rows
        times, written, sizes = [*times, spent], [*written, nbytes / clean_bytes], [*sizes, summary.bytes / clean_bytes]
        if night in (1, count):
            remove("clean")
            assert update("clean/")[0].digest == summary.digest
            clean_speed = reading_speed("clean")
        if night % 10 == 0:
            race = Race(f"night {night}", {"h5press": reading_speed("train"), "clean": clean_speed})
            speeds.append(race.line("clean").ratio)
            del race
    case, against = "update 20,000 JPEGs to a folder, 1% edited, added or removed", f"a full pack, {full:.0f} s"
    yield Line(case, f"{statistics.median(times[:5]):.2f} s", against, [full / spent for spent in times[:5]], 20)
    yield fact("that update writes, of the pack (target: 3%)", f"{written[0]:.1%}")
    yield Line(f"the same on {count} nights", f"{statistics.median(times):.2f} s", against, [full / t for t in times])
    yield fact("their mean writes (target: 3%), and the most", f"{statistics.mean(written):.1%}, {max(written):.0%}")
    yield fact("their largest version, against a clean pack (target: 2x)", f"{max(sizes):.2f}x")
    yield Line("loader() on every tenth night", f"the slowest {min(speeds):.2f}x", "a clean pack", speeds, 0.8)
    remove("photos", "train", "clean")


def unchanged(count=1_000_000):
    for folder in range(count // 1000):
        os.makedirs(f"texts/{folder:04}")
        for number in range(1000):
            Path(f"texts/{folder:04}/{number}.txt").write_text(f"text {folder} {number}")
    options = {"exists": "update", "classes": sorted(os.listdir("texts"))}
    h5press.pack_to_hdf("texts", "texts.pack/", **options)

    def list_and_stat():
        return [entry.stat().st_size for folder in os.scandir("texts") for entry in os.scandir(folder)]

    contenders = {
        "h5press": lambda: 1 / seconds(partial(h5press.pack_to_hdf, "texts", "texts.pack/", **options)),
        "listing and stat": lambda: 1 / seconds(list_and_stat),
    }
    yield Race(f"update {count:,} files, nothing changed", contenders, "s").line("listing and stat", 0.5)
    remove("texts", "texts.pack")


def shuffled_table(count=500_000):
    lines = np.array([f"{row},{row * 0.37:.2f},name {row}\n" for row in range(count)])

    def packing(output, exists):
        Path("t.csv").write_text("id,x,name\n" + "".join(lines[generator(time.time_ns()).permutation(count)]))
        os.sync()
        return 1 / seconds(partial(h5press.pack_to_hdf, "t.csv", output, exists=exists))

    for form, output in (("file", "t.h5"), ("folder", "t/")):
        contenders = {
            "h5press": partial(packing, output, "update"),
            "a clean pack": partial(packing, output, "overwrite"),
        }
        yield Race(f"update a {form} from a shuffled table", contenders, "s", 5, warm_up=True).line("a clean pack", 1)


def bare_gather(rows, file_count):
    views = []
    for number, part in enumerate(np.array_split(rows, file_count)):
        np.save(path := f"maps/{file_count}.{number}.npy", part)
        views += list(np.asarray(np.load(path, "r")))
    batch = np.empty((BATCH, *rows.shape[1:]), rows.dtype)

    def batches():
        for chosen in generator().integers(len(rows), size=(16, BATCH)).tolist():
            yield np.stack([views[row] for row in chosen], out=batch)

    return partial(rate, batches)


def bare_small_rows(columns, part_count):
    """NumPy alone, on a file for each part."""
    rows, parts = len(columns["x"]), []
    size, order = rows // part_count, generator().permutation(rows)[: rows // BATCH * BATCH].reshape(-1, BATCH)
    for start in range(0, rows, size):
        path = Path(f"maps/{part_count}.{start}")
        path.write_bytes(b"".join(column[start : start + size].tobytes() for column in columns.values()))
        parts.append(mapped(path))
    owner_of, offset, whole, scattered = np.arange(rows) // size, 0, [], []
    for width in (column[0].nbytes for column in columns.values()):
        starts = np.array([part.ctypes.data - 1 + offset - at * size * width for at, part in enumerate(parts)])
        whole.append(parts[0][offset : (offset := offset + size * width)].view(f"V{width}"))
        scattered.append((all_memory(width), starts, width))

    def gather(chosen):
        if len(parts) == 1:
            return [column.take(chosen) for column in whole]
        owners = owner_of.take(chosen)
        return [memory[starts.take(owners) + chosen * width] for memory, starts, width in scattered]

    return partial(rate, lambda: map(gather, order), lambda _: BATCH)


def many_shards():
    for case, shape, dtype, count, target in (
        ("150 B", (SMALL_SIDE + 5,), np.float32, 200_000, 0.5),
        ("3 KB", (3, SMALL_SIDE, SMALL_SIDE), np.uint8, 50_000, 0.75),
        ("150 KB", (3, LARGE_SIDE, LARGE_SIDE), np.uint8, 4000, 0.95),
    ):
        columns = {
            "x": generator().integers(256, size=(count, *shape), dtype=np.uint8).astype(dtype),
            "label": np.arange(count),
        }
        h5press.pack_to_hdf(columns, "one.h5")
        h5press.pack_to_hdf(columns, "shards/", shard_size=sum(part.nbytes for part in columns.values()) // 500)
        for number in range(500):
            part = {name: np.array_split(column, 500)[number] for name, column in columns.items()}
            h5press.pack_to_hdf(part, f"packs/{number}.h5").close()
        paths = {"500 shards": "shards", "a glob of 500 packs": "packs/*.h5", "one file": "one.h5"}
        contenders = {name: reading_speed(path) for name, path in paths.items()}
        os.makedirs("maps")
        bare = partial(bare_gather, columns["x"]) if case == "150 KB" else partial(bare_small_rows, columns)
        contenders |= {"500 maps": bare(500), "one map": bare(1)}
        race = Race(f"{case} rows", contenders, repeats=9, warm_up=True)
        for name in list(paths)[:2]:
            yield race.line("one file", target, name, f"loader(), {case} rows in {name}")
        yield race.line("one map", None, "500 maps", "the limit of that: bare copies from 500 maps")
        remove("one.h5", "shards", "packs", "maps")


def other_readers():
    """With more shards than files that can stay open, as under the usual limit of 1,024 descriptors."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    images = {
        "x": generator().integers(8, size=(50_000, 3, SMALL_SIDE, SMALL_SIDE), dtype=np.uint8),
        "label": np.arange(50_000),
    }
    tokens, order = Rows(WORKLOADS["token lists"]()), generator().permutation(50_000).tolist()

    def single_rows(path):
        ds = h5press.HDFDataset(path)
        for row in order[:10_000]:  # opens every shard
            ds[row]
        return partial(rate, lambda: map(ds.__getitem__, order), lambda _: 1)

    def batches(dataset, size, path, *arguments):
        return partial(rate, partial(iter, dataset(path, *arguments).loader(size, True)), lambda _: size)

    for case, source, options, reader in (
        ("ds[row], 3 KB rows", images, {}, single_rows),
        ("loader(), 3 KB rows, zstd", images, {"compression": "zstd"}, reading_speed),
        ("loader(), token lists", tokens, {}, partial(batches, h5press.HDFDataset, BATCH)),
        (
            "token windows, 64 of 1,024",
            tokens,
            {},
            lambda path: batches(h5press.WindowDataset, 64, path, "tokens", 1024),
        ),
    ):
        h5press.pack_to_hdf(source, "one.h5", **options)
        h5press.pack_to_hdf(
            "one.h5", "shards/", shard_size=os.path.getsize("one.h5") // 500 * (3 if options else 1), **options
        )
        contenders = {"h5press": reader("shards"), "one file": reader("one.h5")}
        yield Race(f"{case}, in about 500 shards", contenders, warm_up=True).line("one file")
        remove("one.h5", "shards")
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def opening():
    h5press.pack_to_hdf({"x": np.arange(100_000)}, "many/", shard_size="80B")
    script = "import time, h5press; cls = h5press.HDFDataset; t = time.time(); cls('many'); print(time.time() - t)"
    command = ["sh", "-c", 'ulimit -n 256 && "$0" -c "$1"', sys.executable, script]
    spent = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
    yield fact(f"open {len(os.listdir('many/shards')):,} shards, under ulimit -n 256 (target: 0.2 s)", f"{spent:.3f} s")
    remove("many")


def digest_work(values):
    """What a folder pack's format asks for beyond a file's: a hash and a range of each large cell, or a second
    reading of the small ones. The seconds that it takes, bare."""
    spent = 0
    for name in values[0]:
        cells = [np.ravel(bytearray(cell.encode()) if isinstance(cell := row[name], str) else cell) for row in values]
        flat, starts = np.hstack(cells), np.cumsum([0, *map(np.size, cells[:-1])])
        flat.tofile("column")
        began = time.perf_counter()
        if flat.nbytes >= 1024 * len(cells):
            list(map(xxhash.xxh3_128_digest, cells))
            np.minimum.reduceat(flat, starts), np.maximum.reduceat(flat, starts)
        else:
            xxhash.xxh3_128_digest(np.fromfile("column", flat.dtype))
        spent += time.perf_counter() - began
    return spent


def packing():
    for workload, make in WORKLOADS.items():
        rows = Rows(make())
        outputs = {"h5press": "train/", "one file": "train.h5"}
        contenders = {
            name: writing(len(rows), path, partial(h5press.pack_to_hdf, rows)) for name, path in outputs.items()
        }
        extra = min(digest_work(rows.items) for _ in range(3)) / len(rows)
        race = Race(f"pack {workload} to a folder", contenders, repeats=7)
        race.speeds["the limit"] = [1 / (1 / speed + extra) for speed in race.speeds["one file"]]
        yield race.line("one file", 1)
        if "images" not in workload:
            yield race.line("the limit")
    remove("train", "train.h5")
    size = in_fresh_process(partial(pack_and_remove, Generated(66_667, 150_000), num_workers=2, shard_size="128MB"))
    yield fact("memory a process, packing 10 GB to a folder (target: 500 MB)", f"{size:.0f} MB")


def cluster():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, scheduler_port=0) as local,
        Client(local) as client,
    ):
        for count, size in ((100, "128MB"), (20_000, "128MB"), (20_000, "32MB")):
            began, read = time.process_time(), psutil.Process().io_counters().read_chars
            ds = h5press.pack_to_hdf(Generated(count, 150_000), "dask/", executor=client, shard_size=size)
            spent, read = time.process_time() - began, psutil.Process().io_counters().read_chars - read
            if count > 100:  # the first pack pays for imports
                case = f"Dask: coordinator and scheduler, 3 GB in {len(os.listdir('dask/shards'))} shards"
                yield fact(case, f"{spent:.2f} s of CPU, {read / 1e6:.0f} MB read")
            ds.close(remove_file=True)


def run():
    for part in (nights, unchanged, shuffled_table, many_shards, other_readers, opening, packing, cluster):
        yield from part()
