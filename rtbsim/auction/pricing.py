"""Pricing rules: what the winner of a slot pays.

A new rule is an entry in `PRICING_RULES`, a branch of `rtbsim.exchange.pricing.set_prices` and a
case in the tests' reference simulator.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rtbsim._core.validation import validate_choice


@dataclass(frozen=True)
class PricingRule(ABC):
    """A pricing rule. No field has a default, so a new rule must declare every one.

    name: the value of `Exchange(pricing=...)`.
    kernel_code: selects the rule's branch in the clearing kernel.
    pays_own_bid: whether the winner pays its own score. Its price then does not reveal the price
        to beat, logs carry a `first_price` column, and a truthful bid earns no profit.
    pays_externality: whether each increment of position effect costs the score that it displaces,
        which makes the payment convex in the position effect.
    equilibrium_pricing: the `pricing` of `pacing_equilibrium` that models the rule with one slot.
    """

    name: str
    kernel_code: int
    pays_own_bid: bool
    pays_externality: bool
    equilibrium_pricing: Literal["first", "second"]

    @abstractmethod
    def compute_slot_payments(
        self, competing_scores: NDArray[np.float64], position_effects: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return the minimum payment for each slot, as requests × slots.

        competing_scores: requests × slots, the score to beat for each slot, reserves included.
        position_effects: one for each slot. Both arguments list the best slot first.
        """


class _ScoreToBeatPricing(PricingRule):
    """A rule under which the lowest bid that wins a slot pays that slot's score to beat."""

    def compute_slot_payments(
        self, competing_scores: NDArray[np.float64], position_effects: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return the score to beat times the position effect."""
        return competing_scores * position_effects


class _ExternalityPricing(PricingRule):
    """A rule that charges each displaced score for the position effect that it loses."""

    def compute_slot_payments(
        self, competing_scores: NDArray[np.float64], position_effects: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return the sum of the externalities on this slot and all slots below it."""
        increments = np.diff(position_effects[::-1], prepend=0)
        return np.cumsum(competing_scores[:, ::-1] * increments, axis=1)[:, ::-1]


GSP = _ScoreToBeatPricing(
    name="gsp",
    kernel_code=0,
    pays_own_bid=False,
    pays_externality=False,
    equilibrium_pricing="second",
)
"""Generalised second price: the winner pays the next score down."""

FIRST_PRICE = _ScoreToBeatPricing(
    name="first",
    kernel_code=1,
    pays_own_bid=True,
    pays_externality=False,
    equilibrium_pricing="first",
)
"""The winner pays its own score."""

VCG = _ExternalityPricing(
    name="vcg",
    kernel_code=2,
    pays_own_bid=False,
    pays_externality=True,
    equilibrium_pricing="second",
)
"""Vickrey-Clarke-Groves: the winner pays the value that its presence takes from the others."""

PRICING_RULES = {rule.name: rule for rule in (GSP, FIRST_PRICE, VCG)}


def get_pricing_rule(name: object) -> PricingRule:
    """Return the pricing rule called `name`, or raise an `InputError` that lists the names."""
    return PRICING_RULES[validate_choice("pricing", name, *PRICING_RULES)]
