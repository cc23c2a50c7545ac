"""Measures how much of a replay's result depends on values that its log does not contain."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from rtbsim._core.durations import to_seconds
from rtbsim.exchange.dtypes import MAX_BIDDERS
from rtbsim.models.censoring import read_flag_column, read_numeric_column
from rtbsim.simulation.bid_records import enable_bid_recording, enable_sale_recording
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.observer import Observer
from rtbsim.traffic import LogTraffic
from rtbsim.units import BILLION, MILLION


class ImputationStats(Observer):
    """Sums each bidder's spend and clicks on imputed rows, and its bids above the logged bid."""

    def __init__(self, context: RunContext, traffic: LogTraffic) -> None:
        super().__init__(context.observers)
        enable_sale_recording(self.engine)
        self._traffic = traffic
        self._burn_in = context.config.burn_in
        self._counts_bids = traffic.wins_only and traffic.has_bids
        self._is_first_price = context.config.exchange.rules.pricing.pays_own_bid
        # Integers, so that the sums do not depend on batch boundaries. The first axis of spend and
        # clicks is whether the row was imputed.
        self._spend = np.zeros((2, MAX_BIDDERS), np.int64)
        self._clicks = np.zeros((2, MAX_BIDDERS), np.int64)
        self._bids_above_log = np.zeros(MAX_BIDDERS, np.int64)

    def register_bidder(self, bidder_index: int) -> None:
        """Include the bids of `bidder_index`."""
        if self._counts_bids:
            enable_bid_recording(self.engine, bidder_index)

    def process_batch(self, start: int, stop: int) -> None:
        """Add the requests `start` to `stop` that follow the burn-in."""
        engine = self.engine
        block = engine.block
        span = slice(max(start, int(block.time.searchsorted(to_seconds(self._burn_in)))), stop)
        assert block.rows is not None
        logged_bids = np.rint(read_numeric_column(block.rows, "bid", np.nan) * BILLION)
        if block.imputed:
            logged_wins = read_flag_column(block.rows, "won", True)
            self._add_wins(span, logged_bids, logged_wins, *block.imputed)
        if self._counts_bids:
            thresholds = np.maximum(logged_bids[span], block.outside[span] + 1)
            rows = engine.bidder_states["score_row"][: len(engine.bidder_names)]
            # A bidder that is being constructed has no row yet.
            is_above = (engine.signals.values[rows, span] > thresholds) & (rows >= 0)[:, None]
            self._bids_above_log[: len(rows)] += is_above @ block.weight[span]

    def create_summary_columns(self) -> list[pl.Series]:
        """Return the columns for `Result.summary`. A share of a zero total is null."""
        bidder_count = len(self.engine.bidder_names)
        columns = []
        if self._traffic.imputes:
            for name, all_sums in (("spend", self._spend), ("click", self._clicks)):
                sums = all_sums[:, :bidder_count]
                share = sums[1] / np.where(sums.any(axis=0), sums.sum(axis=0), np.nan)
                columns.append(pl.Series(f"imputed_{name}_share", share, nan_to_null=True))
        if self._counts_bids:
            counts = self._bids_above_log[:bidder_count] / MILLION
            columns.append(pl.Series("bids_past_log", counts))
        return columns

    def iterate_warnings(self, summary: pl.DataFrame) -> Iterator[str]:
        """Yield the warnings for `summary`, which has the columns of `create_summary_columns`."""
        if self._traffic.imputes and not self._traffic.imputer.is_identified:
            yield (
                "The log shows too few prices, and its bids vary too little, to estimate the price "
                "distribution. The imputed prices are unreliable."
            )
        for row in summary.sort("bidder").iter_rows(named=True):
            owner_label = f"Bidder {row['bidder']!r}"
            spend_share = row.get("imputed_spend_share") or 0
            click_share = row.get("imputed_click_share") or 0
            if spend_share or click_share:
                yield (
                    f"{owner_label}: {spend_share:.1%} of its spend and {click_share:.1%} of its "
                    "clicks are imputed, as the log hides those prices and clicks."
                )
            if bid_count := row.get("bids_past_log"):
                yield (
                    f"{owner_label}: {bid_count:,.0f} of its {row['bids']:,.0f} bids went past the "
                    "log's own. A log of wins lacks the higher-priced auctions that such bids "
                    "would also have won."
                )

    def _add_wins(
        self,
        span: slice,
        logged_bids: np.ndarray,
        logged_wins: np.ndarray,
        is_price_imputed: np.ndarray,
        is_click_imputed: np.ndarray,
    ) -> None:
        indices = span.start + np.flatnonzero(self.engine.sales["bidder_index"][span, 0] >= 0)
        sales = self.engine.sales[indices, 0]
        # Under first price, a bid that matches a logged win is certain to win, and pays itself.
        is_certain = logged_wins[indices] & (sales["score"] >= logged_bids[indices])
        is_cost_imputed = is_price_imputed[indices] & ~(self._is_first_price & is_certain)
        winners = sales["bidder_index"]
        np.add.at(self._spend, (is_cost_imputed.astype(int), winners), sales["cost"])
        clicks = sales["weight"] * sales["click"]
        np.add.at(self._clicks, (is_click_imputed[indices].astype(int), winners), clicks)


def create_imputation_stats(context: RunContext) -> ImputationStats | None:
    """Return None, at no cost to the run, unless it replays a log with censored rows."""
    traffic = context.config.traffic
    if isinstance(traffic, LogTraffic) and (
        traffic.imputes or (traffic.wins_only and traffic.has_bids)
    ):
        return ImputationStats(context, traffic)
    return None
