"""An estimate of spend that is not yet reported."""

from collections import deque
from typing import NamedTuple

from rtbsim.pacing.status import Status

_MAX_LAG_SECONDS = 3 * 3600.0
_PRIOR_PRICE_TO_BID_RATIO = 0.6


class _PendingInterval(NamedTuple):
    period: int
    time: float
    bid_total: float


class SpendEstimator:
    """Adds unreported spend to lagging reports, from the bidder's wins, which it knows at once.

    The lag is the time from the first win to the first reported cost. Wins more recent than that
    are priced at the cost per unit bid of older wins. Each is removed from the estimate when its
    report arrives. A first cost that arrives with the first click means click billing and no lag.

    lag: the lag as a number of updates, or None until it is known.
    """

    def __init__(self) -> None:
        self.lag: int | None = None
        self.is_billed_per_click = False
        self._pending: deque[_PendingInterval] = deque()
        self._pending_bids_by_period: dict[int, float] = {}
        self._click_count = 0.0
        self._reported_cost = 0.0
        self._reported_bid_total = 0.0
        self._estimated_cost = 0.0

    def add_unreported_spend(self, status: Status) -> Status:
        """Return `status` with the estimate added to `spend` and `cost`."""
        if self.lag == 0 or not (self._pending or status.wins or self.lag):
            return status
        if self.lag is None:
            self._detect_lag(status)
            if self.lag == 0:
                return status
        self._click_count += status.clicks
        pending_bids = self._pending_bids_by_period
        bid_total = status.multiplier * status.predicted_value
        period = status.period if status.share_done else status.period - 1
        self._pending.append(_PendingInterval(period, status.time, bid_total))
        pending_bids[period] = pending_bids.get(period, 0.0) + bid_total
        if self.lag is not None:
            reported = self._pending.popleft()
            pending_bids[reported.period] -= reported.bid_total
            pending_bids.pop(reported.period - 1, None)
            self._reported_cost += status.cost
            self._reported_bid_total += reported.bid_total
        price_ratio = _PRIOR_PRICE_TO_BID_RATIO
        if self._reported_bid_total:
            price_ratio = self._reported_cost / self._reported_bid_total
        total_cost = self._reported_cost + price_ratio * sum(pending_bids.values())
        cost = max(0.0, total_cost - self._estimated_cost)
        self._estimated_cost = max(total_cost, self._estimated_cost)
        spend = status.spend + price_ratio * pending_bids.get(status.period, 0.0)
        return status._replace(spend=spend, cost=cost)

    def _detect_lag(self, status: Status) -> None:
        elapsed = status.time - self._pending[0].time if self._pending else 0.0
        if status.cost or elapsed > _MAX_LAG_SECONDS:
            is_first_click = bool(status.clicks and not self._click_count)
            self.is_billed_per_click = bool(self._pending) and is_first_click
            self.lag = len(self._pending) if status.cost and not self.is_billed_per_click else 0
