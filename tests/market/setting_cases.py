"""A non-default value for every setting, and tiny markets of each type to apply it to."""

import functools
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim.traffic.calendar import Calendar

TRAFFIC_TYPES = ("synthetic", "fitted", "log", "custom")
GENERATED = ("synthetic", "fitted")
REQUEST_COUNT = 500


class MarketType(NamedTuple):
    traffic: str
    billing: str
    model: str
    pricing: str


class FeedbackPacer:
    """A pacer whose multiplier depends on the spend and clicks in its status."""

    interval = 3600

    def update(self, status):
        return 0.6 + (status.spend + status.clicks / 7) % 0.8


class LogReader(strategies.Strategy):
    """A strategy whose bid depends on the rows and prices of its log."""

    per_click = True
    uses_weights = True
    scale = 1.0

    def bids(self, requests):
        return requests.click_value * self.scale

    def learn(self, log, time):
        self.scale = 0.6 + (len(log) / 97 + log["price"].sum()) % 0.8


def create_requests(seed):
    rng = np.random.default_rng(seed)
    x0, x1 = rng.normal(size=(2, REQUEST_COUNT))
    return pl.DataFrame(
        {
            "time": np.sort(rng.uniform(0, 86_400, REQUEST_COUNT)),
            "true_ctr": 1 / (1 + np.exp(0.8 - x0)),
            "price": rng.integers(1, 9, REQUEST_COUNT) / 20,
            "user": rng.integers(0, 30, REQUEST_COUNT).astype(str),
            "conversion": 0.5,
            "x0": x0,
            "x1": x1,
        }
    )


def create_log(seed):
    requests = create_requests(seed).drop("conversion")
    click = requests["true_ctr"] > pl.Series(np.random.default_rng(9).random(REQUEST_COUNT))
    return rtb.read_log(requests.drop("true_ctr").with_columns(click=click), unit="impression")


class CustomTraffic(rtb.Traffic):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def frames(self, seed):
        yield create_requests(seed).drop([] if self.conversions else ["conversion"])


def double_value(sim):
    yield sim.wait("1h")
    sim.bidders["a"].value *= 2


LOG = create_log(0)
WARM_START = create_log(1).drop("user")


@dataclass(frozen=True)
class Case:
    """The expected behaviour of one setting.

    value: a value that changes the result, given `prerequisites`.
    prerequisites: other settings without which the setting must be refused, or act anyway.
    traffic_types: where the setting acts. On other traffic that accepts its class it is refused.
    inert_reason: why the setting is accepted without `prerequisites`, although it may not act.
    """

    value: object
    prerequisites: dict = field(default_factory=dict)
    traffic_types: tuple = TRAFFIC_TYPES
    inert_reason: str | None = None


PACER = {"Bidder.pacer": FeedbackPacer()}
LOG_READER = {"Bidder.strategy": LogReader()}
BUDGET = {"Bidder.budget": 5}
LEARNT_QUALITY = {"Exchange.quality": models.CE(prior=0.3), "Exchange.click_reserve": 0.9}
ORACLE = {"Bidder.model": models.Oracle(hidden=False)}
NAMED_AD = {"Bidder.ad": "red"}
USERS = {"SyntheticTraffic.users": rtb.Users(30)}
TIED_BID = {"Exchange.quality": models.Constant(0.25), "Bidder.strategy": strategies.Manual(1, 0)}
DESCRIBES_WORLD = "it describes the traffic, which several markets may share"
EVENING = Calendar(datetime(2025, 3, 3, 18, tzinfo=ZoneInfo("UTC")))

