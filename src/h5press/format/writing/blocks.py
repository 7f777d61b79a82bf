"""Writes blocks of a stream: straight to their offset, or as chunks, which only one writer can add to a file."""

import itertools
import math
from collections.abc import Iterator
from typing import IO, NamedTuple

import h5py
import numpy as np

from h5press.format.writing.skeleton import Target
from h5press.storage.codecs import can_run, encode_chunk
from h5press.storage.files import Array, write_exactly


class Cut(NamedTuple):
    """A block of a dataset in a worker's file: ready chunks of these `sizes`, or values for h5py to filter."""

    path: str
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    sizes: Array | None


def _corners(shape: tuple[int, ...], chunks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(0, size, step) for size, step in zip(shape, chunks)))


def write_blocks(descriptor: int, target: Target, start: int, blocks: list[Array], chunks: IO[bytes]) -> list[Cut]:
    """Chunks go to `chunks`, for `add_cuts`."""
    if target.offset is None:
        (whole,) = blocks
        return [_cut(whole, start, target, chunks)]
    for data in blocks:
        write_exactly(descriptor, target.offset + start, data)
        start += len(data)
    return []


def _cut(data: Array, start: int, target: Target, file: IO[bytes]) -> Cut:
    """`data` holds the stream's bytes from `start` on: whole rows, or a slab of a volume."""
    stream, chunks, axis = target.stream, target.chunks, target.volume.axis if target.volume else 0
    assert chunks is not None
    block = data.view(stream.dtype).reshape((1,) * axis + (-1, *stream.shape[axis + 1 :]))
    corner = tuple(map(int, np.unravel_index(start // stream.dtype.itemsize, stream.shape)))
    on_grid = all(
        at % step == 0 and (size % step == 0 or at + size == end)
        for at, size, step, end in zip(corner, block.shape, chunks, stream.shape)
    )
    if not on_grid or not can_run(target.filters):
        file.write(data.data)
        return Cut(stream.path, corner, block.shape, None)
    sizes = []
    for inside in _corners(block.shape, chunks):
        chunk = block[tuple([slice(at, at + step) for at, step in zip(inside, chunks)])]
        if chunk.shape != chunks:
            chunk = np.pad(chunk, [(0, step - size) for size, step in zip(chunk.shape, chunks)])
        sizes.append(file.write(encode_chunk(chunk, target.filters)))
    return Cut(stream.path, corner, block.shape, np.array(sizes))


def add_cuts(file: h5py.File, stored: IO[bytes], cuts: list[Cut]) -> None:
    for cut in cuts:
        dataset = file[cut.path]
        if cut.sizes is None:
            block = np.frombuffer(stored.read(math.prod(cut.shape) * dataset.dtype.itemsize), dataset.dtype)
            dataset[tuple(slice(at, at + size) for at, size in zip(cut.corner, cut.shape))] = block.reshape(cut.shape)
            continue
        write = dataset.id.write_direct_chunk
        corners = np.array(list(_corners(cut.shape, dataset.chunks))) + cut.corner
        for corner, size in zip(corners.tolist(), cut.sizes.tolist()):
            write(corner, stored.read(size))
