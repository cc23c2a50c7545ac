"""Records one row for each request that a watched bidder receives, for `Result.trace`."""

import numpy as np
import polars as pl

from rtbsim.config.bidder import Bidder
from rtbsim.exchange.dtypes import NO_ROW
from rtbsim.results.parquet_buffer import ParquetBuffer
from rtbsim.simulation.bid_records import convert_to_columns, enable_bid_recording
from rtbsim.simulation.context import RunContext
from rtbsim.simulation.observer import Observer
from rtbsim.units import BILLION, MILLION

_BID_COLUMNS = "time bid won price position click click_value weight pctr jitter explored cost"


class Trace(Observer):
    """A row for every request, with or without a bid: what `bidder` observed, and ground truth."""

    def __init__(self, context: RunContext, bidder: Bidder, bidder_index: int) -> None:
        super().__init__(context.observers)
        enable_bid_recording(self.engine, bidder_index)
        self._context = context
        self._ads = bidder.ads
        self._bidder_index = bidder_index
        self._is_first_price = context.config.exchange.rules.pricing.pays_own_bid
        self.buffer = ParquetBuffer(pl.DataFrame())

    def process_batch(self, start: int, stop: int) -> None:
        """Append the requests `start` to `stop` to `buffer`."""
        config = self._context.config
        engine = self.engine
        block = engine.block
        span = slice(start, stop)
        bids = self._context.bid_reader.read_bids(
            self._bidder_index,
            start,
            stop,
            discloses_price=config.exchange.disclose == "price",
            includes_no_bids=True,
        )
        columns: dict[str, np.ndarray | pl.Series] = {
            "request": block.start + np.arange(start, stop),
            **convert_to_columns(bids, _BID_COLUMNS.split()),
        }
        if config.exchange.explore:
            columns |= convert_to_columns(bids, ["propensity"])
        columns["floor"] = block.floor[span] / BILLION
        if self._is_first_price:
            columns["first_price"] = columns["won"]
        if config.traffic.conversions:
            columns["conversion"] = np.isfinite(bids["conversion_time"]).astype(np.int8)
        if block.has_users:
            columns["user"] = pl.Series(block.user[span]).cast(pl.String)
        if len(self._ads) > 1:
            columns["ad"] = self._context.ads.labels.gather(bids["ad"].astype(int))
        competing_scores = self._compute_competing_scores(span)
        columns["true_price"] = competing_scores[:, -1]
        columns["rivals"] = competing_scores
        columns["request_weight"] = block.weight[span] / MILLION
        state = engine.bidder_states[self._bidder_index]
        signals = engine.signals.values
        is_targeted = engine.get_targeted_requests(self._bidder_index)[span]
        columns["eligible"] = np.full(len(bids), state["active"]) & is_targeted
        columns["own_value"] = np.full(len(bids), state["value"])
        if state["value_row"] != NO_ROW:
            columns["own_value"] = signals[state["value_row"], span].copy()
        columns["quality"] = signals[state["quality_row"], span].copy()
        if config.traffic.conversions:
            columns["true_cvr"] = block.cvr[span]
        columns |= self._compute_ground_truth(bids, span)
        # `DataFrame.drop` would run a query for each batch.
        features = {each.name: each for each in block.frame[span] if each.name not in columns}
        self.buffer.add(pl.DataFrame(columns | features))

    def _compute_competing_scores(self, span: slice) -> np.ndarray:
        """Return the score to beat for each slot in the absence of this bidder."""
        engine = self.engine
        sales = engine.sales[span]
        other_winners = np.where(sales["bidder_index"] == self._bidder_index, 0, sales["score"])
        if other_winners.shape[1] == 1:  # sorting many short rows is slow
            top_scores = np.maximum(other_winners, engine.runner_up[span, None])
        else:
            scores = np.column_stack([other_winners, engine.runner_up[span]])
            top_scores = -np.sort(-scores, axis=1)[:, :-1]
        scores_to_beat = np.maximum(top_scores, engine.reserves[span, None])
        return np.where(sales["explored"], np.nan, scores_to_beat) / BILLION

    def _compute_ground_truth(self, bids: np.ndarray, span: slice) -> dict[str, np.ndarray]:
        context = self._context
        block = self.engine.block
        if not context.stream.has_true_ctr:
            return {"logged_click": block.ctr[span]}
        entered_ctr = np.zeros(len(bids))
        best_ctr = np.zeros(len(bids))
        for ad in self._ads:
            ctr = context.stream.compute_true_ctr(block, ad.name)[span]
            entered_ctr = np.where(bids["ad"] == context.ads.get_index(ad.name), ctr, entered_ctr)
            best_ctr = np.maximum(best_ctr, ctr * (bids["time"] >= ad.start))
        columns = {"true_ctr": entered_ctr, "best_ctr": best_ctr, "shown_ctr": bids["true_ctr"]}
        return columns if block.hidden is None else columns | {"hidden": block.hidden[span]}
