"""Chains, batches by key, joins, checks, dropped rows, status and provenance, against plain Python."""

import json
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import Keyed, assert_same, pack, run, save_image, update
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader

import h5press
from h5press import SKIP, H5pressError, HDFDataset
from h5press.api.status import statuses
from h5press.packing.plan.cuts import Cuts


def table(path, header, rows):
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def centred(batch):
    return {"y": batch["x"] - batch["x"].mean(), "size": [len(batch["x"])] * len(batch["x"])}


@given(st.integers(1, 400), st.integers(2, 20))
def test_cuts_cover_all_inputs_within_the_size(count, size):
    edges = Cuts.by_key(np.random.default_rng(count).integers(2**63, size=count, dtype=np.uint64), size).edges
    assert (edges[0], edges[-1]) == (0, count) and 0 < np.diff(edges).min() <= np.diff(edges).max() <= size


@pytest.mark.parametrize("workers", [0, 2])
def test_an_inserted_row_redoes_a_few_batches(workers):
    rows, options = (
        Keyed({"id": 2 * n, "x": float(n * n)} for n in range(600)),
        {"batch_transform": centred, "batch_size": 8},
    )
    assert update(rows, num_workers=workers, **options)["size"].mean() > 6 and HDFDataset("out.h5")["size"].max() == 8
    for at in (0, 77, 300, 601):
        rows.insert(at, {"id": 2 * at + 1, "x": -1.0})
        ds = update(rows, num_workers=workers, **options)
        assert 0 < ds.summary.evaluated <= 6 * 8 and ds.digest == pack(rows, "clean.h5", **options).digest


@pytest.mark.parametrize("first", ["first.h5", "first/"])
def test_a_chain_evaluates_only_what_its_columns_have_changed_in(first):
    Path("steps.py").write_text("def doubled(row):\n    return {'twice': 2 * row['x']}\n")
    Path("first.yaml").write_text(f"source: t.csv\noutput: {first}\nkey: id\n")
    Path("second.yaml").write_text("source: first.yaml\noutput: second.h5\nselect: x\ntransform: steps.py:doubled\n")

    def third():
        table("t.csv", "id,x,label", rows)
        states = [(found.state, found.stale_rows) for found in statuses(["first.yaml", "second.yaml"])]
        return states, update("second.yaml", "third.h5", lambda row: {"plus": row["twice"] + 1})

    rows = [[f"k{n}", n, 0] for n in range(50)]
    assert third()[0] == [("never built", 0)] * 2
    states, ds = third()
    assert states == [("current", 0)] * 2 and ds.summary.evaluated == 0
    assert run("pack", "second.yaml").stderr.startswith(f"{first.strip('/')}: unchanged")
    before = ds.digest
    rows[3][2], rows[9][1] = 1, -5
    rows.insert(0, ["new", 70, 0])
    states, ds = third()
    assert states == [("stale", 3)] * 2 and ds.summary.evaluated == 2
    assert ds["plus"].tolist() == [2 * x + 1 for _, x, _ in rows] and ds.index_of("k9") == 10
    (second,) = ds.provenance["upstream"]
    assert second["options"] == {"select": ["x"], "transform": "steps.py:doubled"}
    assert second["upstream"][0]["digest"] == HDFDataset(first).digest
    changes = h5press.diff(f"third.h5@{before[:8]}", "third.h5").provenance
    assert [line.partition(" went")[0] for line in changes] == [
        "The digest of second.h5",
        f"The digest of {first.strip('/')}",
    ]
    assert HDFDataset(first).digest in run("show", "third.h5").stdout


def test_a_cycle_is_shown():
    for name, source in ("ab", "bc", "cb"):
        Path(f"{name}.yaml").write_text(f"source: {source}.yaml\noutput: {name}.h5\n")
    for command in ("pack", "status"):
        assert "b.yaml -> c.yaml -> b.yaml" in run(command, "a.yaml", status=2).stderr


