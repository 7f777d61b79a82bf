"""Updates, and what the flow and the command add."""

import itertools
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pyarrow
from buckets import fresh, peak_memory
from harness import Line, Race, fact, rate, remove, seconds, writing
from workloads import generator, photo_folder
from xxhash import xxh3_128_digest

import h5press
from h5press.api.pack import run_stages

COMMAND = str(Path(sys.executable).with_name("h5press"))
EMPTY_FLOW = """
from prefect import flow, task
step = task(lambda: None, name="step")
flow(lambda: [step() for _ in range(6)], name="empty")()
"""
TIMED_FLOW = """
import time, h5press
from h5press.flows import pack
began = time.perf_counter()
pack(h5press.Recipe(source="few", output="flow.h5", size=224, exists="overwrite"))
print(time.perf_counter() - began)
"""


def updates():
    paths, edits = photo_folder("photos", 20_000, (640, 480)), itertools.count()
    os.sync()

    def update():
        return seconds(lambda: h5press.pack_to_hdf("photos", "photos.h5", size=224, exists="update", keep=0))

    def edit():
        for path in paths[next(edits) :: 100]:
            path.write_bytes(paths[-1].read_bytes())
        os.sync()
        return update()

    full = update()
    for case, times, target in (
        ("1% changed", [edit() for _ in range(3)], 10),
        ("nothing changed", [update() for _ in range(3)], 50),
    ):
        yield Line(
            f"update 20,000 JPEGs of 640 x 480, {case}",
            f"{sorted(times)[1]:.2f} s",
            f"a full pack, {full:.0f} s",
            [full / t for t in times],
            target,
        )
    took = np.median(
        [seconds(subprocess.check_output, [COMMAND, "show", "photos.h5", "--html", "page.html"]) for _ in range(3)]
    )
    yield fact(
        "show --html of those 3 GB (target: 2 s, 10 MB)", f"{took:.2f} s, {os.path.getsize('page.html') / 1e6:.1f} MB"
    )
    remove("photos")


