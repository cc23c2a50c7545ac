"""The wide market: many bidders with fixed models, which times the auction engine alone."""

import numpy as np
from timing import time_best_call

import rtbsim as rtb
from rtbsim import models

SLOTS = [1.0, 0.8, 0.6]
CONTROL_STEP_COUNT = 48
CTR = 0.003


class ConstantPacer:
    """Wakes as a pacer does and changes nothing, like the peer's bidders at its control steps."""

    interval = 86400 / CONTROL_STEP_COUNT

    def update(self, status):
        return 1.0


def draw_coefficients(bidder_count, feature_count=8):
    """Return each bidder's model: the true coefficients plus independent errors."""
    true_coefficients = rtb.SyntheticTraffic(features=feature_count, ctr=CTR).coefficients()
    shape = (bidder_count, feature_count + 1)
    return true_coefficients + np.random.default_rng(1).normal(0, 0.6 / feature_count**0.5, shape)


def create_wide_market(
    request_count=5e6,
    bidder_count=48,
    feature_count=8,
    day_count=1,
    exchange=None,
    traffic_settings=None,
    budgets=None,
    values=None,
    has_oracles=False,
    **bidder_settings,
):
    """Return a market of logistic bidders, or of `Oracle` bidders on distinct ads, in 3 slots."""
    budgets = np.full(bidder_count, 1e9) if budgets is None else budgets
    values = np.ones(bidder_count) if values is None else values
    bidders = [
        rtb.Bidder(
            f"b{index}",
            models.Oracle() if has_oracles else models.Logistic(coefficients),
            values[index],
            budget=budgets[index],
            ad=f"ad{index}" if has_oracles else None,
            **{"pacer": ConstantPacer()} | bidder_settings,
        )
        for index, coefficients in enumerate(draw_coefficients(bidder_count, feature_count))
    ]
    settings = {"ctr": CTR, "outside": None, "curve": rtb.Curve.flat()} | (traffic_settings or {})
    traffic = rtb.SyntheticTraffic(request_count / day_count, feature_count, **settings)
    return rtb.Market(traffic, bidders, exchange or rtb.Exchange(SLOTS), day_count * 86400)


def compute_binding_budgets():
    """Return half of what each bidder of the wide market spends with a slack budget."""
    return create_wide_market().run().summary["spend"].to_numpy() / 2


def measure_auction_rate(market, repeat_count=3, **options):
    """Return auctions per second through `Market.run`, traffic and predictions included."""
    seconds, result = time_best_call(lambda: market.run(0, **options), repeat_count)
    return result.exchange["requests"].sum() / seconds
