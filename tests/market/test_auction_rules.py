"""Each pricing rule and billing basis against what the exchange does."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models
from rtbsim.auction import BILLING_BASES, PRICING_RULES

POSITION_EFFECTS = np.array([1.0, 0.6, 0.25])
RESERVE = 0.3


def clear_with_extra_bid(rule, rival_scores, own_scores):
    exchange = rtb.Exchange(POSITION_EFFECTS, RESERVE, rule.name)
    return exchange.clear(np.column_stack([own_scores, rival_scores]))


@pytest.mark.parametrize("slot", range(len(POSITION_EFFECTS)))
@pytest.mark.parametrize("rule", PRICING_RULES.values(), ids=PRICING_RULES)
def test_pricing_rule_matches_clear(rule, slot):
    rival_scores = -np.sort(-np.random.default_rng(0).uniform(size=(200, 4)))
    competing_scores = np.maximum(rival_scores[:, :3], RESERVE)
    expected = rule.compute_slot_payments(competing_scores, POSITION_EFFECTS)
    lowest = clear_with_extra_bid(rule, rival_scores, competing_scores[:, slot] + 1e-8)
    wins_slot = lowest.winner[:, slot] == 0
    assert wins_slot.sum() > 100
    assert lowest.payment[wins_slot, slot] == pytest.approx(expected[wins_slot, slot], abs=1e-7)

    highest = clear_with_extra_bid(rule, rival_scores, np.full(200, 2.0))
    assert (highest.price[:, 0] == 2).all() == rule.pays_own_bid
    increments = (expected[:, 0] - expected[:, 1]) / (POSITION_EFFECTS[0] - POSITION_EFFECTS[1])
    assert np.allclose(increments, competing_scores[:, 0]) == rule.pays_externality

    single_slot_price = rtb.Exchange(pricing=rule.name).clear([[3, 2]]).price.item()
    assert single_slot_price == {"first": 3, "second": 2}[rule.equilibrium_pricing]


@pytest.mark.parametrize("squash", [1.0, 0.5])
@pytest.mark.parametrize("basis", BILLING_BASES.values(), ids=BILLING_BASES)
def test_billing_basis_matches_market(basis, squash):
    # Every impression is clicked, so the expected payment is the payment.
    traffic = rtb.SyntheticTraffic(200, 1, 1 - 1e-9, outside=None, signal=0, hidden=0)
    exchange = rtb.Exchange(
        quality=models.Constant(0.25), billing=basis.name, squash=squash, click_reserve=0.4
    )
    bidder = rtb.Bidder("a", models.Constant(0.5), value=3.0)
    result = rtb.Market(traffic, [bidder], exchange, allow_unused=True).run(0, watch=["a"])
    trace = result.trace("a").collect()
    assert trace["won"].all()

    bid = basis.compute_truthful_bid(3.0, np.array(0.5), np.array(0.25))
    assert trace["bid"].to_numpy() == pytest.approx(bid * 0.25**squash)
    assert (bid != 3.0) == basis.truthful_bid_uses_pctr
    assert ("in_flight" in result.timeline.columns) == basis.is_deferred

    price = exchange.rules.compute_click_reserve_score(pl.lit(0.25), per_click=True)
    factor = exchange.rules.compute_payment_factor(pl.lit(1.0), pl.lit(0.25), per_click=True)
    assert trace["price"].to_numpy() == pytest.approx(pl.select(price).item())
    assert trace["cost"].to_numpy() == pytest.approx(pl.select(price * factor).item())


@pytest.mark.parametrize(
    ("parameter", "registry", "name"),
    [("pricing", PRICING_RULES, "gsp"), ("billing", BILLING_BASES, "impression")],
)
def test_rule_without_a_kernel_branch_is_an_error(monkeypatch, parameter, registry, name):
    monkeypatch.setitem(registry, "new", replace(registry[name], name="new", kernel_code=99))
    exchange = rtb.Exchange(**{parameter: "new"})
    bidder = rtb.Bidder("a", models.Constant(0.5))
    with pytest.raises(NotImplementedError, match=f"{parameter}='new'"):
        rtb.Market(rtb.SyntheticTraffic(100), [bidder], exchange).run()
