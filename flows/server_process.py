"""The program of our own Prefect server. It lives until its input is closed, which its parent's death also does."""

import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import uvicorn

from h5press.flows.gate import Gate
from h5press.flows.prefect_internals import create_server_app
from h5press.storage.locks import locked


def _mark_crashed(port: int, run_ids: list[str]) -> None:
    user, _, password = os.environ.get("PREFECT_SERVER_API_AUTH_STRING", "").partition(":")
    crashed = {"state": {"type": "CRASHED", "name": "Crashed", "message": "Its process was killed."}}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", auth=(user, password), trust_env=False) as client:
        for run_id in run_ids:
            with suppress(httpx.HTTPError):
                if client.get(f"/flow_runs/{run_id}").json().get("state_type") in ("RUNNING", "CANCELLING"):
                    client.post(f"/flow_runs/{run_id}/set_state", json={**crashed, "force": True})


def main() -> None:
    from prefect.settings import get_current_settings

    listener = socket.socket(fileno=int(sys.argv[1]))
    port = listener.getsockname()[1]
    app = Gate(create_server_app(embedded=sys.argv[2] == "embedded"), os.environ["PREFECT_SERVER_API_AUTH_STRING"])
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)
    home = Path(get_current_settings().home)
    home.mkdir(parents=True, exist_ok=True)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with locked(home / "h5press-server"):  # two servers must not migrate one database at once
                await super().startup(sockets)

    server = Server(config)

    def watch_parent() -> None:
        _mark_crashed(port, sys.stdin.read().split())
        server.should_exit = True

    threading.Thread(target=watch_parent, daemon=True).start()
    server.run([listener])
    os._exit(0)  # all is stored by now, and unloading Prefect would take another second


if __name__ == "__main__":
    main()
