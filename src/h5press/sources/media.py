"""What folders and tables share: rows whose values are loaded from files."""

import copy
import io
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5press.errors import DataError
from h5press.format.nested import Typed
from h5press.format.types import MOST_VALUE_BYTES, ValueType
from h5press.format.values import as_tensor, blob, from_typed, numbers
from h5press.recipe import Recipe
from h5press.sources.base import Source

_LIBRARIES = {"image": ("pillow", "imagecodecs"), "mask": ("pillow", "imagecodecs"), "audio": ("soundfile", "soxr")}


class Kept(NamedTuple):
    """A file's own bytes, and what they decode to if a transform is to see that."""

    encoded: Typed
    decoded: Any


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
        """The transform sees decoded tensors. Where it passes one on untouched, the file's own bytes are kept."""
        row, kept = self.loaded(index), {}
        for name, value in row.items():
            if type(value) is Kept:
                pixels = np.ascontiguousarray(value.decoded)
                tensor = row[name] = as_tensor(pixels, "")
                kept[id(tensor)] = (tensor, pixels, xxh3_64_intdigest(pixels.data), value.encoded)
            elif type(value) is Typed:
                row[name] = from_typed(Typed(value.type, np.ascontiguousarray(value.array)))
            elif isinstance(value, list | np.ndarray):  # it may be cached, and the transform may change it
                row[name] = copy.deepcopy(value)

        def stored(value: Any) -> Any:
            if id(value) not in kept:
                return value
            _, pixels, before, encoded = kept[id(value)]
            same_view = value.shape == pixels.shape and value.is_contiguous() and value.data_ptr() == pixels.ctypes.data
            return encoded if same_view and xxh3_64_intdigest(pixels.data) == before else value

        def restore(result: Any) -> Any:
            if type(result) is dict:
                return {name: stored(value) for name, value in result.items()}
            return tuple(map(stored, result)) if type(result) is tuple else stored(result)

        result = transform(row)
        return map(restore, result) if isinstance(result, Iterator) else restore(result)


def text_encoding(recipe: Recipe) -> str:
    return "utf-8-sig" if recipe.encoding.lower().replace("-", "") == "utf8" else recipe.encoding
