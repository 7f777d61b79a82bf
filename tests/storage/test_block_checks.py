"""A local pack that came from elsewhere is checked block by block, once."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import pack
from torch.utils.data import DataLoader

import h5press
from h5press import H5pressError, HDFDataset, LazyArray, WindowDataset
from h5press.storage import hashes, unchecked

GENERATOR = np.random.default_rng(0)
ROWS = [
    {"x": GENERATOR.integers(256, size=3000, dtype=np.uint8), "tokens": GENERATOR.integers(99, size=1 + row % 50)}
    for row in range(100)
]


def by_loader(path):
    return [(b["x"].tolist(), b["tokens"].tolist()) for b in HDFDataset(path).loader(32, True, seed=0)]


READERS = {
    "loader": by_loader,
    "stock": lambda path: [b["x"].tolist() for b in DataLoader(HDFDataset(path).select(columns="x"), 32)],
    "rows": lambda path: [[v.tolist() for v in ds[row].values()] for ds in [HDFDataset(path)] for row in range(100)],
    "windows": lambda path: [b["input_ids"].tolist() for b in WindowDataset(path, "tokens", 8).loader(32)],
    "array": lambda path: LazyArray(path, "x")[:, 5:].tolist(),
}


def without_block_hashes(path):
    with h5py.File(path, "r+") as file:
        del file["_h5press/blocks"], file["_h5press"].attrs["blocks.xxh3"]


@pytest.mark.parametrize(
    ("name", "options", "readers"),
    [
        ("p.h5", {}, READERS),
        ("p/", {"shard_size": "100KB"}, READERS),
        ("p.h5", {"compression": "lz4"}, READERS),
        ("p/", {"compression": "lz4", "shard_size": "100KB"}, READERS),
        ("released.h5", {}, READERS),
        ("released.h5", {"compression": "lz4"}, ["loader", "windows"]),
        ("p.h5", {"layout": "padded"}, ["loader"]),
    ],
)
def test_no_flipped_bit_is_read_as_a_value(name, options, readers, monkeypatch):
    monkeypatch.setattr(unchecked, "_SMALL_BYTES", 0)
    pack(ROWS, name, **options)
    if name == "released.h5":
        without_block_hashes(name)
    right, generator, refused = {how: READERS[how](name) for how in readers}, np.random.default_rng(1), 0
    for trial in range(25):
        (shutil.copytree if name[-1] == "/" else shutil.copy)(name, copy := f"copy{trial}")
        file = Path(generator.choice(sorted(Path(copy).glob("shards/*")) or [copy]))
        stored = bytearray(file.read_bytes())
        stored[generator.integers(len(stored))] ^= 1 << generator.integers(8)
        file.chmod(0o644)
        file.write_bytes(stored)
        for how in readers:
            try:
                assert READERS[how](copy) == right[how]
            except H5pressError:
                refused += 1
    assert refused >= 15


def test_a_block_is_checked_once_on_a_machine_and_not_at_all_where_it_was_written(monkeypatch):
    hashed, short_hash = [], hashes.short_hash
    pack({"x": GENERATOR.integers(256, size=(200, 100_000), dtype=np.uint8)}, "p.h5")
    monkeypatch.setattr(hashes, "short_hash", lambda data: hashed.append(len(data)) or short_hash(data))

    def bytes_hashed(path, rows=None):
        hashed.clear()
        with HDFDataset(path) as ds:
            list(ds.select(rows).loader(10, True))
        return sum(hashed)

    assert bytes_hashed("p.h5") == 0
    shutil.copy("p.h5", "copy.h5")
    assert 1e6 <= (first := bytes_hashed("copy.h5", range(10))) < 1.2e6
    assert first + bytes_hashed("copy.h5") == 20e6 and bytes_hashed("copy.h5") == 0
    shutil.copy("p.h5", "verified.h5")
    assert h5press.verify("verified.h5").ok and bytes_hashed("verified.h5") == 0
    shutil.rmtree(os.environ["H5PRESS_CACHE"])
    shutil.copy("p.h5", "again.h5")
    assert bytes_hashed("again.h5") == 20e6


def test_a_pack_that_was_stored_anew_by_another_tool_is_no_damage():
    pack(ROWS, "p.h5", compression="gzip")
    with h5py.File("p.h5", "r+") as file:
        x = file.pop("x")[()]
        file.create_dataset("x", data=x, chunks=(7, 3000), compression="gzip", compression_opts=1)
    assert h5press.verify("p.h5").ok and (HDFDataset("p.h5")["x"] == x).all()
