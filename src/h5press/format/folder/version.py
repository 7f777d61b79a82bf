"""A version of a folder pack: a file of records, which lists shards and runs of rows in them."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from h5press.errors import FileError, RecipeError, is_url
from h5press.format.records import is_pack, read_record, to_json
from h5press.format.runs import Runs
from h5press.format.schema import Schema
from h5press.format.table import Pack, Table
from h5press.storage.files import FileRef, Identity, hdf5_errors, shared_ref
from h5press.storage.index import FILE_NAME, REPAIR, SHARDS, pack_path
from h5press.storage.remote.buckets import Status
from h5press.storage.remote.urls import Place, place

FOLDER_LAYOUT = "folder"


class Shard(Pack):
    """A pack that is opened only when it is read, and must then be the one that is described.

    `storage` is a fingerprint of the options that it was written with, and is empty for work that is only to be copied.
    `stamp` is its time of modification when it was last known to be whole, or in a bucket stands for its ETag.
    `headers` are places in it where HDF5's metadata is likely to be, besides its two ends.
    """

    def __init__(
        self,
        folder: str,
        name: str,
        rows: int,
        size: int,
        digest: str,
        nbytes: int,
        storage: str,
        stamp: int,
        headers: Sequence[int] = (),
    ) -> None:
        self.path, self.name = f"{folder}/{name}", name
        self._rows, self._size, self._digest = rows, size, digest
        self.nbytes, self.storage, self.stamp, self.headers = nbytes, storage, stamp, list(headers)
        self._arrays, self._decoded_shapes = {}, {}

    @staticmethod
    def written(path: Path, schema: Schema, digest: str, storage: str) -> Shard:
        status = path.stat()
        described = schema.length, status.st_size, digest, schema.nbytes, storage, status.st_mtime_ns
        shard = Shard(str(path.parent), path.name, *described)
        shard.schema = schema
        return shard

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "rows": self._rows,
            "size": self._size,
            "digest": self._digest,
            "nbytes": self.nbytes,
            "storage": self.storage,
            "stamp": self.stamp,
            "headers": self.headers,
        }

    def __getstate__(self) -> dict[str, Any]:
        """Another host may number the file differently."""
        return {
            **{k: v for k, v in vars(self).items() if k not in ("_opened", "file")},
            "_arrays": {},
            "_decoded_shapes": {},
        }

    @property
    def length(self) -> int:
        return self._rows

    @property
    def stored_bytes(self) -> int:
        return self._size

    @property
    def digest(self) -> str:
        return self._digest

    @cached_property
    def _opened(self) -> tuple[FileRef, dict[str, Any]]:
        try:
            file = shared_ref(self.path, Identity(0, self._size, 0)) if is_url(self.path) else FileRef.to(self.path)
        except FileNotFoundError:
            raise FileError(f"The shard {self.path} is missing. {REPAIR}") from None
        file.headers = self.headers
        if (size := file.identity.size) != self._size:
            raise FileError(
                f"The shard {self.path} has {size:,} bytes, not {self._size:,}: it is truncated, or is another file. "
                f"{REPAIR}"
            )
        with hdf5_errors(self.path):
            manifest = json.loads((read_record(file, "schema") if is_pack(file) else None) or b"{}")
            if manifest.get("digest") != self._digest:
                raise FileError(f"The shard {self.path} has been swapped for another file. {REPAIR}")
        return file, manifest

    @cached_property
    def file(self) -> FileRef:  # type: ignore[override]
        return self._opened[0]

    @cached_property
    def manifest(self) -> dict[str, Any]:  # type: ignore[override]
        return self._opened[1]

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema.from_json(self.manifest, self.path)

    @property
    def damage_marker(self) -> Place:
        return place(self.path).with_suffix(".damaged")

    def is_as_listed(self, listed: Mapping[str, Status]) -> bool:
        status = listed.get(self.name)
        return status is not None and status.tag == self.stamp and self.damage_marker.name not in listed

    def mark_damaged(self) -> None:
        """For the next update, which trusts a shard that looks as it did. A reader may have no right to write."""
        with suppress(OSError, RecipeError):
            self.damage_marker.touch()


def is_version(file: FileRef) -> bool:
    """Whether a path that was opened has led to a version of a folder pack."""
    return pack_path(file.path) != file.path


def listed_shards(version: FileRef) -> list[Shard]:
    folder = os.path.join(os.path.dirname(os.path.dirname(version.path)), SHARDS)
    shards = [Shard(folder, **fields) for fields in json.loads(read_record(version, "shards") or b"[]")]
    if not shards or not all(FILE_NAME.fullmatch(shard.name) for shard in shards):
        raise FileError(f"{version.path} is damaged: it names no shards, or files outside the pack. {REPAIR}")
    return shards


def version_records(rows: Runs, shards: list[Shard]) -> dict[str, bytes]:
    return {"shards": to_json([shard.to_json() for shard in shards]), "runs": rows.runs.astype("<i8").tobytes()}


class FolderPack(Runs, Table):
    def __init__(self, file: FileRef, manifest: dict[str, Any]) -> None:
        Table.__init__(self, file, manifest)
        self.path, self.shards = os.path.dirname(os.path.dirname(file.path)), listed_shards(file)
        self._lock = file.open().raw  # which saves the version from pruning, however many shards are opened after it
        runs = np.frombuffer(read_record(file, "runs") or b"", "<i8").reshape(-1, 3)
        Runs.__init__(self, self.shards, runs, Schema.from_json(manifest, self.path))
        lengths = np.array([shard.length for shard in self.shards])
        is_in_bounds = len(runs) and runs.min() >= 0 and runs[:, 0].max() < len(lengths)
        if (
            not is_in_bounds
            or (runs[:, 1] + runs[:, 2] > lengths[runs[:, 0]]).any()
            or self.length != manifest["length"]
        ):
            raise FileError(f"{file.path} is damaged: its runs do not fit its shards. {REPAIR}")

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderPack, (self.file, self.manifest)

    @property
    def stored_bytes(self) -> int:
        return self.file.identity.size + sum(shard.stored_bytes for shard in self.shards)

    @property
    def has_removed_rows(self) -> bool:
        return sum(shard.length for shard in self.shards) > self.length
