"""Stands before our own Prefect server. It keeps web pages out, logs links in, and waits out a locked database."""

import asyncio
import base64
import random
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from h5press.flows.passwords import ENTRANCE, LOOPBACK, is_valid

_LOCKED_SECONDS = 45  # Prefect's client waits 60
# Prefect's UI keeps the password under this name. Unlike a cookie, that is not sent to other ports.
_LOG_IN = 'localStorage.setItem("prefect-password", "{}");'
_GO_ON = 'location.replace(location.origin + "/" + location.pathname.split("/").slice(3).join("/") + location.search);'


class Gate:
    def __init__(self, app: Any, password: str) -> None:
        self._app, self._password, self._starting_a_run = app, password, asyncio.Lock()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif not _is_from_here({name.decode(): value.decode("latin-1") for name, value in scope["headers"]}):
            refusal = "This server answers only its own pages, at 127.0.0.1 or localhost."
            await (_answer(send, 403, refusal) if scope["type"] == "http" else send({"type": "websocket.close"}))
        elif scope["type"] != "http":
            await self._app(scope, receive, send)
        elif scope["path"].startswith(ENTRANCE):
            is_let_in = is_valid(scope["path"].split("/")[2], self._password)
            log_in = _LOG_IN.format(base64.b64encode(self._password.encode()).decode()) if is_let_in else ""
            await _answer(send, 200, f"<!doctype html><script>{log_in}{_GO_ON}</script>")
        elif scope["path"].endswith("/create_flow_run"):
            async with self._starting_a_run:  # several at once would keep failing each other's transactions
                await self._patiently(scope, receive, send)
        else:
            await self._patiently(scope, receive, send)

    async def _patiently(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """SQLite fails a transaction at once if another has written since it read, and Prefect then answers 503."""
        deadline, received = time.monotonic() + _LOCKED_SECONDS, list[Any]()
        while await self._attempt(scope, received, receive, send, is_last=time.monotonic() > deadline):
            await asyncio.sleep(random.uniform(0.02, 0.2))

    async def _attempt(
        self, scope: dict[str, Any], received: list[Any], receive: Any, send: Any, is_last: bool
    ) -> bool:
        """Returns whether it must be made again."""
        replayed, is_locked = iter(list(received)), False

        async def replay() -> Any:
            if (message := next(replayed, None)) is None:
                received.append(message := await receive())
            return message

        async def forward(message: dict[str, Any]) -> None:
            nonlocal is_locked
            is_locked |= message.get("status") == 503 and not is_last
            if not is_locked:
                await send(message)

        try:
            await self._app(dict(scope), replay, forward)
        except Exception:
            if not is_locked:
                raise
        return is_locked


def _is_from_here(headers: dict[str, str]) -> bool:
    """Any port will do, for an SSH tunnel. Another name would be one that a web page has pointed at this machine."""
    host = headers.get("host", "")
    with suppress(ValueError):
        is_local = "@" not in host and urlsplit(f"//{host}").hostname in LOOPBACK
        return is_local and headers.get("origin", f"http://{host}") == f"http://{host}"
    return False


async def _answer(send: Any, status: int, page: str) -> None:
    headers = {b"content-type": b"text/html", b"cache-control": b"no-store", b"referrer-policy": b"no-referrer"}
    await send({"type": "http.response.start", "status": status, "headers": list(headers.items())})
    await send({"type": "http.response.body", "body": page.encode()})
