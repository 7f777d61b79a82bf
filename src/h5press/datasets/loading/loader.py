"""A DataLoader that asks for whole batches, shards across ranks by itself, and can resume in mid-epoch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch.utils.data import BatchSampler, DataLoader, Dataset, get_worker_info

from h5press.datasets.loading.content import Content
from h5press.datasets.loading.fetching import Fetch, fetched_ahead
from h5press.datasets.loading.flattening import PackedBatch
from h5press.datasets.loading.grouping import Grouping
from h5press.datasets.loading.handover import ahead_if_it_pays, for_the_pipe
from h5press.datasets.loading.lanes import Lanes
from h5press.datasets.loading.ordering import Epoch, Ordering, Part
from h5press.datasets.loading.requests import BatchRequest, Reply
from h5press.datasets.loading.steps import Steps
from h5press.datasets.torch_internals import pinning
from h5press.errors import DataError, RecipeError
from h5press.storage.files import Array

SOURCE = "source"


class _RebuiltError(RecipeError, TypeError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "A framework has rebuilt this loader without its order. It shards by itself, and resumes with "
            "load_state_dict. With Lightning, pass use_distributed_sampler=False. With Accelerate, leave it out of "
            "prepare() and skip_first_batches(). Otherwise use a stock DataLoader."
        )


class _Requests(BatchSampler):
    """The sampler. The loader sets what it gives before each epoch, and any other loader is refused."""

    def __init__(self) -> None:
        self.current: Iterator[BatchRequest] | None = None
        self.named_epoch: int | None = None

    @property
    def sampler(self) -> Any:  # type: ignore[override]
        raise _RebuiltError

    def __iter__(self) -> Iterator[Any]:
        current, self.current = self.current, None
        if current is None:
            raise _RebuiltError
        yield from current

    def __len__(self) -> int:
        raise _RebuiltError

    def __reduce__(self) -> tuple[Any, ...]:
        return _Requests, ()

    def set_epoch(self, epoch: int) -> None:
        """Training frameworks tell the sampler, and not the loader."""
        self.named_epoch = epoch


def _with_source(batch: Any, source: Any) -> Any:
    if isinstance(batch, PackedBatch):
        batch.source = source
        return batch
    if not isinstance(batch, dict):
        return *(batch if isinstance(batch, tuple) else [batch]), source
    if SOURCE in batch:
        raise RecipeError(f"A mix adds {SOURCE!r} to its batches, so the transform must not give that name.")
    return {**batch, SOURCE: source}


def _finished(collate_fn: Callable[[list[Any]], Any] | None, has_workers: bool, ends: Array | None, reply: Any) -> Any:
    """`ends` are those of a mix's parts."""
    if type(reply) is not Reply:
        raise _RebuiltError
    batch, request = reply
    if ends is not None:
        sources = ends.searchsorted(request.rows, "right")
        batch = (
            list(map(_with_source, batch, sources.tolist()))
            if collate_fn
            else _with_source(batch, torch.from_numpy(sources))
        )
    if collate_fn:
        batch = request.seeded("collate", collate_fn, partial(collate_fn, batch))
    return for_the_pipe(batch) if has_workers and get_worker_info() else batch


def _world_size() -> int:
    is_running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_running else 1


def _can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"


def has_own_items(dataset: Any, ours: type[Any]) -> bool:
    """Whether it is a subclass with its own idea of an item, which reading whole batches would skip."""
    return type(dataset).__getitem__ is not ours.__getitem__


def refuse_own_items(dataset: Any, ours: type[Any]) -> None:
    if has_own_items(dataset, ours):
        raise RecipeError("loader() reads whole batches, so it would skip your __getitem__. Use a stock DataLoader.")


class Feed(NamedTuple):
    """What a dataset tells its loader.

    `selection` tells its rows from others of the same content, and `collation` is handed back with each request.
    `even` gives all ranks as many steps without a shuffle too, and `exact` keeps `source` out of a mix's batches.
    """

    content: Content
    selection: str
    parts: Sequence[Part]
    collation: Any = None
    grouping: Grouping | None = None
    fetch: Fetch | None = None
    suits_threads: bool = False
    even: bool = False
    exact: bool = False


