"""A user's traffic that gives its true CTRs, against the synthetic world that it restates."""

import numpy as np
import polars as pl
import pytest
from scipy import optimize
from scipy.special import expit

import rtbsim as rtb
from rtbsim import models, strategies, studies

pytestmark = pytest.mark.filterwarnings("ignore::rtbsim.errors.ResultWarning")

POINTS, WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
WEIGHTS /= WEIGHTS.sum()
AD_SLOPES = {None: 0.7, "red": 1.2, "blue": -0.5}
ROW_COUNT = 20_000


def compute_logit(requests, ad):
    return -4 + AD_SLOPES[ad] * requests["x"].to_numpy()


class PlainWorld(rtb.Traffic):
    """A logistic CTR, and a log price that depends on `site` and on the hidden factor."""

    span = ROW_COUNT

    def frames(self, seed):
        x, hidden, noise, site = np.random.default_rng(seed).normal(size=(4, ROW_COUNT))
        yield pl.DataFrame(
            {
                "x": x,
                "site": np.where(site > 0, "premium", "remnant"),
                "hidden": hidden,
                "true_ctr": expit(-4 + 0.7 * x + hidden),
                "price": np.where(site > 0, 0.04, 0.01) * np.exp(0.5 * hidden + 0.75**0.5 * noise),
            }
        )


class World(PlainWorld):
    def compute_ad_ctr(self, requests, ad):
        return expit(compute_logit(requests, ad) + requests["hidden"].to_numpy())

    def compute_mean_ctr(self, requests, ad):
        assert requests.columns == ["time", "x", "site"]
        return expit(compute_logit(requests, ad)[:, None] + POINTS) @ WEIGHTS


def run_with_trace(model, **settings):
    result = rtb.Market(World(), [rtb.Bidder("a", model, **settings)]).run(watch=["a"])
    return result, result.trace("a").collect()


@pytest.mark.parametrize("ad", [None, "red"])
def test_oracles_predict_and_clicks_follow_the_ctr_of_the_ad(ad):
    result, trace = run_with_trace(models.Oracle(), ad=ad)
    ctr = expit(compute_logit(trace, ad) + trace["hidden"].to_numpy())
    np.testing.assert_allclose(trace["pctr"], ctr)
    totals = result.summary.row(0, named=True)
    expected_clicks = ctr[trace["won"]].sum()
    assert totals["expected_clicks"] == pytest.approx(expected_clicks)
    assert totals["clicks"] == pytest.approx(expected_clicks, abs=4 * expected_clicks**0.5)
    assert studies.regret(result, "a").total == pytest.approx(0, abs=1e-6)
    _, trace = run_with_trace(models.Oracle(hidden=False), ad=ad)
    mean_ctr = expit(compute_logit(trace, ad)[:, None] + POINTS) @ WEIGHTS
    np.testing.assert_allclose(trace["pctr"], mean_ctr)


def test_the_best_of_several_ads_is_shown_and_regret_counts_a_wrong_choice():
    result, trace = run_with_trace(models.Oracle(hidden=False), ad=["red", "blue"])
    clear_cases = trace.filter(pl.col("x").abs() > 1e-6)
    assert ((clear_cases["ad"] == "red") == (clear_cases["x"] > 0)).all()
    assert studies.regret(result, "a").ad_choice == pytest.approx(0, abs=1e-6)
    result, trace = run_with_trace(models.Constant(0.02), ad=["red", "blue"])
    x, hidden, price = trace.select("x", "hidden", "true_price").to_numpy().T
    best_ctr = expit(-4 + np.maximum(1.2 * x, -0.5 * x) + hidden)
    chosen_ctr = expit(-4 + np.where(trace["ad"] == "red", 1.2, -0.5) * x + hidden)
    expected = ((best_ctr - price).clip(0) - (chosen_ctr - price).clip(0)).sum()
    assert studies.regret(result, "a").ad_choice == pytest.approx(expected)


class ColumnRecorder(strategies.Strategy):
    per_click = True
    columns = frozenset()

    def bids(self, requests):
        self.columns |= set(requests.frame.columns)
        return 1.0

    def learn(self, log, time):
        self.columns |= set(log.columns)


def test_a_learner_is_calibrated_against_its_ad_and_sees_no_truth():
    bidder = rtb.Bidder("a", strategy=ColumnRecorder(), ad="red", retrain_every=8000)
    run = rtb.Market(World(), [bidder], report_every=ROW_COUNT).start(watch=["a"])
    result = run.finish()
    trace = result.trace("a").collect()
    ctr = expit(compute_logit(trace, "red") + trace["hidden"].to_numpy())
    assert result.timeline["mean_true_ctr"][0] == pytest.approx(ctr.mean())
    columns = run.bidders["a"].strategy.columns | set(result.bid_log("a").columns)
    assert {"x", "click"} <= columns
    assert not columns & {"hidden", "true_ctr", "best_ctr", "true_price"}


