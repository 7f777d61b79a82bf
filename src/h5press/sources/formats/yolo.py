"""YOLO: a text file of boxes for each image, and perhaps a `data.yaml` with the splits and the class names."""

import os
import re
from itertools import islice
from typing import Any

from h5press.errors import DataError
from h5press.options import parse_yaml
from h5press.recipe import is_yolo_yaml
from h5press.sources.base import shown_path
from h5press.sources.boxes import Drawn
from h5press.sources.formats.listed import BAD, Listed, Tree, add_splits, left_out, split_folder
from h5press.sources.listing import KINDS, files_below, folder_of, stem_of, suffix_of

_LINE = re.compile(rb"\s*\d+(\.0*)?([ \t,]+-?[\d.]+(e-?\d+)?){4,}\s*")
_SAMPLED_FILES, _SLACK = 20, 0.01
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def _label_paths(image: str) -> list[str]:
    before, found, after = f"/{stem_of(image)}".rpartition("/images/")
    return [*[f"{before}/labels/{after}.txt"[1:]] * bool(found), f"{stem_of(image)}.txt"]


def are_labels(texts: list[bytes]) -> bool:
    """Whether most of them begin with a class and a box."""
    filled = [text.strip() for text in texts if text.strip()]
    return 2 * sum(bool(_LINE.fullmatch(text.splitlines()[0])) for text in filled) > len(filled)


def read_yolo(tree: Tree) -> Listed | None:
    settings = [path for path in tree.ending(".yaml", ".yml")[:_SAMPLED_FILES] if is_yolo_yaml(tree.head(path))]
    settings = [path for path in settings if os.path.basename(stem_of(path)) in ("data", "dataset")] or settings
    if settings[1:]:
        raise DataError(f"{shown_path(tree.root)} has both {settings[0]} and {settings[1]}. Name one as the source.")
    if settings and (tree.ending(".txt") or tree.paths == settings):  # a classifier's folders have no labels
        return _with_settings(tree, settings[0])
    texts = set(tree.ending(".txt"))
    if tree.reading.recipe.tokenizer or not texts or not (images := tree.of_kind("image")):
        return None
    labels = {image: next(filter(texts.__contains__, _label_paths(image)), None) for image in images}
    heads = filter(bytes.strip, map(tree.head, filter(None, labels.values())))
    if not are_labels(list(islice(heads, _SAMPLED_FILES))):
        return None
    named = [path for path in tree.ending(".txt", ".names", ".labels") if os.path.basename(path).lower() in _NAME_FILES]
    lists = [[line.strip() for line in tree.text(path).splitlines() if line.strip()] for path in named]
    if odd := [path for path, names in zip(named, lists) if names != lists[0]]:
        raise DataError(f"{shown_path(tree.root)}: {odd[0]} and {named[0]} list other classes. Pack them apart.")
    names = lists[0] if lists else None
    listed = _listed(tree, list(labels.items()), names, sorted(texts))
    add_splits(listed.rows, list(map(split_folder, labels)))
    return listed


def _with_settings(tree: Tree, path: str) -> Listed:
    where = shown_path(tree.full(path))
    settings = parse_yaml(tree.text(path), where)
    names = settings["names"]
    if isinstance(names, dict) and set(map(str, names)) == set(map(str, range(len(names)))):
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list):
        raise DataError(f"{where}: `names` must list the classes, or number them from 0 without gaps.")
    if "kpt_shape" in settings:
        raise DataError(f"{where} describes poses, and only boxes are read. Pack those from a table.")
    pairs, splits, texts = list[tuple[str, str | None]](), [], dict[str, set[str]]()
    notes = []
    for split in filter(settings.get, ("train", "val", "valid", "validation", "test")):
        for entry in settings[split] if isinstance(settings[split], list) else [settings[split]]:
            if not (images := _images_of(tree, folder_of(path), str(settings.get("path") or ""), str(entry))):
                if split != "test":  # which Roboflow names in any case
                    raise DataError(f"{where} names {entry}, and there are no images there. Mend that line, or `path`.")
                notes.append(f"There are no images in {entry}, so there is no split test.")
            for image in images:
                candidates = _label_paths(image)
                for folder in {*map(folder_of, candidates)} - texts.keys():
                    below = files_below(tree.full(folder or ".").rstrip("/"), tree.store)
                    texts[folder] = {folder + name for name in below if "/" not in name and suffix_of(name) == ".txt"}
                pairs.append((image, next((text for text in candidates if text in texts[folder_of(text)]), None)))
                splits.append(split)
    beside_labels = {folder_of(label) for _, label in pairs if label}
    listed = _listed(tree, pairs, list(map(str, names)), sorted(p for folder in beside_labels for p in texts[folder]))
    add_splits(listed.rows, splits)
    listed.notes += notes
    return listed