def test_status(photos):
    def state():
        (found,) = statuses(["r.yaml"])
        return found.state, found.reason

    def build(*lines):
        Path("r.yaml").write_text("\n".join(["source: photos", "output: out/", "max_errors: 1", *lines]))
        return update("r.yaml", "next.h5")

    (photos / "cat" / "bad.png").write_text("no image")
    time.sleep(0.05)  # until its status can be trusted
    build()
    listed = sorted(Path().rglob("*"))
    (found,) = json.loads(run("status", "r.yaml", "--json").stdout)
    assert (
        (found["state"], found["rows"]) == ("current", 12) and found["age"] < 99 and sorted(Path().rglob("*")) == listed
    )
    save_image(photos / "cat" / "bad.png", 0)
    assert "stale, 1 row " in run("status", "r.yaml", status=1).stdout
    with pytest.raises(H5pressError):
        build("checks: [{min_rows: 99}]")
    assert state()[0] == "failed" and "not 99" in state()[1]
    build()
    assert state() == ("current", "")
    Path("r.yaml").write_text("source: photos\noutput: out/\nsize: 4")
    assert state() == ("stale", "Every row is evaluated, because `size` has changed.")
    shutil.rmtree(photos)
    assert state()[0] == "failed" and "does not exist" in state()[1]


def test_secrets_and_absolute_paths_are_not_recorded():
    arguments = {
        "apiKey": "s3cr3t",
        "db": "postgres://al:s3cr3t@host/db?sig=s3cr3t",
        "file": os.path.abspath("w.bin"),
        "n": np.ones(3),
    }
    ds = pack([{"x": 1}], "out.h5", lambda row, **_: row, transform_args=arguments)
    assert (
        ds.provenance["options"]["transform_args"]["file"] == "w.bin" and b"s3cr3t" not in Path("out.h5").read_bytes()
    )


@pytest.mark.parametrize(("left", "right"), [("a.h5", "b.h5"), ("a/", "b/")])
def test_a_join_matches_rows_by_key(left, right):
    rows = Keyed({"id": f"k{n}", "x": np.full(300, n, np.float32), "tokens": np.arange(n % 5)} for n in range(40))
    a = pack(rows, left, **({"shard_size": 9000} if left == "a/" else {}))
    b = pack(a.select(np.arange(40)[::-1], "x"), right, lambda row: {"mean": row["x"].mean(), "name": str(row["x"][0])})
    both = pickle.loads(pickle.dumps(a.select(slice(5, None)).join(b)))
    assert both.column_names == ("id", "x", "tokens", "mean", "name") and both[both.index_of("k7")]["mean"] == 7
    for batch in (
        *both.loader(8, True),
        *DataLoader(both.select(columns=["x", "mean"]), 8),
        *h5press.mix([both, both]).loader(8),
    ):
        assert_same(batch["mean"], batch["x"][:, 0])
    assert b.join(a.select(columns="id"))["id"][:2] == ["k39", "k38"]
    with pytest.raises(KeyError, match="k2"):
        both.index_of("k2")
    rows[7]["x"] += 1
    edited, twice = pack(rows, "edited.h5"), pack(rows, "twice.h5", lambda row: iter([{"z": 1}] * 2))
    for message, (one, other) in {
        "other values of x.* 1 row, such as 'k7'": (edited, b),
        "differ in 'x' in 1 row,": (a, edited),
        "lacks 39 keys": (a, b.select([0])),
        "Several rows of": (a, twice),
        "has no keys": (a, pack([{"z": 1}], "plain.h5")),
        "lost their keys": (a, pack(rows, "few.h5", batch_transform=lambda batch: {"z": [1]})),
    }.items():
        with pytest.raises(H5pressError, match=message):
            one.join(other)