CASES = {
    "Market.traffic": Case(rtb.SyntheticTraffic(300, features=2, ctr=0.3)),
    "Market.bidders": Case([rtb.Bidder("b", models.Constant(0.2))]),
    "Market.exchange": Case(rtb.Exchange(reserve=0.35)),
    "Market.duration": Case("10h"),
    "Market.burn_in": Case("3h"),
    "Market.processes": Case([double_value]),
    "Market.report_every": Case("5h"),
    "Bidder.name": Case("b"),
    "Bidder.model": Case(models.Constant(0.123)),
    "Bidder.value": Case(0.7),
    "Bidder.strategy": Case(strategies.Manual(0.7)),
    "Bidder.pacer": Case(FeedbackPacer()),
    "Bidder.budget": Case(3),
    "Bidder.ad": Case(
        "red", traffic_types=GENERATED, inert_reason="a quality model gets the ad as a feature"
    ),
    "Bidder.retrain_every": Case(
        "5h", LOG_READER, inert_reason="it has a default, and an agent's model may be swapped"
    ),
    "Bidder.warm_start": Case(WARM_START, LOG_READER),
    "Bidder.start": Case("3h"),
    "Bidder.end": Case("9h"),
    "Bidder.targeting": Case(pl.col("x0") > 0),
    "Bidder.cap": Case(rtb.FrequencyCap(1), USERS),
    "Bidder.choice": Case(
        strategies.Epsilon(0.9),
        {"Bidder.ad": ["red", "blue"], "Bidder.model": models.Oracle()},
        GENERATED,
    ),
    "Bidder.plan": Case(rtb.Curve([1, 3], "12h"), BUDGET),
    "Bidder.jitter": Case(rtb.Jitter(0.8)),
    "Bidder.history_rows": Case(30, LOG_READER),
    "Bidder.memory": Case("7h", LOG_READER),
    "Budget.total": Case(2),
    "Budget.per_period": Case(1),
    "Budget.period": Case("6h", {"Budget.per_period": 1}),
    "Budget.enforce": Case(False, PACER),
    "Budget.stop_latency": Case("3h"),
    "Ad.name": Case(
        "red", traffic_types=GENERATED, inert_reason="a quality model gets the ad as a feature"
    ),
    "Ad.start": Case("3h"),
    "FrequencyCap.impressions": Case(3, USERS),
    "FrequencyCap.period": Case("3h", USERS),
    "Jitter.share": Case(0.3),
    "Jitter.spread": Case(1.0),
    "Jitter.fade": Case("1h"),
    "Exchange.slots": Case([1, 0.5], traffic_types=(*GENERATED, "custom")),
    "Exchange.reserve": Case(0.35),
    "Exchange.pricing": Case(None),
    "Exchange.quality": Case(models.Constant(0.15), {"Bidder.strategy": strategies.Manual(1)}),
    "Exchange.billing": Case(
        None, {"Exchange.quality": models.Constant(0.3), "Bidder.strategy": strategies.Manual(1)}
    ),
    "Exchange.click_reserve": Case(1.5),
    "Exchange.squash": Case(0.5),
    "Exchange.explore": Case(0.5),
    "Exchange.disclose": Case(
        "price", LOG_READER, inert_reason="a model may ignore a log's prices"
    ),
    "Exchange.report_lag": Case("2h", PACER),
    "Exchange.retrain_every": Case("5h", LEARNT_QUALITY),
    "Exchange.warm_start": Case(WARM_START, LEARNT_QUALITY),
    "SyntheticTraffic.requests_per_day": Case(300),
    "SyntheticTraffic.features": Case(3, traffic_types=("synthetic",)),
    "SyntheticTraffic.ctr": Case(0.5),
    "SyntheticTraffic.outside": Case(rtb.Outside(0.3), traffic_types=("synthetic",)),
    "SyntheticTraffic.world_seed": Case(1, NAMED_AD, inert_reason=DESCRIBES_WORLD),
    "SyntheticTraffic.signal": Case(2.0),
    "SyntheticTraffic.hidden": Case(2.0),
    "SyntheticTraffic.hidden_shape": Case("skewed", traffic_types=("synthetic",)),
    "SyntheticTraffic.ad_spread": Case(1.0, NAMED_AD, inert_reason=DESCRIBES_WORLD),
    "SyntheticTraffic.curve": Case(rtb.Curve([1, 3], "12h")),
    "SyntheticTraffic.bursts": Case([rtb.Burst("1h", "3h", 2)]),
    "SyntheticTraffic.drift": Case(rtb.Drift(ctr=1)),
    "SyntheticTraffic.floors": Case(rtb.Floors(0.3), traffic_types=("synthetic",)),
    "SyntheticTraffic.users": Case(rtb.Users(30)),
    "SyntheticTraffic.conversions": Case(rtb.Conversions(0.5)),
    "SyntheticTraffic.click_delay": Case("3h", PACER, inert_reason=DESCRIBES_WORLD),
    "SyntheticTraffic.categories": Case(
        [rtb.Category("site")], ORACLE, traffic_types=("synthetic",)
    ),
    "SyntheticTraffic.segments": Case(rtb.Segments(), ORACLE, traffic_types=("synthetic",)),
    "SyntheticTraffic.nonlinearity": Case(rtb.Nonlinearity(1), traffic_types=("synthetic",)),
    "SyntheticTraffic.bots": Case(rtb.Bots(), traffic_types=("synthetic",)),
    "SyntheticTraffic.user_features": Case(1, USERS, traffic_types=("synthetic",)),
    "LogTraffic.log": Case(create_log(2)),
    "LogTraffic.win_ties": Case(True, TIED_BID, inert_reason=DESCRIBES_WORLD),
    "LogTraffic.click_delay": Case("3h", PACER, inert_reason=DESCRIBES_WORLD),
    "LogTraffic.read_options": Case({"nonclick_weight": 2}),
    "Traffic.click_delay": Case(rtb.Delay("3h"), PACER, inert_reason=DESCRIBES_WORLD),
    "Traffic.conversions": Case(rtb.Conversions()),
    "Traffic.users": Case(rtb.Users(fatigue=0.5)),
    "Traffic.win_ties": Case(True, TIED_BID, inert_reason=DESCRIBES_WORLD),
    "Traffic.curve": Case(rtb.Curve([1, 3], "12h"), BUDGET, inert_reason=DESCRIBES_WORLD),
    "Traffic.span": Case(40_000),
    "Traffic.calendar": Case(EVENING, {"Budget.per_period": 1}, inert_reason=DESCRIBES_WORLD),
    "Traffic.pricing": Case("first", {"Exchange.pricing": None}, inert_reason=DESCRIBES_WORLD),
    "Outside.median": Case(0.3),
    "Outside.spread": Case(0.3),
    "Outside.correlation": Case(0.8),
    "Outside.signal": Case(0.8),
    "Outside.signal_correlation": Case(0.8, {"Outside.signal": 1}),
    "Category.name": Case("app"),
    "Category.count": Case(3),
    "Category.skew": Case(2),
    "Category.signal": Case(1.5),
    "Category.price_signal": Case(1),
    "Category.per_user": Case(True, USERS),
    "Segments.count": Case(4),
    "Segments.signal": Case(2),
    "Segments.price_ratio": Case(12),
    "Nonlinearity.interactions": Case(2),
    "Nonlinearity.curvature": Case(-1),
    "Nonlinearity.network": Case(1),
    "Nonlinearity.price_slope": Case(-1),
    "Bots.share": Case(0.5),
    "Bots.price_factor": Case(0.1),
    "Floors.median": Case(0.4),
    "Floors.spread": Case(1.5),
    "Floors.share": Case(0.3),
    "Delay.scale": Case("5h", PACER, inert_reason=DESCRIBES_WORLD),
    "Delay.limit": Case("1h", PACER, inert_reason=DESCRIBES_WORLD),
    "Users.count": Case(7, traffic_types=GENERATED),
    "Users.taste": Case(2.0, traffic_types=GENERATED),
    "Users.fatigue": Case(0.5),
    "Users.recovery": Case("1h", {"Users.fatigue": 0.5}),
    "Users.skew": Case(5, traffic_types=GENERATED),
    "Conversions.rate": Case(0.9, traffic_types=GENERATED),
    "Conversions.value": Case(5),
    "Conversions.delay": Case(rtb.Delay("30d")),
    "Conversions.window": Case("1h"),
    "Conversions.spread": Case(1.5),
    "Conversions.signal": Case(5, traffic_types=GENERATED),
    "Burst.start": Case("9h"),
    "Burst.length": Case("6h"),
    "Burst.factor": Case(3),
    "Drift.ctr": Case(1),
    "Drift.price": Case(1),
    "Curve.rates": Case([3, 1]),
    "Curve.step": Case("5h"),
}

