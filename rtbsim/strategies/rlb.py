"""Bidding by dynamic programming over the remaining auctions and budget."""

import math
from collections.abc import Iterable

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_loop
from rtbsim._core.validation import validate_float, validate_integer, validate_sequence
from rtbsim.errors import InputError
from rtbsim.exchange.per_auction import Auction
from rtbsim.models import Landscape
from rtbsim.models.censoring import compute_price_bounds
from rtbsim.strategies.base import PerAuction
from rtbsim.strategies.plan_table import encode_plan, integrate_plan
from rtbsim.traffic import Curve
from rtbsim.units import MAX_AMOUNT

MAX_CELL_COUNT = 50_000_000
_PUBLISHED_EPISODE = 1000
_LEARNT_WIDTH = 1024
_MEDIAN_PRICES_PER_EPISODE = 30
_RATE_DECAY = 0.998
"""Per auction, for the moving average of requests per unit of plan."""

# The state is this header, then V(t, b) for t < episode and b < width, then the encoded plan.
_EPISODE_SPEND = 0
_SPEND_PER_REQUEST = 1
_LAST_AREA = 2
_RECENT_AREA = 3
_RECENT_COUNT = 4
_ELIGIBLE_COUNT = 5
_REQUEST_COUNT = 6
_SKIPPED_COUNT = 7
_WAS_SKIPPED = 8
_EPISODE = 9
_WIDTH = 10
_TICK = 11
_MAX_BID_TICKS = 12
_TABLE_OFFSET = 13


def _count_eligible_requests(state: np.ndarray, auction: Auction, is_skipped: bool) -> float:
    """Return `auction.seen` minus the skipped requests of this horizon."""
    if auction.seen <= state[_REQUEST_COUNT]:  # a new horizon
        state[_SKIPPED_COUNT] = 0.0
    elif state[_WAS_SKIPPED]:
        state[_SKIPPED_COUNT] += auction.seen - state[_REQUEST_COUNT]
    state[_REQUEST_COUNT] = auction.seen
    state[_WAS_SKIPPED] = 1.0 if is_skipped else 0.0
    return auction.seen - state[_SKIPPED_COUNT]


def _compute_bid(state: np.ndarray, auction: Auction) -> float:
    if auction.budget == math.inf:
        return auction.value * auction.pctr
    episode = int(state[_EPISODE])
    width = int(state[_WIDTH])
    tick = state[_TICK]
    plan_offset = _TABLE_OFFSET + episode * width
    plan_area, planned_rate = integrate_plan(state, plan_offset, auction.time)
    is_skipped = planned_rate == 0 or not auction.is_targeted
    eligible_count = _count_eligible_requests(state, auction, is_skipped)
    state[_EPISODE_SPEND] += auction.last_cost
    if is_skipped:
        return 0.0
    previous_count = state[_ELIGIBLE_COUNT]
    if state[_LAST_AREA] >= 0:
        request_count = max(eligible_count - previous_count, 1.0)
        state[_RECENT_COUNT] = _RATE_DECAY * state[_RECENT_COUNT] + request_count
        state[_RECENT_AREA] = _RATE_DECAY * state[_RECENT_AREA] + (plan_area - state[_LAST_AREA])
    if eligible_count <= previous_count or eligible_count // episode != previous_count // episode:
        state[_EPISODE_SPEND] = 0.0
    state[_LAST_AREA] = plan_area
    state[_ELIGIBLE_COUNT] = eligible_count

    step = int(eligible_count) % episode
    future_count = float(episode - step)
    if state[_RECENT_AREA] > 0:
        end_area, _ = integrate_plan(state, plan_offset, auction.time + auction.time_left)
        request_rate = state[_RECENT_COUNT] / state[_RECENT_AREA]
        future_count = max(1.0, (end_area - plan_area) * request_rate)
    state[_SPEND_PER_REQUEST] = (auction.remaining + state[_EPISODE_SPEND]) / (step + future_count)
    episode_budget = state[_SPEND_PER_REQUEST] * episode - state[_EPISODE_SPEND]
    episode_budget = max(0.0, min(episode_budget, auction.remaining))
    if width == 0:
        return min(auction.value * auction.pctr, episode_budget)

    budget_ticks = int(min(episode_budget / tick + 1e-6, width - 1))
    auctions_left = int(min(episode - step, future_count + 0.5))
    cell = _TABLE_OFFSET + (auctions_left - 1) * width + budget_ticks
    low = 0
    high = min(budget_ticks, int(state[_MAX_BID_TICKS]))
    while low < high:
        middle = (low + high + 1) // 2
        if auction.pctr + state[cell - middle] - state[cell] >= 0:
            low = middle
        else:
            high = middle - 1
    return low * tick


@compile_loop
def _fill_value_table(probabilities: np.ndarray, mean_ctr: float, values: np.ndarray) -> None:
    """Fill `values` with V(t, b), where `probabilities[d]` is that of a price of d ticks."""
    for t in range(1, len(values)):
        previous = values[t - 1]
        for b in range(1, len(previous)):  # V(t, 0) = 0, since a bid of 0 does not enter
            gain = 0.0
            for d in range(min(b + 1, len(probabilities))):
                advantage = mean_ctr + previous[b - d] - previous[b]
                if advantage <= 0:  # V increases with b, so every higher price also loses
                    break
                gain += probabilities[d] * advantage
            values[t, b] = previous[b] + gain


