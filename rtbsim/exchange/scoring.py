"""Converts bids to scores, one bidder at a time over a tile, so that the loops vectorise.

Each step takes a range of `columns`. For a bidder that targets few requests, the same steps run on
one column at a time, and the compiler removes their loops.
"""

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.jit import compile_inline, compile_subroutine
from rtbsim._core.numerics import (
    F32,
    U64,
    draw_from_quantiles,
    draw_uniform,
    exp32,
    predict_linear,
    prefetch,
    shift_odds,
    sigmoid32,
    unsigned_range,
)
from rtbsim.auction.rules import convert_click_reserve
from rtbsim.exchange.dtypes import (
    CAPPED,
    NO_ROW,
    NOT_EXCLUDED,
    NOT_TARGETED,
    OUT_OF_BUDGET,
    PCTR_FROM_ROW,
    PCTR_LOGISTIC,
    PCTR_TRUE_CTR,
    THROTTLED,
    TILE_SIZE,
    TILE_STRIDE,
    Arrivals,
    Ledger,
    State,
    Tile,
)
from rtbsim.exchange.ledger import compute_remaining_budget, compute_score_limit, is_strict
from rtbsim.exchange.ranking import add_to_shortlist, compute_index_mask
from rtbsim.exchange.targeting import is_request_targeted, list_targeted_columns
from rtbsim.exchange.user_response import get_cap_bit
from rtbsim.units import BILLION, MILLION

_PREFETCH_DISTANCE = 4

_convert_click_reserve = compile_inline(convert_click_reserve)


@compile_inline
def find_maximum(values: NDArray[np.float64], offset: np.uint64, columns: range) -> float:
    """Return the maximum of 0 and `values[offset + column]` over `columns`."""
    # Positive floats sort as their bits do, and a maximum of integers vectorises.
    bits = np.int64(0)
    for column in columns:
        bits = max(bits, np.float64(values[offset + column]).view(np.int64))
    return np.int64(bits).view(np.float64)


@compile_inline
def _predict_pctr(
    state: State, default_ctr: NDArray[np.float64], bidder_index: int, columns: range
) -> None:
    bidder = state.ledger.bidder_states[bidder_index]
    bids = state.tile.bids[bidder_index]
    is_logistic = bidder.pctr_source == PCTR_LOGISTIC
    models = state.coefficients if is_logistic else state.audience.ad_effects
    coefficients = models[bidder_index if is_logistic else bidder.ad]
    predict_linear(coefficients, state.tile.dense, U64(0), columns, bids.pctr)
    if is_logistic:
        for column in columns:
            bids.pctr[column] = sigmoid32(bids.pctr[column])
    else:
        tile_start = U64(state.tile.requests[0].start)
        has_effect = bidder.ad != 0
        for column in columns:
            ctr = default_ctr[tile_start + column]
            shifted_ctr = shift_odds(ctr, bids.pctr[column])
            bids.true_ctr[column] = shifted_ctr if has_effect else ctr


@compile_subroutine
def _compute_scores_from_values(
    bidder: np.record,
    bids: np.record,
    signals: NDArray[np.float64],
    tile_start: np.uint64,
    columns: range,
) -> None:
    """Set score = click value × multiplier × bid × weight, rounded as for a constant value."""
    multiplier = bidder.multiplier
    value_row = U64(bidder.value_row)
    bid_row = U64(bidder.bid_row)
    weight_row = U64(bidder.weight_row)
    is_weighted = bidder.is_weighted
    for column in columns:
        index = tile_start + column
        weight = signals[weight_row, index] if is_weighted else 1.0
        scale = signals[value_row, index] * multiplier * BILLION
        bids.score[column] = np.rint(signals[bid_row, index] * weight * scale)


