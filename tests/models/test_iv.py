import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

import rtbsim as rtb
from rtbsim import models, pacing
from rtbsim.errors import InputError
from rtbsim.models.control_function import CONTROL_GRID, BidTable
from tests.models.closed_loop import FEATURE_NAMES, AuctionWorld


@pytest.mark.parametrize(
    ("world", "jitter"),
    [
        (AuctionWorld(1.5, ctr=0.03), 0.0),
        (AuctionWorld(1.5, ctr=0.03, first_price=True), 0.8),
        (AuctionWorld(1.5, ctr=0.03, slots=(1, 0.6), informed_rival_count=2), 0.0),
        (AuctionWorld(1.5, ctr=0.03, slots=(1, 0.6, 0.3), informed_rival_count=3), 0.0),
    ],
    ids=["second price", "probit", "two slots", "three slots"],
)
def test_iv_recovers_the_mean_ctr_where_ce_is_biased(world, jitter):
    log, ctr = world.draw_log(0, 500_000, jitter)
    model = models.IV().fit(log)
    assert not model.weak
    assert models.CE().fit(log).predict(log).mean() < 0.7 * ctr.mean()
    # With several slots the model is an approximation: it leaves out what the slot won says of u.
    tolerance = 0.1 if len(world.slots) == 1 else 0.15
    assert model.predict(log).mean() == pytest.approx(ctr.mean(), rel=tolerance)
    intercept, *slopes = model.linear(FEATURE_NAMES)
    assert np.allclose(
        expit(intercept + log[FEATURE_NAMES].to_numpy() @ slopes), model.predict(log)
    )


def test_with_several_slots_iv_corrects_the_average():
    log, ctr = AuctionWorld(1.5, 0.8, ctr=0.03, slots=(1, 0.6)).draw_log(0, 200_000)
    model = models.IV().fit(log)
    uncorrected = models.CE().fit(log).predict(log)
    assert uncorrected.mean() < 0.8 * ctr.mean()
    assert model.predict(log).mean() == pytest.approx(ctr.mean(), rel=0.1)


def test_a_reserve_and_explored_rows_are_not_exact_prices():
    world = AuctionWorld(1.5, ctr=0.03)
    rng = np.random.default_rng(0)
    frame, ctr, prices = world.draw_requests(rng, 300_000)
    explored = rng.random(len(ctr)) < 0.1
    prices = np.where(explored, 0.025, np.maximum(prices, 0.025))
    log = world.clear_auctions(rng, frame, ctr, prices, np.full(len(ctr), 0.06))[0]
    model = models.IV().fit(log.with_columns(explored=explored))
    assert model.spread == pytest.approx(1, abs=0.05)
    assert model.predict(log).mean() == pytest.approx(ctr.mean(), rel=0.05)


@pytest.mark.parametrize("dropped", [[], ["jitter"], ["jitter", "bid", "price"]])
def test_a_bid_that_is_a_function_of_the_features_is_no_instrument(dropped):
    log = AuctionWorld(ctr=0.03, first_price=True).draw_log(0, 50_000)[0].drop(dropped)
    model = models.IV().fit(log)
    assert model.weak
    assert (model.bid_ctr(log) == models.CE().fit(log).predict(log)).all()


@pytest.mark.parametrize("weight", [1, 20])
def test_rare_categories_do_not_turn_kappa_negative(weight):
    """Expensive sites have a higher CTR, but too few clicks to fit their own coefficients."""
    rng = np.random.default_rng(0)
    row_count = 150_000
    site = rng.integers(1_000, size=row_count)
    site_effect = rng.normal(0, 0.8, 1_000)[site]
    price = np.exp(site_effect + rng.normal(0, 0.6, row_count))
    bid = rng.lognormal(size=row_count)
    click = rng.random(row_count) < expit(site_effect - 4.5)
    log = pl.DataFrame({"site": site.astype(str), "bid": bid, "won": bid > price, "click": click})
    log = log.filter(click | (rng.random(row_count) < 1 / weight))
    log = log.with_columns(weight=pl.when("click").then(1).otherwise(weight))
    model = models.IV(penalty=10).fit(log.with_columns(pl.when("won").then("click")))
    assert not model.weak
    # A site's residual in the first stage is a hidden factor, so a positive κ is valid.
    assert model.raw_kappa > -2 * model.kappa_error


def test_kappas_standard_error_is_calibrated_on_weighted_rows():
    z_scores = []
    clicked = pl.col("click").eq_missing(1)
    for seed in range(40):
        log = AuctionWorld(ctr=0.02, correlation=0).draw_log(seed, 30_000)[0]
        log = log.filter(clicked | (pl.int_range(pl.len()) % 30 == 0))
        model = models.IV().fit(log.with_columns(weight=pl.when(clicked).then(1).otherwise(30)))
        z_scores.append(model.raw_kappa / model.kappa_error)
    assert abs(np.mean(z_scores)) < 3 / np.sqrt(40)
    assert np.std(z_scores) == pytest.approx(1, abs=3 / np.sqrt(80))


