"""A row's side is decided by what it is, and an update never moves a known row."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import released_splits
import torch
import yaml
from helpers import ROOT, pack, save_image, update
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from h5press import H5pressError, HDFDataset

VAL = {"split": {"val": 0.3}}


def sides(ds, column):
    """Each value's split. It fails if a value is on two sides."""
    values = [value.item() if isinstance(value, np.generic) else value for value in ds[column]]
    found = dict(zip(values, ds["split"]))
    assert len(set(zip(values, ds["split"]))) == len(found)
    return found


def write_table(rows, name="t.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def advice_of(source, **options):
    with pytest.raises(H5pressError) as raised:
        update(source, **options)
    return yaml.safe_load(str(raised.value).splitlines()[1])


@pytest.mark.parametrize("key", [lambda n: f"k{n}", int, lambda n: n + 0.5], ids=["text", "int", "float"])
def test_repeats_of_a_key_share_the_side_of_its_hash(key):
    ds = pack(write_table({"id": key(row % 40), "row": row} for row in range(200)), key="id", **VAL)
    for value, side in sides(ds, "id").items():
        point = xxh3_64_intdigest(xxh3_64_intdigest(str(value).encode()).to_bytes(8)) / 2**64
        assert side == ("val" if point < 0.3 else "train")


def test_captions_identical_rows_and_copies_share_a_side():
    for number in range(30):
        save_image(f"photos/a/{number}.png", number)
        save_image(f"photos/b/copy{number}.png", number)
    captions = [{"image": f"photos/a/{row % 30}.png", "n": row % 30, "text": str(row)} for row in range(150)]
    embedded = [{**row, "image": {"bytes": Path(row["image"]).read_bytes(), "path": None}} for row in captions]
    pq.write_table(pa.Table.from_pylist(embedded), "t.parquet")
    for source in (write_table(captions), "t.parquet"):
        assert len(set(sides(pack(source, columns={"image": "image"}, **VAL), "n").values())) == 2
    for source in (write_table({"n": row % 30} for row in range(150)), [{"n": row % 30} for row in range(150)]):
        assert len(set(sides(pack(source, **VAL), "n").values())) == 2
    numbered = pack("photos", transform=lambda row: {"n": row["path"].rpartition("/")[2].removeprefix("copy")}, **VAL)
    assert len(set(sides(numbered, "n").values())) == 2


def test_a_photo_keeps_its_side_when_it_moves_and_an_edited_one_is_new():
    for number in range(40):
        save_image(f"photos/{'ab'[number % 2]}/{number}.png", number)

    def by_content():
        return {row["image"].numpy().tobytes(): row["split"] for row in update("photos", **VAL)}

    before = by_content()
    for number in range(0, 30, 2):
        Path(f"photos/a/{number}.png").rename(f"photos/b/moved{number}.png")
    assert by_content() == before
    for number in range(1, 40, 2):
        save_image(f"photos/b/{number}.png", 100 + number)
    assert len(by_content()) == 40


class Fingerprinted(list):
    def row_fingerprint(self, index):
        return repr(self[index])


FORMS = {
    "list": list,
    "stream": iter,
    "fingerprints": Fingerprinted,
    "columns": lambda rows: {"n": np.array([r["n"] for r in rows]), "x": torch.stack([r["x"] for r in rows])},
    "pack": lambda rows: pack(rows, "source.h5").path,
}


@pytest.mark.parametrize("transform", [None, lambda row: {"n": row["n"]}])
@pytest.mark.parametrize("form", FORMS)
def test_rows_with_no_key_are_split_by_their_content(form, transform):
    rows = [{"n": row, "x": torch.ones(2) * row} for row in range(300)]
    expected = sides(pack(rows, "plain.h5", **VAL), "n")
    for numbers in (range(1, 300), range(300), [*range(5), *range(9, 300)]):
        found = sides(update(FORMS[form]([rows[n] for n in numbers]), transform=transform, **VAL), "n")
        assert found == {n: expected[n] for n in numbers}
    assert 60 < list(expected.values()).count("val") < 120


def test_a_pack_hands_on_its_keys(photos):
    table = write_table({"id": row % 40, "row": row} for row in range(200))
    pack(pack(table, "a.h5", key="id").path, "b.h5")
    assert sides(pack("b.h5", **VAL), "id") == sides(pack(table, "c.h5", key="id", **VAL), "id")
    pack(photos, "crops.h5", lambda row: iter([{"path": row["path"], "crop": n} for n in range(5)]))
    assert sides(pack("crops.h5", **VAL), "path") == sides(pack(photos, "c.h5", **VAL), "path")


def test_a_class_is_split_by_its_name():
    names = [f"speaker {n}" for n in range(10, 80)]
    plain = sides(pack(write_table({"who": name} for name in names), split_by="who", **VAL), "who")
    ds = pack(
        write_table({"who": name} for name in ["a new one", *names]), split_by="who", columns={"who": "class"}, **VAL
    )
    assert plain.items() <= {ds.classes[number]: side for number, side in sides(ds, "who").items()}.items()


def test_select_moves_no_row():
    columns = {"n": range(300), "text": list(map(str, range(300)))}
    pq.write_table(pa.table(columns), "t.parquet")
    pack("t.parquet", "source.h5")
    for source in ("t.parquet", "source.h5"):
        assert pack(source, select="n", **VAL)["split"] == pack(source, "all.h5", **VAL)["split"]
    pq.write_table(pa.table({**columns, "odd": pa.array(range(300), pa.timestamp("ns"))}), "t.parquet")
    assert len(pack("t.parquet", select="n", **VAL)) == 300


def labelled(numbers, corrected=0):
    return [{"text": f"review {n}", "id": n, "label": (n + (n % 100 < corrected)) % 2} for n in numbers]


@pytest.mark.parametrize("form", [write_table, list])
def test_corrected_labels_stop_an_update_and_new_rows_do_not(form):
    update(form(labelled(range(200))), **VAL)
    before = update(form(labelled(range(100, 300))), **VAL).digest
    corrected = form(labelled(range(100, 300), 15))
    advice = advice_of(corrected, **VAL)
    assert advice == {"key" if form is write_table else "split_by": "id"} and HDFDataset("out.h5").digest == before
    settled = update(corrected, **VAL, **advice)["split"]
    assert update(form(labelled(range(100, 300), 40)), **VAL, **advice)["split"] == settled


def test_a_row_of_floats_is_known_by_all_but_its_label():
    features = np.random.default_rng(0).random((100, 2)).tolist()
    update(write_table({"a": a, "b": b, "label": 0} for a, b in features), **VAL)
    with pytest.raises(H5pressError, match="a column of ids"):
        update(write_table({"a": a, "b": b, "label": int(a < 0.3)} for a, b in features), **VAL)


def test_a_recipe_that_would_move_rows_stops_with_what_it_had():
    table = write_table(labelled(range(100)))
    update(table, key="id", **VAL)
    assert advice_of(table, key="id", split={"val": 0.5}) == VAL
    assert advice_of(table, key="text", **VAL) == advice_of(table, **VAL) == {"key": "id"}


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sets(st.integers(0, 59), min_size=1), st.randoms(use_true_random=False)), max_size=3))
def test_adding_removing_and_shuffling_never_stops_or_moves(steps):
    Path("out.h5").unlink(missing_ok=True)
    known = {}
    for numbers, chance in steps:
        table = write_table(labelled(chance.sample(sorted(numbers), len(numbers))))
        for number, side in sides(update(table, max_shrink=1, **VAL), "id").items():
            assert known.setdefault(number, side) == side


