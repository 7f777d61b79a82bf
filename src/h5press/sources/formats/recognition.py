"""Tells which well-known layout some files have."""

import os
from concurrent.futures import ThreadPoolExecutor

from h5press.errors import DataError, is_bucket_url
from h5press.sources.archives import Member, list_members
from h5press.sources.base import Source, shown_path
from h5press.sources.formats import runs, speech
from h5press.sources.formats.coco import read_coco
from h5press.sources.formats.hugging_face import saved_files
from h5press.sources.formats.listed import ListedSource, Tree
from h5press.sources.formats.pairs import read_pairs
from h5press.sources.formats.webdataset import is_webdataset, read_webdataset
from h5press.sources.formats.yolo import are_labels, read_yolo
from h5press.sources.inputs import stamp_files
from h5press.sources.listing import as_listed_locally, suffix_of
from h5press.sources.tables.names import table_format
from h5press.sources.tables.source import TableSource
from h5press.storage.index import new_name
from h5press.storage.threads import core_count

_READERS = (
    read_yolo,
    read_coco,
    speech.read_librispeech,
    speech.read_ljspeech,
    speech.read_common_voice,
    speech.read_nemo,
    read_pairs,
)


def recognise(location: str, tree: Tree) -> Source | None:
    if files := saved_files(tree):
        return TableSource(location, files, tree.store, tree.reading)
    for read in _READERS:
        if listed := read(tree):
            return ListedSource(location, listed, tree.store, tree.reading)
    count = len(tree.ending(*runs.SUFFIXES))
    if not count or len(tree.of_kind("image") + tree.of_kind("audio") + tree.of_kind("npy")) >= count:
        return None
    has_table = any(table_format(path) and suffix_of(path) != ".json" for path in tree.paths)
    return None if has_table or len(tree.ending(".txt")) > count else runs.RunFiles(location, tree)


def inside_archives(location: str, tree: Tree) -> Source | Tree:
    """The rows of WebDataset shards, or else the folder that unpacking all of them in one place would give."""
    store, scratch = tree.store, tree.reading.scratch

    def members_of(path: str) -> dict[str, Member]:
        local = full = tree.full(path)
        stamp = stamp_files([full], store)
        if is_bucket_url(full):
            store.copy(full, local := str(scratch / f"{new_name()}.archive"))
        return list_members(local, shown_path(full), stamp, scratch)

    with ThreadPoolExecutor(core_count(), "h5press-list") as threads:
        archives = dict(zip(tree.paths, threads.map(members_of, tree.paths)))
    shown = {path: set(as_listed_locally(list(members))) for path, members in archives.items()}
    shards = {path: [name for name in members if name in shown[path]] for path, members in archives.items()}
    if not any(path.lower().endswith(".zip") for path in archives) and all(
        map(is_webdataset, filter(None, shards.values()))
    ):
        store.members = {
            tree.full(f"{path}/{name}"): found for path, own in archives.items() for name, found in own.items()
        }
        listed = read_webdataset(tree, shards)
        if not are_labels([row["text"].encode() for row in listed.rows[:20] if type(row.get("text")) is str]):
            return ListedSource(location, listed, store, tree.reading)
    root, owners = location if is_bucket_url(location) else os.path.normpath(location), dict[str, str]()
    for path, name in ((path, name) for path, names in shards.items() for name in names):
        if owners.setdefault(name, path) != path:
            raise DataError(f"{shown_path(location)}: {owners[name]} and {path} both hold {name}. Pack them apart.")
    store.members = {f"{root}/{name}": member for members in archives.values() for name, member in members.items()}
    return Tree(root, as_listed_locally(list(owners)), store, tree.reading)
