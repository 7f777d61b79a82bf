"""A quick first try at a range of an object in S3. A request through s3fs costs more CPU time than its megabyte does.

An object's address is signed once, and then asked for over plain connections. Whatever does not succeed at once is left
to s3fs, with its retries, redirects and errors.
"""

import http.client
import ssl
import time
import urllib.request
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from urllib.parse import SplitResult, urlsplit

_VALID_SECONDS, _PAUSE_SECONDS, _TIMEOUT_SECONDS = 600, 30, 15


@cache
def _trusted_authorities() -> ssl.SSLContext:
    return ssl.create_default_context()


class SignedRanges:
    """For one process. `sign` takes a path, and the seconds for which its address is to be valid."""

    def __init__(self, sign: Callable[[str, int], str]) -> None:
        self._sign, self._paused_until = sign, 0.0
        self._idle: dict[tuple[str, str], deque[http.client.HTTPConnection]] = defaultdict(deque)
        self._address = lru_cache(1 << 14)(self._signed)

    def _signed(self, path: str, _period: float) -> SplitResult | None:
        """None where a proxy is to be used."""
        address = urlsplit(self._sign(path, 2 * _VALID_SECONDS))
        has_proxy = address.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(address.netloc)
        return None if has_proxy or address.username else address

    def fetch(self, path: str, start: int, stop: int) -> bytes | None:
        if (now := time.monotonic()) < self._paused_until or not (to := self._address(path, now // _VALID_SECONDS)):
            return None
        idle, connection = self._idle[to.scheme, to.netloc], None
        with suppress(IndexError):
            connection = idle.pop()
        is_new, connection = connection is None, connection or _connection_to(to)
        with suppress(OSError, http.client.HTTPException):
            connection.request("GET", f"{to.path}?{to.query}", headers={"Range": f"bytes={start}-{stop - 1}"})
            with connection.getresponse() as reply:
                if reply.status == http.client.PARTIAL_CONTENT:
                    data = reply.read()
                    idle.append(connection)
                    return data
            is_new = True
        connection.close()
        if is_new:  # and not just one that the server has closed while it was idle
            self._paused_until = now + _PAUSE_SECONDS
            self._address.cache_clear()
        return None


def _connection_to(address: SplitResult) -> http.client.HTTPConnection:
    if address.scheme == "http":
        return http.client.HTTPConnection(address.netloc, timeout=_TIMEOUT_SECONDS)
    return http.client.HTTPSConnection(address.netloc, timeout=_TIMEOUT_SECONDS, context=_trusted_authorities())
