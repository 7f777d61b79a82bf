"""Tar and zip files against the folders inside them, and WebDataset against its own library."""

import io
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, flip_byte, pack, save_image, update

from h5press import H5pressError, HDFDataset


def tar_of(path, members):
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


@pytest.mark.parametrize("form", ["tar", "gztar", "zip"])
def test_an_archive_is_the_folder_inside(photos, form):
    save_image(photos / "cat" / "grüße.1.png", 50), save_image(photos / "__MACOSX" / "cat" / "._00.png", 0)
    os.link(photos / "cat" / "00.png", photos / "dog" / "same.png")
    archive = shutil.make_archive("a", form, photos)
    assert update(archive, num_workers=2, split={"val": 0.3}).digest == pack(photos, "f.h5", split={"val": 0.3}).digest
    save_image(photos / "cat" / "02.png", 99)
    shutil.make_archive("a", form, photos)
    ds = update(archive, split={"val": 0.3})
    assert ds.summary.evaluated == 1 and ds.digest == pack(photos, "f.h5", split={"val": 0.3}).digest


def test_a_glob_of_archives_and_a_table_inside_one(photos):
    for name in ("cat", "dog"):
        shutil.make_archive(f"parts/{name}", "zip", photos, name)
    assert pack("parts/*.zip").digest == pack("parts").digest == pack(photos).digest
    shutil.copy("parts/cat.zip", "parts/again.zip")
    with pytest.raises(H5pressError, match="both hold cat/"):
        pack("parts")
    (photos / "metadata.csv").write_text("file_name,note\ncat/00.png,first\n")
    assert pack(shutil.make_archive("m", "tar", photos))["note"][:2] == ["first", None]


def test_names_that_leave_the_archive_write_nothing(photos, tmp_path):
    data = (photos / "cat" / "00.png").read_bytes()
    Path("in").mkdir()
    tar_of("in/a.tar.gz", {"../../up.png": data, f"{tmp_path}/absolute.png".replace(str(tmp_path), ""): data})
    assert pack("in/a.tar.gz")["path"] == ["absolute.png", "up.png"]
    assert not [*tmp_path.parent.glob("up.png"), *tmp_path.rglob("up.png")]
    with tarfile.open("link.tar", "w") as tar:
        entry = tarfile.TarInfo("a.png")
        entry.type, entry.linkname = tarfile.SYMTYPE, str(photos / "cat" / "00.png")
        tar.addfile(entry)
    with pytest.raises(H5pressError, match="link to no file inside"):
        pack("link.tar")


@pytest.mark.parametrize(
    ("form", "kept"), [("tar", 4096), ("tar", 4196), ("tar", 2200), ("gztar", 3000), ("zip", 3000), ("tar", 0)]
)
def test_an_archive_that_is_cut_short_is_refused(photos, form, kept):
    os.truncate(archive := shutil.make_archive("a", form, photos), kept)
    with pytest.raises(H5pressError, match=r"a\.(tar|zip).* is cut short or damaged"):
        pack(archive, max_errors=99)


def test_a_damaged_member_is_a_bad_row(photos):
    with zipfile.ZipFile(archive := shutil.make_archive("a", "zip", photos)) as opened:
        flip_byte(archive, opened.getinfo("cat/02.png").header_offset + 200)
    (skipped,) = pack(archive, max_errors=1).summary.skipped_rows
    assert "a.zip/cat/02.png" in skipped["where"] and "damaged" in skipped["cause"]


def test_one_that_expands_too_far_is_refused(monkeypatch):
    monkeypatch.setattr("h5press.sources.archives._ANY_EXPANSION_BYTES", 1 << 20)
    tar_of("a.tar.gz", {"a.txt": bytes(60 << 20)})
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", bytes(8 << 20))
    for name in ("a.tar.gz", "a.zip"):
        with pytest.raises(H5pressError, match="200 times its size"):
            pack(name)


def test_webdataset_shards_against_their_library():
    import webdataset

    Path("shards").mkdir()
    with webdataset.ShardWriter("shards/s-%03d.tar", maxcount=4, verbose=0) as writer:
        for n in range(10):
            pixels = save_image("x.png", n)
            sample = {
                "__key__": f"n{n % 2}/{n:04}",
                "png": pixels,
                "cls": n % 3,
                "txt": f"photo {n}",
                "depth.npy": np.full(n, 0.5),
            }
            writer.write(
                sample
                | {"json": {"key": n, "tags": ["a"] * n}, "seg.png": pixels[..., 0], **({"pyd": [n]} if n else {})}
            )
    Path("shards/s-000.parquet").touch()
    ds = update("shards")
    assert ds.summary.source == "WebDataset"
    theirs = webdataset.WebDataset(sorted(map(str, Path("shards").glob("*.tar"))), shardshuffle=False).decode("pil")
    for row, sample in zip(ds, theirs, strict=True):
        assert_same(row["image"].permute(1, 2, 0).numpy(), np.asarray(sample["png"]))
        assert_same(row["seg"].numpy(), np.asarray(sample["seg.png"])[..., 0])
        assert_same(row["depth"], sample["depth.npy"])
        assert (row["key"], row["label"], row["text"]) == (sample["__key__"], sample["cls"], sample["txt"])
        assert {"key": row["json_key"], "tags": row["tags"]} == sample["json"]
        assert (row["pyd"] and pickle.loads(row["pyd"])) == sample.get("pyd")
    assert update("shards").summary.evaluated == 0
    pack("shards/*.tar", select=["image", "label"], columns={"label": "class"}, size=4, num_workers=2)
    assert HDFDataset("out.h5").classes == ["0", "1", "2"]


def test_numbered_photos_are_no_webdataset(photos):
    tar_of(
        "a.tar",
        {f"{name}.{n}.png": (photos / "cat" / "00.png").read_bytes() for name in ("cat", "dog") for n in range(3)},
    )
    assert len(pack("a.tar")) == 6
