"""Ranks a tile's bids.

A shortlist of single-precision keys is built across requests, without branches. A request whose
shortlist holds a near-tie, or a score that has since been reduced, is ranked exactly instead.
Either way the result is `Tile.ranked_bids`: the winner of each slot, and the runner-up.
"""

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.jit import compile_inline
from rtbsim._core.numerics import F32, INDEX, U64, hash_counter, select_value
from rtbsim.exchange.dtypes import OUTSIDE, RANKS_PER_PASS, TILE_STRIDE, UNSOLD, Tile

I32 = np.int32


@compile_inline
def compute_index_mask(bidder_count: int) -> int:
    """Return the mask of the low bits of a shortlist key, which hold the bidder index."""
    mask = 1
    while mask < bidder_count:
        mask = 2 * mask + 1
    return mask


@compile_inline
def add_to_shortlist(tile: Tile, bidder_index: int, index_mask: int, columns: range) -> None:
    """Insert the bidder's scores. A key is the bits of a score, with its low bits replaced."""
    scores = tile.bids[bidder_index].score
    pending_keys = tile.requests[0].pending_key
    shortlist = tile.shortlist
    score_mask = I32(~index_mask)
    index_bits = I32(bidder_index)
    for column in columns:
        pending_keys[column] = (F32(scores[column]).view(I32) & score_mask) | index_bits
    for offset in range(0, len(shortlist), RANKS_PER_PASS * TILE_STRIDE):
        for column in columns:
            pending_key = pending_keys[column]
            for rank in range(RANKS_PER_PASS):
                index = U64(offset) + U64(rank * TILE_STRIDE) + column
                ranked_key = shortlist[index]
                shortlist[index] = max(ranked_key, pending_key)
                pending_key = min(ranked_key, pending_key)
            pending_keys[column] = pending_key


@compile_inline
def read_shortlist(tile: Tile, index_mask: int, columns: range) -> None:
    """Fill `ranked_bids` from the shortlist, and set `needs_exact_ranking` at each near-tie."""
    needs_exact_ranking = tile.requests[0].needs_exact_ranking
    mask = I32(index_mask)
    for rank in range(len(tile.ranked_bids)):
        ranked = tile.ranked_bids[rank]
        offset = U64(rank * TILE_STRIDE)
        for column in columns:
            key = tile.shortlist[offset + column]
            next_key = tile.shortlist[offset + U64(TILE_STRIDE) + column]
            needs_exact_ranking[column] |= (key > mask) & (I32(key ^ next_key) <= mask)
            ranked.bidder_index[column] = key & mask if key > mask else UNSOLD
        for column in columns:
            bidder_index = ranked.bidder_index[column]
            ranked.score[column] = (
                tile.bids[INDEX(bidder_index)].score[column] if bidder_index >= 0 else 0.0
            )


@compile_inline
def rank_exactly(tile: Tile, bidder_states: NDArray[np.record], column: int) -> None:
    """Rank one request by score, and ties by a hash of the request and the bidder's name.

    On an exploration request all bids count as tied.
    """
    ranked_bids = tile.ranked_bids
    last_rank = len(ranked_bids) - 1
    is_exploration = tile.requests[0].is_exploration[column]
    request_id = tile.requests[0].first_id + np.int64(column)
    for rank in range(len(ranked_bids)):
        ranked_bids[rank].bidder_index[column] = UNSOLD
        ranked_bids[rank].score[column] = 0.0
    for bidder_index in range(len(bidder_states)):
        score = tile.bids[bidder_index].score[column]
        rank = last_rank
        while rank >= 0 and score > 0.0:
            rival_index = ranked_bids[rank].bidder_index[column]
            rival_score = ranked_bids[rank].score[column]
            if rival_index != UNSOLD and (is_exploration or score == rival_score):
                own_hash = hash_counter(bidder_states[bidder_index].tie_break_key, request_id)
                rival_hash = hash_counter(bidder_states[rival_index].tie_break_key, request_id)
                outranks = own_hash > rival_hash
            else:
                outranks = score > rival_score
            if not outranks:
                break
            if rank < last_rank:
                ranked_bids[rank + 1].bidder_index[column] = rival_index
                ranked_bids[rank + 1].score[column] = rival_score
            ranked_bids[rank].bidder_index[column] = bidder_index
            ranked_bids[rank].score[column] = score
            rank -= 1


@compile_inline
def is_ranking_stale(tile: Tile, column: int) -> bool:
    """Return whether a ranked bid's score has changed. Scores only fall, so no other matters."""
    is_stale = False
    for rank in range(len(tile.ranked_bids)):
        ranked = tile.ranked_bids[rank]
        bidder_index = ranked.bidder_index[column]
        if bidder_index >= 0:
            is_stale |= tile.bids[INDEX(bidder_index)].score[column] != ranked.score[column]
    return is_stale


@compile_inline
def insert_outside_bids(
    tile: Tile, outside: NDArray[np.float64], win_ties: bool, columns: range
) -> None:
    """Insert the block's `outside` scores into `ranked_bids`. They win a tie unless `win_ties`."""
    requests = tile.requests[0]
    tile_start = U64(requests.start)
    tie_margin = 0.5 * win_ties
    for column in columns:
        is_auctioned = requests.is_exploration[column] == 0
        requests.pending_score[column] = outside[tile_start + column] * is_auctioned
        requests.pending_key[column] = OUTSIDE
    for rank in range(len(tile.ranked_bids)):
        ranked = tile.ranked_bids[rank]
        for column in columns:
            score = requests.pending_score[column]
            bidder_index = requests.pending_key[column]
            rival_score = ranked.score[column]
            rival_index = ranked.bidder_index[column]
            # A displaced bid displaces every bid below it.
            is_displaced = bidder_index != OUTSIDE
            outranks = is_displaced | ((score - tie_margin >= rival_score) & (score > 0))
            ranked.score[column] = select_value(outranks, score, rival_score)
            ranked.bidder_index[column] = select_value(outranks, bidder_index, rival_index)
            requests.pending_score[column] = select_value(outranks, rival_score, score)
            requests.pending_key[column] = select_value(outranks, rival_index, bidder_index)
