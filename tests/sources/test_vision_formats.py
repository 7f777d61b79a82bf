"""Masks, COCO and YOLO, and what resizing and turning do to them. pycocotools and Pillow are the oracles."""

import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, pack, run, save_image, update
from PIL import Image, ImageOps

from h5press import H5pressError, HDFDataset


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def save_mask(path, seed, size=(12, 10)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    mask = Image.fromarray(indices := np.random.default_rng(seed).integers(4, size=size[::-1], dtype=np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 9, 9, 9])
    mask.save(path)
    return indices


def causes(ds):
    return " | ".join(f"{found['where']}: {found['cause']}" for found in ds.summary.skipped_rows)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{0}/{1}.png", "masks/{0}/{1}.png"),
        ("{0}/Images/{1}.jpg", "{0}/Labels/{1}_mask.png"),
        ("{0}/images/{1}.jpg", "{0}/annotations/trimaps/{1}.png"),
        ("all/{0}_images/{1}.png", "all/{0}_masks/{1}.png"),
    ],
)
def test_images_beside_masks(image, mask):
    names = [("train", "a_1"), ("train", "a_2"), ("val", "a_1")]
    masks = [save_mask("d/" + mask.format(*name), at) for at, name in enumerate(names)]
    for at, name in enumerate([*names, ("test", "c")]):
        save_image("d/" + image.format(*name), at)
    ds = update("d")
    assert ds.summary.source == "Images and masks, splits test, train and val"
    assert ds["path"] == [image.format(*name) for name in [("test", "c"), *names]]
    assert ds[0]["mask"] is None
    assert_same([row.numpy() for row in ds["mask"][1:]], masks)
    save_mask("d/" + mask.format(*names[0]), 9)
    assert update("d").summary.evaluated == 1
    save_image("d/" + image.format("train", "lonely"), 0), save_mask("d/" + mask.format("val", "stray"), 0)
    with pytest.raises(H5pressError, match=r"lonely.* has no mask"):
        update("d")
    assert "has no image" in causes(update("d", max_errors=2))


def test_pascal_voc():
    for number in range(4):
        save_image(f"VOC/JPEGImages/2007_{number}.jpg", number)
        write(f"VOC/Annotations/2007_{number}.xml", "<annotation/>")
    masks = [
        save_mask(f"VOC/Segmentation{kind}/2007_{n}.png", n + len(kind))
        for kind in ("Class", "Object")
        for n in range(3)
    ]
    for name, ids in (("train", "0 2"), ("val", "1"), ("trainval", "0 1 2")):
        write(f"VOC/ImageSets/Segmentation/{name}.txt", "".join(f"2007_{n}\r\n" for n in ids.split()))
    ds = pack("VOC")
    assert ds["split"] == ["train", "val", "train"] and "no segmentation" in ds.summary.notes[0]
    assert_same([mask.numpy() for mask in ds["mask"]], masks[:3])


def coco(folder="coco", split="train2017", count=4):
    random, images, annotations = np.random.default_rng(count), [], []
    for number in range(count):
        save_image(f"{folder}/{split}/{number}.jpg", number, (64, 48))
        images.append({"id": 100 - number, "file_name": f"{number}.jpg", "width": 64, "height": 48})
        for _ in range(number):
            box, outline = random.uniform(1, 20, 4).round(2).tolist(), [random.random(6).tolist()]
            found = {"image_id": 100 - number, "category_id": int(random.choice([3, 90])), "bbox": box, "iscrowd": 0}
            annotations.append({"id": len(annotations), **found, "segmentation": outline})
    crowd = {"id": 999, "iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [48, 64]}}
    categories = [{"id": 90, "name": "toothbrush"}, {"id": 3, "name": 'a "segmentation": [car]'}]
    data = {
        "info": {},
        "images": images,
        "annotations": [{**annotations[0], **crowd}, *annotations],
        "categories": categories,
    }
    write(path := f"{folder}/annotations/instances_{split}.json", json.dumps(data))
    return path, data


def test_coco_against_pycocotools():
    from pycocotools.coco import COCO

    (path, _), _ = coco(), coco(split="val2017", count=2)
    write("coco/annotations/captions_val2017.json", '{"images": [{"id": 1}], "annotations": [{"caption": ""}]}')
    ds, oracle = pack(path), COCO(path)
    assert ds["image_id"].tolist() == oracle.getImgIds()
    for row in ds:
        found = oracle.loadAnns(oracle.getAnnIds(row["image_id"], iscrowd=False))
        boxes = np.array([one["bbox"] for one in found]).reshape(-1, 4)
        assert_same(row["boxes"], np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]].astype(np.float32))
        assert [ds.classes[label] for label in row["labels"]] == [
            oracle.cats[one["category_id"]]["name"] for one in found
        ]
    assert next(iter(ds.loader(4)))["boxes"].shape == (4, 3, 4)
    whole = pack("coco", "whole.h5", classes=["toothbrush", "new", ds.classes[0]])
    assert whole.summary.source == "COCO, 3 classes, splits train and val" and len(whole) == 6
    assert whole[3]["labels"].tolist() == [2 - 2 * label for label in ds[3]["labels"]]


