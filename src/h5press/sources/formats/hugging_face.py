"""Hugging Face datasets, live or saved with `save_to_disk`, as the Arrow tables that they are."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from h5press.errors import DataError
from h5press.sources.base import shown_path
from h5press.sources.formats.listed import Tree
from h5press.sources.listing import folder_of
from h5press.sources.tables.features import class_names, features_in, media_kinds

_BATCH_ROWS = 256


def saved_files(tree: Tree) -> dict[str, dict[str, Any]]:
    """Each with its split. Other Arrow files there are caches."""
    states = [path for path in tree.ending(".json") if path.rpartition("/")[2] == "state.json"] * bool(
        tree.ending(".arrow")
    )
    try:
        folders = {
            path: json.loads(tree.text(path))["splits"]
            for path in tree.ending(".json")
            if path.endswith("dataset_dict.json") and states
        }
        splits = {f"{folder_of(path)}{split}/state.json": split for path, own in folders.items() for split in own}
        if len(folders or states) > 1:
            raise DataError(f"{shown_path(tree.root)} holds several saved datasets. Pack one of them.")
        return {
            tree.full(folder_of(state) + file["filename"]): {"split": splits[state]} if splits else {}
            for state in splits or states
            for file in json.loads(tree.text(state))["_data_files"]
        }
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        raise DataError(f"{shown_path(tree.root)} is not as save_to_disk leaves it: {error!r}.") from None


def stated_classes(datasets: Mapping[str, Any]) -> dict[str, list[str]]:
    first, *others = (class_names(features_in(dataset.features.arrow_schema)) for dataset in datasets.values())
    if any(other != first for other in others):
        raise DataError(
            f"The splits {', '.join(datasets)} name their classes differently. Cast them to one ClassLabel."
        )
    return first


def holds_files(dataset: Any) -> bool:
    """Unless a format or a transform of its own says what its rows are."""
    is_plain = dataset.format["type"] is None and set(dataset.format["columns"] or ()) == set(dataset.column_names)
    return is_plain and bool(media_kinds(features_in(dataset.features.arrow_schema)))


def as_stream(datasets: Mapping[str, Any], has_splits: bool) -> Any:
    first = next(iter(datasets.values()))
    schema = first.features.arrow_schema
    if odd := [split for split, dataset in datasets.items() if dataset.features != first.features]:
        raise DataError(f"The split {odd[0]!r} has other features than the first. Cast them alike, or pack them apart.")
    adds_split = has_splits and "split" not in schema.names
    whole = schema.append(pa.field("split", pa.string())) if adds_split else schema

    def batches() -> Iterator[Any]:
        for split, dataset in datasets.items():
            for table in dataset.with_format("arrow").iter(_BATCH_ROWS):
                table = table.select(schema.names).combine_chunks()
                table = table.append_column("split", pa.repeat(str(split), len(table))) if adds_split else table
                yield from table.cast(whole).to_batches()

    return pa.RecordBatchReader.from_batches(whole, batches())
