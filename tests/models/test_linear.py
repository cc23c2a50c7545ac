import copy
from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import rtbsim as rtb
from rtbsim import models
from rtbsim.errors import InputError
from rtbsim.logs import read_log
from rtbsim.models import fitting
from rtbsim.models.encoding import Encoder
from rtbsim.models.training_data import select_training_rows
from tests.models.closed_loop import FEATURE_NAMES, AuctionWorld, run_campaign

LOSS_MODELS = [models.CE, models.SE, models.EU, models.RR]
LEARNING_MODELS = [*LOSS_MODELS, models.IV]


@pytest.fixture(scope="module")
def dense_log():
    return AuctionWorld(ctr=0.03, correlation=0).draw_log(0, 30_000)[0]


@pytest.fixture(scope="module")
def mixed_data():
    rng = np.random.default_rng(0)
    row_count = 6000
    x = rng.normal(5, 3, row_count)
    site = rng.integers(0, 30, row_count)
    tags = rng.random((row_count, 4)) < 0.3
    logit = -3 + 0.2 * (x - 5) + rng.normal(0, 0.5, 30)[site] + tags @ [1, -1, 0.5, 0]
    log = pl.DataFrame(
        {
            "x": x,
            "site": [None if code == 0 else str(code) for code in site],
            "tags": [[str(tag) for tag in np.flatnonzero(row)] for row in tags],
            "click": rng.random(row_count) < expit(logit),
            "price": rng.lognormal(-3, 1, row_count),
            "weight": rng.uniform(1, 3, row_count),
        }
    )
    return log, np.column_stack([(x - x.mean()) / x.std(), np.eye(30)[site], tags])


def test_ce_is_penalised_logistic_regression(mixed_data):
    log, x = mixed_data
    reference = LogisticRegression(alpha=4, tol=1e-10, max_iter=999).fit(
        x, log["click"], log["weight"]
    )
    expected = reference.predict_proba(x)[:, 1]
    assert models.CE(penalty=4).fit(log).predict(log) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("model_class", LEARNING_MODELS)
def test_predictions_are_row_independent_and_accept_nulls_and_unseen_values(
    model_class, mixed_data
):
    log = mixed_data[0]
    model = model_class().fit(log.head(5000)).fit(log)
    pctr = model.predict(log)
    assert (copy.deepcopy(model).predict(log[7:40]) == pctr[7:40]).all()
    assert (model_class().fit(log.head(5000)).fit(log).predict(log) == pctr).all()
    assert model.predict(log.head(0)).shape == (0,)
    unseen_rows = pl.DataFrame(
        {"x": [None, log["x"].mean()], "site": ["new", "newer"], "tags": [None, ["new", None]]}
    )
    assert model.predict(unseen_rows) == pytest.approx(expit(model.theta[0]))
    assert model.linear(["x"]) is None


@pytest.mark.parametrize("model_class", LEARNING_MODELS)
def test_without_features_the_pctr_is_the_ctr_at_position_one(model_class):
    log = pl.DataFrame({"click": [1, 0, None], "weight": [1, 99, 50], "position": 0.5, "price": 0})
    model = model_class(prior=0.3)
    assert not model.fitted
    assert model.predict(log) == pytest.approx(0.3)
    assert model.fit(log).predict(log) == pytest.approx(0.02, rel=1e-3)
    assert (model.fitted, model.clicks) == (True, 1)


def test_ads_have_shared_and_individual_slopes():
    rng = np.random.default_rng(0)
    row_count = 40_000
    x = rng.normal(2, 2, row_count)
    ad = rng.choice(["a", "b", "rare"], row_count, p=[0.5, 0.499, 0.001])
    click = rng.random(row_count) < expit(-3 + np.where(ad == "a", 0.6, 0.2) * x)
    log = pl.DataFrame({"x": x, "ad": ad, "click": click})
    model = models.CE().fit(log.filter(pl.col("ad") != "a")).fit(log)
    for name, slope, tolerance in [("a", 0.6, 0.04), ("b", 0.2, 0.04), ("rare", 0.35, 0.15)]:
        assert model.linear(["x"], name)[1] == pytest.approx(slope, abs=tolerance)
    for name in ("a", "rare", "unseen"):
        intercept, unused, slope = model.linear(["other", "x"], name)
        expected = model.predict(log.with_columns(ad=pl.lit(name)))
        assert unused == 0
        assert np.allclose(expit(intercept + slope * x), expected)
    assert model.linear(["x"]) is None
    assert model.linear([], "a") is None