@pytest.mark.parametrize("prefix", ["", "c"])
def test_coco_categories_are_in_the_order_of_ids_that_are_written_as_text(prefix):
    path, data = coco()
    expected = pack(path, "clean.h5").digest
    text = re.sub(r'("(?:category_)?id": )(3|90)\b', lambda m: f'{m[1]}"{prefix}{int(m[2]) * 3}"', json.dumps(data))
    write(path, text)
    assert pack(path).digest == expected


def test_a_coco_category_may_be_repeated_but_its_id_may_not_be_shared():
    path, data = coco()
    expected = pack(path, "clean.h5").digest
    write(path, json.dumps({**data, "categories": data["categories"] * 2}))
    assert pack(path).digest == expected
    write(path, json.dumps({**data, "categories": [*data["categories"], {"id": 90, "name": "comb"}]}))
    with pytest.raises(H5pressError, match="gives the id 90 to both 'toothbrush' and 'comb'"):
        pack(path)


def test_coco_faults_are_bad_rows_and_one_edit_is_one_row():
    path, data = coco(count=7)
    update(path)
    own = {number: next(a for a in data["annotations"][1:] if a["image_id"] == 100 - number) for number in range(1, 7)}
    own[1]["bbox"] = [60, 40, 10, 10]
    write(path, json.dumps(data, indent=1))
    ds = update(path)
    assert ds.summary.evaluated == 1 and ds[1]["boxes"].tolist() == [[60, 40, 64, 48]]
    own[2]["bbox"], own[3]["category_id"], own[4]["image_id"], data["images"][5]["width"] = [70, 0, 5, 5], 7, 5, 128
    os.remove("coco/train2017/6.jpg")
    write(path, json.dumps(data))
    found = causes(pack(path, max_errors=5))
    for cause in (
        "2.jpg (row 2): column 'boxes': the box [70.0",
        "category 7",
        "image 5 (row 7)",
        "128 x 48",
        "no file",
    ):
        assert cause in found
    write(path, json.dumps(data)[:-30])
    with pytest.raises(H5pressError, match="not valid JSON"):
        pack(path)


def yolo():
    for split, name, text in (
        ("train", "a", "0 0.5 0.5 0.5 0.25\r\n\r\n2 0.1 0.2 0.5 0.2 0.3 0.9\n"),
        ("train", "b", None),
        ("valid", "c", "1 0.95 0.5 0.2 1"),
    ):
        save_image(f"yolo/{split}/images/{name}.png", 0, (100, 40))
        write(f"yolo/{split}/labels/{name if text else 'stray'}.txt", text or "0 0.5 0.5 0.1 0.1")
    write("yolo/data.yaml", "train: ../train/images\nval: ../valid/images\nnames:\n  0: cat\n  1: no\n  2: dog\n")
    return [[[25, 15, 75, 25], [10, 8, 50, 36]], [], [[85, 0, 100, 40]]]


