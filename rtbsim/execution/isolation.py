"""Executing one run so that its result is the same in every process."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rtbsim.execution.input_tracking import Inputs, get_current_inputs, record_inputs
from rtbsim.execution.shared_state import protect_state
from rtbsim.execution.user_modules import get_module_file, is_user_file

_delegated_seed: ContextVar[int] = ContextVar("delegated_seed", default=0)


class RunReport[T](NamedTuple):
    """A run's result, and its inputs if they were recorded."""

    result: T
    inputs: Inputs | None


@dataclass(frozen=True)
class Run[Task]:
    """One task of `Runner.map`.

    shared_objects: the objects of `task` that other tasks also reference. None if it is the only
        task, and may therefore modify anything.
    seed: for the global generators of `random`, NumPy and torch.
    records_inputs: whether to record the files and environment variables that it reads.
    is_supervisor: whether it runs user code only in a child process, through `delegate_run`. It
        then leaves this process's state alone, and may share the process with other runs.
    """

    task: Task
    shared_objects: Sequence[object] | None
    seed: int
    records_inputs: bool
    is_supervisor: bool

    def execute_task[T](self, function: Callable[[Task], T]) -> RunReport[T]:
        """Call `function(task)`. Raises InputError if that modifies what other runs share."""
        call = functools.partial(function, self.task)
        if self.is_supervisor:
            with _delegated_seed.set(self.seed):
                return _call_and_report(call, self.records_inputs)
        is_only_run = self.shared_objects is None
        protected = [function, self.task if is_only_run else self.shared_objects]
        with (
            _seed_global_generators(self.seed),
            protect_state(protected, allow_changes=is_only_run),
        ):
            return _call_and_report(call, self.records_inputs)


def _call_and_report[T](function: Callable[[], T], records_inputs: bool) -> RunReport[T]:
    return RunReport(*record_inputs(function)) if records_inputs else RunReport(function(), None)


@contextlib.contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class ProcessContext:
    """What a child process inherits when it starts. A reused child needs the current values."""

    directory: str
    search_path: list[str]
    variables: dict[str, str]

    @classmethod
    def from_process(cls) -> ProcessContext:
        """Return the context of this process."""
        return cls(os.getcwd(), list(sys.path), dict(os.environ))

    def apply_to_process(self) -> None:
        """Adopt the context, except for this process's limits on threads."""
        os.chdir(self.directory)
        sys.path[:] = self.search_path
        for name in os.environ.keys() | self.variables.keys():
            if name.endswith("_THREADS"):
                continue
            if name in self.variables:
                os.environ[name] = self.variables[name]
            else:
                del os.environ[name]


@contextlib.contextmanager
def unload_user_modules() -> Iterator[None]:
    """Unload the user's modules that the block imports: their files may change before the next."""
    loaded_names = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - loaded_names:
            if is_user_file(get_module_file(sys.modules.get(name))):
                del sys.modules[name]


def delegate_run[T](function: Callable[..., T]) -> Callable[..., RunReport[T]]:
    """Wrap `function`, a part of the current run, for a child process to call.

    Pass what the child returns to `accept_report`, so that the run's inputs include the child's.
    """
    records_inputs = get_current_inputs() is not None
    context = ProcessContext.from_process()
    seed = _delegated_seed.get()
    return functools.partial(_execute_delegated, function, context, seed, records_inputs)


def _execute_delegated[T](
    function: Callable[..., T],
    context: ProcessContext,
    seed: int,
    records_inputs: bool,
    *arguments: object,
) -> RunReport[T]:
    context.apply_to_process()
    with unload_user_modules(), _seed_global_generators(seed):
        return _call_and_report(functools.partial(function, *arguments), records_inputs)


def accept_report[T](report: RunReport[T]) -> T:
    """Add the inputs in `report` to those of the current run, and return its result."""
    if report.inputs and (inputs := get_current_inputs()):
        inputs.merge_from(report.inputs)
    return report.result
