"""Mapping a function over tasks, with a choice of processes and with saved results."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import loky

from rtbsim._core.validation import validate_integer, validate_type
from rtbsim.errors import InputError
from rtbsim.execution import dispatch
from rtbsim.execution.cluster import Scheduler
from rtbsim.execution.isolation import Run
from rtbsim.execution.result_cache import RunCache
from rtbsim.execution.shared_state import TaskAnalyzer


@dataclass(frozen=True)
class TaskRunner:
    """Runs tasks in this process, on local workers or on a Dask cluster, with the same results.

    `rtbsim.studies.Runner` is the public subclass, and documents the fields.
    """

    workers: int | None = None
    scheduler: Scheduler | None = None
    folder: str | Path | None = None
    progress: Callable[[float], object] | None = None
    _reuse_counts: list[int] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.workers is not None:
            validate_integer("workers", self.workers, 1, 1024)
        if self.scheduler is not None:
            _validate_scheduler(self.scheduler, self.workers)
        if self.folder is not None:
            _validate_directory(self.folder)
        if self.progress is not None and not callable(self.progress):
            raise InputError(f"progress must be a function, not {self.progress!r:.60}")

    @classmethod
    def from_value(
        cls,
        runner: Self | None = None,
        workers: int | None = None,
        scheduler: Scheduler | None = None,
    ) -> Self:
        """Return the runner that a study's arguments select. The default uses this process."""
        validate_type("runner", runner, cls, optional=True)
        if workers is None and scheduler is None:
            return runner or cls(1)
        if runner is not None:
            raise InputError(
                "pass either a runner, or workers or a scheduler: runner was passed with "
                f"workers={workers}, scheduler={scheduler!r:.60}"
            )
        return cls(workers, scheduler)

    @property
    def reused_run_count(self) -> int:
        """The number of results that all calls of `map` have loaded from `folder`."""
        return sum(self._reuse_counts)

    def map[Task, T](self, function: Callable[[Task], T], tasks: Iterable[Task]) -> list[T]:
        """Return `function(task)` for each of `tasks`, in order.

        function: called once for each task. To be saved, its result must consist of frames,
            arrays, plain values, lists, tuples and dicts.
        tasks: the arguments. InputError is raised if a run modifies an object that others share.
        """
        return self._map_tasks(function, tasks, is_supervisor=False)

    def map_supervised[Task, T](
        self, function: Callable[[Task], T], tasks: Iterable[Task]
    ) -> list[T]:
        """Like `map`, for a thread-safe `function` that runs user code only by `run_supervised`.

        The supervised child processes are then the local workers, so that no process is started
        only to wait for another.
        """
        return self._map_tasks(function, tasks, is_supervisor=True)

    def _map_tasks[Task, T](
        self, function: Callable[[Task], T], tasks: Iterable[Task], is_supervisor: bool
    ) -> list[T]:
        runs = _create_runs(list(tasks), self.folder is not None, is_supervisor)
        cache = None if self.folder is None else RunCache(self.folder, function, runs)
        results = cache.load_results() if cache else {}
        self._reuse_counts.append(len(results))
        pending = {index: run for index, run in enumerate(runs) if index not in results}
        if self.progress and not pending:
            self.progress(1.0)
        with closing(self._execute_runs(function, pending, is_supervisor)) as reports:
            for index, report in reports:
                results[index] = report.result
                if cache:
                    cache.save_report(index, report)
                if self.progress:
                    self.progress(len(results) / len(runs))
        return [results[index] for index in range(len(runs))]

    @staticmethod
    def _warm_up() -> None:
        """Fill, while local workers start, any on-disk cache that each would otherwise fill."""

    def _execute_runs[Task, T](
        self, function: Callable[[Task], T], pending: dict[int, Run[Task]], is_supervisor: bool
    ) -> dispatch.Reports[T]:
        worker_count = min(int(self.workers or loky.cpu_count()), len(pending))
        if self.scheduler is not None and pending:
            return dispatch.run_on_cluster(function, pending, self.scheduler)
        if worker_count <= 1:
            return dispatch.run_in_process(function, pending)
        if is_supervisor:
            return dispatch.run_in_threads(function, pending, worker_count, self._warm_up)
        return dispatch.run_on_local_workers(function, pending, worker_count, self._warm_up)


def _validate_scheduler(scheduler: Scheduler, worker_count: int | None) -> None:
    if worker_count is not None:
        raise InputError(
            f"workers={worker_count} has no effect with a scheduler, which uses the workers of its "
            "cluster: omit one of them"
        )
    is_dask_object = hasattr(scheduler, "scheduler_info")
    if not (is_dask_object or (isinstance(scheduler, str) and scheduler)):
        raise InputError(
            f"scheduler must be an address, a Dask cluster or a Client, not {scheduler!r:.60}"
        )


def _validate_directory(directory: str | Path) -> None:
    if not isinstance(directory, str | os.PathLike) or directory == "":
        raise InputError(f"folder must be the path of a directory, not {directory!r:.60}")
    for path in (Path(directory), *Path(directory).parents):
        if path.is_file():
            raise InputError(f"folder must be the path of a directory, but {path} is a file")


def _create_runs[Task](
    tasks: list[Task], records_inputs: bool, is_supervisor: bool
) -> list[Run[Task]]:
    analyzer = TaskAnalyzer(tasks)
    return [
        Run(task, shared_objects if len(tasks) > 1 else None, seed, records_inputs, is_supervisor)
        for task, shared_objects, seed in zip(
            tasks, analyzer.shared_objects, analyzer.seeds, strict=True
        )
    ]
