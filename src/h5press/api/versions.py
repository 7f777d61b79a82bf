"""The versions that updates have kept: list them, pin one, or go back to one."""

import os
from dataclasses import dataclass
from pathlib import Path

from h5press.errors import FileError
from h5press.format.checksums import find_damage
from h5press.format.opening import open_pack
from h5press.storage.files import StrPath, beside, kept_versions, pick_version
from h5press.storage.locks import locked
from h5press.storage.publish import keep_version, kept_link, pin_marker, sync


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


def _describe(path: Path, link: Path | None, current: bool) -> Version:
    pinned, size = link is not None and pin_marker(link).exists(), path.stat().st_size
    try:
        table = open_pack(path)
    except FileError:
        return Version(str(path), None, "unreadable", 0, size, current, pinned)
    return Version(str(path), table.digest, table.manifest["created"], table.schema.length, size, current, pinned)


def versions(path: StrPath) -> list[Version]:
    """The current version, then the kept ones from the newest."""
    output = Path(os.path.realpath(path))
    link = kept_link(output)
    return [
        _describe(output, link, True),
        *(_describe(kept, kept, False) for kept in kept_versions(output) if kept != link),
    ]


def _named(found: list[Version], digest: str, path: StrPath) -> Version:
    return found[pick_version([version.digest for version in found], digest, path)]


def pin(path: StrPath, version: str | None = None, pinned: bool = True) -> Version:
    """Saves a version, by default the current one, from pruning. `pinned=False` releases it."""
    output = Path(os.path.realpath(path))
    with locked(output):
        found = versions(output)
        chosen = _named(found, version, path) if version else found[0]
        marker = pin_marker(keep_version(output) if chosen.current else Path(chosen.path))
        if pinned:
            marker.touch()
        else:
            marker.unlink(missing_ok=True)
        chosen.pinned = pinned
        return chosen


def rollback(path: StrPath, version: str | None = None) -> Version:
    """Makes a kept version current again, by default the one before. The version that it replaces is kept."""
    output = Path(os.path.realpath(path))
    with locked(output):
        current, *kept = versions(output)
        link = kept_link(output)
        older = [other for other in kept if other.digest and (link is None or other.path < str(link))]
        # A version can be published again with the same rows under new fingerprints, and that is no step back.
        older = [other for other in older if other.digest != current.digest] or older
        if not version and not older:
            hint = "To go to a later one, give its digest." if kept else "Only updates keep versions."
            raise FileError(f"{path} has no earlier version. {hint}")
        chosen = _named([*kept, current], version, path) if version else older[0]
        if damage := find_damage(open_pack(chosen.path)):
            raise FileError(
                f"Version {(chosen.digest or '')[:12]} of {path} is damaged, so nothing was changed: {damage[0]}"
            )
        if not chosen.current:
            keep_version(output)
            incoming = beside(output, "versions") / "incoming"
            incoming.unlink(missing_ok=True)
            os.link(chosen.path, incoming)
            os.replace(incoming, output)
            sync(output.parent)
        return versions(output)[0]
