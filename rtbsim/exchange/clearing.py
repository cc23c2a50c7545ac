"""The kernel that clears a batch of requests, with the outcome of clearing them one by one.

For each tile it scores and shortlists every bid, ranks and prices every request, settles the
requests in order, and counts the bids. All steps but settlement vectorise across requests.
Settlement can only reduce later scores, through a budget or a frequency cap. `Tile.bids` is then
corrected at once, and each request whose ranking that affects is ranked and priced again.
"""

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.jit import compile_inline, compile_loop, compile_subroutine
from rtbsim._core.numerics import INDEX, U64, draw_uniform, prefetch, unsigned_range
from rtbsim.exchange import ranking, scoring
from rtbsim.exchange.dtypes import (
    CAPPED,
    OUTSIDE,
    SCORE_LIMIT,
    SCORE_TOO_HIGH,
    TILE_SIZE,
    UNSOLD,
    Arrivals,
    Audience,
    Ledger,
    State,
    Tile,
)
from rtbsim.exchange.ledger import deliver_feedback, is_feedback_due, set_error
from rtbsim.exchange.loss_reasons import count_tile
from rtbsim.exchange.pricing import set_prices
from rtbsim.exchange.settlement import get_ad_index, settle_outside_win, settle_win
from rtbsim.exchange.user_response import get_impression_id

_PREFETCH_DISTANCE = 8


@compile_subroutine
def _initialize_tile(
    exchange: np.record, tile: Tile, arrivals: Arrivals, tile_start: int, tile_size: int
) -> None:
    """Set the tile's bounds, weight and reserves, and draw its exploration and click uniforms."""
    requests = tile.requests[0]
    first_id = arrivals.start + tile_start
    reserve = exchange.reserve
    total_weight = 0
    for column in range(tile_size):
        request_index = U64(tile_start + column)
        requests.is_exploration[column] = False
        requests.needs_exact_ranking[column] = False
        requests.reserve[column] = max(arrivals.floor[request_index], reserve)
        requests.min_winning_score[column] = max(requests.reserve[column], 1.0)
        total_weight += arrivals.weight[request_index]
    requests.start = tile_start
    requests.size = tile_size
    requests.first_id = first_id
    requests.total_weight = total_weight
    requests.has_reduced_scores = False
    for column in range(tile_size if exchange.explore else 0):
        if draw_uniform(exchange.explore_key, first_id + column) < exchange.explore:
            requests.is_exploration[column] = True
            requests.needs_exact_ranking[column] = True
            requests.min_winning_score[column] = 1.0
    click_key = exchange.click_key
    for slot in range(len(tile.ranked_bids) - 1):
        for column in range(tile_size):
            impression_id = get_impression_id(first_id + column, slot)
            tile.ranked_bids[slot].click_uniform[column] = draw_uniform(click_key, impression_id)


@compile_subroutine
def _rank_and_price(
    ledger: Ledger,
    tile: Tile,
    signals: NDArray[np.float64],
    outside: NDArray[np.float64],
    columns: range,
) -> None:
    exchange = ledger.exchange_state[0]
    requests = tile.requests[0]
    tile_start = U64(requests.start)
    ranking.read_shortlist(tile, ranking.compute_index_mask(len(ledger.bidder_states)), columns)
    for column in columns:
        if requests.needs_exact_ranking[column]:
            ranking.rank_exactly(tile, ledger.bidder_states, column)
    if scoring.find_maximum(outside, tile_start, columns) > 0:
        ranking.insert_outside_bids(tile, outside, exchange.win_ties, columns)
    for slot in range(len(tile.ranked_bids) - 1):
        for column in columns:
            requests.effective_reserve[column] = requests.reserve[column]
        if exchange.click_reserve:
            for column in columns:
                bidder_index = tile.ranked_bids[slot].bidder_index[column]
                if bidder_index >= 0:
                    bidder = ledger.bidder_states[bidder_index]
                    minimum = scoring.compute_click_reserve_score(
                        bidder, signals, exchange.click_reserve, tile_start + column
                    )
                    requests.effective_reserve[column] = max(requests.reserve[column], minimum)
        set_prices(ledger, tile, slot, columns)


@compile_subroutine
def _reapply_limits(
    ledger: Ledger,
    tile: Tile,
    signals: NDArray[np.float64],
    times: NDArray[np.float64],
    bidder_index: int,
    first_column: int,
) -> None:
    """Limit the bidder's scores, from `first_column` to the end of the tile, to its budget."""
    requests = tile.requests[0]
    columns = unsigned_range(first_column, requests.size)
    if scoring.apply_limits(ledger, tile, signals, times, bidder_index, columns):
        requests.has_reduced_scores = True


@compile_inline
def _apply_new_caps(
    bidder_states: NDArray[np.record], audience: Audience, tile: Tile, user: int, column: int
) -> bool:
    """Withhold the bids of bidders that reached their cap for `user` since the tile was scored."""
    has_changed = False
    for word_index in range(len(tile.capped_bits)):
        current_bits = audience.capped_bits[word_index, user]
        has_changed |= tile.capped_bits[word_index, column] != current_bits
    if has_changed:
        for bidder_index in range(len(bidder_states)):
            bidder = bidder_states[bidder_index]
            bids = tile.bids[bidder_index]
            if bidder.cap and audience.impression_counts[bidder.cap_index, user] >= bidder.cap:
                bids.score[column] = 0.0
                bids.exclusion_reason[column] = max(bids.exclusion_reason[column], CAPPED)
    return has_changed


