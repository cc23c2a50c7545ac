"""The single-precision kernels agree with double-precision NumPy and SciPy."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from rtbsim import models
from rtbsim.models import objectives
from rtbsim.models.encoding import Encoder
from rtbsim.models.loss_kernels import fill_censored_derivatives
from rtbsim.models.newton import MAX_ELIMINATED_COLUMNS, NewtonSystem
from tests.models.test_objectives import LANDSCAPE_TYPES, draw_rows


@pytest.mark.parametrize("row_count", [3, 32, 1100])
def test_design_products_equal_matrix_products(row_count):
    rng = np.random.default_rng(0)
    log = pl.DataFrame(rng.normal(size=(row_count, 3))).with_columns(
        ad=pl.Series(rng.choice(list("abc"), row_count)),
        tags=pl.Series([["t", "u"], [], ["u"]]).gather(rng.integers(3, size=row_count)),
    )
    encoder = Encoder.fit(log.filter(pl.col("ad") != "a"))
    numeric, categories = encoder.build_matrices(log)
    matrix = np.column_stack([np.ones(row_count), numeric.T, categories.toarray()])[::-1]
    design = encoder.build_design(log)[np.arange(row_count)[::-1]]
    theta = rng.normal(size=design.width)
    gradient, curvature = rng.random((2, row_count), np.float32)
    gram = matrix.T @ (curvature[:, None] * matrix)
    tolerance = {"rel": 1e-5, "abs": 1e-4}
    assert encoder.compute_predictor(log, theta)[::-1] == pytest.approx(matrix @ theta, abs=1e-12)
    assert design.multiply(theta) == pytest.approx(matrix @ theta, **tolerance)
    assert design.multiply_transposed(gradient) == pytest.approx(gradient @ matrix, **tolerance)
    for count in (1, 4):
        sums = design.compute_normal_equations(gradient, curvature, count)
        assert sums.gradient == pytest.approx(gradient @ matrix, **tolerance)
        assert sums.diagonal == pytest.approx(gram.diagonal(), **tolerance)
        assert sums.leading_columns == pytest.approx(gram[:, :count], **tolerance)
        product = design.multiply_gram(curvature, theta[count:], count)
        assert product == pytest.approx(gram[count:, count:] @ theta[count:], **tolerance)


@pytest.mark.parametrize("currency", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("name", objectives.OBJECTIVE_CLASSES)
@pytest.mark.parametrize("landscape", LANDSCAPE_TYPES)
def test_compiled_derivatives_equal_those_of_numpy(name, currency, landscape):
    rows, logit = draw_rows(currency=currency, landscape=landscape)
    logit = np.append(logit[2:], [-40, 40]).astype(np.float32)
    objective = objectives.normalize_objective(objectives.resolve_objective(name), logit, rows)
    actual = objective.bind_rows(rows)(logit)
    expected = objective.compute_derivatives(logit, rows)
    assert np.array(actual) == pytest.approx(np.array(expected), rel=1e-4, abs=1e-6)


def test_censored_derivatives_equal_those_of_the_normal_distribution():
    z = np.linspace(-12, 8, 401, dtype=np.float32)
    ones = np.ones_like(z)
    actual = np.empty((2, len(z)), np.float32)
    fill_censored_derivatives(z, ones, ones, actual)
    hazard = np.exp(stats.norm.logpdf(z.astype(float)) - stats.norm.logcdf(z.astype(float)))
    assert actual[0] == pytest.approx(-hazard, rel=5e-6)
    assert actual[1] == pytest.approx(hazard * (hazard + z), rel=2e-4)


def test_a_wide_fit_is_penalised_logistic_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, MAX_ELIMINATED_COLUMNS + 50)) + rng.normal(size=(3000, 1))
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    click = rng.random(len(x)) < expit(x[:, 0] - x[:, 1] - 2)
    log = pl.DataFrame(x).with_columns(click=click)
    reference = LogisticRegression(alpha=4, tol=1e-10, max_iter=999).fit(x, click)
    expected = reference.predict_proba(x)[:, 1]
    assert models.CE(penalty=4).fit(log).predict(log) == pytest.approx(expected, rel=0.01)


def test_a_fit_with_a_sampled_hessian_is_penalised_logistic_regression():
    rng = np.random.default_rng(0)
    site = rng.integers(0, 50, 20_000)
    x = rng.normal(size=len(site))
    x = (x - x.mean()) / x.std()
    click = rng.random(len(site)) < expit(rng.normal(-6, 1, 50)[site] + x)
    log = pl.DataFrame({"x": x, "site": site.astype(str), "click": click})
    matrix = np.column_stack([x, np.eye(50)[site]])
    reference = LogisticRegression(alpha=4, tol=1e-10, max_iter=999).fit(matrix, click)
    expected = reference.predict_proba(matrix)[:, 1]
    model = models.CE(penalty=4).fit(log)
    assert model.predict(log) == pytest.approx(expected, rel=0.01)

    design = model.encoder.build_design(log)
    derivatives = ((expected - click).astype(np.float32), expected.astype(np.float32))
    ridge = (np.zeros(design.width), design.build_penalties(4))
    exact, sampled = (NewtonSystem(design, derivatives, ridge, flag) for flag in (False, True))
    assert sampled.gradient == pytest.approx(exact.gradient, abs=1e-4)
    assert sampled.fisher_diagonal != pytest.approx(exact.fisher_diagonal, rel=1e-3)
    standard_errors = np.sqrt(exact.fisher_diagonal * expected.sum() / 2048)
    assert (np.abs(sampled.fisher_diagonal - exact.fisher_diagonal) < 4 * standard_errors).all()


@pytest.mark.parametrize(("scale", "origin"), [(1e-100, 0), (1e100, 0), (1, 1.7e9)])
def test_single_precision_does_not_limit_a_features_scale_or_origin(scale, origin):
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    log = pl.DataFrame({"x": x, "click": rng.random(len(x)) < expit(x - 2)})
    moved = log.with_columns(x=scale * x + origin)
    expected = models.CE().fit(log).predict(log)
    assert models.CE().fit(moved).predict(moved) == pytest.approx(expected, rel=1e-5)


def test_collinear_features_without_a_penalty_give_the_fit_of_their_span():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 5000))
    log = pl.DataFrame({"x": x, "y": y, "click": rng.random(len(x)) < expit(x - y - 2)})
    collinear = log.with_columns(copy=x, total=x + 3 * y, constant=7.0)
    expected = models.CE(penalty=1e-9).fit(log).predict(log)
    actual = models.CE(penalty=1e-9).fit(collinear).predict(collinear)
    assert actual == pytest.approx(expected, rel=1e-3)
