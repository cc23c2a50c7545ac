"""The price distribution that a profit-aware loss integrates over: one for all rows, or one each.

A conditional distribution is price = scale(features) × residual. The logarithm of the scale is a
censored regression. The residual has a nonparametric `Landscape`, which may be multimodal.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rtbsim.models.array_log import Log
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import Bounds
from rtbsim.models.conditional_landscape import (
    ConditionalLandscape,
    fit_censored_regression,
    require_price_bounds,
)
from rtbsim.models.design import Design
from rtbsim.models.encoding import Encoder
from rtbsim.models.landscape import MAX_LOG_PRICE_STD, Landscape, estimate_landscape

type LandscapeType = Literal["conditional", "marginal"]
type _Coefficients = tuple[np.ndarray, float]

MIN_SMOOTHING = 0.2
"""Limits the curvature of the profit-aware losses where most auctions clear at one price."""
MIN_WALD_STATISTIC = 30.0
"""Below this, the bids do not identify the regression, and the marginal distribution is used."""
MAX_UPDATE_COUNT = 11
"""The consecutive refits in which the coefficients of the categories are only rescaled."""
_MIN_EXACT_COUNT = 100  # exact prices that identify the regression without a test
_PENALTY = 10.0
_MIN_SAMPLE_SIZE = 1024
_ROWS_PER_COLUMN = 4
_MIN_EFFECT_RATIO = 0.75
_MAX_LOG_SCALE = 10.0
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class ScaledLandscape:
    """The distribution of `scale[i]` × a price from `residual`, for each row i.

    The methods are those of `Landscape`. Each takes a number or one value a row.
    """

    residual: Landscape
    scale: np.ndarray

    @property
    def free(self) -> float:
        """The probability of a price of 0."""
        return self.residual.free

    def pdf(self, bid: ArrayLike) -> np.ndarray:
        """Return the density of positive prices at `bid`."""
        return self.residual.pdf(self._remove_scale(bid)) / self.scale

    def compute_moment(self, bid: ArrayLike, power: int) -> np.ndarray:
        """Return ∫ zᵏ p(z) dz over the positive prices up to `bid`, for k = `power` ≥ −1."""
        return self.residual.compute_moment(self._remove_scale(bid), power) * self.scale**power

    def win_probability(self, bid: ArrayLike) -> np.ndarray:
        """Return the probability that the price is below `bid`; 0 for a bid of 0."""
        return self.residual.win_probability(self._remove_scale(bid))

    def expected_cost(self, bid: ArrayLike) -> np.ndarray:
        """Return the expected second-price payment at `bid`, with 0 for a loss."""
        return self.residual.expected_cost(self._remove_scale(bid)) * self.scale

    def compute_risk(self, bid: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Return ∫ v/(v − z) p(z) dz over the positive prices up to `bid`, for `bid` < `value`."""
        return self.residual.compute_risk(self._remove_scale(bid), self._remove_scale(value))

    def sample(self, low: ArrayLike, high: ArrayLike, uniforms: ArrayLike) -> np.ndarray:
        """Return the quantiles `uniforms` of the price, given that it is from `low` to `high`."""
        residual = self.residual.sample(self._remove_scale(low), self._remove_scale(high), uniforms)
        return residual * self.scale

    def _remove_scale(self, price: ArrayLike) -> np.ndarray:
        return np.asarray(price, dtype=float) / self.scale


@dataclass
class PriceModel:
    """A fitted price distribution.

    residual: the distribution of the price divided by its row's scale.
    regression: its slopes give the logarithm of the scale. If None, every scale is 1.
    update_count: the refits since the coefficients of its categories were last estimated.
    """

    residual: Landscape
    regression: ConditionalLandscape | None = None
    update_count: int = 0

    def compute_scales(self, log: Log) -> np.ndarray | None:
        """Return the price scale of each row of `log`, or None if the model is marginal."""
        if self.regression is None:
            return None
        theta = self.regression.theta
        return _convert_to_scales(self.regression.encoder.compute_predictor(log, theta), theta)

    def compute_design_scales(self, design: Design) -> np.ndarray | None:
        """Return `compute_scales` from a `design` in the columns of the regression's encoder."""
        if self.regression is None:
            return None
        theta = self.regression.theta
        return _convert_to_scales(design.multiply(theta), theta)


def fit_marginal_model(log: Log) -> PriceModel:
    """Return one distribution for all rows of `log`."""
    return PriceModel(Landscape.fit(log, least_smoothing=MIN_SMOOTHING))


