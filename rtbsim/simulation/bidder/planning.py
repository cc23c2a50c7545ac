"""A bidder's spending plan: its `plan` setting, restricted to the traffic that it targets."""

import functools
import math

import numpy as np

from rtbsim._core.durations import to_seconds
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.errors import InputError
from rtbsim.pacing import DualDescent
from rtbsim.simulation.bidder.eligibility import Eligibility, EligibilityEstimator
from rtbsim.traffic import Curve, Traffic


class Plan:
    """The shape of planned spend, with the `eligibility` that it was restricted to, if any."""

    def __init__(self, curve: Curve, eligibility: Eligibility | None) -> None:
        self.curve = curve
        self._eligibility = eligibility
        # Consecutive updates, and bidders with equal plans, evaluate mostly the same times.
        self._integrate_until = functools.lru_cache(16)(curve.integrate_until)
        self.compute_shares = functools.lru_cache(16)(self._compute_shares)

    def _compute_shares(
        self, start: float, end: float, previous_time: float, now: float, next_time: float
    ) -> tuple[float, float, float, float]:
        """Return `Status`'s share_done, share_last, share_next and relative_eligibility."""
        area = self._integrate_until
        start_area = area(start)
        horizon_area = area(end) - start_area or math.inf
        share_done = (area(min(now, end)) - start_area) / horizon_area
        share_by_next = (area(min(next_time, end)) - start_area) / horizon_area
        return (
            share_done,
            (area(now) - area(previous_time)) / horizon_area,
            share_by_next - share_done,
            self._eligibility.compute_mean(previous_time, now) if self._eligibility else 1.0,
        )


class Planner:
    """Creates the plans of one run. Bidders with equal plans share one `Plan`."""

    def __init__(self, traffic: Traffic, run_end: float) -> None:
        self._traffic = traffic
        self._run_end = run_end
        self._estimator = EligibilityEstimator(traffic, run_end)
        self._get_curve = functools.cache(self._create_curve)
        self._get_shared_plan = functools.cache(self._create_plan)

    def get_plan(self, bidder: Bidder) -> Plan:
        """Return the plan of `bidder`, restricted to the traffic that it targets."""
        setting = bidder.plan
        if isinstance(bidder.strategy, DualDescent) and bidder.strategy.plan is not None:
            setting = bidder.strategy.plan
        if bidder.targeting is None:
            return self._get_shared_plan(setting, None)
        budget = Budget.from_value(bidder.budget)
        end = self._run_end
        if budget.per_period is not None:  # the last period may end after the run
            last_instant = math.nextafter(end, 0)
            end = next(
                self._traffic.calendar.iterate_period_ends(to_seconds(budget.period), last_instant)
            )
        return self._get_shared_plan(setting, self._estimator.estimate(bidder.targeting, end))

    def _create_curve(self, setting: Curve | str) -> Curve:
        if not isinstance(setting, Curve):
            setting = self._traffic.curve if setting == "traffic" else Curve.flat()
        return self._traffic.calendar.align_curve(setting, self._run_end)

    def _create_plan(self, setting: Curve | str, eligibility: Eligibility | None) -> Plan:
        curve = self._get_curve(setting)
        if eligibility is not None:
            curve = _restrict_curve(curve, eligibility, is_forecast=setting == "traffic")
        return Plan(curve, eligibility)


def _restrict_curve(curve: Curve, eligibility: Eligibility, is_forecast: bool) -> Curve:
    """Scale a traffic forecast by `eligibility`; zero any other curve where eligibility is 0."""
    step = eligibility.step
    if len(curve.rates) > 1:
        curve_step = to_seconds(curve.step)
        is_aligned = curve_step % eligibility.resolution == 0
        step = math.gcd(step, int(curve_step)) if is_aligned else eligibility.resolution
    fractions = np.repeat(eligibility.fractions, eligibility.step // step)
    areas = np.diff([curve.integrate_until(index * step) for index in range(len(fractions) + 1)])
    rates = np.maximum(areas, 0.0) * (fractions if is_forecast else fractions > 0)
    if rates.any():
        return Curve(rates, step)
    if is_forecast:
        return curve
    raise InputError(f"plan={curve!r} has rate 0 at every time that targeting selects")
