"""A pacer's multiplier acts once, whichever attributes a strategy reads."""

import numpy as np
import pytest

import rtbsim as rtb
from rtbsim import models, strategies


class QuarterPacer:
    interval = "1h"

    def update(self, status):
        return 0.25


class Delegating(strategies.Strategy):
    per_click = False
    paces_click_value = True

    def __init__(self, strategy):
        self.strategy = strategy

    def bids(self, requests):
        return requests.compute_paced_bids(self.strategy)


def compute_capped_bids(requests):
    return np.minimum(requests.click_value * requests.pctr, 0.3)


@pytest.mark.parametrize(
    ("strategy", "expected_bid"),
    [
        (strategies.PerImpression(lambda requests: 0.8), 0.2),
        (strategies.PerImpression(lambda requests: (requests.click_value, 0.8)[1]), 0.2),
        (strategies.PerImpression(lambda requests: requests.click_value * requests.pctr), 0.25),
        (strategies.PerClick(lambda requests: requests.click_value), 0.25),
        (strategies.PerAuction(lambda state, auction: 0.8), 0.2),
        (strategies.PerAuction(lambda state, auction: (auction.value, 0.8)[1]), 0.2),
        (strategies.PerAuction(lambda state, auction: auction.value * auction.pctr), 0.25),
        (strategies.PerImpression(compute_capped_bids), 0.075),
        (strategies.PerImpression(compute_capped_bids, paces_click_value=True), 0.25),
        (strategies.Linear(cap=0.3), 0.25),
        (strategies.Linear(base=0.4, mean_ctr=0.25), 0.2),
        (strategies.ORTB(c=2), np.sqrt(2 * 0.25 + 4) - 2),
        (strategies.ORTB(c=2, lam=0.5), 0.25 * (np.sqrt(2 * 0.5 / 0.5 + 4) - 2)),
        (Delegating(strategies.Linear(cap=0.3)), 0.25),
        (Delegating(strategies.PerImpression(compute_capped_bids)), 0.075),
    ],
)
def test_multiplier_acts_once(strategy, expected_bid):
    bidder = rtb.Bidder("a", models.Constant(0.5), 2, strategy, QuarterPacer())
    traffic = rtb.SyntheticTraffic(50, outside=None)
    result = rtb.Market(traffic, [bidder], rtb.Exchange(pricing="first")).run()
    assert result.summary["cpm"][0] / 1000 == pytest.approx(expected_bid)
