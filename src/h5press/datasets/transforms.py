"""The user's transforms, as functions of one item."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from h5press.format.schema import Column
from h5press.format.structure import Structure

type Transform = Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None


class ByPart(NamedTuple):
    """The transforms of a mix's parts, and the stored row at which each part ends."""

    transforms: Sequence[Transform]
    ends: Sequence[int]


def is_image(column: Column) -> bool:
    return column.type.leaf == "image" or column.type[:3] in (("tensor", "uint8", 3), ("tensor", "uint16", 3))


def of_items(transform: Transform, structure: Structure, columns: Sequence[Column]) -> Callable[[Any], Any]:
    if transform is None or isinstance(transform, Mapping):
        functions = [(transform or {}).get(column.name) for column in columns]
        return lambda item: structure.build([f(v) if f else v for f, v in zip(functions, structure.flatten(item))])
    v2 = sys.modules.get("torchvision.transforms.v2")
    if v2 and isinstance(transform, torch.nn.Module) and any(isinstance(m, v2.Transform) for m in _modules(transform)):
        return _Joint(transform, structure, list(map(_role, columns)))
    return transform


def _modules(transform: Any) -> list[Any]:
    return [*transform.modules(), *getattr(transform, "transforms", ())]


def _role(column: Column) -> str:
    word, value_type = column.name.lower().replace("/", "_").rpartition("_")[2], column.type
    is_plane = value_type.leaf == "image" or (value_type.is_number and value_type.ndim in (2, 3))
    if value_type.mode == "mask" or (is_plane and word in ("mask", "masks", "segmentation")):
        return "mask"
    if word == "boxes" and value_type.is_number and column.max_shape[1:] == (4,):
        return "boxes"
    if is_image(column) or value_type.leaf == "pil" or (is_plane and word == "image"):
        return "image"
    return "labels" if word == "labels" and value_type.is_number else ""


@dataclass
class _Joint:
    """Tells a torchvision v2 transform which values are images, masks and boxes, so that it moves them together."""

    transform: Callable[[Any], Any]
    structure: Structure
    roles: list[str]

    def __call__(self, item: Any) -> Any:
        from torch.utils._pytree import tree_map_only
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import get_size

        values, roles = list(self.structure.flatten(item)), self.roles
        for at, (role, value) in enumerate(zip(roles, values)):
            if role == "mask" and value is not None:
                values[at] = tv_tensors.Mask(np.array(value) if isinstance(value, Image.Image) else value)
            elif role == "image" and isinstance(value, torch.Tensor):
                values[at] = tv_tensors.Image(value)
            elif role == "image" and isinstance(value, np.ndarray):  # whose channels come last, as in torchvision
                is_last = value.ndim == 3 and value.shape[2] <= 4 < value.shape[0]
                values[at] = tv_tensors.Image(value.transpose(2, 0, 1) if is_last else value)
        canvas = next((v for role, v in zip(roles, values) if role in ("image", "mask") and v is not None), None)
        for at, (role, value) in enumerate(zip(roles, values) if "boxes" in roles and canvas is not None else ()):
            if role == "boxes" and value is not None:
                values[at] = tv_tensors.BoundingBoxes(value, format="XYXY", canvas_size=tuple(get_size(canvas)))
            elif role == "labels" and value is not None:
                values[at] = torch.as_tensor(value)
        result = self.transform(self.structure.build(values))
        return tree_map_only(tv_tensors.TVTensor, lambda value: value.as_subclass(torch.Tensor), result)
