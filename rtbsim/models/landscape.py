"""The distribution of the price to beat, estimated from censored and weighted rows."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rtbsim._core.numerics import F32
from rtbsim._core.validation import validate_float
from rtbsim.models import landscape_kernels as kernels
from rtbsim.models.array_log import Log
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import Bounds
from rtbsim.models.conditional_landscape import fit_censored_regression, require_price_bounds
from rtbsim.models.design import Design
from rtbsim.models.loss_kernels import DensityTable

NODE_COUNT = 384
MAX_LOG_PRICE_STD = 3.0
_LOG_NORMAL_BIN_COUNT = 128
_RISK_SERIES_TERMS = 5


@dataclass
class Landscape:
    """A price distribution with a piecewise linear density and a point mass at 0.

    Every integral is exact for that density, so a loss and its gradient agree.

    prices: the nodes, evenly spaced in their logarithm.
    density: the density at each node.
    free: the probability of a price of 0.
    """

    prices: np.ndarray
    density: np.ndarray
    free: float = 0.0

    @classmethod
    def fit(cls, log: Log, least_smoothing: float = 0.01) -> Landscape:
        """Return Turnbull's (1976) estimate, which is Kaplan–Meier's if only losses are censored.

        Outside the range of the bids, the shape is that of a censored log-normal fit.

        log: a bid log.
        least_smoothing: the minimum for the bandwidth in log price, set by Silverman's rule.
        """
        least_smoothing = validate_float("least_smoothing", least_smoothing, 1e-6, 10)
        return estimate_landscape(require_price_bounds(log), least_smoothing)

    def build_density_table(self) -> DensityTable:
        """Return `pdf` in the form that the compiled losses read."""
        intercepts, slopes = self._compute_segments()
        unit = self.prices[0]
        scales = (1 / unit, self.prices[-1] / unit, self._get_index_scale())
        return DensityTable(intercepts.astype(F32), (slopes * unit).astype(F32), *map(F32, scales))

    def _get_index_scale(self) -> float:
        """Return the number of intervals in one unit of log price."""
        return (len(self.prices) - 1) * (1 - 1e-12) / math.log(self.prices[-1] / self.prices[0])

    def _locate_intervals(self, bid: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return each bid, clipped to the range of `prices`, and the index of its interval."""
        price = np.clip(np.asarray(bid, dtype=float), self.prices[0], self.prices[-1])
        return price, (np.log(price / self.prices[0]) * self._get_index_scale()).astype(np.intp)

    def _compute_segments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the intercept and the slope of the density in each interval."""
        slopes = np.diff(self.density) / np.diff(self.prices)
        return self.density[:-1] - slopes * self.prices[:-1], slopes

    def pdf(self, bid: ArrayLike) -> np.ndarray:
        """Return the density of positive prices at `bid`."""
        (price, index) = self._locate_intervals(bid)
        (intercepts, slopes) = self._compute_segments()
        return np.maximum(intercepts.take(index) + slopes.take(index) * price, 0)

    def compute_moment(self, bid: ArrayLike, power: int) -> np.ndarray:
        """Return ∫ zᵏ p(z) dz over the positive prices up to `bid`, for k = `power` ≥ −1."""
        return self._integrate_power(*self._locate_intervals(bid), power)

    def _integrate_power(self, price: np.ndarray, index: np.ndarray, power: int) -> np.ndarray:
        intercepts, slopes = self._compute_segments()

        def compute_antiderivative(z: np.ndarray, interval: np.ndarray | slice) -> np.ndarray:
            if power == -1:
                log_ratio = np.log(z / self.prices[:-1][interval])
                return intercepts[interval] * log_ratio + slopes[interval] * z
            linear_part = (slopes / (power + 2))[interval] * z
            return z ** (power + 1) * ((intercepts / (power + 1))[interval] + linear_part)

        left = compute_antiderivative(self.prices[:-1], slice(None))
        right = compute_antiderivative(self.prices[1:], slice(None))
        return (np.cumsum(right - left) - right)[index] + compute_antiderivative(price, index)

    def win_probability(self, bid: ArrayLike) -> np.ndarray:
        """Return the probability that the price is below `bid`; 0 for a bid of 0."""
        return np.clip(self.free + self.compute_moment(bid, 0), 0, 1) * (np.asarray(bid) > 0)

    def expected_cost(self, bid: ArrayLike) -> np.ndarray:
        """Return the expected second-price payment at `bid`, with 0 for a loss."""
        return np.maximum(self.compute_moment(bid, 1), 0)

    def compute_risk(self, bid: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Return ∫ v/(v − z) p(z) dz over the positive prices up to `bid`, for `bid` < `value`."""
        value = np.maximum(value, self.prices[0])
        # A geometric series applies where z/v is small; the intervals above are summed exactly.
        series_limit, index = self._locate_intervals(np.minimum(bid, 0.02 * value))
        total = np.zeros(len(value))
        for power in reversed(range(_RISK_SERIES_TERMS)):
            total = total / value + self._integrate_power(series_limit, index, power)
        upper = np.minimum(bid, self.prices[-1])
        kernels.add_exact_risk(
            self.prices, *self._compute_segments(), index, series_limit, upper, value, total
        )
        return total

    def sample(self, low: ArrayLike, high: ArrayLike, uniforms: ArrayLike) -> np.ndarray:
        """Return the quantiles `uniforms` of the price, given that it is from `low` to `high`."""
        lower = self.win_probability(low)
        upper = self.win_probability(high)
        quantile = lower + (upper - lower) * np.asarray(uniforms)
        price = np.interp(quantile, self.win_probability(self.prices), self.prices)
        return np.clip(
            np.where(quantile <= self.free, 0.0, price), np.asarray(low), np.asarray(high)
        )


