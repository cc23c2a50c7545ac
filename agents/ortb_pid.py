"""Concave ORTB bids, which favour cheap requests, with PID control of spend."""

import rtbsim as rtb
from rtbsim import models, pacing, strategies


def agent():
    """Return the bidder."""
    return rtb.Bidder(
        "ortb_pid",
        model=models.CE(),
        strategy=strategies.ORTB(),
        pacer=pacing.PID(),
        retrain_every="4h",
    )
