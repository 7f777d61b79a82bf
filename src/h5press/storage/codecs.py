"""The HDF5 chunk filters that h5press runs itself, outside the GIL."""

import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import deflate
import h5py
import lz4.block
import numpy as np
import zstandard

GZIP, SHUFFLE, LZ4, ZSTD = 1, 2, 32004, 32015
# The level is zlib's. libdeflate reaches the same size at a lower one of its own, and at zlib's it can be slower.
_LIBDEFLATE_LEVELS = {2: 1, 3: 2, 4: 2}
DECODE_ERRORS = (deflate.DeflateError, zstandard.ZstdError, lz4.block.LZ4BlockError, struct.error, ValueError)


class Filter(NamedTuple):
    code: int
    options: tuple[int, ...]
    name: str


def filters_of(dataset: h5py.Dataset) -> tuple[Filter, ...]:
    properties = dataset.id.get_create_plist()
    found = map(properties.get_filter, range(properties.get_nfilters()))
    return tuple(Filter(code, tuple(options), name.decode(errors="replace")) for code, _, options, name in found)


def can_run(filters: tuple[Filter, ...]) -> bool:
    """True for an optional shuffle and then at most one compressor: every step then has a known output size."""
    codes = [step.code for step in filters]
    return codes[codes[:1] == [SHUFFLE] :] in ([], [GZIP], [LZ4], [ZSTD])


def filter_options(compression: str) -> dict[str, Any]:
    """The arguments of `create_dataset` for one of our compressors."""
    if compression == "gzip":
        return {"compression": "gzip", "compression_opts": 4}
    import hdf5plugin

    return dict(hdf5plugin.Zstd(clevel=3) if compression == "zstd" else hdf5plugin.LZ4())


class _ZstdContexts(threading.local):
    """A zstd context is costly to make, and cannot be shared between threads."""

    def __init__(self) -> None:
        self.reader = zstandard.ZstdDecompressor()
        self.writers: dict[int, zstandard.ZstdCompressor] = {}


_zstd = _ZstdContexts()


def _unzstd(data: Any, size: int) -> bytes:
    if zstandard.frame_content_size(data) not in (size, -1):
        raise ValueError("the zstd frame has the wrong size")
    return _zstd.reader.decompress(data, size)


def _unlz4(data: Any, size: int) -> Any:
    total, block_size = struct.unpack_from(">QI", data)
    if total != size:
        raise ValueError("the LZ4 frame has the wrong size")
    blocks, position = [], 12
    for start in range(0, total, block_size):
        wanted = min(block_size, total - start)
        (stored,) = struct.unpack_from(">I", data, position)
        block = memoryview(data)[position + 4 : position + 4 + stored]
        blocks.append(block if stored == wanted else lz4.block.decompress(block, wanted))
        position += 4 + stored
    return blocks[0] if len(blocks) == 1 else b"".join(blocks)


_DECOMPRESS: dict[int, Callable[[Any, int], Any]] = {GZIP: deflate.zlib_decompress, ZSTD: _unzstd, LZ4: _unlz4}


def _unshuffle(data: Any, width: int) -> Any:
    planes = np.frombuffer(data, np.uint8).reshape(width, -1)
    values = np.empty(planes.shape[::-1], np.uint8)
    for byte in range(width):  # several times faster than one transposed copy
        values[:, byte] = planes[byte]
    return values.reshape(-1).data


def decode_chunk(data: Any, filters: tuple[Filter, ...], skipped: int, size: int, width: int) -> Any:
    """Undoes the filters, except those whose bit is set in the chunk's mask `skipped`."""
    for position in range(len(filters) - 1, -1, -1):
        if not skipped >> position & 1:
            code = filters[position].code
            if code != SHUFFLE:
                data = _DECOMPRESS[code](data, size)
            elif width > 1:
                data = _unshuffle(data, width)
    if len(data) != size:
        raise ValueError(f"it holds {len(data)} bytes instead of {size}")
    return data


def encode_chunk(chunk: np.ndarray[Any, Any], filters: tuple[Filter, ...]) -> bytes:
    data: Any = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
    for code, options, _ in filters:
        if code == SHUFFLE:
            data = np.ascontiguousarray(data.reshape(-1, chunk.itemsize).T).reshape(-1)
        elif code == GZIP:
            data = deflate.zlib_compress(data, _LIBDEFLATE_LEVELS.get(options[0], options[0]))
        elif code == ZSTD:
            level = int(np.uint32(options[0]).view(np.int32)) if options else 3
            if level not in _zstd.writers:
                _zstd.writers[level] = zstandard.ZstdCompressor(level)
            data = _zstd.writers[level].compress(data)
        else:
            block = lz4.block.compress(data, store_size=False)
            block = block if len(block) < len(data) else data.tobytes()  # equal sizes mean "stored as it is"
            data = struct.pack(">QII", len(data), len(data), len(block)) + block
    return bytes(data)