def estimate_landscape(
    bounds: Bounds, min_smoothing: float, log_normal: tuple[float, float] | None = None
) -> Landscape:
    """Return `Landscape.fit` for the prices that `bounds` describes.

    log_normal: the mean and the standard deviation of the log price, if they are already fitted.
    """
    zero_price_weight = 0.0
    if bounds.price.min() <= 0 or bounds.weight.min() <= 0:
        zero_price_weight = compute_dot(bounds.weight, bounds.price == 0)
        bounds = bounds.take(np.flatnonzero((bounds.price > 0) & (bounds.weight > 0)))
    price, side, weight = bounds
    if not len(price):
        return Landscape(np.geomspace(1e-9, 1, NODE_COUNT), np.zeros(NODE_COUNT), 1.0)
    log_price = np.log(price)
    low = float(log_price.min())
    high = float(log_price.max())
    mean, spread = log_normal or _fit_log_normal(log_price, side, weight, low, high)
    smoothing = max(0.9 * spread * len(log_price) ** -0.2, min_smoothing)
    low = min(low, mean - 4 * spread * (side.min() < 0))
    high = max(high, mean + 4 * spread * (side.max() > 0))
    margin = 4 * smoothing + 0.01 * (high - low)
    grid = np.linspace(low - margin, high + margin, NODE_COUNT)
    mass = np.exp(-0.5 * ((grid - mean) / spread) ** 2)
    mass = (mass + 1e-9 * mass.max()) * ((grid >= low) & (grid <= high)) + 1e-30
    totals = _bin_weights(grid, log_price, side, weight)
    free, mass = _run_turnbull(totals, zero_price_weight, mass / mass.sum())
    offsets = np.arange(1 - NODE_COUNT, NODE_COUNT) * (grid[1] - grid[0]) / smoothing
    mass = np.convolve(mass, np.exp(-0.5 * np.minimum(offsets**2, 200)), "valid")
    mass[0] = mass[-1] = 0
    # A kernel in log price raises the mean price by exp(smoothing²/2): correct for that.
    prices = np.exp(grid - smoothing**2 / 2)
    density = mass / prices
    return Landscape(prices, density * (1 - free) / np.trapezoid(density, prices), free)


def _bin_weights(
    grid: np.ndarray, log_price: np.ndarray, side: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return the weights of the prices below, at and above each node of `grid`, as 3 × nodes."""
    totals = np.zeros((3, len(grid)))
    step = (grid[-1] - grid[0]) / (len(grid) - 1)
    kernels.add_binned_weights(log_price, side, weight, grid[0], step, totals)
    return totals


def _fit_log_normal(
    log_price: np.ndarray, side: np.ndarray, weight: np.ndarray, low: float, high: float
) -> tuple[float, float]:
    """Return the mean and the spread of the log price, from rows binned from `low` to `high`."""
    grid = np.linspace(low, high + 1e-6, _LOG_NORMAL_BIN_COUNT)
    totals = _bin_weights(grid, log_price, side, weight).ravel()
    bins = Bounds(np.tile(np.exp(grid), 3), np.repeat([-1, 0, 1], len(grid)), totals)
    regression = fit_censored_regression(Design.from_intercept(len(totals)), bins, 0.0)
    # Constant bids do not identify the spread, so cap it at a plausible value.
    spread = min(regression.spread, MAX_LOG_PRICE_STD)
    center = compute_dot(log_price, weight) / float(totals.sum())
    return center + (float(regression.theta[0]) - center) * spread / regression.spread, spread


def _run_turnbull(
    totals: np.ndarray, zero_price_weight: float, initial_mass: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the estimated probability of a price of 0, and that of each node."""
    totals = np.concatenate([[[0.0], [zero_price_weight], [0.0]], totals], axis=1)
    totals /= totals.sum()
    mass = np.append(totals[1, 0], initial_mass * (1 - totals[1, 0]))
    kernels.run_turnbull_iterations(totals, mass, np.empty(2 * len(mass)))
    return float(mass[0]), mass[1:]
