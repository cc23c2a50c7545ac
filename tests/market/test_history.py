"""The training history against an independent bottom-k sample of the bidder's trace."""

import functools
import tracemalloc

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rtbsim as rtb
from rtbsim import models
from rtbsim._core import randomness
from rtbsim.models.feature_table import FeatureTable, Vocabularies
from rtbsim.simulation import feature_store
from rtbsim.simulation.feature_buffer import FeatureBuffer

HOUR = 3600
CLICK_DELAY = rtb.Delay("20min", "1h")


class RecordingModel:
    """Keeps the logs that it is fitted on."""

    uses_weights = True
    fitted = True

    def __init__(self):
        self.logs = []

    def fit(self, log):
        self.logs.append(log)

    def predict(self, log):
        return np.full(len(log), 0.2)


class FrameModel:
    """Forwards to a built-in model, which therefore receives frames."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        if name.startswith("__") or name in ("inner", "accepts_array_log"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def fit(self, log):
        assert isinstance(log, pl.DataFrame)
        self.inner.fit(log)

    def predict(self, log):
        return self.inner.predict(log)

    def linear(self, names, ad):
        return self.inner.linear(names, ad)


@pytest.fixture(autouse=True)
def compact_store_often(monkeypatch):
    monkeypatch.setattr(feature_store, "MIN_SPARE_BYTES", 1)


def create_log(row_count, seed=0):
    """Return a log with a numeric feature, a category whose levels appear late, and tags."""
    rng = np.random.default_rng(seed)
    level = rng.integers(0, 2 + np.arange(row_count) // 5000)
    tags = [["a"], [], ["b", "c"], None, ["c", "a", "d"]]
    return pl.DataFrame(
        {
            "time": np.linspace(0, 24 * HOUR, row_count, endpoint=False),
            "click": (rng.random(row_count) < 0.1 + 0.1 * (level % 2)).astype(np.int8),
            "price": rng.lognormal(-1.7, 0.5, row_count),
            "size": rng.normal(size=row_count),
            "site": [f"site{index}" if index else None for index in level],
            "tags": [tags[index] for index in rng.integers(0, len(tags), row_count)],
        }
    )


@functools.cache
def create_traffic(kind, request_count=40_000):
    if kind == "fitted":
        return rtb.SyntheticTraffic.fit(create_log(20_000), requests_per_day=request_count)
    if kind == "log":
        return rtb.LogTraffic(create_log(request_count), click_delay=CLICK_DELAY)
    outside = rtb.Outside(0.2)
    return rtb.SyntheticTraffic(request_count, 2, 0.15, outside=outside, click_delay=CLICK_DELAY)


def sample_bottom_k(trace, now, max_rows):
    """Return the expected history at `now`, computed from all of the bidder's bids at once."""
    uniforms = randomness.draw_uniforms(randomness.derive_key(0, "history"), 0, len(trace))
    bids = trace.with_columns(uniform=uniforms).filter(pl.col("time") < now, pl.col("bid") > 0)
    bids = bids.with_columns(click=pl.when(pl.col("time") + HOUR <= now).then("click"))

    def get_rate(is_member):
        members = bids.filter(is_member)["uniform"].sort()
        return members[max_rows] if len(members) > max_rows else 1.0

    is_click = pl.col("click") == 1
    is_win = pl.col("won")
    rate = pl.when(is_click).then(get_rate(is_click)).when(is_win).then(get_rate(is_win))
    rate = rate.otherwise(get_rate(~is_win))
    return bids.filter(pl.col("uniform") < rate).with_columns(weight=pl.col("weight") / rate)


@pytest.mark.parametrize("kind", ["synthetic", "log"])
def test_history_equals_the_bottom_k_sample_of_all_bids(kind):
    settings = {"history_rows": 150, "start": "1h", "targeting": pl.col("time") % 600 < 300}
    bidders = [
        rtb.Bidder("a", RecordingModel(), retrain_every="7h", history_rows=60),
        rtb.Bidder("b", RecordingModel(), 1.1, retrain_every="5h", **settings),
    ]
    exchange = rtb.Exchange()
    if kind == "synthetic":  # two winners share a request's features
        bidders.append(rtb.Bidder("c", RecordingModel(), 1.05, retrain_every="6h", history_rows=99))
        exchange = rtb.Exchange([1.0, 0.5])
    result = rtb.Market(create_traffic(kind), bidders, exchange).run(
        0, watch=[b.name for b in bidders]
    )
    for bidder in bidders:
        trace = result.trace(bidder.name).collect()
        logs = result.models[bidder.name].logs
        assert len(logs) >= 3
        assert logs[-1]["weight"].min() > 1  # every stratum is sampled
        for fit_number, log in enumerate(logs, 1):
            now = bidder.start + fit_number * bidder.retrain_every
            expected = sample_bottom_k(trace, now, bidder.history_rows)
            assert_frame_equal(log, expected.select(log.columns), check_exact=True)


