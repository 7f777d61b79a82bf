"""A stage's progress, live in the Prefect UI."""

from contextlib import suppress
from typing import Any

import httpx
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from tqdm import tqdm

_UPDATE_SECONDS = 1.0


class ProgressArtifacts:
    """Progress is a courtesy, so a server that does not answer never fails the stage."""

    def __init__(self) -> None:
        self._artifact: Any = None
        self._unsent: tuple[float, str] | None = None
        self._sent_at = 0.0

    def update(self, stage: str, done: int, total: int | None, unit: str, seconds: float) -> None:
        if stage not in ("scan", "fill") and self._artifact is None and seconds < _UPDATE_SECONDS:
            return
        count = "{n_fmt} of {total_fmt} {unit}" if total else "{n_fmt} {unit}"
        template = f"{stage}: {count}, {{rate_fmt}}" + ", {remaining} left" * bool(total and 0 < done < total)
        text = tqdm.format_meter(
            done, total or 0, seconds, unit=f" {unit}", unit_scale=unit == "B", bar_format=template
        )
        self._unsent = 100.0 if total == 0 else 100 * done / total if total else 0.0, " ".join(text.split())
        if self._artifact is None or seconds - self._sent_at >= _UPDATE_SECONDS:
            self._sent_at = seconds
            self._send()

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, None
        with suppress(httpx.HTTPError):
            if unsent and self._artifact is None:
                self._artifact = create_progress_artifact(round(unsent[0], 1), description=unsent[1])
            elif unsent:
                update_progress_artifact(self._artifact, round(unsent[0], 1), unsent[1])

    def close(self) -> None:
        self._send()
        self._artifact = None
