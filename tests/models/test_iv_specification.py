"""The specification test of IV, its fallback, and the reuse of a correction between refits."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

from rtbsim import models
from rtbsim.models.control_function import CONTROL_GRID, BidTable
from rtbsim.models.iv_specification import compute_expected_shift
from rtbsim.models.iv_stages import Residuals
from tests.models.closed_loop import AuctionWorld


def draw_log(world_name, seed, row_count):
    """Return a second-price log with one feature, and the true CTR and price of each row."""
    rng = np.random.default_rng(seed)
    x, hidden, noise = rng.normal(size=(3, row_count))
    is_bot = hidden < stats.norm.ppf(0.2)
    logit_shift, log_price = {
        "normal": (hidden, 0.5 * hidden + 0.87 * noise),
        "bots": (0.5 - 3 * is_bot, 0.6 * noise - 2 * is_bot),
        "quadratic": (0.35 * x**2, 0.87 * noise - 0.35 * x**2),
    }[world_name]
    ctr = expit(0.6 * x - 4 + logit_shift)
    price = 0.03 * np.exp(log_price)
    bid = 0.025 * np.exp(0.6 * x)
    log = pl.DataFrame({"x": x, "bid": bid, "won": bid > price, "click_value": 1.0}).with_columns(
        price=pl.when("won").then(price), click=pl.when("won").then(rng.random(row_count) < ctr)
    )
    return log, ctr, price


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("world_name", ["bots", "quadratic"])
def test_a_misspecified_model_is_rejected_and_stays_calibrated(world_name, seed):
    """Without the fallback, the mean pCTR is 1.55 and 0.82 times the truth."""
    log, ctr, price = draw_log(world_name, seed, 150_000)
    model = models.IV().fit(log)
    assert model.specification.verdict == "rejected"
    assert model.specification.p_value < 0.001
    assert f"raw_kappa={model.raw_kappa:.2f}" in model.specification.reason
    uncorrected = models.CE().fit(log).predict(log)
    error = abs(model.predict(log).mean() / ctr.mean() - 1)
    assert error < abs(uncorrected.mean() / ctr.mean() - 1) + 0.05
    assert error < 0.1
    profit = ctr - price
    assert profit[model.bid_ctr(log) > price].sum() > 0.99 * profit[uncorrected > price].sum()


@pytest.mark.parametrize("weight", [1, 20])
def test_the_statistic_is_at_most_chi_squared_for_a_correct_model(weight):
    tests = []
    for seed in range(40):
        log = draw_log("normal", seed, 40_000)[0]
        is_click = pl.col("click").eq_missing(True)
        log = log.filter(is_click | (pl.int_range(pl.len()) % weight == 0))
        log = log.with_columns(weight=pl.when(is_click).then(1).otherwise(weight))
        tests.append(models.IV().fit(log).specification)
    statistics = np.array([test.statistic for test in tests])
    standard_error = np.sqrt(6 / len(tests))
    assert 2 - 2 * standard_error < statistics.mean() < 3 + 2 * standard_error
    assert [test.p_value for test in tests] == pytest.approx(stats.chi2.sf(statistics, 3))
    assert all(test.fallback_weight == 0 for test in tests if test.verdict == "passed")


def test_the_fallback_is_gradual_as_rows_are_added():
    log, ctr, _ = draw_log("quadratic", 0, 60_000)
    fits = [models.IV().fit(log.head(int(count))) for count in np.geomspace(8_000, 60_000, 60)]
    verdicts = {model.specification.verdict for model in fits}
    assert verdicts >= {"passed", "inconclusive", "rejected"}
    calibration = [model.predict(log).mean() / ctr.mean() for model in fits]
    assert np.abs(np.diff(calibration)).max() < 0.08


def test_an_untested_model_gives_its_reason():
    assert "not fitted" in models.IV().specification.reason
    confounded = draw_log("normal", 0, 20_000)[0]
    unconfounded = AuctionWorld(ctr=0.03, correlation=0).draw_log(0, 50_000)[0]
    for model, log, expected in [
        (models.IV(min_strength=1e9), confounded, "min_strength=1e+09"),
        (models.IV(min_clicks=5000), confounded, "min_clicks=5000"),
        (models.IV(), unconfounded, "not significant"),
    ]:
        model.fit(log)
        assert model.specification.verdict == "untested"
        assert expected in model.specification.reason
        assert not model.corrected
        assert np.array_equal(model.bid_ctr(log), models.CE().fit(log).predict(log))


def test_the_test_is_stored_with_the_model(tmp_path):
    log = draw_log("bots", 0, 50_000)[0]
    model = models.IV().fit(log.head(45_000))
    models.save(model, tmp_path / "iv.model")
    loaded = models.load(tmp_path / "iv.model")
    assert loaded.specification == model.specification
    assert loaded.specification.verdict == "rejected"
    assert np.array_equal(loaded.fit(log).bid_ctr(log), model.fit(log).bid_ctr(log))


def test_only_a_slightly_longer_log_reuses_the_correction():
    log = draw_log("normal", 0, 150_000)[0]
    model = models.IV().fit(log.head(100_000))
    kappa = model.kappa
    assert model.fit(log.head(120_000)).kappa == kappa
    cold_model = models.IV().fit(log.head(120_000))
    assert model.clicks == cold_model.clicks
    assert model.predict(log).mean() == pytest.approx(cold_model.predict(log).mean(), rel=0.05)
    assert model.fit(log).kappa == pytest.approx(models.IV().fit(log).kappa, abs=0.005)
    assert model.kappa != kappa

    other_log = draw_log("bots", 0, 160_000)[0]
    assert 1 < other_log["click"].sum() / model.clicks < 1.4
    assert model.fit(other_log).specification.verdict == "rejected"


@pytest.mark.parametrize("side", [-1, 0, 1])
def test_the_expected_shift_matches_the_truncated_normal(side):
    bound = np.array([-1.5, 0.0, 1.0])
    residuals = Residuals(np.zeros(3), bound, np.full(3, side, np.int8))
    tail_ratio = stats.norm.cdf(side * (0.7 - bound)) / stats.norm.cdf(-side * bound)
    expected = 0.7**2 / 2 + np.log(tail_ratio) if side else 0.7 * bound
    shift = compute_expected_shift(0.7 * CONTROL_GRID, residuals)
    assert shift == pytest.approx(expected, abs=0.003)


def test_the_first_price_table_gives_the_ctr_at_the_best_shaded_bid():
    table = BidTable.from_effect(0.5 * CONTROL_GRID, 1.0, 0.2, is_first_price=True)
    u = np.linspace(-7, 7, 5001)
    ctr = expit(0.5 * u - 6)
    for value in np.array([0.7, 1.5, 4]) / expit(-6):
        gain = np.cumsum(value * ctr * stats.norm.pdf(u)) * (u[1] - u[0])
        expected = ctr[np.argmax(gain - np.exp(u) * stats.norm.cdf(u))]
        bid_ctr = table.prepare_bid_ctr(np.array([-6.0]), np.zeros(1))(value, 0)
        assert bid_ctr[0] == pytest.approx(expected, rel=0.03)
