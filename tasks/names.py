"""What a pack is called in the Prefect UI. Two outputs with one file name are told apart."""

import os
from pathlib import PurePath

from slugify import slugify
from xxhash import xxh3_64_hexdigest

from h5press.sources.base import shown_path
from h5press.storage.remote.urls import real_place

_MOST_PARTS = 3


def pack_name(output: str) -> str:
    """The end of its path, from the working directory if it is below that. Prefect refuses some characters."""
    path = PurePath(shown_path(output).rpartition("://")[2])
    parts = [*path.parent.parts[path.is_absolute() :], path.stem][-_MOST_PARTS:]
    return "".join(c if c.isprintable() and c not in "/%&><{}" else "_" for c in " › ".join(parts))


def artifact_key(output: str, kind: str) -> str:
    """Artifacts with one key share a history. A key has only Latin letters, digits and dashes."""
    place = str(real_place(output))
    words = slugify(os.fsencode(f"{PurePath(place).parent.name} {PurePath(place).stem}").decode(errors="ignore"))
    return f"{words[-40:]}-{kind}-{xxh3_64_hexdigest(os.fsencode(place))[:6]}".lstrip("-")
