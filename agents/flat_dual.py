"""The baseline for models: the same pCTR for every request."""

import rtbsim as rtb
from rtbsim import models, pacing


def agent():
    """Return the bidder."""
    return rtb.Bidder(
        "flat_dual", model=models.Constant(0.004), pacer=pacing.Dual(), retrain_every="4h"
    )
