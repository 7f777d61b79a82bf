"""The user's word that what a transform changes is only a cache."""

from typing import Any

_MARK = "__h5press_stateless__"


def stateless[T](transform: T) -> T:
    """Marks a function or class whose changing state is only a cache, so that it keeps its workers and its reuse."""
    setattr(transform, _MARK, True)
    return transform


def is_vouched_for(value: Any) -> bool:
    """By looking in dicts, since some objects answer to any attribute."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    holders = [value, *classes, *(vars(found).get("__call__") for found in classes)] if callable(value) else []
    return any(_MARK in getattr(holder, "__dict__", ()) for holder in holders)
