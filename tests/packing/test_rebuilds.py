"""A rebuild does only what changed, and gives the digest that a clean pack would give."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Keyed, flip_byte, leftovers, pack, save_image, update
from torch.utils.data import DataLoader

import h5press
from h5press import H5pressError, HDFDataset, LazyArray, Recipe
from h5press.api.pack import run_stages
from h5press.cli.arguments import parse_value
from h5press.dependencies.fingerprint import fingerprint
from h5press.packing.job import Live
from h5press.sources import inputs


def rebuild(source, **options):
    """The counts of an update, which must agree with a clean pack."""
    ds = update(source, **options)
    assert ds.digest == pack(source, "clean.h5", **{**options, "num_workers": 0}).digest and not leftovers()
    return ds.summary.evaluated, ds.summary.reused, ds.summary.changed


@pytest.mark.parametrize("options", [{}, {"size": 4, "compression": "zstd"}])
def test_only_what_changed_is_evaluated(photos, options):
    assert rebuild(photos, **options) == (12, 0, True)
    before = os.stat("out.h5")
    assert rebuild(photos, **options) == (0, 12, False)
    assert (os.stat("out.h5").st_ino, os.stat("out.h5").st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    save_image(photos / "cat/new.png", 99)
    save_image(photos / "dog/03.png", 98)
    (photos / "cat/00.png").unlink()
    (photos / "cat/02.png").rename(photos / "dog/02.png")
    assert rebuild(photos, **options) == (3, 9, True)
    difference = h5press.diff(f"out.h5@{h5press.versions('out.h5')[1].digest[:8]}", "out.h5")
    assert (difference.added, difference.removed, difference.changed) == (
        ["cat/new.png", "dog/02.png"],
        ["cat/00.png", "cat/02.png"],
        ["dog/03.png"],
    )
    assert rebuild(photos, user_attrs=1, **options) == (0, 12, True)


def test_a_fresh_checkout_in_another_place_costs_no_decoding(photos):
    update(photos)
    shutil.copytree(photos, "moved", copy_function=shutil.copy)
    shutil.rmtree(photos)
    assert rebuild("moved") == (0, 12, False)
    save_image("other/cat/00.png", 50)
    with pytest.raises(H5pressError, match="is a pack of photos, not of other"):
        update("other")
    Path("notes.h5").write_text("mine")
    with pytest.raises(H5pressError, match="--exists overwrite"):
        update("moved", "notes.h5")


def test_a_new_copy_that_grows_old_enough_to_trust_while_it_is_hashed_is_reused(photos, monkeypatch):
    update(photos)
    shutil.copytree(photos, "moved", copy_function=shutil.copy)
    clock, read = SimpleNamespace(time_ns=lambda: 0), inputs.Files.open

    def read_for_an_hour(store, path):
        clock.time_ns = lambda: time.time_ns() + 3600 * 10**9
        return read(store, path)

    monkeypatch.setattr(inputs, "time", clock)
    monkeypatch.setattr(inputs.Files, "open", read_for_an_hour)
    assert rebuild("moved", num_workers=0) == (0, 12, False)


def test_an_edit_that_keeps_size_and_mtime_is_seen():
    for number in range(9):
        save_image(f"data/{number}.bmp", number)
    os.sync()
    update("data")
    before = os.stat("data/4.bmp")
    save_image("data/4.bmp", 77)
    os.utime("data/4.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rebuild("data") == (1, 8, True)


def test_a_table_row_depends_on_its_cells_and_its_files(photos):
    lines = ["file,weight", *(f"cat/{number:02}.png,{number}" for number in range(0, 12, 2))]
    (photos / "t.csv").write_text("\n".join(lines))
    options = {"columns": {"file": "image"}}
    update(photos / "t.csv", **options)
    (photos / "t.csv").write_text("\n".join([lines[0], "dog/01.png,1", "cat/00.png,5", *lines[2:]]))
    save_image(photos / "cat/10.png", 99)
    assert rebuild(photos / "t.csv", **options) == (3, 4, True)


@pytest.mark.parametrize("odd", [0.5, None, [1, 2, 3], [[0.5], []]])
def test_the_schema_is_inferred_from_the_final_rows(odd):
    usual = [[1], [2.5]] if odd == [[0.5], []] else [[1]] if isinstance(odd, list) else [1]
    rows = Keyed({"id": number, "x": usual[number % len(usual)]} for number in range(10))
    update(rows)
    rows.insert(4, {"id": 99, "x": odd})
    rebuild(rows)
    del rows[8]
    assert rebuild(rows) == (0, 10, True)
    del rows[4]
    rebuild(rows)


def test_a_source_without_fingerprints_is_evaluated_in_full_and_left_alone_if_the_same():
    update([1, 2])
    inode = os.stat("out.h5").st_ino
    assert rebuild([1, 2]) == (2, 0, False) and os.stat("out.h5").st_ino == inode
    assert rebuild([1, 3]) == (2, 0, True)


def test_the_transforms_fingerprint_covers_helpers_arguments_and_files():
    Path("arrays").mkdir()  # and not photos, for which each process would import PyTorch
    for number in range(12):
        np.save(f"arrays/{number}.npy", number)
    Path("helper.py").write_text("SIZES = {'a', 'b', 'c'}\ndef scale(row): return 2\n")
    Path("lazy.py").write_text("")
    Path("weights").write_text("1")
    Path("steps.py").write_text(
        "from helper import *\ndef f(row, k):\n    import lazy\n    return {'n': scale(row) * k * len(SIZES)}\n"
    )
    script = (
        "import sys, h5press; from h5press.api.pack import *\n"
        "recipe = h5press.Recipe(source='arrays', output='out.h5', transform='steps.py:f', transform_args={'k': int(sys.argv[1])}, depends_on='weights')\n"
        "summary = run_stages(recipe, Live()); print(summary.evaluated, summary.notes)"
    )

    def in_new_process(k=1):
        return subprocess.run(
            [sys.executable, "-c", script, str(k)], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    in_new_process()
    assert in_new_process() == "0 []\n"
    for name, reason in (("helper.py", "transform's code"), ("lazy.py", "transform's code"), ("weights", "depends_on")):
        Path(name).write_text(Path(name).read_text() + "# edited\n")
        assert (found := in_new_process()).startswith("12 ") and reason in found
        assert in_new_process() == "0 []\n"
    assert "`transform_args` has changed" in in_new_process(2)


def test_spot_checks_catch_what_fingerprints_miss(photos):
    def hidden(row):
        return {"value": os.getcwd()}

    update(photos, transform=hidden)
    assert rebuild(photos, transform=hidden) == (0, 12, False)
    os.chdir(photos)
    ds = update(photos, "../out.h5", transform=hidden)
    assert ds["value"] == [str(photos)] * 12 and "now gives another result" in ds.summary.notes[0]


def test_a_seeded_row_keeps_its_numbers_when_others_come_and_go(photos):
    options = {"transform": lambda row: np.random.random(), "seed": 0}
    update(photos, **options)
    save_image(photos / "cat/0.png", 0)
    assert rebuild(photos, **options) == (1, 12, True)


def test_batches_are_reused_only_whole(photos):
    options = {
        "size": 2,
        "batch_size": 5,
        "batch_transform": lambda batch: {"x": batch["image"] - batch["image"].float().mean()},
    }
    update(photos, **options)
    save_image(photos / "dog/01.png", 99)
    assert rebuild(photos, **options) == (5, 7, True)
    save_image(photos / "dog/99.png", 99)
    assert rebuild(photos, **options) == (3, 10, True)


def test_a_dry_run_says_what_and_why_and_writes_nothing(photos):
    def dry(**options):
        return run_stages(Recipe(source="photos", output="out.h5", dry_run=True, **options), Live())

    assert (dry().evaluated, os.listdir()) == (12, ["photos"])
    digest = update(photos).digest
    assert not dry().changed
    save_image(photos / "cat/new.png", 0)
    assert (dry().evaluated, dry().reused, dry().changed) == (1, 12, True)
    assert dry(size=3).notes == ["Every row is evaluated, because `size` has changed."]
    assert HDFDataset("out.h5").digest == digest and not leftovers()


def test_renumbered_classes_and_a_shrinking_source_stop_the_rebuild(photos):
    update(photos)
    save_image(photos / "eel/a.png", 0)
    assert rebuild(photos) == (1, 12, True)
    save_image(photos / "ant/a.png", 0)
    with pytest.raises(H5pressError, match=r'classes: \["cat", "dog", "eel", "ant"\]'):
        update(photos)
    classes = ["cat", "dog", "eel", "ant"]
    assert rebuild(photos, classes=classes) == (1, 13, True)
    shutil.rmtree(photos / "dog")
    with pytest.raises(H5pressError, match=r"shrink from 14 rows to 8.*max_shrink=0.43"):
        update(photos, classes=classes)
    assert rebuild(photos, classes=classes, max_shrink=0.43) == (0, 8, True)


def test_a_skipped_file_is_packed_once_it_is_repaired(photos):
    (photos / "cat/bad.png").write_text("no")
    update(photos, max_errors=1)
    assert rebuild(photos, max_errors=1) == (0, 12, False)
    save_image(photos / "cat/bad.png", 0)
    assert rebuild(photos, max_errors=1) == (1, 12, True)


def test_a_file_that_changes_while_it_is_packed_leaves_no_stale_row(photos):
    def meddle(row):
        if row["path"] == "dog/03.png" and not os.path.exists("done"):
            save_image(photos / row["path"], 99)
            Path("done").touch()
        return row

    update(photos, transform=meddle)
    assert rebuild(photos, transform=meddle)[2]


@pytest.mark.parametrize("dataset", ["image/values", "image/offsets", "_h5press/ledger"])
def test_damaged_rows_of_the_previous_file_are_not_copied(photos, dataset):
    update(photos)
    flip_byte("out.h5", LazyArray("out.h5", dataset).layout.offset + 15)
    assert rebuild(photos) == (12, 0, True) and h5press.verify("out.h5").ok


def test_versions_are_kept_pinned_and_rolled_back():
    digests = [update([0]).digest]
    h5press.pin("out.h5")
    digests += [update([number]).digest for number in range(1, 5)]
    assert [version.digest for version in h5press.versions("out.h5")] == [digests[at] for at in (4, 3, 2, 0)]
    assert HDFDataset("out.h5", version=digests[0][:8])[0] == 0
    with pytest.raises(H5pressError, match="has no version"):
        HDFDataset("out.h5", version=digests[1])
    assert [h5press.rollback("out.h5").digest for _ in range(3)] == [digests[at] for at in (3, 2, 0)]
    with pytest.raises(H5pressError, match="no earlier version"):
        h5press.rollback("out.h5")
    h5press.rollback("out.h5", digests[4])
    h5press.pin("out.h5", digests[0], pinned=False)
    assert update([9], keep=0)[0] == 9 and os.listdir() == ["out.h5"]


def test_spawned_workers_see_one_version_through_three_rebuilds():
    ds = update([0] * 8)
    loader = DataLoader(ds, 4, num_workers=1, multiprocessing_context="spawn")
    for number in range(1, 4):
        update([number] * 8, keep=1)
    assert [batch.tolist() for batch in loader] == [[0] * 4] * 2
    assert len(h5press.versions("out.h5")) == 3
    os.remove(h5press.versions("out.h5")[-1].path)
    with pytest.raises(OSError, match="version being read is gone"):
        list(loader)


def test_the_fingerprint_covers_submodules_their_values_and_a_datasets_functions(monkeypatch):
    Path("package").mkdir()
    for name in ("__init__", "early", "late"):
        Path(f"package/{name}.py").write_text("LIMIT = 1\n")
    monkeypatch.syspath_prepend(".")
    script = {"__name__": "__main__"}
    exec(
        "import package.early\ndef f(row):\n    from package import late\n    return package.early.LIMIT, late", script
    )
    seen = [fingerprint(script["f"])]
    for name in ("early", "late"):
        Path(f"package/{name}.py").write_text("LIMIT = 2\n")
        seen.append(fingerprint(script["f"]))
    script["package"].early.LIMIT = 3
    assert len({*seen, fingerprint(script["f"])}) == 4

    rows = Keyed({"id": number} for number in range(9))
    rows.steps = [abs]
    update(rows)
    rows.steps = [round]
    assert rebuild(rows)[0] == 9


def test_a_transform_that_works_in_place_is_not_applied_twice_after_a_spot_check(monkeypatch):
    Path("t.jsonl").write_text('{"t": [0]}\n{"t": [1]}\n')
    for end in "78":
        monkeypatch.setenv("END", end)
        ds = update("t.jsonl", transform=lambda row: row["t"].append(int(os.getenv("END"))) or row)
    assert ds["t"].tolist() == [[0, 8], [1, 8]]


def test_the_first_row_decides_the_order_of_keys():
    rows = Keyed({"id": number, "x": 0} for number in range(9))
    update(rows)
    assert update(Keyed([{"x": 0, "id": 99}, *rows])).column_names == ("x", "id")
    assert update(rows).column_names == ("id", "x")


def test_a_version_is_pruned_once_nobody_reads_it():
    reader = update([0])
    for number in (1, 2, 3):
        update([number], keep=1).close()
    assert reader.digest in [version.digest for version in h5press.versions("out.h5")]
    reader.close()
    update([4], keep=1)
    assert len(h5press.versions("out.h5")) == 2


def test_the_advice_for_a_new_class_works_with_two_class_columns():
    columns = {"who": "class", "digit": "class"}
    Path("t.csv").write_text("who,digit\nbo,1\ncy,2\n")
    update("t.csv", columns=columns)
    Path("t.csv").write_text("who,digit\nbo,1\ncy,2\nal,2\n")
    with pytest.raises(H5pressError) as raised:
        update("t.csv", columns=columns)
    advice = parse_value("classes", str(raised.value).partition("\nclasses: ")[2].splitlines()[0])
    assert update("t.csv", columns=columns, classes=advice)["who"].tolist() == [0, 1, 2]
    with pytest.raises(H5pressError, match="Did you mean 'who'"):
        update("t.csv", columns=columns, classes={"whom": ["al"]})


@pytest.mark.parametrize("count", [500, 20_000])
def test_a_shuffled_table_gives_a_clean_packs_rows(count):
    numbers = np.random.default_rng(0).permutation(count).tolist()
    for order in (sorted(numbers), numbers):
        Path("t.csv").write_text("id,name\n" + "".join(f"{number},n{number}\n" for number in order))
        counts = rebuild("t.csv", key="id")
    assert HDFDataset("out.h5")["id"].tolist() == numbers and counts[0] == (count if count > 500 else 0)
