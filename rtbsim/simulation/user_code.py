"""Calls user-supplied code, validates its results and attributes its errors."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import simpy

from rtbsim._core.numerics import copy_if_in_range
from rtbsim.errors import BidderError, InputError

CALL_TIMER: ContextVar[Callable[[str | None], AbstractContextManager[object]] | None] = ContextVar(
    "call_timer", default=None
)
"""If set when a run starts, it is entered with a bidder's name around each call of its code."""


class UserCodeInvoker:
    """Calls the components of the bidder `bidder_name`, or of the exchange if that is None."""

    def __init__(self, env: simpy.Environment, bidder_name: str | None) -> None:
        self._env = env
        self._bidder_name = bidder_name
        self._timer = CALL_TIMER.get()

    def wrap_with_timer[*Args, R](self, function: Callable[[*Args], R]) -> Callable[[*Args], R]:
        """Return `function`, wrapped in the run's `CALL_TIMER` if one is set."""
        if (timer := self._timer) is None:
            return function

        def call_with_timer(*arguments: *Args) -> R:
            with timer(self._bidder_name):
                return function(*arguments)

        return call_with_timer

    def create_error(self, problem: str, time: float | None = None) -> InputError:
        """Return an error that names the owner, `problem` and `time` (by default, now)."""
        time = self._env.now if time is None else float(time)
        if self._bidder_name is None:
            return InputError(f"the exchange at {time:.10g} s: {problem}")
        return BidderError(self._bidder_name, time, problem)

    def call[*Args, R](
        self, component_name: str, function: Callable[[*Args], R], *arguments: *Args
    ) -> R:
        """Return `function(*arguments)`. An exception is re-raised with `component_name`."""
        try:
            return (self.wrap_with_timer(function) if self._timer else function)(*arguments)
        except (Exception, SystemExit) as error:
            verb = "failed" if isinstance(error, InputError) else f"raised {type(error).__name__}"
            raise self.create_error(f"its {component_name} {verb}: {error}") from error

    def convert_to_numbers(
        self, component_name: str, result: object, times: np.ndarray
    ) -> np.ndarray:
        """Return `result`, one number or one for each of the request `times`, as an array."""
        try:
            values = np.asarray(result, float, "C")
        except TypeError, ValueError, RuntimeError:
            values = None
        if values is None or result is None:
            problem = f"its {component_name} returned {result!r:.60}, not numbers"
            raise self.create_error(problem, times[0])
        if not values.ndim:
            values = np.full(len(times), values)
        elif values.shape != times.shape:
            problem = f"returned shape {values.shape} for {len(times)} requests"
            raise self.create_error(f"its {component_name} {problem}", times[0])
        return values

    def validate_numbers(
        self,
        component_name: str,
        result: object,
        times: np.ndarray,
        maximum: float,
        output: np.ndarray | None = None,
    ) -> np.ndarray:
        """Copy `result` to `output`, or to a new array, and return that.

        `result` must be one number from 0 to `maximum`, or one for each of the request `times`.
        """
        values = self.convert_to_numbers(component_name, result, times)
        output = np.empty(len(times)) if output is None else output
        if not copy_if_in_range(values, maximum, output):
            index = ((values >= 0) & (values <= maximum)).argmin()
            valid_range = "from 0 to 1" if maximum == 1 else "finite and not negative"
            problem = f"its {component_name} returned {values[index]}: it must be {valid_range}"
            raise self.create_error(problem, times[index])
        return output
