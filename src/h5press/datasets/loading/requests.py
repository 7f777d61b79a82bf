"""What passes between a loader and its dataset, and the random numbers that the user's code gets for a batch."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.format.readable import Rows, positions
from h5press.sources.seeding import find_generators, keeping_random_state, seed_everything, seed_generators
from h5press.storage.files import Array
from h5press.storage.hashes import scrambled

_MOST_SEARCHED_FUNCTIONS = 16
_generators: dict[int, tuple[Any, list[Any]]] = {}


class BatchRequest(NamedTuple):
    """The index that makes one of our datasets return a `Reply`: a whole batch, or its rows in a list.

    `positions` are those of the rows in the epoch's order. `collation` is whatever the dataset gave its loader.
    """

    positions: Rows
    rows: Array
    collation: Any
    as_list: bool
    seed: int
    epoch: int

    def fractions(self) -> Array:
        """A random number below 1 for each row, which is the same however the rows are batched or dealt."""
        key = np.uint64(xxh3_64_intdigest(f"{self.seed} {self.epoch}".encode()))
        fractions: Array = (scrambled(positions(self.positions).astype(np.uint64) + key) >> 11) / 2**53
        return fractions

    def seeded(self, step: str, users_code: Any, work: Callable[[], Any]) -> Any:
        """The numbers depend on the batch alone: not on workers, on a resume, or on what else draws from them."""
        if id(users_code) not in _generators:
            if len(_generators) >= _MOST_SEARCHED_FUNCTIONS:
                _generators.clear()
            _generators[id(users_code)] = users_code, find_generators([users_code])
        seed = xxh3_64_intdigest(f"{step} {self.seed} {self.epoch} {self.positions[0]}".encode())
        with keeping_random_state():
            seed_everything(seed, on_devices=False)
            random.seed(seed + 1)  # from one seed, Python and NumPy draw the same numbers
            seed_generators(seed, _generators[id(users_code)][1])
            return work()

    def answer(self, transform: Any, read: Callable[[], Any]) -> Reply:
        return Reply(self.seeded("transform", transform, read) if transform else read(), self)


class Reply(NamedTuple):
    content: Any
    request: BatchRequest
