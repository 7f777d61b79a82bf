"""Picks the source for a path, and refuses options that it would ignore."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from h5press.errors import RecipeError, is_bucket_url, is_url
from h5press.format import images
from h5press.format.arrays import LazyArray
from h5press.format.foreign import ForeignTable, UnevenError
from h5press.format.opening import open_table
from h5press.format.structure import Structure
from h5press.recipe import Recipe, suggest
from h5press.sources.archives import is_archive
from h5press.sources.array_files import SliceFolder, is_tiff, open_npy, open_npz, open_tiff
from h5press.sources.base import Reading, Source, shown_path
from h5press.sources.bucket_listing import list_source
from h5press.sources.file_cells import FileCells
from h5press.sources.folders import Folder
from h5press.sources.inputs import Files
from h5press.sources.listing import holds_media, list_files, stem_of, suffix_of
from h5press.sources.media import MediaSource
from h5press.sources.objects import Columns, Frame
from h5press.sources.packs import StoredRows
from h5press.sources.scans import is_nifti, is_zarr, open_scan
from h5press.sources.tables.layout import finished_files, path_columns
from h5press.sources.tables.names import table_format
from h5press.sources.volumes import Volumes
from h5press.storage.files import FileRef, without_version
from h5press.storage.index import is_folder_pack
from h5press.storage.locate import (
    dataset_keys,
    expand_glob,
    is_named_like_hdf5,
    natural_key,
    outside_packs,
    split_path,
    wild_part,
)
from h5press.storage.remote.buckets import common_folder


def open_path(reading: Reading) -> Source:
    recipe, scratch = reading.recipe, reading.scratch
    if recipe.arrays:
        arrays = {name: _open_volume(path, scratch) for name, path in _expanded(recipe.arrays).items()}
        return Volumes(arrays, next(iter(recipe.arrays.values())))
    path = recipe.source
    if path is None:
        raise RecipeError("There is no source. Name one, as in `source: photos`, or volumes with `arrays`.")
    if (is_nifti(path) or is_zarr(path)) and (os.path.exists(path) or is_url(path)):
        return Volumes({"raw": open_scan(path, scratch)}, path)
    if is_url(path):
        return _open_objects(path, reading)
    if os.path.isdir(path) and not is_folder_pack(path) and not is_zarr(path):
        return _open_files(path, path, list_files(path, recipe.output), reading)
    if not os.path.exists(path) and (matches := outside_packs(expand_glob(path))):
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        return _open_matches(path, root, matches, reading)
    try:
        file, key = split_path(path)
    except FileNotFoundError:
        hint = " For several files, write a glob, as in 'shards/*.tar'." * bool(re.search(r"\{.*(\.\.|,).*\}", path))
        raise RecipeError(f"The source {shown_path(path)} does not exist.{hint}") from None
    name = os.path.basename(file)
    if suffix_of(name) in (".npy", ".npz"):
        return _open_numpy(file, recipe, scratch)
    if is_tiff(name):
        return Volumes({"raw": open_tiff(file)}, file)
    if is_folder_pack(without_version(file)[0]) or h5py.is_hdf5(without_version(file)[0]):
        return _open_hdf5(FileRef.to(file), key, recipe)
    if _is_table_or_row(name):
        return _open_files(file, os.path.dirname(file), [name], reading)
    raise RecipeError(
        f"{shown_path(file)} is not a kind of file that h5press packs: CSV, TSV, JSON Lines, Parquet, .txt, "
        ".tar, .zip, .npy, .npz, TIFF, NIfTI or HDF5. For a Python file, name the dataset in it, as in data.py:dataset."
    )


def open_frame(frame: Frame, reading: Reading) -> Source:
    from h5press.sources.tables.source import TableSource

    source = TableSource(frame.location, {"the table": {}}, Files(), reading, frame.table)
    source.kind, source.info, source.splits = frame.kind, frame.info, frame.splits
    return source


def _is_table_or_row(name: str) -> bool:
    return (
        bool(table_format(name))
        or holds_media([name])
        or suffix_of(name) in (".txt", ".yaml", ".yml")
        or is_archive(name)
    )


def _open_matches(pattern: str, root: str, matches: list[str], reading: Reading, store: Files | None = None) -> Source:
    """`root` is the deepest folder that has them all."""
    while "=" in os.path.basename(root) and not pattern.startswith(root + os.sep):  # a partition that matched alone
        root = os.path.dirname(root)
    return _open_files(pattern, root, [match[len(root) :].lstrip("/") for match in matches], reading, store)


def _existing(url: str) -> FileRef:
    try:
        return FileRef.to(url)
    except FileNotFoundError:
        raise RecipeError(f"The source {url} does not exist, or is no pack.") from None


def _open_objects(url: str, reading: Reading) -> Source:
    file, key = split_path(url, may_name_column=False)
    is_hdf5 = key or without_version(file)[1] or is_named_like_hdf5(file) or not is_bucket_url(url)
    may_be_glob = is_bucket_url(url) and not key and re.search(r"[*?[]", url)
    if (is_hdf5 and not may_be_glob) or (listing := list_source(url)) is None or (is_hdf5 and listing.paths == [url]):
        return _open_hdf5(_existing(file), key, reading.recipe)
    store, folder, paths = listing
    if folder:
        return _open_files(url, folder, paths, reading, store)
    if paths == [url] and (suffix_of(url) == ".npy" or is_tiff(url) or not _is_table_or_row(url)):
        raise RecipeError(
            f"{url} is no table and no HDF5 file. NumPy and TIFF files are not read from a bucket, so copy it."
        )
    return _open_matches(url, common_folder(paths), paths, reading, store)


def _open_files(location: str, root: str, paths: list[str], reading: Reading, store: Files | None = None) -> Source:
    from h5press.sources.formats.listed import Tree
    from h5press.sources.formats.recognition import inside_archives, recognise
    from h5press.sources.formats.runs import SUFFIXES

    tree, where, is_chosen = Tree(root, paths, store or Files(), reading), shown_path(location), location != root
    archives = list(filter(is_archive, tree.ending(".tar", ".gz", ".tgz", ".zip")))
    if archives and not holds_media(paths) and _are_the_data(archives, paths):
        inside = inside_archives(location, replace(tree, paths=sorted(archives, key=natural_key)))
        if not isinstance(inside, Tree):
            return inside
        tree, is_chosen, archives = inside, False, []
    if source := recognise(location, tree):
        return source
    root, paths, store = tree.root, tree.paths, tree.store
    scans = list(filter(is_nifti, tree.ending(".nii", ".gz")))
    if scans and not holds_media(paths) and not any(table_format(p) and suffix_of(p) != ".json" for p in paths):
        raise RecipeError(
            f"{where} holds NIfTI files, such as {scans[0]}. List them in a table, or give `arrays` a glob."
        )
    every = [] if holds_media(paths) else sorted(filter(table_format, paths), key=natural_key)
    texts = sum(suffix_of(path) == ".txt" for path in paths) if every else 0
    finished = set(finished_files(where, paths) if every else ())
    tables = [path for path in every if path in finished or len(paths) == 1]
    if (
        tables
        and not texts
        and len(paths) > len(tables)
        and all(os.path.basename(path) == "index.json" for path in tables)
    ):
        raise RecipeError(
            f"{where} has an index.json and files that h5press cannot read, as LitData and MosaicML Streaming write "
            "them. Open it with its own library, and pack that dataset."
        )
    if not is_chosen:  # beside other files, those named .json describe the data
        tables = [path for path in tables if not re.search(r"(?i)\.json(\.gz|\.zst)?$", path)] or tables * (not texts)
    if not tables or len(tables) < texts:
        return Folder(root, paths, reading.recipe, location, reading.scratch, store)
    from h5press.sources.tables.source import TableSource

    files = dict(zip((os.path.join(root, path) for path in tables), path_columns(where, tables, is_chosen)))
    source = TableSource(location, files, store, reading)
    if left_out := sorted({*every, *archives, *tree.ending(*SUFFIXES)}.difference(tables)):
        source.notes.append(f"Left out {len(left_out):,} other files, such as {left_out[0]}.")
    return source


def _are_the_data(archives: list[str], paths: list[str]) -> bool:
    """A folder of tables or texts may have the archive that they came in beside them, and shards their statistics."""
    stems = set(map(stem_of, archives))
    tables = (
        path for path in paths if suffix_of(path) == ".txt" or (table_format(path) and suffix_of(path) != ".json")
    )
    return all(suffix_of(path) == ".parquet" and stem_of(path) in stems for path in tables) or len(archives) > 2


def _selected(arrays: dict[str, Any], recipe: Recipe, where: str) -> dict[str, Any]:
    for name in recipe.select or ():
        if name not in arrays:
            raise RecipeError(f"{shown_path(where)} has no array {name!r}.{suggest(name, list(arrays))}")
    return {name: arrays[name] for name in recipe.select or arrays}


def _from_arrays(arrays: dict[str, Any], where: str) -> Source:
    if len({array.shape[:1] for array in arrays.values()}) > 1 and all(len(a.shape) > 2 for a in arrays.values()):
        return Volumes(arrays, where)
    source = Columns(Structure.flat(list(arrays)), list(arrays.values()), where)
    source.kind, source.attrs = "arrays", {name: dict(array.attrs) for name, array in arrays.items()}
    return source


def _open_numpy(path: str, recipe: Recipe, scratch: Path) -> Source:
    if suffix_of(path) == ".npz":
        arrays = open_npz(path, scratch)
    else:
        array = open_npy(path)
        arrays = array.fields() or {Path(path).stem: array}
    return _from_arrays(_selected(arrays, recipe, path), path)


def _open_hdf5(file: FileRef, key: str | None, recipe: Recipe) -> Source:
    try:
        table = open_table(file, key, recipe.select)
    except UnevenError:
        names = dataset_keys(file, key or "/")
        chosen = _selected(dict.fromkeys(names), recipe, file.path)
        return _from_arrays({name: LazyArray(file, f"{key or ''}/{name}") for name in chosen}, file.path)
    columns = _selected(table.schema.columns, recipe, table.path)
    if isinstance(table, ForeignTable):
        if "item_type" not in table.attrs and all(column.shape is not None for column in columns.values()):
            return _from_arrays({name: table.arrays[name] for name in columns}, file.path)
        return StoredRows(table, list(columns))
    if table.manifest.get("volumes"):
        return Volumes({name: LazyArray(file, column.path) for name, column in columns.items()}, table.path)
    return StoredRows(table, list(columns))


def _expanded(arrays: dict[str, str]) -> dict[str, str]:
    """A glob gives a volume for each file, named after the part that its wildcards stand for."""
    paths: list[tuple[str, str]] = []
    for name, path in arrays.items():
        matches = [] if os.path.exists(path) else outside_packs(expand_glob(path))
        paths += [(f"{name}_{wild_part(path, match)}", match) for match in matches] or [(name, path)]
    named = dict(paths)
    for name, path in paths:
        if (other := named[name]) != path:
            raise RecipeError(f"{shown_path(path)} and {shown_path(other)} would both be the array {name!r}.")
    return named


def _open_volume(path: str, scratch: Path) -> Any:
    if is_nifti(path) or is_zarr(path):
        return open_scan(path, scratch)
    if os.path.isdir(path) and not is_folder_pack(path):
        return SliceFolder(path, [name for name in list_files(path, None) if suffix_of(name) in images.SUFFIXES])
    if is_url(path):
        return LazyArray(path)
    file, key = split_path(path)
    if suffix_of(file) == ".npz":
        arrays = open_npz(file, scratch)
        if key not in arrays and (key or len(arrays) != 1):
            raise RecipeError(f"{shown_path(file)} holds {', '.join(arrays)}. Name one, as in {Path(file).name}/NAME.")
        return arrays[key or next(iter(arrays))]
    return open_npy(file) if suffix_of(file) == ".npy" else open_tiff(file) if is_tiff(file) else LazyArray(file, key)


def refuse_ignored_options(source: Source, recipe: Recipe) -> None:
    kinds = source.kinds if isinstance(source, MediaSource) else set()
    is_table = hasattr(source, "column_names")
    is_declared, has_metadata = isinstance(source, FileCells), bool(isinstance(source, Folder) and source.metadata)
    if recipe.size and recipe.max_size:
        raise RecipeError("`size` crops images to a square, and `max_size` keeps their shape. Give one of them.")
    applies = {
        "size max_size mode depth": ("images", bool(kinds & {"image", "mask"})),
        "sample_rate mono": ("audio", "audio" in kinds),
        "decode": ("images and audio", bool(kinds & {"image", "mask", "audio"})),
        "root": ("tables, and Python rows with `columns`", is_table or is_declared),
        "attrs": ("a folder or glob of HDF5 files", hasattr(source, "has_attributes")),
        "columns": ("tables and Python rows", is_table or is_declared or has_metadata),
        "header": ("tables", is_table or has_metadata),
        "key": ("tables and folders", is_table or source.kind == "folder"),
        "classes": (
            "folders by class, and a table's class columns",
            bool(source.classes) and isinstance(source, MediaSource),
        ),
        "select": (
            "tables, array files and packs",
            (is_table or source.kind in ("arrays", "hdf5")) and not recipe.arrays,
        ),
        "chat": ("`tokenizer`", bool(recipe.tokenizer)),
        "text_column end_token": ("`tokenizer` on plain text", bool(recipe.tokenizer and not recipe.chat)),
        "split_by": ("`split`", bool(recipe.split)),
        "source": ("a recipe without `arrays`", not recipe.arrays),
    }
    if isinstance(recipe.classes, dict) and (unknown := recipe.classes.keys() - source.classes.keys()):
        column = min(unknown)
        raise RecipeError(f"`classes` names {column!r}, which is no class column.{suggest(column, [*source.classes])}")
    for names, (what, holds) in applies.items():
        for name in names.split():
            if not holds and getattr(recipe, name) != Recipe.model_fields[name].default:
                is_media = what.startswith(("images", "audio"))
                hint = " Say which columns name files, with `columns`." if is_table and is_media else ""
                if not is_table and source.location.endswith("DataFrame"):
                    hint = " A frame is a table if its columns are named by text, and hold no dicts or tuples."
                raise RecipeError(
                    f"`{name}` is for {what}, and would do nothing for {shown_path(source.location)}.{hint}"
                )
