"""Extracts bids and their outcomes from the block that the engine has cleared."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim._core.jit import compile_inline, compile_loop
from rtbsim._core.numerics import INDEX
from rtbsim.exchange.dtypes import MAX_BIDDERS, NO_ROW, UNSOLD
from rtbsim.exchange.engine import Engine
from rtbsim.exchange.settlement import get_ad_index
from rtbsim.traffic.block import BLOCK_SIZE, Block
from rtbsim.units import BILLION, MILLION

FLOAT_FIELDS = (
    "time",
    "sampling_uniform",
    "bid",
    "price",
    "position",
    "click",
    "click_value",
    "pctr",
    "jitter",
    "weight",
    "conversion_time",
    "cost",
    "true_ctr",
    "propensity",
    "explored",
    "ad",
)
BID = np.dtype(
    [*((name, "f8") for name in FLOAT_FIELDS), ("index", "i4"), ("won", "?")], align=True
)
"""One bid, in currency units, with NaN for unknown values. `index` is the request's index."""

_CHUNK_SIZE = 2048
"""The number of bids that are extracted at once, small enough to stay in the CPU cache."""


class SamplingRates(NamedTuple):
    """A bid is sampled if its request's sampling uniform is below a rate that applies to it."""

    clicks: float = 1.0
    wins: float = 1.0
    losses: float = 1.0


NO_SAMPLING = SamplingRates()


class _BidSource(NamedTuple):
    """What `_collect_bids` reads of the engine and its current block."""

    times: np.ndarray
    weights: np.ndarray
    uniforms: np.ndarray
    reserves: np.ndarray
    sales: np.ndarray
    winners: np.ndarray  # slots × requests
    clicks: np.ndarray  # slots × requests
    signals: np.ndarray
    bidder_states: np.ndarray
    positions: np.ndarray
    explore: float


def enable_bid_recording(engine: Engine, bidder_index: int) -> None:
    """Make `engine` retain the bids of `bidder_index`, for `BidReader`."""
    state = engine.bidder_states[bidder_index]
    enable_sale_recording(engine)
    engine.predict_by_block(bidder_index)
    if state["score_row"] == NO_ROW:
        state["score_row"] = engine.signals.allocate_row()
        state["click_value_row"] = engine.signals.allocate_row()


def enable_sale_recording(engine: Engine) -> None:
    """Make `engine` fill its `sales` for every block."""
    engine.always_record_sales = engine.exchange_state["record_sales"] = True


