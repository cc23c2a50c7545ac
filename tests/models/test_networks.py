import copy
from dataclasses import replace

import cloudpickle
import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit, logit, ndtr
from threadpoolctl import threadpool_limits
from torch import nn

from rtbsim.errors import InputError
from rtbsim.logs import read_log
from rtbsim.models import CE, IVBS, IVFS, IVSSFS, UBIPS, Naive, Network, auc
from rtbsim.models.censoring import read_weights
from rtbsim.models.networks.layers import Attention
from rtbsim.models.networks.sampling import downsample_rows, select_validation_rows

NETWORK_CLASSES = [Naive, IVBS, IVFS, IVSSFS, UBIPS]
FAST_SETTINGS = {"max_epochs": 1, "batch_size": 32}


def draw_auctions(row_count, seed=0, ctr=0.1, ads=("a", "b")):
    """Bids against a log-normal price, in two slots. Ad "b" has e times the odds of the others."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2, row_count))
    ad = rng.choice(ads, row_count)
    true_ctr = expit(logit(ctr) + x[0] + (ad == "b"))
    bid = np.exp(rng.normal(size=row_count))
    price = np.exp(0.5 * x[1] + 0.5 * rng.normal(size=row_count))
    position = rng.choice([1.0, 0.4], row_count)
    outcomes = {
        "price": price,
        "position": position,
        "click": 1 * (rng.random(row_count) < position * true_ctr),
    }
    inputs = {
        "x0": x[0],
        "x1": x[1],
        "ad": ad,
        "time": np.arange(row_count),
        "bid": bid,
        "won": bid > price,
    }
    log = pl.DataFrame({**inputs, **outcomes, "true_ctr": true_ctr})
    return log.with_columns(pl.when("won").then(pl.col(name)) for name in outcomes)


def select_features(log):
    return log.select("x0", "x1", "ad")


def compute_relative_error(model, log):
    """The mean absolute error of the pCTR, relative to that of a constant."""
    true_ctr = log["true_ctr"].to_numpy()
    return (
        np.abs(model.predict(select_features(log)) - true_ctr).mean()
        / np.abs(true_ctr.mean() - true_ctr).mean()
    )


def create_linear_module(width):
    return nn.Linear(width, 1)


def create_dropout_module(width):
    return nn.Sequential(nn.Linear(width, 300), nn.ReLU(), nn.Dropout(0.3), nn.Linear(300, 1))


LOG = draw_auctions(10_000)
SMALL_LOG = draw_auctions(1200, ctr=0.3)
TEST_LOG = draw_auctions(2000, seed=1)


@pytest.fixture(scope="module")
def fitted_models():
    return {
        model_class: model_class(max_epochs=4, batch_size=128).fit(LOG)
        for model_class in NETWORK_CLASSES
    }


@pytest.mark.parametrize("model_class", NETWORK_CLASSES)
def test_learns_the_ctr_at_position_one(fitted_models, model_class):
    model = fitted_models[model_class]
    pctr = model.predict(select_features(TEST_LOG))
    assert model.fitted and model.clicks == LOG["click"].sum()
    assert pctr.dtype == np.float64
    assert pctr.mean() == pytest.approx(TEST_LOG["true_ctr"].mean(), rel=3 / np.sqrt(model.clicks))
    assert compute_relative_error(model, TEST_LOG) < 0.4


def test_the_architectures_are_the_papers(fitted_models):
    def list_weight_shapes(tower):
        return [tuple(m.weight.shape) for m in tower.modules() if isinstance(m, nn.Linear)]

    rest = [(256, 256), (256, 256), (1, 256)]
    k = 2 + 16 + 1
    assert (
        list_weight_shapes(fitted_models[Naive].network.tower)
        == list_weight_shapes(fitted_models[UBIPS].network.tower)
        == [(256, k - 1), *rest]
    )
    assert (
        list_weight_shapes(fitted_models[IVBS].network.tower)
        == list_weight_shapes(fitted_models[IVFS].network.tower)
        == [(256, k), *rest]
    )
    assert list_weight_shapes(fitted_models[IVSSFS].network.tower) == [(k, k), (256, 2 * k), *rest]
    for model_class in (IVBS, UBIPS):
        assert list_weight_shapes(fitted_models[model_class].network.first_stage) == [
            (128, k),
            (1, 128),
        ]
    for model_class in (IVFS, IVSSFS):
        assert list_weight_shapes(fitted_models[model_class].network.first_stage) == [
            (k, k),
            (128, 2 * k),
            (1, 128),
        ]


def test_attention_follows_the_formula():
    layer = Attention(3)
    keys = np.array([[1.0, -2.0, 0.5], [0.3, 0.7, -1.5]])
    w, b = (p.detach().numpy() for p in layer.parameters())
    score = (keys[:, 2:] * keys) @ w.T + b
    attention_weights = np.exp(score * expit(score))
    expected = np.hstack(
        [keys, attention_weights / attention_weights.sum(axis=1, keepdims=True) * keys]
    )
    assert layer(torch.tensor(keys).float()).detach().numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("model_class", [IVBS, IVFS, UBIPS])
def test_the_first_stage_learns_the_win_probability(fitted_models, model_class):
    true_ctr = ndtr((np.log(TEST_LOG["bid"].to_numpy()) - 0.5 * TEST_LOG["x1"].to_numpy()) / 0.5)
    assert np.abs(fitted_models[model_class].win_probability(TEST_LOG) - true_ctr).mean() < 0.05


def test_the_first_stage_ignores_explored_rows():
    outcomes = draw_auctions(4000, seed=2).with_columns(won=True, click=0, bid=0.01, explored=True)
    model = IVBS(**FAST_SETTINGS).fit(pl.concat([SMALL_LOG, outcomes], how="diagonal_relaxed"))
    assert model.win_probability(TEST_LOG.with_columns(bid=0.01)).mean() < 0.1


def test_the_bid_setting_selects_the_first_stage_input(fitted_models):
    model = copy.deepcopy(fitted_models[IVBS])
    rows = TEST_LOG[:50]
    usual = model.predict(select_features(rows))
    assert np.array_equal(model.predict(rows.with_columns(bid=9.0)), usual)
    predictions = []
    for model.bid in (0.01, 9.0, "certain"):
        predictions.append(model.predict(select_features(rows)))
    assert (
        np.abs(predictions[1] - predictions[2]).max()
        < 0.2 * np.abs(predictions[0] - predictions[2]).max()
    )
    model.bid = "logged"
    assert np.array_equal(model.predict(rows.with_columns(bid=9.0)), predictions[1])
    with pytest.raises(InputError, match="needs a `bid`"):
        model.predict(select_features(rows))


def test_the_usual_bid_is_the_logged_one_where_bids_follow_the_features():
    # These bids are linear in x0 on the first stage's scale, up to the choice of its unit.
    log = SMALL_LOG.with_columns(bid=(0.1 * pl.col("x0")).exp())
    model = IVBS(max_epochs=2, batch_size=32).fit(log)
    predictions = [model.predict(log) for model.bid in ("logged", "usual", 1.0)]
    assert (
        np.abs(predictions[1] - predictions[0]).mean()
        < 0.1 * np.abs(predictions[2] - predictions[0]).mean()
    )


def test_the_currency_does_not_matter():
    one, other = (
        IVBS(**FAST_SETTINGS).fit(SMALL_LOG.with_columns(pl.col("bid") * k)) for k in (1, 2**-20)
    )
    assert one.predict(TEST_LOG) == pytest.approx(other.predict(TEST_LOG), rel=1e-4)


@pytest.mark.parametrize(
    "model_class", [Naive, *(pytest.param(k, marks=pytest.mark.slow) for k in NETWORK_CLASSES[1:])]
)
def test_weighted_rows_at_a_real_click_rate(model_class):
    log = draw_auctions(1_000_000, ctr=0.00017)
    test_log = draw_auctions(5000, seed=1, ctr=0.00017)
    click = pl.col("click").fill_null(0) == 1
    log = log.filter(click | (pl.col("time") % 50 == 0)).with_columns(weight=50 - 49 * click)
    model = model_class(max_epochs=6).fit(log)
    assert test_log["true_ctr"].mean() == pytest.approx(0.0005, rel=0.1)
    ratio = model.predict(select_features(test_log)).mean() / test_log["true_ctr"].mean()
    assert ratio == pytest.approx(1, abs=3 / np.sqrt(model.clicks))
    assert compute_relative_error(model, test_log) < 0.6


def test_clicks_that_are_pure_noise_stop_training_at_the_base_rate():
    log = SMALL_LOG.with_columns(
        click=np.random.default_rng(3).random(len(SMALL_LOG)) < 0.3, position=1.0
    )
    model = Naive(patience=3, batch_size=32).fit(log)
    assert len(model.losses) < 8 and model.losses[-1] > model.losses[0]
    assert np.abs(model.predict(TEST_LOG) - 0.3).mean() < 0.06


@pytest.mark.parametrize("model_class", NETWORK_CLASSES)
def test_one_click_gives_the_base_rate(model_class):
    log = pl.DataFrame({"x": np.arange(2000.0), "click": np.arange(2000) == 7, "bid": 1.0})
    assert model_class().predict(log[:2]).tolist() == [0.002, 0.002]
    assert model_class().fit(log).predict(log[:9]) == pytest.approx(0.0005, rel=1e-3)


def test_pending_clicks_are_not_negative_labels():
    log = LOG.with_columns(pl.when(pl.col("time") < 5000).then("click"))
    model = UBIPS(max_epochs=3, batch_size=128).fit(log)
    assert model.predict(TEST_LOG).mean() == pytest.approx(TEST_LOG["true_ctr"].mean(), rel=0.18)


def test_tags_flags_nulls_and_unseen_levels():
    rng = np.random.default_rng(0)
    is_interested = rng.random(3000) < 0.5
    row_count = 3000
    tags = [
        ["sport", "cars"] if k else [None, [], ["cars"]][i % 3] for i, k in enumerate(is_interested)
    ]
    flags = [True, False, None] * 1000
    x = [1.0, None] * 1500
    click = rng.random(row_count) < np.where(is_interested, 0.6, 0.1)
    model = Network(create_linear_module).fit(
        pl.DataFrame({"tags": tags, "flag": flags, "x": x, "click": click})
    )
    query_tags = [["cars", "sport"], ["cars"], ["cars", "new"], None]
    pctr = model.predict(pl.DataFrame({"tags": query_tags, "flag": True, "x": None}))
    assert pctr[:2] == pytest.approx([0.6, 0.1], abs=0.07)
    assert pctr[1] == pytest.approx(pctr[2]) and 0 < pctr[3] < 0.3
    assert model.predict(pl.DataFrame({"tags": tags, "flag": flags, "x": x})[:0]).shape == (0,)


def test_a_refit_warm_starts_and_adds_a_new_ad():
    old = draw_auctions(12_000, ads=("c", "d"))
    new = draw_auctions(4000, seed=2, ads=("b",))
    model = Network(create_linear_module).fit(old)
    first = model.losses
    before = model.predict(TEST_LOG.with_columns(ad=pl.lit("d")))
    frozen = copy.deepcopy(model)
    frozen.schedule = replace(frozen.schedule, learning_rate=1e-12)
    log = pl.concat([old, new.with_columns(pl.col("time") + len(old))])
    after = frozen.fit(log).predict(TEST_LOG.with_columns(ad=pl.lit("d")))
    assert np.corrcoef(logit(before), logit(after))[0, 1] > 0.9999
    assert len(copy.deepcopy(model).fit(old).losses) < len(first) / 2
    pctr = model.fit(log).predict(pl.DataFrame({"x0": 0.0, "x1": 0.0, "ad": ["b", "d"]}))
    assert logit(pctr[0]) - logit(pctr[1]) == pytest.approx(1, abs=0.3)


def test_a_cold_start_discards_a_poor_early_fit():
    model = Network(create_linear_module).fit(SMALL_LOG.with_columns(-pl.col("x0")))
    assert (
        compute_relative_error(model, TEST_LOG)
        > 1
        > 0.25
        > compute_relative_error(model.fit(LOG), TEST_LOG)
    )


def test_the_validation_split_is_stable_under_growth_and_downsampling():
    is_validation = select_validation_rows(LOG, 0.2, seed=1)
    assert is_validation.mean() == pytest.approx(0.2, abs=0.012)
    assert np.array_equal(
        select_validation_rows(LOG[3000:9000:2], 0.2, seed=1), is_validation[3000:9000:2]
    )
    assert not np.array_equal(select_validation_rows(LOG, 0.2, seed=2), is_validation)
    for ambiguous_log in (select_features(LOG), LOG.with_columns(time=0, request=pl.lit("r"))):
        assert select_validation_rows(ambiguous_log, 0.2, seed=1).mean() == pytest.approx(
            0.2, abs=0.012
        )


def test_downsampling_is_unbiased():
    rng = np.random.default_rng(0)
    weight = np.array([9.0, 1, 2, 30, 4, 5])
    total = np.zeros(6)
    for _ in range(2000):
        np.add.at(total, *downsample_rows(np.arange(1, 6), weight, 3, rng))
    assert total / 2000 == pytest.approx([0, 1, 2, 30, 4, 5], abs=0.5)


@pytest.mark.parametrize(
    "create_model",
    [lambda: IVSSFS(**FAST_SETTINGS), lambda: Network(create_dropout_module, **FAST_SETTINGS)],
)
def test_a_fit_depends_on_the_seed_and_not_on_global_state(create_model):
    def fit_and_predict(seed, global_seed):
        torch.manual_seed(global_seed)
        torch.set_num_threads(global_seed)
        state = torch.get_rng_state()
        numpy_state = np.random.get_state()[1].copy()
        model = create_model()
        model.reseed(seed)
        pctr = model.fit(SMALL_LOG).predict(TEST_LOG)
        assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == global_seed
        assert np.array_equal(np.random.get_state()[1], numpy_state)
        return pctr

    threads = torch.get_num_threads()
    try:
        assert np.array_equal(
            first := fit_and_predict(5, global_seed=1), fit_and_predict(5, global_seed=2)
        )
        assert not np.array_equal(first, fit_and_predict(6, global_seed=1))
    finally:
        torch.set_num_threads(threads)


def test_copies_predict_and_refit_alike():
    model = Network(lambda width: create_dropout_module(width), "SE", **FAST_SETTINGS).fit(
        SMALL_LOG
    )
    copies = [model, copy.deepcopy(model), cloudpickle.loads(cloudpickle.dumps(model))]
    for step in (lambda m: m.predict(TEST_LOG), lambda m: m.fit(SMALL_LOG[200:]).predict(TEST_LOG)):
        first, *others = map(step, copies)
        assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("objective", ["CE", "SE", "EU", "RR"])
def test_each_objective_recovers_the_true_ctr(objective):
    value = 8.0 if objective in ("EU", "RR") else None
    model = Network(create_linear_module, objective, value=value, max_noise=None).fit(LOG)
    assert compute_relative_error(model, TEST_LOG) < 0.25


def test_a_users_loss_is_what_is_minimised():
    def compute_asymmetric_loss(pctr, rows):
        """Counts a miss twice, so the best pCTR has half the true odds."""
        win_probability = rows.landscape.win_probability(1.0)
        assert win_probability.shape == pctr.shape and 0 < win_probability.mean() < 1
        assert (rows.click_value == 3).all()
        return -rows.click * np.log(pctr) - 2 * (1 - rows.click) * np.log1p(-pctr)

    log = LOG.filter(pl.col("position").fill_null(1) == 1).with_columns(click_value=3.0)
    cross_entropy, custom = (
        Network(create_linear_module, loss).fit(log).predict(TEST_LOG)
        for loss in ("CE", compute_asymmetric_loss)
    )
    assert np.mean(logit(custom) - logit(cross_entropy)) == pytest.approx(-np.log(2), abs=0.25)


@pytest.mark.parametrize("module", [nn.Linear(18, 1).double(), nn.LazyLinear(1)])
def test_a_given_module_is_copied_and_its_trained_copy_is_the_model(module):
    before = repr(module.state_dict())
    model = Network(module, **FAST_SETTINGS).fit(SMALL_LOG)
    assert repr(module.state_dict()) == before
    slope = model.trained_module.weight[0, 0].item() / SMALL_LOG.filter("won")["x0"].std(ddof=0)
    pctr = copy.deepcopy(model).predict(pl.DataFrame({"x0": [0.0, 1.0], "x1": 0.0, "ad": "a"}))
    assert logit(pctr[1]) - logit(pctr[0]) == pytest.approx(slope, abs=1e-5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Naive(batch_size=1), "batch_size"),
        (lambda: Naive(device="abacus"), "device"),
        (lambda: IVBS(bid="mean"), "usual"),
        (lambda: IVBS().fit(SMALL_LOG.drop("bid")), "use Naive"),
        (lambda: IVBS().win_probability(SMALL_LOG), "until it is fitted"),
        (lambda: Naive().fit(SMALL_LOG.select("click")), "no features"),
        (lambda: Network("linear"), "torch module"),
        (lambda: Network(create_linear_module, "MSE"), "CE, SE, EU, RR"),
        (lambda: Network(lambda width: None).fit(SMALL_LOG), "must return a torch module"),
        (lambda: Network(nn.Linear(2, 1)).fit(SMALL_LOG), "width 18"),
        (lambda: Network(nn.Linear(18, 2)).fit(SMALL_LOG), "one logit a row"),
        (lambda: Network(nn.Identity()).fit(SMALL_LOG), "no parameters"),
        (
            lambda: Network(nn.Sequential(create_linear_module(18), nn.Sigmoid())).fit(SMALL_LOG),
            "Sigmoid",
        ),
        (lambda: Network(create_dropout_module, learning_rate=1e30).fit(SMALL_LOG), "not finite"),
    ],
)
def test_invalid_input_is_refused(action, message):
    with pytest.raises(InputError, match=message):
        action()


def test_a_failed_refit_leaves_the_model_unchanged():
    model = Network(create_linear_module, "EU", value=3.0, **FAST_SETTINGS).fit(SMALL_LOG)
    before = model.predict(TEST_LOG)
    with pytest.raises(InputError):
        model.fit(SMALL_LOG.drop("price", "bid"))
    assert np.array_equal(model.predict(TEST_LOG), before)


def test_the_default_device_is_the_cpu_on_a_machine_with_a_gpu(monkeypatch):
    expected = Naive(**FAST_SETTINGS).fit(SMALL_LOG).predict(TEST_LOG)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert Naive(device="cuda").device == "cuda"
    assert np.array_equal(Naive(**FAST_SETTINGS).fit(SMALL_LOG).predict(TEST_LOG), expected)


def test_a_fit_does_not_depend_on_the_blas_thread_count():
    # OpenBLAS splits a dot product between threads above 10,000 elements.
    log = draw_auctions(30_000, ctr=0.3).with_columns(weight=1 + pl.col("x1").abs())
    results = []
    for thread_count in (1, 3):
        with threadpool_limits(thread_count, "blas"):
            model = Network(create_linear_module, max_epochs=1, hold_back=0.8).fit(log)
            results.append([*model.losses, *model.predict(TEST_LOG)])
    assert results[0] == results[1]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("model_class", [Naive, IVSSFS])
def test_a_feature_beyond_float32_is_refused_in_a_prediction(fitted_models, model_class):
    with pytest.raises(InputError, match="not finite on 2 of 2 rows"):
        fitted_models[model_class].predict(TEST_LOG[:2].with_columns(x0=pl.lit(1e300)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model_class", NETWORK_CLASSES)
def test_a_gpu_is_used_on_request_and_its_weights_serve_on_a_cpu(model_class):
    model = model_class(max_epochs=4, batch_size=128, device="cuda").fit(LOG)
    assert (
        next(model.network.parameters()).is_cuda and compute_relative_error(model, TEST_LOG) < 0.4
    )
    moved = copy.deepcopy(model)
    moved.device = "cpu"
    assert moved.predict(TEST_LOG) == pytest.approx(model.predict(TEST_LOG), rel=1e-3)


@pytest.mark.slow
def test_naive_ranks_real_rows_nearly_as_well_as_logistic_regression(data):
    """Rows from iPinYou (Liao et al., 2014)."""
    log = read_log(data / "ipinyou" / "nine-campaigns.csv", nonclick_weight=84.3)
    early = np.random.default_rng(1).random(len(log)) < 0.7
    train = log.filter(early)
    test = log.filter(~early)
    network, ce = (model.fit(train).predict(test) for model in (Naive(), CE()))
    assert (
        auc(test["click"], network, read_weights(test))
        > auc(test["click"], ce, read_weights(test)) - 0.03
    )
    assert network @ read_weights(test) == pytest.approx(test["click"].sum(), rel=0.25)
