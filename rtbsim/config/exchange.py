"""The exchange's settings."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from rtbsim._core.validation import (
    set_frozen_fields,
    validate_choice,
    validate_float,
    validate_integer,
    validate_sequence,
)
from rtbsim.auction import AuctionRules, get_billing_basis, get_pricing_rule
from rtbsim.errors import InputError
from rtbsim.exchange.dtypes import MAX_SLOTS
from rtbsim.exchange.standalone import Outcome, clear_scores
from rtbsim.models.protocol import CTRModel, validate_model
from rtbsim.traffic import Traffic
from rtbsim.units import MAX_SCORE, Duration, parse_duration


class _InferredPricing(str):
    """A pricing rule that the user did not choose. Each instance has an identity of its own."""

    __slots__ = ()


@dataclass(frozen=True)
class Exchange:
    """How requests are auctioned and billed.

    slots: position effects, best first, each above 0 and at most 1.
    reserve: the minimum winning score.
    pricing: "gsp" (second price when there is one slot), "first" or "vcg". If unset, a market
        uses its traffic's `pricing`, or "gsp" if the traffic has none.
    quality: the exchange's own pCTR model, which then weights every bid per click. It learns from
        all bids, won and lost.
    billing: "impression" or "click".
    click_reserve: the minimum bid per click.
    squash: the exponent on the weight; 1 ranks by expected revenue and 0 by bid.
    explore: the fraction of requests whose slots go to random bids, at the reserve.
    disclose: what losers are told, "nothing" or the "price" to beat.
    report_lag: the age of the spend in a pacer's status.
    retrain_every: the interval between refits of `quality`, or None for no refits.
    warm_start: a log, as a frame or a path, on which `quality` is fitted first.
    """

    slots: Sequence[float] = (1.0,)
    reserve: float = 0.0
    pricing: str | None = None
    quality: CTRModel | None = None
    billing: str = "impression"
    _: KW_ONLY
    click_reserve: float = 0.0
    squash: float = 1.0
    explore: float = 0.0
    disclose: str = "nothing"
    report_lag: Duration = 0.0
    retrain_every: Duration | None = "1h"
    warm_start: pl.DataFrame | str | Path | None = None
    # `dataclasses.replace` copies this with `pricing`, so an unset `pricing` stays unset in a copy.
    _inferred_pricing: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.pricing is None:
            pricing = _InferredPricing("gsp")
            set_frozen_fields(self, pricing=pricing, _inferred_pricing=pricing)
        elif self.pricing is not self._inferred_pricing:
            set_frozen_fields(self, _inferred_pricing=None)
        effects = validate_sequence(
            "slots, the position effects such as [1.0, 0.6],", self.slots, 1, MAX_SLOTS
        )
        slots = tuple(
            validate_float("a position effect in slots", effect, 1e-6, 1) for effect in effects
        )
        if any(upper < lower for upper, lower in pairwise(slots)):
            raise InputError(f"slots must list the best position first, not {list(slots)}")
        get_pricing_rule(self.pricing)
        billing = get_billing_basis(self.billing)
        validate_choice("disclose", self.disclose, "nothing", "price")
        set_frozen_fields(
            self,
            slots=slots,
            reserve=validate_float("reserve", self.reserve, 0, MAX_SCORE),
            click_reserve=validate_float("click_reserve", self.click_reserve, 0, MAX_SCORE),
            squash=validate_float("squash", self.squash, 0, 1),
            explore=validate_float("explore", self.explore, 0, 1),
            report_lag=parse_duration("report_lag", self.report_lag),
        )
        if self.retrain_every is not None:
            set_frozen_fields(
                self, retrain_every=parse_duration("retrain_every", self.retrain_every, zero=False)
            )
        if not isinstance(self.warm_start, pl.DataFrame | str | Path | None):
            raise InputError(f"warm_start must be a path or a frame, not {self.warm_start!r:.60}")
        if self.quality is not None:
            validate_model("the exchange's quality", self.quality)
        elif billing.requires_quality_model:
            raise InputError(
                f'billing="{billing.name}" needs the exchange\'s own quality model, but '
                "quality=None, so a bidder could lower its price by inflating its pCTR: pass a "
                "model, such as quality=models.CE()"
            )
        elif self.warm_start is not None:
            raise InputError(
                "the exchange's warm_start requires a quality model to train, but quality=None"
            )

    @property
    def rules(self) -> AuctionRules:
        """The auction mechanism, with `pricing` and `billing` resolved to objects."""
        return AuctionRules(
            slots=tuple(self.slots),
            reserve=self.reserve,
            pricing=get_pricing_rule(self.pricing),
            billing=get_billing_basis(self.billing),
            click_reserve=self.click_reserve,
            squash=self.squash,
            explore=self.explore,
        )

    def resolve_pricing(self, traffic: Traffic) -> Exchange:
        """Return this exchange with an unset `pricing` taken from `traffic`."""
        if self._inferred_pricing is None:
            return self
        if traffic.has_mixed_pricing:
            raise InputError(
                "the log's first_price column is true on some wins and false on others, but an "
                'exchange has one pricing rule: pass Exchange(pricing="first") or '
                'Exchange(pricing="gsp"), or filter the log by first_price'
            )
        pricing = _InferredPricing(traffic.pricing or "gsp")
        if pricing == self.pricing:
            return self
        return replace(self, pricing=pricing, _inferred_pricing=pricing)

    def clear(self, scores: ArrayLike, seed: int = 0) -> Outcome:
        """Run auctions by `slots`, `reserve` and `pricing` alone, and return their outcome.

        scores: auctions × bidders, where 0 is no bid.
        seed: breaks ties.
        """
        try:
            array = np.asarray(scores, dtype=float)
        except TypeError, ValueError:
            raise InputError(
                f"scores must be numbers in rows of one length (0 is no bid), not {scores!r:.60}"
            ) from None
        if array.ndim != 2:
            raise InputError(f"scores must be auctions × bidders, not of shape {array.shape}")
        if not (is_valid := (array >= 0) & (array <= MAX_SCORE)).all():
            raise InputError(
                f"scores must be numbers from 0 to {MAX_SCORE:,.0f}, not {array[~is_valid][0]}"
            )
        return clear_scores(self.rules, array, validate_integer("seed", seed))
