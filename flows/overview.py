"""One artifact with the state of every served pack. `serve` rewrites it after each run, and in between."""

import contextvars
import datetime
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import ArtifactSort, FlowRunSort
from xxhash import xxh3_64_hexdigest

from h5press.api.report import age_text, markdown_text, size_text, state_text
from h5press.errors import H5pressError
from h5press.flows import graphs
from h5press.flows.crashes import cause_of, end_tasks
from h5press.packing.chains import chain_of
from h5press.recipe import Recipe
from h5press.tasks.names import artifact_key

log = logging.getLogger("h5press")
_POLL_SECONDS, _FEWEST_SECONDS, _MOST_LOOKING_SECONDS = 3, 60, 3600
_REST = 50  # times as long as a look at a source took
_MOST_PROMPT_PACKS = 5  # more are each looked at less often, so that watching them costs no more in all
_MOST_VERSIONS, _BARS = 10, "▁▂▃▄▅▆▇"
_FLOWS = graphs.pack.name, graphs.verify.name
_HEADER = ["recipe", "state", "age", "rows", "size", "last run"]


@dataclass
class _Pack:
    """`status` is what `h5press status` last said, and `history` has the summaries of its versions.

    `run` is the last to pack or verify it, and `damage` what that one found, if it was a verify that failed.
    """

    file: str
    status: dict[str, Any] = field(default_factory=lambda: {"state": "not looked at yet"})
    history: list[dict[str, Any]] = field(default_factory=list)
    run: FlowRun | None = None
    damage: str | None = None
    looked_at: float = 0.0
    due: float = 0.0

    def chain(self) -> list[Recipe]:
        with suppress(H5pressError, OSError):  # which its status tells
            return chain_of(Recipe(file=self.file))
        return []


class Overview:
    def __init__(self, files: dict[str, str]) -> None:
        self._packs = {name: _Pack(os.path.abspath(file)) for name, file in files.items()}
        self._slowdown = max(1, len(files) / _MOST_PROMPT_PACKS)
        self._stopped = threading.Event()
        self._looking: subprocess.Popen[bytes] | None = None
        self._shown = ""

    def create(self) -> str:
        """Returns its path in the UI, which stays the same for the same recipes."""
        served = [socket.gethostname(), *sorted(pack.file for pack in self._packs.values())]
        key = f"h5press-overview-{xxh3_64_hexdigest(os.fsencode(' '.join(served)))[:6]}"
        description = markdown_text(f"The state of {', '.join(self._packs)}")
        with get_client(sync_client=True) as client:
            new = ArtifactCreate(key=key, type="markdown", description=description, data=self._table())
            self._id = (_artifacts(client, key, 1) or [client.create_artifact(new)])[0].id
        return f"/artifacts/artifact/{self._id}"

    @contextmanager
    def kept_current(self) -> Iterator[None]:
        threading.Thread(target=contextvars.copy_context().run, args=(self._watch,), daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()
            if self._looking:
                self._looking.kill()

    def _watch(self) -> None:
        while not self._stopped.is_set():
            try:
                with get_client(sync_client=True) as client:
                    self._refresh(client)
            except Exception:  # the server may be restarting, and the runs do not depend on this page
                log.debug("The overview could not be refreshed.", exc_info=True)
            self._stopped.wait(self._slowdown * _POLL_SECONDS)

    def _refresh(self, client: SyncPrefectClient) -> None:
        for name, pack in self._packs.items():
            before, packed, verified = pack.run, *(_last_run(client, flow, name) for flow in _FLOWS)
            pack.run = max(filter(None, (packed, verified)), key=attrgetter("start_time"), default=None)
            state = verified.state if verified and verified is pack.run else None
            pack.damage = cause_of(state) if state and state.is_failed() else None
            is_news = pack.run and (not before or (before.id, before.state_id) != (pack.run.id, pack.run.state_id))
            if is_news and pack.run and pack.run.end_time:
                if pack.run.state and pack.run.state.is_crashed():  # if its machine has died, no hook has run
                    end_tasks(client, pack.run.id)
                first = [recipe.output for recipe in pack.chain()[:1]]
                for other in self._packs.values():
                    if other is pack or first == [recipe.output for recipe in other.chain()[:1]]:
                        other.due = 0
        self._show(client)
        for pack in self._packs.values():
            is_running = pack.run and pack.run.state and pack.run.state.is_running()
            if pack.due <= time.time() and not is_running and not self._stopped.is_set():
                self._look(client, pack)
                self._show(client)

    def _look(self, client: SyncPrefectClient, pack: _Pack) -> None:
        """In a process of its own, since it imports the recipe's code, and must do so afresh."""
        began, command = time.time(), [sys.executable, "-Pm", "h5press.cli", "status", "--json", pack.file]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as self._looking:
            try:
                said = json.loads(self._looking.communicate(timeout=_MOST_LOOKING_SECONDS)[0])
            except ValueError, subprocess.TimeoutExpired:
                self._looking.kill()
                said = {"error": "h5press status gave no answer."}
        pack.status = said[0] if isinstance(said, list) else {"state": "failed", "reason": said["error"]}
        pack.looked_at = time.time()
        pack.due = pack.looked_at + self._slowdown * max(_FEWEST_SECONDS, _REST * (pack.looked_at - began))
        for recipe in pack.chain()[-1:]:
            found = _artifacts(client, artifact_key(str(recipe.output), "summary"), _MOST_VERSIONS)
            pack.history = [json.loads(str(artifact.data)) for artifact in reversed(found)]

    def _show(self, client: SyncPrefectClient) -> None:
        if (table := self._table()) != self._shown:
            client.update_artifact(self._id, ArtifactUpdate(data=table))
            self._shown = table

    def _table(self) -> str:
        rows = [_HEADER, ["---"] * len(_HEADER), *(_row(name, pack) for name, pack in self._packs.items())]
        reasons = (
            f"- **{markdown_text(name)}**: {markdown_text(' '.join(reason.split())[:500])}"
            for name, pack in self._packs.items()
            if (reason := pack.damage or pack.status.get("reason"))
        )
        now = datetime.datetime.now(datetime.UTC)
        footer = f"As of {now:%Y-%m-%d %H:%M} UTC. Each bar is a version. Reload the page for news."
        return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in rows), "\n".join(reasons), footer])


