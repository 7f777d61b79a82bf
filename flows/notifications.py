"""Tells the recipe's notification block that a run has failed."""

import html
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect.blocks.core import Block
from prefect.client.schemas.objects import FlowRun, State

from h5press.errors import RecipeError
from h5press.recipe import read_recipe_file


def _block_name(given: dict[str, Any]) -> str | None:
    """A recipe with a mistake in it is a failure to report too, so the rest of it is not validated."""
    if given.get("file") and not given.get("notify"):
        with suppress(RecipeError, OSError):
            return read_recipe_file(Path(given["file"])).get("notify")
    return given.get("notify")


def notify_failure(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    if name := _block_name(dict(flow_run.parameters["recipe"])):
        block: Any = Block.load(name)
        # Chat services act on <!channel> and <address|label>, and a file can be named like that.
        body = html.escape(f"{state.message}\n\nRun: {flow_run.id}", quote=False)
        block.notify(body, subject=f"h5press: {flow_run.name} {(state.name or 'failed').lower()}")
