"""A pCTR model trained for expected profit, with a dual pacer."""

import rtbsim as rtb
from rtbsim import models, pacing


def agent():
    """Return the bidder."""
    return rtb.Bidder("eu_dual", model=models.EU(), pacer=pacing.Dual(), retrain_every="4h")
