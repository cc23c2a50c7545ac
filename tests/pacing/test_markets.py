"""Pacers in markets: known answers, goals, and the faults seen in ad servers."""

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, pacing, studies
from rtbsim.pacing import Goal

SCALING_PACERS = [pacing.Dual, pacing.PID, pacing.Recommended]
THROTTLING_PACERS = [pacing.Throttle, pacing.Smart]
ALL_PACERS = [*SCALING_PACERS, *THROTTLING_PACERS, pacing.ModelPredictive, pacing.DualDescent]


def create_bidder(pacer, name="a", **settings):
    parameter = "strategy" if isinstance(pacer, rtb.strategies.Strategy) else "pacer"
    defaults = {"model": models.Oracle(), "budget": 4.0, "retrain_every": "4h", parameter: pacer}
    return rtb.Bidder(name, **defaults | settings)


def run_market(pacer, *, traffic=None, market=(), **settings):
    """A budget of 4 is about a quarter of what this bidder would spend."""
    traffic = rtb.SyntheticTraffic(**{"requests_per_day": 20_000, "hidden": 0} | (traffic or {}))
    return rtb.Market(
        traffic, [create_bidder(pacer, **settings)], report_every="1h", **dict(market)
    ).run(1)


def get_spend(result):
    return result.timeline["spend"].to_numpy()


def compute_pace(result):
    return get_spend(result) / result.timeline["planned_spend"].to_numpy()


@pytest.mark.parametrize(
    ("pacer_class", "utility"),
    [(pacer_class, 1 / 8) for pacer_class in (*SCALING_PACERS, pacing.ModelPredictive)]
    + [(pacing.Throttle, 1 / 24)],
)
def test_uniform_values_and_prices(pacer_class, utility):
    request_count = 86_400
    rng = np.random.default_rng(0)
    log = pl.DataFrame(
        {
            "click": np.zeros(request_count, "i1"),
            "price": rng.random(request_count),
            "pctr": rng.random(request_count),
        }
    )
    bidder = create_bidder(pacer_class(), model=models.Logged(), budget=request_count / 24)
    result = rtb.Market(rtb.LogTraffic(log), [bidder]).run()
    value, cost = result.summary.select("predicted_clicks", "spend").row(0)
    assert (value - cost) / request_count == pytest.approx(utility, rel=0.03)
    if pacer_class is not pacing.Throttle:
        assert result.timeline["multiplier"].median() == pytest.approx(0.5, abs=0.015)


def test_dual_descent_is_equal_interpreted_and_compiled():
    request_count = 3000
    rng = np.random.default_rng(0)
    log = pl.DataFrame(
        {
            "click": np.zeros(request_count, "i1"),
            "price": rng.random(request_count),
            "pctr": rng.random(request_count),
        }
    )
    rules = [
        pacing.DualDescent(plan=rtb.Curve.flat(), compile=is_compiled)
        for is_compiled in (False, True)
    ]
    bidders = [
        create_bidder(rule, model=models.Logged(), budget=request_count / 24) for rule in rules
    ]
    interpreted, compiled = (
        rtb.Market(rtb.LogTraffic(log), [bidder]).run().summary for bidder in bidders
    )
    assert interpreted.equals(compiled)
    assert (interpreted["predicted_clicks"] - interpreted["spend"])[
        0
    ] / request_count == pytest.approx(1 / 8, rel=0.1)


@pytest.mark.parametrize("pacer_class", [pacing.Dual, pacing.Recommended])
def test_two_first_price_pacers_settle_at_the_equilibrium(pacer_class):
    """One good, values (1, 1), budgets (0.3, 0.4): both multipliers are 0.7."""
    request_count = 86_400
    log = pl.DataFrame({"click": np.zeros(request_count, "i1"), "price": np.zeros(request_count)})
    bidders = [
        create_bidder(
            pacer_class("20s"), name, model=models.Constant(1.0), budget=share * request_count
        )
        for name, share in (("a", 0.3), ("b", 0.4))
    ]
    result = rtb.Market(rtb.LogTraffic(log), bidders, rtb.Exchange(pricing="first")).run()
    settled = result.timeline.group_by("bidder").agg(pl.col("multiplier").median())
    assert settled["multiplier"].to_list() == pytest.approx([0.7, 0.7], abs=0.02)


