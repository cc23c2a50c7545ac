"""Starting local worker processes, and executing a run on a worker with a single thread."""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import loky
from threadpoolctl import ThreadpoolController

from rtbsim.errors import InputError
from rtbsim.execution.cache_key import compute_source_digest
from rtbsim.execution.isolation import ProcessContext, RunReport, unload_user_modules

_THREAD_LIMIT_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",  # Accelerate on macOS, which threadpoolctl cannot limit
}
# loky restarts a worker whose memory grows by this many bytes. numba or torch exceeds its default.
_MEMORY_LIMIT_VARIABLES = {"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}
_IDLE_TIMEOUT_SECONDS = 60
_COLLECTION_INTERVAL_SECONDS = 3.0
_last_collection_time = time.monotonic()


def limit_threads() -> contextlib.AbstractContextManager[object]:
    """Limit numerical libraries to one thread, since their sums depend on the thread count.

    The limit applies immediately. Exiting the returned context restores the previous limits.
    """
    importlib.import_module("scipy.linalg")  # its own BLAS can be limited only once it is loaded
    return _get_thread_controller("torch" in sys.modules).limit(limits=1)


@functools.cache
def _get_thread_controller(is_torch_loaded: bool) -> ThreadpoolController:
    return ThreadpoolController()


def collect_garbage() -> None:
    """Collect at intervals: finished runs are reference cycles that hold large arrays."""
    global _last_collection_time
    if time.monotonic() - _last_collection_time > _COLLECTION_INTERVAL_SECONDS:
        gc.collect()
        _last_collection_time = time.monotonic()


@functools.cache
def freeze_startup_objects() -> None:
    """Exclude the libraries' objects from garbage collections, whose time they would dominate.

    Only the first call has an effect. It is for rtbsim's own worker processes.
    """
    gc.collect()
    gc.freeze()


@functools.cache
def get_runtime_versions() -> dict[str, str]:
    """Return the versions that must be equal on every worker for results to be equal."""
    libraries = ("numba", "numpy", "polars", "scipy", "torch")
    return {
        "Python": "{}.{}".format(*sys.version_info),
        "rtbsim": compute_source_digest()[:12],
        **{name: importlib.metadata.version(name).partition("+")[0] for name in libraries},
    }


def run_local_task(
    context: ProcessContext, pickled_function: bytes, pickled_run: bytes
) -> RunReport[object]:
    """Execute a run on a local worker, in the current `context` of its parent."""
    context.apply_to_process()
    report = _run_task(pickled_function, pickled_run)
    freeze_startup_objects()
    return report


def run_remote_task(
    expected_versions: dict[str, str], pickled_function: bytes, pickled_run: bytes
) -> RunReport[object]:
    """Execute a run on a Dask worker, if that has the `expected_versions`."""
    for name, version in get_runtime_versions().items():
        if version != expected_versions[name]:
            raise InputError(
                f"a worker has another version of {name} ({version}, not "
                f"{expected_versions[name]}): install the same everywhere"
            )
    return _run_task(pickled_function, pickled_run)


def _run_task(pickled_function: bytes, pickled_run: bytes) -> RunReport[object]:
    with unload_user_modules():
        function = pickle.loads(pickled_function)
        run = pickle.loads(pickled_run)
        collect_garbage()
        limit_threads()
        return run.execute_task(function)


def get_process_options() -> dict[str, Any]:
    """Return loky's options for a worker that has one thread and exits with its parent."""
    return {
        "timeout": _IDLE_TIMEOUT_SECONDS,
        "env": _THREAD_LIMIT_VARIABLES | _MEMORY_LIMIT_VARIABLES,
        "initializer": _initialize_worker,
        "initargs": (os.getpid(),),
    }


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _initialize_worker(parent_pid: int) -> None:
    # On Ctrl-C the parent stops its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def import_module(name: str) -> None:
    """Import the module `name` on a worker. It is not returned, since modules do not pickle."""
    importlib.import_module(name)


@contextlib.contextmanager
def start_local_workers(
    worker_count: int, warm_up: Callable[[], None]
) -> Iterator[loky.ProcessPoolExecutor]:
    """Yield a pool of spawned processes, which later calls reuse. A script needs no main guard.

    warm_up: called in this process while the workers start and import its module.
    """
    pool = loky.get_reusable_executor(worker_count, **get_process_options())
    try:
        pool.submit(import_module, warm_up.__module__)
        warm_up()
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
