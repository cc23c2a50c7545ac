"""The plan follows the traffic that a bidder is eligible for."""

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, pacing, strategies

IS_MORNING = (pl.col("time") % 86400).is_between(6 * 3600, 12 * 3600)
HOURS = np.arange(24)
MORNING_MASK = (HOURS >= 6) & (HOURS < 12)
TYPICAL_RATES = np.array(rtb.Curve.typical().rates[:24])


def compute_hourly_plan(targeting, traffic=None, duration="1d", **settings):
    settings.setdefault("budget", 1.0)
    bidder = rtb.Bidder("a", models.Constant(0.01), targeting=targeting, **settings)
    market = rtb.Market(
        traffic or rtb.SyntheticTraffic(10), [bidder], duration=duration, report_every="1h"
    )
    return market.run().timeline["planned_spend"].to_numpy()


def normalize_rates(rates):
    return rates / rates.sum()


@pytest.mark.parametrize(
    ("targeting", "fractions", "tolerance"),
    [
        (IS_MORNING, MORNING_MASK, 1e-9),
        ((pl.col("time") // 3600).cast(pl.Int64).is_in(range(6, 12)), MORNING_MASK, 1e-9),
        (IS_MORNING & (pl.col("x0") > 0), MORNING_MASK, 1e-9),
        (pl.all_horizontal(pl.col("x0") > 0, IS_MORNING), MORNING_MASK, 1e-9),
        (pl.when(pl.col("x0") > 0).then(IS_MORNING), MORNING_MASK, 1e-9),
        (pl.col("time") < 5400, np.clip(1.5 - HOURS, 0, 1), 1e-9),
        (pl.col("x0") > 2, 1, 1e-9),
        # Four standard errors of a fraction of 0.5 in 4,096 sampled requests.
        (IS_MORNING | (pl.col("x0") > 0), np.where(MORNING_MASK, 1, 0.5), 0.0625),
    ],
)
def test_plan_is_the_curve_times_the_eligible_fraction(targeting, fractions, tolerance):
    expected = normalize_rates(TYPICAL_RATES * fractions)
    assert compute_hourly_plan(targeting) == pytest.approx(expected, rel=tolerance)


def test_plan_follows_a_threshold_that_moves_with_time():
    from scipy.special import ndtr

    expected = normalize_rates(TYPICAL_RATES * ndtr((HOURS + 0.5) / 12 - 1))
    plan = compute_hourly_plan(pl.col("x0") < pl.col("time") / 43200 - 1)
    assert plan == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(("plan", "rates"), [("even", 1), (rtb.Curve(HOURS + 1), HOURS + 1)])
def test_explicit_plan_is_restricted_to_eligible_times(plan, rates):
    expected = normalize_rates(MORNING_MASK * rates)
    assert compute_hourly_plan(IS_MORNING, plan=plan) == pytest.approx(expected)


def test_plan_outside_the_targeted_times_is_refused():
    with pytest.raises(rtb.InputError, match="rate 0 at every time that targeting selects"):
        compute_hourly_plan(IS_MORNING, plan=rtb.Curve([0, 1], "12.5h"))


def test_daily_plan_covers_a_period_that_outlasts_the_run():
    plan = compute_hourly_plan(IS_MORNING, duration="9h", budget=rtb.Budget(per_period=1))
    assert plan == pytest.approx(normalize_rates(TYPICAL_RATES * MORNING_MASK)[:9])


@pytest.mark.parametrize(
    ("targeting", "fractions"),
    [(pl.col("hour").is_between(6, 11), MORNING_MASK), (pl.col("x0") > 1, np.ones(24))],
)
def test_plan_follows_log_features_only_if_they_depend_on_time(targeting, fractions):
    times = np.arange(0, 86400, 2)
    noise = np.random.default_rng(0).normal(size=len(times))
    log = pl.DataFrame({"time": times, "hour": times // 3600, "x0": noise, "click": 0, "price": 1})
    plan = compute_hourly_plan(targeting, rtb.LogTraffic(log))
    assert plan == pytest.approx(normalize_rates(fractions))


def test_plan_follows_the_hour_feature_of_fitted_traffic():
    times = np.arange(0, 86400, 30)
    price, draw = np.random.default_rng(0).random((2, len(times)))
    log = pl.DataFrame({"time": times, "hour": times // 3600, "click": draw < 0.1, "price": price})
    plan = compute_hourly_plan(pl.col("hour").is_between(6, 11), rtb.SyntheticTraffic.fit(log))
    assert plan[MORNING_MASK].sum() == pytest.approx(1)


def test_bidders_with_similar_targeting_get_their_own_plans():
    bidders = [
        rtb.Bidder(str(hour), budget=1, targeting=(pl.col("time") // 3600).is_in([float(hour)]))
        for hour in range(3)
    ]
    market = rtb.Market(rtb.SyntheticTraffic(10), bidders, duration="3h", report_every="1h")
    plans = market.run().timeline["planned_spend"].to_numpy().reshape(3, 3)
    assert plans == pytest.approx(np.eye(3))


def run_paced(controller, traffic, duration="1d", **settings):
    parameter = "strategy" if isinstance(controller, strategies.Strategy) else "pacer"
    bidder = rtb.Bidder(
        "a", models.Oracle(), retrain_every="4h", **{parameter: controller}, **settings
    )
    return rtb.Market(traffic, [bidder], duration=duration, report_every="1h").run().timeline


CONTROLLER_CLASSES = [
    pacing.Recommended,
    pacing.Dual,
    pacing.PID,
    pacing.ReturnOnSpend,
    pacing.ModelPredictive,
    pacing.Smart,
    pacing.Throttle,
    pacing.DualDescent,
    strategies.RLB,
]


@pytest.mark.parametrize("cls", CONTROLLER_CLASSES)
def test_daypart_spends_as_much_as_the_same_flight(cls):
    traffic = rtb.SyntheticTraffic(50_000)
    daypart = run_paced(cls(), traffic, budget=3, targeting=IS_MORNING)
    flight = run_paced(cls(), traffic, budget=3, start="6h", end="12h")
    assert daypart["spend"].sum() > flight["spend"].sum() - 0.01 * 3


@pytest.mark.parametrize("cls", CONTROLLER_CLASSES)
def test_mixed_targeting_spends_each_daily_budget(cls):
    """Afternoon supply barely exceeds the plan, so part of a morning shortfall stays unspent."""
    targeting = (IS_MORNING & (pl.col("x1") > 0)) | (pl.col("x2") > 1.8)
    traffic = rtb.SyntheticTraffic(50_000)
    timeline = run_paced(
        cls(), traffic, "2d", budget=rtb.Budget(per_period=1.5), targeting=targeting
    )
    hourly_spend = timeline["spend"].to_numpy().reshape(2, 24)
    assert hourly_spend.sum(axis=1).min() > 0.9 * 1.5
    assert hourly_spend[:, :9].sum() < 0.5 * 3


def test_dual_descent_uses_the_plan_of_the_bidder():
    def compute_spend(controller, curve, **settings):
        traffic = rtb.SyntheticTraffic(10_000, curve=curve)
        return run_paced(controller, traffic, budget=1.0, **settings)["spend"].to_list()

    flat = rtb.Curve.flat()
    assert compute_spend(pacing.DualDescent(), flat) == compute_spend(
        pacing.DualDescent(plan=flat), flat
    )
    midday = rtb.Curve([0, 1, 1, 0], "6h")
    spend = compute_spend(pacing.DualDescent(), flat, plan=midday)
    assert spend == compute_spend(pacing.DualDescent(plan=midday), flat)
    assert sum(spend[6:18]) == pytest.approx(sum(spend))
    assert sum(spend) == pytest.approx(1, rel=0.02)
