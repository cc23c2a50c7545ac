"""Means and standard errors of groups, from which intervals, tests and rankings are computed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_float
from rtbsim.errors import InputError

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 1000


class Interval(NamedTuple):
    """An estimate and its confidence interval. A field is None if the data do not determine it.

    mean: the point estimate.
    low, high: the bounds of the interval.
    """

    mean: float | None
    low: float | None
    high: float | None


class Bootstrap(NamedTuple):
    """Bootstrap resamples of a table.

    rows: the resampled rows. The `replication` column holds the index of the resample.
    freedom: the degrees of freedom of the resamples' variance.
    """

    rows: pl.DataFrame
    freedom: float


def validate_level(level: float) -> None:
    """Raise InputError unless `level` is a confidence level from 0.5 to 0.999999."""
    validate_float("level, such as 0.95,", level, 0.5, 0.999999)


class Estimate(NamedTuple):
    """A mean with a Student's t distribution. `standard_error` is NaN if it is unknown."""

    mean: float
    standard_error: float
    degrees_of_freedom: float

    @classmethod
    def from_sample(cls, values: np.ndarray) -> Estimate:
        """Estimate the mean of independent `values`. Non-finite ones are omitted."""
        values = values[np.isfinite(values)]
        count = len(values)
        standard_error = values.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
        return cls(compute_mean(values), float(standard_error), count - 1)

    @classmethod
    def from_resamples(
        cls, mean: float, resamples: np.ndarray, degrees_of_freedom: float
    ) -> Estimate:
        """Estimate the standard error of `mean` from its bootstrap `resamples`."""
        resamples = resamples[np.isfinite(resamples)]
        # Identical resamples indicate too little data, not a standard error of zero.
        if (
            degrees_of_freedom < 1
            or len(resamples) < 2
            or np.ptp(resamples) <= 1e-12 * np.abs(resamples).max()
        ):
            return cls(mean, math.nan, degrees_of_freedom)
        standard_error = float(resamples.std(ddof=1)) * math.sqrt(1 + 1 / degrees_of_freedom)
        return cls(mean, standard_error, degrees_of_freedom)

    def compute_interval(self, level: float, test_count: float = 1) -> Interval:
        """Return the two-sided interval at `level`, Bonferroni-corrected for `test_count`."""
        from scipy.special import stdtrit

        validate_level(level)
        if math.isnan(self.standard_error):
            return Interval(None if math.isnan(self.mean) else self.mean, None, None)
        quantile = float(stdtrit(self.degrees_of_freedom, 1 - (1 - level) / test_count / 2))
        half_width = quantile * self.standard_error
        return Interval(self.mean, self.mean - half_width, self.mean + half_width)

    def compute_p_value(self, test_count: int) -> float | None:
        """Return the two-sided p-value for a mean of 0, Bonferroni-corrected for `test_count`."""
        from scipy.special import stdtr

        if not self.standard_error > 0:
            return None if math.isnan(self.standard_error) else float(self.mean == 0)
        statistic = abs(self.mean) / self.standard_error
        return min(1.0, test_count * 2 * float(stdtr(self.degrees_of_freedom, -statistic)))


def compute_mean(values: np.ndarray) -> float:
    """Return the mean of the finite `values`, independently of their order. NaN if none is."""
    values = values[np.isfinite(values)]
    return math.fsum(values) / len(values) if len(values) else math.nan


def normalize_names(names: str | Sequence[str]) -> list[str]:
    """Return one column name, or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


class GroupedSample:
    """The column `measure` of `rows`, by group and replication.

    groups: the distinct values of the columns `by`, in order of appearance.
    values: groups × replications; NaN where a group has no row.
    resamples: groups × the resamples of `bootstrap`; no columns without one.
    """

    def __init__(
        self, rows: pl.DataFrame, by: str | Sequence[str], measure: str, bootstrap: Bootstrap | None
    ) -> None:
        if measure not in rows.columns or not rows[measure].dtype.is_numeric():
            numeric_names = [name for name, dtype in rows.schema.items() if dtype.is_numeric()]
            raise InputError(
                f"there is no measure {measure!r}: choose from {', '.join(numeric_names)}"
            )
        self._bootstrap = bootstrap
        self.groups = rows.select(normalize_names(by)).unique(maintain_order=True)
        self.values = self._build_matrix(rows, measure)
        self.resamples = (
            self._build_matrix(bootstrap.rows, measure) if bootstrap else self.values[:, :0]
        )

    def estimate_mean(self, index: int) -> Estimate:
        """Estimate the mean of group `index`."""
        return self._create_estimate(self.values[index], self.resamples[index])

    def estimate_difference(self, index: int, other_index: int) -> Estimate:
        """Estimate the mean of group `index` minus group `other_index`, paired by replication."""
        return self._create_estimate(
            self.values[index] - self.values[other_index],
            self.resamples[index] - self.resamples[other_index],
        )

    def _create_estimate(self, values: np.ndarray, resamples: np.ndarray) -> Estimate:
        if self._bootstrap is None:
            return Estimate.from_sample(values)
        return Estimate.from_resamples(compute_mean(values), resamples, self._bootstrap.freedom)

    def _build_matrix(self, rows: pl.DataFrame, measure: str) -> np.ndarray:
        by = self.groups.columns
        rows = rows.select(*by, "replication", _value=measure)
        rows = rows.join(self.groups.with_row_index("_group"), on=by, nulls_equal=True)
        if rows.select("_group", "replication").is_duplicated().any():
            raise InputError(f"a group of by={by} has several rows in one replication")
        replications, columns = np.unique(rows["replication"].to_numpy(), return_inverse=True)
        matrix = np.full((len(self.groups), len(replications)), np.nan)
        matrix[rows["_group"].to_numpy(), columns] = rows["_value"].cast(pl.Float64).to_numpy()
        return matrix
