from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import optimize
from scipy.special import expit, ndtr

import rtbsim as rtb
from rtbsim import models, strategies, studies


def run_with_strategy(traffic, strategy):
    bidder = rtb.Bidder("a", models.Constant(0), strategy=strategy)
    return rtb.Market(traffic, [bidder]).run(watch=["a"]).trace("a").collect()


def test_rows_shown_at_random_have_the_worlds_ctr_and_are_new_to_the_run():
    traffic = rtb.SyntheticTraffic(2_000, ctr=0.05, drift=rtb.Drift(ctr=1))
    test = studies.shown_at_random(traffic, 20_000)
    assert test.height == 20_000
    assert "ad" not in test.columns
    for ctr in (test["true_ctr"], test["pctr"]):
        assert ctr.mean() == pytest.approx(0.05, abs=4 * ctr.std() / np.sqrt(20_000))
    run_rows = rtb.Market(traffic, [rtb.Bidder("a")]).run(watch=["a"]).bid_log("a")
    assert test.join(run_rows, on=["x0", "x1", "x2"]).is_empty()


def test_each_ad_shown_at_random_has_the_ctr_that_it_has_in_a_market():
    traffic = rtb.SyntheticTraffic(8_000, ctr=0.05, ad_spread=1)
    test = studies.shown_at_random(traffic, 8_000, ["red", "blue"])
    for ad in ("red", "blue"):
        market = rtb.Market(traffic, [rtb.Bidder("a", models.Constant(0.1), ad=ad)])
        run_rows = market.run(watch=["a"]).trace("a").collect()["true_ctr"]
        standard_error = run_rows.std() * np.sqrt(2 / 8_000)
        assert test.filter(ad=ad)["true_ctr"].mean() == pytest.approx(
            run_rows.mean(), abs=4 * standard_error
        )


def test_the_best_bid_is_the_expected_value_of_the_marginal_impression():
    """With a normal hidden factor, its distribution given the price is normal and known."""
    traffic = rtb.SyntheticTraffic(300, outside=rtb.Outside(0.004, correlation=0.5))
    trace = run_with_strategy(traffic, studies.best_bid(traffic, 2.0)).head(30)
    constant, *slopes = traffic.coefficients()
    points, weights = np.polynomial.hermite_e.hermegauss(20)

    def compute_surplus(z_score, logit):
        ctr = weights @ expit(logit + 0.5 * z_score + np.sqrt(0.75) * points) / weights.sum()
        return 2.0 * ctr - 0.004 * np.exp(z_score)

    logits = constant + trace.select("^x.$").to_numpy() @ slopes
    expected = [
        0.004 * np.exp(optimize.brentq(compute_surplus, -9, 9, (logit,))) for logit in logits
    ]
    assert trace["bid"].to_numpy() == pytest.approx(expected, rel=0.03, abs=1e-5)


@pytest.mark.parametrize("shape", ["uniform", "skewed", "two_groups"])
def test_no_multiple_of_the_best_bid_earns_more(shape):
    outside = rtb.Outside(0.002, correlation=0.5)
    traffic = rtb.SyntheticTraffic(200_000, outside=outside, hidden_shape=shape)
    trace = run_with_strategy(traffic, studies.best_bid(traffic))
    low, best, high = (
        trace.filter(scale * pl.col("bid") > pl.col("true_price"))
        .select(pl.col("true_ctr") - pl.col("true_price"))
        .sum()
        .item()
        for scale in (0.8, 1, 1.25)
    )
    assert best > max(low, high)


def test_the_best_bid_refuses_unsupported_traffic():
    changes = {
        "no outside demand": {"outside": None},
        "fatigue=0.1": {"users": rtb.Users(10, fatigue=0.1)},
        "world_seed=None": {"world_seed": None},
        "different requests": {"requests_per_day": 0},
    }
    for pattern, change in changes.items():
        with pytest.raises(rtb.InputError, match=f"best bid needs.*{pattern}"):
            studies.best_bid(replace(rtb.SyntheticTraffic(), **change), rows=1000)
    with pytest.raises(rtb.InputError, match=r"best bid needs.*squash=0\.5"):
        studies.best_bid(rtb.SyntheticTraffic(), exchange=rtb.Exchange(squash=0.5))
    with pytest.raises(rtb.InputError, match="value must be from 0"):
        studies.best_bid(rtb.SyntheticTraffic(), pl.col("x0"), rows=1000)


