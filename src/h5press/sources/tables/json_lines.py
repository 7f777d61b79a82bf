"""Reads JSON Lines: blocks of flat objects with Arrow, on threads, and all else with Python's `json`."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from xxhash import xxh3_64_intdigest

from h5press.errors import DataError
from h5press.format.nested import PLAIN
from h5press.format.types import MOST_COLUMNS, MOST_NESTING
from h5press.recipe import Recipe
from h5press.sources.base import hash_texts, shown_path
from h5press.sources.media import text_encoding
from h5press.sources.tables.arrow_cells import plain
from h5press.sources.tables.names import find_column
from h5press.sources.tables.reader import Batch, Findings, TableReader, as_floats, block_bytes, in_order
from h5press.sources.tables.text import Lines, blocks_of_rows, has_lone_returns, line_feeds, open_text

_TOO_DEEP = f"it is nested more than {MOST_NESTING} levels deep"
_SAMPLE_LINES, _SAMPLE_BYTES = 100, 64 << 10
_ARROW_TYPES = {"": pa.null(), "str": pa.string(), "bool": pa.bool_(), "int": pa.int64()}
_ARROW_TYPES |= dict.fromkeys(("float int", "float"), pa.float64())
_PYTHON_TYPES = {kind: set(names.split()) for names, kind in _ARROW_TYPES.items()}


def _type_names(cells: Sequence[Any]) -> set[str]:
    return {kind.__name__ for kind in set(map(type, cells))} - {"NoneType"}


def _objects_in(texts: list[str]) -> Sequence[dict[str, Any]] | None:
    """None unless each text is one JSON object. It takes half the time of `json.loads`."""
    try:
        rows, ends = zip(*map(json.JSONDecoder().raw_decode, texts))
    except ValueError, RecursionError:
        return None
    return rows if ends == tuple(map(len, texts)) and set(map(type, rows)) == {dict} else None


class JsonLinesReader(TableReader):
    form = "JSON Lines"

    """A key that a line lacks is None there. An object inside a line stays one value."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._types: dict[str, set[str]] = {}

    def batches(self, path: str, findings: Findings) -> Iterator[Batch]:
        types: dict[str, set[str]] = {}
        for batch in self._batches(path):
            for name, column in batch.columns.items():
                is_arrow = isinstance(column, pa.Array)
                types.setdefault(name, set()).update(_PYTHON_TYPES[column.type] if is_arrow else _type_names(column))
            self._check_width(path, types)
            yield batch
        findings["types"] = {name: sorted(found) for name, found in types.items()}

    def _check_width(self, path: str, names: dict[str, Any]) -> None:
        if len(names.keys() | self._types.keys()) > MOST_COLUMNS:
            raise DataError(f"{shown_path(path)} has more than {MOST_COLUMNS:,} different keys.")

    def _batches(self, path: str) -> Iterator[Batch]:
        done, encoding = 0, text_encoding(self.recipe)
        if encoding == "utf-8-sig":
            blocks = blocks_of_rows(path, 0, block_bytes(0), lambda data: data.rfind(b"\n") + 1)
            for found in in_order(lambda block: block and (self._parse_flat(block) or block), blocks):
                if isinstance(found, Batch):
                    yield found._replace(lines=range(done + 1, (done := done + len(found.lines)) + 1))
                elif found:
                    yield from self._careful(path, lines := Lines.of(found, done))
                    done = lines.number
                else:
                    break
            else:
                return
        with open_text(path, encoding) as file:
            yield from self._careful(path, Lines(islice(file, done, None), done))

    def _parse_flat(self, block: bytes) -> Batch | None:
        """Arrow is told the types of the first lines, and so guesses none, and refuses all else. Then this is None."""
        data, ends = np.frombuffer(block, np.uint8), line_feeds(block)
        lasts = ends - 1 - (data.take(ends - 1) == ord("\r"))
        is_braced = (data.take(np.r_[0, ends[:-1] + 1]) == ord("{")).all() and (data.take(lasts) == ord("}")).all()
        if not is_braced or has_lone_returns(block):
            return None
        sample = block[: ends[min(_SAMPLE_LINES, int(ends.searchsorted(_SAMPLE_BYTES)), len(ends) - 1)]].splitlines()
        if (schema := self._schema_of([line.decode(errors="replace") for line in sample])) is None:
            return None
        try:
            table = pyarrow.json.read_json(
                pa.py_buffer(block),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
            )
            columns = {name: plain(column, "") for name, column in zip(schema.names, table.columns)}
        except pa.ArrowException:
            return None
        if len(table) != len(ends) or not all(map(self._is_exact, columns.values())):
            return None
        hashes = np.fromiter(map(xxh3_64_intdigest, block.splitlines()), np.uint64) if self.hashes_rows else None
        return Batch(range(len(ends)), columns, xxh3_64_intdigest(block), hashes)

    def _schema_of(self, texts: list[str]) -> Any:
        fields = {}
        for name, cells in _columns_of(_objects_in(texts) or ()).items():
            fields[name] = kind = _ARROW_TYPES.get(" ".join(sorted(_type_names(cells))))
            if kind is None or not name.isprintable() or (kind not in (pa.string(), pa.null()) and self._is_text(name)):
                return None
        return pa.schema(fields) if 0 < len(fields) <= MOST_COLUMNS else None

    def _is_exact(self, column: Any) -> bool:
        """A float may have been an integer that it cannot hold, or -0, or one that a transform should get as it is."""
        if column.type != pa.float64():
            return True
        values = column.drop_null().to_numpy()
        is_whole = values == values.round()
        is_doubtful = is_whole if self.is_transformed else np.signbit(values) & (values == 0)
        return bool((np.abs(values) < 2.0**53).all()) and not is_doubtful.any()

    def _careful(self, path: str, lines: Lines) -> Iterator[Batch]:
        filled = ((number, line) for number, line in enumerate(map(str.strip, lines), lines.number + 1) if line)
        for numbers, texts in lines.batched(filled):
            errors: dict[int, str] = {}
            rows = list(_objects_in(texts) or (self._parse(text, at, errors) for at, text in enumerate(texts)))
            self._check_width(path, _keys_in(rows))
            columns = _columns_of(rows)
            nested = [cells for cells in columns.values() if not {dict, list}.isdisjoint(map(type, cells))]
            for at in _too_deep(nested, texts):
                rows[at], errors[at] = {}, _TOO_DEEP
            columns = _columns_of(rows) if errors else columns
            for name in filter(self._is_text, columns):
                columns[name] = [_as_typed(cell, text, name) for cell, text in zip(columns[name], texts)]
            hashes = hash_texts(texts)
            yield Batch(numbers, columns, xxh3_64_intdigest(hashes.tobytes()), hashes, errors)

    def adopt(self, path: str, findings: Findings) -> None:
        earlier, own = set(self._types), set(findings["types"])
        if earlier and own and 2 * len(earlier & own) <= min(len(earlier), len(own)):
            raise DataError(
                f"{shown_path(path)} has other keys than the files before it, such as {min(own - earlier)!r}, so they "
                "are not one table. Name the files of one with a glob."
            )
        self._check_width(path, findings["types"])
        for name, found in findings["types"].items():
            self._types.setdefault(name, set()).update(found)

    def _is_text(self, name: str) -> bool:
        meanings = (self.recipe.columns or {}).items()
        return any(kind == "text" and find_column(wanted, [name]) for wanted, kind in meanings)

    @staticmethod
    def _parse(text: str, position: int, errors: dict[int, str]) -> dict[str, Any]:
        try:
            row = json.loads(text)
            if isinstance(row, dict):
                return row
            cause = f"it is a JSON {type(row).__name__}"
        except RecursionError:
            errors[position] = _TOO_DEEP
            return {}
        except ValueError as error:
            cause = f"it is not valid JSON ({str(error).replace(': line 1 ', ': ').partition(' (char ')[0]})"
        errors[position] = f"{cause}. JSON Lines has one {{...}} object on each line, and nothing else"
        return {}

    def settle(self) -> None:
        self.names = list(self._types)
        floats = {name for name, types in self._types.items() if types - {"int"} == {"float"}}
        self.kinds = {name: self.meaning(name) or ("float" if name in floats else "json") for name in self.names}

    def finish(self, name: str, column: Any, rows: slice) -> Any:
        return as_floats(name, column[rows]) if self.kinds[name] == "float" else column[rows]


def _keys_in(rows: Sequence[dict[str, Any]]) -> dict[str, None]:
    return {name: None for keys in dict.fromkeys(map(tuple, rows)) for name in keys}


def _columns_of(rows: Sequence[dict[str, Any]]) -> dict[str, Sequence[Any]]:
    return {name: list(map(dict.get, rows, repeat(name))) for name in _keys_in(rows)}


def _too_deep(columns: list[Sequence[Any]], texts: list[str]) -> Iterator[int]:
    for at, text in enumerate(texts if columns else ()):
        level = [cells[at] for cells in columns] if text.count("[") + text.count("{") > MOST_NESTING else []
        for _ in range(MOST_NESTING + 1 if level else 0):
            parts = (node.values() if type(node) is dict else node for node in level if type(node) in (dict, list))
            level = [node for part in parts if not PLAIN.issuperset(map(type, part)) for node in part]
        if level:
            yield at


def _as_typed(cell: Any, line: str, name: str) -> str | None:
    """1.10 is not 1.1."""
    if type(cell) is float:
        cell = json.loads(line, parse_float=str, parse_constant=str)[name]
    return cell if cell is None or type(cell) is str else json.dumps(cell, ensure_ascii=False)
