"""Updates, and what the flow and the command add."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

from harness import Line, Race, fact, remove, seconds
from workloads import photo_folder

import h5press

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
    remove("photos")


def overheads():
    photo_folder("few", 1000, (500, 375))
    quiet = {
        "PREFECT_HOME": os.path.abspath("prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "DO_NOT_TRACK": "1",
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | quiet
    command = str(Path(sys.executable).with_name("h5press"))

    def call(*arguments, **more):
        return subprocess.run(arguments, env=environment | more, check=True, capture_output=True, text=True).stdout

    def plain():
        return seconds(lambda: h5press.pack_to_hdf("few", "plain.h5", size=224, exists="overwrite"))

    pack = (command, "pack", "few", "flow.h5", "--size", "224", "--exists", "overwrite")
    contenders = {
        "h5press": lambda: 1 / seconds(call, *pack),
        "an empty flow plus the packing": lambda: 1 / (seconds(call, sys.executable, "-c", EMPTY_FLOW) + plain()),
    }
    yield Race("h5press pack, embedded server", contenders, "s", warm_up=True).line("an empty flow plus the packing", 1)

    Path("idle.yaml").write_text("source: few\noutput: idle.h5")
    with subprocess.Popen(
        [command, "serve", "idle.yaml", "--port", "4277"],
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
            f"{sorted(seconds(call, command, *arguments) for _ in range(5))[2]:.2f} s",
        )


def run():
    yield from updates()
    remove("photos.h5")
    yield from overheads()
