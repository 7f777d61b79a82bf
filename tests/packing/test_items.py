"""What goes in comes out, or an error names the row and column."""

import collections
import dataclasses
import datetime
import decimal
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, pack
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image

from h5press import H5pressError

TORCH_DTYPES = [
    getattr(torch, name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint16",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
    )
]


def round_trip(rows, **options):
    ds = pack(rows, **options)
    assert_same(list(ds), rows)
    assert_same([ds[row] for row in range(len(rows))], rows)
    assert pack(iter(rows), "again.h5").digest == ds.digest
    return ds


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_tensors_of_every_dtype_and_stride(dtype):
    grid = torch.arange(24).reshape(4, 6).to(dtype)
    round_trip([{"t": grid.T, "zero_d": grid[1, 1], "empty": grid[:0], "varying": grid[:n, ::2]} for n in range(4)])


@pytest.mark.parametrize("dtype", ["?", "u8", "f2", "c16", "g", "M8[ns]", "m8[s]"])
def test_arrays_and_numpy_scalars(dtype):
    grid = np.arange(12).reshape(3, 4).astype(dtype)
    round_trip(
        [
            {"a": np.asfortranarray(grid), "zero_d": grid[0, n, ...], "scalar": grid[0, n], "varying": grid[n:, ::-1]}
            for n in range(4)
        ]
    )


@pytest.mark.parametrize(
    "values",
    [
        ["", "a\0", "žluťoučký 🐎", "\udc80"],
        [b"", b"\0\0", b"\xff"],
        [["ab", "", "c"], [], ["x"]],
        [[], []],
        [None, None],
        [True, False],
        [1j, 2.5 + 0j],
        [2**63 + 5, 1, 2**64 - 1],
        [float("nan"), -0.0, float("inf")],
        [datetime.date(2020, 3, 4), None],
        [datetime.datetime(2020, 3, 4, 5, 6, 7, 8, datetime.UTC), datetime.datetime(1, 1, 1)],
        [datetime.timedelta(days=-1, microseconds=3)],
        [datetime.time(1, 2)],
        [decimal.Decimal("1.10")],
        [Path("a/b.jpg"), Path(".")],
        [[[1, 2], [3]], [[1], [2]], [], [[0.5]]],
        [[1, None], [2**70], [2**53 + 1, 0.5]],
        [[torch.ones(2), torch.ones(3)], [np.ones((1, 1))], [b"x", datetime.date(2000, 1, 1)]],
        [[{"box": (1, 2), "$": 3, 4: "x"}], []],
        [torch.ones(2, 3), None, torch.ones(2, 3)],
    ],
    ids=repr,
)
def test_values(values):
    round_trip([{"value": value, "row": row} for row, value in enumerate(values)])


def test_lists_of_numbers_come_back_as_arrays():
    ds = pack([{"ids": [1, 2]}, {"ids": []}, {"ids": [3]}])
    assert_same(ds["ids"], [np.array([1, 2]), np.array([], np.int64), np.array([3])])


def test_big_endian_arrays_have_the_digest_of_their_values():
    assert pack([np.arange(3, dtype=">i4")]).digest == pack([np.arange(3, dtype="<i4")], "b.h5").digest


@pytest.mark.parametrize("modes", [["RGB"] * 2, ["L"], ["1"], ["I;16"], ["P"], ["CMYK"], ["RGB", "L", "P"]])
def test_pil_images(modes):
    base = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7), dtype=np.uint8))
    images = [base.convert(mode) for mode in modes]
    for found, image in zip(pack([(image, 0) for image in images])["0"], images):
        assert (found.mode, found.size, found.tobytes(), found.getpalette()) == (
            image.mode,
            image.size,
            image.tobytes(),
            image.getpalette(),
        )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_refilled_buffer_keeps_each_rows_values(workers):
    class Refilling:
        def __init__(self):
            self.item = {"a": np.zeros(3), "t": torch.zeros(2), "l": [0], "words": ["x"]}

        def __len__(self):
            return 200

        def __getitem__(self, row):
            self.item["a"][:] = self.item["t"][:] = self.item["l"][0] = row
            self.item["words"][0] = str(row)
            return self.item

    source = Refilling()
    for given_source in (source, (source[row] for row in range(200))):
        ds = pack(given_source, transform=lambda row: row, num_workers=workers)
        for name in ("a", "t", "l"):
            assert ds[name][:, 0].tolist() == list(range(200))
        assert ds["words"] == [[str(row)] for row in range(200)]


