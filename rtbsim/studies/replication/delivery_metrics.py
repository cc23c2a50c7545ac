"""Delivery metrics of a run, which reports use to explain a ranking."""

import numpy as np
import polars as pl

from rtbsim.metrics import divide_or_nan
from rtbsim.results.aggregation import LOSS_REASONS
from rtbsim.results.result import Result

COUNTS = ("requests", *LOSS_REASONS)
RATIOS = ("spend_over_plan", "midway_over_plan", "calibration")


def compute_delivery_ratios(result: Result) -> pl.DataFrame:
    """Return `RATIOS` with one row per bidder, and a last row for the market's total.

    Spend is divided by planned spend at the end of the run and at its midpoint, where an unpaced
    bidder is ahead of its plan. Calibration is predicted clicks over expected clicks on wins, or
    over realised clicks on a log.
    """
    period_count = len(result.exchange)
    shape = (period_count, len(result.summary))

    def sum_column(column: str, stop: int) -> np.ndarray:
        """A bidder with only nulls, such as one without a plan, makes the market's total NaN."""
        values = result.timeline[column].to_numpy().reshape(shape)[:stop]
        totals = np.where(np.isnan(values).all(axis=0), np.nan, np.nansum(values, axis=0))
        return np.append(totals, np.sort(totals).sum())

    def divide_columns(numerator: str, denominator: str, stop: int = period_count) -> np.ndarray:
        return divide_or_nan(sum_column(numerator, stop), sum_column(denominator, stop))

    click_column = "expected_clicks" if "expected_clicks" in result.timeline else "clicks"
    ratios = (
        divide_columns("spend", "planned_spend"),
        divide_columns("spend", "planned_spend", period_count // 2),
        divide_columns("predicted_clicks", click_column),
    )
    return pl.DataFrame(dict(zip(RATIOS, ratios, strict=True)), nan_to_null=True)
