"""Stops an update that would move a known row to another split, or lose much of one."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import DataError, RecipeError
from h5press.format.cell_hashes import cell_hashes, common_types
from h5press.format.decode import to_rows
from h5press.format.padded import row_blocks
from h5press.format.readable import Readable
from h5press.format.table import Table
from h5press.packing.evaluate.splits import values_as_typed
from h5press.packing.job import Job
from h5press.recipe import Recipe
from h5press.sources.split_names import TRAINING, words_of
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array

_OPTIONS = ("split", "split_by", "key")
_ANEW = "To deal the rows anew, which spoils the validation of trained models, pass --exists overwrite."
_FEWEST_IDS, _LEAST_DISTINCT_SHARE = 5, 0.8  # of a column that identifies its rows
_MOST_SPLITS, _MOST_CORRECTED_COLUMNS = 1000, 200


def splitting_of(recipe: Recipe) -> dict[str, Any]:
    return {name: getattr(recipe, name) for name in _OPTIONS}


def _had(previous: Table, *options: str) -> bool:
    return any(f"`{name}`" in previous.manifest["rule"] for name in options)


def refuse_splitting_by_content(job: Job, previous: Table) -> None:
    """Before any work is done. A pack that does not record its splitting had its files split by their paths."""
    was_by_path = "splitting" not in previous.manifest and _had(previous, "split") and not _had(previous, "split_by")
    if was_by_path and job.source.kind == "folder" and job.pipeline.splits_by_identity and not job.recipe.key:
        raise DataError(
            f"{job.output.name} had its files split by their paths, and they would now be split by their content. "
            f"To keep every file on its side, add to the recipe (or pass as --key):\nkey: path\n{_ANEW}"
        )


class _Sides(NamedTuple):
    """A version, with each row's split as a number among `names`, and its ledger."""

    table: Readable
    numbers: Array
    ledger: Array | None

    @staticmethod
    def of(table: Readable, ledger: Array | None, names: dict[str, int]) -> _Sides | None:
        column = find_column("split", list(table.schema.columns))
        if column is None or table.schema.columns[column].type.leaf != "str":
            return None
        values = (to_rows(table.read([column], rows)[0]) for rows in row_blocks(table.schema.columns[column]))
        numbers = [names.setdefault(str(name), len(names)) for block in values for name in block]
        return _Sides(table, np.array(numbers), ledger)

    def by_input(self, field: str) -> tuple[Array, Array]:
        """That field of each input that gave rows, and the first of them."""
        assert self.ledger is not None
        counts = self.ledger["rows"]
        return self.ledger[field][counts > 0], (np.cumsum(counts) - counts)[counts > 0]


def _matches(old: Array, new: Array) -> tuple[Array, Array]:
    """The positions of the hashes that each side has exactly once."""
    once = []
    for hashes in (old, new):
        values, first, counts = np.unique(hashes, return_index=True, return_counts=True)
        once.append((values[(counts == 1) & (values != 0)], first[(counts == 1) & (values != 0)]))
    _, in_old, in_new = np.intersect1d(once[0][0], once[1][0], True, True)
    return once[0][1][in_old], once[1][1][in_new]


class _Values:
    """Hashes of the cells that a version has in common with another, and of its whole rows."""

    def __init__(self, table: Readable, other: Readable) -> None:
        types = common_types(table, other)
        self._types = {name: found for name, found in types.items() if found and not find_column("split", [name])}
        self._cells = {
            name: cell_hashes(table, name, found) * np.uint64(xxh3_64_intdigest(ascii(name).encode()) | 1)
            for name, found in self._types.items()
        }
        self.rows = sum(self._cells.values(), np.zeros(table.schema.length, np.uint64))

    def candidates(self) -> Iterator[tuple[str, Array]]:
        """What may identify a row: a column, ids first, or all but one. Floats come last, and make no key."""
        floats = [name for name, found in self._types.items() if not found.ndim and "float" in found.dtype]
        for name in sorted(self._cells, key=lambda name: "id" not in words_of(name)):
            if name not in floats:
                yield name, self._cells[name]
        for name, hashes in list(self._cells.items())[: _MOST_CORRECTED_COLUMNS * (len(self._cells) > 1)]:
            others = [other for other in self._cells if other != name]
            yield "" if others[1:] else others[0], self.rows - hashes
        if len(floats) > 1:  # one can be alike by chance
            yield "", self._cells[floats[0]] + self._cells[floats[1]]


