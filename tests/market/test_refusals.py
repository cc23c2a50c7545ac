"""Invalid input gets an error that names its cause, and edge cases run."""

import itertools
import math
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtbsim as rtb
from rtbsim import models, pacing, strategies
from rtbsim.units import parse_duration

TRAFFIC = rtb.SyntheticTraffic(500)
LOG = pl.DataFrame({"click": [0, 1], "price": [0.1, 0.2]})
FIXED = models.Constant(0.01)
CLICK_BILLING = rtb.Exchange(quality=FIXED, billing="click")


def create_market(traffic=TRAFFIC, exchange=None, processes=(), **settings):
    bidder = rtb.Bidder("ann", **{"model": FIXED} | settings)
    return rtb.Market(traffic, [bidder], exchange or rtb.Exchange(), processes=processes)


def create_impression_settings(function):
    return {"strategy": strategies.PerImpression(function)}


class ConstantOutput:
    interval = 600

    def __init__(self, output):
        self.output = output

    def update(self, status):
        return self.output

    def fit(self, log):
        return self

    predict = update


class StrategyWithoutUnit(strategies.Strategy):
    def bids(self, requests):
        return requests.click_value


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: create_market(budget=-1), "'ann'.*budget.*-1"),
        (lambda: create_market(budget=math.nan), "'ann'.*budget.*nan"),
        (lambda: create_market(budget=1e10), "'ann'.*budget.*4e\\+09"),
        (lambda: create_market(value=-1), "'ann'.*value.*-1"),
        (lambda: create_market(value=math.nan), "'ann'.*value.*nan"),
        (lambda: create_market(value=1e308), "'ann'.*value.*1e\\+15"),
        (lambda: create_market(value=10**400), "'ann'.*value must be finite"),
        (lambda: create_market(ad=list(map(str, range(1001)))), "'ann'.*ads.*1 to 1,000"),
        (lambda: create_market(history_rows=1), "'ann'.*history_rows"),
        (lambda: rtb.Market(TRAFFIC, itertools.repeat(rtb.Bidder("a"))), "at most 10,000"),
        (lambda: rtb.Exchange(range(10**12)), "1 to 64"),
        (lambda: rtb.Exchange([1, [0.5]]), "position effect.*must be a number"),
        (lambda: rtb.Exchange(2), "slots.*must be a list"),
        (lambda: rtb.Curve(range(10**12)), "at most 1,000,000"),
        (lambda: strategies.RLB([1, 1], 0.1, 1e300, tick=1e-9), "budget.*4e\\+09"),
        (lambda: create_market(value="2"), "'ann'.*value must be a number"),
        (lambda: create_market(model=models.CE), "call it, as CE\\(\\)"),
        (
            lambda: create_market(strategy=lambda r: r.pctr),
            "PerClick\\(f\\) or strategies.PerImpression",
        ),
        (lambda: create_market(strategy=StrategyWithoutUnit()), "state its unit.*`per_click`"),
        (lambda: create_market(strategy=strategies.Shading), "call it, as Shading\\(\\)"),
        (lambda: strategies.PerAuction(max, {"spent": 0}), "state must be numbers"),
        (lambda: create_market(pacer=object()), "interval"),
        (lambda: create_market(retrain_every="often"), "'ann'.*not a duration"),
        (lambda: create_market(start="2h", end="1h"), "flight ends before"),
        (lambda: create_market(start="2d"), "starts after"),
        (lambda: create_market(cap=rtb.FrequencyCap(1)), "no returning users"),
        (lambda: create_market(strategy=strategies.TargetCPA(1)), "no conversions"),
        (lambda: create_market(model=models.Logged()), "no `pctr`"),
        (
            lambda: create_market(exchange=CLICK_BILLING, **create_impression_settings(len)),
            "bills per click",
        ),
        (lambda: create_market(rtb.LogTraffic(LOG), model=models.Oracle()), "no true CTR"),
        (lambda: create_market(rtb.LogTraffic(LOG), rtb.Exchange([1, 0.5])), "only one slot"),
        (lambda: rtb.Market(TRAFFIC, [rtb.Bidder("a"), rtb.Bidder("a")]), "duplicate name.*'a'"),
        (lambda: rtb.Market(TRAFFIC, [rtb.Bidder("a")] * 10_001), "at most 10,000"),
        (lambda: rtb.Market(TRAFFIC, [], burn_in="1d"), "burn_in"),
        (lambda: rtb.Market(TRAFFIC, [], report_every="1ms"), "raise report_every"),
        (lambda: rtb.Exchange(billing="click"), "quality"),
        (lambda: rtb.Exchange([0.5, 1]), "best position first"),
        (lambda: rtb.Exchange([1] * 65), "1 to 64"),
        (lambda: rtb.Exchange(pricing="dutch"), "'gsp', 'first', 'vcg'"),
        (lambda: rtb.Exchange().clear([[1, math.nan]]), "scores must be numbers"),
        (lambda: rtb.Budget(1, enforce=False, stop_latency=5), "never stops"),
        (lambda: rtb.SyntheticTraffic(features=1001), "features.*1000"),
        (lambda: rtb.LogTraffic(LOG.drop("price")), "no price column"),
    ],
)
def test_bad_settings_are_refused_when_built(build, message):
    with pytest.raises(rtb.InputError, match=message):
        build()


