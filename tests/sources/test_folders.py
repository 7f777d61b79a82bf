"""Folders of images, audio and text."""

import shutil
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import soundfile
import tifffile
import torch
from helpers import assert_same, pack, save_image
from PIL import Image, ImageOps

from h5press import SKIP, H5pressError, HDFDataset


def as_pillow_sees(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return torch.from_numpy(np.array(on_white.convert("RGB"))).permute(2, 0, 1)


def folder_of(*paths):
    Path("folder").mkdir()
    for path in paths:
        shutil.copy(path, "folder")
    return "folder"


def test_litter_is_no_class_and_no_row(photos):
    clean = pack(photos).digest
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/cat/b.png", "cat/._a.png", "cover.png"):
        save_image(photos / name, 0)
    for name in (".DS_Store", "cat/Thumbs.db", "README", "dog/notes.docx"):
        (photos / name).write_text("x")
    (photos / "cat" / "loop").symlink_to(photos)
    pack(photos, photos / "cat" / "inside.npy")
    ds = pack(photos, photos / "cat" / "inside.npy")
    assert (ds.digest, ds.classes, ds.column_names) == (clean, ["cat", "dog"], ("image", "label", "path"))
    assert ds.summary.notes == ["Left out 2 other files, such as cover.png."]


def test_splits_share_one_class_list():
    for number, name in enumerate(["Train/ant/a.PNG", "Train/bee/deep/b.png", "val/bee/c.png", "test/d.png"]):
        save_image(f"data/{name}", number)
    ds = pack("data")
    assert ds[["label", "split"]] == {"label": [0, 1, None, 1], "split": ["train", "train", "test", "val"]}
    assert HDFDataset("out.h5", split="val").targets == [1]
    assert next(iter(HDFDataset("out.h5", split="train").loader(2)))["label"].tolist() == [0, 1]
    with pytest.raises(H5pressError, match="It has: test, train, val"):
        HDFDataset("out.h5", split="valid")
    save_image("data/val/Ant/e.png", 0)
    with pytest.raises(H5pressError, match="differ only in letter case"):
        pack("data")


def test_a_class_may_be_called_train():
    for name in ("bus", "train"):
        save_image(f"data/{name}/a.png", 0)
    assert pack("data").classes == ["bus", "train"]


def test_classes_fix_the_numbering(photos):
    Path("classes.txt").write_bytes(b"\xef\xbb\xbfdog\r\n\r\nbird\r\ncat\r\n")
    for classes in (["dog", "bird", "cat"], "classes.txt", "out.h5"):
        ds = pack(photos, classes=classes)
        assert (ds.class_to_idx, ds[0, "label"]) == ({"dog": 0, "bird": 1, "cat": 2}, 2)
    with pytest.raises(H5pressError, match="does not list 'dog'"):
        pack(photos, classes=["cat"])


def test_it_stands_in_for_image_folder(photos):
    pack(photos)
    image, label = HDFDataset(
        "out.h5", as_tuple=("image", "label"), transform={"image": ImageOps.mirror}, decode="pil"
    )[6]
    assert (image.tobytes(), label) == (ImageOps.mirror(Image.open(photos / "dog/01.png")).tobytes(), 1)


def test_a_transform_that_leaves_the_image_alone_keeps_the_files_bytes(photos):
    ds = pack(photos, transform=lambda row: row if row["label"] else SKIP)
    assert "image: image" in repr(ds) and len(ds) == 6

    def darken_cats(row):
        row["image"].numpy()[:] *= row["label"]
        return row

    ds = pack(photos, transform=darken_cats)
    assert not ds[0, "image"].any()
    assert_same(ds[6, "image"], as_pillow_sees(photos / "dog/01.png"))


DEEP = {"16bit.MM.cropped.tif", "basn0g16.png", "basn2c16.png", "tiff_16bit_RGB.tiff"}


@pytest.mark.parametrize("decode", [False, True])
def test_every_image_of_the_corpus_is_right_or_refused(corpus, decode):
    ds = pack(corpus / "images", max_errors=99, decode=decode)
    causes = {Path(row["where"].split(" (row")[0]).name: row["cause"] for row in ds.summary.skipped_rows}
    expected = {
        "dispose_bgnd.gif": "5 frames",
        "multipage.tiff": "3 frames",
        "truncated_jpeg.jpg": "truncated",
        **dict.fromkeys(DEEP, "depth=8"),
    }
    assert causes.keys() == expected.keys() and all(expected[name] in cause for name, cause in causes.items())
    for row in ds:
        assert_same(row["image"], as_pillow_sees(corpus / "images" / row["path"]))
    assert decode or Path("out.h5").stat().st_size < sum(path.stat().st_size for path in (corpus / "images").iterdir())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_upright_and_resized_after_turning(orientation, suffix):
    Path("folder").mkdir()
    exif = Image.Exif()
    exif[0x0112] = orientation
    ramp = np.add.outer(np.arange(40) * 3, np.arange(64) * 2).astype(np.uint8)
    Image.fromarray(np.dstack([ramp, ramp[::-1], ramp[:, ::-1]])).save(f"folder/a.{suffix}", exif=exif)
    upright = as_pillow_sees(f"folder/a.{suffix}")
    assert_same(pack("folder")[0, "image"], upright)
    expected = ImageOps.fit(Image.fromarray(upright.permute(1, 2, 0).numpy()), (10, 10), Image.Resampling.BILINEAR)
    assert np.abs(pack("folder", size=10)[0, "image"].permute(1, 2, 0).numpy().astype(int) - expected).max() <= 6


@pytest.mark.parametrize("name", sorted(DEEP))
def test_depth_is_kept_or_reduced_on_request(corpus, name):
    path = corpus / "images" / name
    full = np.atleast_3d(imagecodecs.imread(path) if name.endswith("png") else tifffile.imread(path)).transpose(2, 0, 1)
    folder = folder_of(path)
    assert_same(pack(folder, mode="native")[0, "image"].numpy(), full)
    rgb = np.broadcast_to(full[:3], (3, *full.shape[1:]))
    assert_same(pack(folder, depth=16)[0, "image"].numpy(), rgb)
    assert_same(pack(folder, depth=8, decode=True)[0, "image"].numpy(), np.rint(rgb / 257).astype(np.uint8))
    assert pack(folder, depth=16, size=8, mode="gray")[0, "image"].shape == (1, 8, 8)


@pytest.mark.parametrize(("content", "cause"), [(b"", "the file is empty"), (b"text", "not an image")])
def test_a_bad_file_stops_the_pack_with_its_name(photos, content, cause):
    (photos / "dog" / "bad.jpg").write_bytes(content)
    with pytest.raises(H5pressError, match=rf"(?s)photos/dog/bad.jpg \(row 12\): .*{cause}.*Finished work is kept"):
        pack(photos)
    assert pack(photos, max_errors=1).summary.skipped == 1


def test_an_image_past_the_pixel_limit_is_refused():
    Path("folder").mkdir()
    Image.new("1", (20_000, 20_000)).save("folder/huge.png")
    with pytest.raises(H5pressError, match="exceeds limit"):
        pack("folder")


def test_every_clip_of_the_corpus_is_right_or_refused(corpus):
    ds = pack(corpus / "audio", max_errors=1)
    assert "early-eof" in ds.summary.skipped_rows[0]["where"] and "truncated" in ds.summary.skipped_rows[0]["cause"]
    assert len(ds) == 11
    for row in ds:
        if "no total number" in row["path"]:
            assert row["audio"].shape == (2, 336_410) and row["sample_rate"] == 48_000 and row["audio"][:, -99:].any()
            continue
        expected, rate = soundfile.read(corpus / "audio" / row["path"], dtype="float32", always_2d=True)
        assert row["sample_rate"] == rate
        torch.testing.assert_close(row["audio"], torch.from_numpy(expected.T), rtol=0, atol=1e-6)
    digits = pack(corpus / "fsdd")
    assert len(digits) == 300 and next(iter(digits.loader(300)))["audio_lengths"][:, 1].max() == 9178


@pytest.mark.parametrize("stated", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_written_to_a_pipe_is_read_whole_and_can_be_converted(stated):
    Path("folder").mkdir()
    tone = 0.5 * np.sin(np.arange(8000) / 10)
    soundfile.write("folder/a.wav", np.c_[tone, tone], 8000)
    data = Path("folder/a.wav").read_bytes()
    Path("folder/a.wav").write_bytes(
        data[:4] + struct.pack("<I", stated) + data[8:40] + struct.pack("<I", stated) + data[44:]
    )
    assert np.allclose(pack("folder")[0, "audio"], tone, atol=1e-4)
    row = pack("folder", sample_rate=16_000, mono=True)[0]
    assert (row["audio"].shape, row["sample_rate"]) == ((1, 16_000), 16_000)
    assert np.allclose(row["audio"][0, 200:-200:2], tone[100:-100], atol=1e-3)


def test_text_files_become_tokens_of_the_smallest_dtype():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "<end>": 300}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.save("tokenizer.json")
    Path("texts").mkdir()
    Path("texts/1.txt").write_text("\ufeffa b a")
    Path("texts/2.txt").write_text("")
    ds = pack("texts", tokenizer="tokenizer.json", end_token="<end>", num_workers=1)
    assert_same(
        ds.to_dict(),
        {"tokens": [np.array([1, 2, 1, 300], np.uint16), np.array([300], np.uint16)], "path": ["1.txt", "2.txt"]},
    )
    with pytest.raises(H5pressError, match="has no token 'eos'"):
        pack("texts", tokenizer="tokenizer.json", end_token="eos")
