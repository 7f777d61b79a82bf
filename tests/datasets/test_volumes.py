"""LazyH5VolumeDataset."""

import copy
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
import tifffile
from helpers import assert_same, pack
from torch.utils.data import ConcatDataset, DataLoader

from h5press import H5pressError, LazyH5VolumeDataset


def volume(name, data):
    with h5py.File(f"{name}.h5", "w") as file:
        file.create_dataset("main", data=data, compression="gzip")
    return f"{name}.h5/main"


PLACES = np.arange(20 * 24 * 28, dtype=">i4").reshape(20, 24, 28)


def test_all_parts_come_from_one_place():
    paths = [
        volume("image", np.stack([PLACES, -PLACES], -1)),
        volume("label", PLACES),
        volume("aux", PLACES[None]),
        volume("mask", PLACES),
    ]
    item = LazyH5VolumeDataset(*([path] for path in paths), patch_size=(4, 5, 6), transpose_axes=(2, 0, 1))[3]
    z, y, x = np.unravel_index(item["label"][0, 0, 0, 0], PLACES.shape)
    expected = PLACES.transpose(2, 0, 1)[None, x : x + 4, z : z + 5, y : y + 6].astype(np.int32)
    assert_same(
        item,
        {"image": np.concatenate([expected, -expected]), "label": expected, "label_aux": expected, "mask": expected},
    )


def test_a_crop_depends_only_on_seed_epoch_and_index():
    path = volume("image", PLACES)

    def corners(batches):
        return [batch["image"].min().item() for batch in batches]

    ds = copy.deepcopy(LazyH5VolumeDataset(path, patch_size=(4, 4, 4), iter_num=12, seed=0))
    loader = DataLoader(ds, num_workers=2, persistent_workers=True)
    first = corners(loader)
    assert first == corners(ds) and len(set(first)) == 12
    ds.set_epoch(1)
    assert first != corners(loader) == corners(ds)
    assert corners(LazyH5VolumeDataset(path, patch_size=(4, 4, 4), iter_num=12, seed=1)) != first


def test_volumes_are_weighted_by_size_and_crops_retried_for_foreground():
    ds = LazyH5VolumeDataset([volume("a", np.zeros((10, 10))), volume("b", np.ones((30, 30)))], patch_size=(4, 4))
    assert 0.85 < np.mean([item["image"].max() for item in ds]) < 0.95
    path = volume("label", (PLACES % 28 < 10).astype(np.uint8))
    ds = LazyH5VolumeDataset(path, path, patch_size=(4, 4, 4), iter_num=40, foreground_threshold=0.9, max_attempts=50)
    assert all(item["label"].all() and item["image"].all() for item in ds)


@pytest.mark.parametrize("stride", [None, (3, 32, 5)])
def test_the_grid_covers_every_voxel_and_pads_what_is_too_small(stride):
    ds = LazyH5VolumeDataset(
        [volume("a", PLACES), volume("b", PLACES[:2])], patch_size=(8, 32, 9), mode="val", stride=stride
    )
    rebuilt = np.full((2, 20, 32, 28), -1)
    for item in ds:
        rebuilt[(item["volume"], *map(slice, item["position"], item["position"] + (8, 32, 9)))] = item["image"][0]
    assert (
        (rebuilt[0, :, :24] == PLACES).all()
        and (rebuilt[1, :2, :24] == PLACES[:2]).all()
        and not rebuilt[0, :, 24:].any()
    )


def test_mistakes_are_errors_at_construction():
    path, thin = volume("a", PLACES), volume("thin", np.zeros((3, 9, 9, 3)))
    with pytest.raises(H5pressError, match="2 image_paths, 1 label_paths"):
        LazyH5VolumeDataset([path, path], [path])
    with pytest.raises(H5pressError, match="shapes disagree"):
        LazyH5VolumeDataset(path, volume("b", PLACES[1:]))
    with pytest.raises(H5pressError, match="channel_axis="):
        LazyH5VolumeDataset(thin)
    assert LazyH5VolumeDataset(thin, channel_axis=-1).shapes == [(3, 9, 9)]