def _artifacts(client: SyncPrefectClient, key: str, most: int) -> list[Any]:
    chosen: Any = {"key": {"any_": [key]}}
    return client.read_artifacts(artifact_filter=ArtifactFilter(**chosen), sort=ArtifactSort.CREATED_DESC, limit=most)


def _last_run(client: SyncPrefectClient, flow: str, name: str) -> FlowRun | None:
    chosen: Any = [{"name": {"any_": [found]}} for found in (flow, name)]
    started: Any = {"start_time": {"is_null_": False}}
    runs = client.read_flow_runs(
        flow_filter=FlowFilter(**chosen[0]),
        deployment_filter=DeploymentFilter(**chosen[1]),
        flow_run_filter=FlowRunFilter(**started),
        sort=FlowRunSort.START_TIME_DESC,
        limit=1,
    )
    return next(iter(runs), None)


def _bars(values: list[int]) -> str:
    """A bar for each version, with the latest on the right."""
    return "".join(_BARS[(len(_BARS) - 1) * value // (max(values) or 1)] for value in values)


def _row(name: str, pack: _Pack) -> list[str]:
    status, run, facts = pack.status, pack.run, ["", "", ""]
    state = "failed to verify" if pack.damage else state_text(status["state"], status.get("stale_rows", 0))
    if status.get("age") is not None:
        age = status["age"] + time.time() - pack.looked_at
        rows, sizes = (_bars([summary[fact] for summary in pack.history]) for fact in ("rows", "bytes"))
        facts = [
            age_text(age).replace(" ", "\N{NO-BREAK SPACE}") if age >= 60 else "new",
            f"{status['rows']:,} {rows}",
            f"{size_text(status['bytes'])} {sizes}",
        ]
    link = f"[{markdown_text(run.state_name or '')}](/runs/flow-run/{run.id})" if run else ""
    return [markdown_text(name), state if state == "current" else f"**{state}**", *facts, link]