def fit_conditional_model(
    log: Log, encoder: Encoder, start: PriceModel | None, uses_all_rows: bool
) -> PriceModel:
    """Return the distribution given the features of `log`.

    encoder: the features to regress on.
    start: an earlier fit to update. Most updates only rescale its categories' coefficients.
    uses_all_rows: if False, only a sample is fitted. That is precise enough to weight a loss, but
        not to predict the spend of low bids.
    """
    if encoder.width == 1:
        return fit_marginal_model(log)
    all_bounds = require_price_bounds(log)

    def draw_sample(column_count: int) -> tuple[Design, Bounds]:
        size = len(log) if uses_all_rows else _MIN_SAMPLE_SIZE + _ROWS_PER_COLUMN * column_count
        indices, bounds = _sample_bounds(all_bounds, size)
        return encoder.build_design(log[indices]), bounds

    initial = _get_warm_start(start, encoder)
    update_count = 0 if start is None else start.update_count + 1
    fit = None
    if initial and encoder.categories and update_count <= MAX_UPDATE_COUNT and not uses_all_rows:
        design, bounds = draw_sample(len(encoder.numeric_features))
        fit = _update_regression(design, bounds, *initial)
    if fit is None:
        update_count = 0
        design, bounds = draw_sample(encoder.width)
        fit = _fit_regression(design, bounds, initial)
    if fit is None:
        return fit_marginal_model(log)
    theta, spread = fit
    scales = _convert_to_scales(design.multiply(theta), theta)
    residuals = bounds._replace(price=bounds.price / scales)
    residual = estimate_landscape(residuals, MIN_SMOOTHING, (float(theta[0]), spread))
    return PriceModel(residual, ConditionalLandscape(encoder, theta, spread), update_count)


def _fit_regression(
    design: Design, bounds: Bounds, start: _Coefficients | None
) -> _Coefficients | None:
    """Return the censored regression's θ and spread, or None if `bounds` do not identify them."""
    theta, spread, wald_statistic = fit_censored_regression(
        design,
        bounds,
        _PENALTY,
        start,
        min_tolerance=design.width / 2,  # a last step of one standard error in each coefficient
        needs_strength=bool(np.count_nonzero(bounds.side == 0) < _MIN_EXACT_COUNT),
    )
    is_identified = wald_statistic >= MIN_WALD_STATISTIC and spread <= MAX_LOG_PRICE_STD
    return (theta, spread) if is_identified else None


def _update_regression(
    design: Design, bounds: Bounds, theta: np.ndarray, spread: float
) -> _Coefficients | None:
    """Refit the dense coefficients of `theta`, and one factor on all of the others.

    Returns None if that factor shows the others to be out of date.
    """
    dense_width = len(design.dense)
    sparse_theta = theta[dense_width:]
    effect = design.multiply(np.concatenate([np.zeros(dense_width), sparse_theta]))
    # The column is standardised, so that its penalty is that of a numeric feature.
    mean = float(effect.mean())
    std = float(effect.std()) + 1e-3
    start = np.append(theta[:dense_width], std)
    start[0] += mean
    reduced_design = Design(design.dense).append_column((effect - mean) / std)
    if (fit := _fit_regression(reduced_design, bounds, (start, spread))) is None:
        return None
    coefficients, spread = fit
    if coefficients[-1] < _MIN_EFFECT_RATIO * std - 0.05 * spread:
        return None
    factor = coefficients[-1] / std
    coefficients[0] -= factor * mean
    return np.concatenate([coefficients[:-1], factor * sparse_theta]), spread


def _convert_to_scales(mean_log_price: np.ndarray, theta: np.ndarray) -> np.ndarray:
    log_scale = mean_log_price - float(theta[0])
    log_scale.clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE, out=log_scale)
    return np.exp(log_scale, out=log_scale)


def _get_warm_start(model: PriceModel | None, encoder: Encoder) -> _Coefficients | None:
    previous = None if model is None else model.regression
    if previous is None or not encoder.has_same_features(previous.encoder):
        return None
    return encoder.remap_coefficients(previous.theta, previous.encoder), previous.spread


def _sample_bounds(bounds: Bounds, max_count: int) -> tuple[np.ndarray, Bounds]:
    """Return the indices and the reweighted bounds of up to `max_count` lower bounds and others.

    The two strata are sampled separately, since either may be rare. The weights are scaled to a
    mean of 1 in the lighter stratum, so that the penalty is relative to the rows observed.
    """
    is_informative = bounds.weight > 0
    is_lower_bound = bounds.side > 0
    samples = []
    weights = []
    for mask in (is_informative & ~is_lower_bound, is_informative & is_lower_bound):
        stratum = np.flatnonzero(mask)
        if len(stratum):
            sample = stratum.take(_select_indices(len(stratum), max_count))
            samples.append(sample)
            weights.append(bounds.weight.take(sample) * (len(stratum) / len(sample)))
    unit = min(compute_dot(weight, weight) / weight.sum() for weight in weights)
    indices = np.concatenate(samples)
    weight = np.concatenate(weights) / unit
    return indices, Bounds(bounds.price.take(indices), bounds.side.take(indices), weight)


def _select_indices(count: int, max_count: int) -> np.ndarray:
    """Return one index in each of `max_count` equal parts of `range(count)`, or all if fewer.

    The offsets within the parts are aperiodic, so a periodic log does not alias.
    """
    if count <= max_count:
        return np.arange(count)
    parts = np.arange(max_count)
    offsets = parts * _GOLDEN_RATIO
    offsets -= np.floor(offsets)
    return ((parts + offsets) * (count / max_count)).astype(np.intp)
