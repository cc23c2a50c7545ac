"""Built-in pacers that a market updates together behave as if `update` were called on each."""

import copy

import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, pacing
from rtbsim.pacing import Goal

LIMITED = Goal("clicks", cpc=0.1)
PACERS = [
    pacing.Dual(),
    pacing.Dual(step=2, goal=LIMITED),
    pacing.ReturnOnSpend(goal=LIMITED),
    pacing.PID("5min"),
    pacing.PID("5min", on="ecpc", target=0.1),
    pacing.ModelPredictive("5min"),
    pacing.Recommended("5min"),
    pacing.Throttle("5min"),
    pacing.AsFastAsPossible("5min"),
]


class Wrapper:
    def __init__(self, pacer):
        self.pacer = pacer
        self.interval = pacer.interval

    def update(self, status):
        return self.pacer.update(status)


class LearningWrapper(Wrapper):
    uses_weights = True

    def learn(self, log, time):
        self.pacer.learn(log, time)


def wrap_pacer(pacer):
    return (LearningWrapper if isinstance(pacer, pacing.ModelPredictive) else Wrapper)(pacer)


def create_market(pacer, report_lag):
    settings = {
        "removed": {"budget": 6},
        "short": {"budget": 3, "end": "4h 2min"},
        "periodic": {"budget": rtb.Budget(per_period=2, period="150min")},
        "late": {"budget": 3, "start": "7min", "targeting": pl.col("time") % 7200 < 3600},
        "linear": {"budget": 6, "strategy": rtb.strategies.Linear(cap=0.02)},
        "iv": {"budget": 6, "model": models.IV(), "retrain_every": "3h"},
        "changed": {"budget": 6},
    }

    def create_bidder(name, **overrides):
        defaults = {"model": models.Oracle(hidden=False), "pacer": pacer, "ad": name}
        return rtb.Bidder(name, **defaults | overrides)

    def change_market(sim):
        yield sim.wait("2h")
        sim.remove("removed")
        sim.add(create_bidder("added", budget=4))
        yield sim.wait("61min")
        sim.bidders["changed"].budget = 9
        sim.bidders["changed"].value = 2

    return rtb.Market(
        rtb.SyntheticTraffic(30_000, ctr=0.03),
        [create_bidder(name, **overrides) for name, overrides in settings.items()],
        rtb.Exchange([1, 0.7, 0.5], report_lag=report_lag),
        duration="8h",
        processes=[change_market],
    )


@pytest.mark.parametrize("report_lag", [0, "12min"])
@pytest.mark.parametrize("pacer", PACERS, ids=lambda pacer: type(pacer).__name__)
def test_group_update_equals_single_updates(pacer, report_lag):
    grouped = create_market(pacer, report_lag).run()
    single = create_market(wrap_pacer(pacer), report_lag).run()
    assert (grouped.summary["spend"] > 0).sum() >= 4
    assert grouped.timeline.equals(single.timeline)


def start_run(pacer, **settings):
    bidders = [
        rtb.Bidder(name, models.Oracle(), budget=2, pacer=pacer, ad=name, **settings)
        for name in "ab"
    ]
    return rtb.Market(rtb.SyntheticTraffic(20_000), bidders, report_every="1h").start()


def test_live_pacer_shows_the_current_multiplier():
    run = start_run(pacing.Dual())
    run.advance(3599)
    multipliers = [run.bidders[name].pacer.multiplier for name in "ab"]
    timeline = run.finish().timeline
    assert multipliers == timeline.filter(time=0)["multiplier"].to_list()
    assert multipliers[0] != multipliers[1]


def test_changes_to_a_live_pacer_take_effect():
    run = start_run(pacing.Dual())
    run.advance(3 * 3600)
    run.bidders["a"].pacer.step = 0
    run.bidders["a"].pacer.multiplier = 0.01
    timeline = run.finish().timeline.filter(pl.col("time") >= 3 * 3600)
    assert timeline.filter(bidder="a")["multiplier"].unique().to_list() == [0.01]
    assert timeline.filter(bidder="b")["multiplier"].n_unique() > 10


@pytest.mark.parametrize("copy_pacer", [copy.copy, copy.deepcopy])
def test_copy_of_a_live_pacer_is_independent(copy_pacer):
    run = start_run(pacing.Dual())
    run.advance(3600)
    pacer = run.bidders["a"].pacer
    multiplier = pacer.multiplier
    duplicate = copy_pacer(pacer)
    run.advance(7200)
    assert duplicate.multiplier == multiplier != pacer.multiplier


def test_update_of_a_subclass_is_called():
    class CappedDual(pacing.Dual):
        def update(self, status):
            super().update(status)
            self.multiplier = min(self.multiplier, 0.02)
            return self.multiplier

    assert start_run(CappedDual()).finish().timeline["multiplier"].max() == 0.02


def test_error_in_a_group_names_its_bidder():
    def remove_budget(sim):
        yield sim.wait("1h")
        sim.bidders["b"].budget = None

    pacer = pacing.Dual(goal=Goal("clicks"))
    bidders = [rtb.Bidder(name, models.Oracle(), budget=2, pacer=pacer) for name in "abc"]
    market = rtb.Market(rtb.SyntheticTraffic(1000), bidders, processes=[remove_budget])
    with pytest.raises(rtb.BidderError, match=r"'b' at 3600 s.*maximise='clicks' needs a budget"):
        market.run()
