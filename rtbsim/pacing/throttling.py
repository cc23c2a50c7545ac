"""Pacers that leave bids unchanged, and enter each auction with one probability."""

import math
from dataclasses import dataclass

import numpy as np

from rtbsim._core.jit import compile_loop
from rtbsim._core.validation import validate_float
from rtbsim.pacing.compiled import PACER_STATE, CompiledPacer, expose_state, must_stop_compiled
from rtbsim.pacing.records import create_record_type, get_remaining
from rtbsim.pacing.status import Control, Status

MIN_RATE = 1e-6

_THROTTLE_STATE = create_record_type(
    PACER_STATE,
    step=float,
    rate=float,
    # The status when the period or the budget last changed.
    period=int,
    budget=float,
    initial_spend=float,
    initial_share=float,
)


@compile_loop
def _update_unpaced(states: np.ndarray, statuses: np.ndarray, controls: np.ndarray) -> None:
    for index in range(len(states)):
        status = statuses[index]
        is_exhausted = not get_remaining(status) and status.time_left >= states[index].interval
        controls[index].multiplier = 1.0
        controls[index].throttle = 0.0 if is_exhausted else 1.0


@dataclass
class AsFastAsPossible(CompiledPacer):
    """The baseline: full bids until the budget is exhausted.

    interval: the time between checks of the budget.
    """

    state_type = PACER_STATE
    update_states = _update_unpaced


@compile_loop
def _update_throttle(states: np.ndarray, statuses: np.ndarray, controls: np.ndarray) -> None:
    for index in range(len(states)):
        state = states[index]
        status = statuses[index]
        control = controls[index]
        control.multiplier = 1.0
        if status.budget == math.inf:
            control.throttle = 1.0
            continue
        if must_stop_compiled(status, state.interval):
            control.throttle = 0.0
            continue
        if status.period != state.period or status.budget != state.budget:
            state.period = status.period
            state.budget = status.budget
            state.initial_spend = status.spend
            state.initial_share = status.share_done
        elif status.requests and state.initial_share < 1:
            budget = status.budget - state.initial_spend
            share = status.share_done - state.initial_share
            planned_spend = budget * share / (1 - state.initial_share)
            is_ahead = status.spend - state.initial_spend > planned_spend
            factor = 1 - state.step if is_ahead else 1 + state.step
            state.rate = min(max(state.rate * factor, MIN_RATE), 1.0)
        control.throttle = state.rate


@dataclass
class Throttle(CompiledPacer):
    """Enters each auction with a probability p (Agarwal et al., 2014).

    After a budget change the plan restarts from the spend so far. Otherwise a lower budget would
    stop delivery until the plan reached that spend.

    interval: the time between updates.
    step: p is multiplied by 1 − `step` if spend is above the plan, and otherwise by 1 + `step`.
    start: the initial p.
    """

    step: float = 0.1
    start: float = 0.1

    state_type = _THROTTLE_STATE
    update_states = _update_throttle
    rate = expose_state("rate")

    def _write_parameters(self, state: np.void) -> None:
        super()._write_parameters(state)
        state["step"] = validate_float("Throttle's step", self.step, 0, 0.99)
        rate = validate_float("Throttle's start", self.start, MIN_RATE, 1)
        if state["period"] < 0:
            state["rate"] = rate

    def _initialize_state(self, state: np.void) -> None:
        state["rate"] = self.start
        state["period"] = -1

    def _create_output(self, multiplier: float, throttle: float, status: Status) -> float | Control:
        return multiplier if status.budget == math.inf else Control(multiplier, throttle)
