"""Confidence intervals for means and for paired differences."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from rtbsim.errors import InputError
from rtbsim.stats.estimation import (
    CONFIDENCE_LEVEL,
    Bootstrap,
    Estimate,
    GroupedSample,
    Interval,
    normalize_names,
)


def interval(values: ArrayLike, level: float = CONFIDENCE_LEVEL) -> Interval:
    """Return Student's t interval for a mean.

    values: independent observations. Missing ones are omitted.
    level: the confidence level.
    """
    return Estimate.from_sample(np.asarray(values, dtype=float)).compute_interval(level)


def summarise(
    rows: pl.DataFrame,
    by: str | Sequence[str],
    measures: str | Sequence[str],
    level: float = CONFIDENCE_LEVEL,
    bootstrap: Bootstrap | None = None,
) -> pl.DataFrame:
    """Return a row for each group and measure: `by`, then `measure, mean, low, high, replications`.

    rows: one row for each group and value of the `replication` column.
    by: the columns that identify a group.
    measures: the numeric columns to summarise.
    level: the confidence level.
    bootstrap: if given, standard errors come from its resamples instead of the replications.
    """
    schema = dict.fromkeys(Interval._fields, pl.Float64)
    tables = []
    for measure in normalize_names(measures):
        sample = GroupedSample(rows, by, measure, bootstrap)
        intervals = [
            sample.estimate_mean(index).compute_interval(level)
            for index in range(len(sample.groups))
        ]
        counts = pl.Series(np.isfinite(sample.values).sum(axis=1), dtype=pl.Int64)
        table = sample.groups.with_row_index("_group").with_columns(measure=pl.lit(measure))
        table = table.hstack(pl.DataFrame(intervals, schema, orient="row"))
        tables.append(table.with_columns(replications=counts))
    return pl.concat(tables).sort("_group", maintain_order=True).drop("_group")


def differences(
    rows: pl.DataFrame,
    by: str,
    measure: str,
    baseline: Hashable | None = None,
    level: float = CONFIDENCE_LEVEL,
    bootstrap: Bootstrap | None = None,
    correct: bool = True,
) -> pl.DataFrame:
    """Return paired differences: `by`, `versus, measure, difference, low, high, p_value`, and
    `significant`.

    rows: one row for each group and value of the `replication` column, by which rows are paired.
    by: the column that identifies a group.
    measure: the numeric column to compare.
    baseline: the group to subtract from each other one. By default all pairs are compared.
    level: the confidence level.
    bootstrap: if given, standard errors come from its resamples instead of the replications.
    correct: whether intervals and p-values are Bonferroni-corrected for the number of pairs.
    """
    sample = GroupedSample(rows, by, measure, bootstrap)
    names = sample.groups[by].to_list()
    if baseline is None:
        pairs = list(itertools.combinations(range(len(names)), 2))
    elif baseline in names:
        pairs = [(i, names.index(baseline)) for i, name in enumerate(names) if name != baseline]
    else:
        raise InputError(f"the baseline must be one of {names}, not {baseline!r}")
    test_count = max(1, len(pairs)) if correct else 1
    table = []
    for i, j in pairs:
        estimate = sample.estimate_difference(i, j)
        bounds = estimate.compute_interval(level, test_count)
        p_value = estimate.compute_p_value(test_count)
        is_significant = p_value is not None and p_value < 1 - level
        table.append((names[i], names[j], measure, *bounds, p_value, is_significant))
    group_dtype = sample.groups[by].dtype
    schema = {by: group_dtype, "versus": group_dtype, "measure": pl.String()}
    schema |= dict.fromkeys(["difference", "low", "high", "p_value"], pl.Float64())
    return pl.DataFrame(table, schema | {"significant": pl.Boolean()}, orient="row")
