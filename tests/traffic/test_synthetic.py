"""Synthetic traffic, compared with its specified distributions."""

import itertools

import numpy as np
import polars as pl
import pytest
from scipy import stats

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim._core import randomness

FLAT = rtb.Curve.flat()


def trace_requests(traffic, seed=0, duration=None, processes=(), **settings):
    """Return the trace of a bidder that wins every request."""
    bidder = rtb.Bidder("a", models.Constant(1), value=1e4, **settings)
    market = rtb.Market(traffic, [bidder], duration=duration, processes=processes)
    return market.run(seed, watch="a").trace("a").collect()


def assert_poisson(counts, expected):
    statistic = ((np.asarray(counts) - expected) ** 2 / expected).sum()
    assert 1e-4 < stats.chi2.sf(statistic, len(counts)) < 1 - 1e-4


def test_arrivals_follow_the_daily_and_weekly_curve():
    counts = rtb.Market(rtb.SyntheticTraffic(100_000), [], duration="7d").run().exchange["requests"]
    assert_poisson(counts, np.array(rtb.Curve.typical().rates) * 100_000 / 24)
    assert counts.max() > 3 * counts.min()


def test_gaps_are_exponential():
    gaps = np.diff(trace_requests(rtb.SyntheticTraffic(86_400, curve=FLAT))["time"])
    assert stats.kstest(gaps, "expon").pvalue > 1e-3


def test_bursts_and_processes_change_the_rate():
    def change_rate(sim):
        for rate in (0, 3, 1):
            yield sim.wait("2h")
            sim.traffic.rate = rate

    traffic = rtb.SyntheticTraffic(240_000, curve=FLAT, bursts=[rtb.Burst("5h", "2h", 2)])
    market = rtb.Market(traffic, [], duration="9h", processes=[change_rate], report_every="1h")
    counts = market.run().exchange["requests"].to_numpy()
    assert counts[2:4].sum() == 0
    assert_poisson(np.delete(counts, [2, 3]), 10_000 * np.array([1, 1, 3, 6, 2, 1, 1]))


def test_a_curve_from_avito(data):
    table = pl.read_csv(data / "avito/traffic_share.csv")
    curve = rtb.Curve.from_table(data / "avito/traffic_share.csv", "traffic_share", weekday="dow")
    shares = np.bincount((table["dow"] - 1) * 24 + table["hour"], table["traffic_share"])
    market = rtb.Market(rtb.SyntheticTraffic(100_000, curve=curve), [], duration="7d")
    assert_poisson(market.run().exchange["requests"], 700_000 * shares / shares.sum())


@pytest.mark.parametrize("shape", randomness.SHAPES)
@pytest.mark.parametrize("ctr", [0.0005, 0.3])
def test_the_mean_ctr_is_as_stated(ctr, shape):
    traffic = rtb.SyntheticTraffic(200_000, ctr=ctr, hidden_shape=shape, users=rtb.Users(10**6))
    true_ctr = trace_requests(traffic)["true_ctr"]
    assert true_ctr.mean() == pytest.approx(ctr, abs=4 * true_ctr.std() / len(true_ctr) ** 0.5)


def test_clicks_and_conversions_match_their_probabilities():
    conversions = rtb.Conversions(0.3, value=5, delay=rtb.Delay("1d"), window="1d", signal=0)
    traffic = rtb.SyntheticTraffic(500_000, ctr=0.05, outside=None, conversions=conversions)
    bidders = [rtb.Bidder(f"b{index}", models.Constant(1), value=3 - index) for index in range(2)]
    rows = rtb.Market(traffic, bidders, rtb.Exchange([1, 0.4])).run().summary
    assert rows["expected_clicks"][1] == pytest.approx(0.4 * rows["expected_clicks"][0])
    for row in rows.iter_rows(named=True):
        assert row["clicks"] == pytest.approx(row["expected_clicks"], abs=4 * row["clicks"] ** 0.5)
        attributed = row["clicks"] * 0.3 * (1 - np.exp(-1))
        assert row["conversions"] == pytest.approx(attributed, abs=4 * attributed**0.5)
        assert row["conversion_value"] / row["conversions"] == pytest.approx(5, rel=0.05)


