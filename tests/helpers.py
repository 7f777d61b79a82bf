import contextlib
import glob
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import h5press

ROOT = Path(__file__).parents[1]
CORPUS = ROOT.parent / "shared" / "corpus"


def pack(source, path="out.h5", transform=None, **options):
    return h5press.pack_to_hdf(source, path, transform, **{"exists": "overwrite", **options})


def update(source, path="out.h5", transform=None, **options):
    return h5press.pack_to_hdf(source, path, transform, exists="update", **options)


class Keyed(list):
    """Rows that an update can recognise, by their `id`."""

    def row_key(self, index):
        return self[index]["id"]

    def row_fingerprint(self, index):
        return repr(self[index])


def files_in(folder):
    """Each file's name, with what would show that it was written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


def save_image(path, seed, size=(12, 10)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def assert_same(found, expected):
    """Equal in type, order, dtype, shape and bits."""
    if isinstance(expected, dict):
        assert isinstance(found, dict) and list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert isinstance(found, type(expected)) and len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert isinstance(found, torch.Tensor)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray):
        assert isinstance(found, np.ndarray)
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert type(found) is type(expected)
        assert found == expected or (found != found and expected != expected)


def run(*arguments, status=0, **options):
    done = subprocess.run(["h5press", *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def status_in_child(function):
    """The exit status of a real process, which is forked so that it need not import everything again."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def wait_for(condition, seconds=240):
    """A condition that is costly, such as a query, is asked less often, or it would slow what it waits for."""
    asked = time.monotonic()
    deadline = asked + seconds
    while not (result := condition()):
        now = time.monotonic()
        assert now < deadline, "it did not happen in time"
        time.sleep(min(1, 0.05 + 10 * (now - asked)))
        asked = time.monotonic()
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def flip_byte(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 0xFF]))


def leftovers(folder="."):
    return [path.name for path in Path(folder).glob(".*") if path.suffix in (".work", ".lock")]


def program(name, pattern=None):
    """A program that `.ci/run` installs. Elsewhere, a test skips without it."""
    found = shutil.which(name) or next(iter(glob.glob(pattern or "")), None)
    if found is None and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert found, f"{name} is not installed"
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port):
    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(answers)


@contextlib.contextmanager
def background(command, log, **options):
    """Runs a program for the length of a block, and leaves none of its processes behind."""
    with (
        open(log, "wb") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


def needs_model(name, file="config.json"):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file)
    except Exception:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded")
