"""The price to beat given a request's features: a censored log-normal regression."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from scipy.special import erfcx, log_ndtr, ndtr, ndtri_exp

from rtbsim._core.numerics import F32
from rtbsim._core.validation import validate_float
from rtbsim.errors import InputError
from rtbsim.models.array_log import Log
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import Bounds, compute_price_bounds
from rtbsim.models.design import Design, delete_entry, insert_entry
from rtbsim.models.encoding import Encoder
from rtbsim.models.loss_kernels import fill_censored_derivatives
from rtbsim.models.newton import minimize_loss


class CensoredRegression(NamedTuple):
    """Log price = design·`theta` + `spread`·u. `strength` is the Wald statistic of 1/spread."""

    theta: np.ndarray
    spread: float
    strength: float


def compute_inverse_mills_ratio(z: np.ndarray) -> np.ndarray:
    """Return pdf(z)/cdf(z) of the standard normal: minus the mean of u given u < `z`."""
    return np.sqrt(2 / np.pi) / erfcx(z * -np.sqrt(0.5))


def compute_log_prices(price: np.ndarray) -> np.ndarray:
    """Return the logarithm of `price`, with 0 replaced by the lowest positive price."""
    if price.min(initial=1.0) <= 0:
        positive = price[price > 0]
        price = np.maximum(price, positive.min() if len(positive) else 1e-9)
    return np.log(price)


def fit_censored_regression(
    design: Design,
    bounds: Bounds,
    penalty: float,
    start: tuple[np.ndarray, float] | None = None,
    min_tolerance: float = 0.0,
    needs_strength: bool = True,
) -> CensoredRegression:
    """Maximise the likelihood in Olsen's (1978) parameters θ/σ and 1/σ, in which it is concave.

    With no exact price this is a probit of winning on the log bid. A price of 0 counts as below the
    lowest positive one. One pseudo-observation with a residual of 1 keeps the estimate finite when
    every bid lost, or every price was the same.

    penalty: the ridge penalty on θ/σ.
    start: the initial θ and σ.
    min_tolerance: a remaining loss, in weighted nats, at which iteration may end.
    needs_strength: if False, `strength` is infinite, which saves one linear solve.
    """
    price, side, weight = bounds
    log_price = compute_log_prices(price)
    side = side.astype(F32)
    side[price <= 0] = -1
    weight = weight * (np.count_nonzero(weight) / weight.sum()) if weight.max() < 1 else weight
    total_weight = float(weight.sum())
    center = compute_dot(log_price, weight) / total_weight
    exact_weight = compute_dot(weight, side == 0) + 1
    weight = weight.astype(F32)
    # The predictor is −u. The coefficient `index`, of an appended column, is the precision 1/σ.
    index = len(design.dense)
    penalties = insert_entry(design.build_penalties(penalty), index, 1.0)
    penalties[0] = 0.01

    def differentiate_loss(predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        derivatives = np.empty((2, len(predictor)), F32)
        fill_censored_derivatives(predictor, side, weight, derivatives)
        return derivatives[0], derivatives[1]

    def differentiate_penalty(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add the terms −log(1/σ) of the exact prices' densities to the ridge."""
        precision = coefficients[index] if coefficients[index] > 0 else np.nan
        gradient = penalties * coefficients
        curvature = penalties.copy()
        gradient[index] -= exact_weight / precision
        curvature[index] += exact_weight / precision**2
        return gradient, curvature

    origin = np.zeros(design.width)
    origin[0] = center
    theta, spread = start or (origin, 1.0)
    # The step that passes the test is still taken, so the remaining error is far below this.
    tolerance = 1e-3 + 1e-5 * total_weight * (design.sparse is None and exact_weight > 100)
    coefficients, system = minimize_loss(
        design.append_column(center - log_price),
        differentiate_loss,
        differentiate_penalty,
        insert_entry(theta - origin, index, 1.0) / spread,
        max(tolerance, min_tolerance),
    )
    precision = float(coefficients[index])
    strength = np.inf
    if needs_strength:
        strength = precision**2 / float(system.compute_inverse_column(index)[index])
    theta = delete_entry(coefficients, index) / precision + origin
    return CensoredRegression(theta, 1 / precision, strength)


def require_price_bounds(log: Log) -> Bounds:
    """Return `compute_price_bounds(log)`, refusing a log in which no row bounds a price."""
    bounds = compute_price_bounds(log)
    if not bounds.weight.max(initial=0.0):
        raise InputError(
            "the log says nothing about prices: it needs `price`, or `bid` and `won`, on rows "
            "that were not shown at random (`explored`)"
        )
    return bounds


@dataclass
class ConditionalLandscape:
    """log(price to beat) ~ Normal(`mean`(features), `spread`²), fitted to wins and losses.

    encoder: the encoding of the features.
    theta: the coefficients of the mean log price.
    spread: the standard deviation of the log price.
    """

    encoder: Encoder
    theta: np.ndarray
    spread: float

    @classmethod
    def fit(cls, log: pl.DataFrame, penalty: float = 10.0) -> ConditionalLandscape:
        """Fit to the prices and bids of `log`, with the ridge `penalty` on its features."""
        penalty = validate_float("penalty", penalty)
        encoder, design = Encoder.fit_design(log)
        result = fit_censored_regression(design, require_price_bounds(log), penalty)
        return cls(encoder, result.theta, result.spread)

    def mean(self, log: pl.DataFrame) -> np.ndarray:
        """Return the mean log price of each row of `log`."""
        return self.encoder.compute_predictor(log, self.theta)

    def _standardize_price(self, mean: np.ndarray, price: ArrayLike) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return (np.log(np.asarray(price, dtype=float)) - mean) / self.spread

    def win_probability(self, log: pl.DataFrame, bid: ArrayLike) -> np.ndarray:
        """Return the probability that the price of each row of `log` is below `bid`."""
        return ndtr(self._standardize_price(self.mean(log), bid))

    def expected_cost(self, log: pl.DataFrame, bid: ArrayLike) -> np.ndarray:
        """Return the expected second-price payment at `bid` for each row of `log`; 0 for a loss."""
        mean = self.mean(log)
        return np.exp(mean + self.spread**2 / 2) * ndtr(
            self._standardize_price(mean, bid) - self.spread
        )

    def sample(
        self, log: pl.DataFrame, low: ArrayLike, high: ArrayLike, uniforms: ArrayLike
    ) -> np.ndarray:
        """Return the quantiles `uniforms` of the prices of `log`, truncated to `low` and `high`."""
        mean = self.mean(log)
        lower, upper = (
            np.clip(self._standardize_price(mean, bound), -1e6, 1e6) for bound in (low, high)
        )
        quantile = np.clip(np.asarray(uniforms, dtype=float), 1e-16, 1 - 1e-16)
        # The lower tail keeps its precision far from the mean, so mirror the upper one onto it.
        sign = np.where(lower > 0, -1.0, 1.0)
        log_probability = np.logaddexp(
            np.log1p(-quantile) + log_ndtr(sign * lower), np.log(quantile) + log_ndtr(sign * upper)
        )
        price = np.exp(mean + self.spread * sign * ndtri_exp(log_probability))
        return np.clip(price, np.asarray(low), np.asarray(high))
