"""The stages, called one after the other."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from h5press.errors import RecipeError
from h5press.format.folder.history import until_it_wins
from h5press.packing import stages
from h5press.packing.chains import upstream_of
from h5press.packing.evaluate.steps import dtype_name
from h5press.packing.job import Live, Summary
from h5press.packing.progress import bars
from h5press.packing.workspace import open_job
from h5press.recipe import Recipe
from h5press.storage.files import StrPath

if TYPE_CHECKING:
    from h5press.datasets.rows import HDFDataset


@until_it_wins
def run_stages(recipe: Recipe, live: Live, verbose: bool | int | None = None) -> Summary:
    if upstream := upstream_of(recipe):
        run_stages(upstream, Live(), verbose)
    with open_job(recipe, live, bars(verbose)) as job:
        plan = stages.plan(job)
        scanned = stages.scan(job, plan)
        layout = stages.infer(job, scanned)
        draft = stages.create(job, layout)
        filled = stages.fill(job, draft)
        verified = stages.checksum(job, filled)
        checked = stages.check(job, verified)
        return stages.attributes(job, checked)


def pack_to_hdf(
    dataset: Any,
    hdf_fpath: StrPath,
    pre_transform: Callable[[Any], Any] | str | None = None,
    *,
    batch_size: int = 32,
    num_workers: int | Literal["auto"] = "auto",
    skip_scan: bool = False,
    file_kwds: Mapping[str, Any] | None = None,
    col_kwds: Mapping[str, Any] | None = None,
    user_attrs: Any = None,
    exists: Literal["error", "overwrite", "skip", "update"] = "error",
    ds_kwds: Mapping[str, Any] | None = None,
    verbose: bool | int | None = None,
    compression: Literal["zstd", "lz4", "gzip"] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    seed: int | None = None,
    batch_transform: Callable[[Any], Any] | str | None = None,
    executor: Any = None,
    **options: Any,
) -> "HDFDataset":  # noqa: UP037  (in quotes, `help` can show it without PyTorch)
    """Packs a dataset into a verified HDF5 file, or a folder pack if the path ends in `/`, and opens it with `ds_kwds`.

    `dataset` is anything with `len` and indexing, an iterable, a mapping of columns, or a path as a recipe's `source`
    takes it; None goes with `arrays`. `executor` is a Dask client or any `concurrent.futures.Executor`. `verbose`
    turns the progress bars on or off. Every other option of a recipe is accepted too.
    The dataset that is returned has the run's counts and notes as `summary`.
    """
    if options.get("dry_run"):
        raise RecipeError("A dry run has no dataset to return. Use h5press pack --dry-run, or the flow.")
    if pre_transform is not None and "transform" in options:
        raise RecipeError("`transform` is another name for `pre_transform`. Pass one of them.")
    transform = options.pop("transform", pre_transform)
    objects = {"source": dataset, "transform": transform, "batch_transform": batch_transform}
    named = {name: os.fspath(value) for name, value in objects.items() if isinstance(value, str | os.PathLike)}
    recipe = Recipe.of(
        {
            **options,
            **named,
            "output": hdf_fpath,
            "batch_size": batch_size,
            "num_workers": num_workers,
            "skip_scan": skip_scan,
            "file_kwds": file_kwds,
            "col_kwds": col_kwds,
            "user_attrs": user_attrs,
            "exists": exists,
            "compression": compression,
            "dtypes": dtypes and {name: dtype_name(dtype) for name, dtype in dtypes.items()},
            "seed": seed,
        }
    )
    live = Live(**{name: value for name, value in objects.items() if name not in named}, executor=executor)
    summary = run_stages(recipe, live, verbose)
    from h5press.datasets.rows import HDFDataset

    packed = HDFDataset(summary.path, **(ds_kwds or {}))
    packed.summary = summary
    return packed