class BidReader:
    """Reads bids from the current block of `engine`. All observers of a run share one reader."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._explore = float(engine.rules.explore)
        self._output = np.empty(_CHUNK_SIZE + MAX_BIDDERS, BID)
        self._is_candidate = np.empty(BLOCK_SIZE, bool)
        self._candidates = np.empty(BLOCK_SIZE, np.uint32)
        # Compact copies of two fields, which every observer scans in place of the sales.
        self._winners = np.empty((engine.sales.shape[1], BLOCK_SIZE), np.int32)
        self._clicks = np.empty(self._winners.shape, bool)
        self._indexed_block: Block | None = None
        self._indexed_count = 0

    def iterate_bids(
        self,
        bidder_indices: np.ndarray,
        start: int,
        stop: int,
        *,
        discloses_price: bool = False,
        rates: SamplingRates = NO_SAMPLING,
        includes_no_bids: bool = False,
        includes_pctr: bool = True,
    ) -> Iterator[np.ndarray]:
        """Yield the bids on the requests `start` to `stop`, as chunks of `BID` records.

        Each chunk overwrites the previous one. Losses, and the fields `bid` and `click_value`,
        require `enable_bid_recording`; other fields of wins, only `enable_sale_recording`.

        bidder_indices: one bidder, or a consecutive range of bidders in the order of their losses.
        discloses_price: whether a lost bid has the price to beat.
        includes_no_bids: whether a request on which a bidder did not bid counts as a lost bid.
        includes_pctr: if False, `pctr` is NaN, and so is the `click_value` of a lost bid.
        """
        engine = self._engine
        self._index_winners(stop)
        block = engine.block
        source = _BidSource(
            times=block.time,
            weights=block.weight,
            uniforms=engine.sampling_uniforms,
            reserves=engine.reserves,
            sales=engine.sales,
            winners=self._winners,
            clicks=self._clicks,
            signals=engine.signals.values,
            bidder_states=engine.bidder_states,
            positions=engine.state.ledger.positions,
            explore=self._explore,
        )
        candidate_count = _find_candidates(
            source, bidder_indices, start, stop, rates, self._is_candidate, self._candidates
        )
        position = 0
        while True:
            position, count = _collect_bids(
                source,
                self._candidates[:candidate_count],
                position,
                bidder_indices,
                rates,
                discloses_price,
                includes_no_bids,
                includes_pctr,
                self._output,
            )
            yield self._output[:count]
            if position == candidate_count:
                return

    def read_bids(
        self,
        bidder_index: int,
        start: int,
        stop: int,
        *,
        discloses_price: bool = False,
        rates: SamplingRates = NO_SAMPLING,
        includes_no_bids: bool = False,
    ) -> np.ndarray:
        """Return one bidder's bids as a new array. The parameters are as in `iterate_bids`."""
        chunks = self.iterate_bids(
            np.array([bidder_index]),
            start,
            stop,
            discloses_price=discloses_price,
            rates=rates,
            includes_no_bids=includes_no_bids,
        )
        return np.concatenate([chunk.copy() for chunk in chunks])

    def _index_winners(self, stop: int) -> None:
        if self._indexed_block is not self._engine.block:
            self._indexed_block = self._engine.block
            self._indexed_count = 0
        if self._indexed_count < stop:
            span = slice(self._indexed_count, stop)
            self._winners[:, span] = self._engine.sales["bidder_index"][span].T
            self._clicks[:, span] = self._engine.sales["click"][span].T
            self._indexed_count = stop


def convert_to_columns(
    bids: np.ndarray | Mapping[str, np.ndarray], names: Iterable[str]
) -> dict[str, pl.Series]:
    """Return the fields `names` of `bids` as polars columns, with null in place of NaN."""
    columns = {name: pl.Series(bids[name], nan_to_null=True) for name in names}
    for name, dtype in (("click", pl.Int8), ("explored", pl.Boolean)):
        if name in columns:
            columns[name] = columns[name].cast(dtype)
    return columns


@compile_inline
def compute_propensity(sale: np.record, slot_count: int, explore: float) -> float:
    """Return the probability that exploration showed the winner of `sale`; NaN unless explored."""
    return explore * min(1.0, slot_count / sale.bid_count) if sale.explored else np.nan


@compile_loop
def _find_candidates(
    source: _BidSource,
    bidder_indices: np.ndarray,
    start: int,
    stop: int,
    rates: SamplingRates,
    is_candidate: np.ndarray,
    candidates: np.ndarray,
) -> int:
    """List the requests that may have a sampled bid in `candidates`. Return their number.

    The loops have no branches, and all but the last vectorise.
    """
    first_bidder, last_bidder = _get_range(bidder_indices)
    uniforms = source.uniforms
    for i in range(INDEX(start), INDEX(stop)):
        is_candidate[i] = uniforms[i] < rates.losses
    for slot in range(len(source.winners)):
        winners = source.winners[slot]
        clicks = source.clicks[slot]
        for i in range(INDEX(start), INDEX(stop)):
            is_won = (winners[i] >= first_bidder) & (winners[i] <= last_bidder)
            is_candidate[i] |= is_won & ((uniforms[i] < rates.wins) | clicks[i])
    count = 0
    for i in range(INDEX(start), INDEX(stop)):
        candidates[INDEX(count)] = i
        count += is_candidate[i]
    return count


