"""The same logic gives the same result in a user's class as in a built-in."""

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim.models.resampling import sample_evenly


class Wrapper:
    """Delegates to `inner` and declares nothing."""

    def __init__(self, inner):
        self.inner = inner

    def fit(self, log):
        return self.inner.fit(log)

    def predict(self, log):
        return self.inner.predict(log)


class WeightedWrapper(Wrapper):
    uses_weights = True


class UnweightedMean:
    """Predicts the click rate of its log, ignoring `weight`."""

    rate = 0.02

    def fit(self, log):
        self.log = log
        self.rate = log["click"].mean()

    def predict(self, log):
        return np.full(len(log), self.rate)


def run_bidder(traffic, model, exchange=None, duration=None, **settings):
    bidder = rtb.Bidder("a", model, **settings)
    return rtb.Market(traffic, [bidder], exchange or rtb.Exchange(), duration).run(0, watch="a")


def assert_same_bids(actual, expected):
    """Built-ins predict in single precision, so the bids agree only to a relative tolerance."""
    np.testing.assert_allclose(actual.bid_log("a")["bid"], expected.bid_log("a")["bid"], rtol=2e-3)


def create_downsampled_log(row_count=30_000, click_every=40, nonclick_weight=5.0):
    """Return a log and its true CTR."""
    click = np.arange(row_count) % click_every == 0
    weight = np.where(click, 1.0, nonclick_weight)
    log = pl.DataFrame({"click": click.astype(np.int8), "price": 1e-4, "weight": weight})
    return log, np.average(click, weights=weight)


STARVING_TRAFFIC = rtb.SyntheticTraffic(60_000, 2, 0.02, outside=rtb.Outside(0.01, spread=0.2))


@pytest.mark.parametrize(
    ("wrapper_class", "settings"),
    [(Wrapper, {"duration": "7h"}), (WeightedWrapper, {"history_rows": 2000})],
)
def test_wrapped_model_gets_the_same_cold_start_probing_and_log(wrapper_class, settings):
    expected = run_bidder(STARVING_TRAFFIC, models.CE(prior=0.0005), **settings)
    actual = run_bidder(STARVING_TRAFFIC, wrapper_class(models.CE(prior=0.0005)), **settings)
    assert expected.bid_log("a")["jitter"].max() > 1
    assert isinstance(actual.models["a"], wrapper_class)
    assert_same_bids(actual, expected)


def test_undeclared_wrapper_ties_where_the_builtin_history_is_sampled():
    traffic = rtb.SyntheticTraffic(200_000, 4, 0.004)
    expected, actual = (
        run_bidder(traffic, model, retrain_every="6h").summary["expected_profit"][0]
        for model in (models.CE(), Wrapper(models.CE()))
    )
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "strategy",
    [
        strategies.PerImpression(lambda requests: requests.click_value * requests.pctr),
        strategies.PerClick(lambda requests: requests.click_value),
        strategies.PerAuction(lambda state, auction: auction.value * auction.pctr),
    ],
)
def test_truthful_user_strategy_gets_the_same_probing(strategy):
    settings = {"model": models.CE(prior=0.0005), "duration": "6h"}
    expected = run_bidder(STARVING_TRAFFIC, **settings)
    assert expected.bid_log("a")["jitter"].max() > 1
    assert_same_bids(run_bidder(STARVING_TRAFFIC, strategy=strategy, **settings), expected)


def test_bids_that_are_not_truthful_are_never_probed():
    strategy = strategies.PerImpression(lambda requests: 0.0005)
    result = run_bidder(STARVING_TRAFFIC, models.CE(prior=0.001), duration="6h", strategy=strategy)
    assert set(result.bid_log("a")["bid"]) == {0.0005}


def test_jitter_starts_when_a_model_first_requests_it():
    class Requesting(UnweightedMean):
        wants_jitter = property(lambda self: hasattr(self, "log"))

    strategy = strategies.PerImpression(lambda requests: 1.0)
    result = run_bidder(rtb.SyntheticTraffic(20_000, 0, 0.1), Requesting(), strategy=strategy)
    assert (result.models["a"].log["jitter"] != 0).mean() > 0.04


