"""The names of tables' files and columns."""

import re
from collections.abc import Sequence

_FORMATS = {"csv": "csv", "tsv": "csv", "parquet": "parquet", "pq": "parquet", "arrow": "arrow"}
_FORMATS |= dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl")
_SUFFIX = re.compile(rf"\.({'|'.join(_FORMATS)})(\.gz|\.zst)?$", re.I)
STRETCH_COLUMNS = ("offset", "duration")


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """A name as the user typed it, in whatever letter case the file has it."""
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().casefold() == wanted.strip().casefold()), None)


def stretch_columns(names: Sequence[str]) -> list[str]:
    """Those that say which part of a recording a row holds: both, or none."""
    found = [column for name in STRETCH_COLUMNS if (column := find_column(name, names))]
    return found if len(found) == len(STRETCH_COLUMNS) else []


def without_table_suffix(path: str) -> str:
    return _SUFFIX.sub("", path)


def table_format(path: str) -> str | None:
    found = _SUFFIX.search(path)
    return found and _FORMATS[found[1].lower()]
