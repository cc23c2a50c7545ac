"""Traffic replayed from a bid log."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import polars as pl

from rtbsim._core import randomness
from rtbsim._core.validation import validate_flag
from rtbsim.columns import feature_names
from rtbsim.errors import InputError
from rtbsim.logs import get_time_origin
from rtbsim.traffic import imputation
from rtbsim.traffic.base import Traffic
from rtbsim.traffic.block import Block
from rtbsim.traffic.calendar import Calendar
from rtbsim.traffic.frame_stream import FrameStream
from rtbsim.traffic.sampling import (
    READ_OPTION_NAMES,
    Log,
    LogSource,
    compute_totals,
    get_role_expression,
    iterate_batches,
    open_log,
    sample_log,
)
from rtbsim.traffic.settings import CLICK_DELAY, Conversions, Delay
from rtbsim.traffic.stream import Stream
from rtbsim.units import MAX_SECONDS, Duration


class LogTraffic(Traffic):
    """Replays a log: its features, its price as the outside demand, and its click for any winner.

    Censored prices and clicks are imputed, and a result reports the imputed fractions.

    log: a frame, or a path or LazyFrame, which is streamed. Rows without times arrive at one per
        second, from 0.
    win_ties: whether a bid equal to the logged price wins.
    click_delay: a `Delay`, or a duration for a fixed delay.
    read_options: options of `read_log`. `timezone` sets the days of budgets, caps and curves.
    """

    log: Log
    """The validated log, in time order."""
    imputes: bool
    """Whether any price or click is censored."""
    wins_only: bool
    """Whether the log has no lost bids."""
    first_price: bool
    """Whether any row is from a first-price auction."""
    has_bids: bool
    """Whether the log owner's bids are known."""

    def __init__(
        self,
        log: LogSource,
        win_ties: bool = False,
        *,
        click_delay: Delay | Duration = CLICK_DELAY,
        **read_options: Any,
    ) -> None:
        for name, value in read_options.items():
            if name not in READ_OPTION_NAMES:
                raise InputError(
                    f"LogTraffic has no setting {name!r} (given {value!r:.60}): "
                    f"use win_ties, click_delay, {', '.join(READ_OPTION_NAMES)}"
                )
        self.win_ties = validate_flag("win_ties", win_ties)
        self.log = rows = open_log(log, **read_options)
        self.calendar = Calendar(get_time_origin(rows))
        self.click_delay = Delay.from_value("click_delay", click_delay)
        schema = rows.collect_schema()
        if "conversion" in schema:
            self.conversions = Conversions(value=0.0, delay=0.0)
        # Without one of these columns, a null price or click is invalid, and the run refuses it.
        may_censor = any(name in schema for name in ("won", "first_price", "explored"))
        is_censored = imputation.is_price_censored(rows) | imputation.is_click_censored(rows)
        totals = compute_totals(
            rows,
            last_time=pl.col("time").max() if "time" in schema else pl.len().cast(pl.Int64) - 1,
            row_count=pl.len(),
            imputes=is_censored.any() if may_censor else pl.lit(False),
            wins_only=get_role_expression(rows, "won", True).all(),
            first_price=get_role_expression(rows, "first_price", False).any(),
        )
        last_time = totals["last_time"] or 0
        if not last_time < MAX_SECONDS:
            raise InputError(
                f"the log's times must be seconds from 0, but reach {last_time:g}: use read_log"
            )
        self.span = max(1.0, math.floor(last_time) + 1.0)
        self._row_count: int = totals["row_count"]
        self.imputes = totals["imputes"]
        self.wins_only = totals["wins_only"]
        self.first_price = totals["first_price"]
        self.pricing = infer_pricing(rows)
        self.has_mixed_pricing = self.pricing is None
        self.has_bids = "bid" in schema or self.first_price

    @cached_property
    def imputer(self) -> imputation.Imputer:
        """The models of the censored values, fitted on first use."""
        return imputation.Imputer.from_log(sample_log(self.log))

    def open(self, seed: int, end: float) -> Stream:
        """Return the logged requests for a run on `seed` that lasts `end` seconds."""
        return _ImputingStream(self, seed) if self.imputes else super().open(seed, end)

    def get_column_names(self) -> list[str]:
        """Return the names of the log's columns."""
        return self.log.collect_schema().names()

    def estimate_request_count(self, end: float) -> float:
        """Return the number of rows before the time `end`, assuming a constant rate."""
        return self._row_count * min(1.0, end / (self.span or end))

    def estimate_feature_bytes(self) -> float:
        """Return the size of one request's features, at double precision."""
        return 8 * len(feature_names(self.log))

    def frames(self, seed: int) -> Iterator[pl.DataFrame]:
        """Yield the log's rows, which are the same for any `seed`."""
        return iterate_batches(clip_floors(self.log))

    def __repr__(self) -> str:
        return f"LogTraffic(span={self.span:g}, win_ties={self.win_ties})"


def infer_pricing(log: Log) -> str | None:
    """Return "first" or "gsp" from the `first_price` column, or None if the wins have both."""
    if "first_price" not in log.collect_schema():
        return "gsp"
    is_first_price = get_role_expression(log, "first_price", False)
    is_explored = get_role_expression(log, "explored", False)
    is_auction_win = get_role_expression(log, "won", True) & ~is_explored
    has_first_price, has_second_price = compute_totals(
        log, first=is_first_price.any(), second=(is_auction_win & ~is_first_price).any()
    ).values()
    if has_first_price:
        return None if has_second_price else "first"
    return "gsp"


def clip_floors(log: Log) -> Log:
    """Limit `floor` to `price`, since a sale below the floor shows that it was not enforced."""
    if "floor" not in log.collect_schema():
        return log
    return log.with_columns(floor=pl.min_horizontal(pl.col("floor").fill_null(0), "price"))


class _ImputingStream(FrameStream):
    """Draws each censored price by the seed and the row index, as the exchange draws clicks."""

    def __init__(self, traffic: LogTraffic, seed: int) -> None:
        super().__init__(
            traffic.frames(seed),
            has_conversions=bool(traffic.conversions),
            has_users=bool(traffic.users),
        )
        self._imputer = traffic.imputer
        self._key = randomness.derive_key(seed, "imputed price")

    def _create_block(self, rows: pl.DataFrame) -> Block:
        uniforms = randomness.draw_uniforms(self._key, self._next_request, len(rows))
        block = super()._create_block(self._imputer.impute_rows(rows, uniforms))
        block.imputed = imputation.find_censored_rows(rows)
        return block
