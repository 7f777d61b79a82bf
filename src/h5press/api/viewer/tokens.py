"""Finds the tokenizer that made a pack, if it is on this machine. Nothing is downloaded."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from h5press.dependencies.fingerprint import fingerprint
from h5press.errors import H5pressError
from h5press.format.table import Table
from h5press.packing.evaluate.tokenizing import load_tokenizer
from h5press.storage.index import pack_path


def _names(provenance: dict[str, Any]) -> Iterator[str]:
    if name := provenance["options"].get("tokenizer"):
        yield name
    for upstream in provenance["upstream"]:
        yield from _names(upstream)


def _files(table: Table, name: str) -> Iterator[object]:
    from huggingface_hub import try_to_load_from_cache

    beside = os.path.join(os.path.dirname(pack_path(table.path)), name)
    yield from (beside, os.path.join(beside, "tokenizer.json"))
    with suppress(ValueError):  # it is no name on the hub
        yield try_to_load_from_cache(name, "tokenizer.json")


def tokenizer_at_hand(table: Table) -> Any:
    """None unless it is the very one, since another would give other text."""
    for name in _names(table.provenance) if table.tokenizer else ():
        with suppress(H5pressError, ImportError):
            for file in _files(table, name):
                if isinstance(file, str) and os.path.isfile(file):
                    tokenizer = load_tokenizer(file)
                    if fingerprint(tokenizer.to_str())[:16] == table.tokenizer:
                        return tokenizer
    return None
