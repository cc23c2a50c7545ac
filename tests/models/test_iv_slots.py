"""The bids of IV with several slots, against the profit computed from the true prices."""

import numpy as np
import polars as pl
import pytest

from rtbsim import models
from rtbsim.auction import get_pricing_rule
from rtbsim.errors import InputError
from rtbsim.models.slots import SlotLog
from tests.models.closed_loop import AuctionWorld

SLOTS = (1.0, 0.6)


def draw_auctions(world, pricing="gsp", reserve=None):
    """Return a log, and a function that gives the true profit of bids on its rows.

    reserve: if given, there is one rival, and the second slot sells at this price.
    """
    rng = np.random.default_rng(0)
    frame, ctr, prices = world.draw_requests(rng, 150_000)
    if reserve is not None:
        prices = np.maximum(prices * [[1], [0]], reserve)
    effects = np.array(world.slots)
    payments = get_pricing_rule(pricing).compute_slot_payments(prices.T, effects)
    payments = np.column_stack([payments, np.zeros(len(ctr))])

    def compute_profits(bid):
        slot = (prices >= bid).sum(axis=0)
        payment = payments[np.arange(len(bid)), slot]
        return np.append(effects, 0)[slot] * ctr - payment, payment

    bid = world.ctr * np.exp(0.4 * frame["x0"].to_numpy() - 0.3 * frame["x1"].to_numpy())
    log = world.clear_auctions(rng, frame, ctr, prices, bid)[0]
    log = log.with_columns(price=pl.Series(compute_profits(bid)[1]) / pl.col("position"))
    return log, lambda bid: compute_profits(bid)[0].sum()


@pytest.mark.parametrize(
    ("world", "reserve", "min_gain"),
    [
        (AuctionWorld(1.5, 0.6, ctr=0.03, slots=SLOTS, informed_rival_count=2), None, 1.02),
        (AuctionWorld(0.7, 0.0, ctr=0.03, slots=(1, 0.7, 0.4)), None, 1.02),
        (AuctionWorld(0.5, 0.5, ctr=0.03, slots=SLOTS), 0.0, 1.03),
        (AuctionWorld(0.5, 0.0, ctr=0.03, slots=SLOTS), 0.005, 1.03),
    ],
    ids=["confounded", "three slots", "one rival", "one rival and a reserve"],
)
def test_gsp_bids_beat_ce_and_match_its_best_multiple(world, reserve, min_gain):
    log, compute_profit = draw_auctions(world, reserve=reserve)
    pctr = models.CE().fit(log).predict(log)
    model = models.IV().fit(log)
    profit = compute_profit(model.bid_ctr(log))
    assert model.corrected
    assert profit > min_gain * compute_profit(pctr)
    assert profit > 0.98 * max(compute_profit(scale * pctr) for scale in np.geomspace(0.3, 3, 15))


@pytest.mark.parametrize("reserve", [None, 0.005])
def test_vcg_bids_are_not_shaded(reserve):
    log, compute_profit = draw_auctions(AuctionWorld(0.5, 0, ctr=0.03, slots=SLOTS), "vcg", reserve)
    pctr = models.CE().fit(log).predict(log)
    assert compute_profit(models.IV().fit(log).bid_ctr(log)) > 0.995 * compute_profit(pctr)


def test_first_price_bids_are_left_to_the_strategy():
    log = AuctionWorld(ctr=0.03, first_price=True, slots=SLOTS).draw_log(0, 50_000, 0.8)[0]
    model = models.IV().fit(log)
    assert not model.weak
    assert np.array_equal(model.bid_ctr(log), models.CE().fit(log).predict(log))


def test_the_slot_policy_needs_the_click_value_and_is_stored(tmp_path):
    log = AuctionWorld(ctr=0.03, slots=SLOTS).draw_log(0, 20_000)[0]
    model = models.IV().fit(log)
    models.save(model, tmp_path / "iv.model")
    assert np.array_equal(models.load(tmp_path / "iv.model").bid_ctr(log), model.bid_ctr(log))
    bid_ctr = model.bid_ctr(log.head(3).with_columns(click_value=pl.Series([0.0, 1.0, 1e30])))
    assert ((bid_ctr > 0) & (bid_ctr < 1)).all()
    with pytest.raises(InputError, match="click_value"):
        model.bid_ctr(log.drop("click_value"))


def test_a_log_without_bids_gets_no_slot_policy():
    log = AuctionWorld(ctr=0.03, slots=SLOTS).draw_log(0, 20_000)[0].drop("bid")
    assert np.array_equal(models.IV().fit(log).bid_ctr(log), models.CE().fit(log).predict(log))


def test_each_outcome_bounds_the_price_of_each_slot():
    log = pl.DataFrame(
        {
            "bid": [5.0, 6.0, 7.0],
            "won": [True, True, False],
            "position": [1.0, 0.6, None],
            "price": [4.0, 3.0, None],
        }
    )
    slots = SlotLog.from_log(log)
    top_bounds = slots.compute_bounds(0)
    assert (top_bounds.price.tolist(), top_bounds.side.tolist()) == ([4, 6, 7], [0, 1, 1])
    last_bounds = slots.compute_bounds(1)
    assert (last_bounds.price.tolist(), last_bounds.side.tolist()) == ([4, 3, 7], [-1, 0, 1])
