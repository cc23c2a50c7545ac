"""A squared-error pCTR model, with throttling by layers of pCTR."""

import rtbsim as rtb
from rtbsim import models, pacing


def agent():
    """Return the bidder."""
    return rtb.Bidder("se_smart", model=models.SE(), pacer=pacing.Smart(), retrain_every="4h")
