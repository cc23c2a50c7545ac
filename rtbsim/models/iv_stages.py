"""The two stages of `IV`: the price regression, and the click model given its residual."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rtbsim._core.numerics import F32
from rtbsim.models import fitting
from rtbsim.models.array_log import ArrayLog, Log
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import Bounds
from rtbsim.models.conditional_landscape import (
    CensoredRegression,
    compute_inverse_mills_ratio,
    compute_log_prices,
    fit_censored_regression,
)
from rtbsim.models.control_function import (
    KAPPA_PENALTY,
    compute_quadrature_nodes,
    integrate_control,
)
from rtbsim.models.design import Design, delete_entry, insert_entry
from rtbsim.models.encoding import Encoder
from rtbsim.models.newton import NewtonSystem
from rtbsim.models.objectives import CrossEntropy
from rtbsim.models.training_data import Rows

MAX_PRICE_COUNT = 4000
"""The exact prices to sample. The first stage's error is then small beside that of the clicks."""
_MAX_GAUSS_NEWTON_ROUNDS = 5
_CACHED_UNIFORM_COUNT = 2**16


class Residuals(NamedTuple):
    """Each row's u (`side` 0), or a value that u is above (1) or below (−1).

    mean_log_price: each row's first-stage prediction.
    """

    mean_log_price: np.ndarray
    values: np.ndarray
    side: np.ndarray


@dataclass(frozen=True)
class FirstStage:
    """The price regressions of a log of `row_count` rows: one, or one for each half."""

    regressions: list[CensoredRegression]
    row_count: int

    @property
    def strength(self) -> float:
        """The Wald statistic of the whole log."""
        return float(sum(regression.strength for regression in self.regressions))

    @property
    def theta(self) -> np.ndarray:
        """The coefficients of the mean log price of a new row."""
        return (self.regressions[0].theta + self.regressions[-1].theta) / 2

    @property
    def spread(self) -> float:
        """The standard deviation of the log price."""
        return (self.regressions[0].spread + self.regressions[-1].spread) / 2

    def predict_log_price(self, design: Design, indices: np.ndarray) -> np.ndarray:
        """Return the mean log price of the log's rows `indices`, whose design is `design`."""
        mean = design.multiply(self.regressions[0].theta)
        if len(self.regressions) == 1:
            return mean
        halves = assign_halves(self.row_count).take(indices)
        return np.where(halves, design.multiply(self.regressions[1].theta), mean)

    def compute_residuals(self, design: Design, indices: np.ndarray, bounds: Bounds) -> Residuals:
        """Standardise the rows `indices` of `bounds`. A row without a bound is below infinity."""
        price, side, weight = bounds.take(indices)
        mean = self.predict_log_price(design, indices)
        values = (compute_log_prices(price).astype(F32) - mean) / self.spread
        is_unbounded = weight == 0
        values[is_unbounded] = np.inf
        side[is_unbounded] = -1
        return Residuals(mean, values, side)


def fit_first_stage(
    log: Log,
    bounds: Bounds,
    encoder: Encoder,
    start: tuple[np.ndarray, float] | None,
    min_price_count: float,
) -> FirstStage | None:
    """Return the price regressions for the rows of `log`; None if it cannot identify them.

    Without categories there is one. With them there is one for each value of `assign_halves`,
    fitted on the other half: a rare category fits its own rows' prices, and a heavy row's more
    than a click's, which would correlate u with the click.

    bounds: the entry bounds of `log`.
    start: the initial coefficients and spread.
    min_price_count: with fewer exact prices, the bids must identify the regression.
    """
    is_used = bounds.weight > 0
    exact_count = int(np.count_nonzero((bounds.side == 0) & is_used))
    needs_instrument = exact_count < min_price_count
    if needs_instrument and "jitter" in log.columns and not read_jitter(log).any():
        return None
    if exact_count > (max_count := max(MAX_PRICE_COUNT, 100 * encoder.width)):
        is_used &= _draw_fixed_uniforms(len(log)) < max_count / exact_count
    masks = [is_used]
    if encoder.categories:
        halves = assign_halves(len(log))
        masks = [is_used & (halves == 1), is_used & (halves == 0)]
    if not all(mask.any() for mask in masks):
        return None
    regressions = [
        _fit_price_model(log[indices], bounds.take(indices), encoder, start, needs_instrument)
        for indices in map(np.flatnonzero, masks)
    ]
    return FirstStage(regressions, len(log))


