"""The replay published by Cai et al. (2017), on iPinYou's campaign 2997 (Liao et al., 2014)."""

import json

import pytest

import rtbsim as rtb
from rtbsim import models, strategies


@pytest.fixture(scope="module")
def log(data):
    return rtb.read_log(data / "ipinyou/2997.test.theta.txt")


@pytest.fixture(scope="module")
def training(data):
    totals = json.loads((data / "ipinyou/campaigns/2997.json").read_text())
    return totals | {"ctr": totals["clk_train"] / totals["imp_train"]}


def replay_log(log, strategy, win_ties=True, **settings):
    budget = rtb.Budget(per_period=rtb.cpm(1969), period=1000)
    settings = {"model": models.Logged(), "retrain_every": None} | settings
    bidder = rtb.Bidder("b", strategy=strategy, budget=budget, **settings)
    row = rtb.Market(rtb.LogTraffic(log, win_ties), [bidder]).run().summary.row(0, named=True)
    return row["impressions"], row["clicks"], round(row["spend"] * 1000, 6)


def create_linear(**settings):
    return strategies.Linear(tick=rtb.cpm(1), cap=rtb.cpm(300), **settings)


def create_rlb(training, **settings):
    prices = training["price_counter_train"]
    return strategies.RLB(prices, training["ctr"], rtb.cpm(1969), tick=rtb.cpm(1), **settings)


def test_bidding_the_training_cost_per_click(log, training):
    value = rtb.cpm(training["cost_train"] / training["clk_train"])
    assert replay_log(log, create_linear(), value=value) == (14_752, 48, 307_751)


@pytest.mark.parametrize(
    ("win_ties", "published"), [(True, (32_208, 71, 203_610)), (False, (29_236, 68, 181_797))]
)
def test_linear(log, training, win_ties, published):
    assert (
        replay_log(log, create_linear(base=rtb.cpm(10), mean_ctr=training["ctr"]), win_ties)
        == published
    )


@pytest.mark.parametrize("compiled", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_rlb(log, training, compiled):
    assert replay_log(log, create_rlb(training, compile=compiled)) == (39_680, 78, 304_375)


def test_rlb_with_the_mean_ctr_for_every_row(log, training):
    model = models.Constant(training["ctr"])
    assert replay_log(log, create_rlb(training), model=model) == (40_395, 80, 306_637)
