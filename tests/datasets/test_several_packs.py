"""Readers over several packs, over kept versions, and over a file that changes under them."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import Keyed, pack, run, update
from tokenizers import Tokenizer, models, pre_tokenizers

import h5press
from h5press import H5pressError, HDF5Handler, HDFDataset, LazyArray, LazyH5VolumeDataset, WindowDataset
from h5press.storage.contiguous import ContiguousReader

JOINING = [HDFDataset, lambda paths: WindowDataset(paths, "tokens", 2), HDF5Handler.load]


def tokenized(name, words, **options):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("t.csv").write_text("text,label\na b a b,x\nb b a,y\n")
    return pack("t.csv", name, tokenizer="tokenizer.json", columns={"label": "class"}, **options).path


@pytest.mark.parametrize("reader", JOINING)
def test_packs_whose_numbers_mean_different_things_are_not_joined(reader):
    first = tokenized("a.h5", "ab")
    assert reader([first, tokenized("same.h5", "ab")])
    for other, cause in (
        (tokenized("b.h5", "ba"), "another tokenizer"),
        (pack("b.h5", "copy.h5", compression="zstd").path, "another tokenizer"),
        (tokenized("c.h5", "ab", classes=["y", "x"]), "numbers its classes differently"),
    ):
        with pytest.raises(H5pressError, match=cause):
            reader([first, other])
    with pytest.raises(H5pressError, match="cannot be given weights"):
        reader({first: 0.7, "same.h5": 0.3})


def test_what_is_said_of_several_packs_holds_for_all():
    pack([1, 2], "a.h5", user_attrs={"site": 1})
    pack([3], "b.h5", user_attrs={"site": 2}, compression="lz4")
    ds = HDFDataset("?.h5")
    assert (ds.attrs["length"], ds.attrs["digest"], ds.attrs["format"]) == (
        3,
        ds.digest,
        1,
    ) and "compression" not in ds.attrs
    with pytest.raises(H5pressError, match="differ in `user_attrs`"):
        ds.user_attrs  # noqa: B018
    assert HDFDataset(["a.h5", "a.h5"]).user_attrs == {"site": 1}


def frames(path, **options):
    return h5press.Single(h5press.Domain(h5press.ReMatcher(r"(out)\.h5$", [r"/(\d+)/x"])), [path], **options)[0]


FIRST_VALUE = {
    "rows": lambda path, **options: HDFDataset(path, **options)[0, "x"],
    "windows": lambda path, **options: WindowDataset(path, "x", 2, **options)[0]["input_ids"],
    "array": lambda path, **options: LazyArray(f"{path}/x", **options)[0],
    "crops": lambda path, **options: LazyH5VolumeDataset(f"{path}/x*", patch_size=(2, 2), **options)[0]["image"],
    "frames": frames,
    "tensors": lambda path, **options: HDF5Handler.load(path, **options)["x"][0],
    "dask": lambda path, **options: h5press.distributed.open(path, "x", **options).compute(),
}


@pytest.mark.parametrize("reader", FIRST_VALUE)
def test_every_reader_opens_a_kept_version(reader):
    digest = update({"x": np.full((3, 4, 4), 1)}).digest[:8]
    update({"x": np.full((3, 4, 4), 2)})
    read = FIRST_VALUE[reader]
    assert (read(f"out.h5@{digest}").max(), read("out.h5", version=digest).max(), read("out.h5").max()) == (1, 1, 2)
    with pytest.raises(H5pressError, match="has no version"):
        read("out.h5@0000")


def test_commands_and_packing_take_a_kept_version():
    digest = update([1]).digest
    update([2])
    assert all(digest in run(command, f"out.h5@{digest[:8]}").stdout for command in ("show", "verify"))
    assert list(pack(f"out.h5@{digest[:8]}", "old.h5")) == [1]


@pytest.mark.parametrize(
    "read",
    [
        lambda ds: ds[[1, 2]],
        lambda ds: ds[1:3],
        lambda ds: ds[1],
        lambda ds: next(iter(ds.loader(2))),
        lambda ds: LazyArray("out.h5/x")[:2],
        lambda ds: WindowDataset("out.h5", "x", 4)[0],
        lambda ds: HDFDataset("out.h5/x")[[0, 1]],
    ],
)
def test_a_file_that_is_written_into_during_a_read_gives_no_values(read, monkeypatch):
    """As `cp` does, between the reader's look at the file and its copying of the rows."""
    ds = pack({"x": np.zeros((9, 5000), np.int64)})
    offset = LazyArray("out.h5/x").layout.offset

    def overwriting(method):
        def overwrite_first(reader, *arguments):
            with open("out.h5", "r+b") as file:
                os.pwrite(file.fileno(), b"\1" * 360_000, offset)
            os.utime("out.h5", (1, 1))
            return method(reader, *arguments)

        return overwrite_first

    for name in ("take", "flat", "index", "windows"):
        monkeypatch.setattr(ContiguousReader, name, overwriting(getattr(ContiguousReader, name)))
    with pytest.raises(H5pressError, match="changed in place"):
        read(ds)


def test_a_join_keeps_nested_values():
    left = pack(Keyed({"id": n, "meta": {"a": n}} for n in range(3)), "a.h5")
    right = pack(Keyed({"id": n, "box": {"size": (n, 2)}, "meta": {"b": -n}} for n in (2, 1, 0)), "b.h5")
    both = left.join(right)
    assert both[2] == {"id": 2, "meta": {"a": 2}, "box": {"size": (2, 2)}, "meta/b": -2}
    assert both[2, "box"] == right[0, "box"]
    assert next(iter(both.loader(3)))["box"]["size"][0].tolist() == [0, 1, 2]
