"""A non-homogeneous Poisson process, by time transformation of a unit-rate process."""

from collections.abc import Sequence

import numpy as np

from rtbsim._core import randomness
from rtbsim._core.durations import to_seconds
from rtbsim._core.jit import compile_loop
from rtbsim.errors import InputError
from rtbsim.traffic.block import BLOCK_SIZE
from rtbsim.traffic.calendar import DAY_SECONDS
from rtbsim.traffic.curve import Curve
from rtbsim.traffic.settings import Burst

MAX_CURVE_STEPS = 20_000_000
MAX_ARRIVALS = 1e11


class ArrivalProcess:
    """The arrival times of one run, one block at a time. Times after `end` are clipped to `end`.

    A count is a value of the cumulative intensity: the expected number of requests up to a time.
    A base count is one without the multiplier of `set_rate`.
    """

    def __init__(
        self, requests_per_day: float, curve: Curve, bursts: Sequence[Burst], end: float, seed: int
    ) -> None:
        self._knot_times, self._knot_counts = _integrate_rate(requests_per_day, curve, bursts, end)
        self._key = randomness.derive_key(seed, "arrivals")
        self._arrival_counts = np.zeros(1)
        self._rate = 1.0
        self._time_at_change = 0.0
        self._count_at_change = 0.0
        self._base_count_at_change = 0.0

    def draw_block(self, first_request: int) -> None:
        """Draw the unit-rate arrivals of the next block, which begins with `first_request`."""
        last_count = self._arrival_counts[-1]
        uniforms = randomness.draw_uniforms(self._key, first_request, BLOCK_SIZE)
        self._arrival_counts = np.log(uniforms, out=uniforms)
        _accumulate_gaps(last_count, self._arrival_counts)

    def set_rate(self, now: float, rate: float) -> None:
        """Multiply the base rate by `rate` from the time `now`."""
        base_count = float(np.interp(now, self._knot_times, self._knot_counts))
        self._count_at_change += (base_count - self._base_count_at_change) * self._rate
        self._time_at_change = now
        self._base_count_at_change = base_count
        self._rate = rate

    def compute_times(self) -> np.ndarray:
        """Return the block's arrival times at the current rate, none before that rate was set."""
        if self._rate == 0:
            return np.full(BLOCK_SIZE, self._knot_times[-1])
        if self._time_at_change == 0 and self._rate == 1:
            return self._invert_intensity(self._arrival_counts)
        increments = (self._arrival_counts - self._count_at_change) / self._rate
        times = self._invert_intensity(self._base_count_at_change + increments)
        return np.maximum(times, self._time_at_change)

    def _invert_intensity(self, base_counts: np.ndarray) -> np.ndarray:
        """Return the time of each of the increasing `base_counts`."""
        bounds = (base_counts[0], base_counts[-1])
        first_knot, last_knot = self._knot_counts.searchsorted(bounds, "right").tolist()
        if first_knot != last_knot or first_knot in (0, len(self._knot_times)):
            return np.interp(base_counts, self._knot_counts, self._knot_times)
        # At a high rate, the whole block lies within one step of the curve.
        start_count, end_count = self._knot_counts[first_knot - 1 : first_knot + 1]
        start, end = self._knot_times[first_knot - 1 : first_knot + 1]
        return (end - start) / (end_count - start_count) * (base_counts - start_count) + start


def _integrate_rate(
    requests_per_day: float, curve: Curve, bursts: Sequence[Burst], end: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which the rate changes, and the cumulative intensity at each."""
    step = to_seconds(curve.step)
    if end / step > MAX_CURVE_STEPS:
        raise InputError(
            f"the curve has over {MAX_CURVE_STEPS:,} steps in the run (step={step:g} s, "
            f"duration={end:g} s): use a longer step"
        )
    edges = [edge for burst in bursts for edge in burst.bounds]
    times = np.unique(np.minimum(np.concatenate([np.arange(0, end, step), edges, [end]]), end))
    midpoints = (times[:-1] + times[1:]) / 2
    rates = np.take(curve.rates, (midpoints // step).astype(int) % len(curve.rates))
    with np.errstate(all="ignore"):  # an overflow is refused below
        for burst in bursts:
            first, last = midpoints.searchsorted(burst.bounds)
            rates[first:last] *= burst.factor
        counts = np.append(0, np.cumsum(rates * np.diff(times) * (requests_per_day / DAY_SECONDS)))
    if not counts[-1] <= MAX_ARRIVALS:
        raise InputError(
            f"the run would have over {MAX_ARRIVALS:,.0f} requests: lower requests_per_day "
            f"({requests_per_day:g}), duration ({end:g} s) or the factors of bursts"
        )
    return times, counts


@compile_loop
def _accumulate_gaps(total: float, log_uniforms: np.ndarray) -> None:
    """Replace `log_uniforms` by the running sum, from `total`, of their exponential gaps."""
    for i in range(len(log_uniforms)):
        total -= log_uniforms[i]
        log_uniforms[i] = total
