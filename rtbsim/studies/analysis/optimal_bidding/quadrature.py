"""The best bid on logistic traffic with log-normal prices, by numerical integration."""

import math

import numpy as np
from scipy.special import expit

from rtbsim._core import randomness
from rtbsim.strategies import PerImpression
from rtbsim.traffic import Drift, SyntheticTraffic
from rtbsim.traffic.calendar import DAY_SECONDS
from rtbsim.traffic.generator import SyntheticStream


def is_integrable(traffic: SyntheticTraffic) -> bool:
    """Return whether `integrate_best_bid` models all of `traffic`."""
    if traffic.outside is None or traffic.users or traffic.floors or traffic.bots:
        return False
    return traffic.drift == Drift() and type(traffic.open(0, DAY_SECONDS)) is SyntheticStream


def integrate_best_bid(traffic: SyntheticTraffic, value: float) -> PerImpression:
    """Return the best strategy of a single bidder with the default ad, at second price.

    The expected profit of each candidate bid is integrated over the hidden factor and the price.
    """
    outside = traffic.outside
    assert outside is not None
    intercept, *slopes = traffic.coefficients()
    feature_logits = (traffic.signal + 1e-6) * np.linspace(-6, 6, 481)
    hidden = randomness.get_quantiles(traffic.hidden_shape)[8::16].astype(float)
    # The outside score is median·exp(spread·z). `probability` is that of each z given `hidden`.
    z_scores = np.linspace(-6, 9, 1201)
    residual_std = max(math.sqrt(1 - outside.correlation**2), 0.02)
    residuals = (z_scores - outside.correlation * hidden[:, None]) / residual_std
    probability = np.exp(-0.5 * residuals**2)
    probability /= probability.sum(axis=1, keepdims=True) + 1e-300
    median = traffic.ctr / 2 if outside.median is None else outside.median
    price = median * np.exp(outside.spread * z_scores)
    ctr = expit(intercept + feature_logits[:, None] + traffic.hidden * hidden)
    expected_value = value * ctr
    profit = np.cumsum(expected_value @ probability - price * probability.sum(axis=0), axis=1)
    # Bid half a grid step above the last profitable price, to win its whole grid cell.
    half_step = np.exp(outside.spread * (z_scores[1] - z_scores[0]) / 2) * (1 + 1e-6)
    bids = np.where(profit.max(axis=1) > 0, half_step * price[profit.argmax(axis=1)], 0)
    return PerImpression(
        lambda requests: np.interp(requests.features @ slopes, feature_logits, bids)
    )
