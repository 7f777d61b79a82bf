"""Image files to upright `(C, H, W)` arrays."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from h5press.errors import DataError
from h5press.storage.files import Array

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
    ".avif",
}
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_TIFF_BITS = 258


def mode_tag(mode: str, depth: int | None) -> str:
    """How a kept file is to be decoded, as its column's type records it."""
    return f"{mode}:{depth}" if depth else mode


def decode_kept(data: bytes, tag: str) -> Array:
    """Decodes a file that passed `decode_image` when it was packed."""
    if tag == "RGB" and data[:2] == b"\xff\xd8" and (pixels := _decode_plain_jpeg(data)) is not None:
        return pixels
    mode, _, depth = tag.partition(":")
    return decode_image(data, mode, int(depth) if depth else None)


def _decode_plain_jpeg(data: bytes) -> Array | None:
    """libjpeg-turbo straight into an array. Pillow's parsing and copies cost as much again."""
    import imagecodecs

    position, has_metadata = 2, False
    while position + 10 < len(data) and data[position] == 0xFF and data[position + 1] not in (0xC0, 0xC1, 0xC2):
        has_metadata |= data[position + 1] == 0xE1
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
    frame = data[position : position + 10]
    pixel_count = int.from_bytes(frame[5:7]) * int.from_bytes(frame[7:9])
    if len(frame) < 10 or frame[0] != 0xFF or (frame[4], frame[9]) != (8, 3) or pixel_count > 50_000_000:
        return None
    try:
        orientation = _orientation(Image.open(io.BytesIO(data), formats=["JPEG"])) if has_metadata else 1
        return _upright(imagecodecs.jpeg8_decode(data, outcolorspace="RGB"), orientation)
    except (imagecodecs.Jpeg8Error, OSError):
        return None


def check_image(data: bytes, mode: str, depth: int | None) -> None:
    """Raises as `decode_image` would. At an eighth of its size a JPEG is still parsed to its end, in half the time."""
    decode_image(data, mode, depth, 1 if data[:2] == b"\xff\xd8" else None)


def decode_image(data: bytes, mode: str, depth: int | None = None, size: int | None = None) -> Array:
    """`mode` is RGB, RGBA, L, native, or mask, which keeps palette indices and has no channel axis for one channel."""
    try:
        image = Image.open(
            io.BytesIO(data), formats=[name for name in _FORMATS if name != "AVIF" or b"ftyp" in data[:12]]
        )
        if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:  # a phone's MPO is one photo
            raise DataError(f"it has {frames} frames, and all but one would be lost. Pack a stack with `arrays`")
        read = _read_deep if _bits(image, data) > 8 else _read_8_bit
        pixels, orientation = read(image, data, mode, depth, size)
    except DataError:
        raise
    except UnidentifiedImageError:
        raise DataError("it is not an image in a known format" if data else "the file is empty") from None
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise DataError(f"the image cannot be decoded: {error}") from None
    channels = _upright(pixels, orientation)
    return channels[0] if mode == "mask" and len(channels) == 1 else channels


def _bits(image: Any, data: bytes) -> int:
    """Pillow opens 16-bit colour as 8-bit without a word, so ask the file."""
    if image.format == "PNG":
        return data[24]
    if image.format == "TIFF":
        return int(np.max(image.tag_v2.get(_TIFF_BITS, 1)))
    if image.format == "PPM" and image.mode == "RGB" and not isinstance(image.tile[0].args, str):
        return int(image.tile[0].args[-1]).bit_length()
    return 16 if image.mode.startswith(("I", "F")) else 8


def _orientation(image: Image.Image) -> Any:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _read_8_bit(image: Any, _: bytes, mode: str, depth: int | None, size: int | None) -> tuple[Array, Any]:
    box = (0, 0, *image.size)
    if size and mode != "mask" and (drafted := image.draft(None, (size, size))):
        box = drafted[1]
    image.load()
    if image.format != "JPEG" and image.format != "MPO":
        box = (0, 0, *image.size)  # loading a TIFF turns it upright
    orientation = _orientation(image)
    if mode == "native":
        mode = image.mode if image.mode in ("L", "LA", "RGB", "RGBA") else "L" if image.mode == "1" else "RGB"
    if mode not in ("mask", image.mode):
        image = (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)
    if size:
        image = _resize(image, size, box, nearest=mode == "mask")
    pixels = np.array(image)
    if pixels.dtype == bool:
        pixels = (pixels.view(np.uint8) != 0).view(np.uint8)
    return (pixels * np.uint16(257) if depth == 16 and mode != "mask" else pixels), orientation


