"""`Recommended` against known truths: what it selects, what it gains, and when it equals CE."""

import copy
import functools

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

import rtbsim as rtb
from rtbsim import models, studies
from rtbsim.errors import InputError
from rtbsim.models.protocol import get_model_capabilities
from rtbsim.models.recommended.score_tests import Residuals, sample_rows
from rtbsim.models.recommended.terms import FEATURE_NAME
from rtbsim.models.training_data import select_training_rows
from tests.models.closed_loop import AuctionWorld
from tests.models.test_array_log import convert_to_array_log

x0, x1, x2 = map(pl.col, ["x0", "x1", "x2"])
LINEAR = 0.5 * x0 - 0.3 * x1
PRODUCT = LINEAR + 0.6 * x1 * x2


def draw_log(seed, effect, row_count=30_000, feature_count=3, intercept=-3.5):
    """Return impressions without prices, whose click logit is `intercept` + `effect`."""
    rng = np.random.default_rng(seed)
    log = pl.DataFrame({f"x{index}": rng.normal(size=row_count) for index in range(feature_count)})
    log = log.with_columns(
        site=pl.Series(["a", "b", "c"]).gather(rng.integers(3, size=row_count)),
        tags=pl.Series([["t", "u"], ["u"], [], None]).gather(rng.integers(4, size=row_count)),
    )
    ctr = expit(intercept + log.select(effect).to_series().to_numpy())
    return log.with_columns(true_ctr=ctr, click=rng.random(row_count) < ctr)


def down_sample(log, rate):
    is_kept = log["click"] | pl.Series(np.random.default_rng(1).random(log.height) < rate)
    return log.filter(is_kept).with_columns(weight=pl.when("click").then(1).otherwise(1 / rate))


def compute_divergence(model, log):
    """Return the mean Kullback–Leibler divergence of the pCTR from the true CTR."""
    ctr = log["true_ctr"].to_numpy()
    pctr = model.predict(log)
    return np.mean(ctr * np.log(ctr / pctr) + (1 - ctr) * np.log((1 - ctr) / (1 - pctr)))


@functools.cache
def draw_inventory_log(seed, slope_difference):
    """Return all auctions of 400 small sites, half of which cost 12 times as much."""
    rng = np.random.default_rng(seed)
    row_count = 60_000
    site = rng.integers(400, size=row_count)
    is_expensive = site % 2
    x = rng.normal(size=row_count)
    ctr = expit(-3.5 + (0.8 - slope_difference * is_expensive) * x)
    price = 0.035 * 12.0**is_expensive * rng.lognormal(0, 0.4, row_count)
    columns = {"x": x, "site": site.astype(str), "price": price, "true_ctr": ctr}
    return pl.DataFrame(columns).with_columns(click=rng.random(row_count) < ctr, click_value=1.0)


def compute_profit(bids, log):
    return ((log["true_ctr"] - log["price"]).to_numpy() * (bids > log["price"].to_numpy())).sum()


@pytest.mark.parametrize(
    ("effect", "expected_term"),
    [
        (0.6 * x1 * x2, r"^x1 \* x2$"),
        (2 * x2.clip(0) - x2 - 0.8, r"^max\(x2, "),
        (1.2 * (x2 > 0.5), r"^\[x2 > 0\.(4[89]|5[01])"),
        (1.2 * x2 * (pl.col("site") == "b"), r"^\[site = b\] \* x2$"),
        (1.2 * x2 * pl.col("tags").list.contains("t").fill_null(False), r"^\[tags = t\] \* x2$"),
    ],
    ids=["product", "hinge", "step", "slope by category", "slope by tag"],
)
def test_a_true_term_is_found_and_removes_most_of_the_error(effect, expected_term):
    log = draw_log(0, LINEAR + effect)
    test_log = draw_log(1, LINEAR + effect)
    model = models.Recommended().fit(log)
    assert model.terms["term"].str.contains(expected_term)[0]
    ce_divergence = compute_divergence(models.CE().fit(log), test_log)
    assert compute_divergence(model, test_log) < 0.3 * ce_divergence
    assert model.predict(test_log).mean() == pytest.approx(test_log["true_ctr"].mean(), rel=0.08)
    assert np.array_equal(model.bid_ctr(test_log), model.predict(test_log))


