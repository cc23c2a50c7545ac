"""The circular block bootstrap (Politis and Romano, 1992), for serially dependent periods."""

import math

import numpy as np
from numpy.typing import ArrayLike

from rtbsim._core import randomness
from rtbsim.stats.estimation import (
    CONFIDENCE_LEVEL,
    RESAMPLE_COUNT,
    Estimate,
    Interval,
    compute_mean,
)


def draw_block_weights(
    period_count: int, seed: int = 0, resample_count: int = RESAMPLE_COUNT
) -> tuple[np.ndarray, float]:
    """Return how often each resample contains each period, and the degrees of freedom.

    The weights are `resample_count` × `period_count`. A block has period_count^(1/3) periods, and
    the degrees of freedom are the number of blocks minus one.
    """
    block_length = max(1, round(period_count ** (1 / 3)))
    block_count = math.ceil(period_count / block_length)
    rng = np.random.default_rng(int(randomness.derive_key(seed, "block bootstrap")))
    starts = rng.integers(period_count, size=(resample_count, block_count, 1))
    indices = (starts + np.arange(block_length)).reshape(resample_count, -1)
    indices = indices[:, :period_count] % period_count
    weights = np.array([np.bincount(row, minlength=period_count) for row in indices])
    return weights, block_count - 1.0


def block_bootstrap(values: ArrayLike, seed: int = 0, level: float = CONFIDENCE_LEVEL) -> Interval:
    """Return a confidence interval for the total of a time series.

    values: one value for each period. For a paired comparison, pass the difference of two series.
    seed: the seed of the resampling.
    level: the confidence level.
    """
    series = np.asarray(values, dtype=float)
    weights, degrees_of_freedom = draw_block_weights(len(series), seed)
    total = compute_mean(series.sum(keepdims=True))
    resampled_totals = (weights * series).sum(axis=1)
    estimate = Estimate.from_resamples(total, resampled_totals, degrees_of_freedom)
    return estimate.compute_interval(level)