def test_pretrained_model_keeps_its_predictions():
    traffic = rtb.SyntheticTraffic(20_000, 2, 0.02)
    trained = models.CE().fit(run_bidder(traffic, models.Constant(0.5)).bid_log("a"))
    log = run_bidder(traffic, Wrapper(trained), duration="5h", retrain_every="6h").bid_log("a")
    np.testing.assert_allclose(log["pctr"], trained.predict(log))


def test_pretrained_model_that_is_constant_on_the_first_block_keeps_its_later_predictions():
    class Daypart(UnweightedMean):
        def predict(self, log):
            return np.where(log["time"] < 43_200, 0.01, 0.03)

    traffic = rtb.SyntheticTraffic(100_000, 0, 1e-6)
    log = run_bidder(traffic, Daypart()).bid_log("a")
    assert set(log.filter(pl.col("time") >= 43_200)["pctr"]) == {0.03}


def test_constant_model_that_declares_fitted_keeps_its_prediction():
    model = UnweightedMean()
    model.fitted = True
    log = run_bidder(rtb.SyntheticTraffic(2000), model).bid_log("a")
    assert set(log["pctr"]) == {0.02}


def test_sampled_history_is_even_for_a_model_without_uses_weights():
    traffic = rtb.SyntheticTraffic(100_000, 0, 0.05)
    result = run_bidder(traffic, UnweightedMean(), retrain_every="6h", history_rows=4000)
    sample = result.models["a"].log
    population = result.bid_log("a").filter(pl.col("time") < 18 * 3600)
    assert len(sample) <= 2 * 4000 < len(population)
    assert sample["weight"].n_unique() == 1
    assert sample["time"].is_unique().all()
    for name in ("click", "won"):
        standard_error = population[name].cast(float).std() / sample[name].count() ** 0.5
        assert sample[name].mean() == pytest.approx(population[name].mean(), abs=4 * standard_error)


def test_base_rate_uses_all_clicks_where_the_even_sample_has_too_few_to_fit():
    traffic = rtb.SyntheticTraffic(50_000, 0, 0.01, outside=None)
    result = run_bidder(traffic, UnweightedMean(), retrain_every="6h", history_rows=600)
    assert result.timeline["mean_pctr"][-1] == pytest.approx(0.01, rel=4 / 300**0.5)
    assert "Even sampling dropped" in result.warnings[0]


def test_strategy_without_uses_weights_learns_from_an_even_sample():
    class Recording(strategies.Truthful):
        def bids(self, requests):
            return 1.0

        def learn(self, log, time):
            self.click_rate = log["click"].mean()

    traffic = rtb.SyntheticTraffic(60_000, 0, 0.05, outside=None)
    bidder = rtb.Bidder("a", strategy=Recording(), retrain_every="12h", history_rows=2000)
    sim = rtb.Market(traffic, [bidder]).start()
    sim.advance(13 * 3600)
    click_rate = sim.bidders["a"].strategy.click_rate
    assert click_rate == pytest.approx(0.05, abs=4 * (0.05 / 2000) ** 0.5)


@pytest.mark.parametrize("owner", ["bidder", "exchange"])
@pytest.mark.parametrize("source", ["traffic", "warm_start"])
def test_weighted_logs_are_resampled_for_a_model_without_uses_weights(owner, source):
    log, ctr = create_downsampled_log()
    settings = {"warm_start": log, "retrain_every": None}
    if source == "traffic":
        settings = {"retrain_every": "4h"}
    if owner == "bidder":
        model = run_bidder(rtb.LogTraffic(log), UnweightedMean(), **settings).models["a"]
    else:
        exchange = rtb.Exchange(quality=UnweightedMean(), billing="click", **settings)
        model = run_bidder(rtb.LogTraffic(log), models.Constant(0.5), exchange).quality
    assert model.rate == pytest.approx(ctr, rel=0.01)


