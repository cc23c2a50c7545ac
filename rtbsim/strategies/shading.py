"""Bid shading for first-price auctions."""

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_float
from rtbsim.models import ConditionalLandscape, Landscape
from rtbsim.models.censoring import compute_price_bounds
from rtbsim.models.conditional_landscape import compute_inverse_mills_ratio
from rtbsim.strategies.base import Strategy
from rtbsim.strategies.prediction_cache import PredictionCache
from rtbsim.strategies.requests import Requests

_INITIAL_BID_FRACTIONS = (0.2, 0.9)
_EXPLORATION_LOG_RANGE = 0.7
_MIN_ROW_COUNT = 50


class Shading(Strategy):
    """The first-price bid b that maximises (click value × pCTR − b) × P(win at b).

    The landscape is fitted on wins and losses at each retraining. Before the first fit, bids are
    uniform from 20% to 90% of the value. No bid exceeds the value, and a bid below a floor is
    raised to it if the value allows. A win of any slot counts as a win.

    explore: the fraction of bids that are multiplied by a random factor from 1/2 to 2. Bids that
        are a function of the request do not identify the win rate of other bids.
    conditional: if True, the landscape is log-normal given the features and pCTR. If False, it is
        nonparametric and equal for all requests.
    """

    per_click = False
    paces_click_value = True
    uses_weights = True

    def __init__(self, explore: float = 0.15, conditional: bool = True) -> None:
        self.explore = validate_float("Shading's explore", explore, 0, 1)
        self.conditional = bool(conditional)
        self.landscape: Landscape | ConditionalLandscape | None = None
        self._cache = PredictionCache()
        self._bid_curve = (np.zeros(0), np.zeros(0))

    def bids(self, requests: Requests) -> np.ndarray:
        """Return the shaded bid for each of `requests`."""
        values = requests.click_value * requests.pctr
        noise = requests.random
        if self.landscape is None:
            bids = values * np.interp(noise, (0, 1), _INITIAL_BID_FRACTIONS)
        else:
            mean_log_prices = self._cache.get_predictions(
                requests, self.landscape, self._predict_for_requests
            )
            bids = self._interpolate_bids(values, mean_log_prices)
            explores = noise < self.explore
            offsets = 2 * noise[explores] / self.explore - 1
            bids[explores] *= np.exp(_EXPLORATION_LOG_RANGE * offsets)
        return np.minimum(np.maximum(bids, requests.floor), values)

    def compute_optimal_bids(self, values: np.ndarray, requests: pl.DataFrame) -> np.ndarray:
        """Return the optimal bid for each of `values`. `requests` has the features and `pctr`."""
        return self._interpolate_bids(values, self._predict_mean_log_prices(requests))

    def _predict_for_requests(self, requests: Requests) -> np.ndarray:
        return self._predict_mean_log_prices(requests.frame.with_columns(pctr=requests.pctr))

    def _predict_mean_log_prices(self, requests: pl.DataFrame) -> np.ndarray:
        if isinstance(self.landscape, ConditionalLandscape):
            return self.landscape.mean(_add_log_pctr(requests))
        return np.zeros(len(requests))

    def _interpolate_bids(self, values: np.ndarray, mean_log_prices: np.ndarray) -> np.ndarray:
        log_values = np.log(np.maximum(values, 1e-300))
        log_bids = np.interp(log_values - mean_log_prices, *self._bid_curve) + mean_log_prices
        return np.minimum(np.exp(log_bids), values)

    def learn(self, log: pl.DataFrame, time: float) -> None:
        """Fit the landscape on `log`, if it has at least 50 informative rows."""
        if np.count_nonzero(compute_price_bounds(log).weight) < _MIN_ROW_COUNT:
            return
        if self.conditional:
            self.landscape = ConditionalLandscape.fit(_add_log_pctr(log.drop("ad", strict=False)))
            self._bid_curve = _compute_log_normal_curve(self.landscape.spread)
        else:
            self.landscape = Landscape.fit(log)
            self._bid_curve = _compute_convex_hull_curve(self.landscape)

    def __repr__(self) -> str:
        return f"Shading(explore={self.explore:g}, conditional={self.conditional})"


def _add_log_pctr(rows: pl.DataFrame) -> pl.DataFrame:
    """Add log pCTR as a feature: rivals see similar features, so it predicts their bids."""
    log_pctr = pl.col("pctr").clip(1e-9).log()
    return rows.with_columns(log_pctr=log_pctr.fill_null(log_pctr.mean()).fill_null(0))


def _compute_log_normal_curve(sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return log values and optimal log bids, minus the mean log price: v = b + P(b)/p(b)."""
    z_scores = np.sinh(np.linspace(-5, 3, 400))
    log_bids = sigma * z_scores
    return log_bids + np.log1p(sigma / compute_inverse_mills_ratio(z_scores)), log_bids


def _compute_convex_hull_curve(landscape: Landscape) -> tuple[np.ndarray, np.ndarray]:
    """Return log values and optimal log bids: each value equals the marginal cost of a win."""
    from scipy.optimize import isotonic_regression

    bids = landscape.prices
    win_rates = np.maximum.accumulate(landscape.win_probability(bids))
    win_rates = win_rates + np.linspace(1e-9, 2e-9, len(bids))  # strictly increasing
    win_increments = np.diff(win_rates, prepend=0)
    marginal_costs = np.diff(win_rates * bids, prepend=0) / win_increments
    return np.log(isotonic_regression(marginal_costs, weights=win_increments).x), np.log(bids)
