"""Runs agents' code in a child process, and attributes a timeout or a crash to its owner."""

import math
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Future, wait
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

import numpy as np
from numba.core import event

from rtbsim.errors import InputError
from rtbsim.execution import executors
from rtbsim.execution.child_pool import acquire_child
from rtbsim.execution.isolation import RunReport, accept_report, delegate_run
from rtbsim.execution.pickling import pickle_by_value

ENGINE = -1
"""The owner of time spent outside any timed call. Other owners are numbered from 0."""

STALL_LISTENER: ContextVar[Callable[[str], object] | None] = ContextVar(
    "stall_listener", default=None
)
"""If set, it receives a message at intervals while one call does not return."""

CANCEL_EVENT: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
"""Setting this event kills the child process, and makes `run_supervised` raise CancelledError."""

_UNTIMED = -2
_POLL_SECONDS = 0.02
_STALL_REPORT_SECONDS = 5.0


class Timeout(NamedTuple):
    """An owner's limits in wall-clock seconds: over all of its calls, and for each call."""

    label: str
    total: float = math.inf
    per_call: float = math.inf


class ProcessStoppedError(Exception):
    """The child process crashed or was killed while it ran the code of `owner`."""

    def __init__(self, owner: int, reason: str) -> None:
        super().__init__(owner, reason)
        self.owner = owner
        self.reason = reason

    def get_agent_fault(self) -> str:
        """Return `reason`. Raise an `InputError` if the process ran no agent's code."""
        if self.owner < 0:
            message = "a process died outside any agent's code: memory may be insufficient"
            raise InputError(message) from self
        return self.reason


class OwnerTracker(event.Listener):
    """Publishes the running code's owner, and a count of owner changes, in a shared file.

    Time spent in numba's compiler is not attributed to any owner.
    """

    def __init__(self, path: str) -> None:
        self._shared = np.memmap(path, np.int64, "r+").data
        self._owner_stack = [_UNTIMED]

    def attribute_to(self, owner: int) -> AbstractContextManager[None]:
        """Return a reentrant context whose time, and any crash in it, is attributed to `owner`."""
        return _OwnerScope(self, owner)

    def on_start(self, compiler_event: event.Event) -> None:
        """Suspend timing when numba starts to compile."""
        self.push_owner(_UNTIMED)

    def on_end(self, compiler_event: event.Event) -> None:
        """Resume timing when numba has compiled."""
        self.pop_owner()

    def push_owner(self, owner: int) -> None:
        """Make `owner` the current owner."""
        self._owner_stack.append(owner)
        self._shared[0] = owner
        self._shared[1] += 1

    def pop_owner(self) -> None:
        """Restore the owner from before the last `push_owner`."""
        self._owner_stack.pop()
        self._shared[0] = self._owner_stack[-1]
        self._shared[1] += 1


@dataclass(slots=True)
class _OwnerScope:
    """Entered around every timed call, where a generator-based context would be slower."""

    tracker: OwnerTracker
    owner: int

    def __enter__(self) -> None:
        self.tracker.push_owner(self.owner)

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.tracker.pop_owner()
        # The child ignores SIGINT, so a KeyboardInterrupt came from the owner's code.
        if error is not None and not isinstance(error, Exception | SystemExit):
            raise InputError(f"it raised {type(error).__name__}") from error


def run_supervised[T](
    function: Callable[[OwnerTracker], T],
    timeouts: Mapping[int, Timeout],
    warm_up: Callable[[], None],
) -> T:
    """Return `function(tracker)`, evaluated in a child process that later calls reuse.

    Raise `ProcessStoppedError` if the process crashes or an owner exceeds its `timeouts` entry.
    The child first calls `warm_up`, whose time is not attributed to any owner.
    """
    try:
        payload = pickle_by_value(delegate_run(function))
    except (TypeError, pickle.PicklingError) as error:
        raise pickle.PicklingError(f"it cannot be copied to another process: {error}") from error
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "owner")
        path.write_bytes(np.array([_UNTIMED, 0], np.int64).tobytes())
        shared = np.memmap(path, np.int64, "r")
        try:
            with acquire_child() as child:
                future: Future[RunReport[T]] = child.submit(
                    _run_tracked, payload, str(path), os.getcwd(), warm_up
                )
                _enforce_timeouts(future, shared, timeouts)
                return accept_report(future.result())
        except BrokenExecutor as error:
            reason = "it ended the process in which it ran"
            raise ProcessStoppedError(int(shared[0]), reason) from error


def _enforce_timeouts[T](
    future: Future[T], shared: np.ndarray, timeouts: Mapping[int, Timeout]
) -> None:
    """Sample the owner until `future` is done. Wall-clock time makes sleeping count too."""
    total_seconds = dict.fromkeys(timeouts, 0.0)
    call_seconds = 0.0
    last_change_count = 0
    last_poll_time = time.monotonic()
    while not wait([future], _POLL_SECONDS).done:
        if (cancel_event := CANCEL_EVENT.get()) and cancel_event.is_set():
            raise CancelledError
        now = time.monotonic()
        # If this process was suspended, it did not observe who used the time.
        elapsed = min(now - last_poll_time, 10 * _POLL_SECONDS)
        last_poll_time = now
        owner, change_count = shared.tolist()
        call_seconds = call_seconds + elapsed if change_count == last_change_count else 0.0
        last_change_count = change_count
        if (timeout := timeouts.get(owner)) is None:
            continue
        total_seconds[owner] += elapsed
        if total_seconds[owner] > timeout.total:
            raise ProcessStoppedError(owner, f"it exceeded the time limit of {timeout.total:g} s")
        if call_seconds > timeout.per_call:
            reason = (
                f"one call exceeded the default time limit of {timeout.per_call:g} s; "
                "time_limit (--time-limit) sets another"
            )
            raise ProcessStoppedError(owner, reason)
        is_report_due = call_seconds > elapsed > call_seconds % _STALL_REPORT_SECONDS
        if is_report_due and timeout.per_call < math.inf and (listener := STALL_LISTENER.get()):
            listener(
                f"Waiting for {timeout.label}: one call has taken {call_seconds:.0f} s "
                f"of the {timeout.per_call:g} s allowed"
            )


def _run_tracked(payload: bytes, path: str, directory: str, warm_up: Callable[[], None]) -> object:
    os.chdir(directory)
    warm_up()
    executors.freeze_startup_objects()
    executors.collect_garbage()
    function = pickle.loads(payload)
    tracker = OwnerTracker(path)
    with executors.limit_threads(), event.install_listener("numba:compiler_lock", tracker):
        return function(tracker)
