"""Image files to upright `(C, H, W)` arrays."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from h5press.errors import DataError
from h5press.format.types import MOST_VALUE_BYTES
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
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_SAMPLES, _TIFF_EXTRA_SAMPLES, _TIFF_SAMPLE_FORMAT = 258, 262, 277, 338, 339
_WHITE_IS_ZERO, _RGB, _CMYK = 0, 2, 5
_ASSOCIATED_ALPHA, _PLAIN_ALPHA, _SIGNED = 1, 2, 2
_JPEG_QUALITY = 90
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def mode_tag(mode: str, depth: int | None) -> str:
    """How a kept file is to be decoded, as its column's type records it."""
    return f"{mode}:{depth}" if depth else mode


def decode_kept(data: bytes, tag: str) -> Array:
    """Decodes a file that passed `check_image` when it was packed."""
    if tag == "RGB" and data[:2] == b"\xff\xd8" and (pixels := _decode_plain_jpeg(data)) is not None:
        return pixels
    mode, _, depth = tag.partition(":")
    return decode_image(data, mode, int(depth) if depth else None)


def _jpeg_head(data: bytes) -> tuple[tuple[int, int, int, int], int] | None:
    """Its bits, height, width and components, and its orientation. None if the usual markers do not lead there."""
    position, has_metadata = 2, False
    while position + 10 < len(data) and data[position] == 0xFF and data[position + 1] not in (0xC0, 0xC1, 0xC2):
        has_metadata |= data[position + 1] == 0xE1
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
    if position + 10 >= len(data) or data[position] != 0xFF:
        return None
    turn = orientation(Image.open(io.BytesIO(data), formats=["JPEG"])) if has_metadata else 1
    return struct.unpack_from(">BHHB", data, position + 4), turn


def _decode_plain_jpeg(data: bytes) -> Array | None:
    """libjpeg-turbo straight into an array. Pillow's parsing and copies cost as much again."""
    import imagecodecs

    try:
        (bits, height, width, components), turn = _jpeg_head(data) or ((0, 0, 0, 0), 1)
        if (bits, components) != (8, 3) or height * width > 50_000_000:
            return None
        return upright(imagecodecs.jpeg8_decode(data, outcolorspace="RGB"), turn)
    except imagecodecs.Jpeg8Error, OSError:
        return None


def check_image(data: bytes, mode: str, depth: int | None) -> None:
    """Raises DataError if decoding would lose or misread a part of the image, which Pillow does without a word."""
    with opened(data) as image:
        if image.format == "AVIF" and _is_deep_avif(data) and (depth != 8 or mode == "mask"):
            raise DataError("an AVIF with more than 8 bits cannot be read in full. Pass depth=8, or save it as PNG")
        if image.format == "BMP" and _is_misread_bmp(image, data):
            raise DataError("a gray BMP with a short palette would be misread. Save it as PNG")
        if image.format != "TIFF" or mode in ("native", "mask"):
            return
        if _SIGNED in image.tag_v2.get(_TIFF_SAMPLE_FORMAT, ()):
            raise DataError("its pixels are signed, which has no agreed scale. Pass mode=native, and no depth")
        if _has_other_bands(image):
            raise DataError("it has bands that are neither colour nor transparency. Pass mode=native to keep them")
        is_premultiplied = _ASSOCIATED_ALPHA in image.tag_v2.get(_TIFF_EXTRA_SAMPLES, ())
        if _bits(image, data) > 8 and (image.tag_v2.get(_TIFF_PHOTOMETRIC, _RGB) > _RGB or is_premultiplied):
            raise DataError(
                "it has more than 8 bits a channel, and is not plain gray or RGB. Convert it, or pass mode=native"
            )


def _is_deep_avif(data: bytes) -> bool:
    at = data.find(b"av1C")
    return at >= 0 and bool(int.from_bytes(data[at + 6 : at + 7]) & 0x40)


