"""What is done to rows after the source gives them: the user's transforms, tokenizing and casting."""

import inspect
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from h5press.errors import DataError, RecipeError, is_passing
from h5press.format.cells import Cells
from h5press.format.decode import to_column
from h5press.format.encode import CellError, concatenate, convert, encode
from h5press.format.structure import Structure
from h5press.format.types import EMPTY, NULL, TypeConflictError, unify
from h5press.packing.pieces import Group
from h5press.recipe import Recipe, suggest
from h5press.sources import code
from h5press.sources.seeding import keeping_random_state, seed_everything
from h5press.sources.table_files import find_column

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


def transform_batches(
    group: Group, function: Callable[[Any], Any], recipe: Recipe, split: Callable[[Group], None]
) -> None:
    batch_size = recipe.batch_size
    assert group.structure is not None
    count, outputs, structure = group.covers.rows, list[list[Cells]](), None
    for start in range(0, count, batch_size):
        parts = [cells.take(np.arange(start, min(start + batch_size, count))) for cells in group.cells.values()]
        result = function(group.structure.build([to_column(part, part.common_shape() is not None) for part in parts]))
        structure = structure or Structure.of(result)
        columns = structure.flatten(result)
        lengths = {
            len(c) if hasattr(c, "__len__") and getattr(c, "ndim", 1) > 0 and type(c) is not str else -1
            for c in columns
        }
        if len(lengths) != 1 or -1 in lengths:
            raise DataError("it must return columns of one length, each a list, an array or a tensor")
        outputs.append(list(map(encode, columns)))
        for cells in outputs[-1]:
            cells.values = cells.values.copy()  # a model may write every result into one buffer
    assert structure is not None
    splits, rows = group.cells.get("split"), sum(output[0].count for output in outputs)
    outputs = [output for output in outputs if output[0].count]
    group.structure = structure if rows else None
    group.cells = {name: concatenate(parts) for name, parts in zip(structure.names, zip(*outputs))}
    if rows != count:  # there is no telling which input each row came from, so the first stands for the batch
        group.covers.counts = np.zeros(group.covers.stop - group.covers.start, np.int64)
        group.covers.counts[0] = rows
    if splits and rows and "split" not in group.cells:
        if recipe.split and recipe.split_by in group.cells:  # which is right even if the rows have been reordered
            split(group)
        elif rows == count and structure.kind == "dict":
            put_column(group, "split", splits)
        elif recipe.split:
            raise RecipeError("`batch_transform` must pass the column 'split' on, since it changes the rows.")


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        if name == "bfloat16" or np.dtype(name).kind in "biufc":
            return "bfloat16" if name == "bfloat16" else np.dtype(name).name
    except TypeError:
        pass
    raise RecipeError(f"`dtypes` has {dtype!r}, which is not a numeric dtype such as float16, bfloat16 or uint8.")


def cast_columns(group: Group, dtypes: dict[str, str]) -> None:
    """Floats may round. Nothing may overflow, and integers may not change."""
    for wanted, dtype in dtypes.items():
        name = column_named(wanted, group, "dtypes")
        cells = group.cells[name]
        try:
            found = unify(cells.types_seen())
        except TypeConflictError:
            continue  # reported with both rows, once this group is spooled
        if found.is_number:
            leaf = "array" if found.leaf == "pil" else found.leaf
            try:
                group.cells[name] = convert(cells, found._replace(leaf=leaf, dtype=dtype, mode=""), rounding=True)
            except CellError as error:
                raise CellError(error.row, f"column {name!r}: {error.cause}") from None
        elif found not in (NULL, EMPTY):
            raise RecipeError(f"`dtypes` names {name!r}, which holds {found} values and not plain numbers.")