def test_clicks_reach_a_pacer_after_their_delay():
    class RecordingPacer:
        interval = 60

        def update(self, status):
            reported_clicks.append(status.clicks)
            return 1.0

    reported_clicks = []
    traffic = rtb.SyntheticTraffic(864e6, ctr=1, outside=None, click_delay=rtb.Delay(120, 300))
    bidder = rtb.Bidder("a", models.Constant(1), pacer=RecordingPacer())

    def stop_traffic(sim):
        yield sim.env.timeout(0.5)
        sim.traffic.rate = 0

    clicks = (
        rtb.Market(traffic, [bidder], duration=400, processes=[stop_traffic])
        .run()
        .summary["clicks"][0]
    )
    assert sum(reported_clicks) == clicks
    shares = np.diff(stats.truncexpon(300 / 120, scale=120).cdf(np.arange(0, 301, 60)))
    assert reported_clicks[0] == 0
    assert_poisson(reported_clicks[1:6], clicks * shares)


def test_outside_demand_is_log_normal_and_correlated_with_the_latent_factor():
    trace = trace_requests(rtb.SyntheticTraffic(100_000, outside=rtb.Outside(0.02, 0.9, 0.5)))
    log_prices = trace["price"].log()
    assert stats.kstest(log_prices, stats.norm(np.log(0.02), 0.9).cdf).pvalue > 1e-3
    assert np.corrcoef(log_prices, trace["hidden"])[0, 1] == pytest.approx(0.5, abs=0.01)
    correlations = np.corrcoef(trace.select("hidden", "^x.$").to_numpy().T)
    assert np.abs(correlations - np.eye(9)).max() < 4.5 / len(trace) ** 0.5


