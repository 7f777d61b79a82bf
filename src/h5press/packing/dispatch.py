"""Hands the inputs that need evaluating to the workers, in tasks sized by what the earlier ones cost."""

import pickle
import queue
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain

import cloudpickle

from h5press.errors import DataError, RecipeError
from h5press.format.structure import Structure
from h5press.packing.dependencies.watch import CHECK_SPACING
from h5press.packing.evaluate import Result, evaluate, finish_on_device
from h5press.packing.evaluation import stream_items
from h5press.packing.job import Job
from h5press.packing.lead import Lead
from h5press.packing.pipeline import Fixed, Task
from h5press.packing.sequence import Sequence, StateFoundError
from h5press.packing.spool import Spool
from h5press.sources.base import PIECE_BYTES
from h5press.storage.files import Array

ENDLESS = 2**62
# Rows this cheap are usually in memory, and a forked worker would spend as long copying the pages that it touches.
_CHEAP_SECONDS, _CHEAP_COLUMN_SECONDS = 8e-6, 3e-7
_TASK_SECONDS, _SMALL_TASK_SECONDS, _PROBE_SECONDS = 0.5, 0.03, 0.01


class Dispatcher:
    """`todo` holds the ranges of inputs that are left. A stream's last range ends at ENDLESS."""

    def __init__(self, job: Job, survey: Array | None, state: str) -> None:
        """With a `state`, as soon as one is known, every task runs in this process."""
        self._job, self._survey, self.state = job, survey, state
        self._identities = job.source.identities() if job.pipeline.splits_by_identity else None
        self._sequence = Sequence()
        self._has_seen_state = False
        self._looking_seconds = 0.0
        self._tasks_made = 0
        self.structure: Structure | None = None
        self.fixed: dict[str, Fixed] | None = None
        self.lead: Lead | None = None
        self.todo: deque[tuple[int, int]] = deque()
        self.seconds_each = 0.0
        self._left = 0
        self.task_size = self._unit = job.pipeline.unit
        self._spent = self._spooling = 0.0
        self._position = 0
        self._stream = job.source.stream() if job.source.length is None else None

    @property
    def knows_the_cost(self) -> bool:
        return self._spent > _PROBE_SECONDS

    def run(self, spool: Spool, most_inputs: int | None = None) -> Iterator[Result]:
        """Evaluates all that is left, or just the next `most_inputs`."""
        self._left = sum(stop - start for start, stop in self.todo)
        job, function = self._job, partial(evaluate, self._job.handle, spool)
        budget = [ENDLESS if most_inputs is None else most_inputs]
        is_watched = bool(job.pipeline.user_steps) and not self.state
        while self.todo and budget[0] > 0:
            # The first row is the model for all others. An executor's threads would share the state of a transform.
            just_one = self.structure is None or (is_watched and job.cluster is not None and self._tasks_made < 3)
            results = self._measured(self._evaluated(function, self._tasks(budget, just_one, is_watched)))
            if job.recipe.devices and not self.state:
                results = _through_devices(job, spool, results)
            if not is_watched:
                yield from results
                continue
            for result in self._sequence.in_order(results, just_one or job.cluster is None):
                self._looking_seconds = result.sighting.seconds
                yield result
            if self._sequence.state:
                raise self._go_on_alone()

    def _go_on_alone(self) -> StateFoundError:
        """Brings this process's state to where the results that were let through have left it."""
        job, sequence = self._job, self._sequence
        self.state = sequence.state
        self.todo.clear()
        job.workers.stop()
        if sequence.is_spoilt and job.pipeline.watch.state:
            raise RecipeError(f"{self.state}, so the transforms need one process. Drop `executor` and `devices`.")
        if sequence.first and not job.pipeline.watch.has_been_called:
            evaluate(job.handle, Spool(job.handle.folder, ""), self._here(sequence.first._replace(place=None)))
        if self._stream is not None and sequence.is_spoilt:
            sent = [item for task in sequence.waiting if isinstance(task.items, list) for item in task.items]
            self._stream, self._position = chain(map(pickle.loads, sent), self._stream), sequence.position
        return StateFoundError(sequence.position)

    def _here(self, task: Task) -> Task:
        return task._replace(device=next(iter(self._job.recipe.devices or ()), None)) if self.state else task

    @property
    def _runs_here(self) -> bool:
        """Sending a stream's item to a worker would cost more than storing it."""
        return bool(self.state) or (self._stream is not None and not self._job.pipeline.user_steps)

    def _evaluated(self, function: "partial[Result]", tasks: Iterator[Task]) -> Iterator[Result]:
        if self._runs_here:
            for task in tasks:
                self._job.check_cancelled()
                yield function(self._here(task))
        else:
            yield from self._job.workers.map(function, tasks)

    def _tasks(self, budget: list[int], just_one: bool, is_watched: bool) -> Iterator[Task]:
        while self.todo and budget[0] > 0 and not (is_watched and (self._has_seen_state or self._sequence.state)):
            start, end = self.todo[0]
            size = -(-min(self.task_size, budget[0]) // self._unit) * self._unit
            task = self._task(start, min(end, start + size))
            if self.todo and task.stop < end:
                self.todo[0] = (task.stop, end)
            elif self.todo:
                self.todo.popleft()
            budget[0] -= task.stop - start
            self._left -= task.stop - start
            self._tasks_made += 1
            if is_watched:
                self._sequence.waiting.append(task)
            yield task
            if just_one:
                return

    def _task(self, start: int, stop: int) -> Task:
        job = self._job
        task = Task(start, stop, None if self._survey is None else self._survey[start:stop], self.structure, self.fixed)
        identities = None if self._identities is None else self._identities[start:stop]
        task = task._replace(place=self.lead.place_for(start) if self.lead else None, identities=identities)
        if self._stream is None:
            return task
        deque(stream_items(self._stream, job.pipeline, job.source, range(self._position, start)), 0)  # done before
        self._position = stop
        if self._runs_here or (job.workers.inline and not job.recipe.devices):
            return task._replace(items=self._stream)
        items, nbytes = [], 0
        with job.pipeline.running():
            for item in stream_items(self._stream, job.pipeline, job.source, range(start, stop)):
                try:
                    items.append(cloudpickle.dumps(item, pickle.HIGHEST_PROTOCOL))
                except (TypeError, pickle.PicklingError) as error:
                    where = job.source.locate(start + len(items))
                    raise DataError(f"{where} cannot be sent to a worker ({error}). Pass num_workers=0.") from error
                nbytes += len(items[-1])
                if nbytes > PIECE_BYTES and len(items) % self._unit == 0:
                    stop = self._position = start + len(items)
                    break
        return task._replace(stop=stop, items=items)

    def _measured(self, results: Iterator[Result]) -> Iterator[Result]:
        workers = self._job.workers
        for result in results:
            self.structure = self.structure or result.structure
            self._has_seen_state |= bool(result.sighting.state)
            if result.inputs < result.task.stop - result.task.start:
                self.todo.clear()  # the stream has ended
            if result.inputs:
                warmed_up = self._spent > 0  # the first task also pays for imports
                self._spent += result.seconds if warmed_up else 1e-9
                self._spooling += result.spooling_seconds if warmed_up else 0
                self.seconds_each = (result.seconds - result.spooling_seconds) / result.inputs or 1e-9
                cheap = _CHEAP_SECONDS + _CHEAP_COLUMN_SECONDS * len(self.structure.names if self.structure else ())
                if (
                    self.knows_the_cost
                    and not self._has_seen_state
                    and not self.state
                    and (self.seconds_each > cheap or self._spent > _TASK_SECONDS)
                ):
                    left = self._spent if self._left > ENDLESS // 2 else self._left * self.seconds_each
                    workers.expect(left, spooling=self._spooling / self._spent)
                self.task_size = self._next_size(result)
            yield result

    def _next_size(self, result: Result) -> int:
        """Long enough to hide a task's overhead, and shorter towards the end, so that all workers finish together."""
        workers, each = self._job.workers, self.seconds_each
        seconds = _TASK_SECONDS
        if not workers.inline:
            seconds = min(seconds, max(_SMALL_TASK_SECONDS, self._left * each / (3 * workers.count)))
        elif self._spent < 4 * _PROBE_SECONDS:
            seconds = _PROBE_SECONDS
        seconds = max(seconds, min(_TASK_SECONDS, 10 * result.spooling_seconds))  # which grows with the columns
        size = min(seconds / each, PIECE_BYTES * result.inputs / (result.nbytes or 1))
        size = max(size, 0 if self.state else CHECK_SPACING * self._looking_seconds / each)
        return max(1, int(min(size, 16 * max(self.task_size, result.inputs))))


def _through_devices(job: Job, spool: Spool, results: Iterator[Result]) -> Iterator[Result]:
    """Passes decoded rows to a free device. Decoding waits while all are busy, which bounds the disk used."""
    devices = job.device_workers
    free: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in range(len(devices)):
        free.put(number)
    stopping = threading.Event()

    def finish(result: Result) -> Result:
        number = free.get()
        try:
            name, workers = devices[number]
            if stopping.is_set():
                return result
            (finished,) = workers.map(partial(finish_on_device, job.handle, spool, name), [result])
        finally:
            free.put(number)
        if result.parked:
            result.parked.unlink()
        return finished

    pending: set[Future[Result]] = set()
    with ThreadPoolExecutor(len(devices)) as waiters:
        try:
            for result in chain(results, [None]):
                if result is not None:
                    pending.add(waiters.submit(finish, result))
                while pending and (result is None or len(pending) > len(devices)):
                    done, pending = wait(pending, 0.2, FIRST_COMPLETED)
                    yield from (future.result() for future in done)
        except BaseException:
            stopping.set()
            job.cancelled.set()  # ends the waiters, which would otherwise sit out a slow model
            waiters.shutdown()
            job.cancelled.clear()
            raise
