"""A goal's cost limit as an upper bound on the multiplier: min pacing (Balseiro et al., 2023).

Clicks are too rare for feedback control, so predicted clicks are used. Each is credited with the
spend that reported outcomes have allowed per predicted click so far. Outcomes that are not yet
reported lower that estimate, and so the bids.
"""

import math

import numpy as np

from rtbsim._core.jit import compile_inline
from rtbsim.pacing.goal import Goal
from rtbsim.pacing.records import create_record_type

_PRIOR_EVENT_COUNT = 10.0
_SAFETY_MARGIN = 0.01
_MEMORY_SHARE = 0.05
"""The time constant of the recent totals, as a fraction of the horizon's plan."""

COST_LIMIT_STATE = create_record_type(
    # The goal; an unset limit is 0.
    cpc=float,
    cpa=float,
    ros=float,
    maximises_conversions=int,
    limited=int,
    # Totals over the flight.
    cost=float,
    allowed_spend=float,
    predicted_clicks=float,
    allowed_per_click=float,
    # Exponentially decayed totals.
    recent_unit_cost=float,  # cost divided by the multiplier
    recent_clicks=float,
    recent_share=float,
)

_compute_allowed_spend = compile_inline(Goal.compute_allowed_spend)


def write_goal(limit: np.void, goal: Goal) -> None:
    """Store the cost limit of `goal` in the record `limit`."""
    limit["cpc"] = goal.cpc or 0.0
    limit["cpa"] = goal.cpa or 0.0
    limit["ros"] = goal.ros or 0.0
    limit["maximises_conversions"] = goal.maximises_conversions
    limit["limited"] = goal.limited


@compile_inline
def observe_outcomes(limit: np.record, status: np.record) -> None:
    """Add the cost and the outcomes of the last interval to `limit`."""
    limit.cost += status.cost
    limit.predicted_clicks += status.predicted_clicks
    limit.allowed_spend += _compute_allowed_spend(
        limit, status.clicks, status.value, status.conversions, status.conversion_value
    )
    prior_mean = limit.cpc or status.click_value / (limit.ros or 1.0)
    prior_clicks = _PRIOR_EVENT_COUNT
    if limit.cpa and prior_mean:
        prior_clicks *= limit.cpa / prior_mean
    allowed_spend = limit.allowed_spend + prior_clicks * prior_mean
    limit.allowed_per_click = allowed_spend / (limit.predicted_clicks + prior_clicks)
    if status.multiplier:
        decay = math.exp(-status.share_last / _MEMORY_SHARE)
        limit.recent_unit_cost = decay * limit.recent_unit_cost + status.cost / status.multiplier
        limit.recent_clicks = decay * limit.recent_clicks + status.predicted_clicks
        limit.recent_share = decay * limit.recent_share + status.share_last


@compile_inline
def compute_limit_multiplier(limit: np.record, status: np.record) -> float:
    """Return the multiplier that ends the horizon just under `limit`, if prices scale with it."""
    allowed_cpc = limit.allowed_per_click * (1 - _SAFETY_MARGIN)
    if not (limit.recent_unit_cost and limit.recent_clicks and limit.recent_share):
        return allowed_cpc / status.click_value if status.click_value else 1.0
    share_left = max(1 - status.share_done, _MEMORY_SHARE)
    future_clicks = limit.recent_clicks / limit.recent_share * share_left
    target_cpc = allowed_cpc + (allowed_cpc * limit.predicted_clicks - limit.cost) / future_clicks
    target_cpc = min(max(target_cpc, allowed_cpc / 3), 1.5 * allowed_cpc)
    return target_cpc * limit.recent_clicks / limit.recent_unit_cost