def test_yolo_by_its_yaml_its_folder_and_a_zip(bucket):
    boxes = yolo()
    save_image("train/images/of_another_dataset.png", 0)
    printed = run("pack", "yolo/data.yaml", "cli.h5").stdout
    assert "YOLO, 3 classes, splits train and val" in printed.splitlines()[1] and "stray.txt" in printed
    ds = HDFDataset("cli.h5")
    assert [found.round(3).tolist() for found in ds["boxes"]] == boxes and ds[1]["boxes"].shape == (0, 4)
    assert [found.tolist() for found in ds["labels"]] == [[0, 2], [], [1]] and ds.classes == ["cat", "no", "dog"]
    url = bucket.upload("yolo")
    bucket.store.put_file(shutil.make_archive("y", "zip", "yolo"), f"{url}.zip")
    for source in ("yolo", "y.zip", url, f"{url}/data.yaml", f"{url}.zip"):
        assert pack(source).digest == ds.digest
    os.remove("yolo/data.yaml")
    bare = pack("yolo")
    assert_same(bare["boxes"], ds["boxes"])
    assert bare.summary.source == "YOLO, 3 classes, splits train and valid"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 50 20 10 10", "outside its image"),
        ("3 .5 .5 .1 .1", "no class 3"),
        ("0 .5 .5 .1 .1 .9", "not a class and four"),
    ],
)
def test_a_wrong_yolo_line_is_a_bad_row(line, cause):
    yolo()
    write("yolo/train/labels/b.txt", f"\n{line}")
    with pytest.raises(H5pressError, match=rf"b\.png.*b\.txt, line 2.*{cause}"):
        pack("yolo")
    assert len(pack("yolo", max_errors=1)) == 2


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("options", [{}, {"size": 20}, {"max_size": 20}])
def test_boxes_and_masks_move_with_their_image(turn, options):
    pixels, exif = np.zeros((40, 80), np.uint8), Image.Exif()
    pixels[6:16, 24:44], exif[274] = 255, turn
    for name, values in (("a.png", pixels), ("m.png", pixels // 255)):
        Image.fromarray(values).save(name, exif=exif)
    write("t.csv", 'image,mask,boxes,labels\na.png,m.png,"[[0, 0, 4, 4], [24, 6, 44, 16]]",far; near\n')
    (row,) = pack("t.csv", columns={"image": "image", "mask": "mask", "boxes": "boxes", "labels": "classes"}, **options)
    upright = ImageOps.exif_transpose(Image.open("a.png"))
    shape = (20, 20) if "size" in options else tuple(side // (2 if options else 1) for side in upright.size[::-1])
    assert row["image"].shape[1:] == row["mask"].shape == shape
    assert row["labels"].tolist() == ([1] if "size" in options else [0, 1])
    for lit in (row["image"][0] > 127, row["mask"] > 0):
        assert list(Image.fromarray(lit.numpy()).getbbox()) == row["boxes"][-1].tolist()


def test_max_size_shrinks_large_photos_and_keeps_small_ones():
    Path("photos").mkdir()
    ramp = Image.linear_gradient("L").resize((900, 600)).convert("RGB")
    ramp.save("photos/large.jpg", quality=95), ramp.resize((300, 64)).save("photos/small.jpg")
    Image.fromarray(np.full((200, 100), 40_000, np.uint16)).save("photos/deep.png")
    ds = pack("photos", max_size=64, depth=16)
    assert ds[0]["image"].shape == (3, 128, 64) and (ds[0]["image"].int() == 40_000).all()
    os.remove("photos/deep.png")
    pack("photos", max_size=64)
    large, small = HDFDataset("out.h5", decode="bytes")["image"]
    assert small == Path("photos/small.jpg").read_bytes() and Image.open(io.BytesIO(large)).format == "JPEG"
    assert np.abs(np.asarray(Image.open(io.BytesIO(large)), int) - np.asarray(ramp.resize((96, 64)))).max() < 6
    with pytest.raises(H5pressError, match="Give one of them"):
        pack("photos", max_size=64, size=8)