def test_the_oracle_without_the_hidden_factor_is_the_mean_given_the_features():
    traffic = rtb.SyntheticTraffic(200_000, ctr=0.05)
    market = rtb.Market(traffic, [rtb.Bidder("a", models.Oracle(hidden=False), ad="x")])
    trace = market.run(0, watch="a").trace("a").collect().sort("pctr")
    for chunk in trace.iter_slices(len(trace) // 4 + 1):
        assert chunk["pctr"].mean() == pytest.approx(chunk["true_ctr"].mean(), rel=0.025)


def test_drift_moves_ctr_and_prices():
    trace = trace_requests(rtb.SyntheticTraffic(50_000, drift=rtb.Drift(-0.2, 0.1)), duration="4d")
    days = trace["time"] / 86400
    assert np.polyfit(days, trace["true_ctr"].log(), 1)[0] == pytest.approx(-0.2, abs=0.01)
    assert np.polyfit(days, trace["price"].log(), 1)[0] == pytest.approx(0.1, abs=0.01)


def test_user_taste_is_constant_and_fatigue_accumulates():
    users = rtb.Users(300, taste=0.7, fatigue=0.1, recovery="3000d")
    trace = trace_requests(rtb.SyntheticTraffic(3000, signal=0, hidden=0, users=users))
    logit = {name: (pl.col(name) / (1 - pl.col(name))).log() for name in ("true_ctr", "shown_ctr")}
    trace = trace.with_columns(**logit, before=pl.int_range(pl.len()).over("user"))
    tastes = trace.group_by("user").agg(mean=pl.mean("true_ctr"), spread=pl.std("true_ctr"))
    assert tastes["spread"].max() < 1e-9
    assert tastes["mean"].std() == pytest.approx(0.7, rel=0.15)
    logit_decrease = (trace["true_ctr"] - trace["shown_ctr"]).to_numpy()
    assert logit_decrease == pytest.approx(0.1 * trace["before"].to_numpy(), abs=1e-3)


def test_true_ctr_depends_on_ad_and_world_seed_and_noise_on_run_seed():
    traffic = rtb.SyntheticTraffic(2000)
    base = trace_requests(traffic, ad="x")
    assert not base["true_ctr"].equals(trace_requests(traffic, ad="y")["true_ctr"])
    other_world = trace_requests(rtb.SyntheticTraffic(2000, world_seed=1), ad="x")
    assert base["x0"].equals(other_world["x0"])
    assert not base["true_ctr"].equals(other_world["true_ctr"])
    renamed = rtb.Bidder("z", ad="x", strategy=strategies.PerImpression(lambda r: 1e4))
    assert (
        rtb.Market(traffic, [renamed]).run(0, watch="z").bid_log("z")["click"].equals(base["click"])
    )


def test_custom_traffic_is_independent_of_frame_size():
    class CoinTraffic(rtb.Traffic):
        def __init__(self, size):
            self.size = size

        def frames(self, seed):
            heads = np.random.default_rng(seed).random(20_000) < 0.5
            frame = pl.DataFrame(
                {"side": np.where(heads, "heads", "tails"), "true_ctr": 0.2 * heads}
            )
            return frame.with_columns(price=0.05).iter_slices(self.size)

    bidders = [rtb.Bidder("a", models.CE(prior=0.1))]
    small_frames, large_frames = (
        rtb.Market(CoinTraffic(size), bidders, burn_in="2h").run().summary for size in (77, 20_000)
    )
    assert small_frames.equals(large_frames)
    assert (small_frames["win_rate"][0], small_frames["ctr"][0]) == pytest.approx(
        (0.5, 0.2), abs=0.02
    )


HOURLY_REQUESTS = pl.DataFrame({"time": np.arange(48) * 3600.0, "true_ctr": 0.5})


def run_custom_traffic(frames=HOURLY_REQUESTS, cap=None, **attributes):
    traffic = type("Own", (rtb.Traffic,), {"frames": lambda self, seed: frames} | attributes)()
    return rtb.Market(traffic, [rtb.Bidder("a", models.Oracle(), cap=cap)]).run()


@pytest.mark.parametrize(
    ("frames", "request_count"),
    [
        (HOURLY_REQUESTS, 48),
        (HOURLY_REQUESTS[:5], 5),
        (pl.select(true_ctr=pl.repeat(0.5, 100_000)), 100_000),
    ],
)
def test_custom_traffic_runs_to_its_last_request(frames, request_count):
    result = run_custom_traffic(frames)
    assert (result.summary["requests"][0], result.warnings) == (request_count, [])


def test_the_span_of_custom_traffic_depends_on_the_seed():
    class SeedDependentTraffic(rtb.Traffic):
        def frames(self, seed):
            yield HOURLY_REQUESTS[: 10 * (seed + 1)]

    market = rtb.Market(SeedDependentTraffic(), [rtb.Bidder("a", models.Oracle())])
    assert [market.run(seed).summary["requests"][0] for seed in range(3)] == [10, 20, 30]


def test_unbounded_traffic_requires_a_duration():
    class UnboundedTraffic(rtb.Traffic):
        def frames(self, seed):
            return (
                HOURLY_REQUESTS.with_columns(pl.col("time") + 172_800 * index)
                for index in itertools.count()
            )

    with pytest.raises(rtb.InputError, match=r"span=None.*duration="):
        rtb.Market(UnboundedTraffic(), [])
    assert rtb.Market(UnboundedTraffic(), [], duration="3d").run().exchange["requests"].sum() == 72


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"click_delay": "5min"}, "click_delay must be Delay"),
        ({"span": "2d"}, "span, in seconds"),
        ({"cap": rtb.FrequencyCap(1)}, "cap=FrequencyCap.*column `user`"),
        ({"frames": HOURLY_REQUESTS.iter_slices(10)}, "different requests on two calls"),
        ({"curve": [1, 2]}, "curve must be Curve"),
        ({"users": rtb.Users(fatigue=1)}, "column `user`"),
        ({"conversions": rtb.Conversions()}, "both or neither"),
        ({"frames": HOURLY_REQUESTS.with_columns(conversion=0.5)}, "both or neither"),
        ({"frames": [HOURLY_REQUESTS[:1], HOURLY_REQUESTS[1:].with_columns(x=1)]}, "same columns"),
        ({"frames": HOURLY_REQUESTS.with_columns(time=np.inf)}, "row 1.*time"),
    ],
)
def test_inconsistent_custom_traffic_is_refused(settings, message):
    with pytest.raises(rtb.InputError, match=message):
        run_custom_traffic(**settings)


def test_without_a_world_seed_each_run_draws_its_own_coefficients():
    traffic = rtb.SyntheticTraffic(500, world_seed=None)
    first, second = (traffic.resolve_world(seed) for seed in (0, 1))
    assert not np.allclose(first.coefficients(), second.coefficients())
    bidders = [rtb.Bidder("a", models.Oracle())]
    actual, expected = (rtb.Market(t, bidders).run(1).summary for t in (traffic, second))
    assert actual.equals(expected)
    with pytest.raises(rtb.InputError, match=r"world_seed=None.*resolve_world"):
        traffic.coefficients()