def test_none_then_floats():
    assert pack([{"x": None}] * 5000 + [{"x": 0.5}] * 10)["x"] == [None] * 5000 + [0.5] * 10


@pytest.mark.parametrize("gap", [0, 5000])
def test_integers_become_floats_only_if_no_value_changes(gap):
    assert_same(pack([{"x": 1}] * (gap + 1) + [{"x": 2.5}])["x"], np.array([1.0] * (gap + 1) + [2.5]))
    with pytest.raises(H5pressError, match=rf"row 0: column 'x'.*9007199254740993.*row {gap + 1}"):
        pack([{"x": 2**53 + 1}] + [{"x": 1}] * gap + [{"x": 0.5}])


def test_order_of_tuples_and_keys():
    round_trip([tuple(range(12))] * 2)
    round_trip([{"z": 1, "a": 2, "m": 3}] * 2)


def test_awkward_keys():
    nested = {"values": 1, "offsets": np.arange(2), "deeper": {0: "x", "0": (1, {})}}
    round_trip([{"a/b": 1, "a": {"b": 2}, ".": 2, "": 3, "_h5press": 4, "%2F": 5, "n": nested, "a\0\n": None}] * 2)


def test_named_tuples_dataclasses_and_bare_values():
    point = collections.namedtuple("Point", "x y")
    row = pickle.loads(pickle.dumps(pack([point(1, 2.0)])[0]))
    assert (row, row.y) == ((1, 2.0), 2.0)
    assert pack([dataclasses.make_dataclass("Row", ["b", "a"])(1, "x")])[0] == {"b": 1, "a": "x"}
    round_trip([torch.ones(2), torch.zeros(2)])
    round_trip(["a", "b"])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"a": 1}, "row 700: the key 'b' is missing"),
        ({"a": 1, "b": np.ones(2), "c": 3}, "row 700: the key 'c' is new"),
        ({"a": 1, "b": np.ones((2, 2))}, "row 700: column 'b' is 2-d float64 array, but 1-d"),
        ({"a": "x", "b": np.ones(2)}, "row 700: column 'a' is str, but int64 in row 0"),
        ({"a": object(), "b": np.ones(2)}, "row 700: column 'a': a value of type object cannot be stored"),
        ({"a": 2**64, "b": np.ones(2)}, "row 700: column 'a': an integer of 65 bits"),
        ({"a": {"x": 1}, "b": np.ones(2)}, "row 700: column 'a': it holds a dict"),
        ({"a": 1, "b": np.ma.masked_equal([1.0, 2], 2)}, "row 700: column 'b': a masked array"),
        ((1, 2), "row 700: the item is a tuple"),
    ],
)
def test_a_row_unlike_the_others_is_named(odd, message, workers):
    rows = [{"a": 1, "b": np.ones(2)}] * 1000
    rows[700] = odd
    with pytest.raises(H5pressError, match=message):
        pack(rows, num_workers=workers)
    assert not Path("out.h5").exists()


@pytest.mark.parametrize("text", [{}, {"text": "x"}])
@pytest.mark.parametrize("odd", [{"x": np.ones(4)}, {"y": 0.5}, {"y": None}])
def test_skip_scan_never_cuts_to_fit(odd, text):
    rows = [{"x": np.ones(3), "y": row, **text} for row in range(1000)]
    assert pack(rows, skip_scan=True).digest == pack(rows).digest
    rows[900] = {**rows[900], **odd}
    with pytest.raises(H5pressError, match=rf"row 900: column '{next(iter(odd))}'.*Drop skip_scan"):
        pack(rows, skip_scan=True)


