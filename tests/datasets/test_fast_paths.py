"""Every fast path has a plain twin, and both give the same."""

import gc
import io
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from format_samples import ROWS
from helpers import assert_same, pack
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from h5press import H5pressError, HDFDataset
from h5press.datasets.loading import handover
from h5press.format.direct import batch_getter, value_getter
from h5press.format.images import Fit, decode_image
from h5press.format.values import dumps
from h5press.packing.evaluate.usual_rows import UsualRows
from h5press.sources.base import hash_texts
from h5press.sources.tables import row_texts
from h5press.sources.tables.arrow_cells import python_values
from h5press.storage import buffers, contiguous

DIRECT = [
    {
        "int": row,
        "numpy": np.float16(row),
        "zero_d": np.array(row),
        "tensor": torch.full((2, 2), row),
        "large": np.full(9000, row),
        "text": "é\0"[:row],
        "ids": [row] * (1 + 4000 * row),
    }
    for row in range(3)
]


@pytest.mark.parametrize("rows", [DIRECT, ROWS], ids=["direct", "every kind"])
def test_short_cuts_agree_with_cells(rows):
    ds = pack(rows)
    plain, view = HDFDataset("out.h5"), ds._view
    plain._view.direct = None
    assert all(view.short_cuts(value_getter, view.direct)) == (rows is DIRECT)
    assert any(view.short_cuts(batch_getter, view.direct))
    assert_same([ds[row] for row in range(3)], [plain[row] for row in range(3)])
    for size in (2, 3):
        assert_same(list(ds.loader(size)), list(plain.loader(size)))


ODD = [
    None,
    1,
    np.ones(2, "f4"),
    np.ones((1, 2)),
    np.ones(3)[::-1],
    np.ones(2, ">f8"),
    torch.ones(2),
    torch.ones(2, requires_grad=True),
    [1.0],
    object(),
]


@settings(max_examples=80)
@given(
    st.sampled_from([np.zeros(2), torch.zeros(2), 0]),
    st.dictionaries(st.integers(0, 59), st.sampled_from(ODD), max_size=2),
)
def test_usual_rows_agree_with_the_general_way(usual, odd):
    def outcome():
        try:
            return pack(({"x": odd.get(row, usual), "row": row} for row in range(60)), num_workers=0).digest
        except H5pressError as error:
            return str(error).partition(":")[0] in [f"row {row}" for row in (*odd, 1, 2)]

    fast = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(UsualRows, "like", lambda *_: None)
        assert fast and fast == outcome()


def test_usual_rows_take_the_quick_way(monkeypatch):
    counts, read = [], UsualRows.read
    monkeypatch.setattr(
        UsualRows, "read", lambda self, produce, a, b: counts.append(b - a) or read(self, produce, a, b)
    )
    pack(range(5000), transform=lambda row: (np.ones(2), row), num_workers=0)
    assert sum(counts) > 4900


def test_memory_is_recycled_only_when_nothing_refers_to_it():
    def allocate():
        return buffers.empty((17, 1 << 20), np.dtype("u1"))

    first = allocate()
    address, tensor = first.ctypes.data, torch.from_numpy(first.view("i1")[3:].T)[5]
    del first
    second = allocate()
    assert second.ctypes.data != address
    del tensor
    assert allocate().ctypes.data == address


@settings(max_examples=300)
@given(st.booleans(), st.sampled_from(["RGB", "L", "CMYK"]), st.floats(0, 1), st.sampled_from([None, 0, 0xFF, 0xD9]))
def test_the_quick_check_of_a_jpeg_agrees_with_a_full_decode(progressive, mode, share, byte):
    buffer, pixels = io.BytesIO(), np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(buffer, "JPEG", progressive=progressive)
    whole = buffer.getvalue()
    at = int(share * len(whole))
    data = whole[:at] if byte is None else whole[:at] + bytes([byte]) + whole[at + 1 :]

    def passes(size):
        try:
            decode_image(data, "RGB", None, size and Fit(size))
        except H5pressError:
            return False
        return True

    assert passes(1) == passes(None)


NUMBERS = st.integers(0, 100)
ARROW_CELLS = {
    pa.string(): st.text(),
    pa.large_string(): st.none() | st.text(),
    pa.int64(): st.none() | st.integers(-(2**63), 2**63 - 1),
    pa.float64(): st.floats(),
    pa.bool_(): st.booleans(),
    pa.uint8(): NUMBERS,
    pa.float32(): st.none() | NUMBERS,
    pa.list_(pa.float32()): st.lists(NUMBERS),
    pa.large_list(pa.int64()): st.none() | st.lists(NUMBERS),
    pa.list_(pa.uint16(), 2): st.none() | st.lists(NUMBERS, min_size=2, max_size=2),
    pa.list_(pa.int8()): st.lists(st.none() | NUMBERS),
}