@pytest.mark.parametrize("rate", [1.0, 0.05])
def test_on_a_logistic_truth_it_mostly_equals_ce(rate):
    equal_count = 0
    for seed in range(8):
        log = down_sample(draw_log(seed, LINEAR, 12_000), rate)
        pctr = models.Recommended().fit(log).predict(log)
        equal_count += np.array_equal(pctr, models.CE().fit(log).predict(log))
    assert equal_count >= 6


def test_the_statistic_of_a_null_column_is_chi_squared_in_a_down_sampled_log():
    log = down_sample(draw_log(0, LINEAR), 0.03)
    _, rows = select_training_rows(log)
    logits = logit(log["true_ctr"].to_numpy()).astype(np.float32)
    indices, sample = sample_rows(rows, logits)
    columns = np.random.default_rng(2).standard_normal((2000, len(sample)), np.float32)
    statistics = Residuals.from_logits(logits[indices], sample).compute_statistics(columns)
    assert statistics.mean() == pytest.approx(1, abs=0.12)
    assert (statistics > 3.84).mean() == pytest.approx(0.05, abs=0.02)


def test_many_weak_terms_enter_as_a_group_and_stay_shrunk():
    pairs = [(j, k) for j in range(8) for k in range(j)]
    effect = LINEAR + sum(
        0.05 * (-1) ** (j + k // 2) * pl.col(f"x{j}") * pl.col(f"x{k}") for j, k in pairs
    )
    log = draw_log(0, effect, feature_count=8)
    test_log = draw_log(1, effect, feature_count=8)
    model = models.Recommended().fit(log)
    assert model.terms["z_score"].null_count() >= 30
    ce_divergence = compute_divergence(models.CE().fit(log), test_log)
    assert compute_divergence(model, test_log) < 0.7 * ce_divergence
    # The final fit has a free slope on the terms' sum, which would exceed 1 without `optimism`.
    index = model.iv.encoder.numeric_features.index(FEATURE_NAME)
    assert model.iv.theta[1 + index] / model.iv.encoder.scale[index] == pytest.approx(1, abs=0.12)


def test_weights_and_positions_are_respected():
    log = draw_log(0, PRODUCT, 80_000)
    is_visible = np.random.default_rng(2).random(log.height) < 0.3
    position = pl.when(x1 * x2 > 0).then(0.3).otherwise(1.0)
    log = log.with_columns(
        position=position, click=pl.col("click") & ((position == 1) | is_visible)
    )
    model = models.Recommended().fit(down_sample(log, 0.1))
    for half in log.partition_by("position"):
        assert model.predict(half).mean() == pytest.approx(half["true_ctr"].mean(), rel=0.1)


def test_the_choice_is_independent_of_a_features_unit_and_terms_do_not_extrapolate():
    log = draw_log(0, PRODUCT).with_columns(pl.when(x0 > -2).then(x2).alias("x2"))
    shifted_log = log.with_columns(x2=1e12 + 1e3 * x2)
    model = models.Recommended().fit(log)
    shifted_pctr = models.Recommended().fit(shifted_log).predict(shifted_log)
    assert shifted_pctr == pytest.approx(model.predict(log), rel=1e-3)
    far_rows = log[[0, 0, 0]].with_columns(x1=pl.Series([6.0, 7, 8]), x2=pl.Series([6.0, 7, 8]))
    assert np.diff(logit(model.predict(far_rows)), 2) == pytest.approx(0, abs=1e-5)


def test_the_tests_are_repeated_only_for_a_log_that_is_largely_new():
    log = draw_log(0, PRODUCT)
    model = models.Recommended().fit(log[:15_000])
    terms = model.terms
    assert model.fit(log[:18_000]).terms.equals(terms)
    assert not model.fit(log).terms.equals(terms)
    assert model.fit(draw_log(1, LINEAR + 0.6 * x0 * x2)).terms["term"][0] == "x0 * x2"
    assert not model.fit(log.drop("x2")).terms["term"].str.contains("x2").any()
    assert model.fit(log[:1000]).terms.is_empty()


def test_selection_is_corrected_together_with_the_terms():
    outside = rtb.Outside(0.015, correlation=0.5)
    traffic = rtb.SyntheticTraffic(
        200_000, 3, 0.02, outside, nonlinearity=rtb.Nonlinearity(interactions=0.6)
    )
    ratios = {}
    for model in (models.CE(), models.Recommended()):
        bidder = rtb.Bidder("a", model, retrain_every="6h")
        result = rtb.Market(traffic, [bidder], duration="36h", report_every="6h").run(0)
        last = result.timeline.row(-1, named=True)
        ratios[type(model)] = last["mean_pctr"] / last["mean_true_ctr"]
    assert result.models["a"].corrected and result.models["a"].terms.height
    assert ratios[models.CE] < 0.8
    assert ratios[models.Recommended] == pytest.approx(1, abs=0.15)


def test_it_bids_with_eu_where_no_term_can_remove_the_misfit():
    log = draw_inventory_log(0, 1.6)
    test_log = draw_inventory_log(1, 1.6)
    model = models.Recommended().fit(log)
    assert model.loss == "EU"
    best_profit = compute_profit(test_log["true_ctr"].to_numpy(), test_log)
    ce_gap = best_profit - compute_profit(models.CE().fit(log).predict(test_log), test_log)
    assert best_profit - compute_profit(model.bid_ctr(test_log), test_log) < ce_gap / 2
    assert model.predict(test_log).mean() == pytest.approx(test_log["true_ctr"].mean(), rel=0.06)
    assert np.array_equal(model.prepare_bid_ctr(test_log)(2.0, 7), model.bid_ctr(test_log)[7:])
    assert models.Recommended().fit(draw_inventory_log(0, 0.0)).loss == "CE"
    assert models.Recommended().fit(log.drop("price")).loss == "CE"


def test_first_prices_without_jitter_give_ce():
    log, _ = AuctionWorld(ctr=0.02, first_price=True).draw_log(0, 40_000)
    model = models.Recommended().fit(log)
    assert (model.corrected, model.loss, model.wants_jitter) == (False, "CE", False)
    assert np.array_equal(model.bid_ctr(log), models.CE().fit(log).predict(log))


def test_an_array_log_a_frame_and_any_batch_give_identical_results():
    log = draw_log(0, PRODUCT + x0 * (pl.col("site") == "a"), 12_000, intercept=-3)
    log = log.with_columns(ad=pl.when(x0 * 1000 % 2 > 1).then(pl.lit("a")).otherwise(pl.lit("b")))
    arrays = convert_to_array_log(log)
    frame_model = models.Recommended()
    array_model = models.Recommended()
    assert get_model_capabilities(array_model).accepts_array_log
    for indices in (np.arange(9000), np.arange(1000, 12_000)):
        pctr = frame_model.fit(log[indices]).predict(log)
        assert frame_model.terms.height >= 2
        assert np.array_equal(array_model.fit(arrays[indices]).predict(arrays), pctr)
    assert np.array_equal(frame_model.predict(log[517:530]), pctr[517:530])
    assert not len(frame_model.predict(log[:0]))


@pytest.mark.parametrize("has_terms", [False, True])
def test_a_loaded_model_predicts_and_refits_like_the_saved_one(has_terms, tmp_path):
    log = draw_log(0, PRODUCT) if has_terms else draw_inventory_log(0, 1.6)
    model = models.Recommended().fit(log)
    assert model.terms.height if has_terms else model.loss == "EU"
    models.save(model, tmp_path / "a.model")
    for duplicate in (models.load(tmp_path / "a.model"), copy.deepcopy(model)):
        assert duplicate.terms.equals(model.terms) and repr(duplicate) == repr(model)
        assert np.array_equal(duplicate.bid_ctr(log), model.bid_ctr(log))
        expected = copy.deepcopy(model).fit(log[1000:]).bid_ctr(log)
        assert np.array_equal(duplicate.fit(log[1000:]).bid_ctr(log), expected)


def test_linear_describes_only_a_model_without_terms():
    names = ["x0", "x1", "x2"]
    log = draw_log(0, LINEAR).drop("site", "tags")
    assert models.Recommended().fit(log).linear(names) == pytest.approx(
        [-3.5, 0.5, -0.3, 0], abs=0.1
    )
    assert models.Recommended().fit(draw_log(0, PRODUCT).drop("site", "tags")).linear(names) is None


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"constant": pl.lit(1.0), "missing": pl.lit(None, pl.Float64), "null": pl.lit(None)},
        {"first": x0, "copy": x0, "flag": (x1 > 0).cast(pl.Int8), "rare": (x2 > 3.5) * 1.0},
        {"site": pl.col("site"), "flag": x0 > 0},
        {"heavy": (4 * x0).exp()},
    ],
    ids=["none", "constant", "collinear", "categories", "heavy tail"],
)
def test_degenerate_features_give_a_calibrated_fit(features):
    log = draw_log(0, LINEAR, 10_000).select("click", **features)
    pctr = models.Recommended().fit(log).predict(log)
    assert pctr.mean() == pytest.approx(log["click"].mean(), rel=0.03)


