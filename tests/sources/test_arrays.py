"""Array files, other packs and volumes as sources."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from helpers import assert_same, flip_byte, pack
from PIL import Image

import h5press
from h5press import H5pressError, LazyArray
from h5press.packing.checkpoint import Hoard

VOLUME = np.random.default_rng(0).integers(999, size=(2, 40, 35, 33), dtype=np.uint16)


@pytest.fixture
def no_evaluation(monkeypatch):
    monkeypatch.setattr(Hoard, "add", lambda *_: pytest.fail("it was evaluated row by row"))


def test_array_files_are_copied_straight_to_the_pack(no_evaluation):
    arrays = {"x": np.asfortranarray(VOLUME[0]), "y": np.arange(40, dtype=">i2")}
    np.savez("plain.npz", **arrays)
    np.savez_compressed("small.NPZ.npz", **arrays)
    np.save("records.npy", np.array(list(zip(*arrays.values())), [("x", "u2", (35, 33)), ("y", ">i2")]))
    with h5py.File("foreign.h5", "w") as file:
        file["other"] = 1
        for name, array in arrays.items():
            file.create_dataset(f"train/{name}", data=array, compression="gzip")
    digest = pack(arrays, "pack.h5").digest
    for source in ("plain.npz", "small.NPZ.npz", "records.npy", "foreign.h5/train", "pack.h5"):
        assert pack(source, compression="zstd").digest == digest
    assert pack("plain.npz", select="y").column_names == pack("foreign.h5/train/y").column_names == ("y",)


def test_a_pack_is_copied_as_it_is_stored_unless_it_is_damaged(photos):
    original = pack(photos, "photos.h5", user_attrs={"a": 1})
    copy = pack("photos.h5", compression="gzip")
    assert (copy.digest, copy.classes, copy.user_attrs) == (original.digest, original.classes, {"a": 1})
    subset = pack(original.select([7, 0], ["image", "label"]))
    assert subset == original.select([7, 0], ["image", "label"]) and "image: image" in repr(subset)
    flip_byte("photos.h5", LazyArray("photos.h5/image/values").layout.offset)
    with pytest.raises(H5pressError, match=r"photos\.h5.* is damaged"):
        pack("photos.h5")


def test_pickles_and_truncated_arrays_are_refused():
    np.save("objects.npy", np.array([{}]))
    np.save("short.npy", VOLUME)
    Path("short.npy").write_bytes(Path("short.npy").read_bytes()[:-1])
    for name, message in (
        ("objects.npy", "pickled objects"),
        ("short.npy", "truncated"),
        ("none.npy", "does not exist"),
    ):
        with pytest.raises(H5pressError, match=message):
            pack(name)


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zstd"}, {"col_kwds": {"raw": {"chunks": (2, 7, 9, 9), "compression": "gzip"}}}]
)
def test_volumes_are_plain_datasets_even_where_first_axes_differ(options, no_evaluation):
    np.save("raw.npy", VOLUME)
    tifffile.imwrite(
        "mask.tif", VOLUME[0], imagej=True, resolution=(4, 2), metadata={"spacing": 3, "unit": "um", "axes": "ZYX"}
    )
    ds = pack(None, arrays={"raw": "raw.npy", "label": "mask.tif"}, **options)
    assert_same(ds[0], {"raw": VOLUME, "label": VOLUME[0]})
    with h5py.File("out.h5") as file:
        assert_same([file["raw"][()], file["label"][()]], [VOLUME, VOLUME[0]])
        assert file["label"].attrs["spacing"].tolist() == [3, 0.5, 0.25]
        assert file["label"].chunks == ((32, 32, 32) if "compression" in options else None)
    assert h5press.verify("out.h5").ok and pack("out.h5", "copy.h5").digest == ds.digest


def test_stacks_and_folders_of_slices():
    tifffile.imwrite("lzw.tif", VOLUME, compression="lzw", photometric="minisblack")
    tifffile.imwrite(
        "ome.ome.tif", VOLUME[0], byteorder=">", metadata={"axes": "ZYX", "PhysicalSizeX": 0.1, "PhysicalSizeZ": 2}
    )
    Path("slices").mkdir()
    for number, plane in enumerate(VOLUME[0]):
        tifffile.imwrite("appended.tif", plane, append=True)
        Image.fromarray(plane).save(f"slices/z{number}.{'png' if number % 2 else 'tif'}")
    for path, expected in (
        ("lzw.tif", VOLUME),
        ("appended.tif", VOLUME[0]),
        ("slices", VOLUME[0]),
        ("ome.ome.tif", VOLUME[0]),
    ):
        pack(None, arrays={"raw": path}, compression="lz4")
        assert_same(LazyArray("out.h5")[...], expected)
    assert LazyArray("out.h5").attrs["spacing"].tolist() == [2, 1, 0.1]
    Image.fromarray(VOLUME[0, 0, 1:]).save("slices/z7.png")
    with pytest.raises(H5pressError, match=r"z7.png is uint16 \(34, 33\)"):
        pack(None, arrays={"raw": "slices"})


@pytest.mark.parametrize("name", ["sample_ovule.h5", "1135_mini.h5", "train_3Dc_3D.h5"])
def test_the_volumes_of_the_corpus(corpus, name):
    path = corpus / "volumes" / name
    by_name = pack(None, arrays={key: path / key for key in ("raw", "label")}, compression="gzip")
    assert pack(path, "whole.h5").digest == by_name.digest
    with h5py.File(path, locking=False) as source, h5py.File("out.h5") as packed:
        for key in ("raw", "label"):
            assert_same(packed[key][()], source[key][()])


@pytest.mark.parametrize("options", [{"imagej": True}, {"compression": "lzw", "metadata": None}, {}], ids=str)
def test_a_truncated_stack_is_refused(options):
    tifffile.imwrite("cut.tif", VOLUME[0], **options)
    Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[: Path("cut.tif").stat().st_size // 2])
    with pytest.raises(H5pressError, match=r"cut\.tif (is truncated|cannot be read)"):
        pack("cut.tif")


@pytest.mark.parametrize("names", [["z1", "z2", "z4"], ["z0_c0", "z0_c1", "z1_c0", "z1_c1"]])
def test_slices_with_a_gap_or_several_channels_are_refused(names):
    Path("slices").mkdir()
    for name in names:
        tifffile.imwrite(f"slices/{name}.tif", VOLUME[0, 0])
    with pytest.raises(H5pressError, match="numbered in even steps"):
        pack(None, arrays={"raw": "slices"})
