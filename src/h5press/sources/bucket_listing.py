"""Which objects a source's URL names: those that the same path would name in a local copy."""

import os
import re
from typing import NamedTuple

from h5press.errors import RecipeError, is_bucket_url
from h5press.sources.folders import as_listed_locally
from h5press.sources.inputs import Files
from h5press.storage.index import FIRST_INDEX, VERSIONS
from h5press.storage.locate import natural_key

NOT_FROM_BUCKETS = "Packs, arrays and volumes are not read from a bucket, so copy it."


class Listing(NamedTuple):
    """`paths` are relative to `folder`, if the URL is a folder. Otherwise they are the URLs that it matches."""

    store: Files
    folder: str | None
    paths: list[str]


def list_source(url: str) -> Listing:
    """One listing tells whether it is a folder, one object or a glob. A name that exists is never a pattern."""
    wild, store = re.search(r"[*?[]", url), Files()
    root = url[: wild.start()].rpartition("/")[0] if wild else url
    if not is_bucket_url(root) or not root.split("/")[2]:
        raise RecipeError(f"{url} names no bucket. Write it as in s3://bucket/photos.")
    store.list_below(root)
    index = f"/{VERSIONS}/{FIRST_INDEX}"
    packs = tuple(name.removesuffix(index[1:]) for name in store.listed if name.endswith(index))
    if f"{url}/" in packs:
        raise RecipeError(f"{url} is a folder pack. {NOT_FROM_BUCKETS}")
    names, folder = [name for name in store.listed if not name.startswith(packs)], url
    while (
        not (below := [name[len(folder) + 1 :] for name in names if name.startswith(f"{folder}/")]) and folder != root
    ):
        folder = os.path.dirname(folder)
    if url in store.listed and not (folder == url and below):
        return Listing(store, None, [url])
    for odd in (path for path in below if "//" in f"/{path}"):
        raise RecipeError(f"The object {folder}/{odd} has an empty part in its name, which no file could. Rename it.")
    paths = as_listed_locally(below) if folder == url else _matches(url[len(folder) + 1 :], folder, below)
    if not (below and (paths or folder == url)):
        raise RecipeError(f"The source {url} does not exist: no object has that name, or a name below it.")
    return Listing(store, url if folder == url else None, paths)


def _matches(pattern: str, folder: str, paths: list[str]) -> list[str]:
    """As in a shell, a hidden name is matched only by a pattern that starts with a dot."""
    from fsspec.utils import glob_translate

    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/")]
    dots = sum(part.startswith(".") for part in parts)
    fitting = filter(re.compile(glob_translate("/".join(parts))).match, paths)
    return sorted((f"{folder}/{path}" for path in fitting if f"/{path}".count("/.") == dots), key=natural_key)
