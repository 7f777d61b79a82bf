"""The command line's grammar. The flags of `pack` come from the recipe's fields."""

import argparse
from typing import Any

import h5press
from h5press.options import GROUPS, from_text, kinds_of
from h5press.recipe import Recipe

_NO_FLAGS = ("file", "schedule", "verify_schedule", "timezone")


def parse_value(name: str, text: str) -> Any:
    field = Recipe.model_fields.get(name)
    return from_text(name, kinds_of(field.annotation) if field else set(), text)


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
    for title, names in GROUPS.items():
        group = parser.add_argument_group(title)
        for name in (name for name in names if name not in _NO_FLAGS):
            field = Recipe.model_fields[name]
            default = f" Default: {field.default}." if field.default not in (None, False) else ""
            how: dict[str, Any] = {"action": "append", "metavar": "X"}
            if bool in kinds_of(field.annotation):
                how = {"action": argparse.BooleanOptionalAction}
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, default=argparse.SUPPRESS, help=f"{field.description}{default}", **how)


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
    show = command("show", "Print what is inside a pack or any HDF5 file.", "FILE")
    show.add_argument("--html", metavar="PAGE", help="Also write a page with histograms and rows to look at.")
    show.add_argument(
        "--rows", metavar="A:B", help="Show these rows, as in 100:120. With --where, of those that match."
    )
    show.add_argument(
        "--where", action="append", default=[], metavar="COLUMN=VALUE", help="Show rows that have this value or class."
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
