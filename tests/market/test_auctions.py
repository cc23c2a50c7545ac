"""Auction outcomes against expected."""

import itertools

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies


def run_market(bidders, requests=2000, ctr=0.5, record=True, **settings):
    traffic = rtb.SyntheticTraffic(requests, 1, ctr, outside=None, signal=0, hidden=0)
    return rtb.Market(traffic, bidders, rtb.Exchange(**settings), allow_unused=True).run(0, record)


def create_truthful_bidders(*bids_and_pctrs):
    return [
        rtb.Bidder(f"b{index}", models.Constant(pctr), value=bid)
        for index, (bid, pctr) in enumerate(bids_and_pctrs)
    ]


def create_flat_bidder(name, bid, **settings):
    return rtb.Bidder(
        name,
        models.Constant(0.1),
        strategy=strategies.PerImpression(lambda requests: bid),
        **settings,
    )


@pytest.mark.parametrize(
    ("settings", "prices", "revenue"),
    [
        ({}, [1.6, 2.0], 0.2),
        ({"pricing": "vcg"}, [1.2, 2.0], 0.16),
        ({"reserve": 0.1}, [1.6, 2.5], 0.21),
        ({"pricing": "first"}, [2.0, 4.0], 0.28),
        ({"click_reserve": 1.8}, [1.8, 1.8], 0.216),
    ],
)
def test_weighted_prices_per_click(settings, prices, revenue):
    result = run_market(
        create_truthful_bidders((2, 0.1), (4, 0.04), (1, 0.08)), slots=[1, 0.5], **settings
    )
    first = result.auctions.filter(request=0)
    assert first["bidder"].to_list() == ["b0", "b1"]
    assert (first["price"] / first["pctr"]).to_list() == pytest.approx(prices)
    assert result.exchange["revenue"].sum() == pytest.approx(
        revenue * result.exchange["requests"].sum()
    )


@pytest.mark.parametrize(("pricing", "payments"), [("gsp", [800, 200]), ("vcg", [600, 200])])
def test_payments_for_200_and_100_clicks(pricing, payments):
    outcome = rtb.Exchange([1, 0.5], pricing=pricing).clear(200 * np.array([[10, 4, 2]]))
    assert outcome.winner.tolist() == [[0, 1]]
    assert outcome.payment.tolist() == [payments]


@pytest.mark.parametrize("scores", sorted(set(itertools.permutations([5, 5, 3]))))
def test_tied_bidders_win_half_each_and_pay_the_tied_score(scores):
    count = 20_000
    outcome = rtb.Exchange().clear(np.tile(scores, (count, 1)))
    assert (outcome.payment == 5).all()
    shares = np.bincount(outcome.winner[:, 0], minlength=3) / count
    assert shares == pytest.approx(
        [0.5 * (score == 5) for score in scores], abs=4 * 0.5 / count**0.5
    )


@pytest.mark.parametrize("count", [1, 2, 5])
def test_revenue_under_a_reserve_follows_myerson(count):
    values = np.random.default_rng(count).random((100_000, count))
    revenues = {}
    for reserve in (0, 0.25, 0.5, 0.75):
        paid = rtb.Exchange(reserve=reserve).clear(values).payment
        expected = (
            (count - 1) / (count + 1)
            + reserve**count
            - 2 * count * reserve ** (count + 1) / (count + 1)
        )
        assert paid.mean() == pytest.approx(expected, abs=4 * paid.std() / len(paid) ** 0.5)
        revenues[reserve] = paid.mean()
    assert max(revenues, key=revenues.get) == 0.5
    shaded = rtb.Exchange(pricing="first").clear(values * (count - 1) / count).payment
    assert shaded.mean() == pytest.approx(
        (count - 1) / (count + 1), abs=4 * shaded.std() / len(shaded) ** 0.5
    )


def test_scores_a_billionth_apart_are_ranked_exactly():
    scores = (
        1000 + np.random.default_rng(0).permuted(np.tile(np.arange(9), (500, 1)), axis=1) * 1e-9
    )
    outcome = rtb.Exchange([1, 1]).clear(scores)
    assert (outcome.winner == np.argsort(-scores)[:, :2]).all()
    assert (np.rint(outcome.price * 1e9) == [10**12 + 7, 10**12 + 6]).all()


def test_a_single_bidder_wins_and_pays_the_reserve():
    row = run_market([create_flat_bidder("a", 0.3)], reserve=0.3, slots=[1, 0.5, 0.2]).summary.row(
        0, named=True
    )
    assert row["impressions"] == row["requests"] > 0
    assert row["cpm"] == pytest.approx(300)


def test_squashing_moves_from_ranking_by_revenue_to_ranking_by_bid():
    bidders = create_truthful_bidders((2, 0.16), (3, 0.04))
    sales = {
        squash: run_market(bidders, squash=squash).auctions.row(0, named=True)
        for squash in (1, 0.5, 0)
    }
    assert [row["bidder"] for row in sales.values()] == ["b0", "b0", "b1"]
    # The price per click is the lowest bid that keeps the rank.
    assert [row["cost"] / row["pctr"] for row in sales.values()] == pytest.approx([0.75, 1.5, 2])


def test_the_exchange_weights_bids_by_its_own_model():
    bidders = [
        rtb.Bidder(
            name, models.Constant(pctr), strategy=strategies.PerClick(lambda _, bid=bid: bid)
        )
        for name, bid, pctr in (("high_pctr", 1, 0.9), ("high_bid", 2, 0.01))
    ]
    sale = run_market(bidders, quality=models.Constant(0.1)).auctions.row(0, named=True)
    assert (sale["bidder"], sale["price"]) == ("high_bid", 0.1)


