"""Asks h5py, once, where a dataset is and how its bytes lie."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import h5py
import numpy as np

from h5press.errors import FileError, RecipeError, is_url, refuse_secret_in, refuse_url
from h5press.storage.codecs import Filter, can_run, filters_of
from h5press.storage.files import FileRef, Identity, StrPath, hdf5_errors, is_file_or_pack, without_version
from h5press.storage.index import FIRST_INDEX, VERSIONS, is_folder_pack, owning_folder, pack_path
from h5press.storage.remote.urls import Place, Url, expand_url

_SUFFIX = r"\.(?:h5|hdf5?|he5|h5ad|nc4?|mat|nwb|nxs|ims)"
_URL_WITH_KEY = re.compile(rf"(?i)(\w+://[^/]+/.*?{_SUFFIX}(?:@[0-9a-f]+)?)/(.+)")
_MOST_LINKS = 32
_MOST_CHUNKS = 2**26


class Layout(NamedTuple):
    """With neither `offset` nor `chunks`, only h5py can read the dataset."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int | None = None
    chunks: tuple[int, ...] | None = None
    filters: tuple[Filter, ...] = ()


def natural_key(text: str) -> list[tuple[int, str]]:
    """Sorts `data_2` before `data_10`."""
    return [(int(part), part) if index % 2 else (0, part) for index, part in enumerate(re.split(r"([0-9]+)", text))]


def _inside_packs(paths: Iterable[str]) -> Iterator[tuple[str, Place]]:
    owner = cache(lambda folder: owning_folder(os.path.join(os.path.realpath(folder), "file")))
    for path in paths:
        if found := owning_folder(path) if is_url(path) else owner(os.path.dirname(path)):
            yield path, found


def refuse_shards(paths: Iterable[str]) -> None:
    if inside := next(_inside_packs(paths), None):
        path, folder = inside
        raise RecipeError(
            f"{path} is a part of the folder pack {folder}, whose shards also hold removed rows and those of other "
            "versions. Name the folder itself."
        )


def outside_packs(paths: list[str]) -> list[str]:
    """A source's glob may also match the files of its own pack."""
    inside = dict(_inside_packs(paths))
    if len(inside) == len(paths):
        refuse_shards(paths)
    return [path for path in paths if path not in inside]


def expand_glob(pattern: str, is_wanted: Callable[[str], bool] = os.path.isfile) -> list[str]:
    """The files that match, in natural order. Brackets in the name of a folder that exists are not a pattern."""
    if is_url(pattern):
        refuse_secret_in(pattern)
        return sorted(expand_url(pattern, f"{VERSIONS}/{FIRST_INDEX}"), key=natural_key)
    folder = os.path.dirname(os.path.abspath(pattern))
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    matches = glob.glob(os.path.relpath(pattern, folder), root_dir=folder, recursive=True)
    return sorted(filter(is_wanted, (os.path.join(folder, match) for match in matches)), key=natural_key)


def wild_part(pattern: str, match: str) -> str:
    """What the stars of a pattern stand for, as one name."""
    folder = os.path.commonpath([os.path.dirname(pattern), os.path.dirname(match)])  # it may have brackets of its own
    fixed = re.split(r"[*?]|\[[^/]*?\]", pattern.removeprefix(folder))
    return match.removeprefix(folder + fixed[0]).removesuffix(fixed[-1]).strip("/").replace("/", "_")


def refuse_other_than_paths(paths: object) -> None:
    if isinstance(paths, Mapping):
        raise RecipeError("Give the files as a list. They are joined as they are, and cannot be given weights.")
    if hasattr(paths, "__getitems__"):
        raise RecipeError(f"Give the path of the data, and not a {type(paths).__name__}.")


