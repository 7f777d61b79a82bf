"""The program of our own Prefect server. It lives until its input is closed, which its parent's death also does."""

import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import httpx
import uvicorn

from h5press.flows.gate import Gate
from h5press.flows.prefect_internals import create_server_app
from h5press.garbage import loading_for_good
from h5press.storage.locks import locked


def _mark_crashed(port: int, run_ids: list[str]) -> None:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.exceptions import ObjectNotFound

    from h5press.flows.crashes import end_run

    password, direct = os.environ["PREFECT_SERVER_API_AUTH_STRING"], {"trust_env": False}
    with SyncPrefectClient(f"http://127.0.0.1:{port}/api", auth_string=password, httpx_settings=direct) as client:
        for run_id in run_ids:
            with suppress(httpx.HTTPError, ObjectNotFound):
                end_run(client, UUID(run_id))


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    port = listener.getsockname()[1]
    with loading_for_good():
        app = Gate(create_server_app(embedded=sys.argv[2] == "embedded"), os.environ["PREFECT_SERVER_API_AUTH_STRING"])
    # Prefect's client reuses a connection for 25 seconds. If the server closed it sooner, the two could cross.
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2, timeout_keep_alive=60)
    from prefect.settings import get_current_settings

    home = Path(get_current_settings().home)
    home.mkdir(parents=True, exist_ok=True)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with locked(home / "h5press-server"):  # two servers must not migrate one database at once
                await super().startup(sockets)

    server = Server(config)

    def watch_parent() -> None:
        try:
            if run_ids := sys.stdin.read().split():
                _mark_crashed(port, run_ids)
        finally:
            server.should_exit = True

    threading.Thread(target=watch_parent, daemon=True).start()
    server.run([listener])
    os._exit(0)  # all is stored by now, and unloading Prefect would take another second


if __name__ == "__main__":
    main()