def _read_deep(image: Any, data: bytes, mode: str, depth: int | None, size: int | None) -> tuple[Array, Any]:
    import imagecodecs
    import tifffile

    if mode not in ("native", "mask") and depth is None:
        raise DataError(
            "it has more than 8 bits a channel. Pass depth=16 to keep them, depth=8 to reduce them, "
            "or mode=native for the file's own channels and dtype"
        )
    orientation = _orientation(image)
    if image.format == "TIFF":
        with tifffile.TiffFile(io.BytesIO(data)) as tiff:
            pixels = tiff.asarray()
            pixels = np.moveaxis(pixels, 0, -1) if tiff.series[0].axes[0] == "S" else pixels
    elif image.format == "PPM" and image.mode == "RGB":
        raise DataError("a colour PPM with more than 8 bits cannot be read in full. Save it as PNG or TIFF")
    else:
        pixels = imagecodecs.png_decode(data) if image.format == "PNG" else np.array(image)
        pixels = pixels.astype(np.uint16) if image.mode == "I" else pixels
    pixels = np.atleast_3d(pixels.astype(pixels.dtype.newbyteorder("=")))
    if depth and mode != "mask" and pixels.dtype != np.uint16:
        raise DataError(f"its pixels are {pixels.dtype}, which has no agreed scale. Pass mode=native, and no depth")
    if size:
        pixels = _resize_deep(pixels, size, nearest=mode == "mask")
    if mode not in ("native", "mask"):
        pixels = _convert_deep(pixels, mode)
    return (np.rint(pixels / 257).astype(np.uint8) if depth == 8 and mode != "mask" else pixels), orientation


def _convert_deep(pixels: Array, mode: str) -> Array:
    channels = pixels.shape[2]
    colour = pixels[..., :3] if channels > 2 else pixels[..., [0, 0, 0]]
    if mode == "L":
        return np.asarray(np.rint(colour @ [0.299, 0.587, 0.114]), np.uint16)
    alpha = pixels[..., -1:] if channels in (2, 4) else np.full_like(pixels[..., :1], 65535)
    return np.concatenate([colour, alpha], axis=2) if mode == "RGBA" else colour


def _resize(image: Image.Image, size: int, box: tuple[float, ...], nearest: bool) -> Image.Image:
    """The centre square is the same however the image is turned, so it can be cut before turning."""
    width, height = box[2], box[3]
    side = min(width, height)
    centre = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    return image.resize((size, size), Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR, centre)


def _resize_deep(pixels: Array, size: int, nearest: bool) -> Array:
    box = (0, 0, pixels.shape[1], pixels.shape[0])
    working = np.int32 if nearest and pixels.dtype.kind in "iu" else np.float32
    planes = [Image.fromarray(pixels[..., channel].astype(working)) for channel in range(pixels.shape[2])]
    resized = np.stack([np.asarray(_resize(plane, size, box, nearest)) for plane in planes], axis=2)
    return (resized if nearest or pixels.dtype.kind == "f" else np.rint(resized)).astype(pixels.dtype)


def _upright(pixels: Array, orientation: Any) -> Array:
    """`(H, W, C)` as stored to `(C, H, W)` as seen."""
    channels = np.atleast_3d(pixels).transpose(2, 0, 1)
    if orientation not in range(2, 9):
        return channels
    if orientation >= 5:
        channels = channels.transpose(0, 2, 1)
    return channels[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1].copy()


def as_pil(channels: Array) -> Image.Image:
    pixels = channels if channels.ndim == 2 else channels[0] if len(channels) == 1 else channels.transpose(1, 2, 0)
    try:
        return Image.fromarray(pixels)
    except TypeError:
        raise DataError(
            f"PIL cannot hold a {channels.dtype} image of shape {channels.shape}. Drop decode='pil'."
        ) from None
