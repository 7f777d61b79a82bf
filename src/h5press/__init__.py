"""Pack slow datasets into verified HDF5 files, and train from them at memory speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from h5press import distributed as distributed
    from h5press.api.diff import diff
    from h5press.api.pack import pack_to_hdf
    from h5press.api.verify import verify
    from h5press.api.versions import pin, rollback, versions
    from h5press.datasets.frames import Domain, Multi, ReMatcher, Single
    from h5press.datasets.mixing import mix
    from h5press.datasets.rows import HDFDataset
    from h5press.datasets.tensor_groups import HDF5Handler
    from h5press.datasets.time_steps import StepDataset
    from h5press.datasets.volumes import LazyH5VolumeDataset
    from h5press.datasets.windows import WindowDataset
    from h5press.dependencies.stateless import stateless
    from h5press.errors import H5pressError
    from h5press.format.arrays import LazyArray
    from h5press.recipe import Recipe
    from h5press.sources.base import SKIP

__version__ = "0.2.0"

__all__ = [
    "SKIP",
    "Domain",
    "H5pressError",
    "HDF5Handler",
    "HDFDataset",
    "LazyArray",
    "LazyH5VolumeDataset",
    "Multi",
    "ReMatcher",
    "Recipe",
    "Single",
    "StepDataset",
    "WindowDataset",
    "diff",
    "mix",
    "pack_to_hdf",
    "pin",
    "rollback",
    "stateless",
    "verify",
    "versions",
]

# Names load on first use, so that `import h5press` costs neither PyTorch nor Prefect nor Dask.
_HOMES = {
    "api.diff": ["diff"],
    "api.pack": ["pack_to_hdf"],
    "api.verify": ["verify"],
    "api.versions": ["pin", "rollback", "versions"],
    "datasets.frames": ["Domain", "Multi", "ReMatcher", "Single"],
    "datasets.mixing": ["mix"],
    "datasets.time_steps": ["StepDataset"],
    "datasets.rows": ["HDFDataset"],
    "datasets.tensor_groups": ["HDF5Handler"],
    "datasets.volumes": ["LazyH5VolumeDataset"],
    "datasets.windows": ["WindowDataset"],
    "errors": ["H5pressError"],
    "dependencies.stateless": ["stateless"],
    "recipe": ["Recipe"],
    "sources.base": ["SKIP"],
    "format.arrays": ["LazyArray"],
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "flows", "tasks"):
        return import_module(f"h5press.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"h5press.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'h5press' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
