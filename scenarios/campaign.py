"""A week in which CE, EU, RR and IV bidders pace their budgets and learn from their own clicks."""

import rtbsim as rtb
from rtbsim import models, pacing


def market(
    requests_per_day=1_000_000,
    duration="7d",
    budget=1500,
    value=1.0,
    ctr=0.003,
    correlation=0.17,
    reserve=0.0002,
    pricing="gsp",
    retrain_every="3h",
):
    """`correlation` is that between the outside demand's log price and the hidden CTR factor."""
    traffic = rtb.SyntheticTraffic.realistic(requests_per_day, ctr, correlation)
    bidders = [
        rtb.Bidder(
            model.__name__,
            model=model(),
            value=value,
            budget=budget,
            pacer=None if budget is None else pacing.Dual(),
            retrain_every=retrain_every,
        )
        for model in (models.CE, models.EU, models.RR, models.IV)
    ]
    exchange = rtb.Exchange(slots=[1.0, 0.6], reserve=reserve, pricing=pricing)
    return rtb.Market(traffic, bidders, exchange, duration)
