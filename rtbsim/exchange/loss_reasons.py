"""Counts a settled tile's bids, and each bidder's losses by reason."""

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.jit import compile_inline, compile_subroutine
from rtbsim._core.numerics import U64, unsigned_range
from rtbsim.exchange.dtypes import CAPPED, NO_ROW, NOT_TARGETED, OUT_OF_BUDGET, THROTTLED, State
from rtbsim.exchange.scoring import prefetch_sparse_bids


@compile_inline
def _sum_excluded_weight(
    bids: np.record, reason: np.uint8, weights: NDArray[np.int64], columns: range
) -> int:
    total = 0
    if bids.reason_bits >> reason & 1:
        for column in columns:
            total += weights[column] * (bids.exclusion_reason[column] == reason)
    return total


@compile_inline
def _count_bids(
    stats: np.record,
    bids: np.record,
    requests: np.record,
    weights: NDArray[np.int64],
    columns: range,
) -> None:
    """Add `columns` to `stats`. Settlement has subtracted the wins from `outbid` already."""
    if bids.reason_bits:
        stats.out_of_budget += _sum_excluded_weight(bids, OUT_OF_BUDGET, weights, columns)
        stats.throttled += _sum_excluded_weight(bids, THROTTLED, weights, columns)
        stats.capped += _sum_excluded_weight(bids, CAPPED, weights, columns)
        stats.not_targeted += _sum_excluded_weight(bids, NOT_TARGETED, weights, columns)
    if not bids.max_score:
        return
    min_scores = requests.min_winning_score
    bid_weight = 0
    eligible_weight = 0
    for column in columns:
        bid_weight += weights[column] * (bids.score[column] != 0.0)
        eligible_weight += weights[column] * (bids.score[column] >= min_scores[column])
    stats.bids += bid_weight
    if bids.reason_bits >> OUT_OF_BUDGET & 1:  # a bid that the budget reduced is counted above
        for column in columns:
            weight = weights[column] * (bids.exclusion_reason[column] == OUT_OF_BUDGET)
            bid_weight -= weight * (bids.score[column] != 0.0)
            eligible_weight -= weight * (bids.score[column] >= min_scores[column])
    stats.outbid += eligible_weight
    stats.below_reserve += bid_weight - eligible_weight


@compile_inline
def _record_scores(
    bidder: np.record, bids: np.record, signals: NDArray[np.float64], start: int, columns: range
) -> None:
    score_row = U64(bidder.score_row)
    click_value_row = U64(bidder.click_value_row)
    click_value = bidder.value * bidder.multiplier
    for column in columns:
        signals[score_row, U64(start) + column] = np.abs(bids.score[column])
        signals[click_value_row, U64(start) + column] = click_value
    if bidder.value_row != NO_ROW:
        value_row = U64(bidder.value_row)
        multiplier = bidder.multiplier
        for column in columns:
            index = U64(start) + column
            signals[click_value_row, index] = signals[value_row, index] * multiplier


@compile_subroutine
def count_tile(state: State, block_weights: NDArray[np.int64], columns: range) -> None:
    """Add the tile to each bidder's totals, record the scores of those that have a `score_row`,
    and reset sparse scores to 0."""
    ledger = state.ledger
    requests = state.tile.requests[0]
    weights = block_weights[requests.start :]
    ledger.exchange_state[0].requests += requests.total_weight
    for bidder_index in range(len(ledger.bidder_states)):
        bidder = ledger.bidder_states[bidder_index]
        bids = state.tile.bids[bidder_index]
        stats = ledger.bidder_stats[bidder_index]
        stats.requests += requests.total_weight
        if bidder.score_row != NO_ROW:
            _record_scores(bidder, bids, state.signals, requests.start, columns)
        if bids.is_dense:
            _count_bids(stats, bids, requests, weights, columns)
            continue
        prefetch_sparse_bids(state.tile.bids, bidder_index)
        stats.not_targeted += requests.total_weight
        for i in range(bids.sparse_count):
            column = np.int64(bids.sparse_columns[i])
            _count_bids(stats, bids, requests, weights, unsigned_range(column, column + 1))
            stats.not_targeted -= weights[column]
            bids.score[column] = 0.0
