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

from h5press.dependencies.watch import CHECK_SPACING
from h5press.errors import DataError, RecipeError
from h5press.format.readable import Rows
from h5press.format.streams import SPAN_BYTES
from h5press.format.structure import Structure
from h5press.packing.checkpoint import Checkpoint
from h5press.packing.evaluate.pipeline import Fixed, Task
from h5press.packing.evaluate.rows import stream_items
from h5press.packing.evaluate.task import Result, evaluate, finish_on_device
from h5press.packing.job import Job
from h5press.packing.pieces import join_inputs
from h5press.packing.workers.sequence import Sequence, StateFoundError
from h5press.storage.files import Array

ENDLESS = 2**62
# Rows this cheap are usually in memory, and a forked worker would spend as long copying the pages that it touches.
_CHEAP_SECONDS, _CHEAP_COLUMN_SECONDS = 8e-6, 3e-7
_TASK_SECONDS, _SMALL_TASK_SECONDS, _PROBE_SECONDS = 0.5, 0.03, 0.01
_WORKER_TASK_SECONDS = 1.6  # each ends in a shard, and would be saved in two if it took much longer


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
        self.todo: deque[tuple[int, int]] = deque()
        self._seconds_each = 0.0
        self._left = 0
        self._task_size = self._unit = job.pipeline.unit
        self._spent = self._storing = 0.0
        self._position = 0
        self._stream = job.source.stream() if job.source.length is None else None

    def run(self, checkpoint: Checkpoint, most_inputs: int | None = None) -> Iterator[Result]:
        """Evaluates all that is left, or just the next `most_inputs`."""
        self._left = sum(stop - start for start, stop in self.todo)
        job, function = self._job, partial(evaluate, self._job.handle, checkpoint, self._job.cluster is None)
        budget = [ENDLESS if most_inputs is None else most_inputs]
        is_watched = bool(job.pipeline.user_steps) and not self.state
        while self.todo and budget[0] > 0:
            # The first row is the model for all others. An executor's threads would share the state of a transform.
            just_one = self.structure is None or (is_watched and job.cluster is not None and self._tasks_made < 3)
            results = self._measured(self._evaluated(function, self._tasks(budget, just_one, is_watched)))
            if job.recipe.devices and not self.state:
                results = _through_devices(job, checkpoint, results)
            results = self._sizing_the_next(results, checkpoint.most_bytes)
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
            evaluate(job.handle, job.passing_checkpoint(False), True, self._here(sequence.first))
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

    def _evaluated(self, function: partial[Result], tasks: Iterator[Task]) -> Iterator[Result]:
        if self._runs_here:
            for task in tasks:
                self._job.check_cancelled()
                yield function(self._here(task))
        else:
            yield from self._job.workers.map(function, tasks)

    def _tasks(self, budget: list[int], just_one: bool, is_watched: bool) -> Iterator[Task]:
        while self.todo and budget[0] > 0 and not (is_watched and (self._has_seen_state or self._sequence.state)):
            task = self._task(self._next_inputs(min(self._task_size, budget[0])))
            self._strike_off(int(task.inputs[-1]) + 1)
            budget[0] -= len(task.inputs)
            self._left -= len(task.inputs)
            self._tasks_made += 1
            if is_watched:
                self._sequence.waiting.append(task)
            yield task
            if just_one:
                return

    def _next_inputs(self, count: int) -> Rows:
        """Inputs with keys may be scattered, as those of an update are."""
        ranges = []
        for start, end in self.todo:
            ranges.append(range(start, min(end, self._job.cuts.around(start + count - 1).stop)))
            count -= len(ranges[-1])
            if count <= 0 or self._survey is None:
                break
        return join_inputs(ranges)

    def _strike_off(self, stop: int) -> None:
        while self.todo and self.todo[0][0] < stop:
            if (end := self.todo.popleft()[1]) > stop:
                self.todo.appendleft((stop, end))

    def _task(self, inputs: Rows) -> Task:
        job, start, stop = self._job, int(inputs[0]), int(inputs[-1]) + 1
        own = slice(start, stop) if isinstance(inputs, range) else inputs
        ledger, identities = (None if found is None else found[own] for found in (self._survey, self._identities))
        task = Task(inputs, ledger, self.structure, self.fixed, identities=identities)
        if (edges := job.cuts.edges) is not None:
            return task._replace(
                batch_stops=edges[edges.searchsorted(start, "right") : edges.searchsorted(stop, "right")]
            )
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
                if nbytes > SPAN_BYTES and len(items) % self._unit == 0:
                    stop = self._position = start + len(items)
                    break
        return task._replace(inputs=range(start, stop), items=items)

    def _measured(self, results: Iterator[Result]) -> Iterator[Result]:
        workers = self._job.workers
        for result in results:
            self.structure = self.structure or result.structure
            self._has_seen_state |= bool(result.sighting.state)
            if result.inputs < len(result.task.inputs):
                self.todo.clear()  # the stream has ended
            if result.inputs:
                warmed_up = self._spent > 0  # the first task also pays for imports
                self._spent += result.seconds if warmed_up else 1e-9
                self._storing += result.storing_seconds if warmed_up else 0
                self._seconds_each = (result.seconds - result.storing_seconds) / result.inputs or 1e-9
                cheap = _CHEAP_SECONDS + _CHEAP_COLUMN_SECONDS * len(self.structure.names if self.structure else ())
                if (
                    self._spent > _PROBE_SECONDS
                    and not self._has_seen_state
                    and not self.state
                    and (self._seconds_each > cheap or self._spent > _TASK_SECONDS)
                ):
                    left = self._spent if self._left > ENDLESS // 2 else self._left * self._seconds_each
                    workers.expect(left, storing=self._storing / self._spent)
            yield result

    def _sizing_the_next(self, results: Iterator[Result], shard_bytes: int) -> Iterator[Result]:
        for result in results:
            if result.inputs:
                self._task_size = self._next_size(result, shard_bytes)
            yield result

    def _next_size(self, result: Result, shard_bytes: int) -> int:
        """Long enough to hide a task's overhead, and shorter towards the end, so that all workers finish together."""
        workers, devices = self._job.workers, len(self._job.recipe.devices or ()) * (not self.state)
        each = max(self._seconds_each, result.device_seconds / result.inputs)
        takers = max(devices, 0 if workers.inline else workers.count)
        seconds, nbytes = _TASK_SECONDS, SPAN_BYTES
        if devices:
            seconds = _WORKER_TASK_SECONDS
        elif not (workers.inline or self._runs_here):
            seconds, nbytes = _WORKER_TASK_SECONDS, max(SPAN_BYTES, shard_bytes * 9 // 10)
        if takers:
            seconds = min(seconds, max(_SMALL_TASK_SECONDS, self._left * each / (3 * takers)))
        elif self._spent < 4 * _PROBE_SECONDS:
            seconds = _PROBE_SECONDS
        seconds = max(seconds, min(_TASK_SECONDS, 10 * result.storing_seconds))  # which grows with the columns
        size = min(seconds / each, nbytes * result.inputs / (result.nbytes or 1))
        size = max(size, 0 if self.state else CHECK_SPACING * self._looking_seconds / each)
        growth = 16 if workers.inline else 64  # a worker's small tasks leave small shards, which must be copied
        return max(1, int(min(size, growth * max(self._task_size, result.inputs))))


def _through_devices(job: Job, checkpoint: Checkpoint, results: Iterator[Result]) -> Iterator[Result]:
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
            (finished,) = workers.map(partial(finish_on_device, job.handle, checkpoint, name), [result])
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
