"""Each parameter of each pacer and strategy acts or is refused, in each kind of market."""

import functools
import inspect
import re
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, pacing, strategies
from rtbsim.pacing import Goal

DURATION = 7200
REQUEST_COUNT = 600
MARKET_TYPES = ["default", "first price", "click billing", "log", "no budget", "no retraining"]
CLICKS = Goal("clicks")
LIMITED = {"goal": Goal("clicks", cpc=0.15)}
TIGHT_LIMIT = {"goal": Goal("clicks", cpc=0.02)}
BASE = {"base": 0.1, "mean_ctr": 0.3}
INTERPRETED = {"compile": False}
TABLE = INTERPRETED | {
    "prices": [1] * 30,
    "mean_ctr": 0.3,
    "budget": 2,
    "episode": 50,
    "tick": 0.01,
}


def bid_from_state(state, auction):
    return state[0]


def bid_half_value(requests):
    return np.minimum(requests.click_value / 2, 0.4)


# For each class: the baseline arguments, then each parameter's changed value.
CASES = [
    (pacing.AsFastAsPossible, {}, {"interval": "1h"}),
    (pacing.Throttle, {}, {"interval": "3min", "step": 0.3, "start": 0.5}),
    (pacing.Smart, {"layers": 2}, {"interval": "3min", "layers": 3, "trial": 0.3, "start": 0.5}),
    (pacing.Dual, {}, {"interval": "3min", "step": 0.2, **TIGHT_LIMIT}),
    (pacing.Dual, LIMITED, {"interval": "3min", "step": 0.2}),
    (
        pacing.ModelPredictive,
        {},
        {"interval": "3min", "step": 0.2, "memory": "20min", **TIGHT_LIMIT},
    ),
    (pacing.Recommended, {}, {"interval": "3min", "drift": 50, "gain": 0.1, **TIGHT_LIMIT}),
    (pacing.ReturnOnSpend, {}, {"interval": "3min", "step": 0.2, **TIGHT_LIMIT}),
    (pacing.ReturnOnSpend, LIMITED, {"coupling": "min", "limit_step": 0.5}),
    (pacing.PID, {}, {"interval": "3min", "kp": 0.2, "ki": 0.1, "kd": 0.1, "low": -1, "high": -3}),
    (pacing.PID, {"on": "ecpc", "target": 0.2}, {"on": "win_rate", "target": 0.4, **LIMITED}),
    (pacing.DualDescent, INTERPRETED, {"step": 1, "plan": rtb.Curve([1, 3], "1h"), "goal": CLICKS}),
    (Goal, {"cpc": 2}, {"maximise": "clicks", "cpc": 0.1}),
    (Goal, {}, {"cpa": 0.2, "ros": 10}),
    (pacing.Control, {}, {"multiplier": 0.5, "throttle": 0.5}),
    (strategies.Manual, {"level": 0.5}, {"level": 0.3, "spread": 1}),
    (
        strategies.TargetCPA,
        {"cpa": 1, "prior": 0.5},
        {"cpa": 2, "prior": 0.2, "model": models.Constant(0.1)},
    ),
    (strategies.Linear, {}, {"scale": 0.5, "tick": 0.1, "cap": 0.1}),
    (strategies.Linear, BASE, {"base": 0.2, "mean_ctr": 0.1}),
    (strategies.ORTB, {}, {"c": 0.01, "lam": 3}),
    (strategies.Shading, {}, {"explore": 0.5, "conditional": False}),
    (
        strategies.RLB,
        TABLE,
        {"prices": [9] * 5, "mean_ctr": 0.1, "budget": 0.2, "episode": 20, "tick": 0.02},
    ),
    (
        strategies.PerClick,
        {"f": bid_half_value},
        {"f": lambda requests: 0.2, "paces_click_value": True},
    ),
    (
        strategies.PerImpression,
        {"f": bid_half_value},
        {"f": lambda requests: 0.2, "paces_click_value": True},
    ),
    (
        strategies.PerAuction,
        {"rule": bid_from_state, "state": [0.1]},
        {"rule": lambda state, auction: 0.3, "state": [0.2]},
    ),
    (strategies.Epsilon, {}, {"share": 0.9}),
]
ARGUMENT_CLASSES = {strategies.RequestBatch, pacing.Status, strategies.Requests}
"""Created by the market and passed to user code, so not settings."""
SPEED_PARAMETERS = {"compile"}
"""Other tests assert that these leave results unchanged."""


def test_every_parameter_has_a_case():
    classes = {getattr(module, name) for module in (pacing, strategies) for name in module.__all__}
    parameters = {
        (cls, name)
        for cls in classes - ARGUMENT_CLASSES
        for name in inspect.signature(cls).parameters.keys() - SPEED_PARAMETERS
    }
    assert {(cls, name) for cls, _, changes in CASES for name in changes} == parameters


@dataclass
class ConstantPacer:
    control: pacing.Control
    interval = "1h"

    def update(self, status):
        return self.control


