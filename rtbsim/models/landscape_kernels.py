"""The compiled loops of `Landscape`."""

import math

import numpy as np

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import U64

_MAX_EM_ITERATIONS = 60
_EM_TOLERANCE = 1e-4


@compile_loop
def add_binned_weights(
    log_price: np.ndarray,
    side: np.ndarray,
    weight: np.ndarray,
    grid_start: float,
    grid_step: float,
    totals: np.ndarray,
) -> None:
    """Add each row's weight to `totals[side + 1, node]`, at the node nearest to its log price."""
    grid_scale = 1 / grid_step
    for i in range(len(weight)):
        node = np.int64((log_price[i] - grid_start) * grid_scale + 0.5)
        totals[U64(side[i] + 1), U64(node)] += weight[i]


@compile_loop
def run_turnbull_iterations(totals: np.ndarray, mass: np.ndarray, factors: np.ndarray) -> None:
    """Update `mass` by EM, dividing each censored weight among the prices that it allows.

    totals: for each node, the weights of the prices below it, at it and above it, summing to 1.
    factors: scratch space of twice the size of `mass`.
    """
    count = len(mass)
    for _ in range(_MAX_EM_ITERATIONS):
        # Half of a node's own mass counts as lying on each side of it.
        cumulative_mass = 0.0
        for i in range(count):
            factors[i] = totals[0, i] / (cumulative_mass + mass[i] / 2 + 1e-300)
            cumulative_mass += mass[i]
        cumulative_mass = 0.0
        cumulative_factor = 0.0
        for i in range(count - 1, -1, -1):
            factor = factors[i]
            factors[i] = cumulative_factor + factor / 2
            cumulative_factor += factor
            factors[count + i] = totals[2, i] / (cumulative_mass + mass[i] / 2 + 1e-300)
            cumulative_mass += mass[i]
        cumulative_factor = 0.0
        change = 0.0
        for i in range(count):
            factor = factors[count + i]
            new_mass = totals[1, i] + mass[i] * (factors[i] + cumulative_factor + factor / 2)
            cumulative_factor += factor
            change += abs(new_mass - mass[i])
            mass[i] = new_mass
        if change < _EM_TOLERANCE:
            break


@compile_loop
def add_exact_risk(
    prices: np.ndarray,
    intercepts: np.ndarray,
    slopes: np.ndarray,
    first_intervals: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add ∫ v/(v − z) p(z) dz from `lower` to `upper` to `out`, one interval at a time."""
    for i in range(len(out)):
        value = values[i]
        low = lower[i]
        interval = first_intervals[i]
        while low < upper[i]:
            high = min(prices[interval + 1], upper[i])
            density_at_value = intercepts[interval] + slopes[interval] * value
            log_ratio = math.log1p((high - low) / (value - high))
            out[i] += value * (density_at_value * log_ratio - slopes[interval] * (high - low))
            low = high
            interval += 1
