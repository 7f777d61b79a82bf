"""The command line's grammar. The flags of `pack` come from the recipe's fields."""

import argparse
import re
import typing
from typing import Any

import h5press
from h5press.errors import RecipeError
from h5press.recipe import Recipe, parse_yaml

_POSITIONAL = ("file",)
_FOR_SERVE = ("schedule", "verify_schedule", "timezone")


def _kinds(annotation: Any) -> set[Any]:
    """The outermost types that a field takes."""
    origin = typing.get_origin(annotation)
    if origin in (dict, list, None):
        return {origin or annotation}
    return {
        kind
        for inner in typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]
        for kind in _kinds(inner)
    }


def parse_value(name: str, text: str) -> Any:
    """Text stays text. A mapping or a list is YAML, or the shorter `a=1,b=2` and `a,b`."""
    field = Recipe.model_fields.get(name)
    kinds = _kinds(field.annotation) if field else set()
    if text.lstrip().startswith(("{", "[")) and kinds & {dict, list, Any}:
        return parse_yaml(text, f"--{name}")
    if (dict in kinds and (list not in kinds or "=[" in text)) or (Any in kinds and "=" in text):
        pairs = [pair.partition("=") for pair in re.split(r",(?![^\[=]*\])", text)]
        if not all(equals for _, equals, _ in pairs):
            raise RecipeError(f"--{name.replace('_', '-')} takes name=value pairs, as in a=1,b=2, not {text!r}.")
        return {key.strip(): parse_yaml(value, f"--{name}") for key, _, value in pairs}
    if list in kinds and ("," in text or str not in kinds):
        return [item.strip() for item in text.split(",")]
    return None if text.lower() in ("null", "none") and type(None) in kinds else text


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """A repeated flag adds to its mapping or list."""
    options: dict[str, Any] = {}
    for name, given in vars(arguments).items():
        for text in ([given] if isinstance(given, bool) else given) if name in Recipe.model_fields else ():
            value: Any = text if isinstance(text, bool) else parse_value(name, text)
            before: Any = options.get(name)
            merges = isinstance(value, dict | list) and type(before) is type(value)
            options[name] = value if not merges else {**before, **value} if isinstance(before, dict) else before + value
    return options


def _add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    for name, field in Recipe.model_fields.items():
        if name not in _POSITIONAL + _FOR_SERVE:
            is_switch = bool in _kinds(field.annotation)
            default = f" Default: {field.default}." if field.default not in (None, False) else ""
            how: dict[str, Any] = (
                {"action": argparse.BooleanOptionalAction} if is_switch else {"action": "append", "metavar": "X"}
            )
            parser.add_argument(
                f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=f"{field.description}{default}", **how
            )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="h5press", description=h5press.__doc__)
    parser.add_argument("--version", action="version", version=f"h5press {h5press.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *files: str, **options: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
        for file in files:
            added.add_argument(file.lower() if len(files) > 1 else "path", metavar=file)
        added.add_argument("--json", action="store_true", help="Print the result as JSON.")
        return added

    forms = ("SOURCE OUTPUT [options]", "RECIPE.yaml ... [options]", "OUTPUT --arrays NAME=PATH,...")
    usage = "\n       ".join(f"h5press pack {form}" for form in forms)
    pack = command("pack", "Pack a dataset, or bring its pack up to date.", usage=usage)
    pack.add_argument("paths", nargs="+", metavar="SOURCE", help=Recipe.model_fields["source"].description)
    _add_recipe_flags(pack)
    command("show", "Print what is inside a pack or any HDF5 file.", "FILE").add_argument(
        "--html", metavar="PAGE", help="Also write a page with histograms and samples."
    )
    command("status", "Say whether recipes' packs are up to date. It exits with 0 only if all are.").add_argument(
        "recipes", nargs="+", metavar="RECIPE.yaml"
    )
    command("verify", "Recompute a pack's checksums, and name any damage.", "FILE")
    command("diff", "Compare two packs. FILE@DIGEST names a kept version.", "A", "B")
    pinning = command("versions", "List a pack's kept versions.", "FILE").add_mutually_exclusive_group()
    pinning.add_argument(
        "--pin", nargs="?", const="", metavar="DIGEST", help="Save a version from pruning. Default: the current one."
    )
    pinning.add_argument("--unpin", nargs="?", const="", metavar="DIGEST", help="Let a version be pruned again.")
    command("rollback", "Make a kept version current again.", "FILE").add_argument(
        "digest", nargs="?", metavar="DIGEST", help="Default: the version before the current one."
    )
    serve = command("serve", "Run recipes on their schedules, with the Prefect UI.")
    serve.add_argument("recipes", nargs="+", metavar="RECIPE")
    serve.add_argument(
        "--port", type=int, default=4200, help="For the server that starts if none is configured. Default: 4200."
    )
    trigger = command("trigger", "Start a deployment's run, and wait for it.")
    trigger.add_argument("name", metavar="NAME", help="The recipe's file name, without .yaml.")
    trigger.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Override a recipe option.")
    trigger.add_argument("--expect-commit", metavar="SHA", help=Recipe.model_fields["expect_commit"].description)
    trigger.add_argument("--timeout", type=float, metavar="SECONDS", help="Cancel the run if it takes longer.")
    trigger.add_argument(
        "--start-timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="Give up if no worker takes it. Default: 120.",
    )
    return parser