def compute_profit(traffic, strategy, value=1.0, exchange=None, rivals=(), ad=None):
    bidder = rtb.Bidder("a", models.Oracle(hidden=False), value, strategy, ad=ad)
    market = rtb.Market(traffic, [bidder, *rivals], exchange or rtb.Exchange())
    return market.run(1).summary["expected_profit"][0]


def test_the_estimated_best_bid_earns_what_the_exact_one_does():
    traffic = rtb.SyntheticTraffic(100_000, ctr=0.01, outside=rtb.Outside(0.0075, correlation=0.5))
    exact = compute_profit(traffic, studies.best_bid(traffic))
    estimated = compute_profit(traffic, studies.best_bid(traffic, rows=100_000))
    assert estimated == pytest.approx(exact, rel=0.01)
    assert estimated > 1.03 * compute_profit(traffic, None)


def test_the_best_first_price_bid_is_the_theoretical_one_where_prices_depend_on_features():
    """The bid b maximises (v - b) P(price < b), for a log-normal price with a known median."""
    outside = rtb.Outside(0.005, spread=0.6, signal=0.8, signal_correlation=0.3)
    traffic = rtb.SyntheticTraffic(8_000, ctr=0.01, outside=outside)
    block = traffic.open(1, 86_400).read_block()
    exchange = rtb.Exchange(pricing="first")
    value = 1.0 + 2 * (pl.col("x0") > 0)
    strategy = studies.best_bid(traffic, value, ad="red", exchange=exchange, rows=50_000)
    bidder = rtb.Bidder("a", models.Oracle(hidden=False), value, strategy, ad="red")
    trace = rtb.Market(traffic, [bidder], exchange).run(1, watch=["a"]).trace("a").collect()[:2000]
    median = 0.005 * np.exp(block.log_price_shift[:2000, None])
    values = (trace["pctr"] * trace["own_value"]).to_numpy()[:, None]

    def compute_surplus(bids):
        return (values - bids) * ndtr(np.log(np.maximum(bids, 1e-12) / median) / 0.6)

    best = compute_surplus(values * np.linspace(0, 1, 400)).max(axis=1).sum()
    assert compute_surplus(trace["bid"].to_numpy()[:, None]).sum() > 0.995 * best


def test_the_best_bid_takes_a_free_lower_slot_where_that_earns_more():
    """The slots earn v - price and v / 2, so the first is worth its price up to v / 2."""
    traffic = rtb.SyntheticTraffic(30_000, ctr=0.01, hidden=0)
    exchange = rtb.Exchange([1, 0.5])
    half_value = strategies.Linear(0.5)
    expected = compute_profit(traffic, half_value, exchange=exchange)
    strategy = studies.best_bid(traffic, exchange=exchange, rows=30_000)
    assert compute_profit(traffic, strategy, exchange=exchange) == pytest.approx(expected, rel=3e-3)
    assert expected > 1.03 * compute_profit(traffic, None, exchange=exchange)


def test_the_best_bid_avoids_the_winners_curse_against_an_informed_rival():
    """The rival bids 1.1 times the true CTR, so every win at second price is a loss."""
    traffic = rtb.SyntheticTraffic(20_000, ctr=0.01, outside=None)
    rivals = [rtb.Bidder("rival", models.Oracle(), 1.1)]
    strategy = studies.best_bid(traffic, rivals=rivals, rows=20_000)
    truthful_loss = -compute_profit(traffic, None, rivals=rivals)
    assert 0 <= -compute_profit(traffic, strategy, rivals=rivals) < 0.05 * truthful_loss


def test_the_best_bid_exceeds_the_mean_value_where_cheap_traffic_never_clicks():
    """Any serious bid wins every bot, so the marginal impression has the CTR of a human."""
    outside = rtb.Outside(0.01, spread=0.5)
    traffic = rtb.SyntheticTraffic(30_000, ctr=0.01, outside=outside, bots=rtb.Bots(0.4, 0.01))
    expected = compute_profit(traffic, strategies.Linear(1 / 0.6))
    strategy = studies.best_bid(traffic, rows=60_000)
    assert compute_profit(traffic, strategy) == pytest.approx(expected, rel=0.01)
    assert expected > 1.05 * compute_profit(traffic, None)


def test_rows_shown_at_random_are_calibrated_in_the_realistic_world():
    test = studies.shown_at_random(rtb.SyntheticTraffic.realistic(ctr=0.02), 30_000, ["red"])
    for half in test.sort("pctr").iter_slices(15_000):
        errors = half["true_ctr"] - half["pctr"]
        assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(15_000)
