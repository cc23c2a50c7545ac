"""In each type of market, every setting changes the result or is refused by name."""

import functools
import inspect
import itertools
from dataclasses import replace

import pytest

import rtbsim as rtb
from rtbsim import models, strategies
from tests.market.setting_cases import (
    CASES,
    CLASS_TRAFFIC_TYPES,
    TRAFFIC_TYPES,
    CustomTraffic,
    MarketType,
    create_market,
)

ALL_MARKET_TYPES = [
    MarketType(*values)
    for values in itertools.product(
        TRAFFIC_TYPES, ("impression", "click"), ("learning", "fixed"), ("gsp", "first", "vcg")
    )
]
QUICK_MARKET_TYPES = [
    ("synthetic", "impression", "fixed", "gsp"),
    ("fitted", "click", "fixed", "vcg"),
    ("log", "impression", "learning", "first"),
    ("custom", "impression", "fixed", "vcg"),
]
# Parameters without a `Case`, and their tests.
TESTED_SEPARATELY = {
    "Market.allow_unused",  # test_unused_settings_are_refused_unless_allowed
    "Traffic.has_mixed_pricing",  # tests/traffic/test_pricing.py
}
RUN_ARGUMENTS = {"seed": 1, "record": True, "watch": ["a"], "progress": None}
SYNTHETIC = MarketType("synthetic", "impression", "fixed", "gsp")


def test_every_parameter_has_a_case():
    classes = [rtb.Market, rtb.Bidder, rtb.Budget, rtb.Ad, rtb.FrequencyCap, rtb.Jitter]
    classes += [rtb.Exchange, *(getattr(rtb.traffic, name) for name in rtb.traffic.__all__)]
    keys = {f"Traffic.{name}" for name in inspect.get_annotations(rtb.Traffic)}
    for cls in classes:
        names = inspect.signature(cls).parameters
        keys |= {f"{cls.__name__}.{name}" for name in names if not name.startswith("_")}
    assert keys == set(CASES) | TESTED_SEPARATELY
    for method in (rtb.Market.run, rtb.Market.start):
        assert list(inspect.signature(method).parameters) == ["self", *RUN_ARGUMENTS]


def get_tables(market_type, settings):
    result = create_market(market_type, settings).run()
    return [table.rows() for table in (result.summary, result.timeline, result.exchange)]


@functools.cache
def get_default_tables(market_type):
    return get_tables(market_type, {})


def get_outcome(market_type, key, prerequisites):
    """Return "acts", "inert" or "refused" for the setting `key`."""
    class_name, parameter = key.split(".")
    value = {
        "Exchange.pricing": "gsp" if market_type.pricing == "first" else "first",
        "Exchange.billing": "impression" if market_type.billing == "click" else "click",
    }.get(key, CASES[key].value)
    try:
        actual = get_tables(market_type, prerequisites | {key: value})
    except rtb.InputError as error:
        expected_name = {"FrequencyCap": "cap", "Ad": "ad"}.get(class_name, parameter)
        assert expected_name in str(error)
        return "refused"
    if prerequisites or class_name not in ("Market", "Bidder", "Exchange"):
        baseline = get_tables(market_type, prerequisites | {class_name: None})
    else:
        baseline = get_default_tables(market_type)
    return "inert" if actual == baseline else "acts"


@pytest.mark.parametrize(
    ("market_type", "key"),
    [
        pytest.param(
            market_type,
            key,
            id="-".join([key, *market_type]),
            marks=[] if market_type in QUICK_MARKET_TYPES else [pytest.mark.slow],
        )
        for market_type in ALL_MARKET_TYPES
        for key in CASES
        if market_type.traffic in CLASS_TRAFFIC_TYPES.get(key.partition(".")[0], TRAFFIC_TYPES)
    ],
)
def test_a_setting_acts_or_is_refused(market_type, key):
    case = CASES[key]
    is_supported = market_type.traffic in case.traffic_types
    if is_supported:
        assert get_outcome(market_type, key, case.prerequisites) == "acts"
    if case.prerequisites or not is_supported:
        accepted = ["refused", "acts"] if is_supported else ["refused"]
        if case.inert_reason and (is_supported or market_type.billing == "click"):
            accepted.append("inert")
        assert get_outcome(market_type, key, {}) in accepted


