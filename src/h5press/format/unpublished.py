"""A version that is about to be published, as a table that readers take."""

from typing import Any, cast

from h5press.format.runs import Runs, flatten, whole_runs
from h5press.format.table import Pack, Table


class Unpublished(Runs, Table):
    def __init__(self, rows: Pack | Runs, manifest: dict[str, Any], records: dict[str, bytes], path: str) -> None:
        parts, runs = flatten([rows], whole_runs([rows]))
        Table.__init__(self, cast(Pack, parts[0]).file, manifest)
        Runs.__init__(self, parts, runs, rows.schema)
        self.path, self._records = path, records

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpublished, (Runs(self.parts, self.runs, self.schema), self.manifest, self._records, self.path)

    def record(self, name: str) -> bytes | None:
        return self._records.get(name)

    @property
    def has_keys(self) -> bool:
        return "keys" in self._records
