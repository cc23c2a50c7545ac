"""The rules of one auction mechanism."""

from dataclasses import dataclass

import polars as pl

from rtbsim.auction.billing import PER_IMPRESSION, BillingBasis
from rtbsim.auction.pricing import PricingRule


def convert_click_reserve[T: (float, pl.Expr)](
    click_reserve: float, quality: T, weight: T, per_click: bool
) -> T:
    """Return the minimum score that `click_reserve` requires. The clearing kernel compiles this.

    A bid per click is multiplied by `weight`, the squashed `quality`. A bid per impression is
    compared with the reserve for the clicks that `quality` predicts.
    """
    return click_reserve * (weight if per_click else quality)


@dataclass(frozen=True)
class AuctionRules:
    """The validated settings by which requests are cleared. `Exchange.rules` builds them.

    slots: position effects, best first.
    reserve: the minimum winning score.
    pricing: what a winner pays.
    billing: the event for which it is charged.
    click_reserve: the minimum bid per click.
    squash: the exponent on the pCTR that weights a bid per click.
    explore: the fraction of requests whose slots are allocated at random, at the reserve.
    """

    slots: tuple[float, ...]
    reserve: float
    pricing: PricingRule
    billing: BillingBasis = PER_IMPRESSION
    click_reserve: float = 0.0
    squash: float = 1.0
    explore: float = 0.0

    @property
    def is_quality_independent(self) -> bool:
        """Whether, for given scores, neither eligibility nor payment depends on any pCTR."""
        return not (self.billing.requires_quality_model or self.squash != 1 or self.click_reserve)

    def compute_click_reserve_score(self, quality: pl.Expr, per_click: bool) -> pl.Expr:
        """Return the minimum score that `click_reserve` requires of a bid with this `quality`.

        per_click: whether the bid is per click, and not per impression.
        """
        return convert_click_reserve(self.click_reserve, quality, quality**self.squash, per_click)

    def compute_payment_factor(self, ctr: pl.Expr, quality: pl.Expr, per_click: bool) -> pl.Expr:
        """Return `billing.compute_payment_factor` at this mechanism's `squash`."""
        return self.billing.compute_payment_factor(ctr, quality, self.squash, per_click)
