"""Metrics of how closely a bidder followed its budget, its spend plan and its cost limit."""

import math

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_type
from rtbsim.config.bidder import Budget
from rtbsim.errors import InputError
from rtbsim.pacing import Goal
from rtbsim.pacing.goal import PROFIT
from rtbsim.results.result import Result
from rtbsim.strategies import PerAuction
from rtbsim.studies.analysis.traces import get_bidder
from rtbsim.units import Duration, parse_duration

_EXHAUSTED_FRACTION = 0.999
_SETTLING_TOLERANCE = 0.2
_WINDOW_COUNT = 24
"""The number of windows in a horizon. Spend over a shorter window is too noisy to evaluate."""


def pacing_measures(
    result: Result, bidder: str, goal: Goal = PROFIT, since: Duration = 0.0
) -> dict[str, float | None]:
    """Return the pacing metrics of a bidder with a budget, at the resolution of the timeline.

    result: a finished run.
    bidder: the bidder's name.
    goal: the goal whose limit defines `violation`.
    since: the time of the disturbance from which `settling_time` and `overshoot` are measured.

    The horizon is the budget's period, or else the flight; a window is 1/24 of it. The pace is a
    window's spend over its planned fraction of the remaining budget. The metrics are:

    budget_used: spend over the final budget.
    plan_deviation: the mean difference between cumulative spend and its plan, over the budget.
    exhausted_at: the elapsed fraction of the worst horizon when 99.9% was spent; 1 if never.
    violation: spend over what the goal's limit allows, minus 1; None without a limit.
    over_delivery: spend and unbilled clicks beyond the budget, over the budget, at worst.
    volatility: the root mean square change in the log multiplier between consecutive windows.
    settling_time: seconds from `since` until the pace stays within 20% of 1 for two windows.
    overshoot: the maximum pace minus 1 after `since`, excluding the last window.
    """
    validate_type("goal", goal, Goal)
    settings = get_bidder(result, bidder)
    since = parse_duration("since", since)
    if since >= result.market.end:
        raise InputError(
            f"since ({since:g} s) must be less than the duration ({result.market.end:g} s)"
        )
    budget = Budget.from_value(settings.budget)
    if budget.total is None and budget.per_period is None:
        raise InputError(f"bidder {bidder!r} has no budget, so there is no pacing to measure")
    rows = result.timeline.filter(
        pl.col("bidder") == bidder,
        pl.col("end") > settings.start,
        pl.col("time") < (settings.end or math.inf),
    )
    horizons = _split_horizons(rows, budget, since)
    if not horizons:
        raise InputError(f"bidder {bidder!r} had no budget to spend after the burn-in")
    disturbed = next((horizon for horizon in horizons if horizon.end[-1] > since), horizons[-1])
    changes = np.concatenate([horizon.compute_multiplier_changes() for horizon in horizons])
    has_multiplier = len(changes) and not isinstance(settings.strategy, PerAuction)
    spend = sum(horizon.cumulative_spend[-1] for horizon in horizons)
    return {
        "budget_used": float(spend / sum(horizon.budget for horizon in horizons)),
        "plan_deviation": float(np.mean([horizon.compute_deviation() for horizon in horizons])),
        "exhausted_at": min(horizon.find_exhaustion_time() for horizon in horizons),
        "violation": _compute_violation(rows, goal),
        "over_delivery": max(horizon.compute_over_delivery() for horizon in horizons),
        "volatility": float(np.sqrt(np.mean(changes**2))) if has_multiplier else None,
        **disturbed.compute_step_response(since),
    }


