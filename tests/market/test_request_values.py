"""A click value that depends on the request."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rtbsim as rtb
from rtbsim import models, pacing, strategies, studies
from rtbsim.errors import BidderError
from rtbsim.report import run_ranking
from tests.market.test_equivalence import assert_independent_of_execution

pytestmark = pytest.mark.filterwarnings("ignore::rtbsim.errors.ResultWarning")

TRAFFIC = rtb.SyntheticTraffic(20_000, 3, 0.05, rtb.Outside(0.04, correlation=0.4))
ORACLE = models.Oracle()
VALUE = pl.when(pl.col("x0") > 0).then(3.0).otherwise(0.5)


def compute_value(requests):
    return np.where(requests.features[:, 0] > 0, 3.0, 0.5)


def create_market(value=VALUE, model=ORACLE, exchange=None, processes=(), **settings):
    bidder = rtb.Bidder("a", model, value, **settings)
    return rtb.Market(TRAFFIC, [bidder], exchange or rtb.Exchange(), processes=processes)


def run_with_trace(market):
    result = market.run(watch=["a"])
    return result, result.trace("a").collect().with_columns(expected_value=VALUE)


@pytest.mark.parametrize("value", [VALUE, compute_value])
@pytest.mark.parametrize("billing", ["impression", "click"])
def test_bids_logs_and_totals_follow_the_value(value, billing):
    exchange = rtb.Exchange(quality=ORACLE, billing=billing) if billing == "click" else None
    result, trace = run_with_trace(create_market(value, exchange=exchange))
    values = trace["expected_value"]
    assert trace["own_value"].equals(values)
    assert trace["click_value"].equals(values)
    np.testing.assert_allclose(trace["bid"], values * trace["true_ctr"], atol=1e-9)
    totals = result.summary.row(0, named=True)
    assert totals["value"] == pytest.approx(values.dot(trace["click"].fill_null(0)))
    assert totals["profit"] == pytest.approx(totals["value"] - trace["cost"].sum())
    surplus = (values * trace["true_ctr"] - trace["true_price"]).clip(0).sum()
    assert totals["expected_profit"] == pytest.approx(surplus, rel=1e-6)
    assert studies.hindsight(result, "a").benchmark == pytest.approx(surplus, rel=1e-6)
    regret = studies.regret(result, "a")
    assert (regret.possible, regret.achieved) == pytest.approx((surplus, surplus), rel=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": models.Logistic([-3, 0.5, 0, 0])},
        {
            "model": models.EU(prior=0.05),
            "budget": 100,
            "pacer": pacing.Dual(),
            "retrain_every": "6h",
        },
        {"model": models.IV(prior=0.05), "retrain_every": "6h"},
        {"strategy": strategies.Linear(), "pacer": pacing.Dual(goal=pacing.Goal("value", ros=4))},
    ],
)
def test_a_constant_expression_equals_the_number(settings):
    expected, actual = (create_market(value, **settings).run() for value in (2, pl.lit(2)))
    assert_frame_equal(actual.timeline, expected.timeline, check_exact=True)
    assert getattr(actual.models["a"], "fitted", True)


def test_learners_do_not_depend_on_the_execution():
    settings = {"budget": 300, "pacer": pacing.Dual(), "retrain_every": "6h"}
    bidders = [
        rtb.Bidder("eu", models.EU(prior=0.05), 4 * pl.col("x0").clip(0), **settings),
        rtb.Bidder("iv", models.IV(prior=0.05), 4 * pl.col("x1").clip(0), **settings),
    ]
    result = assert_independent_of_execution(rtb.Market(TRAFFIC, bidders, allow_unused=True), 0)
    assert all(model.fitted for model in result.models.values())


class ValueReader:
    """A model whose `bid_ctr` makes every score equal, and whose fits record their logs."""

    fitted = True
    uses_weights = True

    def __init__(self):
        self.logs = []

    def fit(self, log):
        self.logs.append(log)
        return self

    def predict(self, log):
        return np.full(len(log), 0.05)

    def bid_ctr(self, log):
        return 0.1 / log["click_value"]


def test_a_model_reads_each_requests_value_in_bid_ctr_and_in_its_history():
    warm_start = pl.DataFrame(
        {"x2": 0.0, "x1": 0.0, "x0": [-1.0, 1.0] * 50, "click": [0, 0, 1, 1] * 25}
    )
    warm_start = warm_start.with_columns(price=0.01)
    model = ValueReader()
    market = create_market(compute_value, model, retrain_every="12h", warm_start=warm_start)
    result, trace = run_with_trace(market)
    np.testing.assert_allclose(trace["bid"], 0.1, atol=1e-9)
    log = result.models["a"].logs[-1].with_columns(expected=VALUE)
    assert (log["time"] < 0).sum() == 100
    np.testing.assert_array_equal(log["click_value"], log["expected"])


def test_a_request_of_value_zero_gets_no_bid_and_no_call_of_bid_ctr():
    _, trace = run_with_trace(create_market(VALUE - 0.5, ValueReader(), retrain_every=None))
    np.testing.assert_allclose(trace["bid"], 0.1 * (trace["x0"] > 0), atol=1e-9)


@pytest.mark.parametrize(
    "pacer", [pacing.Dual(), pacing.Recommended(), pacing.ModelPredictive(), pacing.PID()]
)
def test_pacers_approach_the_hindsight_optimum(pacer):
    result = create_market(budget=100, pacer=pacer).run(watch=["a"])
    assert studies.hindsight(result, "a").share > 0.95


def test_a_pacer_maximises_value_at_a_return_on_spend():
    result = create_market(pacer=pacing.Recommended(goal=pacing.Goal("value", ros=5))).run()
    totals = result.summary.row(0, named=True)
    assert totals["value"] / totals["spend"] == pytest.approx(5, rel=0.05)
    assert studies.hindsight(result, "a", "value", budget=totals["spend"]).share > 0.95
    with pytest.raises(rtb.InputError, match="constant click value"):
        studies.hindsight(result, "a", "value", limit=1)


def test_maximising_clicks_is_refused_if_bids_follow_the_value():
    settings = {"pacer": pacing.Dual(goal=pacing.Goal("clicks")), "budget": 10}
    with pytest.raises(rtb.InputError, match=r"'a'.*Goal\(\"value\"\)"):
        create_market(**settings)
    with pytest.raises(rtb.InputError, match=r"'a'.*Goal\(\"value\"\)"):
        create_market(1, **settings).start().bidders["a"].value = VALUE


def test_the_equilibrium_uses_each_requests_value():
    result = create_market(budget=100, pacer=pacing.Dual()).run(watch=["a"])
    equilibrium = studies.market_equilibrium(result)["equilibrium"][0]
    assert equilibrium == pytest.approx(studies.hindsight(result, "a").threshold, rel=0.01)


def test_a_process_reads_and_replaces_the_value():
    def change_values(sim):
        assert sim.bidders["a"].value is VALUE
        yield sim.wait("8h")
        sim.bidders["a"].value *= 2
        yield sim.wait("8h")
        sim.bidders["a"].value = 1

    _, trace = run_with_trace(create_market(processes=[change_values]))
    third = pl.col("time") // (8 * 3600)
    expected = trace.select(pl.when(third < 2).then(VALUE * (1 + third)).otherwise(1.0)).to_series()
    assert trace["own_value"].equals(expected)
    assert trace["click_value"].equals(expected)


@pytest.mark.parametrize(
    ("invalid", "text"),
    [(-1, "-1"), (None, "null or NaN"), (np.nan, "null or NaN"), (np.inf, "inf")],
)
def test_an_invalid_value_names_the_bidder_and_the_time_of_its_request(invalid, text):
    _, trace = run_with_trace(create_market())
    value = pl.when(pl.col("time") < 50_000).then(1.0).otherwise(invalid)
    with pytest.raises(BidderError, match=f"its value is {text}") as error:
        create_market(value).run()
    time = trace.filter(pl.col("time") >= 50_000)["time"][0]
    assert f"'a' at {time:.10g} s" in str(error.value)
    for settings in ({"end": 50_000}, {"targeting": pl.col("time") < 50_000}):
        assert create_market(value, **settings).run().summary["impressions"][0] > 0


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        ("x0", "must be a number, a polars expression"),
        (pl.col("true_ctr"), "its value raised.*true_ctr"),
        (pl.col("x0") > 0, "gives Boolean, not numbers"),
        (pl.col("x0", "x1"), "must give one column"),
        (lambda requests: requests.pctr, "its value raised AttributeError"),
        (lambda requests: [1, 2], r"its value returned shape \(2,\)"),
        (lambda requests: None, "its value returned None"),
    ],
)
def test_a_malformed_value_is_refused(value, pattern):
    with pytest.raises(rtb.InputError, match=f"(?s)'a'.*{pattern}"):
        create_market(value).run()


def test_an_experiment_measures_profit_at_each_requests_value():
    market = replace(create_market(), traffic=replace(TRAFFIC, requests_per_day=2000))
    experiments = [
        studies.experiment(
            replace(market, bidders=[rtb.Bidder("a", ORACLE, value, targeting=pl.col("x0") > 0)]),
            0.5,
            designs=["user", "budget-split"],
            measure="profit",
            replications=2,
            workers=1,
        )
        for value in (VALUE, 3)
    ]
    assert_frame_equal(experiments[0].summary, experiments[1].summary)


def test_a_saved_result_describes_and_reports_the_value(tmp_path):
    market = create_market()
    idle = rtb.Bidder("b", models.Constant(0), compute_value)
    result = rtb.load(replace(market, bidders=[*market.bidders, idle]).run().save(tmp_path))
    assert [each["value"] for each in result.settings["bidders"]] == [str(VALUE), "compute_value"]
    assert "depends on the request" in run_ranking.create_conclusions(result)[-1]


def test_the_study_cache_distinguishes_values(tmp_path):
    runner = studies.Runner(1, folder=tmp_path)
    traffic = replace(TRAFFIC, requests_per_day=1000)

    def compute_total(value):
        market = replace(create_market(value), traffic=traffic)
        return rtb.replicate(market, 2, runner=runner).rows["value"].sum()

    totals = [compute_total(value) for value in (VALUE, VALUE + 1e-9, compute_value, VALUE)]
    assert totals[0] == totals[2] == totals[3] != totals[1]
