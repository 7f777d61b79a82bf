"""Which objects a source's URL names: those that the same path would name in a local copy."""

import os
import re
from typing import NamedTuple

from h5press.errors import RecipeError, is_bucket_url
from h5press.sources.inputs import Files
from h5press.sources.listing import as_listed_locally
from h5press.storage.index import FIRST_INDEX, UNPUBLISHED, VERSIONS
from h5press.storage.locate import natural_key
from h5press.storage.remote.buckets import matching


class Listing(NamedTuple):
    """`paths` are relative to `folder`, if the URL is a folder. Otherwise they are the URLs that it matches."""

    store: Files
    folder: str | None
    paths: list[str]


def list_source(url: str) -> Listing | None:
    """None for a folder pack. One listing tells that, or whether it is a folder, one object or a glob.

    A name that exists is never a pattern."""
    wild, store = re.search(r"[*?[]", url), Files()
    root = url[: wild.start()].rpartition("/")[0] if wild else url
    if not is_bucket_url(root) or not root.split("/")[2]:
        raise RecipeError(f"{url} names no bucket. Write it as in s3://bucket/photos.")
    store.list_below(root)
    marks = tuple(f"/{VERSIONS}/{name}" for name in (FIRST_INDEX, UNPUBLISHED))
    packs = tuple(name.rpartition(f"{VERSIONS}/")[0] for name in store.listed if name.endswith(marks))
    if f"{url}/" in packs:
        return None
    names, folder = [name for name in store.listed if not name.startswith(packs)], url
    while True:
        below = [name[len(folder) + 1 :] for name in names if name.startswith(f"{folder}/")]
        if below or folder == root:
            break
        folder = os.path.dirname(folder)
    if url in store.listed and not (folder == url and below):
        return Listing(store, None, [url])
    if odd := next((path for path in below if "//" in f"/{path}"), None):
        raise RecipeError(f"The object {folder}/{odd} has an empty part in its name, which no file could. Rename it.")
    if folder == url:
        paths = as_listed_locally(below)
    else:
        paths = sorted(matching(url[len(folder) + 1 :], folder, below), key=natural_key)
    if not (below and (paths or folder == url)):
        raise RecipeError(f"The source {url} does not exist: no object has that name, or a name below it.")
    return Listing(store, url if folder == url else None, paths)
