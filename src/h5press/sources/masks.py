"""A mask as a plain image of the indices that its file stores, lined up with its photo."""

from collections.abc import Sequence

import numpy as np

from h5press.errors import DataError
from h5press.format.images import (
    check_image,
    decode_image,
    encode_image,
    opened,
    stretch_of_values,
    upright,
    upright_size,
)
from h5press.storage.files import Array


def plain_mask(data: bytes, photos: Sequence[bytes]) -> bytes:
    """The file itself where decoding gives just that, and otherwise a lossless one that does."""
    check_image(data, "mask", None)
    indices = decoded = decode_image(data, "mask")
    with opened(data) as image:
        factor, is_inverted = stretch_of_values(image, data)
        if decoded.ndim == 3:
            indices = _only_channel(decoded, image.mode)
        brightest = 1 if image.mode == "1" else 255
    if factor != 1 or is_inverted:
        indices = np.rint((brightest - indices if is_inverted else indices) / factor).astype(indices.dtype)
    if photos:
        indices = _lined_up(indices, upright_size(data)[2], list(map(upright_size, photos)))
    return data if indices is decoded else encode_image(indices, False)


def _only_channel(channels: Array, mode: str) -> Array:
    if len(channels) in (2, 4) and mode.endswith("A"):
        channels, alpha = channels[:-1], channels[-1]
        if alpha.min() != alpha.max() or not alpha.any():
            raise DataError("the mask has transparency, which is no index. Save it as a gray or palette PNG")
    if (channels != channels[0]).any():
        raise DataError(
            "the mask is in colours, and nothing says which index each stands for. Save it as a gray or palette PNG, "
            "or load it as an `image` and number its colours in a transform"
        )
    return np.asarray(channels[0])


def _lined_up(indices: Array, own_turn: int, photos: list[tuple[int, int, int]]) -> Array:
    """A mask with no orientation of its own may have been drawn on the photo as it is stored, or as it is seen."""
    height, width, turn = next((photo for photo in photos if sorted(photo[:2]) == sorted(indices.shape)), photos[0])
    if turn != 1 and own_turn == 1 and sorted(indices.shape) == sorted((height, width)):
        turned = upright(indices, turn)[0]
        if turned.shape == indices.shape and not np.array_equal(turned, indices):
            raise DataError(
                f"its image has the EXIF orientation {turn}, and there is no telling whether the mask was drawn before "
                "or after turning it. Save the image upright, or give the mask the same orientation"
            )
        indices = indices if indices.shape == (height, width) else turned
    if indices.shape != (height, width):
        raise DataError(f"the mask is {indices.shape[1]} x {indices.shape[0]}, and its image {width} x {height}")
    return indices
