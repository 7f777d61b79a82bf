"""verify catches every change to content, and a reader never crashes, hangs or allocates without bound."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import flip_byte, pack

import h5press
from h5press import H5pressError, HDFDataset, LazyArray
from h5press.format.records import write_record

ROWS = [
    {
        "x": np.full(3, row),
        "text": "é" * row,
        "grid": np.ones((row, 2), "u1"),
        "maybe": row or None,
        "tags": ["a"] * row,
    }
    for row in range(6)
]


def test_damage_is_named_by_column_and_rows():
    pack(
        {
            "fixed": np.zeros((12, 1 << 20), np.uint8),
            "ragged": [np.zeros((1 << 20) + row % 2, np.uint8) for row in range(12)],
        }
    )
    assert h5press.verify("out.h5")
    for key in ("fixed", "ragged/values"):
        flip_byte("out.h5", LazyArray("out.h5", key).layout.offset + (5 << 20))
    result = h5press.verify("out.h5")
    assert not result.ok and [found[:3] for found in result.damage] == [("fixed", 4, 8), ("ragged", 3, 8)]
    assert "column 'fixed', rows 4 to 7" in str(result)


def test_a_newer_format_or_an_unknown_kind_is_refused():
    pack(ROWS).close()
    shutil.copy("out.h5", "kind.h5")
    with h5py.File("out.h5", "r+") as file:
        file.attrs["h5press_format"] = 2
    with h5py.File("kind.h5", "r+") as file:
        schema = json.loads(file["_h5press/schema"][()].tobytes())
        schema["columns"][0]["kind"] = "sparse"
        write_record(file, "schema", json.dumps(schema).encode())
    for name, message in (("out.h5", "format version 2"), ("kind.h5", "unknown kind")):
        with pytest.raises(H5pressError, match=f"{message}.*Upgrade"):
            HDFDataset(name)
        assert not h5press.verify(name).ok


DAMAGE_SCRIPT = """
import os, resource, sys, h5press, torch, psutil
from h5press.api.report import describe
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)

def content(path):
    with h5press.HDFDataset(path) as ds:
        return repr((list(ds), ds[[5, 0]], list(ds.loader(6)), ds.user_attrs, ds.digest, describe(path)["columns"]))

whole, expected, caught = open("out.h5", "rb").read(), content("out.h5"), 0
used = [at for at in range(len(whole)) if any(whole[max(0, at - 7) : at + 1])]
cases = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in used[:: int(sys.argv[1])]]
for number, case in enumerate([*cases, *(whole[:size] for size in range(0, len(whole), 997))]):
    with open(path := f"{number}.h5", "wb") as file:
        file.write(case)
    try:
        intact = content(path) == expected
    except h5press.H5pressError:
        intact = False
    ok = h5press.verify(path).ok
    assert intact or not ok, number
    caught += not ok
    os.remove(path)
print(caught)
"""


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_flipped_bits_and_truncation_anywhere(compression):
    pack(ROWS, compression=compression, user_attrs={"a": 1})
    Path("damage.py").write_text(DAMAGE_SCRIPT)
    done = subprocess.run([sys.executable, "damage.py", "37"], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 130


def test_a_chunk_that_the_index_has_lost_is_not_read_as_zeros():
    pack({"x": np.ones((9, 4096), np.uint8)}, compression="zstd").close()
    stored, corner = Path("out.h5").read_bytes(), np.array([5, 0, 0], "<u8").tobytes()
    flip_byte("out.h5", stored.index(corner, stored.index(b"TREE")) + 1)
    with pytest.raises(H5pressError, match="chunks are missing"):
        HDFDataset("out.h5")[5]