@pytest.mark.parametrize("bursts", [[], [rtb.Burst(0, "1d", 1e6)] * 60])
def test_a_run_too_long_to_finish_is_refused(bursts):
    with pytest.raises(rtb.InputError, match="over 100,000,000,000 requests"):
        create_market(rtb.SyntheticTraffic(1.1e11, bursts=bursts)).run()


def overwrite_pctr(requests):
    requests.pctr[:] = 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            create_impression_settings(lambda r: np.where(r.time > 5000, -1, 1)),
            "at 5[0-9.]+ s.*returned -1",
        ),
        (create_impression_settings(lambda r: math.nan), "returned nan"),
        (create_impression_settings(lambda r: math.inf), "returned inf"),
        (create_impression_settings(lambda r: 2e6), "limit of 1,000,000"),
        (create_impression_settings(lambda r: r.pctr[:, None]), "returned shape"),
        (create_impression_settings(lambda r: None), "not numbers"),
        (create_impression_settings(lambda r: 1 / 0), "at 0 s.*strategy raised ZeroDivisionError"),
        (create_impression_settings(overwrite_pctr), "read-only"),
        ({"strategy": strategies.PerAuction(lambda state, auction: -1.0)}, "negative"),
        ({"strategy": strategies.PerAuction(lambda state, auction: state[3])}, "IndexError"),
        ({"strategy": strategies.PerAuction(lambda s, a: s[3], compile=True)}, "IndexError"),
        ({"pacer": ConstantOutput(math.nan)}, "multiplier.*nan"),
        ({"pacer": ConstantOutput(None)}, "multiplier must be a number"),
        ({"model": ConstantOutput(1.5)}, "model returned 1.5"),
        ({"targeting": pl.col("age") > 30}, "targeting.*age"),
    ],
)
def test_a_bidder_error_names_the_bidder_and_the_time(settings, message):
    with pytest.raises(rtb.BidderError, match=f"(?s)^bidder 'ann' .*{message}"):
        create_market(**settings).run()


def test_a_log_with_a_bad_row_is_refused_by_its_number():
    with pytest.raises(rtb.InputError, match=r"row 2.*price"):
        create_market(rtb.LogTraffic(LOG.with_columns(price=pl.Series([0.1, -1])))).run()


def test_a_warm_start_without_clicks_is_refused():
    log = pl.DataFrame({"click": [0] * 9, "price": 0.1})
    with pytest.raises(rtb.InputError, match=r"'ann'.*no clicks"):
        create_market(rtb.LogTraffic(LOG), model=models.CE(), warm_start=log).run()


def test_a_process_cannot_set_invalid_values_or_loop_without_delay(monkeypatch):
    def set_negative_budget(sim):
        yield sim.wait("1h")
        sim.bidders["ann"].budget = -5

    def loop_without_delay(sim):
        while True:
            yield sim.env.timeout(0)

    monkeypatch.setattr("rtbsim.simulation.environment.MAX_EVENTS_AT_ONCE", 1000)
    with pytest.raises(rtb.BidderError, match=r"'ann' at 3600 s.*budget"):
        create_market(processes=[set_negative_budget]).run()
    with pytest.raises(rtb.InputError, match="without letting time pass"):
        create_market(processes=[loop_without_delay]).run()
    with pytest.raises(rtb.InputError, match="must be a generator"):
        create_market(processes=[lambda sim: None]).run()


