"""What folders and tables share: rows whose values are loaded from files."""

import io
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np

from h5press.errors import DataError
from h5press.format.audio_containers import check_whole
from h5press.format.images import Fit
from h5press.format.structure import Structure
from h5press.format.types import ValueType
from h5press.format.values import blob, numbers
from h5press.recipe import Recipe
from h5press.sources.base import Source
from h5press.sources.inputs import Files
from h5press.sources.kept import Kept, transform_keeping_bytes
from h5press.sources.tables.names import find_column

_LIBRARIES = {"image": ("pillow", "imagecodecs"), "mask": ("pillow", "imagecodecs"), "audio": ("soundfile", "soxr")}
_JPEG = b"\xff\xd8"
_flat = lru_cache(8)(Structure.flat)


class MediaSource(Source):
    """Subclasses give `loaded`: a flat dict, whose values may come from `load`."""

    def __init__(self, location: str, recipe: Recipe, kinds: set[str], store: Files) -> None:
        super().__init__(location)
        self.store = store
        self.recipe = recipe
        self.kinds = kinds

    @property
    def _casts_audio(self) -> bool:
        return any(find_column(name, self.audio_columns) for name in self.recipe.dtypes or ())

    def loaded(self, index: int) -> dict[str, Any]:
        raise NotImplementedError

    def settings(self) -> Any:
        return {name: version(name) for kind in sorted(self.kinds) for name in _LIBRARIES.get(kind, ())}

    def load(self, kind: str, data: bytes, photos: Sequence[bytes] = ()) -> tuple[Any, int | None]:
        """A file's value, and its sample rate if it is audio. `photos` are the images that a mask belongs to."""
        recipe = self.recipe
        if kind == "audio":
            from h5press.format.audio import decode_audio

            check_whole(data)
            sound, rate = decode_audio(data, recipe.sample_rate, recipe.mono)
            decoded = recipe.decode or recipe.sample_rate or recipe.mono or self._casts_audio
            return numbers("tensor", sound) if decoded else Kept(blob(ValueType("audio"), data), sound), rate
        if kind in ("image", "mask"):
            return self._load_image(kind, data, photos), None
        if kind == "bytes":
            return data, None
        try:
            if kind == "npy":
                return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False), None
            return data.decode(text_encoding(recipe)), None
        except UnicodeError as error:
            raise DataError(f"it is not {recipe.encoding} text ({error}). Name its encoding with `encoding`") from None
        except (ValueError, EOFError, MemoryError) as error:
            raise DataError(f"it is not a readable .npy file: {error}") from None

    def load_stretch(self, file: str | bytes, offset: Any, duration: Any) -> tuple[Any, int]:
        from h5press.format.audio import Stretch, decode_stretch, seek_stretch

        try:
            stretch = Stretch(float(offset or 0), None if duration is None else float(duration))
            round(stretch.offset + (stretch.duration or 0))  # which refuses NaN and infinity
        except ValueError, TypeError, OverflowError:
            raise DataError(f"offset {offset!r} and duration {duration!r} must be numbers of seconds") from None
        wanted = stretch, self.recipe.sample_rate, self.recipe.mono
        found = seek_stretch(file, *wanted) if isinstance(file, str) and self.store.is_on_disk(file) else None
        sound, rate = found or decode_stretch(file if isinstance(file, bytes) else self.store.read(file), *wanted)
        return numbers("tensor", sound), rate

    def fit(self, height: int, width: int) -> Fit | None:
        """How an image of that size is resized."""
        size, most = self.recipe.size, self.recipe.max_size
        return Fit(size) if size else Fit(most, crops=False) if most and min(height, width) > most else None

    def _load_image(self, kind: str, data: bytes, photos: Sequence[bytes]) -> Any:
        from h5press.format.images import (
            check_image,
            decode_image,
            encode_image,
            mode_tag,
            refusing_truncated_files,
            upright_size,
        )
        from h5press.sources.masks import plain_mask

        recipe = self.recipe
        mode, depth = ("mask", None) if kind == "mask" else (recipe.mode, recipe.depth)
        with refusing_truncated_files():
            if kind == "mask":
                data = plain_mask(data, photos)
            elif data[:2] != _JPEG:
                check_image(data, mode, depth)
            fit = self.fit(*upright_size(data)[:2]) if recipe.size or recipe.max_size else None
            if recipe.decode or recipe.size:
                return numbers("tensor", decode_image(data, mode, depth, fit))
            if fit:
                pixels = decode_image(data, mode, depth, fit)
                data = encode_image(pixels, kind == "image" and _is_lossy(data))
            if not fit or self.is_transformed:
                # At an eighth of its size a JPEG is still parsed to its end, in half the time.
                pixels = decode_image(
                    data, mode, depth, Fit(1) if data[:2] == _JPEG and not self.is_transformed else None
                )
        return Kept(blob(ValueType("image", mode=mode_tag(mode, depth)), data), pixels)

    def item(self, index: int) -> dict[str, Any]:
        return as_stored(self.loaded(index))

    def transformed(self, index: int, transform: Callable[[Any], Any]) -> Any:
        return as_transformed(self.loaded(index), transform)


def as_stored(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value.encoded if type(value) is Kept else value for name, value in row.items()}


def as_transformed(row: dict[str, Any], transform: Callable[[Any], Any]) -> Any:
    return transform_keeping_bytes(_flat(tuple(row)), list(row.values()), transform)


def _is_lossy(data: bytes) -> bool:
    """JPEG, WebP in its lossy form, and AVIF."""
    return data[:2] == _JPEG or data[8:16] == b"WEBPVP8 " or data[4:8] == b"ftyp"


def text_encoding(recipe: Recipe) -> str:
    return "utf-8-sig" if recipe.encoding.lower().replace("-", "") == "utf8" else recipe.encoding
