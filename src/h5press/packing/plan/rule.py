"""All that every row of a job depends on, and whether the rows of an earlier run were made under the same."""

import json
import os
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from h5press.dependencies.files import Touched
from h5press.dependencies.fingerprint import Walk, fingerprint
from h5press.dependencies.uses import Journal, Uses, mark_file
from h5press.dependencies.watch import Watch, describe_state, is_no_input
from h5press.errors import FileError
from h5press.format.table import Table
from h5press.packing.evaluate.pipeline import Pipeline
from h5press.sources.base import Source
from h5press.sources.listing import list_files
from h5press.storage.files import Array

EVALUATION = 2
"""Raise it when the same input and options give other rows than before."""

_ROW_OPTIONS = """select columns key header size max_size mode depth decode sample_rate mono text_column end_token
    split split_by seed encoding chat attrs""".split()  # noqa: SIM905
CODE, _ARGUMENTS = "the transform's code, or a module or library that it uses", "`transform_args`"
_SOURCE = "the source's code, column types or decoders"
_MOST_REMEMBERED = 64


class _Unloaded(NamedTuple):
    """The transforms before they loaded or cached anything, and what they used since."""

    parts: dict[str, str]
    doubt: str | None
    state: str
    texts: set[str]
    folders: set[str]
    used: Uses


_unloaded: OrderedDict[str, _Unloaded] = OrderedDict()
"""By the fingerprint that the transforms had after a run, for the next run in this process."""


def _doubt(held: dict[str, str]) -> str | None:
    return next((f"{describe_state(*pair)}, which cannot be fingerprinted" for pair in held.items()), None)


class Rule:
    """`parts` has a fingerprint of each thing, named as a rebuild gives its reason."""

    def __init__(self, source: Source, pipeline: Pipeline, output: Path, base: Path, touched: Touched) -> None:
        self._base = base
        recipe, self._pipeline, self._output, self._touched = pipeline.recipe, pipeline, output, touched
        walks, settings = self._walks(), Walk((source.settings(), source.factory))
        self._code = _unloaded.get(_key(walks)) or self._described(walks)
        self._has_cache = _key(walks) in _unloaded or any(walk.has_cache for walk in walks.values())
        self._doubt = self._code.doubt or _doubt(settings.unreadable | settings.streams)
        self.state = self._code.state
        devices = sorted({device.partition(":")[0] for device in recipe.devices or ()})
        options: dict[str, Any] = {
            "`batch_size` or `devices`": pipeline.batch_transform and (recipe.batch_size, devices),
            "the tokenizer": pipeline.tokenizer and pipeline.tokenizer.description,
            "the chat template": pipeline.chat and pipeline.chat.template.description,
            "`dtypes`": sorted(pipeline.dtypes.items()),
            "a file in `depends_on`": list(map(self._contents, recipe.depends_on or ())),
            **{f"`{name}`": getattr(recipe, name) for name in _ROW_OPTIONS},
        }
        self.parts = {
            "the way that h5press evaluates rows": str(EVALUATION),
            _SOURCE: settings.digest[:16],
            **self._code.parts,
            **{name: fingerprint(value)[:16] for name, value in options.items() if value is not None},
        }
        self._kept, self._named = Uses(), self._named_now()

    def _named_now(self) -> Uses:
        return Uses.named_by(self._code.texts, self._code.folders, partial(is_no_input, output=str(self._output)))

    def _walks(self) -> dict[str, Walk]:
        steps = self._pipeline.user_steps
        arguments = [partial(print, **step.args) for step in steps]  # which has each walked under its name
        return {CODE: Walk([step.target for step in steps]), _ARGUMENTS: Walk(arguments)}

    def _described(self, walks: dict[str, Walk]) -> _Unloaded:
        texts = {text for walk in walks.values() for text in walk.texts}
        folders = {"", *(folder for walk in walks.values() for folder in walk.code_folders)}
        doubt = _doubt({name: what for w in walks.values() for name, what in (w.unreadable | w.streams).items()})
        state = _doubt({name: what for walk in walks.values() for name, what in walk.unvouched.items()}) or ""
        parts = {name: walk.digest[:16] for name, walk in walks.items()}
        return _Unloaded(parts, doubt, state, texts, folders, Uses())

    def _contents(self, path: str) -> list[tuple[str, int]]:
        os.stat(path)  # a mistyped path would never change
        names = list_files(path, str(self._output)) if os.path.isdir(path) else [""]
        return [(name, self._touched.content(os.path.join(path, name) if name else path)) for name in names]

    def reason_against(self, previous: Table) -> str | None:
        before = previous.manifest["rule"]
        changed = (name for name in {**self.parts, **before} if self.parts.get(name) != before.get(name))
        return self._doubt or next((f"{name} has changed" for name in changed), None)

    def recorded_in(self, table: Table) -> Uses:
        try:
            uses = Uses(**table.json_record("uses", {}))
        except FileError:
            return Uses(state="its record of what the transform used is damaged")
        return uses.with_paths(lambda path: os.path.normpath(self._base / path))

    def change_since(self, uses: Uses) -> str | None:
        return self._doubt or uses.change(self._touched, str(self._output)) or self._named.news(uses)

    def keep(self, uses: Uses) -> list[int]:
        """Takes on what reused rows were made with. Returns the keys of those whose own files have changed."""
        stale = uses.drop_stale_inputs(self._touched)
        self._kept.add(uses)
        return stale

    @property
    def is_primed(self) -> bool:
        return self._kept.primed

    def news(self, journal: Journal) -> str | None:
        """Whether rows that were evaluated again have used something that the kept ones did not."""
        return journal.read().news(self._kept)

    def forget_kept(self) -> None:
        self._kept = Uses()

    def named(self) -> Uses:
        """What the code and the arguments name, as it is before any row is evaluated."""
        wanted = self._named.files.keys() - self._kept.written.keys()
        return replace(self._named, files={path: self._kept.files.get(path) or mark_file(path) for path in wanted})

    def record(self, journal: Journal, watch: Watch, keys: Array) -> Uses:
        """For the pack, which holds no absolute path. `keys` are the hashes of those of its inputs."""
        uses = journal.read()
        own = self._kept.own | uses.own
        for others in (watch.uses, watch.not_used_again(self._code.used), self._kept):
            uses.add(others)
        current = set(map(str, keys.tolist())) if own else set()
        uses.own = {key: files for key, files in own.items() if key in current}
        uses.files = {path: mark for path, mark in uses.files.items() if path not in uses.written}
        uses.written = dict.fromkeys(uses.written.keys() & self._named_now().files.keys(), True)
        return uses.with_paths(lambda path: os.path.relpath(path, self._base))

    def remember(self, watch: Watch) -> None:
        """A model that a transform has loaded does not make it another transform."""
        if watch.has_been_called and not watch.state and (watch.has_loaded or self._has_cache):
            used = watch.not_used_again(self._code.used)
            used.add(replace(watch.uses, primed=bool(watch.primed)))
            _unloaded[_key(self._walks())] = self._code._replace(used=used)
            if len(_unloaded) > _MOST_REMEMBERED:
                _unloaded.popitem(last=False)


def _key(walks: dict[str, Walk]) -> str:
    return json.dumps([walk.digest for walk in walks.values()])