def test_amounts_near_the_ledgers_limit_are_exact_and_past_it_refused():
    traffic = rtb.SyntheticTraffic(5000, outside=None)
    exchange = rtb.Exchange(pricing="first")
    high_bid = create_impression_settings(lambda r: 999_999.999999999)
    assert create_market(traffic, exchange, budget=4e9, **high_bid).run().summary["spend"][0] == 4e9
    with pytest.raises(rtb.InputError, match="ledger's limit"):
        create_market(traffic, exchange, **high_bid).run()


@pytest.mark.parametrize("traffic", [rtb.SyntheticTraffic(0), rtb.LogTraffic(LOG.clear())])
def test_a_market_without_requests_runs(traffic):
    result = create_market(traffic, model=models.CE(), budget=1, pacer=pacing.Dual()).run(
        0, True, watch="ann"
    )
    assert result.summary.select("bids", "spend", "roi").row(0) == (0, 0, None)
    assert result.auctions.is_empty()
    assert result.bid_log("ann").is_empty()
    assert "No requests arrived." in result.warnings


@pytest.mark.parametrize("ctr", [0, 1])
@pytest.mark.parametrize("model", [models.CE, models.EU, models.RR, models.IV])
def test_learning_models_run_with_a_ctr_of_zero_or_one(ctr, model):
    row = (
        create_market(rtb.SyntheticTraffic(2000, ctr=ctr), model=model(), retrain_every="4h")
        .run()
        .summary
    )
    assert row["clicks"][0] == ctr * row["impressions"][0]


def test_clicks_in_flight_are_billed_after_their_bidder_is_removed():
    def remove_bidder(sim):
        yield sim.wait("1h")
        sim.remove("ann")

    traffic = rtb.SyntheticTraffic(5000, ctr=1, outside=None, click_delay="3d")
    exchange = rtb.Exchange(reserve=0.01, quality=FIXED, billing="click")
    result = create_market(traffic, exchange, [remove_bidder]).run()
    assert result.summary["spend"][0] == result.summary["clicks"][0] > 0
    assert result.timeline["in_flight"][-1] == result.summary["spend"][0]


def test_burn_in_is_excluded():
    full_result, truncated_result = (
        rtb.Market(TRAFFIC, [rtb.Bidder("a", FIXED)], burn_in=burn_in).run()
        for burn_in in (0, "6h")
    )
    assert truncated_result.timeline.equals(full_result.timeline.filter(pl.col("time") >= 6 * 3600))
    assert (
        truncated_result.summary["bids"][0]
        == truncated_result.timeline["bids"].sum()
        < full_result.summary["bids"][0]
    )


@pytest.mark.parametrize(
    ("duration", "expected_seconds"),
    [
        ("15min", 900),
        ("7d", 604_800),
        ("1h 30min", 5400),
        ("0.1s", 0.1),
        ("2 days", 172_800),
        (timedelta(hours=1), 3600),
        (np.int64(5), 5),
        (np.timedelta64(10**9, "ns"), 1),
    ],
)
def test_durations_are_parsed_to_seconds(duration, expected_seconds):
    assert parse_duration("it", duration) == expected_seconds


@given(
    st.one_of(st.text(), st.text("0123456789. -ehmsdinw"), st.floats(), st.none(), st.timedeltas())
)
def test_any_duration_is_parsed_or_refused(duration):
    try:
        assert 0 <= parse_duration("it", duration) < math.inf
    except rtb.InputError as error:
        assert str(error).startswith("it")


def test_a_wait_of_nan_seconds_is_refused():
    def wait_nan_seconds(sim):
        yield sim.env.timeout(float("nan"))

    with pytest.raises(rtb.InputError, match="NaN seconds"):
        rtb.Market(rtb.SyntheticTraffic(100), [], processes=[wait_nan_seconds]).run()
