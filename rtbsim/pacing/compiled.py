"""The base class of pacers whose rule is a compiled loop over state records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from rtbsim._core.jit import Kernel, compile_inline
from rtbsim.errors import InputError
from rtbsim.pacing.records import CONTROL_RECORD, STATUS_RECORD, create_record_type, write_status
from rtbsim.pacing.status import Control, Status
from rtbsim.units import Duration, parse_duration

PACER_STATE = create_record_type(interval=float)
_EXHAUSTED_FRACTION = 1e-4
"""A remainder under this fraction of the budget counts as 0: bids capped at it win nothing."""


def must_stop(status: Status, interval: float) -> bool:
    """Return whether the budget or the plan of the next `interval` is 0, within one horizon."""
    is_exhausted = status.spend >= status.budget * (1 - _EXHAUSTED_FRACTION)
    is_plan_empty = status.share_next <= 0 and status.budget < math.inf
    return (is_exhausted or is_plan_empty) and status.time_left >= interval


must_stop_compiled = compile_inline(must_stop)


def expose_state(name: str) -> property:
    """Return a property for the field `name` of a `CompiledPacer`'s state record."""

    def get_field(pacer: CompiledPacer) -> float:
        return float(pacer._states[name][0])

    def set_field(pacer: CompiledPacer, value: float) -> None:
        pacer._states[name] = value

    return property(get_field, set_field)


@dataclass
class CompiledPacer:
    """A pacer whose parameters and state are one record, which `update_states` advances.

    `update` runs that kernel on the pacer's own record. A market runs the same kernel once for
    all pacers that wake together, on the array that `share_states` returns.
    """

    interval: Duration = "1min"

    state_type: ClassVar[np.dtype]
    update_states: ClassVar[Kernel]
    """`update_states(states, statuses, controls)` takes three record arrays of equal length."""

    def __post_init__(self) -> None:
        self._states = np.zeros(1, self.state_type)
        self._write_parameters(self._states[0])
        self._initialize_state(self._states[0])

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and "_states" in vars(self):
            self._write_parameters(self._states[0])

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _states=self._states.copy())
        return duplicate

    def _write_parameters(self, state: np.void) -> None:
        """Validate the parameters, and store them in `state`."""
        label = f"{type(self).__name__}'s interval"
        state["interval"] = parse_duration(label, self.interval, zero=False)

    def _initialize_state(self, state: np.void) -> None:
        """Set the variables of `state` that do not start at 0."""

    @property
    def corrects_status(self) -> bool:
        """Whether the next status needs `correct_status`. Once False, it stays False."""
        return False

    def correct_status(self, status: Status) -> Status:
        """Return the status that the kernel receives in place of `status`."""
        return status

    def update(self, status: Status) -> float | Control:
        """Return the multiplier, or a `Control`, for the interval that starts at `status`."""
        statuses = np.empty(1, STATUS_RECORD)
        controls = np.empty(1, CONTROL_RECORD)
        write_status(statuses, 0, self.correct_status(status))
        type(self).update_states(self._states, statuses, controls)
        multiplier, throttle = controls.item()
        self.validate_multiplier(multiplier, status)
        return self._create_output(multiplier, throttle, status)

    def _create_output(self, multiplier: float, throttle: float, status: Status) -> float | Control:
        return multiplier if throttle == 1 else Control(multiplier, throttle)

    def validate_multiplier(self, multiplier: float, status: Status) -> None:
        """Raise an `InputError` if the kernel returned NaN as `multiplier` for `status`."""
        if math.isnan(multiplier):
            raise InputError(f"{self!r} computed multiplier=nan from {status}")


def get_update_kernel(pacer: object) -> Kernel | None:
    """Return the kernel that can replace calls of `pacer.update`, or None if there is none."""
    if not isinstance(pacer, CompiledPacer) or "update" in vars(pacer):
        return None
    return type(pacer).update_states if type(pacer).update is CompiledPacer.update else None


def share_states(pacers: Sequence[CompiledPacer]) -> np.ndarray:
    """Move the state records of `pacers`, which have one `state_type`, into the returned array."""
    buffer = bytearray().join(pacer._states.tobytes() for pacer in pacers)
    states = np.frombuffer(buffer, pacers[0].state_type)
    for index, pacer in enumerate(pacers):
        pacer._states = states[index : index + 1]
    return states