def expand_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    """One path or several, any of which may be a glob."""
    refuse_other_than_paths(paths)
    paths = sorted(map(os.fspath, paths)) if isinstance(paths, set | frozenset) else paths
    given = [os.path.expanduser(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if given[1:]:
        refuse_shards(path for path in given if is_url(path) or os.path.isfile(path))
    matches = [[] if os.path.exists(path) else expand_glob(path, is_file_or_pack) for path in given]
    refuse_shards(found for matched in matches for found in matched)
    return [found for path, matched in zip(given, matches) for found in matched or [path]]


def is_named_like_hdf5(path: str) -> bool:
    return bool(re.search(rf"(?i){_SUFFIX}$", path))


def _split_url(url: str, may_name_column: bool) -> tuple[str, str | None]:
    """Asking about each part would cost a request, so a file is known by its suffix."""
    if found := _URL_WITH_KEY.fullmatch(url):
        return found[1], found[2]
    parts = url.rstrip("/").split("/")
    for count in range(len(parts), 2, -1) if may_name_column else ():
        if is_folder_pack(without_version(folder := "/".join(parts[:count]))[0]):
            return folder, "/".join(parts[count:]) or None
    return url, None


def split_path(path: StrPath, may_name_column: bool = True) -> tuple[str, str | None]:
    """Splits `folder/vol.h5/group/main` at the part that is a file, or a folder pack."""
    file, inside = os.path.expanduser(path), list[str]()
    if is_url(file):
        return _split_url(file, may_name_column)
    while file and not os.path.exists(without_version(file)[0]):
        file, name = os.path.split(file)
        inside.insert(0, name)
    if inside and not is_file_or_pack(without_version(file)[0]):
        refuse_url(path)
        raise FileNotFoundError(2, "No such file", os.fspath(path))
    return file, "/".join(inside) or None


Versions = str | Sequence[str | None] | None
"""The start of a digest, or one for each pack."""


def open_files(files: Sequence[StrPath], version: Versions) -> list[FileRef]:
    versions = [version] * len(files) if version is None or isinstance(version, str) else version
    if len(versions) != len(files):
        raise RecipeError(f"There are {len(files):,} files, and {len(versions):,} versions. Give one for each.")
    return list(map(FileRef.to, files, versions))


def find_relative(owner: FileRef, name: str) -> str | None:
    """The file that a link or virtual dataset in `owner` names: beside it, else from the working directory."""
    if owner.is_remote:  # which must not lead to this machine's files, or out of its own folder
        is_below = not os.path.isabs(name) and ".." not in name.split("/")
        beside = Url(owner.path).parent / (os.path.normpath(name) if is_below else os.path.basename(name))
        return str(beside) if beside.exists() else None
    folders = map(os.path.dirname, (owner.named, owner.path))
    tail = os.path.basename(name) if os.path.isabs(name) else name  # as HDF5 does, for files that have moved together
    candidates = [name] * os.path.isabs(name) + [os.path.join(folder, tail) for folder in folders] + [tail]
    return next(filter(os.path.isfile, candidates), None)


def _names_in(group: h5py.Group) -> list[str]:
    """One that is not UTF-8 is listed, and cannot be opened."""
    return [name if isinstance(name, str) else name.decode(errors="replace") for name in group]


def resolve(ref: FileRef, key: str) -> tuple[FileRef, Any]:
    """Follows links by hand: through a file object, HDF5 would look for an external target in the same file."""
    where = f"{ref.path}: {key!r}"
    node, remaining, followed = ref.open().h5, key.split("/"), 0
    while remaining:
        name = remaining.pop(0)
        if name in ("", "."):
            continue
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            there = f" {node.name} holds: {', '.join(_names_in(node)[:20])}" if isinstance(node, h5py.Group) else ""
            raise FileError(f"{where} does not exist: there is no {name!r}.{there}")
        if isinstance(link, h5py.HardLink):
            node = node[name]
            continue
        followed += 1
        if followed > _MOST_LINKS:
            raise FileError(f"{where} is a loop of links.")
        if isinstance(link, h5py.ExternalLink):
            target = find_relative(ref, link.filename)
            if target is None:
                raise FileError(f"{where} is a link into the file {link.filename}, which is missing.")
            ref = FileRef.to(target)
        if isinstance(link, h5py.ExternalLink) or link.path.startswith("/"):
            node = ref.open().h5
        remaining[:0] = link.path.split("/")
    if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
        if ref.is_remote:
            raise FileError(f"{where} takes its data from other files, which is not read from a URL. Download them.")
        # Its data, and even its shape, come from other files, which HDF5 finds relative to this one's path.
        node = h5py.File(ref.named, "r")[node.name]
        if Identity.of(os.stat(ref.named)) != ref.identity:
            raise FileError(f"{ref.path} was replaced after it was opened. Open it again.")
    return ref, node


def dataset_keys(ref: FileRef, group_key: str = "/") -> list[str]:
    """Every dataset below a group, relative to it. Dangling links are listed, and fail only when read."""

    def walk(key: str, ancestors: tuple[Any, ...]) -> Iterator[str]:
        try:
            owner, node = resolve(ref, f"{group_key}/{key}")
        except FileError:
            if not key:
                raise
            yield key
            return
        if isinstance(node, h5py.Dataset):
            yield key
        elif isinstance(node, h5py.Group) and (owner, node.id) not in ancestors:
            for name in _names_in(node):
                if name not in ("_h5press", "#refs#"):
                    yield from walk(f"{key}/{name}" if key else name, (*ancestors, (owner, node.id)))

    with hdf5_errors(ref.path):
        return list(walk("", ()))


def only_key(ref: FileRef, keys: list[str]) -> str:
    if len(keys) != 1:
        path, listed = pack_path(ref.path), ", ".join(keys[:20]) + ", ..." * (len(keys) > 20)
        example = f": {listed}. Name one, as in {os.path.basename(path)}/{keys[0]}" if keys else "."
        raise RecipeError(f"{path} holds {len(keys)} datasets{example}")
    return keys[0]


def is_stored_as(stored_type: Any, dtype: np.dtype[Any]) -> bool:
    """False where h5py converts on reading: it reports bfloat16 as float32, for one."""
    return dtype.kind in "biufc" and bool(stored_type.equal(h5py.h5t.py_create(dtype, logical=True)))


class PlainFinder:
    """Locates contiguous datasets of plain numbers with few calls: making an h5py Dataset costs more than reading a
    small one. It gives None for anything else, and for a path with a link in it."""

    def __init__(self, ref: FileRef) -> None:
        self._ref = ref
        self._links: dict[str, Any] = {}
        self._last_type: Any = None
        self._dtype: np.dtype[Any] | None = None

    def _holder(self, key: str) -> tuple[Any, bytes] | None:
        """The group that holds an object by a hard link, and its name there."""
        folder, _, name = key.rpartition("/")
        if folder not in self._links:
            above = self._holder(folder) if folder else (self._ref.open().h5.id, b"/")
            group = above and h5py.h5g.open(*above)
            self._links[folder] = group and (group, group.links.get_info)
        found, encoded = self._links[folder], name.encode()
        return (found[0], encoded) if found and found[1](encoded).type == h5py.h5l.TYPE_HARD else None

    def layout(self, key: str) -> Layout | None:
        with suppress(KeyError, RuntimeError, ValueError, TypeError):  # the general way says what is wrong
            if (holder := self._holder(key.strip("/"))) is None:
                return None
            dataset = h5py.h5d.open(*holder)
            stored_type, shape, offset = dataset.get_type(), dataset.shape, dataset.get_offset()
            if self._last_type is None or not stored_type.equal(self._last_type):
                self._dtype = stored_type.dtype if is_stored_as(stored_type, stored_type.dtype) else None
                self._last_type = stored_type.copy()
            if self._dtype is not None and offset and shape is not None:
                size = math.prod(shape) * self._dtype.itemsize
                if size and dataset.get_storage_size() == size and offset + size <= self._ref.identity.size:
                    return Layout(shape, self._dtype, offset)
        return None


def layout_of(ref: FileRef, dataset: Any) -> Layout:
    where = f"{ref.path}: {dataset.name!r}"
    if not isinstance(dataset, h5py.Dataset):
        inside = ", ".join(_names_in(dataset)[:20]) if isinstance(dataset, h5py.Group) else "nothing"
        raise RecipeError(f"{where} is not a dataset. It holds: {inside}")
    if dataset.shape is None:
        raise FileError(f"{where} has a null dataspace: it holds no array.")
    try:
        dtype = dataset.dtype
    except (ValueError, TypeError) as error:
        raise FileError(f"{where} has a datatype that NumPy cannot hold: {error}") from error
    layout = Layout(dataset.shape + dtype.shape, dtype.base)
    if not is_stored_as(dataset.id.get_type(), dtype) or not math.prod(layout.shape):
        return layout
    if dataset.chunks is not None:
        filters = filters_of(dataset)
        count = math.prod(-(-size // step) for size, step in zip(layout.shape, dataset.chunks))
        # HDF5 lists the chunks under wrong coordinates if the only unlimited axis is not the first.
        is_misnumbered = dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None
        direct = not is_misnumbered and can_run(filters) and count <= _MOST_CHUNKS and hasattr(dataset.id, "chunk_iter")
        return layout._replace(chunks=dataset.chunks, filters=filters) if direct else layout
    size, offset = math.prod(layout.shape) * dtype.itemsize, dataset.id.get_offset()
    if offset is None or dataset.id.get_storage_size() != size or dataset.external:
        return layout
    if offset + size > ref.identity.size:
        raise FileError(f"{where} runs past the end of the file, which is truncated or damaged.")
    return layout._replace(offset=offset)
