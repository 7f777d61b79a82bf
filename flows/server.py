"""Starts a Prefect server of our own where none is configured, and leaves nothing running."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from h5press.errors import H5pressError, RecipeError

_START_SECONDS, _STOP_SECONDS = 300, 20
_PROMPT_RECORDING = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "3",
}
_current: ContextVar["Server | None"] = ContextVar("server", default=None)


class Server:
    """It keeps its runs in Prefect's usual database. An embedded one, with no `port`, has no UI or scheduler,
    and a password that only this process knows."""

    def __init__(self, port: int | None) -> None:
        self.password = os.environ.get("PREFECT_SERVER_API_AUTH_STRING") if port else f"h5press:{secrets.token_hex()}"
        self.runs: list[str] = []
        try:
            listener = socket.create_server(("127.0.0.1", port or 0))
        except OSError as error:
            raise RecipeError(
                f"Port {port} is not free ({error.strerror}). Pass another with --port or, if a Prefect server "
                f"runs there, set PREFECT_API_URL=http://127.0.0.1:{port}/api"
            ) from None
        self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        environment = {**_PROMPT_RECORDING, **os.environ, "PREFECT_SERVER_UI_API_URL": "/api"}
        environment |= {"PREFECT_SERVER_API_AUTH_STRING": self.password} if self.password else {}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (closed in stop)
        with listener:  # requests wait in its queue until the server is ready
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-Pm",
                    "h5press.flows.server_process",
                    str(listener.fileno()),
                    "full" if port else "embedded",
                ],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[listener.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C must not stop it before the run's end is recorded
                bufsize=0,
            )

    def wait_until_ready(self) -> None:
        import httpx

        try:
            httpx.get(f"{self.address}/api/health", timeout=_START_SECONDS, trust_env=False).raise_for_status()
        except httpx.HTTPError:
            self._output.seek(0)
            last_lines = "\n".join(self._output.read().decode(errors="replace").splitlines()[-5:])
            raise H5pressError(f"The Prefect server did not start. Is PREFECT_HOME writable?\n{last_lines}") from None

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())

    def stop(self) -> None:
        """Closing its input ends it, as this process's death would."""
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


@contextmanager
def connected(port: int | None = None, meanwhile: Callable[[], object] = lambda: None) -> Iterator[Server | None]:
    """Makes sure that Prefect has a server. `meanwhile` is called while one starts."""
    from prefect import settings

    if settings.get_current_settings().api.url:
        yield None
        return
    with ExitStack() as stack:
        server = Server(port)
        stack.callback(server.stop)
        stack.callback(_current.reset, _current.set(server))
        meanwhile()
        server.wait_until_ready()
        updates: Any = {settings.PREFECT_API_URL: f"{server.address}/api", settings.PREFECT_API_KEY: None}
        stack.enter_context(settings.temporary_settings({**updates, settings.PREFECT_API_AUTH_STRING: server.password}))
        from h5press.flows.prefect_internals import wait_until_recorded

        stack.callback(wait_until_recorded, server.runs)
        yield server
