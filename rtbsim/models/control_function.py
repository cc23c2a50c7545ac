"""The control function of `IV`: u, the part of the log price that the features do not explain."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import F32, U64
from rtbsim.models.arrays import take_columns
from rtbsim.models.loss_kernels import compute_probabilities, log32
from rtbsim.models.objectives import compute_sigmoid

type BidCTRFunction = Callable[[np.ndarray | float, int], np.ndarray]
"""Given a click value and a row `start`, returns the CTR to bid on for the rows from `start` on."""

KAPPA_PENALTY = 1.0
"""A prior standard deviation of 1 for κ."""
PRIOR_ODDS = 0.5
"""The prior odds that κ is not 0, so that prices are informative about the CTR."""
_MAX_THRESHOLD = 6.0
_THRESHOLD_STEP = 0.01
CONTROL_GRID = np.linspace(-4.5, 4.5, 181)
"""The values of u at which its effect on the logit is tabulated."""
_NODE_COUNT = 5
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(_NODE_COUNT)
_NODE_WEIGHTS = (_HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum()).astype(F32)


def compute_quadrature_nodes(threshold: np.ndarray) -> np.ndarray:
    """Return quadrature nodes × rows for a standard normal u, given u < each `threshold`."""
    clipped = np.clip(threshold, -_MAX_THRESHOLD, _MAX_THRESHOLD)
    indices = ((clipped + _MAX_THRESHOLD) / _THRESHOLD_STEP + 0.5).astype(np.intp)
    return take_columns(_tabulate_nodes(), indices)


def integrate_control(
    logit: np.ndarray, kappa: float, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what averaging σ(`logit` + κu) over u adds to the logit, and its derivative in κ."""
    results = np.zeros((4, len(logit)), F32)
    _fill_integrals(logit.astype(F32, copy=False), F32(kappa), nodes, _NODE_WEIGHTS, results)
    return results[0], results[1]


def integrate_rate(rate: np.ndarray) -> np.ndarray:
    """Return the integral of `rate` up to each point of its last axis, in units of the step."""
    return np.cumsum(rate, axis=-1) - rate / 2


