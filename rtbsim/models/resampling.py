"""Resampling of a weighted log into one whose rows all have the same weight."""

import numpy as np
import polars as pl

from rtbsim.models.censoring import read_flag_column, read_numeric_column, read_weights

MAX_ROW_COUNT = 1_000_000
"""Rows are repeated only up to this total, or the log's own length if that is greater."""
MIN_CLICK_COUNT = 500
"""Rows are repeated where subsampling alone would leave fewer clicks than this."""
_OUTLIER_QUANTILE = 0.99


def sample_evenly(log: pl.DataFrame) -> pl.DataFrame:
    """Return a sample of `log` in which unweighted means estimate the weighted means of `log`.

    Each row appears weight / unit times in expectation, in the original order, with `weight` set to
    that unit. Systematic sampling keeps the counts of clicks, other wins and losses within one row
    of their expectations. A log whose weights are already equal is returned unchanged.
    """
    weight = read_weights(log)
    if not len(weight) or weight.min() == weight.max():
        return log
    is_click = read_numeric_column(log, "click", 0.0) > 0
    unit = _choose_unit_weight(weight, is_click)
    stratum = np.where(is_click, 0, np.where(read_flag_column(log, "won", True), 1, 2))
    order = np.lexsort((np.random.default_rng(0).random(len(log)), stratum))
    cumulative_counts = np.floor(np.cumsum(weight[order] / unit) + 0.5).astype(np.int64)
    indices = np.repeat(order, np.diff(cumulative_counts, prepend=0))
    return log[np.sort(indices)].with_columns(weight=pl.lit(unit, pl.Float64))


def _choose_unit_weight(weight: np.ndarray, is_click: np.ndarray) -> float:
    """Return the weight of each sampled row. Rows with a greater weight are repeated.

    Repeated rows let a flexible model overfit, so the unit is near the maximum weight unless that
    would discard too many clicks.
    """
    is_positive = weight > 0
    unit = np.quantile(weight[is_positive], _OUTLIER_QUANTILE, method="higher")
    if len(click_weights := weight[is_click & is_positive]):
        unit = min(unit, click_weights.sum() / min(len(click_weights), MIN_CLICK_COUNT))
    return float(max(unit, weight.sum() / max(len(weight), MAX_ROW_COUNT)))