@compile_inline
def _prefetch_user(state: State, user: int, request_index: int, column: int) -> None:
    """Prefetch a later user's history with the likely winners, which would miss the cache."""
    for slot in range(len(state.tile.ranked_bids) - 1):
        bidder_index = max(0, state.tile.ranked_bids[slot].bidder_index[column])
        bidder = state.ledger.bidder_states[bidder_index]
        if bidder.cap:
            prefetch(state.audience.impression_counts, (bidder.cap_index, user))
        if state.ledger.exchange_state[0].fatigue:
            ad_index = get_ad_index(bidder, state.signals, request_index)
            prefetch(state.audience.fatigue_expiry_times, (ad_index, user))


@compile_inline
def _count_eligible_bids(bids: NDArray[np.record], column: int) -> int:
    count = 0
    for bidder_index in range(len(bids)):
        count += bids[bidder_index].score[column] > 0.0
    return count


@compile_subroutine
def _settle_auctions(state: State, arrivals: Arrivals, first_column: int) -> int:
    """Settle from `first_column` on. Return the first column with a stale ranking, or -1."""
    ledger = state.ledger
    tile = state.tile
    times = arrivals.time
    exchange = ledger.exchange_state[0]
    requests = tile.requests[0]
    tile_start = requests.start
    tile_size = requests.size
    bidder_count = len(ledger.bidder_states)
    slot_count = len(tile.ranked_bids) - 1
    record_sales = exchange.record_sales
    tracks_users = bidder_count > 0 and (len(tile.capped_bits) > 0 or exchange.fatigue > 0)
    for i in range(first_column, tile_size):
        column = INDEX(i)
        request_index = INDEX(tile_start + i)
        now = times[request_index]
        if is_feedback_due(ledger, now) and deliver_feedback(ledger, now):
            for index in range(bidder_count):
                _reapply_limits(ledger, tile, state.signals, times, index, i)
        may_be_stale = requests.has_reduced_scores
        if tracks_users:
            if i + _PREFETCH_DISTANCE < tile_size:
                later_index = INDEX(request_index + _PREFETCH_DISTANCE)
                later_column = INDEX(column + _PREFETCH_DISTANCE)
                _prefetch_user(state, arrivals.user[later_index], later_index, later_column)
            user = arrivals.user[request_index]
            may_be_stale |= _apply_new_caps(
                ledger.bidder_states, state.audience, tile, user, column
            )
        if may_be_stale and ranking.is_ranking_stale(tile, column):
            return i
        for slot in range(slot_count):
            ranked = tile.ranked_bids[slot]
            sale = state.sales[request_index if record_sales else INDEX(0), slot]
            bidder_index = np.int64(ranked.bidder_index[column])
            score = ranked.score[column]
            is_sold = score >= requests.min_winning_score[column]
            sale.bidder_index = bidder_index if is_sold else UNSOLD
            if record_sales:
                sale.score = score
                sale.price = ranked.price[column]
                sale.explored = requests.is_exploration[column]
                if sale.explored:
                    sale.bid_count = _count_eligible_bids(tile.bids, column)
            if score > SCORE_LIMIT:
                set_error(exchange, SCORE_TOO_HIGH, bidder_index)
            elif sale.bidder_index == OUTSIDE:
                weight = arrivals.weight[request_index]
                settle_outside_win(exchange, ranked, column, ledger.positions[slot], weight, sale)
            elif is_sold and settle_win(state, arrivals, request_index, column, slot, sale):
                _reapply_limits(ledger, tile, state.signals, times, bidder_index, i + 1)
            if exchange.error_code:
                exchange.error_request_index = request_index
                return -1
        if record_sales:
            state.runner_up[request_index] = tile.ranked_bids[slot_count].score[column]
            state.reserves[request_index] = requests.reserve[column]
    return -1


@compile_loop
def clear_requests(state: State, arrivals: Arrivals, start: int, stop: int) -> None:
    """Clear requests `start` to `stop` of a block, or until `error_code` is set."""
    exchange = state.ledger.exchange_state[0]
    for tile_start in range(start, stop, TILE_SIZE):
        tile_size = min(TILE_SIZE, stop - tile_start)
        first_column = np.int64(0)
        columns = unsigned_range(first_column, tile_size)
        _initialize_tile(exchange, state.tile, arrivals, tile_start, tile_size)
        scoring.score_tile(state, arrivals, columns)
        unranked_columns = columns
        while True:
            _rank_and_price(
                state.ledger, state.tile, state.signals, arrivals.outside, unranked_columns
            )
            first_column = _settle_auctions(state, arrivals, first_column)
            if first_column < 0:
                break
            state.tile.requests[0].needs_exact_ranking[first_column] = True
            unranked_columns = unsigned_range(first_column, first_column + 1)
        if exchange.error_code:
            return
        count_tile(state, arrivals.weight, columns)
