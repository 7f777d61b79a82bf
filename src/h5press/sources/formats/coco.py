"""COCO: JSON files of images, boxes and categories."""

import json
import os
import re
from collections import defaultdict
from typing import Any

from h5press.errors import DataError
from h5press.sources.base import shown_path
from h5press.sources.boxes import Drawn
from h5press.sources.file_cells import joined
from h5press.sources.formats.listed import BAD, Listed, Tree, add_splits, split_folder
from h5press.sources.listing import folder_of, stem_of
from h5press.sources.split_names import split_word
from h5press.storage.locate import natural_key

_MOST_FILES, _TRIED_IMAGES = 32, 20
_OTHER_TASKS = re.compile("captions|keypoints|panoptic|stuff|image_info")
_SIGNS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_OUTLINES = re.compile(rb'"(?:segmentation|counts|keypoints)"\s*:\s*\[[^"{}]*\]')  # most of a file, and not read
_NEEDED = (
    "Each image needs an `id` and a `file_name`, each category an `id` and a `name`, and each annotation an `image_id` "
    "and a `bbox`."
)


def _parsed(tree: Tree, path: str) -> dict[str, Any] | None:
    head = tree.head(path)
    if not head.lstrip().startswith(b"{") or not _SIGNS.search(head) or re.match(rb"\s*\{[^\n]*\}\s*\n\s*\{", head):
        return None
    try:
        found = json.loads(_OUTLINES.sub(b'"":0', tree.store.read(tree.full(path))), object_hook=_slim)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{shown_path(tree.full(path))} is not valid JSON: {getattr(error, 'msg', error)}.") from None
    return found if isinstance(found, dict) and "images" in found and "categories" in found else None


def _slim(node: dict[str, Any]) -> Any:
    """A million annotations take much less room as tuples."""
    if "image_id" in node and "bbox" in node:
        return node["image_id"], node.get("category_id"), node["bbox"], node.get("iscrowd") in (1, "1", "true")
    return node


def _categories(where: str, listed: list[dict[str, Any]]) -> dict[Any, str]:
    """Their names, in the order of their ids. Some tools write ids as text, in which 10 would come before 2."""
    names: dict[Any, str] = {}
    for category in listed:
        if (first := names.setdefault(category["id"], name := str(category["name"]))) != name:
            raise DataError(
                f"{where} gives the id {category['id']!r} to both {first!r} and {name!r}. Give each category its own."
            )
    return {key: names[key] for key in sorted(names, key=lambda key: natural_key(key) if isinstance(key, str) else key)}


def read_coco(tree: Tree) -> Listed | None:
    paths = tree.ending(".json")
    paths = [path for path in paths if not _OTHER_TASKS.search(os.path.basename(path))] or paths
    files = {path: found for path in paths * (len(paths) <= _MOST_FILES) if (found := _parsed(tree, path))}
    if not files:
        return None
    splits = [split_word(os.path.basename(path)) or split_folder(path) for path in files]
    if len(files) > 1 and len(set(filter(None, splits))) < len(files):
        raise DataError(f"{shown_path(tree.root)} has the COCO files {', '.join(files)}. Name one as the source.")
    rows, names, crowds, by_row = list[dict[str, Any]](), list[str](), 0, list[str | None]()
    for (path, found), split in zip(files.items(), splits):
        where = shown_path(tree.full(path))
        try:
            categories = _categories(where, found["categories"])
            own = list(categories.values())
            rows += _rows(tree, path, split, found, {key: at for at, key in enumerate(categories)})
            crowds += sum(bool(annotation[3]) for annotation in found.get("annotations", ()))
        except DataError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{where} is not as COCO has it: {error!r}. {_NEEDED}") from None
        if own != (names := names or own):
            raise DataError(f"{where} has other categories than {next(iter(files))}. Pack them apart.")
        by_row += [split] * (len(rows) - len(by_row))
    if len({row["path"] for row in rows}) < len(rows) and len(files) > 1 and tree.reading.recipe.root:
        raise DataError(f"{' and '.join(files)} name the same files in `root`. Name the folder above the splits' own.")
    add_splits(rows, by_row)
    notes = [f"Left out {crowds:,} boxes around crowds."] * bool(crowds)
    kinds = {"image": "image", "boxes": "boxes", "labels": "classes"}
    return Listed("COCO", tree.reading.recipe.root or tree.root, rows, kinds, {"labels": names}, notes=notes)


def _image_folder(tree: Tree, path: str, split: str | None, names: list[str]) -> str:
    """From `root`, or else from the source's folder."""
    root, here, ending = tree.reading.recipe.root, folder_of(path), stem_of(os.path.basename(path)).rpartition("_")[2]
    parts = [part for own in filter(None, (ending, split)) for part in (own, f"images/{own}")]
    for start in [""] if root else [here, f"{here}../"]:
        for folder in (start + part for part in (*parts, *["images"] * (not root), "", "data")):
            files = (joined(root or tree.root, os.path.normpath(os.path.join(folder, name))) for name in names)
            if not names or any(map(tree.store.exists, filter(None, files))):
                return folder
    raise DataError(
        f"{shown_path(tree.full(path))} names {names[0]}, which is not there. Name its folder with `root`, or give "
        "another of the JSON files as the source."
    )


def _rows(
    tree: Tree, path: str, split: str | None, found: dict[str, Any], numbers: dict[Any, int]
) -> list[dict[str, Any]]:
    by_image, rows = defaultdict(list), []
    for annotation in found.get("annotations", ()):
        by_image[annotation[0]].append(annotation)
    names = [str(image["file_name"]).replace("\\", "/") for image in found["images"]]
    folder, ids = _image_folder(tree, path, split, names[:_TRIED_IMAGES]), {image["id"] for image in found["images"]}
    if len(ids) < len(names):
        raise DataError(
            f"{shown_path(tree.full(path))} gives several images one id, so their boxes cannot be told apart."
        )
    for image, name in zip(found["images"], names):
        own, corners = [annotation for annotation in by_image.get(image["id"], ()) if not annotation[3]], list[float]()
        file = os.path.normpath(os.path.join(folder, name))
        row: dict[str, Any] = {"image": file, "boxes": None, "labels": [], "path": file, "image_id": image["id"]}
        try:
            for _, _, (x, y, width, height), _ in own:
                corners += float(x), float(y), float(x) + float(width), float(y) + float(height)
            row["boxes"] = Drawn(corners, int(image.get("width") or 0), int(image.get("height") or 0))
            row["labels"] = [numbers[annotation[1]] for annotation in own]
        except KeyError as error:
            row[BAD] = f"a box has the category {error}, which is not listed"
        except TypeError, ValueError, OverflowError:
            row[BAD] = "a `bbox` is not four numbers, or its size not two"
        rows.append(row)
    unknown = (image_id for image_id in by_image if image_id not in ids)
    return rows + [
        {"path": f"image {image_id}", BAD: "it has annotations, but is not among the images"} for image_id in unknown
    ]