def test_bad_input_is_refused_and_leaves_the_last_fit():
    log = draw_log(0, PRODUCT, 10_000)
    model = models.Recommended().fit(log)
    expected = model.predict(log)
    with pytest.raises(InputError, match=r"lacks features.*x2"):
        model.predict(log.drop("x2"))
    with pytest.raises(InputError, match="'x2' is infinite"):
        model.predict(log.with_columns(x2=np.inf))
    with pytest.raises(InputError, match="no clicks"):
        model.fit(log.with_columns(click=False))
    with pytest.raises(InputError, match="polars DataFrame"):
        model.fit([1, 2])
    with pytest.raises(InputError, match="`price`"):
        model.fit(draw_log(1, LINEAR, 10_000).with_columns(price=-1.0))
    assert np.array_equal(model.predict(log), expected)


def test_it_is_an_exchanges_quality_model():
    traffic = rtb.SyntheticTraffic(60_000, 3, 0.03, None, nonlinearity=rtb.Nonlinearity(0.8))
    bidders = [rtb.Bidder(name, models.Constant(0.03), ad=name) for name in "ab"]
    clicks = []
    for model in (models.CE(), models.Recommended()):
        exchange = rtb.Exchange(
            quality=model, retrain_every="6h", billing="click", reserve=0.04, explore=0.3
        )
        result = rtb.Market(traffic, bidders, exchange, "1d").run(0)
        clicks.append(result.summary["expected_clicks"].sum() / result.summary["impressions"].sum())
    assert clicks[1] > clicks[0]


