"""Turns a column of conversations into `input_ids` and `labels`."""

import json
import re
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from h5press.dependencies.watch import SEVERAL
from h5press.errors import DataError, RecipeError
from h5press.packing.evaluate.chat_template import ChatTemplate
from h5press.packing.evaluate.tokenizing import load_tokenizer
from h5press.recipe import Recipe, suggest
from h5press.sources.base import SKIP
from h5press.sources.tables.names import find_column

_IGNORED, _MOST_MESSAGES = -100, 2000


def _listed(value: Any, name: str) -> Any:
    """A CSV file, and many Parquet files, hold it as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        raise DataError(f"column {name!r} holds text that is no JSON list") from None


def _without_gaps(value: Any) -> Any:
    """Arrow gives each object the keys of all others, such as the arguments of other tools."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


class Chat:
    """It works row by row, so that a conversation which is rejected is a bad row like any other."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        self._model, self.template, self._column = load_tokenizer(name), ChatTemplate(name), recipe.chat or ""
        self.description: str = self._model.to_str()
        special = [token.content for token in self._model.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile("|".join([*map(re.escape, special), "[\U0010fffc-\U0010fffe]"]))

    def __call__(self, row: Any, has_filled_gaps: bool) -> Any:
        if row is SKIP or type(row) in SEVERAL:
            return row if row is SKIP else map(self, row, repeat(has_filled_gaps))
        names = list(map(str, row)) if isinstance(row, Mapping) else []
        if (name := find_column(self._column, names)) is None:
            raise RecipeError(f"`chat` names {self._column!r}, which the rows lack.{suggest(self._column, names)}")
        for taken in {"input_ids", "labels"}.intersection(names):
            raise RecipeError(f"The rows have a column {taken!r} already. Leave it out with `select`, or rename it.")
        others = {key: value for key, value in row.items() if key not in (name, "tools")}
        messages, tools = (_without_gaps(row.get(key)) if has_filled_gaps else row.get(key) for key in (name, "tools"))
        return self._tokens(_listed(messages, name), _listed(tools or None, "tools") or None, name) | others

    def _tokens(self, messages: Any, tools: Any, name: str) -> dict[str, Any]:
        if not isinstance(messages, list) or not all(isinstance(m, dict) and m.get("role") for m in messages):
            raise DataError(f"column {name!r} must hold a list of messages, each with a 'role' and its 'content'")
        if len(messages) > _MOST_MESSAGES:
            raise DataError(f"the conversation has more than {_MOST_MESSAGES:,} messages. Cut it into several")
        if spelled := self._special.search(json.dumps([messages, tools], ensure_ascii=False, default=str)):
            raise DataError(f"a message spells the special token {spelled[0]!r}, which the model would obey. Remove it")
        text, turns = self.template.apply(messages, tools)
        try:
            encoded = self._model.encode(text, add_special_tokens=False)
        except TypeError:
            raise DataError("a message has half of a surrogate pair, which is no text") from None
        tokens, (starts, stops) = np.array(encoded.ids, np.int32), np.array(encoded.offsets).reshape(-1, 2).T
        labels = np.full(len(tokens), _IGNORED, np.int64)  # as PyTorch's losses need them
        for start, stop in turns:
            own = (stops > start) & (stops <= stop if not self.template.is_marked else starts < stop)
            labels[own] = tokens[own]
        if (labels == _IGNORED).all():
            roles = ", ".join(dict.fromkeys(str(message["role"]) for message in messages)) or "none"
            raise DataError(f"the conversation has no reply by 'assistant' to learn from. Its roles are: {roles}")
        return {"input_ids": tokens, "labels": labels}
