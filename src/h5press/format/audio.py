"""Audio files to `(channels, frames)` float32 arrays."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile

from h5press.errors import DataError
from h5press.format.audio_containers import check_whole, readable_parts
from h5press.format.types import MOST_VALUE_BYTES
from h5press.storage.files import Array

_BLOCK_VALUES = 1 << 21
_ROUNDING_SECONDS = 0.1
_UNKNOWN_FRAMES = 2**62


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read, which fails on a FLAC that does not state its length."""

    def seekable(self) -> bool:
        return False


@contextmanager
def _opened(file: bytes | str | BinaryIO, reader: Any = _Stream) -> Iterator[Any]:
    try:
        given = io.BytesIO(file) if isinstance(file, bytes) else os.fsencode(file) if isinstance(file, str) else file
        with reader(given) as stream:
            yield stream
    except soundfile.LibsndfileError as error:
        raise DataError(f"the audio cannot be decoded: {error.error_string if file else 'the file is empty'}") from None


def _check_size(frames: int, channels: int) -> None:
    if 4 * frames * channels > MOST_VALUE_BYTES:
        raise DataError(f"decoded, it is larger than {MOST_VALUE_BYTES >> 30} GiB. Cut it into clips")


def _blocks(data: bytes) -> Iterator[tuple[Array, int]]:
    """All the sound, as `(frames, channels)` blocks with their rate."""
    total, forms = 0, set()
    for part in readable_parts(data):
        with _opened(part) as stream:
            forms.add((stream.samplerate, stream.channels))
            if len(forms) > 1:
                raise DataError("its parts differ in sample rate or channels. Convert it, or cut it into clips")
            stated = stream.frames if stream.frames < _UNKNOWN_FRAMES and stream.format != "MP3" else 0
            _check_size(total + stated, stream.channels)
            step, done, block = min(stream.frames + 1, _BLOCK_VALUES // stream.channels), 0, None
            while block is None or len(block) == step:
                block = stream.read(step, "float32", always_2d=True)
                done += len(block)
                _check_size(total + done, stream.channels)
                yield block, stream.samplerate
        if done < stated:
            raise DataError(f"the file is truncated: it has {done:,} of its {stated:,} frames")
        total += done


def _decoded(data: bytes) -> tuple[Array, int]:
    blocks, rates = zip(*_blocks(data))
    return np.concatenate(blocks) if len(blocks) > 1 else blocks[0], rates[0]


def _converted(frames: Array, rate: int, sample_rate: int | None, mono: bool) -> tuple[Array, int]:
    if mono and frames.shape[1] > 1:
        frames = frames.mean(axis=1, keepdims=True)
    if sample_rate and sample_rate != rate:
        import soxr

        _check_size(len(frames) * sample_rate // rate, frames.shape[1])
        frames, rate = soxr.resample(frames, rate, sample_rate), sample_rate
    return np.ascontiguousarray(frames.T), rate


def decode_audio(data: bytes, sample_rate: int | None = None, mono: bool = False) -> tuple[Array, int]:
    return _converted(*_decoded(data), sample_rate, mono)


def decode_start(file: BinaryIO, seconds: float) -> tuple[Array, int]:
    """The first seconds of `decode_audio`."""
    with _opened(file) as stream:
        return stream.read(int(seconds * stream.samplerate), "float32", always_2d=True).T, stream.samplerate


def audio_shape(data: bytes) -> tuple[int, int]:
    """That of `decode_audio`, from the header if it can be trusted."""
    parts = readable_parts(data)
    with _opened(parts[0]) as stream:
        if len(parts) == 1 and stream.frames < _UNKNOWN_FRAMES and stream.format != "MP3":
            return stream.channels, stream.frames
        return stream.channels, sum(len(block) for block, _ in _blocks(data))


class Stretch(NamedTuple):
    """In seconds. With no `duration`, it runs to the end."""

    offset: float
    duration: float | None

    def frames(self, rate: int, length: int) -> slice:
        start = round(self.offset * rate)
        stop = start + round(self.duration * rate) if self.duration else length
        if not 0 <= start < min(stop, length) or stop > length + _ROUNDING_SECONDS * rate:
            raise DataError(
                f"offset {self.offset:g} and duration {self.duration or 0:g} are not within its {length / rate:g} "
                "seconds. If those columns mean something else, rename them"
            )
        return slice(start, min(stop, length))


@lru_cache(1)
def _decoded_recording(data: bytes) -> tuple[Array, int]:
    """A manifest lists the stretches of a recording one after the other."""
    check_whole(data)
    return _decoded(data)


def _seeks_exactly(stream: Any) -> bool:
    return bool(stream.subtype.startswith(("PCM", "FLOAT")) and stream.frames < _UNKNOWN_FRAMES)


def decode_frames(file: BinaryIO, wanted: range, length: int) -> Array:
    """Part of `decode_audio`, whose result has `length` frames. A lossy file is decoded whole."""
    with suppress(DataError), _opened(file, soundfile.SoundFile) as stream:
        if _seeks_exactly(stream) and stream.frames == length:
            stream.seek(wanted.start)
            frames: Array = stream.read(len(wanted), "float32", always_2d=True)
            if len(frames) == len(wanted):
                return frames.T
    file.seek(0)
    return decode_audio(file.read())[0][:, wanted.start : wanted.stop]


def seek_stretch(path: str, stretch: Stretch, sample_rate: int | None, mono: bool) -> tuple[Array, int] | None:
    """Reads nothing else. None unless the format finds a sample exactly, and the file has all of the stretch."""
    with suppress(DataError), _opened(path, soundfile.SoundFile) as stream:
        if _seeks_exactly(stream) and stretch.duration:
            wanted = stretch.frames(stream.samplerate, stream.frames)
            _check_size(wanted.stop - wanted.start, stream.channels)
            stream.seek(wanted.start)
            frames = stream.read(wanted.stop - wanted.start, "float32", always_2d=True)
            if len(frames) == round(stretch.duration * stream.samplerate):
                return _converted(frames, stream.samplerate, sample_rate, mono)
    return None


def decode_stretch(data: bytes, stretch: Stretch, sample_rate: int | None, mono: bool) -> tuple[Array, int]:
    frames, rate = _decoded_recording(data)
    return _converted(frames[stretch.frames(rate, len(frames))].copy(), rate, sample_rate, mono)