def test_even_sample_repeats_rows_only_to_keep_enough_clicks():
    log, ctr = create_downsampled_log(click_every=5)
    sample = sample_evenly(log.with_row_index())
    assert sample["index"].is_unique().all()
    assert sample["click"].mean() == pytest.approx(ctr, rel=1e-3)
    log, ctr = create_downsampled_log(3000, click_every=100, nonclick_weight=80.0)
    sample = sample_evenly(log)
    assert sample["click"].sum() == 30
    assert sample["click"].mean() == pytest.approx(ctr)


def test_even_sample_preserves_weighted_means_under_extreme_weights():
    rng = np.random.default_rng(0)
    weight = np.append(rng.lognormal(size=19_998), [0.0, 30_000.0])
    log = pl.DataFrame({"click": rng.random(20_000) < 0.1, "x": np.log1p(weight), "weight": weight})
    sample = sample_evenly(log)
    assert sample["weight"].sum() == pytest.approx(weight.sum(), rel=1e-3)
    assert sample["x"].mean() == pytest.approx(np.average(log["x"], weights=weight), rel=0.02)


def test_model_of_another_class_from_fit_bids_and_its_factory_is_refitted():
    class Factory(UnweightedMean):
        def fit(self, log):
            return models.Constant(0.1 if log["time"].max() < 43_200 else 0.2)

    log = run_bidder(rtb.SyntheticTraffic(20_000, 0, 0.05), Factory(), retrain_every="6h")
    pctr = log.bid_log("a").group_by(pl.col("time") // 21_600).agg(pl.col("pctr").unique())
    assert pctr.sort("time")["pctr"].to_list()[1:] == [[0.1], [0.1], [0.2]]


def test_model_is_fitted_in_a_market_shorter_than_retrain_every():
    result = run_bidder(
        rtb.SyntheticTraffic(500_000, 2, 0.05, outside=None), models.CE(), duration="1h"
    )
    assert result.models["a"].fitted
    assert not result.warnings


def test_warm_start_precedes_the_first_prediction():
    class Strict(UnweightedMean):
        def predict(self, log):
            if not hasattr(self, "log"):
                raise RuntimeError("not fitted")
            return super().predict(log)

    log, ctr = create_downsampled_log(3000)
    result = run_bidder(rtb.LogTraffic(log), Strict(), warm_start=log)
    assert result.bid_log("a")["pctr"][0] == pytest.approx(ctr)


def create_channel_log(dtype):
    channel = np.arange(4000) % 4
    click = np.random.default_rng(0).random(4000) < np.array([0.3, 0.02, 0.3, 0.02])[channel]
    log = pl.DataFrame({"click": click.astype(np.int8), "price": 0.01, "channel": channel})
    return log.cast({"channel": dtype})


def test_numeric_warm_start_feature_is_read_as_the_category_that_the_traffic_has():
    traffic = rtb.LogTraffic(create_channel_log(pl.String))
    expected, actual = (
        run_bidder(traffic, models.CE(), warm_start=create_channel_log(dtype))
        for dtype in (pl.String, pl.Int64)
    )
    assert actual.bid_log("a").equals(expected.bid_log("a"))


def test_text_warm_start_feature_is_refused_where_the_traffic_has_numbers():
    traffic = rtb.LogTraffic(create_channel_log(pl.Int64))
    with pytest.raises(rtb.InputError, match=r"warm_start.*'channel' holds text.*'category'"):
        run_bidder(traffic, models.CE(), warm_start=create_channel_log(pl.String))


def test_warm_start_frame_gets_the_checks_of_a_file():
    log, _ = create_downsampled_log(3000)
    with pytest.raises(rtb.InputError, match=r"warm_start.*click"):
        run_bidder(
            rtb.LogTraffic(log), models.CE(), warm_start=log.with_columns(click=pl.lit(-3.0))
        )