class _Plan(NamedTuple):
    """An epoch, the steps that are left of it, and the number of them in all."""

    epoch: Epoch
    steps: Steps
    whole: int


class Loader(DataLoader[Any]):
    """Made by a dataset's `loader()`. Other options, such as `num_workers` and `pin_memory`, go to DataLoader.

    Each pass is a new epoch, unless `set_epoch` says which. `seed` decides the order, and the random numbers of
    transforms and of `collate_fn`; by default it comes from PyTorch's generator. Under `torch.distributed` every rank
    must make the loader. `distributed` may be the process group to deal the rows to, or False to read alone.
    `weights` has a number for each row, in proportion to which it is drawn.
    A `collate_fn` gets a list of rows, as it would in any DataLoader. Workers are threads where a batch is only copied,
    or decoded outside the GIL, unless `collate_fn`, `worker_init_fn` or `timeout` needs processes. Such threads start
    only once the training step takes long enough for reading ahead to pay.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        feed: Feed,
        batch_size: int | None,
        shuffle: bool,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        distributed: Any = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        weights: Any = None,
        **options: Any,
    ) -> None:
        if of_rows := {"pad", "bucket", "max_tokens", "packed", "crop", "balance"} & options.keys():
            raise RecipeError(f"`{min(of_rows)}` is for the rows of an HDFDataset, and not for windows or volumes.")
        refused = {"sampler", "batch_sampler"} & options.keys() | (
            {"in_order"} if options.get("in_order") is False else set()
        )
        if refused:
            raise RecipeError(f"loader() decides the order itself. For `{min(refused)}`, use a stock DataLoader.")
        if seed is not None and seed < 0:
            raise RecipeError("`seed` must not be negative.")
        self._requests = _Requests()
        self._ordering = ordering = Ordering(feed.parts, batch_size, shuffle, drop_last, weights, feed.grouping)
        ends = ordering.edges[1:] if ordering.is_mix and not feed.exact else None
        finish = partial(_finished, collate_fn, bool(options.get("num_workers")), ends)
        super().__init__(dataset, batch_size=None, sampler=self._requests, collate_fn=finish, **options)
        # Passing such a batch on from a process would cost more than the process saves.
        self._threads_suffice = feed.suits_threads and not (collate_fn or self.worker_init_fn or self.timeout)
        self._feed, self._content, self._as_list = feed, feed.content, collate_fn is not None
        self._even, self._drop_last = feed.even or shuffle, drop_last
        self._fixed = {**ordering.fixed, "selection": feed.selection}
        self._seed = int(torch.randint(2**62, (), generator=self.generator, device="cpu") if seed is None else seed)
        self._rank, self._ranks, self._world = 0, 1, _world_size() if distributed is not False else None
        if self._world not in (None, 1):
            self._join_ranks(None if distributed is True else distributed, has_seed=seed is not None)
        self._epoch = self._start = self._position = 0
        self._epoch_used = False
        self._planned: tuple[Any, _Plan] | None = None

    def _join_ranks(self, group: Any, has_seed: bool) -> None:
        """Ranks of different groups share their batches, so a seed that was drawn is agreed on by all."""
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise RecipeError("`distributed` is True, False, or a process group that this rank belongs to.")
        self._rank, self._ranks = torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
        asked = group if has_seed else None
        everyone: list[Any] = [None] * torch.distributed.get_world_size(asked)
        mine = {"digest": self._content.outline, **self._fixed, "batch_size": self._ordering.batch_size}
        mine["lanes"] = self._ordering.lanes
        torch.distributed.all_gather_object(everyone, (self._seed, mine), asked)
        self._seed, first = everyone[0]
        for rank, (_, theirs) in enumerate(everyone):
            for name in (name for name in first if first[name] != theirs[name]):
                raise DataError(
                    f"Ranks 0 and {rank} opened different versions of the data, or set the loader up differently: "
                    f"{name} is {first[name]} and {theirs[name]}. Give every rank the same version=."
                )

    def _plan(self) -> _Plan:
        if self._world is not None and _world_size() > self._world:
            raise RecipeError(
                "The loader was made before the process group, so every rank would read all the rows. Make it "
                "afterwards (with Lightning, in train_dataloader), or pass distributed=False."
            )
        if self._requests.named_epoch is not None:
            self.set_epoch(self._requests.named_epoch)
        if self._epoch_used:
            self.set_epoch(self._epoch + 1)
        key = self._seed, self._epoch, self._start, self._ordering.lanes
        if self._planned is None or self._planned[0] != key:
            epoch = self._ordering.epoch(self._seed, self._epoch)
            whole, left = (
                Steps(start, epoch.length, epoch.ends, self._ranks, self._even, self._drop_last)
                for start in (0, self._start)
            )
            self._planned = key, _Plan(epoch, left, whole.count(self._rank))
        return self._planned[1]

    def __len__(self) -> int:
        """The steps of a whole epoch, also after a resume."""
        return (self._planned[1] if self._planned and self._epoch_used else self._plan()).whole

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """The epoch is fixed at the first batch. The position counts what the caller has been given."""
        (order, _, _, drawn), steps, _ = self._plan()
        epoch, self._epoch_used, batches, feed = self._epoch, True, steps.batches(self._rank, order), self._feed
        if feed.fetch:
            owns_blocks = order is drawn or self._ranks == 1  # batches that are cut by length go to any rank
            row_bytes = max(part.remote_bytes or 0 for part in feed.parts)
            batches = fetched_ahead(batches, feed.fetch, row_bytes, drawn.widener() if owns_blocks else None)
        collation, as_list, seed = feed.collation, self._as_list, self._seed
        self._requests.current = (BatchRequest(at, rows, collation, as_list, seed, epoch) for at, rows in batches)
        for done, batch in enumerate(self._batches(), 1):
            self._position = steps.position_after(done)
            yield batch
        self.set_epoch(epoch + 1)

    def _batches(self) -> Iterator[Any]:
        workers, read, finish = self.num_workers, self.dataset.__getitem__, self.collate_fn
        if workers and not self._threads_suffice:
            return super().__iter__()

        # In this process, DataLoader's own iterator would cost as much as reading a batch of small rows.
        def batch(request: Any) -> Any:
            return finish(read(request))

        make = pinning(batch) if self.pin_memory and _can_pin() else batch
        requests, ahead = iter(self._requests), workers * (self.prefetch_factor or 0)
        return ahead_if_it_pays(make, requests, workers, ahead) if workers else map(make, requests)

    def set_epoch(self, epoch: int) -> None:
        """After `load_state_dict`, naming the same epoch keeps its place."""
        self._requests.named_epoch = None
        if epoch != self._epoch or self._epoch_used:
            self._epoch, self._start, self._position, self._epoch_used = int(epoch), 0, 0, False

    @property
    def epoch(self) -> int:
        return self._epoch

    def state_dict(self) -> dict[str, Any]:
        """The same on all ranks that have taken the same number of steps."""
        content = {"digest": self._content.digest, "versions": self._content.versions, "parts": self._content.parts}
        place = {"seed": self._seed, "epoch": self._epoch, "position": self._position}
        return {**content, **self._fixed, **place, "lanes": [lanes and list(lanes) for lanes in self._ordering.lanes]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The number of ranks and workers may have changed, and without bucketing so may the batch size.

        The state says which kind of shuffle goes on, so one that was saved on a URL also fits a local copy.
        """
        if state["digest"] != self._content.digest:
            advice = Content.advice(state.get("versions", [state["digest"]]))
            raise DataError(f"The state was saved on other data than this loader reads. {advice}")
        if (parts := state.get("parts", self._content.parts)) != self._content.parts:
            raise DataError(f"The state was saved on {parts}, and this loader reads {self._content.parts}.")
        for name, value in self._fixed.items():
            if state.get(name, value if name == "lengths" else None) != value:
                raise DataError(f"The state was saved with {name} {state.get(name)}, and this loader has {value}.")
        self._seed, self._epoch, self._epoch_used = state["seed"], state["epoch"], False
        self._ordering.lanes = [lanes and Lanes(*lanes) for lanes in state.get("lanes", [None])]
        self._start = self._position = state["position"]
        self._requests.named_epoch = None
