"""Build one market for each variant of a comparison."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from rtbsim._core.validation import validate_type
from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.market import Market

type Variant = Bidder | Market | Mapping[str, Any]
type Variants = Bidder | Iterable[Bidder] | Mapping[str, Variant]
type Seat = str | int | Bidder

BIDDER_SETTINGS = ("value", "budget", "ad", "start", "end", "targeting", "cap")
"""The settings that describe an advertiser's campaign, as opposed to its bidding method."""


def name_variants(variants: Variants) -> dict[str, Variant]:
    """Return `variants` by name. Bidders in a list are keyed by their own names."""
    pairs: list[tuple[str, Variant]]
    if isinstance(variants, Mapping):
        pairs = [(str(name), variant) for name, variant in variants.items()]
    else:
        bidders = list(variants) if isinstance(variants, Iterable) else [variants]
        for bidder in bidders:
            validate_type("each variant in a list", bidder, Bidder)
        pairs = [(bidder.name, bidder) for bidder in bidders]
    if not pairs or len(dict(pairs)) < len(pairs):
        raise InputError(
            f"variants must have one or more different names, not {[name for name, _ in pairs]}: "
            "rename them, or pass them as {name: variant}"
        )
    return dict(pairs)


def resolve_bidder_name(market: Market, seat: Seat) -> str:
    """Return the name of the bidder of `market` that `seat` gives by name, index or `Bidder`."""
    names = [bidder.name for bidder in market.bidders]
    if isinstance(seat, int) and -len(names) <= seat < len(names):
        return names[seat]
    name = seat.name if isinstance(seat, Bidder) else seat
    if not isinstance(name, str) or name not in names:
        raise InputError(f"the market has no bidder {name!r}: it has {names}")
    return name


def create_variant_markets(
    market: Market, variants: list[Variant], seat: Seat | None
) -> tuple[str | None, list[Market]]:
    """Return the name of the measured bidder, if there is one, and a market for each variant.

    Every variant takes that name, because the name keys the bidder's random streams.
    """
    markets = [variant for variant in variants if isinstance(variant, Market)]
    if len(markets) == len(variants):
        return _resolve_shared_name(markets, seat), markets
    variant_bidders = [variant for variant in variants if isinstance(variant, Bidder)]
    variant_names = [bidder.name for bidder in variant_bidders]
    bidders = list(market.bidders)
    market_names = [bidder.name for bidder in bidders]
    if seat is None:
        seat = _find_default_seat(market_names, variant_names)
    if isinstance(seat, str) and seat in variant_names and seat not in market_names:
        bidders.append(Bidder(seat))
    name = resolve_bidder_name(replace(market, bidders=bidders), seat)
    index = [bidder.name for bidder in bidders].index(name)
    default = Bidder(name)
    inherited_settings = {
        setting: getattr(bidders[index], setting)
        for setting in BIDDER_SETTINGS
        if all(
            repr(getattr(bidder, setting)) == repr(getattr(default, setting))
            for bidder in variant_bidders
        )
    }
    replacements = [
        _apply_variant(bidders[index], variant, inherited_settings) for variant in variants
    ]
    return name, [
        replace(market, bidders=[*bidders[:index], replacement, *bidders[index + 1 :]])
        for replacement in replacements
    ]


def _resolve_shared_name(markets: list[Market], seat: Seat | None) -> str | None:
    if seat is None:
        return None
    names = sorted({resolve_bidder_name(market, seat) for market in markets})
    if len(names) > 1:
        raise InputError(f"seat={seat!r} must have the same name in every market, not {names}")
    return names[0]


def _find_default_seat(market_names: list[str], variant_names: list[str]) -> str:
    shared_names = [name for name in market_names if name in variant_names]
    if len(shared_names) > 1 or (not variant_names and len(market_names) != 1):
        raise InputError(f"seat is ambiguous: pass one of {market_names}")
    return (shared_names or variant_names or market_names)[0]


def _apply_variant(bidder: Bidder, variant: Variant, inherited_settings: dict[str, Any]) -> Bidder:
    if isinstance(variant, Bidder):
        return replace(variant, name=bidder.name, **inherited_settings)
    setting_names = {field.name for field in fields(Bidder)} - {"name"}
    if not isinstance(variant, Mapping) or not set(variant) <= setting_names:
        raise InputError(
            f"a variant must be a Bidder or a dict of its settings, not {variant!r:.80}"
        )
    return replace(bidder, **variant)