def test_folders_of_stacks_are_packed_and_paired_by_name():
    for folder in ("raw", "masks"):
        os.mkdir(folder)
        for number in (10, 2):
            tifffile.imwrite(f"{folder}/s{number}_{folder}.tif", np.full((6, 7, number + 5), number, np.uint8))
    arrays = {"raw": "raw/*_raw.tif", "label": "masks/*_masks.tif"}
    assert pack(None, arrays=arrays).column_names == ("raw_s2", "raw_s10", "label_s2", "label_s10")
    grid = LazyH5VolumeDataset("out.h5/raw_*", "out.h5/label_*", patch_size=(6, 7, 7), mode="test")
    assert [(item["image"].max(), item["label"].max()) for item in grid] == [(2, 2), *[(10, 10)] * 3]
    os.rename("masks/s10_masks.tif", "masks/s11_masks.tif")
    pack(None, arrays=arrays)
    with pytest.raises(H5pressError, match="no partner: s10, s11"):
        LazyH5VolumeDataset("out.h5/raw_*", "out.h5/label_*")


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_the_loader_takes_new_crops_in_each_pass(options):
    crops = LazyH5VolumeDataset(volume("a", PLACES), patch_size=(2, 2, 2), iter_num=4)
    loader = crops.loader(4, **options)
    first, second = (next(iter(loader))["image"] for _ in range(2))
    crops.set_epoch(1)
    assert not first.equal(second) and next(iter(loader))["image"].equal(second)


def test_time_is_no_channel_and_a_threshold_is_no_percentage():
    path = volume("a", np.ones((3, 9, 9, 9)))
    with h5py.File("a.h5", "r+") as file:
        file["main"].attrs["axes"] = "TZYX"
    for options, message in (({}, "channel_axis"), ({"foreground_threshold": 10}, "from 0 to 1")):
        with pytest.raises(H5pressError, match=message):
            LazyH5VolumeDataset(path, path, **options)


def test_globs_pair_by_what_the_star_stands_for():
    with h5py.File("a.h5", "w") as file:
        for number, name in enumerate(["cell", "cell_new"]):
            file[f"{name}_raw"] = file[f"{name}_label"] = np.full((2, 2, 2), number)
    grid = LazyH5VolumeDataset("a.h5/*_raw", "a.h5/*_label", patch_size=(2, 2, 2), mode="test")
    assert [(item["image"].max(), item["label"].max()) for item in grid] == [(0, 0), (1, 1)]


def corners_of(batches):
    return [corner for batch in batches for corner in batch["image"].flatten(1)[:, 0].tolist()]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_stock_loader_takes_new_crops_in_each_epoch_which_a_seed_repeats(options):
    def epochs(**options):
        crops = LazyH5VolumeDataset("a.h5", patch_size=(2, 2, 2), iter_num=8, seed=3)
        loader = DataLoader(ConcatDataset([crops]), 2, **options)
        return [corners_of(loader) for _ in range(3)]

    volume("a", PLACES)
    found = epochs(**options)
    assert found == epochs() and len(np.unique(found)) == 24


def test_a_restart_takes_new_crops_unless_it_is_seeded_or_resumed():
    volume("a", PLACES)
    script = "import h5press; print(h5press.LazyH5VolumeDataset('a.h5', patch_size=(1, 1, 9))[0], h5press.LazyH5VolumeDataset('a.h5', patch_size=(1, 1, 9))[1])"
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 2
    loader = LazyH5VolumeDataset("a.h5", patch_size=(2, 2, 2), iter_num=8, seed=1).loader(2)
    corners_of(loader), next(iter(loader))
    state = loader.state_dict()
    loader.set_epoch(1)
    expected = corners_of(loader)[2:] + corners_of(loader)
    resumed = LazyH5VolumeDataset("a.h5", patch_size=(2, 2, 2), iter_num=8).loader(2)
    resumed.load_state_dict(state)
    assert corners_of(resumed) + corners_of(resumed) == expected


@pytest.mark.parametrize("channels", [(), (2,)])
def test_volumes_that_were_packed_as_rows_are_not_channels(channels):
    pack([{"image": np.full((*channels, 8, 8, 8), row), "label": np.full((8, 8, 8), row)} for row in range(3)])
    for labels in (None, "out.h5/label"):
        grid = LazyH5VolumeDataset("out.h5/image", labels, patch_size=(8, 8, 8), mode="test")
        assert [(item["image"].shape[0], item["image"].mean(), item["volume"]) for item in grid] == [
            (len(channels) + 1, n, n) for n in range(3)
        ]
