"""Starts a deployment's run, and follows it to its end."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID, uuid4

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, LogFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Cancelling

from h5press.errors import H5pressError
from h5press.flows.crashes import cause_of
from h5press.flows.passwords import entrance, logged_in

_LOCAL_API = "http://127.0.0.1:4200/api"
_ROUTINE = ("Finished in state", "Running hook", "Hook ")  # errors are left out too: the last line has the cause
_POLL_SECONDS, _OUTAGE_SECONDS = 1.0, 300
_REFUSALS = (400, 401, 403, 409, 422)


class RunError(H5pressError):
    """`status` says how: failed, crashed, cancelled, timed-out, no-worker, not-found, unreachable or unauthorized."""

    def __init__(self, status: str, message: str, url: str | None = None) -> None:
        super().__init__(message)
        self.status, self.url = status, url


def _public(url: str) -> str:
    return str(httpx.URL(url).copy_with(username=None, password=None))


@contextmanager
def server_errors() -> Iterator[None]:
    url = _public(get_current_settings().api.url or _LOCAL_API)
    try:
        yield
    except (httpx.HTTPError, RuntimeError) as raised:
        error = raised if isinstance(raised, httpx.HTTPError) else raised.__cause__
        if isinstance(error, httpx.TransportError):
            message = (
                f"The Prefect server at {url} cannot be reached ({error}). Is it running, and is PREFECT_API_URL right?"
            )
            raise RunError("unreachable", message) from None
        if not isinstance(error, httpx.HTTPStatusError):
            raise
        if error.response.status_code in (401, 403):
            message = (
                f"The Prefect server at {url} refused the credentials. Set PREFECT_API_AUTH_STRING, or "
                "PREFECT_API_KEY. For one that `h5press serve` started, be the same user, with the same PREFECT_HOME."
            )
            raise RunError("unauthorized", message) from None
        raise RunError(
            "failed", f"The Prefect server at {url} answered {error.response.status_code}: {error.response.text:.300}"
        ) from None


def trigger(
    name: str, overrides: dict[str, Any], timeout: float | None, start_timeout: float, say: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the summary of a run that completed, and raises RunError otherwise.

    The idempotency key lets a request whose answer was lost be sent again. It is new in each call, since a repeated CI
    job would otherwise get its old run back, even a failed one.
    """
    with (
        logged_in(get_current_settings().api.url or _LOCAL_API) as password,
        server_errors(),
        get_client(sync_client=True) as client,
    ):
        try:
            deployment = client.read_deployment_by_name(name if "/" in name else f"h5press-pack/{name}")
        except ObjectNotFound:
            known = ", ".join(sorted({found.name for found in client.read_deployments()})) or "none"
            raise RunError("not-found", f"There is no deployment {name!r}. The server has: {known}.") from None
        parameters, key = {"recipe": {**deployment.parameters.get("recipe", {}), **overrides}}, uuid4().hex
        run = _patiently(
            lambda: client.create_flow_run_from_deployment(deployment.id, parameters=parameters, idempotency_key=key)
        )
        settings = get_current_settings()
        ui = _public((settings.api.url if password else settings.ui_url) or "").rstrip("/").removesuffix("/api")
        url = f"{entrance(ui, password)}/runs/flow-run/{run.id}"
        try:
            say(f"Started {url}")
            run = _follow(client, run.id, timeout, start_timeout, say, url)
        except BaseException:
            with suppress(httpx.HTTPError):
                _cancel(client, run.id)
            raise
        assert run.state is not None
        if not run.state.is_completed():
            status = run.state.type.value.lower()
            verb = "was cancelled" if status == "cancelled" else status
            raise RunError(status, f"The run {verb}: {cause_of(run.state)}", url)
        chosen: Any = {"flow_run_id": {"any_": [run.id]}}
        artifacts = _patiently(lambda: client.read_artifacts(artifact_filter=ArtifactFilter(**chosen)))
        summary: Any = next((found.data for found in artifacts if found.type == "result"), "{}")
        return {**json.loads(summary), "status": "completed", "url": url}


def _patiently[T](ask: Callable[[], T]) -> T:
    """A server that restarts, or a proxy that gives up on one request, is no reason to cancel a run."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return ask()
        except httpx.HTTPError as error:
            is_refusal = isinstance(error, httpx.HTTPStatusError) and error.response.status_code in _REFUSALS
            if is_refusal or time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)


def _cancel(client: SyncPrefectClient, run_id: UUID) -> None:
    state = client.read_flow_run(run_id).state
    if state is not None and not state.is_final():
        stopping: Any = Cancelled if state.is_scheduled() else Cancelling
        client.set_flow_run_state(run_id, stopping(message="h5press trigger stopped waiting for it."))


def _follow(
    client: SyncPrefectClient,
    run_id: UUID,
    timeout: float | None,
    start_timeout: float,
    say: Callable[[str], None],
    url: str,
) -> FlowRun:
    began = time.monotonic()
    chosen: Any = {"flow_run_id": {"any_": [run_id]}}
    relayed: set[UUID] = set()
    ended = False

    def look() -> FlowRun:
        run = client.read_flow_run(run_id)
        # A line can be stored after later ones, so each look goes back a little.
        while fresh := [
            line
            for line in client.read_logs(LogFilter(**chosen), 200, max(0, len(relayed) - 50))
            if line.id not in relayed
        ]:
            relayed.update(line.id for line in fresh)
            for line in (
                line for line in fresh if line.level < logging.ERROR and not line.message.startswith(_ROUTINE)
            ):
                say(line.message)
        return run

    while True:
        run = _patiently(look)
        if ended:
            return run
        ended, waited = (
            run.state is not None and run.state.is_final(),
            time.monotonic() - began,
        )  # one more look, for the last lines
        is_queued = run.state_name == "AwaitingConcurrencySlot"
        if run.state_type == StateType.SCHEDULED and not is_queued and waited > start_timeout:
            message = f"No worker took the run within {start_timeout:g} s. Is `h5press serve` or a worker running?"
            raise RunError("no-worker", message, url)
        if not ended and timeout is not None and waited > timeout:
            raise RunError(
                "timed-out", f"The run timed out: it had not finished after {timeout:g} s, and is being cancelled.", url
            )
        time.sleep(_POLL_SECONDS)
