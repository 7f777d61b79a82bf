"""What a command has to say, and how it is printed."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tqdm import tqdm

from h5press.api.report import printable
from h5press.errors import RecipeError, UsageError


class Outcome(NamedTuple):
    data: Any
    text: str
    ok: bool = True

    def print(self, as_json: bool) -> None:
        try:
            print(json.dumps(_finite(self.data)) if as_json else _inert(self.text), flush=True)
        except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _inert(text: str) -> str:
    """GitHub's runner obeys a line that starts with `::` or holds `##[`, and a file can be named like that."""
    lines = [printable(line).replace("##[", "#\\x23[") for line in text.split("\n")]
    return "\n".join(line.replace("::", "\\x3a:", 1) if line.lstrip().startswith("::") else line for line in lines)


def say(message: str) -> None:
    """To stderr, above any progress bar."""
    with suppress(BrokenPipeError):
        tqdm.write(_inert(message), sys.stderr)


@contextmanager
def stdout_for_results() -> Iterator[None]:
    """Whatever the user's code prints, here or in a worker, goes to stderr."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(results, 1)
        os.close(results)


@contextmanager
def wrong_usage() -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise UsageError(str(error)) from None
