"""The settings of a market."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

import numpy as np

from rtbsim._core.durations import to_seconds
from rtbsim._core.validation import (
    set_frozen_fields,
    validate_flag,
    validate_sequence,
    validate_type,
)
from rtbsim.config.bidder import Bidder
from rtbsim.config.exchange import Exchange
from rtbsim.errors import InputError
from rtbsim.exchange.dtypes import MAX_BIDDERS
from rtbsim.traffic import Traffic
from rtbsim.units import Duration, parse_duration

MAX_TIMELINE_ROWS = 5_000_000
_MAX_DEFAULT_INTERVAL_COUNT = 180
_ROUND_INTERVALS = (1, 10, 60, 300, 3600, 6 * 3600, 86400, 7 * 86400, 28 * 86400)

type Process = Callable[..., Iterator[object]]
"""A user's SimPy generator function, which takes the handle of the running simulation."""


@dataclass(frozen=True)
class MarketConfig:
    """The settings of a market, each validated by itself.

    `Market` documents them, validates them against each other, and adds `run`.
    """

    traffic: Traffic
    bidders: Sequence[Bidder]
    exchange: Exchange = field(default_factory=Exchange)
    duration: Duration | None = None
    burn_in: Duration = 0
    processes: Sequence[Process] = ()
    _: KW_ONLY
    report_every: Duration | None = None
    allow_unused: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.traffic, Traffic):
            raise InputError(
                "traffic must be SyntheticTraffic(...), LogTraffic(log) or your own subclass of "
                f"Traffic, not {type(self.traffic).__name__}"
            )
        self.traffic.validate_attributes()
        validate_type("exchange", self.exchange, Exchange)
        set_frozen_fields(
            self,
            exchange=self.exchange.resolve_pricing(self.traffic),
            bidders=validate_sequence("bidders", self.bidders, 0, MAX_BIDDERS),
            processes=validate_sequence("processes", self.processes),
        )
        for process in self.processes:
            if not callable(process):
                raise InputError(
                    "each process must be a generator function, def script(sim), not "
                    f"{process!r:.60}"
                )
        set_frozen_fields(self, burn_in=parse_duration("burn_in", self.burn_in))
        self.traffic_columns  # noqa: B018 (refuses a single-use source before `end` consumes it)
        if to_seconds(self.burn_in) >= self.end:
            raise InputError(
                f"burn_in ({self.burn_in:g} s) must be less than duration ({self.end:g} s)"
            )
        self.report_times  # noqa: B018 (validates report_every now)
        validate_flag("allow_unused", self.allow_unused)

    @cached_property
    def end(self) -> float:
        """The duration in seconds."""
        if self.duration is None:
            return self.traffic.find_span(seed=0)
        return parse_duration("duration", self.duration, zero=False)

    @cached_property
    def report_times(self) -> np.ndarray:
        """The boundaries of the timeline's intervals, in seconds."""
        if self.report_every is None:
            minimum = self.end / _MAX_DEFAULT_INTERVAL_COUNT
            interval = float(next(step for step in _ROUND_INTERVALS if step >= minimum))
        else:
            interval = parse_duration("report_every", self.report_every, zero=False)
        if self.end / interval * max(1, len(self.bidders)) > MAX_TIMELINE_ROWS:
            raise InputError(
                f"the timeline would exceed {MAX_TIMELINE_ROWS:,} rows: raise report_every "
                f"({interval:g} s)"
            )
        times = np.arange(0, self.end, interval)
        return np.unique([*times[times < self.end], to_seconds(self.burn_in), self.end])

    @cached_property
    def traffic_columns(self) -> list[str]:
        """The names of the columns that the traffic supplies."""
        return self.traffic.get_column_names()
