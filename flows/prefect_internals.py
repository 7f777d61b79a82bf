"""Every use of Prefect's names that its docs do not promise. A test fails if one of them moves."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

_RECORDING_SECONDS = 10


def create_server_app(embedded: bool) -> Any:
    from prefect.server.api.server import create_app

    return create_app(ephemeral=embedded, final=True)


def is_made_up(run_name: str) -> bool:
    """Whether it is one of the names, an adjective and an animal, that the server gives to a run that has none."""
    from coolname.data import config

    def words(name: str) -> set[str]:
        entry: Any = config[name]
        return set(entry.get("words", ())).union(*map(words, entry.get("lists", ())))

    adjective, _, animal = run_name.partition("-")
    return adjective in words("adj_any") and animal in words("subj")


def outlive_leases(flow_names: Collection[str]) -> None:
    """Prefect ends a run whose lease a restarted server has forgotten. Ours need none: they lock their output."""
    from prefect import flow_engine
    from prefect.context import FlowRunContext

    maintain = vars(flow_engine)["maintain_concurrency_lease"]

    def maintain_leniently(*args: Any, **options: Any) -> Any:
        context = FlowRunContext.get()
        is_ours = context and context.flow and context.flow.name in flow_names
        return maintain(*args, **options | ({"raise_on_lease_renewal_failure": False} if is_ours else {}))

    vars(flow_engine)["maintain_concurrency_lease"] = maintain_leniently


def wait_until_recorded(run_ids: list[str]) -> None:
    """Task runs reach the database as events, by way of a thread here and a queue in the server."""
    import httpx
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(_RECORDING_SECONDS)
    APILogWorker.drain_all(_RECORDING_SECONDS)
    chosen: Any = {"id": {"any_": run_ids}}
    deadline = time.monotonic() + _RECORDING_SECONDS
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while run_ids and time.monotonic() < deadline:
            tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(**chosen))
            ended = [task for task in tasks if task.state and task.state.is_final()]
            stopped_early = not tasks or any(not task.state.is_completed() for task in ended if task.state)
            if len(ended) == len(tasks) and (
                stopped_early or any(task.name.startswith("attributes") for task in ended)
            ):
                return
            time.sleep(0.05)
