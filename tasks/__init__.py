"""One thin Prefect task for each stage, and the artifacts that they publish."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Prefect reports usage to its makers unless these are set before it is imported.
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("DO_NOT_TRACK", "1")

if TYPE_CHECKING:
    from h5press.tasks.stages import attributes, check, checksum, create, fill, infer, plan, scan

__all__ = ["plan", "scan", "infer", "create", "fill", "checksum", "check", "attributes"]  # noqa: RUF022  (in order)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'h5press.tasks' has no attribute {name!r}")
    return getattr(import_module("h5press.tasks.stages"), name)
