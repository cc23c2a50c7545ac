"""Ranking groups by their means, with the uncertainty of the first rank."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from rtbsim.stats.estimation import (
    CONFIDENCE_LEVEL,
    RESAMPLE_COUNT,
    Bootstrap,
    GroupedSample,
    compute_mean,
)


def standings(
    rows: pl.DataFrame,
    by: str | Sequence[str],
    measure: str,
    level: float = CONFIDENCE_LEVEL,
    bootstrap: Bootstrap | None = None,
    highest: bool = True,
) -> pl.DataFrame:
    """Return a row for each group: `by`, then `rank, chance_first, tied_for_best`.

    A group is tied for best unless a one-sided paired test, corrected for the number of other
    groups, finds one of them better. The best group is thus marked with probability `level`
    (Nelson and others, 2001). `chance_first` is the fraction of resampled studies in which the
    group ranks first; ties are split equally.

    rows: one row for each group and value of the `replication` column, by which rows are paired.
    by: the columns that identify a group.
    measure: the numeric column to rank by.
    level: the confidence level.
    bootstrap: if given, uncertainty comes from its resamples instead of the replications.
    highest: whether higher values rank first.
    """
    sample = GroupedSample(rows, by, measure, bootstrap)
    if not highest:
        sample.values = -sample.values
        sample.resamples = -sample.resamples
    means = np.array([compute_mean(values) for values in sample.values])
    if bootstrap is None:
        resamples = _resample_means(sample.values, means)
    elif bootstrap.freedom < 1:  # every resample equals the original data
        resamples = sample.resamples[:, :0]
    else:
        resamples = sample.resamples
    scores = np.nan_to_num(means, nan=-np.inf)
    return sample.groups.with_columns(
        rank=pl.Series([1 + int((scores > score).sum()) for score in scores], dtype=pl.Int64),
        chance_first=pl.Series(_compute_first_rank_fractions(resamples), nan_to_null=True),
        tied_for_best=pl.Series(
            [_is_tied_for_best(sample, means, index, level) for index in range(len(means))]
        ),
    )


def _is_tied_for_best(sample: GroupedSample, means: np.ndarray, index: int, level: float) -> bool:
    test_count = (len(means) - 1) / 2  # a one-sided test is half of a two-sided one
    for better_index in np.flatnonzero(means > means[index]).tolist():
        difference = sample.estimate_difference(better_index, index)
        lower_bound = difference.compute_interval(level, test_count).low
        if lower_bound is not None and lower_bound > 0:
            return False
    return math.isfinite(means[index])


def _resample_means(values: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return groups × resamples from a multivariate t, whose tails reflect the sample size."""
    count = values.shape[1]
    if count < 2:
        return values[:, :0]
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((4 * RESAMPLE_COUNT, count))
    noise /= np.sqrt(count * rng.chisquare(count - 1, (4 * RESAMPLE_COUNT, 1)))
    residuals = np.nan_to_num(values - means[:, None])
    return means[:, None] + np.array([(noise * row).sum(axis=1) for row in residuals])


def _compute_first_rank_fractions(resamples: np.ndarray) -> np.ndarray:
    if not resamples.size:
        return np.full(len(resamples), np.nan)
    resamples = np.nan_to_num(resamples, nan=-np.inf)
    is_first = resamples == resamples.max(axis=0)
    return (is_first / is_first.sum(axis=0)).mean(axis=1)
