"""Edits, crashes, rebuilds, pins, rollbacks and a second pack with `unique`, in any order
against a plain list of rows and against a clean pack."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import leftovers, pack, update
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import h5press
from h5press import SKIP, HDFDataset
from h5press.format.opening import open_pack
from h5press.packing import stages
from h5press.packing.write import compaction


def rows_for(value, factor):
    number = None if value == 0 else value * factor / 2 if value == 5 else value * factor
    row = {"x": number, "t": [1] * value, "large": np.full(900 * (1 + value // 6), value, np.int16)}
    return [] if value == 3 else [row] * (1 + value % 2)


def scaled(row, factor):
    if os.getenv("CRASH_AT") == row["path"]:
        raise OSError(5, "the disk hiccuped")
    rows = rows_for(row["array"].item(), factor)
    return iter(rows) if rows else SKIP


def listed(batch):
    return {name: list(column) for name, column in batch.items()}


def plain(rows):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in rows]


class Rebuilds(RuleBasedStateMachine):
    """`values` is the source. `published` has the rows of each digest, and `current` the digest that must be current."""

    names = st.sampled_from([f"{letter}.npy" for letter in "abcdefgh"])
    keeps = st.sampled_from([None, 0, 1, "1d"])

    @initialize(
        shard_size=st.sampled_from([None, 3000, 9000, 100_000]), values=st.dictionaries(names, st.integers(0, 6))
    )
    def start(self, shard_size, values):
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.source, self.output, self.shard_size = self.folder / "source", self.folder / "out", shard_size
        self.source.mkdir()
        self.factor, self.values, self.published, self.current, self.pinned = 1, {}, {}, None, set()
        for name, value in {**values, "z.npy": 1}.items():
            self.add_or_edit(name, value)

    def options(self):
        transform = {"transform": scaled, "transform_args": {"factor": self.factor}}
        return {**transform, "max_shrink": 1, "num_workers": 0, "shard_size": self.shard_size}

    @rule(name=names, value=st.integers(0, 6))
    def add_or_edit(self, name, value):
        np.save(self.source / name, value)
        self.values[name] = value

    @rule(name=names)
    def delete(self, name):
        (self.source / name).unlink(missing_ok=True)
        self.values.pop(name, None)

    @rule(old=names, new=names)
    def rename(self, old, new):
        if old in self.values:
            (self.source / old).rename(self.source / new)
            self.values[new] = self.values.pop(old)

    @rule(factor=st.integers(1, 2))
    def change_the_transform(self, factor):
        self.factor = factor

    def update(self, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compaction, "_MANY_SMALL", 3)
            with update(self.source, self.output, **self.options(), **options) as ds:
                self.current = ds.digest
        rows = [row for name in sorted(self.values) for row in rows_for(self.values[name], self.factor)]
        assert self.published.setdefault(self.current, plain(rows)) == plain(rows)

    @rule(where=st.one_of(names, st.sampled_from(["infer", "checksum", "attributes"])))
    def crash(self, where):
        def fail(*_):
            raise OSError(5, "the disk hiccuped")

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CRASH_AT", where) if "." in where else patch.setattr(stages, where, fail)
            try:
                self.update()
            except OSError as error:
                assert "hiccuped" in str(error)

    @rule(compression=st.sampled_from([None, None, "lz4"]), keep=keeps)
    def rebuild(self, compression, keep):
        self.update(compression=compression, keep=keep)
        clean = pack(self.source, self.folder / "clean", **self.options())
        assert self.current == clean.digest and h5press.verify(self.output).ok and not leftovers(self.folder)
        if self.shard_size:
            versions = [open_pack(path) for path in self.output.glob("versions/*.h5")]
            assert len(versions) == len(h5press.versions(self.output)) and not leftovers(self.output)
            assert {shard.name for version in versions for shard in version.shards} == set(
                os.listdir(self.output / "shards")
            )
            assert keep != 0 or not open_pack(self.output).has_removed_rows

    @precondition(lambda self: self.current)
    @rule(batch_size=st.sampled_from([None, 2]), unique=st.sampled_from(["t", "t", "large", None]))
    def follow_with_a_second_pack(self, batch_size, unique):
        options = {
            "select": ["t", "large"],
            "unique": unique,
            "max_shrink": 1,
            "num_workers": 0,
            "shard_size": self.shard_size,
        }
        options |= {"batch_transform": listed, "batch_size": batch_size} if batch_size else {}
        rows = [{"t": row["t"], "large": row["large"]} for row in self.published[self.current]]
        with update(self.output, self.folder / "second", **options) as ds:
            assert plain(ds) == [row for at, row in enumerate(rows) if not unique or row not in rows[:at]]
            assert ds.digest == pack(self.output, self.folder / "clean second", **options).digest
        assert update(self.output, self.folder / "second", **options).summary.evaluated == 0

    @precondition(lambda self: self.current)
    @rule()
    def pin(self):
        self.pinned.add(h5press.pin(self.output).digest)

    @precondition(lambda self: self.current and len(h5press.versions(self.output)) > 1)
    @rule()
    def roll_back(self):
        self.current = h5press.versions(self.output)[-1].digest
        h5press.rollback(self.output, self.current)

    @invariant()
    def every_kept_version_has_its_rows(self):
        digests = [version.digest for version in h5press.versions(self.output)] if self.current else [None]
        assert digests[0] == self.current and self.pinned <= set(digests)
        for digest in filter(None, set(digests)):
            with HDFDataset(self.output, version=digest) as ds:
                assert plain(ds) == self.published[digest]


TestRebuilds = Rebuilds.TestCase
TestRebuilds.settings = settings(max_examples=12, stateful_step_count=30)
