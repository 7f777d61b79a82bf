"""Objects in S3, Google Cloud Storage and Azure, through fsspec. Each cloud's library finds its credentials, and
tries again after throttling, a server's error, a time-out or a cut connection."""

import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote

from xxhash import xxh3_64_intdigest

from h5press.errors import RecipeError, is_machine_fault, missing_extra

MOST_REQUESTS, MOST_CONNECTIONS = 32, 64
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}
# By default s3fs has ten connections, and asks for each object's size before it fetches it.
_OPTIONS = {"s3": {"max_concurrency": 1, "config_kwargs": {"max_pool_connections": MOST_CONNECTIONS}}}
_REFUSAL = re.compile(r"Credential|Authenticat|RefreshError|TokenRetrieval|SSOToken|ProfileNotFound")


class Status(NamedTuple):
    """What tells one content of an object from another."""

    size: int
    etag: str

    @property
    def tag(self) -> int:
        """The ETag as a positive number."""
        return xxh3_64_intdigest(self.etag.encode()) >> 1 | 1


@cache
def _file_system(scheme: str, _process: int) -> Any:
    """A forked process cannot use its parent's."""
    if scheme not in _EXTRAS:
        from h5press.storage.remote.web import Web

        return Web(scheme, MOST_CONNECTIONS)
    try:
        import fsspec

        kind = fsspec.get_filesystem_class(scheme)
    except ImportError:
        raise missing_extra(f"A URL that starts with {scheme}://", _EXTRAS[scheme]) from None
    from h5press.storage.remote.signed import SignedRanges

    store = kind(use_listings_cache=False, skip_instance_cache=True, **_OPTIONS.get(scheme, {}))
    store.signed = SignedRanges(store.sign)
    return store


@contextmanager
def _reaching(url: str, action: str = "fetched") -> Iterator[Any]:
    """Only a missing object can make a bad row. Any other failure stops the run."""
    try:
        yield _file_system(url.partition(":")[0], os.getpid())
    except RecipeError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(2, "No such object", url) from None
    except Exception as error:
        cause = re.sub(r"//[^/\s]*@", "//", str(error)).rstrip(".") or type(error).__name__  # an endpoint's password
        is_refusal = isinstance(error, PermissionError) or _REFUSAL.search(type(error).__name__)
        if is_refusal or getattr(error, "code", None) in (401, 403) or str(error).startswith("Forbidden"):
            raise RecipeError(
                f"Access to {url} is refused ({cause}). Check the credentials in the cloud's usual "
                f"settings, and their right to {'list and read' if action == 'fetched' else 'write and delete'} it."
            ) from None
        if isinstance(error, MemoryError) or (is_machine_fault(error) and getattr(error, "filename", None)):
            raise  # this machine's own
        raise ConnectionError(f"{url} cannot be {action}: {cause}") from None


def _status(details: dict[str, Any]) -> Status:
    etag = details.get("ETag") or details.get("etag") or details.get("md5Hash")
    if not etag:
        raise RecipeError(f"The store gives no ETag for {details['name']}, so a change of it could not be told.")
    return Status(int(details["size"]), str(etag).strip('"'))


def common_folder(urls: Collection[str]) -> str:
    """Of objects in one bucket."""
    return "/".join(os.path.commonprefix([url.split("/")[:-1] for url in urls]))


def list_objects(url: str) -> dict[str, Status]:
    """By URL: the objects below a prefix, or else the one of that name. Markers of folders are left out."""
    scheme, _, path = url.partition("://")
    try:
        with _reaching(url) as store:
            found = store.find(path, detail=True)
    except FileNotFoundError:
        raise RecipeError(f"The bucket {scheme}://{path.partition('/')[0]} does not exist.") from None
    files = {name: details for name, details in found.items() if details["type"] == "file" and name[-1] != "/"}
    return {f"{scheme}://{name}": _status(details) for name, details in files.items()}


def status_of(url: str) -> Status:
    with _reaching(url) as store:
        details = store.info(url.partition("://")[2])
    if details["type"] != "file":
        raise FileNotFoundError(2, "No such object", url)
    return _status(details)


def fetch(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    scheme, _, path = url.partition("://")
    with _reaching(url) as store:
        quick = store.signed.fetch(path, start or 0, stop) if scheme == "s3" and stop else None
        return quick or bytes(store.cat_file(path, start=start, end=stop))


def fetch_whole(url: str, size: int) -> bytes:
    """A range is quicker to ask for. One byte more shows whether the object still has that size."""
    scheme, _, path = url.partition("://")
    with _reaching(url) as store:
        is_plain = scheme == "s3" and quote(path) == path  # not every store takes a signature of an escaped key
        quick = store.signed.fetch(path, 0, size + 1) if is_plain and size else None
    return quick if quick and len(quick) == size else fetch(url)


def download(url: str, path: str) -> None:
    with _reaching(url) as store:
        store.get_file(url.partition("://")[2], path)


def upload(path: str, url: str) -> Status:
    """The object appears whole or not at all."""
    with _reaching(url, "written") as store:
        store.put_file(path, url.partition("://")[2])
    if (status := status_of(url)).size != os.path.getsize(path):
        raise ConnectionError(f"{url} has {status.size:,} bytes, and {os.path.getsize(path):,} were sent.")
    return status


def write(url: str, data: bytes) -> None:
    with _reaching(url, "written") as store:
        store.pipe_file(url.partition("://")[2], data)


def create(url: str, data: bytes) -> bool:
    """Writes it only if it is absent, and tells whether it did. The stores' libraries report a loss in many ways."""
    try:
        with _reaching(url, "written") as store:
            store.pipe_file(url.partition("://")[2], data, mode="create")
    except ConnectionError:
        with suppress(FileNotFoundError):
            return not status_of(url)
        raise
    return True


def delete(*urls: str) -> None:
    """One by one, since fsspec's bulk removal takes names for patterns."""

    def delete_one(url: str) -> None:
        with suppress(FileNotFoundError), _reaching(url, "deleted") as store:
            store.rm_file(url.partition("://")[2])

    with ThreadPoolExecutor(MOST_REQUESTS) as threads:
        list(threads.map(delete_one, urls))


def matching(pattern: str, folder: str, paths: list[str]) -> list[str]:
    """The URLs of those paths below a folder that fit. A hidden name fits only a pattern that starts with a dot."""
    from fsspec.utils import glob_translate

    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/")]
    dots = sum(part.startswith(".") for part in parts)
    fitting = filter(re.compile(glob_translate("/".join(parts))).match, paths)
    return [f"{folder}/{path}" for path in fitting if f"/{path}".count("/.") == dots]
