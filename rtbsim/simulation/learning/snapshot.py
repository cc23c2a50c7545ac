"""A history at one time, as arrays for a built-in model or as a frame for a user's code."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import polars as pl

from rtbsim.models.array_log import ArrayLog
from rtbsim.models.feature_table import CategoryColumn
from rtbsim.simulation.bid_records import SamplingRates, convert_to_columns
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.learning.history_buffer import HistoryBuffer

_LOG_COLUMNS = ("time", "bid", "won", "price", "position", "click", "click_value", "weight")


class HistorySnapshot:
    """The rows of `buffer` that `rates` sample. Valid until further requests are collected.

    Each column is copied on first use, so a consumer pays only for the columns that it reads.

    first_pending: the first row of `buffer` whose click is not known yet.
    warm_start_ads: the labels that precede the run's own; `buffer` has negative indices for them.
    """

    def __init__(
        self,
        context: RunContext,
        buffer: HistoryBuffer,
        rates: SamplingRates,
        first_pending: int,
        warm_start_ads: pl.Series,
    ) -> None:
        self._context = context
        self._buffer = buffer
        self._rates = rates
        self._first_pending = first_pending
        self._warm_start_ads = warm_start_ads
        self._ad_labels = None
        if "ad" in buffer.column_names:
            self._ad_labels = pl.concat([warm_start_ads, context.ads.labels])
        self._sample = sample = buffer.select_sample(rates, first_pending)
        self._columns = {"won": sample.won, "click": sample.click, "weight": sample.weight}
        self.max_rows = buffer.max_rows

    def __len__(self) -> int:
        return len(self._sample.indices)

    @cached_property
    def click_count(self) -> int:
        """The number of rows with a known click."""
        return int(np.count_nonzero(self._sample.click == 1))

    def equalize_rates(self) -> HistorySnapshot:
        """Return the subset in which clicks, other wins and losses share one sampling rate."""
        rate = min(self._rates)
        if rate == max(self._rates):
            return self
        rates = SamplingRates(rate, rate, rate)
        return HistorySnapshot(
            self._context, self._buffer, rates, self._first_pending, self._warm_start_ads
        )

    def get_column(self, name: str) -> np.ndarray:
        """Return the column `name`, with NaN for unknown values. `pctr` is the bidder's own."""
        if name not in self._columns:
            self._columns[name] = self._read_column(name)
        return self._columns[name]

    def compute_weighted_sum(self, name: str) -> float:
        """Return the weighted sum of the column `name` over the wins whose click is known."""
        is_labeled = ~np.isnan(self._sample.click)
        return float((self.get_column(name)[is_labeled] * self._sample.weight[is_labeled]).sum())

    def count_clicks_by_ad(self) -> Counter[str]:
        """Return the number of rows with a known click for each ad label."""
        if self._ad_labels is None:
            return Counter()
        codes = self.get_column("ad")[self._sample.click == 1]
        return Counter(self._ad_labels.gather(codes))

    def to_array_log(self, with_jitter: bool) -> ArrayLog:
        """Return the log as arrays that index the shared feature store."""
        ads = None
        if self._ad_labels is not None:
            ads = CategoryColumn.from_labels(self._ad_labels, self.get_column("ad"))
        names = ["time", "won", "click", "weight", "position"]
        if "price" in self._buffer.column_names:
            names += ["bid", "price", "click_value"]
            if self._context.config.exchange.explore:
                names.append("explored")
            if self._context.engine.rules.pricing.pays_own_bid:
                names.append("first_price")
            if with_jitter:
                names.append("jitter")
        features = self._context.feature_store.get_table()
        return ArrayLog(_LazyColumns(self, names), features, self._sample.feature_rows, ads)

    def to_frame(self, with_jitter: bool) -> pl.DataFrame:
        """Return the log as a frame. Its `pctr`, if any, is the one that the traffic supplies."""
        return self._frame.clone() if with_jitter else self._frame.drop("jitter")

    def to_bid_log(self) -> pl.DataFrame:
        """Return the log as a frame, with the `pctr` on which each bid was made."""
        return self._frame.with_columns(pctr=pl.Series(self.get_column("pctr"), nan_to_null=True))

    @cached_property
    def _frame(self) -> pl.DataFrame:
        context = self._context
        names = list(_LOG_COLUMNS)
        if context.config.exchange.explore:
            names += ["explored", "propensity"]
        if context.engine.rules.pricing.pays_own_bid:
            names.append("first_price")
        if context.config.traffic.conversions:
            names += ["conversion_time", "conversion"]
        names.append("jitter")
        columns = convert_to_columns(_LazyColumns(self, names), names)
        columns |= context.feature_store.read_columns(self._sample.feature_rows)
        if self._ad_labels is not None:
            columns["ad"] = self._ad_labels.gather(self.get_column("ad"))
        return pl.DataFrame(columns)

    def _read_column(self, name: str) -> np.ndarray:
        sample = self._sample
        match name:
            case "time":
                return self._context.feature_store.get_times().take(sample.feature_rows)
            case "first_price":
                return sample.won
            case "conversion":
                return (~np.isnan(self.get_column("conversion_time"))).astype(np.int8)
            case "position" if name not in self._buffer.column_names:
                return np.where(sample.won, 1.0, np.nan)
        values = self._buffer.read_column(name, sample.indices)
        match name:
            case "ad":
                return values.astype(np.int32) + len(self._warm_start_ads)
            case "explored":
                return values.astype(bool)
            case "conversion_time":
                is_reported = (values <= self._context.env.now) & (sample.click == 1)
                return np.where(is_reported, values, np.nan)
        return values


class _LazyColumns(Mapping[str, np.ndarray]):
    """The columns `names` of `snapshot`, each read on first access."""

    def __init__(self, snapshot: HistorySnapshot, names: list[str]) -> None:
        self._snapshot = snapshot
        self._names = names

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        return self._snapshot.get_column(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
