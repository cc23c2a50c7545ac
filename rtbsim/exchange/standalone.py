"""Runs a pricing rule on an array of scores, without traffic, models or budgets."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtbsim.auction import AuctionRules
from rtbsim.exchange.dtypes import UNSOLD
from rtbsim.exchange.engine import Engine
from rtbsim.traffic import Traffic
from rtbsim.traffic.block import BLOCK_SIZE, Block
from rtbsim.units import BILLION, MAX_AMOUNT, MAX_SCORE

_BATCH_SIZE = min(BLOCK_SIZE, int(MAX_AMOUNT / MAX_SCORE))  # so that no spend total can overflow


class Outcome(NamedTuple):
    """Arrays of auctions × slots.

    winner: the winning column of the scores, or -1 if the slot is unsold.
    price: the price in score units. payment: the payment for the impression.
    """

    winner: NDArray[np.int64]
    price: NDArray[np.float64]
    payment: NDArray[np.float64]


def clear_scores(rules: AuctionRules, scores: NDArray[np.float64], seed: int) -> Outcome:
    """Clear `scores`, auctions × bidders, by the `slots`, `reserve` and `pricing` of `rules`."""
    auction_count, bidder_count = scores.shape
    engine = Engine(AuctionRules(rules.slots, rules.reserve, rules.pricing), Traffic(), seed)
    engine.exchange_state["record_sales"] = True
    for column in range(bidder_count):
        bidder = engine.bidder_states[engine.add_bidder(str(column))]
        bidder["pctr_row"] = bidder["bid_row"] = engine.signals.allocate_row()
        bidder["active"] = True
    shape = (auction_count, len(rules.slots))
    outcome = Outcome(np.empty(shape, np.int64), np.empty(shape), np.empty(shape))
    for start in range(0, auction_count, _BATCH_SIZE):
        size = min(_BATCH_SIZE, auction_count - start)
        rows = slice(start, start + size)
        engine.signals.values[:bidder_count, :size] = scores[rows].T
        engine.load_block(Block(start, time=np.zeros(size), ctr=np.zeros(size)))
        engine.bidder_states["spend"][:bidder_count] = 0
        engine.period_budgets["spend"] = 0
        engine.clear(size)
        sales = engine.sales[:size]
        is_sold = sales["bidder_index"] != UNSOLD
        outcome.winner[rows] = np.where(is_sold, sales["bidder_index"], -1)
        outcome.price[rows] = np.where(is_sold, sales["price"], 0) / BILLION
        outcome.payment[rows] = np.where(is_sold, sales["cost"], 0) / BILLION
    return outcome
