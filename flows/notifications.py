"""Tells how a run has ended: a failure to the recipe's notification block, and any end to the log of `serve`."""

import html
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect.blocks.core import Block
from prefect.client.schemas.objects import FlowRun, State

from h5press.api.report import printable, summary_section
from h5press.errors import RecipeError
from h5press.packing.job import Summary
from h5press.recipe import Recipe, read_recipe_file

SERVED = "H5PRESS_SERVED"
"""Set in the environment of the runs that `serve` starts."""


def dataset_name(parameters: Mapping[str, Any]) -> str:
    """Also the run's name, in which Prefect refuses some characters. A crashed run's hooks know only its first one."""
    given = parameters["recipe"]
    options = given.given() if isinstance(given, Recipe) else given
    with suppress(ValueError, OSError):  # the run itself reports a recipe that cannot be read
        options = Recipe.of(options).resolved().given()
    name = Path(options.get("output") or options.get("file") or "pack").stem
    return "".join(c if c.isprintable() and c not in "/%&><{}" else "_" for c in name)


def _block_name(given: dict[str, Any]) -> str | None:
    """A recipe with a mistake in it is a failure to report too, so the rest of it is not validated."""
    if given.get("file") and not given.get("notify"):
        with suppress(RecipeError, OSError):
            return read_recipe_file(Path(given["file"])).get("notify")
    return given.get("notify")


def print_outcome(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    if os.environ.get(SERVED):
        result = state.result(raise_on_failure=False) if state.data is not None else state.message
        if isinstance(result, Summary):
            section = summary_section(result.to_json())
            result = "; ".join([section.title, *map(" ".join, section.rows)])
        when, name = time.strftime("%Y-%m-%d %H:%M:%S"), dataset_name(flow_run.parameters)
        print(printable(f"{when} {flow.name} {name} {state.name}: {result}"), file=sys.stderr, flush=True)


def notify_failure(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    if name := _block_name(dict(flow_run.parameters["recipe"])):
        block: Any = Block.load(name)
        # Chat services act on <!channel> and <address|label>, and a file can be named like that.
        body = html.escape(f"{state.message}\n\nRun: {flow_run.id}", quote=False)
        outcome = (state.name or "failed").lower()
        block.notify(body, subject=f"h5press: {dataset_name(flow_run.parameters)} {outcome}")