def overheads():
    photo_folder("few", 1000, (500, 375))
    quiet = {
        "PREFECT_HOME": os.path.abspath("prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "DO_NOT_TRACK": "1",
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | quiet

    def call(*arguments, **more):
        return subprocess.run(arguments, env=environment | more, check=True, capture_output=True, text=True).stdout

    def plain():
        return seconds(lambda: h5press.pack_to_hdf("few", "plain.h5", size=224, exists="overwrite"))

    pack = (COMMAND, "pack", "few", "flow.h5", "--size", "224", "--exists", "overwrite")
    contenders = {
        "h5press": lambda: 1 / seconds(call, *pack),
        "an empty flow plus the packing": lambda: 1 / (seconds(call, sys.executable, "-c", EMPTY_FLOW) + plain()),
    }
    yield Race("h5press pack, embedded server", contenders, "s", warm_up=True).line("an empty flow plus the packing", 1)

    photo_folder("tiny", 20, (500, 375))
    Path("tiny.yaml").write_text("source: tiny\noutput: tiny.h5")

    def first_line_and_end():
        remove("tiny.h5")
        began = time.perf_counter()
        with subprocess.Popen([COMMAND, "pack", "tiny.yaml"], env=environment, stdout=PIPE, stderr=PIPE) as process:
            next(line for line in process.stderr if b"to evaluate" in line)
            first = time.perf_counter() - began
            process.communicate()
        return first, os.path.getmtime("tiny.h5") - time.time() + (end := time.perf_counter() - began), end

    first, written, end = np.median([first_line_and_end() for _ in range(3)], axis=0)
    case = "h5press pack of 20 JPEGs, no server: the plan is printed (target: 4 s), the file written, the command ends"
    yield fact(case, f"{first:.1f} s, {written:.1f} s, {end:.1f} s")
    empty = np.median([seconds(call, sys.executable, "-c", EMPTY_FLOW) for _ in range(3)])
    yield fact("the limit for that: an empty flow on Prefect's own temporary server", f"{empty:.1f} s")
    for case, arguments in (
        ("h5press pack of those, unchanged (target: 2 s)", "pack"),
        ("h5press status (target: 1 s)", "status"),
    ):
        yield fact(case, f"{np.median([seconds(call, COMMAND, arguments, 'tiny.yaml') for _ in range(5)]):.2f} s")

    libraries = "import h5py, numpy, PIL.Image, pyarrow.parquet, tqdm, yaml; from pydantic import BaseModel"
    loading = np.median([seconds(call, sys.executable, "-c", libraries) for _ in range(5)])
    yield fact("the limit for those two: importing the libraries that they use", f"{loading:.2f} s")

    Path("idle.yaml").write_text("source: few\noutput: idle.h5")
    with subprocess.Popen(
        [COMMAND, "serve", "idle.yaml", "--port", "4277"],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as server:
        server.stdout.readline()
        time.sleep(5)
        url = {"PREFECT_API_URL": "http://127.0.0.1:4277/api"}
        added = sorted(float(call(sys.executable, "-c", TIMED_FLOW, **url)) - plain() for _ in range(3))[1]
        with_start = sorted(seconds(lambda: call(*pack, **url)) - plain() for _ in range(3))[1]
        server.terminate()
    yield fact("running server: the flow adds (target: 3 s)", f"{added:.1f} s")
    yield fact("running server: the command adds, with its imports", f"{with_start:.1f} s")
    for arguments in (["--help"], ["show", "flow.h5"], ["verify", "flow.h5"]):
        yield fact(
            f"h5press {arguments[0]} (target: 0.5 s)",
            f"{sorted(seconds(call, COMMAND, *arguments) for _ in range(5))[2]:.2f} s",
        )


def joins():
    for case, width, count in (("150 B", 38, 200_000), ("3 KB", 768, 50_000)):
        x = generator().random((count, width), np.float32)
        rows = pyarrow.table(
            {"id": np.arange(count), "x": pyarrow.FixedSizeListArray.from_arrays(x.reshape(-1), width)}
        )
        whole = h5press.pack_to_hdf(rows.append_column("score", [x[:, 0].copy()]), "whole.h5", key="id")
        scores = h5press.pack_to_hdf(
            pyarrow.table({"id": np.arange(count), "score": x[:, 0].copy()}), "scores.h5", key="id"
        )
        datasets = {"h5press": h5press.pack_to_hdf(rows, "left.h5", key="id").join(scores), "one pack": whole}
        contenders = {
            name: partial(rate, partial(iter, ds.loader(256, True)), lambda batch: len(batch["id"]))
            for name, ds in datasets.items()
        }
        yield Race(f"loader() on a join, {case} rows", contenders, repeats=7, warm_up=True).line("one pack", 0.8)
        remove("whole.h5", "scores.h5", "left.h5")


def sifted_memory(count):
    numbers = np.lib.format.open_memmap("numbers.npy", "w+", np.int32, (count,))
    for start in range(0, count, 1 << 20):
        numbers[start : start + (1 << 20)] = np.arange(start, min(count, start + (1 << 20))) % (count * 99 // 100)
    del numbers
    before = peak_memory()
    run_stages(h5press.Recipe(source="numbers.npy", output="numbers.h5", unique="numbers", num_workers=0), None)
    return peak_memory() - before


def with_bare_hashes(plain, cells):
    """Finding repeats takes at least a hash of each cell, and a sort of those."""

    def find():
        np.unique(np.frombuffer(b"".join(map(xxh3_128_digest, cells)), "<u8")[::2], return_index=True)

    return 1 / (1 / plain() + seconds(find) / len(cells))


def repeats():
    words = np.array([f"w{number}" for number in range(50_000)])
    for case, count, length in (("1.3 KB", 200_000, 200), ("100 B", 2_000_000, 15)):
        texts = [" ".join(row) for row in generator().choice(words, (2000, length))]
        numbers = np.where(generator().random(count) < 0.05, generator(1).integers(count, size=count), np.arange(count))
        with open("texts.jsonl", "w") as file:
            file.writelines(f'{{"text": "{number} {texts[number % 2000]}"}}\n' for number in numbers.tolist())
        contenders = {
            name: writing(count, "texts.h5", partial(h5press.pack_to_hdf, "texts.jsonl", **options))
            for name, options in (("h5press", {"unique": "text"}), ("without it", {}))
        }
        cells = [line[10:-3] for line in Path("texts.jsonl").read_bytes().splitlines(keepends=True)]
        limit = "without it, plus bare hashes and a sort, the limit"
        contenders[limit] = partial(with_bare_hashes, contenders["without it"], cells)
        race = Race(f"pack texts of {case} with `unique`, 5% repeats", contenders)
        yield from (race.line("without it", 0.75), race.line(limit))
    yield fact(
        "memory added by `unique` on 100 million rows (target: 4 GB)",
        f"{fresh(sifted_memory, 100_000_000) / 1e3:.1f} GB",
    )
    remove("texts.jsonl", "texts.h5", "numbers.npy", "numbers.h5")


def run():
    yield from updates()
    remove("photos.h5")
    yield from overheads()
    yield from joins()
    yield from repeats()
