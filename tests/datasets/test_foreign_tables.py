"""torchwrench's files, both ways against the real package, and other groups of equal-length datasets."""

from operator import attrgetter, itemgetter, methodcaller

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same, flip_byte, pack
from torchwrench.extras import hdf as torchwrench

import h5press
from h5press import H5pressError, HDFDataset

ROWS = [
    {
        "mel": torch.ones(2, row + 1) * row,
        "ids": np.arange(row + 1),
        "fixed": np.ones(2, np.complex64),
        "y": row,
        "text": "é" * row,
        "raw": b"ab",
    }
    for row in range(12)
]


def assert_same_values(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(np.asarray(found[name]), np.asarray(value), strict=True)


@pytest.mark.parametrize("options", [{}, {"store_str_as_vlen": True}, {"shape_suffix": "_shape", "encoding": "utf-8"}])
def test_we_read_theirs_and_they_read_ours(options):
    torchwrench.pack_to_hdf(ROWS, "theirs.h5", num_workers=0, user_attrs={"a": 1}, **options).close()
    ours = pack(ROWS, layout="padded", user_attrs={"a": 1}, **options)
    assert ours.digest == pack(ROWS, "ragged.h5").digest == pack("theirs.h5", "converted.h5").digest
    assert_same(list(ours), ROWS)
    for ds in (HDFDataset("theirs.h5"), torchwrench.HDFDataset("out.h5")):
        assert len(ds) == 12 and ds.user_attrs == {"a": 1}
        for row in (0, 5, 11):
            assert_same_values(ds[row], ROWS[row])
    suffix = options.get("shape_suffix", "__shape")
    row = HDFDataset("theirs.h5", return_added_columns=True, keep_padding=["ids"])[1]
    assert row[f"mel{suffix}"].tolist() == [2, 2] and row["ids"].shape == (12,)
    assert next(iter(HDFDataset("theirs.h5").loader(2, pad={"ids": -1})))["ids"].tolist() == [[0, -1], [0, 1]]


@pytest.mark.parametrize("cast", ["as_builtin", "to_torch_or_builtin", "to_torch_or_numpy", "to_numpy_src"])
def test_casts_mean_what_they_do_there(cast):
    torchwrench.pack_to_hdf(ROWS, "theirs.h5", num_workers=0).close()
    assert_same(HDFDataset("theirs.h5", cast=cast)[3], torchwrench.HDFDataset("theirs.h5", cast=cast)[3])


def test_tuples_keep_their_order():
    rows = [tuple(range(12))] * 2
    torchwrench.pack_to_hdf(rows, "theirs.h5", num_workers=0).close()
    pack(rows, layout="padded")
    assert HDFDataset("theirs.h5")[0] == torchwrench.HDFDataset("out.h5")[0] == rows[0]


def test_the_padded_layout_refuses_what_it_would_lose_and_can_be_verified():
    for value, message in ((None, "holds None"), ("a\0", "NUL"), (["a"], "nested list")):
        with pytest.raises(H5pressError, match=message):
            pack([{"x": value}], layout="padded")
    pack(ROWS, layout="padded", user_attrs="x" * 1_000_000)
    flip_byte("out.h5", h5press.LazyArray("out.h5/ids").layout.offset)
    assert [found.column for found in h5press.verify("out.h5").damage] == ["ids"]


def test_any_group_of_equal_length_datasets():
    with h5py.File("a.h5", "w") as file:
        file["train/x"] = np.arange(6, dtype=">f4").reshape(3, 2)
        file["train/meta/name"] = ["a", "é", ""]
        file["train/pair"] = np.array([(1, b"x")] * 3, [("n", "i4"), ("s", "S1")])
        file.create_dataset("train/ragged", (3,), h5py.vlen_dtype("i2"))[1] = [4, 5]
        file["other"] = [1]
    ds = HDFDataset("a.h5/train")
    assert_same(
        ds[1],
        {
            "meta/name": "é",
            "pair": {"n": np.int32(1), "s": "x"},
            "ragged": np.array([4, 5], "i2"),
            "x": np.array([2, 3], "f4"),
        },
    )
    assert_same(next(iter(ds.loader(3)))["x"], torch.arange(6.0).reshape(3, 2))
    assert ds.digest is None and ds[[]]["ragged"] == []
    with pytest.raises(H5pressError, match=r"other \(1,\).*Name a group"):
        HDFDataset("a.h5")


def test_a_users_column_that_ends_in_shape_is_just_a_column():
    row = {"img": np.ones((2, 2)), "img_shape": np.array([1, 1])}
    torchwrench.pack_to_hdf([row], "theirs.h5", num_workers=0).close()
    assert_same(HDFDataset("theirs.h5")[0], row)


def test_a_dangling_link_fails_only_when_it_is_read():
    with h5py.File("a.h5", "w") as file:
        file["x"], file["gone"] = [1, 2], h5py.ExternalLink("gone.h5", "/x")
    ds, tree = HDFDataset("a.h5"), h5press.distributed.open("a.h5", "/")
    assert ds[1, "x"] == tree[1:].x.compute()[0] == 2
    for read in (lambda: ds[1], lambda: tree.gone):
        with pytest.raises(H5pressError, match=r"gone\.h5, which is missing"):
            read()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("as_tuples", [False, True])
@pytest.mark.parametrize("writer", ["torchwrench", "h5press"])
def test_the_members_of_torchwrenchs_dataset(writer, as_tuples):
    from torchwrench.extras import hdf

    rows = [{"a": row, "x": np.arange(1, row + 2, dtype=np.float32)} for row in range(4)]
    rows = [tuple(row.values()) for row in rows] if as_tuples else rows
    theirs, x = hdf.pack_to_hdf(rows, "theirs.h5", num_workers=0), "1" if as_tuples else "x"
    ours = HDFDataset("theirs.h5") if writer == "torchwrench" else pack(rows)
    assert not {name for name in dir(theirs) if name[0] != "_"} - set(dir(ours))
    for use in (
        *map(attrgetter, "added_columns all_columns item_type keep_padding num_columns num_rows shape".split()),  # noqa: SIM905
        *map(methodcaller, "keys get_hdf_keys get_columns_shapes is_open is_closed".split()),  # noqa: SIM905
        *(methodcaller(name, column) for name in ("get_column_shape", "get_column_dtype") for column in [x]),
        *(
            methodcaller(name, *index)
            for name in ("get_item", "at")
            for index in [(2,), (2, x), (None, x), ([3, 1],), (1, x + "__shape")]
        ),
        methodcaller("get_item", slice(1, 3), x, raw=True),
        methodcaller("to_dict", raw=True),
        itemgetter((None, x)),
    ):
        np.testing.assert_equal(use(ours), use(theirs), str(use))
    ours.keep_padding = theirs.keep_padding = [x]
    np.testing.assert_equal(ours[0], theirs[0])
    ours.close(True)
    assert ours.is_closed() and ours.get_hdf_fpath().exists()
