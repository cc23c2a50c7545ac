"""A small closed loop in NumPy: one bidder against a price that shares a hidden factor."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit

SLOPES = np.array([0.4, -0.3, 0.3, -0.2, 0.2, 0.1, -0.1, 0.0])
FEATURE_NAMES = [f"x{i}" for i in range(len(SLOPES))]


@dataclass
class AuctionWorld:
    """logit = b + slopes·x + hidden·h. The click value is 1; `median` is price / mean CTR."""

    median: float = 1.0
    correlation: float = 0.5
    hidden: float = 1.0
    ctr: float = 0.003
    first_price: bool = False
    slots: tuple = (1.0,)
    informed_rival_count: int = 1  # the rivals, one a slot, that observe the hidden factor

    def draw_requests(self, rng, row_count):
        """Return the features, the true CTR, and the price of each slot."""
        x = rng.standard_normal((len(SLOPES), row_count), dtype=np.float32)
        hidden_factor = rng.standard_normal(row_count)
        intercept = np.log(self.ctr) - (SLOPES @ SLOPES + self.hidden**2) / 2
        correlations = (
            self.correlation * (np.arange(len(self.slots)) < self.informed_rival_count)[:, None]
        )
        noise = np.sqrt(1 - correlations**2) * rng.standard_normal((len(self.slots), row_count))
        prices = self.median * self.ctr * np.exp(correlations * hidden_factor + noise)
        frame = pl.DataFrame(dict(zip(FEATURE_NAMES, x, strict=True))).with_columns(click_value=1.0)
        return (
            frame,
            expit(intercept + SLOPES @ x + self.hidden * hidden_factor),
            -np.sort(-prices, axis=0),
        )

    def clear_auctions(self, rng, frame, ctr, prices, bid):
        """Return the bidder's log, and each request's expected profit at the second price."""
        slot = (prices >= bid).sum(axis=0)
        won = slot < len(self.slots)
        position = np.append(self.slots, 0.0)[slot]
        price = prices[np.minimum(slot, len(self.slots) - 1), np.arange(len(bid))]
        outcomes = {
            "price": bid if self.first_price else price,
            "position": position,
            "click": 1.0 * (rng.random(len(bid)) < position * ctr),
        }
        log = frame.with_columns(
            *(
                pl.Series(name, np.where(won, values, np.nan), nan_to_null=True)
                for name, values in outcomes.items()
            ),
            bid=bid,
            won=won,
            first_price=won & self.first_price,
        )
        return log, position * (ctr - price)

    def draw_log(self, seed, row_count, jitter=0.0):
        """Return a log of bids that use the slopes but not the hidden factor, and the true CTRs."""
        rng = np.random.default_rng(seed)
        frame, ctr, prices = self.draw_requests(rng, row_count)
        noise = jitter * rng.standard_normal(row_count)
        bid = self.ctr * np.exp(
            frame[FEATURE_NAMES].to_numpy() @ SLOPES - SLOPES @ SLOPES / 2 + noise
        )
        return self.clear_auctions(rng, frame, ctr, prices, bid)[0].with_columns(jitter=noise), ctr


def run_campaign(world, model, seed, round_count=40, request_count=50_000, history_rows=60_000):
    """Return the expected profit per request of each round, refitting on a bounded log."""
    rng = np.random.default_rng(seed)
    retained_logs = []
    profits = []
    for round_index in range(round_count):
        frame, ctr, prices = world.draw_requests(rng, request_count)
        jitter_rate = getattr(model, "wants_jitter", False) * 0.5 / np.sqrt(1 + round_index)
        jitter = (
            0.4 * rng.standard_normal(request_count) * (rng.random(request_count) < jitter_rate)
        )
        bid = getattr(model, "bid_ctr", model.predict)(frame) * np.exp(jitter)
        log, profit = world.clear_auctions(rng, frame, ctr, prices, bid)
        profits.append(profit.mean())
        log = log.with_columns(
            jitter=jitter,
            request=np.arange(request_count) + round_index * request_count,
            user=rng.random(request_count),
        )
        rate = min(1, history_rows / (request_count * (round_index + 1)))
        clicked = pl.col("click").eq_missing(1)
        retained_logs = [pl.concat([*retained_logs, log]).filter(clicked | (pl.col("user") < rate))]
        if retained_logs[0]["click"].sum() >= model.min_clicks:
            model.fit(
                retained_logs[0].with_columns(weight=pl.when(clicked).then(1).otherwise(1 / rate))
            )
    return np.array(profits)
