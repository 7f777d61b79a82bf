"""What folders and tables share: rows whose values are loaded from files."""

import io
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np

from h5press.errors import DataError
from h5press.format.structure import Structure
from h5press.format.types import MOST_VALUE_BYTES, ValueType
from h5press.format.values import blob, numbers
from h5press.recipe import Recipe
from h5press.sources.base import Source
from h5press.sources.kept import Kept, transform_keeping_bytes

_LIBRARIES = {"image": ("pillow", "imagecodecs"), "mask": ("pillow", "imagecodecs"), "audio": ("soundfile", "soxr")}
_flat = lru_cache(8)(Structure.flat)


def read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if file.seek(0, io.SEEK_END) > MOST_VALUE_BYTES:
            raise DataError(f"the file is larger than {MOST_VALUE_BYTES >> 30} GiB. Pack a volume with `arrays`")
        file.seek(0)
        return file.read()


class MediaSource(Source):
    """Subclasses give `loaded`: a flat dict, whose values may come from `load`."""

    def __init__(self, location: str, recipe: Recipe, kinds: set[str]) -> None:
        super().__init__(location)
        self.recipe = recipe
        self.kinds = kinds

    def loaded(self, index: int) -> dict[str, Any]:
        raise NotImplementedError

    def settings(self) -> Any:
        return {name: version(name) for kind in sorted(self.kinds) for name in _LIBRARIES.get(kind, ())}

    def load(self, kind: str, data: bytes) -> tuple[Any, int | None]:
        """A file's value, and its sample rate if it is audio."""
        recipe = self.recipe
        if kind == "audio":
            from h5press.format.audio import decode_audio

            sound, rate = decode_audio(data, recipe.sample_rate, recipe.mono)
            decoded = recipe.decode or recipe.sample_rate or recipe.mono
            return numbers("tensor", sound) if decoded else Kept(blob(ValueType("audio"), data), sound), rate
        if kind in ("image", "mask"):
            from h5press.format.images import check_image, decode_image, mode_tag

            mode, depth = ("mask", None) if kind == "mask" else (recipe.mode, recipe.depth)
            if recipe.decode or recipe.size:
                return numbers("tensor", decode_image(data, mode, depth, recipe.size)), None
            pixels = (decode_image if self.is_transformed else check_image)(data, mode, depth)
            return Kept(blob(ValueType("image", mode=mode_tag(mode, depth)), data), pixels), None
        try:
            if kind == "npy":
                return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False), None
            return data.decode(text_encoding(recipe)), None
        except UnicodeError as error:
            raise DataError(f"it is not {recipe.encoding} text ({error}). Name its encoding with `encoding`") from None
        except (ValueError, EOFError, MemoryError) as error:
            raise DataError(f"it is not a readable .npy file: {error}") from None

    def item(self, index: int) -> dict[str, Any]:
        return {name: value.encoded if type(value) is Kept else value for name, value in self.loaded(index).items()}

    def transformed(self, index: int, transform: Callable[[Any], Any]) -> Any:
        row = self.loaded(index)
        return transform_keeping_bytes(_flat(tuple(row)), list(row.values()), transform)


def text_encoding(recipe: Recipe) -> str:
    return "utf-8-sig" if recipe.encoding.lower().replace("-", "") == "utf8" else recipe.encoding