@pytest.mark.parametrize("output", ["out.h5", "out/"])
@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("no_nans", r"'x' has NaN in 1 row, such as:\n.*line 5"),
        ({"no_missing": "note"}, r"'note' is None in 1 row,"),
        ("min_rows=99", "it has 4 rows"),
        ({"min_class_share": 0.3}, r"b \(25.00%\)"),
        ({"range": {"id": [None, 2]}}, r"'id' is not within -inf and 2 in 1 row,"),
        ("checks.py:same_length", r"checks.py:same_length: AssertionError: 3 became 4 of \['a', 'b'\]"),
    ],
)
def test_a_failed_check_keeps_the_old_version_and_the_work(output, check, message):
    Path("checks.py").write_text(
        "def same_length(new, old):\n    count = sum(len(batch['id']) for batch in new.loader(3))\n"
        "    assert old is None or len(old) == count, f'{len(old)} became {count} of {new.classes}'\n"
    )
    options = {
        "key": "id",
        "columns": {"c": "class"},
        "transform": lambda row: {**row, "x": float("nan") if row["id"] == 3 else 1.0},
    }
    table("t.csv", "id,c,note", rows := [[0, "a", 1], [1, "a", 1], [2, "b", 1]])
    before = update("t.csv", output, checks="checks.py:same_length", **options).digest
    table("t.csv", "id,c,note", [*rows, [3, "a", ""]])
    with pytest.raises(H5pressError, match=rf"(?s){message}.*Finished work is kept"):
        update("t.csv", output, checks=[check], **options)
    assert HDFDataset(output).digest == before
    with pytest.raises(H5pressError, match=r"(?s)had no NaN.* 1 of 1 new row,.*checks: \[\]"):
        update("t.csv", output, **options)
    assert update("t.csv", output, checks=[], **options).summary.evaluated == 0
    with pytest.raises(H5pressError, match="has NaN"):
        update("t.csv", output, checks="no_nans", **options)


def test_a_few_new_nans_pass_and_a_mistyped_check_does_not():
    update({"x": np.ones(500)})
    assert len(update({"x": np.r_[np.ones(999), np.nan]})) == 1000
    for checks, message in (
        ("no_nan", "Did you mean 'no_nans'"),
        ({"range": [0, 1]}, "as in `range: "),
        ({"no_nans": "y"}, "lack"),
    ):
        with pytest.raises(H5pressError, match=message):
            pack({"x": np.ones(5)}, checks=checks)


@pytest.mark.parametrize("output", ["out.h5", "out/"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key": "id"},
        {"key": "id", "batch_transform": lambda batch: batch, "batch_size": 2},
        {"transform": lambda row: row},
    ],
)
def test_a_repeat_returns_when_the_first_is_deleted(output, options):
    def rebuilt(**more):
        table("t.csv", "id,text", enumerate(texts))
        Path("t.csv").write_text(
            "".join(line for line in Path("t.csv").read_text().splitlines(True) if "gone" not in line)
        )
        ds = update("t.csv", output, max_shrink=1, **options, **more)
        assert ds.digest == pack("t.csv", "clean" + output, **options, **more).digest
        return ds["id"].tolist(), ds.summary.repeats, ds.summary.excluded, ds.summary.evaluated

    texts = ["a", "b", "a", "c", "b", "a"]
    assert rebuilt(unique="text") == ([0, 1, 3], 3, 0, 6)
    assert rebuilt(unique="text") == ([0, 1, 3], 3, 0, 0)
    texts[0] = "gone"
    found = rebuilt(unique="text")
    assert found[:3] == ([1, 2, 3], 2, 0) and (found[3] == 1 or len(options) != 1)
    table("test.csv", "Text,other", [["b", 1], ["z", 2]])
    assert rebuilt(unique="text", exclude="test.csv")[:3] == ([2, 3], 1, 2)
    assert rebuilt()[:3] == ([1, 2, 3, 4, 5], 0, 0)


def test_exclusions_by_key_and_by_a_pack_of_files(photos):
    shutil.copy(photos / "cat" / "00.png", photos / "dog" / "copy.png")
    Path("drop.txt").write_bytes(b"\xef\xbb\xbfcat\\02.png \r\n\r\ndog/01.png\r\n")
    table("drop.csv", "why,Path", [["blurred", "cat/02.png"], ["wrong", "dog/01.png"]])
    every = pack(photos, "all.h5")
    pack(every.select([1, 6]), "test.h5")
    kept = [path for path in every["path"] if path not in ("cat/02.png", "dog/01.png")]
    for exclude in ("drop.txt", "drop.csv", "test.h5"):
        assert update(photos, exclude=exclude)["path"] == kept
    assert update(photos, exclude="test.h5", unique="image")["path"] == kept[:-1]
    assert update(photos, max_shrink=1).summary.evaluated == 3
    with pytest.raises(H5pressError, match="have none"):
        pack([{"x": 1}], exclude="drop.txt")


