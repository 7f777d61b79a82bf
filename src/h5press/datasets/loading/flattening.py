"""Sequences end to end, with the positions and boundaries that keep attention inside each of them."""

from typing import Any

import numpy as np
import torch

from h5press.storage.files import Array

IGNORED = -100
"""PyTorch's losses pass over this label, whereas 0 is a token or a class."""


class PackedBatch(dict[str, Any]):
    """A mix's `source` can be looked up, but is not among the keys: the losses of transformers have an argument of that
    name, so `model(**batch)` would fail."""

    source: Any = None

    def __missing__(self, key: str) -> Any:
        if key != "source" or self.source is None:
            raise KeyError(key)
        return self.source


def boundaries(edges: Array) -> dict[str, Any]:
    """Under the names that transformers hands to FlashAttention. `edges` start at 0, and end at the total."""
    longest, edges = int((edges[1:] - edges[:-1]).max()), edges.astype(np.int32)
    queries, keys = torch.from_numpy(edges), torch.from_numpy(edges.copy())
    return {"cu_seq_lens_q": queries, "cu_seq_lens_k": keys, "max_length_q": longest, "max_length_k": longest}


def position_ids(edges: Array) -> Array:
    found: Array = np.arange(edges[-1]) - edges[:-1].repeat(edges[1:] - edges[:-1])
    return found


def flattened(tokens: Array, labels: Array, edges: Array) -> dict[str, Any]:
    """A row's first token has no label, since the one before it belongs to another row."""
    labels = labels.astype(np.int64)
    starts: Array = edges[:-1]
    labels[starts.compress(starts < edges.item(-1))] = IGNORED
    columns = {"input_ids": tokens.astype(np.int64), "labels": labels, "position_ids": position_ids(edges)}
    return PackedBatch({name: torch.from_numpy(column[None]) for name, column in columns.items()} | boundaries(edges))
