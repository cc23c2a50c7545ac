"""A bidder's budget periods and planned spend."""

import functools
import math
from collections.abc import Callable

from rtbsim._core.durations import to_seconds
from rtbsim.config.bidder import Budget
from rtbsim.exchange.dtypes import NO_LIMIT
from rtbsim.simulation.bidder.planning import Plan
from rtbsim.simulation.context import Flight, RunContext
from rtbsim.units import BILLION, to_billionths

_NO_BUDGET = Budget()


class BudgetTracker:
    """One bidder's budget. The horizon is the current budget period, or else the flight.

    get_plan: returns the bidder's spending plan. flight: as scheduled, whatever removes the bidder.
    """

    def __init__(
        self, context: RunContext, bidder_index: int, get_plan: Callable[[], Plan], flight: Flight
    ) -> None:
        engine = context.engine
        self._engine = engine
        self._state = engine.bidder_states[bidder_index]
        self._stats = engine.bidder_stats[bidder_index]
        self.bidder_index = bidder_index
        self._get_plan = get_plan
        self._flight = flight
        self._last_bid_time = min(flight.end, context.config.end)
        self._calendar = context.config.traffic.calendar
        self._budget = _NO_BUDGET
        self.period_number = 0
        self._requests_before_flight = 0
        self.horizon_start = flight.start
        self.horizon_end = self._last_bid_time
        self.horizon_budget = math.inf
        """The amount that may be spent in the horizon."""
        self.spend_before_horizon = 0
        self.requests_before_horizon = 0
        self._planned_spend = 0.0
        self._planned_until = flight.start
        self.on_change: Callable[[], None] = lambda: None
        """Called when the horizon, its budget or the end of the flight has changed."""

    @property
    def is_periodic(self) -> bool:
        """Whether the horizon is a budget period."""
        return self._budget.per_period is not None

    @functools.cached_property
    def plan(self) -> Plan:
        """The spending plan, computed on first use: only a budget or a pacer needs it."""
        return self._get_plan()

    def set_budget(self, budget: Budget, now: float) -> None:
        """Replace the budget at time `now`. A change of period length begins a new horizon."""
        self.update_planned_spend(now)
        previous_period = _get_period(self._budget)
        self._budget = budget
        if _get_period(budget) != previous_period:
            self._start_horizon(now)
        self._apply_budget(now)

    def start_flight(self) -> None:
        """Exclude the requests so far from `Auction.seen`."""
        self.requests_before_horizon = self._requests_before_flight = int(self._stats["requests"])

    def start_period(self, now: float) -> None:
        """Begin a new budget period at time `now`."""
        self.update_planned_spend(now)
        self._start_horizon(now)
        self._apply_budget(now)

    def stop_planning(self, now: float) -> None:
        """Plan no spend after time `now`."""
        self.update_planned_spend(now)
        self._planned_until = math.inf
        self.on_change()

    def update_planned_spend(self, now: float) -> float:
        """Return the planned spend from the flight's start to `now`, at the budgets in force."""
        since = self._planned_until
        if now > since and self.horizon_budget < math.inf:
            _, _, share, _ = self.plan.compute_shares(
                self.horizon_start, self.horizon_end, since, since, now
            )
            self._planned_spend += self.horizon_budget * share
        self._planned_until = max(now, since)
        return self._planned_spend

    def _start_horizon(self, now: float) -> None:
        self.period_number += 1
        self._state["period_budget_index"] = self._engine.add_period_budget()
        if self._budget.per_period is None:
            self.horizon_start = self._flight.start
            self.horizon_end = self._last_bid_time
            self.spend_before_horizon = 0
            self.requests_before_horizon = self._requests_before_flight
        else:
            self.horizon_start = max(now, self._flight.start)
            ends = self._calendar.iterate_period_ends(
                to_seconds(self._budget.period), self.horizon_start
            )
            self.horizon_end = min(self._flight.end, next(ends))
            self.spend_before_horizon = int(self._state["spend"])
            self.requests_before_horizon = int(self._stats["requests"])

    def _apply_budget(self, now: float) -> None:
        budget = self._budget
        state = self._state
        period_budget = self._engine.period_budgets[state["period_budget_index"]]
        for record, amount in ((state, budget.total), (period_budget, budget.per_period)):
            record["limit"] = (
                to_billionths(amount) if amount is not None and budget.enforce else NO_LIMIT
            )
        state["stop_latency"] = to_seconds(budget.stop_latency)
        if all(record["limit"] > record["spend"] for record in (state, period_budget)):
            state["stop_at"] = math.inf
        else:  # a limit of 0 takes effect without latency
            latency = state["stop_latency"] if min(state["limit"], period_budget["limit"]) else 0.0
            state["stop_at"] = min(state["stop_at"], now + latency)
        self.horizon_budget = self._compute_horizon_budget()
        self.on_change()

    def _compute_horizon_budget(self) -> float:
        budget = self._budget
        if budget.per_period is None:
            return math.inf if budget.total is None else budget.total
        if budget.total is None:
            return budget.per_period
        # A period gets its planned share of the remaining total, up to per_period.
        integrate_until = self.plan.curve.integrate_until
        start_area = integrate_until(self.horizon_start)
        period_area = integrate_until(self.horizon_end) - start_area
        remaining_area = integrate_until(self._last_bid_time) - start_area
        amount = max(0.0, budget.total - self.spend_before_horizon / BILLION)
        if remaining_area > period_area:
            amount = amount * period_area / remaining_area
        return min(amount, budget.per_period)


def _get_period(budget: Budget) -> float | None:
    return None if budget.per_period is None else to_seconds(budget.period)
