"""A log's number of requests per day, and their distribution over the hours."""

from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim.columns import feature_names
from rtbsim.logs import find_calendar_features, get_time_origin
from rtbsim.traffic.calendar import DAY_SECONDS, HOUR_SECONDS, Calendar
from rtbsim.traffic.curve import Curve
from rtbsim.traffic.sampling import Log, compute_totals, get_role_expression

_DAY_HOURS = 24
_WEEK_HOURS = 168
_RESOLUTIONS = (DAY_SECONDS, HOUR_SECONDS, 60)
_WEEKDAY_PREFIXES = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


class Volume(NamedTuple):
    """A log's request rate. The expression `hour` is a row's index in the cycle of `curve`."""

    requests_per_day: float
    curve: Curve
    hour: pl.Expr


def fit_volume(log: Log) -> Volume:
    """Estimate the volume from `time`, or else from the hour, weekday and day features.

    The cycle is a week if the log covers one, else a day if it covers one, else flat.
    """
    if "time" in log.collect_schema():
        time = pl.col("time").cast(pl.Float64)
        start, end = compute_totals(log, start=time.min(), end=time.max()).values()
        if end > start:
            return _fit_to_times(log, start, end)
    return _fit_to_features(log)


def _fit_to_times(log: Log, start: float, last_time: float) -> Volume:
    calendar = Calendar(get_time_origin(log))
    local_seconds = calendar.to_local_seconds(pl.col("time").cast(pl.Float64))
    predicates = {str(unit): (local_seconds % unit == 0).all() for unit in _RESOLUTIONS}
    is_multiple = compute_totals(log, **predicates)
    resolution = next((unit for unit in _RESOLUTIONS if is_multiple[str(unit)]), 0)
    # The last row covers the mean gap between rows, or the unit to which times were truncated.
    mean_gap = (last_time - start) / compute_totals(log, gap_count=pl.len() - 1)["gap_count"]
    end = last_time + max(mean_gap, resolution)
    # A log starts at its first row, so half an hour less than a cycle counts as a whole cycle.
    cycles = (_WEEK_HOURS, _DAY_HOURS)
    cycle = next((hours for hours in cycles if end - start >= (hours - 0.5) * HOUR_SECONDS), 1)
    hour = (local_seconds // HOUR_SECONDS).cast(pl.Int64) % cycle

    first_edge = start - calendar.get_local_seconds(np.array([start]))[0] % HOUR_SECONDS
    edges = np.unique([start, *np.arange(first_edge + HOUR_SECONDS, end, HOUR_SECONDS), end])
    hours = calendar.get_local_seconds((edges[:-1] + edges[1:]) / 2) // HOUR_SECONDS
    exposure = np.bincount(hours.astype(int) % cycle, np.diff(edges), cycle)
    counts = _sum_weights(log, hour, cycle)
    # The hour that daylight saving time skips may have no exposure.
    rates = np.divide(
        counts, exposure, np.full(cycle, counts.sum() / exposure.sum()), where=exposure > 0
    )
    if resolution == DAY_SECONDS:  # dates without a time of day
        rates = rates.reshape(-1, _DAY_HOURS).mean(axis=1).repeat(_DAY_HOURS)
    return Volume(rates.mean() * DAY_SECONDS, Curve(rates), hour)


def _fit_to_features(log: Log) -> Volume:
    """Each distinct day, or else each weekday, counts as one day; otherwise the whole log does."""
    names = find_calendar_features(feature_names(log))
    hours, weekdays, days = (_get_categories(log, name) for name in names)
    day_count = max(len(days), len(weekdays), 1)
    if not (names.hour and hours and set(hours) <= set(map(str, range(_DAY_HOURS)))):
        hour = pl.lit(0)
        return Volume(_sum_weights(log, hour, 1).sum() / day_count, Curve([1.0]), hour)
    hour = _normalize_category(names.hour).cast(pl.Int64)
    cycle = _DAY_HOURS
    # With more than 7 days, some weekdays occur more often, so their counts are no weekly curve.
    if names.weekday and day_count % 7 == 0 and (indices := _index_weekdays(weekdays)):
        hour += _DAY_HOURS * _normalize_category(names.weekday).replace_strict(indices)
        cycle = _WEEK_HOURS
    counts = _sum_weights(log, hour, cycle)
    return Volume(counts.sum() / day_count, Curve(counts), hour)


def _index_weekdays(weekdays: list[str]) -> dict[str, int]:
    """Number 7 weekdays from the lowest number, or from Monday if they are English names."""
    if len(weekdays) == 7 and all(day.isdecimal() for day in weekdays):
        return {day: index for index, day in enumerate(sorted(weekdays, key=int))}
    if sorted(day[:3].lower() for day in weekdays) == sorted(_WEEKDAY_PREFIXES):
        return {day: _WEEKDAY_PREFIXES.index(day[:3].lower()) for day in weekdays}
    return {}


def _normalize_category(name: str) -> pl.Expr:
    """Return the column as text, with integers in one format whatever the column's type."""
    text = pl.col(name).cast(pl.String)
    integer = text.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)
    return pl.coalesce(integer.cast(pl.String), text, pl.lit(""))


def _get_categories(log: Log, name: str | None) -> list[str]:
    if name is None or log.collect_schema()[name].is_nested():
        return []
    categories = log.lazy().select(_normalize_category(name).unique())
    return categories.collect(engine="streaming").to_series().to_list()


def _sum_weights(log: Log, hour: pl.Expr, cycle: int) -> np.ndarray:
    """Whole millionths are summed, since a sum of floats would vary with the threads."""
    weight = (get_role_expression(log, "weight", 1.0) * 1e6).round().cast(pl.Int64)
    rows = log.lazy().with_columns(hour=hour, weight=weight)
    sums = rows.group_by("hour").agg(pl.col("weight").sum()).collect(engine="streaming")
    return np.bincount(sums["hour"], sums["weight"].to_numpy() / 1e6, cycle)