def test_one_long_clip_is_not_padded():
    pack([np.ones(1000, np.float32)] * 1000 + [np.ones(1_000_000, np.float32)])
    assert Path("out.h5").stat().st_size < 8_000_000 * 1.02


def test_large_user_attrs_and_info():
    class Described(list):
        info = {"name": "x" * 100_000, "odd": {1, 2}}  # noqa: RUF012

    attrs = {"text": "é" * 1_000_000, "mean": np.ones(3), "pair": (1, None)}
    ds = pack(Described([1]), user_attrs=attrs)
    assert_same(ds.user_attrs, attrs)
    assert ds.info == {"name": "x" * 100_000, "odd": "{1, 2}"}


def test_limits_are_refused():
    deep, endless = 1, []
    for _ in range(40):
        deep = {"a": deep}
    endless.append(endless)
    for item, message in (
        (deep, "nested more than 32"),
        ({"a": endless}, "nested more than 32"),
        (tuple(range(10_001)), "10,000 columns"),
    ):
        with pytest.raises(H5pressError, match=message):
            pack([item])


@pytest.mark.parametrize("empty", [[], iter(()), {"x": []}, np.ones((0, 3))])
def test_empty_is_an_error(empty):
    with pytest.raises(H5pressError, match="is empty"):
        pack(empty)


def test_an_error_counts_the_rows_that_are_none():
    with pytest.raises(H5pressError, match="row 3 of its result, column 'x': a value of type object cannot be stored"):
        pack({"x": [0, 1, 2, 3]}, batch_transform=lambda batch: {"x": [0, None, None, object()]}, batch_size=4)
    with pytest.raises(H5pressError, match="row 701: column 'x': a value of type object cannot be stored"):
        pack([{"x": {700: None, 701: object()}.get(row, row)} for row in range(800)], num_workers=0)


def test_dtypes_round_floats_and_refuse_overflow():
    ds = pack([{"x": torch.tensor([0.1]), "y": [1, 2]}], dtypes={"x": torch.bfloat16, "y": "uint8"})
    assert_same(ds[0], {"x": torch.tensor([0.1]).bfloat16(), "y": np.array([1, 2], np.uint8)})
    for value, dtype in ((256, "uint8"), (-1, "uint64"), (0.5, "int32"), (1e9, "float16"), (1j, "float32")):
        with pytest.raises(H5pressError, match=f"row 1: column 'x': .* cannot be stored as {dtype}"):
            pack([{"x": type(value)(0)}, {"x": value}], dtypes={"x": dtype})


COLUMNS = st.sampled_from(
    [
        st.integers(-(2**40), 2**40) | st.floats() | st.booleans(),
        st.text(max_size=5),
        st.binary(max_size=5),
        st.lists(st.integers(-9, 9) | st.floats(-1, 1), max_size=3),
        st.lists(st.lists(st.integers(0, 9), max_size=2), max_size=2),
        hnp.arrays(
            st.sampled_from(["u1", "i2", "f4"]), hnp.array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=2)
        ),
    ]
)


@settings(max_examples=60)
@given(
    st.lists(COLUMNS, min_size=1, max_size=3).flatmap(
        lambda kinds: st.lists(st.tuples(*(k | st.none() for k in kinds)), min_size=1, max_size=14)
    )
)
def test_the_digest_does_not_depend_on_batching_or_compression(rows):
    ds = pack(rows, num_workers=0)
    assert pack(iter(rows), "b.h5", compression="lz4").digest == ds.digest
    assert pack(ds, "c.h5").digest == ds.digest
    for found, row in zip(ds, rows):
        for value, expected in zip(found, row):
            if isinstance(value, np.ndarray):
                np.testing.assert_array_equal(value.ravel(), np.ravel(expected))
            else:
                assert value == expected or expected != expected
