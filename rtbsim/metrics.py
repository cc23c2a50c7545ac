"""The definitions of the ratio metrics, for numpy arrays and for polars frames."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl


class RatioMetric(NamedTuple):
    """The metric `scale` × `numerator` / `denominator`, where both are names of totals."""

    numerator: str
    denominator: str
    scale: int = 1


RATIO_METRICS = {
    "roi": RatioMetric("profit", "spend"),
    "ctr": RatioMetric("clicks", "impressions"),
    "ecpc": RatioMetric("spend", "clicks"),
    "cpm": RatioMetric("spend", "impressions", 1000),
    "win_rate": RatioMetric("impressions", "bids"),
    "cpa": RatioMetric("spend", "conversions"),
}
BASIC_RATIOS = ("roi", "ctr", "ecpc", "cpm", "win_rate")
"""The ratio metrics that every market has. `cpa` also needs conversions."""
LOWER_IS_BETTER = ("ecpc", "cpm", "cpa")


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator` / `denominator`, or NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_ratio(name: str, totals: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the ratio metric `name` from arrays of `totals`, with NaN where it is undefined."""
    numerator, denominator, scale = RATIO_METRICS[name]
    return divide_or_nan(scale * totals[numerator], totals[denominator])


def build_ratio_expression(name: str) -> pl.Expr:
    """Return the ratio metric `name` over columns of totals, with null where it is undefined."""
    numerator, denominator, scale = RATIO_METRICS[name]
    ratio = scale * pl.col(numerator) / pl.col(denominator)
    return pl.when(pl.col(denominator) > 0).then(ratio).alias(name)