@compile_inline
def _compute_scores(
    bidder: np.record, bids: np.record, signals: NDArray[np.float64], start: int, columns: range
) -> None:
    """Set score = scale × bid × weight, rounded to billionths."""
    scale = bidder.scale * BILLION
    tile_start = U64(start)
    bid_row = U64(bidder.bid_row)
    bids_pctr = bidder.bid_row == bidder.pctr_row
    if bids_pctr and bidder.pctr_source == PCTR_LOGISTIC:
        for column in columns:
            bids.score[column] = np.rint(bids.pctr[column] * scale)
    elif bids_pctr and bidder.pctr_source == PCTR_TRUE_CTR:
        for column in columns:
            bids.score[column] = np.rint(bids.true_ctr[column] * scale)
    elif bidder.value_row != NO_ROW and bidder.is_truthful:
        _compute_scores_from_values(bidder, bids, signals, tile_start, columns)
    elif bidder.is_weighted:
        weight_row = U64(bidder.weight_row)
        for column in columns:
            bid = signals[bid_row, tile_start + column]
            bids.score[column] = np.rint(bid * signals[weight_row, tile_start + column] * scale)
    else:
        for column in columns:
            bids.score[column] = np.rint(signals[bid_row, tile_start + column] * scale)


@compile_inline
def _apply_jitter(state: State, bidder_index: int, columns: range) -> None:
    """Multiply `jitter_share` of the scores by a log-normal factor, and record its logarithm."""
    bidder = state.ledger.bidder_states[bidder_index]
    scores = state.tile.bids[bidder_index].score
    requests = state.tile.requests[0]
    log_factors = state.signals[bidder.jitter_row, requests.start :]
    for column in columns:
        log_factors[column] = 0.0
    if not bidder.jitter_share:
        return
    for column in columns:
        counter = 2 * (requests.first_id + np.int64(column))
        if draw_uniform(bidder.jitter_key, counter) < bidder.jitter_share:
            quantiles = state.audience.normal_quantiles
            normal = draw_from_quantiles(quantiles, bidder.jitter_key, counter + 1)
            log_factors[column] = bidder.jitter_shift + bidder.jitter_spread * normal
            scores[column] = np.rint(scores[column] * exp32(F32(log_factors[column])))


@compile_inline
def _exclude_bid(bids: np.record, column: int, is_excluded: bool, reason: np.uint8) -> None:
    bids.score[column] = 0.0 if is_excluded else bids.score[column]
    bids.exclusion_reason[column] = reason if is_excluded else bids.exclusion_reason[column]


@compile_inline
def _apply_throttle_and_cap(
    tile: Tile, bidder: np.record, bids: np.record, signals: NDArray[np.float64], columns: range
) -> None:
    first_id = tile.requests[0].first_id
    key = bidder.throttle_key
    if bidder.throttle_row != NO_ROW or bidder.throttle < 1.0:
        bids.reason_bits |= 1 << THROTTLED
        throttle = bidder.throttle
        row_index = bidder.throttle_row
        tile_start = U64(tile.requests[0].start)
        for column in columns:
            if row_index != NO_ROW:
                throttle = signals[U64(row_index), tile_start + column]
            is_throttled = draw_uniform(key, first_id + np.int64(column)) >= throttle
            _exclude_bid(bids, column, is_throttled, THROTTLED)
    if bidder.cap:
        bids.reason_bits |= 1 << CAPPED
        word_index = U64(bidder.cap_index >> 6)
        cap_bit = get_cap_bit(bidder)
        for column in columns:
            is_capped = (tile.capped_bits[word_index, column] & cap_bit) != 0
            _exclude_bid(bids, column, is_capped, CAPPED)


@compile_inline
def compute_click_reserve_score(
    bidder: np.record, signals: NDArray[np.float64], click_reserve: float, request_index: np.uint64
) -> float:
    """Return the minimum score that `click_reserve` requires of the bidder on one request."""
    quality = signals[U64(bidder.quality_row), request_index]
    weight = signals[U64(bidder.weight_row), request_index]
    return np.rint(_convert_click_reserve(click_reserve, quality, weight, bidder.per_click))


