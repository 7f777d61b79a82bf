"""Windows over time in simulations."""

import fnmatch
import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from h5press.datasets.casting import torch_can_hold
from h5press.datasets.tape import Stretches, Tape
from h5press.datasets.tensor_groups import hdf5_files
from h5press.datasets.windowed import SERIES, Windowed
from h5press.errors import DataError, RecipeError
from h5press.format.arrays import LazyArray, array_keys
from h5press.format.folder.version import FolderPack
from h5press.format.opening import open_table
from h5press.format.records import is_pack
from h5press.format.table import Pack
from h5press.format.types import dtype_name_of
from h5press.format.values import as_tensor
from h5press.recipe import suggest
from h5press.storage.files import Array, FileRef, StrPath
from h5press.storage.locate import Versions, natural_key


class _Runs(NamedTuple):
    """`shapes` has one for each run, with its steps first."""

    where: str
    stretches: Stretches
    shapes: Array
    dtype: str


def _runs_in(file: FileRef, name: str) -> Iterator[_Runs]:
    if is_pack(file) and not (table := open_table(file)).manifest["volumes"]:
        if (column := table.schema.columns.get(name)) is None:
            raise RecipeError(f"{table.path} has no column {name!r}.{suggest(name, list(table.schema.columns))}")
        if not (isinstance(table, Pack | FolderPack) and column.type.is_number):
            held = "padded rows" if column.type.is_number else column.label
            raise DataError(f"{table.path}: column {name!r} holds {held}, and not arrays of time steps.")
        yield _Runs(f"{table.path}/{name}", Stretches.of_column(table, name), table.shapes(name), column.type.dtype)
        return
    matched = fnmatch.filter(array_keys(file), name.strip("/")) if "*" in name else []
    for key in sorted(matched, key=natural_key) or [name]:
        array = LazyArray(file, key)
        where, shapes = f"{file.path}{array.key}", np.array([array.shape], np.int64)
        yield _Runs(where, Stretches.of_arrays([array]), shapes, dtype_name_of(array))


class StepDataset(Windowed):
    """`input` has `n_in` steps of a run, and `target` the `n_out` that follow. `run` and `step` say where it starts.

    A run is the dataset `name` of each HDF5 file, or each row of a pack's column `name`, and its first axis is time.
    With a star, as in `*/u`, a file has several. `paths` is a file, list, glob or folder. A window starts every
    `stride` steps. `version` is as in `HDFDataset`.
    """

    def __init__(
        self,
        paths: StrPath | Sequence[StrPath],
        name: str,
        n_in: int,
        n_out: int,
        stride: int = 1,
        *,
        version: Versions = None,
    ) -> None:
        if not all(isinstance(count, Integral) for count in (n_in, n_out, stride)) or min(n_in, n_out + 1, stride) < 1:
            raise RecipeError("`n_in` and `stride` must be whole numbers from 1, and `n_out` one from 0.")
        self.n_in, self.n_out, self.stride, files = n_in, n_out, stride, hdf5_files(paths, version)
        found = [runs for file in files for runs in _runs_in(file, name)]
        forms: dict[tuple[str, tuple[int, ...]], str] = {}
        for where, _, shapes, dtype in found:
            if not shapes.shape[1] or not dtype.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
                raise DataError(f"{where} is no array of numbers with an axis of time.")
            if not torch_can_hold(dtype):
                raise DataError(f"{where} holds {dtype}, which a tensor cannot.")
            for shape in np.unique(shapes[shapes[:, 0] > 0], axis=0).tolist():
                forms.setdefault((dtype, tuple(shape[1:])), where)
        if len(forms) > 1:
            listed = " and ".join(f"{dtype} {shape} in {where}" for (dtype, shape), where in list(forms.items())[:2])
            raise DataError(f"All steps need one shape and dtype, with time as the first axis. They are {listed}.")
        steps = np.concatenate([runs.shapes[:, 0] for runs in found])
        if steps.max() < n_in + n_out:
            raise DataError(f"The longest run of {name!r} has {steps.max():,} steps, too few for {n_in} and {n_out}.")
        ((self._dtype, self._step_shape),) = forms
        if not (size := math.prod(self._step_shape)):
            raise DataError(f"The steps of {name!r} are empty: their shape is {self._step_shape}.")
        series = np.zeros(len(steps), SERIES)
        series["count"], series["run"] = ((steps - n_in - n_out) // stride + 1).clip(0), np.arange(len(steps))
        series["start"], series["stride"] = (np.cumsum(steps) - steps) * size, stride * size
        self._form = f"{n_in} and {n_out} steps of {self._dtype} {self._step_shape}"
        tape, selection = Tape([runs.stretches for runs in found]), f"{n_in} and {n_out} every {stride}"
        self._set_up(files, [name], tape, series, (n_in + n_out) * size, selection)

    def _steps(self, starts: Array, count: int) -> Any:
        size = count * math.prod(self._step_shape)
        values = self._tape.windows(starts, size) if size else np.empty(0, self._tape.arrays[0].dtype)
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return as_tensor(native.reshape(len(starts), count, *self._step_shape), self._dtype)

    def _batch(self, windows: Array, has_boundaries: bool = False) -> dict[str, Any]:
        (series, starts), size = self._places(windows), math.prod(self._step_shape)
        runs, offsets = np.zeros_like(starts) + series["run"], starts - series["start"]
        target_starts, steps = starts + self.n_in * size, offsets // size
        return {
            "input": self._steps(starts, self.n_in),
            "target": self._steps(target_starts, self.n_out),
            "run": torch.from_numpy(runs),
            "step": torch.from_numpy(steps),
        }
