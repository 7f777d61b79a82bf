"""mix(), weights and balance, and that each way of ordering goes with the others."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import assert_same, pack
from hypothesis import given
from hypothesis import strategies as st

from h5press import H5pressError, HDFDataset, WindowDataset, mix
from h5press.datasets.loading.mixture import Mixture, Walk
from h5press.datasets.loading.order import Order


def part(first, count, path, **options):
    rows = [
        {"id": n, "label": int(n % 10 == 0), "tokens": np.full(1 + n * 7 % 40, n)} for n in range(first, first + count)
    ]
    return pack(rows, path, **options)


def three():
    return [part(0, 300, "a.h5"), part(1000, 50, "b/", shard_size=2000), part(2000, 650, "c.h5", compression="zstd")]


def column(batches, name="id"):
    return [value for batch in batches for value in batch[name].tolist()]


@given(
    st.lists(st.floats(0.001, 1) | st.just(0), min_size=1, max_size=6).filter(any),
    st.integers(0, 10**9),
    st.integers(1, 200),
)
def test_any_stretch_of_a_mixture_keeps_the_shares(weights, epoch, cut):
    shares = np.array(weights) / sum(weights)
    order = Mixture([Walk(100, lambda _: Order()) for _ in shares], shares, epoch, False)
    rows = order.slice(0, 201)
    assert [*order.slice(0, cut), *order.slice(cut, 201)] == rows.tolist()
    for number, share in enumerate(shares):
        assert abs((rows[:cut] // 100 == number).sum() - share * cut) <= 1 + share * len(shares)
        assert set(np.diff(rows[rows // 100 == number]) % 100) <= {1}


@pytest.mark.parametrize("shuffle", [True, False])
def test_parts_are_walked_without_repeats_across_epochs(shuffle):
    loader = mix(three(), weights=[5, 3, 2]).loader(20, shuffle, seed=1)
    batches = [batch for _ in range(4) for batch in loader]
    assert len(batches) == 4 * len(loader) == 200
    for batch in batches:
        assert_same(batch["source"], batch["id"] // 1000)
        assert_same(batch["tokens"][:, 0], batch["id"])
        assert np.abs(np.bincount(batch["source"]) - [10, 6, 4]).max() <= 1
    for number, count in enumerate([300, 50, 650]):
        own = [row for row in column(batches) if row // 1000 == number]
        rounds = [own[at : at + count] for at in range(0, len(own), count)]
        assert all(len(set(found)) == len(found) for found in rounds)
        assert (rounds[1] != rounds[0][: len(rounds[1])]) == shuffle


def test_without_weights_an_epoch_has_every_selected_row():
    a, b, _ = three()
    other = pack([{"id": 5000 + n, "extra": "x", "label": "text"} for n in range(7)], "d.h5")
    parts = [a.select(slice(0, 300, 3), "id"), b.select(columns="id"), other.select([6, 0], "id")]
    loader = mix(parts).loader(16, True)
    for _ in range(2):
        assert sorted(column(loader)) == [*range(0, 300, 3), *range(1000, 1050), 5000, 5006]


def negated(row):
    return {**row, "id": -row["id"]}


def test_each_part_keeps_its_transform_in_workers_too():
    three()
    parts = [HDFDataset("a.h5"), HDFDataset("b", negated), HDFDataset("c.h5", {"id": abs})]
    mixed = pickle.loads(pickle.dumps(mix(parts)))
    for options in ({}, {"num_workers": 2, "multiprocessing_context": "fork"}):
        assert sorted(column(mixed.loader(64, True, **options))) == [
            *range(-1049, -999),
            *range(300),
            *range(2000, 2650),
        ]
    rows = next(iter(mixed.loader(40, collate_fn=list)))
    assert {(row["source"], row["id"] < 0) for row in rows} == {(0, False), (1, True), (2, False)}


def test_windows_are_mixed_but_never_joined():
    for number, count in enumerate((1000, 333)):
        pack(
            [{"tokens": np.arange(at, min(at + 50, count)) + 10_000 * number} for at in range(0, count, 50)],
            f"{number}.h5",
        )
    parts = [WindowDataset("0.h5", "tokens", 8, documents=True), WindowDataset("1.h5", "tokens", 8, 4, documents=True)]
    batches = list(mix(parts, [1, 3]).loader(8, True))
    assert len(column(batches, "source")) == len(parts[0]) + len(parts[1])
    for batch in batches[:-1]:
        assert batch["source"].sum() == 6
        for tokens, targets, positions, source in zip(*islice(batch.values(), 3), batch["source"]):
            expected = parts[source][int(tokens[0] % 10_000) // parts[source].stride]
            assert_same({"input_ids": tokens, "target_ids": targets, "position_ids": positions}, expected)
    with pytest.raises(H5pressError, match="windows of 9"):
        mix([parts[0], WindowDataset("1.h5", "tokens", 9, documents=True)])


def test_parts_that_disagree_are_refused(photos):
    a, b, _ = three()
    swapped = pack(photos, "p.h5"), pack(photos, "q.h5", classes=["dog", "cat"])
    for message, parts in {
        "has the columns": [a, b.select(columns="id")],
        "classes differently": swapped,
        "Column 'id' is": [a.select(columns="id"), pack([{"id": "x"}], "t.h5")],
        "differ in `cast`": [a, HDFDataset("b", cast="as_builtin")],
        "is a column": [pack([{"source": 1}], "s.h5")],
        "has no rows": [a, b.select([])],
        "takes a list": [a, WindowDataset("b", "tokens", 4)],
    }.items():
        with pytest.raises(H5pressError, match=message):
            mix(parts, [1] * len(parts))
    assert len(column(mix([ds.select(columns="image") for ds in swapped]).loader(5), "source")) == 24


def test_rows_come_as_often_as_their_weights_say():
    weights = np.tile([0, 0.5, 1.5, 2], 250)
    ds = pack({"id": np.arange(1000), "w": weights})
    loader = ds.loader(100, True, weights="w", seed=0)
    assert column(ds.loader(100, True, weights=torch.tensor(7 * weights), seed=0)) == column(loader)
    epochs = np.array([np.bincount(column(loader), minlength=1000) for _ in range(40)])
    assert (epochs.sum(axis=1) == 1000).all() and np.abs(epochs - weights).max() < 2
    assert not epochs[:, ::4].any() and np.abs(epochs.mean(axis=0) - weights).max() < 0.35
    assert np.abs(epochs.reshape(40, -1, 4).mean(axis=1) - weights[:4]).max() < 0.15


@pytest.mark.parametrize("name", ["label", "name"])
def test_balance_counts_the_selected_rows(name):
    labels = np.repeat([0, 1, 2, 3], [900, 90, 10, 500])
    ds = pack([{"label": int(label), "name": "abcd"[label]} for label in labels]).select(labels < 3)
    drawn = column(ds.loader(50, True, balance=name), "label")
    assert np.abs(np.bincount(drawn) - 1000 / 3).max() < 2
    assert np.bincount(drawn[:150]).min() > 25


def test_balance_holds_within_each_part_of_a_mix():
    batches = list(mix(three()[:2], [1, 1]).loader(50, True, balance="label", seed=0))
    counts = Counter(zip(column(batches, "source"), column(batches, "label")))
    assert len(counts) == 4 and all(65 < count < 110 for count in counts.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1, 1]}, "row 1 is -1"),
        ({"weights": [1, 1, np.nan]}, "row 2 is nan"),
        ({"weights": [1, 1]}, "so 3"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": "tokens"}, "one value a row"),
        ({"weights": "gap"}, "no value in row 1"),
        ({"balance": "lable"}, "Did you mean"),
        ({"balance": [0, 1, 1]}, "by its name"),
        ({"balance": "share"}, "fractions"),
        ({"balance": "label", "weights": [1, 1, 1]}, "cannot go with"),
        ({"balance": "label", "shuffle": False}, "shuffle=True"),
        ({"packed": True}, "max_tokens"),
        ({"packed": True, "max_tokens": 9, "batch_size": 2}, "no `batch_size`"),
        ({"packed": True, "max_tokens": 2}, "Row 2 has 3"),
        ({"packed": True, "max_tokens": 9, "bucket": "share"}, "list of integers"),
        ({"crop": {"label": 1}}, "audio and arrays"),
        ({"crop": {"tokens": 0}}, "at least 1"),
        ({"crop": 5}, "names its columns"),
    ],
)
def test_mistakes_are_refused_when_the_loader_is_made(options, message):
    ds = pack([{"tokens": [7] * (n + 1), "label": n, "share": n / 2, "gap": None if n == 1 else 1} for n in range(3)])
    with pytest.raises(H5pressError, match=message):
        ds.loader(**{"shuffle": True, **options})


def on_ranks(make, ranks, state, steps):
    """What all ranks see in some steps, and the state after them."""
    seen = []
    for rank in range(ranks):
        loader = make()
        loader._rank, loader._ranks = rank, ranks
        if state:
            loader.load_state_dict(state)
        for batch in islice(loader, steps):
            tokens = batch.get("input_ids", batch.get("tokens"))
            seen += tokens[tokens > 0].tolist()
    return seen, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("place", ["disk", pytest.param("bucket", marks=pytest.mark.integration)])
def test_every_order_resumes_on_another_number_of_ranks(place, request):
    for name, first, count in (("a", 0, 500), ("b", 1000, 90)):
        rows = [
            {"label": n % 5 // 4, "tokens": np.arange(1 + n * 7 % 40) + 100 * n + 1}
            for n in range(first, first + count)
        ]
        pack([{**row, "filler": np.zeros(2000)} for row in rows], f"{name}/", shard_size="1MB")
    paths = ["a", "b"] if place == "disk" else list(map(request.getfixturevalue("bucket").upload, "ab"))
    here, there = ([HDFDataset(path).select(columns=["tokens", "label"]) for path in found] for found in ("ab", paths))
    for options in (
        {"batch_size": 8},
        {"batch_size": 8, "balance": "label", "crop": {"tokens": 5}},
        {"batch_size": 8, "crop": {"tokens": 5}},
        {"batch_size": 8, "bucket": "tokens"},
        {"max_tokens": 128, "packed": True},
        {"max_tokens": 64, "packed": True, "balance": "label", "crop": {"tokens": 9}},
    ):
        for join in (lambda parts: parts[0], lambda parts: mix(parts, [1, 2])):
            remote, local = (
                lambda p=p, j=join, o=options: j(p).loader(shuffle=True, seed=3, **o) for p in (there, here)
            )
            before, state = on_ranks(remote, 2, None, 5)
            assert before
            assert sorted(before + on_ranks(local, 3, state, None)[0]) == sorted(on_ranks(remote, 1, None, None)[0])


def test_a_state_knows_the_weights():
    a, b, _ = three()
    for saved, other in (
        (mix([a, b], [1, 2]).loader(), mix([a, b], [2, 1]).loader()),
        (a.loader(max_tokens=99, crop={"tokens": 9}), a.loader(max_tokens=99)),
        (a.loader(8, True, balance="label"), a.loader(8, True)),
        (a.loader(max_tokens=99, packed=True), a.loader(max_tokens=99)),
    ):
        with pytest.raises(H5pressError, match="The state was saved with"):
            other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("packed", [True, False])
def test_every_epoch_of_a_mix_has_as_many_batches(packed):
    loader = mix(three(), [1, 3, 1]).loader(max_tokens=200, shuffle=True, packed=packed, seed=0)
    in_workers = mix(three()).loader(
        max_tokens=200, packed=packed, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert len(column(in_workers, "source")) == 1000
    count = len(loader)
    for _ in range(20):
        batches = list(loader)
        assert len(batches) == count and len(column(batches, "source")) == 1000
    if packed:
        assert all(abs(np.mean(column(batches[at : at + 10], "source")) - 1) < 0.3 for at in range(0, count - 10))


def test_an_unshuffled_mix_without_weights_has_the_same_epoch_every_time():
    loader = mix([part(0, 90, "a.h5"), part(1000, 10, "b.h5")]).loader(10)
    assert len({tuple(column(loader)) for _ in range(8)}) == 1


def test_ranks_fetch_their_share_of_a_mix(bucket, monkeypatch, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(2, 8000, 3000), dtype=np.uint8)
    urls = [pack({"x": x[n], "id": np.arange(8000)}, f"{n}/") and bucket.upload(str(n)) for n in range(2)]
    loader = mix(list(map(HDFDataset, urls))).loader(32, True, seed=0)
    loader._rank, loader._ranks = 1, 4
    bucket.moved()
    for batch in loader:
        assert_same(batch["x"].numpy(), x[batch["source"], batch["id"]])
        assert 12 <= batch["source"].sum() <= 20
    assert bucket.moved()[0] < 0.4 * x.nbytes


def test_a_packed_mix_of_long_and_short_rows_keeps_its_shares():
    parts = [
        pack([{"tokens": np.ones(low + n * 37 % (3 * low), int)} for n in range(200)], f"{low}.h5")
        for low in (25, 1000)
    ]
    batches = list(mix(parts).loader(max_tokens=4096, shuffle=True, packed=True, seed=0))
    assert np.abs(np.cumsum(2 * np.array(column(batches, "source")) - 1)).max() < 15