def _images_of(tree: Tree, here: str, base: str, entry: str) -> list[str]:
    """`path` is often that of the author's machine, and Roboflow writes `../train/images` for a folder beside it."""
    entry, base = entry.replace("\\", "/"), base.replace("\\", "/")
    names = entry.split("/")
    ends = [(here, *names[at:]) for at in range(1, len(names) - 1)] * os.path.isabs(entry)
    beside = [(here, entry.removeprefix("../"))] * (entry.startswith("../") and not base)
    for parts in (*beside, (here, base, entry), (here, entry), *ends, (here, "..", base, entry)):
        if not tree.full(found := os.path.normpath(os.path.join(*parts))):
            continue
        if suffix_of(found) == ".txt" and tree.has(found):
            lines = filter(None, map(str.strip, tree.text(found).replace("\\", "/").splitlines()))
            return [os.path.normpath(os.path.join(folder_of(found), line)) for line in lines]
        if images := [
            name for name in files_below(tree.full(found), tree.store) if KINDS.get(suffix_of(name)) == "image"
        ]:
            return [os.path.normpath(f"{found}/{name}") for name in images]
    return []


def _listed(tree: Tree, pairs: list[tuple[str, str | None]], names: list[str] | None, texts: list[str]) -> Listed:
    """An image without a file of labels is a background, as YOLO has it."""
    used = list(dict.fromkeys(label for _, label in pairs if label))
    if not used:
        raise DataError(f"{shown_path(tree.root)} has no labels for any image, such as {_label_paths(pairs[0][0])[0]}.")
    found = {path: _boxes(path, text, names) for path, text in tree.texts(used)}
    nothing = {"boxes": Drawn([], 1, 1), "labels": []}
    rows = [{"image": image, **found.get(label or "", nothing), "path": image} for image, label in pairs]
    names = names or list(map(str, range(1 + max((n for row in found.values() for n in row["labels"]), default=0))))
    alone = [path for path in texts if path not in found and os.path.basename(path).lower() not in _NAME_FILES]
    kinds = {"image": "image", "boxes": "boxes", "labels": "classes"}
    notes = left_out(alone, "text files that have no image")
    for folder in sorted(
        {folder_of(image) for image, _ in pairs} - {folder_of(image) for image, label in pairs if label}
    )[:3]:
        notes.append(f"No image in {folder} has a file of labels, so all of them have no boxes.")
    if polygons := sum(row.pop("polygons", 0) for row in rows):
        notes.append(f"{polygons:,} lines were read as polygons, and gave the boxes around them.")
    return Listed("YOLO", tree.root, rows, kinds, {"labels": names}, notes=notes)


def _boxes(path: str, text: str | DataError, names: list[str] | None) -> dict[str, Any]:
    """A polygon gives the box around it."""
    corners, labels, polygons = list[float](), list[int](), 0

    def bad(cause: str) -> dict[str, Any]:
        return {"boxes": None, "labels": [], BAD: cause}

    if isinstance(text, DataError):
        return bad(str(text))
    for number, line in ((number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip()):
        try:
            label, *shares = map(float, line.split())
        except ValueError:
            label, shares = 0, []
        if len(shares) < 4 or len(shares) % 2:
            return bad(f"{path}, line {number}, is not a class and four numbers: {line.strip()!r:.60}")
        if not (label.is_integer() and 0 <= label < (len(names) if names else 100_000)):
            return bad(f"{path}, line {number}: there is no class {label:g}")
        if not all(-_SLACK <= share <= 1 + _SLACK for share in shares):
            return bad(f"{path}, line {number}: the box lies outside its image, whose sides run from 0 to 1")
        (x, y, width, height, *_), xs, ys = shares, shares[::2], shares[1::2]
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        corners += box if len(shares) == 4 else (min(xs), min(ys), max(xs), max(ys))
        labels.append(int(label))
        polygons += len(shares) > 4
    return {"boxes": Drawn(corners, 1, 1), "labels": labels, "polygons": polygons}
