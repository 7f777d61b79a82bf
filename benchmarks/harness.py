"""Times contenders in turn, and turns their times into ratios."""

import ctypes
import mmap
import os
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

REPEATS = 3


class Line(NamedTuple):
    """`ratios` has one value for each repeat. Above 1, h5press is ahead."""

    case: str
    ours: str
    against: str
    ratios: list[float]
    target: float | None = None

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    def cells(self):
        def short(value):
            return f"{value:,.0f}" if value >= 20 else f"{value:.2f}" if value < 2 else f"{value:.1f}"

        spread = f" ({short(min(self.ratios))}-{short(max(self.ratios))})" if len(self.ratios) > 1 else ""
        verdict = "" if self.target is None else f"{self.target:g}x" + ", **missed**" * (self.ratio < self.target)
        return [self.case, self.ours, self.against, f"{short(self.ratio)}x{spread}" if self.ratios[0] else "", verdict]


def fact(case, text):
    return Line(case, text, "", [0])


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def rate(batches, count=len, budget=0.3):
    """Things a second, over as many passes as fit the budget. The first batch, which starts workers, is not timed."""
    done, spent = 0, 0.0
    while spent < budget:
        iterator = iter(batches())
        next(iterator)
        began = time.perf_counter()
        for batch in iterator:
            done += count(batch)
            if spent + time.perf_counter() - began > budget:
                break
        spent += time.perf_counter() - began
    return done / spent


class Race:
    """Each contender is a function that returns its speed. They take turns, so that drift hits all alike.

    Those named in `once` are not repeated if they are four times slower than the fastest.
    """

    def __init__(self, case, contenders, unit="rows/s", repeats=REPEATS, warm_up=False, once=()):
        self.case, self.unit = case, unit
        self.speeds = {name: [] for name in contenders}
        for repeat in range(-warm_up, repeats):
            for name, contender in contenders.items():
                speeds = self.speeds[name]
                is_far_behind = (
                    repeat > 0 and 4 * speeds[0] < max(found[0] for found in self.speeds.values()) and name in once
                )
                speeds += [speeds[0] if is_far_behind else contender()] * (repeat >= 0)
        print(case, {name: self.shown(name) for name in contenders}, file=sys.stderr, flush=True)

    def median(self, name):
        return statistics.median(self.speeds[name])

    def shown(self, name):
        speed = self.median(name)
        if self.unit == "s":
            return f"{1 / speed:.3g} s"
        scale, prefix = (1e6, "M") if speed >= 1e6 else (1e3, "k") if speed >= 1e3 else (1, "")
        return f"{speed / scale:.3g}{prefix} {self.unit}"

    def best(self, names):
        return max((name for name in names if name in self.speeds), key=self.median)

    def line(self, against, target=None, ours="h5press", case=None, note=""):
        ratios = [mine / theirs for mine, theirs in zip(self.speeds[ours], self.speeds[against])]
        return Line(case or self.case, self.shown(ours), against + note, ratios, target)


def files_of(path):
    return [file for file in Path(path).rglob("*") if file.is_file()] if Path(path).is_dir() else [Path(path)]


def mapped(path):
    with open(path, "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ, trackfd=False), np.uint8)


def all_memory(width):
    """At index i, the `width` bytes at the address i + 1."""
    return np.ndarray(1 << 47, f"V{width}", (ctypes.c_ubyte * (1 << 49)).from_address(1), strides=(1,))


def sync(path, evict=False):
    for file in files_of(path):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            if evict:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(*paths):
    for path in map(Path, paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def writing(count, path, function):
    """A contender that makes `path` anew, durably."""

    def contender():
        remove(path)
        os.sync()
        return count / seconds(lambda: (function(path), sync(path)))

    return contender
