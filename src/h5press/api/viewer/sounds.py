"""A cell of audio as a player with its duration."""

import io

import numpy as np

from h5press.api.viewer.fields import Cell, Field
from h5press.api.viewer.pictures import data_address
from h5press.sources.tables.names import find_column
from h5press.storage.files import Array

_MOST_RATE, _PLAUSIBLE_RATES = 24_000, range(1000, 768_001)


def sound_field(cell: Cell, row: dict[str, Cell], seconds: float) -> Field | None:
    """Up to its first `seconds` play. None for numbers whose rate is not known."""
    if cell.column.type.leaf == "audio":
        from h5press.format.audio import decode_start

        with cell.file() as file:
            sound, rate = decode_start(file, seconds)
        channels, frames = _decoded_shape(cell)
    elif (rate := _stated_rate(cell, row)) in _PLAUSIBLE_RATES and cell.size:
        channels, frames = (1, *cell.shape)[-2:]
        kept = min(frames, int(seconds * rate))
        sound = _as_shares(np.array([cell.flat(n * frames, n * frames + kept) for n in range(channels)]))
    else:
        return None
    note = f"{_duration(frames / rate)}, {rate:,} Hz, {'mono' if channels == 1 else f'{channels} channels'}"
    if not sound.size:
        return Field(cell.column.name, note=note)
    if (played := sound.shape[1] / rate) < frames / rate - 0.1:
        note += f". The first {played:.0f} s play"
    return Field(cell.column.name, note=note, sound=_playable(sound, rate))


def _decoded_shape(cell: Cell) -> tuple[int, int]:
    """A large file may have to be decoded to tell, so its shape is looked up. A pack has few of those."""
    from h5press.format.audio import audio_shape

    if cell.size < 1 << 20:
        return audio_shape(cell.flat(0, cell.size).tobytes())
    channels, frames = cell.table.decoded_shapes(cell.column.name)[cell.row].tolist()
    return channels, frames


def _stated_rate(cell: Cell, row: dict[str, Cell]) -> int:
    stated = row.get(f"{cell.column.name}_sample_rate") or row.get(find_column("sample_rate", list(row)) or "")
    if stated is None or not (stated.is_there and stated.column.type.is_number and stated.size == 1):
        return 0
    return int(np.nan_to_num(stated.flat(0, 1)[0]))


def _as_shares(samples: Array) -> Array:
    """Integers are on the scale of 16-bit files, or of 32-bit ones if they go beyond that."""
    shares = samples.real.astype(np.float32)
    if samples.dtype.kind in "iu" and samples.size:
        shares /= 2**15 if np.abs(shares).max() <= 2**15 else 2**31
    return shares


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 60 else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def _playable(sound: Array, rate: int) -> str:
    import soundfile
    import soxr

    mono, buffer = np.nan_to_num(sound.mean(axis=0)), io.BytesIO()
    if rate > _MOST_RATE:
        mono, rate = soxr.resample(mono, rate, _MOST_RATE, "LQ"), _MOST_RATE
    soundfile.write(buffer, mono.clip(-1, 1), rate, "PCM_16", format="WAV")
    return data_address("audio/wav", buffer.getvalue())
