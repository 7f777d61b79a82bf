"""The docs say what the code does: their Python runs, and their commands and recipes are accepted."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
from helpers import ROOT, status_in_child

from h5press import Recipe
from h5press.cli.arguments import build_parser, given_options

PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "name",
    ["README.md", "packing.md", "reading.md", "training.md", "pipelines.md", "rebuilding.md", "folders.md", "dask.md"],
)
def test_the_python_runs(name, photos):
    soundfile.write("clip.wav", [0.0] * 400, 8000)
    Path("clips.csv").write_text("wav,speaker\nclip.wav,al\nclip.wav,bo\n")
    assert blocks(name, "python")
    script = "\n".join(blocks(name, "python"))
    if name in ("README.md", "dask.md"):
        subprocess.run([sys.executable, "-c", script], check=True)
    else:
        assert status_in_child(lambda: exec(script, {"__name__": "__main__"})) == 0


def test_commands_and_recipes_are_accepted():
    lines = [
        line
        for name in PAGES
        for block in blocks(name, "sh")
        for line in block.splitlines()
        if line.startswith("h5press")
    ]
    recipes = [block for name in PAGES for block in blocks(name, "yaml")]
    assert lines and recipes
    for line in lines:
        arguments = build_parser().parse_args(shlex.split(line)[1:])
        if arguments.command == "pack":
            Recipe.of(given_options(arguments))
    for text in recipes:
        Path("r.yaml").write_text(text)
        Recipe(file="r.yaml").resolved()


def test_links_lead_somewhere():
    for page in PAGES.values():
        for target, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            assert not heading or f"# {heading.replace('-', ' ')}\n" in path.read_text("utf-8").lower(), (
                f"{page.name}: #{heading}"
            )


def test_the_reference_is_that_of_the_code_and_has_every_public_name():
    script = "import write_reference; print(write_reference.reference(), end='')"
    written = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "docs", encoding="utf-8")
    assert written == PAGES["reference.md"].read_text("utf-8"), "run docs/write_reference.py"
