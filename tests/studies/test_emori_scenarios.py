import numpy as np
import polars as pl
import pytest

from rtbsim import models, studies
from scenarios import algorithm1, cold_start, confounding, feedback_loop, iv_bidder


def test_algorithm_1_draws_what_the_paper_states():
    rng = np.random.default_rng(0)
    coefficients = rng.normal(0.1, 1, (3, 25))
    coefficients[2] = 0
    rows = algorithm1.draw_rows(rng, coefficients, 40_000)
    variances = rows.select(*algorithm1.FEATURE_NAMES, "hidden", "bid").var().row(0)
    # A Beta of mean ½ and precision 2 is uniform.
    expected = [100 / 12] * 10 + [0.25] * 10 + [16 / 12] * 5 + [100 / 12, 1 / 12]
    assert variances == pytest.approx(expected, rel=0.03)
    midrange_rows = rows.filter(pl.col("pctr").is_between(0.1, 0.4))
    error = 0.5 / np.sqrt(midrange_rows.height)
    assert midrange_rows["click"].mean() == pytest.approx(
        midrange_rows["pctr"].mean(), abs=3 * error
    )


def test_algorithm_1_shows_the_highest_score_of_each_twenty_ads():
    rng = np.random.default_rng(1)
    log, _ = algorithm1.simulate_auctions(rng, rng.normal(0.1, 1, (3, 25)), 300)
    scores = np.sort(log["bid"].to_numpy().reshape(300, 20))
    won = log.filter("won")
    assert won["bid"].to_numpy() == pytest.approx(scores[:, -1], abs=1e-9)
    assert won["price"].to_numpy() == pytest.approx(scores[:, -2], abs=1e-9)
    assert (log["click"].is_not_null() == log["won"]).all()


def test_cold_start_log_is_weighted_and_has_no_ground_truth():
    market = cold_start.market(ads=5, days=2, requests_per_day=2_000)
    names = [bidder.name for bidder in market.bidders]
    result = market.run(watch=names)
    log = cold_start.build_exchange_log(result, names)
    assert log["won"].sum() == result.summary["impressions"].sum()
    assert log["weight"].sum() == pytest.approx(result.summary["bids"].sum(), rel=0.03)
    assert result.summary["bids"][-1] < 0.5 * result.summary["bids"][0]
    assert not {"hidden", "true_ctr"} & set(log.columns)
    assert log.filter(~pl.col("won"))["click"].is_null().all()


@pytest.mark.parametrize(("correlation", "low", "high"), [(0, 0.9, 1.1), (0.5, 0.5, 0.8)])
def test_ce_is_biased_only_under_confounding(correlation, low, high):
    log, test, _ = confounding.generate_synthetic_data(0, 8_000, correlation=correlation)
    assert low < models.CE().fit(log).predict(test).mean() / test["click"].mean() < high


def test_real_rows_hide_the_tags_and_the_clicks_of_lost_bids(data):
    log, test, _ = confounding.read_real_data(0, data / "ipinyou/nine-campaigns.csv", 84.3)
    assert "usertag" not in {*log.columns, *test.columns}
    assert log.height + test.height == 33_401
    assert 0.3 < log["won"].mean() < 0.7
    assert log.filter(~pl.col("won")).select("click", "price").count().row(0) == (0, 0)
    assert test["click"].null_count() == 0


def test_ad_converges_when_its_bias_matches_the_initial_ads():
    biases = {"old": [1, 1, 1, 1, 1], "late": [9, 1, 2, 1.1, 1], "never": [1, 1, 1, 1, 0.5]}
    snapshots = pl.DataFrame(
        {"ad": ad, "start": int(ad != "old"), "day": day, "truth": 0.1, "pctr": 0.06 * bias}
        for ad, by_day in biases.items()
        for day, bias in enumerate(by_day)
    )
    assert feedback_loop.compute_convergence_times(snapshots, 10).rows() == [(2, True), (10, False)]


def test_best_model_is_selected_on_shared_worlds():
    profits = {"CE": [0.3, 0.3, 0.9, 0.9], "Naive": [0.4, 0.4], "Oracle": [1.0] * 4}
    rows = pl.DataFrame(
        {"model": model, "explore": 0.0, "replication": replication, "profit": profit}
        for model, by_world in profits.items()
        for replication, profit in enumerate(by_world)
    )
    assert "Naive earned most: 40%" in feedback_loop.describe_best_models(rows)
    assert "first 2 worlds" in feedback_loop.describe_best_models(rows)
    assert "worlds" not in feedback_loop.describe_best_models(
        rows.filter(pl.col("model") != "Naive")
    )


def test_recording_predictions_leaves_results_unchanged():
    parameters = {"requests_per_day": 1_000, "days": 10}
    row, daily = feedback_loop.run_replication(parameters, ("CE", 0.1, 0, 5))
    unobserved = feedback_loop.market("CE", 0.1, world_seed=5, **parameters).run(5)
    assert row["expected_profit"] == unobserved.summary["expected_profit"][0]
    assert daily["day"].to_list() == [2, 4, 6, 8]
    assert 1 <= row["effective_ads"] <= 8


def compare_iv(world):
    market = iv_bidder.market(**iv_bidder.WORLDS[world], requests_per_day=200_000, days=4)
    return iv_bidder.compare_models(market, studies.Runner(1), 1, 4).filter(variant="IV")


@pytest.mark.slow
@pytest.mark.parametrize(("world", "min_gain"), [("wins 45%", 0.15), ("two groups", 0.1)])
def test_iv_earns_more_than_ce_against_confounded_demand(world, min_gain):
    iv = compare_iv(world)
    assert studies.interval(iv["gain_over_ce"]).low > 0
    assert iv["gain_over_ce"].mean() > min_gain
    assert 0.85 < iv["last_quarter"].mean() < 1


@pytest.mark.slow
def test_iv_loses_under_three_percent_without_confounding():
    assert compare_iv("no confounding")["gain_over_ce"].mean() > -0.03