def _is_misread_bmp(bmp: Any, data: bytes) -> bool:
    """Pillow takes the bits of a pixel from the palette, where that is gray, and not from the header."""
    bits = data[24 if data[14] == 12 else 28]
    return bmp.tile[0].codec_name == "raw" and {"1": 1, "L": 8}.get(bmp.mode, bits) != bits


def _has_other_bands(tiff: Any) -> bool:
    colours = {_RGB: 3, _CMYK: 4, 6: 3, 8: 3}.get(tiff.tag_v2.get(_TIFF_PHOTOMETRIC), 1)
    has_alpha = tiff.tag_v2.get(_TIFF_EXTRA_SAMPLES) in ((_ASSOCIATED_ALPHA,), (_PLAIN_ALPHA,))
    return bool(tiff.tag_v2.get(_TIFF_SAMPLES, 1) > colours + has_alpha)


@contextmanager
def opened(data: bytes) -> Iterator[Any]:
    try:
        yield Image.open(
            io.BytesIO(data), formats=[name for name in _FORMATS if name != "AVIF" or b"ftyp" in data[:12]]
        )
    except DataError:
        raise
    except UnidentifiedImageError:
        raise DataError("it is not an image in a known format" if data else "the file is empty") from None
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise DataError(f"the image cannot be decoded: {error}") from None


@contextmanager
def refusing_truncated_files() -> Iterator[None]:
    """Training scripts often tell Pillow to fill what is missing with gray."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        if before:
            ImageFile.LOAD_TRUNCATED_IMAGES = True


class Fit(NamedTuple):
    """The shorter side is scaled to `side`, and with `crops` only the centre square is kept."""

    side: int
    crops: bool = True

    def shape(self, first: float, second: float) -> tuple[int, int]:
        scale = self.side / min(first, second)
        return (self.side, self.side) if self.crops else (round(first * scale), round(second * scale))


def decode_image(data: bytes, mode: str, depth: int | None = None, size: Fit | None = None) -> Array:
    """`mode` is RGB, RGBA, L, native, or mask, which keeps palette indices and has no channel axis for one channel."""
    with opened(data) as image:
        if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:  # a phone's MPO is one photo
            raise DataError(f"it has {frames} frames, and all but one would be lost. Pack a stack with `arrays`")
        read = _read_deep if _is_beyond_pillow(image, data, mode) else _read_8_bit
        channels = upright(*read(image, data, mode, depth, size))
    return channels[0] if mode == "mask" and len(channels) == 1 else channels


def upright_size(data: bytes) -> tuple[int, int, int]:
    """The height and width that it has when decoded, and the orientation that it is turned by. No pixel is read."""
    if data[:2] == b"\xff\xd8" and (head := _jpeg_head(data)):
        (_, height, width, _), turn = head
    else:
        with opened(data) as image:
            is_plain_png = image.format == "PNG" and not any(word in data for word in _PNG_METADATA)
            (width, height), turn = image.size, 1 if is_plain_png else orientation(image)  # asking would load a PNG
            if image.format == "TIFF":  # whose size Pillow has turned
                width, height = image.tag_v2[256], image.tag_v2[257]
    return (width, height, turn) if turn >= 5 else (height, width, turn)


def image_shape(data: bytes, tag: str) -> tuple[int, ...]:
    """That of `decode_kept`."""
    mode = tag.partition(":")[0]
    if mode == "native":
        return decode_kept(data, tag).shape
    return upright_size(data)[:2] if mode == "mask" else (len(mode), *upright_size(data)[:2])


def _is_beyond_pillow(image: Any, data: bytes, mode: str) -> bool:
    if image.format == "TIFF" and mode in ("native", "mask"):
        return _bits(image, data) > 8 or _has_other_bands(image) or _SIGNED in image.tag_v2.get(_TIFF_SAMPLE_FORMAT, ())
    return _bits(image, data) > 8


def _bits(image: Any, data: bytes) -> int:
    """Pillow opens 16-bit colour as 8-bit without a word, so ask the file."""
    if image.format == "PNG":
        return data[24]
    if image.format == "TIFF":
        return int(np.max(image.tag_v2.get(_TIFF_BITS, 1)))
    if image.format == "PPM" and image.mode == "RGB" and not isinstance(image.tile[0].args, str):
        return int(image.tile[0].args[-1]).bit_length()
    return 16 if image.mode.startswith(("I", "F")) else 8


def stretch_of_values(image: Any, data: bytes) -> tuple[float, bool]:
    """The factor by which decoding multiplies a gray image's stored values, and whether it inverts them."""
    if image.format == "PPM" and image.mode in ("L", "RGB", "I") and not isinstance(image.tile[0].args, str):
        return (65535 if image.mode == "I" else 255) / image.tile[0].args[-1], False
    if image.mode not in ("L", "1") or image.format not in ("PNG", "TIFF") or _is_beyond_pillow(image, data, "mask"):
        return 1, False
    is_inverted = image.format == "TIFF" and image.tag_v2.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
    return 1 if image.mode == "1" else 255 / (2 ** _bits(image, data) - 1), is_inverted


