"""A pack's metadata: named strings of bytes under `/_h5press`, each with its own checksum."""

import json
from typing import Any

import h5py
import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import FileError, NewerFormatError
from h5press.format.schema import FORMAT_VERSION, RESERVED
from h5press.storage.files import Array, FileRef, hdf5_errors

VERSION_ATTRIBUTE = "h5press_format"

LEDGER = np.dtype([("key", "<u8"), ("stamp", "<u8"), ("fingerprint", "<u8"), ("rows", "<i8")])
"""One entry for each input: hashes of its key, of its files' status and of its content, and the rows that it gave."""

# HDF5 1.8 structures carry checksums, so damaged metadata is an error and not a wrong offset. h5dump 1.10 reads them.
FILE_OPTIONS = {"libver": ("v108", "v108"), "track_order": True}


def are_bad(ledger: Array) -> Array:
    """A bad input has no fingerprint, so each run tries it again. Its stamp tells whether it has changed."""
    found: Array = (ledger["fingerprint"] == 0) & (ledger["rows"] == 0)
    return found


def are_same_inputs(before: Array | None, after: Array) -> bool:
    if before is None or not np.array_equal(before["fingerprint"], after["fingerprint"]):
        return False
    return np.array_equal(before["stamp"][is_bad := are_bad(before)], after["stamp"][is_bad])


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def write_record(file: h5py.File, name: str, data: bytes) -> None:
    """Records are datasets, or attributes in the padded layout, where the root may hold no group."""
    holder, array = file[RESERVED], np.frombuffer(data, np.uint8)
    if isinstance(holder, h5py.Dataset):
        holder.attrs[name] = array
    else:
        holder.pop(name, None)
        holder.create_dataset(name, data=array, track_times=False)
    holder.attrs[f"{name}.xxh3"] = np.uint64(xxh3_64_intdigest(data))


def is_pack(ref: FileRef) -> bool:
    """Raises for a format that this release does not know."""
    with hdf5_errors(ref.path):
        file = ref.open().h5
        version = file.attrs.get(VERSION_ATTRIBUTE)
        if version is None:
            if RESERVED in file:
                raise FileError(f"{ref.path} is an unfinished or damaged pack: it has no format version.")
            return False
        if not np.array_equal(version, FORMAT_VERSION):
            raise NewerFormatError(
                f"{ref.path} has format version {version}, and this h5press reads version {FORMAT_VERSION}. "
                "Upgrade h5press."
            )
        return True


def record_names(ref: FileRef) -> list[str]:
    with hdf5_errors(ref.path):
        return [name.removesuffix(".xxh3") for name in ref.open().h5[RESERVED].attrs if name.endswith(".xxh3")]


def read_record(ref: FileRef, name: str) -> bytes | None:
    with hdf5_errors(f"{ref.path}: the record {name!r}"):
        holder = ref.check().h5[RESERVED]
        if f"{name}.xxh3" not in holder.attrs:
            return None
        stored = holder.attrs[name] if isinstance(holder, h5py.Dataset) else holder[name]
        data = bytes(stored[()].tobytes()) if stored.nbytes <= ref.identity.size else b""
        if xxh3_64_intdigest(data) != holder.attrs[f"{name}.xxh3"]:
            raise FileError(f"{ref.path} is damaged: its record {name!r} fails its checksum. Pack it again.")
    return data
