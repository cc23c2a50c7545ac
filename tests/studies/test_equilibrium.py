import numpy as np
import pytest

import rtbsim as rtb
from rtbsim import models, pacing
from rtbsim.studies import market_equilibrium, pacing_equilibrium


def test_one_good_under_first_price():
    equilibrium = pacing_equilibrium([[1, 1]], [0.3, 0.4], "first")
    assert equilibrium.multipliers == pytest.approx([0.7, 0.7], abs=1e-5)
    assert equilibrium.allocation[0] == pytest.approx([3 / 7, 4 / 7], abs=1e-5)


def test_a_single_budget_binds_at_the_rivals_bid():
    equilibrium = pacing_equilibrium([[2, 1]], [0.25, np.inf], "second")
    assert equilibrium.multipliers == pytest.approx([0.5, 1], abs=1e-5)
    assert equilibrium.spend == pytest.approx([0.25, 0.75], abs=1e-5)


def test_uniform_values_and_prices():
    values, prices = np.random.default_rng(0).random((2, 20_000))
    equilibrium = pacing_equilibrium(values[:, None], [20_000 / 24], "second", prices)
    assert equilibrium.multipliers[0] == pytest.approx(0.5, rel=0.03)


@pytest.mark.parametrize("pricing", ["first", "second"])
def test_generated_markets_meet_the_definition(pricing):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        good_count = rng.integers(1, 30)
        bidders = rng.integers(1, 7)
        values = (
            rng.random((good_count, bidders))
            if seed % 2
            else rng.integers(0, 4, (good_count, bidders))
        )
        budgets = 1.5 * rng.random(bidders) * values.sum(axis=0) / bidders
        reserves = 0.3 * rng.random(good_count) * (seed % 3 == 0)
        equilibrium = pacing_equilibrium(values, budgets, pricing, reserves)

        bids = equilibrium.multipliers * values
        sorted_bids = np.sort(np.column_stack([bids, reserves]))
        spend = sorted_bids[:, -1 if pricing == "first" else -2] @ equilibrium.allocation
        assert equilibrium.spend == pytest.approx(spend, abs=1e-4)
        assert (spend <= budgets + 1e-4).all()
        assert ((spend >= budgets - 1e-4) | (equilibrium.multipliers > 1 - 1e-5)).all()
        assert (equilibrium.allocation[bids < sorted_bids[:, -1:] * (1 - 1e-5)] < 1e-6).all()
        is_above_reserve = bids.max(axis=1) > reserves * (1 + 1e-5)
        assert equilibrium.allocation[is_above_reserve].sum(axis=1) == pytest.approx(1)


def create_paced_market(pricing="gsp", slots=(1,)):
    bidders = [
        rtb.Bidder(ad, models.Oracle(), ad=ad, budget=budget, pacer=pacing.Dual())
        for ad, budget in zip("abc", (4, 8, 1000), strict=True)
    ]
    exchange = rtb.Exchange(slots, 0.0002, pricing)
    return rtb.Market(rtb.SyntheticTraffic(30_000), bidders, exchange)


@pytest.mark.slow
@pytest.mark.parametrize("pricing", ["gsp", "first"])
def test_dual_pacers_converge_to_the_equilibrium(pricing):
    table = market_equilibrium(create_paced_market(pricing).run())
    assert (table["equilibrium"][:2] < 0.9).all()
    assert table["equilibrium"][2] == pytest.approx(1)
    assert table["settled"].to_list() == pytest.approx(table["equilibrium"].to_list(), rel=0.08)
    assert table["spend"].to_list() == pytest.approx(table["equilibrium_spend"].to_list(), rel=0.08)


@pytest.mark.parametrize(
    "arguments", [([1, 1], [1, 1]), ([[1, -1]], [1, 1]), ([[1]], [np.nan]), ([[1]], [1], "third")]
)
def test_invalid_instances_are_refused(arguments):
    with pytest.raises(rtb.InputError):
        pacing_equilibrium(*arguments)


def test_several_slots_are_refused():
    with pytest.raises(rtb.InputError, match="one slot"):
        market_equilibrium(create_paced_market(slots=[1, 0.5]).run())