class SplitGuard:
    def __init__(self, job: Job, previous: Table, draft: Readable, ledger: Array | None) -> None:
        self._job, self._previous, self._names = job, previous, dict[str, int]()
        self._old = _Sides.of(previous, previous.ledger(), self._names)
        self._new = _Sides.of(draft, ledger, self._names)
        self._before = previous.manifest.get("splitting")
        self._is_same_rule = self._before == splitting_of(job.recipe)

    def check(self) -> None:
        recipe, old, new = self._job.recipe, self._old, self._new
        if old is None or len(self._names) > _MOST_SPLITS:
            return
        if new and recipe.split and _had(self._previous, "split"):
            if (recipe.key or recipe.split_by) and not _had(self._previous, "key", "split_by"):
                if any(self._moves(old, new)):
                    self._job.note("`key` or `split_by` is new, so the rows are dealt to the splits once more.")
            elif refusal := next(self._moves(old, new), None):
                raise DataError(refusal)
        if self._is_same_rule or not (recipe.split or _had(self._previous, "split")):
            self._check_sizes(old, new)

    def _check_sizes(self, old: _Sides, new: _Sides | None) -> None:
        """A share that is dealt row by row shrinks with the whole, but for chance."""
        recipe = self._job.recipe
        if new is None and (recipe.select or self._job.pipeline.user_steps):
            return
        dealt = [] if recipe.split_by else [name for name in self._names if name in (recipe.split or ())]
        training = next((name for name in self._names if name in TRAINING), "train")
        names = [training if name in dealt else name for name in self._names]
        before, after = Counter[str](), Counter[str]()
        for counts, sides in ((before, old), (after, new)):
            for name, count in zip(names, np.bincount(sides.numbers).tolist() if sides else ()):
                counts[name] += count
        if new is None:  # the files of one split are left, whose names then stand for none
            after.update(dict(before.most_common(1)))
        for name, count in before.items():
            if count - after[name] > recipe.max_shrink * count + 1e-9:
                share = np.ceil(100 * (1 - after[name] / count)) / 100
                raise RecipeError(
                    f"The split {name!r} would shrink from {count:,} rows to {after[name]:,}. Is the source whole, and "
                    f"mounted? If the loss is intended, pass max_shrink={share:g} (--max-shrink)."
                )

    def _moves(self, old: _Sides, new: _Sides) -> Iterator[str]:
        job, recipe = self._job, self._job.recipe
        # A batch may be reordered, and then its rows are not those of its inputs.
        follow_inputs = not (self._is_same_rule and job.pipeline.batch_transform)
        if old.ledger is not None and new.ledger is not None and follow_inputs:
            field = "fingerprint" if self._is_same_rule else "key"
            (old_inputs, old_rows), (new_inputs, new_rows) = old.by_input(field), new.by_input(field)
            in_old, in_new = _matches(old_inputs, new_inputs)
            yield from self._refusal(old, new, old_rows[in_old], new_rows[in_new], None)
            if len(in_old) == len(old_inputs) and job.source.kind != "python":
                return
        has_keys = recipe.key or recipe.split_by or job.source.kind == "folder"
        if self._is_same_rule and (has_keys or hasattr(getattr(job.source, "dataset", None), "row_key")):
            return
        before, after = _Values(old.table, new.table), _Values(new.table, old.table)
        yield from self._refusal(old, new, *_matches(before.rows, after.rows), None)
        gone, come = np.isin(before.rows, after.rows, invert=True), np.isin(after.rows, before.rows, invert=True)
        if has_keys or not (gone.any() and come.any()):
            return
        for (name, in_before), (_, in_after) in zip(before.candidates(), after.candidates()):
            shares = [(len(np.unique(side)), len(side)) for side in (in_before, in_after)]
            if all(distinct >= max(_FEWEST_IDS, _LEAST_DISTINCT_SHARE * count) for distinct, count in shares):
                in_old, in_new = _matches(in_before, in_after)
                edited = gone[in_old] & come[in_new]
                # Where values repeat at all, a few new rows have those of dropped ones by chance.
                is_unique = all(distinct == count for distinct, count in shares)
                if is_unique or 2 * edited.sum() >= min(gone.sum(), come.sum()):
                    yield from self._refusal(old, new, in_old[edited], in_new[edited], name)

    def _refusal(self, old: _Sides, new: _Sides, in_old: Array, in_new: Array, column: str | None) -> Iterator[str]:
        """`column` is what edited rows are known by: empty if that is several, and None if they were not edited."""
        moved = np.flatnonzero(old.numbers[in_old] != new.numbers[in_new])
        if len(moved):
            names, row = list(self._names), int(in_new[moved[0]])
            before, after = old.numbers.item(in_old.item(moved[0])), new.numbers.item(row)
            example = f"row {row:,} from {names[before]} to {names[after]}"
            what = "rows" if column is None else "edited rows"
            advice = self._advice(old, column)
            yield f"The update would move {len(moved):,} {what} to another split, such as {example}. {advice}"

    def _advice(self, old: _Sides, column: str | None) -> str:
        recipe = self._job.recipe
        if column is not None:
            name = recipe.text_column or "text" if column == "tokens" and recipe.tokenizer else column
            name = recipe.chat if recipe.chat and column in ("input_ids", "labels") else name
            own = getattr(self._job.source, "column_names", None)
            option = "key" if own and name in ("", *own) else "split_by"
            lead = "Rows with no key are split by their content. To deal them once more, and then hold them, "
            if not name:
                return f"{lead}give them a column of ids, and name it with `{option}`.\n{_ANEW}"
            return f"{lead}add to the recipe:\n{option}: {name}\n{_ANEW}"
        if self._before and not self._is_same_rule:
            now = splitting_of(recipe)
            lines = [f"{name}: {_as_yaml(value)}" for name, value in self._before.items() if value != now[name]]
            return "\n".join(["To keep them, put back in the recipe:", *lines, _ANEW])
        by = recipe.split_by and find_column(recipe.split_by, list(old.table.schema.columns))
        if not by:
            return _ANEW
        values = values_as_typed(old.table.read([by], range(len(old.numbers)))[0], self._previous.classes.get(by))
        listed = {
            name: sorted({value for value, side in zip(values, old.numbers.tolist()) if side == self._names.get(name)})
            for name in recipe.split or ()
            if name != "train"
        }
        return f"To keep them, list the values in the recipe:\nsplit: {_as_yaml(listed)}\n{_ANEW}"


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value, ensure_ascii=False)
