"""The delivery metrics and plots that explain a ranking."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, pacing, report
from rtbsim.studies.replication.runs import BUILT_IN_METRICS

DELIVERY_FIGURES = {"Spend against plan", "Prices", "Calibration on wins", "Why bids lost"}


def create_market(requests=20_000, budget=5):
    bidders = [
        rtb.Bidder("paced", models.Oracle(), budget=budget, pacer=pacing.Dual()),
        rtb.Bidder("unpaced", models.Constant(0.02), budget=budget),
    ]
    traffic = rtb.SyntheticTraffic(requests, ctr=0.01, curve=rtb.Curve.flat())
    return rtb.Market(traffic, bidders, allow_unused=budget is None)


def test_an_unpaced_bidder_is_ahead_of_plan_midway_and_an_oracle_is_calibrated():
    study = rtb.replicate(create_market(), 2, workers=1)
    paced, unpaced = (study.rows.filter(bidder=name) for name in ("paced", "unpaced"))
    assert unpaced["spend_over_plan"].to_numpy() == pytest.approx(1, abs=1e-3)
    assert unpaced["midway_over_plan"].to_numpy() == pytest.approx(2, abs=1e-2)
    assert paced["midway_over_plan"].to_numpy() == pytest.approx(1, abs=0.15)
    assert paced["calibration"].to_numpy() == pytest.approx(1, abs=1e-4)
    assert any("fewer than 5 replications" in warning for warning in study.warnings)


def test_a_sweep_is_explained_even_where_a_parameter_is_named_like_a_measure(tmp_path):
    study = rtb.sweep(create_market, {"requests": [2000, 4000]}, 2, workers=1)
    page = report.page(study)
    assert set(page.figures) == {"Sweep"} | DELIVERY_FIGURES
    bars = page.figures["Why bids lost"](None).patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx(200)


def test_bidders_without_a_budget_have_no_plan():
    study = rtb.replicate(create_market(2000, budget=None), 2, workers=1)
    assert set(report.page(study).figures) == {"Ranking"} | DELIVERY_FIGURES - {
        "Spend against plan"
    }


def test_a_paced_replay_of_hourly_rows_is_warned_about():
    log = pl.DataFrame({"time": np.arange(400) // 200 * 3600.0, "click": 0, "price": 0.001})
    bidder = rtb.Bidder("a", models.Constant(0.01), budget=0.1, pacer=pacing.Dual())
    assert "whole hours" in str(rtb.Market(rtb.LogTraffic(log), [bidder]).run().warnings)


def test_an_unknown_measure_is_refused_before_any_run_and_all_metrics_are_known():
    def fail_if_run(sim):
        raise AssertionError
        yield

    with pytest.raises(rtb.InputError, match="'proft'"):
        rtb.replicate(replace(create_market(), processes=[fail_if_run]), measure="proft", workers=1)
    traffic = rtb.SyntheticTraffic(500, conversions=rtb.Conversions())
    exchange = rtb.Exchange(quality=models.Constant(0.01), billing="click")
    log = rtb.LogTraffic(pl.DataFrame({"click": [0, 1], "price": 0.001, "bid": 0.002}))
    for market in (
        replace(create_market(), traffic=traffic, exchange=exchange),
        rtb.Market(log, [rtb.Bidder("a")]),
    ):
        assert set(rtb.replicate(market, 1).summary["measure"]) <= set(BUILT_IN_METRICS)
