"""Running agents' code under the watchdog."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping

from rtbsim.execution.watchdog import ENGINE, OwnerTracker, Timeout, run_supervised
from rtbsim.simulation.user_code import CALL_TIMER
from rtbsim.studies.warmup import compile_engine

_LAZILY_IMPORTED_MODULES = ("scipy.optimize", "scipy.special", "scipy.sparse")


def run_agent_code[T](
    function: Callable[[OwnerTracker], T], timeouts: Mapping[int, Timeout], has_time_limit: bool
) -> T:
    """Return `function(tracker)` from a child process that has loaded the engine.

    has_time_limit: whether `timeouts` are short enough for an import to count against an agent.
    """
    return run_supervised(function, timeouts, _load_libraries if has_time_limit else compile_engine)


@contextlib.contextmanager
def time_bidders(tracker: OwnerTracker, owners: Mapping[str, int]) -> Iterator[None]:
    """In runs that start in this block, attribute each bidder's calls to its entry in `owners`."""
    with CALL_TIMER.set(lambda name: tracker.attribute_to(owners.get(name or "", ENGINE))):
        yield


def _load_libraries() -> None:
    for name in _LAZILY_IMPORTED_MODULES:
        importlib.import_module(name)
    compile_engine()
