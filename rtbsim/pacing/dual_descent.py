"""Dual descent after every auction."""

import math

import numpy as np

from rtbsim._core.validation import validate_float, validate_type
from rtbsim.errors import InputError
from rtbsim.exchange.per_auction import Auction
from rtbsim.pacing.goal import PROFIT, Goal
from rtbsim.strategies import PerAuction
from rtbsim.strategies.plan_table import encode_plan, integrate_plan
from rtbsim.traffic import Curve

# Indices into the state. An area is the plan's integral from time 0.
_LOG_MULTIPLIER = 0
_STEP = 1
_MAX_LOG_MULTIPLIER = 2
_LAST_AREA = 3
_END_AREA = 4
_HORIZON_AREA = 5
_ELAPSED_SHARE = 6
_MEAN_LOG_MULTIPLIER = 7
_PLAN_OFFSET = 8


def compute_descent_bid(state: np.ndarray, auction: Auction) -> float:
    """Update the log multiplier in `state` by the last payment, and return the bid."""
    value = auction.value * auction.pctr
    if auction.budget == math.inf:
        return value
    area, planned_rate = integrate_plan(state, _PLAN_OFFSET, auction.time)
    end_area, _ = integrate_plan(state, _PLAN_OFFSET, auction.time + auction.time_left)
    if abs(end_area - state[_END_AREA]) > 1e-3:  # a new period
        state[_LOG_MULTIPLIER] = state[_MEAN_LOG_MULTIPLIER]
        state[_LAST_AREA] = area
        state[_END_AREA] = end_area
        state[_HORIZON_AREA] = end_area - area
    elapsed_area = area - state[_LAST_AREA]
    state[_LAST_AREA] = area
    if auction.remaining <= 1e-4 * auction.budget:
        return 0.0
    if end_area > area:
        share = elapsed_area / state[_HORIZON_AREA]
        share_left = (end_area - area) / state[_HORIZON_AREA]
        state[_ELAPSED_SHARE] += share
        gap = share - auction.last_cost * (share_left + share) / auction.remaining
        learning_rate = state[_STEP] / math.sqrt(min(state[_ELAPSED_SHARE], share_left) + 1e-4)
        log_multiplier = state[_LOG_MULTIPLIER] + min(max(learning_rate * gap, -1.0), 0.1)
        state[_LOG_MULTIPLIER] = min(max(log_multiplier, -20.0), state[_MAX_LOG_MULTIPLIER])
        deviation = state[_LOG_MULTIPLIER] - state[_MEAN_LOG_MULTIPLIER]
        state[_MEAN_LOG_MULTIPLIER] += min(1.0, 8 * share * share_left) * deviation
    return value * math.exp(state[_LOG_MULTIPLIER]) if planned_rate else 0.0


class DualDescent(PerAuction):
    """`Dual` as Balseiro and Gur (2019) state it, with an update after every auction.

    It is a strategy: pass it as `strategy=`, with no pacer. The log multiplier changes by
    η·s·(ρ − z)/ρ, where z is the last payment, s the plan's share since the last auction, and ρ
    that share of the remaining budget. Assumes second prices.

    step: sets η = `step` / √(the smaller of the plan's elapsed and remaining shares).
    plan: the spending plan; by default the bidder's.
    compile: as in `PerAuction`.
    goal: the objective. A cost limit is refused.
    """

    def __init__(
        self,
        step: float = 3.5,
        plan: Curve | None = None,
        compile: bool = True,
        *,
        goal: Goal = PROFIT,
    ) -> None:
        validate_type("DualDescent's plan", plan, Curve, optional=True)
        validate_type("DualDescent's goal", goal, Goal)
        if goal.limited:
            raise InputError(
                f"DualDescent supports no cost limit, but goal={goal!r}: use ReturnOnSpend"
            )
        self.plan = plan
        self.goal = goal
        state = np.zeros(_PLAN_OFFSET)
        state[[_LOG_MULTIPLIER, _MEAN_LOG_MULTIPLIER]] = math.log(0.3)
        state[_END_AREA] = -1.0
        state[_STEP] = validate_float("DualDescent's step", step, 0, 1000)
        state[_MAX_LOG_MULTIPLIER] = math.log(goal.max_multiplier)
        super().__init__(compute_descent_bid, state, compile)
        self.set_plan(plan or Curve.flat())

    def set_plan(self, plan: Curve) -> None:
        """Follow `plan`, which the market derives from the bidder's plan and targeting."""
        self.state = np.append(self.state[:_PLAN_OFFSET], encode_plan(plan))
