"""The commands that need no server, and recipes."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import flip_byte, pack, run, run_json, update

import h5press
from h5press import H5pressError, LazyArray, Recipe
from h5press.api.report import size_text, summary_section
from h5press.cli.arguments import build_parser, given_options
from h5press.flows.server import may_be_configured
from h5press.options import GROUPS


def test_importing_and_inspecting_load_no_heavy_library():
    pack([{"x": torch.ones(9, 9)}])
    script = (
        "import sys, h5press; from h5press.cli.main import main\n"
        "main(['show', 'out.h5', '--html', 'page.html']); main(['verify', 'out.h5']); h5press.LazyArray('out.h5')[0]\n"
        "assert not {'torch', 'prefect', 'dask'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_show_has_the_statistics():
    rows = [
        {"x": np.array([row, np.nan], np.float16), "n": row + 5 if row else None, "ids": [1] * row}
        for row in range(101)
    ]
    pack(rows, split={"val": 0.5})
    x, n, ids, split = run_json("show", "out.h5")["columns"]
    assert (x["min"], x["max"], x["nans"], n["min"], n["missing"]) == (0, 100, 101, 6, 1)
    assert (
        ids["lengths"] == {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
        and sum(split["counts"].values()) == 101
    )
    assert "0 to 100, 101 NaN" in run("show", "out.h5").stdout


def test_show_prints_a_foreign_files_tree():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("group/x", (4, 5), "f4", compression="gzip")
        file["broken"] = h5py.ExternalLink("gone.h5", "/x")
    text = run("show", "a.h5", "--html", "page.html").stdout
    assert all(part in text for part in ("/group/x", "(4, 5)", "deflate", "gone.h5, which is missing"))


def test_verify_diff_versions_and_rollback():
    first = update([{"a": 1}, {"a": 2}]).digest
    run("versions", "out.h5", "--pin")
    update([{"a": 1.0, "b": "x"}, {"a": 2.5, "b": "y"}, {"a": 3.0, "b": "z"}])
    difference = run_json("diff", f"out.h5@{first[:6]}", "out.h5")
    assert (difference["added"], difference["changed"], len(difference["schema"])) == ([2], [1], 2)
    assert [(found["current"], found["pinned"]) for found in run_json("versions", "out.h5")] == [
        (True, False),
        (False, True),
    ]
    assert run_json("rollback", "out.h5")["digest"] == run_json("verify", "out.h5")["digest"] == first
    flip_byte("out.h5", LazyArray("out.h5/a").layout.offset)
    assert "column 'a', rows 0 to 1" in run("verify", "out.h5", status=1).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["show", "none.h5"], 1, "none.h5: No such file"),
        (["show", "r.yaml"], 1, "cannot be read as HDF5"),
        (["pack", "only"], 2, "SOURCE and OUTPUT"),
        (["pack", "a", "b.h5", "--size", "big"], 2, "size: Input should be a valid integer"),
        (["pack", "r.yaml"], 2, "unknown option 'sise'. Did you mean 'size'?"),
    ],
)
def test_mistakes_have_a_message_and_a_status(arguments, status, message):
    Path("r.yaml").write_text("source: a\noutput: b.h5\nsise: 3")
    done = run(*arguments, "--json", status=status)
    assert message in done.stderr and message in json.loads(done.stdout)["error"]


def test_each_option_is_in_one_group_and_the_help_starts_with_ten():
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(Recipe.model_fields)
    first, *_, last = run("pack", "--help").stdout.partition("Most used:")[2].split("\n\n")
    assert first.count("\n  --") == 10 and last.startswith("From torchwrench") and "--shape-suffix" in last


def test_what_the_form_sends_overrides_only_what_was_filled_in():
    Path("r.yaml").write_text("source: a\noutput: b.h5\nmono: true\ncompression: lz4")
    shown = Recipe.model_json_schema()["properties"]
    sent = {name: field["default"] for name, field in shown.items() if "default" in field}
    recipe = Recipe.of({**sent, "file": "r.yaml", "split": "val=0.2"}).resolved()
    assert "mono" in sent and (recipe.mono, recipe.compression, recipe.split) == (True, "lz4", {"val": 0.2})


def test_an_update_with_nothing_to_do_starts_no_server(photos):
    (photos / "dog/bad.png").write_text("no")
    Path("a.yaml").write_text("source: photos\noutput: a.h5\nmax_errors: 1")
    Path("b.yaml").write_text("source: a.yaml\noutput: b/\nselect: label")
    time.sleep(2.1)  # a file that was written a moment ago is not trusted to be unchanged
    digest = update("b.yaml", "c.h5") and h5press.HDFDataset("b").digest
    for flags in ([], ["--dry-run"]):
        summary = run_json("pack", "b.yaml", *flags)
        assert (summary["rows"], summary["changed"], summary["previous_digest"]) == (12, False, digest)
    assert not list(Path().rglob("prefect.db"))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".env", "PREFECT_API_URL=http://127.0.0.1:1/api"),
        ("prefect.toml", 'api.url = "http://127.0.0.1:1/api"'),
        ("pyproject.toml", '[tool.prefect]\napi.url = "http://127.0.0.1:1/api"'),
        (".prefect/profiles.toml", 'active = "a"\n[profiles.a]\nPREFECT_API_URL = "http://127.0.0.1:1/api"'),
    ],
    ids=range(4),
)
def test_each_place_where_prefect_finds_a_server_is_looked_at(file, text):
    script = "from h5press.flows.server import *; print(may_be_configured(), configured_url())"
    assert not may_be_configured()
    os.makedirs(".prefect", exist_ok=True)
    Path(file).write_text(text)
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True http://127.0.0.1:1/api\n"


def test_a_change_of_compression_is_told():
    rows = [{"x": np.zeros(9999)}] * 9
    before = update(rows).summary
    after = update(rows, compression="zstd").summary
    title, _, lines = summary_section(after.to_json())
    assert title == "out.h5: written again, with the same rows" and after.bytes < after.previous_bytes == before.bytes
    assert ["size", f"{size_text(after.bytes)} (it was {size_text(before.bytes)})"] in lines
    assert "The size went from" in run("diff", h5press.versions("out.h5")[1].path, "out.h5").stdout


def test_the_first_bad_row_names_the_option_that_skips_it(photos):
    (photos / "dog/bad.png").write_text("no")
    with pytest.raises(H5pressError, match="set `max_errors`"):
        pack(photos)


def test_flags_take_mappings_and_lists():
    flags = "--columns file=image,y=class --columns '{z: mask}' --classes no,007 --devices cpu --split val=0.1 --no-header --end-token [SEP]"
    arguments = build_parser().parse_args(["pack", "a", "b", *shlex.split(flags)])
    assert Recipe.of(given_options(arguments)).given() == {
        "columns": {"file": "image", "y": "class", "z": "mask"},
        "classes": ["no", "007"],
        "devices": ["cpu"],
        "split": {"val": 0.1},
        "header": False,
        "end_token": "[SEP]",
    }


def test_a_flags_pairs_can_hold_lists():
    arguments = build_parser().parse_args(["pack", "a", "b", "--split", "val=[a,b],test=0.5", "--classes", "who=[a,b]"])
    assert given_options(arguments) == {"split": {"val": ["a", "b"], "test": 0.5}, "classes": {"who": ["a", "b"]}}


def test_a_recipes_paths_start_at_its_folder():
    os.mkdir("project")
    text = "\ufeffSource: data.py:rows\r\noutput: ../out.h5\ntransform: package.module:f\nclasses: [no, 007, 3]\nsize:\nmax-errors: 5%\ndecode: yes\n"
    Path("project/r.yaml").write_bytes(text.encode())
    recipe = Recipe(file="project/r.yaml", seed=1).resolved()
    assert (recipe.source, recipe.output, recipe.transform) == (
        os.path.abspath("project/data.py:rows"),
        os.path.abspath("out.h5"),
        "package.module:f",
    )
    assert (recipe.classes, recipe.max_errors, recipe.decode, recipe.seed) == (["no", "007", "3"], 0.05, True, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size: 1\nsize: 2", "given twice"),
        ("source: *.csv", "not valid YAML"),
        ("", "is not a recipe"),
        ("source: a", "no output"),
        ("a: " + "[" * 9999, "not valid YAML"),
    ],
    ids=range(5),
)
def test_a_broken_recipe_is_explained(text, message):
    Path("r.yaml").write_text(text)
    with pytest.raises(H5pressError, match=message):
        Recipe(file="r.yaml").resolved()


def test_a_missing_extra_gives_the_line_that_installs_it(monkeypatch):
    for module, options, extra in (
        ("tokenizers", {"tokenizer": "x"}, "text"),
        ("distributed", {"cluster": "local"}, "dask"),
    ):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(H5pressError, match=rf"pip install .*\[{extra}\]"):
            h5press.pack_to_hdf(["a"], "out.h5", **options)


def test_secrets_are_masked_at_any_depth():
    recipe = Recipe(transform_args={"stores": [{"name": "a", "login": {"password": "hunter2"}}]})
    assert recipe.model_dump(mode="json")["transform_args"] == {
        "stores": [{"name": "a", "login": {"password": "********"}}]
    }
