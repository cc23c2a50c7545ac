"""A pCTR model corrected for selection bias, with a dual pacer."""

import rtbsim as rtb
from rtbsim import models, pacing


def agent():
    """Return the bidder."""
    return rtb.Bidder("iv_dual", model=models.IV(), pacer=pacing.Dual(), retrain_every="4h")
