"""A pCTR model trained for the risk-return objective, with PID control of spend."""

import rtbsim as rtb
from rtbsim import models, pacing


def agent():
    """Return the bidder."""
    return rtb.Bidder("rr_pid", model=models.RR(), pacer=pacing.PID(), retrain_every="4h")
