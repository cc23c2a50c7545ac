"""Submitting runs to a Dask cluster, and detecting that it cannot execute them."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING

from rtbsim.errors import InputError
from rtbsim.execution.executors import get_runtime_versions, run_remote_task
from rtbsim.execution.isolation import RunReport

if TYPE_CHECKING:
    import distributed

type Scheduler = str | distributed.Client | distributed.deploy.Cluster
"""A Dask scheduler's address, a cluster object or a Client."""

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 20


class Cluster:
    """A connection to a Dask scheduler through `client`."""

    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        self.address = client.scheduler.address
        self.executor = client.get_executor(pure=False)
        self._worker_deadline: float | None = None

    def submit_run[T](self, pickled_function: bytes, pickled_run: bytes) -> Future[RunReport[T]]:
        """Schedule one run."""
        self._check_connection()
        versions = get_runtime_versions()
        return self.executor.submit(run_remote_task, versions, pickled_function, pickled_run)

    def check_health(self) -> None:
        """Raise if the scheduler is lost, or has had no workers for `WORKER_TIMEOUT_SECONDS`."""
        self._check_connection()
        try:
            workers = self._client.nthreads(callback_timeout=CONNECT_TIMEOUT_SECONDS)
        except OSError as error:
            raise CancelledError from error
        if workers:
            self._worker_deadline = None
        elif self._worker_deadline is None:
            self._worker_deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
            logging.getLogger("rtbsim").warning(
                "The Dask scheduler at %s has no workers: waiting %g s for one.",
                self.address,
                WORKER_TIMEOUT_SECONDS,
            )
        elif time.monotonic() > self._worker_deadline:
            raise InputError(
                f"the Dask scheduler at {self.address} had no workers for "
                f"{WORKER_TIMEOUT_SECONDS:g} s: start one with `dask worker {self.address}`, or "
                "call client.wait_for_workers(1) before the study"
            )

    def _check_connection(self) -> None:
        if self._client.status != "running":
            raise CancelledError


@contextlib.contextmanager
def connect_cluster(scheduler: Scheduler) -> Iterator[Cluster]:
    """Connect to `scheduler`: an address, a cluster object, or a Client, which stays open."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError('a scheduler needs Dask: pip install "rtbsim[cluster]"') from None
    with contextlib.ExitStack() as stack:
        if isinstance(scheduler, Client):
            client = scheduler
        else:
            try:
                client = Client(scheduler, set_as_default=False, timeout=CONNECT_TIMEOUT_SECONDS)
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                raise InputError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
            stack.callback(_call_ignoring_disconnection, client.close)
        if client.status != "running":
            raise InputError(f"scheduler is a Dask Client whose status is {client.status!r}")
        cluster = Cluster(client)
        try:
            yield cluster
        except CancelledError as error:
            raise InputError(
                f"lost the Dask scheduler at {cluster.address}, or it cancelled the runs: restart "
                "it and repeat the study, which resumes if its runs were saved"
            ) from error
        except KilledWorker as error:
            raise InputError(
                f"Dask workers at {cluster.address} died repeatedly: a run crashes, or needs more "
                "memory than a worker has"
            ) from error
        finally:
            if client is scheduler and client.status == "running":
                _call_ignoring_disconnection(lambda: cluster.executor.shutdown(wait=False))


def _call_ignoring_disconnection(function: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        function()