def test_tags_are_crossed_with_the_advertiser():
    cells = pl.DataFrame(
        {"advertiser": list("aabb"), "tags": [["t"], [], ["t"], []], "rate": [0.3, 0.1, 0.1, 0.3]}
    )
    parts = [(1, pl.col("rate")), (0, 1 - pl.col("rate"))]
    log = pl.concat(
        cells.with_columns(click=y, weight=1e4 * fraction) for y, fraction in parts
    ).drop("rate")
    assert models.CE().fit(log).predict(cells) == pytest.approx(cells["rate"].to_list(), abs=0.01)


@pytest.mark.parametrize(("effect", "low", "high"), [(0.0, 11, np.inf), (2.0, 0, 2)])
def test_the_penalty_is_selected_on_validation_rows(effect, low, high):
    rng = np.random.default_rng(0)
    site = rng.integers(0, 1000, 40_000)
    click = rng.random(len(site)) < expit(rng.normal(-1, effect, 1000)[site])
    log = pl.DataFrame({"site": site.astype(str), "click": click})
    assert low < models.CE().fit(log).chosen_penalty < high


def draw_sparse_log(rng, effects, row_count):
    """Return impressions with Zipf-distributed categories, and their true CTRs."""
    feature_count, category_count = effects.shape
    codes = (category_count ** rng.random((feature_count, row_count))).astype(int)
    ctr = expit(-7.5 + np.take_along_axis(effects, codes, axis=1).sum(axis=0))
    log = pl.DataFrame({f"c{index}": values for index, values in enumerate(codes)})
    return log.cast(pl.String).with_columns(click=rng.random(row_count) < ctr), ctr


def test_a_down_sampled_log_with_rare_categories_is_calibrated_on_new_rows():
    ratios = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        effects = rng.normal(0, 0.7, (8, 2000))
        log, _ = draw_sparse_log(rng, effects, 300_000)
        log = log.filter(log["click"] | pl.Series(rng.random(log.height) < 0.01))
        log = log.with_columns(weight=100 - 99 * pl.col("click"))
        new_rows, ctr = draw_sparse_log(rng, effects, 100_000)
        model = models.CE().fit(log)
        for _ in range(2):  # the second fit is a warm start
            ratios.append(model.predict(new_rows).mean() / ctr.mean())
            model.fit(log)
    assert np.mean(ratios) == pytest.approx(1, abs=0.06)
    assert ratios[::2] == pytest.approx(ratios[1::2], abs=0.01)


def test_the_mean_leverage_of_equal_rows_is_their_share_of_the_information():
    log = pl.DataFrame({"site": list("ab") * 500, "click": [1] * 100 + [0] * 900, "weight": 20})
    impressions, rows = select_training_rows(log)
    _, design = Encoder.fit_design(impressions)
    curvature = 20 * 0.5 * 0.5
    expected = curvature / (1000 * curvature + 10) + curvature / (500 * curvature + 10)
    assert fitting.compute_mean_leverage(design, rows, np.zeros(3), 10) == pytest.approx(expected)


@pytest.mark.parametrize("model_class", LOSS_MODELS)
@pytest.mark.parametrize(
    "world",
    [
        AuctionWorld(0.5, 0, ctr=0.0005, slots=(1, 0.6)),
        AuctionWorld(0, 0, ctr=0.0005),
        AuctionWorld(1e-4, 0, ctr=0.0005),
    ],
    ids=["two slots", "free", "prices far below"],
)
def test_learners_end_calibrated_at_a_real_click_rate(model_class, world):
    model = model_class()
    run_campaign(
        world, model, seed=0, round_count=8, request_count=400_000
    )  # 10% is 3.5 standard errors
    frame, ctr, _ = world.draw_requests(np.random.default_rng(1), 100_000)
    assert model.predict(frame).mean() == pytest.approx(ctr.mean(), rel=0.1)


def test_a_users_loss_reproduces_the_built_in_one(dense_log):
    def compute_negative_profit(pctr, rows):
        bid = rows.click_value * pctr
        gain = rows.click_value * rows.click * rows.landscape.win_probability(bid)
        return rows.position * rows.landscape.expected_cost(bid) - gain

    custom, built_in, cross_entropy = (
        models.Linear(loss, penalty=10).fit(dense_log).theta
        for loss in (compute_negative_profit, "EU", "CE")
    )
    assert custom == pytest.approx(built_in, abs=0.002)
    assert custom != pytest.approx(cross_entropy, abs=0.002)


