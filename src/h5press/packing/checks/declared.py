"""The checks that a recipe lists, or without any the one for NaNs that were not there before."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import h5press
from h5press.errors import CheckError, FileError, RecipeError, is_machine_fault
from h5press.format.cells import Cells
from h5press.format.nested import has_nan
from h5press.format.padded import row_blocks
from h5press.format.statistics import has_range
from h5press.format.table import Table
from h5press.format.types import NESTED, as_numbers
from h5press.packing.job import Job
from h5press.packing.provenance import as_recorded
from h5press.recipe import MASK, suggest
from h5press.sources import code
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array
from h5press.words import counted

_EXAMPLES, _MOST_NEW_NANS = 5, 0.01


class _Version(NamedTuple):
    table: Table
    statistics: dict[str, dict[str, Any]]
    locate: Callable[[int], str]

    def columns(self, given: str | list[str] | None) -> list[str]:
        known = list(self.table.schema.columns)
        names = known if given is None else [given] if isinstance(given, str) else given
        columns = []
        for name in names:
            if (column := find_column(name, known)) is None:
                raise RecipeError(f"`checks` names {name!r}, which the rows lack.{suggest(name, known)}")
            columns.append(column)
        return columns

    def rows_where(self, name: str, test: Callable[[Cells], Array]) -> tuple[int, str]:
        """How many they are, and some of them."""
        count, examples = 0, list[int]()
        for rows in row_blocks(self.table.schema.columns[name]):
            found = np.flatnonzero(test(self.table.read([name], rows)[0]))
            count, examples = count + len(found), [*examples, *(found[:_EXAMPLES] + rows.start).tolist()][:_EXAMPLES]
        return count, "".join(f"\n    {self.locate(row)}" for row in examples)


def _any_value(test: Callable[[Array], Array]) -> Callable[[Cells], Array]:
    def of_rows(cells: Cells) -> Array:
        before = np.r_[0, np.cumsum(test(as_numbers(cells.values, cells.type.dtype)))]
        return (np.diff(before[cells.offsets()]) > 0) & cells.mask()

    return of_rows


def _nested_nans(cells: Cells) -> Array:
    return np.array([bool(data) and has_nan(data) for data in cells.blobs()], bool)


def _no_nans(version: _Version, given: Any) -> Iterator[str]:
    for name in version.columns(given):
        kind = version.table.schema.columns[name].type
        is_uncounted = kind == NESTED or "complex" in kind.dtype
        if is_uncounted or version.statistics[name].get("nans"):
            count, examples = version.rows_where(name, _nested_nans if kind == NESTED else _any_value(np.isnan))
            if count:
                yield f"{name!r} has NaN in {counted(count, 'row')}, such as:{examples}"


def _no_missing(version: _Version, given: Any) -> Iterator[str]:
    for name in version.columns(given):
        if version.table.schema.columns[name].missing:
            count, examples = version.rows_where(name, lambda cells: ~cells.mask())
            yield f"{name!r} is None in {counted(count, 'row')}, such as:{examples}"


def _min_rows(version: _Version, least: float) -> Iterator[str]:
    if version.table.length < least:
        yield f"it has {counted(version.table.length, 'row')}, and not {least:,}"


def _min_class_share(version: _Version, least: float) -> Iterator[str]:
    found = {name: version.statistics.get(name, {}).get("counts") for name in version.table.classes}
    by_column = {name: counts for name, counts in found.items() if counts}
    if not by_column:
        raise RecipeError("`min_class_share` needs a column with one class a row. Give one the kind `class`.")
    for name, counts in by_column.items():
        total = max(1, sum(counts.values()))
        if rare := [f"{label} ({count / total:.2%})" for label, count in counts.items() if count < least * total]:
            listed = ", ".join(rare[:_EXAMPLES])
            yield f"{name!r} has {counted(len(rare), 'class')} with less than {least:.2%} of the rows: {listed}"


def _range(version: _Version, bounds: dict[str, Any]) -> Iterator[str]:
    for name, (low, high) in zip(version.columns(list(bounds)), bounds.values()):
        if not has_range(version.table.schema.columns[name]):
            raise RecipeError(f"`range` needs numbers, and {name!r} holds {version.table.schema.columns[name].label}.")
        found, low, high = version.statistics[name], -np.inf if low is None else low, np.inf if high is None else high
        if found.get("nans") or not low <= found.get("min", low) <= found.get("max", high) <= high:
            count, examples = version.rows_where(name, _any_value(lambda x: ~((x >= low) & (x <= high))))  # noqa: B023
            if count:
                yield f"{name!r} is not within {low} and {high} in {counted(count, 'row')}, such as:{examples}"


_BUILT_IN: dict[str, Callable[[_Version, Any], Iterator[str]]] = {
    "no_nans": _no_nans,
    "no_missing": _no_missing,
    "min_rows": _min_rows,
    "min_class_share": _min_class_share,
    "range": _range,
}


def _failures(job: Job, version: _Version, previous: Table | None) -> Iterator[str]:
    for check in job.recipe.checks or ():
        if isinstance(check, dict):
            for name, given in check.items():
                yield from (f"{name}: {cause}" for cause in _BUILT_IN[name](version, given))
            continue
        if job.only_looks:
            continue
        datasets = [table and h5press.HDFDataset.of_table(table) for table in (version.table, previous)]
        try:
            if job.check_functions[check](*datasets) is False:
                yield f"{as_recorded(job, check)}: it returned False"
        except Exception as error:
            if is_machine_fault(error):
                raise
            yield f"{as_recorded(job, check)}: {code.describe_error(error)}\n{code.user_traceback(error)}".rstrip()


def _run(job: Job, version: _Version, previous: Table | None) -> None:
    if failures := list(_failures(job, version, previous)):
        raise CheckError("\n  ".join([f"{len(failures)} of the checks failed:", *failures]))


def check_unpublished(job: Job, draft: Table, locate: Callable[[int], str], new_rows: int) -> None:
    version, previous = _Version(draft, draft.json_record("statistics"), locate), job.previous
    _run(job, version, previous)
    if job.recipe.checks is not None or previous is None:
        return
    try:
        before = previous.json_record("statistics", {})
    except FileError:  # damage to the previous version must not stop its repair
        return
    # Where nothing was reused, the rows that are really new are at least those that it has grown by.
    new_rows = draft.length - previous.length if new_rows >= draft.length > previous.length else new_rows
    for name, found in version.statistics.items():
        if not found.get("nans") or before.get(name, {}).get("nans") != 0:
            continue
        count, examples = version.rows_where(name, _any_value(np.isnan))
        if count > _MOST_NEW_NANS * new_rows:
            raise CheckError(
                f"{name!r} had no NaN, and now has it in {count:,} of {counted(max(count, new_rows), 'new row')}, "
                f"such as:{examples}\nTo allow that, add to the recipe (or pass as --checks):\nchecks: []"
            )


def check_published(job: Job, current: Table) -> None:
    """Where nothing has changed but the checks. Bounds of a column that is named like a secret are not recorded."""
    recorded = as_recorded(job, job.recipe.checks)
    if recorded and (recorded != current.manifest.get("checks") or MASK in str(recorded)):
        _run(job, _Version(current, current.json_record("statistics"), "row {}".format), None)
