"""The shape of traffic, or of a spending plan, over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import cast

import numpy as np
import polars as pl

from rtbsim._core.validation import set_frozen_fields, validate_float, validate_sequence
from rtbsim.errors import InputError
from rtbsim.units import Duration, parse_duration

_WEEKDAY_FACTORS = (1.0, 1.04, 1.05, 1.04, 1.0, 0.92, 0.95)


@dataclass(frozen=True)
class Curve:
    """A piecewise constant function of time that repeats from time 0.

    rates: relative values, which are normalized to a mean of 1.
    step: the duration of each value.
    """

    rates: Sequence[float] | np.ndarray
    step: Duration = "1h"

    def __post_init__(self) -> None:
        values = validate_sequence("a Curve's rates", self.rates)
        rates = [validate_float("a Curve's rate", value, 0, 1e30) for value in values]
        if not any(rates):
            raise InputError(f"a Curve needs at least one rate above zero, not rates={rates!r:.60}")
        mean = sum(rates) / len(rates)
        set_frozen_fields(
            self,
            rates=tuple(rate / mean for rate in rates),
            step=parse_duration("a Curve's step", self.step, zero=False),
        )

    @classmethod
    def flat(cls) -> Curve:
        """Return a constant curve."""
        return cls([1.0], "1d")

    @classmethod
    def typical(cls) -> Curve:
        """Return a week from Monday 00:00, with a minimum at night and a peak in the evening."""
        angle = 2 * np.pi * (np.arange(24) + 0.5 - 4) / 24
        day = 1 - 0.55 * np.cos(angle) - 0.2 * np.cos(2 * angle) - 0.1 * np.sin(angle)
        return cls(np.outer(_WEEKDAY_FACTORS, day).ravel())

    @classmethod
    def from_table(
        cls,
        table: pl.DataFrame | Mapping[str, Sequence[float]] | str | Path,
        share: str,
        hour: str = "hour",
        weekday: str | None = None,
    ) -> Curve:
        """Return the hourly curve of a day or, with `weekday`, of a week.

        table: a frame, or the path of a CSV file.
        share: the column to sum for each hour.
        hour: the column of hours, from 0 to 23.
        weekday: a column with seven distinct numbers. The week starts on the lowest.
        """
        keys = [weekday, hour] if weekday else [hour]
        try:
            frame = pl.read_csv(table) if isinstance(table, str | Path) else pl.DataFrame(table)
            frame = frame.select(pl.col(*keys, share).cast(pl.Float64))
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(
                f"cannot read the curve's table: {str(error).splitlines()[0]}"
            ) from None
        if frame.null_count().sum_horizontal().item() or (frame[share] < 0).any():
            raise InputError(f"the curve's table has an empty cell or a negative {share!r}")
        sums = frame.group_by(keys).agg(pl.col(share).sort().sum()).sort(keys)
        if sums[hour].to_list() != list(range(24)) * (7 if weekday else 1):
            days = f" for each of seven values of {weekday!r}" if weekday else ""
            raise InputError(f"the curve's table needs {hour!r} 0 to 23{days}")
        return cls(sums[share].to_list())

    @cached_property
    def _cumulative_rates(self) -> list[float]:
        return [0.0, *accumulate(self.rates)]

    def integrate_until(self, time: float) -> float:
        """Return the integral of the curve from 0 to `time`, which is `time` over whole cycles."""
        step = cast(float, self.step)  # validated; a pacer update calls this method
        step_count, remainder = divmod(time, step)
        cycle_count, index = divmod(int(step_count), len(self.rates))
        sums = self._cumulative_rates
        return (cycle_count * sums[-1] + sums[index]) * step + self.rates[index] * remainder

    def __repr__(self) -> str:
        return f"Curve({len(self.rates)} rates, step={self.step:g})"