@pytest.mark.parametrize("pacer_class", ALL_PACERS)
def test_no_overspend_by_the_last_payment_or_in_a_spike(pacer_class):
    result = run_market(pacer_class(), traffic={"bursts": [rtb.Burst("23h", "10min", 30)]})
    assert 0.95 * 4 <= result.summary["spend"][0] <= 4


@pytest.mark.parametrize("pacer_class", [*ALL_PACERS, pacing.AsFastAsPossible])
def test_pacer_keeps_an_unenforced_budget(pacer_class):
    assert (
        0.97 * 4
        <= get_spend(run_market(pacer_class(), budget=rtb.Budget(4, enforce=False))).sum()
        <= 1.02 * 4
    )


@pytest.mark.parametrize("pacer_class", ALL_PACERS)
def test_budget_decrease_does_not_stop_delivery(pacer_class):
    def lower_budget(sim):
        yield sim.wait("12h")
        sim.bidders["a"].budget = 8 * 0.5

    hourly_spend = get_spend(
        run_market(pacer_class(), budget=8.0, market={"processes": [lower_budget]})
    )
    plan = np.array(rtb.Curve.typical().rates[12:24])
    pace = hourly_spend[12:] / (plan / plan.sum() * hourly_spend[12:].sum())
    assert pace.reshape(-1, 3).mean(axis=1).min() > 0.4
    assert hourly_spend.sum() == pytest.approx(4, rel=0.03)


@pytest.mark.parametrize("pacer_class", ALL_PACERS)
def test_no_burst_at_midnight_after_an_evening_outage(pacer_class):
    """Unspent budget at the end of a day raises bids, which must not carry over."""
    outage = rtb.Burst("21h", "3h", 0.2)
    daily_budget = rtb.Budget(per_period=8)
    settings = {"duration": "26h"}
    result = run_market(
        pacer_class(),
        budget=daily_budget,
        traffic={"bursts": [outage], "requests_per_day": 40_000},
        market=settings,
    )
    assert compute_pace(result)[24] < 1.8


@pytest.mark.parametrize("pacer_class", SCALING_PACERS)
def test_negligible_remainder_counts_as_exhausted(pacer_class):
    spent = get_spend(run_market(pacer_class()))[:12].sum()

    def exhaust_budget(sim):
        yield sim.wait("12h")
        sim.bidders["a"].budget = spent + 3e-9

    result = run_market(pacer_class(), market={"processes": [exhaust_budget]})
    multipliers = result.timeline["multiplier"].to_numpy()
    assert multipliers[12:].max() <= 1.05 * multipliers[11]
    assert result.timeline["bids"][13:].sum() == 0
    assert studies.pacing_measures(result, "a")["exhausted_at"] == 0.5


@pytest.mark.parametrize("pacer_class", SCALING_PACERS)
def test_low_morning_traffic_raises_bids_only_with_a_flat_plan(pacer_class):
    shaped, flat = (
        run_market(pacer_class(), plan=plan).timeline["multiplier"] for plan in ("traffic", "even")
    )
    assert shaped[3:6].mean() / shaped[18:21].mean() == pytest.approx(1, abs=0.2)
    assert flat[3:6].mean() / flat[18:21].mean() > 1.5


@pytest.mark.parametrize("pacer_class", SCALING_PACERS)
def test_outage_causes_no_windup(pacer_class):
    result = run_market(pacer_class(), traffic={"bursts": [rtb.Burst("11h", "3h", 0)]})
    assert result.timeline["multiplier"][13] == result.timeline["multiplier"][11]


@pytest.mark.parametrize("pacer_class", [*SCALING_PACERS, *THROTTLING_PACERS])
def test_nothing_is_spent_where_the_plan_is_empty(pacer_class):
    hourly_spend = get_spend(run_market(pacer_class(), plan=rtb.Curve([0, 1, 1, 0], "6h")))
    assert hourly_spend[:6].sum() == hourly_spend[18:].sum() == 0
    assert hourly_spend.sum() > 0.97 * 4


