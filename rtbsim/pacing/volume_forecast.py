"""A forecast of future requests: the plan at its observed level, plus any transient surge."""

import math

import numpy as np

from rtbsim._core.jit import compile_inline
from rtbsim.pacing.records import create_record_type

_MIN_REQUEST_COUNT = 100
_SURGE_SECONDS = 3600.0
_OUTAGE_REQUEST_COUNT = 20.0
"""A gap in which more than this many requests were expected counts as an outage."""

VOLUME_STATE = create_record_type(
    # Exponentially decayed totals, whose ratio is the number of requests per unit of plan.
    request_count=float,
    plan_share=float,
    gap_share=float,  # the plan's share since the last request
    surge_rate=float,  # requests per second above the forecast
)


@compile_inline
def observe_volume(volume: np.record, status: np.record) -> None:
    """Add the requests of the last interval to `volume`."""
    if status.share_last <= 0:
        return
    volume.gap_share += status.share_last
    level = math.inf
    if volume.request_count > _MIN_REQUEST_COUNT:
        level = volume.request_count / volume.plan_share
    expected_count = level * status.share_last
    capped_count = min(status.requests, 2 * expected_count + 3 * math.sqrt(expected_count) + 1)
    if capped_count:
        missing_count = level * volume.gap_share - expected_count
        is_outage = level < math.inf and missing_count > _OUTAGE_REQUEST_COUNT
        share = status.share_last if is_outage else volume.gap_share
        # The averaging window is about as long as the rest of the horizon.
        decay = math.exp(-share / (1.02 - (status.share_done or 1.0)))
        volume.request_count = decay * volume.request_count + capped_count
        volume.plan_share = decay * volume.plan_share + share
        volume.gap_share = 0.0
    excess_rate = (status.requests - capped_count) / status.elapsed
    volume.surge_rate += 0.3 * (excess_rate - volume.surge_rate)


@compile_inline
def forecast_requests(volume: np.record, status: np.record) -> float:
    """Return the expected number of requests in the rest of the horizon."""
    baseline_count = volume.request_count / volume.plan_share * (1 - status.share_done)
    return baseline_count + volume.surge_rate * min(status.time_left, _SURGE_SECONDS)