def _split_horizons(rows: pl.DataFrame, budget: Budget, since: float) -> list[_Horizon]:
    """Return a horizon for each budget period of `rows` that has a positive budget."""
    if rows.is_empty():
        return []
    parts = [rows]
    if budget.per_period is not None:
        parts = rows.with_columns(period=pl.col("time") // budget.period).partition_by("period")
    horizons = [_Horizon(part, budget, since) for part in parts]
    return [horizon for horizon in horizons if horizon.budget > 0]


def _compute_violation(rows: pl.DataFrame, goal: Goal) -> float | None:
    if not goal.limited:
        return None
    columns = ("spend", "clicks", "value", "conversions", "conversion_value")
    spend, *outcomes = (float(rows[column].sum()) for column in columns if column in rows)
    allowed_spend = goal.compute_allowed_spend(*outcomes)
    if not allowed_spend:
        return math.inf if spend else 0.0
    return max(0.0, spend / allowed_spend - 1)


class _Horizon:
    """The timeline rows of one budget period, or of the flight if the budget has no periods."""

    def __init__(self, rows: pl.DataFrame, budget: Budget, since: float) -> None:
        self.start = rows["time"].to_numpy()
        self.end = rows["end"].to_numpy()
        self.spend = rows["spend"].to_numpy()
        self.cumulative_spend = self.spend.cumsum()
        self.multipliers = rows["multiplier"].to_numpy()
        self.unbilled = float(rows["over_delivery"].sum()) if "over_delivery" in rows else 0.0
        self.window_length = max(1, len(rows) // _WINDOW_COUNT)
        self.plan = np.nan_to_num(rows["planned_spend"].to_numpy())
        self.budget = float(self.plan.sum())
        final_budget = (budget.per_period if budget.total is None else budget.total) or 0.0
        has_one_limit = None in (budget.total, budget.per_period)
        is_after = self.start >= since
        if has_one_limit and since > self.start[0] and self.plan[is_after].any():
            # The budget may have changed at `since`: plan its remainder over the remaining time.
            remainder = max(0.0, final_budget - self.plan[~is_after].sum())
            rescaled_plan = self.plan * remainder / self.plan[is_after].sum()
            self.plan = np.where(is_after, rescaled_plan, self.plan)
            self.budget = final_budget
        elif budget.per_period is None and self.start[0] == 0:
            self.budget = final_budget

    def compute_deviation(self) -> float:
        """Return the time average of |cumulative spend − cumulative plan| / budget."""
        deviation = np.abs(self.cumulative_spend - self.plan.cumsum()) / self.budget
        return float(np.average(deviation, weights=self.end - self.start))

    def find_exhaustion_time(self) -> float:
        """Return the elapsed fraction of the horizon when the budget was exhausted; 1 if never."""
        index = int(self.cumulative_spend.searchsorted(_EXHAUSTED_FRACTION * self.budget))
        time = self.end[min(index, len(self.end) - 1)]
        return float((time - self.start[0]) / (self.end[-1] - self.start[0]))

    def compute_over_delivery(self) -> float:
        """Return the billed and unbilled cost beyond the budget, as a fraction of the budget."""
        cost = float(self.cumulative_spend[-1]) + self.unbilled
        return max(0.0, round(cost / self.budget - 1, 6))

    def compute_multiplier_changes(self) -> np.ndarray:
        """Return the changes in the log multiplier between the ends of consecutive windows."""
        multipliers = self.multipliers[self.window_length - 1 :: self.window_length]
        return np.diff(np.log(multipliers[multipliers > 0]))

    def compute_step_response(self, since: float) -> dict[str, float | None]:
        """Return `settling_time` and `overshoot` after `since`, over sliding windows."""
        window = np.ones(self.window_length)
        spend = np.convolve(self.spend, window, "valid")
        plan = np.convolve(self.plan, window, "valid")
        window_count = len(plan)
        remaining_plan = self.plan[::-1].cumsum()[::-1][:window_count]
        remaining_budget = (self.budget - self.cumulative_spend + self.spend)[:window_count]
        starts = self.start[:window_count]
        is_before_last = np.arange(window_count) < window_count - self.window_length
        is_evaluated = (starts >= since) & (plan > 0) & is_before_last
        if not is_evaluated.any():
            return {"settling_time": None, "overshoot": None}
        available = np.maximum(remaining_budget, 0.01 * self.budget)[is_evaluated]
        target_spend = available * plan[is_evaluated] / remaining_plan[is_evaluated]
        pace = spend[is_evaluated] / target_spend
        is_on_target = np.abs(pace - 1) <= _SETTLING_TOLERANCE
        run_length = self.window_length + 1
        is_settled = np.convolve(is_on_target, np.ones(run_length), "valid") == run_length
        settled_at = starts[is_evaluated][is_settled.argmax()] if is_settled.any() else self.end[-1]
        return {
            "settling_time": float(settled_at - max(since, self.start[0])),
            "overshoot": max(0.0, float(pace.max()) - 1),
        }
