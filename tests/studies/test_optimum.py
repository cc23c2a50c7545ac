import math

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from scipy.optimize import linprog

import rtbsim as rtb
from rtbsim import models, pacing, strategies
from rtbsim.studies import hindsight

ORACLE = models.Oracle()


def create_market(exchange=None, requests=600, traffic=None, processes=(), burn_in=0, **settings):
    bidder = rtb.Bidder("me", **{"model": ORACLE} | settings)
    rivals = [rtb.Bidder(ad, model=ORACLE, value=0.6, ad=ad) for ad in "ab"]
    traffic = rtb.SyntheticTraffic(requests, **traffic or {})
    return rtb.Market(
        traffic, [bidder, *rivals], exchange or rtb.Exchange(), None, burn_in, processes
    )


def create_uniform_log(row_count, seed=0):
    pctr, price = np.random.default_rng(seed).random((2, row_count))
    return pl.DataFrame({"click": np.zeros(row_count, np.int8), "price": price, "pctr": pctr})


def run_on_log(log, exchange=None, **settings):
    bidder = rtb.Bidder("me", model=models.Logged(), **settings)
    return rtb.Market(rtb.LogTraffic(log), [bidder], exchange or rtb.Exchange()).run(watch="me")


def solve_linear_programme(result, goal, budget, limit=None):
    """A variable for each request and slot; a request takes at most one slot."""
    rows = result.trace("me").collect()
    exchange = result.market.exchange
    slots = np.array(exchange.slots)
    rivals = rows["rivals"].to_numpy()
    weight = rows["request_weight"].to_numpy()[:, None]
    cost = rivals * slots * weight
    if exchange.pricing == "vcg":
        cost = (rivals * -np.diff(slots, append=0))[:, ::-1].cumsum(axis=1)[:, ::-1] * weight
    outcome = rows["pctr"].to_numpy()[:, None] * slots * weight
    if goal == "conversions":
        outcome = outcome * rows["true_cvr"].to_numpy()[:, None]
    gain = outcome * result.bidders["me"].value - cost if goal == "profit" else outcome
    period = rows["time"].to_numpy()[:, None] // budget.period
    limits = [(cost, budget.total)]
    limits += [(cost * (period == p), budget.per_period) for p in np.unique(period)]
    limits += [(cost - limit * outcome, 0)] if limit else []
    limits = [
        (1e4 * coefficients.ravel(), 1e4 * bounds)
        for coefficients, bounds in limits
        if bounds is not None
    ]
    one_slot = sparse.kron(sparse.eye(len(rows)), np.ones((1, len(slots))))
    coefficients = sparse.vstack([one_slot, *(sparse.csr_array(row[None]) for row, _ in limits)])
    bounds = np.append(np.ones(len(rows)), [amount for _, amount in limits])
    return -linprog(-1e6 * gain.ravel(), coefficients, bounds).fun / 1e6


@pytest.mark.parametrize("pricing", ["gsp", "vcg"])
@pytest.mark.parametrize("slots", [[1.0], [1.0, 0.9, 0.3], [0.8, 0.5, 0.5, 0.45]])
def test_the_benchmark_is_the_linear_programmes_optimum(pricing, slots):
    exchange = rtb.Exchange(slots, 0.0002, pricing)
    traffic = {"conversions": rtb.Conversions()}
    result = create_market(exchange, 300, traffic, value=1.5).run(3, watch="me")
    budgets = [(None, None), (0.05, None), (None, 0.02), (0.06, 0.02), (0.0, None)]
    for total, per_period in budgets:
        budget = rtb.Budget(total, per_period, "6h")
        for goal, limit in [("profit", 0.4), ("clicks", 0.4), ("conversions", 5.0)]:
            for optional_limit in (None, limit):
                optimum = hindsight(result, "me", goal, budget, limit=optional_limit)
                expected = solve_linear_programme(result, goal, budget, optional_limit)
                assert optimum.benchmark == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_weighted_rows_match_the_linear_programme():
    log = create_uniform_log(400).with_columns(weight=1 + 20.5 * (pl.int_range(400) % 3))
    result = run_on_log(log, budget=150)
    optimum = hindsight(result, "me")
    assert optimum.benchmark == pytest.approx(
        solve_linear_programme(result, "profit", rtb.Budget(150))
    )
    assert optimum.achieved == pytest.approx(result.summary["predicted_clicks"][0] - 150)


def test_uniform_values_and_prices():
    row_count = 60_000
    optimum = hindsight(run_on_log(create_uniform_log(row_count), budget=row_count / 24), "me")
    assert optimum.threshold == pytest.approx(1 / 2, rel=0.02)
    assert optimum.benchmark / row_count == pytest.approx(1 / 8, rel=0.02)
    assert optimum.share == pytest.approx(1 / 3, rel=0.04)  # unpaced, it gets 1/24


