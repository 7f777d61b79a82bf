"""Every use of PyTorch's private names. A test fails if one of them moves."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher

_FETCH, _SUBSET_FETCH = _MapDatasetFetcher.fetch.__code__, Subset.__getitems__.__code__
_ITERABLE_FETCH = _IterableDatasetFetcher.fetch.__code__


class Collated:
    """A finished batch. In a list of its own, it passes through `default_collate` unchanged."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


class _WantsGradient(torch.Tensor):
    """In a worker, `default_collate` stacks into shared memory, which it cannot do for tensors that need gradients."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def _stack_wanting_gradient(batch: list[torch.Tensor], **_: Any) -> torch.Tensor:
    return torch.stack([tensor.detach() for tensor in batch]).requires_grad_()


default_collate_fn_map[Collated] = lambda batch, **_: batch[0].batch
default_collate_fn_map[_WantsGradient] = _stack_wanting_gradient
_COLLATED_TYPES = (dict, tuple, torch.Tensor, np.ndarray, np.float64, np.int64, np.bool_, float, bool, str)


@lru_cache(1)
def _collates_as_usual(collators: tuple[tuple[Any, Any], ...]) -> bool:
    """Other libraries add collators for their own types, which is harmless. A user may replace one for ours."""
    foreign = [
        kind for kind, function in collators if getattr(function, "__module__", None) != default_collate.__module__
    ]
    return not any(issubclass(ours, kind) for kind in foreign for ours in _COLLATED_TYPES)


def goes_straight_to_default_collate() -> bool:
    """For `__getitems__`: whether its caller is a DataLoader that will hand the rows to `default_collate`.

    Then nobody else can see them, and building rows only to have them stacked again can be skipped.
    """
    frame: Any = sys._getframe(1).f_back
    while frame is not None and frame.f_code is _SUBSET_FETCH:
        frame = frame.f_back
    if frame is None or frame.f_code is not _FETCH:
        return False
    return frame.f_locals["self"].collate_fn is default_collate and _collates_as_usual(
        tuple(default_collate_fn_map.items())
    )


def is_in_a_loader() -> bool:
    """Whether a DataLoader is asking, through whatever wraps the dataset."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not _FETCH and frame.f_code is not _ITERABLE_FETCH:
        frame = frame.f_back
    return frame is not None


def wanting_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """A leaf that requires a gradient, and can be collated and sent from a worker."""
    leaf = tensor.detach()
    return (leaf.as_subclass(_WantsGradient) if get_worker_info() else leaf).requires_grad_()
