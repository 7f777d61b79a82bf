"""What a function's instructions refer to."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class References(NamedTuple):
    """An import is a name, a level and a member. `assigned` are variables and attributes that outlive a call."""

    variables: list[str]
    attributes: list[str]
    imports: list[tuple[str, int, str]]
    assigned: list[str]


@lru_cache(4096)
def references_of(code: CodeType) -> References:
    steps = [step for nested in _nested_code(code) for step in dis.get_instructions(nested)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    imports: list[tuple[str, int, str]] = []
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            imports.append((step.argval, steps[at - 2].argval, ""))
        elif step.opname == "IMPORT_FROM":
            imports.append((*imports[-1][:2], step.argval))

    def named_by(*operations: str) -> list[str]:
        return sorted({step.argval for step in steps if step.opname in operations and step.argval[:2] != "__"})

    assigned = [] if code.co_name == "__init__" else named_by("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    attributes = named_by("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return References(named_by("LOAD_GLOBAL", "LOAD_NAME"), attributes, imports, assigned)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
