"""What bidders know, and what they learn from it in the loop."""

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies


class Spy:
    """A user's model that keeps the logs it is given."""

    uses_weights = True

    def __init__(self):
        self.logs = []
        self.predict_columns = set()

    def fit(self, log):
        self.logs.append(log)
        return self

    def predict(self, log):
        self.predict_columns |= set(log.columns)
        return np.full(len(log), 0.1)


def run_spy(exchange=None, request_count=20_000, **settings):
    traffic = rtb.SyntheticTraffic(request_count, 2, 0.1, click_delay=rtb.Delay("20min", "1h"))
    bidders = [rtb.Bidder("spy", Spy(), retrain_every="6h", **settings)]
    return rtb.Market(traffic, bidders, exchange or rtb.Exchange()).run(0, watch=["spy"])


def get_final_calibration(result):
    last = result.timeline.filter(pl.col("end") == pl.col("end").max())
    return (last["mean_pctr"] / last["mean_true_ctr"]).to_list()


def test_a_bidder_sees_only_its_own_bids_and_matured_clicks():
    result = run_spy()
    spy = result.models["spy"]
    assert spy.predict_columns == {"time", "x0", "x1"}
    assert len(spy.logs) == 3
    for fit_number, log in enumerate(spy.logs, 1):
        now = fit_number * 6 * 3600
        assert set(log.columns) == spy.predict_columns | {
            "bid",
            "won",
            "price",
            "position",
            "click",
            "click_value",
            "weight",
        }
        assert (log["price"].is_null() == ~log["won"]).all()
        assert (log["click"].is_not_null() == (log["won"] & (log["time"] <= now - 3600))).all()
        full_log = result.bid_log("spy").filter(pl.col("time") < now)
        assert log.select("time", "bid", "price").equals(full_log.select("time", "bid", "price"))


def test_lost_bids_have_the_price_if_the_exchange_discloses_it():
    result = run_spy(rtb.Exchange(disclose="price"))
    log = result.models["spy"].logs[-1]
    truth = result.bid_log("spy", truth=True).head(len(log))
    assert not log["won"].all()
    assert log["price"].to_list() == truth["true_price"].to_list()


def test_a_bounded_history_keeps_its_clicks_and_weights_the_rest():
    result = run_spy(request_count=60_000, history_rows=4000)
    log = result.models["spy"].logs[-1]
    full_log = result.bid_log("spy").filter(pl.col("time") < 18 * 3600)
    assert len(log) <= 3 * 4000 < len(full_log)
    clicks = full_log.filter(pl.col("time") <= 17 * 3600, click=1)
    assert log.filter(click=1)["weight"].to_list() == [1] * len(clicks)
    for won in (True, False):
        total = log.filter(won=won)["weight"].sum()
        assert total == pytest.approx(len(full_log.filter(won=won)), rel=4 / 4000**0.5)


def test_memory_drops_older_rows():
    assert run_spy(memory="3h").models["spy"].logs[-1]["time"].min() >= 15 * 3600


def test_a_model_that_cannot_predict_before_its_first_fit_gets_a_cold_start():
    class Mean:
        def fit(self, log):
            labeled = log.drop_nulls("click")
            self.rate = np.average(labeled["click"], weights=labeled["weight"])
            return self

        def predict(self, log):
            return np.full(len(log), self.rate)

    traffic = rtb.SyntheticTraffic(30_000, ctr=0.05, outside=None)
    result = rtb.Market(traffic, [rtb.Bidder("a", Mean())]).run()
    assert result.models["a"].rate == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize("model", [models.CE, models.SE, models.EU, models.RR, models.IV])
@pytest.mark.parametrize(("ctr", "slots", "requests"), [(0.0005, [1], 2e6), (0.003, [1, 0.5], 4e5)])
def test_learners_end_calibrated_without_confounding(model, ctr, slots, requests):
    traffic = rtb.SyntheticTraffic(requests, ctr=ctr)
    rival = rtb.Bidder("rival", models.Constant(ctr))
    bidders = [rtb.Bidder("a", model(), retrain_every="12h"), rival]
    result = rtb.Market(traffic, bidders, rtb.Exchange(slots), "4d").run(1)
    # Squared error is dominated by high-CTR rows: at 0.05% its mean varies by 8% between seeds.
    tolerance = 0.2 if model is models.SE and ctr < 0.001 else 0.1
    assert get_final_calibration(result)[0] == pytest.approx(1, abs=tolerance)
    assert not result.warnings


def test_iv_recovers_the_average_ctr_where_ce_is_biased():
    traffic = rtb.SyntheticTraffic(1e6, ctr=0.005, outside=rtb.Outside(0.004, correlation=0.6))
    ce, iv = (
        get_final_calibration(
            rtb.Market(
                traffic, [rtb.Bidder("a", model_class(), retrain_every="6h")], duration="4d"
            ).run(1)
        )[0]
        for model_class in (models.CE, models.IV)
    )
    assert abs(ce - 1) > 0.3
    assert iv == pytest.approx(1, abs=0.1)


