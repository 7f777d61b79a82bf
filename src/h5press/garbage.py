"""Pauses the garbage collector, where it would only cost time, or could wait for ever."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: list[bool] = []
os.register_at_fork(after_in_child=lambda: gc.enable() if any(_pauses) else None)
os.register_at_fork(after_in_child=_pauses.clear)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pauses may overlap, also on several threads. The last to end turns the collector on, if it was on."""
    _pauses.append(gc.isenabled() or any(_pauses))
    gc.disable()
    try:
        yield
    finally:
        if _pauses and _pauses.pop() and not _pauses:
            gc.enable()


@contextmanager
def loading_for_good() -> Iterator[None]:
    """For imports in h5press's own programs. Modules are never garbage, so no later collection looks at them."""
    with without_collecting():
        yield
        gc.freeze()