def test_the_summary_counts_skipped_rows_and_content_in_several_splits():
    rows = [{"x": n % 7, "id": n, "split": "test" if n > 8 else "train"} for n in range(11)]
    summary = pack(rows, "out.h5", lambda row: SKIP if row["id"] == 0 else row).summary
    assert summary.filtered == 1 and summary.notes[-1].startswith("4 rows have content that is in more than one split")


def test_a_dropped_row_that_decided_a_dtype_is_not_forgotten():
    rows = Keyed([{"id": 0, "t": "a", "x": 1}, {"id": 1, "t": "a", "x": 0.5}, {"id": 2, "t": "b", "x": 2}])
    for x in (0.5, 0.5, 3):
        rows[1]["x"] = x
        assert update(rows, unique="t").digest == pack(rows, "clean.h5", unique="t").digest


def by_size(batch):
    return {"y": np.sort(batch["x"]), "name": [f"of {x}" for x in np.sort(batch["x"])]}


def shuffled(batch):
    return {"y": np.random.permutation(batch["x"])}


def noisy(batch):
    return {"y": batch["x"] + np.random.rand(len(batch["x"]))}


def rounded_by_place(batch):
    return {"y": batch["x"] * (1 + 1e-6 * np.arange(len(batch["x"])))}


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("step", [by_size, shuffled, noisy, rounded_by_place])
def test_rows_that_a_batch_transform_has_reordered_are_not_joined(step, seed):
    table("t.csv", "id,x", enumerate(np.random.default_rng(0).permutation(200) * 10.0))
    left = pack("t.csv", "left.h5", key="id")
    right = pack("left.h5", "right.h5", batch_transform=step, select="x", seed=seed)
    if step in (by_size, shuffled):
        with pytest.raises(H5pressError, match="changed their number or order"):
            left.join(right)
    else:
        np.testing.assert_allclose(left.join(right)["y"], left["x"], atol=1)


def test_rows_that_have_lost_their_keys_do_not_regain_them_downstream():
    table("t.csv", "id,x", enumerate(range(8)))
    left = pack("t.csv", "left.h5", key="id")
    pack("left.h5", "largest.h5", batch_transform=lambda batch: {"y": [batch["x"].max()]}, batch_size=2)
    with pytest.raises(H5pressError, match="lost their keys"):
        pack("largest.h5", "copy.h5").join(left)
    Path("drop.txt").write_text("0")
    with pytest.raises(H5pressError, match="which rows lose"):
        pack("largest.h5", exclude="drop.txt")


def test_a_bare_list_of_keys_excludes_its_first_too():
    table("t.csv", "id,x", [["ann", 1], ["bob", 2], ["cy", 3]])
    Path("drop.csv").write_text("ann\nbob\n")
    assert pack("t.csv", key="id", exclude="drop.csv")["id"] == ["cy"]


def test_exclusions_whose_classes_are_numbered_differently_are_refused():
    options = {"columns": {"c": "class"}, "classes": ["1", "2", "3"]}
    table("t.csv", "c,x", [[1, 10], [2, 20], [3, 30]])
    table("test.csv", "c,x", [[2, 0]])
    pack("test.csv", "other.h5", columns=options["columns"])
    for exclude in ("test.csv", "other.h5"):
        with pytest.raises(H5pressError, match="do not number the classes"):
            pack("t.csv", unique="c", exclude=exclude, **options)
    pack("test.csv", "alike.h5", **options)
    assert pack("t.csv", unique="c", exclude="alike.h5", **options)["x"].tolist() == [10, 30]


