"""Hugging Face datasets against their own library, and `columns` on Python rows."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import Keyed, assert_same, pack, save_image, update

from h5press import H5pressError, HDFDataset


def hugging_face(photos):
    import datasets

    files = [path.read_bytes() for path in sorted(photos.rglob("*.png"))]
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["zebra", "ant"]),
        "n": datasets.Value("int64"),
    }
    columns = {"image": [*files[:-1], None], "label": [0, 1, -1] * 4, "n": range(12)}
    return datasets.Dataset.from_dict(columns, datasets.Features(features)), files


def test_a_dataset_its_folder_and_its_parquet_files_give_one_pack(photos):
    import datasets

    whole, files = hugging_face(photos)
    splits = datasets.DatasetDict(test=whole.select([11, 2, 7]), train=whole.select(range(2, 7)).shuffle(0))
    ds = pack(splits, "live.h5")
    assert ds.summary.source == "A Hugging Face dataset, 2 classes, splits test and train" and ds.classes == [
        "zebra",
        "ant",
    ]
    for row, theirs in zip(ds, [*splits["test"], *splits["train"]], strict=True):
        assert (row["n"], row["label"]) == (theirs["n"], None if theirs["label"] < 0 else theirs["label"])
        assert_same(
            None if row["image"] is None else row["image"].permute(1, 2, 0).numpy(),
            theirs["image"] and np.asarray(theirs["image"]),
        )
    assert HDFDataset("live.h5", decode="bytes")[1]["image"] == files[2]
    splits.save_to_disk("saved")
    for name, part in splits.items():
        part.to_parquet(f"hub/data/{name}-00000-of-00001.parquet")
    for source in ("saved", "hub"):
        assert pack(source, num_workers=2).digest == ds.digest
        assert update(source).summary.evaluated == 0
    assert pack("saved/train", size=4, select="image")["image"].shape == (5, 3, 4, 4)
    (arrow,) = Path("saved/train").glob("*.arrow")
    os.truncate(arrow, arrow.stat().st_size - 8)
    with pytest.raises(H5pressError, match="cut short"):
        pack("saved")


def test_audio_that_is_named_by_path_and_datasets_without_files(photos):
    import datasets

    soundfile.write("a.flac", np.full(80, 0.25), 8000)
    clips = datasets.Dataset.from_dict({"audio": [{"bytes": None, "path": os.path.abspath("a.flac")}]})
    (row,) = pack(clips.cast_column("audio", datasets.Audio()))
    assert row["sample_rate"] == 8000 and row["audio"].tolist() == [[0.25] * 80]
    whole, _ = hugging_face(photos)
    assert pack(whole.remove_columns("image")).classes == ["zebra", "ant"]
    assert list(pack(whole.with_transform(lambda rows: {"twice": [2 * n for n in rows["n"]]}))["twice"][:2]) == [0, 2]


def mirrored(row):
    return {**row, "image": row["image"].flip(-1)}


@pytest.mark.parametrize("as_source", [list, iter])
def test_python_rows_with_files(photos, as_source):
    paths = sorted(photos.rglob("*.png"))
    rows = [
        {"image": path, "pet": path.parent.name, "tags": ["b", "a"][: n % 3], "meta": {"n": n}}
        for n, path in enumerate(paths)
    ]
    options = {"columns": {"image": "image", "pet": "class", "tags": "classes"}}
    if as_source is iter:
        with pytest.raises(H5pressError, match="list the classes of 'pet'"):
            pack(iter(rows), **options)
        options["classes"] = {"pet": ["cat", "dog"], "tags": ["a", "b"]}
    ds, folder = pack(as_source(rows), num_workers=2, **options), pack(photos, "f.h5")
    assert_same([ds["image"], ds["pet"]], [folder["image"], folder["label"]])
    assert ds["image_path"] == list(map(str, paths)) and ds[2]["tags"].tolist() == [1, 0] and ds["meta/n"][5] == 5
    rows[3]["image"] = "gone.png"
    ds = pack(as_source(rows), "t.h5", mirrored, max_errors=1, **options)
    assert_same(ds[0]["image"], folder[0]["image"].flip(-1))
    assert "there is no file" in ds.summary.skipped_rows[0]["cause"]


def test_bytes_are_declared_and_edited_files_are_noticed(photos):
    ds = pack({"photo": [(photos / "cat" / "00.png").read_bytes()]}, columns={"photo": "image"}, size=4)
    assert ds.column_names == ("photo",) and ds[0]["photo"].shape == (3, 4, 4)
    rows, options = (
        Keyed({"id": n, "photo": f"{n:02}.png"} for n in (0, 2, 4)),
        {"columns": {"photo": "image"}, "root": photos / "cat"},
    )
    update(rows, "k.h5", **options)
    pixels = save_image(photos / "cat" / "02.png", 77)
    ds = update(rows, "k.h5", **options)
    assert ds.summary.evaluated == 1 and ds[1]["photo"].permute(1, 2, 0).tolist() == pixels.tolist()


@pytest.mark.parametrize("cells", [("b; a", "", "c"), ('"b,a"', "", "c"), ("\"['b', 'a']\"", "[]", "c")])
def test_any_file_and_several_classes_in_a_table(cells):
    Path("v.mp4").write_bytes(b"\0\1 any bytes")
    Path("t.csv").write_text("video,tags\n" + "".join(f"v.mp4,{cell}\n" for cell in cells))
    ds = pack("t.csv", columns={"video": "bytes", "tags": "classes"})
    assert ds[0, ["video", "video_path"]] == {"video": b"\0\1 any bytes", "video_path": "v.mp4"}
    for found in (ds, pack("t.csv", "plain.h5", columns={"tags": "classes"})):
        assert found.classes == ["a", "b", "c"] and [tags.tolist() for tags in found["tags"]] == [[1, 0], [], [2]]
