"""Damage to a folder pack is an error that names the file, and the next update repairs it."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import Keyed, assert_same, files_in, flip_byte, update

import h5press
from h5press import H5pressError, HDFDataset
from h5press.packing import stages
from h5press.packing.plan import planning
from h5press.storage.index import _checksum

ROWS = Keyed({"id": n, "x": np.full(2000, n, np.int16), "text": f"row {n}"} for n in range(40))


@pytest.fixture
def shards(monkeypatch):
    """Four of ten rows each, in order. The spot check is off, since it would come upon the damage by chance."""
    monkeypatch.setattr(planning, "first_difference", lambda *_: None)
    update(ROWS, "train/").close()
    with update(ROWS, "train/", shard_size=41_000, keep=0) as ds:
        paths = [Path(shard.path) for shard in ds._view.packs.first.shards]
    for path in Path("train").rglob("*.h5"):
        assert not path.stat().st_mode & 0o222
        path.chmod(0o644)
    return paths


def rot(path, dataset):
    """As a failing disk does it, with no sign in the file's status."""
    before = os.stat(path)
    with h5py.File(path) as file:
        flip_byte(path, file[dataset].id.get_offset() + 9)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_repaired(evaluated, rows=ROWS):
    ds = update(rows, "train/")
    assert ds.summary.evaluated == evaluated and ds.summary.changed and h5press.verify("train").ok
    assert_same(list(ds), list(rows))
    assert not update(rows, "train/").summary.changed


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda shards: shards[1].unlink(), "is missing"),
        (lambda shards: os.truncate(shards[1], 5000), "truncated"),
        (lambda shards: shutil.copyfile(shards[2], shards[1]), "swapped"),
        (lambda shards: shards[1].write_bytes(bytes(shards[1].stat().st_size)), "cannot be read as HDF5"),
    ],
)
def test_a_shard_that_is_not_the_one_named(shards, harm, cause):
    harm(shards)
    ds = HDFDataset("train")
    assert ds[0]["id"] == 0
    for read in (lambda: ds[15], lambda: ds[[3, 15]], lambda: list(ds.loader(40, True))):
        with pytest.raises(H5pressError, match=f"{shards[1].name}.*{cause}"):
            read()
    (damage,) = h5press.verify("train").damage
    assert (damage.start, damage.stop) == (10, 20) and shards[1].name in damage.cause
    shards[1].with_suffix(".damaged").unlink()  # the update sees these by itself
    assert_repaired(10)


def test_rot_in_large_cells_is_repaired_once_verify_has_seen_it(shards):
    rot(shards[2], "x")
    assert not update(ROWS, "train/").summary.changed
    assert f"{shards[2].name} is damaged: column 'x'" in str(h5press.verify("train"))
    assert_repaired(10)


def test_rot_in_what_the_digest_reads_is_found_by_the_update(shards):
    rot(shards[2], "text/values")
    assert_repaired(10, Keyed(ROWS[1:]))


def test_rot_is_not_copied(shards):
    rot(shards[2], "x")
    with pytest.raises(H5pressError, match=f"{shards[2].name} is damaged"):
        update(ROWS, "train/", compression="lz4")
    assert_repaired(10)
    rot(shards[0], "x")
    with pytest.raises(H5pressError, match=shards[0].name):
        update("train", "merged.h5")


def test_a_shard_that_is_written_into_under_a_reader_gives_no_values(shards):
    ds = HDFDataset("train")
    assert len(list(ds.loader(40, True))) == 1
    shutil.copyfile(shards[2], shards[1])
    for read in (lambda: ds[15], lambda: ds[[3, 15]], lambda: list(ds.loader(40, True))):
        with pytest.raises(H5pressError, match=f"{shards[1].name} was changed in place"):
            read()


@pytest.mark.parametrize("harm", ["edit", "truncate", "remove", "remove all"])
def test_a_damaged_index_loses_no_version(shards, harm):
    h5press.pin("train")
    first, later = HDFDataset("train").digest, Keyed(ROWS[1:])
    update(later, "train/")
    index = max(Path("train/versions").glob("*.json"))
    text = index.read_text()
    index.unlink()
    for other in Path("train/versions").glob("*.json") if harm == "remove all" else ():
        other.unlink()
    if "remove" not in harm:
        index.write_text(text.replace("true", "false") if harm == "edit" else text[:50])
    left, before = list(Path("train/versions").glob("*.json")), (files_in("train/versions"), files_in("train/shards"))
    cause = f"{max(left).name} is damaged" if left else "has lost its index"
    with pytest.raises(H5pressError, match=cause):
        HDFDataset("train")
    with pytest.raises(H5pressError, match="nothing to pack"):
        update([], "train/")
    assert cause in str(h5press.verify("train")) and (files_in("train/versions"), files_in("train/shards")) == before
    assert "All of them are pinned" in update(later, "train/", keep=0).summary.notes[0]
    assert len(HDFDataset("train")) == 39 and h5press.verify(f"train@{first}").ok


@pytest.mark.parametrize("harm", ["remove", "swap", "flip"])
def test_a_damaged_version_is_made_again_from_the_one_before(shards, harm):
    (older,), later = Path("train/versions").glob("*.h5"), Keyed([*ROWS, {**ROWS[0], "id": 99}])
    update(later, "train/").close()
    (current,) = set(Path("train/versions").glob("*.h5")) - {older}
    current.chmod(0o644)
    if harm == "flip":
        rot(current, "_h5press/runs")
    else:
        current.unlink() if harm == "remove" else shutil.copyfile(older, current)
    with pytest.raises(H5pressError, match=current.name):
        HDFDataset("train")
    before = files_in("train/shards")
    with pytest.raises(H5pressError, match="nothing to pack"):
        update([], "train/")
    assert files_in("train/shards") == before
    assert_repaired(1, later)


def test_a_newer_index_is_left_alone(shards):
    fields = {"format": 2}
    Path("train/versions/00000003.json").write_text(json.dumps({**fields, "xxh3": _checksum(fields)}))
    before = files_in("train/shards"), files_in("train/versions")
    for attempt in (lambda: HDFDataset("train"), lambda: update(ROWS, "train/")):
        with pytest.raises(H5pressError, match=r"format version 2.*Upgrade"):
            attempt()
    assert (files_in("train/shards"), files_in("train/versions")) == before


def test_a_writer_whose_lock_was_lost_starts_again_from_the_others_version(shards, monkeypatch):
    def overtaken(job, checked):
        shutil.copytree("elsewhere", "train", dirs_exist_ok=True)
        monkeypatch.setattr(stages, "attributes", attributes)
        return attributes(job, checked)

    shutil.copytree("train", "elsewhere")
    winner, attributes = update(Keyed(ROWS[2:]), "elsewhere/").digest, stages.attributes
    monkeypatch.setattr(stages, "attributes", overtaken)
    assert update(Keyed(ROWS[1:]), "train/").summary.evaluated == 1
    assert_same(list(HDFDataset("train")), list(ROWS[1:]))
    assert h5press.verify("train").ok and h5press.verify(f"train@{winner}").ok
