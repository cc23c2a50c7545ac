"""Each pacer's formula, on constructed statuses."""

import math

import numpy as np
import pytest

from rtbsim import InputError, pacing
from rtbsim.exchange.per_auction import Auction
from rtbsim.pacing import Goal, Status
from rtbsim.pacing.spend_estimator import SpendEstimator
from rtbsim.traffic import Curve


def create_status(update_index, spend=0.0, cost=0.0, **overrides):
    """Return one of 100 updates at intervals of a minute, with a flat plan and a budget of 100."""
    fields = dict.fromkeys(Status._fields, 0.0) | {
        "time": 60.0 * update_index,
        "time_left": 60.0 * (100 - update_index),
        "period": 0,
        "budget": 100.0,
        "spend": spend,
        "planned_spend": float(update_index),
        "share_done": update_index / 100,
        "share_last": 0.01 * (update_index > 0),
        "share_next": 0.01,
        "multiplier": 1.0,
        "click_value": 1.0,
        "elapsed": 60.0 * (update_index > 0),
        "requests": 1000.0 * (update_index > 0),
        "bids": 1000.0 * (update_index > 0),
        "cost": cost,
        "won": None,
    }
    return Status(**fields | overrides)


def test_dual_moves_by_the_relative_gap_over_the_root_of_the_updates_left():
    dual = pacing.Dual("1min", step=0.5)
    first = dual.update(create_status(0))
    assert dual.update(create_status(1, 3.0, 3.0)) == pytest.approx(
        first * math.exp(0.5 / 10 * (1 - 3))
    )


def test_pid_increments_add_up_to_the_positional_form():
    pid = pacing.PID(on="win_rate", target=0.2, kp=0.3, ki=0.1, kd=0.05)
    errors = [0.0]
    for update_index, wins in enumerate([100, 150, 260, 210], 1):
        errors.append(1 - wins / 200)
        log_multiplier = 0.3 * errors[-1] + 0.1 * sum(errors) + 0.05 * (errors[-1] - errors[-2])
        assert pid.update(create_status(update_index, wins=wins)) == pytest.approx(
            math.exp(log_multiplier)
        )


def test_pid_has_no_integral_windup():
    pid = pacing.PID(on="win_rate", target=0.2, kp=0.0, ki=0.5, low=-2)
    max_multiplier = [pid.update(create_status(update_index)) for update_index in range(1, 60)][-1]
    assert max_multiplier == pytest.approx(math.exp(5))
    assert pid.update(create_status(60, wins=400)) == pytest.approx(math.exp(4.5))


def test_throttle_follows_the_published_steps():
    throttle = pacing.Throttle()
    rates = [
        throttle.update(create_status(update_index, spend)).throttle
        for update_index, spend in enumerate([0, 0.5, 2, 4])
    ]
    assert rates == pytest.approx([0.1, 0.11, 0.121, 0.1089])


def test_smart_cuts_from_the_bottom_layer_and_keeps_a_trial():
    smart = pacing.Smart("1min", layers=3, start=1.0)
    smart.update(create_status(0))
    won = np.zeros(30, [("pctr", float), ("cost", float)])
    won["pctr"] = np.arange(1, 31) / 1000
    won["cost"] = 0.06
    rates = smart.update(create_status(1, 1.8, 1.8, won=won)).throttle(
        np.array([0.001, 0.015, 0.03])
    )
    target = 98.2 / 99
    assert rates == pytest.approx([0.01 * target / 0.6, (target - 0.6) / 0.6, 1.0])


@pytest.mark.parametrize("coupling", ["joint", "min"])
def test_return_on_spend_couples_its_duals_as_published(coupling):
    pacer = pacing.ReturnOnSpend("1min", coupling=coupling, goal=Goal("clicks", ros=1.0))
    pacer.update(create_status(0))
    duals = []
    for update_index in range(1, 6):  # over the plan, and with cost above value
        status = create_status(
            update_index, 2.0 * update_index, 2.0, predicted_clicks=1.0, clicks=1.0, value=1.0
        )
        multiplier = pacer.update(status)
        duals.append((pacer.limit_dual, pacer.budget_dual))
    assert (np.diff(duals, axis=0) > 0).all()
    limit, budget = duals[-1]
    joint = (1 + limit) / (limit + budget)
    minimum = min((1 + limit) / limit, 1 / budget)
    assert multiplier == pytest.approx(joint if coupling == "joint" else minimum)


def test_descent_lowers_its_bid_by_the_gap_to_the_plan():
    rule = pacing.DualDescent(step=2.0, plan=Curve.flat(), compile=False)

    def compute_bid(time, remaining, cost):
        auction = Auction(time, 100 - time, 0.01, 1.0, 0.0, 0.5, 10.0, remaining, 0, False, cost)
        return rule.rule(rule.state, auction)

    first = compute_bid(0.0, 10.0, 0.0)
    gap = 0.04 * (1 - 1.0 / (9.0 * 0.04))
    assert compute_bid(4.0, 9.0, 1.0) == pytest.approx(first * math.exp(2 / 0.2 * gap), rel=1e-3)


@pytest.mark.parametrize("lag", [0, 1, 7])
def test_pending_spend_is_counted_once(lag):
    costs = np.random.default_rng(0).uniform(0.5, 1.5, 40)
    reported = np.append(np.zeros(lag), costs)
    estimator = SpendEstimator()
    for update_index, cost in enumerate(costs):
        reported_status = create_status(
            update_index + 1,
            reported[: update_index + 1].sum(),
            reported[update_index],
            wins=5,
            predicted_value=4 * cost,
        )
        corrected_status = estimator.add_unreported_spend(reported_status)
        if update_index >= lag:
            assert corrected_status.spend == pytest.approx(costs[: update_index + 1].sum())
    assert estimator.lag == lag


@pytest.mark.parametrize(
    ("create_component", "message"),
    [
        (lambda: Goal("reach"), "one of"),
        (lambda: Goal(cpc=1, ros=2), "one limit"),
        (lambda: Goal(cpc=0), "cpc"),
        (lambda: pacing.Dual(goal="clicks"), "Goal"),
        (lambda: pacing.Dual("often"), "not a duration"),
        (lambda: pacing.Dual(step=math.nan), "step"),
        (lambda: pacing.PID(on="ecpc"), "needs a target"),
        (lambda: pacing.PID(on="win_rate", target=2), "target"),
        (lambda: pacing.PID(low=1, high=0), "high"),
        (lambda: pacing.Smart(layers=0), "layers"),
        (lambda: pacing.DualDescent(goal=Goal(cpc=1)), "no cost limit"),
        (
            lambda: pacing.Dual(goal=Goal("clicks")).update(create_status(0, budget=math.inf)),
            "a budget",
        ),
    ],
)
def test_bad_settings_are_refused(create_component, message):
    with pytest.raises(InputError, match=message):
        create_component()


def test_overspend_is_recovered_in_intervals_without_requests():
    dual = pacing.Dual("1min")
    dual.update(create_status(0))
    capped_multiplier = dual.update(
        create_status(1, 25.0, 25.0)
    )  # 20 times the target spend, plus 5
    assert dual.update(create_status(2, 25.0)) == capped_multiplier
    for update_index in range(3, 10):
        dual.update(create_status(update_index, 25.0, requests=0.0))
    assert dual.update(create_status(10, 25.0)) > capped_multiplier
