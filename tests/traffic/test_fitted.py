"""Traffic fitted to generated logs with a known ground truth."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import ks_2samp

import rtbsim as rtb
from rtbsim import models, strategies

HIGHEST_BIDDER = rtb.Bidder(
    "all", models.Constant(1), strategy=strategies.PerImpression(lambda _: 1e5)
)


def draw_log(row_count, seed):
    """Two days, with three times the rate after noon. Prices depend on the site and the floor."""
    rng = np.random.default_rng(seed)
    is_afternoon = rng.random(row_count) < 0.75
    is_premium = rng.random(row_count) < 0.3
    x, hidden = rng.normal(size=(2, row_count))
    floor = np.where(rng.random(row_count) < 0.4, 0.02, 0.0)
    ctr = 1 / (1 + np.exp(3.5 - 0.8 * x - 0.5 * hidden))
    return pl.DataFrame(
        {
            "time": 43_200
            * (2 * rng.integers(2, size=row_count) + is_afternoon + rng.random(row_count)),
            "click": (rng.random(row_count) < ctr).astype(int),
            "price": np.maximum(0.02 * np.exp(is_premium + 0.7 * hidden), floor).round(3),
            "floor": floor,
            "site": np.where(is_premium, "premium", "plain"),
            "late": is_afternoon,
            "x": 50 + 10 * x,
            "true_ctr": ctr,
        }
    ).sort("time")


def simulate_requests(traffic, duration="2d", seed=0, **settings):
    result = rtb.Market(traffic, [HIGHEST_BIDDER], duration=duration, **settings).run(
        seed, watch=["all"]
    )
    return result.bid_log("all", truth=True)


@pytest.fixture(scope="module")
def log():
    return draw_log(60_000, 0).drop("true_ctr")


@pytest.fixture(scope="module")
def traffic(log):
    return rtb.SyntheticTraffic.fit(log)


def assert_same_distribution(simulated, real):
    assert len(simulated) == pytest.approx(len(real), rel=0.04)
    for site in ("premium", "plain"):
        prices = (rows.filter(site=site)["price"].round(6) for rows in (simulated, real))
        assert ks_2samp(*prices).statistic < 0.04
    at_floor = pl.col("price") <= pl.col("floor")
    fractions = [rows.select(at_floor.mean()).item() for rows in (simulated, real)]
    assert fractions[0] == pytest.approx(fractions[1], abs=0.015)
    for predicate in (pl.col("x") > 55, pl.col("x") < 50, pl.col("price") > 0.05):
        ctrs = [rows.filter(predicate)["true_ctr"].mean() for rows in (simulated, real)]
        assert ctrs[0] == pytest.approx(ctrs[1], rel=0.12)


def test_fitted_traffic_matches_held_out_rows(traffic):
    simulated = simulate_requests(traffic)
    assert_same_distribution(simulated, draw_log(60_000, 1))
    is_late = simulated["late"].cast(pl.String) == "true"
    assert (is_late == (simulated["time"] % 86_400 >= 43_200)).all()
    assert is_late.mean() == pytest.approx(0.75, abs=0.01)


def test_the_fit_uses_row_weights(log):
    sample = log.filter((pl.col("click") == 1) | (pl.int_range(pl.len()) % 5 == 0))
    traffic = rtb.SyntheticTraffic.fit(sample, nonclick_weight=5, unit="impression")
    assert_same_distribution(simulate_requests(traffic), draw_log(60_000, 1))


def test_censored_prices_are_imputed():
    log = draw_log(40_000, 2).with_columns(won=pl.col("price") < 0.04, bid=0.04)
    censored_log = log.drop("true_ctr").with_columns(pl.when("won").then(pl.col("price", "click")))
    simulated = simulate_requests(rtb.SyntheticTraffic.fit(censored_log))
    assert censored_log["price"].mean() < 0.6 * log["price"].mean()
    assert simulated["price"].mean() == pytest.approx(log["price"].mean(), rel=0.15)


def test_the_week_comes_from_weekday_and_hour_without_times():
    rng = np.random.default_rng(0)
    weekday = rng.choice(7, 30_000, p=np.arange(1, 8) / 28)
    log = pl.DataFrame({"weekday": weekday, "hour": rng.integers(6, 24, 30_000)}).cast(pl.String)
    log = log.with_columns(click=pl.int_range(pl.len()) % 50 == 0, price=1.0)
    simulated = simulate_requests(rtb.SyntheticTraffic.fit(log), "7d")
    assert (simulated["weekday"].cast(int) == simulated["time"] // 86_400).all()
    assert (simulated["hour"].cast(int) == simulated["time"] // 3600 % 24).all()
    assert np.bincount(simulated["weekday"].cast(int)) == pytest.approx(np.bincount(weekday), 0.1)


def test_a_log_without_times_or_features_counts_as_one_day():
    log = pl.DataFrame({"click": [1, 0, 0, 0] * 500, "price": [0.0, 1.0, 1.0, 3.0] * 500})
    simulated = simulate_requests(rtb.SyntheticTraffic.fit(log.with_columns(won=True)), "10d")
    assert len(simulated) == pytest.approx(20_000, rel=0.03)
    assert (simulated["price"] == 1).mean() == pytest.approx(0.5, abs=0.02)
    assert set(simulated["price"]) == {0, 1, 3}


def test_settings_override_fitted_values(log):
    users = rtb.Users(500, taste=1.0)
    bursts = [rtb.Burst(0, "12h", 3)]
    traffic = rtb.SyntheticTraffic.fit(
        log, requests_per_day=10_000, ctr=0.01, users=users, bursts=bursts
    )

    def halve_rate(sim):
        yield sim.wait("1d")
        sim.traffic.rate = 0.5

    simulated = simulate_requests(traffic, processes=[halve_rate])
    half_day_counts = np.bincount((simulated["time"] // 43_200).cast(int))
    assert half_day_counts == pytest.approx([7500, 7500, 1250, 3750], rel=0.1)
    assert simulated["user"].n_unique() == 500
    assert simulated["true_ctr"].mean() == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("ad", [None, "red"])
@pytest.mark.parametrize("hidden", [True, False])
def test_oracle_is_calibrated(traffic, ad, hidden):
    bidder = rtb.Bidder("a", models.Oracle(hidden), strategy=HIGHEST_BIDDER.strategy, ad=ad)
    row = rtb.Market(traffic, [bidder]).run().summary.row(0, named=True)
    assert row["predicted_clicks"] == pytest.approx(row["expected_clicks"], rel=0.02)
    assert abs(row["clicks"] - row["expected_clicks"]) < 4 * row["expected_clicks"] ** 0.5
    assert (row["expected_clicks"] / row["bids"] == pytest.approx(traffic.ctr, 0.03)) == (not ad)


def test_requests_depend_on_the_seed_and_not_on_events(traffic):
    expected = simulate_requests(traffic, "1d")
    assert simulate_requests(traffic, "1d", report_every=777).equals(expected)
    assert not simulate_requests(traffic, "1d", seed=1)["x"].head(50).equals(expected["x"].head(50))


def test_invalid_settings_and_logs_are_refused(log):
    with pytest.raises(rtb.InputError, match="no setting 'outside'"):
        rtb.SyntheticTraffic.fit(log, outside=rtb.Outside())
    with pytest.raises(rtb.InputError, match="no clicks"):
        rtb.SyntheticTraffic.fit(log.head(500).with_columns(click=0))
    with pytest.raises(rtb.InputError, match="no rows"):
        rtb.SyntheticTraffic.fit(log.clear())


def test_the_ctr_of_a_down_sampled_log_with_rare_categories_is_the_observed_one():
    rng = np.random.default_rng(0)
    site = rng.integers(1500, size=6000)
    click = rng.random(6000) < 0.02 + 0.15 * (site % 3 == 0)
    weight = np.where(click, 1.0, 50.0)
    log = pl.DataFrame(
        {"click": click, "price": rng.lognormal(-5, 1, 6000), "weight": weight, "site": site}
    ).with_columns(site=pl.format("site {}", "site"))
    assert rtb.SyntheticTraffic.fit(log).ctr == pytest.approx(click.sum() / weight.sum())
