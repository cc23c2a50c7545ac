import numpy as np
import polars as pl
import pytest
from scipy.integrate import quad
from scipy.special import expit
from sklearn import metrics

from rtbsim import models
from rtbsim.errors import InputError
from rtbsim.models import objectives
from rtbsim.models.training_data import select_training_rows, select_validation_rows

LANDSCAPE_TYPES = ["marginal", "conditional"]


def draw_rows(row_count=400, currency=1.0, landscape="marginal"):
    rng = np.random.default_rng(0)
    log = pl.DataFrame(
        {
            "click": rng.random(row_count) < 0.3,
            "price": currency * rng.lognormal(-2.5, 1.2, row_count) * (rng.random(row_count) < 0.9),
            "position": rng.choice([1.0, 0.6], row_count),
            "click_value": currency * rng.uniform(0.5, 2, row_count),
        }
    )
    logit = rng.uniform(-6, 2, row_count)
    if landscape == "conditional":
        x = rng.normal(size=row_count)
        log = log.with_columns(x=x, price=pl.col("price") * np.exp(x))
    return select_training_rows(log, landscape=landscape)[1], logit


@pytest.mark.parametrize("name", objectives.OBJECTIVE_CLASSES)
@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("landscape", LANDSCAPE_TYPES)
def test_gradient_agrees_with_numerical_differentiation(name, is_normalized, landscape):
    rows, logit = draw_rows(landscape=landscape)
    objective = objectives.resolve_objective(name)
    if is_normalized:
        objective = objectives.normalize_objective(objective, logit, rows)
    numerical = (
        objective.compute_loss(logit + 1e-5, rows) - objective.compute_loss(logit - 1e-5, rows)
    ) / 2e-5
    assert objective.compute_gradient(logit, rows) == pytest.approx(numerical, rel=1e-5, abs=1e-8)


@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")
@pytest.mark.parametrize("landscape_type", LANDSCAPE_TYPES)
def test_values_are_the_papers_integrals(landscape_type):
    rows, logit = draw_rows(landscape=landscape_type)
    eu, rr = (objectives.resolve_objective(name).compute_loss(logit, rows) for name in ("EU", "RR"))
    residual = rows.prices.model.residual
    assert (rows.price_scale is None) == (landscape_type == "marginal")
    for i in range(10 if landscape_type == "marginal" else 4):
        scale = 1.0 if rows.price_scale is None else rows.price_scale[i]
        landscape = models.Landscape(
            scale * residual.prices, residual.density / scale, residual.free
        )
        y = rows.click[i]
        a = rows.position[i]
        v = rows.click_value[i]
        span = landscape.prices[0], v * expit(logit[i])
        arguments = (y, a, v, landscape.pdf)
        profit = quad(lambda z, y, a, v, pdf: (v * y - a * z) * pdf(z), *span, arguments)[0]
        assert -eu[i] == pytest.approx(profit + v * y * landscape.free, rel=1e-3)
        ratio = quad(
            lambda z, y, a, v, pdf: (v * y / z - v * (a - y) / (v - z)) * pdf(z), *span, arguments
        )[0]
        assert -rr[i] == pytest.approx(ratio, rel=1e-3)


@pytest.mark.parametrize("name", ["EU", "RR"])
def test_the_normalized_gradient_is_independent_of_the_currency(name):
    def compute_gradient(currency):
        rows, logit = draw_rows(currency=currency)
        objective = objectives.normalize_objective(objectives.resolve_objective(name), logit, rows)
        return objective.compute_gradient(logit, rows)

    assert compute_gradient(1e6) == pytest.approx(compute_gradient(1e-3), rel=1e-5, abs=1e-9)


def test_the_validation_split_is_fixed_and_stratified_by_click():
    rows, _ = draw_rows()
    is_validation = select_validation_rows(rows)
    assert (is_validation == select_validation_rows(rows)).all()
    assert rows[is_validation].clicks == rows.clicks // 4


def test_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    pctr = rng.integers(1, 20, 500) / 20
    weight = rng.uniform(0, 9, 500)
    click = rng.random(500) < pctr
    assert models.auc(click, pctr, weight) == pytest.approx(
        metrics.roc_auc_score(click, pctr, sample_weight=weight)
    )
    assert models.log_loss(click, pctr, weight) == pytest.approx(
        metrics.log_loss(click, pctr, sample_weight=weight)
    )
    expected = metrics.root_mean_squared_error(click, pctr, sample_weight=weight)
    assert models.rmse(click, pctr, weight) == pytest.approx(expected)
    assert np.isnan(models.auc([0, 0], [0.1, 0.2]))
    with pytest.raises(InputError, match="one length"):
        models.auc([0, 1], [0.5])
