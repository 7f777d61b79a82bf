"""What the containers of audio say about their own length.

libsndfile takes no notice of it: it reads a truncated file without a word, stops at the end of an Ogg's first stream,
and guesses an MP3's length from its first frame.
"""

import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from h5press.errors import DataError

SUFFIXES = {".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".au", ".caf"}
SUFFIXES |= {".flac", ".ogg", ".oga", ".opus", ".mp3"}
_UNSTATED = 0x7F000000  # a program that writes to a pipe states a size from here up


class _Chunks(NamedTuple):
    """A container of named chunks. `counted` is the part of a chunk's header that its size includes."""

    first: int
    header: struct.Struct
    alignment: int
    sound: bytes
    counted: int = 0


_LITTLE, _BIG = struct.Struct("<4sI"), struct.Struct(">4sI")
_CONTAINERS = {
    b"RIFF": _Chunks(12, _LITTLE, 2, b"data"),
    b"RF64": _Chunks(12, _LITTLE, 2, b"data"),
    b"RIFX": _Chunks(12, _BIG, 2, b"data"),
    b"FORM": _Chunks(12, _BIG, 2, b"SSND"),
    b"riff": _Chunks(40, struct.Struct("<4s12xQ"), 8, b"data", 24),
    b"caff": _Chunks(8, struct.Struct(">4sQ"), 1, b"data"),
}
_AU_HEADERS = {b".snd": ">II", b"dns.": "<II"}


def _sound_chunk(data: bytes) -> tuple[int, int] | None:
    """Where the sound starts, and its stated size."""
    if data[:4] in _AU_HEADERS and len(data) >= 12:
        start, stated = struct.unpack_from(_AU_HEADERS[data[:4]], data, 4)
        return start, stated
    if data[:7] == b"NIST_1A" and b"shorten" not in data[:1024]:
        factors = re.findall(rb"(?:sample_count|channel_count|sample_n_bytes) -i ([0-9]{1,18})", data[:1024])
        return 1024, math.prod(map(int, factors))
    if (chunks := _CONTAINERS.get(data[:4])) is None:
        return None
    position = chunks.first
    while (start := position + chunks.header.size) <= len(data):
        name, stated = chunks.header.unpack_from(data, position)
        stated = max(0, stated - chunks.counted)
        if name == chunks.sound:
            return start, int.from_bytes(data[28:36], "little") if data[12:16] == b"ds64" else stated
        position = start + stated + -stated % chunks.alignment
    return None


def _finished_wav(data: bytes) -> bytes:
    """libsndfile reads nothing of a WAV whose header was written to a pipe."""
    start, stated = _sound_chunk(data) or (len(data), 1)
    there = len(data) - start
    if (stated == 0 and data[4:8] != struct.pack("<I", len(data) - 8)) or stated > max(there, _UNSTATED - 1):
        header = b"RIFF" + struct.pack("<I", len(data) - 8) + data[8 : start - 4]
        return header + struct.pack("<I", there) + data[start:]
    return data


def _ogg_links(data: bytes) -> Iterator[tuple[bytes, bool]]:
    """The streams that follow each other in a chain, and whether each has all its pages."""
    first = position = 0
    expected: dict[int, int] = {}
    is_whole = True
    while data[position : position + 4] == b"OggS" and position + 27 <= len(data):
        flags, serial, number, segments = struct.unpack_from("<B8xII4xB", data, position + 5)
        if flags & 2 and serial in expected:  # it begins again without having ended
            yield data[first:position], False
            first, expected, is_whole = position, {}, True
        position += 27 + segments + sum(data[position + 27 : position + 27 + segments])
        is_whole &= expected.get(serial, number) == number and position <= len(data)
        expected[serial] = number + 1
        if flags & 4:
            del expected[serial]
        if not expected:
            yield data[first:position], is_whole
            first = position = max(position, data.find(b"OggS\0\2", position))  # a tag may lie between them
            is_whole = True
    if expected or data[position : position + 4] == b"OggS":
        yield data[first:], False


_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = {3: (44100, 48000, 32000, 0), 2: (22050, 24000, 16000, 0), 1: (0, 0, 0, 0), 0: (11025, 12000, 8000, 0)}


def _frame_size(header: bytes) -> int:
    """0 unless these bytes begin a frame of MPEG layer 3."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version = header[1] >> 3 & 3
    kilobits, rate = _KILOBITS[version == 3][header[2] >> 4], _RATES[version][header[2] >> 2 & 3]
    return kilobits and rate and (144_000 if version == 3 else 72_000) * kilobits // rate + (header[2] >> 1 & 1)


def _after_tags(data: bytes, position: int) -> int:
    while data[position : position + 3] == b"ID3":
        position += 10 + sum(byte << 7 * at for at, byte in enumerate(data[position + 6 : position + 10][::-1]))
    return position


def _next_frame(data: bytes, position: int) -> int:
    """Past tags and junk, a frame is known by another one like it that follows. -1 if there is none."""
    position = _after_tags(data, position)
    while (position := data.find(b"\xff", position)) >= 0:
        size = _frame_size(data[position : position + 3])
        following = data[position + size : position + size + 3]
        if size and _frame_size(following) and following[1] == data[position + 1]:
            break
        position += 1
    return position


def _side_bytes(header: bytes) -> int:
    """Where in a frame a Xing header would be."""
    is_mono = header[3] >> 6 == 3
    return 4 + ((17 if is_mono else 32) if header[1] >> 3 & 3 == 3 else 9 if is_mono else 17)


class _Mp3(NamedTuple):
    """`starts` has each frame of sound. `stated` is their number in the Xing header, if there is one."""

    starts: list[int]
    stated: int | None
    is_cut: bool


def _scan_mp3(data: bytes) -> _Mp3 | None:
    """None for another format, and for an MP3 whose header states just the size that it has."""
    first = _after_tags(data, 0)
    if (not first and data[:1] not in (b"\xff", b"\0")) or data[first : first + 4] == b"fLaC":
        return None
    if (position := _next_frame(data, first)) < 0:
        return None
    stated, xing = None, data[position + _side_bytes(data[position : position + 4]) :][:16].ljust(16)
    if xing[:4] in (b"Xing", b"Info") and xing[7] & 1:
        stated = int.from_bytes(xing[8:12])
        if xing[7] & 2 and len(data) - position - int.from_bytes(xing[12:]) in (0, 128):  # 128 is an ID3v1 tag
            return None
        position += _frame_size(data[position : position + 3])
    starts = []
    while 0 <= position < len(data):
        if size := _frame_size(data[position : position + 3]):
            starts.append(position)
            position += size
        else:
            position = _next_frame(data, position)
    return _Mp3(starts, stated, position > len(data)) if starts else None


def _counted_mp3(data: bytes, found: _Mp3) -> bytes:
    """The frames behind a Xing header that counts them, unless their length is known or can be worked out."""
    headers = [data[start : start + 4] for start in found.starts]
    if len({(header[1] & 0x18, header[2] & 0x0C, header[3] >> 6 == 3) for header in headers if header[3:]}) > 1:
        raise DataError("its parts differ in sample rate or channels. Convert it, or cut it into clips")
    is_constant = len({header[2] >> 4 for header in headers}) == 1
    if is_constant if found.stated is None else len(headers) <= found.stated:
        return data
    header = bytes([0xFF, headers[0][1] | 1, 0xE0 | headers[0][2] & 0x0C, headers[0][3]])
    xing = header.ljust(_side_bytes(header), b"\0") + b"Xing" + struct.pack(">II", 1, len(headers))
    frames = (data[start : start + _frame_size(header)] for start, header in zip(found.starts, headers))
    return xing.ljust(_frame_size(header), b"\0") + b"".join(frames)


def _unwrapped(data: bytes) -> bytes:
    """Without a tag before a container, and without a whole WAV around an MP3."""
    if (first := _after_tags(data, 0)) and data[first : first + 4] in _CONTAINERS:
        data = data[first:]
    if data[:4] == b"RIFF" and data[12:16] == b"fmt " and data[20:22] == b"\x55\0" and (chunk := _sound_chunk(data)):
        return data[chunk[0] : sum(chunk)] if chunk[0] < sum(chunk) <= len(data) else data
    return data


def readable_parts(data: bytes) -> list[bytes]:
    """Files that libsndfile reads to their ends, and that together hold all the sound."""
    data = _unwrapped(data)
    if data[:4] == b"OggS":
        links = list(_ogg_links(data))
        return [link for at, (link, is_whole) in enumerate(links) if is_whole or not at] or [data]
    if data[:4] == b"RIFF":
        return [_finished_wav(data)]
    return [_counted_mp3(data, found) if (found := _scan_mp3(data)) else data]


def check_whole(data: bytes) -> None:
    """Raises DataError if the container shows that some of the sound is missing."""
    data = _unwrapped(data)
    if chunk := _sound_chunk(data):
        stated, there = chunk[1], max(0, len(data) - chunk[0])
        if there < stated < _UNSTATED:
            raise DataError(f"the file is truncated: it has {there:,} of its {stated:,} bytes of sound")
    elif data[:4] == b"OggS":
        if not all(is_whole for _, is_whole in _ogg_links(data)):
            raise DataError("the file is truncated, or lacks some of its pages")
    elif (found := _scan_mp3(data)) and (found.is_cut or len(found.starts) < (found.stated or 0) - 1):
        raise DataError("the file is truncated: it ends inside a frame, or has fewer frames than it states")
