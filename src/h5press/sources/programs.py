"""A source that the recipe names as code: a dataset, or a function that returns one."""

import inspect
from typing import Any

import cloudpickle

from h5press.errors import DataError, H5pressError, is_machine_fault
from h5press.sources import code
from h5press.sources.base import Source
from h5press.sources.objects import from_object
from h5press.sources.seeding import keeping_random_state, seed_everything


def from_code(spec: str, folder: str, seed: int) -> Source:
    """Builds under a known seed, so that a worker that must build it again shuffles it the same way."""
    with keeping_random_state():
        seed_everything(seed)
        named = code.load(spec, folder)
        seed_everything(seed)
        is_factory = inspect.isclass(named) or (callable(named) and not hasattr(named, "__getitem__"))
        try:
            source = from_object(named() if is_factory else named, spec)
        except Exception as error:
            if isinstance(error, H5pressError) or is_machine_fault(error):
                raise
            raise DataError(f"{spec} failed: {code.describe_error(error)}\n{code.user_traceback(error)}") from error
    source.origin = (spec, folder, seed)
    source.factory = named if is_factory else None
    return source


def pickle_source(source: Source) -> bytes:
    """A copy is the only way to be sure that all workers see the same rows; open handles make that impossible."""
    try:
        return bytes(cloudpickle.dumps(source))
    except Exception:
        if source.origin is None:
            raise
        return bytes(cloudpickle.dumps(_BuiltAgain(source)))


class _BuiltAgain:
    def __init__(self, source: Source) -> None:
        self._arguments = source.origin, source.length

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_again, self._arguments


def _build_again(origin: tuple[str, str, int], length: int | None) -> Source:
    source = from_code(*origin)
    if source.length != length:
        raise DataError(f"{origin[0]} has {length} rows here and {source.length} in a worker. It must not vary.")
    return source