@pytest.mark.parametrize("model_class", [models.CE, models.EU, models.RR])
def test_a_budget_scales_the_bids_and_leaves_the_pctr_calibrated(model_class):
    frame, ctr, (price,) = AuctionWorld(ctr=0.05, correlation=0).draw_requests(
        np.random.default_rng(0), 60_000
    )
    log = frame.with_columns(price=price, click=np.random.default_rng(1).random(len(ctr)) < ctr)
    budget = price.sum() / 64
    model = model_class(budget=budget).fit(log)
    pctr = model.predict(log)
    assert price[model.bid_scale * pctr > price].sum() == pytest.approx(budget, rel=0.08)
    assert pctr.mean() == pytest.approx(ctr.mean(), rel=0.1)
    assert model_class(budget=price.sum()).fit(log).bid_scale == 1


def test_a_fixed_rate_is_plain_sgd(dense_log):
    wins = dense_log.filter("won")
    model = models.CE().fit(wins.head(2000))
    theta = model.theta.copy()
    later = wins[2000:3500]
    numeric, _ = model.encoder.build_matrices(later)
    design = np.column_stack([np.ones(later.height), numeric.T])
    for x, y in zip(design, later["click"], strict=True):
        theta -= 0.01 * (expit(theta @ x) - y) * x
    assert model.partial_fit(later, rate=0.01).theta == pytest.approx(theta)


