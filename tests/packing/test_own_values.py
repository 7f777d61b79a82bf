"""Each row keeps its own value, and the caller keeps theirs."""

import collections
import dataclasses
import json
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import assert_same, pack
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from h5press import HDFDataset


@pytest.mark.parametrize("show", [lambda buffer: buffer, memoryview], ids=["bytearray", "memoryview"])
@pytest.mark.parametrize("wrap", [lambda value: {"b": value}, lambda value: (value, 1), lambda value: value])
def test_a_buffer_that_is_filled_again(show, wrap):
    buffer = bytearray(4)

    def rows():
        for row in range(1000):
            buffer[:] = row.to_bytes(4)
            yield wrap(show(buffer))

    assert list(pack(rows())) == [wrap(row.to_bytes(4)) for row in range(1000)]


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


class Plain:
    def __init__(self, x):
        self.x, self.log = x, open(__file__)  # noqa: SIM115


Pair = collections.namedtuple("Pair", "x y")
HOLDERS = {
    "dict": (lambda x: {"x": x}, lambda row: row["x"]),
    "ordered": (lambda x: collections.OrderedDict(x=x), lambda row: row["x"]),
    "proxy": (lambda x: types.MappingProxyType({"x": x}), lambda row: row["x"]),
    "dataclass": (Record, lambda row: row.x),
    "namedtuple": (lambda x: Pair(x, 0), lambda row: row.x),
    "object": (Plain, lambda row: row.x),
    "deep": (lambda x: {"a": [{"b": [{"c": x}]}] + [0] * 99}, lambda row: row["a"][0]["b"][0]["c"]),
}


@pytest.mark.parametrize(
    "make", [lambda: np.full(2, 510.0), lambda: np.full(400_000, 510.0), lambda: torch.full((800_000,), 510.0)]
)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_transform_that_works_in_place_divides_each_row_once(holder, make):
    hold, get = HOLDERS[holder]

    def scale(row):
        values = get(row)
        values /= 255
        return float(values[0])

    row = hold(make())
    assert list(pack([row] * 3, transform=scale, num_workers=0)) == [2.0] * 3 and get(row)[0] == 510


def test_images_buffers_and_long_lists_are_the_transforms_own():
    def spoil(row):
        row["image"].thumbnail((2, 2))
        row["bytes"][0] += 1
        row["list"].append(0)
        return row["image"].width, row["bytes"][0], len(row["list"])

    row = {"image": Image.new("L", (8, 8)), "bytes": bytearray(1), "list": [0] * 50_000}
    assert list(pack([row, row], transform=spoil)) == [(2, 1, 50_001)] * 2 and row["image"].width == 8


@pytest.mark.parametrize("dtype", ["float32", "uint8", "float16"])
@pytest.mark.parametrize("gap", [False, True])
def test_nested_parquet_lists_keep_their_dtype_and_shape(dtype, gap):
    blocks = [np.full((row % 3, 2), row % 200, dtype) for row in range(9000)]
    leaf = pa.from_numpy_dtype(dtype)
    cells = [None if gap and row == 5000 else list(block) for row, block in enumerate(blocks)]
    columns = {"free": pa.array(cells, pa.list_(pa.list_(leaf)))}
    columns["fixed"] = pa.array([list(block) for block in blocks], pa.list_(pa.list_(leaf, 2)))
    pq.write_table(pa.table(columns), "t.parquet", row_group_size=700)
    ds = pack("t.parquet")
    assert_same(ds["fixed"], blocks)
    assert_same(ds[8999, "free"], blocks[8999])
    assert (ds[5000, "free"] is None) == gap


@pytest.mark.parametrize("permutation", [None, [1, 0]])
def test_a_fixed_shape_tensor(permutation):
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3], permutation=permutation)
    column = pa.ExtensionArray.from_storage(kind, pa.array(np.arange(24).reshape(4, 6).tolist(), kind.storage_type))
    pq.write_table(pa.table({"x": column}), "t.parquet")
    assert_same(pack("t.parquet")["x"], column.to_numpy_ndarray().copy())


def test_uneven_lists_and_structs_keep_their_dtype_whatever_batch_they_are_in():
    rows = 9000
    columns = {
        "uneven": pa.array([[[1], [2]]] * (rows - 1) + [[[1], [2, 3]]], pa.list_(pa.list_(pa.uint8()))),
        "holed": pa.array([[0.5]] * (rows - 1) + [[0.5, None]], pa.list_(pa.float32())),
        "struct": pa.array([{"v": [1], "n": 2}] * rows, pa.struct({"v": pa.list_(pa.int8()), "n": pa.int64()})),
    }
    pq.write_table(pa.table(columns), "t.parquet")
    ds = pack("t.parquet")
    assert_same(
        ds[0],
        {"uneven": [np.uint8([1]), np.uint8([2])], "holed": np.float32([0.5]), "struct": {"v": np.int8([1]), "n": 2}},
    )
    assert_same(ds[-1, "holed"], [np.float32(0.5), None])


def letters(kind):
    alphabet = sorted(set("<|endoftext|> ab"))
    if kind == "unigram":
        model = models.Unigram([("<|endoftext|>", 0.0), *((letter, -1.0) for letter in alphabet)], 1)
    else:
        model = models.BPE({token: at for at, token in enumerate(["<|endoftext|>", *alphabet])}, [])
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save("tokenizer.json")
    return tokenizer


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_text_that_spells_the_end_token_is_text(kind):
    tokenizer = letters(kind)
    Path("t.jsonl").write_text(json.dumps({"text": "a<|endoftext|>b"}))
    tokens = pack("t.jsonl", tokenizer="tokenizer.json", end_token="<|endoftext|>", cluster=None)[0, "tokens"]
    assert tokens.tolist() == [*map(tokenizer.token_to_id, "a<|endoftext|>b"), 0]


@pytest.mark.parametrize(
    "wrap", [lambda row: row, lambda row: {"inner": {"image": row["image"]}}, lambda row: Pair(row["image"], 1)]
)
@pytest.mark.parametrize("opened", [False, True])
def test_a_transform_over_a_pack_keeps_the_bytes_that_it_passes_on(photos, wrap, opened):
    direct = pack(photos, "direct.h5", wrap)
    pack(photos, "first.h5")
    ds = pack(HDFDataset("first.h5") if opened else "first.h5", transform=wrap)
    assert ds.digest == direct.digest and ": image" in repr(ds)


def test_an_image_that_is_not_loaded_yet_is_copied_too():
    Image.new("RGB", (8, 8)).save("a.png")
    image = Image.open("a.png")

    def halve(row):
        row["image"].thumbnail((row["image"].width // 2,) * 2)
        return row["image"].width

    assert (list(pack([{"image": image}] * 3, transform=halve)), image.width) == ([4, 4, 4], 8)