def sample_rows(is_used: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of a fixed random sample of about `max_count` rows of `is_used`."""
    rate = max_count / max(int(np.count_nonzero(is_used)), 1)
    return np.flatnonzero(is_used & (_draw_fixed_uniforms(len(is_used)) < rate))


def assign_halves(row_count: int) -> np.ndarray:
    """Return a fixed random 0 or 1 for each of `row_count` rows."""
    return np.random.default_rng(1).integers(2, size=row_count)


def compute_typical_weight(weight: np.ndarray) -> float:
    """Return the factor by which `weight` overstates the sample size: a row is one observation."""
    return max(1.0, compute_dot(weight, weight) / float(weight.sum()))


def _draw_fixed_uniforms(count: int) -> np.ndarray:
    if count <= _CACHED_UNIFORM_COUNT:
        return _get_cached_uniforms()[:count]
    return np.random.default_rng(0).random(count)


@functools.cache
def _get_cached_uniforms() -> np.ndarray:
    return np.random.default_rng(0).random(_CACHED_UNIFORM_COUNT)


def _fit_price_model(
    log: Log,
    bounds: Bounds,
    encoder: Encoder,
    start: tuple[np.ndarray, float] | None,
    needs_instrument: bool,
) -> CensoredRegression:
    design = encoder.build_design(log)
    weight = bounds.weight
    typical_weight = compute_typical_weight(weight)
    # Sampling error costs about 50 nats for each 100 coefficients, so a further half is negligible.
    tolerance = 0.5 * (design.width // 100) * typical_weight
    theta, spread, strength = fit_censored_regression(
        design, bounds, typical_weight, start, tolerance
    )
    if needs_instrument and "jitter" in log.columns:
        # Pacing and retraining also change bids, but not at random, so only the jitter counts.
        jitter = read_jitter(log) / spread
        residual = (compute_log_prices(bounds.price) - design.multiply(theta)) / spread
        residual = np.clip(residual, -30, 30)
        information = compute_inverse_mills_ratio(residual) * compute_inverse_mills_ratio(-residual)
        strength = min(strength, compute_dot(weight, jitter**2 * information))
    return CensoredRegression(theta, spread, strength / typical_weight)


def read_jitter(log: Log) -> np.ndarray:
    """Return `jitter`, the one role that may be negative, with 0 where it is null or absent."""
    if "jitter" not in log.columns:
        return np.zeros(len(log))
    column = log.roles["jitter"] if isinstance(log, ArrayLog) else log["jitter"].cast(float)
    return np.nan_to_num(np.asarray(column, float))


def compute_influence(
    design: Design, system: NewtonSystem, gradient: np.ndarray, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column `index` of the inverse Hessian, and each row's effect on that coefficient.

    Sums of products of the effects are sandwich covariances, in which a row is one observation.
    """
    covariance = system.compute_inverse_column(index)
    return covariance, design.multiply(covariance) * gradient


class KappaEstimate(NamedTuple):
    """θ, κ, the standard error of κ, and the derivative of the best θ with respect to κ."""

    theta: np.ndarray
    kappa: float
    standard_error: float
    theta_slope: np.ndarray


@dataclass(frozen=True)
class SecondStage:
    """The click model on all impressions that CE is trained on, so that κ = 0 gives CE."""

    design: Design
    rows: Rows
    residuals: Residuals

    def estimate_kappa(
        self, penalties: np.ndarray, theta: np.ndarray, kappa: float
    ) -> KappaEstimate:
        """Maximise the integrated likelihood by Gauss–Newton, starting from `theta` and `kappa`.

        With categories, the mean log price is a further regressor. Among wins, u is low where that
        price is high; categories are shrunk, so their residual effect would be attributed to u.
        """
        if self.design.sparse is None:
            return self._run_gauss_newton(penalties, theta, kappa)
        index = len(self.design.dense)
        mean_log_price = self.residuals.mean_log_price
        design = self.design.append_column(mean_log_price - mean_log_price.mean())
        estimate = replace(self, design=design)._run_gauss_newton(
            insert_entry(penalties, index, 1.0), insert_entry(theta, index, 0.0), kappa
        )
        return estimate._replace(
            theta=delete_entry(estimate.theta, index),
            theta_slope=delete_entry(estimate.theta_slope, index),
        )

    def fit_given_kappa(
        self, penalties: np.ndarray, estimate: KappaEstimate, kappa: float
    ) -> np.ndarray:
        """Return θ for a fixed `kappa`, starting from the linear prediction of `estimate`."""
        theta = estimate.theta + estimate.theta_slope * (kappa - estimate.kappa)
        shift, _ = self.compute_effect(theta, kappa)
        return self.fit_given_shift(penalties, theta, shift)

    def fit_given_shift(
        self, penalties: np.ndarray, theta: np.ndarray, shift: np.ndarray
    ) -> np.ndarray:
        """Return θ if u adds the float32 `shift` to each logit, starting from `theta`."""
        return fitting.fit_coefficients(
            CrossEntropy(), self.design, self.rows, penalties, theta, shift
        )[0]

    def compute_effect(self, theta: np.ndarray, kappa: float) -> tuple[np.ndarray, np.ndarray]:
        """Return what u adds to each logit, and its derivative with respect to κ."""
        control = self.residuals.values.clip(-5, 5)
        shift = kappa * control
        if len(indices := self._censored_indices):
            logit = self.design.multiply(theta).take(indices)
            shift[indices], control[indices] = integrate_control(logit, kappa, self._nodes)
        return shift, control

    @functools.cached_property
    def _censored_indices(self) -> np.ndarray:
        return np.flatnonzero(self.residuals.side)

    @functools.cached_property
    def _nodes(self) -> np.ndarray:
        """The quadrature nodes of the censored rows; mirrored where u is above the bound."""
        sign = -self.residuals.side.take(self._censored_indices).astype(F32)
        nodes = compute_quadrature_nodes(sign * self.residuals.values.take(self._censored_indices))
        nodes *= sign
        return nodes

    def _run_gauss_newton(
        self, penalties: np.ndarray, theta: np.ndarray, kappa: float
    ) -> KappaEstimate:
        index = len(self.design.dense)
        # Shrinking the slopes would shift their effect to κ, since u and x correlate among wins.
        penalties = np.concatenate([0.01 * penalties[:index], [KAPPA_PENALTY], penalties[index:]])
        design = self.design.append_column(self.residuals.values)
        for _ in range(_MAX_GAUSS_NEWTON_ROUNDS):
            shift, design.dense[index] = self.compute_effect(theta, kappa)
            offset = shift - kappa * design.dense[index]
            start = insert_entry(theta, index, kappa)
            coefficients, system = fitting.fit_coefficients(
                CrossEntropy(), design, self.rows, penalties, start, offset
            )
            theta = delete_entry(coefficients, index)
            kappa = float(coefficients[index])
            if not len(self._censored_indices) or abs(kappa - start[index]) < 0.05:
                break
        gradient, _ = CrossEntropy().bind_rows(self.rows)(design.multiply(coefficients) + offset)
        covariance, influence = compute_influence(design, system, gradient, index)
        variance = max(float((influence * influence).sum()), covariance[index])
        theta_slope = delete_entry(covariance, index) / covariance[index]
        return KappaEstimate(theta, kappa, math.sqrt(variance), theta_slope)
