"""Opens any file of rows as the right kind of table."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from h5press.errors import FileError
from h5press.format.foreign import ForeignTable
from h5press.format.records import is_pack, read_record
from h5press.format.table import Pack, Table
from h5press.storage.files import FileRef, StrPath, shared_ref
from h5press.storage.publish import kept_versions


def open_table(file: FileRef, key: str | None = None, only: Sequence[str] | None = None) -> Table:
    """`key` names a group or dataset inside the file. `only` leaves out a foreign file's other datasets."""
    if key is not None or not is_pack(file):
        return ForeignTable(file, key or "/", {}, only)
    schema = read_record(file, "schema")
    if schema is None:
        raise FileError(f"{file.path} is damaged: it has no schema. Pack it again.")
    manifest = json.loads(schema)
    return ForeignTable(file, "/", manifest) if manifest["layout"] == "padded" else Pack(file, manifest)


def open_pack(path: StrPath | FileRef) -> Table:
    file = path if isinstance(path, FileRef) else FileRef.to(path)
    if not is_pack(file):
        raise FileError(f"{file.path} was not written by h5press, so it has no checksums or versions.")
    return open_table(file)


def pick_version(digests: Sequence[str | None], wanted: str, path: StrPath) -> int:
    """The position of the first digest that starts with `wanted`."""
    for position, digest in enumerate(digests):
        if len(wanted) >= 4 and (digest or "").startswith(wanted.lower()):
            return position
    listed = ", ".join(dict.fromkeys(digest[:12] for digest in digests if digest)) or "none"
    raise FileError(f"{path} has no version {wanted!r} (give four or more characters). It has: {listed}.")


def find_version(path: StrPath, digest: str) -> FileRef:
    """The current or a kept version whose digest starts with `digest`."""
    current, tables = FileRef.to(path), []
    for kept in [Path(current.path), *kept_versions(Path(current.path))]:
        with suppress(OSError):  # damaged, or pruned just now
            tables.append(open_pack(shared_ref(current.path, FileRef.to(kept).identity)))
    return tables[pick_version([table.digest for table in tables], digest, path)].file
