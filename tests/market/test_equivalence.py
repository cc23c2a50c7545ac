"""The batched engine against one SimPy event per request, and invariants of budgets and seeds."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import rtbsim as rtb
from rtbsim import models, pacing, strategies
from rtbsim.results.aggregation import LOSS_REASONS
from tests.market.markets import (
    DURATION,
    MARKET_TYPES,
    PLANS,
    REQUEST_VALUES,
    TARGETINGS,
    ChecksumPacer,
    OwnTraffic,
    ScheduledChange,
    bid_on_every_auction_field,
    bid_on_every_request_field,
    draw_market,
)
from tests.market.reference import ReferenceSimulator

seeds = st.integers(0, 1000)


def assert_statuses_equal(statuses, expected_statuses):
    for status, expected in zip(statuses, expected_statuses, strict=True):
        expected_fields = vars(expected).copy()
        expected_wins = expected_fields.pop("won")
        fields = status._asdict() | {"remaining": status.remaining}
        wins = fields.pop("won")
        assert fields == pytest.approx(expected_fields, rel=1e-7, abs=1e-10)
        assert (wins is None) == (expected_wins is None)
        for name in () if wins is None else expected_wins.dtype.names:
            np.testing.assert_allclose(wins[name], expected_wins[name], rtol=1e-7)


def assert_equals_reference(market, seed):
    run = market.start(seed, record=True)
    result = run.finish()
    reference = ReferenceSimulator(market, seed)
    for name, runtime in reference.bidders.items():
        if runtime.pacer:
            assert_statuses_equal(run.bidders[name].pacer.statuses, runtime.pacer.statuses)
    auctions = result.auctions
    if not market.exchange.explore:
        auctions = auctions.with_columns(propensity=None)
    columns = ["request", "time", "slot", "bidder", "score", "price", "cost", "click", "propensity"]
    assert auctions.select(columns).rows() == reference.sales
    assert result.summary["bidder"].to_list() == list(reference.bidders)
    for row in result.summary.iter_rows(named=True):
        stats = reference.bidders[row["bidder"]].stats
        for name in ("requests", "bids", "impressions", "clicks", "conversions", *LOSS_REASONS):
            assert row.get(name, 0) == stats[name] / 1e6, (row["bidder"], name)
        for name in ("spend", "over_delivery"):
            assert row.get(name, 0) == stats[name] / 1e9, (row["bidder"], name)
        assert row["value"] == stats["value"]
        if "expected_clicks" in row:
            assert row["expected_clicks"] == pytest.approx(stats["expected_clicks"], rel=1e-12)
    assert sum_billionths(result.exchange["outside_revenue"]) == reference.outside_revenue
    assert sum_billionths(result.exchange["revenue"]) == sum_billionths(result.summary["spend"])
    assert sum_billionths(result.timeline["spend"]) == sum_billionths(result.summary["spend"])


def sum_billionths(amounts):
    return sum(round(amount * 1e9) for amount in amounts)


@pytest.mark.parametrize("source", ["synthetic", "log"])
def test_engine_equals_reference_when_events_coincide_and_every_input_is_read(source):
    traffic = rtb.SyntheticTraffic(
        86_400,
        features=2,
        ctr=0.3,
        outside=None,
        curve=rtb.Curve([1, 3, 0.5], 70),
        floors=rtb.Floors(0.1, share=0.5),
        users=rtb.Users(30),
        conversions=rtb.Conversions(0.5, delay=rtb.Delay(60), window=90),
        click_delay=30,
    )
    if source == "log":
        x0, x1, price = np.random.default_rng(0).random((3, DURATION))
        columns = {"x0": x0, "x1": x1, "price": price / 4, "click": np.arange(DURATION) % 2}
        log = pl.DataFrame(columns).with_columns(time=pl.int_range(DURATION), floor=0.05)
        traffic = rtb.LogTraffic(log, click_delay=30)
    request_strategy = strategies.PerImpression(bid_on_every_request_field)
    paced_strategy = strategies.PerImpression(bid_on_every_request_field, paces_click_value=True)
    auction_strategy = strategies.PerAuction(bid_on_every_auction_field)
    bidders = [
        rtb.Bidder(
            f"b{index}",
            models.Logistic([-1.5, 0.2 * index, 0.1]),
            strategy=strategy,
            pacer=ChecksumPacer(50, False, itemised=index % 2),
            budget=[rtb.Budget(12, 5, 100), 15][index % 2],
            plan=PLANS[index % 3],
            targeting=[None, *TARGETINGS][index],
            start=50 * (index > 1),
        )
        for index, strategy in enumerate(
            [request_strategy, paced_strategy, auction_strategy, auction_strategy]
        )
    ]
    changes = [
        ScheduledChange(100, "value", "b0", 2),
        ScheduledChange(200, "budget", "b1", 25),
        ScheduledChange(300, "budget", "b2", rtb.Budget(40)),
        ScheduledChange(350, "budget", "b3", rtb.Budget(per_period=3, period=100)),
        ScheduledChange(400, "budget", "b3", 4),
        ScheduledChange(450, "reserve", None, 0.2),
    ]
    lag = 20 * (source == "log")
    exchange = rtb.Exchange(pricing="first", quality=models.Logistic([-1, 0, 0.5]), report_lag=lag)
    assert_equals_reference(rtb.Market(traffic, bidders, exchange, DURATION, processes=changes), 0)


@pytest.mark.parametrize("market_type", MARKET_TYPES)
@settings(max_examples=50)
@given(data=st.data(), seed=seeds)
def test_engine_equals_reference_on_generated_markets(market_type, data, seed):
    assert_equals_reference(data.draw(draw_market(market_type)), seed)


@pytest.mark.slow
@settings(max_examples=1000)
@given(draw_market(), seeds)
def test_engine_equals_reference_on_many_markets(market, seed):
    assert_equals_reference(market, seed)


@pytest.mark.parametrize("billing", ["impression", "click"])
def test_engine_equals_reference_across_blocks(billing):
    traffic = rtb.SyntheticTraffic(18_000, 2, 0.1, users=rtb.Users(3000, fatigue=0.2))
    bidders = [
        rtb.Bidder(
            f"b{index}",
            models.Logistic([-2, 0.3 * index, 0.2]),
            budget=rtb.Budget(per_period=8 * (index + 1), period="5h"),
            pacer=ChecksumPacer(5000, index == 1),
            cap=rtb.FrequencyCap(2, "8h") if index % 2 else None,
        )
        for index in range(4)
    ]
    exchange = rtb.Exchange([1, 0.5], quality=models.Logistic([-2, 0.5, 0]), billing=billing)
    rate_increase = ScheduledChange(50_000.5, "rate", None, 1.5)
    assert_equals_reference(rtb.Market(traffic, bidders, exchange, processes=[rate_increase]), 1)


def test_engine_equals_reference_across_blocks_with_own_truth_and_request_values():
    bidders = [
        rtb.Bidder("a", models.Oracle(), REQUEST_VALUES[2], ad="a", pacer=ChecksumPacer(50, False)),
        rtb.Bidder("b", models.Oracle(hidden=False), ad=["a", "b"]),
    ]
    changes = [
        ScheduledChange(560, "value", "b", REQUEST_VALUES[0]),
        ScheduledChange(570, "add", None, rtb.Bidder("late", models.Oracle(), ad="c")),
        ScheduledChange(590, "value", "a", 2),
    ]
    traffic = OwnTraffic(None, rtb.Delay(20, 90), row_count=9000)
    assert_equals_reference(rtb.Market(traffic, bidders, duration=DURATION, processes=changes), 0)


def test_engine_equals_reference_with_more_caps_than_a_word_holds():
    rng = np.random.default_rng(0)
    bidders = [
        rtb.Bidder(
            f"b{index}", models.Logistic(rng.normal(size=3)), budget=3, cap=rtb.FrequencyCap(1)
        )
        for index in range(70)
    ]
    traffic = rtb.SyntheticTraffic(300, 2, users=rtb.Users(10))
    assert_equals_reference(rtb.Market(traffic, bidders, rtb.Exchange([1, 0.5, 0.2])), 2)


@settings(max_examples=40)
@given(draw_market(), seeds)
def test_billed_spend_never_exceeds_a_budget(market, seed):
    result = replace(market, processes=(), report_every=12.5).run(seed)
    for bidder in market.bidders:
        budget = rtb.Budget.from_value(bidder.budget)
        if budget.enforce and not budget.stop_latency:
            rows = result.timeline.filter(bidder=bidder.name)
            assert budget.total is None or sum_billionths(rows["spend"]) <= sum_billionths(
                [budget.total]
            )
            for period in rows.with_columns(index=pl.col("time") // budget.period).partition_by(
                "index"
            ):
                assert budget.per_period is None or sum_billionths(
                    period["spend"]
                ) <= sum_billionths([budget.per_period])


def split_batches(sim):
    while True:
        yield sim.env.timeout(sim.market.end / 997)


def assert_independent_of_execution(market, seed):
    """Other batches, bidder order and recording, and a bidder that never bids, change nothing."""
    idle = rtb.Bidder("idle", value=0, pacer=pacing.Dual(market.end / 77))
    variant = replace(
        market, bidders=[idle, *market.bidders[::-1]], processes=[*market.processes, split_batches]
    )
    baseline = market.run(seed)
    result = variant.run(seed, True, watch=[bidder.name for bidder in market.bidders])
    for table, order in (("summary", ["bidder"]), ("timeline", ["bidder", "time"])):
        actual = getattr(result, table).filter(pl.col("bidder") != "idle").sort(order)
        assert_frame_equal(getattr(baseline, table).sort(order), actual, check_exact=True)
    assert_frame_equal(baseline.exchange, result.exchange, check_exact=True)
    return baseline


@settings(max_examples=30)
@given(draw_market(), seeds)
def test_result_does_not_depend_on_the_execution(market, seed):
    assert_independent_of_execution(market, seed)


@pytest.mark.parametrize("quality", [None, models.CE()])
def test_learners_do_not_depend_on_the_execution(quality):
    traffic = rtb.SyntheticTraffic(60_000, 3, 0.05, rtb.Outside(correlation=0.4))
    settings = {"budget": 150, "pacer": pacing.Dual(), "retrain_every": "4h", "history_rows": 700}
    bidders = [
        rtb.Bidder(model_class.__name__, model_class(), **settings)
        for model_class in (models.CE, models.EU, models.IV)
    ]
    bidders.append(rtb.Bidder("ads", ad=["a", "b"], choice=rtb.strategies.Thompson(), **settings))
    market = rtb.Market(
        traffic,
        bidders,
        rtb.Exchange([1, 0.6], quality=quality, retrain_every="5h"),
        allow_unused=True,
    )
    result = assert_independent_of_execution(market, 3)
    assert all(model.fitted for model in result.models.values())
    assert not market.bidders[0].model.fitted
    assert not market.run(4).summary.equals(result.summary)