@compile_inline
def _get_range(indices: np.ndarray) -> tuple[int, int]:
    first = indices[0]
    for index in indices:
        first = min(first, index)
    return first, first + len(indices) - 1


@compile_inline
def _fill_lost_bid(
    bid: np.record, bidder: np.record, source: _BidSource, i: int, includes_pctr: bool
) -> None:
    signals = source.signals
    bid.index = i
    bid.sampling_uniform = source.uniforms[i]
    bid.time = source.times[i]
    bid.ad = get_ad_index(bidder, signals, i)
    bid.bid = bid.pctr = bid.click_value = bid.jitter = np.nan
    if bidder.score_row != NO_ROW:
        bid.bid = signals[bidder.score_row, i] / BILLION
        if includes_pctr:
            bid.pctr = signals[bidder.pctr_row, i]
            bid.click_value = signals[bidder.click_value_row, i]
        bid.jitter = 0.0 if bidder.jitter_row == NO_ROW else signals[bidder.jitter_row, i]
    bid.weight = source.weights[i] / MILLION
    bid.won = False
    bid.cost = 0.0
    bid.price = bid.position = bid.click = np.nan
    bid.conversion_time = bid.true_ctr = bid.propensity = np.nan


@compile_loop
def _collect_bids(
    source: _BidSource,
    candidates: np.ndarray,
    first_position: int,
    bidder_indices: np.ndarray,
    rates: SamplingRates,
    discloses_price: bool,
    includes_no_bids: bool,
    includes_pctr: bool,
    output: np.ndarray,
) -> tuple[int, int]:
    """Fill `output`. Return the position of the first unread candidate, and the number of bids."""
    bidders = source.bidder_states
    winners = source.winners
    slot_count = len(winners)
    first_bidder, last_bidder = _get_range(bidder_indices)
    count = 0
    for position in range(first_position, len(candidates)):
        if count >= _CHUNK_SIZE:
            return position, count
        i = candidates[position]
        uniform = source.uniforms[i]
        for slot in range(slot_count):
            if not first_bidder <= winners[slot, i] <= last_bidder:
                continue
            sale = source.sales[i, slot]
            if uniform < rates.wins or (sale.click and uniform < rates.clicks):
                bid = output[count]
                count += 1
                bidder = bidders[sale.bidder_index]
                _fill_lost_bid(bid, bidder, source, i, includes_pctr)
                if bidder.score_row != NO_ROW:
                    bid.click_value = source.signals[bidder.click_value_row, i]
                bid.explored = sale.explored
                bid.won = True
                bid.click = sale.click
                bid.price = sale.price / BILLION
                bid.position = source.positions[slot] / BILLION
                bid.cost = sale.cost / BILLION
                bid.true_ctr = sale.ctr
                bid.weight = sale.weight / MILLION
                bid.propensity = compute_propensity(sale, slot_count, source.explore)
                if sale.click:
                    bid.conversion_time = sale.conversion_time
        if uniform >= rates.losses:
            continue
        is_explored = False
        price_to_beat = np.nan
        if discloses_price or source.explore:
            last_sale = source.sales[i, slot_count - 1]
            is_explored = last_sale.explored
            if discloses_price and not is_explored:
                is_unsold = last_sale.bidder_index == UNSOLD
                price_to_beat = (source.reserves[i] if is_unsold else last_sale.score) / BILLION
        for bidder_index in bidder_indices:
            bidder = bidders[bidder_index]
            is_lost = includes_no_bids or source.signals[bidder.score_row, i] > 0
            for slot in range(slot_count):
                is_lost &= winners[slot, i] != bidder_index
            if is_lost:
                bid = output[count]
                count += 1
                _fill_lost_bid(bid, bidder, source, i, includes_pctr)
                bid.explored = is_explored
                bid.price = price_to_beat
    return len(candidates), count
