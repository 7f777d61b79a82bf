"""The random generators that users' code draws from: the global ones, and those that a dataset or transform holds."""

import gc
import random
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from h5press.sources.code import is_project_file

_SEARCH_DEPTH, _SEARCH_WIDTH, _MOST_SEARCHED = 10, 64, 5000


def is_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    known = type(value) is random.Random or isinstance(value, np.random.Generator | np.random.RandomState)
    return known or bool(torch and isinstance(value, torch.Generator))


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        own = value.__module__ == "__main__" or is_project_file(value.__globals__.get("__file__"))
        used = [value.__globals__.get(name) for name in value.__code__.co_names if own]
        return [*used, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.CellType | types.MethodType | partial):
        return gc.get_referents(value)
    if isinstance(value, list | tuple | dict):
        return () if len(value) > _SEARCH_WIDTH else value.values() if isinstance(value, dict) else value
    if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
        return ()
    methods = [getattr(type(value), name, None) for name in ("__getitem__", "__call__", "forward")]
    return [*vars(value).values(), *methods]


def find_generators(values: Iterable[Any]) -> list[Any]:
    """Each worker gets a copy of these, and would draw the same numbers from it as the others."""
    found, seen = list[Any](), dict[int, Any]()
    for _ in range(_SEARCH_DEPTH):
        fresh = {id(value): value for value in islice(values, _MOST_SEARCHED) if id(value) not in seen}
        seen |= fresh
        ordinary = [value for value in fresh.values() if hasattr(value, "__class__")]  # NumPy has one that is not
        found += filter(is_generator, ordinary)
        values = [held for value in ordinary for held in _held_by(value)]
    return found


def seed_generators(seed: int, generators: Sequence[Any]) -> None:
    for number, generator in enumerate(generators, 1):
        own = (seed + number * 0x9E3779B97F4A7C15) % 2**63
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed(divmod(own, 2**32))
        else:
            (generator.seed if isinstance(generator, random.Random) else generator.manual_seed)(own)


def seed_everything(seed: int, on_devices: bool = True) -> None:
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**64)
        if on_devices and torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed % 2**64)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Packing in the caller's process must not change what the caller draws next from the global generators."""
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
