"""What a user's process can read and change."""

import pytest

import rtbsim as rtb
from rtbsim import models


def run_with_change(change, budget=None):
    def process(sim):
        yield sim.wait("1d")
        change(sim)

    traffic = rtb.SyntheticTraffic(2000, outside=rtb.Outside(0.1, 0))
    bidder = rtb.Bidder("a", models.Constant(0.5), budget=budget)
    return rtb.Market(
        traffic, [bidder], duration="3d", processes=[process], report_every="1d"
    ).run()


@pytest.mark.parametrize(
    ("get_target", "name"),
    [
        (lambda sim: sim, "reserve"),
        (lambda sim: sim, "end"),
        (lambda sim: sim, "traffic"),
        (lambda sim: sim.exchange, "pricing"),
        (lambda sim: sim.traffic, "ctr"),
        (lambda sim: sim.bidders["a"], "bid"),
        (lambda sim: sim.bidders["a"], "pacer"),
        (lambda sim: sim.bidders["a"], "index"),
    ],
)
def test_assignment_without_effect_is_refused(get_target, name):
    with pytest.raises(rtb.InputError, match=rf"{name} = 5: .*sim\.exchange\.reserve"):
        run_with_change(lambda sim: setattr(get_target(sim), name, 5))


def set_budget_to_60(sim):
    sim.bidders["a"].budget = 60


@pytest.mark.parametrize(
    ("budget", "expected_budget", "expected_spend"),
    [
        (rtb.Budget(per_period=20), rtb.Budget(per_period=60), [20, 60, 60]),
        (rtb.Budget(None, 20, "2d"), rtb.Budget(None, 60, "2d"), [20, 40, 60]),
        (rtb.Budget(20, stop_latency=1), rtb.Budget(60, stop_latency=1), [20, 40, 0]),
        (20, 60, [20, 40, 0]),
    ],
)
def test_number_replaces_only_the_budget_amount(budget, expected_budget, expected_spend):
    result = run_with_change(set_budget_to_60, budget)
    assert result.bidders["a"].budget == expected_budget
    assert result.timeline["spend"].to_list() == pytest.approx(expected_spend, abs=0.11)


def test_number_is_refused_for_a_budget_with_two_amounts():
    with pytest.raises(rtb.InputError, match=r"60 could replace total \(90\) or per_period \(20\)"):
        run_with_change(set_budget_to_60, rtb.Budget(90, 20))


def test_started_run_has_the_same_handles():
    bidder = rtb.Bidder("a", models.Constant(0.5), budget=rtb.Budget(per_period=1))
    run = rtb.Market(rtb.SyntheticTraffic(100), [bidder]).start()
    run.advance(3600)
    with pytest.raises(rtb.InputError, match=r"cannot set sim\.reserve"):
        run.reserve = 5
    set_budget_to_60(run)
    assert run.finish().bidders["a"].budget == rtb.Budget(per_period=60)
