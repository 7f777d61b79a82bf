"""ReMatcher, Domain, Single and Multi."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same, pack
from torch.utils.data import DataLoader

from h5press import Domain, H5pressError, LazyH5VolumeDataset, Multi, ReMatcher, Single

LAYER = np.arange(12, dtype=">f4").reshape(3, 4)
MATCHER = ReMatcher(r"\w+-r(\d+)", [r"/(\d+)/loose", r"/(\d+)/tight"])


def frames(name, samples, layers=("tight", "loose")):
    with h5py.File(name, "w") as file:
        for sample in samples:
            for layer in layers:
                file[f"{sample}/{layer}"] = (LAYER + sample * (1 if layer == "loose" else -1)).astype(">f4")
    return name


def expected(sample):
    return torch.tensor(np.stack([LAYER.T + sample, LAYER.T - sample]), dtype=torch.float32)


def test_the_matcher():
    assert MATCHER("data/rec-r7.h5", "/12/tight") == ("7", "12", 1) and len(MATCHER) == 2
    assert MATCHER("other.h5", "/12/tight") is None and MATCHER("rec-r7.h5", "/x/12/tight") is None
    with pytest.raises(H5pressError, match="It needs one"):
        ReMatcher("rec", [r"(\d)"])


@pytest.mark.parametrize("cache", [False, True])
def test_layers_are_stacked_transposed_and_sorted_naturally(cache):
    single = Single(Domain(MATCHER, torch.neg, cache), [frames("rec-r10.h5", [1])])
    single.append([frames("rec-r2.h5", [10, 2])])
    single[0].zero_()
    assert_same(list(pickle.loads(pickle.dumps(single))), [-expected(sample) for sample in (2, 10, 1)])
    cropped = Single(Domain(MATCHER, cache=cache, crop=[(1, 3), slice(None, 2)]), "rec-r2.h5", torch.float64)
    assert_same(cropped[0], expected(2)[:, :2, 1:3].double())


def test_pairs_go_by_id_work_in_workers_and_can_be_packed():
    multi = Multi(
        Single(Domain(MATCHER, grad=True), frames("rec-r1.h5", [1, 10, 2])),
        Single(Domain(MATCHER), frames("tru-r1.h5", [2, 1, 10])),
    )
    for workers in (0, 1):
        features, truths = next(iter(DataLoader(multi, 3, num_workers=workers)))
        assert features.requires_grad and not truths.requires_grad and type(features) is torch.Tensor
        assert_same(features.detach(), torch.stack([expected(sample) for sample in (1, 2, 10)]))
    assert_same(pack(multi, num_workers=1)[2], (expected(10), expected(10)))


def test_a_packs_rows_are_samples():
    pack([{"loose": LAYER + row, "tight": LAYER - row} for row in range(3)], "rec-r1.h5")
    assert_same(Single(Domain(MATCHER), "rec-r1.h5")[2], expected(2))


def test_errors_show_what_was_found():
    with pytest.raises(H5pressError, match=r"'rec' has sample 10 .* 'tru' has sample 11"):
        Multi(
            Single(Domain(MATCHER, name="rec"), frames("rec-r1.h5", [1, 2, 10])),
            Single(Domain(MATCHER, name="tru"), frames("tru-r1.h5", [1, 2, 11])),
        )
    for paths, message in (
        (["rec-r1.h5", "tru-r1.h5"], r"twice: .*rec-r1.h5/1/loose and .*tru-r1.h5/1/loose"),
        ([frames("half-r1.h5", [4], ["loose"])], r"lacks layer 1 of sample 4.*4/loose"),
        ([frames("odd-r1.h5", [4], ["gauss"])], r"no match.*/4/gauss"),
    ):
        with pytest.raises(H5pressError, match=message):
            Single(Domain(MATCHER), paths)


def test_bfloat16_is_read_as_numbers_and_not_as_bits():
    pack([dict.fromkeys(("loose", "tight"), torch.full((2, 3), 1.5).bfloat16())], "rec-r1.h5")
    crop = LazyH5VolumeDataset("rec-r1.h5/loose", patch_size=(1, 2, 2))[0]["image"]
    assert (Single(Domain(MATCHER), "rec-r1.h5")[0] == 1.5).all() and (crop == 1.5).all()