def test_the_throttle_admits_its_share():
    class OneThirdThrottle:
        interval = "1h"

        def update(self, status):
            return pacing.Control(throttle=1 / 3)

    bids, requests = (
        run_market(OneThirdThrottle(), budget=None).summary.select("bids", "requests").row(0)
    )
    assert abs(bids - requests / 3) < 4 * np.sqrt(requests * 2 / 9)


@pytest.mark.parametrize("pacer_class", ALL_PACERS)
def test_the_currency_unit_does_not_matter(pacer_class):
    """This includes prices per impression against prices per thousand."""
    profits = [
        run_market(
            pacer_class(),
            value=unit,
            budget=4 * unit,
            traffic={"outside": rtb.Outside(0.0015 * unit)},
        ).summary["expected_profit"][0]
        / unit
        for unit in (1.0, 1000.0)
    ]
    assert profits[0] == pytest.approx(profits[1], rel=0.02)


@pytest.mark.parametrize("pacer_class", [pacing.Dual, pacing.Recommended])
@pytest.mark.parametrize("requests", [1e4, pytest.param(1e8, marks=pytest.mark.slow)])
def test_defaults_suit_any_volume(pacer_class, requests):
    budget = requests / 5000
    result = run_market(
        pacer_class(), budget=budget, traffic={"requests_per_day": requests, "features": 1}
    )
    assert get_spend(result).sum() > 0.99 * budget
    assert studies.pacing_measures(result, "a")["plan_deviation"] < 0.05


@pytest.mark.parametrize("pacer_class", [pacing.Dual, pacing.Recommended])
def test_a_learner_is_paced_from_a_cold_start(pacer_class):
    result = run_market(
        pacer_class(), model=models.CE(), budget=10.0, traffic={"requests_per_day": 50_000}
    )
    measures = studies.pacing_measures(result, "a")
    assert measures["budget_used"] > 0.99
    assert measures["plan_deviation"] < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("pacer_class", [pacing.Dual, pacing.Recommended])
def test_small_budgets_with_equal_pctrs_last_the_flight(pacer_class):
    bidders = [
        create_bidder(pacer_class(), f"b{i}", model=models.Constant(0.003), budget=0.5 + i % 3 / 2)
        for i in range(24)
    ]
    result = rtb.Market(rtb.SyntheticTraffic(30_000), bidders, duration="2d").run()
    first_day = result.timeline.filter(pl.col("time") < 86400)["spend"].sum()
    assert first_day / 24 == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("lag", ["30min", "1h"])
def test_recommended_compensates_for_report_lag(lag):
    settings = {"exchange": rtb.Exchange(report_lag=lag)}
    unenforced_budget = rtb.Budget(4, enforce=False)
    hourly_spend = get_spend(
        run_market(pacing.Recommended(), budget=unenforced_budget, market=settings)
    )
    assert hourly_spend.sum() == pytest.approx(4, rel=0.005)


@pytest.mark.parametrize("pacer_class", [pacing.Dual, pacing.Recommended])
def test_click_billing(pacer_class):
    settings = {"exchange": rtb.Exchange(quality=models.Oracle(), billing="click")}
    result = run_market(
        pacer_class(), budget=40.0, traffic={"requests_per_day": 200_000}, market=settings
    )
    assert studies.pacing_measures(result, "a")["plan_deviation"] < 0.05
    assert get_spend(result).sum() > 0.97 * 40


@pytest.mark.parametrize("pacer_class", SCALING_PACERS)
def test_only_a_goal_of_clicks_bids_above_value(pacer_class):
    profit, clicks = (
        run_market(pacer_class(goal=Goal(goal)), budget=25.0) for goal in ("profit", "clicks")
    )
    assert profit.timeline["multiplier"].max() == 1
    assert get_spend(profit).sum() < 0.8 * 25
    assert clicks.timeline["multiplier"].median() > 1.3
    assert get_spend(clicks).sum() > 0.99 * 25


