"""Fetches the rows of the coming batches from a bucket, while the earlier ones are trained on."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from h5press.storage.files import Array
from h5press.storage.remote.pages import Arrival, wait_for

_GROUP_BYTES, _MOST_GROUP_ROWS, _GROUPS_AHEAD = 24 << 20, 1 << 16, 3


class Remote(NamedTuple):
    """Of a dataset in a bucket. `row_bytes` is the mean over all columns, and `fetch` starts bringing some rows."""

    row_bytes: float
    fetch: Callable[[Array], Collection[Arrival]]


def fetched_ahead(batches: Iterator[Array], remote: Remote, widen: Callable[[Array], Array] | None) -> Iterator[Array]:
    """The same batches, each once it is in the cache, where worker processes find it too.

    The first is fetched alone, and without the rest of its blocks, so that nothing delays it.
    """
    most_rows = max(1, min(_MOST_GROUP_ROWS, int(_GROUP_BYTES / max(1, remote.row_bytes))))
    pending: deque[tuple[list[Array], Future[Collection[Arrival]]]] = deque()
    threads, ahead = ThreadPoolExecutor(1, "h5press-ahead"), 0
    try:
        while True:
            group, count = [], 0
            for batch in batches:
                group.append(batch)
                if (count := count + len(batch)) >= most_rows or not ahead:
                    break
            if group:
                rows = np.concatenate(group)
                rows = np.concatenate([widen(rows), rows]) if widen and ahead else rows
                pending.append((group, threads.submit(remote.fetch, rows)))
            if len(pending) > ahead or not group:
                if not pending:
                    return
                ready, fetching = pending.popleft()
                wait_for(fetching.result())
                yield from ready
                ahead = _GROUPS_AHEAD
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