@pytest.mark.parametrize(("spend", "multiplier"), [(None, 1.0), (1 / 48, 0.5)])
def test_first_price_on_uniform_values_and_prices(spend, multiplier):
    # The best bid is φv/2: it spends φ²/12 and wins a value of φ/6.
    row_count = 60_000
    half_bid_strategy = strategies.Linear(multiplier / 2)
    result = run_on_log(
        create_uniform_log(row_count), rtb.Exchange(pricing="first"), strategy=half_bid_strategy
    )
    optimum = hindsight(result, "me", budget=spend and spend * row_count)
    assert optimum.benchmark / row_count == pytest.approx(
        multiplier / 6 - multiplier**2 / 12, rel=0.025
    )
    assert optimum.threshold == pytest.approx(multiplier, rel=0.05)
    assert optimum.share == pytest.approx(1, abs=0.02)


def test_first_price_with_fixed_rivals_picks_the_best_slot():
    fixed_rivals = [rtb.Bidder(str(p), model=models.Constant(p)) for p in (0.2, 0.1)]
    for pctr, profit in [(0.25, 0.5 * 0.15), (0.5, 0.3), (0.05, 0)]:
        bidder = rtb.Bidder("me", model=models.Constant(pctr))
        traffic = rtb.SyntheticTraffic(200, outside=None)
        exchange = rtb.Exchange([1, 0.5], 0, "first")
        result = rtb.Market(traffic, [bidder, *fixed_rivals], exchange).run(watch="me")
        assert hindsight(result, "me").benchmark == pytest.approx(
            profit * result.summary["bids"][0]
        )


def change_value(sim):
    yield sim.wait("9h")
    sim.bidders["me"].value = 3.0
    yield sim.wait("9h")
    sim.remove("me")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"exchange": rtb.Exchange([1, 0.7, 0.2], pricing="vcg")},
        {"exchange": rtb.Exchange(explore=0.2)},
        {"exchange": rtb.Exchange(click_reserve=0.8)},
        {"exchange": rtb.Exchange(quality=ORACLE, billing="click", squash=0.5)},
        {"exchange": rtb.Exchange(quality=ORACLE, squash=0.5)},
        {"exchange": rtb.Exchange(quality=models.Constant(0.004), billing="click")},
        {"start": "5h", "end": "14h", "targeting": pl.col("x0") > 0},
        {"processes": [change_value]},
        {"burn_in": "7h"},
    ],
)
def test_a_truthful_bidder_without_a_budget_reaches_the_benchmark(settings):
    result = create_market(**settings).run(1, watch="me")
    optimum = hindsight(result, "me")
    assert optimum.benchmark > 0
    assert optimum.share == pytest.approx(1, abs=1e-5)
    if not (result.market.exchange.explore or result.market.exchange.billing == "click"):
        assert optimum.achieved == pytest.approx(result.summary["expected_profit"][0], rel=1e-5)


def test_an_unwatched_bidder_is_run_again():
    paced_market = create_market(requests=3000, budget=0.5, pacer=pacing.Dual("30min"))
    optimum = hindsight(paced_market.run(2), "me")
    assert optimum == hindsight(paced_market.run(2, watch="me"), "me")
    assert 0 < optimum.share < 1
    assert optimum.benchmark_spend == pytest.approx(0.5)


def test_a_run_that_cannot_be_repeated_is_refused():
    sim = create_market().create_simulation(0)
    sim.advance(3600)
    sim.bidders["me"].apply_control(0.1)
    with pytest.raises(rtb.InputError, match="watch="):
        hindsight(sim.finish(), "me")


def test_the_budget_is_the_final_one_less_the_burn_ins_spend():
    def cut_budget(sim):
        yield sim.wait("1h")
        sim.bidders["me"].budget = 0.3

    result = create_market(budget=5.0, processes=[cut_budget], burn_in="4h").run(watch="me")
    optimum = hindsight(result, "me")
    assert optimum.benchmark_spend < 0.29
    assert optimum.benchmark_spend == pytest.approx(result.summary["spend"][0], abs=1e-3)


def test_the_true_ctr_shows_the_loss_of_a_poor_model():
    result = create_market(model=models.Constant(0.003)).run(watch="me")
    assert hindsight(result, "me").share == pytest.approx(1, abs=1e-5)
    assert hindsight(result, "me", truth=True).share < 0.9


@pytest.mark.parametrize("pricing", ["gsp", "first"])
def test_the_share_is_nan_if_the_optimum_buys_nothing(pricing):
    optimum = hindsight(
        create_market(rtb.Exchange([1, 0.5], 0, pricing), value=0.0).run(watch="me"), "me"
    )
    assert optimum.benchmark == 0
    assert math.isnan(optimum.share)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("you",), "no bidder"), (("me", "reach"), "goal"), (("me", "conversions"), "needs traffic")],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(rtb.InputError, match=message):
        hindsight(create_market().run(watch="me"), *arguments)