@settings(max_examples=300)
@given(st.lists(st.sampled_from(list(ARROW_CELLS)), min_size=1, max_size=4), st.integers(1, 4), st.data())
def test_parquet_cells_and_their_texts_agree_with_going_row_by_row(kinds, count, data):
    given = [data.draw(st.lists(ARROW_CELLS[kind], min_size=count + 1, max_size=count + 1)) for kind in kinds]
    columns = [pa.array(cells, kind)[1:] for cells, kind in zip(given, kinds)]
    hashes, columns = row_texts.row_hashes(columns), list(map(python_values, columns))
    for cells, expected in zip(columns, given):
        for found in (list(cells), [cells[row] for row in range(count)], [*cells[:1], *cells[1:99]]):
            np.testing.assert_equal(
                [cell.tolist() if hasattr(cell, "tolist") else cell for cell in found], expected[1:]
            )
    plain = [dumps(list(row)).decode("latin-1") for row in zip(*columns)]
    assert row_texts.row_texts(columns) == plain and (hashes == hash_texts(plain)).all()
    assert row_texts._texts_by_column(columns) or any(isinstance(cells, list) for cells in columns)


def test_arrow_writes_floats_and_text_as_python_does():
    random = np.random.default_rng(0)
    floats = np.r_[
        random.normal(size=40_000) * 10.0 ** random.integers(-8, 18, 40_000), 10.0 ** np.arange(-9, 23), 0, -0.0
    ]
    texts = [None, "", *(f"a{chr(code)}" for code in (*range(300), 0x2028, 0x1F600))]
    for column in (*(pa.array(floats.round(digits)) for digits in (0, 3, 30)), pa.array([None, 1.0]), pa.array(texts)):
        expected = hash_texts([dumps([cell]).decode("latin-1") for cell in column.to_pylist()])
        assert (row_texts.row_hashes([column]) == expected).all()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"as_tuple": ["ids", "int"]}])
def test_our_collate_fn_gives_the_loaders_batches_with_and_without_its_short_cut(workers, options):
    rows = [{**row, "labels": np.arange(n, dtype="u2"), "maybe": n or None} for n, row in enumerate(DIRECT * 2)]
    ds = pack(rows, ds_kwds=options)
    expected = list(ds.loader(2))
    assert_same(list(torch.utils.data.DataLoader(ds, 2, collate_fn=ds.collate, num_workers=workers)), expected)
    assert_same([ds.collate([ds[row], ds[row + 1]]) for row in (0, 2, 4)], expected)
    ds._view.items = None  # so the rows cannot be built
    assert_same(list(torch.utils.data.DataLoader(ds, 2, collate_fn=ds.collate)), expected)


@pytest.mark.parametrize("step_seconds", [0, 0.002])
def test_threads_read_ahead_only_beside_a_training_step(monkeypatch, step_seconds):
    def read(number):
        clock[0] += 0.002 * (threading.current_thread() is threading.main_thread())
        return number, threading.current_thread() is threading.main_thread()

    clock, found = [0.0], []
    monkeypatch.setattr(handover, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for result in handover.ahead_if_it_pays(read, iter(range(20)), 2, 4):
        clock[0] += step_seconds
        found.append(result)
    assert found == [(number, number < 3 or not step_seconds) for number in range(20)]


@pytest.mark.parametrize("output", ["out.h5", "out/"])
def test_the_disk_is_asked_ahead_from_the_first_cold_batch_on_and_never_when_warm(monkeypatch, output):
    def ranges_asked_for():
        asked.clear()
        batch = next(iter(HDFDataset(output).select(rows).loader(4)))
        assert_same(batch["x"].numpy(), values[rows])
        gc.collect()
        return len(asked)

    values, rows, asked = np.random.default_rng(0).random((400, 20_000)), [70, 390, 150, 290], []
    pack({"x": values}, output, **({"shard_size": "40MB"} if output == "out/" else {})).close()
    monkeypatch.setattr(contiguous, "will_need", lambda *given: asked.append(given))
    ranges_asked_for()
    assert ranges_asked_for() == 0
    before = psutil.Process().io_counters().read_bytes
    for path in Path().rglob("*.h5"):
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    count = ranges_asked_for()
    if psutil.Process().io_counters().read_bytes == before:
        pytest.skip("this file system has no cold cache")
    assert count == 4
