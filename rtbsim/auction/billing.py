"""Billing bases: the event for which a winner is charged.

A new basis is an entry in `BILLING_BASES`, a branch of `rtbsim.exchange.settlement` and a case in
the tests' reference simulator.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rtbsim._core.validation import validate_choice


@dataclass(frozen=True)
class BillingBasis(ABC):
    """A billing basis. No field has a default, so a new basis must declare every one.

    name: the value of `Exchange(billing=...)`.
    kernel_code: selects the basis's branch in the clearing kernel.
    is_deferred: whether the charge depends on a user response that arrives after the impression.
        Spend is then random given the wins, and part of it is in flight.
    requires_quality_model: whether the price depends on a pCTR, which must be the exchange's own.
    requires_bid_per_click: whether bids per impression are refused.
    truthful_bid_uses_pctr: whether `compute_truthful_bid` depends on the bidder's own pCTR. If
        not, the truthful bid is the click value.
    """

    name: str
    kernel_code: int
    is_deferred: bool
    requires_quality_model: bool
    requires_bid_per_click: bool
    truthful_bid_uses_pctr: bool

    @abstractmethod
    def compute_truthful_bid(
        self,
        click_value: float | NDArray[np.float64],
        pctr: NDArray[np.float64],
        quality: NDArray[np.float64],
    ) -> float | NDArray[np.float64]:
        """Return the bid per click at which the expected payment equals the expected value.

        click_value: the value of a click to the bidder.
        pctr: the bidder's own prediction.
        quality: the exchange's prediction, or `pctr` if it has no quality model.
        """

    @abstractmethod
    def compute_payment_factor(
        self, ctr: pl.Expr, quality: pl.Expr, squash: float, per_click: bool
    ) -> pl.Expr:
        """Return the expected payment for a price of 1 at position effect 1.

        ctr: the probability of a click.
        quality: the pCTR that weights the bid.
        squash: the exponent on `quality` in the score.
        per_click: whether the bid is per click, and not per impression.
        """


class _ImpressionBilling(BillingBasis):
    """The winner pays at once. A price per click is multiplied by the clicks predicted."""

    def compute_truthful_bid(
        self,
        click_value: float | NDArray[np.float64],
        pctr: NDArray[np.float64],
        quality: NDArray[np.float64],
    ) -> NDArray[np.float64]:
        """Return `click_value` × `pctr` / `quality`, or 0 where `quality` is 0."""
        return click_value * (pctr / np.where(quality > 0, quality, np.inf))

    def compute_payment_factor(
        self, ctr: pl.Expr, quality: pl.Expr, squash: float, per_click: bool
    ) -> pl.Expr:
        """Return `quality` over the score's weight for a bid per click, and 1 otherwise."""
        return quality ** (1 - squash) if per_click else pl.lit(1.0)


class _ClickBilling(BillingBasis):
    """The winner pays its price per click when a click arrives."""

    def compute_truthful_bid(
        self,
        click_value: float | NDArray[np.float64],
        pctr: NDArray[np.float64],
        quality: NDArray[np.float64],
    ) -> float | NDArray[np.float64]:
        """Return `click_value`."""
        return click_value

    def compute_payment_factor(
        self, ctr: pl.Expr, quality: pl.Expr, squash: float, per_click: bool
    ) -> pl.Expr:
        """Return `ctr` over the score's weight."""
        return ctr / quality**squash


PER_IMPRESSION = _ImpressionBilling(
    name="impression",
    kernel_code=0,
    is_deferred=False,
    requires_quality_model=False,
    requires_bid_per_click=False,
    truthful_bid_uses_pctr=True,
)

PER_CLICK = _ClickBilling(
    name="click",
    kernel_code=1,
    is_deferred=True,
    requires_quality_model=True,
    requires_bid_per_click=True,
    truthful_bid_uses_pctr=False,
)

BILLING_BASES = {basis.name: basis for basis in (PER_IMPRESSION, PER_CLICK)}


def get_billing_basis(name: object) -> BillingBasis:
    """Return the billing basis called `name`, or raise an `InputError` that lists the names."""
    return BILLING_BASES[validate_choice("billing", name, *BILLING_BASES)]
