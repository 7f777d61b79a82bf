"""An executor that the job does not own: a Dask cluster, or any `concurrent.futures.Executor`."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import Any

from h5press.errors import RecipeError, missing_extra
from h5press.packing.workers.processes import loky_context
from h5press.recipe import Recipe
from h5press.storage.threads import core_count

_WAIT_SECONDS = 60


class Cluster:
    def __init__(self, given: Any, size: int | None) -> None:
        self._client = given if hasattr(given, "get_executor") else None
        if self._client is None and not isinstance(given, Executor):
            raise RecipeError(f"`executor` must be a concurrent.futures.Executor or a Dask client, not {given!r}.")
        self.executor: Executor = given.get_executor(pure=False) if self._client else given
        self.dashboard: str | None = self._client.dashboard_link if self._client else None
        if self._client:
            try:
                self._client.wait_for_workers(1, timeout=_WAIT_SECONDS)
            except TimeoutError:
                raise TimeoutError(f"The Dask cluster has had no worker for {_WAIT_SECONDS} seconds.") from None
        self.size: int = size or (sum(self._client.nthreads().values()) if self._client else core_count())

    def run_everywhere(self, function: Callable[[], object]) -> None:
        """A plain executor cannot address its workers, so each is checked when it takes its first task."""
        if self._client:
            self._client.gather(
                [
                    self._client.submit(function, workers=[worker], allow_other_workers=True, pure=False)
                    for worker in self._client.nthreads()
                ]
            )


@contextmanager
def open_cluster(recipe: Recipe, executor: Any) -> Iterator[Cluster | None]:
    size = recipe.num_workers if isinstance(recipe.num_workers, int) else None
    with ExitStack() as stack:
        if executor is None and recipe.cluster:
            try:
                from distributed import Client, LocalCluster
            except ImportError:
                raise missing_extra("`cluster`", "dask") from None
            address: Any = recipe.cluster
            if address.lower() == "local":
                import dask

                loky_context()
                # Dask's own way would run the user's `__main__` again in each worker.
                stack.enter_context(dask.config.set({"distributed.worker.multiprocessing-method": "loky"}))
                address = stack.enter_context(
                    LocalCluster(
                        n_workers=size or core_count(),
                        threads_per_worker=1,
                        dashboard_address="127.0.0.1:0",
                        silence_logs=logging.ERROR,
                    )
                )
            try:
                executor = stack.enter_context(Client(address, timeout=15, set_as_default=False))
            except (OSError, ValueError) as error:
                raise RecipeError(f"The Dask scheduler at {recipe.cluster} cannot be reached: {error}") from None
        yield None if executor is None else Cluster(executor, size)
