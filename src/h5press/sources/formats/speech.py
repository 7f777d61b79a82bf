"""Recordings with their transcripts: LibriSpeech, LJSpeech, Common Voice and NeMo's manifests."""

import os
import re
from typing import Any

from h5press.errors import DataError
from h5press.sources.base import shown_path
from h5press.sources.formats.listed import BAD, Listed, Tree, add_splits, left_out
from h5press.sources.listing import folder_of, stem_of
from h5press.sources.split_names import split_word
from h5press.sources.tables.layout import path_columns
from h5press.sources.tables.source import TableSource

_AUDIO, _MOST_MANIFESTS = {"audio": "audio"}, 32


def _without_transcript(tree: Tree, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    named = {row["audio"] for row in rows}
    return [{"path": path, BAD: "it has no transcript"} for path in tree.of_kind("audio") if path not in named]


def read_librispeech(tree: Tree) -> Listed | None:
    if not (transcripts := [path for path in tree.ending(".txt") if path.endswith(".trans.txt")]):
        return None
    if not (recordings := {stem_of(path): path for path in tree.of_kind("audio")}):
        return None
    rows = []
    for path, text in tree.texts(transcripts):
        if isinstance(text, DataError):
            raise DataError(f"{shown_path(tree.root)}/{text}.")
        for name, *words in (line.split(None, 1) for line in text.splitlines() if line.strip()):
            audio = recordings.get(folder_of(path) + name, f"{folder_of(path)}{name}.flac")
            speaker, chapter, *_ = *name.split("-"), None
            said = "".join(words).strip()
            rows.append({"audio": audio, "text": said, "speaker": speaker, "chapter": chapter, "path": audio})
    rows += _without_transcript(tree, rows)
    add_splits(rows, [next(filter(split_word, row["path"].split("/")[:-1]), None) for row in rows])
    return Listed("LibriSpeech", tree.root, rows, _AUDIO)


def read_ljspeech(tree: Tree) -> Listed | None:
    """Its lines are `id|text|normalized text`, and a quote is just a character."""
    tables = [path for path in tree.ending(".csv") if os.path.basename(path).lower() == "metadata.csv"]
    if (
        len(tables) != 1
        or "audio" in (tree.reading.recipe.columns or {}).values()
        or b"|" not in (head := tree.head(tables[0]).lstrip())
    ):
        return None
    folder = f"{folder_of(tables[0])}wavs/"

    def recording(name: str) -> str:
        return f"{folder}{name.strip().removeprefix('wavs/').removesuffix('.wav')}.wav"

    is_named = [
        tree.has(recording(line.split(b"|")[0].decode(errors="replace").strip('"'))) for line in head.splitlines()[:20]
    ]
    if not any(is_named) or b"file_name" in head.splitlines()[0].lower():
        return None
    filled = (line for line in re.split(r"\r\n?|\n", tree.text(tables[0])) if line.strip("| \t"))
    lines = [line.rstrip().rstrip("|").split("|") for line in filled]
    has_header, rows = lines[0][0].strip().lower() in ("id", "name", "file", "path"), []
    for name, *texts in lines[1:] if has_header else lines:
        path = recording(name)
        row = {"audio": path, **dict(zip(("text", "normalized_text"), map(str.strip, texts))), "path": path}
        if not 1 <= len(texts) <= 2:
            row[BAD] = f"its line has {len(texts) + 1} fields, not id|text|text"
        rows.append(row)
    named = {row["audio"] for row in rows}
    notes = left_out(
        [path for path in tree.of_kind("audio") if path not in named], "recordings that have no transcript"
    )
    return Listed("LJSpeech", tree.root, rows, _AUDIO, notes=notes)


def _first_line(tree: Tree, path: str) -> bytes:
    return tree.head(path).lstrip().partition(b"\n")[0]


def read_common_voice(tree: Tree) -> Listed | None:
    """Its other tables repeat the rows of the three splits, or hold rejected ones."""
    tables = tree.ending(".tsv")
    for names in (("train", "dev", "test"), ("validated",)) if tables[1:] else ():
        if chosen := [path for path in tables if stem_of(os.path.basename(path)) in names]:
            tables = chosen
            break
    wanted = {b"client_id", b"path", b"sentence"}
    if not tables or not all(wanted <= set(re.findall(rb"\w+", _first_line(tree, path).lower())) for path in tables):
        return None
    return _from_manifests(tree, "Common Voice", tables, "path", "clips/", {"sentence": "text"})


def read_nemo(tree: Tree) -> Listed | None:
    tables = tree.ending(".json", ".jsonl")
    if len(tables) > _MOST_MANIFESTS and not all("manifest" in path for path in tables):
        return None
    tables = [path for path in tables if b'"audio_filepath"' in _first_line(tree, path)]
    return _from_manifests(tree, "a NeMo manifest", tables, "audio_filepath", "", {}) if tables else None


def _quoted_sentences(tree: Tree, path: str) -> dict[str, str]:
    """By their clips. Common Voice quotes no cells, so quotes around a whole sentence are part of it."""
    names, *lines = (line.rstrip("\r").split("\t") for line in tree.text(path).lstrip().split("\n"))
    if not {"path", "sentence"} <= set(names):
        return {}
    clip, sentence = names.index("path"), names.index("sentence")
    whole = (line for line in lines if len(line) == len(names) and re.fullmatch('"[^"]*"', line[sentence]))
    return {line[clip]: line[sentence] for line in whole}


def _from_manifests(
    tree: Tree, form: str, tables: list[str], column: str, folder: str, renamed: dict[str, str]
) -> Listed | None:
    """None where the recipe takes them for plain tables, or the recordings are not here."""
    recipe = tree.reading.recipe
    if "audio" in (recipe.columns or {}).values() or (
        recipe.select and "audio" not in recipe.select and not tree.of_kind("audio")
    ):
        return None
    texts = dict.fromkeys([column, *renamed], "text")
    plain = recipe.model_copy(update={"columns": texts, **dict.fromkeys(("select", "key", "root", "classes", "split"))})
    rows: list[dict[str, Any]] = []
    for path, of_path in zip(tables, path_columns(shown_path(tree.root), tables, True)):
        reading = tree.reading._replace(recipe=plain, previous=None, has_costly_rows=False)
        table = TableSource(tree.full(path), {tree.full(path): of_path}, tree.store, reading)
        start = "" if recipe.root else folder_of(path) + folder
        quoted = _quoted_sentences(tree, path) if renamed else {}
        for index in range(table.length or 0):
            try:
                cells = table.loaded(index)
            except DataError as error:
                rows.append({column: table.locate(index), BAD: str(error)})
                continue
            named = cells[column]
            row = {"audio": named if "://" in str(named) else os.path.join(start, named or "")}
            row |= {renamed.get(name, name): cell for name, cell in cells.items() if name != "audio"}
            if named in quoted:
                row["text"] = quoted[named]
            rows.append(row if named else {**row, BAD: f"{table.locate(index)} names no recording"})
    if (
        not tree.of_kind("audio")
        and not recipe.root
        and not any(tree.has(row["audio"]) for row in rows[:20] if BAD not in row)
    ):
        return None
    return Listed(form, recipe.root or tree.root, rows, _AUDIO, key=column)