def orientation(image: Image.Image) -> int:
    found = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(found) if found in range(1, 9) else 1


def _read_8_bit(image: Any, _: bytes, mode: str, depth: int | None, size: Fit | None) -> tuple[Array, Any]:
    box = (0, 0, *image.size)
    if size and mode != "mask" and (drafted := image.draft(None, (size.side, size.side))):
        box = drafted[1]
    image.load()
    if image.format != "JPEG" and image.format != "MPO":
        box = (0, 0, *image.size)  # loading a TIFF turns it upright
    turn = orientation(image)
    if mode == "native":
        mode = image.mode if image.mode in ("L", "LA", "RGB", "RGBA") else "L" if image.mode == "1" else "RGB"
    if mode not in ("mask", image.mode):
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if mode != "RGBA":
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert(mode)
    if size:
        image = _resize(image, size, box, nearest=mode == "mask")
    pixels = np.array(image)
    if pixels.dtype == bool:
        pixels = (pixels.view(np.uint8) != 0).view(np.uint8)
    return (pixels * np.uint16(257) if depth == 16 and mode != "mask" else pixels), turn


def _read_deep(image: Any, data: bytes, mode: str, depth: int | None, size: Fit | None) -> tuple[Array, Any]:
    import imagecodecs
    import tifffile

    if mode not in ("native", "mask") and depth is None:
        raise DataError(
            "it has more than 8 bits a channel. Pass depth=16 to keep them, depth=8 to reduce them, "
            "or mode=native for the file's own channels and dtype"
        )
    turn = orientation(image)
    if image.format == "TIFF":
        with tifffile.TiffFile(io.BytesIO(data)) as tiff:
            if tiff.series[0].nbytes > MOST_VALUE_BYTES:
                raise DataError(f"decoded, it is larger than {MOST_VALUE_BYTES >> 30} GiB. Pack it with `arrays`")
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
    if image.format == "TIFF" and mode != "mask" and pixels.dtype == np.uint16:
        brightest = 2 ** _bits(image, data) - 1
        if image.tag_v2.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
            pixels[..., 0] = brightest - pixels[..., 0]
        if depth and brightest != 65535:
            pixels = np.rint(pixels * (65535 / brightest)).astype(np.uint16)
    ends_in_alpha = image.format != "TIFF" or _PLAIN_ALPHA in image.tag_v2.get(_TIFF_EXTRA_SAMPLES, ())
    if mode in ("RGB", "L") and pixels.shape[2] in (2, 4) and ends_in_alpha:
        opacity = pixels[..., -1:] / 65535
        pixels = np.rint(pixels[..., :-1] * opacity + 65535 * (1 - opacity)).astype(np.uint16)
    if size:
        pixels = _resize_deep(pixels, size, nearest=mode == "mask")
    if mode not in ("native", "mask"):
        pixels = _convert_deep(pixels, mode)
    return (np.rint(pixels / 257).astype(np.uint8) if depth == 8 and mode != "mask" else pixels), turn


