"""The default tournament market: a day of four campaigns with unequal values and budgets."""

import rtbsim as rtb
from rtbsim import pacing


def market(
    requests_per_day=200_000,
    duration="1d",
    budget=80.0,
    pricing="gsp",
    correlation=0.3,
    world_seed=None,
):
    """Each bidder is one seat of a tournament. `budget` is their mean budget.

    With `world_seed=None`, each replication draws new CTR coefficients from its seed.
    """
    traffic = rtb.SyntheticTraffic(
        requests_per_day,
        ctr=0.004,
        outside=rtb.Outside(correlation=correlation),
        world_seed=world_seed,
    )
    campaigns = [(1.0, 0.5), (1.0, 1.5), (0.8, 1.0), (1.2, 1.0)]
    seats = [
        rtb.Bidder(
            f"seat {number}",
            value=value,
            budget=None if budget is None else budget * budget_factor,
            pacer=None if budget is None else pacing.Dual(),
            retrain_every="4h",
        )
        for number, (value, budget_factor) in enumerate(campaigns, start=1)
    ]
    return rtb.Market(traffic, seats, rtb.Exchange(slots=[1.0, 0.6], pricing=pricing), duration)
