"""Bids 80% of the value, and paces by probabilistic throttling."""

import rtbsim as rtb
from rtbsim import models, pacing, strategies


def agent():
    """Return the bidder."""
    return rtb.Bidder(
        "linear_throttle",
        model=models.CE(),
        strategy=strategies.Linear(0.8),
        pacer=pacing.Throttle(interval="5min"),
        retrain_every="4h",
    )
