"""Images beside their masks, paired by name. Pascal VOC's segmentation folders are one such layout."""

import re
from collections import defaultdict
from functools import cache
from itertools import islice
from typing import Any

from h5press.sources.classes import listed_classes
from h5press.sources.folder_layout import MEDIA, role_of
from h5press.sources.formats.listed import BAD, Listed, Tree, add_splits, left_out
from h5press.sources.listing import folder_of, stem_of
from h5press.sources.scans import is_nifti
from h5press.sources.split_names import is_plainly_a_split, split_word

_MASKS = {"mask", "masks", "label", "labels", "annotations", "gt", "truth", "groundtruth", "trimaps"}
_MASKS |= {"seg", "segmentation", "segmentations", "segmentationclass"}
_MOST_SIBLINGS = 9  # among more, these are classes


def _place(folder: str) -> tuple[str, tuple[str, ...], str | None]:
    """Its role, what it shares with its counterpart, and its split."""
    names = [re.sub("Ts$", "_test", re.sub("Tr$", "_train", name)) for name in folder.split("/")[:-1]]
    at = next((at for at in reversed(range(len(names))) if role_of(names[at]) in MEDIA | _MASKS), None)
    if at is None:
        return "", (), None
    own, above = split_word(names[at]), [name for name in names[:at] if role_of(name) not in _MASKS]
    split = own or next(filter(is_plainly_a_split, names), None)
    return role_of(names[at]), (*above, own or "", *names[at + 1 :]), split


def read_pairs(tree: Tree) -> Listed | None:
    files, place = tree.of_kind("image") or list(filter(is_nifti, tree.ending(".nii", ".gz"))), cache(_place)
    folders = set(map(folder_of, files))
    roles = {place(folder)[0] for folder in folders} & _MASKS
    roles = roles & {"segmentationclass"} or roles
    listed = set(listed_classes(tree.reading.recipe, "label") or ()) if roles else set()
    if len(roles) != 1 or any(listed.intersection(folder.split("/")) for folder in folders):
        return None
    above = [folder.split("/") for folder in folders]
    parents = {tuple(names[:at]) for names in above for at, name in enumerate(names) if role_of(name) in roles}
    if any(
        len({names[len(p)] for names in above if tuple(names[: len(p)]) == p}) > _MOST_SIBLINGS
        for p in islice(parents, 9)
    ):
        return None
    named = {
        (place(folder_of(p))[1], stem_of(p[len(folder_of(p)) :])) for p in files if place(folder_of(p))[0] in roles
    }
    images: dict[Any, list[str]] = defaultdict(list)
    masks, others = dict[Any, list[str]](), []
    for path in sorted(files, key=lambda path: place(folder_of(path))[0] not in MEDIA):
        role, shared, _ = place(folder := folder_of(path))
        name = stem_of(path[len(folder) :])
        if role in MEDIA:
            images[
                shared, re.sub(r"_000\d$", "", name) if is_nifti(path) and (shared, name) not in named else name
            ].append(path)
        elif role in roles:
            plain = re.sub(r"[-_.]\D[^-_.]*$", "", name)  # as in 001_mask.png
            masks.setdefault(
                (shared, name if (shared, name) in images or (shared, plain) not in images else plain), []
            ).append(path)
        else:
            others.append(path)
    if 2 * len(masks.keys() & images.keys()) <= len(masks):
        return None
    is_voc, labelled = roles == {"segmentationclass"}, {shared for shared, _ in masks}
    unmasked = [images.pop(key)[0] for key in list(images) if is_voc and key not in masks]
    keys = list(images | masks)
    rows = [_pair(images.get(key, []), masks.get(key, []), key[0] in labelled) for key in keys]
    sets = _voc_sets(tree) if is_voc else {}
    add_splits(rows, [sets.get(key[1]) or place(folder_of(row["path"]))[2] for key, row in zip(keys, rows)])
    notes = left_out(unmasked, "images that have no segmentation") + left_out(others, "other images")
    form = "Pascal VOC segmentation" if is_voc else "images and masks"
    return Listed(form, tree.root, rows, {"image": "image", "mask": "mask"}, notes=notes)


def _pair(images: list[str], masks: list[str], needs_mask: bool) -> dict[str, Any]:
    """A folder in which no image has a mask, such as a test set, gets None."""
    image, mask = next(iter(images), None), next(iter(masks), None)
    row = {"image": image, "mask": mask, "path": image or mask, "mask_path": mask}
    if images[1:] or masks[1:]:
        return {**row, BAD: f"{' and '.join(images if images[1:] else masks)} have one name, so they cannot be paired"}
    if not image or (needs_mask and not mask):
        return {**row, BAD: f"it has no {'mask' if image else 'image'} of the same name"}
    return row


def _voc_sets(tree: Tree) -> dict[str, str]:
    """Each image's split. `trainval` is the other two together."""
    lists = (
        path for path in tree.ending(".txt") if re.search(r"(?i)ImageSets/Segmentation/(train|val|test)\.txt$", path)
    )
    return {name: stem_of(path).rpartition("/")[2].lower() for path in lists for name in tree.text(path).split()}
