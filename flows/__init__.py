"""The Prefect flows: `pack` and `verify`. Both take a `Recipe`."""

import os
from typing import TYPE_CHECKING, Any

# Prefect reports usage to its makers unless these are set before it is imported.
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("DO_NOT_TRACK", "1")

if TYPE_CHECKING:
    from h5press.flows.graphs import pack, verify

__all__ = ["pack", "verify"]


def __getattr__(name: str) -> Any:
    """The flows load on first use, so that a server can be started while they do."""
    if name not in __all__:
        raise AttributeError(f"module 'h5press.flows' has no attribute {name!r}")
    from h5press.flows import graphs

    return getattr(graphs, name)
