"""Replays of logs with censored prices and clicks, against the simulated market that wrote them."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim.traffic.sampling import sample_log

IMPUTATION_COLUMNS = ["imputed_spend_share", "imputed_click_share", "bids_past_log"]


def create_constant_bidder(amount, name="a", **settings):
    strategy = strategies.PerImpression(lambda _: amount)
    return rtb.Bidder(name, models.Constant(0.1), strategy=strategy, **settings)


def create_logged_bidder(**settings):
    return rtb.Bidder("a", models.Constant(0.1), strategy=strategies.Logged(), **settings)


def run_replay(log, bidder, pricing="gsp", seed=0, **settings):
    return rtb.Market(rtb.LogTraffic(log), [bidder], rtb.Exchange(pricing=pricing), **settings).run(
        seed
    )


def get_first_row(result):
    return result.summary.row(0, named=True)


@cache
def generate_log(pricing="gsp", correlation=0.0, floors=None):
    """Return a market's result, its bidder's log, and that log with the ground truth."""
    outside = rtb.Outside(0.02, 0.8, correlation)
    traffic = rtb.SyntheticTraffic(80_000, 2, 0.05, outside, floors=floors)
    strategy = strategies.PerImpression(lambda r: 0.02 * np.exp(2 * r.random - 1))
    bidder = rtb.Bidder("a", models.Constant(0.05), strategy=strategy)
    result = rtb.Market(traffic, [bidder], rtb.Exchange(pricing=pricing)).run(1, watch=["a"])
    return result, result.bid_log("a"), result.bid_log("a", truth=True)


@pytest.mark.parametrize("pricing", ["gsp", "first"])
@pytest.mark.parametrize("floors", [None, rtb.Floors(0.015, share=0.3)])
def test_logged_bids_reproduce_the_log_and_impute_nothing(pricing, floors):
    original, log, _ = generate_log(pricing, floors=floors)
    replayed = run_replay(log, create_logged_bidder(), pricing, seed=5)
    for metric in ("impressions", "clicks", "spend"):
        assert get_first_row(replayed)[metric] == get_first_row(original)[metric]
    assert (
        get_first_row(replayed)["imputed_spend_share"],
        get_first_row(replayed)["imputed_click_share"],
    ) == (0, 0)
    assert not replayed.warnings


@pytest.mark.parametrize("pricing, correlation", [("gsp", 0), ("gsp", 0.6), ("first", 0)])
def test_a_higher_bid_matches_the_counterfactual_ground_truth(pricing, correlation):
    _, log, truth = generate_log(pricing, correlation)
    won = truth.filter(pl.col("true_price") < 0.06)
    result = run_replay(log, create_constant_bidder(0.06))
    row = get_first_row(result)
    lost_in_log = won.filter(~pl.col("won"))
    assert row["impressions"] == pytest.approx(len(won), rel=0.01)
    assert row["spend"] == pytest.approx(won["true_price"].sum(), rel=0.02)
    assert row["clicks"] == pytest.approx(won["true_ctr"].sum(), rel=0.07)
    censored = lost_in_log if pricing == "gsp" else won
    fraction = censored["true_price"].sum() / won["true_price"].sum()
    assert row["imputed_spend_share"] == pytest.approx(fraction, abs=0.01)
    fraction = lost_in_log["true_ctr"].sum() / won["true_ctr"].sum()
    assert row["imputed_click_share"] == pytest.approx(fraction, abs=0.03)
    assert f"{row['imputed_spend_share']:.1%} of its spend" in result.warnings[-1]


def test_features_alone_underpredict_lost_clicks_under_confounding():
    _, log, truth = generate_log("gsp", 0.6)
    lost = truth.filter(~pl.col("won"))
    assert models.CE().fit(log).predict(lost).sum() < 0.7 * lost["true_ctr"].sum()


@pytest.mark.parametrize("pricing", ["gsp", "first"])
def test_imputed_prices_respect_the_censoring_bounds(pricing):
    _, log, _ = generate_log(pricing)
    market = rtb.Market(
        rtb.LogTraffic(log), [create_constant_bidder(1e5)], rtb.Exchange(pricing="gsp")
    )
    drawn = market.run(record=True).auctions["price"]
    assert ((drawn < log["bid"]) == log["won"]).all()
    assert (drawn == log["price"]).sum() == (log["won"].sum() if pricing == "gsp" else 0)


def test_draws_depend_on_the_seed_but_not_on_streaming_or_events(tmp_path):
    _, log, _ = generate_log()
    log.write_parquet(tmp_path / "log.parquet", row_group_size=7001)
    eager = run_replay(log, create_constant_bidder(0.05)).summary
    streamed = run_replay(
        pl.scan_parquet(tmp_path / "log.parquet"), create_constant_bidder(0.05), report_every=333
    )
    assert streamed.summary.drop("predicted_clicks").equals(eager.drop("predicted_clicks"))
    assert (
        get_first_row(run_replay(log, create_constant_bidder(0.05), seed=1))["spend"]
        != eager["spend"][0]
    )


def test_constant_bids_in_a_first_price_log_cause_a_warning():
    won = np.random.default_rng(0).random(2000) < 0.5
    log = pl.DataFrame({"won": won, "bid": 1.0, "first_price": True}).with_columns(
        price=pl.when("won").then(1.0), click=pl.when("won").then(0)
    )
    messages = run_replay(log, create_constant_bidder(2), "first").warnings
    assert any("imputed prices are unreliable" in message for message in messages)


def test_a_log_of_wins_counts_bids_above_the_logged_bid():
    log = pl.DataFrame(
        {"click": 0, "price": 0.5, "bid": [1.0, 1, 3, 2, 1, 1], "weight": [1.0, 10, 1, 1, 100, 7]}
    )
    result = run_replay(log, create_constant_bidder(2))
    assert get_first_row(result)["bids_past_log"] == 118
    assert "118 of its 120 bids went past" in result.warnings[0]
    assert (
        get_first_row(run_replay(log, create_constant_bidder(2, end=5), burn_in=1))["bids_past_log"]
        == 110
    )
    assert get_first_row(run_replay(log, create_logged_bidder()))["bids_past_log"] == 0


def test_added_and_removed_bidders_are_counted_only_while_active():
    def replace_bidder(sim):
        yield sim.wait(10_000)
        sim.remove("a")
        sim.add(create_constant_bidder(2, "b"))

    log = pl.DataFrame({"click": np.zeros(30_000), "price": 0.5, "bid": 1.0})
    result = run_replay(log, create_constant_bidder(2), processes=[replace_bidder])
    assert result.summary["bids_past_log"].to_list() == [10_000, 20_000]


def test_an_uncensored_log_records_no_imputation_statistics():
    market = rtb.Market(
        rtb.LogTraffic(pl.DataFrame({"click": [0, 1], "price": 1.0})), [create_constant_bidder(2)]
    )
    sim = market.create_simulation()
    assert not sim.context.engine.always_record_sales
    assert not set(IMPUTATION_COLUMNS) & set(sim.finish().summary.columns)


def test_a_sample_is_bounded_unbiased_and_the_same_when_streamed():
    _, log, _ = generate_log()
    sample = sample_log(log, 3000)
    assert len(sample) < 9300
    assert sample["click"].sum() == log["click"].sum() < 3000
    assert sample["weight"].sum() == pytest.approx(len(log), rel=0.05)
    assert (sample["price"] * sample["weight"]).sum() == pytest.approx(log["price"].sum(), rel=0.06)
    assert sample_log(pl.concat(chunk.lazy() for chunk in log.iter_slices(9000)), 3000).equals(
        sample
    )
