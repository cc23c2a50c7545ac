"""Model-predictive pacing on a learnt bid landscape."""

import rtbsim as rtb
from rtbsim import models, pacing


def agent():
    """Return the bidder."""
    return rtb.Bidder(
        "ce_predictive", model=models.CE(), pacer=pacing.ModelPredictive(), retrain_every="4h"
    )
