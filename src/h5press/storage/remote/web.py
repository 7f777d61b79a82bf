"""Public files behind https://, with the few methods of an fsspec file system that reading needs."""

import time
from typing import Any

import httpx

from h5press.errors import RecipeError

_DELAYS = (0.2, 0.5, 1.0, 2.0, 4.0, 8.0, None)
_PASSING = (408, 429, 500, 502, 503, 504)


class Web:
    """fsspec's own needs another library, and tries nothing again."""

    def __init__(self, scheme: str, connections: int) -> None:
        self._scheme = scheme
        self._client = httpx.Client(
            headers={"Accept-Encoding": "identity"},
            follow_redirects=True,
            timeout=httpx.Timeout(30, connect=10, pool=None),
            limits=httpx.Limits(max_keepalive_connections=connections),
        )

    def _ask(self, method: str, path: str, headers: dict[str, str]) -> httpx.Response:
        url = f"{self._scheme}://{path}"
        for delay in _DELAYS:
            try:
                with self._client.stream(method, url, headers=headers) as reply:
                    if headers and reply.status_code == 200:
                        raise RecipeError(f"The server of {url} does not send parts of files. Download it.")
                    reply.read()
                if reply.status_code not in _PASSING:
                    break
            except httpx.TransportError:
                if delay is None:
                    raise
            time.sleep(delay or 0)
        if reply.status_code in (403, 404, 410):  # a public bucket that cannot be listed gives 403 for a missing key
            raise FileNotFoundError(url)
        if reply.status_code == 401:
            raise PermissionError("the server asks for a login")
        if not reply.is_success:
            raise ConnectionError(f"the server's answer is {reply.status_code} {reply.reason_phrase}")
        return reply

    def info(self, path: str) -> dict[str, Any]:
        headers = self._ask("HEAD", path, {}).headers
        tag, size = headers.get("ETag") or headers.get("Last-Modified"), headers.get("Content-Length")
        return {"name": path, "type": "file" if size else "page", "size": size, "ETag": tag}

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._ask("GET", path, {} if end is None else {"Range": f"bytes={start}-{end - 1}"}).content
