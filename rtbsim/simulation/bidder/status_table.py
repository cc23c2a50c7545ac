"""Computes the `Status` of many bidders at once, as records."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from rtbsim._core.binding import bind_kernel
from rtbsim._core.jit import compile_loop
from rtbsim.exchange.dtypes import BIDDER_STATS
from rtbsim.exchange.engine import Engine
from rtbsim.pacing.records import STATUS_RECORD, create_record_type
from rtbsim.simulation.bidder.budget import BudgetTracker
from rtbsim.simulation.bidder.planning import Plan
from rtbsim.units import BILLION, MILLION

_HORIZON = create_record_type(
    bidder_index=int, period=int, is_periodic=int, budget=float, end=float, shares_index=int
)
_SPEND_REPORT = create_record_type(total_spend=int, period_spend=int, period_budget_index=int)
_PREVIOUS_TOTALS = create_record_type(stats=BIDDER_STATS, total_spend=int)


@compile_loop
def _write_spend_reports(
    horizons: np.ndarray, bidder_states: np.ndarray, period_budgets: np.ndarray, reports: np.ndarray
) -> None:
    for index in range(len(horizons)):
        state = bidder_states[horizons[index].bidder_index]
        report = reports[index]
        report.total_spend = state.spend
        report.period_spend = period_budgets[state.period_budget_index].spend
        report.period_budget_index = state.period_budget_index


@compile_loop
def _write_statuses(
    horizons: np.ndarray,
    bidder_states: np.ndarray,
    bidder_stats: np.ndarray,
    reports: np.ndarray,
    shares: np.ndarray,
    now: float,
    elapsed: float,
    previous_totals: np.ndarray,
    statuses: np.ndarray,
) -> None:
    for index in range(len(horizons)):
        horizon = horizons[index]
        state = bidder_states[horizon.bidder_index]
        report = reports[index]
        status = statuses[index]
        status.time = now
        status.elapsed = elapsed
        status.time_left = horizon.end - now
        status.period = horizon.period
        status.budget = horizon.budget
        status.multiplier = state.multiplier
        status.click_value = state.value

        status.share_done = shares[horizon.shares_index, 0]
        status.share_last = shares[horizon.shares_index, 1]
        status.share_next = shares[horizon.shares_index, 2]
        status.relative_eligibility = shares[horizon.shares_index, 3]
        status.planned_spend = horizon.budget * status.share_done if status.share_done else 0.0

        spend = report.total_spend
        if horizon.is_periodic:
            is_current = report.period_budget_index == state.period_budget_index
            spend = report.period_spend if is_current else 0
        status.spend = spend / BILLION

        stats = bidder_stats[horizon.bidder_index]
        previous = previous_totals[index].stats
        status.cost = (report.total_spend - previous_totals[index].total_spend) / BILLION
        status.requests = (stats.requests - previous.requests) / MILLION
        status.bids = (stats.bids - previous.bids) / MILLION
        status.wins = (stats.impressions - previous.impressions) / MILLION
        status.clicks = (stats.reported_clicks - previous.reported_clicks) / MILLION
        status.value = stats.reported_value - previous.reported_value
        status.conversions = (stats.reported_conversions - previous.reported_conversions) / MILLION
        status.conversion_value = (
            stats.reported_conversion_value - previous.reported_conversion_value
        )
        status.predicted_clicks = stats.predicted_clicks - previous.predicted_clicks
        status.predicted_value = stats.predicted_value - previous.predicted_value
        previous_totals[index].stats = stats
        previous_totals[index].total_spend = report.total_spend


class StatusTable:
    """The statuses of the bidders of `trackers`, whose flights start at `now`.

    statuses: a `STATUS_RECORD` for each bidder, as of the last `update_statuses`.
    """

    def __init__(self, engine: Engine, trackers: Sequence[BudgetTracker], now: float) -> None:
        self._engine = engine
        self._previous_time = now
        self._previous_totals = np.zeros(len(trackers), _PREVIOUS_TOTALS)
        indices = [tracker.bidder_index for tracker in trackers]
        self._previous_totals["stats"] = engine.bidder_stats[indices]
        self._reports = np.zeros(len(trackers), _SPEND_REPORT)
        self._lagged_reports: deque[np.ndarray] = deque()
        self.statuses = np.zeros(len(trackers), STATUS_RECORD)
        self.load_horizons(trackers)
        self._write_spend_reports = bind_kernel(
            _write_spend_reports,
            self._horizons,
            engine.bidder_states,
            engine.period_budgets,
            self._reports,
        )
        self._write_statuses = bind_kernel(
            _write_statuses,
            self._horizons,
            engine.bidder_states,
            engine.bidder_stats,
            self._reports,
            self._shares,
            0.0,
            0.0,
            self._previous_totals,
            self.statuses,
        )

    def load_horizons(self, trackers: Sequence[BudgetTracker]) -> None:
        """Read the current horizon of each bidder. Equal plans and horizons share one row."""
        self._share_indices: dict[tuple[Plan, float, float], int] = {}
        rows = []
        for tracker in trackers:
            key = (tracker.plan, tracker.horizon_start, tracker.horizon_end)
            shares_index = self._share_indices.setdefault(key, len(self._share_indices))
            rows.append(
                (
                    tracker.bidder_index,
                    tracker.period_number,
                    tracker.is_periodic,
                    tracker.horizon_budget,
                    tracker.horizon_end,
                    shares_index,
                )
            )
        self._horizons = np.array(rows, _HORIZON)
        self._shares = np.empty((len(self._share_indices), 4))

    def select_bidders(self, indices: list[int]) -> None:
        """Keep only the rows `indices`."""
        self._horizons = self._horizons[indices]
        self._previous_totals = self._previous_totals[indices]
        self._reports = self._reports[indices]
        self._lagged_reports = deque(reports[indices] for reports in self._lagged_reports)
        self.statuses = self.statuses[indices]

    def enqueue_spend_reports(self) -> None:
        """Record the current spend for a later `update_statuses`."""
        engine = self._engine
        reports = np.empty(len(self.statuses), _SPEND_REPORT)
        self._write_spend_reports(
            self._horizons, engine.bidder_states, engine.period_budgets, reports
        )
        self._lagged_reports.append(reports)

    def dequeue_spend_reports(self) -> None:
        """Use the oldest enqueued spend in the next statuses."""
        self._reports = self._lagged_reports.popleft()

    def read_current_spend(self) -> None:
        """Use the current spend in the next statuses."""
        engine = self._engine
        self._write_spend_reports(
            self._horizons, engine.bidder_states, engine.period_budgets, self._reports
        )

    def update_statuses(self, now: float, interval: float) -> None:
        """Fill `statuses` for the time `now`. The next update is in `interval` seconds."""
        previous_time = self._previous_time
        self._previous_time = now
        shares = self._shares
        for (plan, start, end), index in self._share_indices.items():
            shares[index] = plan.compute_shares(start, end, previous_time, now, now + interval)
        self._write_statuses(
            self._horizons,
            self._engine.bidder_states,
            self._engine.bidder_stats,
            self._reports,
            shares,
            now,
            now - previous_time,
            self._previous_totals,
            self.statuses,
        )
