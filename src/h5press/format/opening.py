"""Opens any file of rows as the right kind of table."""

import json
from collections.abc import Sequence

from h5press.errors import FileError, RecipeError
from h5press.format.folder.version import FOLDER_LAYOUT, FolderPack, is_version
from h5press.format.foreign import ForeignTable
from h5press.format.records import is_pack, read_record
from h5press.format.table import Pack, Table
from h5press.storage.files import FileRef, StrPath


def open_table(file: FileRef, key: str | None = None, only: Sequence[str] | None = None) -> Table:
    """`key` names a group or dataset inside the file. `only` leaves out a foreign file's other datasets."""
    if key is not None and is_version(file):
        raise RecipeError(f"A folder pack has no groups, so {key!r} cannot be named in its path. Select that column.")
    if key is not None or not is_pack(file):
        return ForeignTable(file, key or "/", {}, only)
    schema = read_record(file, "schema")
    if schema is None:
        raise FileError(f"{file.path} is damaged: it has no schema. Pack it again.")
    manifest = json.loads(schema)
    if manifest["layout"] == FOLDER_LAYOUT:
        return FolderPack(file, manifest)
    return ForeignTable(file, "/", manifest) if manifest["layout"] == "padded" else Pack(file, manifest)


def open_pack(path: StrPath | FileRef) -> Table:
    file = path if isinstance(path, FileRef) else FileRef.to(path)
    if not is_pack(file):
        raise FileError(f"{file.path} was not written by h5press, so it has no checksums or versions.")
    return open_table(file)