@pytest.mark.parametrize(("values", "dtype"), [(np.eye(2, dtype=np.int64), "int32"), (np.r_[0.1, 0.2], "float32")])
def test_exclusions_of_another_dtype_are_refused(values, dtype):
    options = {"unique": "v", "exclude": "test.h5", "dtypes": {"v": dtype}}
    pack({"v": values[:1]}, "test.h5")
    with pytest.raises(H5pressError, match=f"dtypes: {{v: {dtype}}}"):
        pack({"v": values}, **options)
    pack({"v": values[:1]}, "test.h5", dtypes=options["dtypes"])
    assert pack({"v": values}, **options).summary.excluded == 1


def test_exclusions_from_another_tokenizer_are_refused():
    for words in ("ab", "ba"):
        Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "a")).save(f"{words}.json")
    rows, options = [{"text": "a", "x": 1}, {"text": "b", "x": 2}], {"unique": "text", "exclude": "test.h5"}
    pack(rows[:1], "test.h5", tokenizer="ba.json")
    assert pack(rows, tokenizer="ba.json", **options)["x"].tolist() == [2]
    with pytest.raises(H5pressError, match="another tokenizer"):
        pack(rows, tokenizer="ab.json", **options)


def test_a_tightened_range_is_checked_on_a_column_that_is_named_like_a_secret():
    table("t.csv", "token_count", [[1], [900]])
    update("t.csv", checks={"range": {"token_count": [0, 1000]}})
    with pytest.raises(H5pressError, match="not within 0 and 512"):
        update("t.csv", checks={"range": {"token_count": [0, 512]}})


def test_no_nans_looks_at_complex_numbers():
    pack({"z": np.array([1j, 2])}, checks="no_nans")
    with pytest.raises(H5pressError, match="has NaN in 1 row,"):
        pack({"z": np.array([1j, np.nan])}, checks="no_nans")


@pytest.mark.parametrize("nan", [float("nan"), np.float16("nan"), np.array([1, np.nan]), (1, {2: complex("nan")})])
def test_no_nans_looks_inside_nested_values(nan):
    rows = [{"x": [{"score": score}, "NaN"]} for score in (0.5, np.ones(2), b"NaN")] + [{"x": None}]
    pack(rows, checks="no_nans")
    with pytest.raises(H5pressError, match=r"'x' has NaN in 1 row, such as:\s+row 4"):
        pack([*rows, {"x": [{"score": nan}, "a"]}], checks="no_nans")


@pytest.mark.parametrize("middle", ["b.h5", "b/"])
def test_a_join_sees_a_change_two_steps_back(middle):
    def update_first(x, label):
        table("t.csv", "id,x,label", [("p", x, label), ("q", 2, 0)])
        return update("t.csv", "a.h5", key="id")

    def update_others():
        update("a.h5", middle, lambda row: {"y": 2 * row["x"]}, select="x")
        return update(middle, "c.h5", lambda row: {"z": row["y"] + 1})

    update_first(1, 0)
    last = update_others()
    assert update_first(1, 1).join(last)["z"].tolist() == [3, 5]
    with pytest.raises(H5pressError, match="made from other values of x"):
        update_first(7, 1).join(last)
    assert update_first(7, 1).join(update_others())["z"].tolist() == [15, 5]


def test_status_knows_that_a_new_check_would_fail(photos):
    Path("r.yaml").write_text("source: photos\noutput: out.h5\nchecks: [min_rows=20]")
    pack(photos)
    assert [(found.state, "12 rows, and not 20" in found.reason) for found in statuses(["r.yaml"])] == [
        ("failed", True)
    ]


@pytest.mark.parametrize("line", ["", "unique: x", "select: x"])
def test_a_chain_without_keys_knows_when_it_is_current(line):
    Path("up.yaml").write_text("source: t.csv\noutput: up.h5")
    Path("down.yaml").write_text(f"source: up.yaml\noutput: down.h5\n{line}")
    for values in ([1, 1, 2, 3], [1, 4, 1, 2, 3], [4, 1, 2, 3]):
        table("t.csv", "x,y", ((x, 0) for x in values))
        assert statuses(["down.yaml"])[0].state != "current"
        ds = update("down.yaml", "last.h5")
        assert ds["x"].tolist() == (list(dict.fromkeys(values)) if "unique" in line else values)
        assert statuses(["down.yaml"])[0].state == "current"
