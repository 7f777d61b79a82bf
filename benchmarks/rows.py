"""Packing and reading rows, beside every peer."""

import gc
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import Race, mapped, rate, remove, writing
from peers import PEERS, collate_for
from torch.utils.data import DataLoader
from workloads import BATCH, WORKLOADS, Rows
from xxhash import xxh3_128_digest

import h5press

SLOW_PEER_ROWS = 1000  # torchwrench packs a few thousand rows a second, and pads each to the longest
SAFE_LIMIT = "a bare loop that copies and verifies"


def size_of(batch):
    return len(next(iter(batch.values())))


class NoReading:
    """It gives one finished batch, whatever is asked for."""

    def __init__(self, ds):
        self.length, self.batch = len(ds), next(iter(ds.loader(BATCH)))

    def __len__(self):
        return self.length

    def __getitems__(self, rows):
        return self.batch


def copy_write_and_verify(rows, path):
    """The least that h5press's promises ask. It knows the schema and checks no item, but copies each array as it comes,
    hashes what it writes, and reads that back."""
    columns = {name: [] for name in rows[0]}
    arrays = [(name, columns[name].append) for name, value in rows[0].items() if isinstance(value, np.ndarray)]
    others = [(name, column.append) for name, column in columns.items() if name not in dict(arrays)]
    for index in range(len(rows)):
        row = rows[index]
        for name, add in arrays:
            add(row[name].tobytes())
        for name, add in others:
            add(row[name])
    Path(path).mkdir()
    for name, values in columns.items():
        values = list(map(str.encode, values)) if name == "text" else values
        data = b"".join(values) if isinstance(values[0], bytes) else np.array(values).tobytes()
        if name in ("text", "tokens"):
            np.save(f"{path}/{name}.offsets.npy", np.cumsum([0, *map(len, values)]))
        Path(path, name).write_bytes(data)
        assert xxh3_128_digest(mapped(Path(path, name))) == xxh3_128_digest(data)


def packing(workload, items, peers, counts):
    is_large, rows = workload.startswith("150"), Rows(items)
    contenders = {"h5press": writing(len(items), "ours.h5", partial(h5press.pack_to_hdf, rows))}
    for name, peer in peers.items():
        contenders[name] = writing(counts[name], name, partial(peer.write, Rows(items[: counts[name]])))
    if is_large:
        columns = {name: np.array([row[name] for row in items]) for name in items[0]}
        contenders["skip_scan"] = writing(len(items), "other.h5", partial(h5press.pack_to_hdf, rows, skip_scan=True))
        contenders["arrays"] = writing(len(items), "other.h5", partial(h5press.pack_to_hdf, columns))
    else:
        contenders[SAFE_LIMIT] = writing(len(items), "safe", partial(copy_write_and_verify, rows))
    race = Race(f"pack {workload}", contenders, once=peers, repeats=5)
    best = race.best(set(peers) - {"the limit"})
    if is_large:
        yield race.line(best, 0.5, note=", the best")
        for way in ("skip_scan", "arrays"):
            yield race.line(best, 1, way, f"pack {workload}, {way}", ", the best")
    else:
        yield race.line(
            race.best(name for name in peers if peers[name].infers_schema), 2, note=", the best that infers"
        )
        yield race.line(best, note=", the best")
        yield from (race.line("torchwrench", 30), race.line(SAFE_LIMIT))
    yield race.line("the limit")


def check_same(ds, readers):
    picked = np.array([5, 1, 900, 77])
    expected = next(iter(ds.select(picked).loader(4)))
    for name, reader in readers.items():
        batch = reader.take(picked)
        for column in reader.first:
            same = (
                list(batch[column]) == expected[column]
                if column == "text"
                else torch.equal(batch[column], expected[column])
            )
            assert same, f"{name} gives other data for {column}"


def reading(workload, items, peers, counts):
    is_large, ds, collate = workload.startswith("150"), h5press.HDFDataset("ours.h5"), collate_for(items[0])
    readers = {name: peer(name, items[0]) for name, peer in peers.items() if name != "Lance, inferring"}
    check_same(ds, readers)

    def shuffled(name):
        if readers[name].in_own_order:
            return readers[name].in_own_order(BATCH)
        order = np.random.permutation(counts[name])
        return (readers[name].take(order[at : at + BATCH]) for at in range(0, len(order), BATCH))

    def stock(name):
        reader = readers[name]
        return (
            shuffled(name)
            if reader.in_own_order
            else DataLoader(reader.dataset, BATCH, True, collate_fn=reader.collate)
        )

    def speed(batches):
        return partial(rate, batches, size_of)

    real = [name for name in readers if name != "the limit"]
    ours = {
        "h5press": speed(lambda: ds.loader(BATCH, True)),
        "workers": speed(lambda: ds.loader(BATCH, True, num_workers=2)),
    }
    race = Race(
        f"loader(), {workload}",
        ours | {name: speed(partial(shuffled, name)) for name in readers},
        repeats=7,
        warm_up=True,
        once=real,
    )
    best = race.best(real)
    near_limit = 2 * race.median(best) > race.median("the limit")
    yield race.line(best, None if near_limit else 2, note=", the best")
    yield race.line("the limit", 0.7 if near_limit else None)
    yield race.line("h5py loop", 3 if is_large else 20)
    yield race.line("h5press", 1, "workers", f"loader(num_workers=2), {workload}", " without workers")

    ours = {
        "h5press": speed(lambda: DataLoader(ds, BATCH, True, collate_fn=ds.collate if "tokens" in items[0] else None))
    }
    ours["the limit"] = speed(partial(DataLoader, NoReading(ds), BATCH, True, collate_fn=lambda batch: batch))
    ours["rows already in memory"] = speed(lambda: DataLoader(items, BATCH, True, collate_fn=collate))
    race = Race(f"stock DataLoader, {workload}", ours | {name: speed(partial(stock, name)) for name in real}, once=real)
    yield race.line(race.best(real), 2, note=", the best")
    yield race.line("rows already in memory")
    if workload == "records of numbers":
        yield race.line("the limit", note=": PyTorch's loader alone")
    yield race.line("h5py loop", 1.5 if is_large else 5)

    def one_by_one(dataset):
        order = np.random.permutation(SLOW_PEER_ROWS).tolist()
        return partial(rate, lambda: map(dataset.__getitem__, order), lambda _: 1, 0.05)

    race = Race(
        f"ds[row], {workload}", {"h5press": one_by_one(ds)} | {name: one_by_one(readers[name].dataset) for name in real}
    )
    yield race.line(race.best(real), note=", the best")


def run():
    for workload, make in WORKLOADS.items():
        items = make()
        gc.freeze()  # so that no contender pays for collecting the others' objects
        is_dense = not {"text", "tokens"} & items[0].keys()
        peers = {name: peer for name, peer in PEERS.items() if is_dense or name != "TensorDict"}
        counts = dict.fromkeys(peers, len(items)) | {"torchwrench": SLOW_PEER_ROWS}
        yield from packing(workload, items, peers, counts)
        yield from reading(workload, items, peers, counts)
        remove("ours.h5", "other.h5", "safe", *peers)
