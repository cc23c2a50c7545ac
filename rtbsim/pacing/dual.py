"""Dual descent on the budget constraint, and on a cost limit."""

import math
from dataclasses import dataclass

import numpy as np

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.validation import validate_choice, validate_float
from rtbsim.errors import InputError
from rtbsim.pacing.compiled import expose_state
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
from rtbsim.pacing.cost_limit import observe_outcomes
from rtbsim.pacing.records import create_record_type

_MAX_LEARNING_RATE = 0.3
_MIN_DUAL = 1e-3
_GAP_SCALE_DECAY = 0.95

DUAL_STATE = create_record_type(CONTROLLER_STATE, step=float)
_RETURN_ON_SPEND_STATE = create_record_type(
    DUAL_STATE,
    is_joint=int,
    limit_step=float,
    limit_dual=float,
    budget_dual=float,
    # The numerator and denominator of the mean spend that normalises the limit's gap.
    gap_scale_sum=float,
    gap_scale_count=float,
)


@compile_inline
def compute_dual_factor(step: float, status: np.record, error: float) -> float:
    """Return exp(η × `error`). η = `step` / √(updates left) minimises dual descent's regret."""
    share_left = 1 - status.share_done + status.share_last
    learning_rate = 0.0
    if share_left > 0:
        learning_rate = min(step * math.sqrt(status.share_last / share_left), _MAX_LEARNING_RATE)
    return math.exp(max(learning_rate * error, -1.0))


@compile_loop
def _update_dual(states: np.ndarray, statuses: np.ndarray, controls: np.ndarray) -> None:
    for index in range(len(states)):
        state = states[index]
        status = statuses[index]
        multiplier = select_multiplier(state, status)
        if multiplier == APPLY_RULE:
            factor = compute_dual_factor(state.step, status, compute_spend_error(status))
            multiplier = limit_after_spend_spike(state, status, state.multiplier * factor)
        apply_multiplier(state, status, limit_by_goal(state, status, multiplier), controls[index])


@dataclass
class Dual(Controller):
    """Bids value / (1 + μ), and adjusts μ by the gap between planned and actual spend.

    This is the multiplicative form of Balseiro and Gur (2019): 1 + μ ← (1 + μ)·exp(−η(ρ − z)/ρ),
    where z is the interval's cost and ρ its share of the remaining budget. The gap is relative, so
    one `step` suits any currency and volume. Assumes second prices.

    interval: the time between updates.
    step: sets the learning rate, η = `step` / √(updates left).
    goal: the objective and the cost limit.
    """

    step: float = 0.6

    state_type = DUAL_STATE
    update_states = _update_dual

    def _write_parameters(self, state: np.void) -> None:
        super()._write_parameters(state)
        state["step"] = validate_float(f"{type(self).__name__}'s step", self.step, 0, 100)


@compile_inline
def _update_limit_dual(state: np.record, status: np.record) -> None:
    allowed_spend = state.limit.allowed_per_click * status.predicted_clicks
    if allowed_spend or status.cost:
        scale = max(allowed_spend, status.cost)
        state.gap_scale_sum = _GAP_SCALE_DECAY * state.gap_scale_sum + scale
        state.gap_scale_count = _GAP_SCALE_DECAY * state.gap_scale_count + 1
        gap = (allowed_spend - status.cost) * state.gap_scale_count / state.gap_scale_sum
        dual = state.limit_dual / compute_dual_factor(state.limit_step, status, gap)
        state.limit_dual = min(max(dual, _MIN_DUAL), 1e3)


@compile_loop
def _update_return_on_spend(states: np.ndarray, statuses: np.ndarray, controls: np.ndarray) -> None:
    for index in range(len(states)):
        state = states[index]
        status = statuses[index]
        unit = 1.0  # the multiplier that bids the limit for a click
        max_multiplier = math.inf
        if state.limit.limited:
            observe_outcomes(state.limit, status)
            _update_limit_dual(state, status)
            if status.click_value:
                unit = state.limit.allowed_per_click / status.click_value
            max_multiplier = unit * (1 + state.limit_dual) / state.limit_dual
        multiplier = select_multiplier(state, status)
        if multiplier == APPLY_RULE:
            factor = compute_dual_factor(state.step, status, compute_spend_error(status))
            multiplier = state.multiplier * factor
            if state.limit.limited:
                limit_dual = state.limit_dual if state.is_joint else 0.0
                numerator = unit * (1 + limit_dual)
                dual = state.budget_dual or max(numerator / state.multiplier - limit_dual, 0.1)
                state.budget_dual = min(max(dual / factor, _MIN_DUAL), 1e9)
                multiplier = numerator / (limit_dual + state.budget_dual)
            multiplier = limit_after_spend_spike(state, status, multiplier)
        apply_multiplier(state, status, min(multiplier, max_multiplier), controls[index])


@dataclass
class ReturnOnSpend(Dual):
    """Two dual variables: μ for the budget and λ for the goal's limit (Feng 2023; Balseiro 2023).

    With g the spend that the wins allow and z their cost, λ ← λ·exp(−α(g − z)) and
    μ ← μ·exp(−η(ρ − z)), with each gap relative to its mean scale. Without a limit λ is 0, which
    equals `Dual`. Assumes second prices.

    interval, step, goal: as in `Dual`.
    coupling: the bid per click is the limit times (1 + λ)/(λ + μ) if "joint", or times
        min((1 + λ)/λ, 1/μ) if "min".
    limit_step: sets α, as `step` sets η.
    """

    coupling: str = "joint"
    limit_step: float = 3.0

    state_type = _RETURN_ON_SPEND_STATE
    update_states = _update_return_on_spend
    limit_dual = expose_state("limit_dual")
    budget_dual = expose_state("budget_dual")

    def _write_parameters(self, state: np.void) -> None:
        super()._write_parameters(state)
        validate_choice("ReturnOnSpend's coupling", self.coupling, "joint", "min")
        state["is_joint"] = self.coupling == "joint"
        state["limit_step"] = validate_float("ReturnOnSpend's limit_step", self.limit_step, 0, 100)
        for name, value, default in (
            ("coupling", self.coupling, ReturnOnSpend.coupling),
            ("limit_step", self.limit_step, ReturnOnSpend.limit_step),
        ):
            if not self.goal.limited and value != default:
                raise InputError(
                    f"ReturnOnSpend's {name}={value!r} has no effect without a cost limit: "
                    "pass goal=Goal(...) with cpc, cpa or ros"
                )

    def _initialize_state(self, state: np.void) -> None:
        super()._initialize_state(state)
        state["limit_dual"] = 1.0
