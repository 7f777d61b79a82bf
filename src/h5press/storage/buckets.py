"""Objects in S3, Google Cloud Storage and Azure, through fsspec. Each cloud's library finds its credentials, and
tries again after throttling, a server's error, a time-out or a cut connection."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from h5press.errors import RecipeError, is_machine_fault, missing_extra

MOST_REQUESTS = 32
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}
# By default s3fs has ten connections, and asks for each object's size before it fetches it.
_OPTIONS = {"s3": {"max_concurrency": 1, "config_kwargs": {"max_pool_connections": MOST_REQUESTS}}}
_REFUSAL = re.compile(r"Credential|Authenticat|RefreshError|TokenRetrieval|SSOToken|ProfileNotFound")


class Status(NamedTuple):
    """What tells one content of an object from another."""

    size: int
    etag: str


@cache
def _file_system(scheme: str, _process: int) -> Any:
    """A forked process cannot use its parent's."""
    try:
        import fsspec

        kind = fsspec.get_filesystem_class(scheme)
    except ImportError:
        raise missing_extra(f"A URL that starts with {scheme}://", _EXTRAS[scheme]) from None
    return kind(use_listings_cache=False, skip_instance_cache=True, **_OPTIONS.get(scheme, {}))


@contextmanager
def _reaching(url: str) -> Iterator[Any]:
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
                "settings, and their right to list and read it."
            ) from None
        if isinstance(error, MemoryError) or (is_machine_fault(error) and getattr(error, "filename", None)):
            raise  # this machine's own
        raise ConnectionError(f"{url} cannot be fetched: {cause}") from None


def _status(details: dict[str, Any]) -> Status:
    etag = details.get("ETag") or details.get("etag") or details.get("md5Hash")
    if not etag:
        raise RecipeError(f"The store gives no ETag for {details['name']}, so a change of it could not be told.")
    return Status(int(details["size"]), str(etag).strip('"'))


def common_folder(urls: Collection[str]) -> str:
    """Of objects in one bucket."""
    return "/".join(os.path.commonprefix([url.split("/")[:-1] for url in urls]))  # noqa: RUF071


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


def fetch(url: str) -> bytes:
    with _reaching(url) as store:
        return bytes(store.cat_file(url.partition("://")[2]))


def download(url: str, path: str) -> None:
    with _reaching(url) as store:
        store.get_file(url.partition("://")[2], path)