@pytest.mark.parametrize("traffic_type", TRAFFIC_TYPES)
def test_the_arguments_of_run_act(traffic_type):
    market = create_market(SYNTHETIC._replace(traffic=traffic_type), {"Jitter": None})
    fractions = []
    result = market.run(**RUN_ARGUMENTS | {"progress": fractions.append})
    assert not result.summary.equals(market.run().summary)
    assert len(result.auctions.filter(bidder="a")) == result.summary["impressions"][0]
    assert len(result.bid_log("a")) == result.summary["bids"][0]
    assert fractions


@pytest.mark.parametrize(
    ("name", "value"), [("seed", -1), ("record", 5), ("watch", "nobody"), ("progress", 7)]
)
def test_bad_arguments_of_run_are_refused(name, value):
    with pytest.raises(rtb.InputError, match=f"{name}.*{value}"):
        create_market(SYNTHETIC, {}).run(**{name: value})


PER_IMPRESSION = {"Bidder.strategy": strategies.PerImpression(lambda requests: 0.2)}
NO_FEATURES = {"SyntheticTraffic.features": 0}
NEVER_RETRAINED = {"Bidder.retrain_every": None, "Bidder.ad": ["red", "blue"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Exchange.report_lag": 60}, "report_lag=60.* pacer"),
        ({"Bidder.model": models.EU(), "Bidder.retrain_every": None}, "model=EU.*never fitted"),
        ({"Exchange.quality": models.CE(), "Exchange.retrain_every": None}, "quality=CE.*never"),
        ({"Exchange.disclose": "price"}, "disclose='price'"),
        (PER_IMPRESSION | {"Exchange.squash": 0.5}, "squash=0.5.* per click"),
        (NO_FEATURES | {"SyntheticTraffic.signal": 2}, "signal=2 .*features=0"),
        (NO_FEATURES | {"Conversions.signal": 2}, "Conversions signal=2 .*features=0"),
        ({"SyntheticTraffic.outside": None, "Drift.price": 1}, "price=1 .*outside=None"),
        ({"Budget.total": None, "Budget.stop_latency": 5}, "'a'.*stop_latency=5"),
        (NEVER_RETRAINED | {"Jitter.fade": 60}, "'a'.*fade=60.*retrain_every=None"),
        (NEVER_RETRAINED | {"Bidder.memory": 60}, "'a'.*memory=60.*retrain_every=None"),
    ],
)
def test_unused_settings_are_refused_unless_allowed(settings, message):
    market = create_market(SYNTHETIC, settings)
    with pytest.raises(rtb.InputError, match=f"(?s){message}.*allow_unused=True"):
        market.run()
    assert replace(market, allow_unused=True).run().summary["bids"][0] > 0


def test_a_bidder_that_a_process_adds_is_checked():
    def add_bidder(sim):
        yield sim.wait("1h")
        sim.add(rtb.Bidder("late", models.Constant(0.1), memory=60))

    with pytest.raises(rtb.InputError, match=r"'late'.*memory=60"):
        create_market(SYNTHETIC, {"Market.processes": [add_bidder]}).run()


class OverriddenExchange(rtb.Exchange):
    def clear(self, scores, seed=0):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Market.exchange": OverriddenExchange()}, "OverriddenExchange.*overrides clear"),
        ({"Bidder.model": models.EU(budget=5)}, r"'a'.*EU\(budget=5\).*Bidder\(budget="),
        ({"Exchange.quality": models.CE(budget=5)}, r"exchange.*CE\(budget=5\)"),
        ({"Budget.enforce": "no"}, "enforce must be True or False, not 'no'"),
        (
            {"Market.traffic": CustomTraffic(), "Bidder.model": models.Oracle(hidden=False)},
            r"hidden=False.*CustomTraffic",
        ),
        ({"Market.traffic": CustomTraffic(), "Bidder.model": models.Logged()}, "no `pctr`"),
    ],
)
def test_contradictions_are_refused_even_if_unused_settings_are_allowed(settings, message):
    with pytest.raises(rtb.InputError, match=message):
        create_market(SYNTHETIC, settings | {"Market.allow_unused": True})
