"""The columns that a parsed table gives its pack: chosen, spelled as in the recipe, converted and numbered."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from h5press.errors import RecipeError
from h5press.recipe import suggest
from h5press.sources.base import hash_texts
from h5press.sources.classes import number_labels
from h5press.sources.tables.keys import labels_in, several_labels_in
from h5press.sources.tables.names import find_column
from h5press.sources.tables.parsed import File, ParsedTable
from h5press.storage.files import Array
from h5press.words import counted

CLASS_KINDS = ("class", "classes")
ALL = slice(None)
MIX = np.uint64(1_000_003)


class TableColumns:
    """`sources` maps each column of the pack to the file's. `from_paths` has the columns that each path stands for."""

    def __init__(self, parsed: ParsedTable, from_paths: dict[str, dict[str, Any]], where: str) -> None:
        self.parsed, self._from_paths, reader, recipe = parsed, from_paths, parsed.reader, parsed.reader.recipe
        self.meanings: dict[str, str] = dict(recipe.columns or {})
        stored = self._stored_classes()
        reader.settle()
        own = [name for name in reader.names if name not in reader.unwanted]
        self.names = own + [name for name in next(iter(from_paths.values())) if find_column(name, own) is None]
        spelling = {}
        for wanted in filter(None, [recipe.key, *(recipe.select or ()), *self.meanings]):
            found = find_column(wanted, self.names)
            if found is None:
                raise RecipeError(f"{where} has no column {wanted!r}.{suggest(wanted, self.names)}")
            spelling[found] = wanted
        chosen = [find_column(name, self.names) or name for name in recipe.select] if recipe.select else self.names
        self.sources = {spelling.get(name, name): name for name in chosen}
        self.classes: dict[str, list[str]] = {}
        self.notes: list[str] = []
        self._numbers: dict[str, dict[str, int]] = {}
        for name, kind in self.meanings.items():
            if kind in CLASS_KINDS:
                self._number_classes(name, stored.get(name))

    def _stored_classes(self) -> dict[str, list[str]]:
        """A column whose classes the files name is a class column, unless the recipe says otherwise."""
        stored, reader = {}, self.parsed.reader
        for name, classes in reader.stored_classes.items():
            spelled = find_column(name, list(self.meanings)) or find_column(name, reader.recipe.select or [name])
            if spelled and self.meanings.setdefault(spelled, "class") in CLASS_KINDS:
                stored[spelled] = classes
        return stored

    def _labels(self, path: str, file: File, name: str) -> dict[str, int]:
        if name not in file.labels:
            counts: Counter[str] = Counter()
            for number in self.parsed.numbers[path]:
                read = several_labels_in if self.meanings[name] == "classes" else labels_in
                labels, codes, *_ = read(self.as_read(number, name))
                for label, count in zip(labels, np.bincount(codes).tolist()):
                    counts[label] += count
            file.labels[name] = dict(counts)
        return file.labels[name]

    def _number_classes(self, name: str, stored: list[str] | None) -> None:
        counts: Counter[str] = Counter()
        for path, file in self.parsed.files.items():
            counts.update(self._labels(path, file, name))
        found = counts.keys() - {""}
        self.classes[name], self._numbers[name] = number_labels(found, self.parsed.reader.recipe, name, stored)
        for label in sorted(found - self._numbers[name].keys()):
            self.notes.append(
                f"{name!r} is {label} in {counted(counts[label], 'row')}. That means no class, so it becomes None."
            )

    def _constant(self, number: int, source: str, rows: slice) -> Any:
        count = len(range(self.parsed.counts[number])[rows])
        return pa.repeat(self._from_paths[self.parsed.paths[number]].get(source), count)

    def as_read(self, number: int, wanted: str) -> Any:
        """A batch's cells as its file has them."""
        source = find_column(wanted, self.names) or wanted
        column = self.parsed.column(number, source)
        return self._constant(number, source, ALL) if column is None else self.parsed.reader.as_read(column, ALL)

    def converted(self, number: int, source: str, held: Any, rows: slice) -> Any:
        """`held` is what the parsed table has of that column."""
        return self._constant(number, source, rows) if held is None else self.parsed.reader.finish(source, held, rows)

    def finished(self, number: int, name: str, held: Any, rows: slice = ALL) -> Any:
        column = self.converted(number, self.sources[name], held, rows)
        return self._numbered(name, column) if name in self._numbers else column

    def _numbered(self, name: str, column: Any) -> Any:
        if self.meanings[name] == "classes":
            labels, codes, counts = several_labels_in(column)
            numbers = np.array([self._numbers[name].get(label, -1) for label in labels], np.int64)[codes]
            edges = np.r_[0, np.cumsum(numbers >= 0)][np.r_[0, np.cumsum(counts)]]
            return pa.LargeListArray.from_arrays(edges, numbers[numbers >= 0])
        labels, codes = labels_in(column)
        return pa.array(list(map(self._numbers[name].get, labels)), pa.int64()).take(codes)

    def row_facts(self, path: str, hashes: Array) -> Array:
        """Adds to a file's hashes what else its rows depend on: its path's columns, and their classes' numbers."""
        facts = hashes + hash_texts([repr(self._from_paths[path])]) if self._from_paths[path] else hashes
        for name in self._numbers if len(facts) else ():
            found = [self._numbered(name, self.as_read(number, name)) for number in self.parsed.numbers[path]]
            if self.meanings[name] == "classes":
                facts = facts * MIX + hash_texts(list(map(str, pa.concat_arrays(found).to_pylist())))
                continue
            facts = facts * MIX + (pa.concat_arrays(found).fill_null(-1).to_numpy() + 1).astype(np.uint64)
        return facts

    def file_facts(self, path: str) -> str:
        """The same for all of a file, without reading it."""
        labels = self.parsed.files[path].labels
        used = {name: sorted((label, own.get(label)) for label in labels[name]) for name, own in self._numbers.items()}
        return ascii((self._from_paths[path], used))
