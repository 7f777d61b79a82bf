"""Starts a Prefect server of our own where none is configured, and leaves nothing running."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from h5press.errors import H5pressError, RecipeError
from h5press.flows.passwords import kept_password, logged_in, new_password, password_file

_START_SECONDS, _STOP_SECONDS = 300, 20
_DEFAULTS = {
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "3",
}
_current: ContextVar[Server | None] = ContextVar("server", default=None)


class Server:
    """It keeps its runs in Prefect's usual database. An embedded one, with no `port`, has no UI or scheduler,
    and a password that only this process knows. If it dies, it is started again."""

    def __init__(self, port: int | None) -> None:
        self.runs: list[str] = []
        try:
            self._listener = socket.create_server(("127.0.0.1", port or 0))  # requests wait in it for the server
        except OSError as error:
            raise RecipeError(
                f"Port {port} is not free ({error.strerror}). Pass another with --port or, if a Prefect server "
                f"runs there, set PREFECT_API_URL=http://127.0.0.1:{port}/api"
            ) from None
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._kind, self._stopping = "full" if port else "embedded", threading.Lock()
        self._environment = {**_DEFAULTS, **os.environ, "PREFECT_SERVER_UI_API_URL": "/api"}
        self.password_file: Path | None = None
        self.password = self._set_up_for_others(port) if port else new_password()
        self._environment["PREFECT_SERVER_API_AUTH_STRING"] = self.password
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (closed in stop)
        self._process = self._start()

    def _set_up_for_others(self, port: int) -> str:
        """Returns the password. An embedded server needs none of this, so it starts before Prefect is imported."""
        from prefect.settings import get_current_settings

        settings = get_current_settings()
        pages = settings.server.ui.static_directory or str(settings.home / "ui")
        self._environment.setdefault("PREFECT_SERVER_UI_STATIC_DIRECTORY", pages)
        if chosen := settings.server.api.auth_string:
            return chosen.get_secret_value()
        self.password_file = password_file(port)
        return kept_password(port)

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-Pm", "h5press.flows.server_process", str(self._listener.fileno()), self._kind],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            pass_fds=[self._listener.fileno()],
            env=self._environment,
            start_new_session=True,  # Ctrl-C must not stop it before the run's end is recorded
            bufsize=0,
        )

    def _keep_alive(self) -> None:
        while True:
            self._process.wait()
            time.sleep(1)
            with self._stopping:
                if self._listener.fileno() < 0:
                    return
                self._process = self._start()
                self.tell(" ".join(self.runs))

    def wait_until_ready(self) -> None:
        import httpx

        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if httpx.get(f"{self.address}/api/health", timeout=2, trust_env=False).is_success:
                    threading.Thread(target=self._keep_alive, daemon=True).start()
                    return
                break
        self._output.seek(0)
        last_lines = "\n".join(self._output.read().decode(errors="replace").splitlines()[-5:])
        raise H5pressError(f"The Prefect server did not start. Is PREFECT_HOME writable?\n{last_lines}")

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())

    def stop(self) -> None:
        """Closing its input ends it, as this process's death would."""
        with self._stopping:
            self._listener.close()
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._output.close()


def announce_run(run_id: str) -> None:
    """So that the server can mark the run as crashed if this process is killed."""
    if server := _current.get():
        server.runs.append(run_id)
        server.tell(run_id)


def may_be_configured() -> bool:
    """False only if none of the places that Prefect takes settings from names a server.

    Importing it takes a second."""
    if any(re.fullmatch("PREFECT_.*(URL|PROFILE|PLUGIN).*", name, re.I) for name in os.environ):
        return True
    profiles = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser() / "profiles.toml"
    shared = (path for path in map(Path, (".env", "pyproject.toml")) if path.exists())
    is_mentioned = any(not path.is_file() or b"prefect" in path.read_bytes().lower() for path in shared)
    return is_mentioned or profiles.exists() or os.path.exists("prefect.toml")


def configured_url() -> str | None:
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


@contextmanager
def connected(port: int | None = None, starting: Server | None = None) -> Iterator[Server | None]:
    """Makes sure that Prefect has a server. `starting` is one that the caller has started already."""
    from prefect import settings

    if url := configured_url():
        with logged_in(url):
            yield None
        return
    with ExitStack() as stack:
        server = starting or Server(port)
        stack.callback(server.stop)
        stack.enter_context(_current.set(server))
        server.wait_until_ready()
        updates: Any = {settings.PREFECT_API_URL: f"{server.address}/api", settings.PREFECT_API_KEY: None}
        stack.enter_context(settings.temporary_settings({**updates, settings.PREFECT_API_AUTH_STRING: server.password}))
        from h5press.flows.prefect_internals import wait_until_recorded

        stack.callback(wait_until_recorded, server.runs)
        yield server
