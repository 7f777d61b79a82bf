"""Puts the ways of ordering together: each part is shuffled or drawn, the parts are mixed, and the result is cut."""

from collections.abc import Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from h5press.datasets.loading.grouping import Grouping
from h5press.datasets.loading.lanes import LaneOrder, Lanes
from h5press.datasets.loading.mixture import Mixture, Walk
from h5press.datasets.loading.order import Listed, Order, Permutation, Weights
from h5press.errors import RecipeError
from h5press.storage.files import Array


class Part(NamedTuple):
    """`remote_bytes` is the mean size of a row in a bucket. `share` is None but in a mix."""

    length: int
    remote_bytes: float | None = None
    share: float | None = None


class Epoch(NamedTuple):
    """`ends` is a batch size, or where each batch ends. `drawn` is the order before it was cut."""

    order: Order
    length: int
    ends: int | Array
    drawn: Order


def checked_weights(given: Any, count: int, what: str) -> Array:
    """One for each of `count` rows or datasets."""
    try:
        weights = np.asarray(given.detach().cpu().double() if hasattr(given, "detach") else given, np.float64)
    except TypeError, ValueError:
        raise RecipeError(f"`weights` must be numbers, one for each {what}.") from None
    if weights.shape != (count,):
        raise RecipeError(f"`weights` needs one number for each {what}, so {count:,}, and has shape {weights.shape}.")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        at = is_valid.argmin()
        raise RecipeError(f"The weight of {what} {at} is {weights[at]}. Weights must be finite, and not negative.")
    if not weights.any():
        raise RecipeError("`weights` are all zero, so there is nothing to draw.")
    return weights


class Ordering:
    """`lanes` say, for each part, whether it is shuffled in blocks. A state that is loaded replaces them."""

    def __init__(
        self,
        parts: Sequence[Part],
        batch_size: int | None,
        shuffle: bool,
        drop_last: bool,
        weights: Any,
        grouping: Grouping | None,
    ) -> None:
        self._parts, self._shuffle, self._drop_last, self._grouping = parts, shuffle, drop_last, grouping
        max_tokens = grouping and grouping.max_tokens
        if not all(size is None or (isinstance(size, Integral) and size >= 1) for size in (batch_size, max_tokens)):
            raise RecipeError("`batch_size` and `max_tokens` must be whole numbers of at least 1.")
        if weights is not None and not shuffle:
            raise RecipeError("`weights` and `balance` draw rows at random, so they need shuffle=True.")
        self.batch_size = int(batch_size) if batch_size else None if max_tokens else 32
        self.edges = np.cumsum([0, *(part.length for part in parts)])
        self.length, self.is_mix = int(self.edges[-1]), parts[0].share is not None
        weights = None if weights is None else checked_weights(weights, self.length, "row")
        self._weights = None if weights is None else self._by_part(weights)
        self.lanes = [
            Lanes.of(part.length, part.remote_bytes) if part.remote_bytes and shuffle and weights is None else None
            for part in parts
        ]
        if grouping:
            grouping.check()
            self._grouping = grouping._replace(keeps_shares=self.is_mix)
        self.fixed: dict[str, Any] = {
            "rows": self.length,
            "shuffle": shuffle,
            "bucketing": grouping and [self.batch_size, max_tokens, drop_last, *["packed"] * grouping.is_packed],
            "lengths": xxh3_64_hexdigest(np.ascontiguousarray(grouping.lengths).data) if grouping else None,
            "weights": None if weights is None else xxh3_64_hexdigest(weights.tobytes()),
            "mix": [[part.length, part.share] for part in parts] if self.is_mix else None,
        }
        """What a state must agree in."""

    def _by_part(self, weights: Array) -> list[Weights | None]:
        found = np.split(weights, self.edges[1:-1])
        for number, (part, own) in enumerate(zip(self._parts, found)):
            if part.share and not own.any():
                raise RecipeError(f"All rows of dataset {number} have the weight zero, so its share cannot be drawn.")
        return [Weights(own) if own.any() else None for own in found]

    def _of_part(self, number: int, lanes: Lanes | None, seed: int, epoch: int) -> Order:
        length = self._parts[number].length
        key = [seed, epoch, 2 + number] if self.is_mix else [seed, epoch]  # the key that ends in 1 shuffles the batches
        if self._weights and (weights := self._weights[number]):
            return weights.draw(key)
        if lanes:
            return LaneOrder(length, lanes, key)
        return Permutation(length, key) if self._shuffle else Order()

    def _drawn(self, lanes: Sequence[Lanes | None], seed: int, epoch: int) -> Order:
        if not self.is_mix:
            return self._of_part(0, lanes[0], seed, epoch)
        walks = [Walk(part.length, partial(self._of_part, at, lanes[at], seed)) for at, part in enumerate(self._parts)]
        shares = np.array([part.share for part in self._parts])
        # Such epochs are all alike, but in later ones rounding would break the ties between parts differently.
        repeats = not self._shuffle and np.allclose(shares * self.length, np.diff(self.edges), rtol=1e-12, atol=0)
        return Mixture(walks, shares, 0 if repeats else epoch, any(lanes))

    @cached_property
    def _batch_count(self) -> int | None:
        """Under `max_tokens`, every shuffle has as many batches: frameworks ask for that number only once."""
        if not (self._grouping and self._grouping.max_tokens and self._shuffle):
            return None
        typical = self._drawn([None] * len(self._parts), 0, 0).slice(0, self.length)
        return self._grouping.enough_batches(typical, self.batch_size, self.is_mix or bool(self._weights))

    def epoch(self, seed: int, epoch: int) -> Epoch:
        drawn, length = self._drawn(self.lanes, seed, epoch), self.length
        if self._grouping is None:
            return Epoch(drawn, length, self.batch_size or 1, drawn)
        if self._drop_last and self.batch_size and not self._grouping.max_tokens:
            length -= length % self.batch_size
        generator = np.random.default_rng([seed, epoch, 1]) if self._shuffle else None
        rows, ends = self._grouping.cut(drawn.slice(0, length), self.batch_size, generator, self._batch_count)
        return Epoch(Listed(rows), len(rows), ends, drawn)