@compile_subroutine
def _apply_click_reserve(
    bidder: np.record,
    bids: np.record,
    signals: NDArray[np.float64],
    click_reserve: float,
    tile_start: np.uint64,
    columns: range,
) -> None:
    for column in columns:
        score = abs(bids.score[column])
        minimum = compute_click_reserve_score(bidder, signals, click_reserve, tile_start + column)
        bids.score[column] = score if score >= minimum else -score


@compile_subroutine
def _limit_scores(
    bids: np.record,
    times: NDArray[np.float64],
    tile_start: np.uint64,
    score_limit: float,
    start_time: float,
    columns: range,
) -> bool:
    reduced_count = 0
    for column in columns:
        is_enforced = times[tile_start + column] >= start_time
        is_reduced = (abs(bids.score[column]) > score_limit) & is_enforced
        bids.score[column] = score_limit if is_reduced else bids.score[column]
        is_limited = is_reduced | ((score_limit == 0) & is_enforced)
        reason = np.uint8(OUT_OF_BUDGET * is_limited)
        bids.exclusion_reason[column] = max(bids.exclusion_reason[column], reason)
        reduced_count += is_reduced
    bids.reason_bits |= 1 << OUT_OF_BUDGET
    return reduced_count > 0


@compile_inline
def apply_limits(
    ledger: Ledger,
    tile: Tile,
    signals: NDArray[np.float64],
    times: NDArray[np.float64],
    bidder_index: int,
    columns: range,
) -> bool:
    """Limit the scores to what the budget can pay, and then apply the click reserve.

    Returns whether the budget reduced any score.
    """
    bidder = ledger.bidder_states[bidder_index]
    bids = tile.bids[bidder_index]
    tile_start = U64(tile.requests[0].start)
    score_limit, start_time = compute_score_limit(ledger, bidder)
    is_reduced = False
    if score_limit <= bids.max_score:
        is_reduced = _limit_scores(bids, times, tile_start, score_limit, start_time, columns)
    click_reserve = ledger.exchange_state[0].click_reserve
    if click_reserve:
        _apply_click_reserve(bidder, bids, signals, click_reserve, tile_start, columns)
    return is_reduced


@compile_inline
def _score_columns(
    state: State,
    arrivals: Arrivals,
    bidder_index: int,
    is_exhausted: bool,
    is_dense: bool,
    index_mask: int,
    columns: range,
) -> None:
    """Run every step, from prediction to the shortlist, for one active bidder."""
    tile = state.tile
    bidder = state.ledger.bidder_states[bidder_index]
    bids = tile.bids[bidder_index]
    tile_start = tile.requests[0].start
    initial_reason = OUT_OF_BUDGET if is_exhausted else NOT_EXCLUDED
    for column in columns:
        bids.exclusion_reason[column] = initial_reason
    if is_exhausted:
        for column in columns:
            bids.score[column] = 0.0
    else:
        if bidder.pctr_source != PCTR_FROM_ROW:
            _predict_pctr(state, arrivals.ctr, bidder_index, columns)
        elif is_dense:  # the rows of a block do not fit in the cache
            for later_index in range(tile_start + TILE_SIZE, tile_start + 2 * TILE_SIZE, 8):
                prefetch(state.signals, (bidder.bid_row, later_index))
        _compute_scores(bidder, bids, state.signals, tile_start, columns)
    if is_dense and bidder.jitter_row != NO_ROW:
        _apply_jitter(state, bidder_index, columns)
    _apply_throttle_and_cap(tile, bidder, bids, state.signals, columns)
    row_index = bidder.targeting_row
    if is_dense and row_index != NO_ROW:
        bids.reason_bits |= 1 << NOT_TARGETED
        for column in columns:
            request_index = U64(tile_start) + column
            is_targeted = is_request_targeted(state.targeting_masks, row_index, request_index)
            _exclude_bid(bids, column, not is_targeted, NOT_TARGETED)
    if not is_exhausted:
        bids.max_score = max(bids.max_score, find_maximum(bids.score, U64(0), columns))
        apply_limits(state.ledger, tile, state.signals, arrivals.time, bidder_index, columns)
        add_to_shortlist(tile, bidder_index, index_mask, columns)


