"""The timeline, compared with sums over per-request traces."""

import polars as pl
import pytest

import rtbsim as rtb


def add_bidders(sim):
    for name, ad in [("late", "red"), ("later", None), ("latest", "blue")]:
        yield sim.wait("5h")
        sim.add(rtb.Bidder(name, ad=ad, retrain_every="4h"))


@pytest.mark.parametrize("burn_in", [0, 6 * 3600])
def test_intervals_match_the_traces_of_bidders_that_share_ads_and_join_late(burn_in):
    bidders = [rtb.Bidder("first", ad="red", retrain_every="4h")]
    traffic = rtb.SyntheticTraffic(20_000, ctr=0.05)
    market = rtb.Market(
        traffic, bidders, burn_in=burn_in, processes=[add_bidders], report_every="2h"
    )
    names = ["first", "late", "later", "latest"]
    result = market.run(watch=names)
    for name in names:
        trace = result.trace(name).filter(pl.col("time") >= burn_in).collect()
        expected = trace.group_by(pl.col("time") // 7200 * 7200, maintain_order=True).agg(
            requests=pl.len(),
            spend=pl.sum("cost"),
            mean_pctr=pl.mean("pctr"),
            mean_true_ctr=pl.mean("true_ctr"),
        )
        timeline = result.timeline.filter(bidder=name)
        actual = timeline.filter(pl.col("requests") > 0).select(expected.columns)
        assert actual.to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-9)
        assert timeline["mean_pctr"].null_count() == len(timeline) - len(expected)
        assert result.summary.filter(bidder=name)["requests"].item() == len(trace)
