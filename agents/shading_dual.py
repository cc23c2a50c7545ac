"""Bid shading on a learnt landscape, for first-price auctions."""

import rtbsim as rtb
from rtbsim import models, pacing, strategies


def agent():
    """Return the bidder."""
    return rtb.Bidder(
        "shading_dual",
        model=models.CE(),
        strategy=strategies.Shading(),
        pacer=pacing.Dual(),
        retrain_every="4h",
    )
