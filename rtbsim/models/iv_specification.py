"""The specification test of `IV`, and the spline in u to which it falls back."""

import itertools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.special import chdtrc

from rtbsim._core.numerics import F32
from rtbsim.models import fitting
from rtbsim.models.arrays import compute_dot, take_columns
from rtbsim.models.conditional_landscape import compute_inverse_mills_ratio
from rtbsim.models.control_function import (
    CONTROL_GRID,
    KAPPA_PENALTY,
    compute_nonzero_probability,
    integrate_rate,
)
from rtbsim.models.design import Design
from rtbsim.models.iv_stages import KappaEstimate, Residuals, SecondStage, compute_influence
from rtbsim.models.objectives import CrossEntropy

MIN_PASSING_P_VALUE = 0.1
MAX_REJECTING_P_VALUE = 0.001
_KNOT_QUANTILES = (0.15, 0.55)
"""The quantiles of the clicks' u that separate the three segments of the spline."""
_DENSITY = np.exp(-0.5 * CONTROL_GRID**2)
_MILLS_RATIOS = compute_inverse_mills_ratio(CONTROL_GRID).astype(F32)


@dataclass(frozen=True)
class SpecificationTest:
    """The Wald test that the click logit has the same slope κ at low, middle and high u.

    statistic: chi-squared with at most 3 degrees of freedom if it has; 0 if untested.
    p_value: the probability of a larger `statistic` at 3 degrees of freedom; 1 if untested.
    verdict: "passed", "inconclusive", "rejected", or "untested" if `kappa` is 0.
    reason: a sentence that explains the verdict.
    fallback_weight: the weight of the spline in the model, from 0 (passed) to 1 (rejected).
    """

    statistic: float
    p_value: float
    verdict: Literal["passed", "inconclusive", "rejected", "untested"]
    reason: str
    fallback_weight: float

    @classmethod
    def create_untested(cls, reason: str) -> Self:
        """Return the result of a fit that ran no test, for `reason`."""
        return cls(0.0, 1.0, "untested", reason, 0.0)


