"""Drops the rows that `unique` and `exclude` ask to, afresh in each run.

A version records the inputs and hashes of the rows that it has dropped. So the next run evaluates one of them again
only if it is to come back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from h5press.errors import DataError, RecipeError
from h5press.format.runs import Runs, flatten
from h5press.format.streams import windows
from h5press.format.table import Table
from h5press.format.value_hashes import value_digests
from h5press.packing.pieces import Coverage
from h5press.packing.plan.exclusions import unique_column
from h5press.recipe import suggest
from h5press.sources.base import identities_of
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array
from h5press.storage.hashes import lookup

if TYPE_CHECKING:
    from h5press.packing.job import Job

DROPPED = np.dtype([("fingerprint", "<u8"), ("value", "<u8", 2)])


def dropped_in(table: Table | None) -> Array:
    return np.frombuffer((table and table.record("dropped")) or b"", DROPPED)


@dataclass
class Sifted:
    """`inputs` has that of each dropped row, and `record` its hashes. `compared` says what they are the hashes of."""

    inputs: Array
    record: Array
    compared: str = ""
    repeats: int = 0
    excluded: int = 0


NOTHING_SIFTED = Sifted(np.zeros(0, np.int64), np.zeros(0, DROPPED))


def _among(hashes: Array, ordered: Array) -> Array:
    found = np.zeros(len(hashes), bool)
    for rows in windows(len(hashes) * bool(len(ordered))):
        own = hashes[rows.start : rows.stop]
        order = np.argsort(own)  # a search in order stays in the cache
        found[rows.start + order] = ordered.take(ordered.searchsorted(own[order]), mode="clip") == own[order]
    return found


def _repeats(digests: Array, rank: Callable[[Array], Array]) -> Array:
    """Those that are not the first of their value by `rank`. Zero is no value."""
    ordered = np.sort(digests[0])
    twice = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    del ordered
    found = np.flatnonzero(_among(digests[0], twice[twice != 0]))
    found = found[np.argsort(rank(found), kind="stable")]
    found = found[np.argsort(digests[0][found], kind="stable")]
    values = digests[:, found]
    repeats: Array = found[1:][(values[:, 1:] == values[:, :-1]).all(axis=0)]
    return repeats


class Sieve:
    """`returning` are the inputs that must be evaluated again. Only if there are none may `apply` be called.

    `is_reused` says of each input whether its rows are the previous version's, and so lack those that were dropped.
    """

    def __init__(self, job: Job, rows: Runs, covers: Coverage, keys: list[str] | None, is_reused: Array) -> None:
        self._job, self._rows, self._covers = job, rows, covers
        self._ends, count = np.cumsum(covers.rows_each()), rows.length
        name = self._column()
        self._compared = f"{name} {rows.schema.columns[name].type.dtype}" if name else ""
        before, earlier = self._dropped_before(is_reused)
        digests = np.zeros((2, (count + len(before)) * bool(name)), np.uint64)
        is_out = np.zeros(count + len(before), bool)
        if name:
            value_digests(rows, name, range(count), digests[:, :count])
            if job.previous and job.previous.manifest.get("compared") == self._compared:
                digests[:, count:] = before["value"].T
            is_out = _among(digests[0], job.exclusions.values)
        if len(job.exclusions.keys):
            by_key = self._excluded_inputs(keys)
            is_out |= np.r_[np.repeat(by_key, covers.rows_each()), by_key[earlier]]
        self._excluded = int(is_out.sum())

        def rank(at: Array) -> Array:
            """One that was dropped before comes after the rows that its input still has."""
            inputs: Array = earlier[at[at >= count] - count]
            return np.concatenate([2 * at[at < count], 2 * self._ends[inputs] - 1])

        if name:
            excluded = digests[0, is_out]
            digests[0, is_out] = 0
            repeats = _repeats(digests, rank)
            digests[0, is_out] = excluded
            is_out[repeats] = True
        self.returning = np.unique(earlier[~is_out[count:]])
        self._dropped = np.flatnonzero(is_out[:count])
        self._inputs = np.r_[self._ends.searchsorted(self._dropped, "right"), earlier[is_out[count:]]]
        self._values = digests[:, is_out].T if name else 0

    def _column(self) -> str | None:
        names, job = list(self._rows.schema.columns), self._job
        if (wanted := unique_column(job.recipe)) is None:
            return None
        if (name := find_column(wanted, names)) is None:
            raise RecipeError(f"`unique` names {wanted!r}, which the evaluated rows lack.{suggest(wanted, names)}")
        job.exclusions.check_comparable(name, self._rows.schema.columns[name].type, job.source.classes.get(name))
        return name

    def _dropped_before(self, is_reused: Array) -> tuple[Array, Array]:
        """Their record, and their inputs, in order."""
        before, ledger = dropped_in(self._job.previous if is_reused.any() else None), self._covers.ledger
        inputs = np.zeros(0, np.int64) if ledger is None else lookup(ledger["fingerprint"], before["fingerprint"])
        known = np.flatnonzero((inputs >= 0) & is_reused[inputs])
        order = np.argsort(inputs[known], kind="stable")
        known = known[order]
        return before[known], inputs[known]

    def _excluded_inputs(self, keys: list[str] | None) -> Array:
        job, counts = self._job, self._covers.rows_each()
        if keys is None:
            raise RecipeError("`exclude` lists keys, and these rows have none. Name their column with `key`.")
        if not job.source.rows_follow_keys or (job.pipeline.batch_transform and counts.max() > 1):
            raise RecipeError("`exclude` lists keys, which rows lose where `batch_transform` reorders or drops some.")
        found = _among(identities_of(keys), job.exclusions.keys)
        if not found.any():
            job.note(f"No key in `exclude` is among the source's, which look like {keys[0]!r}.")
        return found

    def apply(self) -> tuple[Runs, Coverage, Sifted]:
        rows, covers, dropped = self._rows, self._covers, self._dropped
        record = np.zeros(len(self._inputs) * (covers.ledger is not None), DROPPED)
        if covers.ledger is not None:
            record["fingerprint"], record["value"] = covers.ledger["fingerprint"][self._inputs], self._values
        sifted = Sifted(self._inputs, record, self._compared, len(self._inputs) - self._excluded, self._excluded)
        if len(dropped) == rows.length:
            raise DataError("`unique` and `exclude` drop every row: there is nothing to pack.")
        if len(dropped):
            starts, stops = np.r_[0, dropped + 1], np.r_[dropped, rows.length]
            rows = Runs(*flatten([rows], np.c_[0 * starts, starts, stops - starts]), rows.schema)
            covers.counts = covers.rows_each() - np.bincount(self._inputs[: len(dropped)], minlength=len(covers.inputs))
            if covers.ledger is not None:
                covers.ledger["rows"] = covers.counts
        return rows, covers, sifted