def test_click_billing_never_bills_past_the_budget_and_reports_the_rest():
    bidder = rtb.Bidder("a", models.Constant(0.9), value=2, budget=10.5)
    settings = {"quality": models.Constant(0.25), "billing": "click", "reserve": 0.25}
    result = run_market([bidder], requests=100_000, **settings)
    row = result.summary.row(0, named=True)
    assert row["spend"] == 10.5
    assert row["over_delivery"] == row["clicks"] - 10.5 > 0
    assert row["out_of_budget"] == row["requests"] - row["impressions"]


@pytest.mark.parametrize(
    ("budget", "low", "high"),
    [
        (10, 10, 10),
        (rtb.Budget(10, stop_latency="1h"), 12, 25),
        (rtb.Budget(10, enforce=False), 180, 220),
    ],
)
def test_overspend_happens_only_with_stop_latency_or_unenforced_budgets(budget, low, high):
    assert (
        low
        <= run_market([create_flat_bidder("a", 1, budget=budget)], reserve=0.1).summary["spend"][0]
        <= high
    )


def test_explored_impressions_are_an_unbiased_test_set():
    traffic = rtb.SyntheticTraffic(400_000, ctr=0.05, outside=rtb.Outside(0.1, correlation=0.8))
    bidders = [create_flat_bidder("low", 0.01), create_flat_bidder("high", 0.1)]
    sales = rtb.Market(traffic, bidders, rtb.Exchange(explore=0.1)).run(0, True).auctions
    explored = sales.filter("explored")
    auction_wins = sales.filter(~pl.col("explored"), bidder="high")
    assert len(explored) / len(sales) == pytest.approx(0.1, abs=0.002)
    assert (explored["bidder"] == "low").mean() == pytest.approx(0.5, abs=0.01)
    assert explored["click"].mean() == pytest.approx(0.05, abs=4 * (0.05 / len(explored)) ** 0.5)
    assert auction_wins["click"].mean() < 0.035


@pytest.mark.parametrize("slots", [[1.0], [1.0, 0.5]])
def test_inverse_propensity_weights_remove_the_bias_of_targeted_rivals(slots):
    traffic = rtb.SyntheticTraffic(100_000, ctr=0.02, features=1)
    is_high_ctr = pl.col("x0") * np.sign(traffic.coefficients()[1]) > 0
    rivals = [
        create_flat_bidder(f"rival {index}", 0.01, targeting=is_high_ctr) for index in range(3)
    ]
    exchange = rtb.Exchange(slots, explore=0.2)
    result = rtb.Market(traffic, [create_flat_bidder("a", 0.01), *rivals], exchange).run(
        0, True, watch="a"
    )
    log = result.bid_log("a", truth=True)
    assert (log["propensity"].is_not_null() == (log["explored"] & log["won"])).all()
    sample = log.drop_nulls("propensity")
    expected = sample.select(pl.when(is_high_ctr).then(0.2 * len(slots) / 4).otherwise(0.2))
    assert sample["propensity"].to_list() == pytest.approx(expected.to_series().to_list())
    recorded = result.auctions.filter(bidder="a")["propensity"].drop_nulls()
    assert recorded.to_list() == sample["propensity"].to_list()
    weights = 1 / sample["propensity"].to_numpy()
    weighted_ctr = sample["true_ctr"].to_numpy() * weights
    for terms, total in [(weights, len(log)), (weighted_ctr, log["true_ctr"].sum())]:
        assert terms.sum() == pytest.approx(total, abs=4 * np.sqrt(terms @ terms))
    assert sample["true_ctr"].mean() < 0.9 * log["true_ctr"].mean()


def test_a_frequency_cap_holds_for_each_user_and_period():
    traffic = rtb.SyntheticTraffic(20_000, outside=None, users=rtb.Users(500))
    bidders = [create_flat_bidder("a", 1, cap=rtb.FrequencyCap(3, "12h"))]
    result = rtb.Market(traffic, bidders).run(0, True)
    counts = result.auctions.group_by("user", pl.col("time") // 43_200).len()["len"]
    assert counts.max() == counts.median() == 3
    assert result.summary["capped"][0] == result.summary["requests"][0] - counts.sum()


def test_a_bidder_with_several_ads_never_sets_its_own_price():
    bidder = rtb.Bidder(
        "a",
        models.Oracle(),
        ad=["x", "y", rtb.Ad("z", start="12h")],
        choice=strategies.Epsilon(0.5),
    )
    sales = run_market([bidder], ctr=0.1, slots=[1, 0.5], reserve=0.001).auctions
    assert set(sales["price"]) == {0.001}
    assert set(sales["slot"]) == {0}
    assert sales.filter(ad="z")["time"].min() >= 43_200


def test_expected_profit_is_free_of_click_noise_under_click_billing():
    settings = {"quality": models.Constant(0.25), "billing": "click", "reserve": 0.25}
    row = run_market([rtb.Bidder("a", models.Constant(0.9), value=3)], **settings).summary.row(
        0, named=True
    )
    assert row["expected_profit"] == pytest.approx((3 - 1) * row["expected_clicks"])
    assert row["profit"] == (3 - 1) * row["clicks"]


def test_clear_accepts_many_maximum_scores_and_refuses_ragged_rows():
    assert (rtb.Exchange().clear(np.tile([1e6, 1e6 - 1], (9000, 1))).payment == 1e6 - 1).all()
    with pytest.raises(rtb.InputError, match="rows of one length"):
        rtb.Exchange().clear([[1, 2], [1]])