@pytest.mark.parametrize("model_class", [models.CE, models.EU, models.RR])
def test_one_pass_of_sgd_comes_close_to_the_batch_fit(model_class, mixed_data):
    log = mixed_data[0]
    model = model_class()
    early = log.with_row_index().select((pl.col("index") < 300) & pl.col("site").ne_missing("7"))
    rest = log.filter(~early.to_series())
    for part in [log.filter(early.to_series()), rest[:1], rest[:0], rest[1:]]:
        model.partial_fit(part)
    batch = model_class().fit(log)
    assert model.clicks == batch.clicks
    assert len(model.theta) == len(batch.theta)
    losses = [models.log_loss(log["click"], fitted.predict(log)) for fitted in (model, batch)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


def test_online_fit_learns_each_row_once(dense_log):
    log = dense_log.with_row_index("request")
    model = models.CE(online=True).fit(log[:5000]).fit(log[:9000]).fit(log).fit(log)
    expected = models.CE().fit(log[:5000]).partial_fit(log[5000:])
    assert model.linear(FEATURE_NAMES) == pytest.approx(expected.linear(FEATURE_NAMES))


def draw_daily_log(seed, ctr, columns):
    rng = np.random.default_rng(seed)
    row_count = 4000
    log = pl.DataFrame({"request": np.arange(row_count), "x": rng.normal(size=row_count)})
    log = log.with_columns(site=pl.Series(rng.choice(["a", "b"], row_count)))
    return log.select(*columns, click=rng.random(row_count) < ctr)


@pytest.mark.parametrize(
    "columns", [("request", "x"), ("request", "site"), ("request",), ("x",), ("site",)], ids=str
)
@pytest.mark.parametrize("is_appended", [False, True])
def test_online_fit_learns_all_of_a_second_log_with_the_same_request_ids(columns, is_appended):
    first = draw_daily_log(0, 0.02, columns)
    second = draw_daily_log(1, 0.05, columns)
    later_log = pl.concat([first, second]) if is_appended else second
    model = models.CE(online=True).fit(first).fit(later_log).fit(later_log)
    expected = models.CE().fit(first).partial_fit(second)
    assert model.theta == pytest.approx(expected.theta)
    assert model.clicks == expected.clicks


@pytest.mark.parametrize("columns", [("x",), ("time", "site")], ids=str)
def test_online_fit_learns_a_sliding_window_without_request_ids_once(columns):
    log = draw_daily_log(0, 0.05, ("request", "x", "site")).rename({"request": "time"})
    log = log.select(*columns, "click")
    model = models.CE(online=True).fit(log[:2000]).fit(log[1500:])
    assert model.theta == pytest.approx(models.CE().fit(log[:2000]).partial_fit(log[2000:]).theta)


def test_an_online_model_in_a_market_learns_each_click_once():
    traffic = rtb.SyntheticTraffic(60_000, ctr=0.01, outside=None)
    bidder = rtb.Bidder("a", models.CE(online=True), retrain_every="2h")
    result = rtb.Market(traffic, [bidder]).run()
    click_count = result.summary["clicks"][0]
    # The clicks after the last refit are not learnt.
    assert 0.8 * click_count < result.models["a"].clicks <= click_count


def test_online_fit_learns_new_rows_that_reuse_the_request_ids_of_dropped_rows():
    first = draw_daily_log(0, 0.02, ("request", "x"))
    second = draw_daily_log(1, 0.05, ("request", "x"))
    sample = first.filter(pl.col("click") | (pl.col("request") % 4 == 0))
    model = models.CE(online=True).fit(first).fit(pl.concat([sample, second]))
    assert model.theta == pytest.approx(models.CE().fit(first).partial_fit(second).theta)


@pytest.mark.parametrize(
    ("model", "columns", "message"),
    [
        (models.CE(), {"click": [0, 0]}, "no clicks"),
        (models.IV(), {"click": [1, 0], "won": [False, True]}, "no clicks"),
        (models.CE(), {"x": [1]}, "no `click` column"),
        (models.CE(), {"click": [2]}, "from 0 to 1"),
        (models.CE(), {"click": [1], "weight": [float("nan")]}, "`weight` must be finite"),
        (models.CE(), {"click": [1], "x": [np.inf]}, "'x' is infinite"),
        (models.EU(), {"click": [1, 0]}, "nothing about prices"),
        (models.Linear(lambda pctr, rows: 0.0), {"click": [1, 0]}, "each of the 2 rows"),
    ],
)
def test_bad_logs_are_refused(model, columns, message):
    with pytest.raises(InputError, match=message):
        model.fit(pl.DataFrame(columns))
    assert not model.fitted


def test_a_missing_feature_is_named(dense_log):
    with pytest.raises(InputError, match="x3"):
        models.CE().fit(dense_log).predict(dense_log.drop("x3"))


@pytest.mark.slow
def test_nine_ipinyou_campaigns(data):
    """Three-fold cross-validation on iPinYou's logs (Liao et al. 2014). `-s` prints the figures."""
    log = read_log(data / "ipinyou/nine-campaigns.csv", nonclick_weight=84.3)
    click, price, weight = (log[name].to_numpy() for name in ("click", "price", "weight"))
    fold = np.random.default_rng(2).permutation(log.height) % 3
    factories = {model_class.__name__: model_class for model_class in LOSS_MODELS}
    factories |= {
        f"{name} marginal": partial(factories[name], landscape="marginal") for name in ("EU", "RR")
    }
    pctrs = {name: np.zeros(log.height) for name in factories}
    value = np.zeros(log.height)
    for test in (fold == k for k in range(3)):
        value[test] = (weight * price)[~test].sum() / click[~test].sum()
        for name, create_model in factories.items():
            pctrs[name][test] = create_model().fit(log.filter(~test)).predict(log.filter(test))
    row_spend = weight * price
    row_profit = weight * (value * click - price)
    # Raising CE's bids by a common factor wins the rows in this order.
    ce_order = np.argsort(price / (value * pctrs["CE"]))
    ce_won = value * pctrs["CE"] > price
    auc = {}
    roi = {}
    for name, pctr in pctrs.items():
        won = value * pctr > price
        profit = row_profit[won].sum()
        spend = row_spend[won].sum()
        control = ce_order[np.cumsum(row_spend[ce_order]) <= spend * (1 + 1e-9)]
        margin = 1.96 * np.linalg.norm(row_profit[won != ce_won])
        auc[name] = models.auc(click, pctr, weight)
        roi[name] = profit / spend
        print(
            f"{name}: AUC {auc[name]:.3f}, profit {profit:.0f} (± {margin:.0f} against CE), "
            f"ROI {roi[name]:.2f}, of CE at that spend "
            f"{row_profit[control].sum() / row_spend[control].sum():.2f}, "
            f"calibration {weight @ pctr / click.sum():.2f}"
        )
    assert min(auc[name] for name in auc if name != "SE") >= 0.84
    assert min(roi["EU marginal"], roi["RR marginal"]) > roi["CE"]