@compile_inline
def _select_columns(
    bidder: np.record, bids: np.record, requests: np.record, masks: NDArray[np.uint64]
) -> None:
    """Choose between dense and sparse scoring. Jitter is recorded for every request: dense."""
    count = -1
    if not bidder.active:
        count = 0
    elif bidder.targeting_row != NO_ROW and bidder.jitter_row == NO_ROW:
        count = list_targeted_columns(
            masks, bidder.targeting_row, requests.start, requests.size, bids.sparse_columns
        )
    if bids.is_dense and count >= 0:
        for column in range(TILE_SIZE):
            bids.score[column] = 0.0
    bids.is_dense = count < 0
    bids.sparse_count = count


@compile_inline
def prefetch_sparse_bids(all_bids: NDArray[np.record], bidder_index: int) -> None:
    """Prefetch the bids of a bidder after `bidder_index`, which are scattered over its rows."""
    last_index = len(all_bids) - 1
    prefetch(all_bids[min(bidder_index + 3 * _PREFETCH_DISTANCE, last_index)].sparse_columns, (0,))
    bids = all_bids[min(bidder_index + _PREFETCH_DISTANCE, last_index)]
    for i in range(bids.sparse_count):
        index = (bids.sparse_columns[i],)
        prefetch(bids.score, index)
        prefetch(bids.pctr, index)
        prefetch(bids.exclusion_reason, index)


@compile_subroutine
def score_tile(state: State, arrivals: Arrivals, columns: range) -> None:
    """Score and shortlist every bidder's bids on all `columns` of the tile."""
    ledger = state.ledger
    tile = state.tile
    requests = tile.requests[0]
    tile_start = U64(requests.start)
    for word_index in range(len(tile.capped_bits)):
        for column in columns:
            user = arrivals.user[tile_start + column]
            tile.capped_bits[word_index, column] = state.audience.capped_bits[word_index, user]
    for feature_index in range(len(tile.dense)):
        for column in columns:
            tile.dense[feature_index, column] = arrivals.dense[feature_index, tile_start + column]
    for offset in range(0, len(tile.shortlist), TILE_STRIDE):
        for column in columns:
            tile.shortlist[U64(offset) + column] = 0
    bidder_count = len(ledger.bidder_states)
    masks = state.targeting_masks
    for bidder_index in range(bidder_count):
        later_index = min(bidder_index + 4 * _PREFETCH_DISTANCE, bidder_count - 1)
        prefetch(masks, (ledger.bidder_states[later_index].targeting_row, requests.start >> 6))
        prefetch(tile.bids[later_index].sparse_columns, (0,))
        _select_columns(
            ledger.bidder_states[bidder_index], tile.bids[bidder_index], requests, masks
        )
    index_mask = compute_index_mask(bidder_count)
    for bidder_index in range(bidder_count):
        prefetch_sparse_bids(tile.bids, bidder_index)
        bidder = ledger.bidder_states[bidder_index]
        bids = tile.bids[bidder_index]
        remaining = compute_remaining_budget(ledger, bidder, bidder.period_budget_index)
        is_exhausted = is_strict(bidder) and remaining == 0
        bids.reason_bits = np.int64(is_exhausted) << OUT_OF_BUDGET
        bids.max_score = 0.0
        # `np.bool_` keeps numba from compiling the function once for each literal.
        if bids.is_dense:
            _score_columns(
                state, arrivals, bidder_index, is_exhausted, np.bool_(True), index_mask, columns
            )
        for i in range(bids.sparse_count):
            sparse_column = np.int64(bids.sparse_columns[i])
            single = unsigned_range(sparse_column, sparse_column + 1)
            _score_columns(
                state, arrivals, bidder_index, is_exhausted, np.bool_(False), index_mask, single
            )
        bids.budget_may_bind = remaining <= bids.max_score * (requests.total_weight / MILLION + 2)
