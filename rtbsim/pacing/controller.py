"""The logic that all pacers that scale bids share: ramp-up, new periods, spikes and stopping.

A kernel calls `select_multiplier`. If that returns `APPLY_RULE`, it passes the result of its own
rule through `limit_after_spend_spike`. It ends with `apply_multiplier`.
"""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from rtbsim._core.jit import compile_inline
from rtbsim._core.validation import validate_type
from rtbsim.errors import InputError
from rtbsim.pacing.compiled import PACER_STATE, CompiledPacer, expose_state, must_stop_compiled
from rtbsim.pacing.cost_limit import (
    COST_LIMIT_STATE,
    compute_limit_multiplier,
    observe_outcomes,
    write_goal,
)
from rtbsim.pacing.goal import PROFIT, Goal
from rtbsim.pacing.records import create_record_type, get_remaining
from rtbsim.pacing.status import Status
from rtbsim.units import Duration

APPLY_RULE = -1.0
_MIN_MULTIPLIER = 1e-9
_INITIAL_MULTIPLIER = 1 / 16
_MEAN_MEMORY_SHARE = 0.3
"""The time constant of the mean log multiplier, as a fraction of the horizon's plan."""
_SPIKE_RATIO = 20.0
_SPIKE_BUDGET_FRACTION = 0.01

CONTROLLER_STATE = create_record_type(
    PACER_STATE,
    max_multiplier=float,
    needs_budget=int,
    limit=COST_LIMIT_STATE,
    multiplier=float,
    is_ramping_up=int,
    is_stopped=int,
    period=int,
    # The numerator and denominator of the mean log multiplier.
    log_multiplier_sum=float,
    log_multiplier_weight=float,
    # What remains of a spend spike, and the budget and plan share at its last revision.
    overspend=float,
    last_budget=float,
    last_share_done=float,
)


@compile_inline
def compute_target_spend(status: np.record) -> float:
    """Return the last interval's share, by the plan, of the budget that remained at its start."""
    share_left = 1 - status.share_done + status.share_last
    return (get_remaining(status) + status.cost) * status.share_last / share_left


@compile_inline
def compute_spend_error(status: np.record) -> float:
    """Return the last interval's target spend minus its cost, relative to the target."""
    target_spend = compute_target_spend(status)
    return 1 - status.cost / target_spend if target_spend else 0.0


@compile_inline
def select_multiplier(state: np.record, status: np.record) -> float:
    """Return the next multiplier, or `APPLY_RULE` if the pacer's rule must compute it."""
    if status.budget == math.inf:
        return state.max_multiplier
    if status.period != state.period:
        state.period = status.period
        state.overspend = 0.0
        if state.log_multiplier_weight:
            return math.exp(state.log_multiplier_sum / state.log_multiplier_weight)
        if not status.elapsed:
            return _INITIAL_MULTIPLIER
    if state.is_stopped or not status.requests or status.share_last <= 0:
        return state.multiplier
    if not get_remaining(status):
        return state.multiplier
    if state.is_ramping_up:
        # Spend reports may lag, but the sum of the winning bids is known at once.
        estimated_cost = max(status.cost, 0.5 * state.multiplier * status.predicted_value)
        if estimated_cost < 0.4 * compute_target_spend(status):
            state.is_ramping_up = state.multiplier < state.max_multiplier
            return state.multiplier * (2.0 if status.share_last < 0.01 else 4.0)
        state.is_ramping_up = False
    weight = status.share_last * (1 - status.share_done)
    decay = math.exp(-status.share_last / _MEAN_MEMORY_SHARE)
    log_multiplier = math.log(state.multiplier)
    state.log_multiplier_sum = decay * state.log_multiplier_sum + weight * log_multiplier
    state.log_multiplier_weight = decay * state.log_multiplier_weight + weight
    return APPLY_RULE


@compile_inline
def limit_after_spend_spike(state: np.record, status: np.record, multiplier: float) -> float:
    """Return `multiplier`, capped at the current one while overspend remains.

    Overspend is `status.cost` above max(20 × target spend, 1% of `status.budget`). Such spikes
    occur among bidders with equal pCTRs, where the highest multiplier wins every auction.
    """
    target_spend = compute_target_spend(status)
    overspend = state.overspend if status.budget == state.last_budget else 0.0
    if overspend:  # intervals without requests also reduce it
        elapsed_share = status.share_done - state.last_share_done
        overspend += status.cost - target_spend * elapsed_share / status.share_last
    threshold = max(_SPIKE_RATIO * target_spend, _SPIKE_BUDGET_FRACTION * status.budget)
    state.overspend = max(max(overspend, status.cost - threshold), 0.0)
    state.last_budget = status.budget
    state.last_share_done = status.share_done
    return min(multiplier, state.multiplier) if state.overspend else multiplier


@compile_inline
def limit_by_goal(state: np.record, status: np.record, multiplier: float) -> float:
    """Return `multiplier`, capped by the goal's cost limit if it has one."""
    if not state.limit.limited:
        return multiplier
    observe_outcomes(state.limit, status)
    return min(multiplier, compute_limit_multiplier(state.limit, status))


@compile_inline
def apply_multiplier(
    state: np.record, status: np.record, multiplier: float, control: np.record
) -> None:
    """Clip `multiplier` and store it in `state` and `control`; NaN if nothing bounds it."""
    state.multiplier = max(min(multiplier, state.max_multiplier), _MIN_MULTIPLIER)
    state.is_stopped = must_stop_compiled(status, state.interval)
    is_unbounded = state.needs_budget and status.budget == math.inf
    control.multiplier = math.nan if is_unbounded else state.multiplier
    control.throttle = 0.0 if state.is_stopped else 1.0


@dataclass
class Controller(CompiledPacer):
    """The base class of pacers that scale bids.

    The multiplier starts at 1/16 and doubles until spend is near the plan, since one interval at
    full bids can exhaust a small budget. Intervals without requests or remaining budget are
    ignored. A new period starts from the previous period's mean multiplier, not from its last one.
    After an interval that cost over 20 times its target and 1% of the budget, the multiplier does
    not rise until the excess is recovered.
    """

    interval: Duration = "5min"
    _: KW_ONLY
    goal: Goal = PROFIT

    multiplier = expose_state("multiplier")

    def _write_parameters(self, state: np.void) -> None:
        validate_type(f"{type(self).__name__}'s goal", self.goal, Goal)
        super()._write_parameters(state)
        state["max_multiplier"] = self.goal.max_multiplier
        state["needs_budget"] = self.goal.max_multiplier > 1 and not self.goal.limited
        write_goal(state["limit"], self.goal)

    def _initialize_state(self, state: np.void) -> None:
        state["multiplier"] = 1.0
        state["is_ramping_up"] = True
        state["period"] = -1

    def validate_multiplier(self, multiplier: float, status: Status) -> None:
        """Also name the cause if the goal needs a budget and `status` has none."""
        if math.isnan(multiplier) and status.budget == math.inf:
            raise InputError(
                f"a goal with maximise={self.goal.maximise!r} needs a budget or a cost limit"
            )
        super().validate_multiplier(multiplier, status)