@functools.cache
def create_traffic(is_log):
    if is_log:
        pctr, price, draw = np.random.default_rng(0).random((3, REQUEST_COUNT))
        times = np.arange(REQUEST_COUNT) * DURATION / REQUEST_COUNT
        columns = {"time": times, "pctr": pctr, "price": price / 3, "click": draw < pctr}
        return rtb.LogTraffic(pl.DataFrame(columns))
    conversions = rtb.Conversions(0.5, delay="1min")
    return rtb.SyntheticTraffic(
        REQUEST_COUNT * 86400 / DURATION, 2, 0.3, curve=rtb.Curve.flat(), conversions=conversions
    )


def get_bidder_settings(component):
    if isinstance(component, Goal):
        return {"pacer": pacing.Dual(goal=component), "budget": 500}
    if isinstance(component, pacing.Control):
        return {"pacer": ConstantPacer(component)}
    if isinstance(component, strategies.Epsilon):
        return {"choice": component, "ad": ["a", "b"]}
    if isinstance(component, pacing.AsFastAsPossible):
        return {"pacer": component, "budget": rtb.Budget(10, enforce=False)}
    if isinstance(component, pacing.DualDescent):
        return {"strategy": component, "budget": 500}
    if isinstance(component, strategies.RLB):
        return {"strategy": component}
    if isinstance(component, strategies.Strategy):
        return {"strategy": component, "pacer": ConstantPacer(pacing.Control(0.9)), "budget": 500}
    return {"pacer": component}


def create_market(component, market_type):
    settings = {"budget": 10, "retrain_every": "40min"} | get_bidder_settings(component)
    settings |= {"no budget": {"budget": None}, "no retraining": {"retrain_every": None}}.get(
        market_type, {}
    )
    exchange = {
        "first price": rtb.Exchange(pricing="first"),
        "click billing": rtb.Exchange(quality=models.Oracle(), billing="click"),
    }.get(market_type, rtb.Exchange())
    bidder = rtb.Bidder(
        "a", models.Logged() if market_type == "log" else models.Oracle(), **settings
    )
    return rtb.Market(create_traffic(market_type == "log"), [bidder], exchange, DURATION)


def compute_bids(cls, arguments, market_type):
    """Return the bid on every request, or None if the settings are refused."""
    try:
        market = create_market(cls(**arguments), market_type)
    except rtb.InputError:
        return None
    if market.find_unused_settings():
        return None
    return market.run(watch=["a"]).trace("a").collect()["bid"].to_list()


@pytest.mark.parametrize("market_type", MARKET_TYPES)
@pytest.mark.parametrize(
    ("cls", "baseline", "changes"), CASES, ids=[case[0].__name__ for case in CASES]
)
def test_parameter_acts_or_is_refused(cls, baseline, changes, market_type):
    baseline_bids = compute_bids(cls, baseline, market_type)
    bids = {
        name: compute_bids(cls, baseline | {name: value}, market_type)
        for name, value in changes.items()
    }
    assert [name for name in changes if bids[name] and bids[name] == baseline_bids] == []
    if market_type == "default":
        assert baseline_bids
        assert all(bids.values())


@pytest.mark.parametrize(
    ("create_component", "market_type", "message"),
    [
        (pacing.Recommended, "no budget", "Recommended.* no effect without a budget"),
        (pacing.Throttle, "no budget", "Throttle.* no effect without a budget"),
        (pacing.DualDescent, "no budget", "DualDescent.* no effect without a budget"),
        (lambda: pacing.Dual(step=2, **LIMITED), "no budget", "step=2 has no effect"),
        (pacing.ModelPredictive, "no retraining", "never learns"),
        (strategies.Shading, "no retraining", "never learns"),
        (strategies.ORTB, "no retraining", "never learns"),
        (strategies.RLB, "no retraining", "never learns"),
        (lambda: Goal(cpa=1), "log", "no conversions"),
        (lambda: pacing.DualDescent(goal=Goal("conversions")), "log", "no conversions"),
        (lambda: pacing.ReturnOnSpend(coupling="min"), "default", "coupling='min' has no effect"),
        (lambda: pacing.Smart(layers=1, trial=0.5), "default", "trial=0.5 has no effect"),
        (lambda: pacing.PID(on="ecpc", target=1, goal=CLICKS), "default", "goal=.* has no effect"),
    ],
)
def test_refusal_names_the_setting(create_component, market_type, message):
    try:
        (refusal,) = create_market(create_component(), market_type).find_unused_settings()
    except rtb.InputError as error:
        refusal = str(error)
    assert re.search(message, refusal)


def test_quality_is_refused_unless_a_bid_uses_it():
    def create_quality_market(strategy):
        bidder = rtb.Bidder("a", models.Constant(0.5), strategy=strategy)
        exchange = rtb.Exchange(pricing="first", quality=models.Constant(0.2))
        return rtb.Market(rtb.SyntheticTraffic(50), [bidder], exchange)

    (refusal,) = create_quality_market(strategies.Truthful()).find_unused_settings()
    assert re.search(r"quality=.* no effect with billing='impression'", refusal)
    market = create_quality_market(strategies.PerClick(lambda requests: requests.click_value))
    assert market.run().summary["cpm"][0] == pytest.approx(200)
