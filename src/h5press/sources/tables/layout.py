"""Which files of a folder make one table, and the columns that their paths stand for."""

import re
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from h5press.errors import DataError
from h5press.sources.split_names import is_plainly_a_split, split_word, words_of
from h5press.sources.tables.names import without_table_suffix

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_VERSIONED = re.compile(r"(^|/)(_delta_log/|metadata/[^/]*\.metadata\.json$)")


def finished_files(where: str, paths: list[str]) -> list[str]:
    """Spark and Hadoop keep their markers and unfinished files under names that start with an underscore."""
    if any(map(_VERSIONED.search, paths)):
        raise DataError(
            f"{where} is a Delta or Iceberg table, whose files also hold deleted rows. Export it as plain Parquet."
        )
    return [path for path in paths if not any(part[0] == "_" and "=" not in part for part in path.split("/"))]


def path_columns(where: str, paths: list[str], is_chosen: bool) -> list[dict[str, Any]]:
    """For each file: its partitions, as in `year=2021/`, and its split. `is_chosen` says that a glob named them."""
    partitions = [dict(part.split("=", 1) for part in path.split("/")[:-1] if "=" in part) for path in paths]
    for path, found in zip(paths, partitions):
        if found.keys() != partitions[0].keys():
            raise DataError(f"{where}: {path} and {paths[0]} are not partitioned alike. Use a glob to pack one table.")
    columns = {unquote(name): _typed([found[name] for found in partitions]) for name in partitions[0]}
    if "split" not in columns and (splits := _splits_of(where, paths, is_chosen)):
        columns["split"] = splits
    return [{name: values[at] for name, values in columns.items()} for at in range(len(paths))]


def _typed(texts: list[str]) -> list[Any]:
    """Months are often written 01, and codes such as 007 are longer."""
    known = [None if text == _NO_VALUE else unquote(text) for text in texts]
    are_numbers = all(text is None or re.fullmatch(r"-?(0?[0-9]|[1-9][0-9]{1,17})", text) for text in known)
    return [int(text) if text is not None and are_numbers else text for text in known]


def _naming_part(path: str) -> str:
    """The path up to the name that has a split in it, without the numbers and hashes that tell shards apart."""
    parts = [part for part in without_table_suffix(path).split("/") if "=" not in part]
    for at, part in enumerate(parts):
        if split_word(part):
            words = words_of(re.sub("[0-9a-f]{8,}", "", part))
            return "/".join(
                [*parts[:at], "_".join(b for a, b in pairwise(["", *words]) if a == "fold" or not b.isdigit())]
            )
    return ""


def _splits_of(where: str, paths: list[str], is_chosen: bool) -> list[Any] | None:
    naming = list(map(_naming_part, paths))
    splits = [split_word(name.rpartition("/")[2]) for name in naming]
    if not all(splits) and (len(set(splits)) > 2 or any(map(is_plainly_a_split, naming))):
        raise DataError(
            f"{where} has splits, and beside them {paths[splits.index(None)]}, which is in none. "
            "Move it away, or name the files with a glob."
        )
    has_split_folder = any(is_plainly_a_split(part) for path in paths for part in path.split("/")[:-1])
    if not all(splits) or (len(set(splits)) < 2 and not has_split_folder):
        return None
    if not is_chosen and len(set(naming)) > len(set(splits)):
        one, other = next((a, b) for a in naming for b in naming if a != b and split_word(a) == split_word(b))
        raise DataError(
            f"{where} holds several tables with splits of their own, such as {paths[naming.index(one)]} and "
            f"{paths[naming.index(other)]}. Name the files of one with a glob."
        )
    return splits
