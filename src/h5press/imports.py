"""Loads large libraries sooner, in the programs that are h5press's own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    """Modules are never garbage. Looking through them takes a quarter of an import's time, and more at the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
