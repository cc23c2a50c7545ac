"""Records one row for each slot sold, for `Result.auctions`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_loop
from rtbsim._core.numerics import INDEX
from rtbsim.exchange.dtypes import OUTSIDE, UNSOLD
from rtbsim.exchange.settlement import get_ad_index
from rtbsim.results.parquet_buffer import ROWS_PER_FILE, ParquetBuffer
from rtbsim.simulation.bid_records import compute_propensity, enable_sale_recording
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.observer import Observer
from rtbsim.units import BILLION, MILLION


class _SaleColumns(NamedTuple):
    """`bidder` and `ad` hold an index plus 1, or 0 for the outside demand."""

    request: np.ndarray
    user: np.ndarray
    time: np.ndarray
    score: np.ndarray
    price: np.ndarray
    cost: np.ndarray
    pctr: np.ndarray
    true_ctr: np.ndarray
    weight: np.ndarray
    propensity: np.ndarray
    bidder: np.ndarray
    ad: np.ndarray
    slot: np.ndarray
    click: np.ndarray
    conversion: np.ndarray
    explored: np.ndarray


_INTEGER_DTYPES = {
    **dict.fromkeys(["request", "user"], "int64"),
    **dict.fromkeys(["bidder", "ad"], "uint32"),
    **dict.fromkeys(["slot", "click", "conversion", "explored"], "int8"),
}
_COLUMN_OFFSET = 72
"""Offsets each column from the previous one, so that they do not all map to one cache set."""


class AuctionLog(Observer):
    """A row for each slot sold. The bidder is null where the outside demand won.

    directory: receives the Parquet files. None uses a temporary directory.
    """

    def __init__(self, context: RunContext, directory: Path | None) -> None:
        super().__init__(context.observers)
        enable_sale_recording(self.engine)
        self._context = context
        self._row_count = 0
        # The buffer writes the rows of a full file at once, so these arrays can be reused.
        capacity = ROWS_PER_FILE + self.engine.sales.size
        columns = []
        for index, name in enumerate(_SaleColumns._fields):
            offset = index * _COLUMN_OFFSET
            columns.append(np.empty(offset + capacity, _INTEGER_DTYPES.get(name, float))[offset:])
        self._columns = _SaleColumns(*columns)
        self.buffer = ParquetBuffer(self._create_frame(), directory)

    def process_batch(self, start: int, stop: int) -> None:
        """Append the sales of the requests `start` to `stop`."""
        engine = self.engine
        block = engine.block
        first_row = self._row_count
        self._row_count = _append_sales(
            engine.sales,
            engine.bidder_states,
            engine.signals.values,
            block.start,
            block.time,
            start,
            stop,
            float(engine.exchange_state["explore"]),
            self._columns,
            first_row,
        )
        if block.has_users:
            rows = slice(first_row, self._row_count)
            self._columns.user[rows] = block.user[self._columns.request[rows] - block.start]
        if self._row_count >= ROWS_PER_FILE:
            self.buffer.add(self._create_frame())
            self._row_count = 0

    def close(self) -> None:
        """Pass the remaining rows to `buffer`, and close it."""
        self._columns = _SaleColumns(*(each[: self._row_count].copy() for each in self._columns))
        self.buffer.add(self._create_frame())
        self.buffer.close()

    def _create_frame(self) -> pl.DataFrame:
        context = self._context
        config = context.config
        is_included = {
            "true_ctr": context.stream.has_true_ctr,
            "weight": context.stream.weighted,
            "conversion": config.traffic.conversions,
            "explored": config.exchange.explore,
            "propensity": config.exchange.explore,
            "user": self.engine.block.has_users,
            "ad": config.processes or any(bidder.ad is not None for bidder in config.bidders),
        }
        names = ["request", "time", "slot", "bidder", "score", "price", "cost", "click", "pctr"]
        names += [name for name in is_included if is_included[name]]
        columns = {name: getattr(self._columns, name)[: self._row_count] for name in names}
        has_outside_win = not columns["bidder"].all()
        for name, labels in (("bidder", self.engine.bidder_names), ("ad", context.ads.labels)):
            if name in columns:  # categories are written four times as fast as strings
                categories = pl.Series([None, *labels], dtype=pl.Categorical)
                columns[name] = categories.gather(pl.Series(columns[name]))
        for name in {"pctr", "true_ctr"} & set(columns):
            columns[name] = pl.Series(columns[name], nan_to_null=has_outside_win)
        if "propensity" in columns:
            columns["propensity"] = pl.Series(columns["propensity"], nan_to_null=True)
        return pl.DataFrame(columns).with_columns(pl.col("^explored$").cast(bool))


@compile_loop
def _append_sales(
    sales: np.ndarray,
    bidder_states: np.ndarray,
    signals: np.ndarray,
    first_request: int,
    times: np.ndarray,
    start: int,
    stop: int,
    explore: float,
    output: _SaleColumns,
    row_count: int,
) -> int:
    """Write sales to `output` after its first `row_count` rows. Return the new row count."""
    for i in range(start, stop):
        for slot in range(sales.shape[1]):
            sale = sales[INDEX(i), slot]
            if sale.bidder_index == UNSOLD:
                break
            row = INDEX(row_count)
            if sale.bidder_index == OUTSIDE:
                output.pctr[row] = output.true_ctr[row] = np.nan
                output.ad[row] = 0
            else:
                output.pctr[row] = sale.pctr
                output.true_ctr[row] = sale.ctr
                winner = bidder_states[INDEX(sale.bidder_index)]
                output.ad[row] = get_ad_index(winner, signals, i) + 1
            output.request[row] = first_request + i
            output.time[row] = times[INDEX(i)]
            output.slot[row] = slot
            output.bidder[row] = sale.bidder_index + 1
            output.weight[row] = sale.weight / MILLION
            output.score[row] = sale.score / BILLION
            output.price[row] = sale.price / BILLION
            output.cost[row] = sale.cost / BILLION
            output.click[row] = sale.click
            output.conversion[row] = sale.click and sale.conversion_time < np.inf
            output.explored[row] = sale.explored
            if explore:
                output.propensity[row] = compute_propensity(sale, sales.shape[1], explore)
            row_count += 1
    return row_count
