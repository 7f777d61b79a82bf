"""What Hugging Face says of a table's columns, in the metadata of its Arrow schema."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

_MASKS = {"mask", "masks", "segmentation", "segmentation_mask", "annotation", "label"}
_KINDS = {"Image": "image", "Audio": "audio", "Video": "bytes", "Pdf": "bytes"}


def features_in(schema: Any) -> dict[str, dict[str, Any]]:
    """Those that fit their columns: other tools carry the metadata along when they change a table."""
    with suppress(KeyError, ValueError, AttributeError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            name: feature
            for name, feature in features.items()
            if isinstance(feature, dict) and name in schema.names
            if feature.get("_type") != "ClassLabel" or pa.types.is_integer(schema.field(name).type)
            if feature.get("_type") not in _KINDS or pa.types.is_struct(schema.field(name).type)
        }
    return {}


def class_names(features: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    labelled = (name for name, feature in features.items() if feature.get("_type") == "ClassLabel")
    return {name: list(map(str, features[name]["names"])) for name in labelled}


def media_kinds(features: dict[str, dict[str, Any]]) -> dict[str, str]:
    kinds = {name: _KINDS[feature["_type"]] for name, feature in features.items() if feature.get("_type") in _KINDS}
    has_image = any(kind == "image" and name not in _MASKS for name, kind in kinds.items())
    return {name: "mask" if kind == "image" and name in _MASKS and has_image else kind for name, kind in kinds.items()}


def file_hashes(column: Any) -> list[str | None]:
    """They stand for embedded files in the text of a row."""
    return [cell and f"{xxh3_64_hexdigest(cell['bytes'] or b'')} {cell['path']}" for cell in column.to_pylist()]
