"""Volumes, frames, tensor groups, token windows and Dask arrays, against the same job written plainly on h5py."""

import itertools
import os
from functools import partial

import dask.array
import h5py
import numpy as np
import torch
from harness import Race, rate, remove, seconds
from scipy import ndimage
from workloads import generator

import h5press

GENERATOR = generator()


def each(function, budget=0.7):
    return partial(rate, lambda: map(function, itertools.count()), lambda _: 1, budget)


def inverse(function):
    return 1 / seconds(function)


def volumes():
    """It is four times the size of our cache of chunks, so few crops find theirs there."""
    tile = ndimage.zoom(GENERATOR.random((32, 32, 32)), 8, order=1)
    volume = np.tile((200 * tile + GENERATOR.random(tile.shape) * 16).astype(np.uint8), (2, 4, 4))
    np.save("raw.npy", volume)
    h5press.pack_to_hdf(
        None, "gzip.h5", arrays={"raw": "raw.npy"}, col_kwds={"compression": "gzip", "chunks": (32, 64, 64)}
    )
    h5press.pack_to_hdf(None, "plain.h5", arrays={"raw": "raw.npy"})
    plain = h5py.File("gzip.h5")["raw"]

    def ours(path):
        crops = h5press.LazyH5VolumeDataset(path, iter_num=10**9)
        return each(lambda _: crops[int(GENERATOR.integers(10**9))])

    theirs = each(lambda _: plain[tuple(slice(at, at + 112) for at in GENERATOR.integers(np.array(plain.shape) - 112))])
    race = Race(
        "112³ crops, gzip",
        {"h5press": ours("gzip.h5"), "repacked": ours("plain.h5"), "h5py": theirs},
        "crops/s",
        warm_up=True,
    )
    yield race.line("h5py", 2)
    yield race.line("h5py", 10, "repacked", "112³ crops, repacked", ", gzip")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield Race("112³ crops, gzip, one core", {"h5press": ours("gzip.h5"), "h5py": theirs}, "crops/s").line("h5py", 1.4)
    os.sched_setaffinity(0, cores)

    def total(array):
        return lambda: 1 / seconds(lambda: array.max().compute(scheduler="threads", num_workers=2))

    arrays = {
        "h5press": h5press.distributed.open_dset("gzip.h5", "raw"),
        "from_array on h5py": dask.array.from_array(plain),
    }
    yield Race("Dask reduction, gzip, 2 threads", {name: total(a) for name, a in arrays.items()}, "s").line(
        "from_array on h5py", 2
    )


def frames():
    """Sparse, as a detector's are."""
    with h5py.File("rec-r1.h5", "w") as file:
        for layer in range(2):
            signal = (GENERATOR.normal(size=(6000, 2488)) * (GENERATOR.random((6000, 2488)) < 0.05)).astype(np.float32)
            file.create_dataset(f"0/layer{layer}", data=signal, compression="gzip")
        for event in range(1, 8):
            file.copy("0", str(event))
    file, matcher = h5py.File("rec-r1.h5"), h5press.ReMatcher(r"rec-r(\d+)", [r"/(\d+)/layer0", r"/(\d+)/layer1"])

    def plain(number):
        return torch.stack([torch.from_numpy(layer[()]).T for layer in file[str(number % 8)].values()])

    def ours(crop):
        single, numbers = h5press.Single(h5press.Domain(matcher, crop=crop), "rec-r1.h5"), itertools.count()
        assert torch.equal(single[1], plain(1)[:, slice(*crop[1]) if crop else slice(None)])
        return each(lambda _: single[next(numbers) % 8])

    race = Race(
        "frames, whole",
        {"h5press": ours(None), "crop": ours([(0, 6000), (800, 1298)]), "h5py": each(plain)},
        "frames/s",
    )
    yield race.line("h5py", 2)
    yield race.line("h5py", 10, "crop", "frames, a fifth with crop=", ", whole")


def tokens():
    tensors = [torch.arange(length) for length in GENERATOR.integers(1, 200, 20_000).tolist()]
    path = h5press.HDF5Handler.save(".", "groups", {"sequence": tensors})

    def plain():
        with h5py.File(path) as file:
            group = file["sequence"]
            return [torch.from_numpy(group[f"data_{number}"][()]) for number in range(len(group))]

    def only_finding():
        """HDF5's own calls that tell each tensor's type, shape and place, through a file object as h5press opens it."""
        with open(path, "rb", buffering=0) as raw, h5py.File(raw) as file:
            group = file["sequence"].id
            names = []
            group.links.iterate(names.append)
            for name in names:
                dataset = h5py.h5d.open(group, name)
                dataset.get_type(), dataset.shape, dataset.get_offset()

    ways = {"h5press": partial(h5press.HDF5Handler.load, path), "h5py": plain, "only finding them": only_finding}
    race = Race("HDF5Handler.load, 20,000 tensors", {n: partial(inverse, way) for n, way in ways.items()}, "s", 5)
    yield race.line("h5py", 3, note=", not sharing")
    yield race.line("only finding them", note=", the limit")

    stream = GENERATOR.integers(50_000, size=100_000_000, dtype=np.uint16)
    stream.tofile("tokens.bin")
    h5press.pack_to_hdf({"tokens": stream.reshape(-1, 1000)}, "tokens.h5")
    mapped, windows = np.memmap("tokens.bin", np.uint16, "r"), h5press.WindowDataset("tokens.h5", "tokens", 1024, 1)

    def sliced(_):
        starts = GENERATOR.integers(len(mapped) - 1025, size=64).tolist()
        return [
            torch.stack([torch.from_numpy(mapped[at + shift : at + shift + 1024].astype(np.int64)) for at in starts])
            for shift in (0, 1)
        ]

    contenders = {
        "h5press": partial(rate, lambda: windows.loader(64, True), lambda _: 1),
        "a NumPy memmap": each(sliced),
    }
    yield Race("token windows, 64 of 1,024", contenders, "batches/s", warm_up=True).line("a NumPy memmap", 2)


def run():
    for part in (volumes, frames, tokens):
        yield from part()
    remove("raw.npy", "gzip.h5", "plain.h5", "tokens.bin", "tokens.h5")
