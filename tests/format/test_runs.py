"""Runs of rows in many packs, against a plain list of those rows."""

import os
import shutil

import numpy as np
import pytest
from helpers import assert_same, pack
from hypothesis import given, settings
from hypothesis import strategies as st

from h5press import H5pressError, HDFDataset
from h5press.format import runs as runs_module
from h5press.format.decode import to_rows
from h5press.format.opening import open_pack
from h5press.format.runs import Runs, flatten, whole_runs
from h5press.format.schema import Schema
from h5press.format.streams import Streams
from h5press.storage import maps


def make_row(number, has_none, varies):
    return {
        "scalar": None if has_none else number,
        "vector": None if has_none else np.arange(3 - varies, dtype=np.int16) + number,
        "grid": np.full((2, 1 + varies), number, np.float32),
        "text": "é" * (number % 3),
        "nothing": np.ones((0, 2)),
    }


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    """Some are fixed and some ragged, and some have gaps. The last is compressed."""
    folder, found = tmp_path_factory.mktemp("packs"), []
    for number, (gaps, varies) in enumerate([(0, 0), (0, 0), (1, 0), (0, 1), (1, 1), (0, 1)]):
        rows = [make_row(10 * number + row, gaps and row == 4, varies * (row % 2)) for row in range(6)]
        path = pack(rows, folder / f"{number}.h5", compression="lz4" if number == 5 else None).path
        found.append((open_pack(path), rows))
    return found


run_lists = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(1, 6)), min_size=1, max_size=8)


@settings(max_examples=150)
@given(run_lists, st.booleans(), st.integers(1, 4), st.randoms(use_true_random=False))
def test_runs_give_the_rows_that_they_name(packs, runs, has_compressed, bits, chooser):
    runs = [(part if has_compressed else part % 5, first, min(count, 6 - first)) for part, first, count in runs]
    expected = [row for part, first, count in runs for row in packs[part][1][first : first + count]]
    first = packs[0][0].schema
    inner = Runs([table for table, _ in packs], np.array(runs), Schema.of_types(first.structure, first.types))
    inner.schema = Streams.of(inner).schema
    table, names = Runs(*flatten([inner], whole_runs([inner])), inner.schema), list(first.columns)
    start = chooser.randrange(len(expected))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs_module, "_LOOKUP_BITS", bits)
        for rows in (range(start, len(expected)), np.array(chooser.choices(range(len(expected)), k=9)), np.arange(0)):
            for name, cells in zip(names, table.read(names, rows)):
                assert_same(to_rows(cells), [expected[row][name] for row in rows])


def test_several_packs_are_gathered_in_one_step(packs, monkeypatch):
    ds = HDFDataset([table.path for table, _ in packs]).select(columns=["scalar", "vector", "grid", "text"])
    rows = [{name: row[name] for name in ds.column_names} for _, listed in packs for row in listed]
    expected = list(pack(rows).loader(7, True, seed=0))
    monkeypatch.setattr(Runs, "_read_parts", lambda *_: pytest.fail("it read pack by pack"))
    assert_same(list(ds.loader(7, True, seed=0)), expected)


@pytest.mark.parametrize("size", [20_000, 200_000])
def test_large_batches_are_gathered_on_threads(size):
    block = np.random.default_rng(0).integers(256, size=(5_000_000 // size, size), dtype=np.uint8)
    order = np.random.default_rng(1).permutation(len(block))
    assert_same(pack({"x": block}, "train/", shard_size="1MB")[order]["x"], block[order])


@pytest.mark.parametrize("is_told", [True, False], ids=["told by Linux", "by looking"])
def test_a_pack_of_a_glob_that_is_written_into_gives_no_values(is_told, monkeypatch):
    if not is_told:
        monkeypatch.setattr(maps.sys, "platform", "darwin")
    for number in range(3):
        pack({"x": np.full(99, number)}, f"{number}.h5")
    ds = HDFDataset("?.h5")
    assert ds[[0, 100, 200]]["x"].tolist() == [0, 1, 2]
    shutil.copyfile("2.h5", "new")
    os.replace("new", "0.h5")
    assert ds[[0, 100, 200]]["x"].tolist() == [0, 1, 2]
    shutil.copyfile("2.h5", "1.h5")
    with pytest.raises(H5pressError, match=r"1\.h5 was changed in place"):
        ds[[0, 100, 200]]
