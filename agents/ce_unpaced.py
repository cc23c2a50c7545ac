"""The baseline for pacers: truthful bids until the budget is exhausted."""

import rtbsim as rtb
from rtbsim import models


def agent():
    """Return the bidder."""
    return rtb.Bidder("ce_unpaced", model=models.CE(), retrain_every="4h")
