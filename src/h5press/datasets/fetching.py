"""Fetches the rows of the coming batches from a bucket, while the earlier ones are trained on."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from h5press.storage.files import Array

_GROUP_BYTES, _MOST_GROUP_ROWS, _GROUPS_AHEAD = 24 << 20, 1 << 16, 3


class Remote(NamedTuple):
    """Of a dataset in a bucket. `row_bytes` is the mean over all columns, and `fetch` brings some of its rows."""

    row_bytes: float
    fetch: Callable[[Array], None]


def fetched_ahead(batches: Iterator[Array], remote: Remote, widen: Callable[[Array], Array] | None) -> Iterator[Array]:
    """The same batches, each once it is in the cache, where worker processes find it too.

    Groups of batches start small and alone, so that nothing delays the first.
    """
    most_rows = max(1, min(_MOST_GROUP_ROWS, int(_GROUP_BYTES / max(1, remote.row_bytes))))
    pending: deque[tuple[list[Array], Future[None]]] = deque()
    threads, ahead = ThreadPoolExecutor(_GROUPS_AHEAD, "h5press-ahead"), 0
    try:
        while True:
            group, count = [], 0
            for batch in batches:
                group.append(batch)
                if (count := count + len(batch)) >= most_rows or not ahead:
                    break
            if group:
                rows = np.concatenate(group)
                pending.append((group, threads.submit(remote.fetch, widen(rows) if widen else rows)))
            if len(pending) > ahead or not group:
                if not pending:
                    return
                ready, fetching = pending.popleft()
                fetching.result()
                ahead = _GROUPS_AHEAD
                yield from ready
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
