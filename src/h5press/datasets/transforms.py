"""The user's transforms, as functions of one item."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from h5press.errors import DataError, RecipeError
from h5press.format.roles import is_plane, role_of
from h5press.format.schema import Column
from h5press.format.structure import Structure

type Transform = Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None


class ByPart(NamedTuple):
    """The transforms of a mix's parts, and the stored row at which each part ends."""

    transforms: Sequence[Transform]
    ends: Sequence[int]


def of_items(transform: Transform, structure: Structure, columns: Sequence[Column]) -> Callable[[Any], Any]:
    if transform is None or isinstance(transform, Mapping):
        functions = [(transform or {}).get(column.name) for column in columns]
        return lambda item: structure.build([f(v) if f else v for f, v in zip(functions, structure.flatten(item))])
    v2 = sys.modules.get("torchvision.transforms.v2")
    if v2 and isinstance(transform, torch.nn.Module) and any(isinstance(m, v2.Transform) for m in _modules(transform)):
        return _Joint(transform, structure, _roles(columns))
    return transform


def _modules(transform: Any) -> list[Any]:
    return [*transform.modules(), *getattr(transform, "transforms", ())]


def _roles(columns: Sequence[Column]) -> list[str]:
    roles = [role if (role := role_of(column)) in ("image", "mask", "boxes", "labels") else "" for column in columns]
    others = [at for at, column in enumerate(columns) if is_plane(column) and not roles[at]]
    if "image" not in roles and (("boxes" in roles and "mask" not in roles) or ("mask" in roles and others)):
        if len(others) != 1:
            raise RecipeError("The transform cannot tell which column is the image. Select it, and name it `image`.")
        roles[others[0]] = "image"
    return roles


def _channels_first(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(np.array(value) if isinstance(value, Image.Image) else value)
    return tensor.permute(2, 0, 1) if tensor.ndim == 3 and tensor.shape[2] <= 4 < tensor.shape[0] else tensor


@dataclass
class _Joint:
    """Tells a torchvision v2 transform which values are images, masks and boxes, so that it moves them together."""

    transform: Callable[[Any], Any]
    structure: Structure
    roles: list[str]

    def __call__(self, item: Any) -> Any:
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import get_size

        values, sizes = list(self.structure.flatten(item)), set()
        present = [(at, role) for at, role in enumerate(self.roles) if role and values[at] is not None]
        for at, role in present:
            if role == "mask" or (role == "image" and not isinstance(values[at], Image.Image)):
                values[at] = (tv_tensors.Mask if role == "mask" else tv_tensors.Image)(_channels_first(values[at]))
            sizes |= {tuple(get_size(values[at]))} if role in ("image", "mask") else set()
        if len(sizes) > 1 and {"mask", "boxes"}.intersection(self.roles):
            raise DataError(f"A row's images and masks have the sizes {sorted(sizes)}, so they cannot move together.")
        for at, role in present if "boxes" in self.roles and sizes else ():
            if role == "boxes":
                boxes = torch.as_tensor(values[at]).reshape(-1, 4)
                boxes = boxes if boxes.is_floating_point() else boxes.long()
                values[at] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=min(sizes))
            elif role == "labels":
                values[at] = torch.as_tensor(values[at])
        return _as_plain(self.transform(self.structure.build(values)), tv_tensors.TVTensor)


def _as_plain(value: Any, marked: type[Any]) -> Any:
    if type(value) is dict:
        return {name: _as_plain(item, marked) for name, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_as_plain(item, marked) for item in value)
    return value.as_subclass(torch.Tensor) if isinstance(value, marked) else value
