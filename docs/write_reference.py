"""Writes reference.md from the code, so that it cannot drift."""

import inspect
import os
import re
from pathlib import Path

import h5press
from h5press.cli.arguments import build_parser
from h5press.datasets.loading.loader import Loader
from h5press.options import GROUPS


def options():
    yield "## Recipe options\n"
    yield "Each is a YAML key, a keyword of `pack_to_hdf` and `Recipe`,"
    yield "and, but for the schedules, a flag such as `--max-errors`."
    yield "A flag takes a mapping as `a=1,b=2` and a list as `a,b`, or either as YAML."
    for title, names in GROUPS.items():
        yield f"\n### {title}\n\n| Option | Default | Meaning |\n|---|---|---|"
        for name in names:
            field = h5press.Recipe.model_fields[name]
            default = "" if field.default in (None, False) else f"`{field.default}`"
            yield f"| `{name}` | {default} | {field.description} |"


def commands():
    os.environ["COLUMNS"] = "1000"
    yield "\n## Commands\n\n| Usage | Does |\n|---|---|"
    (group,) = (action for action in build_parser()._actions if action.dest == "command")
    for parser in group.choices.values():
        for usage in parser.format_usage().removeprefix("usage:").strip().splitlines():
            usage = usage.strip().replace(" [-h]", "").replace("|", "\\|")
            yield f"| `{usage}` | {parser.description} |"


def signature(name, value):
    found = inspect.signature(value)
    shown = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name not in ("self", "cls")]
    return f"{name}{found.replace(parameters=shown, return_annotation=found.empty)}"


def entry(name, value):
    yield f"\n### `{name}`\n"
    if name == "SKIP":
        yield "Returned by a transform to drop a row."
        return
    if name not in ("Recipe", "H5pressError"):
        yield f"```text\n{signature(name, value)}\n```\n"
    yield inspect.getdoc(value)
    owners = [base for base in getattr(value, "__mro__", ()) if base is value or base.__name__ == "Windowed"]
    members = {
        key: member for owner in owners for key, member in vars(owner).items() if key[0] != "_" and key != "of_table"
    }
    listed = []
    for key, member in members.items():
        member = getattr(member, "__func__", member)
        if isinstance(member, property) or inspect.isfunction(member):
            summary = re.sub(r"\s+", " ", member.__doc__ or "").strip()
            listed.append(
                f"- `{key if isinstance(member, property) else signature(key, member)}`{summary and ': '}{summary}"
            )
    if listed and name != "Recipe":
        yield "\n" + "\n".join(listed)


def reference():
    names = {name: getattr(h5press, name) for name in h5press.__all__} | {"Loader": Loader}
    names |= {f"distributed.{name}": getattr(h5press.distributed, name) for name in h5press.distributed.__all__}
    for home in ("flows", "tasks"):
        found = {name: getattr(getattr(h5press, home), name) for name in getattr(h5press, home).__all__}
        names |= {f"{home}.{name}": getattr(value, "fn", value) for name, value in found.items()}
    lines = ["# Reference\n\n<!-- Written by write_reference.py. -->\n", *options(), *commands(), "\n## Python"]
    return "\n".join([*lines, *(line for name, value in names.items() for line in entry(name, value))]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), "utf-8")
