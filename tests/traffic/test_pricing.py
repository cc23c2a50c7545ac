"""An exchange that leaves `pricing` unset takes the auction type of its traffic's log."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies

SYNTHETIC = rtb.SyntheticTraffic(100)


@pytest.fixture(scope="module")
def log():
    strategy = strategies.PerImpression(lambda r: r.pctr * (0.3 + r.random))
    bidder = rtb.Bidder("a", models.Oracle(), strategy=strategy)
    traffic = rtb.SyntheticTraffic(2000, features=2, ctr=0.1)
    return rtb.Market(traffic, [bidder], rtb.Exchange(pricing="first")).run(watch="a").bid_log("a")


def test_a_first_price_log_replays_at_its_logged_spend(log):
    bidder = rtb.Bidder("a", models.Constant(0.1), strategy=strategies.Logged())
    result = rtb.Market(rtb.LogTraffic(log), [bidder]).run()
    assert result.summary["spend"][0] == pytest.approx(log["price"].sum(), abs=1e-6)
    assert result.settings["exchange"]["pricing"] == "first"


def test_a_fitted_market_charges_first_price(log):
    bidder = rtb.Bidder("a", models.Constant(0.1), strategy=strategies.PerImpression(lambda r: 0.5))
    summary = rtb.Market(rtb.SyntheticTraffic.fit(log), [bidder]).run().summary
    assert summary["spend"][0] == pytest.approx(0.5 * summary["impressions"][0])
    assert summary["impressions"][0] > 1000


def test_unset_pricing_stays_unset_in_copies(log):
    traffic = rtb.LogTraffic(log)
    market = rtb.Market(SYNTHETIC, [])
    assert market.exchange.pricing == rtb.Exchange().pricing == "gsp"
    for original in (market, copy.deepcopy(market), pickle.loads(pickle.dumps(market))):
        exchange = replace(original.exchange, reserve=0.1)
        on_log = replace(original, traffic=traffic, exchange=exchange)
        assert (on_log.exchange.pricing, on_log.exchange.reserve) == ("first", 0.1)
        assert replace(on_log, traffic=SYNTHETIC).exchange.pricing == "gsp"


def test_explicit_pricing_overrides_the_traffic(log):
    market = rtb.Market(rtb.LogTraffic(log), [])
    for exchange in (rtb.Exchange(pricing="gsp"), replace(market.exchange, pricing="gsp")):
        assert replace(market, exchange=exchange).exchange.pricing == "gsp"
    copied = rtb.Exchange(pricing=market.exchange.pricing)
    assert rtb.Market(SYNTHETIC, [], copied).exchange.pricing == "first"


@pytest.mark.parametrize("create_traffic", [rtb.LogTraffic, rtb.SyntheticTraffic.fit])
def test_a_log_of_both_auction_types_requires_pricing(log, create_traffic):
    is_even_row = pl.Series(np.arange(len(log)) % 2 == 0)
    traffic = create_traffic(log.with_columns(pl.col("first_price") & is_even_row))
    with pytest.raises(rtb.InputError, match=r"first_price.*Exchange\(pricing="):
        rtb.Market(traffic, [])
    assert rtb.Market(traffic, [], rtb.Exchange(pricing="first")).exchange.pricing == "first"
