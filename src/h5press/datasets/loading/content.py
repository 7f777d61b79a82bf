"""What a loader reads, as its ranks compare it and as its state records it."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import filterfalse

from xxhash import xxh3_128

from h5press.datasets.concatenated import combined_digest
from h5press.errors import is_url
from h5press.storage.files import FileRef

_MOST_HASHED_BYTES, _BLOCK_BYTES = 1 << 30, 1 << 20


class Content:
    """`versions` has the digest of each file, or None where it is no pack.

    `parts` are the groups or arrays that are read, and `borrowed` the files that those link to.
    """

    def __init__(
        self, files: Sequence[FileRef], versions: Sequence[str | None], parts: Iterable[str], borrowed: Sequence[str]
    ) -> None:
        self.versions, self.parts = list(versions), list(dict.fromkeys(parts))
        self._files, self._borrowed = files, sorted(filterfalse(is_url, set(borrowed) - {file.path for file in files}))

    @property
    def outline(self) -> str:
        """Costs nothing, and is the same for the copies that the nodes of a job have."""
        return combined_digest(self.versions) or f"{sum(file.identity.size for file in self._files)} bytes"

    @cached_property
    def digest(self) -> str:
        """Plain files are hashed. Where that would take long, their times of modification stand in for them.

        An object counts by its ETag.
        """
        if digest := combined_digest(self.versions):
            return digest
        objects = [file.identity for file, version in zip(self._files, self.versions) if file.is_remote and not version]
        plain = [file for file, version in zip(self._files, self.versions) if not (version or file.is_remote)]
        is_small = sum(file.identity.size for file in plain) <= _MOST_HASHED_BYTES
        hasher = xxh3_128(str(self.versions).encode())
        if objects:
            hasher.update(str(objects).encode())
        for file in plain:
            hasher.update(str((file.identity.size, is_small or file.identity.mtime_ns)).encode())
            for start in range(0, file.identity.size if is_small else 0, _BLOCK_BYTES):
                count = min(_BLOCK_BYTES, file.identity.size - start)
                hasher.update(file.check().raw.pread(count, start))
        hasher.update(str([(found.st_size, found.st_mtime_ns) for found in map(os.stat, self._borrowed)]).encode())
        return hasher.hexdigest()

    @staticmethod
    def advice(versions: Sequence[str | None]) -> str:
        """How to open what a state was saved on."""
        if not any(versions):
            return "A file that is no pack has been written since, or copied without its time of modification."
        short = [version and version[:12] for version in versions]
        return f"Open that version with version={short if short[1:] else short[0]!r}."
