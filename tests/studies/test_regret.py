import numpy as np
import polars as pl
import pytest

import rtbsim as rtb
from rtbsim import models, strategies
from rtbsim.studies import hindsight, regret

ORACLE = models.Oracle()


class ConstantPacer:
    interval = "1h"

    def __init__(self, multiplier):
        self.multiplier = multiplier

    def update(self, status):
        return self.multiplier


def run_market(exchange=None, users=None, **settings):
    bidder = rtb.Bidder("me", **{"model": ORACLE} | settings)
    rival = rtb.Bidder("rival", ORACLE, 0.7, ad="rival")
    traffic = rtb.SyntheticTraffic(2000, users=users)
    return rtb.Market(traffic, [bidder, rival], exchange or rtb.Exchange()).run(watch="me")


def list_nonzero_causes(decomposition):
    return {
        name
        for name, amount in decomposition.causes.iter_rows()
        if abs(amount) > 1e-5 * decomposition.possible
    }


def select_worst_ad(pctr, clicks, noise):
    return -pctr


@pytest.mark.parametrize("pricing", ["gsp", "vcg"])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": models.Constant(0.003)}, "estimation"),
        ({"ad": ["a", "b"], "choice": select_worst_ad}, "ad_choice"),
        ({"pacer": ConstantPacer(0.5)}, "pacing"),
        ({"strategy": strategies.Linear(2)}, "overbidding"),
        ({"strategy": strategies.Linear(0.5)}, "underbidding"),
        ({"budget": 0.5}, "underbidding"),
        ({"users": rtb.Users(20, fatigue=0.5)}, "fatigue"),
    ],
)
def test_a_single_error_is_attributed_to_its_cause(pricing, settings, cause):
    slots = [1, 0.6] if pricing == "vcg" else [1]
    result = run_market(rtb.Exchange(slots, pricing=pricing), **settings)
    decomposition = regret(result, "me")
    assert list_nonzero_causes(decomposition) == {cause}
    assert getattr(decomposition, cause) == pytest.approx(decomposition.total, rel=1e-3)
    assert decomposition.total > 0
    assert decomposition.achieved == pytest.approx(result.summary["expected_profit"][0], rel=1e-6)


@pytest.mark.parametrize(
    "exchange",
    [
        rtb.Exchange(),
        rtb.Exchange(explore=0.3, click_reserve=0.5),
        rtb.Exchange(quality=models.Constant(0.004), billing="click"),
        rtb.Exchange(quality=ORACLE, squash=0.5),
    ],
)
def test_a_truthful_oracle_has_no_regret(exchange):
    result = run_market(exchange, targeting=pl.col("x0") > 0)
    decomposition = regret(result, "me")
    assert list_nonzero_causes(decomposition) == set()
    assert decomposition.possible == pytest.approx(hindsight(result, "me", truth=True).benchmark)


def test_regret_matches_a_manual_calculation():
    # Every true CTR is 0.1, and the slots (1, 0.5) are held by scores of 0.08 and 0.02. The
    # second earns 0.04 and the first 0.02, but a pCTR of 0.2 favours the first.
    traffic = rtb.SyntheticTraffic(100, ctr=0.1, outside=None, signal=0, hidden=0)
    rivals = [rtb.Bidder(str(pctr), models.Constant(pctr)) for pctr in (0.08, 0.02)]
    bidder = rtb.Bidder("me", models.Constant(0.2), strategy=strategies.Linear(0.25))
    result = rtb.Market(traffic, [bidder, *rivals], rtb.Exchange([1, 0.5])).run()
    decomposition = regret(result, "me")
    request_count = result.summary["requests"][0]
    amounts = np.array(
        [
            decomposition.possible,
            decomposition.estimation,
            decomposition.underbidding,
            decomposition.total,
        ]
    )
    assert amounts / request_count == pytest.approx([0.04, 0.02, -0.02, 0], abs=1e-6)


def test_bidding_the_value_under_first_price_is_all_overbidding():
    decomposition = regret(run_market(rtb.Exchange(pricing="first")), "me")
    assert decomposition.overbidding == pytest.approx(decomposition.possible, rel=1e-4)


def test_the_causes_add_up():
    exchange = rtb.Exchange([1, 0.6, 0.2], 0.0005)
    users = rtb.Users(50, fatigue=0.3)
    settings = {"ad": ["a", "b"], "pacer": ConstantPacer(0.7), "strategy": strategies.Manual(1, 1)}
    decomposition = regret(run_market(exchange, users, model=models.CE(), **settings), "me")
    assert len(list_nonzero_causes(decomposition)) == 6
    assert decomposition.causes["regret"].sum() == pytest.approx(decomposition.total)


def test_regret_on_a_log_is_refused():
    log = pl.DataFrame({"click": [0, 1], "price": [0.1, 0.2]})
    with pytest.raises(rtb.InputError, match="true CTR"):
        regret(rtb.Market(rtb.LogTraffic(log), [rtb.Bidder("me")]).run(), "me")
