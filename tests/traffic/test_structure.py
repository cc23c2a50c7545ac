"""Categories, segments, nonlinear terms, bots and feature-dependent prices, against theory."""

import functools
import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import logit

import rtbsim as rtb
from rtbsim import models
from rtbsim.units import BILLION

NUMERIC = ["x0", "x1", "x2"]
BASE = rtb.SyntheticTraffic(1e9, features=3, ctr=0.02, signal=0, hidden=0)
SITE = rtb.Category("site", 50, skew=1.2, signal=0.5, price_signal=0.7)
REALISTIC = rtb.SyntheticTraffic.realistic(1e9, ctr=0.02)


@functools.cache
def draw_requests(traffic, ad=None, seed=0, block_count=16):
    """Return the features and the ground truth of `block_count` blocks."""
    stream = traffic.open(seed, 86_400)
    frames = []
    for _ in range(block_count):
        block = stream.read_block()
        frames.append(
            block.frame.with_columns(
                ctr=stream.compute_true_ctr(block, ad),
                mean_ctr=stream.compute_true_ctr(block, ad, hidden=False),
                log_price=np.log(block.outside / BILLION),
                user=block.user,
            )
        )
    return pl.concat(frames).with_columns(logit=pl.col("ctr").map_batches(logit, pl.Float64))


def regress(frame, response, regressors):
    """Return the slopes, and the standard deviation of the residuals."""
    design = np.column_stack([np.ones(len(frame)), frame.select(regressors).to_numpy()])
    coefficients = np.linalg.lstsq(design, frame[response].to_numpy())[0]
    return coefficients[1:], np.std(frame[response].to_numpy() - design @ coefficients)


def test_a_category_has_zipf_frequencies_and_the_stated_effects():
    outside = rtb.Outside(0.01, spread=0, signal_correlation=0.4)
    rows = draw_requests(replace(BASE, categories=[SITE], outside=outside))
    counts = dict(rows["site"].value_counts().rows())
    expected = np.arange(1, 51) ** -1.2
    expected *= len(rows) / expected.sum()
    actual = np.array([counts[f"site_{index}"] for index in range(50)])
    assert np.abs((actual - expected) / np.sqrt(expected)).max() < 4
    assert rows.select(pl.struct("site", "ctr", "log_price").n_unique()).item() == 50
    assert rows["logit"].std() == pytest.approx(0.5, rel=0.02)
    assert rows["log_price"].std() == pytest.approx(0.7, rel=0.02)
    assert rows["log_price"].mean() == pytest.approx(np.log(0.01), abs=0.01)
    assert rows.select(pl.corr("logit", "log_price")).item() == pytest.approx(0.4, abs=0.02)


def test_prices_are_linear_in_the_numeric_features():
    outside = rtb.Outside(0.01, spread=0.5, signal=0.6, signal_correlation=-0.3)
    rows = draw_requests(replace(BASE, signal=0.8, outside=outside))
    price_slopes, residual_std = regress(rows, "log_price", NUMERIC)
    click_slopes, _ = regress(rows, "logit", NUMERIC)
    assert np.linalg.norm(price_slopes) == pytest.approx(0.6, abs=0.01)
    assert residual_std == pytest.approx(0.5, abs=0.01)
    assert price_slopes @ click_slopes == pytest.approx(-0.3 * 0.6 * 0.8, abs=0.01)


def test_segments_have_their_own_slopes_and_prices():
    rows = draw_requests(replace(BASE, segments=rtb.Segments(2, signal=0.7, price_ratio=12)))
    cheap, expensive = (rows.filter(segment=f"segment_{index}") for index in (0, 1))
    assert len(cheap) / len(rows) == pytest.approx(0.5, abs=0.006)
    log_ratio = expensive["log_price"].mean() - cheap["log_price"].mean()
    assert log_ratio == pytest.approx(np.log(12), abs=0.025)
    for segment in (cheap, expensive):
        slopes, residual_std = regress(segment, "logit", NUMERIC)
        assert np.linalg.norm(slopes) == pytest.approx(0.7, abs=1e-4)
        assert residual_std < 1e-4
    assert regress(rows, "logit", NUMERIC)[1] > 0.1


