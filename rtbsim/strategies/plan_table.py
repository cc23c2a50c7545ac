"""A spending plan as a flat array, for the state of a per-auction rule."""

import numpy as np

from rtbsim.traffic import Curve


def encode_plan(plan: Curve) -> np.ndarray:
    """Return `plan.step`, then the cumulative sums of `plan.rates` from 0."""
    return np.concatenate([[plan.step, 0.0], np.cumsum(plan.rates)])


def integrate_plan(state: np.ndarray, offset: int, time: float) -> tuple[float, float]:
    """Return the integral to `time` and the rate at `time` of the plan at `state[offset:]`."""
    step = state[offset]
    rate_count = len(state) - offset - 2
    step_count = int(time / step)
    index = offset + 1 + step_count % rate_count
    rate = state[index + 1] - state[index]
    cumulative_rate = step_count // rate_count * state[-1] + state[index]
    return cumulative_rate * step + (time - step_count * step) * rate, rate
