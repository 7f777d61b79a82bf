"""The Prefect flows: `pack` and `verify`. Both take a `Recipe`. `flow_job` is for a flow of your own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import h5press.tasks  # noqa: F401  (which turns Prefect's reports of usage off)

if TYPE_CHECKING:
    from h5press.flows.graphs import flow_job, pack, verify  # type: ignore[attr-defined]

__all__ = ["flow_job", "pack", "verify"]


def __getattr__(name: str) -> Any:
    """The flows load on first use, so that a server can be started while they do."""
    if name not in __all__:
        raise AttributeError(f"module 'h5press.flows' has no attribute {name!r}")
    return getattr(import_module("h5press.flows.graphs"), name)