def test_a_replay_accepts_its_name():
    result = studies.replay(draw_inventory_log(0, 1.6)[:6000].drop("site"), "recommended")
    assert result.results["Recommended"].models["Recommended"].fitted


@pytest.mark.slow
def test_nine_ipinyou_campaigns(data):
    """Three-fold cross-validation on iPinYou's logs (Liao et al. 2014). `-s` prints the figures."""
    log = rtb.read_log(data / "ipinyou/nine-campaigns.csv", nonclick_weight=84.3)
    click, price, weight = (log[name].to_numpy() for name in ("click", "price", "weight"))
    fold = np.random.default_rng(2).permutation(log.height) % 3
    ce_pctr, pctr, bid_ctr, value = np.zeros((4, log.height))
    for is_test in (fold == k for k in range(3)):
        value[is_test] = (weight * price)[~is_test].sum() / click[~is_test].sum()
        test_log = log.filter(is_test).with_columns(click_value=value[is_test])
        model = models.Recommended().fit(log.filter(~is_test))
        pctr[is_test] = model.predict(test_log)
        bid_ctr[is_test] = model.bid_ctr(test_log)
        ce_pctr[is_test] = models.CE().fit(log.filter(~is_test)).predict(test_log)
    row_profit = weight * (value * click - price)
    ce_profit = row_profit * (value * ce_pctr > price)
    gains = (row_profit * (value * bid_ctr > price) - ce_profit) / ce_profit.sum()
    error = np.linalg.norm(gains)
    calibration = (weight * pctr).sum() / click.sum()
    print(f"gain over CE {gains.sum():.1%} ± {1.96 * error:.1%}, calibration {calibration:.2f}")
    assert gains.sum() > -3 * error
    assert calibration == pytest.approx(1, abs=0.08)
