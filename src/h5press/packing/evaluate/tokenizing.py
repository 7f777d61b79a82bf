"""Turns a column of text into tokens."""

import json
import os
from typing import Any

import numpy as np

from h5press.errors import RecipeError, is_passing, missing_extra
from h5press.format.decode import to_rows
from h5press.format.encode import CellError, encode
from h5press.format.streams import cut_by_size
from h5press.format.types import NULL, STR
from h5press.format.values import number_type
from h5press.packing.evaluate.steps import column_named, put_column
from h5press.packing.pieces import Group
from h5press.recipe import Recipe, suggest
from h5press.sources.tables.names import find_column

_BYTES_AT_ONCE = 32 << 10  # the encodings of more would not stay in the CPU's cache


def load_tokenizer(name: str) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise missing_extra("`tokenizer`", "text") from None
    path = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
    if path.endswith(".json") and not os.path.isfile(path):
        raise RecipeError(f"The tokenizer file {path} does not exist.")
    load = tokenizers.Tokenizer.from_file if os.path.isfile(path) else tokenizers.Tokenizer.from_pretrained
    try:
        model = load(path)
    except Exception as error:
        if is_passing(error):
            raise
        raise RecipeError(f"The tokenizer {name!r} is no tokenizer.json file or Hugging Face name: {error}") from None
    model.no_truncation()
    model.no_padding()
    return model


class Tokenizer:
    def __init__(self, name: str, recipe: Recipe) -> None:
        self.model = load_tokenizer(name)
        self._column = recipe.text_column
        self._end = [self.model.token_to_id(recipe.end_token)] if recipe.end_token else []
        if None in self._end:
            special = [token.content for token in self.model.get_added_tokens_decoder().values()]
            raise RecipeError(f"{name} has no token {recipe.end_token!r}.{suggest(str(recipe.end_token), special)}")
        self._type = number_type("array", np.min_scalar_type(max(self.model.get_vocab().values())), 1)
        self.description: str = self.model.to_str()
        self.model = self.model.from_str(_blind_to_special_tokens(self.description, recipe.end_token))

    def _text_column(self, group: Group) -> str:
        if self._column or find_column("text", list(group.cells)):
            return column_named(self._column or "text", group, "text_column")
        texts = [name for name, cells in group.cells.items() if cells.type in (STR, NULL)]
        if len(texts) != 1:
            raise RecipeError(f"Say which column to tokenize, with `text_column`: {', '.join(texts or group.cells)}.")
        return texts[0]

    def __call__(self, group: Group) -> None:
        name = self._text_column(group)
        texts = to_rows(group.cells[name])
        for row, text in enumerate(texts):
            if not isinstance(text, str) and text is not None:
                raise CellError(row, f"column {name!r} holds a {type(text).__name__}, not text to tokenize")
        self.model.encode_special_tokens = True  # as text; a pickled model forgets this
        filled, cuts = [text or "" for text in texts], cut_by_size(group.cells[name].lengths(), _BYTES_AT_ONCE)
        encoded = (found for first, last in cuts for found in self.model.encode_batch_fast(filled[first:last]))
        tokens = [np.array(found.ids + self._end, self._type.dtype) for found in encoded]
        put_column(group, "tokens", encode([None if t is None else ids for t, ids in zip(texts, tokens)]), name)


def _blind_to_special_tokens(description: str, end_token: str | None) -> str:
    """A copy in which no text spells a special token, which a Unigram model would also find among its pieces."""
    described = json.loads(description)
    for token in described["added_tokens"]:
        token["special"] |= token["content"] == end_token
        if token["special"] and described["model"]["type"] == "Unigram":
            pieces = described["model"]["vocab"]
            if token["id"] < len(pieces):
                token["content"] = pieces[token["id"]][0] = f"\U0010ffff{token['id']}"
    return json.dumps(described)