def test_a_bidder_that_starts_far_too_low_recovers():
    traffic = rtb.SyntheticTraffic(300_000, ctr=0.02, outside=rtb.Outside(0.01, spread=0.2))
    result = rtb.Market(traffic, [rtb.Bidder("a", models.CE(prior=0.0005))]).run()
    assert result.timeline["impressions"][0] == 0
    assert result.timeline["win_rate"][-1] > 0.5
    assert get_final_calibration(result)[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_cheap_traffic_that_never_clicks_does_not_lock_a_learner_out(seed):
    """Bids at the prior win mostly bots, whose CTR of 0 must not lower the bids further."""
    traffic = rtb.SyntheticTraffic(
        150_000, 1, 0.003, rtb.Outside(0.003, 0.6), seed, hidden=0, bots=rtb.Bots(0.2, 0.135)
    )
    result = rtb.Market(traffic, [rtb.Bidder("a", retrain_every="12h")], duration="36h").run(seed)
    assert result.models["a"].fitted


def test_a_prior_that_is_far_too_high_costs_a_bounded_loss():
    """Bidding the prior would lose 60 a day. It may lose 5, and so may probing, between checks."""
    traffic = rtb.SyntheticTraffic(150_000, 1, 2e-5, rtb.Outside(0.003))
    result = rtb.Market(traffic, [rtb.Bidder("a")], duration="2d").run()
    assert result.summary["expected_profit"][0] > -13
    assert result.timeline["mean_pctr"][-1] < 0.0005


def test_a_warm_start_is_used_from_the_first_request():
    traffic = rtb.SyntheticTraffic(100_000, ctr=0.03, outside=None)
    previous_run = rtb.Market(traffic, [rtb.Bidder("a", models.Constant(0.1))]).run(1, watch="a")
    bidder = rtb.Bidder("a", warm_start=previous_run.bid_log("a"))
    hours = rtb.Market(traffic, [bidder], duration="3h", report_every="1h").run(2).timeline
    assert (hours["mean_pctr"] / hours["mean_true_ctr"]).to_list() == pytest.approx(
        [1] * 3, abs=0.1
    )


def test_the_exchange_learns_each_ads_ctr_under_click_billing():
    traffic = rtb.SyntheticTraffic(300_000, ctr=0.02, outside=None, ad_spread=0.6)
    bidders = [rtb.Bidder(ad, models.Constant(0.5), ad=ad) for ad in "abc"]
    exchange = rtb.Exchange(
        [1, 0.5], quality=models.CE(), billing="click", explore=0.05, retrain_every="3h"
    )
    result = rtb.Market(traffic, bidders, exchange).run(0, watch=list("abc"))
    for ad in "abc":
        last_hours = result.trace(ad).filter(pl.col("time") > 21 * 3600).collect()
        assert last_hours["bid"].mean() == pytest.approx(last_hours["true_ctr"].mean(), rel=0.12)


@pytest.mark.parametrize("choice", [strategies.Epsilon(), strategies.Thompson()])
def test_exploring_ad_selectors_converge_on_high_ctr_ads(choice):
    traffic = rtb.SyntheticTraffic(200_000, ctr=0.02, outside=None, ad_spread=0.6)
    bidder = rtb.Bidder("a", ad=list("abcd"), choice=choice, retrain_every="2h")
    trace = rtb.Market(traffic, [bidder]).run(0, watch="a").trace("a").collect()
    first, last = (
        rows["true_ctr"].sum() / rows["best_ctr"].sum()
        for rows in (trace.head(3000), trace.tail(20_000))
    )
    assert first < 0.7
    assert last > 0.9


def test_target_cpa_corrects_for_delayed_conversions():
    conversions = rtb.Conversions(0.2, delay=rtb.Delay("1d"), window="20d")
    traffic = rtb.SyntheticTraffic(100_000, ctr=0.05, outside=None, conversions=conversions)
    bidder = rtb.Bidder(
        "a", models.Oracle(), strategy=strategies.TargetCPA(10), retrain_every="12h"
    )
    result = rtb.Market(traffic, [bidder], rtb.Exchange(pricing="first"), "3d", burn_in="2d").run()
    assert result.summary["cpa"][0] == pytest.approx(10, rel=0.12)


def test_manual_bids_are_drawn_around_their_mean():
    bidder = rtb.Bidder("a", models.Constant(1), strategy=strategies.Manual(2, 0.3))
    bids = rtb.Market(rtb.SyntheticTraffic(20_000), [bidder]).run(0, watch="a").bid_log("a")["bid"]
    assert (bids.mean(), bids.log().std()) == pytest.approx((2, 0.3), rel=0.02)


def test_warnings_report_starved_bidder_unfitted_model_and_empty_market():
    traffic = rtb.SyntheticTraffic(20_000, outside=rtb.Outside(70))
    warnings = " ".join(rtb.Market(traffic, [rtb.Bidder("low")]).run().warnings)
    assert "'low' was starved" in warnings
    assert "'low' had too few clicks" in warnings
    assert "median score was 0.002 and the median price" in warnings


def test_warnings_name_an_iv_model_without_an_instrument():
    traffic = rtb.SyntheticTraffic(30_000, ctr=0.05, outside=None)
    assert (
        "instrument stayed weak"
        in rtb.Market(traffic, [rtb.Bidder("a", models.IV())]).run().warnings[0]
    )


class MeanCTR:
    """A user's model that predicts the click rate of its log."""

    p = 0.02

    def fit(self, log):
        self.p = log["click"].mean()
        return self

    def predict(self, log):
        return np.full(len(log), self.p)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": MeanCTR()}, "'a' had too few clicks"),
        ({"model": MeanCTR(), "retrain_every": "2d"}, "'a' had too few clicks"),
        ({"budget": 0}, "chiefly as `out_of_budget`"),
        ({"targeting": pl.col("x0") > 9}, "chiefly as `not_targeted`"),
    ],
)
def test_warnings_give_the_true_cause(settings, message):
    result = rtb.Market(rtb.SyntheticTraffic(500), [rtb.Bidder("a", **settings)]).run()
    assert message in " ".join(result.warnings)


