"""Tells observers how far the running stage is."""

import logging
import sys
import time
from typing import Any, Protocol

from tqdm import tqdm

log = logging.getLogger("h5press")
_FEWEST_SECONDS, _MOST_SECONDS, _SHARE_OF_STAGE = 3, 300, 0.05


class Observer(Protocol):
    def update(self, stage: str, done: int, total: int | None, unit: str, seconds: float) -> None: ...

    def close(self) -> None:
        """The stage has ended, well or badly."""


class Progress:
    def __init__(self, observers: list[Observer]) -> None:
        self.observers = observers

    def start(self, stage: str, total: int | None, unit: str) -> None:
        self.close()
        self._stage, self._total, self._unit, self._done, self._began = stage, total, unit, 0, time.monotonic()
        self.advance(0)

    def advance(self, amount: int) -> None:
        self._done += amount
        for observer in self.observers:
            observer.update(self._stage, self._done, self._total, self._unit, time.monotonic() - self._began)

    def close(self) -> None:
        for observer in self.observers:
            observer.close()


class Bars:
    """A tqdm bar for each stage that takes a while."""

    def __init__(self) -> None:
        self._bar: Any = None

    def update(self, stage: str, done: int, total: int | None, unit: str, seconds: float) -> None:
        if self._bar is None and seconds > 0.5:
            from tqdm import auto

            self._bar = auto.tqdm(desc=stage, total=total, initial=done, unit=unit, unit_scale=True)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


def _amount(number: float, unit: str) -> str:
    return str(tqdm.format_sizeof(number)) if unit == "B" else f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


class LogLines:
    """A line every few seconds, and less often the longer a stage has run.

    The rate counts from the first result, since before that workers start and models load.
    """

    def __init__(self) -> None:
        self._due: float = _FEWEST_SECONDS
        self._first: tuple[int, float] | None = None

    def update(self, stage: str, done: int, total: int | None, unit: str, seconds: float) -> None:
        self._first = self._first or ((done, seconds) if done else None)
        if seconds < self._due:
            return
        self._due = seconds + min(_MOST_SECONDS, max(_FEWEST_SECONDS, seconds * _SHARE_OF_STAGE))
        line = f"{stage}: {_amount(done, unit)}{f' of {_amount(total, unit)}' if total else ''} {unit}"
        if self._first and done > self._first[0] and seconds > self._first[1]:
            rate = (done - self._first[0]) / (seconds - self._first[1])
            line += f", {_amount(rate, unit)} {unit}/s"
            line += f", {tqdm.format_interval(max(0, total - done) / rate)} left" if total else ""
        log.info(line)

    def close(self) -> None:
        self._due, self._first = _FEWEST_SECONDS, None


def bars(verbose: bool | int | None) -> list[Observer]:
    """By default, only on a terminal or in a notebook."""
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    return [Bars()] if (watched if verbose is None else verbose) else []
