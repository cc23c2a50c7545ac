"""Log replay, compared with direct arithmetic on the rows."""

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies


def run_replay(log, bid, win_ties=False, **settings):
    strategy = (
        bid if isinstance(bid, strategies.Strategy) else strategies.PerImpression(lambda r: bid)
    )
    bidder = rtb.Bidder("a", models.Constant(0.1), strategy=strategy, **settings)
    return rtb.Market(rtb.LogTraffic(log, win_ties), [bidder]).run().summary.row(0, named=True)


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {"click": rng.random(100_000) < 0.02, "price": rng.integers(0, 301, 100_000) / 1000}
    )


@pytest.mark.parametrize("win_ties", [False, True])
def test_a_bid_equal_to_a_logged_price_ties_exactly(log, win_ties):
    won = log.filter(pl.col("price") < (0.1075 if win_ties else 0.1065))
    row = run_replay(log, rtb.cpm(107), win_ties)
    assert (row["impressions"], row["clicks"]) == (len(won), won["click"].sum())
    assert row["spend"] == pytest.approx(won["price"].sum(), abs=1e-9)
    assert "expected_profit" not in row


def test_a_streamed_log_gives_the_same_result(log, tmp_path):
    rtb.write_log(log, tmp_path / "log.parquet")
    expected = run_replay(log, 0.2, budget=3000)
    assert run_replay(log.lazy(), 0.2, budget=3000) == expected
    assert run_replay(tmp_path / "log.parquet", 0.2, budget=3000) == expected


def test_a_down_sampled_log_gives_unbiased_totals(log):
    sample = log.filter(pl.col("click") | (pl.int_range(pl.len()) % 10 == 0))
    expected = run_replay(log, 0.2)
    actual = run_replay(rtb.read_log(sample, 10, unit="impression"), 0.2)
    assert actual["clicks"] == expected["clicks"]
    for metric in ("impressions", "spend"):
        assert actual[metric] == pytest.approx(expected[metric], rel=0.03)


def test_the_row_that_crosses_the_budget_counts_in_part():
    log = pl.DataFrame({"click": [1, 0, 1], "price": [1.0, 1.0, 0.1], "weight": [1.0, 10.0, 1.0]})
    row = run_replay(log, 2, budget=5)
    assert (row["spend"], row["impressions"], row["clicks"]) == (5, 5, 1)


def test_logged_bids_reproduce_a_real_log(data):
    log = rtb.read_log(data / "ipinyou/raw")
    row = run_replay(log, strategies.Logged())
    assert (row["impressions"], row["clicks"], row["spend"]) == (12_000, 7, 886.976)


def test_reader_options_are_passed_to_the_reader(tmp_path):
    (path := tmp_path / "log.csv").write_text("click,price\n0,1\n")
    with pytest.raises(rtb.InputError, match="unit="):
        rtb.LogTraffic(path)
    assert rtb.LogTraffic(path, unit="cpm").log.collect()["price"].to_list() == [0.001]
