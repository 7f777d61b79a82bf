"""Ends a run that is told to stop as Cancelled: from the UI, by Ctrl-C, or by SIGTERM."""

import contextvars
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.client.schemas.objects import StateType
from prefect.exceptions import Abort, ObjectNotFound
from prefect.states import Cancelled

from h5press.errors import CancelledError

_POLL_SECONDS, _PATIENT_SECONDS = 1.5, 5


class Stopped(Abort):
    """After any other exception, Prefect would make the run Failed or Crashed."""

    def __init__(self, message: str, is_interrupt: bool) -> None:
        super().__init__(message)
        self.state: Any = Cancelled(message=message)  # which Prefect names in its last line
        self.is_interrupt = is_interrupt


@contextmanager
def cancellable(run_id: UUID) -> Iterator[threading.Event]:
    """Prefect stops a cancelled run only if a runner or a worker started it, and takes a signal for a crash."""
    cancelled, finished, is_stopping = threading.Event(), threading.Event(), threading.Event()
    is_main = threading.current_thread() is threading.main_thread()

    def interrupt(*_: object) -> None:
        """Not into a run that is stopping already, where a runner's own signal would break the saving of the work."""
        if not is_stopping.is_set() and not isinstance(sys.exception(), CancelledError | KeyboardInterrupt):
            is_stopping.set()
            raise KeyboardInterrupt

    def watch() -> None:
        while not (finished.wait(_POLL_SECONDS) or cancelled.is_set()):
            with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
                if client.read_flow_run(run_id).state_type in (StateType.CANCELLING, StateType.CANCELLED):
                    cancelled.set()
        if is_main and not finished.wait(_PATIENT_SECONDS):  # the user's code has not come back by itself
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    with ExitStack() as stack:
        if is_main:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        stack.callback(finished.set)
        threading.Thread(target=contextvars.copy_context().run, args=(watch,), daemon=True).start()
        try:
            yield cancelled
        except (CancelledError, KeyboardInterrupt) as error:
            is_stopping.set()
            message = " ".join([str(error) or str(CancelledError()), *getattr(error, "__notes__", ())])
            get_run_logger().info("%s", message)
            stop = Stopped(message, not cancelled.is_set())
            with get_client(sync_client=True) as client:
                client.set_flow_run_state(run_id, stop.state, force=True)
            raise stop from error
