"""Model-predictive pacing."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim.models.landscape import Landscape
from rtbsim.pacing.controller import (
    APPLY_RULE,
    apply_multiplier,
    compute_spend_error,
    limit_after_spend_spike,
    limit_by_goal,
    select_multiplier,
)
from rtbsim.pacing.dual import DUAL_STATE, Dual, compute_dual_factor
from rtbsim.pacing.records import create_record_type, get_remaining
from rtbsim.units import Duration, parse_duration

_MIN_WIN_COUNT = 20
_QUANTILES = (np.arange(64) + 0.5) / 64
_MAX_POINT_COUNT = 128

_MODEL_PREDICTIVE_STATE = create_record_type(
    DUAL_STATE,
    memory=float,
    # The cost curve: log click values, and the log cost per request of bidding each.
    point_count=int,
    log_values=np.dtype((float, _MAX_POINT_COUNT)),
    log_costs=np.dtype((float, _MAX_POINT_COUNT)),
    # Totals, whose ratio scales the plan to requests.
    request_count=float,
    plan_share=float,
    # Exponentially decayed totals, whose ratio corrects the cost curve.
    actual_cost=float,
    expected_cost=float,
)


@compile_inline
def _interpolate_curve(x: float, xs: np.ndarray, ys: np.ndarray, point_count: int) -> float:
    """Return `np.interp` on the first `point_count` points, which would allocate in a kernel."""
    if x <= xs[0]:
        return ys[0]
    for index in range(point_count - 1):
        if x < xs[index + 1]:
            slope = (ys[index + 1] - ys[index]) / (xs[index + 1] - xs[index])
            return slope * (x - xs[index]) + ys[index]
    return ys[point_count - 1]


@compile_inline
def _compute_factor(state: np.record, status: np.record) -> float:
    """Return the ratio of the next multiplier to the current one."""
    request_count = status.requests * status.relative_eligibility
    state.request_count += request_count
    state.plan_share += status.share_last
    point_count = state.point_count
    if not (point_count and request_count and status.click_value and status.share_done < 1):
        return compute_dual_factor(state.step, status, compute_spend_error(status))
    log_value = math.log(state.multiplier * status.click_value)
    log_cost = _interpolate_curve(log_value, state.log_values, state.log_costs, point_count)
    expected_cost = request_count * math.exp(log_cost)
    decay = math.exp(-status.elapsed / state.memory)
    state.actual_cost = decay * state.actual_cost + status.cost
    state.expected_cost = decay * state.expected_cost + expected_cost
    cost_ratio = (state.actual_cost + expected_cost) / (state.expected_cost + expected_cost)
    future_requests = state.request_count / state.plan_share * (1 - status.share_done)
    log_cost = math.log(get_remaining(status) / future_requests / cost_ratio)
    log_target = _interpolate_curve(log_cost, state.log_costs, state.log_values, point_count)
    return math.exp(min(max(log_target - log_value, -1.0), 0.5))


@compile_loop
def _update_predictive(states: np.ndarray, statuses: np.ndarray, controls: np.ndarray) -> None:
    for index in range(len(states)):
        state = states[index]
        status = statuses[index]
        multiplier = select_multiplier(state, status)
        if multiplier == APPLY_RULE:
            multiplier = state.multiplier * _compute_factor(state, status)
            multiplier = limit_after_spend_spike(state, status, multiplier)
        apply_multiplier(state, status, limit_by_goal(state, status, multiplier), controls[index])


@dataclass
class ModelPredictive(Dual):
    """Solves T·E[∫₀^(φ·v·pCTR) z p(z) dz] = B for the multiplier φ at each update (Ren, 2016).

    B is the remaining budget. T is the number of future requests: the plan, scaled to the requests
    so far. The landscape p and the pCTRs are estimated at each retraining; until the first, this
    pacer equals `Dual`. The equation assumes one slot, second prices and prices independent of
    pCTR, so its costs are scaled by the recent ratio of actual to expected cost.

    interval, step, goal: as in `Dual`.
    memory: the window of bids for the landscape, and the time constant of the cost ratio.
    """

    interval: Duration = "1min"
    memory: Duration = "3h"

    uses_weights = True
    state_type = _MODEL_PREDICTIVE_STATE
    update_states = _update_predictive

    def _write_parameters(self, state: np.void) -> None:
        super()._write_parameters(state)
        state["memory"] = parse_duration("ModelPredictive's memory", self.memory, zero=False)

    def learn(self, log: pl.DataFrame, time: float) -> None:
        """Estimate the cost curve from the rows of `log` within `memory` of `time`."""
        state = self._states[0]
        recent_log = log.filter(pl.col("time") >= time - float(state["memory"]))
        if recent_log["won"].sum() >= _MIN_WIN_COUNT:
            log = recent_log
        pctr = log["pctr"].to_numpy()
        has_pctr = pctr > 0
        if log["won"].sum() < _MIN_WIN_COUNT or not has_pctr.any():
            return
        weights = log["weight"].to_numpy()[has_pctr]
        pctr = np.quantile(pctr[has_pctr], _QUANTILES, weights=weights, method="inverted_cdf")
        landscape = Landscape.fit(log)
        prices = landscape.prices
        values = np.geomspace(prices[0] / pctr[-1], prices[-1] / pctr[0], _MAX_POINT_COUNT)
        costs = landscape.expected_cost(np.outer(values, pctr)).mean(axis=1)
        has_cost = costs > 0
        if point_count := np.count_nonzero(has_cost):
            state["point_count"] = point_count
            state["log_values"][:point_count] = np.log(values[has_cost])
            state["log_costs"][:point_count] = np.log(costs[has_cost])
