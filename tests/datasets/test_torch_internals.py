"""Fails if PyTorch moves a private name that h5press relies on, which would silently lose a fast path."""

import torch
from torch.utils.data import DataLoader, Subset
from torch.utils.data._utils.collate import default_collate_fn_map

from h5press.datasets.torch_internals import Collated, is_usual_default_collate, waiting_collate_fn


class Probe:
    def __len__(self):
        return 2

    def __getitems__(self, indices):
        return [Collated("whole")] if is_usual_default_collate(waiting_collate_fn()) else [0 for _ in indices]


def test_the_shortcut_is_taken_only_where_default_collate_alone_sees_the_rows(monkeypatch):
    assert list(DataLoader(Probe(), 2)) == list(DataLoader(Subset(Probe(), [0, 1]), 2)) == ["whole"]
    assert list(DataLoader(Probe(), 2, collate_fn=list)) == [Probe().__getitems__([0, 1])] == [[0, 0]]
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, **_: torch.tensor(7))
    assert list(DataLoader(Probe(), 2)) == [7]
