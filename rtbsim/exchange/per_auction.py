"""Clears one request at a time, for bidders whose bid depends on the previous auction."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np
from numba.core.typing import Signature
from numpy.typing import NDArray

from rtbsim._core.jit import Kernel, compile_kernel
from rtbsim.exchange.clearing import clear_requests
from rtbsim.exchange.dtypes import INVALID_BID, NO_ROW, Arrivals, State
from rtbsim.exchange.targeting import is_request_targeted
from rtbsim.units import BILLION, MILLION


class Auction(NamedTuple):
    """The input of a per-auction rule."""

    time: float
    time_left: float  # until the budget's period, or else the flight, ends
    pctr: float
    value: float  # of a click; a pacer's multiplier is applied to the rule's bid afterwards
    floor: float
    random: float
    budget: float  # for the period or flight; infinite without one
    remaining: float
    seen: float  # requests so far in the period or flight
    last_won: bool
    last_cost: float  # billed since the rule was last called
    is_targeted: bool = True  # False if targeting excludes the request, so the bid is discarded


type Rule = Callable[[NDArray[np.float64], Auction], float]


@compile_kernel
def clear_per_auction(
    state: State,
    arrivals: Arrivals,
    start: int,
    stop: int,
    records: NDArray[np.record],
    rules: Sequence[Rule],
    rule_states: Sequence[NDArray[np.float64]],
) -> None:
    """Run `clear_requests` on each request in turn, after calling every rule for its bid.

    records: a `PER_AUCTION_STATE` for each of `rules`.

    It also runs as plain Python, where a record's fields are not attributes.
    """
    ledger = state.ledger
    signals = state.signals
    exchange = ledger.exchange_state[0]
    for i in range(start, stop):
        for rule_index in range(len(records)):
            record = records[rule_index]
            bidder = ledger.bidder_states[record["bidder_index"]]
            stats = ledger.bidder_stats[record["bidder_index"]]
            if not bidder["active"]:
                continue
            time = arrivals.time[i]
            spend = bidder["spend"]
            value_row = bidder["value_row"]
            is_targeted = bidder["targeting_row"] == NO_ROW or is_request_targeted(
                state.targeting_masks, bidder["targeting_row"], np.uint64(i)
            )
            auction = Auction(
                time,
                record["end"] - time,
                signals[bidder["bid_ctr_row"], i],
                bidder["value"] if value_row == NO_ROW else signals[value_row, i],
                arrivals.floor[i] / BILLION,
                signals[record["random_row"], i],
                record["budget"],
                max(0.0, record["budget"] - (spend - record["first_spend"]) / BILLION),
                (stats["requests"] - record["first_request"]) / MILLION,
                stats["impressions"] > record["impressions"],
                (spend - record["spend"]) / BILLION,
                is_targeted,
            )
            record["spend"] = spend
            record["impressions"] = stats["impressions"]
            # Set before the call, so that an exception from the rule is attributed too.
            exchange["error_bidder_index"] = record["bidder_index"]
            exchange["error_request_index"] = i
            bid = rules[rule_index](rule_states[rule_index], auction)
            signals[bidder["bid_row"], i] = bid
            if not 0.0 <= bid < math.inf:
                exchange["error_code"] = INVALID_BID
                return
        clear_requests(state, arrivals, i, i + 1)
        if exchange["error_code"]:
            return


def get_rule_signature() -> Signature:
    """Return the numba signature of `rule(state, auction)`."""
    example = Auction._make([*[0.0] * 9, False, 0.0, True])
    return numba.float64(numba.float64[::1], numba.typeof(example))


def create_rule_list(compiled_rules: Sequence[Kernel]) -> Sequence[Rule]:
    """Return the rules as first-class functions, so that new rules do not recompile the loop."""
    rules = numba.typed.List.empty_list(numba.types.FunctionType(get_rule_signature()))
    for rule in compiled_rules:
        rules.append(rule)
    return rules
