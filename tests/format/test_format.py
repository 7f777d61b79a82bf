"""The written format: its specification, other programs, and the files of released versions."""

import ast
import hashlib
import json
import re
import subprocess

import h5py
import numpy as np
import pytest
from format_samples import FOLDER_AFTER, FOLDER_BEFORE, PIXELS, PLAIN, ROWS, SOUND, VOLUME
from helpers import ROOT, assert_same, pack, program
from xxhash import xxh3_128_digest

import h5press

SPECIFICATION = (ROOT / "docs/format.md").read_text("utf-8")
DATA = ROOT / "tests/data/format-1"
DIGESTS = json.loads((DATA / "digests.json").read_text())


@pytest.fixture
def by_the_page():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", SPECIFICATION, re.S)), names)
    return names


def test_a_file_is_read_by_the_specification_with_h5py_alone(by_the_page):
    rows = [{**row, "large": np.full(700_000, number)} for number, row in enumerate(ROWS)]
    digest = pack(rows).digest
    with h5py.File("out.h5") as file:
        assert by_the_page["digest"](file) == file.attrs["digest"] == digest
        columns = {column["name"]: column for column in by_the_page["read_schema"](file)["columns"]}
        for name in ("numpy", "ragged", "str", "maybe array", "large"):
            assert_same(
                [by_the_page["read_cell"](file, columns[name], row) for row in range(3)], [row[name] for row in rows]
            )


def test_the_test_vectors():
    vectors = re.findall(r"^\| `(\[.*\])` \| `([0-9a-f]{64})` \|$", SPECIFICATION, re.M)
    assert len(vectors) == 3
    for rows, digest in vectors:
        assert pack(ast.literal_eval(rows)).digest == digest


def test_the_test_vectors_of_folder_packs():
    vectors = re.findall(r"^\| Rows `(\[.*\])` \| `([0-9a-f]{64})` \|$", SPECIFICATION, re.M)
    assert len(vectors) == 2
    for rows, digest in vectors:
        assert pack(eval(rows), "out/").digest == digest
    texts = [("é" * 600).encode(), b"", b"b" * 2000]
    streams = b"\1\0\1", np.array([0, 1200, 1200, 3200]).tobytes(), b"", b"".join(map(xxh3_128_digest, texts))
    parts = b"a", b"str[?]", *(stream and xxh3_128_digest(stream) for stream in streams)
    framed = b"".join(len(part).to_bytes(8, "little") + part for part in parts)
    assert hashlib.sha256(b"h5press folder 1" + (3).to_bytes(8, "little") + framed).hexdigest() == vectors[1][1]


def test_the_folder_pack_of_format_1_has_its_values_and_is_read_with_h5py_alone(by_the_page):
    earlier = h5press.versions(DATA / "folder")[1]
    assert earlier.pinned and h5press.verify(earlier.path).ok
    assert_same(list(h5press.HDFDataset(earlier.path)), FOLDER_BEFORE)
    assert_same(list(h5press.HDFDataset(DATA / "folder")), FOLDER_AFTER)
    for name in ("id", "large", "str", "maybe array"):
        found = list(by_the_page["read_column"](DATA / "folder", name))
        np.testing.assert_equal(found, [row[name] for row in FOLDER_AFTER])


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_h5dump_reads_it(compression):
    pack(ROWS, compression=compression)
    dumped = subprocess.run([program("h5dump"), "out.h5"], check=True, capture_output=True, text=True)
    assert "0.5, 1.5, 2.5" in dumped.stdout and not dumped.stderr


@pytest.mark.parametrize("name", DIGESTS)
def test_files_of_format_1_are_whole(name):
    result = h5press.verify(DATA / name)
    assert result.ok and result.digest == DIGESTS[name]


def test_files_of_format_1_have_their_values():
    for name, rows in (
        ("columns.h5", ROWS),
        ("zstd.h5", PLAIN),
        ("padded.h5", PLAIN),
        ("volumes.h5", [{"raw": VOLUME, "label": VOLUME[0]}]),
    ):
        assert_same(list(h5press.HDFDataset(DATA / name)), rows)
    media = h5press.HDFDataset(DATA / "media.h5", cast="to_numpy_src")
    assert_same([media[0, "image"], media[0, "audio"]], [PIXELS.transpose(2, 0, 1), SOUND[None]])
    assert (media.classes, media.user_attrs) == (["cat"], {"a": (1, 2)})
    dense, palette, listed = h5press.HDFDataset(DATA / "pil.h5")[0]
    assert (
        (np.array(dense) == PIXELS).all()
        and (np.array(palette.convert("RGB")) == PIXELS).all()
        and listed.tolist() == [1, 2]
    )
