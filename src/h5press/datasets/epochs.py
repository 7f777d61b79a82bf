"""The epoch of a dataset of random crops, which it must work out for itself in a stock DataLoader."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import get_worker_info

_MOST_SLOTS = 1 << 22


def _rank(otherwise: int) -> int:
    is_running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_running else otherwise


class Epochs:
    """A loader that asks for an index a second time has begun the next epoch. All its workers share this memory."""

    def __init__(self, seed: int, length: int) -> None:
        self._shared = torch.tensor([seed, 0], device="cpu").share_memory_()
        slots = max(1, min(length, _MOST_SLOTS))
        # For each index: 1 + the epoch in which it was last asked for, and 1 + the worker that did.
        self._asked = torch.zeros((2, slots), dtype=torch.int32, device="cpu").share_memory_()
        self._rank = int(os.environ.get("RANK", 0))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rank": _rank(self._rank)}  # a spawned worker is in no process group

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()
        self._asked.share_memory_()

    @property
    def seed(self) -> int:
        return int(self._shared[0])

    @seed.setter
    def seed(self, seed: int) -> None:
        self._shared[0] = seed

    def set_epoch(self, epoch: int) -> None:
        self._shared[1] = epoch
        self._asked.zero_()

    def draw(self, index: int, is_loaded: bool) -> list[int]:
        """What seeds this crop."""
        (seed, epoch), asked, worker = self._shared.tolist(), self._asked.numpy(), get_worker_info()
        if is_loaded:
            slot = index % asked.shape[1]
            if asked[0, slot] > epoch:
                self._shared[1] = epoch = int(asked[0, slot])
            asked[:, slot] = epoch + 1, worker.id + 1 if worker else 0
        return [seed, epoch, index, _rank(self._rank)]

    def state_dict(self) -> dict[str, Any]:
        """A worker gives only its own indices, since the others have read ahead."""
        (seed, epoch), asked, worker = self._shared.tolist(), self._asked.numpy(), get_worker_info()
        done = (asked[0] == epoch + 1) & (worker is None or asked[1] == worker.id + 1)
        return {"seed": seed, "epoch": epoch, "done": np.packbits(done).tobytes().rstrip(b"\0").hex()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        worker, asked = get_worker_info(), self._asked.numpy()
        if worker is None:
            self.set_epoch(state["epoch"])
        self.seed = state["seed"]
        if state["epoch"] > self._shared[1]:
            self._shared[1] = state["epoch"]
        done = np.flatnonzero(np.unpackbits(np.frombuffer(bytes.fromhex(state["done"]), np.uint8)))
        asked[:, done % asked.shape[1]] = [[state["epoch"] + 1], [worker.id + 1 if worker else 0]]
