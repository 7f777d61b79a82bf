"""The largest column is moved to its place during the scan. The file is the same as if fill had written it."""

import errno
import os
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from helpers import assert_same, flip_byte, leftovers, pack, update, wait_for
from hypothesis import given, settings
from hypothesis import strategies as st

import h5press
from h5press import H5pressError, LazyArray
from h5press.api import pack as api
from h5press.packing import lead
from h5press.packing.job import Live, open_job

SPOOL = Path(".out.h5.work/spool")


class Rows:
    """`changes` replaces parts of some rows. The row in $BAD raises."""

    def __init__(self, length=100, changes=None):
        self.length, self.changes = length, changes or {}

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        if str(row) == os.getenv("BAD"):
            raise ValueError("bad")
        return {"label": row, "x": np.full(2000 + row % 3, row, np.int32), "y": [row] * 9, **self.changes.get(row, {})}

    def row_fingerprint(self, row):
        return repr(self.changes.get(row))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lead, "_WORTHWHILE_BYTES", 4096)
    monkeypatch.setattr("h5press.packing.dispatch.PIECE_BYTES", 50_000)


def is_first(key):
    return LazyArray("out.h5", key).layout.offset == lead.LEAD_OFFSET


def plain_digest(rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lead.Lead, "add", lambda *_: None)
        return pack(rows, "plain.h5", num_workers=0).digest


def fail_at(row, rows, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(H5pressError, match=f"row {row}"):
        patch.setenv("BAD", str(row))
        pack(rows, num_workers=0, **options)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_largest_column_comes_first_and_the_names_keep_their_order(num_workers):
    ds = pack(Rows(), num_workers=num_workers)
    assert is_first("x/values") and ds.digest == plain_digest(Rows()) and not leftovers()
    with h5py.File("out.h5") as file:
        assert list(file) == ["_h5press", "label", "x", "y"]
        assert_same(file["x/values"][-2000:], Rows()[99]["x"])


def test_the_spool_does_not_keep_what_was_moved():
    fail_at(90, Rows())
    assert sum(path.stat().st_size for path in SPOOL.glob("*.values")) < (SPOOL / "lead.h5").stat().st_size / 5


def test_a_lead_file_that_cannot_be_used_gives_its_room_back(monkeypatch):
    rows = Rows(changes={0: {"x": np.ones(2000, np.int16)}})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(api, "checksum", lambda *_: 1 / 0)
        pack(rows, num_workers=0)
    status = (SPOOL / "lead.h5").stat()
    assert status.st_blocks * 512 < status.st_size / 4
    ds = update(rows, num_workers=0)
    assert ds.summary.reused == 100 and ds.digest == plain_digest(rows)


def test_a_failed_stage_leaves_no_task_running_for_its_retry():
    def stalls(row):
        if row == 1:
            Path("pid").write_text(str(os.getpid()))
            time.sleep(600)
        if row > 1 and wait_for(lambda: Path("pid").exists() and Path("pid").read_text()):
            raise OSError(errno.EIO, "the mount is failing")
        return row

    with open_job(h5press.Recipe(output="out.h5", num_workers=2), Live(range(99), stalls)) as job:
        with pytest.raises(OSError, match="failing"):
            api.scan(job)
        assert not psutil.pid_exists(int(Path("pid").read_text()))


CHANGES = [
    {"label": 0.5},
    {"x": None},
    {"x": np.ones(5, np.int32)},
    {"x": np.ones(2000, np.int64)},
    {"x": np.ones(2000, np.float32)},
    {"y": [1] * 30_000},
]
changes = st.dictionaries(st.integers(0, 39), st.sampled_from(CHANGES), max_size=2)
stops = st.one_of(st.integers(1, 39), st.sampled_from(["fill", "checksum", "write_attributes"]))


@settings(max_examples=60)
@given(st.lists(st.tuples(changes, stops), max_size=2), changes, st.sampled_from([None, "lz4"]))
def test_failed_runs_and_changes_between_them_give_a_clean_packs_rows(failed, last, compression):
    for changed, stop in failed:
        if isinstance(stop, int):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("BAD", str(stop))
                patch.setattr(api, "write_attributes", lambda *_: 1 / 0)  # in case that row is reused
                with pytest.raises((H5pressError, ZeroDivisionError)):
                    pack(Rows(40, changed), num_workers=0)
        else:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(api, stop, lambda *_: 1 / 0)
                pack(Rows(40, changed), num_workers=0)
    ds = pack(Rows(40, last), num_workers=0, compression=compression)
    assert ds.digest == plain_digest(Rows(40, last)) and h5press.verify("out.h5").ok and not leftovers()


@pytest.mark.parametrize("stage", ["scan", "checksum"])
def test_a_resumed_run_carries_on_in_the_same_file(stage, monkeypatch):
    if stage == "scan":
        fail_at(70, Rows())
    else:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(api, stage, lambda *_: 1 / 0)
            pack(Rows())
    os.link(SPOOL / "lead.h5", "before")
    ds = update(Rows(), num_workers=0)
    assert os.path.samefile("before", "out.h5") and ds.digest == plain_digest(Rows())
    assert ds.summary.reused == (70 if stage == "scan" else 100)


def test_damage_to_what_was_moved_is_evaluated_again():
    fail_at(70, Rows())
    flip_byte(SPOOL / "lead.h5", 300_000)
    ds = update(Rows(), num_workers=0)
    assert 50 < ds.summary.reused < 70 and ds.digest == plain_digest(Rows())
