"""Four A/B designs estimate the effect of higher bids under tight budgets, against the truth."""

import rtbsim as rtb
from rtbsim import models, pacing


def market(requests_per_day=100_000, campaigns=8, budget=15.0):
    """Paced campaigns that know the mean CTR given the features. `budget=None` removes pacing."""
    traffic = rtb.SyntheticTraffic(requests_per_day, ctr=0.01, users=rtb.Users(20_000))
    bidders = [
        rtb.Bidder(
            f"campaign {number}",
            model=models.Oracle(hidden=False),
            ad=f"ad {number}",
            budget=budget,
            pacer=None if budget is None else pacing.Dual(),
        )
        for number in range(1, campaigns + 1)
    ]
    return rtb.Market(traffic, bidders)


def study(runner, seed=0, quick=False, boost=1.2, measure="spend", **parameters):
    """Run the study. The treatment multiplies bids by `boost`."""
    if quick:
        parameters = {"requests_per_day": 20_000, "campaigns": 4, "budget": 6.0} | parameters
    result = rtb.studies.experiment(
        market(**parameters), boost, 3 if quick else 20, seed, measure=measure, runner=runner
    )
    return rtb.report.page(result)
