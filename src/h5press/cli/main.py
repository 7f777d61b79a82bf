"""Runs a command. Results go to stdout and logs to stderr; the status is 0 done, 1 failed, 2 wrong usage."""

import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from h5press.errors import H5pressError, UsageError
from h5press.garbage import loading_for_good

_RUNS_FLOWS = ("pack", "serve", "trigger")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # CI and systemd stop a job this way
    try:
        with loading_for_good():
            from h5press.cli.arguments import build_parser

            arguments = build_parser().parse_args(argv)
            module = import_module(f"h5press.cli.{'running' if arguments.command in _RUNS_FLOWS else 'inspecting'}")
    except KeyboardInterrupt:
        sys.exit("h5press: Interrupted.")
    try:
        outcome = getattr(module, arguments.command)(arguments)
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("H5PRESS_TRACEBACK"):
            raise
        return _fail(error, arguments.json)
    outcome.print(arguments.json)
    return 0 if outcome.ok else 1


def _describe(error: BaseException) -> str:
    if isinstance(error, H5pressError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        text = f"Interrupted. {error}".strip()
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    else:
        text = f"{type(error).__name__}: {error} (H5PRESS_TRACEBACK=1 shows where)"
    return "\n".join([text, *getattr(error, "__notes__", ())])


def _fail(error: BaseException, as_json: bool) -> int:
    from h5press.cli.outcome import say

    message = _describe(error)
    say(f"h5press: {message}")
    if as_json:
        details: dict[str, Any] = {name: getattr(error, name) for name in ("status", "url") if hasattr(error, name)}
        print(json.dumps({"error": message, **details}))
    return 2 if isinstance(error, UsageError) else 1
