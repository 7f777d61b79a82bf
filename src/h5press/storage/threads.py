"""Threads for work that runs outside the GIL, used only where cores are idle."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

THREADED_COPY_BYTES = 4 << 20
_MOST_THREADS, _MOST_WAITING = 8, 32


@cache
def core_count() -> int:
    """Within this process's affinity, and its container's quota."""
    import loky

    return int(loky.cpu_count())


_thread = threading.local()


def stand_in_for_main() -> None:
    """For a thread that does what the main one otherwise would, and so may share its work out too."""
    _thread.stands_in = True


def idle_cores() -> int:
    """One inside a worker process or thread, whose siblings have the other cores."""
    is_main = threading.current_thread() is threading.main_thread() or hasattr(_thread, "stands_in")
    if multiprocessing.parent_process() or not is_main:
        return 1
    return max(1, min(_MOST_THREADS, core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="h5press-read")


os.register_at_fork(after_in_child=_helpers.cache_clear)


def spread[T, R](function: Callable[[T], R], items: Sequence[T], worthwhile: bool = True) -> list[R]:
    """`list(map(function, items))`, shared among the idle cores."""
    threads = min(len(items), idle_cores()) if worthwhile else 1
    if threads <= 1:
        return list(map(function, items))
    results: dict[int, R] = {}
    positions = iter(range(len(items)))

    def work() -> None:
        for position in positions:
            results[position] = function(items[position])

    helpers = [_helpers().submit(work) for _ in range(threads - 1)]
    work()
    for helper in helpers:
        helper.result()
    return [results[position] for position in range(len(items))]


def overlap[T, R](function: Callable[[T], R], items: Sequence[T], is_remote: bool) -> list[R]:
    """`list(map(function, items))`, all at once where each waits for a bucket."""
    if not is_remote or len(items) <= 1:
        return list(map(function, items))
    threads = ThreadPoolExecutor(_MOST_WAITING, "h5press-wait")
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(cancel_futures=True)
