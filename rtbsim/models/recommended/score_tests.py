"""Score tests of columns that a logistic fit lacks, on a weighted sample of its rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import F32
from rtbsim.models.arrays import CHUNK_SIZE, sum_products
from rtbsim.models.objectives import CrossEntropy, compute_sigmoid
from rtbsim.models.training_data import Rows

MAX_SAMPLED_CLICKS = 10_000
_BASE_NON_CLICKS = 4000
_NON_CLICKS_PER_CLICK = 4
"""Sampling adds clicks/non-clicks to the relative variance of a score, so at most a quarter."""
_MIN_VARIANCE_PER_CLICK = 1e-4
"""A column of unit scale with less variance than this, after projections, is collinear."""


def sample_rows(rows: Rows, logit: np.ndarray) -> tuple[np.ndarray, Rows]:
    """Return the indices of a fixed sample of `rows`, and those rows with a mean click weight of 1.

    A non-click is drawn in proportion to its weight, and with a higher probability at a higher
    `logit`, where it is more informative.
    """
    is_click = rows.click > 0
    pctr = compute_sigmoid(logit)
    size = rows.weight * (pctr + np.average(pctr, weights=rows.weight) / 2) * ~is_click
    click_count = min(rows.clicks, MAX_SAMPLED_CLICKS)
    non_click_count = _BASE_NON_CLICKS + _NON_CLICKS_PER_CLICK * click_count
    probability = np.minimum(size * (non_click_count / (size.sum() or 1.0)), 1.0)
    probability[is_click] = click_count / rows.clicks
    indices = np.flatnonzero(np.random.default_rng(0).random(len(rows)) < probability)
    sample = rows[indices]
    sample = replace(sample, weight=sample.weight / probability[indices])
    return indices, replace(sample, weight=sample.weight / sample.click_weight)


@dataclass(frozen=True)
class Residuals:
    """The float32 derivatives of the cross entropy in each row's logit, at a fit.

    variance: the variance of `gradient` if the fit is correct. A row of weight w is one
        observation, so it exceeds `curvature` in a down-sampled log.
    """

    gradient: np.ndarray
    curvature: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_logits(cls, logit: np.ndarray, rows: Rows) -> Self:
        """Differentiate at the float32 `logit` of `rows`, a result of `sample_rows`."""
        gradient, curvature = CrossEntropy().bind_rows(rows)(logit)
        probability = rows.position * compute_sigmoid(logit)
        variance = curvature * (1 - probability) + gradient**2 * (rows.click == 0)
        return cls(gradient, curvature, variance.astype(F32))

    def screen_products(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the χ² and the score's variance for each product of a `left` and a `right` column.

        The fit's columns are not projected out, so the χ² of a correlated product is too low.
        """
        scores, variances = _sum_products(left, right, self.gradient, self.variance)
        return scores**2 / (variances + 1), variances

    def project_out(self, columns: np.ndarray, count: int) -> None:
        """Make all later `columns` orthogonal to each of the first `count`, in place."""
        minimum = _MIN_VARIANCE_PER_CLICK * float(self.curvature.sum())
        _orthogonalize(columns, count, self.curvature, minimum, np.empty_like(self.curvature))

    def compute_statistics(self, columns: np.ndarray) -> np.ndarray:
        """Return the χ² of each of `columns`, from which the fit's columns are projected out.

        The variance is the larger of the expected and the observed one: with the first alone a few
        clicks on extreme rows would be significant, and with the second the absence of a few.
        """
        ones = np.ones((1, len(self.gradient)), F32)
        scores, expected = _sum_products(ones, columns, self.gradient, self.variance)
        _, observed = _sum_products(ones, columns, self.gradient, self.gradient**2)
        variance = np.maximum(expected, observed)[0]
        is_collinear = variance < _MIN_VARIANCE_PER_CLICK * float(self.curvature.sum())
        return scores[0] ** 2 / np.where(is_collinear, np.inf, variance)


def _sum_products(
    left: np.ndarray, right: np.ndarray, gradient: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Return Σ `gradient`·c and Σ `variance`·c², for each product c of a `left` and a `right`."""
    sums = np.zeros((2, len(left), len(right)))
    scratch = np.empty((2 + len(right), CHUNK_SIZE), F32)
    _accumulate_products(left, right, gradient, variance, scratch, sums)
    return sums


@compile_loop
def _accumulate_products(
    left: np.ndarray,
    right: np.ndarray,
    gradient: np.ndarray,
    variance: np.ndarray,
    scratch: np.ndarray,
    sums: np.ndarray,
) -> None:
    for start in range(0, len(gradient), CHUNK_SIZE):
        chunk_gradient = gradient[start : start + CHUNK_SIZE]
        chunk_variance = variance[start:]
        size = len(chunk_gradient)
        for k in range(len(right)):
            column = right[k][start:]
            squares = scratch[2 + k]
            for i in range(size):
                squares[i] = column[i] * column[i]
        first = scratch[0][:size]
        second = scratch[1][:size]
        for j in range(len(left)):
            column = left[j][start:]
            for i in range(size):
                first[i] = column[i] * chunk_gradient[i]
                second[i] = column[i] * column[i] * chunk_variance[i]
            for k in range(len(right)):
                sums[0, j, k] += sum_products(first, right[k][start:])
                sums[1, j, k] += sum_products(second, scratch[2 + k])


@compile_loop
def _orthogonalize(
    columns: np.ndarray, count: int, weight: np.ndarray, min_norm: float, weighted: np.ndarray
) -> None:
    """Run modified Gram–Schmidt steps, skipping a column whose squared norm is under `min_norm`.

    weighted: scratch space of the size of `weight`.
    """
    for j in range(count):
        pivot = columns[j]
        for i in range(len(weight)):
            weighted[i] = weight[i] * pivot[i]
        norm = sum_products(weighted, pivot)
        if norm > min_norm:
            for k in range(j + 1, len(columns)):
                column = columns[k]
                coefficient = sum_products(weighted, column) / norm
                for i in range(len(weight)):
                    column[i] -= coefficient * pivot[i]
