"""How batches that are read ahead reach the training loop."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from h5press.datasets.loading.flattening import PackedBatch
from h5press.storage.files import Array
from h5press.storage.threads import idle_cores, stand_in_for_main

# Each tensor in shared memory costs a file, a connection to pass it on, and a fault for each page on both sides.
_MOST_PIPED_BYTES = 1 << 20
_HANDOVER_SECONDS, _DECODING_SECONDS, _STREAK = 2e-4, 0.01, 3


def ahead_if_it_pays[T, R](function: Callable[[T], R], items: Iterator[T], threads: int, ahead: int) -> Iterator[R]:
    """`map`. Threads take over once reading and the caller's work both take longer than a handover from one does,
    or if reading is slow and they are more than would share one batch."""
    streak = 0
    for item in items:
        began = time.perf_counter()
        result = function(item)
        given = time.perf_counter()
        yield result
        reading, using = given - began, time.perf_counter() - given
        is_slow = min(reading, using) > _HANDOVER_SECONDS or (reading > _DECODING_SECONDS and threads > idle_cores())
        if (streak := streak + 1 if is_slow else 0) == _STREAK:
            yield from on_threads(function, items, threads, ahead)


def on_threads[T, R](function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Iterator[R]:
    """`map`, in order, with up to `ahead` results begun before they are asked for."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, "h5press-loader", stand_in_for_main)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Piped:
    """It is a tensor again once it is unpickled."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def for_the_pipe(batch: Any) -> Any:
    """In a worker process: has the batch's small tensors sent by value."""
    if type(batch) is dict:
        return {name: for_the_pipe(value) for name, value in batch.items()}
    if type(batch) is PackedBatch:
        batch.update(for_the_pipe(dict(batch)))
    if type(batch) is tuple:
        return tuple(map(for_the_pipe, batch))
    if type(batch) is torch.Tensor:
        with suppress(TypeError, RuntimeError):  # NumPy cannot hold it, or it needs a gradient
            if batch.nbytes <= _MOST_PIPED_BYTES and batch.is_contiguous():
                return _Piped(batch.numpy())
    return batch
