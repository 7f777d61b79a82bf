"""What a column shows, as far as its type and its name say."""

import re

from h5press.format.schema import Column

_SOUNDS = ("audio", "wav", "wave", "waveform", "sound", "speech", "clip")
_MOST_CHANNELS = 8


def _last_word(name: str) -> str:
    return "".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)[-1:]).lower()


def is_image(column: Column) -> bool:
    return column.type.leaf == "image" or column.type[:3] in (("tensor", "uint8", 3), ("tensor", "uint16", 3))


def is_plane(column: Column) -> bool:
    return column.type.leaf == "image" or (column.type.is_number and column.type.ndim in (2, 3))


def role_of(column: Column) -> str:
    """It is mask, boxes, image, labels, audio, tokens, or nothing."""
    word, kind = _last_word(column.name), column.type
    if kind.mode == "mask" or (is_plane(column) and word in ("mask", "masks", "segmentation")):
        return "mask"
    if word.endswith("boxes") and kind.is_number and column.max_shape[1:] == (4,):
        return "boxes"
    if is_image(column) or kind.leaf == "pil" or (is_plane(column) and word in ("image", "img")):
        return "image"
    if not kind.is_number:
        return "audio" if kind.leaf == "audio" else ""
    if word in _SOUNDS and (kind.ndim == 1 or (kind.ndim == 2 and column.max_shape[0] <= _MOST_CHANNELS)):
        return "audio"
    if (word == "tokens" or column.name == "input_ids") and kind.ndim == 1 and "int" in kind.dtype:
        return "tokens"
    return "labels" if word == "labels" else ""
