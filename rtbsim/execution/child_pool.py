"""Reusable child processes, each of which can be killed without affecting the others."""

import collections
import contextlib
import multiprocessing
from collections.abc import Callable, Iterator

import loky

from rtbsim.execution.executors import get_process_options, import_module

_idle_children: collections.deque[loky.ProcessPoolExecutor] = collections.deque()


@contextlib.contextmanager
def acquire_child() -> Iterator[loky.ProcessPoolExecutor]:
    """Yield an executor with one process, for exclusive use. It is killed if the block raises."""
    try:
        child = _idle_children.pop()
    except IndexError:
        # Dask's workers are daemons, which may not have children; this one ends with its parent.
        multiprocessing.current_process().daemon = False
        child = loky.ProcessPoolExecutor(1, **get_process_options())
    try:
        yield child
    except BaseException:
        child.shutdown(kill_workers=True)
        raise
    _idle_children.append(child)


def start_children(child_count: int, warm_up: Callable[[], None]) -> None:
    """Start children until `child_count` are idle, and call `warm_up` while they import it."""
    with contextlib.ExitStack() as stack:
        for _ in range(child_count):
            stack.enter_context(acquire_child()).submit(import_module, warm_up.__module__)
        warm_up()