def _convert_deep(pixels: Array, mode: str) -> Array:
    channels = pixels.shape[2]
    colour = pixels[..., :3] if channels > 2 else pixels[..., [0, 0, 0]]
    if mode == "L":
        return np.asarray(np.rint(colour @ [0.299, 0.587, 0.114]), np.uint16)
    alpha = pixels[..., -1:] if channels in (2, 4) else np.full_like(pixels[..., :1], 65535)
    return np.concatenate([colour, alpha], axis=2) if mode == "RGBA" else colour


def _resize(image: Image.Image, size: Fit, box: tuple[float, ...], nearest: bool) -> Image.Image:
    """The centre square is the same however the image is turned, so it can be cut before turning."""
    width, height = box[2], box[3]
    side = min(width, height)
    centre = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    sampling = Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR
    return image.resize(size.shape(width, height), sampling, centre if size.crops else (0, 0, width, height))


def _resize_deep(pixels: Array, size: Fit, nearest: bool) -> Array:
    box = (0, 0, pixels.shape[1], pixels.shape[0])
    working = np.int32 if nearest and pixels.dtype.kind in "iu" else np.float32
    planes = [Image.fromarray(pixels[..., channel].astype(working)) for channel in range(pixels.shape[2])]
    resized = np.stack([np.asarray(_resize(plane, size, box, nearest)) for plane in planes], axis=2)
    return (resized if nearest or pixels.dtype.kind == "f" else np.rint(resized)).astype(pixels.dtype)


def upright(pixels: Array, turn: int) -> Array:
    """`(H, W, C)` as stored to `(C, H, W)` as seen."""
    channels = np.atleast_3d(pixels).transpose(2, 0, 1)
    if turn == 1:
        return channels
    if turn >= 5:
        channels = channels.transpose(0, 2, 1)
    return channels[:, :: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1].copy()


def kept_as_pil(data: bytes, tag: str) -> Image.Image:
    """The pixels of `decode_kept`. A plain JPEG is left to Pillow, which saves copying it from an array."""
    if (
        tag == "RGB"
        and data[:2] == b"\xff\xd8"
        and (head := _jpeg_head(data))
        and (head[0][::3], head[1]) == ((8, 3), 1)
    ):
        with opened(data) as image:
            image.load()
            return cast(Image.Image, image)
    return as_pil(decode_kept(data, tag))


def encode_image(channels: Array, is_lossy: bool) -> bytes:
    """A file that `decode_image` gives these pixels from, or with `is_lossy` nearly these."""
    import imagecodecs
    import tifffile

    pixels = np.ascontiguousarray(channels if channels.ndim == 2 else channels.transpose(1, 2, 0))
    pixels, file = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, io.BytesIO()
    if is_lossy and pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)):
        return bytes(imagecodecs.jpeg8_encode(pixels, level=_JPEG_QUALITY))
    if pixels.dtype in (np.uint8, np.uint16) and pixels.shape[2:] <= (4,):
        return bytes(imagecodecs.png_encode(pixels))
    if pixels.ndim > 2:
        raise DataError(f"no image format holds {len(channels)} channels of {pixels.dtype}. Pass decode=True")
    tifffile.imwrite(file, pixels, compression="zlib")
    return file.getvalue()


def as_pil(channels: Array) -> Image.Image:
    pixels = channels if channels.ndim == 2 else channels[0] if len(channels) == 1 else channels.transpose(1, 2, 0)
    try:
        return Image.fromarray(pixels)
    except TypeError:
        raise DataError(
            f"PIL cannot hold a {channels.dtype} image of shape {channels.shape}. Drop decode='pil'."
        ) from None
