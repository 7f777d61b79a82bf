"""Kills real packs at random moments of every stage, and checks the versions, the resumed digest and the processes.

python benchmarks/kills.py [KILLS OF EACH FORM]
"""

import collections
import os
import random
import signal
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
from h5press.format.opening import open_pack
from h5press.packing import stages, workspace

STAGES = ["plan", "scan", "infer", "create", "fill", "checksum", "check", "attributes", "_clean_up"]
"""A folder pack's files are pruned in the last of these."""


def doubled(row):
    return {**row, "array": 2 * row["array"]}


def pack(output, **options):
    options |= {"shard_size": "2MB"} if output.endswith("/") else {}
    recipe = h5press.Recipe(source="data", output=output, num_workers=2, keep=1, **options)
    return api.run_stages(recipe, api.Live(transform=doubled))


def victim(output, compression, exists):
    """Says when each stage starts."""

    def announced(name, stage, *arguments):
        print(name, flush=True)
        return stage(*arguments)

    for name in STAGES:
        home = workspace if name == "_clean_up" else stages
        setattr(home, name, partial(announced, name, getattr(home, name)))
    pack(output, compression=compression or None, exists=exists)
    print("done", flush=True)


def orphans(folder):
    versions = list(map(open_pack, Path(folder).glob("versions/*.h5")))
    named = {shard.name for version in versions for shard in version.shards}
    hidden = [path for path in Path(folder).rglob(".*") if path.name != ".pack.stamps"]
    return len(versions) - len(h5press.versions(folder)) or set(os.listdir(f"{folder}/shards")) - named or hidden


def main(output, wanted):
    chooser, kills = random.Random(0), collections.Counter()

    def edit(numbers):
        for number in numbers:
            np.save(f"data/{number}.npy", np.full(chooser.randrange(10_000, 30_000), chooser.random()))

    os.makedirs("data", exist_ok=True)
    edit(range(120))
    summary = pack(output)
    while kills.total() < wanted:
        old, stage, compression = summary.digest, STAGES[kills.total() % len(STAGES)], chooser.choice(["", "", "lz4"])
        edit(chooser.sample(range(120), chooser.choice([3, 40])))
        with subprocess.Popen(
            [sys.executable, __file__, "victim", output, compression, chooser.choice(["update", "overwrite"])],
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
        assert process.returncode in (0, -signal.SIGKILL), "the run failed by itself"
        assert target is parent or process.returncode == 0, "a lost worker was not replaced"
        assert not psutil.wait_procs(workers, 5)[1] or all(
            w.status() == psutil.STATUS_ZOMBIE for w in workers if w.is_running()
        )
        clean, found = pack(f"clean-{output}", exists="overwrite").digest, h5press.verify(output)
        assert found.ok and found.digest in (old, clean)
        assert all(h5press.verify(version.path).ok for version in h5press.versions(output))
        summary = pack(output, exists=chooser.choice(["update", "overwrite"]))
        assert summary.digest == clean and h5press.verify(output).ok and not Path(f".{output}.work").exists()
        assert not (output.endswith("/") and orphans(output))
        if target is not parent or "done" not in later:
            kills[later[-1] if later and target is parent else stage, "parent" if target is parent else "worker"] += 1
    print(f"{output}: {kills.total()} kills, with no fault:", dict(sorted(kills.items())), flush=True)


def summary_seconds(summary, stage):
    return summary.seconds.get(stage, 0.01) or 0.001


if __name__ == "__main__":
    if sys.argv[1:2] == ["victim"]:
        victim(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for output in ("out/", "out.h5"):
                main(output, int(sys.argv[1]) if sys.argv[1:] else 210)
