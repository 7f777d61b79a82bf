"""Recomputes a pack's checksums."""

import os
from dataclasses import dataclass
from typing import Any

from h5press.errors import FileError
from h5press.format.damage import Damage, find_damage
from h5press.format.opening import open_pack
from h5press.storage.files import StrPath
from h5press.words import counted


@dataclass
class Verification:
    """`damage` names each column and range of rows that may be wrong. The result is true only if there is none."""

    path: str
    digest: str | None
    rows: int
    damage: list[Damage]

    @property
    def ok(self) -> bool:
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"{self.path} is whole: {counted(self.rows, 'row')}, digest {self.digest}"
        return "\n  ".join([f"{self.path} fails verification:", *map(str, self.damage)])

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "ok": self.ok, "damage": [found._asdict() for found in self.damage]}


def verify(path: StrPath) -> Verification:
    """Reads a whole pack and compares it with its checksums. A file that cannot be opened as a pack is not ok."""
    try:
        table = open_pack(path)
    except FileError as error:
        return Verification(os.fspath(path), None, 0, [Damage(None, 0, 0, str(error))])
    return Verification(os.fspath(path), table.digest, table.schema.length, find_damage(table))
