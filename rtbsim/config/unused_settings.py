"""Finds settings that are valid, but have no effect because nothing in the market reads them."""

from collections.abc import Iterator, Sequence

from rtbsim.config import bidding_checks
from rtbsim.config.bidder import NO_BUDGET, Bidder, Budget, Jitter
from rtbsim.config.exchange import Exchange
from rtbsim.config.market import MarketConfig
from rtbsim.config.unused_structure import find_unused_structure
from rtbsim.errors import InputError
from rtbsim.models.protocol import DEFAULT_PRIOR, CTRModel, get_model_capabilities
from rtbsim.strategies import Greedy, PerAuction, Truthful
from rtbsim.traffic import Conversions, SyntheticTraffic, Traffic, Users
from rtbsim.traffic.known_truth import has_ad_ctr

_MAX_MESSAGE_COUNT = 5
_DEFAULT_EXCHANGE = Exchange()
_DEFAULT_JITTER = Jitter()


def find_unused_settings(market: MarketConfig, watch: Sequence[str] = ()) -> list[str]:
    """Return a message for each setting of `market` that has no effect in a run with `watch`."""
    messages = [
        *_find_unused_traffic_settings(market.traffic),
        *_find_unused_quality_settings(market.exchange),
    ]
    if not market.processes:  # a process may add the bidder that reads a setting
        messages += _find_unused_exchange_settings(market, watch)
        messages += bidding_checks.find_unused_quality(market)
    for bidder in market.bidders:
        messages += find_unused_bidder_settings(market, bidder)
    return messages


def refuse_unused_settings(messages: Sequence[str]) -> None:
    """Raise an `InputError` with the first `messages`, if there are any."""
    if messages:
        remedy = "Remove such settings, or pass Market(allow_unused=True) for a baseline"
        raise InputError("\n".join([*messages[:_MAX_MESSAGE_COUNT], remedy]))


def find_unused_bidder_settings(market: MarketConfig, bidder: Bidder) -> list[str]:
    """Return a message for each setting of `bidder` that has no effect in `market`."""
    messages = [
        *_find_unused_budget_settings(market, bidder),
        *_find_unused_ad_settings(market, bidder),
    ]
    messages += bidding_checks.find_unused_bidding_settings(market, bidder)
    exchange = market.exchange
    if (bidder.strategy.per_click and exchange.quality is None) or (
        type(bidder.strategy) is Truthful and exchange.rules.billing.truthful_bid_uses_pctr
    ):  # the bidder's own pCTR sets its score
        messages += _find_untrained_model(bidder, "model", bidder.model)
    return [
        f"bidder {bidder.name!r}: {text}"
        for text in (*messages, *_find_unused_history_settings(bidder))
    ]


def _format_message(parameter: str, value: object, condition: str) -> str:
    return f"{parameter}={value!r:.60} has no effect {condition}"


def _find_unused_traffic_settings(traffic: Traffic) -> Iterator[str]:
    users = traffic.users
    conversions = traffic.conversions
    if users and not users.fatigue and users.recovery != Users().recovery:
        yield _format_message("Users recovery", users.recovery, "with fatigue=0")
    if isinstance(traffic, SyntheticTraffic):
        if not traffic.features and traffic.signal not in (0, SyntheticTraffic.signal):
            yield _format_message("signal", traffic.signal, "with features=0")
        if (
            not traffic.features
            and conversions
            and conversions.signal not in (0, Conversions.signal)
        ):
            yield _format_message("Conversions signal", conversions.signal, "with features=0")
        if traffic.drift.price and "price" not in traffic.get_column_names():
            yield _format_message("Drift price", traffic.drift.price, "with outside=None")
        yield from find_unused_structure(traffic)
        return
    for settings, names, column in (
        (users, ("count", "taste", "skew"), "user"),
        (conversions, ("rate", "signal"), "conversion"),
    ):
        for name in names if settings else ():
            if (value := getattr(settings, name)) != getattr(type(settings), name):
                condition = f"on traffic that supplies its own column `{column}`"
                yield _format_message(f"{type(settings).__name__} {name}", value, condition)


