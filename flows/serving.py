"""Makes recipes deployments, and runs them on their schedules."""

import datetime
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.automations import Automation
from prefect.client.schemas.objects import StateType
from prefect.deployments.runner import RunnerDeployment
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import EventTrigger, Posture
from prefect.runner import Runner
from prefect.schedules import Cron, Interval, Schedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from h5press.errors import RecipeError, is_url
from h5press.flows import graphs
from h5press.flows.notifications import SERVED
from h5press.recipe import Recipe, is_code, parse_duration
from h5press.storage.locate import expand_paths, split_path

_AUTOMATION = "h5press: mark silent runs as crashed"
_DEFAULT_HEARTBEAT_SECONDS = 180


def parse_schedule(text: str, timezone: str) -> Schedule:
    seconds = parse_duration(text.strip().lower().removeprefix("every "))
    try:
        if seconds is not None:
            schedule = Interval(seconds, timezone=timezone)
        else:
            schedule = Cron(text.strip(), timezone=timezone)
        graphs.pack.to_deployment("check", schedule=schedule)
    except (ValueError, KeyError) as error:
        cause = next((line.strip() for line in str(error).splitlines() if "error," in line.lower()), str(error))
        raise RecipeError(
            f"{text!r} in the time zone {timezone!r} is not a schedule ({cause.partition(' [')[0]}). Write a cron "
            'line such as "0 3 * * *" or an interval such as 30m, and a time zone such as Europe/Paris.'
        ) from None
    return schedule


def deployment_names(files: Sequence[str]) -> list[str]:
    """A recipe's file name, after that of its folder if another recipe has the same."""
    paths = [Path(os.path.abspath(file)) for file in files]
    stems = Counter(path.stem for path in paths)
    names = [path.stem if stems[path.stem] == 1 else f"{path.parent.name}-{path.stem}" for path in paths]
    for file, name in zip(files, names):
        if names.count(name) > 1 or set(name) & set("/%&><"):
            raise RecipeError(f"{file} cannot name a deployment: each needs a name of its own, without % & < or >.")
    return names


def deployments_of(files: Sequence[str]) -> list[RunnerDeployment]:
    """A deployment holds only the recipe's path, so each run reads the recipe afresh."""
    deployments = []
    for file, name in zip(files, deployment_names(files)):
        recipe = Recipe(file=file).resolved()
        for flow, when in ((graphs.pack, recipe.schedule), (graphs.verify, recipe.verify_schedule)):
            if when or flow is graphs.pack:
                deployment: Any = flow.to_deployment(
                    name,
                    schedule=parse_schedule(when, recipe.timezone) if when else None,
                    parameters={"recipe": {"file": recipe.file}},
                    concurrency_limit=1,
                    paused=False,
                    entrypoint_type=EntrypointType.MODULE_PATH,
                )
                deployments.append(deployment)
    return deployments


def missing_sources(files: Sequence[str]) -> Iterator[str]:
    """Only a warning, since a source may arrive before its first run."""
    for file in files:
        recipe = Recipe(file=file).resolved()
        for path in filterfalse(is_url, filter(None, [recipe.source, *(recipe.arrays or {}).values()])):
            try:
                split_path(path.rpartition(":")[0] if is_code(path) else expand_paths(path)[0])
            except FileNotFoundError:
                if os.path.isabs(path):  # a module is looked for only when it is imported
                    yield f"{file}: {path} does not exist. Its runs will fail until it does."


def ensure_crash_automation(silence: datetime.timedelta | None = None) -> None:
    """A run whose machine has died would stay Running for ever. Three missed heartbeats make it Crashed."""
    heartbeat = max(get_current_settings().flows.heartbeat_frequency or 0, _DEFAULT_HEARTBEAT_SECONDS)
    with get_client(sync_client=True) as client:
        if client.read_automations_by_name(_AUTOMATION):
            return
    flows: Any = {"prefect.resource.role": "flow", "prefect.resource.name": [graphs.pack.name, graphs.verify.name]}
    trigger = EventTrigger(
        after={"prefect.flow-run.Running", "prefect.flow-run.heartbeat"},
        expect={"prefect.flow-run.*"},
        match_related=flows,
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        within=silence or datetime.timedelta(seconds=3 * heartbeat),
    )
    action = ChangeFlowRunState(
        name="Crashed", state=StateType.CRASHED, force=False, message="It stopped sending heartbeats."
    )
    Automation(name=_AUTOMATION, trigger=trigger, actions=[action]).create()


async def serve(deployments: list[RunnerDeployment], ready: Callable[[], None]) -> None:
    """Runs until it is interrupted. The schedules are paused then, so nothing piles up while nobody serves them."""
    os.environ[SERVED] = "1"
    runner = Runner(name="h5press", query_seconds=2, prefetch_seconds=0, limit=len(deployments) + 1)
    for deployment in deployments:
        await runner.aadd_deployment(deployment)
    ready()
    await runner.start()
