"""LazyH5VolumeDataset."""

import copy

import h5py
import numpy as np
import pytest
from helpers import assert_same
from torch.utils.data import DataLoader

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

    ds = copy.deepcopy(LazyH5VolumeDataset(path, patch_size=(4, 4, 4), iter_num=12))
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
