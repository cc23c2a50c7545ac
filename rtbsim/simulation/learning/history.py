"""Collects a bounded, weighted sample of past bids to learn from."""

import bisect
from collections.abc import Callable
from enum import IntEnum

import numpy as np
import polars as pl

from rtbsim._core import randomness
from rtbsim.simulation.bid_records import (
    BID,
    SamplingRates,
    enable_bid_recording,
    enable_sale_recording,
)
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.learning.history_buffer import HistoryBuffer
from rtbsim.simulation.learning.snapshot import HistorySnapshot
from rtbsim.simulation.observer import Observer

_NULLABLE_COLUMNS = ("bid", "price", "click", "pctr", "propensity")


class HistoryDetail(IntEnum):
    """What the consumers of a history read. Each level includes the lower ones."""

    CLICKS = 0
    """The wins: features, click, weight and position."""
    PRICES = 1
    """The losses too, and the bid, price and click value."""
    JITTER = 2
    """The jitter too."""
    ALL = 3
    """Every column of a bidder's log. Required for a frame."""


class History(Observer):
    """The bids of one bidder, or of all bidders for the exchange's quality model.

    max_rows: the maximum number each of clicks, other wins and losses.
    max_age: the age in seconds beyond which a row is dropped, or None.
    with_ad: whether `ad` is a feature.
    has_warm_start: whether `add_log` will be called.
    """

    def __init__(
        self,
        context: RunContext,
        detail: HistoryDetail,
        max_rows: int,
        max_age: float | None,
        with_ad: bool,
        has_warm_start: bool,
    ) -> None:
        super().__init__(context.observers)
        config = context.config
        self._context = context
        self._store = context.feature_store
        self._detail = detail
        self._max_age = max_age
        self._max_click_delay = config.traffic.click_delay.max_seconds
        self._discloses_price = config.exchange.disclose == "price"
        self._bidder_indices = np.zeros(0, np.int64)
        self._warm_start_ads = pl.Series([], dtype=pl.String)
        """The ad labels of the warm-start log. Its rows index them from the end, as -1, -2, ..."""
        is_stored = {
            "position": has_warm_start or tuple(config.exchange.slots) != (1.0,),
            "ad": with_ad,
            **dict.fromkeys(["bid", "price", "click_value"], detail >= HistoryDetail.PRICES),
            "explored": detail >= HistoryDetail.PRICES and config.exchange.explore,
            "jitter": detail >= HistoryDetail.JITTER,
            "pctr": detail == HistoryDetail.ALL,
            "propensity": detail == HistoryDetail.ALL and config.exchange.explore,
            "conversion_time": detail == HistoryDetail.ALL and config.traffic.conversions,
        }
        rates = SamplingRates(losses=float(detail >= HistoryDetail.PRICES))
        self._buffer = HistoryBuffer(
            [name for name in is_stored if is_stored[name]], max_rows, rates
        )
        self._store.add_client(self._buffer)

    def register_bidder(self, bidder_index: int) -> None:
        """Collect the bids of `bidder_index` from now on. It must follow any earlier index."""
        self.flush_pending()
        if self._detail >= HistoryDetail.PRICES:
            enable_bid_recording(self.engine, bidder_index)
        else:
            enable_sale_recording(self.engine)
        # The key depends only on the name, so the row order is independent of the bidder order.
        indices = np.append(self._bidder_indices, bidder_index)
        self._bidder_indices = indices[
            self.engine.bidder_states["tie_break_key"][indices].argsort()
        ]

    def process_batch(self, start: int, stop: int) -> None:
        """Add the sampled bids on the requests `start` to `stop`."""
        if not len(self._bidder_indices):
            return
        for bids in self._context.bid_reader.iterate_bids(
            self._bidder_indices,
            start,
            stop,
            discloses_price=self._discloses_price,
            rates=self._buffer.rates,
            includes_pctr=self._detail == HistoryDetail.ALL,
        ):
            self._append(bids, self._store.add_requests(self.engine.block, bids["index"]))

    def add_log(self, log: pl.DataFrame, owner_name: str) -> None:
        """Add the warm-start `log` to an empty history. All of its clicks count as known now.

        owner_name: keys the sampling.
        """
        time = self._context.env.now - self._max_click_delay - 1
        defaults = {"won": 1.0, "position": 1.0, "weight": 1.0, "click_value": 1.0}
        defaults |= {"explored": 0.0, "jitter": 0.0, **dict.fromkeys(_NULLABLE_COLUMNS, np.nan)}
        bids = np.zeros(len(log), BID)
        for name, default in defaults.items():
            bids[name] = log[name].cast(pl.Float64).fill_null(default) if name in log else default
        bids["position"][~bids["won"]] = np.nan
        bids["conversion_time"] = np.nan
        if "conversion" in log:  # without delay, since the row's own time is not kept
            is_converted = log["conversion"].cast(pl.Boolean).fill_null(False).to_numpy()
            bids["conversion_time"][is_converted] = time
        elif "conversion_time" in log:
            bids["conversion_time"] = log["conversion_time"].cast(pl.Float64).to_numpy()
        key = randomness.derive_key(self._context.seed, "warm", owner_name)
        bids["sampling_uniform"] = randomness.draw_uniforms(key, 0, len(log))
        if "ad" in self._buffer.column_names:
            labels = (log["ad"] if "ad" in log else pl.repeat(None, len(log), eager=True)).cast(
                pl.String
            )
            self._warm_start_ads = labels.unique().sort()
            bids["ad"] = self._warm_start_ads.search_sorted(labels).to_numpy()
            bids["ad"] -= len(self._warm_start_ads)
        self._append(bids, self._store.add_log(log, time, self.engine.block))

    def get_snapshot(self) -> HistorySnapshot:
        """Return what is known now. A win's `click` is unknown until the click delay has passed."""
        self.flush_pending()
        buffer = self._buffer
        buffer.update_rates(self._find_first_pending())
        if self._max_age is not None:
            oldest_time = self._context.env.now - self._max_age
            buffer.drop_rows(self._find_first_row(lambda time: time >= oldest_time))
        return HistorySnapshot(
            self._context, buffer, buffer.rates, self._find_first_pending(), self._warm_start_ads
        )

    def close(self) -> None:
        """Release the rows, and the shared store: all observers are closed together."""
        self._buffer.clear()
        self._store.close()

    def _append(self, bids: np.ndarray, feature_rows: np.ndarray) -> None:
        buffer = self._buffer
        count = buffer.append(bids, feature_rows)
        while count < len(bids):
            buffer.update_rates(self._find_first_pending())
            buffer.drop_rows()
            buffer.reserve_spare_rows()
            count += buffer.append(bids[count:], feature_rows[count:])

    def _find_first_pending(self) -> int:
        now = self._context.env.now
        return self._find_first_row(lambda time: time + self._max_click_delay > now)

    def _find_first_row(self, is_recent: Callable[[float], bool]) -> int:
        times = self._store.get_times()
        return bisect.bisect_left(
            self._buffer.feature_rows, True, key=lambda row: is_recent(times.item(row))
        )
