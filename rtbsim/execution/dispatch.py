"""Executing pending runs in this process, in threads, on local workers or on a cluster.

Each function yields (index, report) as runs finish.
"""

import contextvars
import functools
import itertools
import threading
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from types import ModuleType

from rtbsim.errors import InputError
from rtbsim.execution import executors
from rtbsim.execution.child_pool import start_children
from rtbsim.execution.cluster import Scheduler, connect_cluster
from rtbsim.execution.isolation import ProcessContext, Run, RunReport
from rtbsim.execution.pickling import pickle_by_value
from rtbsim.execution.user_modules import list_user_modules
from rtbsim.execution.watchdog import CANCEL_EVENT

type Reports[T] = Generator[tuple[int, RunReport[T]]]

_MAX_ATTEMPTS = 3
_QUEUED_RUNS_PER_WORKER = 3
_CLUSTER_QUEUE_SIZE = 2000
_POLL_SECONDS = 1.0


def run_in_process[Task, T](
    function: Callable[[Task], T], pending: dict[int, Run[Task]]
) -> Reports[T]:
    """Execute the runs in order, in this thread."""
    for index, run in pending.items():
        if not run.is_supervisor:
            executors.collect_garbage()
        with executors.limit_threads():
            report = run.execute_task(function)
        yield index, report


def run_in_threads[Task, T](
    function: Callable[[Task], T],
    pending: dict[int, Run[Task]],
    thread_count: int,
    warm_up: Callable[[], None],
) -> Reports[T]:
    """Execute supervisor runs. Each thread only waits for a child process, which does the work."""
    start_children(thread_count, warm_up)
    pool = ThreadPoolExecutor(thread_count, "supervisor")
    cancel_event = threading.Event()

    def submit_run(run: Run[Task]) -> Future[RunReport[T]]:
        with CANCEL_EVENT.set(cancel_event):
            return pool.submit(contextvars.copy_context().run, run.execute_task, function)

    try:
        yield from _collect_reports(submit_run, pending, _QUEUED_RUNS_PER_WORKER * thread_count)
    finally:
        cancel_event.set()
        pool.shutdown(cancel_futures=True)


def run_on_local_workers[Task, T](
    function: Callable[[Task], T],
    pending: dict[int, Run[Task]],
    worker_count: int,
    warm_up: Callable[[], None],
) -> Reports[T]:
    """Execute the runs in worker processes. If one dies, all restart and repeat their runs."""
    context = ProcessContext.from_process()
    for _ in range(_MAX_ATTEMPTS):
        try:
            with executors.start_local_workers(worker_count, warm_up) as pool:
                submit = functools.partial(pool.submit, executors.run_local_task, context)
                queue_size = _QUEUED_RUNS_PER_WORKER * worker_count
                yield from _collect_reports(_bind_function(submit, function), pending, queue_size)
            return
        except BrokenExecutor as error:
            cause = error
    raise InputError(
        f"a worker died {_MAX_ATTEMPTS} times: a run crashes, or memory is insufficient for "
        f"workers={worker_count}"
    ) from cause


def run_on_cluster[Task, T](
    function: Callable[[Task], T], pending: dict[int, Run[Task]], scheduler: Scheduler
) -> Reports[T]:
    """Execute the runs on the workers of a Dask `scheduler`."""
    with connect_cluster(scheduler) as cluster:
        submit_run = _bind_function(cluster.submit_run, function)
        yield from _collect_reports(submit_run, pending, _CLUSTER_QUEUE_SIZE, cluster.check_health)


def _collect_reports[Task, T](
    submit_run: Callable[[Run[Task]], Future[RunReport[T]]],
    pending: dict[int, Run[Task]],
    queue_size: int,
    check_health: Callable[[], None] = lambda: None,
) -> Reports[T]:
    """Keep `queue_size` runs submitted, and remove each from `pending` when it finishes."""
    waiting = iter(list(pending))
    running: dict[Future[RunReport[T]], int] = {}
    while pending:
        for index in itertools.islice(waiting, queue_size - len(running)):
            running[submit_run(pending[index])] = index
        done = wait(running, _POLL_SECONDS, FIRST_COMPLETED).done
        if not done:
            check_health()
        # Successful runs first, so that they are saved before an error is raised.
        for future in sorted(done, key=_has_failed):
            report = future.result()
            index = running.pop(future)
            del pending[index]
            yield index, report


def _has_failed[T](future: Future[T]) -> bool:
    return future.cancelled() or future.exception() is not None


def _bind_function[Task, T](
    submit_pickles: Callable[[bytes, bytes], Future[RunReport[T]]], function: Callable[[Task], T]
) -> Callable[[Run[Task]], Future[RunReport[T]]]:
    """Return a function that submits a pickled run together with `function`, pickled once."""
    modules = list_user_modules()
    pickled_function = _pickle_for_worker(function, modules)
    return lambda run: submit_pickles(pickled_function, _pickle_for_worker(run, modules))


def _pickle_for_worker(value: object, modules: list[ModuleType]) -> bytes:
    try:
        return pickle_by_value(value, modules)
    except Exception as error:
        raise InputError(f"the task cannot be sent to workers ({error}): use workers=1") from error