class RLB(PerAuction):
    """Maximises clicks for a budget under second prices (Cai et al., 2017).

    V(t, b) is the expected number of clicks from t auctions with a budget of b ticks, if every
    auction has the mean CTR. The bid is the largest d with pCTR + V(t−1, b−d) − V(t−1, b) ≥ 0. A
    longer horizon is split into episodes, each with its planned share of the remaining budget.

    Without `prices`, the table is estimated at each retraining. Until the first, the bid is
    value × pCTR within the episode's budget. Without a budget it is always value × pCTR.

    prices: the count of each price of 0, 1, 2, ... ticks. One is added to each count.
    mean_ctr: the mean CTR. Required with `prices`.
    budget: the maximum budget of an episode. Required with `prices`.
    episode: the number of requests in an episode: 1000 with `prices`, and otherwise estimated.
    tick: the unit of `prices`.
    compile: as in `PerAuction`.
    """

    uses_weights = True

    def __init__(
        self,
        prices: Iterable[float] | None = None,
        mean_ctr: float | None = None,
        budget: float | None = None,
        *,
        episode: int | None = None,
        tick: float = 1.0,
        compile: bool = True,
    ) -> None:
        self._encoded_plan = encode_plan(Curve.flat())
        state = np.append(np.zeros(_TABLE_OFFSET), self._encoded_plan)
        super().__init__(_compute_bid, state, compile)
        if episode is not None:
            episode = validate_integer("RLB's episode", episode, 1, 40_000)
        self.episode = episode
        episode = episode or _PUBLISHED_EPISODE
        self.state[_EPISODE] = episode
        self.state[_LAST_AREA] = -1.0
        self.learns = prices is None
        if self.learns:
            if mean_ctr is not None or budget is not None or tick != 1:
                raise InputError(
                    "RLB's mean_ctr, budget and tick require prices; "
                    f"got mean_ctr={mean_ctr!r}, budget={budget!r}, tick={tick!r} and prices=None"
                )
            return
        prices = validate_sequence("RLB's prices, the counts of 0, 1, 2, ... ticks,", prices, 2)
        counts = np.array([validate_float("a count in RLB's prices", n) + 1 for n in prices])
        tick = validate_float("RLB's tick", tick, 1e-9)
        budget = validate_float("RLB's budget for an episode", budget, 0, MAX_AMOUNT)
        width = int(budget / tick + 1e-6) + 1
        if width * episode > MAX_CELL_COUNT:
            raise InputError(
                f"RLB's table would exceed {MAX_CELL_COUNT:,} cells with budget={budget:g}: "
                f"raise tick={tick:g} or lower episode={episode}"
            )
        mean_ctr = validate_float("RLB's mean_ctr", mean_ctr, 0, 1)
        self._build_table(counts / counts.sum(), mean_ctr, episode, width, tick)

    def set_plan(self, plan: Curve) -> None:
        """Forecast the number of future requests from `plan`."""
        table_end = len(self.state) - len(self._encoded_plan)
        self._encoded_plan = encode_plan(plan)
        self.state = np.append(self.state[:table_end], self._encoded_plan)

    def learn(self, log: pl.DataFrame, time: float) -> None:
        """Rebuild the table from the prices and pCTRs in `log`, unless `prices` was passed."""
        if not self.learns or not compute_price_bounds(log).weight.any():
            return
        landscape = Landscape.fit(log)
        median_price, max_price = landscape.sample(0, np.inf, [0.5, 0.999])
        # A warm start may have no predictions. Its clicks have the same mean.
        rows = log.select("weight", pctr=pl.coalesce("pctr", "click")).drop_nulls()
        if rows.is_empty() or max_price == 0:
            return
        spend_per_request = self.state[_SPEND_PER_REQUEST] or median_price / 8 or max_price
        estimated_episode = _MEDIAN_PRICES_PER_EPISODE * median_price / spend_per_request
        episode = self.episode or int(np.clip(estimated_episode, 100, 4000))
        tick = max(2 * spend_per_request * episode / _LEARNT_WIDTH, 1e-9)
        bids = tick * np.arange(min(max_price / tick + 2, _LEARNT_WIDTH))
        probabilities = np.diff(landscape.win_probability(bids), prepend=0)
        mean_ctr = float(np.average(rows["pctr"], weights=rows["weight"]))
        self._build_table(probabilities, mean_ctr, episode, _LEARNT_WIDTH, tick)

    def _build_table(
        self, probabilities: np.ndarray, mean_ctr: float, episode: int, width: int, tick: float
    ) -> None:
        state = np.zeros(_TABLE_OFFSET + episode * width)
        state[:_EPISODE] = self.state[:_EPISODE]
        state[_EPISODE] = episode
        state[_WIDTH] = width
        state[_TICK] = tick
        state[_MAX_BID_TICKS] = len(probabilities) - 1
        _fill_value_table(probabilities, mean_ctr, state[_TABLE_OFFSET:].reshape(episode, width))
        self.state = np.append(state, self._encoded_plan)

    def __repr__(self) -> str:
        return "RLB()" if self.learns else f"RLB(prices, episode={self.state[_EPISODE]:.0f})"
