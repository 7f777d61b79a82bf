"""Lets results through in the order of their inputs, for as long as one process would have given the same."""

from collections import deque
from collections.abc import Iterable, Iterator

from h5press.dependencies.watch import describe_state
from h5press.packing.evaluate.pipeline import Task
from h5press.packing.evaluate.task import Result


class StateFoundError(Exception):
    """The transforms keep state, so all from input `position` on must be evaluated in the job's own process."""

    def __init__(self, position: int) -> None:
        self.position = position


class Sequence:
    """`waiting` has the tasks whose results have not been let through, and `first` the first one that has."""

    def __init__(self) -> None:
        self.waiting: deque[Task] = deque()
        self.first: Task | None = None
        self.state = ""
        self.position = 0
        self.is_spoilt = False
        """Whether some results were dropped."""
        self._primed: dict[str, str] = {}

    def in_order(self, results: Iterable[Result], is_alone: bool) -> Iterator[Result]:
        """`is_alone` says that the tasks which run in this process do so one at a time."""
        held: dict[int, Result] = {}
        for result in results:
            held[result.task.inputs[0]] = result
            while not self.is_spoilt and self.waiting and (head := held.pop(self.waiting[0].inputs[0], None)):
                sighting = head.sighting
                primed = (sighting.primed or {}).items()
                differing = [name for name, value in primed if self._primed.setdefault(name, value) != value]
                state = sighting.state or "".join(map(describe_state, differing[:1]))
                self.state = self.state or state
                self.is_spoilt = bool(state) and not (sighting.state and sighting.is_at_home and is_alone)
                self.position = int(head.task.inputs[0] if self.is_spoilt else head.task.inputs[-1] + 1)
                if not self.is_spoilt:
                    self.first = self.first or self.waiting[0]
                    self.waiting.popleft()
                    yield head
