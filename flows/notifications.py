"""Tells how a run has ended: a failure to the recipe's notification block, and any end to the log of `serve`."""

import html
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect import get_client, runtime
from prefect.blocks.core import Block
from prefect.client.schemas.objects import FlowRun, State
from prefect.logging.loggers import flow_run_logger

from h5press.api.report import printable, summary_line
from h5press.errors import RecipeError
from h5press.flows.crashes import WHOLE, end_tasks
from h5press.flows.prefect_internals import is_made_up
from h5press.packing.job import Summary
from h5press.recipe import Recipe, read_recipe_file
from h5press.tasks.names import pack_name

SERVED = "H5PRESS_SERVED"
"""Set in the environment of the runs that `serve` starts."""


def dataset_name(parameters: Mapping[str, Any]) -> str:
    given = parameters.get("recipe", {})
    options = given.given() if isinstance(given, Recipe) else given
    with suppress(ValueError, OSError):  # the run itself reports a recipe that cannot be read
        options = Recipe.of(options).resolved().given()
    return pack_name(str(options.get("output") or options.get("file") or "pack"))


def run_name() -> str:
    """One that somebody has typed is kept."""
    given = runtime.flow_run.name
    return given if given and not is_made_up(given) else dataset_name(runtime.flow_run.parameters)


def _block_name(given: dict[str, Any]) -> str | None:
    """A recipe with a mistake in it is a failure to report too, so the rest of it is not validated."""
    if given.get("file") and not given.get("notify"):
        with suppress(RecipeError, OSError):
            return read_recipe_file(Path(given["file"])).get("notify")
    return given.get("notify")


def print_outcome(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    result = state.result(raise_on_failure=False) if state.data is not None else state.message
    if isinstance(result, Summary):
        result = "; ".join([summary_line(result.to_json()), *(f"note {note}" for note in result.notes)])
    print_served(flow.name, flow_run.parameters, f"{state.name}: {result}")


def print_served(flow_name: str, parameters: Mapping[str, Any], outcome: str) -> None:
    if os.environ.get(SERVED):
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {flow_name} {dataset_name(parameters)} {outcome}"
        print(printable(line), file=sys.stderr, flush=True)


def tidy_after_crash(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    flow_run_logger(flow_run, flow).info(WHOLE)
    with get_client(sync_client=True) as client:
        end_tasks(client, flow_run.id)


def notify_failure(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    if name := _block_name(dict(flow_run.parameters.get("recipe", {}))):
        block: Any = Block.load(name)
        # Chat services act on <!channel> and <address|label>, and a file can be named like that.
        body = html.escape(f"{state.message}\n\nRun: {flow_run.id}", quote=False)
        outcome = (state.name or "failed").lower()
        block.notify(body, subject=f"h5press: {dataset_name(flow_run.parameters)} {outcome}")
