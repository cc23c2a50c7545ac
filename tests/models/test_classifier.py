import copy
import subprocess
import sys

import cloudpickle
import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from rtbsim.errors import InputError
from rtbsim.models import Classifier

QUERY_ROWS = pl.DataFrame({"x": [0.0, 1.0, 0.0], "ad": ["a", "a", "b"]})


def draw_impressions(row_count, intercept, positions=(1.0,)):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    ad = rng.choice(["a", "b"], row_count)
    position = rng.choice(positions, row_count)
    click = rng.random(row_count) < position * expit(intercept + x + 2 * (ad == "b"))
    return pl.DataFrame({"x": x, "ad": ad, "position": position, "click": click})


def create_unpenalized_estimator():
    return LogisticRegression(alpha=1e-6, tol=1e-9, max_iter=500)


def test_it_is_the_estimator_on_won_rows_with_known_clicks():
    log = draw_impressions(500, -1).drop("ad").with_columns(won=True, weight=1 + pl.col("x").abs())
    lost = log.with_columns(won=False, click=False)
    pending = log.with_columns(click=None)
    model = Classifier(create_unpenalized_estimator()).fit(
        pl.concat([lost, log, pending], how="vertical_relaxed")
    )
    direct = create_unpenalized_estimator().fit(
        log.select("x").to_numpy(), log["click"], sample_weight=log["weight"]
    )
    expected = direct.predict_proba(QUERY_ROWS.select("x").to_numpy())[:, 1]
    assert model.predict(QUERY_ROWS) == pytest.approx(expected, rel=1e-4)
    assert model.fitted and model.clicks == log["click"].sum()
    assert not hasattr(model.estimator, "coef_")


def test_position_effects_are_removed_even_at_high_click_rates():
    model = Classifier(create_unpenalized_estimator()).fit(
        draw_impressions(60_000, -1, positions=(1.0, 0.3))
    )
    assert model.predict(QUERY_ROWS) == pytest.approx(expit([-1, 0, 1]), abs=0.015)


@pytest.mark.parametrize(
    "estimator",
    [create_unpenalized_estimator(), make_pipeline(create_unpenalized_estimator())],
    ids=["weights", "none"],
)
def test_down_sampled_rows_give_the_true_rate(estimator):
    log = draw_impressions(600_000, -6.5, positions=(1.0, 0.5))
    log = log.filter(pl.col("click") | (pl.int_range(pl.len()) % 40 == 0))
    model = Classifier(estimator).fit(log.with_columns(weight=40 - 39 * pl.col("click")))
    assert model.predict(QUERY_ROWS) == pytest.approx(expit([-6.5, -5.5, -4.5]), rel=0.15)


@pytest.mark.parametrize("sparse", [None, True])
def test_tags_nulls_and_unseen_levels(sparse):
    rows = {"tags": [["a", "b"], ["b"], None, []], "x": [1.0, None, 1.0, None], "on": [True] * 4}
    log = pl.concat([pl.DataFrame({**rows, "click": [1, 0, 0, 0]})] * 50)
    model = Classifier(LogisticRegression(), sparse=sparse).fit(log)
    pctr = model.predict(pl.DataFrame({"tags": [["a"], ["new"], []], "x": None, "on": False}))
    assert pctr[0] > 0.5 and pctr[1] == pctr[2] < 0.1
    assert model.predict(log[:0]).shape == (0,)


