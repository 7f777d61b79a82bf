"""What is done to rows after the source gives them: the user's transforms, and casting."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from h5press.errors import RecipeError, is_passing
from h5press.format.cells import Cells
from h5press.format.encode import CellError, convert
from h5press.format.structure import Structure
from h5press.format.types import EMPTY, NULL, TypeConflictError, unify
from h5press.packing.pieces import Group
from h5press.recipe import suggest
from h5press.sources import code
from h5press.sources.seeding import keeping_random_state, seed_everything
from h5press.sources.tables.names import find_column

_MOST_OVERSHOOT = 1.5
_building = threading.Lock()


class UserStep:
    """A function, or a class that is built once in each process that calls it."""

    def __init__(self, target: Any, folder: str, seed: int) -> None:
        self.spec = target if isinstance(target, str) else None
        self.target = code.load(target, folder) if self.spec else target
        if not callable(self.target):
            raise RecipeError(f"The transform {target!r} is not a function or a class.")
        self.folder, self._seed = folder, seed
        self.args: dict[str, Any] = {}
        self._built: Callable[[Any], Any] | None = None

    def takes(self, name: str, by_name: bool = False) -> bool:
        try:
            parameters = inspect.signature(self.target).parameters
        except ValueError:
            return not by_name
        return name in parameters or (not by_name and any(p.kind is p.VAR_KEYWORD for p in parameters.values()))

    def build(self, device: str | None = None) -> Callable[[Any], Any]:
        with _building:
            if self._built is None:
                args = {**self.args, "device": device} if device and self.takes("device", by_name=True) else self.args
                if not inspect.isclass(self.target):
                    self._built = partial(self.target, **args) if args else self.target
                else:
                    self._built = self._instantiate(args)
            return self._built

    def _instantiate(self, args: dict[str, Any]) -> Any:
        try:
            with keeping_random_state():
                seed_everything(self._seed)  # or each worker's model would start from other weights
                return self.target(**args)
        except Exception as error:
            if is_passing(error):
                raise
            cause = f"{code.describe_error(error)}\n{code.user_traceback(error)}".strip()
            raise RecipeError(f"{self.target.__name__} cannot be built: {cause}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_built": None, "target": None if self.spec else self.target}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.spec:
            self.target = code.load(self.spec, self.folder)


def share_arguments(args: Mapping[str, Any], steps: list[UserStep]) -> None:
    for name, value in args.items():
        takers = [step for step in steps if step.takes(name)]
        if not takers:
            raise RecipeError(f"`transform_args` has {name!r}, which no transform takes.")
        for step in takers:
            step.args[name] = value


def column_named(wanted: str, group: Group, option: str) -> str:
    found = find_column(wanted, list(group.cells))
    if found is None:
        raise RecipeError(
            f"`{option}` names {wanted!r}, which the transformed rows lack.{suggest(wanted, list(group.cells))}"
        )
    return found


def put_column(group: Group, name: str, cells: Cells, replacing: str | None = None) -> None:
    structure = group.structure
    assert structure is not None
    if structure.kind == "leaf" and replacing:
        structure = Structure.flat([replacing])
    if structure.kind != "dict" or (replacing and replacing not in structure.keys):
        raise RecipeError(f"The column {name!r} can be added only to rows that are dicts.")
    if name in group.cells and name != replacing:
        raise RecipeError(f"The rows have a column {name!r} already. Leave it out with `select`, or rename it.")
    keys = tuple(name if key == replacing else key for key in structure.keys)
    added = () if replacing else (name,)
    group.structure = Structure("dict", keys + added, structure.children + (Structure(),) * len(added))
    group.cells = {column: cells if column == name else group.cells[column] for column in group.structure.names}


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        if name == "bfloat16" or np.dtype(name).kind in "biufc":
            return "bfloat16" if name == "bfloat16" else np.dtype(name).name
    except TypeError:
        pass
    raise RecipeError(f"`dtypes` has {dtype!r}, which is not a numeric dtype such as float16, bfloat16 or uint8.")


def _as_samples(cells: Cells, name: str) -> Cells:
    """On the scale of 16-bit files, whose samples so come back exactly. Resampling can overshoot a little."""
    if len(beyond := np.flatnonzero(~(np.abs(cells.values) <= _MOST_OVERSHOOT))):
        row = int(cells.offsets().searchsorted(beyond[0], "right")) - 1
        raise CellError(row, f"column {name!r} has the sample {cells.values[beyond[0]]}, and int16 holds -1 to 1")
    return replace(cells, values=np.rint(cells.values * 32768).clip(-32768, 32767))


def cast_columns(group: Group, dtypes: dict[str, str], audio_columns: Sequence[str]) -> None:
    """Floats may round. Nothing may overflow, and integers may not change."""
    for wanted, dtype in dtypes.items():
        name = column_named(wanted, group, "dtypes")
        cells = group.cells[name]
        try:
            found = unify(cells.types_seen())
        except TypeConflictError:
            continue  # reported with both rows, once the scan has this group
        if name in audio_columns and dtype == "int16" and cells.type.dtype in ("float32", "float64"):
            cells = _as_samples(cells, name)
        if found.is_number:
            leaf = "array" if found.leaf == "pil" else found.leaf
            try:
                group.cells[name] = convert(cells, found._replace(leaf=leaf, dtype=dtype, mode=""), rounding=True)
            except CellError as error:
                raise CellError(error.row, f"column {name!r}: {error.cause}") from None
        elif found not in (NULL, EMPTY):
            raise RecipeError(f"`dtypes` names {name!r}, which holds {found} values and not plain numbers.")
