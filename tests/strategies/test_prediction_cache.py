"""Cached predictions equal those computed for each batch."""

import pytest

import rtbsim as rtb
from rtbsim import models, pacing, strategies


class RequestsProxy:
    def __init__(self, requests):
        self._requests = requests

    def __getattr__(self, name):
        return getattr(self._requests, name)


def disable_cache(cls):
    class Uncached(cls):
        def bids(self, requests):
            return super().bids(RequestsProxy(requests))

    return Uncached


def run_market(strategy, model):
    traffic = rtb.SyntheticTraffic(
        36_000, ctr=0.05, conversions=rtb.Conversions(0.5, delay="1min"), outside=rtb.Outside(0.02)
    )
    bidder = rtb.Bidder("a", model, 1, strategy, pacing.Dual(), budget=100, retrain_every="3h")
    market = rtb.Market(traffic, [bidder], rtb.Exchange(pricing="first"), duration="12h")
    return market.run().timeline


@pytest.mark.parametrize("model", [models.CE(prior=0.05), models.IV(prior=0.05)], ids=["CE", "IV"])
@pytest.mark.parametrize(
    ("cls", "arguments"), [(strategies.Shading, ()), (strategies.TargetCPA, (2, 0.5))]
)
def test_cached_bids_equal_uncached_bids(cls, arguments, model):
    cached = run_market(cls(*arguments), model)
    assert cached["clicks"].sum() > 100
    assert cached.equals(run_market(disable_cache(cls)(*arguments), model))
