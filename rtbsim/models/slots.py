"""The slots of a log, and each row's bound on the price to beat for one slot."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rtbsim.models.array_log import Log
from rtbsim.models.censoring import (
    Bounds,
    compute_price_bounds,
    read_flag_column,
    read_numeric_column,
)

MAX_SLOT_COUNT = 16
"""More distinct position effects than this are not modelled as slots."""


@dataclass(frozen=True)
class SlotLog:
    """The auction outcomes of a log's rows.

    effects: the distinct position effects of the wins, best first. A slot is an index into it.
    position: each row's position effect; 0 if it was lost or `explored`.
    bid, floor: each row's bid (NaN if unknown) and floor.
    bounds: each row's bound on the price of the slot won, or of the last slot if it was lost.
    """

    effects: np.ndarray
    position: np.ndarray
    bid: np.ndarray
    floor: np.ndarray
    bounds: Bounds

    @classmethod
    def from_log(cls, log: Log) -> Self:
        """Read the roles of `log`."""
        won = read_flag_column(log, "won", True) & ~read_flag_column(log, "explored", False)
        position = np.fmin(read_numeric_column(log, "position", np.nan), 1.0) * won
        return cls(
            np.unique(position.compress(position > 0))[::-1],
            position,
            read_numeric_column(log, "bid", np.nan),
            read_numeric_column(log, "floor", 0.0),
            compute_price_bounds(log),
        )

    def take(self, indices: np.ndarray) -> Self:
        """Return the rows `indices`, with the same slots."""
        return replace(
            self,
            position=self.position.take(indices),
            bid=self.bid.take(indices),
            floor=self.floor.take(indices),
            bounds=self.bounds.take(indices),
        )

    def compute_bounds(self, slot: int) -> Bounds:
        """Return each row's bound on the price to beat for `slot`.

        A higher slot's price is an upper bound on it, and so is a price at the floor, or a minimum
        price that recurs (a reserve). The bid is a lower bound where it won a lower slot or none.
        """
        price, side, weight = self.bounds
        effect = self.effects[slot]
        side = side | -(self.position > effect).view(np.int8)  # sets −1
        if slot < len(self.effects) - 1:
            is_outbid = self.position < effect
            side[is_outbid] = 1
            price = np.where(is_outbid, np.fmax(self.bid, 0.0), price)
            weight = weight * (~is_outbid | (price > 0))
        is_exact = (side == 0) & (weight > 0)
        is_at_minimum = is_exact & (price <= price.compress(is_exact).min(initial=np.inf))
        is_at_reserve = is_exact & (price <= self.floor * (1 + 1e-6))
        if np.count_nonzero(is_at_minimum) > 2:
            is_at_reserve |= is_at_minimum
        return Bounds(price, side | -is_at_reserve.view(np.int8), weight)

    def compute_entry_bounds(self) -> Bounds:
        """Return the bounds for the lowest slot that mostly sells above the reserve.

        Below that slot no rival's score selects the impressions. If no slot has such prices, as
        under first price, the bounds are those of the last slot.
        """
        if not len(self.effects):
            return self.bounds
        last_slot = len(self.effects) - 1
        last_bounds = self.compute_bounds(last_slot)
        for slot in range(last_slot, max(last_slot - MAX_SLOT_COUNT, -1), -1):
            bounds = last_bounds if slot == last_slot else self.compute_bounds(slot)
            is_in_slot = self.position == self.effects[slot]
            if 2 * np.count_nonzero(is_in_slot & (bounds.side == 0)) > np.count_nonzero(is_in_slot):
                return bounds
        return last_bounds
