"""How a user responds to an impression.

Each draw is keyed on the request and the slot, so it does not depend on the winner.
"""

import math

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.jit import compile_inline
from rtbsim._core.numerics import F32, U64, draw_from_quantiles, draw_uniform, shift_odds
from rtbsim.exchange.dtypes import MAX_SLOTS, NO_ROW, Arrivals, Audience


@compile_inline
def get_impression_id(request_id: int, slot: int) -> int:
    """Return the counter of the random draws for one slot of one request."""
    return request_id * MAX_SLOTS + slot


@compile_inline
def compute_ad_ctr(
    audience: Audience,
    signals: NDArray[np.float64],
    arrivals: Arrivals,
    ad_index: int,
    request_index: int,
) -> float:
    """Return the ad's click probability at position effect 1, without fatigue."""
    ctr = arrivals.ctr[request_index]
    if not ad_index:
        return ctr
    if audience.ad_ctr_rows[ad_index] != NO_ROW:
        return signals[audience.ad_ctr_rows[ad_index], request_index]
    ad_effects = audience.ad_effects
    shift = ad_effects[ad_index, 0]
    for j in range(len(arrivals.dense)):
        shift += ad_effects[ad_index, j + 1] * arrivals.dense[j, request_index]
    return shift_odds(ctr, shift)


@compile_inline
def apply_fatigue(
    exchange: np.record, audience: Audience, ctr: float, ad_index: int, user: int, time: float
) -> float:
    """Return `ctr` reduced by the user's fatigue with the ad, and add this impression to it."""
    time_to_expiry = max(0.0, audience.fatigue_expiry_times[ad_index, user] - time)
    audience.fatigue_expiry_times[ad_index, user] = F32(time + time_to_expiry + exchange.recovery)
    return shift_odds(ctr, -exchange.fatigue * time_to_expiry / exchange.recovery)


@compile_inline
def get_cap_bit(bidder: np.record) -> np.uint64:
    """Return the bidder's bit in word `cap_index >> 6` of `capped_bits`."""
    return U64(1) << U64(bidder.cap_index & 63)


@compile_inline
def count_capped_impression(bidder: np.record, audience: Audience, user: int) -> None:
    """Count an impression against the bidder's frequency cap."""
    audience.impression_counts[bidder.cap_index, user] += 1
    if audience.impression_counts[bidder.cap_index, user] >= bidder.cap:
        audience.capped_bits[bidder.cap_index >> 6, user] |= get_cap_bit(bidder)


@compile_inline
def _compute_delay(scale: float, limit: float, uniform: float) -> float:
    """Return a quantile of an exponential truncated at `limit`, or `limit` if `scale` is 0."""
    if not scale:
        return limit
    return min(limit, -scale * math.log1p(uniform * math.expm1(-limit / scale)))


@compile_inline
def draw_click_delay(exchange: np.record, impression_id: int) -> float:
    """Return the seconds from an impression to its click."""
    uniform = draw_uniform(exchange.delay_key, impression_id)
    return _compute_delay(exchange.click_delay_scale, exchange.click_delay_limit, uniform)


@compile_inline
def draw_conversion(
    exchange: np.record, normal_quantiles: NDArray[np.float32], cvr: float, impression_id: int
) -> tuple[float, float]:
    """Return the delay from a click to its attributed conversion (or infinity), and its value."""
    key = exchange.conversion_key
    if draw_uniform(key, 3 * impression_id) >= cvr:
        return math.inf, 0.0
    uniform = draw_uniform(key, 3 * impression_id + 1)
    delay = _compute_delay(
        exchange.conversion_delay_scale, exchange.conversion_delay_limit, uniform
    )
    if delay > exchange.conversion_window:
        return math.inf, 0.0
    normal = draw_from_quantiles(normal_quantiles, key, 3 * impression_id + 2)
    sigma = exchange.conversion_spread
    return delay, exchange.conversion_value * math.exp(sigma * normal - sigma * sigma / 2)