# The types of traffic that accept each class. Every other class applies to all of them.
CLASS_TRAFFIC_TYPES = {
    **dict.fromkeys(["SyntheticTraffic", "Burst", "Drift", "Curve"], GENERATED),
    **dict.fromkeys(["Outside", "Floors", "Bots"], ("synthetic",)),
    **dict.fromkeys(["Category", "Segments", "Nonlinearity"], ("synthetic",)),
    **dict.fromkeys(["Users", "Conversions"], (*GENERATED, "custom")),
    "LogTraffic": ("log",),
    "Traffic": ("custom",),
}

# Each optional component: the parameter that takes it, and the arguments of its baseline.
BIDDER_COMPONENTS = {
    "Budget": ("budget", {"total": 4}),
    "Ad": ("ad", {"name": None}),
    "FrequencyCap": ("cap", {"impressions": 1}),
    "Jitter": ("jitter", {"share": 0.9}),
}
TRAFFIC_COMPONENTS = {
    "Outside": ("outside", {}),
    "Floors": ("floors", {"median": 0.2}),
    "Category": ("categories", {"name": "site"}),
    "Segments": ("segments", {}),
    "Nonlinearity": ("nonlinearity", {"interactions": 0.5}),
    "Bots": ("bots", {}),
    "Delay": ("click_delay", {"scale": "2h"}),
    "Users": ("users", {}),
    "Conversions": ("conversions", {}),
    "Burst": ("bursts", {"start": "1h", "length": "2h", "factor": 2}),
    "Drift": ("drift", {}),
    "Curve": ("curve", {"rates": [1, 3], "step": "12h"}),
}
# The settings that change the feature columns, which the fixed logistic model must match.
FEATURE_SETTINGS = (
    "SyntheticTraffic.features",
    "SyntheticTraffic.categories",
    "SyntheticTraffic.segments",
    "Category",
    "Segments",
)


