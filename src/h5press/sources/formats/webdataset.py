"""WebDataset: tar files in which the members of a row lie together, and share a name up to its first dot."""

import re
from itertools import groupby
from typing import Any

from h5press.sources.formats.listed import BAD, Listed, Tree, add_fields, add_splits, split_folder
from h5press.sources.listing import KINDS, folder_of, suffix_of
from h5press.sources.split_names import split_word

_MOST_FIELDS = 64
_USUAL = {"image": "image", "audio": "audio", "npy": "array"}
_INTEGERS, _TEXTS = ("cls", "cls2", "class", "index", "id"), ("txt", "text", "transcript", "json")


def _parts(name: str) -> tuple[str, str]:
    """The key, and the field."""
    stem, _, field = name[len(folder := folder_of(name)) :].partition(".")
    return folder + stem, field.lower()


def _samples(names: list[str]) -> list[tuple[str, dict[str, str]]]:
    members = ((*_parts(name), name) for name in names)
    by_key = groupby(
        (member for member in members if member[1] and not member[0].endswith("/") and member[0]), lambda m: m[0]
    )
    return [(key, {field: name for _, field, name in own}) for key, own in by_key]


def is_webdataset(names: list[str]) -> bool:
    """Class folders whose files have captions beside them are not, since their folders mean something."""
    samples = _samples(names)
    fields = {field for _, own in samples for field in own}
    if 2 * sum(len(own) > 1 for _, own in samples) <= len(samples) or len(dict(samples)) < len(samples):
        return False
    if len(fields) > _MOST_FIELDS or (len(fields) > len(samples) and any(field[0].isdigit() for field in fields)):
        return False
    are_captioned = all(field in ("txt", "json") or f".{field}" in KINDS for field in fields)
    return not are_captioned or len({folder_of(key) for key, _ in samples}) == 1


def _columns(fields: set[str], samples: list[dict[str, str]]) -> dict[str, tuple[str, str]]:
    """The column and the kind of each field that is a file. Nothing is ever unpickled."""
    found = {}
    for field in sorted(field for field in fields if field.rpartition(".")[2] not in _INTEGERS + _TEXTS):
        kind, name = KINDS.get(suffix_of(f".{field}"), "bytes"), field.rpartition(".")[0]
        is_mask = kind == "image" and re.fullmatch("masks?|seg|segmentation", name)
        found[field] = (name or _USUAL.get(kind, field), "mask" if is_mask else kind)
    for own in set(map(tuple, samples)):
        names = [found[field][0] for field in own if field in found]
        found |= {
            field: (field, found[field][1]) for field in own if field in found and names.count(found[field][0]) > 1
        }
    return found


def read_webdataset(tree: Tree, shards: dict[str, list[str]]) -> Listed:
    """`shards` has the members of each. The tree has them below their shard's name."""
    samples = [(shard, key, own) for shard, names in shards.items() for key, own in _samples(names)]
    files = _columns({field for *_, own in samples for field in own}, [own for *_, own in samples])
    small = [f"{shard}/{name}" for shard, _, own in samples for field, name in own.items() if field not in files]
    texts, rows = dict(tree.texts(small)), []
    for shard, key, own in samples:
        row: dict[str, Any] = dict.fromkeys(name for name, _ in files.values())
        for field in sorted(own, key=lambda field: (field.endswith("json"), field)):
            path, (name, _, ending) = f"{shard}/{own[field]}", field.rpartition(".")
            if field in files:
                row[files[field][0]] = path
            elif ending not in _INTEGERS:
                add_fields(row, path, texts[path], name)
            elif re.fullmatch(r"-?\d{1,18}", text := str(texts[path]).strip()):
                row[name or ("label" if ending in ("cls", "class") else ending)] = int(text)
            else:
                row[BAD] = f"{path} holds no whole number"
        rows.append({**row, "key": key})
    splits = {shard: split_folder(shard) or split_word(shard.rpartition("/")[2]) for shard in shards}
    if all(splits.values()) and len(set(splits.values())) > 1:
        add_splits(rows, [splits[shard] for shard, *_ in samples])
    return Listed("WebDataset", tree.root, rows, dict(files.values()), key="key")