def _find_unused_quality_settings(exchange: Exchange) -> Iterator[str]:
    if exchange.quality is not None and get_model_capabilities(exchange.quality).learns:
        yield from _find_untrained_model(exchange, "quality", exchange.quality)
        return
    condition = "without a quality model that learns"
    if exchange.retrain_every not in (None, _DEFAULT_EXCHANGE.retrain_every):
        yield _format_message("Exchange retrain_every", exchange.retrain_every, condition)
    if exchange.warm_start is not None:
        yield f"Exchange warm_start has no effect {condition} (quality={exchange.quality!r:.60})"


def _find_untrained_model(
    owner: Bidder | Exchange, parameter: str, model: CTRModel
) -> Iterator[str]:
    capabilities = get_model_capabilities(model)
    is_trained = owner.retrain_every is not None or owner.warm_start is not None
    if capabilities.learns and capabilities.fitted is False and not is_trained:
        yield (
            f"{parameter}={model!r:.60} is never fitted with retrain_every=None and no warm_start, "
            "so it predicts one CTR: set either, or use a fitted model or "
            f"models.Constant({capabilities.prior or DEFAULT_PRIOR:g})"
        )


def _find_unused_exchange_settings(market: MarketConfig, watch: Sequence[str]) -> Iterator[str]:
    exchange = market.exchange
    bidders = market.bidders
    if exchange.report_lag and all(bidder.pacer is None for bidder in bidders):
        yield _format_message("report_lag", exchange.report_lag, "unless a bidder has a pacer")
    if exchange.squash != 1 and not any(bidder.strategy.per_click for bidder in bidders):
        yield _format_message("squash", exchange.squash, "unless a bidder bids per click")
    if exchange.disclose != "price":
        return
    has_log_reader = (
        watch or exchange.quality is not None or any(each.reads_history for each in bidders)
    )
    if not has_log_reader:
        yield _format_message("disclose", "price", "unless a bidder learns or is in watch")


def _find_unused_budget_settings(market: MarketConfig, bidder: Bidder) -> Iterator[str]:
    budget = Budget.from_value(bidder.budget)
    has_pacer = bidder.pacer is not None or isinstance(bidder.strategy, PerAuction)
    if budget.per_period is None and budget.period != NO_BUDGET.period:
        yield _format_message("Budget period", budget.period, "without per_period")
    if budget.stop_latency and not budget.has_limit:
        condition = "without total or per_period"
        yield _format_message("Budget stop_latency", budget.stop_latency, condition)
    if not budget.enforce and not (budget.has_limit and has_pacer):
        yield "a Budget with enforce=False has no effect without both an amount and a pacer"
    if bidder.plan != "traffic" and not (budget.has_limit or has_pacer or market.processes):
        yield _format_message("plan", bidder.plan, "without a budget or a pacer")


def _find_unused_ad_settings(market: MarketConfig, bidder: Bidder) -> Iterator[str]:
    traffic = market.traffic
    if len(bidder.ads) == 1 and bidder.choice != Greedy():
        yield _format_message("choice", bidder.choice, "unless ad is a list of several ads")
    has_fatigue = traffic.users and traffic.users.fatigue
    depends_on_ad = has_ad_ctr(traffic) or has_fatigue
    is_named = any(ad.name is not None for ad in bidder.ads)
    if is_named and not depends_on_ad and market.exchange.quality is None:
        condition = f"on {type(traffic).__name__}, whose clicks do not depend on the ad"
        if "click" not in market.traffic_columns:
            condition += ": define its method compute_ad_ctr(self, requests, ad)"
        yield _format_message("ad", bidder.ad, condition)


def _find_unused_history_settings(bidder: Bidder) -> Iterator[str]:
    is_retrained = bidder.retrain_every is not None
    fade = bidder.jitter.fade if bidder.jitter else None
    if not is_retrained and fade not in (None, _DEFAULT_JITTER.fade):
        yield _format_message("Jitter fade", fade, "with retrain_every=None")
    if bidder.reads_history:
        if is_retrained:
            return
        condition = "with retrain_every=None"
    else:
        condition = f"unless the model ({bidder.model!r:.60}), strategy or pacer learns"
        if bidder.warm_start is not None:
            yield f"warm_start has no effect {condition}"
    if bidder.memory is not None:
        yield _format_message("memory", bidder.memory, condition)
    samples_warm_start = bidder.warm_start is not None and bidder.has_learning_callback
    if bidder.history_rows is not None and not samples_warm_start:
        yield _format_message("history_rows", bidder.history_rows, condition)
