"""Stretches of rows, time steps, compound columns, statistics and joint transforms, against NumPy, h5py and soundfile."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
import torch
from helpers import assert_same, flip_byte, pack, save_image
from torch.utils.data import DataLoader

from h5press import H5pressError, HDFDataset, StepDataset, WindowDataset, mix
from h5press.datasets import statistics

FORMS = [("out.h5", {}), ("out/", {"shard_size": "2MB"}), ("out.h5", {"compression": "lz4"})]


@pytest.mark.parametrize(("path", "options"), FORMS)
@pytest.mark.parametrize("scale", [1, 4000])
def test_crops_of_arrays(path, options, scale):
    lengths = [30 * scale, 4, 10, 31 * scale, 11]
    rows = [
        {"id": n, "x": np.arange(3 * k).reshape(3, k), "y": np.arange(k), "gap": np.arange(k) if n else None}
        for n, k in enumerate(lengths)
    ]
    ds, crop = pack(rows, path, **options), {"x": 10, "y": 10, "gap": 10}
    (middle,) = ds.loader(5, crop=crop)
    assert middle["y"][:, 0].tolist() == [max(0, k - 10) // 2 for k in lengths]
    loader, starts = ds.loader(2, True, crop=crop, seed=0), set()
    for batch in (batch for _ in range(12) for batch in loader):
        for at, row in enumerate(batch["id"].tolist()):
            start, size = int(batch["y"][at, 0]), min(10, lengths[row])
            assert batch["x_lengths"][at].tolist() == [3, size] and batch["y_lengths"][at] == size
            assert_same(batch["x"][at, :, :size].numpy(), rows[row]["x"][:, start : start + size])
            assert_same(batch["gap"][at], rows[row]["y"][start : start + size] if row else None)
            starts.add((row, start))
    assert {start for row, start in starts if row == 4} == {0, 1} and len(starts) > 15


def test_a_transform_gets_the_crop_and_budgets_count_it():
    ds = pack(
        [{"x": np.arange(100 + n)} for n in range(12)], ds_kwds={"transform": lambda row: {**row, "n": len(row["x"])}}
    )
    assert [batch["n"].tolist() for batch in ds.loader(max_tokens=40, crop={"x": 10})] == [[10] * 4] * 3
    with h5py.File("plain.h5", "w") as file:
        file["x"], file["cube"] = np.arange(400_000, dtype=">i4").reshape(2, 2, -1), np.zeros((2, 9, 9))
    (batch,) = HDFDataset("plain.h5").loader(2, crop={"x": 4})
    assert batch["x"].tolist() == np.arange(400_000).reshape(2, 2, -1)[..., 49_998:50_002].tolist()
    with pytest.raises(H5pressError, match="cannot tell which axis"):
        HDFDataset("plain.h5").loader(crop={"cube": 4})


def recordings(suffix, seconds):
    for number in range(4):
        Path("clips/a").mkdir(parents=True, exist_ok=True)
        sound = np.random.default_rng(number).uniform(-0.5, 0.5, (16_000 * seconds if number else 500, 2))
        soundfile.write(f"clips/a/{number}.{suffix}", sound, 16_000)
    return [soundfile.read(f"clips/a/{number}.{suffix}", dtype="float32")[0].T for number in range(4)]


def assert_stretches(loader, sounds, size):
    for batch in loader:
        for audio, (_, length), path in zip(batch["audio"].numpy(), batch["audio_lengths"].tolist(), batch["path"]):
            sound = sounds[int(Path(path).stem)]
            starts = np.flatnonzero(sound[0] == audio[0, 0])
            assert length == min(size, sound.shape[1])
            assert any(np.array_equal(sound[:, at : at + length], audio[:, :length]) for at in starts)


@pytest.mark.parametrize(("suffix", "seconds"), [("flac", 1), ("flac", 12), ("wav", 12), ("ogg", 2)])
def test_crops_of_audio_files(suffix, seconds):
    sounds = recordings(suffix, seconds)
    assert_stretches(pack("clips").loader(3, True, crop={"audio": 8000}), sounds, 8000)


def test_a_crop_fetches_little_of_a_long_recording_and_notices_damage(bucket):
    sounds = recordings("flac", 60)
    size = pack("clips", "train/").summary.bytes
    ds = HDFDataset(bucket.upload("train"))
    bucket.moved()
    assert_stretches(ds.loader(2, True, crop={"audio": 8000}), sounds, 8000)
    assert bucket.moved()[0] < size / 5
    pack("clips", "whole.h5")
    Path("copy.h5").write_bytes(Path("whole.h5").read_bytes())
    flip_byte("copy.h5", Path("copy.h5").stat().st_size // 2)
    with pytest.raises(H5pressError, match="damaged"):
        list(HDFDataset("copy.h5").loader(2, crop={"audio": 16_000 * 59}))


def test_files_as_bytes(photos):
    pack(photos)
    ds = HDFDataset("out.h5", decode="bytes")
    files = [(photos / path).read_bytes() for path in ds["path"]]
    assert [row["image"] for row in ds] == ds["image"] == files and ds[3]["image"] == files[3]
    for loader in (ds.loader(12), ds.loader(12, num_workers=1), DataLoader(ds, 12)):
        batch = next(iter(loader))
        assert list(batch) == ["image", "label", "path"] and list(batch["image"]) == files
    pack(photos, size=4)
    with pytest.raises(H5pressError, match="keeps no image or audio files"):
        HDFDataset("out.h5", decode="bytes")


def test_jpegs_as_pil_images_have_the_pixels_of_the_tensors():
    save_image("photos/a/0.jpg", 0, (40, 30))
    ds, pil = pack("photos"), HDFDataset("out.h5", decode="pil")[0]["image"]
    assert_same(np.asarray(pickle.loads(pickle.dumps(pil))), ds[0]["image"].permute(1, 2, 0).numpy())


@pytest.mark.parametrize("options", [{}, {"decode": "pil"}, {"as_tuple": ("boxes", "mask", "image")}])
def test_torchvision_moves_the_image_its_mask_and_its_boxes_together(options):
    from torchvision.transforms import v2

    mask = np.zeros((40, 60), np.uint8)
    mask[10:20, 12:32] = 7
    row = {
        "image": torch.tensor(mask * 30).expand(3, -1, -1),
        "mask": mask,
        "boxes": np.array([[12, 10, 32, 20]], np.float32),
    }
    pack([row] * 8)
    transform = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop((34, 50)), v2.Resize((68, 100)), v2.ToImage()])
    (batch,) = HDFDataset("out.h5", transform, **options).loader(8, seed=0)
    boxes, masks, images = batch if "as_tuple" in options else (batch["boxes"], batch["mask"], batch["image"])
    assert type(masks) is torch.Tensor and len(boxes.unique(dim=0)) > 4
    for (box,), moved, image in zip(boxes.int().tolist(), masks, images):
        expected = torch.zeros(68, 100, dtype=torch.uint8)
        expected[box[1] : box[3], box[0] : box[2]] = 7
        assert_same(moved, expected)
        assert_same(image[0] > 105, expected > 0)


@pytest.mark.parametrize("axis", [None, 0, -3])
def test_stats_of_a_selection(axis, monkeypatch):
    monkeypatch.setattr(statistics, "_SLAB_VALUES", 50)
    random = np.random.default_rng(0)
    rows = [
        {"fixed": 1e9 + random.random((3, 4, 30)), "ragged": random.random((3, n, 2), np.float32) if n % 5 else None}
        for n in range(40)
    ]
    for number in range(40):
        rows[number]["image"] = save_image(f"photos/a/{number:02}.png", number, (5 + number, 6)).transpose(2, 0, 1)
    np.save("v.npy", rows[3]["fixed"]), np.save("w.npy", np.ones(7))
    own = pack(rows).select(slice(3, None, 2))
    for ds, name, values in (
        *((own, name, [row[name] for row in rows[3::2]]) for name in ("fixed", "ragged")),
        (pack("photos", "p.h5").select([1, 30]), "image", [rows[1]["image"], rows[30]["image"]]),
        (pack(None, "v.h5", arrays={"v": "v.npy", "w": "w.npy"}), "v", [rows[3]["fixed"]]),
    ):
        flat = np.concatenate([value.reshape(3, -1) for value in values if value is not None], 1, dtype=np.float64)
        for found, function in zip(ds.stats(name, axis=axis), (np.mean, np.std, np.min, np.max), strict=True):
            np.testing.assert_allclose(found, function(flat, None if axis is None else 1), rtol=1e-6, strict=True)
    with pytest.raises(H5pressError, match="Axis 1 of 'ragged' varies"):
        own.stats("ragged", axis=1)


def test_an_infinite_mean_stays_infinite(monkeypatch):
    monkeypatch.setattr(statistics, "_SLAB_VALUES", 2)
    found = pack({"x": np.array([[-np.inf, np.inf, 1], [2, -np.inf, 2], [3, 3, 3]])}).stats("x", axis=0)
    assert_same(found.mean, np.array([-np.inf, np.nan, 2]))


def test_sizes_of_windows_are_whole_numbers():
    pack([{"u": np.arange(9)}])
    for make in (lambda: WindowDataset("out.h5", "u", 3, 3 / 2), lambda: StepDataset("out.h5", "u", 2, None)):
        with pytest.raises(H5pressError, match="whole numbers"):
            make()


def simulations():
    return [np.random.default_rng(steps).random((steps, 2, 30), np.float32) for steps in (9, 4, 20, 6)]


@pytest.mark.parametrize(
    "form", ["files", "groups", "gzip", "pack", "folder", pytest.param("url", marks=pytest.mark.integration)]
)
def test_time_steps(form, request):
    runs = simulations()
    for number, run in enumerate(runs):
        with h5py.File(f"run{number * 4}.h5", "w") as file, h5py.File("all.h5", "a") as joined:
            options = {"compression": "gzip", "chunks": (2, 1, 7), "dtype": ">f4"} if form == "gzip" else {}
            file.create_dataset("u", data=run, **options)
            joined[f"{number * 4}/u"] = run
    pack([{"u": run} for run in runs], "pack.h5")
    pack("pack.h5", "folder/", shard_size=2000)
    where = {"groups": ("all.h5", "*/u"), "pack": ("pack.h5", "u"), "folder": ("folder", "u")}.get(
        form, ("run*.h5", "u")
    )
    ds = StepDataset(
        *((request.getfixturevalue("bucket").upload("folder"), "u") if form == "url" else where), 4, 2, stride=3
    )
    expected = [
        {"input": run[at : at + 4], "target": run[at + 4 : at + 6], "run": np.int64(number), "step": np.int64(at)}
        for number, run in enumerate(runs)
        for at in range(0, len(run) - 5, 3)
    ]
    (whole,) = DataLoader(expected, 99)
    for loader in (ds.loader(99), DataLoader(pickle.loads(pickle.dumps(ds)), 99), DataLoader(list(ds), 99)):
        assert_same(next(iter(loader)), whole)
    for batch in mix([ds, ds]).loader(5, True):
        for run, step, target in zip(batch["run"], batch["step"], batch["target"]):
            assert_same(target.numpy(), runs[run][step + 4 : step + 6])


def test_runs_that_do_not_fit_are_refused():
    with h5py.File("a.h5", "w") as file:
        file["a/u"], file["b/u"], file["names"] = np.zeros((5, 2)), np.zeros((5, 3)), ["x"] * 9
    for name, n_in, message in (
        ("*/u", 1, r"\(2,\) in .*a/u and"),
        ("a/u", 5, "too few"),
        ("names", 1, "no array"),
        ("v", 1, "'/?v'"),
    ):
        with pytest.raises(H5pressError, match=message):
            StepDataset("a.h5", name, n_in, 1)


def test_compound_columns_are_dicts_of_tensors():
    data = np.zeros(10, [("id", ">i4"), ("at", "f4", 3), ("spin", [("up", "?")]), ("name", "S4")])
    data["id"], data["at"], data["spin"]["up"], data["name"] = (
        range(10),
        np.arange(30).reshape(10, 3),
        [1, 0] * 5,
        b"pion",
    )
    for number in range(2):
        with h5py.File(f"{number}.h5", "w") as file:
            file["hits"] = data[5 * number : 5 * number + 5]
    for ds in (HDFDataset("0.h5"), HDFDataset("?.h5"), HDFDataset("?.h5", dict), pack(HDFDataset("?.h5"), "packed.h5")):
        hits = next(iter(ds.loader(4, True, seed=1)))["hits"]
        rows = data[hits["id"]]
        assert len(set(rows["id"])) == 4 and hits["id"].dtype == torch.int32
        assert_same(hits["at"], torch.tensor(rows["at"].copy()))
        assert_same(hits["spin"], {"up": torch.tensor(rows["spin"]["up"].copy())})
        assert hits["name"] == ["pion"] * 4


def test_torchvision_finds_the_columns_of_other_names_and_layouts():
    from torchvision.transforms import v2

    pixels = np.arange(360, dtype=np.uint8).reshape(10, 12, 3)
    rows = [{"pixels": pixels, "segMask": pixels[..., :1], "bboxes": boxes} for boxes in ([[1.0, 2, 4, 5]], [])]
    first, second = pack(rows, ds_kwds={"transform": v2.Compose([v2.RandomHorizontalFlip(1), v2.Pad(0)])})
    flipped = torch.tensor(pixels[:, ::-1].transpose(2, 0, 1).copy())
    assert_same([first["pixels"], first["segMask"]], [flipped, flipped[:1]])
    assert first["bboxes"].tolist() == [[8, 2, 11, 5]] and second["bboxes"].shape == (0, 4)