@pytest.mark.parametrize(
    ("term", "regressors"),
    [
        ("interactions", [pl.col("x0") * pl.col("x1"), pl.col("x1") * pl.col("x2")]),
        ("curvature", [pl.sum_horizontal(pl.col(NUMERIC) ** 2)]),
        ("network", None),
    ],
)
def test_a_nonlinear_term_has_the_stated_size_and_form(term, regressors):
    nonlinearity = rtb.Nonlinearity(**{term: 0.6}, price_slope=-0.5)
    rows = draw_requests(replace(BASE, nonlinearity=nonlinearity, outside=rtb.Outside(spread=0)))
    assert rows["logit"].std() == pytest.approx(0.6, rel=0.03)
    assert regress(rows, "logit", NUMERIC)[1] > 0.15
    assert regress(rows, "log_price", ["logit"])[0] == pytest.approx([-0.5], abs=1e-3)
    if regressors:
        assert regress(rows, "logit", regressors)[1] < 1e-4


def test_bots_are_cheap_and_never_click_on_any_ad():
    rows = draw_requests(replace(BASE, bots=rtb.Bots(0.2, price_factor=0.1)), ad="red")
    bots = rows.filter(ctr=0)
    assert len(bots) / len(rows) == pytest.approx(0.2, abs=0.005)
    log_ratio = bots["log_price"].mean() - rows.filter(pl.col("ctr") > 0)["log_price"].mean()
    assert log_ratio == pytest.approx(np.log(0.1), abs=0.03)


def test_the_features_of_a_user_persist_within_and_between_runs():
    categories = [replace(SITE, per_user=True), rtb.Category("page")]
    traffic = replace(BASE, users=rtb.Users(2000), user_features=2, categories=categories)
    rows = pl.concat(draw_requests(traffic, seed=seed, block_count=2) for seed in (0, 1))
    value_counts = rows.group_by("user").n_unique().max()
    assert value_counts.select("x0", "x1", "site").row(0) == (1, 1, 1)
    assert min(value_counts.select("x2", "page").row(0)) > 50
    users = rows.unique("user")
    assert users["x0"].std() == pytest.approx(1, abs=0.06)
    assert abs(users.select(pl.corr("x0", "x1")).item()) < 0.08
    assert (users["site"] == "site_0").mean() == pytest.approx(0.302, abs=0.04)


@pytest.mark.parametrize(
    "traffic",
    [
        REALISTIC,
        replace(REALISTIC, world_seed=None, hidden_shape="skewed", bots=rtb.Bots(0.4)),
        replace(BASE, nonlinearity=rtb.Nonlinearity(curvature=0.5, network=0.5), hidden=0.5),
        replace(BASE, bots=rtb.Bots(0.5), signal=0.5),
    ],
)
def test_the_mean_ctr_is_the_parameter(traffic):
    ctr = draw_requests(traffic)["ctr"]
    assert ctr.mean() == pytest.approx(0.02, abs=4.5 * ctr.std() / len(ctr) ** 0.5)


