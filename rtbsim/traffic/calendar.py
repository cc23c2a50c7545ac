"""The mapping from a market's time, in seconds from 0, to local calendar time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from rtbsim._core.durations import to_seconds
from rtbsim.traffic.curve import Curve

HOUR_SECONDS = 3600
DAY_SECONDS = 86_400
WEEK_SECONDS = 7 * DAY_SECONDS
_ALIGNED_STEP_SECONDS = 60.0
_MAX_ALIGNED_STEPS = 200_000


@dataclass(frozen=True)
class Calendar:
    """Aligns budget periods, cap periods and curves with local days.

    origin: the time-zone-aware moment of time 0. With None, time 0 is a Monday midnight.

    Only a period that divides a day, or is a whole number of days, is aligned. Any other counts
    from time 0.
    """

    origin: datetime | None = None

    def iterate_period_ends(self, period: float, after: float) -> Iterator[float]:
        """Yield the boundaries of `period` that are later than the time `after`."""
        first_index = int((after - self._get_boundary(period, 0)) // period) - 1
        for index in itertools.count(max(0, first_index)):
            if (time := self._get_boundary(period, index)) > after:
                yield time
                after = time

    def align_curve(self, curve: Curve, end: float) -> Curve:
        """Return `curve` in market time, for a run of `end` seconds.

        A daily `curve` starts at local midnight, and a weekly one at local Monday midnight.
        """
        curve_step = to_seconds(curve.step)
        cycle = curve_step * len(curve.rates)
        if self.origin is None or not _is_calendar_period(cycle) or len(set(curve.rates)) == 1:
            return curve
        length = (math.ceil(end / cycle) + 1) * cycle
        step = max(min(curve_step, _ALIGNED_STEP_SECONDS), length / _MAX_ALIGNED_STEPS)
        local_seconds = self.get_local_seconds(np.arange(step / 2, length, step))
        if cycle % WEEK_SECONDS:
            local_seconds = local_seconds - self.origin.weekday() * DAY_SECONDS
        indices = (local_seconds // curve_step).astype(int) % len(curve.rates)
        return Curve(np.take(curve.rates, indices), step)

    def to_local_seconds(self, time: pl.Expr) -> pl.Expr:
        """Convert `time` to wall-clock seconds since the last Monday midnight at or before 0."""
        if self.origin is None:
            return time
        elapsed = (time * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))
        moment = pl.lit(self.origin.astimezone(UTC)) + elapsed
        wall_clock = moment.dt.convert_time_zone(str(self.origin.tzinfo)).dt.replace_time_zone(None)
        monday = _get_midnight(self.origin).replace(tzinfo=None) - timedelta(self.origin.weekday())
        return (wall_clock - monday).dt.total_microseconds() / 1e6

    def get_local_seconds(self, times: np.ndarray) -> np.ndarray:
        """Apply `to_local_seconds` to an array."""
        return pl.select(self.to_local_seconds(pl.lit(pl.Series(times)))).to_series().to_numpy()

    def _get_boundary(self, period: float, index: int) -> float:
        if self.origin is None or not _is_calendar_period(period):
            return index * period
        midnight = _get_midnight(self.origin)
        # Periods of up to an hour keep their length when daylight saving time begins or ends.
        start = midnight.astimezone(UTC) if period <= HOUR_SECONDS else midnight
        boundary = start + timedelta(seconds=index * period)
        return (boundary.astimezone(UTC) - self.origin.astimezone(UTC)).total_seconds()


def _is_calendar_period(period: float) -> bool:
    return DAY_SECONDS % period == 0 or period % DAY_SECONDS == 0


def _get_midnight(moment: datetime) -> datetime:
    return moment.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
