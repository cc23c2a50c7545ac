"""The price of a slot under each pricing rule. Amounts are billionths, and payments round down."""

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.jit import compile_inline
from rtbsim._core.numerics import U64
from rtbsim.auction import pricing
from rtbsim.exchange.dtypes import UNIMPLEMENTED_RULE, Ledger, Tile
from rtbsim.exchange.fixed_point import divide_fixed_point, multiply_fixed_point
from rtbsim.units import BILLION

_GSP = pricing.GSP.kernel_code
_FIRST_PRICE = pricing.FIRST_PRICE.kernel_code
_VCG = pricing.VCG.kernel_code


@compile_inline
def _compute_vcg_payment(
    ranked_bids: NDArray[np.record],
    column: int,
    slot: int,
    positions: NDArray[np.int64],
    reserve: float,
) -> int:
    """Sum, over the bids ranked below `slot`, the score times the position effect that it loses."""
    # Each score is split at one currency unit, so that no product overflows.
    high_sum = 0
    low_sum = 0
    for rank in range(slot, len(positions) - 1):
        score = U64(max(ranked_bids[rank + 1].score[column], reserve))
        lost_effect = positions[rank] - positions[rank + 1]
        high_sum += np.int64(score // U64(BILLION)) * lost_effect
        low_sum += np.int64(score % U64(BILLION)) * lost_effect
    return high_sum + low_sum // BILLION


@compile_inline
def set_prices(ledger: Ledger, tile: Tile, slot: int, columns: range) -> None:
    """Set the slot's price in score units, and the payment for its impression.

    Under every rule, an exploration request costs the reserve, or the winner's score if lower.
    """
    exchange = ledger.exchange_state[0]
    winner = tile.ranked_bids[slot]
    reserve = tile.requests[0].effective_reserve
    is_exploration = tile.requests[0].is_exploration
    position = ledger.positions[slot]
    code = exchange.pricing_code
    if code in (_GSP, _FIRST_PRICE):
        price_setter = tile.ranked_bids[slot + 1 if code == _GSP else slot]
        for column in columns:
            winner.price[column] = max(price_setter.score[column], reserve[column])
            winner.payment[column] = multiply_fixed_point(np.int64(winner.price[column]), position)
    elif code == _VCG:
        for column in columns:
            winner.payment[column] = _compute_vcg_payment(
                tile.ranked_bids, column, slot, ledger.positions, reserve[column]
            )
            winner.price[column] = divide_fixed_point(winner.payment[column], position)
    else:
        exchange.error_code = UNIMPLEMENTED_RULE
    if exchange.explore:
        for column in columns:
            if is_exploration[column]:
                price = min(winner.score[column], reserve[column])
                winner.price[column] = price
                winner.payment[column] = multiply_fixed_point(np.int64(price), position)
