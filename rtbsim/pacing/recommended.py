"""The recommended pacer."""

import math
from dataclasses import dataclass

import numpy as np

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.validation import validate_float
from rtbsim.pacing.controller import (
    APPLY_RULE,
    CONTROLLER_STATE,
    Controller,
    apply_multiplier,
    limit_after_spend_spike,
    limit_by_goal,
    select_multiplier,
)
from rtbsim.pacing.records import create_record_type, get_remaining
from rtbsim.pacing.spend_estimator import SpendEstimator
from rtbsim.pacing.status import Status
from rtbsim.pacing.volume_forecast import VOLUME_STATE, forecast_requests, observe_volume
from rtbsim.units import Duration

_MAX_ELASTICITY = 2.0
"""Paced rivals offset much of a change, and an overestimated elasticity slows convergence."""
_DISPERSION = 2.0
"""Prices vary, so spend has about this multiple of the variance of a Poisson count of wins."""
_ELASTICITY_ERROR = 1.0
"""The standard error of the elasticity, which sets the variance that a multiplier change adds."""
_CHANGE_Z_SCORE = 3.0
_TOTALS_DECAY = 0.98

_RECOMMENDED_STATE = create_record_type(
    CONTROLLER_STATE,
    drift=float,
    gain=float,
    volume=VOLUME_STATE,
    is_billed_per_click=int,
    consecutive_cost_count=int,  # of intervals with a cost
    # Exponentially decayed totals, divided by the multiplier where they are amounts.
    unit_cost_sum=float,
    unit_bid_sum=float,
    billed_event_count=float,
    # The filter: the cost per request at `filter_multiplier`, and its gamma posterior's shape.
    cost_per_request=float,
    filter_multiplier=float,
    posterior_shape=float,
    # Change detection: the decayed sum of the filter's residuals, and its variance.
    residual_sum=float,
    residual_variance=float,
)


@compile_inline
def _update_cost_filter(state: np.record, status: np.record, elasticity: float) -> None:
    log_change = math.log(state.multiplier / state.filter_multiplier)
    predicted_cost = state.cost_per_request * math.exp(elasticity * log_change)
    state.cost_per_request = predicted_cost or status.cost / status.requests or 1e-300
    state.filter_multiplier = state.multiplier
    event_cost = _DISPERSION * state.multiplier * state.unit_cost_sum / state.billed_event_count
    observed = status.cost / event_cost
    expected = state.cost_per_request * status.requests / event_cost

    decay = math.exp(-max(min(expected, 30.0) / 60, 0.01))
    state.residual_sum = decay * state.residual_sum + observed - expected
    state.residual_variance = decay * decay * state.residual_variance + (observed + expected) / 2
    variance = 1 / state.posterior_shape + state.drift * status.share_last
    variance += (_ELASTICITY_ERROR * log_change) ** 2
    if state.residual_sum**2 > _CHANGE_Z_SCORE**2 * state.residual_variance:
        variance += (state.residual_sum / state.residual_variance / 2) ** 2 / 4
        state.residual_sum /= 2
    prior_shape = max(1 / variance, 1.0)
    state.cost_per_request *= (prior_shape + observed) / (prior_shape + expected)
    state.posterior_shape = prior_shape + observed


@compile_inline
def _compute_factor(state: np.record, status: np.record) -> float:
    """Return the ratio of the next multiplier to the current one."""
    state.consecutive_cost_count = state.consecutive_cost_count + 1 if status.cost else 0
    if status.cost:
        state.unit_cost_sum = _TOTALS_DECAY * state.unit_cost_sum + status.cost / state.multiplier
        state.unit_bid_sum = _TOTALS_DECAY * state.unit_bid_sum + status.predicted_value
        event_count = status.clicks if state.is_billed_per_click else status.wins
        # Many wins soon after an interval with none come from a few weighted rows of a log.
        event_count = min(max(event_count, 1.0), 2.0 * state.consecutive_cost_count**2)
        state.billed_event_count = _TOTALS_DECAY * state.billed_event_count + event_count
    if not state.unit_cost_sum:
        return 1.1
    if status.share_done >= 1:
        return 1.0
    price_ratio = 0.5
    if state.unit_cost_sum < state.unit_bid_sum:
        price_ratio = state.unit_cost_sum / state.unit_bid_sum
    elasticity = min(1 / (1 - price_ratio), _MAX_ELASTICITY)
    _update_cost_filter(state, status, elasticity)
    forecast_cost = forecast_requests(state.volume, status) * state.cost_per_request
    log_gap = math.log(get_remaining(status) / forecast_cost)
    return math.exp(min(max(state.gain * log_gap / elasticity, -0.7), 0.2))


@compile_loop
def _update_recommended(states: np.ndarray, statuses: np.ndarray, controls: np.ndarray) -> None:
    for index in range(len(states)):
        state = states[index]
        status = statuses[index]
        status.requests *= status.relative_eligibility
        observe_volume(state.volume, status)
        multiplier = select_multiplier(state, status)
        if multiplier == APPLY_RULE:
            multiplier = state.multiplier * _compute_factor(state, status)
            multiplier = limit_after_spend_spike(state, status, multiplier)
        apply_multiplier(state, status, limit_by_goal(state, status, multiplier), controls[index])


@dataclass
class Recommended(Controller):
    """Estimates the constant multiplier that spends the remaining budget.

    Under second prices the hindsight optimum is a constant multiplier, so the plan serves only as
    a traffic forecast. A gamma–Poisson filter tracks the cost per request. It averages over long
    windows when wins are few, and discounts the past at once when it detects a change. The
    elasticity of cost to bids needs no exploration: if wins pay a fraction r of their bids, a power
    law gives 1/(1 − r). Spend that is not yet reported is estimated.

    interval: the time between updates.
    drift: the variance per horizon of the log cost per request.
    gain: the fraction of the log distance to the solution that each update covers.
    goal: the objective and the cost limit.
    """

    interval: Duration = "20s"
    drift: float = 0.1
    gain: float = 0.3

    state_type = _RECOMMENDED_STATE
    update_states = _update_recommended

    def _write_parameters(self, state: np.void) -> None:
        super()._write_parameters(state)
        state["drift"] = validate_float("Recommended's drift", self.drift, 0, 1e6)
        state["gain"] = validate_float("Recommended's gain", self.gain, 0, 1)

    def _initialize_state(self, state: np.void) -> None:
        super()._initialize_state(state)
        state["filter_multiplier"] = state["multiplier"]
        state["posterior_shape"] = 1.0
        self._spend_estimator = SpendEstimator()

    @property
    def corrects_status(self) -> bool:
        """Whether spend reports lag, or may lag."""
        return self._spend_estimator.lag != 0

    def correct_status(self, status: Status) -> Status:
        """Return `status` with unreported spend added."""
        status = self._spend_estimator.add_unreported_spend(status)
        if self._spend_estimator.is_billed_per_click:
            self._states["is_billed_per_click"] = True
        return status