@pytest.mark.parametrize("pacer_class", [pacing.Dual, pacing.Recommended, pacing.ReturnOnSpend])
@pytest.mark.parametrize("budget", [None, 1e4])
@pytest.mark.parametrize(
    ("limit", "cpc"), [({"cpc": 0.2}, 0.2), ({"ros": 2.0}, 0.5), ({"cpa": 0.6}, 0.3)]
)
def test_a_limit_is_approached_and_kept(pacer_class, budget, limit, cpc):
    """The pCTR is half the truth, so the limit must be learnt from reported outcomes."""
    traffic_settings = {"ctr": 0.1, "conversions": rtb.Conversions(0.5, delay="1min", signal=0)}
    theta = rtb.SyntheticTraffic(hidden=0, **traffic_settings).coefficients() - np.eye(9)[0] * 0.7
    goal = Goal("clicks", **limit)
    result = run_market(
        pacer_class(goal=goal),
        model=models.Logistic(theta),
        budget=budget,
        traffic=traffic_settings,
    )
    tolerance = 0.1 if pacer_class is pacing.ReturnOnSpend else 0.03  # no correction of past excess
    if budget:
        assert studies.pacing_measures(result, "a", goal)["violation"] < tolerance
    assert result.summary["ecpc"][0] == pytest.approx(cpc, rel=tolerance + 0.04)


@pytest.mark.parametrize(("on", "target"), [("win_rate", 0.3), ("ecpc", 0.25)])
def test_pid_holds_its_target(on, target):
    pid = pacing.PID(on=on, target=target)
    result = run_market(pid, budget=None, traffic={"ctr": 0.1}, market={"burn_in": "8h"})
    assert result.summary[on][0] == pytest.approx(target, rel=0.07)


@pytest.mark.parametrize("pacer_class", ALL_PACERS)
def test_second_run_equals_the_first(pacer_class):
    market = rtb.Market(
        rtb.SyntheticTraffic(20_000), [create_bidder(pacer_class(), budget=0.3)], duration="5h"
    )
    assert market.run(3).summary.equals(market.run(3).summary)


@pytest.mark.parametrize("pacer_class", ALL_PACERS)
def test_zero_budget_and_no_budget(pacer_class):
    settings = {"duration": "1h"}
    assert get_spend(run_market(pacer_class(), budget=0, market=settings)).sum() == 0
    unpaced = run_market(None, budget=None, market=settings)
    unbudgeted = run_market(pacer_class(), budget=None, market=settings | {"allow_unused": True})
    assert get_spend(unbudgeted) == pytest.approx(get_spend(unpaced))


def test_recommended_excludes_an_outage_from_its_forecast():
    """At this volume, a single interval without requests is not significant."""
    traffic = {"requests_per_day": 8000, "bursts": [rtb.Burst("6h", "8h", 0)]}
    pace = compute_pace(run_market(pacing.Recommended(), budget=2.0, traffic=traffic))
    assert pace[14:17].mean() / pace[19:22].mean() == pytest.approx(1, abs=0.3)


def test_smart_opens_cheap_layers_when_wins_are_few():
    result = run_market(pacing.Smart(start=0.5), budget=1.2, traffic={"requests_per_day": 2500})
    assert get_spend(result).sum() > 0.95 * 1.2


def test_recommended_discounts_the_previous_period_volume():
    traffic_settings = {"bursts": [rtb.Burst("1d", "1d", 0.4)]}
    daily_budget = rtb.Budget(per_period=2.5)
    result = run_market(
        pacing.Recommended(),
        budget=daily_budget,
        traffic=traffic_settings,
        market={"duration": "2d"},
    )
    assert compute_pace(result)[28:44].mean() == pytest.approx(1, abs=0.12)


def test_recommended_is_steady_on_weighted_rows():
    request_count = 6000
    rng = np.random.default_rng(0)
    log = pl.DataFrame(
        {
            "click": np.zeros(request_count, "i1"),
            "price": rng.random(request_count),
            "pctr": rng.random(request_count),
        }
    )
    log = log.with_columns(time=pl.int_range(request_count) * 14.4, weight=80.0)
    bidder = create_bidder(
        pacing.Recommended(), model=models.Logged(), budget=80 * request_count / 96
    )
    result = rtb.Market(rtb.LogTraffic(log), [bidder]).run(watch="a")
    assert studies.hindsight(result, "a").share > 0.97
