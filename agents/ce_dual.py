"""The standard bidder: logistic pCTR, truthful bids and a dual pacer."""

import rtbsim as rtb
from rtbsim import models, pacing


def agent():
    """Return the bidder."""
    return rtb.Bidder("ce_dual", model=models.CE(), pacer=pacing.Dual(), retrain_every="4h")