@pytest.mark.parametrize("kind", ["synthetic", "fitted"])
@pytest.mark.parametrize("model_class", [models.CE, models.SE, models.EU, models.RR, models.IV])
def test_fit_on_arrays_equals_fit_on_the_frame_of_a_user_model(model_class, kind):
    def run_market(model):
        bidder = rtb.Bidder("a", model, retrain_every="7h", history_rows=1500, ad=["x", "y"])
        exchange = rtb.Exchange(explore=0.02)
        return rtb.Market(create_traffic(kind, 20_000), [bidder], exchange, allow_unused=True).run()

    expected = run_market(FrameModel(model_class()))
    actual = run_market(model_class())
    np.testing.assert_array_equal(actual.models["a"].theta, expected.models["a"].inner.theta)
    assert actual.summary.drop("model").equals(expected.summary.drop("model"))


def test_quality_history_is_independent_of_bidder_order_and_batch_boundaries():
    def run_market(names, pause_times):
        bidders = [rtb.Bidder(name, models.Constant(0.1), 1.5, ad=name) for name in names]
        exchange = rtb.Exchange(
            [1, 0.5], quality=RecordingModel(), billing="click", retrain_every="10h"
        )
        run = rtb.Market(create_traffic("synthetic", 30_000), bidders, exchange).start()
        for time in pause_times:
            run.advance(time)
        return run.finish().quality.logs[-1]

    expected = run_market("abcde", [])
    assert expected["weight"].max() > 2
    assert run_market("dbeac", range(1, 24 * HOUR, 997)).equals(expected)


def test_warm_start_rows_precede_the_run_and_keep_their_ads_and_features():
    warm_start = create_log(500, seed=1).with_columns(
        ad=pl.Series(["x", "retired", None, "y"] * 125), site=pl.lit("closed")
    )
    bidder = rtb.Bidder(
        "a", RecordingModel(), ad=["x", "y"], retrain_every="12h", warm_start=warm_start
    )
    log = rtb.Market(create_traffic("fitted", 9000), [bidder]).run().models["a"].logs[-1]
    columns = ["click", "price", "size", "site", "tags", "ad"]
    assert_frame_equal(
        log.head(500).select(columns), warm_start.select(columns), check_dtypes=False
    )
    assert log.head(500)["time"].max() < 0 <= log[500:]["time"].min()
    assert set(log[500:]["ad"]) == {"x", "y"}


def test_memory_does_not_grow_with_the_number_of_requests():
    bidders = [
        rtb.Bidder(name, models.EU(), retrain_every="1d", history_rows=500) for name in "abc"
    ]
    market = rtb.Market(
        create_traffic("synthetic", 200_000), bidders, duration="8d", report_every="8d"
    )
    market.start().advance(25 * HOUR)  # loads the kernels
    tracemalloc.start()
    try:
        run = market.start()
        run.advance(2 * 24 * HOUR)
        early_bytes, _ = tracemalloc.get_traced_memory()
        run.advance(8 * 24 * HOUR - 1)
        late_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert late_bytes - early_bytes < 2 * 1_200_000  # storing each further request takes 16 bytes


def test_feature_buffer_converts_rows_to_the_common_supertype():
    frames = [
        pl.DataFrame({"count": [1, 2], "site": [None, None]}, {"count": pl.Int8, "site": pl.Null}),
        pl.DataFrame({"count": [2**40 + 0.5], "site": ["a"]}),
        pl.DataFrame({"count": [3], "site": ["b"]}, {"count": pl.Int8, "site": pl.String}),
    ]
    vocabularies = Vocabularies()
    tables = [FeatureTable.from_frame(frame, vocabularies) for frame in frames]
    buffer = FeatureBuffer(tables[0])
    for table in tables:
        buffer.append(table)
    buffer.retain_rows(np.array([1, 2, 3]))
    expected = pl.DataFrame({"count": [2, 2**40 + 0.5, 3], "site": [None, "a", "b"]}, strict=False)
    assert_frame_equal(buffer.table.take(np.arange(3)).to_frame(), expected, check_exact=True)