@pytest.mark.parametrize(
    "estimator",
    [
        HistGradientBoostingClassifier(max_iter=3),
        make_pipeline(StandardScaler(), LogisticRegression(alpha=1e4)),
    ],
)
def test_an_estimator_that_needs_dense_input_takes_many_categories(estimator):
    log = draw_impressions(1200, 0).with_columns(
        site=(pl.int_range(pl.len()) % 600).cast(pl.String)
    )
    model = Classifier(estimator).fit(log)
    pctr = model.predict(QUERY_ROWS.with_columns(site=pl.lit("0")))
    assert pctr[2] > pctr[0]


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(class_weight="balanced"),
        LogisticRegression(class_weight={0: 10, 1: 1}),
        make_pipeline(LogisticRegression(class_weight="balanced")),
        HistGradientBoostingClassifier(max_iter=15, max_depth=3, class_weight="balanced"),
        GaussianNB(priors=[0.5, 0.5]),
        StackingClassifier([("first", LogisticRegression())]),
    ],
    ids=["balanced", "dict", "nested", "trees", "priors", "stacking"],
)
def test_mean_pctr_is_the_ctr_whatever_the_class_weights(estimator):
    log = draw_impressions(30_000, -5)
    model = Classifier(estimator).fit(log[:20_000])
    ctr = expit(-5 + log["x"].to_numpy() + 2 * (log["ad"] == "b").to_numpy())
    # 800 clicks give a standard error of 3.5%.
    assert model.predict(log[20_000:]).mean() == pytest.approx(ctr[20_000:].mean(), rel=0.11)


def test_a_shuffled_splitter_follows_the_seed():
    log = draw_impressions(300, -1)
    estimator = CalibratedClassifierCV(LogisticRegression(), cv=KFold(3, shuffle=True))
    first, repeated, other = (
        Classifier(estimator, seed=seed).fit(log).predict(log) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda estimator: estimator,
        make_pipeline,
        lambda estimator: CalibratedClassifierCV(FrozenEstimator(estimator)),
    ],
)
def test_a_fitted_estimator_is_refused(wrap):
    estimator = LogisticRegression().fit([[0.0], [1.0]], [0, 1])
    with pytest.raises(InputError, match=r"holds a fitted .*clone"):
        Classifier(wrap(estimator))


def test_an_unset_random_state_follows_the_seed():
    log = draw_impressions(300, -1)
    state = np.random.get_state()[1:3]

    def fit_with_seed(seed, **settings):
        model = Classifier(make_pipeline(RandomForestClassifier(3, **settings)))
        model.reseed(seed)
        return model.fit(log)

    assert np.array_equal(fit_with_seed(1).predict(log), fit_with_seed(1).predict(log))
    assert not np.array_equal(fit_with_seed(1).predict(log), fit_with_seed(2).predict(log))
    assert fit_with_seed(1, random_state=7).fitted_estimator[0].random_state == 7
    np.testing.assert_equal(np.random.get_state()[1:3], state)


def test_copies_refits_and_the_prior():
    log = draw_impressions(400, -1)
    model = Classifier(create_unpenalized_estimator(), prior=0.01)
    assert not model.fitted and model.predict(QUERY_ROWS).tolist() == [0.01] * 3
    model.fit(log.filter(ad="a")).fit(log)
    for model_copy in (copy.deepcopy(model), cloudpickle.loads(cloudpickle.dumps(model))):
        assert np.array_equal(
            model_copy.predict(QUERY_ROWS),
            Classifier(create_unpenalized_estimator()).fit(log).predict(QUERY_ROWS),
        )


def test_a_log_of_clicks_alone_gives_a_pctr_of_one_until_the_next_fit():
    log = draw_impressions(500, -1)
    model = Classifier(create_unpenalized_estimator()).fit(log.filter("click"))
    assert model.fitted and (model.predict(QUERY_ROWS) == 1).all()
    assert (model.fit(log).predict(QUERY_ROWS) < 1).all()


class OneColumn:
    def fit(self, x, y):
        pass

    def predict_proba(self, x):
        return np.full(len(x), 0.5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda log: Classifier(LogisticRegression), "needs an object"),
        (lambda log: Classifier(LinearSVC()), "predict_proba"),
        (lambda log: Classifier(SGDClassifier()).fit(log), "no predict_proba"),
        (lambda log: Classifier(GaussianNB(), sparse=True), "requires dense input"),
        (
            lambda log: Classifier(create_unpenalized_estimator()).fit(log.select("click")),
            "no features",
        ),
        (lambda log: Classifier(OneColumn()).fit(log).predict(log), "two probabilities"),
    ],
)
def test_invalid_input_is_refused(action, message):
    with pytest.raises(InputError, match=message):
        action(draw_impressions(50, 0))


def test_neither_sklearn_nor_torch_is_imported():
    code = (
        "import sys; from rtbsim.models import Classifier, load, save; "
        "assert not {'sklearn', 'skops', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
