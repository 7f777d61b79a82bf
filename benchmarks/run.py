"""Runs the benchmarks, and prints one table.

python benchmarks/run.py [PART ...] [--write-docs]

A part is rows, storage, readers, training, sources, formats, tables, rebuilds, folders, buckets or scale, or a
function in one, such as scale.coordinator.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

from headlines import headlines

PARTS = [
    "rows",
    "storage",
    "readers",
    "training",
    "sources",
    "formats",
    "tables",
    "rebuilds",
    "folders",
    "buckets",
    "scale",
]
DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(lines):
    rows = [["Case", "h5press", "Against", "Ratio (range)", "Target"], ["---"] * 5, *(line.cells() for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(lines):
    from matplotlib.figure import Figure

    shown = [line for line in lines if "the best" in line.against]
    figure = Figure((9, 0.26 * len(shown) + 1), layout="constrained")
    axes = figure.subplots()
    labels = [f"{line.case} / {line.against.replace(', the best', '').replace(' that infers', '')}" for line in shown]
    colours = ["#3b6ea5" if line.ratio >= 1 else "#c0563b" for line in shown]
    axes.barh(range(len(shown)), [line.ratio - 1 for line in shown], left=1, color=colours)
    axes.set_yticks(range(len(shown)), labels, fontsize=8)
    axes.set(xscale="log", xlabel="h5press's speed over the best peer's", ylim=(len(shown) - 0.4, -0.6))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(DOCS / "images" / "peers.png", dpi=110)


def with_table(text, name, new):
    return re.sub(
        rf"(?s)(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", lambda found: f"{found[1]}{new}\n{found[2]}", text
    )


def write_docs(part, lines):
    page = DOCS / "performance.md"
    text = with_table(page.read_text("utf-8"), part, table(lines))
    page.write_text(with_table(text, "headlines", headlines(text)), "utf-8")
    if part == "rows":
        plot(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--write-docs", action="store_true", help="Put the results into docs/performance.md.")
    arguments, results = parser.parse_args(), []
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")  # the quickest, for the workers of every contender
    os.environ |= {"LANCE_LOG": "error", "HF_HUB_OFFLINE": "1"}
    for part in arguments.parts:
        module, _, function = part.partition(".")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
            lines = list(getattr(importlib.import_module(module), function or "run")())
        results += lines
        if arguments.write_docs:
            write_docs(part, lines)
    print(table(results))


if __name__ == "__main__":
    main()
