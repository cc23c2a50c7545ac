"""Feedback control of spend, eCPC or win rate."""

import math
from dataclasses import dataclass

import numpy as np

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.validation import validate_choice, validate_float
from rtbsim.errors import InputError
from rtbsim.pacing.controller import (
    APPLY_RULE,
    CONTROLLER_STATE,
    Controller,
    apply_multiplier,
    compute_spend_error,
    limit_after_spend_spike,
    limit_by_goal,
    select_multiplier,
)
from rtbsim.pacing.cost_limit import COST_LIMIT_STATE, observe_outcomes, write_goal
from rtbsim.pacing.goal import Goal
from rtbsim.pacing.records import create_record_type
from rtbsim.units import Duration

_MIN_ERROR = -10.0
_MAX_ECPC_ERROR = 3.0

_PID_STATE = create_record_type(
    CONTROLLER_STATE,
    target=float,  # 0 with on="spend"
    is_on_win_rate=int,
    kp=float,
    ki=float,
    kd=float,
    low=float,
    high=float,
    last_error=float,
    second_last_error=float,
    # With on="ecpc": the target as a cost limit, and the mean spend that it allows an interval.
    ecpc_limit=COST_LIMIT_STATE,
    mean_allowed_spend=float,
)


@compile_inline
def _apply_pid_step(state: np.record, error: float) -> float:
    """Return the multiplier after one step of the velocity form of PID control."""
    error = max(error, _MIN_ERROR)
    increment = (
        state.kp * (error - state.last_error)
        + state.ki * error
        + state.kd * (error - 2 * state.last_error + state.second_last_error)
    )
    state.second_last_error = state.last_error
    state.last_error = error
    return math.exp(min(max(math.log(state.multiplier) + increment, state.low), state.high))


@compile_inline
def _track_target(state: np.record, status: np.record) -> float:
    """Return the multiplier that moves the eCPC or the win rate towards `state.target`."""
    observe_outcomes(state.ecpc_limit, status)
    if state.is_stopped or not status.bids:
        return state.multiplier
    if state.is_on_win_rate:
        return _apply_pid_step(state, 1 - status.wins / status.bids / state.target)
    allowed_spend = state.ecpc_limit.allowed_per_click * status.predicted_clicks
    weight = 0.05 if state.mean_allowed_spend else 1.0
    state.mean_allowed_spend += weight * (allowed_spend - state.mean_allowed_spend)
    error = 1.0
    if state.mean_allowed_spend:
        error = min((allowed_spend - status.cost) / state.mean_allowed_spend, _MAX_ECPC_ERROR)
    return _apply_pid_step(state, error)


@compile_loop
def _update_pid(states: np.ndarray, statuses: np.ndarray, controls: np.ndarray) -> None:
    for index in range(len(states)):
        state = states[index]
        status = statuses[index]
        if state.target:
            multiplier = _track_target(state, status)
        else:
            multiplier = select_multiplier(state, status)
            if multiplier == APPLY_RULE:
                multiplier = _apply_pid_step(state, compute_spend_error(status))
                multiplier = limit_after_spend_spike(state, status, multiplier)
            multiplier = max(multiplier, math.exp(state.low))
        apply_multiplier(state, status, limit_by_goal(state, status, multiplier), controls[index])


@dataclass
class PID(Controller):
    """Multiplies bids by exp(u), where u is the output of a PID controller (Zhang et al., 2016).

    The error is the last interval's, relative to its reference, so the gains suit any currency.
    u is updated by increments and then clipped, which prevents integral windup.

    interval: the time between updates.
    on: "spend" follows the plan, up to the goal's maximum multiplier. "ecpc" and "win_rate" hold
        that metric at `target`, and rely on the budget's enforcement.
    target: the reference for "ecpc" or "win_rate".
    kp, ki, kd: the proportional, integral and derivative gains.
    low, high: the bounds of u. At the paper's `low` of −2, a small budget is spent far too fast.
    goal: the objective and the cost limit.
    """

    interval: Duration = "1min"
    on: str = "spend"
    target: float | None = None
    kp: float = 0.02
    ki: float = 0.015
    kd: float = 0.0
    low: float = -6.0
    high: float = 5.0

    state_type = _PID_STATE
    update_states = _update_pid

    def _write_parameters(self, state: np.void) -> None:
        super()._write_parameters(state)
        validate_choice("PID's on", self.on, "spend", "ecpc", "win_rate")
        state["is_on_win_rate"] = self.on == "win_rate"
        for name, gain in (("kp", self.kp), ("ki", self.ki), ("kd", self.kd)):
            state[name] = validate_float(f"PID's {name}", gain, 0, 100)
        state["low"] = validate_float("PID's low", self.low, -20, 20)
        state["high"] = validate_float("PID's high", self.high, self.low, 20)
        if self.target is None:
            if self.on != "spend":
                raise InputError(f"a PID with on={self.on!r} needs a target")
            return
        if self.on == "spend":
            raise InputError(f"target={self.target!r} has no effect on a PID with on='spend'")
        max_target = 1 if self.on == "win_rate" else math.inf
        state["target"] = validate_float("PID's target", self.target, 1e-12, max_target)
        if self.goal.maximise != "profit" and not self.goal.limited:
            raise InputError(
                f"goal={self.goal!r} has no effect on a PID with on={self.on!r}, which holds "
                f"target={self.target:g}: remove the goal"
            )
        state["max_multiplier"] = math.exp(self.high)
        write_goal(state["ecpc_limit"], Goal(cpc=self.target))
