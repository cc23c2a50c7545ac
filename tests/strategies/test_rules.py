from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim.studies import hindsight


def create_requests(pctr, click_value=1.0):
    return SimpleNamespace(pctr=np.array(pctr), click_value=click_value)


def run_market(strategy, unit=1.0, pricing="gsp", median=0.0015, budget=None, seed=0):
    traffic = rtb.SyntheticTraffic(30_000, outside=rtb.Outside(median * unit, correlation=0.4))
    budget = budget and budget * unit
    bidder = rtb.Bidder("me", models.Oracle(), unit, strategy, budget=budget, retrain_every="2h")
    market = rtb.Market(traffic, [bidder], rtb.Exchange(pricing=pricing), burn_in="8h")
    return market.run(seed, watch="me")


def test_ortb_matches_the_published_value():
    assert strategies.ORTB(50, 5.2e-7).bids(create_requests([0.001])) == pytest.approx(
        264.09, abs=0.005
    )


def test_ortb_learns_the_median_price():
    prices = np.random.default_rng(0).lognormal(np.log(40), 1, 5000)
    strategy = strategies.ORTB()
    strategy.learn(pl.DataFrame({"price": prices}), 0.0)
    assert strategy.c == pytest.approx(40, rel=0.05)


def test_linear_rounds_down_to_whole_ticks():
    bids = strategies.Linear(tick=0.1, cap=0.5).bids(create_requests([0.3, 0.29, 0.9]))
    assert bids == pytest.approx([0.3, 0.2, 0.5])


@pytest.mark.parametrize(
    ("create_strategy", "settings"),
    [
        (strategies.Linear, {}),
        (strategies.ORTB, {}),
        (strategies.RLB, {"budget": 3}),
        (strategies.Shading, {"pricing": "first"}),
    ],
)
def test_defaults_suit_any_currency(create_strategy, settings):
    small, large = (run_market(create_strategy(), unit, **settings).summary for unit in (1, 1e4))
    assert small["impressions"][0] > 100
    assert large["expected_clicks"][0] == pytest.approx(small["expected_clicks"][0], rel=0.03)
    assert large["spend"][0] / 1e4 == pytest.approx(small["spend"][0], rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.5, 10])
def test_rlb_does_as_well_on_learnt_prices_as_on_the_true_ones(budget):
    def run_with_strategy(strategy):
        bidder = rtb.Bidder(
            "me", models.Oracle(), strategy=strategy, budget=budget, retrain_every="2h"
        )
        traffic = rtb.SyntheticTraffic(30_000, curve=rtb.Curve.flat())
        return rtb.Market(traffic, [bidder]).run(watch="me")

    result = run_with_strategy(strategies.RLB())
    tick = budget / 30_000
    ticks = np.ceil(result.trace("me").collect()["true_price"].to_numpy() / tick).clip(max=1501)
    informed_strategy = strategies.RLB(
        100 * np.bincount(ticks.astype(int)), 0.003, 1500 * tick, tick=tick
    )
    learnt, informed = (
        hindsight(run, "me", "clicks") for run in (result, run_with_strategy(informed_strategy))
    )
    assert learnt.share > informed.share - 0.05
    assert learnt.spend == pytest.approx(budget, rel=0.01)


def test_rlb_plans_from_a_warm_start_without_predictions():
    log = pl.DataFrame({"click": np.arange(1000) < 10, "price": np.linspace(0.001, 0.01, 1000)})
    log = log.with_columns(x0=0.0)

    def get_initial_state(log):
        bidder = rtb.Bidder(
            "me", models.Oracle(), strategy=strategies.RLB(), budget=1, warm_start=log
        )
        return (
            rtb.Market(rtb.SyntheticTraffic(100, 1), [bidder]).start().bidders["me"].strategy.state
        )

    np.testing.assert_allclose(
        get_initial_state(log), get_initial_state(log.with_columns(pctr=0.01))
    )


@pytest.mark.slow
def test_rlb_is_equal_interpreted_and_compiled():
    interpreted, compiled = (
        run_market(strategies.RLB(compile=is_compiled), budget=3) for is_compiled in (False, True)
    )
    assert interpreted.trace("me").collect().equals(compiled.trace("me").collect())


@pytest.mark.parametrize("conditional", [True, False])
def test_shading_maximises_the_expected_surplus(conditional):
    rng = np.random.default_rng(0)
    log = pl.DataFrame({"price": rng.lognormal(0, 0.7, 3000), "pctr": 0.01})
    strategy = strategies.Shading(conditional=conditional)
    values = np.array([0.3, 1, 4, 500])
    strategy.learn(log, 0.0)
    conditions = [log[:1]] * conditional

    def compute_surplus(value, bids):
        return (value - bids) * strategy.landscape.win_probability(
            *[rows.with_columns(log_pctr=np.log(0.01)) for rows in conditions], bids
        )

    for value, bid in zip(values, strategy.compute_optimal_bids(values, log[:4]), strict=True):
        best = compute_surplus(value, np.geomspace(value / 1000, value, 5000)).max()
        assert compute_surplus(value, np.array([bid]))[0] == pytest.approx(best, rel=0.002)


@pytest.mark.parametrize("median", [0.00002, 0.0015, 0.01])
def test_shading_learns_prices_far_from_its_first_bids(median):
    result = run_market(strategies.Shading(), pricing="first", median=median)
    assert hindsight(result, "me").share > 0.9
    assert (result.bid_log("me").select(pl.col("bid") <= pl.col("pctr") + 1e-9).to_series()).all()


class ColumnModel(models.Logged):
    def __init__(self, name):
        object.__setattr__(self, "name", name)

    def predict(self, log):
        return log[self.name].to_numpy()


@pytest.mark.slow
def test_shading_bidders_find_the_equilibrium_of_uniform_values():
    # Three bidders bid 2v/3, and the revenue is the second price's: 1/2.
    values = np.random.default_rng(0).random((3, 120_000))
    log = pl.DataFrame(dict(zip("abc", values, strict=True)) | {"click": 0, "price": 0.0})
    log = log.with_columns(pctr=0.5, won=True)
    shading = strategies.Shading(conditional=False)
    bidders = [rtb.Bidder(name, ColumnModel(name), strategy=shading, memory="4h") for name in "abc"]
    market = rtb.Market(rtb.LogTraffic(log), bidders, rtb.Exchange(pricing="first"), burn_in="20h")
    exchange = market.run().exchange
    assert exchange["revenue"].sum() / exchange["requests"].sum() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(
    "create_strategy",
    [
        lambda: strategies.Linear(base=1),
        lambda: strategies.Linear(tick=0),
        lambda: strategies.ORTB(c=-1),
        lambda: strategies.RLB([1, 2, 3]),
        lambda: strategies.RLB([1, 2, 3], 0.01, 1e9),
        lambda: strategies.RLB(budget=5),
        lambda: strategies.Shading(explore=2),
    ],
)
def test_bad_settings_are_refused(create_strategy):
    with pytest.raises(rtb.InputError):
        create_strategy()