@pytest.mark.parametrize("kappa", [-0.5, 0.5, 1.3])
@pytest.mark.parametrize("logit", [-7.0, -2.5])
def test_the_table_finds_the_most_profitable_bid(kappa, logit):
    """With κ above the spread, the root of bid = value × marginal CTR is a minimum."""
    table = BidTable.from_effect(kappa * np.minimum(CONTROL_GRID, 2), 1.0, 0.2)
    u = np.linspace(-7, 7, 5001)
    for value in np.array([0.3, 0.7, 1.5, 4]) / expit(logit):
        gain = value * expit(logit + kappa * np.minimum(u, 2))
        profit = np.cumsum((gain - np.exp(u)) * stats.norm.pdf(u)) * (u[1] - u[0])
        bid = value * table.prepare_bid_ctr(np.array([logit]), np.zeros(1))(value, 0)[0]
        assert np.interp(np.log(bid), u, profit) >= 0.99 * profit.max() - 1e-4


def test_bid_ctr_needs_the_click_value():
    log = AuctionWorld(ctr=0.03).draw_log(0, 50_000)[0]
    model = models.IV().fit(log)
    assert (model.bid_ctr(log[5:9]) == model.bid_ctr(log)[5:9]).all()
    assert np.median(model.bid_ctr(log.with_columns(click_value=4.0)) / model.bid_ctr(log)) > 1.3
    with pytest.raises(InputError, match="click_value"):
        model.bid_ctr(log.drop("click_value"))


def test_bid_ctr_stays_below_a_floor_that_the_mean_ctr_cannot_cover():
    log = AuctionWorld(ctr=0.03).draw_log(0, 50_000)[0]
    model = models.IV().fit(log)
    log = log.with_columns(click_value=4.0)
    value = 4 * model.predict(log)
    bid = 4 * model.bid_ctr(log)
    assert np.mean(bid > 1.05 * value) > 0.5
    assert (4 * model.bid_ctr(log.with_columns(floor=1.05 * value)) <= value).all()
    assert np.array_equal(4 * model.bid_ctr(log.with_columns(floor=0.95 * value)), bid)


def test_the_model_converges_to_ce_as_kappa_approaches_zero():
    """Small κ must mean a small change, or a refit near the threshold would flip the model."""
    small_kappa_count = 0
    for seed in range(12):
        log = AuctionWorld(ctr=0.02, correlation=0.05, slots=(1, 0.6)).draw_log(seed, 40_000)[0]
        model = models.IV().fit(log)
        uncorrected = models.CE().fit(log)
        change = np.log(model.predict(log).mean() / uncorrected.predict(log).mean())
        assert abs(change) <= 1.5 * abs(model.kappa) + 1e-9
        assert change * model.kappa >= 0
        small_kappa_count += 0 < abs(model.kappa) < 0.1
    assert small_kappa_count


@pytest.mark.parametrize("first_price", [False, True])
def test_jitter_is_requested_only_without_observed_prices(first_price):
    model = models.IV()
    assert not model.wants_jitter
    log = AuctionWorld(ctr=0.03, first_price=first_price).draw_log(0, 20_000, 0.4)[0]
    assert model.fit(log).wants_jitter == first_price


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.0, 0.3])
def test_iv_is_steady_and_no_further_from_the_truth_than_ce_among_learners(correlation):
    """Prices are then mostly rivals' scores, which say nothing of the hidden factor."""
    traffic = rtb.SyntheticTraffic(300_000, outside=rtb.Outside(correlation=correlation))
    bidders = [
        rtb.Bidder(
            model_class.__name__, model_class(), budget=250, pacer=pacing.Dual(), retrain_every="8h"
        )
        for model_class in (models.CE, models.EU, models.RR, models.IV)
    ]
    market = rtb.Market(traffic, bidders, rtb.Exchange([1, 0.6]), "5d", "3d", report_every="8h")
    log_error = pl.col("mean_pctr").truediv("mean_true_ctr").log()
    runs = pl.concat(
        market.run(seed)
        .timeline.group_by("bidder")
        .agg(log_error=log_error.mean(), max_change=log_error.diff().abs().max())
        for seed in range(3)
    )
    iv, ce = (runs.filter(bidder=name) for name in ("IV", "CE"))
    assert iv["log_error"].abs().mean() < ce["log_error"].abs().mean() + 0.05
    assert iv["max_change"].max() < 0.12
