"""What the folders above some files mean. A level is a class only when nothing else explains it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from h5press.errors import DataError
from h5press.sources.classes import class_name
from h5press.sources.split_names import as_splits, is_plainly_a_split, split_word, words_of

MEDIA = {"images", "image", "imgs", "img", "jpegimages", "wavs", "wav", "audio", "audios", "clips"}
_WRAPPERS = MEDIA | {"data", "dataset", "files", "unknown", "unlabeled", "unlabelled", "all"}
_COUNTERPARTS = {
    *("mask", "masks", "label", "labels", "annotations", "gt", "truth", "groundtruth", "target", "targets"),
    *("seg", "segmentation", "segmentations", "segmentationclass", "depth", "noisy", "lr"),
    *("low", "blur", "hazy", "segmented", "trimaps"),
}
_SHARD = re.compile(r"(?i)(fold|part|shard|batch|chunk|split)[-_ ]?[0-9]+")
_MANY = 10  # Among this many folders, a name such as `ski_mask` or `audio` is a class like the others.
_IF_CLASSES = "If they are classes, list them with `classes`."


class Place(NamedTuple):
    split: str | None
    label: str | None


@dataclass
class _Node:
    """`count` is that of the files to pack, here and below. `others` are folders that hold only other kinds."""

    path: str
    files: list[str] = field(default_factory=list)
    children: dict[str, _Node] = field(default_factory=dict)
    others: set[str] = field(default_factory=set)
    count: int = 0

    def below(self) -> Iterator[_Node]:
        yield self
        for child in self.children.values():
            yield from child.below()

    def stems(self) -> set[str]:
        return {node.path[len(self.path) :] + name.rpartition(".")[0] for node in self.below() for name in node.files}


def _tree(packed: dict[str, list[str]], other_folders: set[str]) -> _Node:
    root = _Node("")
    for folder, names in packed.items():
        node = root
        node.count += len(names)
        for name in folder.split("/")[:-1]:
            node = node.children.setdefault(name, _Node(f"{node.path}{name}/"))
            node.count += len(names)
        node.files = names
    for folder in other_folders:
        node = root
        for name in folder.split("/")[:-1]:
            if name not in node.children:
                node.others.add(name)
                break
            node = node.children[name]
    return root


def role_of(name: str) -> str:
    """`masks` for `train_masks` and `Masks2017`."""
    words = [word for word in words_of(name) if not word.isdigit() and not split_word(word) and word != "tr"]
    return "".join(words) if "".join(words) in MEDIA | _COUNTERPARTS else "".join(words[-1:])


def _are_named_after(stems: set[str], others: set[str]) -> bool:
    """Most of them, as they are or with an ending such as `_mask`."""
    return 2 * sum(stem in others or re.sub("[-_][^-_/]+$", "", stem) in others for stem in stems) > len(stems)


def _doubt_about_classes(node: _Node) -> str | None:
    """What else its folders could be."""
    names, insides = list(node.children), {frozenset(child.children) for child in node.children.values()}
    if len(names) > 1 and all(map(_SHARD.fullmatch, names)):
        return "parts of one dataset"
    if not 1 < len(names) < _MANY:
        return None
    like_splits = [set(words_of(name)) - {word} for name in names if (word := split_word(name)) and word != "valid"]
    are_a_series = len(like_splits) == len(names) or (len(like_splits) > 1 and set.intersection(*like_splits))
    if are_a_series or any(is_plainly_a_split(name) and split_word(name) == "test" for name in names):
        return "splits, or have splits among them"
    shared = insides.pop() if len(insides) == 1 else ()
    if len(shared) > 1 and not as_splits(shared):
        return f"groups of classes such as {min(shared)!r}"
    return None


class Layout:
    """`places` has each folder that is packed. A file that lies beside classes or splits belongs to none of them.

    `listed` are the classes that the recipe names, which settle any doubt about their folders.
    """

    def __init__(self, where: str, packed: dict[str, list[str]], other_folders: set[str], listed: set[str]) -> None:
        self._where, self._listed, self._wrappers = where, listed, set(_WRAPPERS)
        self.places: dict[str, Place] = {}
        root = _tree(packed, other_folders)
        for node in root.below():
            self._refuse_pairs(node)
        top = self._inside_wrappers(root)
        splits = self._splits_in(top)
        for name in splits:  # a folder that wraps classes in one split wraps unlabelled files in another
            self._wrappers |= set(self._inside_wrappers(top.children[name], in_split=True).path.lower().split("/"))
        for name, split in splits.items():
            self._read_classes(self._inside_wrappers(top.children[name], in_split=True), split)
        if not splits:
            self._read_classes(top, None)
        if 2 * sum(len(packed.get(folder, ())) for folder in self.places) < root.count:
            loose = max(packed.keys() - self.places.keys(), key=lambda folder: len(packed[folder]))
            raise DataError(
                f"Most files of {where} lie beside its folders, such as {loose}{packed[loose][0]}, so these are no "
                "classes or splits. Move the folders away, or pack the files alone with a glob."
            )

    def _are_listed(self, node: _Node) -> bool:
        return bool(node.children) and self._listed.issuperset(map(class_name, node.children))

    def _refusal(self, node: _Node, cause: str) -> DataError:
        return DataError(f"{self._where}/{node.path} {cause}")

    def _refuse_pairs(self, node: _Node) -> None:
        if self._are_listed(node) or not 2 <= len(node.children) + len(node.others) < _MANY:
            return
        roles = {name: role_of(name) for name in (*node.children, *sorted(node.others))}
        media = next((name for name in node.children if roles[name] in MEDIA), None)
        for name in (name for name, role in roles.items() if role in _COUNTERPARTS):
            own = node.children[name].stems() if name in node.children else set()
            siblings = [other for other in node.children if roles[other] != roles[name] and own]
            alike = (other for other in siblings if _are_named_after(own, node.children[other].stems()))
            if partner := media or next(alike, None):
                raise self._refusal(
                    node,
                    f"has {name}/ beside {partner}/, which look like two parts of each row. Pair the files in a table, "
                    f"and pack that with `columns`, or pack one of the folders. {_IF_CLASSES}",
                )

    def _inside_wrappers(self, node: _Node, in_split: bool = False) -> _Node:
        """An only folder is a wrapper if its name says so, or if it holds the folders that could be classes."""
        while len(node.children) == 1 and not self._are_listed(node):
            ((name, child),) = node.children.items()
            if not in_split and is_plainly_a_split(name) and not as_splits(child.children):
                break
            holds_classes = len(child.children) > 1 or (not in_split and bool(child.children))
            is_named_so = name.lower() in self._wrappers or (in_split and split_word(name))
            if not is_named_so and not (holds_classes and 2 * len(child.files) < child.count):
                break
            node = child
        return node

    def _splits_in(self, node: _Node) -> dict[str, str]:
        if self._are_listed(node):
            return {}
        splits, plain = as_splits(node.children), sorted(filter(is_plainly_a_split, node.children))
        if not splits and (len(plain) > 1 or any(len(node.children[name].children) > 1 for name in plain)):
            other = min(name for name in node.children if name not in plain)
            raise self._refusal(
                node,
                f"has the splits {', '.join(plain)}, and beside them {other!r}, which is neither a split nor a class. "
                f"Move it away, or into a split. {_IF_CLASSES}",
            )
        return splits

    def _read_classes(self, node: _Node, split: str | None) -> None:
        """Without splits above them, each class may hold its own."""
        if not node.children:
            self.places[node.path] = Place(split, None)
        is_doubted, has_splits = not self._are_listed(node), bool(split and as_splits(node.children))
        if is_doubted and (doubt := _doubt_about_classes(node)):
            raise self._refusal(
                node,
                f"has the folders {', '.join(list(node.children)[:_MANY])}, which could be {doubt}. Pack one of them, "
                f"or list the files in a table. {_IF_CLASSES}",
            )
        for name, child in node.children.items():
            if is_doubted and (has_splits or (name.lower() in MEDIA and len(node.children) < _MANY)):
                raise self._refusal(node, f"has a folder {name!r}, which is no name for a class. {_IF_CLASSES}")
            inner = {} if split or not all(map(is_plainly_a_split, child.children)) else as_splits(child.children)
            for part, own in [(child.children[key], value) for key, value in inner.items()] or [(child, split or "")]:
                for found in part.below():
                    holds_splits = sum(map(is_plainly_a_split, found.children)) > 1
                    if holds_splits or (inner and is_doubted and len(found.children) > 1):
                        raise self._refusal(found, "is not one class of one split. Pack each dataset's folder alone.")
                    self.places[found.path] = Place(own or None, class_name(name))
