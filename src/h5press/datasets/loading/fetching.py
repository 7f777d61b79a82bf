"""Fetches the rows of the coming batches from a bucket, while the earlier ones are trained on."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from h5press.datasets.loading.order import Widener
from h5press.datasets.loading.steps import Step
from h5press.storage.files import Array
from h5press.storage.remote.pages import Arrival, wait_for

_GROUP_BYTES, _MOST_GROUP_ROWS, _GROUPS_AHEAD = 24 << 20, 1 << 16, 3
_SAMPLED_ROWS = 512


type Fetch = Callable[[Array], Collection[Arrival]]
"""Starts bringing some rows, and gives nothing to wait for if all are here."""


class _Fetcher:
    """Once a group was here already, the next ones are only sampled, since looking up each row would slow a cached
    epoch. A row that this misses is fetched when it is read."""

    def __init__(self, fetch: Fetch, widen: Widener | None) -> None:
        self._fetch, self._widen, self._was_cached, self._is_first = fetch, widen, False, True

    def __call__(self, rows: Array) -> Collection[Arrival]:
        if self._was_cached and not self._fetch(rows[:: 1 + len(rows) // _SAMPLED_ROWS]):
            return ()
        is_first, self._is_first = self._is_first, False
        arrivals = self._fetch(np.concatenate([self._widen(rows), rows]) if self._widen and not is_first else rows)
        self._was_cached = not arrivals and not is_first
        return arrivals


def _groups(batches: Iterator[Step], most_rows: int) -> Iterator[list[Step]]:
    group, count, wanted = list[Step](), 0, 0  # so the first batch is a group by itself
    for batch in batches:
        group.append(batch)
        count += len(batch[1])
        if count >= wanted:
            yield group
            group, count, wanted = [], 0, most_rows
    if group:
        yield group


def _once_here(group: list[Step], fetching: Future[Collection[Arrival]]) -> list[Step]:
    wait_for(fetching.result())
    return group


def fetched_ahead(batches: Iterator[Step], fetch: Fetch, row_bytes: float, widen: Widener | None) -> Iterator[Step]:
    """The same batches, each once it is in the cache, where worker processes find it too.

    The first is fetched alone, and without the rest of its blocks, so that nothing delays it.
    """
    most_rows = max(1, min(_MOST_GROUP_ROWS, int(_GROUP_BYTES / max(1, row_bytes))))
    pending: deque[tuple[list[Step], Future[Collection[Arrival]]]] = deque()
    threads, ahead, fetcher = ThreadPoolExecutor(1, "h5press-ahead"), 0, _Fetcher(fetch, widen)
    try:
        for group in _groups(batches, most_rows):
            pending.append((group, threads.submit(fetcher, np.concatenate([rows for _, rows in group]))))
            if len(pending) > ahead:
                yield from _once_here(*pending.popleft())
                ahead = _GROUPS_AHEAD
        while pending:
            yield from _once_here(*pending.popleft())
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
