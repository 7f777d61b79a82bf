"""Kills real packs at random moments of every stage, and checks the old file, the resumed digest and the processes.

python benchmarks/kills.py [KILLS]
"""

import collections
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import h5press
from h5press.api import pack as api

STAGES = ["scan", "infer", "create", "fill", "checksum", "write_attributes"]


def doubled(row):
    return {**row, "array": 2 * row["array"]}


def pack(output, **options):
    recipe = h5press.Recipe(source="data", output=output, num_workers=2, keep=1, **options)
    return api.run_stages(recipe, api.Live(transform=doubled))


def victim(compression, exists):
    """Says when each stage starts."""

    def announced(name, stage, *arguments):
        print(name, flush=True)
        return stage(*arguments)

    for name in STAGES:
        setattr(api, name, partial(announced, name, getattr(api, name)))
    pack("out.h5", compression=compression or None, exists=exists)
    print("done", flush=True)


def main(wanted):
    chooser, kills = random.Random(0), collections.Counter()

    def edit(numbers):
        for number in numbers:
            np.save(f"data/{number}.npy", np.full(chooser.randrange(10_000, 30_000), chooser.random()))

    os.mkdir("data")
    edit(range(120))
    summary = pack("out.h5")
    while kills.total() < wanted:
        old, stage, compression = summary.digest, STAGES[kills.total() % 6], chooser.choice(["", "", "lz4"])
        edit(chooser.sample(range(120), 40))
        with subprocess.Popen(
            [sys.executable, __file__, "victim", compression, chooser.choice(["update", "overwrite"])],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as process:
            parent = psutil.Process(process.pid)
            while process.stdout.readline().strip() not in (stage, ""):
                pass
            time.sleep(chooser.random() * summary_seconds(summary, stage))
            workers = parent.children()
            target = chooser.choice(workers) if workers and chooser.random() < 0.3 else parent
            with suppress(psutil.NoSuchProcess):
                target.kill()
            later = process.stdout.read().split()
        assert target is parent or process.returncode == 0, "a lost worker was not replaced"
        assert not psutil.wait_procs(workers, 5)[1] or all(
            w.status() == psutil.STATUS_ZOMBIE for w in workers if w.is_running()
        )
        clean, found = pack("clean.h5", exists="overwrite").digest, h5press.verify("out.h5")
        assert found.ok and found.digest in (old, clean)
        summary = pack("out.h5", exists=chooser.choice(["update", "overwrite"]))
        assert summary.digest == clean and h5press.verify("out.h5").ok and not Path(".out.h5.work").exists()
        if target is not parent or "done" not in later:
            kills[later[-1] if later and target is parent else stage, "parent" if target is parent else "worker"] += 1
    print(f"{kills.total()} kills, with no fault:", dict(sorted(kills.items())))


def summary_seconds(summary, stage):
    return summary.seconds.get(stage.removeprefix("write_"), 0.01) or 0.001


if __name__ == "__main__":
    if sys.argv[1:2] == ["victim"]:
        victim(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            main(int(sys.argv[1]) if sys.argv[1:] else 210)
