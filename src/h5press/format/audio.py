"""Audio files to `(channels, frames)` float32 arrays."""

import io
import struct

import numpy as np
import soundfile

from h5press.errors import DataError
from h5press.format.types import MOST_VALUE_BYTES
from h5press.storage.files import Array

SUFFIXES = {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".w64"}
_BLOCK_FRAMES = 1 << 20
_UNKNOWN_FRAMES = 2**62


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read, which fails on a FLAC that does not state its length."""

    def seekable(self) -> bool:
        return False


def _checked_wav(data: bytes) -> bytes:
    """libsndfile reads a truncated WAV without a word, and none of one whose header was written to a pipe."""
    position = 12
    while position + 8 <= len(data):
        name, stated = struct.unpack_from("<4sI", data, position)
        if name == b"data":
            there = len(data) - position - 8
            unfinished = stated == 0 and struct.unpack_from("<I", data, 4)[0] != len(data) - 8
            if unfinished or (stated > there and stated >= 0x7FFF0000):
                header = b"RIFF" + struct.pack("<I", len(data) - 8) + data[8 : position + 4]
                return header + struct.pack("<I", there) + data[position + 8 :]
            if stated > there:
                raise DataError(f"the file is truncated: it has {there:,} of its {stated:,} bytes of sound")
            break
        position += 8 + stated + stated % 2
    return data


def decode_audio(data: bytes, sample_rate: int | None = None, mono: bool = False) -> tuple[Array, int]:
    if data[:4] == b"RIFF":
        data = _checked_wav(data)
    try:
        with _Stream(io.BytesIO(data)) as stream:
            rate, stated, exact = stream.samplerate, stream.frames, stream.format != "MP3"
            step = min(stated + 1, _BLOCK_FRAMES)
            blocks = [stream.read(step, "float32", always_2d=True)]
            while len(blocks[-1]) == step:
                if len(blocks) * blocks[0].nbytes > MOST_VALUE_BYTES:
                    raise DataError(f"decoded, it is larger than {MOST_VALUE_BYTES >> 30} GiB. Cut it into clips")
                blocks.append(stream.read(step, "float32", always_2d=True))
    except soundfile.LibsndfileError as error:
        raise DataError(f"the audio cannot be decoded: {error.error_string if data else 'the file is empty'}") from None
    frames = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
    if exact and len(frames) < stated < _UNKNOWN_FRAMES:
        raise DataError(f"the file is truncated: it has {len(frames):,} of its {stated:,} frames")
    if mono and frames.shape[1] > 1:
        frames = frames.mean(axis=1, keepdims=True)
    if sample_rate and sample_rate != rate:
        import soxr

        frames, rate = soxr.resample(frames, rate, sample_rate), sample_rate
    return np.ascontiguousarray(frames.T), rate
