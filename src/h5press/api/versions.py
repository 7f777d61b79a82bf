"""The versions that updates have kept: list them, pin one, or go back to one."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from h5press.errors import FileError, RecipeError
from h5press.format.damage import find_damage
from h5press.format.folder.history import commit, require_conditions, until_it_wins, with_current
from h5press.format.opening import open_pack
from h5press.storage.files import FileRef, StrPath, anchor_in, beside, kept_versions, pick_version, without_version
from h5press.storage.index import REPAIR, VERSIONS, Index, is_folder_pack, read_index
from h5press.storage.locks import locked
from h5press.storage.publish import keep_version, kept_link, pin_marker, sync
from h5press.storage.remote.urls import Place, Url, real_place
from h5press.storage.scratch import folder_for


@dataclass
class Version:
    """`digest` is None for a file that cannot be opened."""

    path: str
    digest: str | None
    created: str
    rows: int
    bytes: int
    current: bool
    pinned: bool


def _describe(file: Place, shown: str, current: bool, pinned: bool) -> Version:
    try:
        table = open_pack(str(file))
    except FileError, FileNotFoundError:
        return Version(
            shown,
            None,
            "unreadable",
            0,
            os.path.getsize(str(file)) if os.path.exists(str(file)) else 0,
            current,
            pinned,
        )
    return Version(shown, table.digest, table.manifest["created"], table.length, table.stored_bytes, current, pinned)


class _Kept(NamedTuple):
    """`rank` counts from the version that was first published last."""

    version: Version
    file: Place
    rank: int


class _FileHistory:
    """Earlier versions are hard links, numbered in a hidden folder."""

    def __init__(self, output: Path) -> None:
        self.output = self.lock = output

    def kept(self) -> list[_Kept]:
        link = kept_link(self.output)
        found = [
            _Kept(
                _describe(file, str(self.output if file == link else file), file == link, pin_marker(file).exists()),
                file,
                rank,
            )
            for rank, file in enumerate(kept_versions(self.output))
        ]
        return (
            found if link else [_Kept(_describe(self.output, str(self.output), True, False), self.output, -1), *found]
        )

    def pin(self, chosen: _Kept, pinned: bool) -> None:
        marker = pin_marker(keep_version(self.output) if chosen.version.current else Path(str(chosen.file)))
        if pinned:
            marker.touch()
        else:
            marker.unlink(missing_ok=True)

    def restore(self, chosen: _Kept) -> None:
        keep_version(self.output)
        incoming = beside(self.output, "versions") / "incoming"
        incoming.unlink(missing_ok=True)
        os.link(str(chosen.file), incoming)
        os.replace(incoming, self.output)
        sync(self.output.parent)


class _ObjectHistory:
    """One file in a bucket has no earlier versions."""

    def __init__(self, output: Url) -> None:
        self.output, self.lock = output, anchor_in(folder_for(str(output)))

    def kept(self) -> list[_Kept]:
        return [_Kept(_describe(self.output, str(self.output), True, False), self.output, 0)]

    def pin(self, *_: object) -> None:
        raise RecipeError(f"{self.output} is one file, of which a bucket keeps no versions. Pack it as a folder.")

    restore = pin


class _FolderHistory:
    def __init__(self, output: Place) -> None:
        self.output, self.lock = output, anchor_in(folder_for(str(output)) if isinstance(output, Url) else output)

    def _commit(self, index: Index) -> Index:
        if isinstance(self.output, Url):
            if not self.output.can_be_listed:
                raise RecipeError(f"{self.output} can only be read. Name the pack in its bucket.")
            require_conditions(self.output)
        return commit(self.output, index)

    def kept(self) -> list[_Kept]:
        self._index, found = read_index(self.output), []
        for rank, entry in enumerate(self._index.versions):
            file, is_current = self.output / VERSIONS / entry.file, entry.file == self._index.current
            shown = str(self.output) if is_current else f"{self.output}@{entry.digest[:12]}"
            found.append(_Kept(_describe(file, shown, is_current, entry.pinned), file, rank))
        return found

    def pin(self, chosen: _Kept, pinned: bool) -> None:
        entries = list(self._index.versions)
        entries[chosen.rank] = entries[chosen.rank]._replace(pinned=pinned)
        self._index = self._commit(self._index._replace(versions=tuple(entries)))

    def restore(self, chosen: _Kept) -> None:
        self._commit(with_current(self._index, self._index.versions[chosen.rank]))


_History = _FileHistory | _ObjectHistory | _FolderHistory


def _history(path: StrPath) -> _History:
    output = real_place(without_version(path)[0])
    if is_folder_pack(output):
        return _FolderHistory(output)
    FileRef.to(str(output))  # which says why it is no pack
    return _ObjectHistory(output) if isinstance(output, Url) else _FileHistory(output)


def _current_first(history: _History) -> list[_Kept]:
    return sorted(history.kept(), key=lambda kept: not kept.version.current)


def _named(found: list[_Kept], digest: str, path: StrPath) -> _Kept:
    return found[pick_version([kept.version.digest for kept in found], digest, path)]


def versions(path: StrPath) -> list[Version]:
    """The current version, then the kept ones from the newest."""
    return [kept.version for kept in _current_first(_history(path))]


@until_it_wins
def pin(path: StrPath, version: str | None = None, pinned: bool = True) -> Version:
    """Saves a version, by default the current one, from pruning. `pinned=False` releases it."""
    history, version = _history(path), version or without_version(path)[1]
    with locked(history.lock):
        found = _current_first(history)
        chosen = _named(found, version, path) if version else found[0]
        # A repair or a compaction publishes the same rows again, and the pin may be on the earlier of the two.
        alike = [kept for kept in found if kept.version.pinned and kept.version.digest == chosen.version.digest]
        for kept in [chosen] if pinned else alike:
            history.pin(kept, pinned)
        return replace(chosen.version, pinned=pinned)


@until_it_wins
def rollback(path: StrPath, version: str | None = None) -> Version:
    """Makes a kept version current again, by default the one before. The version that it replaces is kept."""
    history, version = _history(path), version or without_version(path)[1]
    with locked(history.lock):
        current, *kept = _current_first(history)
        older = [other for other in kept if other.version.digest and other.rank > current.rank]
        # A version can be published again with the same rows under new fingerprints, and that is no step back.
        older = [other for other in older if other.version.digest != current.version.digest] or older
        if not version and not older:
            hint = "To go to a later one, give its digest." if kept else "Only updates keep versions."
            raise FileError(f"{path} has no earlier version. {hint}")
        chosen = _named([*kept, current], version, path) if version else older[0]
        if damage := find_damage(open_pack(str(chosen.file))):
            short, cause = (chosen.version.digest or "")[:12], str(damage[0]).removesuffix(f" {REPAIR}")
            raise FileError(f"Version {short} of {path} is damaged, so nothing was changed: {cause}")
        if not chosen.version.current:
            history.restore(chosen)
        return versions(path)[0]