class Spline(NamedTuple):
    """A piecewise-linear effect of u on the logit, with one of `slopes` for each segment.

    segments: segments × `CONTROL_GRID`, the value of u clipped to each segment.
    statistic: the Wald statistic of the hypothesis that all `slopes` equal κ.
    """

    segments: np.ndarray
    slopes: np.ndarray
    standard_errors: np.ndarray
    statistic: float

    def compute_shrunk_effect(self) -> np.ndarray:
        """Return the effect on `CONTROL_GRID`, 0 at u = 0, with each slope shrunk towards 0."""
        pairs = zip(self.slopes, self.standard_errors, strict=True)
        slopes = self.slopes * [compute_nonzero_probability(*pair) for pair in pairs]
        effect = np.einsum("j,jk", slopes, self.segments)
        return effect - effect[len(effect) // 2]

    def evaluate_test(self, kappa: float) -> SpecificationTest:
        """Return the verdict on the linear model, whose estimate is `kappa`."""
        p_value = float(chdtrc(len(self.slopes), self.statistic))
        # Linear in the log p-value, so that a refit on similar rows gives a similar weight.
        log_excess = math.log(MIN_PASSING_P_VALUE / max(p_value, MAX_REJECTING_P_VALUE))
        weight = max(0.0, log_excess / math.log(MIN_PASSING_P_VALUE / MAX_REJECTING_P_VALUE))
        slopes = ", ".join(
            f"{slope:.2f} ± {error:.2f}"
            for slope, error in zip(self.slopes, self.standard_errors, strict=True)
        )
        reason = (
            f"The slopes of the click logit at low, middle and high prices ({slopes}) "
            f"{'differ from' if weight else 'are consistent with'} raw_kappa={kappa:.2f}"
        )
        if not weight:
            return SpecificationTest(self.statistic, p_value, "passed", f"{reason}.", 0.0)
        reason += f", so a spline replaces {weight:.0%} of the linear correction."
        if weight < 1:
            return SpecificationTest(self.statistic, p_value, "inconclusive", reason, weight)
        return SpecificationTest(self.statistic, p_value, "rejected", reason, 1.0)


def fit_spline(stage: SecondStage, estimate: KappaEstimate, threshold: np.ndarray) -> Spline:
    """Fit a slope for each segment of u, as a deviation from the linear model `estimate`.

    The selection term of `threshold` is a further regressor. It absorbs a nonlinear response to the
    features, which the linear model attributes to u because the features set the bid.

    threshold: the u of a price equal to each row's bid without its jitter; NaN if unknown.
    """
    residuals = stage.residuals
    shift, control = stage.compute_effect(estimate.theta, estimate.kappa)
    click_controls = np.sort(control.compress(stage.rows.click > 0))
    knots = [click_controls[int(quantile * len(click_controls))] for quantile in _KNOT_QUANTILES]
    edges = itertools.pairwise([-np.inf, *knots, np.inf])
    segments = np.array([CONTROL_GRID.clip(low, high) for low, high in edges])
    tilted_density = _DENSITY * np.exp(estimate.kappa * CONTROL_GRID)
    threshold_indices = _find_grid_indices(np.nan_to_num(threshold))
    columns = np.vstack(
        [
            np.ones(len(shift), F32),
            _average_over_bounds(segments, tilted_density, residuals),
            residuals.mean_log_price,
            CONTROL_GRID.astype(F32).take(threshold_indices),
            _MILLS_RATIOS.take(threshold_indices),
        ]
    )
    columns[1:] -= columns[1:].mean(axis=1, keepdims=True)
    design = Design(columns)
    offset = stage.design.multiply(estimate.theta) + shift
    coefficients, system = fitting.fit_coefficients(
        CrossEntropy(),
        design,
        stage.rows,
        design.build_penalties(KAPPA_PENALTY),
        np.zeros(design.width),
        offset,
        tolerance=0.5,
    )
    gradient, _ = CrossEntropy().bind_rows(stage.rows)(design.multiply(coefficients) + offset)
    span = slice(1, 1 + len(segments))
    inverse_columns, influences = zip(
        *(compute_influence(design, system, gradient, j) for j in range(span.start, span.stop)),
        strict=True,
    )
    # The sandwich omits the prior's variance, which is all there is for an unidentified slope.
    prior_effects = np.array(inverse_columns)[:, 1:]
    covariance = KAPPA_PENALTY * np.einsum("ik,jk", prior_effects, prior_effects)
    covariance += [[compute_dot(left, right) for right in influences] for left in influences]
    deviations = coefficients[span]
    statistic = compute_dot(deviations, np.linalg.solve(covariance, deviations))
    return Spline(segments, estimate.kappa + deviations, np.sqrt(covariance.diagonal()), statistic)


def compute_expected_shift(effect: np.ndarray, residuals: Residuals) -> np.ndarray:
    """Return the log of each row's mean odds ratio, if u adds `effect` on `CONTROL_GRID`."""
    return np.log(_average_over_bounds(np.exp(effect)[None], _DENSITY, residuals)[0])


def _find_grid_indices(values: np.ndarray) -> np.ndarray:
    start, stop = float(CONTROL_GRID[0]), float(CONTROL_GRID[-1])
    scale = (len(CONTROL_GRID) - 1) / (stop - start)
    return ((values.clip(start, stop) - start) * scale + 0.5).astype(np.intp)


def _average_over_bounds(
    functions: np.ndarray, density: np.ndarray, residuals: Residuals
) -> np.ndarray:
    """Return functions × rows: each function's mean under `density`, within each row's bound."""
    rates = functions * density
    below = integrate_rate(rates) / integrate_rate(density)
    above = (integrate_rate(rates[:, ::-1]) / integrate_rate(density[::-1]))[:, ::-1]
    table = np.hstack([below, functions, above], dtype=F32)
    offsets = (residuals.side + 1).astype(np.intp) * len(CONTROL_GRID)
    return take_columns(table, offsets + _find_grid_indices(residuals.values))