@pytest.mark.parametrize("ad", [None, "red"])
def test_the_visible_ctr_is_the_mean_given_the_features(ad):
    rows = draw_requests(replace(REALISTIC, bots=rtb.Bots(0.3)), ad)
    error = pl.col("ctr") - pl.col("mean_ctr")
    z_score = error.sum() / (error**2).sum().sqrt()
    for group in ((pl.col("mean_ctr").rank() * 10 // (pl.len() + 1)), "segment", pl.col("x0") > 0):
        assert rows.group_by(group).agg(z=z_score.abs())["z"].max() < 4


def test_the_realistic_world_has_the_price_statistics_of_ipinyou():
    rows = draw_requests(REALISTIC, block_count=32)
    residual = pl.col("log_price") - pl.col("log_price").mean().over("slot", "segment")
    frequent = rows.filter(pl.len().over("slot", "segment") > 50)
    residual_variance = frequent.select(residual.var()).item()
    assert rows["log_price"].std() == pytest.approx(0.9, abs=0.03)
    assert 1 - residual_variance / rows["log_price"].var() == pytest.approx(0.4, abs=0.03)
    assert rows["log_price"].exp().mean() == pytest.approx(0.02, rel=0.08)


def test_a_model_learns_the_same_from_codes_as_from_frames():
    class FrameCE(models.CE):
        def fit(self, log):
            assert log["site"].dtype == pl.String
            return super().fit(log)

    traffic = rtb.SyntheticTraffic(12_000, features=2, ctr=0.05, categories=[SITE])
    coded, framed = (
        rtb.Market(traffic, [rtb.Bidder("a", model, ad="red", retrain_every="8h")]).run()
        for model in (models.CE(), FrameCE())
    )
    assert coded.summary["spend"].equals(framed.summary["spend"])
    sites = pl.DataFrame({"x0": 0.0, "x1": 0.0, "site": ["site_0", "site_1"]})
    assert len(set(coded.models["a"].predict(sites))) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"outside": None, "categories": [SITE]}, "'site' price_signal=0.7"),
        ({"outside": None, "segments": rtb.Segments(price_ratio=2)}, "price_ratio=2"),
        ({"outside": None, "nonlinearity": rtb.Nonlinearity(1, price_slope=1)}, "price_slope=1"),
        ({"outside": None, "bots": rtb.Bots(price_factor=0.5)}, "price_factor=0.5"),
        ({"outside": rtb.Outside(signal_correlation=0.5)}, "signal_correlation=0.5"),
        ({"features": 0, "outside": rtb.Outside(signal=1)}, "Outside signal=1"),
        ({"features": 0, "segments": rtb.Segments()}, "Segments signal=0.8"),
    ],
)
def test_a_setting_without_effect_is_refused(settings, message):
    traffic = replace(BASE, requests_per_day=100, **settings)
    market = rtb.Market(traffic, [rtb.Bidder("a", models.Constant(0.1))])
    with pytest.raises(rtb.InputError, match=f"{message} has no effect"):
        market.run()
    assert replace(market, allow_unused=True).run().summary["bids"][0] > 0


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: rtb.Category("price"), "Category name .*'price'"),
        (lambda: rtb.Category("site", 1), "Category count .*not 1"),
        (lambda: rtb.Segments(price_ratio=0.5), "price_ratio .*0.5"),
        (lambda: rtb.Nonlinearity(price_slope=1), "has no effect"),
        (lambda: replace(BASE, categories=[SITE, SITE]), "repeats .*'site'"),
        (lambda: replace(BASE, categories=[rtb.Category("x1")]), "repeats .*'x1'"),
        (lambda: replace(BASE, categories=["site"]), "each of categories .*'site'"),
        (lambda: replace(BASE, categories=[replace(SITE, per_user=True)]), "users=None"),
        (lambda: replace(BASE, user_features=1), "user_features=1 requires users"),
        (lambda: replace(BASE, users=rtb.Users(), user_features=4), "user_features .*not 4"),
        (lambda: replace(BASE, features=1, nonlinearity=rtb.Nonlinearity(1)), "features=1"),
        (lambda: replace(BASE, ctr=0.9, bots=rtb.Bots(0.2)), re.escape("ctr=0.9 must not")),
        (lambda: rtb.SyntheticTraffic.realistic(correlation=0, outside=None), "correlation=0 "),
    ],
)
def test_bad_settings_are_refused(create, message):
    with pytest.raises(rtb.InputError, match=message):
        create()
