"""How runs end badly: reads the cause of a failure, and records the end of a run whose process could not."""

from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State, StateType
from prefect.states import Crashed

WHOLE = "The run's process has died. The old version is whole, and the work is kept: run it again to carry on."


def cause_of(state: State[Any]) -> str:
    return (state.message or "no reason was given").removeprefix("Flow run encountered an exception: ")


def end_tasks(client: SyncPrefectClient, run_id: UUID) -> None:
    chosen: Any = {"id": {"any_": [run_id]}}
    for task in client.read_task_runs(flow_run_filter=FlowRunFilter(**chosen)):
        if task.state and not task.state.is_final():
            client.set_task_run_state(task.id, Crashed(message=WHOLE), force=True)


def end_run(client: SyncPrefectClient, run_id: UUID) -> None:
    if client.read_flow_run(run_id).state_type in (StateType.RUNNING, StateType.CANCELLING):
        end_tasks(client, run_id)
        client.set_flow_run_state(run_id, Crashed(message=WHOLE), force=True)