@pytest.mark.parametrize("keep", [slice(None), slice(None, None, 2)], ids=["all", "some"])
@pytest.mark.parametrize("options", [{"split_by": "who"}, {}], ids=str)
def test_a_batch_transform_that_sorts_and_leaves_the_split_out(options, keep):
    rows = [{"who": row % 23, "n": row} for row in range(300)]
    expected = sides(pack(rows, **VAL, **options), "n")
    ds = pack(rows, batch_transform=lambda batch: {"m": np.sort(batch["n"])[::-1][keep]}, **VAL, **options)
    assert len(ds) >= 150 and sides(ds, "m").items() <= expected.items()


def test_a_batch_transform_that_keeps_its_order_keeps_the_rows_order():
    rows = [{"n": row} for row in range(100)]
    assert pack(rows, batch_transform=lambda batch: {"n": batch["n"]}, **VAL) == pack(rows, "plain.h5", **VAL)


@pytest.mark.parametrize("kind", ["folders", "tables"])
def test_the_shrink_guard_holds_for_each_split(kind):
    Path("data").mkdir()
    for split, count in (("train", 27), ("val", 3)):
        for number in range(count if kind == "folders" else 0):
            save_image(f"data/{split}/cat/{number}.png", number)
        if kind == "tables":
            write_table(labelled(range(count)), f"data/{split}.jsonl")
    update("data")
    shutil.rmtree("data/val") if kind == "folders" else Path("data/val.jsonl").unlink()
    with pytest.raises(H5pressError, match=r"split 'val' would shrink from 3 rows to 0.*max_shrink=1"):
        update("data")
    assert len(update("data", max_shrink=1)) == 27