def find_max_residual(residuals: np.ndarray) -> float:
    """Return the 99th percentile of the `residuals` won, beyond which u has no further effect."""
    sample = np.sort(residuals[:: max(1, len(residuals) // 2000)])
    return min(float(sample[len(sample) * 99 // 100]), 5.0)


def compute_nonzero_probability(estimate: float, standard_error: float) -> float:
    """Return the probability that the parameter behind `estimate` is not 0, but from N(0, 1).

    An estimate is shrunk by this factor. It is continuous, so a refit on similar rows is similar.
    """
    variance_ratio = 1 + 1 / (KAPPA_PENALTY * standard_error**2)
    z_score = estimate / standard_error
    log_odds = math.log(PRIOR_ODDS) - math.log(variance_ratio) / 2 + z_score**2 / 2
    return float(compute_sigmoid(np.array(log_odds)))


@functools.cache
def _tabulate_nodes() -> np.ndarray:
    count = round(2 * _MAX_THRESHOLD / _THRESHOLD_STEP) + 1
    thresholds = np.linspace(-_MAX_THRESHOLD, _MAX_THRESHOLD, count)
    return ndtri_exp(log_ndtr(_HERMITE_NODES)[:, None] + log_ndtr(thresholds)).astype(F32)


@compile_loop
def _fill_integrals(
    logit: np.ndarray, kappa: np.float32, nodes: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    """Leave the results of `integrate_control` in the first two of the four zeroed `sums`."""
    for k in range(len(nodes)):
        weight = weights[k]
        for i in range(len(logit)):
            node = nodes[k, i]
            ctr, complement = compute_probabilities(logit[i] + kappa * node)
            sums[0, i] += weight * ctr
            sums[1, i] += weight * ctr * complement * node
            sums[2, i] += weight * complement
            sums[3, i] += weight * ctr * complement
    for i in range(len(logit)):
        sums[0, i] = log32(sums[0, i] / sums[2, i]) - logit[i]
        sums[1, i] /= sums[3, i]


@dataclass
class BidTable:
    """The effect of u at the best bid, by the CTR at u = 0 and the log ratio of value to price.

    That bid satisfies b = v·σ(logit + κu), but a root of this equation can be a minimum, so the
    table compares the expected profit of every bid.

    logit_shifts: CTRs × log ratios. The CTRs are evenly spaced from 0 to `max_ctr`.
    grid_start, grid_step: the first log ratio, and the step between two.
    """

    logit_shifts: np.ndarray
    max_ctr: float
    grid_start: float
    grid_step: float

    @classmethod
    def from_effect(
        cls, effect: np.ndarray, spread: float, max_ctr: float, is_first_price: bool = False
    ) -> Self:
        """Tabulate the model in which u adds `effect`, given on `CONTROL_GRID`, to the logit.

        spread: the standard deviation of the log price.
        is_first_price: whether the best bid is that of a winner who pays it.
        """
        density = np.exp(-0.5 * CONTROL_GRID**2)
        price = np.exp(np.minimum(spread * CONTROL_GRID, 50))
        ctr = np.linspace(0, max_ctr, 8)[:, None]
        ctr_ratio = np.exp(effect) / (1 - ctr + ctr * np.exp(effect))
        gain = integrate_rate(density * ctr_ratio)
        cost = (
            price * integrate_rate(density) if is_first_price else integrate_rate(density * price)
        )
        break_even = spread * CONTROL_GRID - np.log(ctr_ratio)
        grid = np.linspace(break_even.min() - 0.2, break_even.max() + 0.2, 128)
        profit = gain[:, None, :] * np.exp(np.minimum(grid, 50))[:, None]
        profit -= cost
        return cls(effect[profit.argmax(axis=2)], max_ctr, float(grid[0]), float(grid[1] - grid[0]))

    def prepare_bid_ctr(self, logit: np.ndarray, mean_log_price: np.ndarray) -> BidCTRFunction:
        """Return the function that gives the CTR of the marginal impression at the best bid.

        logit: each row's click logit at u = 0.
        mean_log_price: each row's log price at u = 0.
        """
        ctr = compute_sigmoid(logit)
        log_ctr_per_price = np.log(ctr) - mean_log_price
        grid = (self.max_ctr, self.grid_start, self.grid_step)

        def compute_bid_ctr(click_value: np.ndarray | float, start: int) -> np.ndarray:
            log_ratio = log_ctr_per_price[start:] + np.log(np.maximum(click_value, 1e-300))
            shifted_logit = logit[start:].copy()
            _add_logit_shifts(self.logit_shifts, *grid, ctr[start:], log_ratio, shifted_logit)
            return compute_sigmoid(shifted_logit)

        return compute_bid_ctr


@compile_loop
def _add_logit_shifts(
    shifts: np.ndarray,
    max_ctr: float,
    grid_start: float,
    grid_step: float,
    ctr: np.ndarray,
    log_ratio: np.ndarray,
    logit: np.ndarray,
) -> None:
    """Add the entry of `shifts` at the nearest CTR, interpolated in `log_ratio`, to `logit`."""
    ctr_count, grid_size = shifts.shape
    ctr_scale = 1 / max_ctr
    grid_scale = 1 / grid_step
    for i in range(len(logit)):
        row = U64(np.int64(min(1.0, ctr[i] * ctr_scale) * (ctr_count - 1) + 0.5))
        coordinate = min(max(0.0, (log_ratio[i] - grid_start) * grid_scale), grid_size - 1.000001)
        column = np.int64(coordinate)
        left = shifts[row, U64(column)]
        logit[i] += left + (shifts[row, U64(column + 1)] - left) * (coordinate - column)