@functools.cache
def get_fitted_traffic():
    return rtb.SyntheticTraffic.fit(LOG)


def get_arguments(settings, class_name):
    prefix = f"{class_name}."
    return {
        key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)
    }


def create_components(components, settings):
    """Create each component whose class name is in a key of `settings`."""
    class_names = {key.partition(".")[0] for key in settings}
    return {
        parameter: getattr(rtb, name)(**arguments | get_arguments(settings, name))
        for name, (parameter, arguments) in components.items()
        if name in class_names
    }


def create_traffic(traffic_type, settings):
    components = create_components(TRAFFIC_COMPONENTS, settings)
    for name in components.keys() & {"bursts", "categories"}:
        components[name] = [components[name]]
    if traffic_type == "custom":
        return CustomTraffic(**components | get_arguments(settings, "Traffic"))
    if traffic_type == "log":
        arguments = {"log": LOG} | components | get_arguments(settings, "LogTraffic")
        reader_options = arguments.pop("read_options", {})
        return rtb.LogTraffic(**arguments, **reader_options)
    synthetic = rtb.SyntheticTraffic(REQUEST_COUNT, features=2, ctr=0.3)
    traffic = get_fitted_traffic() if traffic_type == "fitted" else synthetic
    return replace(traffic, **components | get_arguments(settings, "SyntheticTraffic"))


def create_market(market_type, settings):
    """Create a market of `market_type`. The keys of `settings` are "Class.parameter"."""
    is_learning = market_type.model == "learning"
    model = models.CE(prior=0.3) if is_learning else models.Logistic([-0.8, 0.7, 0.1])
    bidder = {"name": "a", "model": model, "retrain_every": "8h"}
    bidder |= create_components(BIDDER_COMPONENTS, settings) | get_arguments(settings, "Bidder")
    changes_features = any(key.startswith(FEATURE_SETTINGS) for key in settings)
    if changes_features and not is_learning and "Bidder.model" not in settings:
        bidder["model"] = models.Oracle()
    exchange = {"pricing": market_type.pricing, "billing": market_type.billing}
    if market_type.billing == "click":
        exchange["quality"] = models.Constant(0.3)
    arguments = {
        "traffic": create_traffic(market_type.traffic, settings),
        "bidders": [rtb.Bidder(**bidder)],
        "exchange": rtb.Exchange(**exchange | get_arguments(settings, "Exchange")),
        "report_every": "6h",
    }
    return rtb.Market(**arguments | get_arguments(settings, "Market"))
