"""The global random generators that users' code draws from: Python's, NumPy's and PyTorch's."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**64)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed % 2**64)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Packing in the caller's process must not change what the caller draws next."""
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