def test_rows_shown_at_random_have_the_theoretical_ctr_and_are_all_new():
    test = studies.shown_at_random(World(), 30_000, ["red", "blue"])
    assert test["x"].n_unique() == test.height == 60_000
    assert not test["x"].is_in(next(World().frames(0))["x"].implode()).any()
    for ad in ("red", "blue"):
        expected = expit(-4 + np.hypot(AD_SLOPES[ad], 1) * POINTS) @ WEIGHTS
        for ctr in test.filter(ad=ad).select("true_ctr", "pctr"):
            assert ctr.mean() == pytest.approx(expected, abs=4 * ctr.std() / np.sqrt(30_000))


def test_the_best_bid_earns_what_the_theoretical_bid_does():
    """The best bid is the price at which the marginal impression's expected value is that price."""

    def compute_bid(logit, median):
        def compute_surplus(z_score):
            ctr = WEIGHTS @ expit(logit + 0.5 * z_score + 0.75**0.5 * POINTS)
            return ctr - median * np.exp(z_score)

        return median * np.exp(optimize.brentq(compute_surplus, -20, 9))

    logits = np.linspace(-8, 0, 40)
    premium, remnant = ([compute_bid(each, median) for each in logits] for median in (0.04, 0.01))

    def bid_by_theory(requests):
        bids = (
            np.interp(compute_logit(requests.frame, None), logits, y) for y in (premium, remnant)
        )
        return np.where(requests.frame["site"] == "premium", *bids)

    theoretical, estimated, truthful = (
        run_with_trace(models.Oracle(hidden=False), strategy=each)[0].summary["expected_profit"][0]
        for each in (
            strategies.PerImpression(bid_by_theory),
            studies.best_bid(World(), rows=100_000),
            None,
        )
    )
    assert estimated == pytest.approx(theoretical, rel=0.01)
    assert estimated > 1.03 * truthful


def test_several_latent_variables_fit_in_a_struct():
    class StructWorld(rtb.Traffic):
        def frames(self, seed):
            hidden = [{"a": 0.1, "b": 0.2}] * 10
            yield pl.DataFrame({"x": np.arange(10.0), "hidden": hidden, "true_ctr": 0.1})

        def compute_ad_ctr(self, requests, ad):
            return requests["hidden"].struct[ad]

    result = rtb.Market(StructWorld(), [rtb.Bidder("a", models.Oracle(), ad="b")]).run()
    assert result.summary["expected_clicks"][0] == pytest.approx(2)


def test_without_the_methods_each_refusal_names_the_remedy():
    class MeanOnlyWorld(PlainWorld):
        compute_mean_ctr = World.compute_mean_ctr

    for call in (
        lambda: rtb.Market(PlainWorld(), [rtb.Bidder("a", models.Oracle(hidden=False))]),
        lambda: studies.shown_at_random(PlainWorld(), 10),
        lambda: studies.best_bid(PlainWorld()),
    ):
        with pytest.raises(rtb.InputError, match=r"PlainWorld.*compute_mean_ctr"):
            call()
    for call in (
        rtb.Market(PlainWorld(), [rtb.Bidder("a", ad="red")]).run,
        lambda: studies.shown_at_random(MeanOnlyWorld(), 10, "red"),
        lambda: studies.best_bid(MeanOnlyWorld(), ad="red"),
    ):
        with pytest.raises(rtb.InputError, match=r"'red' has no effect.*compute_ad_ctr"):
            call()


@pytest.mark.parametrize(
    ("result", "pattern"),
    [
        (lambda requests: 1.5, "row 1 of the traffic.*from 0 to 1, not 1.5"),
        (lambda requests: None, "from 0 to 1, not nan"),
        (lambda requests: [0.1, 0.2], "one number for each of 8192 requests"),
        (
            lambda requests: requests["hidden"],
            r"raised ColumnNotFoundError.*\['time', 'x', 'site'\]",
        ),
    ],
)
def test_an_invalid_ctr_is_refused(result, pattern):
    class BrokenWorld(PlainWorld):
        def compute_mean_ctr(self, requests, ad):
            return result(requests)

    with pytest.raises(rtb.InputError, match=pattern):
        rtb.Market(BrokenWorld(), [rtb.Bidder("a", models.Oracle(hidden=False))]).run()


def test_methods_that_nothing_would_call_are_refused():
    class ClickWorld(World):
        def frames(self, seed):
            yield pl.DataFrame({"x": [0.0], "click": [1]})

    class SyntheticWorld(rtb.SyntheticTraffic):
        compute_ad_ctr = World.compute_ad_ctr

    for traffic in (ClickWorld(), SyntheticWorld()):
        with pytest.raises(rtb.InputError, match="defines compute_ad_ctr"):
            rtb.Market(traffic, [])


def test_a_test_set_is_not_filled_with_repeated_requests():
    class FixedWorld(World):
        def frames(self, seed):
            return super().frames(0)

    with pytest.raises(rtb.InputError, match="too few different requests for rows=30000"):
        studies.shown_at_random(FixedWorld(), 30_000)
