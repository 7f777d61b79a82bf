"""A layout is recognised or refused."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import pack, run, save_image, update

import h5press
from h5press import H5pressError


def tree(*paths):
    for number, path in enumerate(paths):
        if path.lower().endswith((".png", ".jpeg")):
            save_image(f"data/{path}", number)
        else:
            Path(f"data/{path}").parent.mkdir(parents=True, exist_ok=True)
            Path(f"data/{path}").write_text('{"n": 1}' if "json" in path else "n\n1\n")
    return "data"


def places(ds):
    return [(row.get("split"), None if row.get("label") is None else ds.classes[row["label"]]) for row in ds]


BOTH = [("test", "cat"), ("test", "dog"), ("train", "cat"), ("train", "dog")]


@pytest.mark.parametrize(
    "pattern",
    [
        "pets/{split}/{label}/a.png",
        "archive/pets/pets/{split}/{label}/a.png",
        "{split}_set/{label}/a.png",
        "{split}1/{label}/a.png",
        "{split}_set/{split}_set/{label}/a.png",
        "seg_{split}/seg_{split}/{label}/a.png",
        "images/{split}/{label}/a.png",
        "{split}/images/{label}/a.png",
        "{split}/{label}/images/a.png",
        "{label}/{split}/a.png",
    ],
)
def test_splits_and_classes_under_other_folders_and_names(pattern):
    assert sorted(places(pack(tree(*(pattern.format(split=split, label=label) for split, label in BOTH))))) == BOTH


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("training/a.png validation/b.png", [("training", None), ("validation", None)]),
        ("test1/a.png train/b.png", [("test", None), ("train", None)]),
        ("testA/a.png testB/a.png train/b.png", [("testa", None), ("testb", None), ("train", None)]),
        (
            "train/n01/images/a.JPEG train/n01/boxes.txt train/n02/images/b.JPEG val/images/b.JPEG",
            [("train", "n01"), ("train", "n02"), ("val", None)],
        ),
        ("train/n01/images/a.JPEG val/images/b.JPEG", [("train", "n01"), ("val", None)]),
        ("pets/cat/a.png pets/dog/a.png", [(None, "cat"), (None, "dog")]),
        ("images/a.png", [(None, None)]),
        ("cat/a.png", [(None, "cat")]),
        ("bullet_train/a.png test_tube/a.png bus/a.png", [(None, "bullet_train"), (None, "bus"), (None, "test_tube")]),
        ("with_mask/1.png without_mask/1.png", [(None, "with_mask"), (None, "without_mask")]),
        ("not_valid/a.png valid/a.png", [(None, "not_valid"), (None, "valid")]),
        ("test/x/a.png train/x/cat/a.png train/x/dog/a.png", [("test", None), ("train", "cat"), ("train", "dog")]),
        ("mask/a.png no_mask/b.png", [(None, "mask"), (None, "no_mask")]),
    ],
)
def test_what_each_folder_means(paths, expected):
    assert places(pack(tree(*paths.split()))) == expected


@pytest.mark.parametrize(
    "paths",
    [
        "images/a.png masks/a.png",
        "images/a.png labels/a.txt",
        "JPEGImages/a.png Annotations/a.xml",
        "train/images/a.png train/labels/a.txt val/images/a.png val/labels/a.txt",
        "images/train/a.png images/val/b.png labels/train/a.txt",
        "train_images/a.png train_masks/a.png",
        "covid/images/a.png covid/masks/a.png normal/images/a.png normal/masks/a.png",
        "input/a.png target/a.png",
        "train/a.png train_masks/a_mask.png",
        "PNGImages/a.png PedMasks/b.png",
        "seg_train/a.png seg_test/a.png seg_pred/a.png",
        "train-clean-100/19/a.png train-clean-360/26/a.png",
        "cat/a.png dog/a.png test/a.png",
        "fold1/a.png fold2/b.png",
        "color/apple/a.png color/corn/a.png gray/apple/a.png gray/corn/a.png",
        "train_fold1.csv test_fold1.csv train_fold2.csv test_fold2.csv",
        "images/a.png thumbnails/a.png",
        "train/a.png test/a.png extra/a.png",
        "train/cat/a.png train/dog/a.png unlabeled/a.png",
        "v1/train/cat/a.png v1/train/dog/a.png v2/train/cat/a.png v2/train/dog/a.png",
        "a.png b.png c.png thumbs/a.png",
        "train.csv test.csv sample_submission.csv",
        "main/train.csv main/test.csv socratic/train.csv socratic/test.csv",
        "en_train.csv fr_train.csv en_test.csv",
        "part-0.csv _delta_log/0.json",
        "year=1/a.csv b.csv",
    ],
)
def test_what_is_not_understood_is_refused(paths):
    with pytest.raises(H5pressError, match=r"^(Most files of )?data"):
        pack(tree(*paths.split()))


def test_listed_classes_settle_a_doubt():
    assert pack(tree("images/a.png", "masks/a.png"), classes=["masks", "images"]).targets == [1, 0]


def test_among_many_classes_any_name_is_a_class():
    names = ["audio", "paper_clips", "ski_mask", *"bcdefgh"]
    assert list(pack(tree(*(f"{name}/a.png" for name in names))).classes) == sorted(names)


def test_numbered_classes_are_in_numeric_order():
    ds = pack(tree(*(f"{number}/a.png" for number in range(12))))
    assert all(row["path"] == f"{row['label']}/a.png" for row in ds)


@pytest.mark.parametrize("source", ["data", "data/**/*.*"])
@pytest.mark.parametrize(
    "paths",
    [
        "test.csv train.csv",
        "x.test.csv x.train.csv",
        "x_test.jsonl x_train.jsonl",
        "test/0.csv train/0.csv",
        "d/test-0.json d/train-0.json",
    ],
)
def test_tables_named_after_splits(paths, source):
    tree(*paths.split())
    assert list(pack(source)) == [{"n": 1, "split": "test"}, {"n": 1, "split": "train"}]


def test_splits_as_hugging_face_has_them():
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"n": [1, 2]}) for name in ("test", "train")})
    expected = [{"n": n, "split": split} for split in splits for n in (1, 2)]
    for name, rows in splits.items():
        rows.to_parquet(f"data/{name}-00000-of-00001.parquet")
    streamed = datasets.IterableDatasetDict({name: rows.to_iterable_dataset() for name, rows in splits.items()})
    for source in ("data", splits, streamed, {name: list(rows) for name, rows in splits.items()}):
        assert list(pack(source)) == expected
    with pytest.raises(H5pressError, match="must be dicts"):
        pack({"train": [(1, 2)], "test": [(3, 4)]})


def test_tables_with_other_keys_are_not_merged():
    Path("users.jsonl").write_text('{"id": 1, "name": "a", "town": "b"}')
    Path("orders.jsonl").write_text('{"id": 1, "total": 2, "user": 1}')
    with pytest.raises(H5pressError, match="not one table"):
        pack("*.jsonl")


def test_partitions_are_columns_and_unfinished_files_are_left_out():
    table = pa.table({"n": [1, 2, 3], "year": [2021, 2021, 2022], "town": ["a/b", None, "c d"]})
    pq.write_to_dataset(table, "data", partition_cols=["year", "town"])
    Path("data/_SUCCESS").touch()
    Path("data/_temporary/0").mkdir(parents=True)
    pq.write_table(table, "data/_temporary/0/part-1.parquet")
    for source in ("data", "data/**/*.parquet"):
        assert sorted(pack(source), key=lambda row: row["n"]) == table.to_pylist()
    assert list(pack("data/*2/*/*.parquet", select=["year"])) == [{"year": 2022}]
    update("data", "kept.h5")
    Path("data/year=2022").rename("data/year=2023")
    assert update("data", "kept.h5")[2, "year"] == 2023


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_metadata_is_joined_to_the_files(kind):
    def write(*rows):
        lines = [
            f"{name},{text},{who}" if kind == "csv" else json.dumps({"file_name": name, "text": text, "who": who})
            for name, text, who in rows
        ]
        Path(f"data/train/metadata.{kind}").write_text("\n".join(["file_name,text,who"] * (kind == "csv") + lines))

    tree("train/a.png", "train/b.png", "test/c.png")
    write(("b.png", "two", "x"), ("./a.png", "one", "y"), ("b.png", "three", "x"))
    ds = update("data", columns={"who": "class"})
    assert ds[["path", "text", "who"]] == {
        "path": ["test/c.png", "train/a.png", "train/b.png", "train/b.png"],
        "text": [None, "one", "two", "three"],
        "who": [None, 1, 0, 0],
    }
    write(("b.png", "two", "x"), ("a.png", "edited", "y"), ("b.png", "three", "x"))
    ds = update("data", columns={"who": "class"})
    assert (ds[1, "text"], ds.summary.evaluated) == ("edited", 1)
    write(("gone.png", "two", "x"), ("a.png", "one", "y"))
    with pytest.raises(H5pressError, match=r"line \d .*no file train/gone\.png"):
        pack("data")


@pytest.mark.parametrize("url", ["ftp://127.0.0.1/a.h5", Path("gs://bucket/a.h5"), "https://127.0.0.1/a.h5"])
def test_a_url_is_never_a_local_path(url):
    with pytest.raises(H5pressError, match="cannot be used here"):
        pack([1], url)
    with pytest.raises(H5pressError, match="cannot be used here"):
        h5press.HDF5Handler.save(url, "a", {})
    assert "cannot be used here" in run("pack", "t.csv", url, status=2).stderr and not list(Path().iterdir())


def test_the_index_of_a_streaming_dataset_is_not_taken_for_its_data():
    Path("chunks").mkdir()
    Path("chunks/index.json").write_text('{"version": 2}')
    Path("chunks/shard.00000.mds").write_bytes(bytes(99))
    with pytest.raises(H5pressError, match="Open it with its own library"):
        pack("chunks")
