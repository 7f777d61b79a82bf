"""Every use of PyTorch's private names. A test fails if one of them moves."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data._utils.pin_memory import pin_memory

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
_usual_collators: dict[Any, Any] = {}


def _collates_as_usual() -> bool:
    """Other libraries add collators for their own types, which is harmless. A user may replace one for ours."""
    collators = default_collate_fn_map.items()
    foreign = [
        kind for kind, function in collators if getattr(function, "__module__", None) != default_collate.__module__
    ]
    return not any(issubclass(ours, kind) for kind in foreign for ours in _COLLATED_TYPES)


def waiting_collate_fn() -> Any:
    """For `__getitems__`: the function that its caller will hand the rows to, if that is a DataLoader.

    Then nobody else can see them, and building rows only to have them stacked again can be skipped.
    """
    frame: Any = sys._getframe(1).f_back
    while frame is not None and frame.f_code is _SUBSET_FETCH:
        frame = frame.f_back
    return frame.f_locals["self"].collate_fn if frame is not None and frame.f_code is _FETCH else None


def is_usual_default_collate(collate_fn: Any) -> bool:
    if collate_fn is not default_collate:
        return False
    if _usual_collators != default_collate_fn_map:
        if not _collates_as_usual():
            return False
        _usual_collators.clear()
        _usual_collators.update(default_collate_fn_map)
    return True


def pinning[T](make: Callable[[T], Any]) -> Callable[[T], Any]:
    """Pins what it makes, in any thread, for the accelerator that is current in this one."""
    device = torch.accelerator.current_device_index()

    def make_pinned(given: T) -> Any:
        with torch.accelerator.device_index(device):
            return pin_memory(make(given))

    return make_pinned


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
