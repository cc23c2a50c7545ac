"""Validation of settings against the rest of their market."""

from collections.abc import Container

from rtbsim import models, strategies
from rtbsim._core.validation import validate_type
from rtbsim.config import bidding_checks, unused_settings
from rtbsim.config.bidder import Bidder
from rtbsim.config.exchange import Exchange
from rtbsim.config.market import MarketConfig
from rtbsim.errors import InputError
from rtbsim.models.protocol import CTRModel, get_model_capabilities
from rtbsim.traffic import LogTraffic, SyntheticTraffic, known_truth


def validate_market(market: MarketConfig) -> None:
    """Raise an `InputError` if the traffic, exchange and bidders of `market` are inconsistent."""
    known_truth.validate_truth_methods(market.traffic)
    _validate_exchange(market)
    existing_names: set[str] = set()
    for bidder in market.bidders:
        _validate_bidder(market, bidder, existing_names)
        existing_names.add(bidder.name)


def validate_added_bidder(
    market: MarketConfig, bidder: Bidder, existing_names: Container[str]
) -> None:
    """Raise an `InputError` unless `bidder` can join a run whose bidders have `existing_names`."""
    _validate_bidder(market, bidder, existing_names)
    if not market.allow_unused:
        messages = unused_settings.find_unused_bidder_settings(market, bidder)
        unused_settings.refuse_unused_settings(messages)


def _validate_exchange(market: MarketConfig) -> None:
    """Raise an `InputError` if the market's exchange cannot run on its traffic."""
    exchange = market.exchange
    if type(exchange).clear is not Exchange.clear:
        raise InputError(
            f"exchange={type(exchange).__name__}(...) overrides clear, which a market never calls: "
            "use the parameters of Exchange to change the auction"
        )
    if "click" in market.traffic_columns and len(exchange.slots) > 1:
        raise InputError(
            f"slots={list(exchange.slots)} requires a true CTR: a log has one price and one click "
            "for each request, so only one slot"
        )
    if exchange.quality is not None:
        _validate_model(market, "the exchange", exchange.quality)
        if exchange.retrain_every is not None or exchange.warm_start is not None:
            _refuse_model_budget("the exchange", exchange.quality)


def _validate_bidder(market: MarketConfig, bidder: Bidder, existing_names: Container[str]) -> None:
    """Raise an `InputError` if `bidder` cannot run in `market`."""
    validate_type("each bidder", bidder, Bidder)
    if bidder.name in existing_names:
        raise InputError(f"duplicate name: two bidders have name={bidder.name!r}")
    label = f"bidder {bidder.name!r}"
    strategy = bidder.strategy
    traffic = market.traffic
    _validate_model(market, label, bidder.model)
    is_refitted = bidder.retrain_every is not None or bidder.warm_start is not None
    # A model that was fitted beforehand may have its bid_scale applied by a pacer or a strategy.
    if is_refitted or (bidder.pacer is None and type(strategy) is strategies.Truthful):
        _refuse_model_budget(label, bidder.model)
    if (start := bidder.first_bid_time) >= market.end:
        raise InputError(
            f"{label} starts after the market has ended: start ({start:g} s) must be less than "
            f"duration ({market.end:g} s)"
        )
    billing = market.exchange.rules.billing
    if billing.requires_bid_per_click and not strategy.per_click:
        raise InputError(
            f"{label} has strategy={strategy!r:.60}, which bids per impression, but the exchange "
            f"bills per click (billing={billing.name!r})"
        )
    if isinstance(strategy, strategies.Logged) and not isinstance(traffic, LogTraffic):
        raise InputError(f"{label} has strategy=Logged(), which requires LogTraffic")
    if isinstance(strategy, strategies.TargetCPA) and not traffic.conversions:
        raise InputError(f"{label} has strategy={strategy!r}, but the traffic has no conversions")
    if len(bidder.ads) > 1 and isinstance(traffic, LogTraffic):
        raise InputError(
            f"{label} has several ads (ad={bidder.ad!r:.60}), but a log has one click whatever is "
            "shown: use SyntheticTraffic.fit(log)"
        )
    if bidder.cap and "user" not in market.traffic_columns:
        is_synthetic = isinstance(traffic, SyntheticTraffic)
        remedy = "pass users=Users(...)" if is_synthetic else "add a column `user`"
        raise InputError(
            f"{label} has cap={bidder.cap!r}, but the traffic has no returning users: {remedy}"
        )
    bidding_checks.validate_goal(market, bidder)
    bidding_checks.validate_goal_for_value(bidder, bidder.value)


def _validate_model(market: MarketConfig, owner_label: str, model: CTRModel) -> None:
    if isinstance(model, models.Oracle) and "click" in market.traffic_columns:
        raise InputError(f"{owner_label} uses {model!r}, but a log holds no true CTR")
    if isinstance(model, models.Oracle) and not model.hidden:
        known_truth.require_mean_ctr(market.traffic, f"{owner_label} uses Oracle(hidden=False)")
    if get_model_capabilities(model).needs_logged_bid:
        raise InputError(
            f"{owner_label} uses {type(model).__name__}(bid='logged'), but a market predicts "
            "before it bids: pass bid='usual'"
        )
    if isinstance(model, models.Logged) and "pctr" not in market.traffic_columns:
        raise InputError(
            f"{owner_label} uses models.Logged(), but the traffic has no `pctr` column"
        )


def _refuse_model_budget(owner_label: str, model: CTRModel) -> None:
    capabilities = get_model_capabilities(model)
    if capabilities.bid_scale is not None:
        raise InputError(
            f"{owner_label} uses {type(model).__name__}(budget={capabilities.budget:g}), "
            "which limits spend on a training log and not in a market: remove it, and pass "
            "Bidder(budget=..., pacer=pacing.Dual())"
        )
