"""How options are typed and shown: as YAML, as text on the command line or in Prefect's form, and in groups."""

import re
import typing
from typing import Any

import yaml

from h5press.errors import RecipeError

_GROUPS = {
    "Most used": "size columns key transform tokenizer split compression max_errors exists num_workers",
    "Source and output": "file source output arrays shard_size",
    "Tables and classes": "select root header encoding attrs classes",
    "Images and audio": "max_size mode depth decode sample_rate mono",
    "Text": "text_column end_token chat",
    "Transforms": "transform_args batch_transform batch_size devices seed depends_on",
    "Splitting, dropping and checking": "split_by unique exclude checks max_shrink",
    "Storing and versions": "dtypes user_attrs keep",
    "Running": "dry_run resume cluster samples notify expect_commit schedule verify_schedule timezone",
    "From torchwrench": "skip_scan layout shape_suffix store_str_as_vlen file_kwds col_kwds",
}
GROUPS = {title: names.split() for title, names in _GROUPS.items()}
UNSET = "as in the recipe"
"""What a list of choices in the form sends if it is left alone."""


class _RecipeLoader(yaml.SafeLoader):
    """Keeps `no`, `007` and `12:30` as typed (they are class names as often as not), and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value) for key, _ in node.value]
        if len(set(names)) < len(names):
            raise yaml.YAMLError(f"{next(name for name in names if names.count(name) > 1)!r} is given twice")
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("a value starts with *, which YAML takes for an alias: put it in quotes")
        return super().compose_node(parent, index)


_RecipeLoader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]*",
    "float": r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)",
}.items():
    _RecipeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _RecipeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(re.sub(r'in "<\w+ string>",', "at", str(error)).split())
        raise RecipeError(f"{where} is not valid YAML: {cause}") from None


def kinds_of(annotation: Any) -> set[Any]:
    """The outermost types that an option takes."""
    origin = typing.get_origin(annotation)
    if origin in (dict, list, None):
        return {origin or annotation}
    inner = typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]
    return {kind for found in inner for kind in kinds_of(found)}


def from_text(name: str, kinds: set[Any], text: str) -> Any:
    """Text stays text. A mapping or a list is YAML, or the shorter `a=1,b=2` and `a,b`."""
    if text.lstrip().startswith(("{", "[")) and kinds & {dict, list, Any}:
        return parse_yaml(text, name)
    if (dict in kinds and (list not in kinds or "=[" in text)) or (Any in kinds and "=" in text):
        pairs = [pair.partition("=") for pair in re.split(r",(?![^\[=]*\])", text)]
        if not all(equals for _, equals, _ in pairs):
            raise RecipeError(f"`{name}` takes name=value pairs, as in a=1,b=2, not {text!r}.")
        return {key.strip(): parse_yaml(value, name) for key, _, value in pairs}
    if list in kinds and ("," in text or str not in kinds):
        return [item.strip() for item in text.split(",")]
    return None if text.lower() in ("null", "none") and type(None) in kinds else text


def as_form(schema: dict[str, Any]) -> None:
    """Prefect's form sends back every default that it is shown, and those would override the recipe file."""
    order = ["file", *(name for names in GROUPS.values() for name in names)]
    for name, field in schema["properties"].items():
        default, ways = field.pop("default", None), field.get("anyOf", [field])
        field["position"] = order.index(name)
        if default is not None:
            field["description"] += f" Default: {default}."
        if ways[0].get("type") == "boolean" or "enum" in ways[0]:  # a switch cannot show that it is not set
            ways[0]["enum"] = [UNSET, *ways[0].get("enum", [True, False])]
            ways[0].setdefault("title", "Choice")
            del ways[0]["type"]
            field["default"] = UNSET
        elif name != "file":
            field["description"] += f" Empty: {UNSET}."
        if ways[0].get("type") == "object":
            ways.insert(0, {"type": "string", "title": "As in a=1,b=2"})