def test_a_share_is_taken_from_train():
    for number in range(80):
        save_image(f"data/{'test' if number < 20 else 'train'}/cat/{number}.png", number)
    ds = pack("data", **VAL)
    assert {(path.partition("/")[0], side) for path, side in sides(ds, "path").items()} == {
        ("test", "test"),
        ("train", "train"),
        ("train", "val"),
    }
    assert set(pack("out.h5", "again.h5", split={"dev": 0.3})["split"]) == {"test", "train", "val", "dev"}
    with pytest.raises(H5pressError, match="already, with the value 'test'"):
        pack("data", split={"test": 0.1})
    with pytest.raises(H5pressError, match="none is in `train`"):
        pack([{"split": "left"}], **VAL)


def test_a_listed_value_among_very_many_classes():
    table = write_table({"who": f"c{row}"} for row in range(100_000))
    options = {"split": {"val": ["c1"]}, "split_by": "who", "columns": {"who": "class"}}
    ds = pack(table, batch_transform=lambda batch: batch, batch_size=100, **options)
    assert ds["split"].count("val") == 1 and ds[1, "split"] == "val"


@pytest.mark.parametrize("name", released_splits.OPTIONS)
def test_a_released_pack_keeps_its_sides_or_stops_with_the_line_that_does(name):
    released_splits.write_sources()
    shutil.copy(ROOT / f"tests/data/released-splits/{name}.h5", "out.h5")
    options, digest = released_splits.OPTIONS[name], HDFDataset("out.h5").digest
    if name in ("texts", "classes.csv", "numbers"):
        options = options | advice_of(name, **options)
        assert name != "texts" or options["key"] == "path"
    assert update(name, **options).digest == digest and update(name, **options).summary.evaluated == 0


def test_the_width_of_integers_does_not_decide_a_side():
    narrow, wide = (pack([{"x": np.arange(n, dtype=kind)} for n in range(1, 300)], **VAL)["split"] for kind in "iq")
    assert narrow == wide


def test_a_value_that_a_new_row_shares_by_chance_does_not_stop_an_update():
    prices = np.random.default_rng(0).integers(6000, size=2500).tolist()
    for first in (0, 500):
        ds = update(write_table({"id": n, "cents": prices[n]} for n in range(first, first + 2000)), **VAL)
    assert ds[0, "id"] == 500


def test_a_file_is_on_one_side_however_its_path_is_spelled():
    for n in range(30):
        save_image(f"im/{n}.png", n)
    rows = ({"file": f"{folder}{n}.png", "n": n} for n in range(30) for folder in ("im/", "./im/", "im\\"))
    assert set(sides(pack(write_table(rows), columns={"file": "image"}, **VAL), "n").values()) == {"train", "val"}


def test_rows_that_are_known_by_their_measurements_do_not_move_when_two_columns_are_corrected():
    points = np.random.default_rng(0).random((200, 2)).tolist()
    update(write_table({"x": x, "y": y, "label": 0, "by": "a"} for x, y in points), **VAL)
    with pytest.raises(H5pressError, match="give them a column of ids"):
        update(write_table({"x": x, "y": y, "label": 1, "by": "b"} for x, y in points), **VAL)