class Immutable:
    """Its `fit` returns a new model, and its attribute names collide with those of built-ins."""

    def __init__(self, rate=0.01):
        self.rate = rate
        self.clicks = []

    def fit(self, log):
        return Immutable(0.03)

    def predict(self, log):
        return np.full(len(log), self.rate)

    def linear(self, x):
        return x


def test_the_model_that_fit_returns_is_the_one_that_bids():
    result = rtb.Market(
        rtb.SyntheticTraffic(20_000, ctr=0.03), [rtb.Bidder("a", Immutable())]
    ).run()
    assert result.timeline["mean_pctr"][-1] == pytest.approx(0.03)
    assert result.models["a"].rate == 0.03


def test_a_model_that_cannot_predict_unfitted_gets_an_error_that_names_fitted():
    class Strict(Immutable):
        def predict(self, log):
            if self.rate == 0.01:
                raise RuntimeError("not fitted")
            return super().predict(log)

        def fit(self, log):
            self.rate = 0.03

    traffic = rtb.SyntheticTraffic(20_000, ctr=0.03)
    with pytest.raises(rtb.BidderError, match=r"not fitted.*fitted = False"):
        rtb.Market(traffic, [rtb.Bidder("a", Strict())]).run()
    Strict.fitted = False
    assert rtb.Market(traffic, [rtb.Bidder("a", Strict())]).run().models["a"].rate == 0.03


def test_a_warm_start_keeps_its_conversions_and_may_lack_ads_and_features():
    conversions = rtb.Conversions(0.3, delay=rtb.Delay("1min"), signal=0)
    traffic = rtb.SyntheticTraffic(30_000, ctr=0.05, conversions=conversions)
    log = rtb.Market(traffic, [rtb.Bidder("a", models.Oracle())]).run(watch="a").bid_log("a")
    bidder = rtb.Bidder("a", strategy=strategies.TargetCPA(3), ad=["u", "v"], warm_start=log)
    assert rtb.Market(traffic, [bidder]).start().bidders["a"].strategy.rate == pytest.approx(
        0.3, 0.15
    )
    featureless_log = pl.DataFrame({"click": np.arange(1000) < 30, "price": 0.01})
    result = rtb.Market(
        rtb.LogTraffic(featureless_log), [rtb.Bidder("a", warm_start=featureless_log)]
    ).run()
    assert result.summary["predicted_clicks"][0] == pytest.approx(30, 0.01)


def test_a_strategy_learns_from_the_pctr_that_it_bid_on_not_the_logs():
    class RecordingStrategy(strategies.Truthful):
        def learn(self, log, time):
            self.pctr_values = set(log["pctr"])

        def bids(self, requests):
            return 1.0

    log = pl.DataFrame({"click": np.arange(9000) % 50 == 0, "price": 0.01, "pctr": 0.5})
    bidder = rtb.Bidder("a", models.Constant(0.25), strategy=RecordingStrategy())
    sim = rtb.Market(rtb.LogTraffic(log), [bidder]).start()
    sim.advance(4000)
    assert sim.bidders["a"].strategy.pctr_values == {0.25}


@pytest.mark.parametrize(
    "setting",
    [{"budget": rtb.Budget(per_period=1, period=1e-6)}, {"cap": rtb.FrequencyCap(1, 1e-6)}],
)
def test_periods_too_short_to_finish_are_refused(setting):
    traffic = rtb.SyntheticTraffic(9, users=rtb.Users(5))
    with pytest.raises(rtb.InputError, match="would wake over"):
        rtb.Market(traffic, [rtb.Bidder("a", **setting)]).start()
