"""The records that make a filled file a pack."""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import h5py

import h5press
from h5press.format.records import VERSION_ATTRIBUTE, to_json, write_record
from h5press.format.schema import FORMAT_VERSION, Column, Schema
from h5press.format.types import ENCODED_LEAVES
from h5press.format.writing.skeleton import Style
from h5press.storage.files import Array

_OPENING = ("schema", "classes", "blocks", "shards", "runs")


def new_manifest(schema: Schema, digest: str, style: Style) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "digest": digest,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        **dict.fromkeys(("source", "source_kind", "transform", "commit"), ""),
        "writer": f"h5press {h5press.__version__}",
        "compression": style.recipe.compression or "",
        "layout": style.recipe.layout,
        "volumes": bool(style.volumes),
        **schema.to_json(),
    }


def size_records(schema: Schema, measure: Callable[[Column], Array]) -> dict[str, bytes]:
    """The decoded shapes of images and audio."""
    columns = enumerate(schema.columns.values())
    return {f"sizes.{at}": measure(column).tobytes() for at, column in columns if column.type.leaf in ENCODED_LEAVES}


def write_metadata(file: h5py.File, manifest: dict[str, Any], records: Mapping[str, bytes]) -> None:
    """What opening needs is written last, where a reader of an object finds it with one request."""
    for name, data in sorted({"schema": to_json(manifest), **records}.items(), key=lambda pair: pair[0] in _OPENING):
        write_record(file, name, data)
    file.attrs["length"] = manifest["length"]
    for name in ("digest", "created", "source", "transform", "commit"):
        file.attrs[name] = manifest[name].encode(errors="replace").decode()
    file.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
